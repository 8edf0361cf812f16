"""What the checker plants in each process of a script: it notes the weights and the stated exceptions, and can kill."""

import os
import signal
import sys
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from trainkit.run import folder, loop
from trainkit.run.state import Run

NOTES = "probe.pt"  # in the run folder, once the run has finished


def plant(threads: int, kill_at: int | None) -> None:
    """Wrap three of trainkit's functions. The process dies when step `kill_at` is trained and not yet saved."""
    torch.set_num_threads(threads)
    notes: dict[str, Any] = {"exceptions": []}
    start_run, end_step, finish_run = folder.start_run, loop.end_step, folder.finish_run

    def opening(*args: Any, **settings: Any) -> Run:
        run = start_run(*args, **settings)
        notes["first_weights"] = _flat(run.model)
        _watch_for_exceptions(notes["exceptions"])
        return run

    def ending(run: Run, **values: float) -> None:
        if run.progress.step == kill_at:
            os.kill(os.getpid(), signal.SIGKILL)
        end_step(run, **values)

    def finishing(run: Run, **figures: Any) -> None:
        if run.compression:
            notes["exceptions"].append("quantised gradients, whose rounding depends on the processes")
        notes["last_weights"] = _flat(run.model)
        if run.accelerator.is_main_process:
            torch.save(notes, run.folder / NOTES)
        finish_run(run, **figures)

    wrappers = {"start_run": opening, "end_step": ending, "finish_run": finishing}
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == "trainkit":
            vars(module).update({key: wrapper for key, wrapper in wrappers.items() if key in vars(module)})


def _flat(model: nn.Module) -> Tensor:
    return torch.cat([parameter.detach().flatten().double() for parameter in model.parameters()])


def _watch_for_exceptions(found: list[str]) -> None:
    """A layer with weights that draws random numbers is dropout or its kin. Augmentation has no weights."""
    batch_norm = F.batch_norm
    streams: list[Tensor] = []

    def note(reason: str) -> None:
        if reason not in found:
            found.append(reason)

    def watched_batch_norm(*args: Any, **settings: Any) -> Tensor:
        if settings.get("training", args[5:6] == (True,)):
            note("batch norm, whose statistics are each process's own")
        return batch_norm(*args, **settings)

    def before(module: nn.Module, inputs: Any) -> None:
        streams.append(torch.get_rng_state())

    def after(module: nn.Module, inputs: Any, output: Any) -> None:
        drew = not torch.equal(streams.pop(), torch.get_rng_state())
        if drew and module.training and next(module.parameters(), None) is not None:
            note("dropout or other random numbers inside the model, which each process draws for itself")

    vars(F)["batch_norm"] = watched_batch_norm
    register_module_forward_pre_hook(before)
    register_module_forward_hook(after, always_call=True)


def read_notes(run_folder: Path) -> dict[str, Any]:
    return torch.load(run_folder / NOTES, weights_only=True)
