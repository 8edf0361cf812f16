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
from trainkit.launch.devices import generator_states, seed_generators, to_device
from trainkit.launch.job import compile_mode, on_main
from trainkit.launch.options import Layer, layer_of
from trainkit.old_runs import complete_progress
from trainkit.run.state import Place, Run
from trainkit.seeds import derive_seed, generator
from trainkit.store.files import read_json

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
    models = [run.model, *run.accelerator._models]
    return list({layer: None for model in models for layer in model.modules() if isinstance(layer, _BatchNorm)})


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
        size = run.options.batch_size // (run.accelerator.num_processes * run.options.grad_accum)
        again = [self.loops] if self.loops else []  # a second loop over them gets other numbers
        self.loops += 1
        with ExitStack() as stack:
            stack.callback(setattr, run, "place", None)
            for index, number in enumerate(self.numbers):
                if index or again:  # `steps` has seeded the first
                    seed_generators(derive_seed(run.options.seed, "step", step, number, *again), device)
                if index == 1:
                    stack.enter_context(_keeping_statistics(self.norms))
                run.place = Place(repr((step, *again)), number * size, size)
                before = None if index or run.progress.micro_batches_matter else generator_states(device)
                yield self[index]
                if before:
                    drew = before != generator_states(device)
                    run.progress.micro_batches_matter = drew or any(layer.training for layer in self.norms)


@contextmanager
def _keeping_statistics(norms: list[_BatchNorm]) -> Iterator[None]:
    """Puts them back before an optimiser's step, and at the end. With tracking off, SyncBatchNorm fails in bf16."""
    buffers = [buffer for layer in norms for buffer in layer.buffers(recurse=False)]
    groups = [[each.data for each in buffers if each.dtype == dtype] for dtype in {each.dtype for each in buffers}]
    kept = [torch._foreach_mul(group, 1) for group in groups]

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
            stored = complete_progress(read_json(checkpoint / "progress.json"), checkpoint.parent.parent)
            last = stored["progress"] | {"processes": sum(name.startswith("random_") for name in stored["files"])}
            return last if last["step"] < run.total_steps else None
    return None


def keep_micro_batches(run: Run, checkpoints: list[Path]) -> None:
    """On a resume, choose `--grad-accum`, unless it was given, to keep training as it was. Waits for all processes."""
    accelerator = run.accelerator
    options = run.options
    last = on_main(accelerator, _last_launch, run, checkpoints)
    if last is None:
        return
    gathers = last.get("gathers") or has_sync_batch_norm(run)
    count = last["processes"] * last["grad_accum"]
    wanted = last["grad_accum"] if gathers else count // accelerator.num_processes
    shares = wanted * accelerator.num_processes
    fits = options.batch_size % shares == 0 if gathers else shares == count
    if fits and wanted > options.grad_accum == 1 and layer_of(options, "grad_accum") < Layer.TYPED:
        kept = "gathered batch" if gathers else "micro-batches"
        say(f"note: this goes on with --grad-accum {wanted}, which keeps the run's {kept}")
        options.grad_accum = accelerator.gradient_accumulation_steps = wanted
        plugin = accelerator.state.dynamo_plugin
        if plugin.backend != DynamoBackend.NO:
            plugin.mode = compile_mode(plugin.mode, options)

    now = accelerator.num_processes * options.grad_accum
    if gathers and options.grad_accum != wanted:
        say(
            f"warning: the run compared {options.batch_size // wanted} examples across its processes, and with "
            f"--grad-accum {options.grad_accum} compares {options.batch_size // options.grad_accum}, which trains "
            f"differently: to keep it, use --grad-accum {wanted}"
        )
    elif now != count and last["micro_batches_matter"]:
        say(
            f"warning: a step had {count} micro-batches, and now has {now}, so any batch norm and random numbers in it "
            f"act differently from here on: to avoid that, make processes x --grad-accum {count}"
        )


def has_sync_batch_norm(run: Run) -> bool:
    return any(isinstance(layer, nn.SyncBatchNorm) for layer in batch_norms(run))


def say_batch(run: Run) -> None:
    processes = run.accelerator.num_processes
    accumulation = run.options.grad_accum
    size = run.options.batch_size
    alone = accumulation if has_sync_batch_norm(run) else processes * accumulation
    repeat = f"; --grad-accum {alone} repeats it on one device" if processes > 1 else ""
    who = counted(processes, "process", "processes")
    say(f"batch: {size} = {who} x {accumulation} x {size // processes // accumulation}{repeat}")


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
