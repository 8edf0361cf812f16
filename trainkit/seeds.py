"""Random streams named by what they are for, so that none depends on what was drawn before it."""

import hashlib
from collections.abc import Iterable

import torch


def derive_seed(*parts: int | str) -> int:
    """Return the seed of a named random stream. It is a hash, since with seed + epoch, seed 1 would replay seed 0.

    Args:
        parts: what names the stream, such as `options.seed, "augment", step`.
    """
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:8], "little") >> 1


def generator(*parts: int | str) -> torch.Generator:
    """Return a named random stream. It is on the CPU, so that a run draws the same numbers on any hardware.

    Args:
        parts: what names the stream, such as `options.seed, "augment", step`.
    """
    return torch.Generator().manual_seed(derive_seed(*parts))


def sample_noise(seed: int, indices: Iterable[int], *shape: int) -> torch.Tensor:
    """Return (samples, *shape) noise, uniform in [0, 1), in which a row follows from the seed and its index alone.

    Args:
        seed: the job's.
        indices: the number of each sample.
        shape: that of one sample's noise.
    """
    return torch.stack([torch.rand(shape, generator=generator(seed, "sample", index)) for index in indices])
