"""Two numbers for each tensor, by which weights and state are compared across processes and over time."""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from trainkit.store.weights import unsharded

Summary = list[list[float]]  # each tensor's sum and norm


def summary_of(tensors: Iterable[Tensor]) -> Summary:
    """It waits for the device, and for all processes if a tensor is sharded."""
    pairs = []
    for tensor in tensors:
        values = tensor.detach()
        if values.is_sparse:
            values = values.coalesce().values()
        if values.is_complex():
            values = torch.view_as_real(values)
        values = values.float().nan_to_num(0, 0, 0)
        pairs.append(torch.stack([unsharded(values.sum()), unsharded(values.norm())]))
    return [pair.tolist() for pair in pairs]


def first_difference(one: Summary, other: Summary, tolerance: float) -> int | None:
    """The place of the first tensor that differs by more than `tolerance`, relative to its norm.

    A change moves a tensor's sum by about its own norm, unless it is made to cancel.
    """
    if len(one) != len(other):
        return 0
    for place, (ours, theirs) in enumerate(zip(one, other, strict=True)):
        if not _is_close(ours, theirs, tolerance):
            return place
    return None


def _is_close(one: Sequence[float], other: Sequence[float], tolerance: float) -> bool:
    allowed = tolerance * max(one[1], other[1])
    pairs = zip(one, other, strict=True)
    return all(math.isclose(ours, theirs, rel_tol=tolerance, abs_tol=allowed) for ours, theirs in pairs)
