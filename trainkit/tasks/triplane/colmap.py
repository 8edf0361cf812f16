"""A COLMAP model as frames, and the sparse points that each of its images shows."""

import os
import pickle
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from models.triplane.poses import flipped, inverted
from trainkit.errors import UserError, require_extra
from trainkit.tasks.triplane.views import Frame, Sightings, mask_in

MODEL_FOLDERS = (".", "sparse", "colmap/sparse")
IMAGE_FOLDERS = ("images", "images_2", "images_4", "images_8", "input", ".")
PINHOLES = ("SIMPLE_PINHOLE", "PINHOLE", "SIMPLE_RADIAL", "RADIAL", "OPENCV", "FULL_OPENCV")
FISHEYES = ("SIMPLE_FISHEYE", "FISHEYE", "SIMPLE_RADIAL_FISHEYE", "RADIAL_FISHEYE", "OPENCV_FISHEYE")
RENAMED = {"f": ("fl_x", "fl_y"), "fx": ("fl_x",), "fy": ("fl_y",), "k": ("k1",)}


class PosedImage(NamedTuple):
    name: str
    camera_model: str
    size: tuple[int, int]
    lens: dict[str, float]  # under COLMAP's names
    cam_from_world: np.ndarray  # (3, 4)
    point_ids: list[int]  # of the sparse points that it shows
    points: np.ndarray | None  # (points, 2): where it shows them, in the camera's plane at z = 1


def in_colmap(subject: str, function: str, *arguments: Any) -> Any:
    """Call a function of colmap_process.py in a process of its own. `subject` begins the message if it fails."""
    require_extra("pycolmap", "capture")
    with tempfile.TemporaryDirectory() as scratch:
        answer = Path(scratch, "answer")
        command = [sys.executable, "-P", str(Path(__file__).with_name("colmap_process.py"))]
        done = subprocess.run(command, input=pickle.dumps((function, arguments, answer)), capture_output=True)
        if done.returncode:
            lines = done.stderr.decode(errors="replace").strip().splitlines() or [f"exit code {done.returncode}"]
            raise UserError(f"{subject}: {lines[-1][:400]}")
        return pickle.loads(answer.read_bytes())


def find_model(folder: Path) -> Path | None:
    """Of a project's numbered models, the one that places the most photos."""

    def holds_one(path: Path) -> bool:
        return any(os.path.isfile(path / f"cameras.{ending}") for ending in ("bin", "txt"))

    for home in (folder / name for name in MODEL_FOLDERS):
        if holds_one(home) and home == folder:
            return home
        models = [path for path in (*sorted(home.glob("[0-9]*")), home) if holds_one(path)]
        if models:
            return max(models, key=lambda model: len(posed_images(model))) if models[1:] else models[0]
    return None


def posed_images(model: Path) -> list[PosedImage]:
    """By name."""
    found = in_colmap(f"cannot read the COLMAP model {model}", "read_images", model)
    return sorted((PosedImage(**fields) for fields in found), key=lambda image: image.name)


def lens_settings(image: PosedImage) -> dict[str, Any]:
    """As in a transforms.json."""
    model = image.camera_model
    values = image.lens
    is_rational = model == "FULL_OPENCV" and any(values[name] for name in ("k4", "k5", "k6"))
    if model not in (*PINHOLES, *FISHEYES) or is_rational:
        raise UserError(
            f"COLMAP's camera model {model} is not read: run `colmap image_undistorter`, and give its output"
        )
    settings = {
        "camera_model": "OPENCV" if model in PINHOLES else "OPENCV_FISHEYE",
        "w": image.size[0],
        "h": image.size[1],
    }
    return settings | {key: value for name, value in values.items() for key in RENAMED.get(name, (name,))}


def transform_matrix(image: PosedImage) -> list[list[float]]:
    """Camera-to-world, with OpenGL's axes."""
    pose = flipped(inverted(torch.from_numpy(image.cam_from_world)))
    return [*pose.tolist(), [0.0, 0.0, 0.0, 1.0]]


def _sightings(image: PosedImage) -> Sightings | None:
    if image.points is None:
        return None
    directions = F.normalize(F.pad(torch.from_numpy(image.points), (0, 1), value=1), dim=1)
    is_finite = directions.isfinite().all(1)
    return Sightings(torch.tensor(image.point_ids).long()[is_finite], directions[is_finite])


def read_colmap(model: Path) -> list[Frame]:
    """The images, and any masks, are looked for beside the model and in the three folders above it."""
    images = posed_images(model)
    homes = [model.resolve(), *model.resolve().parents][:4]
    folders = [home / name for home in homes for name in IMAGE_FOLDERS]
    folder = next((each for each in folders if any(os.path.isfile(each / image.name) for image in images)), None)
    if folder is None:
        raise UserError(f"none of the {len(images)} images of {model} is found: put them in images/, beside sparse/")
    frames = []
    for image in images:
        settings = lens_settings(image) | {"transform_matrix": transform_matrix(image)}
        mask = mask_in(folder / "masks", image.name) or mask_in(folder.parent / "masks", image.name)
        frames.append(Frame(folder / image.name, settings, model, mask, _sightings(image)))
    return frames


def with_sightings(frames: list[Frame], model: Path) -> list[Frame]:
    """Frames are matched to the model's images by name. Its poses are not read, so its coordinates do not matter."""
    by_stem = defaultdict(list)
    for image in posed_images(model):
        by_stem[Path(image.name).stem].append(image)

    def sightings_of(file: Path) -> Sightings | None:
        images = by_stem[file.stem]
        if len(images) > 1:
            images = [image for image in images if file.as_posix().endswith(f"/{image.name}")]
        return _sightings(images[0]) if len(images) == 1 else None

    return [frame._replace(sightings=sightings_of(frame.file)) for frame in frames]
