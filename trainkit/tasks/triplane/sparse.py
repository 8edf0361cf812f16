"""Sparse points as rays whose depth is known: a loss from the training views, and a score from the held-out ones."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from models.triplane.direct import Planes
from models.triplane.poses import triangulate
from models.triplane.stage import Stage, project
from trainkit.errors import UserError, say
from trainkit.launch.devices import to_device
from trainkit.run.batches import Noise
from trainkit.tasks.triplane.rays import Rays, RaySet
from trainkit.tasks.triplane.views import View

GUIDED_SHARE = 1 / 8  # of a batch's rays bring a ray of known depth with them
LEAST_TRUSTED = 0.3  # share of the sightings whose rays must meet
MOST_SCORED = 8192


class Depths(NamedTuple):
    """Rays that end on sparse points."""

    origins: Tensor  # (r, 3)
    directions: Tensor
    lengths: Tensor  # (r,)

    @property
    def points(self) -> Tensor:
        return self.origins + self.lengths[:, None] * self.directions

    def on(self, stage: Stage, device: torch.device) -> "Depths":
        """From the input's coordinates to the stage's."""
        moved = stage.from_world(self.origins), self.directions @ stage.axes().T, self.lengths * (2 / stage.size)
        return Depths(*(each.float().to(device) for each in moved))


def sparse_depths(fitted: list[View], held: list[View]) -> tuple[Depths | None, Depths | None]:
    """Those of the training views, whose points are found again from those views alone, and those of the held-out."""
    if not any(view.sightings for view in fitted):
        return None, None
    training, trusted = _depths(fitted, first=0)
    if trusted < LEAST_TRUSTED:
        raise UserError(
            f"with these cameras the rays of only {trusted:.0%} of the sparse points meet, so the poses are not those "
            "of the COLMAP model: check them and --camera-axes, or give --sparse-points no"
        )
    scored, _ = _depths([*fitted, *held], first=len(fitted))
    say(f"sparse points: {len(training.lengths):,} sightings for the depth loss, and {len(scored.lengths):,} to score")
    if not len(scored.lengths):
        return training, None
    stride = 1 + (len(scored.lengths) - 1) // MOST_SCORED
    return training, Depths(*(each[::stride] for each in scored))


def _depths(views: list[View], first: int) -> tuple[Depths, float]:
    """Those of `views[first:]`, and the share of all sightings that can be trusted."""
    rows = []
    for place, view in enumerate(views):
        if view.sightings is None:
            continue
        numbers, local = view.sightings
        if view.mask is not None:
            pixels, kept = project(view.lens, local)
            column, row = (pixels * kept[:, None]).long().T
            kept &= view.mask[row, column]
            numbers, local = numbers[kept], local[kept]
        directions = local @ view.pose[:, :3].T
        rows.append([numbers, view.pose[:, 3].expand_as(directions), directions, torch.full_like(numbers, place)])
    numbers, origins, directions, places = map(torch.cat, zip(*rows, strict=True))
    lengths, trusted = triangulate(numbers, origins, directions)
    kept = trusted & (places >= first)
    return Depths(origins[kept], directions[kept], lengths[kept]), trusted.sum().item() / max(1, len(trusted))


class Guides(NamedTuple):
    """The arguments of `Planes.depth_losses`."""

    origins: Tensor
    directions: Tensor
    jitter: Tensor
    depths: Tensor


@dataclass(frozen=True)
class GuidedRays:
    """Each pixel's own noise says whether it brings a guide, and which, so any split of a batch has the same ones."""

    rays: RaySet
    depths: Depths | None  # on the stage
    streamed = False

    def __len__(self) -> int:
        return len(self.rays)

    def take(self, indices: Tensor, noise: Tensor) -> tuple[Rays, Guides | None]:
        rays = self.rays.take(indices, noise)
        if self.depths is None:
            return rays, None
        noise = noise[noise[:, Noise.DROP_LABEL] < GUIDED_SHARE]
        chosen = (noise[:, Noise.CACHED_CROP].double() * len(self.depths.lengths)).long()
        chosen, jitter = to_device((chosen, noise[:, [Noise.ACROSS, Noise.DOWN]]), rays.origins.device)
        origins, directions, lengths = (each[chosen] for each in self.depths)
        return rays, Guides(origins, directions, jitter, lengths)


@torch.no_grad()
def score_depths(model: Planes, depths: Depths | None, skip: bool) -> dict[str, float]:
    """The median error of the rendered depth, as a share of the true one."""
    if depths is None:
        return {}
    origins, directions, lengths = depths.on(model.config, model.sky.device)
    rendered = model(origins, directions, torch.full_like(origins[:, :2], 0.5), skip).depth
    return {"depth_error": (rendered / lengths - 1).abs().median().item()}
