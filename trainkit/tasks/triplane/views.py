"""A photo with its camera, and the flags that say how to read one."""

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
from trainkit.store.files import with_tuples
from trainkit.tasks.triplane.lenses import read_lens, read_pose, spelt_out

QUARTER_TURNS = {8: 1, 3: 2, 6: 3}  # by EXIF's orientation
BAD_JSON = (KeyError, TypeError, ValueError, AttributeError, ArithmeticError, RuntimeError)


@dataclass(frozen=True)
class ViewReading:
    """The fields are fit_triplane.py's options. None leaves the choice to the format."""

    masks: bool | None = None
    sparse_points: bool | None = None
    camera_axes: str | None = None
    world_to_camera: bool = False
    field_of_view: float | None = None
    skip_views: tuple[str, ...] = ()
    as_released: bool = False  # for a run that began before lenses were checked and moved frames were looked for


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
    if faults:
        say(f"warning: {len(faults)} listed frames are missing or unreadable, and left out, such as {faults[0].name}")
    return parts[0], parts[1], len(faults)


def _view(frame: Frame, name: str, image: Image.Image, longest: int, reading: ViewReading) -> View:
    shrink = min(1, longest / max(image.size))
    width, height = (max(1, round(shrink * length)) for length in image.size)
    with blame(f"{frame.source}: the camera of {frame.file.name}", *BAD_JSON):
        settings = frame.settings if reading.as_released else spelt_out(frame.settings)
        lens = read_lens(settings, image.size, width, height)
        pose = read_pose(settings.get("transform_matrix"))
    turns = 0
    with suppress(Exception):  # damaged EXIF does not spoil the image
        turns = QUARTER_TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1), 0)
    pixels = torch.from_numpy(np.array(image.resize((width, height), Image.Resampling.BOX)))
    mask = torch.from_numpy(read_mask(frame.mask, (width, height))) if frame.mask else None
    return View(pixels, pose, lens, turns, name, mask, frame.sightings)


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
