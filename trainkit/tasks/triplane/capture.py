"""`--data` as posed views, whatever its format."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from models.triplane.cameras import RIGS
from models.triplane.poses import flipped, inverted
from models.triplane.stage import Lens
from trainkit.errors import UserError, say
from trainkit.launch.options import DataOptions, TrainOptions, flag
from trainkit.old_runs.tasks import as_known_to, views_as_begun
from trainkit.run.find import own_run, resumed_run
from trainkit.tasks.triplane.camera_checks import check_lenses, check_poses
from trainkit.tasks.triplane.colmap import find_model, read_colmap
from trainkit.tasks.triplane.eg3d_dataset import PosedViews, read_views, scene_views
from trainkit.tasks.triplane.transforms import AS_LISTED, read_transforms, split_frames, training_list
from trainkit.tasks.triplane.views import View, ViewReading, open_views

SCENE_SIDE = 64  # of the built-in scene's views, at most
BYTES_PER_RAY = 19
GRAIN = math.pi * 1e-7  # of numbers in an identity; irrational, so that no written number lies between two steps


class Capture(NamedTuple):
    fitted: list[View]
    held: list[View]
    missing: int  # frames that are listed, and have no image
    identity: str = ""


def identity_of(views: Sequence[View]) -> str:
    """The same on every machine, although the last bits of a computed pose or lens depend on the CPU."""
    hashed = hashlib.sha256()
    for view in views:
        hashed.update(view.image.numpy().tobytes())
        hashed.update(b"" if view.mask is None else view.mask.numpy().tobytes())
        for numbers in (view.pose, np.hstack(view.lens), *(view.sightings or ())):
            hashed.update(np.rint(np.asarray(numbers, float) / GRAIN).astype(np.int64).tobytes())
    return hashed.hexdigest()[:16]


def read_capture(options: DataOptions, longest: int, reading: ViewReading = AS_LISTED) -> Capture:
    """A transforms.json or its folder, a COLMAP model, a folder or zip with a dataset.json, or `scene`."""
    if not isinstance(options, TrainOptions):
        return _read(options, longest, reading)
    run = resumed_run(options)
    own = run or own_run(options)

    def read(**changes: Any) -> Capture:
        capture = _read(options, longest, replace(reading, **changes))
        return as_known_to(own, capture)

    return views_as_begun(run, read)


def _read(options: DataOptions, longest: int, reading: ViewReading) -> Capture:
    (fitted, held, missing, name), own_axes = _listed_views(options, longest, reading)
    axes = reading.camera_axes or own_axes
    fitted, held = ([_corrected(view, own_axes, axes, reading) for view in part] for part in (fitted, held))
    for option, field in {"masks": "mask", "sparse_points": "sightings"}.items():
        if getattr(reading, option) and all(getattr(view, field) is None for view in (*fitted, *held)):
            raise UserError(f"{flag(option)} finds none for the views of {options.data}: leave it out")
    skipped = _to_skip([*fitted, *held], reading.skip_views)
    views = [view for view in (*fitted, *held) if view.name not in skipped]
    if views and not reading.trust_cameras:
        check_lenses(views)
        if not any(view.sightings for view in views):  # rays that meet in sparse points are a surer test
            skipped |= check_poses(views, axes, reading.world_to_camera)
    fitted, held = ([view for view in part if view.name not in skipped] for part in (fitted, held))
    if len(fitted) < 2 or not held:
        raise UserError(f"{options.data} leaves {len(fitted)} views to fit and {len(held)} to score: it needs 2 and 1")

    views = [*fitted, *held]
    pixels = sum(view.lens.width * view.lens.height for view in views)
    if (gib := BYTES_PER_RAY * pixels / 2**30) > options.max_device_gib:
        raise UserError(f"the rays take {gib:.1f} GiB: lower --image-size, or raise --max-device-gib")
    lens = fitted[0].lens
    say(f"data: {len(fitted)} views to fit and {len(held)} to score, of {lens.width}x{lens.height}")
    if masks := [view.mask for view in views if view.mask is not None]:
        hidden = sum(int((~mask).sum()) for mask in masks) / pixels
        say(f"masks: {len(masks)} views have one, and their black parts hide {hidden:.0%} of all pixels")
    return Capture(fitted, held, missing, name or identity_of(views))


def _listed_views(options: DataOptions, longest: int, reading: ViewReading) -> tuple[Capture, str]:
    """With the name of the axes that their format has."""
    path = Path(options.data).expanduser()
    if source := training_list(options.data):
        return Capture(*read_transforms(source, longest, options.white_level, reading)), "opengl"
    if options.data == "scene":
        posed = scene_views(RIGS["shapenet"], min(longest, SCENE_SIDE), all_around=True)
    elif path.is_file() or (path / "dataset.json").exists():
        posed = read_views(options.data, longest, options.max_device_gib, options.white_level, enlarge=False)
    elif model := find_model(path):
        frames = read_colmap(model)
        frames = [frame._replace(mask=None) if reading.masks is False else frame for frame in frames]
        frames = [frame._replace(sightings=None) if reading.sparse_points is False else frame for frame in frames]
        say(f"views: {len(frames)} images of the COLMAP model {model}, of which a tenth is held out")
        return Capture(*open_views(*split_frames(frames), longest, options.white_level, reading)), "opencv"
    else:
        raise UserError(
            f"--data {options.data} should be a folder with a transforms.json, a COLMAP model or a dataset.json. "
            "For photos or a video, run pose_photos.py first"
        )
    fitted, held = map(_as_views, posed.split(torch.device("cpu")))
    name = "scene" if options.data == "scene" else ""  # even its pixels are computed, so its name is its identity
    return Capture(fitted, held, 0, name), "opencv"


def _as_views(posed: PosedViews) -> list[View]:
    side = posed.images.shape[-1]
    views = []
    for image, camera, name in zip(posed.images, posed.cameras.double(), posed.names, strict=True):
        fx, skew, cx, _, fy, cy = (side * camera[16:22]).tolist()
        lens = Lens(side, side, fx, fy, cx, cy, skew=skew)
        views.append(View(image.permute(1, 2, 0).contiguous(), camera[:12].view(3, 4), lens, name=name))
    return views


def _corrected(view: View, own_axes: str, axes: str, reading: ViewReading) -> View:
    stored = flipped(view.pose) if own_axes == "opengl" else view.pose
    pose = inverted(stored) if reading.world_to_camera else stored
    lens = view.lens
    if reading.field_of_view:
        half = math.radians(reading.field_of_view) / 2
        focal = lens.width / 2 / (half if lens.fisheye else math.tan(half))
        lens = lens._replace(fx=focal, fy=focal)
    return view._replace(pose=flipped(pose) if axes == "opengl" else pose, lens=lens)


def _to_skip(views: list[View], names: Sequence[str]) -> set[str]:
    """The names of those that the user named, by their path or its end, and of those that a mask hides wholly."""
    skipped = {view.name for view in views if view.mask is not None and not view.mask.any()}
    if skipped:
        say(f"warning: the masks of {len(skipped)} views are all black, so those are left out, such as {min(skipped)}")
    for name in names:
        found = {view.name for view in views if view.name == name}
        found = found or {view.name for view in views if f"/{view.name}".endswith(f"/{name}")}
        if len(found) != 1:
            raise UserError(f"--skip-views {name} names {len(found)} views: give one name, such as {views[0].name}")
        skipped |= found
    return skipped
