"""Whether a launch is the experiment that a run folder holds."""

import os
import shutil
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainkit.errors import UserError, say
from trainkit.launch.job import real_precision
from trainkit.launch.options import defaults_of, flag, training_options
from trainkit.run.checkpoints import list_checkpoints, step_of
from trainkit.run.naming import (
    DATA_PATHS,
    first_inputs,
    same_name,
    same_place,
    script_digest,
    script_name,
    similar_runs,
)
from trainkit.run.state import Run
from trainkit.store.files import digest, read_json, replacing
from trainkit.store.weights import is_hub_name

LOCK = ".run.lock"  # in the run folder


def check_same_run(run: Run, stored: dict[str, Any], data: str) -> None:
    if not {"format_version", "script", "options", "data_identity"} <= stored.keys():
        raise UserError(f"{run.folder} holds another program's run.json: choose another --output-dir")
    if stored["script"] != script_name():
        theirs = stored["script"]
        raise UserError(f"{run.folder} is a run of {theirs}, not {script_name()}: choose another --output-dir")
    old = {**defaults_of(run.options), **stored["options"]}  # an option added since then had its default
    new = training_options(run.options)
    same_data = stored["data_identity"] == data
    if same_data:  # wherever it lies now
        del new["data"]
        new = {name: value for name, value in new.items() if not (name in DATA_PATHS and same_name(value, old[name]))}
    for name in first_inputs(run.options):
        if name in new and _is_the_same_start(run, name, old[name], new[name]):
            del new[name]

    pairs: dict[str, tuple[Any, Any]] = {}
    for name, value in new.items():
        if isinstance(value, dict):  # a config, whose keys are named one by one
            pairs |= {key: (old[name].get(key), value.get(key)) for key in old[name] | value}
        else:
            pairs[flag(name)] = old[name], value
    changes = [f"{name} was {a!s:.200}, is now {b!s:.200}" for name, (a, b) in pairs.items() if digest(a) != digest(b)]
    kept = stored.get("sources", {})
    same_sources = all(kept.get(name, value) == value for name, value in run.sources.items() if name != "init_from")
    if not changes and not (same_data and same_sources):
        changes = [f"the contents of --data {run.options.data}, or of another input, have changed"]
    if changes:
        raise UserError(
            f"{run.folder} holds another experiment ({'; '.join(changes)}): undo that, or use a new --output-dir"
        )


def _is_the_same_start(run: Run, name: str, before: str | None, now: str | None) -> bool:
    """A checkpoint makes the first inputs needless, so those that are gone may be left out or found elsewhere."""
    if same_place(before, now):
        return True
    if not before or not list_checkpoints(run.folder) or os.path.exists(os.path.expanduser(before)):
        return False
    if now and is_hub_name(before, 2) and not same_name(before, now):
        return False  # a model on the hub has not gone, and this is another
    say(f"note: {flag(name)} was {before}; the run needs it no longer, and goes on from its checkpoint")
    return True


def point_to_similar_runs(run: Run) -> None:
    """Only to those that this command could resume."""
    for other, differing in similar_runs(run.folder.parent, run.options):
        same_data = read_json(other / "run.json").get("data_fingerprint") == run.record.data_fingerprint
        is_stopped = list_checkpoints(other) and not (other / "results.json").exists() and not _is_locked(other)
        if differing and same_data and is_stopped:
            say(
                f"warning: this starts from nothing, and the unfinished run {other} differs only in "
                f"{' and '.join(map(flag, differing))}: to resume that instead, give --output-dir {other}"
            )


def _is_locked(folder: Path) -> bool:
    with suppress(OSError), (folder / LOCK).open("r+") as lock:
        try:
            os.lockf(lock.fileno(), os.F_TEST, 0)
        except (BlockingIOError, PermissionError):
            return True
    return False


def history_of(run: Run, stored: dict[str, Any]) -> list[dict[str, Any]]:
    """What a resume may change, and yet shapes the result. There is an entry for each step from which it differed."""
    now = {
        "total_steps": run.total_steps,
        "data": run.record.data_fingerprint,
        "code": script_digest(),
        "precision": real_precision(run.accelerator),
        "micro_batches": run.accelerator.num_processes * run.options.grad_accum,
    }
    step = max(map(step_of, list_checkpoints(run.folder)), default=0)
    unrecorded = [{"from_step": 0, "total_steps": stored.get("total_steps")}]  # of an earlier release
    history = [entry for entry in stored.get("history", unrecorded) if entry["from_step"] < step]
    if not history or history[-1] != history[-1] | now:
        history.append({"from_step": step, **now})
    return history


def _script_copy() -> str | None:
    """Where in a run folder the script's present text belongs."""
    return f"code/{script_name()}-{script_digest()}.py" if script_digest() else None


def keep_script(folder: Path) -> str | None:
    copy = _script_copy()
    if copy and not (folder / copy).exists():
        with replacing(folder / copy) as draft:
            shutil.copyfile(sys.argv[0], draft)
    return copy


def warn_if_edited(run: Run, stored: dict[str, Any]) -> None:
    before = stored.get("script_copy")
    if before and before != _script_copy():
        say(
            f"warning: {sys.argv[0]} has changed since it trained this run; its text then is {run.folder / before}. "
            "To train the new code from the start, use a new --output-dir"
        )
