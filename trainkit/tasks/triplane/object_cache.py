"""Each object's views, read once and cached, with the marks by which its copies are known."""

import io
import json
import os
import tempfile
from contextlib import redirect_stdout
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from accelerate import Accelerator

from trainkit.data.decoding import Arrays, chunks_of, in_chunks
from trainkit.data.files import walk
from trainkit.errors import UserError
from trainkit.launch.options import DataOptions
from trainkit.store.cache import in_place_of, load_cached, save_cached
from trainkit.store.files import cache_dir, digest, size_and_time
from trainkit.store.fingerprints import spread
from trainkit.tasks.triplane.capture import identity_of, read_capture
from trainkit.tasks.triplane.object_views import as_records, sphere_records
from trainkit.tasks.triplane.views import ViewReading

NO_ROOM = "the cache has no room for it"
PORTRAIT = 4 * 4 * 4 * 4  # views, channels, rows and columns


class CachedObject(NamedTuple):
    path: Path  # of its records
    content: str = ""  # a hash of its views and cameras
    shape: str = ""  # of its mesh, if render_meshes.py made it
    portrait: Any = ()
    fault: str = ""  # why it cannot be used


def _portrait(records: np.ndarray) -> list[int]:
    """Four tiny views, with their opacity. Each channel is relative to its mean, as a mesh's paint is random."""
    chosen = records[np.resize(spread(len(records), 4), 4)]
    pixels = torch.from_numpy(chosen["pixels"][..., :4] / 255).permute(0, 3, 1, 2)
    alpha = pixels[:, 3:]
    backdrop = torch.from_numpy(chosen["backdrop"] / 255)[..., None, None]
    colours = (pixels[:, :3] - (1 - alpha) * backdrop).clamp(min=0)
    means = colours.sum((0, 2, 3), keepdim=True) / alpha.sum().clamp(min=1)
    layers = torch.cat([colours / (2 * means.clamp(min=0.02)), alpha], 1)
    return (255 * F.adaptive_avg_pool2d(layers, 4)).round().clamp(0, 255).int().flatten().tolist()


def _stamps(files: list[Any]) -> list[list[Any]]:
    return [[os.path.abspath(file), *size_and_time(file)] for file in files]


def _cache_object(
    source: Path | int, options: DataOptions, reading: ViewReading, side: int, home: Path
) -> CachedObject:
    key: Any = source
    if isinstance(source, Path):
        key = _stamps([source] if source.is_file() else sorted(walk(source)))
    path = home / f"{digest(key, side, asdict(reading), options.white_level)}.npy"
    if cached := load_cached(path):
        notes = cached.notes
        is_current = notes["outside"] == _stamps([file for file, *_ in notes["outside"]])
        if is_current and not notes["missing"]:  # a frame that could not be read is tried again
            return CachedObject(path, notes["content"], notes["shape"], notes["portrait"])

    notes = {"shape": "", "outside": [], "missing": 0}
    if isinstance(source, int):
        records = sphere_records(source, side)
        notes["content"] = digest("spheres", source)
    else:
        own = DataOptions(data=os.path.abspath(source), white_level=options.white_level)
        try:
            with redirect_stdout(io.StringIO()):
                capture = read_capture(own, 4 * side, reading)
                views = sorted([*capture.fitted, *capture.held], key=lambda view: view.name)
                records = as_records(views, side)
        except UserError as error:
            return CachedObject(path, fault=str(error))
        frames = [view.frame for view in views if view.frame]
        files = [file for frame in frames for file in (frame.file, frame.mask) if file]
        notes["content"] = identity_of(views)  # and not of the records, whose rounding depends on the CPU
        notes["shape"] = (
            str(frames[0].settings.get("shape", "")) if frames and "source_files" in frames[0].settings else ""
        )
        notes["outside"] = _stamps([file for file in files if not file.is_relative_to(own.data)])
        notes["missing"] = capture.missing
    notes["portrait"] = _portrait(records)
    try:
        save_cached(path, records, notes)
    except UserError:
        return CachedObject(path, fault=NO_ROOM)
    return CachedObject(path, notes["content"], notes["shape"], notes["portrait"])


def _cache_some(sources: list, work: partial, rows: range) -> Arrays:
    """As JSON of one length, since a worker hands over arrays."""
    found = [work(sources[row]) for row in rows]
    return (np.array([json.dumps([each.path.name, *each[1:4], each.fault[:300]]) for each in found], "S2048"),)


def cache_objects(
    accelerator: Accelerator, sources: list, options: DataOptions, reading: ViewReading, side: int
) -> list[CachedObject]:
    """`sources` are paths, or the numbers of built-in objects. Waits for all processes."""
    reading = replace(reading, sparse_points=False)

    def read_into(home: Path) -> list[CachedObject]:
        work = partial(
            _cache_some, sources, partial(_cache_object, options=options, reading=reading, side=side, home=home)
        )
        with tempfile.TemporaryDirectory() as scratch:
            (lines,) = in_chunks(work, chunks_of(len(sources)), Path(scratch, "chunks"), "reading the objects")
        return [CachedObject(home / name, *rest) for name, *rest in map(json.loads, lines.tolist())]

    home = cache_dir() / "objects"
    with accelerator.local_main_process_first():
        objects = read_into(home)
        if any(each.fault == NO_ROOM for each in objects):
            home = in_place_of(home)
            objects = read_into(home)
    if any(each.fault == NO_ROOM for each in objects):
        raise UserError(f"neither {cache_dir()} nor {home} has room for the objects: make some, or set XDG_CACHE_HOME")
    return objects
