"""Which folder a job's output goes to, which run a command resumes, and the data that this run began with."""

import glob
import io
import os
import re
import tempfile
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import redirect_stdout, suppress
from dataclasses import fields, replace
from pathlib import Path
from typing import TypeVar

from accelerate import Accelerator

from trainkit.data.index import DataRequest, find_again, has_same_images
from trainkit.data.loading import list_images, request_for
from trainkit.errors import UserError, blame, rank, say
from trainkit.launch.environment import in_notebook, script_name, shard_count
from trainkit.launch.job import on_main
from trainkit.launch.options import DataOptions, LaunchOptions, TrainOptions, defaults_of, training_options, was_typed
from trainkit.old_runs import read_run_json, stored_index
from trainkit.run.checkpoints import list_checkpoints
from trainkit.run.forks import parent_run
from trainkit.run.training_record import knowing
from trainkit.store.files import digest, with_tuples

Config = TypeVar("Config")
RUNS = Path("runs")
DATA_PATHS = ("data", "train_split", "eval_split", "label_table")  # options that change when the data moves


def output_folder(accelerator: Accelerator, options: LaunchOptions) -> Path:
    """`--output-dir`, or one named from the options that shape the result. `--smoke` and notebooks get a fresh one."""
    if options.output_dir:
        return Path(options.output_dir).expanduser()
    if _starts_afresh(options):
        name = f"{script_name()}-smoke" if options.smoke else script_name()
        return on_main(accelerator, _fresh_folder, f"{name}-{time.strftime('%Y%m%d-%H%M%S')}-")
    return own_run(options) or _default_folder(options)


def _starts_afresh(options: LaunchOptions) -> bool:
    """Nothing tells whether a notebook's cells are still those that began a run."""
    return options.smoke or in_notebook() or script_name() == "notebook"


def _default_folder(options: LaunchOptions) -> Path:
    words = [script_name()]
    if data := getattr(options, "data", None):
        words.append(as_word(data))
    return RUNS / "-".join([*words, command_digest(options)[:8]])


def command_digest(options: LaunchOptions) -> str:
    """Of the options that shape the result. Defaults are left out, so that a later release's options rename no run."""
    defaults = defaults_of(options)
    chosen = {name: value for name, value in training_options(options).items() if value != defaults[name]}
    if chosen.get("data"):
        chosen["data"] = os.path.normpath(chosen["data"])  # photos, photos/ and ./photos are one run
    return digest(chosen)


def as_word(path: str) -> str:
    return re.sub(r"[^\w.]+", "-", Path(os.path.realpath(os.path.expanduser(path))).name)[:40]


def _fresh_folder(prefix: str) -> Path:
    with blame(f"cannot make a folder in {RUNS.absolute()}: give --output-dir", OSError):
        RUNS.mkdir(exist_ok=True)
        return RUNS / Path(tempfile.mkdtemp(prefix=prefix, dir=RUNS)).name


def first_inputs(options: LaunchOptions) -> list[str]:
    """The options that name files which only a new run reads."""
    return [spec.name for spec in fields(options) if spec.name == "init_from" or spec.metadata.get("first")]


def same_place(one: object, other: object) -> bool:
    """Whether two paths are spellings of one. A run folder stands for its model/."""

    def plain(path: object) -> str:
        return os.path.realpath(os.path.expanduser(str(path))).removesuffix("/model")

    return one == other or bool(one and other and plain(one) == plain(other))


def same_name(one: str | None, other: str | None) -> bool:
    return one == other or bool(one and other and Path(one).name == Path(other).name)


def _similar_runs(options: LaunchOptions, unknown: Collection[str]) -> Iterator[tuple[Path, list[str]]]:
    """This script's runs in default folders that differ in paths at most, each with the options that do differ."""
    if _starts_afresh(options) or options.output_dir:
        return
    ours = training_options(options)
    paths = {*DATA_PATHS, *first_inputs(options)}
    for folder in sorted(RUNS.glob(f"{glob.escape(script_name())}-*{'[0-9a-f]' * 8}")):
        with suppress(UserError, OSError, KeyError, TypeError):
            stored = read_run_json(folder)
            if stored["script"] != script_name() or "-smoke-" in folder.name:
                continue
            theirs = {**defaults_of(options), **stored["options"]}
            asked = theirs | stored["asked"]  # before the script completed them from the data
            compared = [name for name in ours if name not in unknown]
            differing = [
                name for name in compared if digest(ours[name]) not in map(digest, (theirs[name], asked[name]))
            ]
            if not all(name in paths and ours[name] and theirs[name] for name in differing):
                continue
            # A split or a table under another name is another experiment, wherever it lies.
            if all(same_name(ours[name], theirs[name]) for name in differing if name in DATA_PATHS[1:]):
                yield folder, [name for name in differing if not same_place(ours[name], theirs[name])]


def own_run(options: LaunchOptions, unknown: Collection[str] = ()) -> Path | None:
    """The run that this command has begun already, however it spells its paths. `unknown` options are not compared."""
    if _starts_afresh(options) and not options.output_dir:
        return None
    folder = Path(options.output_dir).expanduser() if options.output_dir else _default_folder(options)
    if os.path.exists(folder / "run.json"):
        return folder
    return next((other for other, differing in _similar_runs(options, unknown) if not differing), None)


def resumed_run(options: TrainOptions, unknown: Collection[str] = ()) -> Path | None:
    """The folder of the run whose checkpoint this command goes on from: its own, or a new fork's parent."""
    folder = own_run(options, unknown)
    if folder and list_checkpoints(folder):
        return folder
    return parent_run(options.fork) if options.fork else None


def needs_first_weights(accelerator: Accelerator, options: TrainOptions) -> bool:
    """False if a checkpoint will supply them, so that a run resumes even when its `--init-from` is gone.

    Under sharding it is also false on every process but the main one, whose weights `shard` shares out.
    """
    return resumed_run(options) is None and (shard_count() == 1 or accelerator.is_main_process)


def resumed_config(options: TrainOptions, kind: Callable[..., Config], derived: Collection[str] = ()) -> Config | None:
    """The model config of the run that this command resumes, for a script that takes its sizes from `--init-from`.

    `derived` are the options that follow from those sizes, and so are not known yet.
    """
    folder = resumed_run(options, [name for name in derived if not was_typed(options, name)])
    config = read_run_json(folder)["model_config"] if folder else None
    return kind(**with_tuples(config)) if config else None


def data_request(options: DataOptions) -> DataRequest:
    """What `load_data` needs of the options. A resumed run brings its Index, and a new one that of `--init-from`."""
    request = replace(request_for(options), asked_for_workers=was_typed(options, "workers"))
    if not isinstance(options, TrainOptions) or rank() != 0:
        return request
    if run := resumed_run(options) or own_run(options):
        return _resuming(request, run)
    return knowing(request, options.init_from) if options.init_from else request


def _resuming(request: DataRequest, run: Path) -> DataRequest:
    request = replace(request, is_own=True, resumes=True)
    return replace(request, index=stored_index(run, read_run_json(run)["data_identity"], request))


def _holds_its_data(request: DataRequest, was_at: str) -> bool:
    """Beside its original, a copy that differs in any way is another dataset."""
    kept = request.index
    today = None
    with suppress(UserError), redirect_stdout(io.StringIO()):
        today = list_images(request, "few-shot").index
    if kept and today and has_same_images(kept, today) and (kept.labels == today.labels).all():
        return True
    if not kept or os.path.exists(os.path.expanduser(was_at)) or (today and len(today.labels) > len(kept.labels)):
        return False
    match = find_again(kept, request)
    return bool(match and match.is_mostly_same(request.max_bad_share))


def runs_with_data_elsewhere(options: TrainOptions, unknown: Collection[str] = ()) -> Iterator[Path]:
    """Unfinished runs in default folders that differ from this command only in their data's paths."""
    for other, differing in _similar_runs(options, unknown):
        if set(differing) <= set(DATA_PATHS) and not (other / "results.json").exists():
            yield other


def moved_run(options: TrainOptions, unknown: Collection[str], data: str) -> Path | None:
    """An unfinished run in a default folder that differs from this command only in where its data lies."""
    for other in runs_with_data_elsewhere(options, unknown):
        stored = read_run_json(other)
        is_same = stored["data_identity"] == data
        if not data:
            is_same = _holds_its_data(_resuming(request_for(options), other), stored["options"]["data"])
        if is_same:
            say(f"note: {other} is this experiment on the same data, so that run goes on")
            return other
    return None
