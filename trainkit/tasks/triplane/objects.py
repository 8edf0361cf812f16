"""A folder of objects, as datasets to train on and to score. Each object's views are cached, and read when needed."""

import io
import os
import tempfile
from collections.abc import Iterator
from contextlib import redirect_stdout
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from accelerate import Accelerator

from trainkit.data.columns import split_word
from trainkit.data.decoding import Arrays, chunks_of, in_chunks
from trainkit.data.files import size_and_time, walk
from trainkit.errors import UserError, say
from trainkit.launch.options import DataOptions
from trainkit.launch.timeouts import long_timeout
from trainkit.run.bad_images import too_many
from trainkit.store.cache import in_place_of, load_cached, save_cached
from trainkit.store.files import cache_dir, digest
from trainkit.tasks.triplane.capture import identity_of, read_capture
from trainkit.tasks.triplane.colmap import find_model
from trainkit.tasks.triplane.object_views import as_records, outline, sphere_records
from trainkit.tasks.triplane.transforms import training_list
from trainkit.tasks.triplane.views import ViewReading

SPHERES = 40  # built-in objects
MOST_HELD_OUT = 200
NO_ROOM = "the cache has no room for it"
MOST_LEVELS = 8  # of folders above an object


class Objects(NamedTuple):
    train: list[Path]  # of their records
    test: list[Path]
    identity: str


def _is_object(path: Path) -> bool:
    if path.is_file():
        return path.suffix.lower() == ".zip"
    return bool(training_list(str(path)) or (path / "dataset.json").exists() or find_model(path))


def _find_objects(folder: Path, levels: int = MOST_LEVELS) -> Iterator[Path]:
    for path in sorted(each for each in folder.iterdir() if not each.name.startswith((".", "__"))):
        if _is_object(path):
            yield path
        elif path.is_dir() and levels:
            yield from _find_objects(path, levels - 1)


def _cache_object(source: Path | int, options: DataOptions, reading: ViewReading, side: int, home: Path) -> list[str]:
    """The name of its records, the hash of its content, and why it cannot be used, if it cannot."""
    files = [] if isinstance(source, int) else [source] if source.is_file() else sorted(walk(source))
    stamps = [(os.path.abspath(file), size_and_time(file)) for file in files]
    name = digest(stamps or source, side, asdict(reading), options.white_level)
    if cached := load_cached(home / f"{name}.npy"):
        return [name, cached.notes["content"], ""]
    try:
        if isinstance(source, int):
            records = sphere_records(source, side)
            content = digest("spheres", source)
        else:
            own = DataOptions(data=os.path.abspath(source), white_level=options.white_level)
            with redirect_stdout(io.StringIO()):
                capture = read_capture(own, 4 * side, reading)
                views = sorted([*capture.fitted, *capture.held], key=lambda view: view.name)
                records = as_records(views, side)
            content = identity_of(views)  # and not of the records, whose rounding depends on the CPU
    except UserError as error:
        return [name, "", str(error)]
    try:
        save_cached(home / f"{name}.npy", records, {"content": content})
    except UserError:
        return [name, "", NO_ROOM]
    return [name, content, ""]


def _cache_some(sources: list, work: partial, rows: range) -> Arrays:
    return (np.array([work(sources[row]) for row in rows], "U400"),)


@long_timeout()
def load_objects(accelerator: Accelerator, options: DataOptions, reading: ViewReading, side: int) -> Objects:
    """A test/ or val/ beside train/ is scored, or else a tenth, chosen by content. Waits for all processes."""
    root = Path(options.data).expanduser()
    sources: list = list(range(SPHERES))
    if options.data != "spheres":
        if not root.is_dir() or _is_object(root):
            raise UserError(f"--data {root} should hold a folder for each object. For one object, use fit_triplane.py")
        sources = list(_find_objects(root))
    if len(sources) < 2:
        raise UserError(f"--data {root} holds {len(sources)} objects with cameras. For meshes, run render_meshes.py")

    def read_into(home: Path) -> np.ndarray:
        settings = replace(reading, sparse_points=False)
        work = partial(
            _cache_some, sources, partial(_cache_object, options=options, reading=settings, side=side, home=home)
        )
        with tempfile.TemporaryDirectory() as scratch:
            return in_chunks(work, chunks_of(len(sources)), Path(scratch, "chunks"), "reading the objects")[0]

    home = cache_dir() / "objects"
    with accelerator.local_main_process_first():
        rows = read_into(home)
        if NO_ROOM in rows[:, 2]:
            home = in_place_of(home)
            rows = read_into(home)
    if NO_ROOM in rows[:, 2]:
        raise UserError(f"neither {cache_dir()} nor {home} has room for the objects: make some, or set XDG_CACHE_HOME")
    faults = {str(source): str(fault) for source, (_, _, fault) in zip(sources, rows, strict=True) if fault}
    if reason := too_many(faults, len(sources), options.max_bad_share):
        raise UserError(reason.replace("images cannot be read", "objects cannot be used").replace("restore", "fix"))
    for source, fault in faults.items():
        say(f"warning: {source} is left out: {fault}")

    tops = [() if isinstance(each, int) else each.relative_to(root).parts[:-1][:1] for each in sources]
    words = [split_word("".join(top)) for top in tops]
    splits: dict[str | None, dict[str, Path]] = {}  # an object that is there twice counts once
    for word, (name, content, fault) in zip(words, rows.tolist(), strict=True):
        if not fault:
            splits.setdefault(word if "train" in words else "train", {})[content] = home / f"{name}.npy"
    if None in splits:
        raise UserError(f"{sources[words.index(None)]} lies beside the splits: move it into one of their folders")
    train = splits.pop("train", {})
    test = splits.get("test") or next(iter(splits.values()), None)
    if test:
        test = {content: path for content, path in test.items() if content not in train}
    else:
        count = min(MOST_HELD_OUT, max(1, round(len(train) / 10)))
        test = {content: train.pop(content) for content in sorted(train)[:count]}
    if not (train and test):
        raise UserError(f"--data {root} leaves {len(train)} different objects to train on and {len(test)} to score")
    say(f"data: {options.data}, {len(train):,} objects to train on and {len(test):,} to score, at {side}x{side}")
    train_paths, test_paths = ([split[content] for content in sorted(split)] for split in (train, test))
    return Objects(train_paths, test_paths, digest(sorted(train), sorted(test)))


def typical_view(objects: list[Path]) -> dict[str, float]:
    """The fields of PhotoConfig that describe it, from up to a hundred objects."""
    rows = []
    for path in objects[:100]:
        for record in np.load(path, mmap_mode="r"):
            origin = record["pose"][:, 3]
            distance = np.linalg.norm(origin)
            alpha = record["pixels"][..., 3] / 255
            rows.append([distance, np.arcsin(np.clip(origin[2] / distance, -1, 1)), outline(alpha)[2] / len(alpha)])
    return dict(zip(("distance", "elevation", "fill"), np.median(np.array(rows), 0).round(4).tolist(), strict=True))
