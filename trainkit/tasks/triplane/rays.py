"""From posed views to a stage, and to a dataset whose examples are rays."""

import math
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from models.triplane.poses import find_strays
from models.triplane.stage import Stage, box_span, camera_ring, find_centre, find_up, lens_directions
from trainkit.errors import UserError, blame, say
from trainkit.launch.devices import to_device
from trainkit.run.batches import Noise
from trainkit.tasks.triplane.views import View

PLAIN_WITHIN = 3  # levels of 255, by which a plain backdrop varies
BUSY_SHARE = 0.25  # of the images' borders that an object may cover
POINTS_IN_BOX = 0.98  # the rest are often far away, or wrong
BOX_MARGIN = 1.15
BEYOND_CAMERAS = 1.5  # a larger box would leave too few texels for what the cameras look at


def find_stage(
    views: list[View],
    centre: list[float],
    up: list[float],
    size: float | None,
    kind: str | None = None,
    points: Tensor | None = None,
) -> Stage:
    """What is not given comes from the cameras, without any strays, and from the (p, 3) sparse points.

    An object's box fills the cameras' view. A place's reaches them, or holds the points as far as it may.
    """
    strays = find_strays(torch.stack([view.pose for view in views]))
    views = [view for view, is_stray in zip(views, strays, strict=True) if not is_stray]
    poses = torch.stack([view.pose for view in views])
    found, they_meet = find_centre(poses)
    if points is not None and not they_meet:
        found = points.median(0).values
    elif not (centre or they_meet):
        raise UserError(
            "the cameras do not look at one place, so they do not show how far away the scene is. Give its place as "
            "--centre X Y Z and --box-size, or pose the photos with pose_photos.py, whose sparse points show it"
        )
    centre = centre or found.tolist()
    middle = torch.tensor(centre, dtype=torch.float64)
    up = up or find_up(poses, torch.tensor([view.quarter_turns for view in views])).tolist()
    distance: float = (poses[:, :, 3] - middle).norm(dim=1).median().item()
    if not size and distance < 1e-6 * poses[:, :, 3].abs().max().clamp(1, 1000):
        raise UserError("the cameras are all in one place, so they cannot tell where the scene is: check the poses")
    tangents = [sorted([view.lens.width / view.lens.fx / 2, view.lens.height / view.lens.fy / 2]) for view in views]
    narrow, wide = torch.tensor(tangents, dtype=torch.float64).median(0).values.tolist()  # of half the view

    rims = torch.cat([edge for view in views for edge in (*view.image[[0, -1]], *view.image[:, [0, -1]].unbind(1))])
    backdrop = rims.median(0).values
    busy = (rims.int() - backdrop).abs().amax(1) > PLAIN_WITHIN
    kind = kind or ("place" if busy.float().mean() > BUSY_SHARE else "object")
    surroundings = kind == "place"
    half = distance * (max(1.0, wide) if surroundings else wide)
    if points is not None and (surroundings or not they_meet):
        reaches = ((points - middle) @ Stage(up=tuple(up)).axes().T).abs().amax(1)
        reach = BOX_MARGIN * reaches.kthvalue(math.ceil(POINTS_IN_BOX * len(reaches))).values.item()
        half = min(BEYOND_CAMERAS * half, reach) if they_meet else reach
    size = size or 2 * half
    stage = Stage(tuple(centre), tuple(up), size, surroundings, tuple((backdrop / 255).tolist()), view=narrow)

    def spelt(vector: list[float]) -> str:
        return " ".join(f"{round(value, 3) + 0:.3f}" for value in vector)

    say(f"found: --scene {kind} --centre {spelt(centre)} --box-size {size:.4g} --up {spelt(up)}")
    if points is not None and (outside := (stage.from_world(points).abs().amax(1) > 1).float().mean()) > 0.1:
        say(f"note: {outside:.0%} of the sparse points lie outside the box, so a mesh omits them; --box-size widens it")
    return replace(stage, **camera_ring(stage, poses[:, :, 3]))  # type: ignore[arg-type]


class Rays(NamedTuple):
    origins: Tensor  # (r, 3), in the stage's coordinates
    directions: Tensor
    jitter: Tensor  # (r, 2)
    colours: Tensor  # (r, 3) uint8


@dataclass(frozen=True)
class RaySet:
    """The pixels of some views, row by row."""

    origins: Tensor  # (views, 3)
    views: Tensor  # (pixels,)
    directions: Tensor  # (pixels, 3)
    colours: Tensor
    streamed = False

    def __len__(self) -> int:
        return len(self.colours)

    def take(self, indices: Tensor, noise: Tensor) -> Rays:
        indices, jitter = to_device((indices, noise[:, [Noise.ACROSS, Noise.DOWN]]), self.colours.device)
        return Rays(self.origins[self.views[indices]], self.directions[indices], jitter, self.colours[indices])


def rays_of(views: list[View], stage: Stage, device: torch.device, masked: bool = False) -> RaySet:
    """With `masked`, the pixels that masks hide are left out."""
    local = lru_cache(maxsize=1)(lens_directions)
    with blame("a camera cannot be used"):
        directions = torch.cat([(local(view.lens) @ (stage.axes() @ view.pose[:, :3]).T).float() for view in views])
    origins = stage.from_world(torch.stack([view.pose[:, 3] for view in views])).float()
    counts = torch.tensor([view.lens.width * view.lens.height for view in views])
    numbers = torch.arange(len(views), dtype=torch.int32).repeat_interleave(counts)
    colours = torch.cat([view.image.flatten(0, 1) for view in views])
    if masked and any(view.mask is not None for view in views):
        masks = [torch.ones(view.image.shape[:2]).bool() if view.mask is None else view.mask for view in views]
        kept = torch.cat([mask.flatten() for mask in masks])
        numbers, directions, colours = numbers[kept], directions[kept], colours[kept]
    return RaySet(*(each.to(device) for each in (origins, numbers, directions, colours)))


def check_rays_meet_box(rays: RaySet) -> None:
    some = torch.linspace(0, len(rays) - 1, 10_007, dtype=torch.float64).long()
    origins, directions, _, _ = rays.take(some, torch.zeros(len(some), len(Noise)))
    near, far = box_span(origins, directions)
    if (share := (far <= near).float().mean()) > 0.5:
        raise UserError(
            f"{share:.0%} of the rays miss the scene's box: check the poses, or change --centre and --box-size. "
            "To fit only what lies in this box, add --trust-cameras"
        )
