"""Folders of image files: flat, by class, by split, or labelled by a table."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from trainkit.data.images import EXTENSIONS, HEIC, can_read_heic
from trainkit.data.sources.label_tables import by_tables, is_named_for_labels, label_tables
from trainkit.data.sources.labelling import FOLDERS, Labelled, by_folders, unlabelled
from trainkit.data.sources.listing import EVALUATION_SPLITS, NONE, Listing, Reading, Source, normal, some
from trainkit.data.sources.own_table import is_own_table, read_own_table
from trainkit.data.sources.scan import Files, Tree, count, is_image, measure, walk
from trainkit.data.sources.splits import Split, below, find_splits, names_a_folder
from trainkit.errors import UserError
from trainkit.store.files import digest

GET_HEIF = "HEIC photos need the extra `heic`, or `pip install pillow-heif`"


def image_files(path: Path) -> list[Path]:
    """One image file, or all those below a folder."""
    if not path.exists():
        raise UserError(f"{path}: no such file or folder")
    files = list(filter(is_image, walk(path))) if path.is_dir() else [path]
    if not files:
        raise UserError(f"{path} holds no images ({', '.join(sorted(EXTENSIONS))})")
    if any(file.suffix.lower() in HEIC for file in files) and not can_read_heic():
        raise UserError(f"{path}: {GET_HEIF}")
    return files


def read_tree(tree: Tree, reading: Reading) -> Source:
    if heic := [file for file in tree.others if file.suffix.lower() in HEIC]:
        if not tree.images:
            raise UserError(f"--data {tree.root}: {GET_HEIF}")
        reading.warn(f"skipping {len(heic):,} files such as {heic[0]}: {GET_HEIF}")
    if not tree.images:
        raise UserError(f"--data {tree.root} holds no tables and no images ({', '.join(sorted(EXTENSIONS))})")
    if reading.format_1:
        return _source(tree, *_as_format_1(tree), reading)

    tables = label_tables(tree, reading)
    if own := [table for table in (tables[:1] if reading.label_table else tables) if is_own_table(table)]:
        if len(own) > 1:
            raise UserError(f"{some(own)} each list the whole dataset: choose one with --label-table")
        return _source(tree, *read_own_table(tree, own[0], reading), reading)
    if not tables and (reading.image_column or reading.label_column not in (None, NONE)):
        raise UserError(f"--data {tree.root} has no table whose columns could be chosen: give --label-table")
    # A split's flag names a folder if it can, and else a split of the tables.
    for_folders = for_tables = reading
    for flag in ("train_split", "eval_split"):
        wanted = getattr(reading, flag)
        unset: dict[str, Any] = {flag: None}
        if wanted and wanted != NONE and tables and not names_a_folder(tree, wanted):
            for_folders = replace(for_folders, **unset)
        else:
            for_tables = replace(for_tables, **unset)
    train_split, others = find_splits(tree, for_folders, any(map(is_named_for_labels, tables)))
    splits = [train_split, *others]
    _note_left_out(tree, splits, tables, reading)

    folder_reading = replace(reading, remarks=[])
    labelled = [by_folders(tree.root, train_split, folder_reading)]
    labelled += [by_folders(tree.root, split, folder_reading, labelled[0]) for split in others]
    class_level = labelled[0].class_level
    if tables:
        from_tables = by_tables(tree, splits, labelled, tables, for_tables)
        labelled = from_tables if for_folders.eval_split in (None, NONE) else _only(from_tables, others[0].name)
    train, *evaluations = labelled
    if reading.eval_split and evaluations and len(train.classes) == 1 and not evaluations[0].classes:
        train = unlabelled(train_split)  # its one folder was only a wrapper
    if train.labels_from == FOLDERS:
        reading.remarks.extend(folder_reading.remarks)
        _check_no_class_is_empty(tree, train_split, class_level)
    return _source(tree, train, _choose_evaluation(tree.root, train, evaluations, reading), reading)


def _only(splits: list[Labelled], evaluation: str) -> list[Labelled]:
    return [splits[0], *(split for split in splits[1:] if split.name == evaluation)]


def _note_left_out(tree: Tree, splits: Sequence[Split], tables: Sequence[Path], reading: Reading) -> None:
    read = set(tables)
    if others := [file for file in tree.others if file not in read and file.suffix.lower() not in HEIC]:
        reading.note(f"skipping {len(others):,} files that are not images, such as {others[0]}")
    inside = {stretch.parts for split in splits for _, stretch in split.members}
    if outside := [stretch for stretch in tree.images if stretch.parts not in inside]:
        example = tree.root / outside[0].paths()[0]
        reading.note(f"skipping {count(outside):,} images that are in no split that is used, such as {example}")


def _check_no_class_is_empty(tree: Tree, train: Split, class_level: int) -> None:
    rest, stretch = next(member for member in train.members if member[0][class_level:])
    depth = len(stretch.parts) - len(rest) + class_level
    if train.name.startswith("*") or depth < 0:  # the class folders lie above the splits
        return
    filled = {stretch.parts[: depth + 1] for stretch in tree.images}
    for parts in tree.folders:
        if len(parts) == depth + 1 and parts[:depth] == stretch.parts[:depth] and parts not in filled:
            raise UserError(f"the class folder {tree.root.joinpath(*parts)} holds no images: add some or remove it")


def _choose_evaluation(root: Path, train: Labelled, candidates: list[Labelled], reading: Reading) -> Labelled | None:
    """The first that has labels, if training has. Few-shot datasets use all that have classes of their own."""
    known = set(train.classes)
    chosen = None
    for split in candidates:
        unknown = [name for name in split.classes if name not in known]
        few_shot = reading.purpose == "few-shot" and unknown and unknown == split.classes
        if reading.eval_split == NONE:
            reading.note(f"{root / split.name} is not used")
        elif known and not split.classes:
            if reading.eval_split:
                raise UserError(f"--eval-split {reading.eval_split} has no labels: give it class folders or a table")
            reading.note(f"{root / split.name} has no class folders and no table, so it cannot be used for evaluation")
        elif chosen and few_shot and not known & set(chosen.classes):
            chosen = replace(chosen, name=f"{chosen.name} and {split.name}", groups=chosen.groups + split.groups)
        elif chosen:
            reading.note(f"{root / split.name} is not used; evaluation has its split already")
        elif known and unknown and not few_shot and not split.column:
            raise UserError(
                f"{root / split.name / unknown[0]} is no class of {root / train.name}, which has "
                f"{some(train.classes)}: rename or remove it, or give --eval-split none"
            )
        else:
            chosen = split
    return chosen


def _as_format_1(tree: Tree) -> tuple[Labelled, Labelled | None]:
    """Splits only at the top and under their plain names, classes directly below, and no tables."""

    def classes_of(*parts: str) -> Labelled:
        members = below(tree.images, parts).members
        groups = [(normal(rest[0]) if rest else None, stretch) for rest, stretch in members]
        in_classes = [group for group in groups if group[0]]
        return Labelled("/".join(parts), in_classes or groups, FOLDERS if in_classes else "")

    top = list(dict.fromkeys(stretch.parts[0] for stretch in tree.images if stretch.parts))
    trains = [name for name in top if name.lower() == "train"]
    vals = [name for split in EVALUATION_SPLITS for name in top if name.lower() == split]
    has_others = len(top) > len(trains) + len(vals)
    if not trains or (has_others and any(stretch.parts == (trains[0],) for stretch in tree.images)):
        return classes_of(), None
    train = classes_of(trains[0])
    for name in vals:
        if not train.classes:
            return train, Labelled(name, [(None, stretch) for _, stretch in below(tree.images, (name,)).members])
        if classes_of(name).classes:
            return train, classes_of(name)
    return train, None


def _source(tree: Tree, train: Labelled, val: Labelled | None, reading: Reading) -> Source:
    names = train.classes if train.labels_from == FOLDERS else sorted(train.classes)
    unseen = [name for name in val.classes if name not in names] if val and names else []
    index = {name: label for label, name in enumerate([*names, *unseen])}
    splits = [train, val] if val else [train]
    files = [Files.of(tree.root, split.stretches) for split in splits]
    used = [stretch for split in splits for stretch in split.stretches]
    identity, revision, sizes = measure(tree, used, Files(tree.root, b"".join(each.packed for each in files)))

    listings = []
    for split, items, own_sizes in zip(splits, files, np.split(sizes, [len(files[0])]), strict=False):
        items.sizes = own_sizes
        numbers = [index.get(label or "", 0) for label, _ in split.groups]
        labels = np.repeat(numbers, [len(stretch.names) for stretch in split.stretches])
        origin = f"{split.name} in {tree.root}" if split.name else str(tree.root)
        labelled_by = f"labelled by {split.labels_from}" if index else "with no labels"
        paths = (path for stretch in split.stretches for path in stretch.paths())
        groups = np.array([split.group_of.get(path, "") for path in paths]) if split.group_of else None
        listings.append(Listing(items, labels, f"{origin}, {labelled_by}", groups))

    # The same files under another reading are other data. Format 1's own reading keeps format 1's identity.
    old_train, old_val = _as_format_1(tree)
    if (train.groups, val and val.groups) != (old_train.groups, old_val and old_val.groups):
        labelling = [hashlib.sha256(listing.labels.tobytes()).hexdigest() for listing in listings]
        identity, revision = (digest(each, list(index), labelling) for each in (identity, revision))
    source = Source(listings[0], listings[1] if val else None, tuple(index), identity, revision, tuple(unseen))
    return replace(source, label_column=train.column)
