"""For a loss that needs more than its own micro-batch: noise by example, other processes' rows, and a shared count."""

import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor

from trainkit.errors import UserError, exit_on_error, say_once
from trainkit.launch.devices import to_device
from trainkit.run.state import Run
from trainkit.seeds import generator

EVALUATION = "evaluation"  # as a Place's name


def example_noise(run: Run, shape: Sequence[int], uniform: bool = False) -> Tensor:
    """Normal noise, or uniform in [0, 1), on the device. It has a row for each example of the batch in hand.

    A row depends on the seed, the example's place and the order of the calls, and not on the processes or the size of
    the micro-batches. In training it also depends on the step. Every evaluation gets the same noise.
    """
    place = run.place
    if place is None:
        raise UserError("tk.example_noise belongs in a loop over micro-batches, or over tk.stoppable(run, loader)")
    place.size = place.size or shape[0]
    if shape[0] != place.size:
        raise UserError(f"tk.example_noise gives a row to each of {place.size} examples, and was asked for {shape[0]}")
    first = place.first + (run.accelerator.process_index * place.size if place.name == EVALUATION else 0)
    place.draws += 1
    draw = torch.rand if uniform else torch.randn
    streams = (generator(run.options.seed, place.name, place.draws, first + row) for row in range(place.size))
    noise = torch.stack([draw(tuple(shape[1:]), generator=stream) for stream in streams])
    return to_device(noise, run.accelerator.device)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, accelerator: Accelerator) -> Tensor:
        ctx.accelerator = accelerator
        return accelerator.gather(rows.contiguous())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        total = ctx.accelerator.reduce(gradient.contiguous(), "sum")
        return total.chunk(ctx.accelerator.num_processes)[ctx.accelerator.process_index], None


def gather_with_gradients(run: Run, rows: Tensor) -> Tensor:
    """The rows of all processes, in order. Unlike `accelerator.gather`, it sends each row's gradient back to its owner.

    The loss may then be a mean over this process's rows, or over all. Waits for all processes.
    """
    options = run.options
    if torch.is_grad_enabled():
        run.progress.gathers = True
        say_once(
            f"{'note' if options.grad_accum == 1 else 'warning'}: the loss compares "
            f"{options.batch_size // options.grad_accum} examples, or --batch-size over --grad-accum, on any number "
            "of processes. Gradient accumulation makes it compare fewer, so keep --grad-accum to repeat this run"
        )
        advice = "use more processes or a smaller model, as --grad-accum would make the loss compare fewer examples"
        sys.excepthook = partial(exit_on_error, memory_advice=advice)
    return rows if run.accelerator.num_processes == 1 else _Gather.apply(rows, run.accelerator)


def mean_count(run: Run, counts: Sequence[Tensor]) -> Tensor:
    """What each micro-batch's summed loss is to be divided by, for a mean over the whole batch's pixels or tokens.

    `counts` are those of this process's micro-batches. Waits for all processes, and not for the device.
    """
    total = sum(counts, torch.zeros((), dtype=torch.long, device=run.accelerator.device))
    micro_batches = run.accelerator.num_processes * run.options.grad_accum
    total = run.accelerator.reduce(total, "sum")
    return torch.where(total > 0, total, 1) / micro_batches
