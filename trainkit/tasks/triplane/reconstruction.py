"""What pose_photos.py writes of a COLMAP model: nerfstudio's folder, and a picture."""

import shutil
from pathlib import Path
from typing import Any

import numpy as np
import torch

from models.triplane.poses import flipped
from models.triplane.stage import Stage, find_up
from trainkit.errors import require_extra
from trainkit.store.files import publish, write_json
from trainkit.store.pictures import new_figure, save_figure
from trainkit.tasks.triplane.colmap import PosedImage, lens_settings, transform_matrix
from trainkit.tasks.triplane.transforms import OUR_MARK

OUTPUTS = ("images", "masks", "colmap", "sparse_pc.ply", "cameras.png", "transforms.json")
POINTS_DRAWN = 20_000


def require_colmap() -> None:
    require_extra("pycolmap", "capture")


def write_transforms(images: list[PosedImage], originals: dict[str, str], folder: Path) -> None:
    lenses = list(map(lens_settings, images))
    is_shared = all(lens == lenses[0] for lens in lenses)
    top = lenses[0] if is_shared else {"camera_model": lenses[0]["camera_model"]}
    frames = []
    for image, lens in zip(images, lenses, strict=True):
        frame: dict[str, Any] = {"file_path": f"images/{image.name}", "original_name": originals[image.name]}
        if (folder / "masks").exists():
            frame["mask_path"] = f"masks/{image.name}.png"
        frames.append(frame | ({} if is_shared else lens) | {"transform_matrix": transform_matrix(image)})
    content = {OUR_MARK: "accelerate-vision", **top, "ply_file_path": "sparse_pc.ply", "frames": frames}
    write_json(folder / "transforms.json", content)


def publish_outputs(work: Path, folder: Path) -> None:
    """Over those of a launch that was killed at this point. transforms.json comes last, as it names the others."""
    (folder / OUTPUTS[-1]).unlink(missing_ok=True)
    for name in OUTPUTS:
        if (work / name).exists():
            shutil.rmtree(folder / name, ignore_errors=True)
            publish(work / name, folder / name)


def draw_cameras(images: list[PosedImage], points: np.ndarray, colours: np.ndarray, path: Path) -> None:
    """The points in their colours and an arrow for each camera, from above and from the side."""
    poses = flipped(torch.tensor([transform_matrix(image)[:3] for image in images], dtype=torch.float64))
    axes = Stage(up=tuple(find_up(poses, torch.zeros(len(poses))).tolist())).axes().numpy()
    origins, forward = (poses[:, :, column].numpy() @ axes.T for column in (3, 2))
    every = 1 + len(points) // POINTS_DRAWN
    points = points[::every] @ axes.T
    colours = colours[::every] / 255
    near = np.abs(points - origins.mean(0)).max(1) < 3 * np.ptp(origins, axis=0).max()

    figure = new_figure(11, 5.5)
    for place, (title, height) in enumerate({"From above": 1, "From the side": 2}.items(), 1):
        panel = figure.add_subplot(1, 2, place, title=title, xticks=[], yticks=[])
        panel.scatter(points[near, 0], points[near, height], s=2, c=colours[near], linewidths=0)
        panel.quiver(origins[:, 0], origins[:, height], forward[:, 0], forward[:, height], color="tab:red", scale=14)
        panel.set_aspect("equal", adjustable="datalim")
    save_figure(figure, path)
