"""The product of three planes' features at many points.

On a CPU, `grid_sample` and its backward pass would take half of a training step. A bilinear lookup is a sparse matrix
with four weights in a row, and as such it is three times as fast in both directions.

Axes: p points, c channels.
"""

from functools import partial
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from models.triplane.field import PLANE_AXES, read_planes

__all__: list[str] = []


def plane_products(planes: Tensor, points: Tensor) -> Tensor:
    """(3, c, side, side) and (p, 3) -> (p, c). Beyond [-1, 1] the planes are zero."""
    is_plain = planes.device.type == "cpu" and planes.dtype == points.dtype == torch.float32
    if is_plain and not points.requires_grad and not torch.compiler.is_compiling():
        return _SparseLookup.apply(planes, points)
    first, second, third = read_planes(planes[None], points[None], 2.0, "corrected").squeeze(0)
    return (first * second * third).T


def _corners(points: Tensor, side: int) -> tuple[Tensor, Tensor]:
    """Two (3, p x 4): on each plane, the texels around each point, and their weights."""
    places = points.T.mul(side / 2).add_(side / 2 - 0.5)
    low = places.int().clamp_(0, side - 2)
    places -= low
    shares = (1 - places.abs()).relu_(), (1 - places.sub_(1).abs_()).relu_()  # of the texel before, and the one after
    texels = low.new_empty(3, len(points), 4)
    weights = points.new_empty(3, len(points), 4)
    for plane, (x, y) in enumerate(PLANE_AXES["corrected"]):
        first = low[x].add(low[y], alpha=side)
        for corner, (down, across) in enumerate(product((0, 1), repeat=2)):
            torch.add(first, side * down + across, out=texels[plane, :, corner])
            torch.mul(shares[across][x], shares[down][y], out=weights[plane, :, corner])
    return texels.flatten(1), weights.flatten(1)


class _SparseLookup(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, planes: Tensor, points: Tensor) -> Tensor:
        context.side = planes.shape[-1]
        texels, weights = _corners(points, context.side)
        starts = torch.arange(0, 4 * len(points) + 1, 4, dtype=torch.int32)
        look_up = partial(F.embedding_bag, offsets=starts, mode="sum", include_last_offset=True)
        tables = planes.detach().permute(0, 2, 3, 1).flatten(1, 2)
        features = [look_up(texels[n], tables[n], per_sample_weights=weights[n]) for n in range(3)]
        context.save_for_backward(weights, texels, starts, *features)
        return (features[0] * features[1]).mul_(features[2])

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        from scipy.sparse import csc_array  # slow to import; torch's own sparse product is twenty times slower

        weights, texels, starts, *features = context.saved_tensors
        side = context.side
        gradient = gradient.contiguous()
        tables = []
        for n in range(3):
            spread = csc_array((weights[n].numpy(), texels[n].numpy(), starts.numpy()), (side * side, len(gradient)))
            tables.append(torch.from_numpy(spread @ (gradient * features[n - 1]).mul_(features[n - 2]).numpy()))
        return torch.stack(tables).unflatten(1, (side, side)).permute(0, 3, 1, 2), None
