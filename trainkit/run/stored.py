"""The options that a run has stored in its run.json, and whether this launch agrees with them."""

import json
import os
from collections.abc import Collection
from dataclasses import fields
from pathlib import Path
from typing import Any

from trainkit.errors import UserError
from trainkit.launch.classes import split_class
from trainkit.launch.environment import command_with, program_name, script_name
from trainkit.launch.options import (
    DATA_PATHS,
    DATASET_NAMES,
    DataOptions,
    LaunchOptions,
    Values,
    class_options,
    defaults_of,
    first_inputs,
    flag,
    training_names,
)
from trainkit.old_runs.runs import read_run_json
from trainkit.run.checkpoints import list_checkpoints
from trainkit.run.state import Run
from trainkit.store.weights import is_hub_name

NOT_INHERITED = ("output_dir", "stop_after", "cpu", "grad_accum", "profile")  # they belong to one launch
# A fork's place in the data rests on these, or they act only when a run begins.
FIXED_IN_A_FORK = {"batch_size", "init_from", "recipe", *DataOptions.__annotations__}


def read_own_run(folder: Path, name: str = "run.json") -> dict[str, Any]:
    """The run.json of a run that must be this script's."""
    stored = read_run_json(folder, name)
    check_script(folder, stored["script"])
    return stored


def check_script(path: Path, script: str) -> None:
    if script not in (script_name(), program_name()):  # releases before 0.4.0 recorded a sweep's own name
        raise UserError(f"{path} is a run of {script}, not {script_name()}: use that script, or choose another folder")


def request_of(options: LaunchOptions, asked: Values) -> dict[str, Any]:
    """What run.json keeps for the next launch to read back.

    The values are those from before the script assigned to any, since it will do that again: `options.lr *= 2` must not
    double the learning rate once in each launch.
    """
    origin = options._origin
    values = {**defaults_of(options), **origin.values, **asked}
    typed = [name for name in values if name in origin.typed | origin.typed_before]
    return {"directory": os.getcwd(), "values": values, "typed": typed}


def stored_values(kind: type[LaunchOptions], stored: Values) -> dict[str, Any]:
    """The options that a run passes on. One that the script has gained since then has its default."""
    defaults = defaults_of(kind)
    values = {name: stored["request"]["values"].get(name, default) for name, default in defaults.items()}
    for name in (*NOT_INHERITED, *class_options(kind)):
        values.pop(name, None)
    if "workers" not in stored["request"]["typed"]:  # the default follows the machine
        values.pop("workers", None)

    directory = stored["request"]["directory"]
    if directory == os.getcwd():
        return values
    texts = [spec.name for spec in fields(kind) if spec.type in (str, str | None)]
    paths = [name for name in texts if values.get(name) and values[name] != defaults[name]]
    return values | {name: _from_any_directory(name, values, directory) for name in paths}


def _from_any_directory(name: str, values: Values, directory: str) -> str:
    """An option's value, made absolute if it is the path of a file in the run's working directory."""
    value = values[name]
    if name == "data" and value.lower() in DATASET_NAMES:
        return value
    is_inside_data = name in DATA_PATHS[1:] and os.path.exists(Path(directory, values.get("data", ""), value))
    if is_inside_data or not os.path.exists(Path(directory, value)):
        return value
    return str(Path(directory, value))


def changed_options(options: LaunchOptions, stored: Values, names: Collection[str]) -> dict[str, tuple[Any, Any]]:
    """Those of `names` that differ from the run's, each with its value then and now.

    A value is unchanged if the run was given it, or if the run's script turned what it was given into it.
    """
    used = defaults_of(options) | stored["options"]
    given = stored_values(type(options), stored)
    changes: dict[str, tuple[Any, Any]] = {}
    for name in sorted(names):
        was = used[name]
        now = json.loads(json.dumps(getattr(options, name)))  # as run.json would hold it
        if isinstance(now, dict):  # a config, whose keys are reported one by one
            changes |= {key: (was.get(key), now.get(key)) for key in was | now if was.get(key) != now.get(key)}
        elif now not in (was, given.get(name, was)):
            changes[name] = was, now
    return changes


def describe_changes(options: LaunchOptions, stored: Values, names: Collection[str]) -> list[str]:
    descriptions = []
    for name, (was, now) in changed_options(options, stored, names).items():
        subject = flag(name) if name in names else name  # the key of a config has no flag
        descriptions.append(f"{subject} was {was!s:.200}, is now {now!s:.200}")
    return descriptions


def check_classes(options: LaunchOptions, stored: Values) -> None:
    """A run does not pass on a class, so the user must type it again. Its file is compared as the other code is."""
    for name in class_options(options):
        then = stored["options"].get(name)
        now = getattr(options, name)
        if then and not now:
            path = os.path.join(stored["request"]["directory"], os.path.expanduser(then))
            raise UserError(
                f"that run had {flag(name)} {then}, and code is imported only from a flag that you type. "
                f"If you trust that file, run:\n  {command_with(*options._origin.words, flag(name), path)}"
            )
        is_other = now and (not then or split_class(then)[1] != split_class(now)[1])
        if is_other and not options._origin.is_repeat:
            raise UserError(f"that run had {flag(name)} {then}, and cannot go on as {now}: start a new run")


def class_flags(options: LaunchOptions) -> list[str]:
    """The typed flags that name classes, for a command that can be pasted in any working directory."""
    words = []
    for name in class_options(options):
        if typed := getattr(options, name):
            path, class_name = split_class(typed)
            words += [flag(name), f"{path}:{class_name}"]
    return words


def check_same_run(run: Run, stored: Values, same_data: bool) -> None:
    """Refuse a launch that is not the experiment which its run folder holds."""
    options = run.options
    before = defaults_of(options) | stored["options"]
    names = training_names(options)
    if same_data:  # wherever it lies now
        names.discard("data")
        names -= {name for name in names.intersection(DATA_PATHS) if same_name(before[name], getattr(options, name))}
    for name in first_inputs(options):
        if _is_same_start(run.folder, before[name], getattr(options, name)):
            names.discard(name)
    refuse_resume(run.folder, describe_changes(options, stored, names))

    # A resumed run does not read --init-from again, so its fingerprint is not compared.
    sources = {name: value for name, value in stored["sources"].items() if name != "init_from"}
    refuse_resume(run.folder, _changed_inputs(run, sources, same_data))


def check_fork(run: Run, parent: Values, same_data: bool) -> None:
    """Refuse a change under which a fork cannot go on from its parent's place."""
    names = {*FIXED_IN_A_FORK, *first_inputs(run.options)} & training_names(run.options)
    names.discard("fork")
    if same_data:
        names.discard("data")
    refuse_fork(describe_changes(run.options, parent, names))
    refuse_fork(_changed_inputs(run, parent["sources"], same_data))


def _changed_inputs(run: Run, stored_sources: Values, same_data: bool) -> list[str]:
    names = [name for name, value in run.sources.items() if stored_sources.get(name, value) != value]
    if not same_data:
        names.insert(0, "data")
    return [describe_changed_input(run.options, name) for name in names]


def describe_changed_input(options: LaunchOptions, name: str) -> str:
    if not hasattr(options, name):
        return f"the contents of the {name} have changed"
    return f"the contents of {flag(name)} {getattr(options, name)} have changed"


def _is_same_start(run: Path, before: str | None, now: str | None) -> bool:
    """A checkpoint makes the first inputs needless, so those that are gone may be left out or found elsewhere."""
    if same_place(before, now):
        return True
    if not before or not list_checkpoints(run) or os.path.exists(os.path.expanduser(before)):
        return False
    if now and is_hub_name(before, 2):  # a model on the hub has not gone
        return same_name(before, now)
    return True


def plain_path(path: str) -> str:
    """One spelling for each place, whether or not it exists. A run folder stands for its model/."""
    place = Path(os.path.realpath(os.path.expanduser(path)).removesuffix("/model"))
    if place.is_relative_to(os.getcwd()):  # which stays the same when a project moves, with its data and its runs
        place = place.relative_to(os.getcwd())
    return str(place)


def same_place(one: str | None, other: str | None) -> bool:
    if one and other:
        return plain_path(one) == plain_path(other)
    return one == other


def same_name(one: str | None, other: str | None) -> bool:
    if one and other:
        return Path(one).name == Path(other).name
    return one == other


def refuse_resume(run: str | Path, changes: list[str]) -> None:
    if changes:
        raise UserError(f"{run} holds another experiment ({'; '.join(changes)}): undo that, or use a new --output-dir")


def refuse_fork(changes: list[str]) -> None:
    if changes:
        raise UserError(
            f"a fork or a repeat cannot make this change ({'; '.join(changes)}): undo it, or start a new run, "
            "which --init-from can give the other's weights"
        )
