"""Cameras and rays.

A camera is 25 numbers: a row-major 4x4 camera-to-world matrix with OpenCV's axes (x right, y down, z forward), then
row-major 3x3 intrinsics in units of the image's side.
"""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

__all__ = ["RIGS", "Rig", "camera_rays", "check_camera", "frontal_camera"]


@dataclass(frozen=True)
class Rig:
    """Where a dataset's cameras are, and how their rays are sampled. The defaults are FFHQ's."""

    n_coarse: int = 36
    n_fine: int = 36
    ray_start: float = 2.25
    ray_end: float = 3.3
    box_warp: float = 1.0  # the side of the cube that the planes span
    white_back: bool = False
    radius: float = 2.7
    pivot: tuple[float, ...] = (0.0, 0.0, 0.2)  # what the cameras aim at
    focal: float = 2985.29 / 700


RIGS = {
    "ffhq": Rig(),
    "afhq": Rig(48, 48, pivot=(0.0, 0.0, -0.06), focal=4.2647),
    "shapenet": Rig(64, 64, 0.1, 3.3, 1.6, True, 1.7, (0.0, 0.0, 0.0), 1.7074),
}


def orbit_cameras(rig: Rig, h: Tensor, v: Tensor) -> Tensor:
    """(b,) angles around and down, both pi / 2 in front -> (b, 25). Height is linear in v, which is no polar angle."""
    height = 1 - 2 * v.clamp(1e-5, math.pi - 1e-5) / math.pi
    ring = (1 - height**2).sqrt()
    origins = rig.radius * torch.stack([-ring * h.cos(), height, ring * h.sin()], 1)
    forward = F.normalize(origins.new_tensor(rig.pivot) - origins)
    right = F.normalize(torch.linalg.cross(forward, origins.new_tensor([[0, 1, 0]])))
    pose = torch.stack([right, torch.linalg.cross(forward, right), forward, origins], 2)
    rest = origins.new_tensor([0, 0, 0, 1, rig.focal, 0, 0.5, 0, rig.focal, 0.5, 0, 0, 1])
    return torch.cat([pose.flatten(1), rest.expand(len(h), -1)], 1)


def frontal_camera(rig: Rig) -> Tensor:
    return orbit_cameras(rig, *torch.full((2, 1), math.pi / 2))


def orbit_path(rig: Rig, frames: int, full_turn: bool) -> Tensor:
    """Cameras for a looping video: once around, or swaying in front."""
    phase = 2 * math.pi * torch.arange(frames) / frames
    h = phase if full_turn else 0.35 * phase.sin()
    return orbit_cameras(rig, math.pi / 2 + h, math.pi / 2 - 0.05 + 0.25 * phase.cos())


def check_camera(camera: Tensor) -> None:
    """Raises ValueError for one that would render NaN or nonsense."""
    if camera.shape != (25,):
        raise ValueError("a camera is a flat list of 25 numbers")
    if not camera.isfinite().all():
        raise ValueError("the camera has a number that is not finite")
    if camera[16] <= 0 or camera[20] <= 0:
        raise ValueError(f"the camera's focal lengths are {camera[16]:g} and {camera[20]:g}, and must be above 0")
    rotation = camera[:16].view(4, 4)[:3, :3]
    if not torch.allclose(rotation.T @ rotation, torch.eye(3), atol=2e-3):
        raise ValueError("the camera's rotation is not orthonormal")


def camera_rays(cameras: Tensor, resolution: int, pixels: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """(b, 25) -> origins and unit directions (b, r, 3), through every pixel row by row, or through `pixels` (b, r)."""
    pixels = torch.arange(resolution**2, device=cameras.device) if pixels is None else pixels
    fx, skew, cx, _, fy, cy = cameras[:, 16:22, None].unbind(1)
    y = ((pixels // resolution + 0.5) / resolution - cy) / fy
    x = ((pixels % resolution + 0.5) / resolution - cx - skew * y) / fx
    right, down, forward, origins = cameras[:, :12].view(-1, 1, 3, 4).unbind(-1)
    directions = F.normalize(x[..., None] * right + y[..., None] * down + forward, dim=-1)
    return origins.expand_as(directions), directions


def share_in_box(cameras: Tensor, rig: Rig) -> float:
    """Of all their rays, those that are inside the planes' cube somewhere between ray_start and ray_end."""
    origins, directions = camera_rays(cameras, 9)
    walls = torch.stack([(side * rig.box_warp / 2 - origins) / directions for side in (-1, 1)])
    enters = walls.amin(0).amax(-1)
    leaves = walls.amax(0).amin(-1)
    inside = enters.clamp(min=rig.ray_start) < leaves.clamp(max=rig.ray_end)
    return inside.float().mean().item()
