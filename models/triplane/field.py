"""Density and colour at a point, from the planes, and the penalties that keep the density smooth."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

__all__: list[str] = []

Field = Callable[[Tensor], tuple[Tensor, Tensor]]  # (b, points, 3) -> raw density (b, points), colour (b, points, c)

# The coordinates that each plane is read at, along its width and its height. EG3D's leave y-z uncovered.
PLANE_AXES = {"corrected": ((0, 1), (1, 2), (2, 0)), "eg3d": ((0, 1), (0, 2), (2, 0))}


def read_planes(planes: Tensor, points: Tensor, box_warp: float, axes: str) -> Tensor:
    """planes (b, 3, c, y, x) and points (b, n, 3) -> (b, 3, c, n): bilinear, and zero outside."""
    scaled = (points * (2 / box_warp)).unbind(-1)
    grids = torch.stack([torch.stack([scaled[across], scaled[down]], -1) for across, down in PLANE_AXES[axes]], 1)
    features = F.grid_sample(planes.flatten(0, 1), grids.flatten(0, 1)[:, None], align_corners=False)
    return rearrange(features, "(b three) c 1 n -> b three c n", three=3)


class FieldDecoder(nn.Module):
    """Weights are stored without their gains, so `lr_mul` scales Adam's step and leaves the initial function alone."""

    def __init__(self, channels: int = 32, hidden: int = 64, colours: int = 32, lr_mul: float = 1.0) -> None:
        super().__init__()
        self.lr_mul = lr_mul
        self.w1 = nn.Parameter(torch.randn(hidden, channels) / lr_mul)
        self.b1 = nn.Parameter(torch.zeros(hidden))
        self.w2 = nn.Parameter(torch.randn(1 + colours, hidden) / lr_mul)
        self.b2 = nn.Parameter(torch.zeros(1 + colours))

    def layer(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        gained = weight * (self.lr_mul / weight.shape[1] ** 0.5)
        return torch.baddbmm(self.lr_mul * bias[:, None], gained.expand(len(x), -1, -1), x)

    def forward(self, features: Tensor, colours: int) -> tuple[Tensor, Tensor]:
        """(b, 3, c, n) -> raw density (b, n), and the first `colours` channels (b, n, colours) in about [0, 1]."""
        hidden = F.softplus(self.layer(features.sum(1), self.w1 / 3, self.b1))  # the mean, without a pass to divide
        y = self.layer(hidden, self.w2[: 1 + colours], self.b2[: 1 + colours]).float()
        return y[:, 0], (1.002 * y[:, 1:].sigmoid() - 0.001).mT


def density_penalty(field: Field, planes: Tensor, kind: str, weight: float, distance: float, box_warp: float) -> Tensor:
    """One of the five regularisers, on points drawn inside the cube. `distance` is used by "l1" alone."""
    if kind == "total-variation":
        return weight * (planes.diff(dim=-2).abs().mean() + planes.diff(dim=-1).abs().mean())

    def draw(count: int) -> Tensor:
        return (torch.rand(len(planes), count, 3, device=planes.device) - 0.5) * box_warp

    def densities(points: Tensor, offsets: Tensor) -> tuple[Tensor, ...]:
        return field(torch.cat([points, points + offsets], 1))[0].chunk(2, 1)

    texel = box_warp / 256
    points = draw(1000)
    here, nearby = densities(points, (distance if kind == "l1" else texel) * torch.randn_like(points))
    penalty = weight * (here - nearby).abs().mean()
    if kind.startswith("monotonic"):  # density should not fall going away from the frontal camera
        front, behind = densities(draw(2000), points.new_tensor([0, 0, -texel]))
        penalty = penalty + 10 * ((front.detach() if kind == "monotonic-detach" else front) - behind).relu().mean()
    return penalty
