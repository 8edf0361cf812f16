"""Training depends on the number of micro-batches in a step, and not on how they are spread over processes.

For a loss that needs more than its micro-batch, there is noise by example, other processes' rows and a shared count.
"""

import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch
from accelerate import Accelerator
from accelerate.utils import DynamoBackend
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.optim.optimizer import register_optimizer_step_pre_hook

from trainkit.errors import UserError, counted, exit_on_error, say, say_once
from trainkit.launch.accelerator import compile_mode
from trainkit.launch.devices import generator_states, seed_generators, to_device
from trainkit.launch.job import on_main
from trainkit.launch.options import was_typed
from trainkit.old_runs.runs import read_progress_json
from trainkit.run import prepared
from trainkit.run.state import Place, Run
from trainkit.seeds import derive_seed, generator

Element = TypeVar("Element")
EVALUATION = "evaluation"  # as a Place's name


def micro_batch_numbers(run: Run) -> list[int]:
    """This process's, among those of a step.

    They are dealt out in turn, so that those which the processes hold at one time are the same part of the batch on any
    number of processes.
    """
    processes = run.accelerator.num_processes
    return list(range(run.accelerator.process_index, run.options.grad_accum * processes, processes))


def batch_norms(run: Run) -> list[_BatchNorm]:
    models = nn.ModuleList([run.model, *prepared.models(run.accelerator)])
    return [layer for layer in models.modules() if isinstance(layer, _BatchNorm)]


class MicroBatches(list[Element], Generic[Element]):
    """A list. A loop over it gives each micro-batch the random stream that a process of its own would have.

    Batch norm keeps the running statistics of the first, since DDP keeps those of the first process.
    """

    def __init__(self, run: Run, batches: list[Element], norms: list[_BatchNorm]) -> None:
        super().__init__(batches)
        self.run = run
        self.norms = norms
        self.numbers = micro_batch_numbers(run)[: len(batches)]
        self.loops = 0

    def __iter__(self) -> Iterator[Element]:
        run = self.run
        device = run.accelerator.device
        step = run.progress.step
        size = run.options.batch_size // run.micro_batches
        again = [self.loops] if self.loops else []  # a second loop over them gets other numbers
        self.loops += 1
        with ExitStack() as stack:
            stack.callback(setattr, run, "place", None)
            for index, number in enumerate(self.numbers):
                if index > 0 or again:  # `steps` has seeded the first
                    seed_generators(derive_seed(run.options.seed, "step", step, number, *again), device)
                if index == 1:
                    stack.enter_context(_keeping_statistics(self.norms))
                run.place = Place(repr((step, *again)), number * size, size)
                if index > 0 or run.progress.micro_batches_matter:
                    yield self[index]
                    continue

                # A resume warns of another number of micro-batches only if training depends on it.
                states_before = generator_states(device)
                yield self[index]
                has_drawn = states_before != generator_states(device)
                run.progress.micro_batches_matter = has_drawn or any(layer.training for layer in self.norms)


@contextmanager
def _keeping_statistics(norms: list[_BatchNorm]) -> Iterator[None]:
    """Put the running statistics back before an optimiser's step, and at the end of the block.

    Switching their tracking off would be simpler, but SyncBatchNorm then fails in bf16.
    """
    buffers = [buffer for layer in norms for buffer in layer.buffers(recurse=False)]
    groups = [[each.data for each in buffers if each.dtype == dtype] for dtype in {each.dtype for each in buffers}]
    kept = [torch._foreach_mul(group, 1) for group in groups]  # copies, with one kernel for each dtype

    def restore(*_: Any) -> None:
        for group, values in zip(groups, kept, strict=True):
            torch._foreach_copy_(group, values)

    with register_optimizer_step_pre_hook(restore):
        try:
            yield
        finally:
            restore()


def _last_launch(run: Run, checkpoints: list[Path]) -> dict[str, Any] | None:
    """Its `processes`, with the fields of Progress. None for a new run, or one that has nothing left to train."""
    for checkpoint in checkpoints:
        with suppress(UserError, KeyError):  # `resume` reports a damaged one
            stored = read_progress_json(checkpoint)
            if stored["progress"]["step"] >= run.total_steps:
                return None
            processes = sum(name.startswith("random_") for name in stored["files"])  # each saved its random state
            return stored["progress"] | {"processes": processes}
    return None


def keep_micro_batches(run: Run, checkpoints: list[Path]) -> None:
    """On a resume, choose `--grad-accum`, unless it was given, to keep training as it was. Waits for all processes."""
    options = run.options
    processes = run.accelerator.num_processes
    last = on_main(run.accelerator, _last_launch, run, checkpoints)
    if last is None:
        return

    # A run that gathers depends on --grad-accum itself, and any other on the number of micro-batches.
    gathers = last.get("gathers") or has_sync_batch_norm(run)
    count_before = last["processes"] * last["grad_accum"]
    if gathers:
        wanted = last["grad_accum"]
        is_possible = options.batch_size % (wanted * processes) == 0
    else:
        wanted = count_before // processes
        is_possible = count_before % processes == 0
    if is_possible and wanted > 1 and options.grad_accum == 1 and not was_typed(options, "grad_accum"):
        kept = "gathered batch" if gathers else "micro-batches"
        say(f"note: this goes on with --grad-accum {wanted}, which keeps the run's {kept}")
        _set_grad_accum(run, wanted)

    if gathers and options.grad_accum != wanted:
        say(
            f"warning: the run compared {options.batch_size // wanted} examples across its processes, and with "
            f"--grad-accum {options.grad_accum} compares {options.batch_size // options.grad_accum}, which trains "
            f"differently: to keep it, use --grad-accum {wanted}"
        )
    elif run.micro_batches != count_before and last["micro_batches_matter"]:
        say(
            f"warning: a step had {count_before} micro-batches, and now has {run.micro_batches}, so any batch norm "
            "and random numbers in it act differently from here on: to avoid that, make processes x --grad-accum "
            f"{count_before}"
        )


def _set_grad_accum(run: Run, count: int) -> None:
    run.options.grad_accum = count
    run.accelerator.gradient_accumulation_steps = count
    plugin = run.accelerator.state.dynamo_plugin
    if plugin.backend != DynamoBackend.NO:
        plugin.mode = compile_mode(plugin.mode, run.options)


def has_sync_batch_norm(run: Run) -> bool:
    return any(isinstance(layer, nn.SyncBatchNorm) for layer in batch_norms(run))


def say_batch(run: Run) -> None:
    processes = run.accelerator.num_processes
    accumulation = run.options.grad_accum
    size = run.options.batch_size
    line = (
        f"batch: {size} = {counted(processes, 'process', 'processes')} x {accumulation} x {size // run.micro_batches}"
    )
    if processes > 1:
        on_one_device = accumulation if has_sync_batch_norm(run) else run.micro_batches
        line += f"; --grad-accum {on_one_device} repeats it on one device"
    say(line)


def example_noise(run: Run, shape: Sequence[int], uniform: bool = False) -> Tensor:
    """Return noise on the device, with a row for each example of the batch in hand.

    A row depends on the seed, the example's place and the order of the calls, and not on the processes or the size of
    the micro-batches. In training it also depends on the step. In evaluation its seed is `--eval-seed`.

    Args:
        run: from `claim_run`, inside a loop over micro-batches or evaluation batches.
        shape: that of the result, which begins with the size of the batch.
        uniform: draw uniformly from [0, 1), and not from the normal distribution.
    """
    place = run.place
    if place is None:
        raise UserError("tk.example_noise belongs in a loop over micro-batches, or over tk.stoppable(run, loader)")
    place.size = place.size or shape[0]
    if shape[0] != place.size:
        raise UserError(f"tk.example_noise gives a row to each of {place.size} examples, and was asked for {shape[0]}")
    first = place.first
    seed = run.options.seed
    if place.name == EVALUATION:
        seed = run.options.eval_seed
        first += run.accelerator.process_index * place.size
    place.draws += 1
    draw = torch.rand if uniform else torch.randn
    streams = (generator(seed, place.name, place.draws, first + row) for row in range(place.size))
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
    """Return the rows of all processes, in order, for a loss that compares examples. Waits for all processes.

    Unlike `accelerator.gather`, it sends each row's gradient back to its owner. The loss may then be a mean over this
    process's rows, or over all.

    Args:
        run: from `claim_run`.
        rows: this process's, with the same shape on each.
    """
    options = run.options
    if torch.is_grad_enabled():
        run.progress.gathers = True
        kind = "note" if options.grad_accum == 1 else "warning"
        say_once(
            f"{kind}: the loss compares "
            f"{options.batch_size // options.grad_accum} examples, or --batch-size over --grad-accum, on any number "
            "of processes. Gradient accumulation makes it compare fewer, so keep --grad-accum to repeat this run"
        )
        advice = "use more processes or a smaller model, as --grad-accum would make the loss compare fewer examples"
        sys.excepthook = partial(exit_on_error, memory_advice=advice)
    if run.accelerator.num_processes == 1:
        return rows
    return _Gather.apply(rows, run.accelerator)


def mean_count(run: Run, counts: Sequence[Tensor]) -> Tensor:
    """Return what to divide a micro-batch's summed loss by, for a mean over the whole batch's pixels or tokens.

    It waits for all processes, and not for the device.

    Args:
        run: from `claim_run`.
        counts: the number of pixels or tokens in each of this process's micro-batches.
    """
    total = sum(counts, torch.zeros((), dtype=torch.long, device=run.accelerator.device))
    total = run.accelerator.reduce(total, "sum")
    return torch.where(total > 0, total, 1) / run.micro_batches
