"""The product of three planes' features at many points.

On a CPU, `grid_sample` and its backward pass would take half of a training step. A bilinear lookup is a sparse matrix
with four weights in a row, and as such it is three times as fast in both directions.

Axes: p points, c channels.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from models.triplane.field import read_planes

__all__: list[str] = []


def plane_products(planes: Tensor, points: Tensor) -> Tensor:
    """(3, c, side, side) and (p, 3) -> (p, c). Beyond [-1, 1] the planes are zero."""
    is_plain = planes.device.type == "cpu" and planes.dtype == points.dtype == torch.float32
    if is_plain and not points.requires_grad and not torch.compiler.is_compiling():
        return _SparseLookup.apply(planes, points)
    first, second, third = read_planes(planes[None], points[None], 2.0, "corrected").squeeze(0)
    return (first * second * third).T


def _corners(points: Tensor, side: int) -> tuple[Tensor, Tensor]:
    """Two (3 x p, 4): the texels around each point on each plane, and their weights."""
    places = points.T.mul(side / 2).add_(side / 2 - 0.5)[[0, 1, 2, 0]]  # plane i has axes i and i + 1
    low = places.int().clamp_(0, side - 2)
    places -= low
    before = (1 - places.abs()).relu_()
    after = (1 - (places - 1).abs_()).relu_()
    first = low[:3].add(low[1:], alpha=side).add_(side * side * torch.arange(3, dtype=torch.int32)[:, None])
    texels = low.new_empty(3, len(points), 4)
    weights = points.new_empty(3, len(points), 4)
    for corner, (down, across) in enumerate([(0, 0), (0, 1), (1, 0), (1, 1)]):
        torch.add(first, side * down + across, out=texels[..., corner])
        torch.mul((before, after)[across][:3], (before, after)[down][1:], out=weights[..., corner])
    return texels.view(-1, 4), weights.view(-1, 4)


class _SparseLookup(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, planes: Tensor, points: Tensor) -> Tensor:
        _, channels, context.side, _ = planes.shape
        texels, weights = _corners(points, context.side)
        table = planes.permute(0, 2, 3, 1).reshape(-1, channels)
        starts = torch.arange(0, texels.numel() + 1, 4, dtype=torch.int32)
        features = F.embedding_bag(
            texels.flatten(),
            table.detach(),
            starts,
            mode="sum",
            per_sample_weights=weights.flatten(),
            include_last_offset=True,
        ).view(3, len(points), channels)
        context.save_for_backward(features, weights, texels, starts)
        return (features[0] * features[1]).mul_(features[2])

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        from scipy.sparse import csc_array  # slow to import; torch's own sparse product is twenty times slower

        features, weights, texels, starts = context.saved_tensors
        by_plane = torch.empty_like(features)
        torch.mul(gradient, features[2], out=by_plane[1])
        torch.mul(by_plane[1], features[1], out=by_plane[0])
        by_plane[1] *= features[0]
        torch.mul(features[0], features[1], out=by_plane[2]).mul_(gradient)
        side = context.side
        parts = tuple(each.flatten().numpy() for each in (weights, texels, starts))
        table = csc_array(parts, shape=(3 * side * side, len(texels))) @ by_plane.flatten(0, 1).numpy()
        return torch.from_numpy(table).view(3, side, side, -1).permute(0, 3, 1, 2), None
