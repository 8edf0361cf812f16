"""A way out of autocast, for arithmetic that 16 bits would spoil."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

__all__ = ["full_precision"]


def full_precision(device: torch.device) -> AbstractContextManager[Any]:
    return nullcontext() if device.type == "meta" else torch.autocast(device.type, enabled=False)
