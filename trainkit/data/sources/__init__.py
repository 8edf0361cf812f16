"""Find out what `--data` names, and list its images, labels and classes without decoding anything."""

import os
import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from trainkit.data.images import EXTENSIONS, HEIC, can_read_heic
from trainkit.data.sources.cifar import is_cifar_archive, read_cifar_archive
from trainkit.data.sources.folders import read_tree
from trainkit.data.sources.label_kinds import settle_labels
from trainkit.data.sources.listing import NONE, READING_FLAGS, Reading, Source, some
from trainkit.data.sources.named import NAMES, read_named, sets_in
from trainkit.data.sources.scan import count, is_image, sort_out, stretches, walk
from trainkit.data.sources.shards import read_parquet, table_files
from trainkit.data.sources.tables import read_hub
from trainkit.errors import UserError, blame
from trainkit.launch.options import flag
from trainkit.store.files import cache_dir, digest

WHAT_TO_GIVE = f"Give a folder, a hub id (owner/name) or one of {', '.join(NAMES)}"


def find_source(data: str, dataset_dir: str | None = None, reading: Reading | None = None) -> Source:
    """A name wins over a folder of that name; write ./cifar10 for the folder."""
    reading = replace(reading or Reading(), remarks=[], doubts=[])
    if not data.strip():
        raise UserError(f"--data is empty. {WHAT_TO_GIVE}")
    with blame(f"--data {data:.200}", OSError, ValueError, RuntimeError):
        if _lies_elsewhere(reading.train_split, data):
            data = reading.train_split or data
            reading = replace(reading, train_split=".")
        if _lies_elsewhere(reading.eval_split, data):
            source = _read(data, dataset_dir, replace(reading, eval_split=NONE))
            source = _with_evaluation(source, reading)
        else:
            source = _read(data, dataset_dir, reading)
        if not reading.format_1:
            source = settle_labels(source, reading)
    if reading.group_column not in (None, NONE) and source.train.groups is None:
        raise UserError(f"--group-column {reading.group_column} is no column of a table of the images")
    return replace(source, remarks=tuple(dict.fromkeys(reading.remarks)), doubts=tuple(dict.fromkeys(reading.doubts)))


def _lies_elsewhere(split: str | None, data: str) -> bool:
    """Whether a split is given by a path that leads outside the data."""
    if not split or split == NONE:
        return False
    folder, path = Path(data).expanduser(), Path(split).expanduser()
    if path.is_absolute() or not (folder / split).exists():
        is_a_path = path.exists() and (os.sep in split or path.is_file() or folder.exists())
        return is_a_path and not Path(os.path.abspath(path)).is_relative_to(os.path.abspath(folder))
    return not Path(os.path.abspath(folder / split)).is_relative_to(os.path.abspath(folder)) and path.exists()


def _with_evaluation(source: Source, reading: Reading) -> Source:
    """Read `--eval-split` as a dataset of its own, and match its classes by name."""
    place = str(Path(reading.eval_split or "").expanduser().absolute())
    # Not with training's table, whose ids may well be those of other images here.
    whole = replace(reading, train_split=".", eval_split=NONE, label_table=None, hub_config=None, purpose="scoring")
    other = _read(place, None, whole)
    unseen = [name for name in other.classes if name not in source.classes] if source.classes else []
    if source.classes and not other.classes:
        raise UserError(f"--eval-split {place} has no labels: give it class folders, or put a table in it")
    if unseen and not source.label_column and not (reading.purpose == "few-shot" and len(unseen) == len(other.classes)):
        raise UserError(
            f"--eval-split {place} has the class {unseen[0]!r}, which training does not: rename or remove it"
        )
    classes = (*source.classes, *unseen)
    numbers = np.array([classes.index(name) if classes else 0 for name in other.classes] or [0])
    val = replace(other.train, labels=numbers[other.train.labels])
    identity, revision = digest(source.identity, other.identity), digest(source.revision, other.revision)
    return replace(source, val=val, classes=classes, identity=identity, revision=revision, unseen_classes=tuple(unseen))


def _read(data: str, dataset_dir: str | None, reading: Reading) -> Source:
    root = Path(dataset_dir).expanduser() if dataset_dir else None
    if data.lower() in NAMES:
        return _as_published(read_named(data.lower(), root or cache_dir() / "datasets"), data, reading)

    path = Path(data).expanduser()
    if path.is_dir():
        return _read_any_folder(path, reading)
    if path.is_file() and is_cifar_archive(path):
        return _as_published(read_cifar_archive(path), data, reading)
    if path.is_file() and table_files([path]):
        # A file that is named alone is meant, whatever it is called.
        return read_parquet(path.parent, [path], replace(reading, train_split=path.name))
    if path.is_file():
        raise UserError(f"--data {data} is a file: give a folder of images or tables, unpacked")
    if re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", data) and not path.parent.exists():
        return read_hub(data, root, reading)
    raise UserError(f"--data {data}: no such folder. {WHAT_TO_GIVE}")


def _as_published(source: Source, name: str, reading: Reading) -> Source:
    """A published dataset's splits and labels are fixed, though its test split may be left alone."""
    allowed = {"train_split": ("train", "."), "eval_split": ("test", NONE) if source.val else (NONE,)}
    for option in READING_FLAGS:
        value = getattr(reading, option)
        if value is not None and value not in allowed.get(option, ()):
            raise UserError(
                f"{flag(option)} {value} does not apply to {name}, which is read as published: leave it out"
            )
    train = replace(source.train, origin=source.train.origin or f"{name} as published, with its labels")
    if source.val is None:
        return replace(source, train=train)
    if reading.eval_split == NONE:
        identity, revision = digest(source.identity, NONE), digest(source.revision, NONE)
        return replace(source, train=train, val=None, identity=identity, revision=revision)
    val = replace(source.val, origin=source.val.origin or f"the test split of {name}, with its labels")
    return replace(source, train=train, val=val)


def _read_any_folder(folder: Path, reading: Reading) -> Source:
    found = sets_in(folder)
    if len(found) > 1:
        raise UserError(f"{folder} holds {' and '.join(found)}: choose with --data NAME --dataset-dir {folder}")
    if found:
        name, root = found.popitem()
        return _as_published(read_named(name, root), name, reading)

    extensions = EXTENSIONS | HEIC if can_read_heic() and not reading.format_1 else EXTENSIONS
    tree = sort_out(folder, stretches(folder), extensions)
    archives = list(filter(is_cifar_archive, tree.others))
    if len(archives) > 1 and not tree.images:
        raise UserError(f"{folder} holds {some([file.name for file in archives])}: give one as --data {archives[0]}")
    if archives and not tree.images:
        return _as_published(read_cifar_archive(archives[0]), archives[0].name, reading)
    # A picture or two beside tables is a README's; a table beside many pictures is their labels.
    tables = table_files(tree.others)
    if tables and count(tree.images) <= max(len(tables), 8):
        return read_parquet(folder, tables, reading)
    if reading.hub_config:
        raise UserError(f"--hub-config is for tables, and {folder} holds images: give --data the config's folder")
    return read_tree(tree, reading)


def holds_a_set(folder: Path) -> bool:
    with blame(f"--dataset-dir {folder}", OSError):
        if not folder.is_dir():
            return False
        return bool(sets_in(folder)) or any(
            is_image(file) or file.suffix.lower() == ".parquet" for file in walk(folder)
        )
