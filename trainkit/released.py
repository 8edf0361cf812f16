"""The calls of earlier releases that passed no argument for some state. This module carries it; nothing of ours does.

It is imported when a script first asks for one of these names.
"""

from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

from accelerate import Accelerator
from torch import nn

from trainkit import aliases
from trainkit.data.bad_images import Tally
from trainkit.data.batches import InOrder
from trainkit.data.finding import DataRequest, Found, find_images
from trainkit.data.loading import load_data, reading_of
from trainkit.data.screening import drop_unreadable, screening
from trainkit.data.sets import ImageData, ImageSet
from trainkit.data.sources.listing import READING_FLAGS, Reading  # noqa: F401
from trainkit.errors import say_once  # noqa: F401
from trainkit.launch.job import start_job
from trainkit.launch.options import DataOptions, LaunchOptions, TrainOptions, training_options
from trainkit.launch.parsing import with_preset
from trainkit.run.folder import finish_job, start_run
from trainkit.run.inputs import data_request, find_run
from trainkit.run.state import Run
from trainkit.store.files import digest
from trainkit.store.weights import model_fingerprint, model_folder
from trainkit.tasks.outputs import as_read_before, claim_names, start_evaluation

JOB: dict[str, Any] = {}  # the "options", the "data", and the options as they were "asked"
TALLY = Tally()
MEMORY_ADVICE = ["use a smaller batch or model"]
LaunchOptions.memo = property(lambda options: vars(options).setdefault("_memo", {}))  # type: ignore[attr-defined]
weights_digest = model_fingerprint


def moved_module(name: str) -> Any:
    return aliases.lookup("trainkit")(name)


def check_launch(accelerator: Accelerator, options: LaunchOptions) -> None:
    JOB.clear()
    JOB["options"] = options
    vars(TALLY).update(vars(Tally()))
    start_job(accelerator, options)


def _count(bad: Tally) -> None:
    vars(TALLY).update(vars(TALLY | bad))


def count_bad(faults: Mapping[str, str], training: bool) -> None:
    _count(TALLY.reporting(faults, training))


def bad_image_counts() -> dict[str, int]:
    return TALLY.counts()


def _request(accelerator: Accelerator, options: Any) -> DataRequest:
    if scored := options.memo.get("scored"):
        return replace(data_request(options), manifest=scored.manifest, identity=scored.identity, resumes=False)
    if isinstance(options, TrainOptions):
        asked = {name: value for name, value in training_options(options).items() if isinstance(value, dict)}
        JOB.setdefault("asked", deepcopy(asked))
        options.output_dir = find_run(accelerator, options).output_dir
    return data_request(options)


def _note(data: ImageData) -> None:
    JOB["data"] = data
    _count(data.train.bad | data.val.bad)


def find_data(options: DataOptions, reading: Reading) -> Found:
    return find_images(DataRequest(options.data, options.dataset_dir, reading))


def load_images(
    accelerator: Accelerator,
    options: DataOptions,
    side: int,
    *,
    find: Callable[[DataOptions, Reading], Found] | None = None,
    **settings: Any,
) -> ImageData:
    found = find(options, reading_of(options)) if find else None
    data = load_data(accelerator, _request(accelerator, options), side, found=found, **settings)
    _note(data)
    return data


def load_pool(accelerator: Accelerator, options: DataOptions, config: Any, dataset: str) -> Any:
    from trainkit.tasks.meta.classes import read_pool  # which needs `models`

    pool = read_pool(accelerator, _request(accelerator, options), config, dataset)
    _note(pool.data)
    return pool


def screen(
    accelerator: Accelerator, options: DataOptions, order: InOrder, pause: Callable[[], None] = lambda: None
) -> None:
    for _ in screening(accelerator, options, order):
        pause()
    count_bad(order.faults, training=False)


def readable(accelerator: Accelerator, options: DataOptions, images: ImageSet) -> ImageSet:
    images = drop_unreadable(accelerator, options, images)
    _count(images.bad)
    return images


def open_run(
    accelerator: Accelerator, options: TrainOptions, model: nn.Module, total_steps: int, steps_per_epoch: int, data: str
) -> Run:
    described: ImageData | str = data
    if loaded := JOB.get("data"):
        # What a script adds to the identity, such as its tokenizer's name, is part of what it trains on.
        content = loaded.fingerprint if data == loaded.identity else digest(loaded.fingerprint, data)
        described = replace(loaded, identity=data, content=content)
    settings: dict[str, Any] = dict(
        flip=getattr(options, "flip", getattr(options, "hflip", None)), asked=JOB.get("asked")
    )
    run = start_run(accelerator, options, model, total_steps, steps_per_epoch, described, **settings)
    run.bad_images |= TALLY
    run.by_process = True
    return run


def write_results(accelerator: Accelerator, folder: Path, results: dict[str, Any], name: str = "results.json") -> None:
    finish_job(accelerator, JOB.get("options", LaunchOptions()), folder, results | TALLY.counts(), name)


def evaluation_folders(
    accelerator: Accelerator,
    options: Any,
    subject: str,
    names: tuple[str, ...] = ("results.json", "confusion.png"),
    locate: Callable[[str], Path] = model_folder,
) -> tuple[Path, Path]:
    evaluation = start_evaluation(accelerator, options, subject, names, locate)
    vars(options).update(vars(evaluation.options))
    options.memo["scored"] = evaluation.request
    return evaluation.model, evaluation.folder


def scored_identity(options: Any) -> str:
    return options.memo["scored"].identity


def read_as_before(options: DataOptions, stored: Mapping[str, Any]) -> None:
    vars(options).update(vars(with_preset(options, as_read_before(options, stored))))


def unclaimed(folder: Path, names: tuple[str, ...]) -> Path:
    return claim_names(folder, names, command="")
