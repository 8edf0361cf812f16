"""A scene of shaded spheres, ray-traced exactly, as a check on the volume renderer."""

import math

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from models.pixels import to_pixels
from models.triplane.cameras import Rig, camera_rays, orbit_cameras
from models.triplane.render import draws, render

__all__ = ["render_scene", "trace_scene"]

# Centre and radius in units of the cube's side, and colour.
SPHERES = [
    (0.00, -0.04, 0.00, 0.15, 0.95, 0.55, 0.20),
    (-0.13, 0.13, 0.06, 0.08, 0.25, 0.55, 0.95),
    (0.15, 0.10, -0.05, 0.09, 0.30, 0.85, 0.45),
    (0.07, -0.10, 0.17, 0.05, 0.90, 0.30, 0.60),
]
LIGHT = (0.48, 0.64, 0.6)  # a unit vector
SUPERSAMPLING = 3
TABLE_HEIGHT = -0.19  # where the largest sphere rests


def scene_cameras(rig: Rig, count: int, all_around: bool, generator: torch.Generator) -> Tensor:
    h, v = 2 * torch.rand(2, count, generator=generator) - 1
    return orbit_cameras(rig, math.pi / 2 + (math.pi if all_around else 0.6) * h, math.pi / 2 + 0.5 * v)


def trace_scene(cameras: Tensor, rig: Rig, side: int) -> Tensor:
    """(b, 25) -> (b, 3, side, side) uint8."""
    spheres = cameras.new_tensor(SPHERES)
    images = []
    centres = rig.box_warp * spheres[:, :3]
    radii = rig.box_warp * spheres[:, 3]
    colours = spheres[:, 4:]
    for camera in cameras.split(1):
        origins, directions = (each[0] for each in camera_rays(camera, SUPERSAMPLING * side))
        offsets = centres - origins[0]
        closest = directions @ offsets.T
        half_chords = (radii**2 - offsets.square().sum(1) + closest**2).sqrt()  # NaN on a miss
        distances, hit = (closest - half_chords).nan_to_num(math.inf).min(1)
        normals = (origins + distances[:, None] * directions - centres[hit]) / radii[hit, None]
        shaded = colours[hit] * (0.6 + 0.4 * normals @ cameras.new_tensor(LIGHT))[:, None]
        image = shaded.where(distances[:, None].isfinite(), float(rig.white_back))
        images.append(F.avg_pool2d(rearrange(image, "(y x) c -> c y x", x=SUPERSAMPLING * side), SUPERSAMPLING))
    return (255 * torch.stack(images)).round().byte()


def render_scene(cameras: Tensor, rig: Rig, side: int) -> Tensor:
    """The same picture from the volume renderer, with the spheres as dense fog."""
    spheres = cameras.new_tensor(SPHERES)
    centres = rig.box_warp * spheres[:, :3]
    radii = rig.box_warp * spheres[:, 3]

    def field(points: Tensor) -> tuple[Tensor, Tensor]:
        outside, nearest = ((points[..., None, :] - centres).norm(dim=-1) - radii).min(-1)
        light = (F.normalize(points - centres[nearest], dim=-1) * cameras.new_tensor(LIGHT)).sum(-1, keepdim=True)
        return -1e5 * outside, spheres[nearest, 4:] * (0.6 + 0.4 * light)

    origins, directions = camera_rays(cameras, side)
    colours = render(field, rig, origins, directions, *draws(rig, origins, random=False), chunk=2048).features
    return to_pixels(rearrange(colours, "b (y x) c -> b c y x", x=side))


def trace_table(camera: Tensor, side: int) -> Tensor:
    """(25,) -> (side, side, 3) uint8: the spheres over a table, all mottled, so that features can be matched."""
    spheres = camera.new_tensor(SPHERES)
    origins, directions = (each[0] for each in camera_rays(camera[None], side))
    offsets = spheres[:, :3] - origins[0]
    closest = directions @ offsets.T
    to_spheres = closest - (spheres[:, 3] ** 2 - offsets.square().sum(1) + closest**2).sqrt()  # NaN on a miss
    to_table = (TABLE_HEIGHT - origins[:, 1:2]) / directions[:, 1:2].clamp(max=-1e-3)
    distances, hit = torch.cat([to_spheres.nan_to_num(math.inf), to_table], 1).min(1)
    points = origins + distances[:, None] * directions
    noise = torch.rand(1, 1, 96, 96, 96, generator=torch.Generator().manual_seed(0))
    mottle = F.grid_sample(noise, points[None, None, None], padding_mode="reflection", align_corners=False)
    colours = F.pad(spheres[:, 4:], (0, 0, 0, 1), value=0.8)[hit] * (1.6 * mottle.view(-1, 1))
    return to_pixels(2 * colours - 1).view(side, side, 3)
