"""Claim an output folder, so that one job writes to it at a time, and no result is replaced by a different one."""

import fcntl
import os
from collections.abc import Collection
from pathlib import Path
from typing import IO

from accelerate import Accelerator

from trainkit.errors import UserError, blame, say
from trainkit.launch.environment import script_name
from trainkit.launch.job import on_main
from trainkit.launch.options import LaunchOptions, RunOptions, defaults_of, training_options
from trainkit.launch.timeouts import set_timeout
from trainkit.old_runs.runs import output_owners
from trainkit.run.find import RUNS, fresh_folder, gets_fresh_folder, trained_folder
from trainkit.store.files import as_word, digest, read_json, remove_drafts, set_aside, write_json

LOCK = ".run.lock"
OWNERS = ".outputs.json"  # for each name in a folder, the script, the command and the inputs that wrote it
_locks: list[IO[str]] = []  # they belong to the process, and are held for as long as they are open


def output_folder(accelerator: Accelerator, options: LaunchOptions) -> Path:
    """Return `--output-dir`, or a folder that is named from the options, without claiming it. Waits for all processes.

    Args:
        accelerator: the job's.
        options: from `parse_options`. With `--smoke`, and in a notebook, each call names a fresh folder.
    """
    if options.output_dir:
        return Path(options.output_dir).expanduser()
    if gets_fresh_folder(options.smoke):
        return on_main(accelerator, fresh_folder, options.smoke)
    if isinstance(options, RunOptions):  # and so --eval-only, or it would have its folder by now
        return trained_folder(options)
    words = [script_name()]
    if data := getattr(options, "data", None):
        words.append(as_word(data))
    return RUNS / "-".join([*words, options_digest(options)[:8]])


def options_digest(options: LaunchOptions) -> str:
    """Of the options that shape a job's result. Defaults are left out, so that a new option renames no folder."""
    defaults = defaults_of(options)
    chosen = {name: value for name, value in training_options(options).items() if value != defaults[name]}
    if chosen.get("data"):
        chosen["data"] = os.path.normpath(chosen["data"])  # photos, photos/ and ./photos are one dataset
    return digest(chosen)


def claim_output(accelerator: Accelerator, options: LaunchOptions, names: tuple[str, ...], inputs: str = "") -> Path:
    """Lock and return the output folder of a job that trains nothing. Waits for all processes.

    Args:
        accelerator: the job's.
        options: from `parse_options`. Only a job with the same ones may write `names` again.
        names: the files and folders that the job will write there.
        inputs: a fingerprint of what it reads, such as a model. If that has changed, the earlier output is moved aside.
    """
    folder = output_folder(accelerator, options)
    set_timeout(options.timeout_minutes)  # such a job's set-up ends here
    return on_main(accelerator, claim_folder, folder, names, options_digest(options), inputs)


def claim_folder(folder: Path, names: Collection[str], command: str | None = None, inputs: str = "") -> Path:
    """Lock any folder until `finish_job`, and return it. For the main process.

    Args:
        folder: it is made if it does not exist.
        names: the files and folders that the job will write. It is refused if another command wrote one of them.
        command: any text that tells this command from others. Without it, none of `names` may exist.
        inputs: a fingerprint of what the job reads. If that has changed, the earlier output is moved aside.
    """
    with blame(f"--output-dir {folder}", OSError, ValueError):
        folder.mkdir(parents=True, exist_ok=True)
        _lock(folder)
        existing = [name for name in names if (folder / name).exists()]
        if command is not None:
            _take_over(folder, names, existing, [script_name(), command, inputs])
        elif existing:
            _refuse(folder, existing[0])
        remove_drafts(folder)
    return folder


def _take_over(folder: Path, names: Collection[str], existing: list[str], owner: list[str]) -> None:
    """Record `owner` as that of `names`, if the same command wrote those that exist."""
    script, command, _ = owner
    owners = read_json(folder / OWNERS) if (folder / OWNERS).exists() else output_owners(folder)
    for name in existing:
        if owners.get(name, [])[:2] not in ([script, command], [script, ""]):  # format 1 recorded no command
            _refuse(folder, name)
    if (folder / "run.json").exists():  # only its trainer writes to a run
        _refuse(folder, "run.json")
    if stale := [folder / name for name in existing if owners[name] != owner]:
        say(f"note: the earlier output may be of other inputs, and is kept in {set_aside(*stale)}")
    write_json(folder / OWNERS, owners | dict.fromkeys(names, owner))


def _refuse(folder: Path, name: str) -> None:
    raise UserError(f"{folder} already holds {name} from another command: choose another --output-dir")


def _lock(folder: Path) -> None:
    """The system drops this lock when its owner dies, and forked loader workers do not inherit it."""
    lock = (folder / LOCK).open("a")
    _locks.append(lock)
    try:
        fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError) as error:
        raise UserError(f"another launch is writing to {folder}: stop it, or choose another --output-dir") from error
    except OSError as error:
        say(f"warning: {folder} cannot be locked ({error.strerror}), so a second launch into it would not be noticed")


def release_folders() -> None:
    while _locks:
        _locks.pop().close()
