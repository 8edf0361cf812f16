"""Under DDP every process holds a copy of the weights. This keeps the copies equal, and checks that they are."""

import re
from copy import deepcopy
from functools import partial
from numbers import Real
from typing import Any

import torch
import torch.distributed as dist
from accelerate.utils import gather_object
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_leaves

from trainkit.errors import UserError, say_once
from trainkit.run import prepared
from trainkit.run.metrics import stop_diverged
from trainkit.run.state import Run
from trainkit.run.summaries import first_difference, summary_of
from trainkit.store.weights import is_sharded

INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by their bytes
NAMES_SHOWN = 4
# Relative distances between the processes' copies that rounding explains.
ROUNDING = 1e-5
MIXED_HARDWARE_DRIFT = 0.02  # between two checks. Muon works in bf16, which each kind of device rounds in its own way
STATE_TOLERANCE = 1e-3


def set_up_ddp(run: Run, net: nn.Module) -> None:
    """Make a prepared model's gradients round alike in every launch, and average those of layers that thaw later."""
    ddp = prepared.find_ddp(net)
    if ddp is None or ddp in run.replicated:
        return
    run.replicated[ddp] = [name for name, each in ddp.module.named_parameters() if each.requires_grad]
    if not ddp.static_graph:  # which would take that pass for the model's graph
        _settle_gradient_buckets(ddp, [thing for thing, _ in run.per_process.values()])
    # DDP leaves out whatever is frozen when it is built, also once that thaws.
    for parameter in ddp.parameters():
        if not parameter.requires_grad and parameter.is_floating_point():
            parameter.requires_grad_(True).register_post_accumulate_grad_hook(partial(_average_gradient, ddp))
            parameter.requires_grad_(False)


def _average_gradient(ddp: DistributedDataParallel, parameter: Tensor) -> None:
    if ddp.require_backward_grad_sync and parameter.grad is not None:
        dist.all_reduce(parameter.grad.div_(dist.get_world_size()))


def _settle_gradient_buckets(ddp: DistributedDataParallel, stateful: list[Any]) -> None:
    """Make DDP choose its gradient buckets now, and the same way in every launch.

    DDP regroups them after its first backward pass. The grouping sets the order in which three or more ranks' gradients
    are added, so a resumed run's first step would round differently from the same step of an unbroken run. A pass
    through a substitute `forward` settles it without data, and touches no buffer and no random stream.
    """
    model = ddp.module
    trained = [parameter for parameter in ddp.parameters() if parameter.requires_grad]
    forward = vars(model).get("forward")  # Accelerate puts its autocast wrapper here
    vars(model)["forward"] = lambda zero: zero * torch.stack([parameter.sum() for parameter in trained]).sum()
    kept = [(thing, deepcopy(thing.state_dict())) for thing in stateful]  # the pass goes through any hook
    ddp(0.0).backward()
    for thing, state in kept:
        thing.load_state_dict(state)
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
    for model in (run.model, *prepared.checkpointed_modules(run.accelerator)):
        names = {parameter: name for name, parameter in model.named_parameters()} | names
    for parameter in prepared.optimized_parameters(run.accelerator):
        names.setdefault(parameter, f"a parameter of shape {tuple(parameter.shape)} outside the prepared models")
    return {parameter: name for parameter, name in names.items() if not is_sharded(parameter)}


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
    parts = [value.to_local() if is_sharded(value) else value for value in run.model.parameters()]
    finite = [value.isfinite().all() for value in parts]
    finite += [value.isnan().logical_not().all() for value in run.model.buffers()]  # a mask or a bound may be infinite
    norms = [layer for layer in run.model.modules() if isinstance(layer, _BatchNorm)]
    finite += [value.isfinite().all() for layer in norms for value in layer.buffers()]
    weights = _replicated_weights(run) if accelerator.num_processes > 1 else {}

    # One gather serves both checks. A process's row is its count of tensors that are not finite, then its checksums.
    row = [torch.stack(finite).logical_not().sum(), *map(_checksum, weights)]
    rows = accelerator.gather(torch.stack([each.to(accelerator.device) for each in row])[None]).cpu()
    if rows[:, 0].any():
        stop_diverged(run, "a weight")

    differs = (rows != rows[0]).any(0)[1:].tolist()
    differing = [weight for weight, is_other in zip(weights, differs, strict=True) if is_other]
    if not differing:
        return
    if not _differ_by_rounding(run, differing):
        names = _listed([weights[each] for each in differing])
        raise UserError(
            f"by step {run.progress.step} the processes hold different weights ({names}), so nothing more is "
            "saved: call the model that accelerator.prepare returned, keep all that trains inside it, and change "
            "weights only by values that every process has"
        )
    say_once("note: the processes round differently, so all take the main one's weights at each evaluation and save")
    for weight in differing:
        dist.broadcast(weight.detach(), 0)


def _differ_by_rounding(run: Run, weights: list[Tensor]) -> bool:
    """Whether the processes had the same gradients, which an unwrapped model has not, and are still close."""
    device = run.accelerator.device
    hardware = [torch.backends.cpu.get_cpu_capability(), torch.get_num_threads(), torch.__version__]
    if device.type == "cuda":
        hardware.append(torch.cuda.get_device_name(device))

    distances = []
    for weight in weights:
        main = weight.detach().clone()
        dist.broadcast(main, 0)
        distances.append((weight.detach() - main).norm() / main.norm().clamp(min=1e-12))
    everyones = gather_object([(hardware, run.first_gradients, torch.stack(distances).max().item())])

    is_mixed = any(theirs != hardware for theirs, _, _ in everyones)
    allowed = MIXED_HARDWARE_DRIFT if is_mixed else ROUNDING
    main_gradients = everyones[0][1]
    return all(
        first_difference(main_gradients, gradients, ROUNDING) is None and distance <= allowed
        for _, gradients, distance in everyones
    )


def check_shared_state(run: Run) -> None:
    """Stop if `run.state` or a registered object differs between the processes. Waits for all of them."""
    if run.accelerator.num_processes == 1:
        return
    states = {"run.state": run.state}
    for each in prepared.registered_objects(run.accelerator):
        states[f"the registered {type(each).__name__} ({len(states)})"] = each.state_dict()
    own = {}
    for name, state in states.items():
        tensors = [each for each in tree_leaves(state) if isinstance(each, Tensor)]
        numbers = [float(each) for each in tree_leaves(state) if isinstance(each, Real)]
        own[name] = summary_of([*tensors, *torch.tensor(numbers)])

    main, *others = gather_object([own])
    for name, summary in main.items():
        if any(first_difference(summary, theirs[name], STATE_TOLERANCE) is not None for theirs in others):
            raise UserError(
                f"{name} differs between the processes, and a resume would give all of them the main one's. Keep "
                "there only what every process has, and register the rest as each one's own:\n"
                '  tk.register_per_process(run, "residuals", residuals)'
            )
