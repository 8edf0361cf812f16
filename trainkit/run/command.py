"""What the user asked for: the flags, and the file or the preset that --config names."""

import io
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trainkit.errors import exit_on_error
from trainkit.launch.classes import load_class
from trainkit.launch.environment import adopt_ranks, script_arguments
from trainkit.launch.options import LaunchOptions, RunOptions, class_options, defaults_of, has_flag, overlay
from trainkit.launch.parsing import typed_flags
from trainkit.launch.presets import as_options, find_preset, read_yaml
from trainkit.run.checkpoints import list_checkpoints
from trainkit.run.code import read_code
from trainkit.run.stored import check_script, read_own_run
from trainkit.store.files import read_json
from trainkit.transcript import start_transcript


@dataclass
class Command:
    """A script may add to `given` and `preset` before it settles its options. Both help to name a new run's folder."""

    words: tuple[str, ...]
    given: dict[str, Any]  # the flags, laid over any --config file. A resumed run refuses those that contradict it
    preset: dict[str, Any] = field(default_factory=dict)  # defaults for a new run, such as those of a named --config
    repeated: dict[str, Any] = field(default_factory=dict)  # the run.json that --config names
    data_in_dataset_dir: str = ""  # the --data that a --dataset-dir stands for, unless that was typed


def read_flags(kind: type[LaunchOptions], argv: Sequence[object] | None, configs: str | None) -> Command:
    """The first thing that a job does. `tk.read_command` has the arguments."""
    _prepare_process(kind)
    words = script_arguments() if argv is None else [str(word) for word in argv]
    typed = typed_flags(kind, words)
    for name in class_options(kind):
        load_class(typed.get(name))  # its file is part of the code, which helps to choose the run folder

    config = typed.get("config")
    path = Path(config or "").expanduser()
    repeated = _job_to_repeat(kind, path) if config else {}
    is_scripts_own = has_flag(kind, "config")
    if repeated or not is_scripts_own:
        typed.pop("config", None)

    command = Command(tuple(words), overlay(kind, typed), repeated=repeated)
    if not config or repeated or (is_scripts_own and not configs):
        return command
    values = _read_config(kind, find_preset(config, configs) if configs else path)
    if path.is_file():
        command.given = overlay(kind, values, typed)
    else:
        command.preset = values
    return command


def _prepare_process(kind: type[LaunchOptions]) -> None:
    sys.excepthook = exit_on_error
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a file's name need not be printable
    if issubclass(kind, RunOptions):
        start_transcript()
    adopt_ranks()
    read_code()  # now, as the files may be edited while the data loads


def _read_config(kind: type[LaunchOptions], path: Path) -> dict[str, Any]:
    values = read_yaml(path)
    values.pop("name", None)  # the originals' files have one
    return as_options(kind, values, path)


def _job_to_repeat(kind: type[LaunchOptions], path: Path) -> dict[str, Any]:
    """What a run.json or a results.json records, in the form of the first. Empty for any other --config."""
    if (path / "run.json").is_file():
        path /= "run.json"
    if path.suffix != ".json" or not path.is_file():
        return {}
    content = read_json(path)
    if "data_identity" in content:
        return _run_to_repeat(path)
    if "script" not in content.get("settings", ()):
        return {}

    settings = content["settings"]
    check_script(path, settings["script"])
    typed = [name for name, default in defaults_of(kind).items() if settings.get(name, default) != default]
    return {
        "path": str(path),
        "options": settings,
        "request": {"directory": os.getcwd(), "values": settings, "typed": typed},
        "history": [{"precision": settings["precision"]}],
    }


def _run_to_repeat(path: Path) -> dict[str, Any]:
    stored = read_own_run(path.parent, path.name)
    stored["path"] = str(path)
    if checkpoints := list_checkpoints(path.parent):
        stored["gathers"] = read_json(checkpoints[0] / "progress.json")["progress"].get("gathers")
    if stored["parent"]:  # a fork is repeated from the same checkpoint, though its parent may have gone on
        stored["request"]["values"]["fork"] = stored["parent"]["checkpoint"]
    return stored
