"""Images with cameras: a folder or zip with a dataset.json in EG3D's format, or the built-in scene."""

import json
import zipfile
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import numpy as np
import torch
from torch import Tensor

from models.triplane.cameras import Rig, check_camera, share_in_box
from models.triplane.model import TriplaneConfig
from models.triplane.scene import scene_cameras, trace_scene
from trainkit.data.columns import READING_FLAGS
from trainkit.data.files import is_image, walk
from trainkit.data.images import Encoded, Framing, open_image, read_square
from trainkit.errors import UserError, blame
from trainkit.launch.devices import to_device
from trainkit.run.datasets import hold_out
from trainkit.seeds import generator

SCENE_VIEWS = 100
NOT_FOR_VIEWS = (*READING_FLAGS, "bands", "unseen_data", "dataset_dir", "workers")  # common options, to omit


@dataclass(frozen=True)
class PosedViews:
    images: Tensor  # (views, 3, side, side) uint8
    cameras: Tensor  # (views, 25)
    names: tuple[str, ...] = ()
    streamed = False

    def __len__(self) -> int:
        return len(self.images)

    def take(self, indices: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        indices = to_device(indices, self.images.device)
        return self.images[indices], self.cameras[indices]

    def split(self, device: torch.device) -> tuple["PosedViews", "PosedViews"]:
        """Nine tenths to fit, and a tenth to hold out."""
        parts = hold_out(torch.zeros(len(self), dtype=torch.long))
        names = self.names or tuple(map(str, range(len(self))))
        fitted, held = (
            PosedViews(self.images[part].to(device), self.cameras[part].to(device), tuple(names[each] for each in part))
            for part in parts
        )
        return fitted, held


def check_not_blind(cameras: Tensor, config: TriplaneConfig) -> None:
    if (share := 1 - share_in_box(cameras, config)) > 0.5:
        span = f"{config.ray_start} to {config.ray_end}"
        raise UserError(
            f"{share:.0%} of the rays miss the box or end before it, at distances {span}: try another --cfg"
        )


def scene_views(rig: Rig, side: int, all_around: bool) -> PosedViews:
    cameras = scene_cameras(rig, SCENE_VIEWS, all_around, generator("scene"))
    return PosedViews(trace_scene(cameras, rig, side), cameras)


def read_views(name: str, side: int, max_gib: float, white: int | None = None, enlarge: bool = True) -> PosedViews:
    """The images that dataset.json lists, resized to `side`. Intrinsics are in units of the side, so they stand."""
    path = Path(name).expanduser()
    with ExitStack() as stack:
        with blame(f"--data {name} should be a folder or zip with a dataset.json", OSError, zipfile.BadZipFile):
            root = path if path.is_dir() else zipfile.Path(stack.enter_context(zipfile.ZipFile(path)))
        cameras = _read_cameras(root.joinpath("dataset.json"))
        if (gib := len(cameras) * 3 * side**2 / 2**30) > max_gib:
            raise UserError(f"the views take {gib:.1f} GiB: lower --image-size, or raise --max-device-gib")
        images: list[np.ndarray] = []
        for file in cameras:
            with blame(f"dataset.json lists {file}, which cannot be read", OSError, zipfile.BadZipFile):
                image = np.asarray(open_image(Encoded(file, root.joinpath(file).read_bytes()), white))
            if image.shape[0] != image.shape[1]:
                raise UserError(f"{file} is {image.shape[1]}x{image.shape[0]}, and the cameras assume square images")
            if not (enlarge or images):
                side = min(side, len(image))
            images.append(read_square(image, Framing(side)))
        if unlisted := [file for file in _image_names(root) if file not in cameras]:
            raise UserError(f"{unlisted[0]} has no label in dataset.json: add its camera, or remove the image")
    pixels = torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2)
    return PosedViews(pixels, torch.stack(list(cameras.values())), tuple(cameras))


def _image_names(root: Path | zipfile.Path) -> list[str]:
    if isinstance(root, Path):
        return [file.relative_to(root).as_posix() for file in walk(root) if is_image(file)]
    return [name for name in root.root.namelist() if is_image(Path(name)) and "/." not in f"/{name}"]


def _read_cameras(file: Path | zipfile.Path) -> dict[str, Tensor]:
    """By file name, in sorted order, so that the order of the labels does not matter."""
    with blame(f"cannot read {file}", OSError, ValueError, RecursionError, zipfile.BadZipFile):
        content = json.loads(file.read_bytes())
    labels = content.get("labels") if isinstance(content, dict) else None
    if not isinstance(labels, list) or len(labels) < 2:
        raise UserError(f'{file} needs "labels": a list of two or more [file name, 25 camera numbers]')
    cameras = {}
    for place, entry in enumerate(labels, 1):
        if not (isinstance(entry, list) and len(entry) == 2 and isinstance(entry[0], str)):
            raise UserError(f"{file}: label {place}, {entry!s:.60}, should be [file name, 25 camera numbers]")
        name = PurePosixPath(entry[0].replace("\\", "/"))
        with blame(f"{file}: the label of {entry[0]}", ValueError, TypeError, RuntimeError, OverflowError):
            if name.is_absolute() or ".." in name.parts or str(name) in cameras:
                raise ValueError("each image must be listed once, by a path inside the folder")
            cameras[str(name)] = torch.tensor(entry[1], dtype=torch.float32)
            check_camera(cameras[str(name)])
    check_intrinsics(torch.stack(list(cameras.values())))
    return dict(sorted(cameras.items()))


def check_intrinsics(cameras: Tensor) -> None:
    """(views, 25). An image's centre is near 0.5 in units of its side."""
    if (centre := cameras[:, [18, 21]].max()) > 2:
        raise UserError(
            f"the intrinsics look like pixels (a principal point is at {centre:g}), and should be in units of "
            "the image's side: divide their first two rows by the side"
        )
