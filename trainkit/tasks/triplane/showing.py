"""A fitted model of either kind beside its photos, as an orbit, and as a mesh."""

import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from models.pixels import psnr, ssim, to_pixels
from models.triplane.cameras import camera_rays, frontal_camera, orbit_path
from models.triplane.direct import Planes
from models.triplane.model import Triplane
from models.triplane.stage import orbit_rays
from trainkit.errors import UserError
from trainkit.store.files import replacing
from trainkit.store.pictures import plot_captioned

RAYS_AT_ONCE = 8192
POINTS_AT_ONCE = 2**18
VIEWS_SHOWN = 4
ORBIT_FRAMES = 24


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


@torch.no_grad()
def scene_of(model: Planes | Triplane, full_turn: bool | None = None) -> Scene:
    """By default the orbit goes as far around as the cameras did."""
    return _of_planes(model, full_turn) if isinstance(model, Planes) else _of_vit(model.eval(), full_turn)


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

    return Scene(picture, log_density, colour, stage.to_world)


def _of_vit(model: Triplane, full_turn: bool | None) -> Scene:
    config = model.config
    condition = frontal_camera(config).to(model.tokens.device)
    field = model.field(model.planes(model.tokens, condition), 3)
    half = config.box_warp / 2

    def picture(frame: int, frames: int, side: int) -> Picture:
        path = orbit_path(config, frames, config.white_back if full_turn is None else full_turn)  # shapenet's is white
        camera = path[frame : frame + 1].to(condition.device)
        model.config = replace(config, image_size=side + side % 2 if config.super_resolution else side)
        views = model(model.tokens, camera, condition)
        model.config = config
        maps = (views.image / 2 + 0.5, views.depth, views.opacity)
        colour, depth, opacity = (F.interpolate(each, side)[0].flatten(1).T for each in maps)
        origins, directions = (each[0] for each in camera_rays(camera, side))
        return Picture(colour, depth[:, 0], opacity[:, 0], (origins + depth * directions) / half)

    return Scene(
        picture,
        density=lambda points: field(half * points[None])[0][0],
        colour=lambda points, _: field(half * points[None])[1][0],
        to_world=lambda points: half * points,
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


def score_views(rendered: list[Tensor]) -> dict[str, float]:
    """Each view is (3, 3, height, width) uint8: its photo, its render and its depth. PSNR is of their mean error."""
    errors = torch.stack([F.mse_loss(ours / 255, photo / 255) for photo, ours, _ in rendered])
    similarities = torch.cat([ssim(ours[None], photo[None]) for photo, ours, _ in rendered])
    return {"psnr": psnr(errors), "ssim": similarities.mean().item(), "examples": len(rendered)}


def draw_views(rendered: list[Tensor], path: Path) -> None:
    alike = [triple for triple in rendered if triple.shape == rendered[0].shape]
    shown = alike[:: math.ceil(len(alike) / VIEWS_SHOWN)]
    plot_captioned(torch.cat(shown), [["photo"], ["render"], ["depth"]] * len(shown), path, columns=6)


@torch.no_grad()
def save_mesh(scene: Scene, resolution: int, device: torch.device, path: Path) -> dict[str, int]:
    """A surface of the density at which rays typically end, without hollows and specks. Returns its counts."""
    from scipy import ndimage  # these three are slow to import
    from skimage.measure import marching_cubes
    from trimesh import Trimesh

    pictures = [scene.picture(frame, 8, 48) for frame in range(8)]
    ends = torch.cat([picture.points[picture.opacity > 0.8] for picture in pictures])
    if not len(ends):
        raise UserError("the model shows nothing solid to make a mesh of: fit it for longer")
    level = scene.density(ends).median().item()

    ticks = ((2 * torch.arange(resolution) + 1) / resolution - 1).to(device)
    slabs = (torch.cartesian_prod(some, ticks, ticks) for some in ticks.split(max(1, POINTS_AT_ONCE // resolution**2)))
    heights = torch.cat([scene.density(points).cpu() for points in slabs]).view(3 * [resolution]).numpy() - level
    heights = np.pad(heights, 1, constant_values=-1)  # so that what the box cuts is closed
    parts, _ = ndimage.label(ndimage.binary_fill_holes(heights > 0))
    sizes = np.bincount(parts.ravel())
    sizes[0] = 0
    if not sizes.any():
        raise UserError(f"no surface shows at --mesh-resolution {resolution}: raise it")
    solid = (sizes > 0.01 * sizes.max())[parts]
    corners, faces, normals, _ = marching_cubes(np.where(solid, 1, -1) * np.abs(heights).clip(1e-6), 0)

    points = torch.from_numpy(corners.copy()).float().to(device) * (2 / resolution) - (1 / resolution + 1)
    inward = -torch.from_numpy(normals.copy()).float().to(device)
    chunks = zip(points.split(POINTS_AT_ONCE), inward.split(POINTS_AT_ONCE), strict=True)
    colours = to_pixels(2 * torch.cat([scene.colour(*chunk) for chunk in chunks]) - 1).cpu()
    if path.suffix == ".glb":  # glTF's vertex colours are linear, and not sRGB
        shares = colours / 255
        colours = to_pixels(2 * torch.where(shares < 0.04045, shares / 12.92, ((shares + 0.055) / 1.055) ** 2.4) - 1)
    mesh = Trimesh(scene.to_world(points.cpu()).numpy(), faces[:, ::-1], vertex_colors=colours.numpy(), process=False)
    with replacing(path) as draft:
        mesh.export(draft)
    return {"vertices": len(corners), "faces": len(faces)}


def save_gif(frames: Tensor, path: Path) -> None:
    """(frames, 3, height, width) uint8 as a looping GIF, with small frames enlarged."""
    zoom = max(1, 128 // frames.shape[2])
    pixels = frames.cpu().permute(0, 2, 3, 1).repeat_interleave(zoom, 1).repeat_interleave(zoom, 2).numpy()
    first, *rest = map(Image.fromarray, pixels)
    with replacing(path) as draft:
        first.save(draft, save_all=True, append_images=rest, duration=100, loop=0)
