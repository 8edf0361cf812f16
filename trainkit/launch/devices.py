"""What differs between a CPU, a CUDA card and Apple's MPS."""

from typing import TypeVar

import torch
from accelerate.utils import send_to_device

Nested = TypeVar("Nested")


def to_device(tensors: Nested, device: torch.device | str) -> Nested:
    """Without waiting, on CUDA, which stages the copy. MPS would read the source later, when it may be freed."""
    return send_to_device(tensors, device, non_blocking=torch.device(device).type == "cuda")


def seed_device(seed: int, device: torch.device) -> None:
    """As `torch.manual_seed`, which is slow because it visits every back end."""
    if device.type not in ("cpu", "cuda"):
        torch.manual_seed(seed)
        return
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)
