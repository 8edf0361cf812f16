"""Shard a model with FSDP2, and give checkpoints and saved models the form that they have without it."""

import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from typing import Any

import torch
import torch.distributed as dist
from accelerate import Accelerator, init_empty_weights
from accelerate.utils import DynamoBackend, broadcast_object_list
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.utils._pytree import tree_map_only

from trainkit.errors import UserError, blame, say
from trainkit.launch.environment import shard_count
from trainkit.launch.timeouts import current_timeout, set_timeout
from trainkit.run import prepared
from trainkit.store.weights import is_sharded

ADAM_BYTES = 16  # for a parameter: its weight, its gradient and two moments


@contextmanager
def building(accelerator: Accelerator) -> Iterator[None]:
    """Build a large model inside this `with` block. If it is to be sharded, only the main process gives it weights.

    Args:
        accelerator: the job's.
    """
    with ExitStack() as stack:
        if shard_count() > 1 and not accelerator.is_main_process:
            stack.enter_context(init_empty_weights(include_buffers=False))
            stack.enter_context(warnings.catch_warnings(action="ignore"))  # of loading weights into no memory
        yield


def shard(accelerator: Accelerator, model: nn.Module, blocks: Iterable[nn.Module], methods: Sequence[str] = ()) -> None:
    """Under an FSDP config, share the main process's weights out. Otherwise it does nothing. Waits for all processes.

    A later `copy.deepcopy` of the model, such as an average of its weights, is sharded as the model is.

    Args:
        accelerator: the job's.
        model: once its weights are initialised, and before the optimiser is built.
        blocks: its parts, of which a device holds one whole at a time.
        methods: those of the model or its blocks, beside `forward`, that read their weights.
    """
    shards = shard_count()
    if shards == 1:
        return
    if accelerator.mixed_precision == "fp16":
        raise UserError("a sharded model trains in bf16 or fp32, and not in fp16: give --mixed-precision bf16, or no")
    if accelerator.state.dynamo_plugin.backend != DynamoBackend.NO:
        raise UserError("a sharded model is not compiled: launch it without --dynamo_backend or --tfast")
    replicas = accelerator.num_processes // shards
    shape = {"shard": shards}
    if replicas > 1:
        shape = {"replicate": replicas, "shard": shards}
    mesh = init_device_mesh(accelerator.device.type, tuple(shape.values()), mesh_dim_names=tuple(shape))
    set_timeout(current_timeout())  # for the groups that the mesh has made

    _tie_as_main(model)
    blocks = [block for block in blocks if not _shares_weights(block, model)]
    # A sharded model cannot be copied, so a copy without weights is made now, from which later copies are built.
    without_weights = {id(each): nn.Parameter(each.to("meta"), each.requires_grad) for each in model.parameters()}
    skeleton = deepcopy((model, blocks), without_weights)
    _shard_parts(accelerator, model, blocks, methods, mesh)
    vars(model)["_skeleton"] = skeleton[0]

    @torch.no_grad()
    def sharded_copy(_: dict) -> nn.Module:
        twin, its_blocks = deepcopy(skeleton)
        _shard_parts(accelerator, twin, its_blocks, methods, mesh)
        vars(twin)["_skeleton"] = skeleton[0]
        prepared.models(accelerator).remove(twin)  # a checkpoint holds it if the script asks, as without sharding
        for ours, theirs in zip(twin.state_dict().values(), model.state_dict().values(), strict=True):
            ours.copy_(theirs)
        return twin.train(model.training)

    vars(model)["__deepcopy__"] = sharded_copy  # FSDP's own raises an error

    held = sum(each.to_local().numel() for each in model.parameters() if is_sharded(each))
    whole = sum(each.numel() for each in model.parameters())
    layout = f"{shards} processes"
    if replicas > 1:
        layout += f" x {replicas} replicas"
    say(
        f"sharding: FSDP2, {len(blocks)} blocks over {layout}; "
        f"each holds {ADAM_BYTES * held / 2**20:,.1f} of {ADAM_BYTES * whole / 2**20:,.1f} MiB of weights, gradients "
        "and optimiser state"
    )


def _tie_as_main(model: nn.Module) -> None:
    """Tie the weights that are tied in the main process. `building` loses the ties in the others."""
    named = list(model.named_parameters(remove_duplicate=False))
    first_names = {parameter: name for name, parameter in reversed(named)}
    ties = {name: first_names[parameter] for name, parameter in named if first_names[parameter] != name}
    for name, first in broadcast_object_list([ties])[0].items():
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, model.get_parameter(first))


def _shares_weights(block: nn.Module, model: nn.Module) -> bool:
    """FSDP would untie them, so such a block is left to the root."""
    uses_in_model = _uses(model)
    return any(uses_in_model[parameter] > count for parameter, count in _uses(block).items())


def _uses(module: nn.Module) -> Counter[nn.Parameter]:
    return Counter(parameter for _, parameter in module.named_parameters(remove_duplicate=False))


def _shard_parts(
    accelerator: Accelerator, model: nn.Module, blocks: list[nn.Module], methods: Sequence[str], mesh: DeviceMesh
) -> None:
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method  # slow to import

    # Autocast alone would keep a bf16 copy of every whole block for backward. The rest may need fp32, as VAR's does.
    dtype = torch.bfloat16 if accelerator.mixed_precision == "bf16" else None
    policies = {block: MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False) for block in blocks}
    for part, policy in {**policies, model: MixedPrecisionPolicy()}.items():
        _take_main_weights(part, accelerator.device)
        part.register_forward_hook(lambda _, __, output: tree_map_only(Tensor, _without_view, output))
        with blame("the model cannot be sharded", ValueError, NotImplementedError):
            fully_shard(part, mesh=mesh, mp_policy=policy, reshard_after_forward=True)
        for name in methods:
            if hasattr(part, name):
                register_fsdp_forward_method(part, name)
    share_buffers([model])
    accelerator.prepare_model(model, device_placement=False, evaluation_mode=True)  # autocast, and no DDP


def _without_view(output: Tensor) -> Tensor:
    """FSDP hooks an output, and a change in place to one that is a view would drop that hook."""
    if output.requires_grad and output._is_view():
        return output.clone()
    return output


@torch.no_grad()
def _take_main_weights(part: nn.Module, device: torch.device) -> None:
    for parameter in part.parameters():
        if not is_sharded(parameter):
            weight = torch.empty(parameter.shape, dtype=parameter.dtype, device=device)
            if not parameter.is_meta:
                weight.copy_(parameter)
            dist.broadcast(weight, 0)
            torch.utils.swap_tensors(parameter, nn.Parameter(weight, parameter.requires_grad))


def share_buffers(objects: Iterable[object]) -> None:
    """Give the models among `objects` the main process's buffers, such as batch norm's statistics, which it saves."""
    if not dist.is_initialized():
        return
    models = [each for each in objects if isinstance(each, nn.Module)]
    for buffer in nn.ModuleList(models).buffers():
        dist.broadcast(buffer.detach(), 0)


def _to_main(shards: Any) -> Tensor:
    """Whole, in the main process's host memory. The others get a placeholder."""
    whole = shards.full_tensor().detach()
    if dist.get_rank() != 0:
        return torch.zeros(1)
    return whole.to("cpu", copy=True)


def _own_part(whole: Tensor, like: Any) -> Tensor:
    from torch.distributed.tensor import distribute_tensor  # slow to import

    return distribute_tensor(whole, like.device_mesh, like.placements, src_data_rank=None).clone()


@contextmanager
def gathered(models: Iterable[nn.Module], optimizers: Iterable[Any] = ()) -> Iterator[None]:
    """In this block the main process can save these as if they were not sharded. Waits for all processes."""

    def gather_state(optimizer: Any, stored: dict[str, Any]) -> None:
        for number, state in stored["state"].items():
            parts = {name: value for name, value in state.items() if is_sharded(value)}
            stored["state"][number] = state | {name: _to_main(value) for name, value in parts.items()}

    with ExitStack() as stack:
        wholes: dict[Tensor, nn.Parameter] = {}  # so that tied weights stay tied
        for module in (module for model in models for module in model.modules()):
            for name, shards in list(module._parameters.items()):
                if is_sharded(shards):
                    if shards not in wholes:
                        wholes[shards] = nn.Parameter(_to_main(shards), shards.requires_grad)
                    module._parameters[name] = wholes[shards]
                    stack.callback(module._parameters.__setitem__, name, shards)
        for optimizer in optimizers:
            stack.enter_context(optimizer.optimizer.register_state_dict_post_hook(gather_state))
        yield


def without_sharding(model: nn.Module) -> nn.Module:
    """Inside `gathered`, a copy on the CPU that the main process can call alone. An unsharded model stays itself."""
    if "_skeleton" not in vars(model):
        return model
    whole = deepcopy(vars(model)["_skeleton"])
    whole.load_state_dict(model.state_dict(), assign=True)
    return whole.cpu()


@contextmanager
def splitting(models: Iterable[nn.Module], optimizers: Iterable[Any]) -> Iterator[None]:
    """In this block these load whole tensors, and each process keeps its own part of those that are sharded."""

    def hide_shards(model: nn.Module, stored: dict[str, Any], *_: Any) -> None:
        """safetensors looks for tied weights by their memory, which a DTensor does not show."""
        placeholders = {parameter: torch.zeros(1) for parameter in model.parameters()}
        stored.update({name: placeholders[each] for name, each in model.named_parameters(remove_duplicate=False)})

    def split_weights(model: nn.Module, stored: dict[str, Any], *_: Any) -> None:
        for name, parameter in model.named_parameters(remove_duplicate=False):
            if is_sharded(parameter) and name in stored:  # tied weights may have only one of their names
                stored[name] = _own_part(stored[name], parameter)

    def split_state(optimizer: Any, stored: dict[str, Any]) -> None:
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        for number, state in stored["state"].items():
            for name, value in state.items():
                if not isinstance(value, Tensor):
                    continue
                parameter = parameters[number]
                if is_sharded(parameter) and value.shape == parameter.shape:
                    state[name] = _own_part(value, parameter)
                else:
                    state[name] = value.clone()  # or it would keep the mapped file open

    with ExitStack() as stack:
        if shard_count() > 1:
            for model in models:
                stack.enter_context(model.register_state_dict_post_hook(hide_shards))
                stack.enter_context(model.register_load_state_dict_pre_hook(split_weights))
            for optimizer in optimizers:
                stack.enter_context(optimizer.optimizer.register_load_state_dict_pre_hook(split_state))
        yield
