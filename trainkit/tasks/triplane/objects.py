"""A folder of objects, as datasets to train on and to score, with the splits and the guards that images have."""

import io
import os
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from accelerate import Accelerator

from trainkit.data.advice import Outcome, with_advice
from trainkit.data.columns import Reading, Undecided, folder_table
from trainkit.data.copies import connected, links
from trainkit.data.files import listing_of
from trainkit.data.roles import chosen_rows, split_names
from trainkit.errors import UserError, blame, say
from trainkit.launch.options import DataOptions, TrainOptions
from trainkit.launch.timeouts import long_timeout
from trainkit.old_runs.runs import read_run_json
from trainkit.old_runs.tasks import objects_as_begun
from trainkit.run.bad_images import Tally, too_many
from trainkit.run.find import own_run, resumed_run
from trainkit.run.records import read_record
from trainkit.store.files import digest
from trainkit.store.record import TrainingRecord
from trainkit.tasks.triplane.colmap import find_model
from trainkit.tasks.triplane.mesh_folders import check_rendered
from trainkit.tasks.triplane.object_cache import PORTRAIT, CachedObject, cache_objects
from trainkit.tasks.triplane.object_views import outline
from trainkit.tasks.triplane.transforms import training_list
from trainkit.tasks.triplane.views import ViewReading

SPHERES = 40  # built-in objects
MOST_HELD_OUT = 200
MOST_LEVELS = 8  # of folders above an object
TOLERANCE = 2  # levels of 255, by which the portraits of two copies differ at most
SEEN = "objects.npz"  # in a run: the marks of what it and its parents were trained on


class Marks(NamedTuple):
    """By which objects are known again."""

    shapes: np.ndarray  # (objects,) text
    portraits: np.ndarray  # (objects, PORTRAIT) uint8


@dataclass(frozen=True)
class Objects:
    train: list[Path]  # of their records
    test: list[Path]
    identity: str
    inherited: Marks  # of what the model's parents were trained on
    trained: Marks

    def training_record(self, flip: bool | None) -> TrainingRecord:
        return TrainingRecord(data_fingerprint=self.identity, data_identity=self.identity, flip=flip)

    def bad_images(self) -> Tally:
        return Tally()

    def files_for_run(self, folder: Path) -> dict[str, bytes]:
        content = io.BytesIO()
        np.savez(content, *self.inherited, *self.trained)
        return {SEEN: content.getvalue()}


def _is_object(path: Path) -> bool:
    if path.is_file():
        return path.suffix.lower() == ".zip"
    return bool(training_list(str(path)) or (path / "dataset.json").exists() or find_model(path))


def _find_objects(folder: Path, levels: int = MOST_LEVELS) -> Iterator[tuple[Path, bool]]:
    """Each object, and with False each folder that has files and no object."""
    check_rendered(folder)
    for path in sorted(each for each in folder.iterdir() if not each.name.startswith((".", "__"))):
        if _is_object(path):
            yield path, True
        elif path.is_dir():
            inner = list(_find_objects(path, levels - 1)) if levels else []
            yield from inner if any(is_object for _, is_object in inner) else [(path, False)]


def _sources_in(root: Path) -> list[Path]:
    if not root.is_dir() or _is_object(root):
        raise UserError(f"--data {root} should hold a folder for each object. For one object, use fit_triplane.py")
    for parent in root.resolve().parents:
        check_rendered(parent)
    found = list(_find_objects(root))
    sources = [path for path, is_object in found if is_object]
    if len(sources) < 2:
        raise UserError(f"--data {root} holds {len(sources)} objects with cameras. For meshes, run render_meshes.py")
    if others := [path for path, is_object in found if not is_object]:
        say(f"ignored: {len(others):,} folders without cameras, such as {others[0]}")
    return sources


def _given_splits(root: Path, sources: list[Path], options: DataOptions) -> tuple[list[int], list[int]]:
    """The positions of those to train on, and of those of an evaluation split, if there is one."""

    def choose(reading: Reading) -> tuple[list[int], list[int]]:
        table, _ = chosen_rows(folder_table(listing_of(root, sources), reading, has_tables=True), reading)
        trains, evaluations = split_names(table, reading, "training")
        evaluations.sort(key=lambda name: "test" not in name.lower())
        splits = table.frame.split
        train, test = (splits.index[splits.isin(names)].tolist() for names in (trains, evaluations[:1]))
        if unused := len(splits) - len(train) - len(test):
            say(f"note: skipping {unused:,} objects, which are in no split that is used")
        return train, test

    def attempt(reading: Reading) -> Outcome:
        train, test = choose(reading)
        scored = f"{len(test):,} to score" if test else "a tenth of them held out"
        return Outcome(f"{len(train):,} objects, and {scored}", (*train, None, *test))

    reading = Reading(train_split=options.train_split, eval_split=options.eval_split, where=options.where)
    try:
        return choose(reading)
    except Undecided as stop:
        raise with_advice(stop, reading, attempt) from None


def _marks_of(objects: list[CachedObject]) -> Marks:
    shapes = np.array([each.shape or each.content for each in objects], str)
    return Marks(shapes, np.array([each.portrait for each in objects], np.uint8).reshape(-1, PORTRAIT))


def _joined(*marks: Marks) -> Marks:
    return Marks(*map(np.concatenate, zip(*marks, strict=True)))


def _copies(marks: Marks) -> np.ndarray:
    """A number that copies share: one mesh, or views that were saved again."""
    from scipy.spatial import KDTree  # slow to import

    alike = KDTree(marks.portraits).query_pairs(TOLERANCE, p=np.inf, output_type="ndarray")
    return connected([alike.T, links(marks.shapes, marks.shapes != "")], len(marks.shapes))


def _stored_marks(run: Path | None) -> tuple[Marks, Marks] | None:
    """Of what a run inherited, and of what it trains on."""
    if run is None or not (run / SEEN).exists():
        return None
    with blame(f"cannot read {run / SEEN}", Exception), np.load(run / SEEN) as stored:
        arrays = list(stored.values())
    return Marks(*arrays[:2]), Marks(*arrays[2:])


def _split(objects: list[CachedObject], is_test: np.ndarray, seen: Marks) -> tuple[set[str], set[str]]:
    """The contents to train on and to score. Without a test split, a tenth of the unseen is held out by content."""
    groups = _copies(_joined(_marks_of(objects), seen))
    groups, seen_groups = groups[: len(objects)], groups[len(objects) :]
    contents = np.array([each.content for each in objects])
    is_seen = np.isin(groups, seen_groups)
    if not is_test.any():
        count = min(MOST_HELD_OUT, max(1, round(len(set(contents)) / 10)))
        is_held = np.isin(contents, np.unique(contents[~is_seen])[:count])
        is_test = np.isin(groups, groups[is_held])

    is_copy = is_test & (is_seen | np.isin(groups, groups[~is_test]))
    if is_copy.any():
        say(f"note: the score leaves out {is_copy.sum():,} objects that are trained on, or whose copies are")
    return set(contents[~is_test].tolist()), set(contents[is_test & ~is_copy].tolist())


@long_timeout()
def load_objects(accelerator: Accelerator, options: DataOptions, reading: ViewReading, side: int) -> Objects:
    """No object that is scored was trained on, itself or as a copy. Waits for all processes."""
    run = parent = None
    if isinstance(options, TrainOptions):
        run = resumed_run(options) or own_run(options)
        parent = None if run else options.init_from
    stored = _stored_marks(run)
    is_older_run = run is not None and stored is None

    # The objects, and any splits of their folders
    root = Path(options.data).expanduser()
    sources: list = list(range(SPHERES))
    test_rows: list[int] = []
    rows = list(range(SPHERES))
    if options.data != "spheres":
        sources = _sources_in(root)
        rows = list(range(len(sources)))
        if not is_older_run:
            train_rows, test_rows = _given_splits(root, sources, options)
            rows = [*train_rows, *test_rows]
    cached = dict(
        zip(rows, cache_objects(accelerator, [sources[row] for row in rows], options, reading, side), strict=True)
    )
    faults = {str(sources[row]): each.fault for row, each in cached.items() if each.fault}
    if problem := too_many(faults, len(rows), options.max_bad_share, "objects cannot be used"):
        raise UserError(problem)
    for source, fault in faults.items():
        say(f"warning: {source} is left out: {fault}")
    rows = [row for row in rows if not cached[row].fault]
    objects = [cached[row] for row in rows]
    is_test = np.isin(rows, test_rows)

    # What the model has seen already
    seen = stored[0] if stored else _marks_of([])
    record = read_record(parent)
    if of_parent := _stored_marks(record.index_folder):
        seen = _joined(*of_parent)

    identity = ""
    if run and is_older_run:
        names = [Path(os.path.relpath(str(sources[row]), root if root.is_dir() else ".")) for row in rows]
        begun_as = read_run_json(run)["data_identity"]
        if begun := objects_as_begun(names, [each.content for each in objects], begun_as):
            identity = begun_as
            is_test = np.array([each.content in begun[1] for each in objects])
            is_used = is_test | [each.content in begun[0] for each in objects]
            objects, is_test = list(compress(objects, is_used)), is_test[is_used]
    train, test = _split(objects, is_test, seen)
    identity = identity or digest(sorted(train), sorted(test))

    is_unknown = record.data_identity not in ("", identity) and not of_parent
    if is_unknown and not options.unseen_data:
        raise UserError(
            f"{parent} has no record of the objects that it was trained on, and {root} is not its own dataset. Give "
            "its run folder, or if it has seen none of these objects, add --unseen-data"
        )
    if not (train and test):
        raise UserError(
            f"--data {root} leaves {len(train)} different objects to train on, and {len(test)} to score that the "
            "model has not seen: add other objects"
        )
    say(f"data: {options.data}, {len(train):,} objects to train on and {len(test):,} to score, at {side}x{side}")
    by_content = {each.content: each for each in objects}
    trained, scored = ([by_content[content] for content in sorted(split)] for split in (train, test))
    return Objects([each.path for each in trained], [each.path for each in scored], identity, seen, _marks_of(trained))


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
