"""The cameras that a fit saves beside its weights, and the depth maps and photos that a mesh is made from."""

import io
import json
import math
from contextlib import redirect_stdout, suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import safetensors.torch
import torch
import torch.nn.functional as F
from safetensors import SafetensorError, safe_open
from torch import Tensor

from models.pixels import to_pixels
from models.triplane.direct import Planes
from models.triplane.fusion import Shot
from models.triplane.stage import Lens, Stage, orbit_camera, pixel_rays
from trainkit.errors import UserError, blame, say
from trainkit.launch.options import DataOptions
from trainkit.old_runs.runs import read_run_json
from trainkit.run.records import run_of
from trainkit.store.files import with_tuples
from trainkit.store.weights import model_folder, save_model
from trainkit.tasks.triplane.capture import read_capture
from trainkit.tasks.triplane.rendering import RAYS_AT_ONCE, Scene
from trainkit.tasks.triplane.sparse import Depths
from trainkit.tasks.triplane.views import View, view_reading

FILE = "cameras.safetensors"  # in a model's folder
MOST_CAMERAS = 48
DEPTH_SIDE = 192  # pixels along a depth map's longer side, at most
PHOTO_SIDE = 1024


class Camera(NamedTuple):
    pose: Tensor  # (3, 4) on the stage
    lens: Lens
    mask: Tensor | None = None


class SavedCameras(NamedTuple):
    cameras: list[Camera]
    had_depth_loss: bool
    held_points: Tensor | None  # (p, 3) on the stage: the sparse points that held-out views show


def _spread(views: list[View]) -> list[View]:
    return [views[int(place)] for place in torch.linspace(0, len(views) - 1, min(len(views), MOST_CAMERAS)).round()]


def save_fit(views: list[View], held: Depths | None, model: Planes, folder: Path) -> None:
    """The model, and some of its training cameras. No photo or file name is stored."""
    save_model(model, folder)
    stage = model.config
    tensors = {} if held is None else {"held_points": stage.from_world(held.points).float()}
    lenses = []
    for place, view in enumerate(_spread(views)):
        shrink = min(1, DEPTH_SIDE / max(view.lens.width, view.lens.height))
        width, height = (max(1, round(shrink * length)) for length in view.lens[:2])
        lenses.append(view.lens.resized(width, height)._asdict())
        tensors[f"pose.{place}"] = stage.pose_from_world(view.pose).float()
        if view.mask is not None:
            tensors[f"mask.{place}"] = F.adaptive_max_pool2d((~view.mask)[None].float(), (height, width))[0] == 0
    about = {"lenses": lenses, "depth_loss": any(view.sightings for view in views)}
    safetensors.torch.save_file(tensors, folder / FILE, metadata={"about": json.dumps(about)})


def read_cameras(model: str | None) -> SavedCameras | None:
    """None for a model that has none, such as a fit of the ViT."""
    if not model or not (file := model_folder(model) / FILE).exists():
        return None
    with blame(f"cannot read {file}", OSError, ValueError, KeyError, TypeError, SafetensorError):
        tensors = safetensors.torch.load_file(file)
        with safe_open(file, "pt") as opened:
            about = json.loads(opened.metadata()["about"])
        lenses = [Lens(**with_tuples(lens)) for lens in about["lenses"]]
        cameras = [Camera(tensors[f"pose.{n}"], lens, tensors.get(f"mask.{n}")) for n, lens in enumerate(lenses)]
        return SavedCameras(cameras, about["depth_loss"], tensors.get("held_points"))


def orbit_cameras(stage: Stage) -> list[Camera]:
    """Three rings: at the height of the fitted cameras, above it, and below it."""
    below = stage.elevation / 2 if stage.surroundings else stage.elevation - 0.6  # a place has a floor
    heights = (below, stage.elevation, min(1.3, stage.elevation + 0.5))
    rings = [replace(stage, elevation=height) for height in heights]
    return [Camera(*orbit_camera(ring, step / 12, 128)) for ring in rings for step in range(12)]


def shoot(scene: Scene, cameras: list[Camera], device: torch.device) -> list[Shot]:
    shots = []
    for pose, lens, mask in cameras:
        chunks = zip(*(each.split(RAYS_AT_ONCE) for each in pixel_rays(pose.to(device), lens)), strict=True)
        colour, depth = map(torch.cat, zip(*(scene.cast(*rays) for rays in chunks), strict=True))
        depth = depth.view(lens.height, lens.width)
        if mask is not None:
            depth = depth.where(mask.to(device), math.nan)
        shots.append(Shot(pose.to(device), lens, depth, to_pixels(2 * colour - 1).view(*depth.shape, 3)))
    return shots


def with_photos(shots: list[Shot], stage: Stage, model: str, data: str | None) -> list[Shot]:
    """Photos are sharper than renders, so they give the colours if `data`, or else the run's own, has these cameras."""
    run = run_of(model_folder(model))
    stored = read_run_json(run)["options"] if run else {}
    options = DataOptions(data=data or stored.get("data", ""), white_level=stored.get("white_level"))
    views: list[View] = []
    with suppress(UserError), redirect_stdout(io.StringIO()):
        if options.data:
            views = _spread(
                read_capture(replace(options, max_device_gib=math.inf), PHOTO_SIDE, view_reading(stored)).fitted
            )
    if len(views) == len(shots):
        pairs = list(zip(shots, views, strict=True))
        if all(torch.allclose(shot.pose.cpu(), stage.pose_from_world(view.pose).float()) for shot, view in pairs):
            say(f"colours: from {len(views)} photos of {options.data}")
            return [shot._replace(colour=view.image.to(shot.depth.device)) for shot, view in pairs]
    if data:
        raise UserError(f"--data {data} does not hold the views that this model was fitted to")
    say("note: the fit's photos are not found, so the colours are rendered, and less sharp. --data says where they are")
    return shots
