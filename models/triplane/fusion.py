"""Depth maps fused into a truncated signed distance volume (Curless and Levoy 1996), and a surface's colours.

Poses and points are in the stage's coordinates. Axes: p points, y and x rows and columns.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from models.triplane.stage import Lens, project

__all__: list[str] = []

TRUNCATION = 4  # cells on either side of a surface that a depth map speaks for
SHARPNESS = 6  # the power by which a view that sees more detail outweighs the others
POINTS_AT_ONCE = 2**18


class Shot(NamedTuple):
    """What one camera sees."""

    pose: Tensor  # (3, 4)
    lens: Lens  # of the depth map
    depth: Tensor  # (y, x) along each ray: inf where it meets nothing, and NaN where a mask hides it
    colour: Tensor  # (y, x, 3) uint8, of any size


def _look_up(shot: Shot, points: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Which of the (p, 3) points are in view; how far those are in front of the surface; and where in the image."""
    local = (points - shot.pose[:, 3]) @ shot.pose[:, :3]
    places, in_view = project(shot.lens, local)
    chosen = in_view.nonzero()[:, 0]
    grid = 2 * places[chosen] / places.new_tensor([shot.lens.width, shot.lens.height]) - 1
    column, row = places[chosen].long().T
    nearest = shot.depth[row, column]
    blended = F.grid_sample(shot.depth[None, None], grid[None, None], padding_mode="border", align_corners=False)
    # Blending across an outline would invent a surface between the near one and the far one.
    depth = torch.where((blended.flatten() - nearest).abs() < 0.01 * nearest, blended.flatten(), nearest)
    return chosen, depth - local[chosen].norm(dim=1), grid


def fuse(shots: list[Shot], side: int) -> tuple[Tensor, Tensor]:
    """Two (side, side, side): the mean distance in front of the surface, in [-1, 1], and where that is known.

    One shot must see a cell, and several must point at it: at the rim of a capture, nothing pins the depth down.
    """
    ticks = ((2 * torch.arange(side) + 1) / side - 1).to(shots[0].depth.device)
    slabs = []
    for some in ticks.split(max(1, POINTS_AT_ONCE // side**2)):
        points = torch.cartesian_prod(some, ticks, ticks)
        slabs.append(points.new_zeros(3, len(points)))
        for shot in shots:
            chosen, in_front, _ = _look_up(shot, points)
            distances = in_front / (TRUNCATION * 2 / side)
            seen = distances > -1
            votes = torch.stack([distances.clamp(max=1).where(seen, 0), seen, ~distances.isnan()])
            slabs[-1].index_add_(1, chosen, votes)
    total, seeing, pointing = torch.cat(slabs, 1).view(3, side, side, side)
    return total / seeing.clamp(min=1), (seeing > 0) & (pointing >= (3 if len(shots) >= 10 else 2))


def surface_colours(shots: list[Shot], tolerance: float, points: Tensor, normals: Tensor) -> Tensor:
    """Two (p, 3) -> (p, 3) in [0, 1], mostly from the shots that see each point squarely and from near.

    A shot whose surface is over `tolerance` away from a point counts only where no other does better.
    """
    best = points.new_full((len(points),), -math.inf)
    sums = points.new_zeros(len(points), 4)
    for shot in shots:
        chosen, in_front, grid = _look_up(shot, points)
        towards = shot.pose[:, 3] - points[chosen]
        facing = (F.normalize(towards, dim=1) * normals[chosen]).sum(1).clamp(min=0.01)
        hidden = (in_front / tolerance).square().nan_to_num(1e4, 1e4).clamp(max=1e4)
        score = SHARPNESS * (facing / towards.norm(dim=1)).log() - hidden
        image = shot.colour.permute(2, 0, 1)[None] / 255
        colours = F.grid_sample(image, grid[None, None], padding_mode="border", align_corners=False)[0, :, 0].T
        # A softmax over the shots, taken one at a time.
        peak = best[chosen].maximum(score)
        earlier = sums[chosen] * (best[chosen] - peak).exp()[:, None]
        sums[chosen] = earlier + F.pad(colours, (0, 1), value=1) * (score - peak).exp()[:, None]
        best[chosen] = peak
    return torch.where(sums[:, 3:] > 0, sums[:, :3] / sums[:, 3:], 0.5)
