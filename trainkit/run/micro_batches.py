"""Training depends on the number of micro-batches in a step, and not on how they are spread over processes."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Generic, TypeVar

from accelerate.utils import DynamoBackend
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from trainkit.errors import UserError, counted, say
from trainkit.launch.devices import generator_states, seed_generators
from trainkit.launch.job import compile_mode, on_main
from trainkit.launch.parsing import was_typed
from trainkit.run.checkpoints import list_checkpoints
from trainkit.run.state import Place, Run
from trainkit.seeds import derive_seed
from trainkit.store.files import read_json

Element = TypeVar("Element")


def micro_batch_numbers(run: Run) -> list[int]:
    """This process's, among those of a step.

    They are dealt out in turn, so that those which the processes hold at one time are the same part of the batch on any
    number of processes.
    """
    rank = run.accelerator.process_index
    count = run.options.grad_accum
    if run.by_process:
        return list(range(rank * count, (rank + 1) * count))
    return list(range(rank, count * run.accelerator.num_processes, run.accelerator.num_processes))


def batch_norms(run: Run) -> list[_BatchNorm]:
    models = [run.model, *run.accelerator._models]
    return list({layer: None for model in models for layer in model.modules() if isinstance(layer, _BatchNorm)})


class MicroBatches(list[Element], Generic[Element]):
    """A list. A loop over it gives each micro-batch the random stream that a process of its own would have.

    Only the first updates batch norm's running statistics, since DDP keeps those of the first process.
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
        tracking = [layer for layer in self.norms if layer.track_running_stats] if len(self) > 1 else []
        try:
            for index, number in enumerate(self.numbers):
                if index or again:  # `steps` has seeded the first
                    seed_generators(derive_seed(run.options.seed, "step", step, number, *again), device)
                for layer in tracking:
                    layer.track_running_stats = index == 0
                run.place = Place(repr((step, *again)), number * size, size)
                before = None if index or run.progress.micro_batches_matter else generator_states(device)
                yield self[index]
                if before:
                    drew = before != generator_states(device)
                    run.progress.micro_batches_matter = drew or any(layer.training for layer in self.norms)
        finally:
            run.place = None
            for layer in tracking:
                layer.track_running_stats = True


def _last_launch(run: Run) -> dict[str, Any] | None:
    """Its `processes`, with the fields of Progress. None for a new run, or one that has nothing left to train."""
    for checkpoint in list_checkpoints(run.folder):
        with suppress(UserError, KeyError):  # `resume` reports a damaged one
            stored = read_json(checkpoint / "progress.json")
            last = stored["progress"] | {"processes": sum(name.startswith("random_") for name in stored["files"])}
            if not last.get("grad_accum"):
                last["grad_accum"] = read_json(run.folder / "run.json")["options"]["grad_accum"]
                last["micro_batches_matter"] = True
            return last if last["step"] < run.total_steps else None
    return None


def keep_micro_batches(run: Run) -> None:
    """On a resume, choose `--grad-accum`, unless it was given, to keep training as it was. Waits for all processes."""
    accelerator = run.accelerator
    options = run.options
    last = on_main(accelerator, _last_launch, run)
    if last is None:
        return
    gathers = last.get("gathers") or has_sync_batch_norm(run)
    count = last["processes"] * last["grad_accum"]
    wanted = last["grad_accum"] if gathers else count // accelerator.num_processes
    shares = wanted * accelerator.num_processes
    fits = options.batch_size % shares == 0 if gathers else shares == count
    if fits and wanted > options.grad_accum == 1 and not was_typed(options, "grad_accum"):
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
