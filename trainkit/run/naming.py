"""Which folder a job's output goes to, and which run a command resumes."""

import hashlib
import os
import re
import sys
import tempfile
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any, TypeVar

from accelerate import Accelerator

from trainkit.errors import UserError, blame
from trainkit.launch.fsdp_config import shard_count
from trainkit.launch.job import on_main
from trainkit.launch.options import LaunchOptions, TrainOptions, defaults_of, training_options
from trainkit.launch.parsing import was_typed
from trainkit.run.checkpoints import list_checkpoints
from trainkit.store.files import digest, read_json, with_tuples

Config = TypeVar("Config")
RUNS = Path("runs")
DATA_PATHS = ("data", "train_split", "eval_split", "label_table")  # options that change when the data moves


def output_folder(accelerator: Accelerator, options: LaunchOptions) -> Path:
    """`--output-dir`, or a fresh folder under `--smoke`, or one named from the options that shape the result."""
    if options.output_dir:
        return Path(options.output_dir).expanduser()
    if options.smoke:
        return on_main(accelerator, _fresh_folder, f"{script_name()}-smoke-{time.strftime('%Y%m%d-%H%M%S')}-")
    return own_run(options) or _default_folder(options)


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


def script_name() -> str:
    return Path(sys.argv[0]).stem


def script_digest() -> str:
    """Of its text. A notebook has none."""
    script = Path(sys.argv[0])
    return hashlib.sha256(script.read_bytes()).hexdigest()[:8] if script.is_file() else ""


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


def similar_runs(home: Path, options: LaunchOptions, unknown: Collection[str] = ()) -> Iterator[tuple[Path, list[str]]]:
    """This script's runs in `home` that differ in paths at most, each with the options that do differ."""
    ours = training_options(options)
    paths = {*DATA_PATHS, *first_inputs(options)}
    for file in sorted(home.glob("*/run.json")):
        with suppress(UserError, OSError, KeyError, TypeError):
            stored = read_json(file)
            if stored["script"] != script_name():
                continue
            theirs = {**defaults_of(options), **stored["options"]}
            asked = theirs | stored.get("asked", {})  # before the script completed them from the data
            compared = [name for name in ours if name not in unknown]
            differing = [
                name for name in compared if digest(ours[name]) not in map(digest, (theirs[name], asked[name]))
            ]
            if not all(name in paths and ours[name] and theirs[name] for name in differing):
                continue
            # A split or a table under another name is another experiment, wherever it lies.
            if all(same_name(ours[name], theirs[name]) for name in differing if name in DATA_PATHS[1:]):
                yield file.parent, [name for name in differing if not same_place(ours[name], theirs[name])]


def _has_a_default_name(folder: Path) -> bool:
    return (
        bool(re.fullmatch(rf"{re.escape(script_name())}-.*[0-9a-f]{{8}}", folder.name)) and "-smoke-" not in folder.name
    )


def own_run(options: LaunchOptions, unknown: Collection[str] = ()) -> Path | None:
    """The run that this command has begun already, however it spells its paths. `unknown` options are not compared."""
    if options.smoke and not options.output_dir:
        return None
    folder = Path(options.output_dir).expanduser() if options.output_dir else _default_folder(options)
    if os.path.exists(folder / "run.json"):
        return folder
    if options.output_dir:
        return None
    similar = similar_runs(RUNS, options, unknown)
    return next((other for other, differing in similar if not differing and _has_a_default_name(other)), None)


def moved_runs(options: LaunchOptions, unknown: Collection[str] = ()) -> list[Path]:
    """Unfinished runs in default folders that differ from this command only in where their data lies."""
    if options.smoke or options.output_dir:
        return []
    similar = [other for other, differing in similar_runs(RUNS, options, unknown) if set(differing) <= set(DATA_PATHS)]
    return [other for other in similar if _has_a_default_name(other) and not (other / "results.json").exists()]


def resumed_run(options: TrainOptions, unknown: Collection[str] = ()) -> Path | None:
    """The folder of the run that this command resumes from a checkpoint, if it does."""
    folder = own_run(options, unknown)
    return folder if folder and list_checkpoints(folder) else None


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
    stored: dict[str, Any] = read_json(folder / "run.json") if folder else {}
    if stored.get("script") != script_name() or not stored.get("model_config"):
        return None
    return kind(**with_tuples(stored["model_config"]))
