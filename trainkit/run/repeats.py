"""A repeat, by `--config RUN/run.json`, has that run's options. It must also have its data and its code."""

from pathlib import Path
from typing import Any

from trainkit.errors import UserError, say
from trainkit.launch.environment import command_with
from trainkit.launch.options import (
    DataOptions,
    LaunchOptions,
    Values,
    defaults_of,
    flag,
    has_flag,
    training_names,
    was_typed,
)
from trainkit.run.code import TASKS, Code, changed_files
from trainkit.run.git import library_commit
from trainkit.run.state import Run
from trainkit.run.stored import describe_changed_input
from trainkit.version import VERSION

# A repeat that is given one of these is meant to have other data.
CHOOSE_THE_DATA = training_names(DataOptions) - {*LaunchOptions.__annotations__, "image_size"}


def check_repeat(run: Run, code: Code, same_data: bool) -> dict[str, Any]:
    """Stop unless this launch has the inputs of the run that it repeats. Returns what run.json says about that run."""
    options = run.options
    original = options._origin.stored
    version = original["versions"].get("accelerate-vision")
    commit = original.get("library_commit")
    is_other_library = (version, commit) != (VERSION, library_commit())

    edited = changed_files(original, code)
    if is_other_library:  # a repeat cannot use the run's copy of the tasks
        edited = [name for name in edited if not name.startswith(TASKS)]
    changes = [f"{code.files[name].path} has changed" for name in edited]

    def is_typed(name: str) -> bool:
        return was_typed(options, name, this_launch=True)

    if not same_data and not any(map(is_typed, CHOOSE_THE_DATA)):
        changes.append(describe_changed_input(options, "data"))
    for name, fingerprint in run.sources.items():
        if original["sources"].get(name, fingerprint) != fingerprint and not is_typed(name):
            changes.append(describe_changed_input(options, name))
    if changes:
        raise UserError(
            f"this would not repeat {Path(original['path']).parent}: {'; '.join(changes)}.\n"
            f"To start a new run with its options, run:\n  {command_with(*_flags_of(options, original))}"
        )

    if is_other_library:
        say(f"note: the run was trained with another version of accelerate-vision ({version}, at commit {commit})")
    return {"run": str(Path(original["path"]).parent.resolve()), "version": version, "library_commit": commit}


def _flags_of(options: LaunchOptions, original: Values) -> list[str]:
    """What was typed for the run or for the repeat, and the options whose defaults are no longer the run's."""
    defaults = defaults_of(options)
    words = []
    for name, default in defaults.items():
        value = options._origin.values.get(name, default)
        has_other_default = original["defaults"].get(name, default) != default
        is_wanted = was_typed(options, name) or has_other_default or (name == "grad_accum" and value != default)
        is_file_of_options = name == "config" and Path(str(value)).suffix  # its options count as typed
        if not is_wanted or value in (None, []) or is_file_of_options or not has_flag(type(options), name):
            continue
        if isinstance(value, list):
            words += [flag(name), *map(str, value)]
        else:
            words.append(f"{flag(name)}={value}")
    return words
