"""Under DDP every process holds a copy of the weights. This keeps the copies equal, and checks that they are."""

import math
import re
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from trainkit.errors import UserError
from trainkit.run import prepared
from trainkit.run.metrics import stop_diverged
from trainkit.run.state import Run

INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by their bytes
NAMES_SHOWN = 4


def set_up_ddp(run: Run, net: nn.Module) -> None:
    """Make a prepared model's gradients round alike in every launch, and average those of layers that thaw later."""
    ddp = prepared.find_ddp(net)
    if ddp is None or ddp in run.replicated:
        return
    run.replicated[ddp] = [name for name, each in ddp.module.named_parameters() if each.requires_grad]
    if not ddp.static_graph:  # which would take that pass for the model's graph
        _settle_gradient_buckets(ddp)
    # DDP leaves out whatever is frozen when it is built, also once that thaws.
    for parameter in ddp.parameters():
        if not parameter.requires_grad and parameter.is_floating_point():
            parameter.requires_grad_(True).register_post_accumulate_grad_hook(partial(_average_gradient, ddp))
            parameter.requires_grad_(False)


def _average_gradient(ddp: DistributedDataParallel, parameter: Tensor) -> None:
    if ddp.require_backward_grad_sync and parameter.grad is not None:
        dist.all_reduce(parameter.grad.div_(dist.get_world_size()))


def _settle_gradient_buckets(ddp: DistributedDataParallel) -> None:
    """Make DDP choose its gradient buckets now, and the same way in every launch.

    DDP regroups them after its first backward pass. The grouping sets the order in which three or more ranks' gradients
    are added, so a resumed run's first step would round differently from the same step of an unbroken run. A pass
    through a substitute `forward` settles it without data, and touches no buffer and no random stream.
    """
    model = ddp.module
    trained = [parameter for parameter in ddp.parameters() if parameter.requires_grad]
    forward = vars(model).get("forward")  # Accelerate puts its autocast wrapper here
    vars(model)["forward"] = lambda zero: zero * torch.stack([parameter.sum() for parameter in trained]).sum()
    ddp(0.0).backward()
    del model.forward
    if forward is not None:
        vars(model)["forward"] = forward
    model.zero_grad()


def _listed(names: list[str]) -> str:
    text = ", ".join(names[:NAMES_SHOWN])
    if len(names) > NAMES_SHOWN:
        text += f" and {len(names) - NAMES_SHOWN} more"
    return text


def check_gradients_were_averaged(run: Run) -> None:
    """DDP waits for a gradient of every parameter, and would say so only in the next step. This waits for nothing."""
    for ddp, names in run.replicated.items():
        try:
            ddp._check_reducer_finalized()
        except RuntimeError as error:
            numbers = re.search(r"indices which did not receive grad for rank \d+:([ \d]+)", str(error))
            unused = "a parameter"
            if numbers:
                unused = _listed([names[int(each)] for each in numbers[1].split()])
            raise UserError(
                f"{unused} got no gradient in step {run.progress.step}, so DDP could not average the others: give "
                "tk.accelerator_settings accelerate.DistributedDataParallelKwargs(find_unused_parameters=True) "
                "after the options, or freeze what is never used before accelerator.prepare"
            ) from error


def _replicated_weights(run: Run) -> dict[Tensor, str]:
    """The name of each parameter of every model and optimiser, unless it is sharded."""
    names: dict[Tensor, str] = {}
    for model in (run.model, *prepared.models(run.accelerator)):
        names = {parameter: name for name, parameter in model.named_parameters()} | names
    for parameter in prepared.optimized_parameters(run.accelerator):
        names.setdefault(parameter, f"a parameter of shape {tuple(parameter.shape)} outside the prepared models")
    return {parameter: name for parameter, name in names.items() if not isinstance(parameter, DTensor)}


def _checksum(weight: Tensor) -> Tensor:
    """The sum of its bits as integers, which no order of adding can round."""
    values = weight.detach()
    if values.is_complex():
        values = torch.view_as_real(values)
    return values.view(INTEGERS[values.element_size()]).sum()


def check_weights(run: Run) -> None:
    """Stop if a weight is not finite, or differs between the processes. Waits for all processes, and for the device.

    The loss is computed before the update, so it can be finite on the very step that ruins the weights.
    """
    accelerator = run.accelerator
    check_gradients_were_averaged(run)
    parts = [value.to_local() if isinstance(value, DTensor) else value for value in run.model.parameters()]
    finite = [value.isfinite().all() for value in parts]
    finite += [(value < math.inf).all() for value in run.model.buffers()]  # an attention mask may hold -inf
    weights = _replicated_weights(run) if accelerator.num_processes > 1 else {}

    # One gather serves both checks. A process's row is its count of tensors that are not finite, then its checksums.
    row = [torch.stack(finite).logical_not().sum(), *map(_checksum, weights)]
    rows = accelerator.gather(torch.stack([each.to(accelerator.device) for each in row])[None]).cpu()
    if rows[:, 0].any():
        stop_diverged(run, "a weight")

    differs = (rows != rows[0]).any(0)[1:].tolist()
    if names := [name for name, is_other in zip(weights.values(), differs, strict=True) if is_other]:
        raise UserError(
            f"by step {run.progress.step} the processes hold different weights ({_listed(names)}), so nothing more is "
            "saved: call the model that accelerator.prepare returned, keep all that trains inside it, and change "
            "weights only by values that every process has"
        )
