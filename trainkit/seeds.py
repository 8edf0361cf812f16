"""Random streams named by what they are for, so that none depends on what was drawn before it."""

import hashlib

import torch


def derive_seed(*parts: int | str) -> int:
    """Hashed, because with seed + epoch, seed 1 would replay seed 0 one epoch ahead."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:8], "little") >> 1


def generator(*parts: int | str) -> torch.Generator:
    """On the CPU, so that a run draws the same numbers on any hardware."""
    return torch.Generator().manual_seed(derive_seed(*parts))
