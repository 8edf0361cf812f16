"""The start and the end of a job, whose processes are connected."""

import atexit
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from accelerate import Accelerator, PartialState
from accelerate.utils import broadcast_object_list, gather_object

from trainkit.errors import UserError, say, say_once
from trainkit.launch.environment import world_size
from trainkit.launch.options import LaunchOptions
from trainkit.launch.timeouts import SET_UP_MINUTES, long_timeout, set_timeout
from trainkit.launch.watchdog import start_watchdog, stop_watchdog
from trainkit.transcript import end_transcript

Result = TypeVar("Result")


def start_job(accelerator: Accelerator, options: LaunchOptions) -> None:
    """Check that the processes form one job, seed the initial weights, and print the device. Waits for all processes.

    Args:
        accelerator: built from `accelerator_settings`.
        options: from `parse_options`.
    """
    launched = world_size()
    if accelerator.num_processes != launched:
        raise UserError(
            f"{launched} processes were launched but are not connected: build the Accelerator before any other "
            "Accelerate state, with Accelerator(**accelerator_settings(options))"
        )
    atexit.register(PartialState().destroy_process_group)
    set_timeout(SET_UP_MINUTES)
    if launched > 1:
        start_watchdog()

    # NCCL connects at its first collective, under the store's short timeout, so one comes before any slow work.
    # srun and mpirun can give each process its own flags. Waiting here also means that every process has chosen its
    # run folder before the main one writes there.
    everyones_flags = gather_object([options._origin.words])
    if len({_without_local_rank(words) for words in everyones_flags}) > 1:
        raise UserError("the processes of one job were given different flags: start independent runs as separate jobs")

    torch.manual_seed(options.seed)
    torch.backends.cudnn.benchmark = not options.deterministic
    torch.backends.cudnn.deterministic = options.deterministic
    warnings.filterwarnings("ignore", "Please use the new API settings to control TF32")  # torch 2.9.0 alone asks
    if options.tf32 is not None:
        torch.backends.cuda.matmul.allow_tf32 = options.tf32
        torch.backends.cudnn.allow_tf32 = options.tf32

    device = accelerator.device.type
    if device == "cuda":
        device = torch.cuda.get_device_name()
    processes = "1 process"
    if launched > 1:
        processes = f"{launched} processes over {accelerator.state.backend}"
    say(f"device: {device}, {processes}, precision {real_precision(accelerator)}")


def _without_local_rank(words: tuple[str, ...]) -> tuple[str, ...]:
    """`torch.distributed.launch` gives that flag to each process."""
    return tuple(word for word in words if not word.startswith(("--local-rank=", "--local_rank=")))


def end_job(accelerator: Accelerator) -> None:
    """Unlike `end_training`, this leaves the processes connected, for the next job that they may run."""
    for tracker in accelerator.trackers:
        tracker.finish()
    say_once.cache_clear()
    end_transcript()
    stop_watchdog()
    set_timeout(SET_UP_MINUTES)


def real_precision(accelerator: Accelerator) -> str:
    """On a CPU, Accelerate's `mixed_precision` can say fp16 of a job that runs in fp32."""
    return accelerator.mixed_precision if accelerator.native_amp else "fp32"


def on_main(accelerator: Accelerator, function: Callable[..., Result], *args: Any) -> Result:
    """Call a function on the main process alone, and give every process its result. Waits for all processes.

    Args:
        accelerator: the job's.
        function: it may take days. Its result must be picklable.
        args: its arguments.
    """
    with long_timeout():
        result = function(*args) if accelerator.is_main_process else None
        return broadcast_object_list([result])[0]
