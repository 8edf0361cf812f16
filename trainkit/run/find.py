"""Which folder a run gets without --output-dir, and which checkpoint it goes on from.

The folder follows from the command. Its key is those of the given options that shape training, so the same command
finds its run again, and another experiment gets a folder of its own.
"""

import glob
import itertools
import json
import os
import re
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, TypeVar

from accelerate import Accelerator

from trainkit.errors import UserError, say
from trainkit.launch.classes import split_class
from trainkit.launch.environment import command_with, in_notebook, program_name, script_name
from trainkit.launch.job import on_main, start_job
from trainkit.launch.options import (
    DATA_PATHS,
    DATASET_NAMES,
    LaunchOptions,
    Options,
    RunOptions,
    TrainOptions,
    Values,
    class_options,
    defaults_of,
    first_inputs,
    training_names,
    with_values,
)
from trainkit.old_runs.runs import read_run_json
from trainkit.run.checkpoints import list_checkpoints
from trainkit.run.code import changed_files, read_code
from trainkit.run.command import Command
from trainkit.run.forks import parent_run
from trainkit.run.stored import describe_changed_input, plain_path, refuse_resume, same_name, same_place
from trainkit.store.files import as_word, digest, with_tuples
from trainkit.store.fingerprints import is_same_data

Config = TypeVar("Config")
RUNS = Path("runs")


class StoredRun(NamedTuple):
    folder: Path
    stored: dict[str, Any]  # its run.json

    @property
    def is_unfinished(self) -> bool:
        """Whether it has steps to go on from. One that failed before its first checkpoint has none."""
        return bool(list_checkpoints(self.folder)) and not (self.folder / "results.json").exists()


def run_key(kind: type[LaunchOptions], command: Command) -> dict[str, Any]:
    """The given `options` that shape training, and which of them are `local` paths of data."""
    given = {**command.preset, **command.given}
    if command.data_in_dataset_dir:
        given.setdefault("data", command.data_in_dataset_dir)
    options = {name: given[name] for name in sorted(training_names(kind) & given.keys())}
    for name in class_options(kind):
        if given.get(name):  # its file may lie anywhere, and is compared as code
            options[name] = split_class(given[name])[1]
    if command.repeated:
        options["repeat_of"] = plain_path(command.repeated["path"])
    for name in (*DATA_PATHS, *first_inputs(kind)):
        if options.get(name):
            options[name] = plain_path(options[name])
    local = [name for name in DATA_PATHS if options.get(name) and os.path.exists(options[name])]
    return {"options": json.loads(json.dumps(options)), "local": local}  # as run.json holds it


def default_run_folder(kind: type[LaunchOptions], command: Command) -> Path:
    """The folder of this command's run with this code, or else a new one. It stops rather than pass a run over."""
    key = run_key(kind, command)
    name = _default_name(kind, key)
    runs = list(_runs_in_default_folders(name))
    own = _runs_of_command(runs, key)
    code = read_code()
    for run in own:
        if not changed_files(run.stored, code):
            if run.stored["key"]["options"] != key["options"]:
                say(f"note: the data of {run.folder} has moved, and that run goes on")
            return run.folder

    numbered = (RUNS / f"{name}-{number}" for number in itertools.count(2))
    candidates = itertools.chain([RUNS / name], numbered)
    new_folder = next(folder for folder in candidates if not os.path.exists(folder / "run.json"))
    for run in own:
        if run.is_unfinished:
            edited = changed_files(run.stored, code)[0]
            stop_with_both_commands(f"{edited} has changed since it trained", run.folder, new_folder, command.words)
    for run in runs:
        if run.stored["key"] is None and run.is_unfinished and _agrees(kind, run.stored, command.given):
            stop_with_both_commands("an earlier release began", run.folder, new_folder, command.words)
    return new_folder


def stop_with_both_commands(cause: str, unfinished: Path, new_folder: Path, words: Sequence[str]) -> NoReturn:
    raise UserError(
        f"{cause} {unfinished}, which is unfinished.\n"
        f"To go on with it, run:\n  {command_with(*words, '--output-dir', unfinished.absolute())}\n"
        f"To start a new run, run:\n  {command_with(*words, '--output-dir', new_folder.absolute())}"
    )


def _default_name(kind: type[LaunchOptions], key: Values) -> str:
    words = [script_name()]
    if data := key["options"].get("data", defaults_of(kind).get("data")):
        words.append(as_word(data))
    return "-".join([*words, digest(key["options"])[:8]])


def _runs_in_default_folders(own_name: str) -> Iterator[StoredRun]:
    """This script's. One that cannot be read stops the job only if its name says that it is this command's."""
    names = {script_name(), program_name()}  # releases before 0.4.0 recorded a sweep's runs under its own name
    for folder in sorted(folder for name in names for folder in RUNS.glob(f"{glob.escape(name)}-*")):
        is_default_name = re.search(r"-[0-9a-f]{8}(-\d+)?$", folder.name) and "-smoke-" not in folder.name
        if not (is_default_name and os.path.exists(folder / "run.json")):
            continue
        try:
            stored = read_run_json(folder)
        except UserError:
            if folder.name.startswith(own_name):
                raise
            continue
        if stored["script"] == script_name():
            yield StoredRun(folder, stored)
        elif stored["script"] == program_name():  # it may be another script's, so it is never resumed unasked
            yield StoredRun(folder, stored | {"key": None})


def _runs_of_command(runs: list[StoredRun], key: Values) -> list[StoredRun]:
    """Those with this key: one for each version of the code. Without any, those whose data has moved here."""
    runs = [run for run in runs if run.stored["key"]]
    same = [run for run in runs if run.stored["key"]["options"] == key["options"]]
    if same:
        return same

    moved = [run for run in runs if run.is_unfinished and _has_moved(run.stored["key"], key)]
    old_places = {run.folder: run.stored["key"]["options"].get("data") for run in moved}
    namesakes = [run for run in moved if same_name(old_places[run.folder], key["options"].get("data"))]
    moved = namesakes or moved
    if len({old_places[run.folder] for run in moved}) > 1:
        choices = "".join(f"\n  --output-dir {run.folder.absolute()}" for run in moved)
        raise UserError(
            "several unfinished runs have these options, and their data is no longer where it was. Add the one that "
            f"this data belongs to, or a new --output-dir:{choices}"
        )
    return moved


def _has_moved(old_key: Values, key: Values) -> bool:
    """Whether two keys differ only in paths of data, of which the old ones no longer exist."""
    old, new = old_key["options"], key["options"]
    differing = [name for name in old | new if old.get(name) != new.get(name)]
    for name in differing:
        if name not in old_key["local"] or name not in key["local"] or os.path.exists(old[name]):
            return False
        if name != "data" and not same_name(old[name], new[name]):  # that would be another split, or other labels
            return False
    return True


def _agrees(kind: type[LaunchOptions], stored: Values, given: Values) -> bool:
    """Whether a run of an earlier release, which stored no key, has the given options. Its length may differ."""
    common_free = TrainOptions.__dataclass_fields__.keys() - training_names(TrainOptions)
    for name in given.keys() - common_free:
        value = given[name]
        theirs = stored["request"]["values"].get(name)
        is_path = name in (*DATA_PATHS, *first_inputs(kind))
        if value in (theirs, stored["options"].get(name)) or (is_path and same_place(value, theirs)):
            continue
        is_gone = name in DATA_PATHS and theirs and theirs not in DATASET_NAMES and not os.path.exists(theirs)
        if not (is_gone and os.path.exists(os.path.expanduser(value))):
            return False
    return True


def trained_folder(options: LaunchOptions) -> Path:
    """Where this command would have trained, were it not for --eval-only. Its latest code wins."""
    key = options._origin.run_key
    name = _default_name(type(options), key)
    runs = _runs_of_command(list(_runs_in_default_folders(name)), key)
    same_code = [run for run in runs if not changed_files(run.stored, read_code())]
    latest = max(same_code or runs, key=lambda run: run.stored["launches"][-1]["time"], default=None)
    return latest.folder if latest else RUNS / name


def gets_fresh_folder(smoke: bool) -> bool:
    """Nothing tells whether a notebook's cells are still those that began a run."""
    return smoke or in_notebook() or program_name() == "notebook"


def fresh_folder(smoke: bool) -> Path:
    """A name that no job has had. For the main process, which shares it."""
    name = f"{script_name()}-smoke" if smoke else script_name()
    return RUNS / f"{name}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"


def find_run(accelerator: Accelerator, options: Options, *, data: str = "") -> Options:
    """Return the options with the run's folder in `output_dir`, which is fresh for --smoke. Waits for all processes.

    Args:
        accelerator: the job's.
        options: from `parse_options`, which has found the run if the command resumes one.
        data: the fingerprint of a script's own data. A run that began on other data is then refused at once.
    """
    if not options.output_dir:
        folder = on_main(accelerator, fresh_folder, options.smoke)
        return with_values(options, {"output_dir": str(folder)})
    run = own_run(options)
    if data and run and not is_same_data(read_run_json(run)["data_identity"], data):
        refuse_resume(run, [describe_changed_input(options, "data")])
    return options


def set_up_training(accelerator: Accelerator, options: Options) -> Options:
    """Call `start_job` and `find_run`, and return the options with the run's folder. Waits for all processes.

    Args:
        accelerator: built from `accelerator_settings`.
        options: from `parse_options`.
    """
    start_job(accelerator, options)
    return find_run(accelerator, options)


def own_run(options: LaunchOptions) -> Path | None:
    """The run folder, if an earlier launch has begun the run."""
    folder = Path(options.output_dir or "").expanduser()
    if options.output_dir and os.path.exists(folder / "run.json"):
        return folder
    return None


def resumed_run(options: RunOptions) -> Path | None:
    """Return the run whose checkpoint this launch goes on from: its own, or a new fork's parent. None for a new run.

    Args:
        options: from `parse_options`.
    """
    folder = own_run(options)
    if folder and list_checkpoints(folder):
        return folder
    if options.fork:
        return parent_run(options.fork)
    return None


def resumed_config(options: RunOptions, kind: Callable[..., Config]) -> Config | None:
    """Return the model config of `resumed_run`, so that a resume does not need `--init-from` for the model's sizes.

    Args:
        options: from `parse_options`.
        kind: the config's dataclass.
    """
    folder = resumed_run(options)
    config = read_run_json(folder)["model_config"] if folder else None
    return kind(**with_tuples(config)) if config else None
