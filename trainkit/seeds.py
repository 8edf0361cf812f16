"""Random streams named by what they are for, so that none depends on what was drawn before it."""

import hashlib
from collections.abc import Iterable

import torch


def derive_seed(*parts: int | str) -> int:
    """Hashed, because with seed + epoch, seed 1 would replay seed 0 one epoch ahead."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:8], "little") >> 1


def generator(*parts: int | str) -> torch.Generator:
    """On the CPU, so that a run draws the same numbers on any hardware."""
    return torch.Generator().manual_seed(derive_seed(*parts))


def sample_noise(seed: int, indices: Iterable[int], *shape: int) -> torch.Tensor:
    """(indices, *shape), uniform in [0, 1). A row follows from the seed and its index alone."""
    return torch.stack([torch.rand(shape, generator=generator(seed, "sample", index)) for index in indices])
