"""One scene as planes that are fitted directly, and a renderer that skips what cannot be seen.

A point's features are the product of its three planes' (Fridovich-Keil et al. 2023, arXiv 2301.10241). Density and
colour have planes of their own, so that the colour of a sample without weight is never computed (Chen et al. 2022,
arXiv 2203.09517). Rays and points are in the stage's coordinates, where the box is [-1, 1] and z is up.

Axes: r rays, n samples along a ray, p points, c channels.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from models.triplane.lookup import plane_products
from models.triplane.stage import Stage, contract, sample_distances

__all__ = ["Planes", "PlanesConfig", "Shaded"]

OCCUPANCY_SIDE = 64
EMPTY_BELOW = 0.3  # a density under which a whole crossing of the box would stop less than half of the light
LEAST_WEIGHT = 1e-3  # of a sample whose colour is computed
LEAST_LIGHT = 1e-8
FIRST_LOG_DENSITY = -2.0
MAX_LOG_DENSITY = 10  # opaque within any sample, and its exp still fits fp16
CLOSE = 0.7  # share of a camera's distance from the centre, within which a place is seldom solid
WORST_DEPTH_ERROR = 0.5  # as a share of the depth; a ray that meets nothing pays this too
CLOSE_WEIGHT = 30  # of what lies there, beside an object's fog


@dataclass(frozen=True)
class PlanesConfig(Stage):
    resolution: int = 128  # texels along a plane's side
    density_channels: int = 8
    colour_channels: int = 16
    samples: int = 128  # along a ray's crossing of the box. Skipping keeps half at most, and colours an eighth


class Shaded(NamedTuple):
    colour: Tensor  # (r, 3) in [0, 1]
    depth: Tensor  # (r,) along the ray
    opacity: Tensor  # (r,)
    roughness: Tensor  # of the planes
    haze: Tensor  # a penalty on what the views cannot rule out


class Pyramid(nn.Module):
    """Three planes as a sum of coarse and fine ones, so that large shapes are learnt first."""

    def __init__(self, channels: int, resolution: int) -> None:
        super().__init__()
        sides = [max(2, resolution // factor) for factor in (16, 4, 1)]
        levels = [torch.zeros(3, channels, side, side) for side in sides]
        nn.init.uniform_(levels[0], 0.1, 0.5)
        # A lookup wants the channels of a texel together.
        self.levels = nn.ParameterList(level.contiguous(memory_format=torch.channels_last) for level in levels)

    def forward(self) -> Tensor:
        """(3, c, side, side)."""
        planes, *finer = self.levels
        for level in finer:
            planes = F.interpolate(planes, level.shape[-1], mode="bilinear").add_(level)
        return planes

    def roughness(self) -> Tensor:
        """The finer levels' mean squares. As a loss on their own layout, that takes a third of the passes."""
        _, middle, fine = (level.permute(0, 2, 3, 1) for level in self.levels)
        zero = fine.new_zeros(())
        return F.mse_loss(middle, zero.expand_as(middle)) + F.mse_loss(fine, zero.expand_as(fine))


def where_wanted(function: Callable[..., Tensor], wanted: Tensor, *inputs: Tensor, fixed_shapes: bool) -> Tensor:
    """`function` of (r, n, 3) inputs, as (r, n, outputs), and 0 outside the (r, n) `wanted`.

    Picking out the wanted samples would make the host wait for a GPU, so with `fixed_shapes` all are computed.
    """
    flat = [each.flatten(0, 1) for each in inputs]
    if fixed_shapes:
        return function(*flat).unflatten(0, wanted.shape) * wanted[..., None]
    places = wanted.flatten().nonzero()[:, 0]
    values = function(*(each.T.gather(1, places.expand(each.shape[1], -1)).T for each in flat))
    return values.new_zeros(wanted.numel(), values.shape[1]).index_copy(0, places, values).unflatten(0, wanted.shape)


class Planes(nn.Module):
    occupied: Tensor  # (x, y, z): false where the box is empty

    def __init__(self, config: PlanesConfig) -> None:
        super().__init__()
        self.config = config
        self.fixed_shapes: bool | None = None  # by default everywhere but on a CPU; the result is the same
        self.density_planes = Pyramid(config.density_channels, config.resolution)
        self.colour_planes = Pyramid(config.colour_channels, config.resolution)
        self.decoder = nn.Sequential(nn.Linear(config.colour_channels + 3, 32), nn.ReLU(inplace=True), nn.Linear(32, 3))
        # What lies beyond the box, by direction. A plain backdrop has nothing to learn.
        sky = torch.tensor(config.backdrop).view(1, 3, 1, 1, 1).repeat(1, 1, 12, 12, 12)
        self.sky = nn.Parameter(sky, requires_grad=config.surroundings)
        self.register_buffer("occupied", torch.ones(3 * [OCCUPANCY_SIDE], dtype=torch.bool))

    def on_planes(self, points: Tensor) -> Tensor:
        """Where the planes keep these (..., 3) points."""
        return contract(points) if self.config.surroundings else points

    def density(self, planes: Tensor, points: Tensor) -> Tensor:
        """The density planes, and (p, 3) points on them -> (p, 1)."""
        logs = plane_products(planes, points).sum(1, keepdim=True) + FIRST_LOG_DENSITY
        return logs.clamp(max=MAX_LOG_DENSITY).exp()

    def colour(self, planes: Tensor, points: Tensor, directions: Tensor) -> Tensor:
        """The colour planes, and two (p, 3) -> (p, 3)."""
        return self.decoder(torch.cat([plane_products(planes, points), directions], 1)).float().sigmoid()

    @torch.no_grad()
    def find_empty_space(self) -> None:
        """From the density at every texel, with a margin of one cell into which a surface can grow."""
        planes = self.density_planes()
        side = OCCUPANCY_SIDE * math.ceil(self.config.resolution / OCCUPANCY_SIDE)
        yx, zy, xz = F.interpolate(planes, side, mode="bilinear").contiguous()
        logs = planes.new_full((side, side, side), FIRST_LOG_DENSITY)
        for xy, yz, along in zip(yx.mT.contiguous(), zy.mT.contiguous(), xz, strict=True):
            logs.addcmul_(xy[:, :, None] * yz, along[:, None])
        cells = F.max_pool2d(logs.unflatten(0, (OCCUPANCY_SIDE, -1)).amax(1), side // OCCUPANCY_SIDE)
        # Planes that have learnt little are thin everywhere, and with every cell skipped they would learn no more.
        mean_density = cells.clamp(max=MAX_LOG_DENSITY).exp().mean()
        empty_below = mean_density.clamp(max=EMPTY_BELOW)
        occupied = F.pad(cells > empty_below.log(), 6 * [1])
        for axis in range(3):
            before, here, after = (occupied.narrow(axis, start, OCCUPANCY_SIDE) for start in range(3))
            occupied = before | here | after
        self.occupied.copy_(occupied)

    def _skip_empty(self, points: Tensor, distances: Tensor, jitter: Tensor) -> list[Tensor]:
        """The distances in occupied cells, which of them are real, and how many samples each stands for.

        A ray that has more than half of its samples there keeps an even spread of them. `points` is overwritten.
        """
        x, y, z = points.add_(1).mul_(OCCUPANCY_SIDE / 2).clamp_(0, OCCUPANCY_SIDE - 1).int().unbind(-1)
        cell = z.add(y.add(x, alpha=OCCUPANCY_SIDE), alpha=OCCUPANCY_SIDE)
        occupied = self.occupied.flatten().index_select(0, cell.flatten()).view_as(cell)
        so_far = occupied.cumsum(1)
        count = so_far[:, -1:]
        kept = distances.shape[1] // 2
        stride = (count / kept).clamp(min=1)
        ranks = ((torch.arange(kept, device=jitter.device) + 0.999 * jitter) * stride).long()
        # The occupied samples, packed from column 1 on. All the others land in column 0.
        packed = F.pad(distances, (1, 0)).scatter_(1, so_far * occupied, distances)
        return [packed[:, 1:].gather(1, ranks), ranks < count, stride]

    def _points_at(self, origins: Tensor, directions: Tensor, distances: Tensor) -> Tensor:
        """(r, n, 3). Each axis lies together in memory, as a CPU is slow along rows of three."""
        starts, steps = (each.T.contiguous()[..., None] for each in (origins, directions))
        return self.on_planes((distances * steps).add_(starts).permute(1, 2, 0))

    def _is_fixed(self, rays: Tensor) -> bool:
        return rays.device.type != "cpu" if self.fixed_shapes is None else self.fixed_shapes

    def march(
        self, origins: Tensor, directions: Tensor, jitter: Tensor, skip: bool, samples: int = 0
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Three (r, n): the samples' distances, the share of the light that each stops, and which were computed."""
        samples = samples or self.config.samples
        points_at = partial(self._points_at, origins, directions)
        shares = (torch.arange(samples, device=origins.device) + jitter[:, :1]) / samples
        distances, length = sample_distances(self.config, origins, directions, shares)
        spacing = length / samples
        wanted = (spacing > 0).expand_as(distances)
        if skip:
            distances, occupied, stride = self._skip_empty(points_at(distances), distances, jitter[:, 1:])
            wanted = occupied & (spacing > 0)
            spacing = spacing * stride

        density = partial(self.density, self.density_planes())
        densities = where_wanted(density, wanted, points_at(distances), fixed_shapes=self._is_fixed(origins))
        thickness = densities[..., 0] * spacing
        before = F.pad(thickness[:, :-1].cumsum(1), (1, 0))
        # Far behind a surface the light would be a denormal number, with which a CPU computes ten times slower.
        light = F.threshold((-before).clamp(min=-30).exp(), LEAST_LIGHT, 0)
        return distances, -torch.expm1(-thickness) * light, wanted

    def depth_losses(
        self, origins: Tensor, directions: Tensor, jitter: Tensor, depths: Tensor, skip: bool, samples: int = 0
    ) -> Tensor:
        """(r,) for rays of known depth (after Deng et al. 2022, arXiv 2107.02791).

        Every sample pays for its own error, so fog around the right depth costs as much as a wrong surface.
        """
        distances, weights, _ = self.march(origins, directions, jitter, skip, samples)
        errors = (distances / depths[:, None] - 1).abs().clamp(max=WORST_DEPTH_ERROR)
        return (weights * errors).sum(1) + WORST_DEPTH_ERROR * (1 - weights.sum(1))

    def surface_depth(self, origins: Tensor, directions: Tensor) -> Tensor:
        """(r,): where each ray has lost half of its light, or inf. Unlike a mean, it is never between surfaces."""
        jitter = torch.full_like(origins[:, :2], 0.5)
        distances, weights, _ = self.march(origins, directions, jitter, True, 2 * self.config.samples)
        lost = weights.cumsum(1)
        place = (lost < 0.5).sum(1, keepdim=True).clamp(max=lost.shape[1] - 1)
        near = ((torch.arange(lost.shape[1], device=lost.device) - place).abs() <= 2) * weights
        return torch.where(lost[:, -1] >= 0.5, (near * distances).sum(1) / near.sum(1), math.inf)

    def forward(self, origins: Tensor, directions: Tensor, jitter: Tensor, skip: bool, samples: int = 0) -> Shaded:
        """(r, 3) origins and unit directions, and (r, 2) numbers in [0, 1) that place the samples."""
        samples = samples or self.config.samples
        distances, weights, wanted = self.march(origins, directions, jitter, skip, samples)
        opacity = weights.sum(1, keepdim=True)
        depth = (weights.detach() * distances).sum(1) / opacity[:, 0].detach().clamp(min=1e-9)
        if self.config.surroundings:  # a speck before one camera would explain its pixels, and hide from the others
            closeness = (1 - distances / (CLOSE * origins.norm(dim=1, keepdim=True))).relu()
            haze = CLOSE_WEIGHT * (weights * closeness).sum(1).mean()
        else:  # fog of the backdrop's colour shows in no view
            haze = opacity.mean()

        if skip:
            weights, places = weights.topk(max(1, samples // 8), sorted=False)
            distances = distances.gather(1, places)
            wanted = weights > LEAST_WEIGHT
            weights = weights * wanted
        points = self._points_at(origins, directions, distances)
        fixed = self._is_fixed(origins)
        colour = partial(self.colour, self.colour_planes())
        colours = where_wanted(colour, wanted, points, directions[:, None].expand_as(points), fixed_shapes=fixed)
        # The samples that are left out take on the mean colour of the others, and with no others the sky's.
        sky = F.grid_sample(self.sky, directions[None, None, None], align_corners=True)[0, :, 0, 0].T
        weighted = (weights[:, None] * colours.mT.contiguous()).sum(2)
        mean = (weighted + 1e-6 * sky) / (weights.sum(1, keepdim=True) + 1e-6)
        roughness = self.density_planes.roughness() + self.colour_planes.roughness()
        return Shaded(sky.lerp(mean, opacity), depth, opacity[:, 0], roughness, haze)

    def example_inputs(self) -> tuple[Tensor, Tensor, Tensor, bool]:
        """Rays into the box. A saved model keeps their colours, and loading compares them."""
        directions = F.normalize(torch.randn(64, 3), dim=1)
        origins = -self.config.distance * directions + torch.rand(64, 3) - 0.5
        return origins, directions, torch.rand(64, 2), False  # without skipping, whose choices rounding can change

    def smooth_forward(self, *inputs: Any) -> tuple[Tensor, Tensor]:
        """What is compared. The depth is left out, as that of an empty ray is all rounding."""
        shaded = self(*inputs)
        return shaded.colour, shaded.opacity
