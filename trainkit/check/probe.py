"""What the checker plants in each process of a script: it notes what happens in each micro-batch, and can kill."""

import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils._pytree import tree_leaves

from trainkit.check.draws import HeldDraws, switch_layers_off
from trainkit.check.jobs import leave_plots_empty
from trainkit.run import loop, results, start
from trainkit.run.micro_batches import MicroBatches, batch_norms
from trainkit.run.state import Run
from trainkit.store.weights import unsharded

NOTES = "probe.pt"  # in the run folder: the first process's notes. The others' are probe-RANK.pt
SAMPLED = 2**16  # values that stand for a step's gradients
COLLECTIVES = ("all_gather", "all_gather_into_tensor", "all_gather_single", "all_reduce", "all_to_all")


@dataclass
class _Probe:
    seen: set[str] = field(default_factory=set)  # facts about the whole run
    steps: dict[int, dict[str, Any]] = field(default_factory=dict)
    weights: dict[str, Tensor] = field(default_factory=dict)
    micro_batch: dict[str, Any] | None = None  # the notes on the one in hand
    in_backward: bool = False


def plant(threads: int, kill_at: int | None, held: bool = False) -> None:
    """The process dies when step `kill_at` is trained and not yet saved. For `held`, see draws.py."""
    torch.set_num_threads(threads)
    leave_plots_empty()
    probe = _Probe()
    _watch_micro_batches(probe, held)
    _watch_accelerate(probe)
    if held:
        switch_layers_off()
    start_run = start.start_run
    end_step = loop.end_step
    finish_run = results.finish_run

    def starting(*args: Any, **settings: Any) -> Run:
        run = start_run(*args, **settings)
        probe.weights["first_weights"] = _flat(run.model.parameters())
        _watch_model(probe, run)
        if held and batch_norms(run):
            probe.seen.add("batch norm is off")
        return run

    def ending(run: Run, **values: float) -> None:
        if run.progress.step == kill_at:
            os.kill(os.getpid(), signal.SIGKILL)
        _write_notes(probe, run)
        end_step(run, **values)

    def finishing(run: Run, **metrics: Any) -> None:
        _write_notes(probe, run)
        finish_run(run, **metrics)

    wrappers = {"start_run": starting, "end_step": ending, "finish_run": finishing}
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == "trainkit":
            vars(module).update({key: wrapper for key, wrapper in wrappers.items() if key in vars(module)})


def _flat(tensors: Any) -> Tensor:
    return torch.cat([unsharded(tensor.detach()).flatten().float() for tensor in tensors])


def _moments(values: Any) -> list[float]:
    """Of each tensor among them. The mean of these over equal micro-batches is that of the whole batch."""
    leaves = [each for each in tree_leaves(values) if isinstance(each, Tensor) and each.numel()]
    return [moment.item() for each in leaves for moment in (each.double().mean(), each.double().square().mean())]


def _watch_micro_batches(probe: _Probe, held: bool) -> None:
    loop_over = MicroBatches.__iter__

    def watched(batches: MicroBatches) -> Iterator[Any]:
        run = batches.run
        step = probe.steps.setdefault(run.progress.step, {"micro_batches": {}})
        for number, batch in zip(batches.numbers, loop_over(batches), strict=True):
            notes: dict[str, Any] = {"batch": _moments(batch), "inputs": [], "outputs": [], "loss": []}
            probe.micro_batch = notes
            with HeldDraws(run) if held else nullcontext():
                yield batch
            probe.micro_batch = None
            if notes["inputs"] or notes["loss"] or number not in step["micro_batches"]:  # not a loop that only counts
                step["micro_batches"][number] = notes

    MicroBatches.__iter__ = watched  # type: ignore[assignment]


def _watch_model(probe: _Probe, run: Run) -> None:
    def after_forward(model: nn.Module, inputs: Any, keywords: Any, outputs: Any) -> None:
        notes = probe.micro_batch
        if notes is None or probe.in_backward:
            return
        notes["inputs"] += _moments((inputs, keywords))
        notes["outputs"] += _moments(outputs)

    def before_step(optimizer: Any, *_: Any) -> None:
        gradients = [each.grad for each in run.model.parameters() if each.grad is not None]
        step = probe.steps.get(run.progress.step, {})
        if gradients and "gradients" not in step:
            values = _flat(gradients)
            step["gradients"] = values[:: len(values) // SAMPLED + 1].clone()

    run.model.register_forward_hook(after_forward, with_kwargs=True)
    register_optimizer_step_pre_hook(before_step)


def _watch_accelerate(probe: _Probe) -> None:
    def before(owner: Any, name: str, note: Callable[..., None]) -> None:
        original = getattr(owner, name)

        def noted(*args: Any, **settings: Any) -> Any:
            note(*args)
            return original(*args, **settings)

        setattr(owner, name, noted)

    def note_gather(output: Any = None, rows: Any = None, *_: Any) -> None:
        if probe.micro_batch and not probe.micro_batch["loss"] and getattr(rows, "ndim", 0) > 1:
            probe.seen.add("gathers")

    def note_sync_batch_norm(accelerator: Accelerator, model: nn.Module, *_: Any) -> None:
        if any(isinstance(layer, nn.SyncBatchNorm) for layer in model.modules()):
            probe.seen.add("SyncBatchNorm")

    def noted_backward(accelerator: Accelerator, loss: Tensor, **settings: Any) -> None:
        if probe.micro_batch:
            probe.micro_batch["loss"].append(loss.item())
        probe.in_backward = True
        backward(accelerator, loss, **settings)
        probe.in_backward = False

    backward = Accelerator.backward
    Accelerator.backward = noted_backward
    before(Accelerator, "prepare_model", note_sync_batch_norm)
    # It has no CPU version. Its class stays, since a subclass may add to it, as timm's adds an activation.
    patch.object(nn.SyncBatchNorm, "forward", _BatchNorm.forward).start()
    patch.object(nn.parallel.DistributedDataParallel, "_passing_sync_batchnorm_handle").start()
    for name in COLLECTIVES:
        if hasattr(dist, name):
            before(dist, name, note_gather)


def _write_notes(probe: _Probe, run: Run) -> None:
    notes = {"seen": sorted(probe.seen), "steps": probe.steps, **probe.weights}
    notes["last_weights"] = _flat(run.model.parameters())
    rank = run.accelerator.process_index
    torch.save(notes, run.folder / (f"probe-{rank}.pt" if rank else NOTES))


def read_notes(run_folder: Path) -> dict[str, Any]:
    """The first process's, with every process's micro-batches."""
    notes = torch.load(run_folder / NOTES, weights_only=True)
    for path in run_folder.glob("probe-*.pt"):
        for number, theirs in torch.load(path, weights_only=True)["steps"].items():
            if step := notes["steps"].get(number):
                step["micro_batches"] |= theirs["micro_batches"]
    return notes
