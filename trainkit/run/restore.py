"""Load a run's newest checkpoint, so that it goes on exactly as if it had never stopped."""

import pickle
import time
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import DynamoBackend, load, patch_environment
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from trainkit.errors import UserError, blame, say
from trainkit.launch.environment import shard_count
from trainkit.launch.job import on_main
from trainkit.old_runs.runs import read_progress_json
from trainkit.run import prepared
from trainkit.run.bad_images import Tally
from trainkit.run.checkpoints import PLAIN_STATE, STATE, data_folder, newest_checkpoint
from trainkit.run.checks.set_up import count_checkpointed
from trainkit.run.metrics import start_logs
from trainkit.run.new_values import built_values, keeping_new_values
from trainkit.run.per_process import load_per_process
from trainkit.run.replicas import set_up_ddp
from trainkit.run.schedules import adopt_schedulers, built_settings, keeping_new_settings
from trainkit.run.sharding import splitting
from trainkit.run.state import Clock, Progress, Run
from trainkit.run.thawing import add_groups_again

# Accelerate would unpickle whatever `register_for_checkpointing` saved. These settings of torch's overrule it.
WEIGHTS_ONLY = {"TORCH_FORCE_WEIGHTS_ONLY_LOAD": "1", "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "0"}


def restore(run: Run, nets: list[nn.Module]) -> None:
    """All of `tk.resume` but for the compression. `nets` are the prepared models. Waits for all processes."""
    accelerator = run.accelerator
    for net in nets:
        set_up_ddp(run, net)
        if accelerator.state.dynamo_plugin.backend != DynamoBackend.NO:
            net.register_forward_hook(_copy_outputs)
    if run.hook_state:
        run.hook_state.reset()  # `set_up_ddp` has sent a backward pass through the hook

    # What the script has built, before the checkpoint changes it.
    run.first_groups = [len(optimizer.param_groups) for optimizer in prepared.optimizers(accelerator)]
    adopt_schedulers(run)
    built = built_settings(run) | built_values(run)

    checkpoint = on_main(accelerator, newest_checkpoint, run.folder, True)
    if checkpoint is not None:
        _load_progress(run, checkpoint)
        with keeping_new_values(run, built), keeping_new_settings(run, built):
            _load_state(run, checkpoint)
        say(f"resuming from step {run.progress.step} of {run.total_steps}")
    run.progress.built = built
    run.restored = count_checkpointed(run)

    start_logs(run, run.progress.next_step)
    now = time.perf_counter()
    step = run.progress.step
    run.clock = Clock(first_step=step, step=step, read_at=now, began=now - run.progress.seconds)


def _copy_outputs(net: nn.Module, inputs: Any, outputs: Any) -> Any:
    """The next compiled call of any model may write over a CUDA graph's outputs."""
    return tree_map_only(Tensor, Tensor.clone, outputs)


def _load_progress(run: Run, checkpoint: Path) -> None:
    """The step, the sums of the metrics and the bad images, from progress.json."""
    stored = read_progress_json(checkpoint)
    progress = Progress(**stored["progress"])
    if progress.step > run.total_steps:
        raise UserError(
            f"{run.folder} is at step {progress.step}, past the {run.total_steps} asked for: "
            "raise --epochs or --max-steps, or use a new --output-dir"
        )
    if progress.step == run.total_steps and progress.scored_step != progress.step:
        progress.step_closed = False  # the run was shortened to end here, and still needs its final scores
    run.progress = progress

    old_folder = stored["data_folder"]
    earlier = Tally()
    for split, faults in stored["bad_images"].items():
        for name, reason in faults.items():
            if old_folder and name.startswith(old_folder):  # so that an image counts once, though its folder has moved
                name = data_folder(run) + name.removeprefix(old_folder)
            getattr(earlier, split)[name] = reason
    run.bad_images |= earlier


def _load_state(run: Run, checkpoint: Path) -> None:
    """The models, optimisers, schedulers and registered objects, `run.state`, and the hook's state."""
    accelerator = run.accelerator
    optimizers = prepared.optimizers(accelerator)
    misfit = f"{checkpoint} does not fit this script's models, optimisers or registered state"
    with blame(misfit, IndexError, ValueError):
        add_groups_again(run)
    built_groups = [optimizer.param_groups for optimizer in optimizers]

    try:
        with blame(misfit, RuntimeError, ValueError, FileNotFoundError), patch_environment(**WEIGHTS_ONLY):
            _load_accelerator_state(run, checkpoint)
            _load_script_state(run, checkpoint)
    except pickle.UnpicklingError as error:
        raise UserError(
            f"{checkpoint} holds a pickled object that could run code, so it is refused: use a checkpoint you trust. "
            f"If the script saved that object, {PLAIN_STATE}"
        ) from error

    for optimizer, groups in zip(optimizers, built_groups, strict=True):
        _lay_out_as_parameters(optimizer.state)
        for loaded, built in zip(optimizer.param_groups, groups, strict=True):
            loaded.update(built | loaded)  # torch drops the keys that the checkpoint lacks, such as a group's name
    load_per_process(run, checkpoint)
    if run.hook_state:
        run.hook_state.load(checkpoint, run.progress.step)


def _load_accelerator_state(run: Run, checkpoint: Path) -> None:
    accelerator = run.accelerator
    scaler = accelerator.scaler
    if not (checkpoint / "scaler.pt").exists():
        accelerator.scaler = None  # it was saved without fp16, so the loss scale starts afresh

    # By way of the CPU, where a plain Adam's step counts must stay: on a GPU, each would be waited for.
    settings: dict[str, Any] = {"map_location": "cpu"}
    if shard_count() > 1:
        settings["load_kwargs"] = {"mmap": True}  # so the files are in a machine's memory once, not once a process
    modules = prepared.checkpointed_modules(accelerator)
    with splitting(modules, prepared.optimizers(accelerator)):
        accelerator.load_state(str(checkpoint), **settings)

    accelerator.scaler = scaler
    accelerator.step = 0  # Accelerate's count of micro-batches, which would be out of phase with a new --grad-accum


def _load_script_state(run: Run, checkpoint: Path) -> None:
    if not (checkpoint / STATE).exists():
        return
    device = run.accelerator.device
    own_device = "cpu" if device.type == "cpu" else str(device)
    places = {"cuda:0": own_device, "mps:0": own_device}  # what lay on the main process's device goes to this one's
    run.state.update(load(checkpoint / STATE, map_location=places))


def _lay_out_as_parameters(states: dict[Tensor, dict[str, Any]]) -> None:
    """A fused optimiser walks memory, and a model may be channels-last on one device and not on another."""
    for parameter, state in states.items():
        for name, value in state.items():
            if isinstance(value, Tensor) and value.shape == parameter.shape and value.stride() != parameter.stride():
                state[name] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)
