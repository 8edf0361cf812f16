"""What cameras say about each other: which are strays, whether they look inward, and the points that they share.

A pose is a 3x4 camera-to-world matrix with OpenCV's axes, in float64.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from models.triplane.stage import find_centre

__all__: list[str] = []

STRAY_FACTOR = 5  # times as far off as four fifths of the cameras are
STRAY_ANGLE = math.radians(30)  # a camera that aims nearer to the centre than this is never a stray for its aim
LEAST_PARALLAX = math.radians(1)  # between a point's rays, below which its depth is a guess
GREATEST_MISS = 0.01  # of a ray from its point, as a share of their distance


def inverted(poses: Tensor) -> Tensor:
    """(..., 3, 4), from world-to-camera to camera-to-world, or back."""
    rotation = poses[..., :3].mT
    return torch.cat([rotation, -rotation @ poses[..., 3:]], -1)


def flipped(poses: Tensor) -> Tensor:
    """(..., 3, 4), from OpenGL's camera axes to OpenCV's, or back."""
    return poses * poses.new_tensor([1, -1, -1, 1])


def aiming_errors(poses: Tensor, centre: Tensor) -> Tensor:
    """(views,): the angle between each camera's axis and its line to the centre."""
    return (F.normalize(centre - poses[:, :, 3], dim=1) * poses[:, :, 2]).sum(1).clamp(-1, 1).acos()


def find_strays(poses: Tensor) -> Tensor:
    """(views,) bool: cameras that stand far from all the others, or look away from what the others look at."""

    def far_off(values: Tensor, least: float) -> Tensor:
        return values > max(least, STRAY_FACTOR * values.quantile(0.8, interpolation="lower").item())

    origins = poses[:, :, 3]
    distant = far_off((origins - origins.median(0).values).norm(dim=1), 0)
    strays = distant
    for _ in range(3):  # each pass finds the centre without the strays of the one before
        centre, they_meet = find_centre(poses[~strays])
        strays = distant | far_off(aiming_errors(poses, centre), STRAY_ANGLE) if they_meet else distant
    return strays if (~strays).sum() >= 4 else torch.zeros_like(strays)


def inward_error(poses: Tensor) -> float:
    """The median angle by which the cameras miss the point that they look at, or pi if there is no such point."""
    poses = poses[~find_strays(poses)]
    centre, they_meet = find_centre(poses)
    return aiming_errors(poses, centre).median().item() if they_meet else math.pi


def triangulate(numbers: Tensor, origins: Tensor, directions: Tensor) -> tuple[Tensor, Tensor]:
    """(r,) numbers of points, and (r, 3) rays that see them -> (r,) distances to the points, and which to trust.

    Each point is the one nearest to all of its rays, so it owes nothing to any ray that is not given.
    """
    unique, numbers = numbers.unique(return_inverse=True)
    origins = origins - origins.mean(0)  # map coordinates would cost digits
    across = torch.eye(3) - directions[:, :, None] * directions[:, None]
    matrices = across.new_zeros(len(unique), 3, 3).index_add_(0, numbers, across)
    targets = across.new_zeros(len(unique), 3, 1).index_add_(0, numbers, across @ origins[..., None])
    # Two rays at an angle a give a least eigenvalue of 1 - cos(a).
    has_parallax = torch.linalg.eigvalsh(matrices)[:, 0] > 1 - math.cos(LEAST_PARALLAX)
    points = torch.linalg.solve(matrices + 1e-12 * torch.eye(3), targets)[..., 0]
    offsets = points[numbers] - origins
    distances = (offsets * directions).sum(1)
    misses = (offsets - distances[:, None] * directions).norm(dim=1)
    return distances, has_parallax[numbers] & (misses < GREATEST_MISS * distances)
