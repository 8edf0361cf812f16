"""Checks and measurements of a distributed job, for any model. All processes must call them together."""

import hashlib
import resource
import socket
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import gather_object
from torch import Tensor, nn

from trainkit.errors import say
from trainkit.launch.options import LaunchOptions

BANDWIDTH_BYTES = 2**25  # a little over one of DDP's buckets


def same_weights(model: nn.Module) -> bool:
    checksum = hashlib.sha256()
    for value in model.state_dict().values():
        checksum.update(value.cpu().numpy().tobytes())
    return len(set(gather_object([checksum.hexdigest()]))) == 1


@contextmanager
def own_gradients(model: nn.Module) -> Iterator[dict[Tensor, Tensor]]:
    """Yields a dict that a backward pass fills with this process's gradients, as they are before DDP averages them."""
    found: dict[Tensor, Tensor] = {}
    hooks = [p.register_hook(lambda grad, p=p: found.update({p: grad.clone()})) for p in model.parameters()]
    yield found
    for hook in hooks:
        hook.remove()


def gradients_are_means(accelerator: Accelerator, model: nn.Module, own: Mapping[Tensor, Tensor]) -> bool:
    """Whether each `.grad` is the mean of all processes' `own`, by a second all-reduce that DDP has no part in."""
    agree = []
    for parameter in model.parameters():
        mean = accelerator.reduce(own.get(parameter, torch.zeros_like(parameter)).contiguous(), "mean")
        averaged = torch.zeros_like(mean) if parameter.grad is None else parameter.grad
        agree.append((averaged - mean).abs().max() <= 1e-4 * mean.abs().max())
    return bool(torch.stack(agree).all())


def on_every_process(checks: Mapping[str, bool]) -> dict[str, bool]:
    everyones = gather_object([checks])
    return {name: all(theirs[name] for theirs in everyones) for name in checks}


def clock(device: torch.device) -> float:
    """Seconds, once the device has finished what it was given."""
    if device.type != "cpu":
        torch.accelerator.synchronize()
    return time.perf_counter()


def allreduce_bandwidth(accelerator: Accelerator) -> float | None:
    """GB of gradients averaged per second: the best of three, as the first also sets up connections."""
    if accelerator.num_processes == 1:
        return None
    values = torch.zeros(BANDWIDTH_BYTES // 4, device=accelerator.device)
    seconds = []
    for _ in range(3):
        accelerator.wait_for_everyone()
        start = clock(accelerator.device)
        accelerator.reduce(values, "sum")
        seconds.append(clock(accelerator.device) - start)
    return BANDWIDTH_BYTES / min(seconds) / 1e9


def describe_processes(accelerator: Accelerator, step_seconds: float) -> list[dict[str, Any]]:
    """Peak memory is a GPU's allocated tensors, or else the process's resident set."""
    device = str(accelerator.device)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    if accelerator.device.type == "cuda":
        device = f"{device} {torch.cuda.get_device_name()}"
        peak = torch.cuda.max_memory_allocated()
    mine = {"rank": accelerator.process_index, "host": socket.gethostname(), "device": device}
    return gather_object([mine | {"step_seconds": round(step_seconds, 3), "peak_mib": round(peak / 2**20)}])


def avoid_old_mps(options: LaunchOptions) -> None:
    """For a script that trains through `grid_sample`. Call it before `accelerator_settings`."""
    if torch.backends.mps.is_available() and torch.__version__ < "2.13" and not options.cpu:
        say("note: MPS cannot train through grid_sample before torch 2.13, so this runs on the CPU")
        options.cpu = True
