"""Write checkpoints that are complete or absent, and find the newest. restore.py loads them."""

import pickle
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

import torch
from accelerate.utils import load
from safetensors import SafetensorError
from torch.serialization import get_unsafe_globals_in_checkpoint

from trainkit.errors import UserError, one_line, say
from trainkit.launch.devices import without_unused_gpus
from trainkit.run import prepared
from trainkit.run.checks.set_up import check_all_is_checkpointed, check_nothing_else_is_sharded
from trainkit.run.metrics import collect, flush_logs
from trainkit.run.per_process import save_per_process
from trainkit.run.replicas import check_shared_state, check_weights
from trainkit.run.sharding import gathered
from trainkit.run.state import Run
from trainkit.run.thawing import note_changes
from trainkit.store.files import FORMAT_VERSION, checksum, publish, read_json, write_json

DRAFTS = ".drafts"  # inside the run folder; whatever is in it is incomplete
STATE = "state.pt"  # `run.state`, in a checkpoint
PLAIN_STATE = "keep tensors and plain values, or allow your own class with torch.serialization.add_safe_globals"
# The system's words for it, and torch's, which reports only a failed stream.
FULL_DISK = "No space left|quota exceeded|File too large|PytorchStreamWriter failed|unexpected pos|iostream error"


@contextmanager
def drafting(run: Run, name: str) -> Iterator[Path]:
    """Yields a folder to fill and then publish. A failure removes it."""
    draft = run.folder / DRAFTS / name
    try:
        draft.mkdir(parents=True, exist_ok=True)
        yield draft
    except (OSError, RuntimeError, SafetensorError) as error:
        may_be_full = re.search(FULL_DISK, str(error))
        if isinstance(error, RuntimeError) and not may_be_full:
            raise
        if not may_be_full:
            shutil.rmtree(draft, ignore_errors=True)
            raise UserError(f"cannot write {name} in {run.folder}: {one_line(error)}") from error
        free = shutil.disk_usage(run.folder).free // 2**20
        shutil.rmtree(draft, ignore_errors=True)
        raise UserError(
            f"cannot write {name} in {run.folder}, with {free:,} MiB free ({one_line(error)}). If the disk or your "
            "quota is full, make room and run the same command: earlier checkpoints are whole"
        ) from error


def save_checkpoint(run: Run) -> None:
    """Save all that a resume needs, unless a weight or a metric has gone wrong. Waits for all processes."""
    accelerator = run.accelerator
    name = f"step-{run.progress.step}"
    began = time.perf_counter()
    collect(run)
    check_weights(run)
    check_nothing_else_is_sharded(run)
    check_all_is_checkpointed(run)  # an optimiser may have gained parameters
    check_shared_state(run)
    run.progress.seconds = began - run.clock.began
    note_changes(run)

    # Every process writes its part of a draft.
    with drafting(run, name) as draft:
        modules = prepared.checkpointed_modules(accelerator)
        with gathered(modules, prepared.optimizers(accelerator)), without_unused_gpus(accelerator):
            accelerator.save_state(str(draft))
        save_per_process(run, draft)
        if run.hook_state:
            run.hook_state.save(draft)
        if run.state and accelerator.is_main_process:
            torch.save(run.state, draft / STATE)
    accelerator.wait_for_everyone()

    # One rename then makes it a checkpoint.
    if accelerator.is_main_process:
        with drafting(run, name) as draft:
            _publish_checkpoint(run, draft)
    accelerator.wait_for_everyone()
    run.clock.saved_at = time.monotonic()
    run.clock.interval.saving += time.perf_counter() - began


def _publish_checkpoint(run: Run, draft: Path) -> None:
    for file in [*draft.glob("custom_checkpoint_*.pkl"), *draft.glob(STATE)]:
        _check_is_plain(file)
    flush_logs(run)
    stored = {
        "format_version": FORMAT_VERSION,
        "progress": asdict(run.progress),
        "files": {file.name: checksum(file) for file in draft.iterdir()},
        "bad_images": asdict(run.bad_images),
        "data_folder": data_folder(run),
    }
    write_json(draft / "progress.json", stored)

    # A step that was saved before its evaluation is saved again after it. The first copy stays whole until then.
    target = run.folder / "checkpoints" / draft.name
    if target.exists():
        shutil.rmtree(_superseded(target), ignore_errors=True)
        target.rename(_superseded(target))
    publish(draft, target)
    shutil.rmtree(_superseded(target), ignore_errors=True)

    for old in list_checkpoints(run.folder)[run.options.keep_checkpoints :]:
        shutil.rmtree(old.rename(draft.parent / old.name))  # moved first, so that no half of one is left


def data_folder(run: Run) -> str:
    """What the names of the run's images begin with."""
    data = getattr(run.options, "data", None) or ""
    return f"{Path(str(data)).expanduser()}/"


def _superseded(checkpoint: Path) -> Path:
    return checkpoint.with_name(f"{checkpoint.name}.superseded")


def _check_is_plain(file: Path) -> None:
    """Stop at state that a resume would refuse, before more work depends on it."""
    try:
        load(file, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError as error:
        kinds = ", ".join(get_unsafe_globals_in_checkpoint(file))
        raise UserError(
            f"the script's state holds objects that a resume would refuse ({kinds}): {PLAIN_STATE}"
        ) from error


def list_checkpoints(folder: Path) -> list[Path]:
    """Newest first. Of two at one step, the superseded one comes second."""
    found = folder.glob("checkpoints/step-*")
    whole = [path for path in found if re.fullmatch(r"step-\d+(\.superseded)?", path.name)]
    return sorted(whole, key=lambda path: (step_of(path), not path.suffix), reverse=True)


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.stem.removeprefix("step-"))


def damage_of(checkpoint: Path) -> str | None:
    """In words. None if every file has the checksum that it was saved with."""
    try:
        stored = read_json(checkpoint / "progress.json")
    except UserError as error:
        if error.__cause__ is None:  # it was read well, and is from a later release
            raise
        return "progress.json cannot be read"
    if not isinstance(stored.get("files"), dict) or not isinstance(stored.get("progress"), dict):
        return "progress.json is incomplete"
    for name, expected in stored["files"].items():
        if not (checkpoint / name).is_file() or checksum(checkpoint / name) != expected:
            return f"{name} is missing, cut short or altered"
    return None


def newest_checkpoint(folder: Path, set_aside: bool = False) -> Path | None:
    """The newest whole checkpoint. With `set_aside`, newer ones are renamed so that their steps can be saved."""
    damaged = {}
    for checkpoint in list_checkpoints(folder):
        if damage := damage_of(checkpoint):
            damaged[checkpoint] = damage
            continue
        for path, damage in damaged.items():
            say(f"warning: {path} is damaged ({damage}), so {checkpoint.name} is used")
            if set_aside:
                path.rename(path.with_name(f"{path.name}.damaged-{time.time_ns()}"))
        return checkpoint
    if damaged:
        path, damage = next(iter(damaged.items()))
        raise UserError(
            f"{path} is damaged ({damage}) and no earlier checkpoint is whole: restore it, or use a new --output-dir"
        )
    return None
