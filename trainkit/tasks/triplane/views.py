"""A photo with its camera, as a frame of a transforms.json describes it. A lens model is read or refused."""

import math
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import ExifTags, Image
from torch import Tensor

from models.triplane.stage import Lens
from trainkit.data.images import BadImage, can_read_heic, open_image
from trainkit.errors import UserError, blame, say
from trainkit.launch.options import DataOptions
from trainkit.run.bad_images import too_many
from trainkit.store.files import with_tuples

QUARTER_TURNS = {8: 1, 3: 2, 6: 3}  # by EXIF's orientation
BAD_JSON = (KeyError, TypeError, ValueError, AttributeError, ArithmeticError, RuntimeError)
PERSPECTIVE = ("OPENCV", "PINHOLE", "SIMPLE_PINHOLE", "RADIAL", "SIMPLE_RADIAL")
DISTORTION = ("k1", "k2", "k3", "k4", "p1", "p2")  # in the order of nerfstudio's distortion_params
LENS_NUMBERS = {"w", "h", "fl_x", "fl_y", "cx", "cy", *DISTORTION}
LENS_NUMBERS |= {"camera_angle_x", "camera_angle_y", "x_fov", "y_fov"}
# Keys by which instant-ngp, nerfstudio and COLMAP ask for lenses that we do not have.
OTHER_LENSES = ("latlong", "equirectangular", "orthographic", "k5", "k6", "s1", "s2", "s3", "s4", "sx1", "sy1", "omega")


@dataclass(frozen=True)
class ViewReading:
    """The fields are fit_triplane.py's options. None leaves the choice to the format."""

    masks: bool | None = None
    sparse_points: bool | None = None
    camera_axes: str | None = None
    world_to_camera: bool = False
    field_of_view: float | None = None
    skip_views: tuple[str, ...] = ()
    trust_cameras: bool = False
    max_bad_share: float = DataOptions.max_bad_share
    needs_listed_split: bool = True  # whether to stop if no frame of a listed evaluation split has an image
    only_ours: bool = False  # whether masks and sparse points are used unasked only in pose_photos.py's output
    literal: bool = False  # whether lenses go unchecked, and frames that have moved are not looked for


def view_reading(options: Mapping[str, Any]) -> ViewReading:
    given = {spec.name: options[spec.name] for spec in fields(ViewReading) if spec.name in options}
    return ViewReading(**with_tuples(given))


class Sightings(NamedTuple):
    """The sparse points that one photo shows."""

    numbers: Tensor  # (points,), the same in every photo
    directions: Tensor  # (points, 3) unit vectors in the camera's axes


class View(NamedTuple):
    image: Tensor  # (height, width, 3) uint8
    pose: Tensor  # (3, 4) in float64, with OpenCV's axes
    lens: Lens
    quarter_turns: int = 0  # to the left, that would make the image upright
    name: str = ""
    mask: Tensor | None = None  # (height, width): false where a pixel is to be left out
    sightings: Sightings | None = None
    frame: "Frame | None" = None  # where it was listed


class Frame(NamedTuple):
    """A view as it is listed."""

    file: Path  # which need not exist
    settings: dict[str, Any]  # its own, over those at the top of its list
    source: Path
    mask: Path | None = None
    sightings: Sightings | None = None


def open_views(
    fitted: list[Frame], held: list[Frame], longest: int, white: int | None, reading: ViewReading
) -> tuple[list[View], list[View], int]:
    """The views to fit, those to hold out, and how many frames have no image. No side is over `longest`."""
    home = os.path.commonpath([frame.file.absolute().parent for frame in (*fitted, *held)])
    faults: list[BadImage] = []
    parts: list[list[View]] = [[], []]
    for frames, views in zip((fitted, held), parts, strict=True):
        for frame in frames:
            try:
                # The poses were found on the pixels as they are stored, whatever EXIF says of their orientation.
                image = open_image(frame.file, white, upright=False)
            except BadImage as error:
                faults.append(error)
                continue
            views.append(_view(frame, os.path.relpath(frame.file, home), image, longest, reading))
    reasons = {fault.name: fault.reason for fault in faults}
    if problem := too_many(reasons, len(fitted) + len(held), reading.max_bad_share):
        raise UserError(problem)
    if faults:
        say(f"note: {len(faults)} listed frames are missing or unreadable, and left out, such as {faults[0].name}")
    return parts[0], parts[1], len(faults)


def _view(frame: Frame, name: str, image: Image.Image, longest: int, reading: ViewReading) -> View:
    shrink = min(1, longest / max(image.size))
    width, height = (max(1, round(shrink * length)) for length in image.size)
    with blame(f"{frame.source}: the camera of {frame.file.name}", *BAD_JSON):
        settings = frame.settings if reading.literal else spelt_out(frame.settings)
        lens = read_lens(settings, image.size, width, height)
        pose = read_pose(settings.get("transform_matrix"))
    turns = 0
    with suppress(Exception):  # damaged EXIF does not spoil the image
        turns = QUARTER_TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1), 0)
    pixels = torch.from_numpy(np.array(image.resize((width, height), Image.Resampling.BOX)))
    mask = torch.from_numpy(read_mask(frame.mask, (width, height))) if frame.mask else None
    return View(pixels, pose, lens, turns, name, mask, frame.sightings, frame)


def read_mask(file: Path, size: tuple[int, int]) -> np.ndarray:
    """(height, width) bool, false where the file is black or transparent. Shrinking hides a pixel that is partly so."""
    can_read_heic()
    with blame(f"cannot read the mask {file}"), Image.open(file) as opened:
        rgba = np.asarray(opened.convert("RGBA"))
        noise = 127 if opened.format == "JPEG" else 0
    height, width = rgba.shape[:2]
    if abs(height * size[0] / width - size[1]) > 1 + 0.01 * size[1]:
        raise UserError(f"the mask {file} has {width}x{height} pixels, which is not the shape of its image")
    hidden = (rgba[..., :3].max(2) <= noise) | (rgba[..., 3] == 0)
    return np.array(Image.fromarray(hidden.astype(np.float32)).resize(size, Image.Resampling.BOX)) == 0


def mask_in(folder: Path, name: str) -> Path | None:
    """COLMAP adds .png to the name of an image, and other tools replace its extension or keep it."""
    names = (f"{name}.png", Path(name).with_suffix(".png"), name)
    return next(filter(os.path.isfile, (folder / each for each in names)), None)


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
