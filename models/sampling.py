"""What ImageGPT and VAR share for sampling: a key-value cache, and drawing from logits with given random numbers."""

import math

from torch import Tensor

__all__ = ["KVCache", "draw", "keep_top_k"]


class KVCache:
    """One attention layer's keys and values at the positions that have been computed.

    Args:
        length: the positions of a whole sample.
        fixed_shapes: after the first call, return all `length` positions, so that a GPU plans its kernels once. The
            caller must then mask those that are still to come.
    """

    keys: Tensor  # (batch, heads, length, head width)
    values: Tensor

    def __init__(self, length: int, fixed_shapes: bool = False) -> None:
        self.length = length
        self.fixed_shapes = fixed_shapes

    def update(self, keys: Tensor, values: Tensor, start: int) -> tuple[Tensor, Tensor]:
        """Store these from position `start` on, and return them with all earlier ones."""
        if start == 0:  # the first call decides the shapes and the dtype
            self.keys = keys.new_zeros(*keys.shape[:2], self.length, keys.shape[3])
            self.values = values.new_zeros(*values.shape[:2], self.length, values.shape[3])
        count = keys.shape[2]
        self.keys.narrow(2, start, count).copy_(keys)
        self.values.narrow(2, start, count).copy_(values)
        if self.fixed_shapes and start > 0:
            return self.keys, self.values
        return self.keys.narrow(2, 0, start + count), self.values.narrow(2, 0, start + count)


def keep_top_k(logits: Tensor, k: int) -> Tensor:
    """Set all but the k greatest logits to -inf. A k of 0 keeps all."""
    if not 0 < k < logits.shape[-1]:
        return logits
    least_kept = logits.topk(k).values[..., -1:]
    return logits.masked_fill(logits < least_kept, -math.inf)


def draw(logits: Tensor, noise: Tensor) -> Tensor:
    """(..., classes) logits and (...) uniform numbers in [0, 1) -> (...) classes, by the inverse of the CDF.

    The numbers are given, so that a sample does not depend on its batch or its device.
    """
    cumulative = logits.softmax(-1).cumsum(-1)
    # Scaled by the total, which rounding leaves short of 1, so that a class of probability 0 is never drawn.
    threshold = noise[..., None] * cumulative[..., -1:]
    return (cumulative <= threshold).sum(-1).clamp(max=logits.shape[-1] - 1)
