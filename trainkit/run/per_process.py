"""State of which each process has its own, such as the rounding errors of a gradient hook."""

from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file
from torch import Tensor

from trainkit.errors import UserError
from trainkit.run.state import Run


def register_per_process(run: Run, name: str, thing: Any, *, additive: bool = False) -> None:
    """Have checkpoints keep each process's own copy of an object's state. Call it before `resume`.

    `accelerator.register_for_checkpointing` keeps the main process's copy alone, and gives that to all.

    Args:
        run: from `claim_run`.
        name: a word for its files.
        thing: its `state_dict` returns tensors by name, and its `load_state_dict` gets them back on the device.
        additive: only the sum over the processes matters, as with error feedback. The run can then resume on another
            number of processes, which share the stored tensors out and add them up. Some may get none.
    """
    if not name.isidentifier() or name in run.per_process:
        raise UserError(f"tk.register_per_process needs a name of its own, of letters and digits, and not {name!r}")
    run.per_process[name] = thing, additive


def save_per_process(run: Run, checkpoint: Path) -> None:
    for name, (thing, _) in run.per_process.items():
        state = thing.state_dict()
        if not all(isinstance(key, str) and isinstance(value, Tensor) for key, value in state.items()):
            raise UserError(f"the state_dict of {name} must hold tensors by name: make each number a tensor")
        copies = {key: value.detach().to("cpu", copy=True).contiguous() for key, value in state.items()}
        save_file(copies, checkpoint / f"{name}_{run.accelerator.process_index}.safetensors")


def load_per_process(run: Run, checkpoint: Path) -> None:
    accelerator = run.accelerator
    for name, (thing, additive) in run.per_process.items():
        count = len(list(checkpoint.glob(f"{name}_[0-9]*.safetensors")))
        if count != accelerator.num_processes and not additive:
            raise UserError(
                f"{checkpoint} has the {name} of {count} processes, and this launch has {accelerator.num_processes}: "
                "launch as many again, or register it with additive=True if only its sum matters"
            )
        state: dict[str, Tensor] = {}
        for rank in range(accelerator.process_index, count, accelerator.num_processes):
            for key, value in load_file(checkpoint / f"{name}_{rank}.safetensors").items():
                value = value.to(accelerator.device)
                state[key] = state[key] + value if key in state else value
        thing.load_state_dict(state)
