"""transforms.json, as NeRF, instant-ngp and nerfstudio write it."""

import json
import os
from collections import Counter, defaultdict
from itertools import takewhile
from pathlib import Path

import torch

from trainkit.data.files import is_image, walk
from trainkit.data.images import EXTENSIONS
from trainkit.errors import UserError, blame, counted, say
from trainkit.run.datasets import hold_out
from trainkit.tasks.triplane.colmap import find_model, with_sightings
from trainkit.tasks.triplane.views import BAD_JSON, Frame, View, ViewReading, open_views

MAX_BYTES = 2**28
OUR_MARK = "posed_by"  # the key by which pose_photos.py signs its file
AS_LISTED = ViewReading()


def training_list(name: str) -> Path | None:
    """The file that lists the training frames, if `name` is one or a folder that holds one."""
    path = Path(name).expanduser()
    if path.suffix.lower() == ".json" and path.name != "dataset.json":
        return path
    return next(filter(os.path.isfile, (path / "transforms_train.json", path / "transforms.json")), None)


def read_transforms(
    source: Path, longest: int, white: int | None, reading: ViewReading = AS_LISTED
) -> tuple[list[View], list[View], int]:
    """The views to fit, those to hold out, and how many frames have no image. No side is over `longest`."""
    fitted, held, origin = _split(source, reading)
    say(f"training split: {len(fitted)} frames of {source}")
    say(f"evaluation split: {counted(len(held), 'frame', 'frames')}, {origin}")
    frames = [*fitted, *held]
    on_by_default = not reading.only_ours or any(OUR_MARK in frame.settings for frame in frames)
    if not _wanted(reading.masks, default=on_by_default):
        frames = [frame._replace(mask=None) for frame in frames]

    model = find_model(source.parent)
    if _wanted(reading.sparse_points, default=on_by_default and model is not None):
        if model is None:
            raise UserError(
                f"{source} has no COLMAP model beside it, in colmap/sparse/0, to say which photo shows which sparse "
                "point: put it there, or give --sparse-points no"
            )
        frames = with_sightings(frames, model)
    return open_views(frames[: len(fitted)], frames[len(fitted) :], longest, white, reading)


def _wanted(choice: bool | None, default: bool) -> bool:
    return default if choice is None else choice


def split_frames(frames: list[Frame]) -> tuple[list[Frame], list[Frame]]:
    """Those to fit, and a tenth of those that have an image."""
    present = [frame for frame in frames if frame.file.exists()]
    if len(present) < 3:
        file, _, source, *_ = frames[0]
        raise UserError(f"{source} lists {len(frames)} frames, and {len(present)} are found; the first is {file}")
    held = [present[index] for index in hold_out(torch.zeros(len(present), dtype=torch.long))[1]]
    files = {frame.file for frame in held}
    return [frame for frame in frames if frame.file not in files], held


def _split(source: Path, reading: ViewReading) -> tuple[list[Frame], list[Frame], str]:
    listed = _read_frames(source)
    others = {split: source.with_name(f"transforms_{split}.json") for split in ("test", "val")}

    def located(frames: list[Frame]) -> list[Frame]:
        """Sorted by file, so that their order does not matter."""
        files = [file for frame in (*listed, *frames) for file in (frame.file, frame.mask) if file]
        moved = {} if reading.literal else _found_by_name(files, source.parent)
        frames = [frame._replace(file=moved.get(frame.file, frame.file)) for frame in frames]
        frames = [frame._replace(mask=frame.mask and moved.get(frame.mask, frame.mask)) for frame in frames]
        return sorted(frames, key=lambda frame: frame.file)

    def named(key: str) -> list[Frame]:
        with blame(f"{source}: {key}", *BAD_JSON):
            files = {_find(source, name) for name in listed[0].settings.get(key, ())}
        return [frame for frame in listed if frame.file in files]

    training = named("train_filenames") or listed
    fitted = located(training)
    if moved := len({frame.file for frame in fitted} - {frame.file for frame in training}):
        say(f"note: {moved} frames are listed in a folder that does not exist, and were found by name")
    for split, other in others.items():
        held = named(f"{split}_filenames")
        origin = f"from its {split}_filenames"
        if not held and other.is_file() and other != source:
            held = _read_frames(other)
            origin = f"of {other}"
        held = located(held) if held else []
        if files := {frame.file for frame in held if frame.file.exists()}:
            return [frame for frame in fitted if frame.file not in files], held, origin
        if held and reading.needs_listed_split:
            raise UserError(
                f"none of the {len(held)} frames {origin} has an image, such as {held[0].file}. Restore them, or to "
                "score other views, remove that list"
            )
    return *split_frames(fitted), "a tenth, held out"


def _read_frames(source: Path) -> list[Frame]:
    with blame(f"cannot read {source}", OSError, ValueError, RecursionError):
        if source.stat().st_size > MAX_BYTES:
            raise ValueError("it is over 256 MiB")
        content = json.loads(source.read_bytes())
    listed = content.pop("frames", None) if isinstance(content, dict) else None
    if not isinstance(listed, list) or not listed:
        raise UserError(f'{source} needs "frames": a list, each with a "file_path" and a "transform_matrix"')
    frames = []
    for place, own in enumerate(listed, 1):
        with blame(f'{source}: frame {place} needs a "file_path"', *BAD_JSON):
            shared = dict(content)
            if own.keys() & {"fl_x", "camera_angle_x", "x_fov"}:  # then no focal length from the top may win over it
                shared = {key: value for key, value in shared.items() if not key.startswith(("fl_", "camera_angle"))}
            mask = _find(source, str(own["mask_path"])) if own.get("mask_path") else None
            frames.append(Frame(_find(source, own["file_path"]), shared | own, source, mask))
    return frames


def _find(source: Path, name: str) -> Path:
    """NeRF leaves the extension out."""
    path = os.path.normpath(source.parent / name.replace("\\", "/"))
    endings = ["", ".png", *sorted(EXTENSIONS), *sorted(ending.upper() for ending in EXTENSIONS)]
    return Path(next(filter(os.path.isfile, (path + ending for ending in endings)), path))


def _found_by_name(listed: list[Path], root: Path) -> dict[Path, Path]:
    """For each path whose folder does not exist: the image below `root` whose path ends most like it.

    There is none if two images do equally well, or if another listed path has as good a claim to that image. A path
    whose folder exists is never moved, as people delete blurred frames on purpose.
    """
    lost = {path for path in listed if not os.path.isdir(path.parent)}
    by_name = defaultdict(list)
    for file in filter(is_image, walk(root) if lost else ()):
        by_name[file.name].append(file)
        by_name[file.stem].append(file)

    def likeness(path: Path, file: Path) -> int:
        folders = zip(path.absolute().parents, file.absolute().parents, strict=False)
        return len(list(takewhile(lambda pair: pair[0].name == pair[1].name, folders)))

    claims: dict[Path, Counter[Path]] = defaultdict(Counter)
    for path in lost:
        if best := _clear_winner(Counter({file: likeness(path, file) for file in by_name[path.name]})):
            claims[best][path] = likeness(path, best)
    taken = {os.path.abspath(path) for path in listed}
    free = [file for file in claims if os.path.abspath(file) not in taken]
    return {owner: file for file in free if (owner := _clear_winner(claims[file]))}


def _clear_winner(scores: Counter[Path]) -> Path | None:
    best = scores.most_common(2)
    return best[0][0] if len(best) == 1 or (best and best[0][1] > best[1][1]) else None
