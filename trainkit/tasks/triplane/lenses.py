"""The camera of one frame of a transforms.json. A lens model is read or refused."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from models.triplane.stage import Lens

PERSPECTIVE = ("OPENCV", "PINHOLE", "SIMPLE_PINHOLE", "RADIAL", "SIMPLE_RADIAL")
DISTORTION = ("k1", "k2", "k3", "k4", "p1", "p2")  # in the order of nerfstudio's distortion_params
LENS_NUMBERS = {"w", "h", "fl_x", "fl_y", "cx", "cy", *DISTORTION}
LENS_NUMBERS |= {"camera_angle_x", "camera_angle_y", "x_fov", "y_fov"}
# Keys by which instant-ngp, nerfstudio and COLMAP ask for lenses that we do not have.
OTHER_LENSES = ("latlong", "equirectangular", "orthographic", "k5", "k6", "s1", "s2", "s3", "s4", "sx1", "sy1", "omega")


def read_pose(matrix: Any) -> Tensor:
    if np.shape(matrix) not in ((4, 4), (3, 4)):
        raise ValueError("its transform_matrix should be 4 rows of 4 numbers")
    pose = torch.tensor(matrix, dtype=torch.float64)
    if len(pose) == 4 and pose[3, :3].abs().max() > 1e-6:
        raise ValueError("the last row of its transform_matrix should be 0 0 0 1; it may be transposed")
    # These files have OpenGL's axes, with y up and z backward. Blender's may carry a scale.
    rotation = pose[:3, :3] / pose[:3, :3].norm(dim=0) * torch.tensor([1, -1, -1])
    is_rotation = torch.allclose(rotation.T @ rotation, torch.eye(3).double(), atol=1e-2) and rotation.det() > 0
    if not (is_rotation and pose.isfinite().all()):
        raise ValueError("its transform_matrix is not a rotation and a position")
    return torch.cat([rotation, pose[:3, 3:]], 1)


def read_lens(settings: dict[str, Any], stored: tuple[int, int], width: int, height: int) -> Lens:
    """For the image of size `stored`, resized to width x height. It may be a smaller copy of the one described."""
    for name in sorted(LENS_NUMBERS & settings.keys()):
        if not isinstance(settings[name], int | float) or not math.isfinite(settings[name]):
            raise ValueError(f"its {name} should be a number, and is {settings[name]!r:.40}")
    full_width = float(settings.get("w", stored[0]))
    full_height = float(settings.get("h", stored[1]))
    if abs(full_height * stored[0] / full_width - stored[1]) > 1 + 0.01 * stored[1]:
        raise ValueError(f"it is for {full_width:g}x{full_height:g} pixels, and the image has {stored[0]}x{stored[1]}")

    def focal(axis: str, length: float) -> float | None:
        if f"fl_{axis}" in settings:
            return float(settings[f"fl_{axis}"])
        angle = settings.get(f"camera_angle_{axis}")
        if f"{axis}_fov" in settings:
            angle = math.radians(settings[f"{axis}_fov"])
        if angle is not None and not 0 < angle < math.pi:
            raise ValueError(f"camera_angle_{axis} is {angle}, and should be in radians")
        return None if angle is None else length / 2 / math.tan(angle / 2)

    fx = focal("x", full_width) or focal("y", full_height)
    fy = focal("y", full_height) or fx
    if not (fx and fy and 0 < fx < math.inf and 0 < fy < math.inf):
        raise ValueError("it needs a focal length: fl_x in pixels, or camera_angle_x in radians")
    model = settings.get("camera_model", "OPENCV")
    if model not in (*PERSPECTIVE, "OPENCV_FISHEYE"):
        raise ValueError(f"its camera_model is {model}, and only OPENCV and OPENCV_FISHEYE are read")
    across = width / full_width
    down = height / full_height
    return Lens(
        width=width,
        height=height,
        fx=across * fx,
        fy=down * fy,
        cx=across * settings.get("cx", full_width / 2),
        cy=down * settings.get("cy", full_height / 2),
        radial=tuple(float(settings.get(name, 0)) for name in ("k1", "k2", "k3", "k4")),
        tangential=tuple(float(settings.get(name, 0)) for name in ("p1", "p2")),
        fisheye=model == "OPENCV_FISHEYE" or bool(settings.get("is_fisheye")),
    )


def spelt_out(settings: dict[str, Any]) -> dict[str, Any]:
    """With `distortion_params` as k1 to p2. Raises ValueError for a lens that `read_lens` would take for a pinhole."""
    for key, value in settings.items():
        if key.startswith("ftheta_") or (key in OTHER_LENSES and value):
            raise ValueError(f"its {key} asks for a lens model that is not read: undistort the images to a pinhole's")
    if (listed := settings.get("distortion_params")) is None:
        return settings
    if len(listed) != len(DISTORTION):
        raise ValueError(f"its distortion_params should be the six numbers {', '.join(DISTORTION)}")
    return settings | dict(zip(DISTORTION, listed, strict=True))
