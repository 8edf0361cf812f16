"""Where a scene is, how large and which way up, as its cameras tell; and the rays of a real lens.

A pose is a 3x4 camera-to-world matrix with OpenCV's axes: x right, y down, z forward.
"""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

__all__ = ["Lens", "Stage"]

NEAREST = 0.2  # nothing is nearer to a camera than this share of its distance from the centre
EVEN_REACH = 0.7  # within this of the centre, a place's samples are about evenly spaced
LAST_ANGLE = 1.5  # its tangent puts the last sample ten half-boxes out


@dataclass(frozen=True)
class Stage:
    """In its own coordinates the scene's box is [-1, 1], and z is up."""

    centre: tuple[float, ...] = (0.0, 0.0, 0.0)  # in the input's coordinates, as are the next two
    up: tuple[float, ...] = (0.0, 0.0, 1.0)
    size: float = 2.0  # the box's side
    surroundings: bool = False  # whether the views show any, and not a plain backdrop
    backdrop: tuple[float, ...] = (1.0, 1.0, 1.0)
    # The cameras, for an orbit among them. Angles are in radians.
    distance: float = 2.5
    elevation: float = 0.5
    azimuth: float = 0.0
    sway: float = math.pi  # how far they reach to either side of that; pi is all around
    view: float = 0.4  # the tangent of half of their narrower field of view

    def axes(self) -> Tensor:
        """(3, 3): the stage's x, y and z as rows. They stay near the input's, along which things are often built."""
        z = F.normalize(torch.tensor(self.up, dtype=torch.float64), dim=0)
        x = torch.eye(3, dtype=torch.float64)[z.abs().round(decimals=1).argmin()]
        x = F.normalize(x - (x @ z) * z, dim=0)
        return torch.stack([x, torch.linalg.cross(z, x), z])

    def from_world(self, points: Tensor) -> Tensor:
        return (points.double() - torch.tensor(self.centre, dtype=torch.float64)) @ self.axes().T * (2 / self.size)

    def pose_from_world(self, pose: Tensor) -> Tensor:
        return torch.cat([self.axes() @ pose[:, :3], self.from_world(pose[:, 3])[:, None]], 1)

    def to_world(self, points: Tensor) -> Tensor:
        return points.double() * (self.size / 2) @ self.axes() + torch.tensor(self.centre, dtype=torch.float64)


def box_span(origins: Tensor, directions: Tensor) -> tuple[Tensor, Tensor]:
    """(r, 3) rays -> the distances at which they enter and leave the box. On a miss the second is the smaller."""
    slopes = 1 / torch.where(directions.abs() < 1e-6, 1e-6, directions)
    walls = torch.stack([(-1 - origins) * slopes, (1 - origins) * slopes])
    return walls.amin(0).amax(1).maximum(NEAREST * origins.norm(dim=1)), walls.amax(0).amin(1)


def contract(points: Tensor) -> Tensor:
    """All of space into the box (Barron et al. 2022, arXiv 2111.12077). The inner half of the box stays as it is."""
    reach = (2 * points.abs().amax(-1, keepdim=True)).clamp(min=1)
    return points * ((2 - 1 / reach) / reach)


def sample_distances(stage: Stage, origins: Tensor, directions: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
    """The distances at (r, n) `shares` of each ray's way, and the (r, 1) length of that way on the planes.

    An object's rays cross the box. A place's go on beyond it, in steps that grow as `contract` shrinks them.
    """
    if not stage.surroundings:
        near, far = (each[:, None] for each in box_span(origins, directions))
        length = (far - near).clamp(min=0)
        return torch.addcmul(near, shares, length), length
    middle = -(origins * directions).sum(1, keepdim=True)  # where the ray passes the centre
    first = ((NEAREST * origins.norm(dim=1, keepdim=True) - middle) / EVEN_REACH).atan().clamp(max=1)
    angle = LAST_ANGLE - first
    return middle + EVEN_REACH * torch.addcmul(first, shares, angle).tan(), EVEN_REACH * angle


def find_centre(poses: Tensor) -> tuple[Tensor, bool]:
    """The point nearest to all the cameras' axes, and whether they meet there. If not, it is put some way ahead."""
    forward = poses[:, :, 2]
    origins = poses[:, :, 3]
    across = torch.eye(3) - forward[:, :, None] * forward[:, None]
    centre = torch.linalg.pinv(across.sum(0)) @ (across @ origins[..., None]).sum(0)[:, 0]
    is_ahead = ((centre - origins) * forward).sum(1).median() > 0
    miss = (across @ (centre - origins)[..., None]).norm(dim=(1, 2)).median()
    spreads = (origins - origins.mean(0)).norm(dim=1)
    if is_ahead and miss < 0.6 * spreads.median():  # parallel axes miss it by as much as the cameras are apart
        return centre, True
    return origins.mean(0) + 4 * spreads.max() * forward.mean(0), False


def find_up(poses: Tensor, quarter_turns: Tensor) -> Tensor:
    """People hold a camera level, so up is square to its photos' rows. The mean of their own ups settles the rest.

    quarter_turns: (views,), how many turns to the left make each stored image upright.
    """
    x, y = poses[:, :, 0], poses[:, :, 1]
    angles = quarter_turns[:, None].double() * (math.pi / 2)
    right = angles.cos() * x + angles.sin() * y
    mean_up = F.normalize((angles.sin() * x - angles.cos() * y).mean(0), dim=0)
    up = torch.linalg.eigh(right.T @ right / len(poses) - 0.02 * mean_up.outer(mean_up)).eigenvectors[:, 0]
    return up if up @ mean_up >= 0 else -up


def camera_ring(stage: Stage, origins: Tensor) -> dict[str, float]:
    """Stage's fields for the cameras at (views, 3) `origins`."""
    x, y, z = stage.from_world(origins).T
    azimuths = y.atan2(x).sort().values
    gaps = torch.cat([azimuths, azimuths[:1] + 2 * math.pi]).diff()
    covered = 2 * math.pi - gaps.max().item()
    return dict(
        distance=x.hypot(y).hypot(z).median().item(),
        elevation=z.atan2(x.hypot(y)).median().clamp(-1.2, 1.2).item(),
        azimuth=azimuths[gaps.argmax()].item() - covered / 2,
        sway=math.pi if covered > 1.5 * math.pi else 0.4 * covered,
    )


def orbit_camera(stage: Stage, phase: float, side: int) -> tuple[Tensor, "Lens"]:
    """The pose and the lens of a level camera, `phase` of the way through a loop."""
    turn = 2 * math.pi * phase
    azimuth = stage.azimuth + (turn if stage.sway >= math.pi else stage.sway * math.sin(turn))
    flat = math.cos(stage.elevation)
    forward = -torch.tensor([flat * math.cos(azimuth), flat * math.sin(azimuth), math.sin(stage.elevation)])
    right = torch.tensor([-math.sin(azimuth), math.cos(azimuth), 0])
    focal = side / 2 / stage.view
    pose = torch.stack([right, torch.linalg.cross(forward, right), forward, -stage.distance * forward], 1)
    return pose, Lens(side, side, focal, focal, side / 2, side / 2)


def orbit_rays(stage: Stage, phase: float, side: int) -> tuple[Tensor, Tensor]:
    return pixel_rays(*orbit_camera(stage, phase, side))


def pixel_rays(pose: Tensor, lens: "Lens") -> tuple[Tensor, Tensor]:
    """Origins and directions (height x width, 3)."""
    directions = lens_directions(lens).to(pose) @ pose[:, :3].T
    return pose[:, 3].expand_as(directions), directions


class Lens(NamedTuple):
    """In pixels, where the first pixel's centre is at 0.5. The distortion is OpenCV's."""

    width: int
    height: int
    fx: float
    fy: float
    cx: float
    cy: float
    radial: tuple[float, ...] = ()  # k1, k2...
    tangential: tuple[float, ...] = (0.0, 0.0)  # p1, p2
    fisheye: bool = False  # then what is distorted is the angle from the axis, and not its tangent
    skew: float = 0.0

    def resized(self, width: int, height: int) -> "Lens":
        across = width / self.width
        down = height / self.height
        horizontal = dict(width=width, fx=across * self.fx, cx=across * self.cx, skew=across * self.skew)
        return self._replace(**horizontal, height=height, fy=down * self.fy, cy=down * self.cy)  # type: ignore[arg-type]


def _distorted(lens: Lens, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Where the lens puts x and y, and how steeply that changes at most."""
    p1, p2 = lens.tangential
    square = x * x + y * y
    terms = [(2 * power + 1, k * square**power) for power, k in enumerate(lens.radial, 1) if k]
    gain = 1 + sum(term for _, term in terms)
    slope = 1 + sum(factor * term for factor, term in terms)
    seen_x = x * gain + 2 * p1 * x * y + p2 * (square + 2 * x * x)
    seen_y = y * gain + 2 * p2 * x * y + p1 * (square + 2 * y * y)
    return seen_x, seen_y, torch.maximum(torch.as_tensor(gain), torch.as_tensor(slope))


def project(lens: Lens, points: Tensor) -> tuple[Tensor, Tensor]:
    """(p, 3) in the camera's axes -> their (p, 2) columns and rows, and whether they are in the image."""
    x, y, z = points.T
    radius = x.hypot(y).clamp(min=1e-12)
    scale = radius.atan2(z) / radius if lens.fisheye else 1 / z
    x, y, _ = _distorted(lens, scale * x, scale * y)
    columns = lens.fx * x + lens.skew * y + lens.cx
    rows = lens.fy * y + lens.cy
    # Far outside the view, a polynomial may fold points back into it.
    is_ahead = z >= (_widest_cosine(lens) - 0.02) * radius.hypot(z)
    in_view = is_ahead & (columns >= 0) & (columns < lens.width) & (rows >= 0) & (rows < lens.height)
    return torch.stack([columns, rows], 1), in_view


@lru_cache(maxsize=256)
def _widest_cosine(lens: Lens) -> float:
    return lens_directions(lens.resized(min(lens.width, 64), min(lens.height, 64)))[:, 2].min().item()


def lens_directions(lens: Lens) -> Tensor:
    """(height x width, 3) unit vectors in the camera's axes. Raises ValueError if the distortion cannot be undone."""
    rows, columns = torch.cartesian_prod(torch.arange(lens.height), torch.arange(lens.width)).double().T + 0.5
    seen_y = (rows - lens.cy) / lens.fy
    seen_x = (columns - lens.cx - lens.skew * seen_y) / lens.fx
    x, y = seen_x, seen_y
    for _ in range(100):
        miss_x, miss_y, steepest = _distorted(lens, x, y)
        miss_x = miss_x - seen_x
        miss_y = miss_y - seen_y
        miss = miss_x.hypot(miss_y).max()
        if miss < 1e-9:
            break
        x = x - miss_x / steepest  # so that no step overshoots
        y = y - miss_y / steepest
    if not miss * lens.fx < 0.5:
        raise ValueError("its distortion folds the image's corners over: check k1 to k4, and the camera's model")
    if lens.fisheye:
        angle = x.hypot(y)
        shrink = torch.sinc(angle / math.pi)
        return torch.stack([x * shrink, y * shrink, angle.cos()], 1)
    return F.normalize(torch.stack([x, y, torch.ones_like(x)], 1))
