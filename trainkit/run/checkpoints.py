"""Checkpoints that are complete or absent, and a resume that is exact."""

import pickle
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import DynamoBackend, load, patch_environment
from safetensors import SafetensorError
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.serialization import get_unsafe_globals_in_checkpoint
from torch.utils._pytree import tree_leaves, tree_map_only

from trainkit.compression.hook import load_residuals, save_residuals
from trainkit.data.bad_images import Tally
from trainkit.errors import UserError, blame, one_line, say, say_once
from trainkit.launch.environment import shard_count
from trainkit.launch.job import on_main
from trainkit.old_runs import complete_progress
from trainkit.run.compression import compress_gradients
from trainkit.run.metrics import collect, flush_logs, start_logs
from trainkit.run.replicas import check_weights, set_up_ddp
from trainkit.run.schedules import adopt_schedulers, rebuilding
from trainkit.run.sharding import gathered, splitting
from trainkit.run.state import Clock, Progress, Run
from trainkit.run.thawing import add_groups_again, note_changes
from trainkit.store.files import FORMAT_VERSION, checksum, publish, read_json, write_json

DRAFTS = ".drafts"  # inside the run folder; whatever is in it is incomplete
WEIGHTS_ONLY = {"TORCH_FORCE_WEIGHTS_ONLY_LOAD": "1", "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "0"}
PLAIN_STATE = "keep tensors and plain values, or allow your own class with torch.serialization.add_safe_globals"
# The system's words for it, and torch's, which reports only a failed stream.
FULL_DISK = "No space left|quota exceeded|File too large|PytorchStreamWriter failed|unexpected pos|iostream error"
STATE = "state.pt"  # `run.state`, in a checkpoint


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
        free = shutil.disk_usage(run.folder).free // 2**20 if may_be_full else 0
        shutil.rmtree(draft, ignore_errors=True)
        if not may_be_full:
            raise UserError(f"cannot write {name} in {run.folder}: {one_line(error)}") from error
        raise UserError(
            f"cannot write {name} in {run.folder}, with {free:,} MiB free ({one_line(error)}). If the disk or your "
            "quota is full, make room and run the same command: earlier checkpoints are whole"
        ) from error


def save_checkpoint(run: Run) -> None:
    """Waits for all processes."""
    accelerator = run.accelerator
    name = f"step-{run.progress.step}"
    began = time.perf_counter()
    collect(run)
    check_weights(run)
    run.progress.seconds = began - run.clock.began
    note_changes(run)
    check_nothing_else_is_sharded(run)
    with drafting(run, name) as draft:
        with gathered(checkpointed_modules(run), accelerator._optimizers):
            accelerator.save_state(str(draft))
        if run.compression:
            save_residuals(run.compression, draft)
        if run.state and accelerator.is_main_process:
            torch.save(run.state, draft / STATE)
    accelerator.wait_for_everyone()
    if accelerator.is_main_process:
        with drafting(run, name) as draft:
            _publish_checkpoint(run, draft)
    accelerator.wait_for_everyone()
    run.clock.saved_at = time.monotonic()
    run.clock.interval.saving += time.perf_counter() - began


def checkpointed_modules(run: Run) -> list[nn.Module]:
    objects = [*run.accelerator._models, *run.accelerator._custom_objects]
    return [each for each in objects if isinstance(each, nn.Module)]


def check_nothing_else_is_sharded(run: Run) -> None:
    """Of such state, only the main process's part would be saved."""
    states = [
        run.state,
        *(each.state_dict() for each in run.accelerator._custom_objects if not isinstance(each, nn.Module)),
    ]
    if any(isinstance(each, DTensor) for each in tree_leaves(states)):
        raise UserError(
            "run.state or a registered object holds sharded tensors: keep them in a copy.deepcopy of the model, "
            "and give that to accelerator.register_for_checkpointing"
        )


def _publish_checkpoint(run: Run, draft: Path) -> None:
    for file in [*draft.glob("custom_checkpoint_*.pkl"), *draft.glob(STATE)]:
        _check_is_plain(file)
    flush_logs(run)
    checksums = {file.name: checksum(file) for file in draft.iterdir()}
    stored = {"format_version": FORMAT_VERSION, "progress": asdict(run.progress), "files": checksums}
    stored["bad_images"] = asdict(run.bad_images)
    stored["data_folder"] = _data_folder(run)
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


def _data_folder(run: Run) -> str:
    """As the names of its images begin."""
    return f"{Path(run.options.data).expanduser()}/"


def _superseded(checkpoint: Path) -> Path:
    return checkpoint.with_name(f"{checkpoint.name}.superseded")


def _check_is_plain(file: Path) -> None:
    """Warn now of state that a resume would refuse."""
    try:
        load(file, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError:
        kinds = ", ".join(get_unsafe_globals_in_checkpoint(file))
        say_once(f"warning: the script's state holds objects that a resume will refuse ({kinds}): {PLAIN_STATE}")


def list_checkpoints(folder: Path) -> list[Path]:
    """Newest first."""
    found = folder.glob("checkpoints/step-*")
    whole = [path for path in found if re.fullmatch(r"step-\d+(\.superseded)?", path.name)]
    return sorted(whole, key=lambda path: (step_of(path), not path.suffix), reverse=True)


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.stem.removeprefix("step-"))


def damage_of(checkpoint: Path) -> str | None:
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
    for path, damage in damaged.items():
        raise UserError(
            f"{path} is damaged ({damage}) and no earlier checkpoint is whole: restore it, or use a new --output-dir"
        )
    return None


def resume(run: Run, prepared: nn.Module, *others: nn.Module) -> None:
    """Load the newest whole checkpoint, if there is one, and start the logs. Waits for all processes.

    Call it once, with every prepared model, after all that a checkpoint should hold has been prepared or registered.
    It calls `compress_gradients` on the first.
    """
    compress_gradients(run, prepared)
    for net in (prepared, *others):
        set_up_ddp(run, net)
        if run.accelerator.state.dynamo_plugin.backend != DynamoBackend.NO:
            # The next compiled call of any model may write over a CUDA graph's outputs.
            net.register_forward_hook(lambda _, __, outputs: tree_map_only(Tensor, Tensor.clone, outputs))
    if run.compression:  # that pass went through the hook
        run.compression.residuals.clear()
        run.compression.factors.clear()
    checkpoint = on_main(run.accelerator, newest_checkpoint, run.folder, True)
    run.first_groups = [len(optimizer.param_groups) for optimizer in run.accelerator._optimizers]
    built = adopt_schedulers(run)
    if checkpoint is not None:
        run.progress = _read_progress(run, checkpoint)
        with rebuilding(run, built):
            _load_state(run, checkpoint)
        say(f"resuming from step {run.progress.step} of {run.total_steps}")
    run.progress.built = built
    if run.compression:
        run.compression.step = run.progress.step
    run.restored = count_checkpointed(run)
    start_logs(run, run.progress.next_step)
    now = time.perf_counter()
    run.clock = Clock(
        first_step=run.progress.step, step=run.progress.step, read_at=now, began=now - run.progress.seconds
    )


def count_checkpointed(run: Run) -> int:
    """The objects whose state a checkpoint holds. Accelerate lists them privately only."""
    accelerator = run.accelerator
    lists = accelerator._models, accelerator._optimizers, accelerator._schedulers, accelerator._custom_objects
    return sum(map(len, lists)) + (run.compression is not None)


def _read_progress(run: Run, checkpoint: Path) -> Progress:
    stored = complete_progress(read_json(checkpoint / "progress.json"), run.folder)
    progress = Progress(**stored["progress"])
    before = stored["data_folder"]
    earlier = Tally()
    for part, faults in stored["bad_images"].items():
        for name, reason in faults.items():
            if before and name.startswith(before):  # so that an image is counted once, though its folder has moved
                name = _data_folder(run) + name.removeprefix(before)
            getattr(earlier, part)[name] = reason
    run.bad_images |= earlier
    if progress.step > run.total_steps:
        raise UserError(
            f"{run.folder} is at step {progress.step}, past the {run.total_steps} asked for: "
            "raise --epochs or --max-steps, or use a new --output-dir"
        )
    if progress.step == run.total_steps and progress.scored_step != progress.step:
        progress.step_closed = False  # the run was shortened to end here, and still needs its final scores
    return progress


def _load_state(run: Run, checkpoint: Path) -> None:
    accelerator = run.accelerator
    scaler = accelerator.scaler
    if not (checkpoint / "scaler.pt").exists():
        accelerator.scaler = None  # saved without fp16, so the loss scale starts afresh
    device = "cpu" if accelerator.device.type == "cpu" else str(accelerator.device)
    places = {"cuda:0": device, "mps:0": device}  # what lay on the main process's device goes to this one's
    misfit = f"{checkpoint} does not fit this script's models, optimisers or registered state"
    with blame(misfit, IndexError, ValueError):
        add_groups_again(run)
    groups = [optimizer.param_groups for optimizer in accelerator._optimizers]
    try:
        # Accelerate would unpickle whatever `register_for_checkpointing` saved. This setting of torch's overrules it.
        with blame(misfit, RuntimeError, ValueError, FileNotFoundError), patch_environment(**WEIGHTS_ONLY):
            # By way of the CPU, where a plain Adam's step counts must stay: on a GPU, each would be waited for.
            # Mapped, a sharded run's files are in a machine's memory once, and not once for each process.
            mapped = {"load_kwargs": {"mmap": True}} if shard_count() > 1 else {}
            with splitting(checkpointed_modules(run), accelerator._optimizers):
                accelerator.load_state(str(checkpoint), map_location="cpu", **mapped)
            if (checkpoint / STATE).exists():
                run.state.update(load(checkpoint / STATE, map_location=places))
    except pickle.UnpicklingError as error:
        raise UserError(
            f"{checkpoint} holds a pickled object that could run code, so it is refused: use a checkpoint you trust. "
            f"If the script saved that object, {PLAIN_STATE}"
        ) from error
    for optimizer, built in zip(accelerator._optimizers, groups, strict=True):
        _lay_out_as_parameters(optimizer.state)
        for loaded, group in zip(optimizer.param_groups, built, strict=True):
            loaded.update(group | loaded)  # torch drops the keys that the checkpoint lacks, such as a group's name
    accelerator.scaler = scaler
    accelerator.step = 0  # Accelerate's count of micro-batches, which would be out of phase with a new --grad-accum
    if run.compression:
        load_residuals(run.compression, checkpoint)


def _lay_out_as_parameters(states: dict[Tensor, dict[str, Any]]) -> None:
    """A fused optimiser walks memory, and a model may be channels-last on one device and not on another."""
    for parameter, state in states.items():
        for name, value in state.items():
            if isinstance(value, Tensor) and value.shape == parameter.shape and value.stride() != parameter.stride():
                state[name] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)
