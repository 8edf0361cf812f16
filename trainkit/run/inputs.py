"""Which run a command resumes, and the data that this run began with."""

import os
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from accelerate import Accelerator

from trainkit.data.finding import DataRequest, recognise, try_source
from trainkit.data.loading import reading_of
from trainkit.data.roster import read_roster
from trainkit.errors import say
from trainkit.launch.job import on_main
from trainkit.launch.options import DataOptions, TrainOptions
from trainkit.launch.parsing import Options, was_typed, with_preset
from trainkit.run.naming import moved_runs, own_run
from trainkit.store.files import read_json


def data_request(options: DataOptions) -> DataRequest:
    """What `load_data` needs of the options. A resumed run asks for the images that it began with."""
    request = DataRequest(
        data=options.data,
        dataset_dir=options.dataset_dir,
        reading=reading_of(options),
        white_level=options.white_level,
        max_device_gib=options.max_device_gib,
        max_bad_share=options.max_bad_share,
        asked_for_workers=was_typed(options, "workers"),
    )
    run = own_run(options) if isinstance(options, TrainOptions) else None
    return _resuming(request, run) if run else request


def _resuming(request: DataRequest, run: Path) -> DataRequest:
    return replace(request, manifest=run, identity=read_json(run / "run.json").get("data_identity", ""), resumes=True)


def find_run(accelerator: Accelerator, options: Options, derived: Collection[str] = (), data: str = "") -> Options:
    """The options, with `output_dir` at the run that they resume, even if its data has moved. Waits for all processes.

    `derived` are options that follow from `--init-from`, and so are not known yet. `data` is the text that
    `start_run` will get, in a script that reads its own data.
    """
    unknown = [name for name in derived if not was_typed(options, name)]
    folder = on_main(accelerator, _find_run, options, unknown, data)
    return with_preset(options, {"output_dir": str(folder)}) if folder else options


def _find_run(options: TrainOptions, unknown: Collection[str], data: str) -> Path | None:
    folder = own_run(options, unknown)
    candidates = [] if folder else moved_runs(options, unknown)
    if not candidates:
        return folder
    same = [other for other in candidates if read_json(other / "run.json").get("data_identity") == data]
    folder = next(iter(same), None) if data else _on_the_same_images(options, candidates)
    if folder:
        say(f"note: {folder} is this experiment on the same data, so that run goes on")
    return folder


def _on_the_same_images(options: TrainOptions, candidates: list[Path]) -> Path | None:
    request = replace(data_request(options), reading=reading_of(options, "few-shot"))
    today = try_source(request)
    for other in candidates:
        match = recognise(_resuming(request, other), read_roster(other), today)
        # Beside its original, a copy that differs in any way is another dataset.
        has_moved = not os.path.exists(os.path.expanduser(read_json(other / "run.json")["options"]["data"]))
        if match and (
            match.exact or (has_moved and not match.has_more and match.is_mostly_same(request.max_bad_share))
        ):
            return other
    return None
