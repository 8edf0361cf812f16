"""What an Accelerator has prepared or registered. It keeps those lists private, and only this module reads them."""

from typing import Any

from accelerate import Accelerator
from torch import nn
from torch.nn.parallel import DistributedDataParallel


def models(accelerator: Accelerator) -> list[nn.Module]:
    return accelerator._models


def optimizers(accelerator: Accelerator) -> list[Any]:
    """Accelerate's wrappers. The `optimizer` of each is torch's own."""
    return accelerator._optimizers


def schedulers(accelerator: Accelerator) -> list[Any]:
    """Accelerate's wrappers. The `scheduler` of each is torch's own."""
    return accelerator._schedulers


def loaders(accelerator: Accelerator) -> list[Any]:
    return accelerator._dataloaders


def registered(accelerator: Accelerator) -> list[Any]:
    """What was given to `register_for_checkpointing`."""
    return accelerator._custom_objects


def registered_objects(accelerator: Accelerator) -> list[Any]:
    """Those of them that are not modules."""
    return [each for each in registered(accelerator) if not isinstance(each, nn.Module)]


def checkpointed(accelerator: Accelerator) -> list[Any]:
    """Every object whose state `save_state` writes."""
    return [*models(accelerator), *optimizers(accelerator), *schedulers(accelerator), *registered(accelerator)]


def checkpointed_modules(accelerator: Accelerator) -> list[nn.Module]:
    return [each for each in checkpointed(accelerator) if isinstance(each, nn.Module)]


def optimized_parameters(accelerator: Accelerator) -> list[nn.Parameter]:
    groups = [group for optimizer in optimizers(accelerator) for group in optimizer.param_groups]
    return [parameter for group in groups for parameter in group["params"]]


def find_ddp(prepared: nn.Module) -> DistributedDataParallel | None:
    """The DDP wrapper inside what `prepare` returned, compiled or not. One process has none."""
    return next((module for module in prepared.modules() if isinstance(module, DistributedDataParallel)), None)
