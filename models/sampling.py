"""Drawing from logits with given random numbers, so that a sample does not depend on its batch or its device."""

from torch import Tensor

__all__ = ["draw"]


def draw(logits: Tensor, noise: Tensor) -> Tensor:
    """(..., classes) logits and (...) uniform numbers in [0, 1) -> (...) classes, by the inverse of the CDF."""
    cumulative = logits.softmax(-1).cumsum(-1)
    # Scaled by the total, which rounding leaves short of 1, so that a class of probability 0 is never drawn.
    return (cumulative <= noise[..., None] * cumulative[..., -1:]).sum(-1).clamp(max=logits.shape[-1] - 1)
