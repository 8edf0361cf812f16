"""A loss that draws the mean and the covariance of generated images' features towards those of real ones.

Each place of a feature map is one observation. A batch is too small to estimate a covariance, so the gap is tracked
over the steps, and the loss is linear in the batch's own. It therefore does not depend on how a batch is split.

Axes: b batch, c channels, y and x a map's rows and columns.
"""

import torch
from einops import rearrange
from torch import Tensor, nn

__all__ = ["MomentLoss", "second_moments"]

MEAN_WEIGHT = 2**0.5  # of the mean's gap beside the covariance's
DECAY = 0.9


def second_moments(maps: Tensor) -> Tensor:
    """(b, c, y, x) -> (c + 1, c + 1), of the features with a 1 appended. So the last row holds their mean."""
    rows = nn.functional.pad(rearrange(maps, "b c y x -> (b y x) c"), (0, 1), value=1)
    return rows.T @ rows / len(rows)


class MomentLoss(nn.Module):
    """For one feature map, from the `second_moments` of real images. Gaps are measured in their whitened features.

    `ridge` is a share of the mean variance. It keeps the whitening from blowing up what hardly varies.
    """

    real: Tensor
    whitening: Tensor
    gap: Tensor

    def __init__(self, real: Tensor, ridge: float) -> None:
        super().__init__()
        mean = real[-1, :-1].double()
        covariance = real[:-1, :-1] - mean.outer(mean)
        covariance.diagonal().add_(ridge * covariance.diag().mean() + 1e-6)
        inverse_root = torch.linalg.cholesky(covariance).inverse()
        whitening = torch.block_diag(inverse_root, mean.new_full((1, 1), MEAN_WEIGHT))
        whitening[:-1, -1] = -inverse_root @ mean
        self.register_buffer("real", real)
        self.register_buffer("whitening", whitening.to(real.dtype))
        self.register_buffer("gap", torch.zeros_like(real))

    def gap_of(self, maps: Tensor) -> Tensor:
        return self.whitening @ (second_moments(maps) - self.real) @ self.whitening.T

    def forward(self, gap: Tensor) -> Tensor:
        """How far a batch's gap reaches in the direction of the tracked one. Its gradient is that of the distance."""
        return (gap * self.gap).sum() / self.gap.norm().clamp(min=1e-12)

    @torch.no_grad()
    def track(self, gap: Tensor) -> None:
        """With the mean gap of the whole batch, once in each step. One that has overflowed is passed over."""
        self.gap.lerp_(gap.where(gap.isfinite().all(), self.gap), 1 - DECAY)
