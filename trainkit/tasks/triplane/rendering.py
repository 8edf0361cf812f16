"""A fitted model of either kind beside its photos, and as an orbit."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from models.pixels import psnr, ssim, to_pixels
from models.triplane.cameras import camera_rays, frontal_camera, orbit_path
from models.triplane.direct import Planes
from models.triplane.model import Triplane, TriplaneConfig, Views
from models.triplane.photo import PhotoToPlanes
from models.triplane.render import draws, render
from models.triplane.stage import Stage, orbit_camera, orbit_rays
from trainkit.store.files import replacing
from trainkit.store.pictures import plot_captioned

RAYS_AT_ONCE = 8192
VIEWS_SHOWN = 4
ORBIT_FRAMES = 24
PHOTO_LEVEL = 4.0  # what one photo leaves unsure is a fog, and this raw density keeps a thin part's


class Picture(NamedTuple):
    """A view with a row for each pixel. Points are where the box is [-1, 1]."""

    colour: Tensor  # (pixels, 3) in [0, 1]
    depth: Tensor
    opacity: Tensor
    points: Tensor  # where each ray ends


class Scene(NamedTuple):
    picture: Callable[[int, int, int], Picture]  # of frame i of n, at a side
    density: Callable[[Tensor], Tensor]  # (points, 3) -> (points,), or anything that rises with it
    colour: Callable[[Tensor, Tensor], Tensor]  # of points, seen along directions
    to_world: Callable[[Tensor], Tensor]
    stage: Stage
    cast: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]  # rays -> their colours, and where they end, or inf
    level: float | None = None  # of `density` at the surface; by default that at which rays typically end


@torch.no_grad()
def scene_of(model: Any, full_turn: bool | None = None) -> Scene:
    """By default the orbit goes as far around as the cameras did."""
    if hasattr(model, "march"):  # Planes, or a copy of it
        return _of_planes(model, full_turn)
    return _of_vit(model.eval(), full_turn)


def _of_planes(model: Planes, full_turn: bool | None) -> Scene:
    stage = model.config
    if full_turn is not None:
        stage = replace(stage, sway=torch.pi if full_turn else min(stage.sway, 0.5))
    device = model.sky.device
    densities, colours = model.density_planes(), model.colour_planes()

    def picture(frame: int, frames: int, side: int) -> Picture:
        origins, directions = (each.to(device) for each in orbit_rays(stage, frame / frames, side))
        jitter = torch.full_like(origins[:, :2], 0.5)
        chunks = zip(*(each.split(RAYS_AT_ONCE) for each in (origins, directions, jitter)), strict=True)
        colour, depth, opacity = map(torch.cat, zip(*(model(*rays, skip=True)[:3] for rays in chunks), strict=True))
        return Picture(colour, depth, opacity, origins + depth[:, None] * directions)

    def log_density(points: Tensor) -> Tensor:
        return model.density(densities, model.on_planes(points))[:, 0].log().clamp(min=-10)

    def colour(points: Tensor, directions: Tensor) -> Tensor:
        return model.colour(colours, model.on_planes(points), directions)

    def cast(origins: Tensor, directions: Tensor) -> tuple[Tensor, Tensor]:
        shaded = model(origins, directions, torch.full_like(origins[:, :2], 0.5), skip=True)
        return shaded.colour, model.surface_depth(origins, directions)

    return Scene(picture, log_density, colour, stage.to_world, stage, cast)


def _of_vit(model: Triplane, full_turn: bool | None) -> Scene:
    config = model.config
    condition = frontal_camera(config).to(model.tokens.device)
    field = model.field(model.planes(model.tokens, condition), 3)
    half = config.box_warp / 2
    full_turn = config.white_back if full_turn is None else full_turn  # shapenet's is white
    ring = dict(distance=config.radius / half, elevation=0, azimuth=-math.pi / 2, sway=math.pi if full_turn else 0.35)
    stage = Stage(up=(0, 1, 0), size=config.box_warp, view=0.5 / config.focal, **ring)  # type: ignore[arg-type]
    axes = stage.axes().float().to(condition.device)

    def picture(frame: int, frames: int, side: int) -> Picture:
        path = orbit_path(config, frames, full_turn)
        camera = path[frame : frame + 1].to(condition.device)
        model.config = replace(config, image_size=side + side % 2 if config.super_resolution else side)
        views = model(model.tokens, camera, condition)
        model.config = config
        maps = (views.image / 2 + 0.5, views.depth, views.opacity)
        colour, depth, opacity = (F.interpolate(each, side)[0].flatten(1).T for each in maps)
        origins, directions = (each[0] for each in camera_rays(camera, side))
        return Picture(colour, depth[:, 0], opacity[:, 0], (origins + depth * directions) @ axes.T / half)

    def cast(origins: Tensor, directions: Tensor) -> tuple[Tensor, Tensor]:
        rays = half * origins[None] @ axes, directions[None] @ axes
        seen = render(field, config, *rays, *draws(config, rays[0], random=False))
        return seen.features[0] / 2 + 0.5, torch.where(seen.opacity[0] > 0.5, seen.depth[0] / half, math.inf)

    return Scene(
        picture,
        density=lambda points: field(half * points[None] @ axes)[0][0],
        colour=lambda points, _: field(half * points[None] @ axes)[1][0],
        to_world=stage.to_world,
        stage=stage,
        cast=cast,
    )


@torch.no_grad()
def scene_of_photo(
    model: PhotoToPlanes,
    photo: Tensor,
    azimuth: float | None = None,
    elevation: float | None = None,
    field_of_view: float | None = None,
    full_turn: bool = True,
) -> Scene:
    """The photo's camera is the first of the orbit. Its angles are in degrees, and by default those of training."""
    distance = model.config.distance
    if field_of_view:
        distance = 1 / math.tan(math.radians(field_of_view) / 2)
    stage = Stage(
        distance=distance,
        elevation=model.config.elevation if elevation is None else math.radians(elevation),
        azimuth=math.radians((azimuth or 0) - 90),  # the front is towards -y
        sway=math.pi if full_turn else 0.5,
        view=1 / distance,
    )
    is_aligned = azimuth is not None
    pose = orbit_camera(stage, 0, 1)[0].to(photo.device)
    field = model.field(photo[None], pose[None], photo.new_tensor([is_aligned]))

    def trace(origins: Tensor, directions: Tensor) -> Picture:
        seen = model.cast(field, origins[None], directions[None])
        colour, depth, opacity = (each[0] for each in seen[:3])
        return Picture(colour + 1 - opacity[:, None], depth, opacity, origins + depth[:, None] * directions)

    def cast(origins: Tensor, directions: Tensor) -> tuple[Tensor, Tensor]:
        seen = trace(origins, directions)
        return seen.colour, torch.where(seen.opacity > 0.5, seen.depth, math.inf)

    return Scene(
        lambda frame, frames, side: trace(*(each.to(photo.device) for each in orbit_rays(stage, frame / frames, side))),
        density=lambda points: field(points[None])[0][0],
        colour=lambda points, _: field(points[None])[1][0],
        to_world=stage.to_world,
        stage=stage,
        cast=cast,
        level=PHOTO_LEVEL,
    )


def depth_pixels(depth: Tensor, opacity: Tensor) -> Tensor:
    """Two (...) -> (..., 3) uint8. Near is bright, and empty is black."""
    solid = depth[opacity > 0.5] if (opacity > 0.5).any() else depth.flatten()
    near, far = np.quantile(solid.cpu().numpy(), [0.01, 0.95]).tolist()
    nearness = 1 - 0.8 * ((depth - near) / max(far - near, 1e-6)).clamp(0, 1)
    return to_pixels(2 * opacity * nearness - 1)[..., None].expand(*depth.shape, 3)


def orbit_pixels(colour: Tensor, depth: Tensor, opacity: Tensor, side: int) -> Tensor:
    """Pictures' first three fields, stacked -> (frames, 3, side, 2 x side) uint8, with colour beside depth."""
    halves = to_pixels(2 * colour - 1), depth_pixels(depth, opacity)
    return torch.cat([half.unflatten(1, (side, side)) for half in halves], 2).permute(0, 3, 1, 2)


@torch.no_grad()
def draw_orbit(scene: Scene, side: int, path: Path) -> None:
    pictures = [scene.picture(frame, ORBIT_FRAMES, side)[:3] for frame in range(ORBIT_FRAMES)]
    colour, depth, opacity = map(torch.stack, zip(*pictures, strict=True))
    save_gif(orbit_pixels(colour, depth, opacity, side), path)


def score_views(rendered: list[Tensor], masks: Sequence[Tensor | None] = ()) -> dict[str, float]:
    """Each view is (3, 3, height, width) uint8: its photo, its render and its depth. PSNR is of their mean error."""
    errors, similarities = [], []
    for (photo, ours, _), mask in zip_longest(rendered, masks):
        kept = ... if mask is None else mask
        errors.append(F.mse_loss(ours[:, kept] / 255, photo[:, kept] / 255))
        similarities.append(ssim(ours[None], photo[None], mask))
    scores = {"psnr": psnr(torch.stack(errors)), "ssim": torch.cat(similarities).nanmean().item()}
    # Masks may leave no whole window for SSIM.
    return {name: value for name, value in scores.items() if not math.isnan(value)} | {"examples": len(rendered)}


def draw_views(rendered: list[Tensor], path: Path) -> None:
    alike = [triple for triple in rendered if triple.shape == rendered[0].shape]
    shown = alike[:: math.ceil(len(alike) / VIEWS_SHOWN)]
    plot_captioned(torch.cat(shown), [["photo"], ["render"], ["depth"]] * len(shown), path, columns=6)


def save_gif(frames: Tensor, path: Path) -> None:
    """(frames, 3, height, width) uint8 as a looping GIF, with small frames enlarged."""
    zoom = max(1, 128 // frames.shape[2])
    pixels = frames.cpu().permute(0, 2, 3, 1).repeat_interleave(zoom, 1).repeat_interleave(zoom, 2).numpy()
    first, *rest = map(Image.fromarray, pixels)
    with replacing(path) as draft:
        first.save(draft, save_all=True, append_images=rest, duration=100, loop=0)


def colour_and_depth(views: Views, config: TriplaneConfig) -> Tensor:
    """(b, 2, 3, side, side) uint8. Near is bright, and empty is black."""
    nearness = views.opacity * (config.ray_end - views.depth) / (config.ray_end - config.ray_start)
    depth = F.interpolate(2 * nearness - 1, config.image_size).expand_as(views.image)
    return to_pixels(torch.stack([views.image, depth], 1).detach().nan_to_num())
