"""What differs between a CPU, a CUDA GPU and Apple's MPS."""

import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar
from unittest.mock import patch

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import send_to_device

Nested = TypeVar("Nested")


def to_device(tensors: Nested, device: torch.device | str) -> Nested:
    """It does not wait on CUDA, which stages the copy. MPS would read the source later, when it may have been freed."""
    return send_to_device(tensors, device, non_blocking=torch.device(device).type == "cuda")


@contextmanager
def without_unused_gpus(accelerator: Accelerator) -> Iterator[None]:
    """Around `save_state`, which would start CUDA in a job on the CPU, to ask for its random state."""
    with ExitStack() as stack:
        if accelerator.device.type == "cpu":
            stack.enter_context(patch("torch.cuda.get_rng_state_all", list))
        yield


def seed_device(seed: int, device: torch.device) -> None:
    """As `torch.manual_seed`, which is slow because it visits every back end."""
    if device.type not in ("cpu", "cuda"):
        torch.manual_seed(seed)
        return
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)


def seed_generators(seed: int, device: torch.device) -> None:
    """Seed the global generators of Python, NumPy and torch."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    seed_device(seed, device)


def generator_states(device: torch.device) -> list[Any]:
    """A value that changes when any global generator is drawn from. It does not wait for the device."""
    states = [torch.get_rng_state()]
    if device.type != "cpu":
        states.append(torch.get_device_module(device.type).get_rng_state())
    numpy_state: Any = np.random.get_state()
    return [random.getstate(), numpy_state[2], numpy_state[1][0], *(state.numpy().tobytes() for state in states)]


@contextmanager
def forked_generators() -> Iterator[None]:
    """After the block, the CPU's global generators are as they were before it."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    with torch.random.fork_rng([]):
        yield
    random.setstate(python_state)
    np.random.set_state(numpy_state)
