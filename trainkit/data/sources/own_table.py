"""The table that any folder of images is reduced to. A user can correct it, and it then replaces every guess."""

import csv
import os
from itertools import groupby
from pathlib import Path

import numpy as np

from trainkit.data.sources.cells import read_cells
from trainkit.data.sources.labelling import Labelled
from trainkit.data.sources.labels import warn_of_twins
from trainkit.data.sources.listing import NONE, Reading, Source, normal
from trainkit.data.sources.scan import Files, Stretch, Tree, is_image, walk
from trainkit.data.sources.splits import evaluation_names, is_training
from trainkit.errors import UserError, blame
from trainkit.store.files import as_cell, from_cell, replacing

COLUMNS = ["file", "label", "split", "group"]
UNUSED = "unused"  # as a split


def write_table(path: Path, root: Path, source: Source | None, groups: np.ndarray | None) -> None:
    """A row for every image below `root`. Without a `source`, each has its folder's name as a first guess."""
    rows: dict[str, list] = {}
    sizes = np.bincount(groups) if groups is not None else None
    for split, listing in zip(("train", "val"), source.listings if source else [], strict=False):
        if not isinstance(listing.items, Files) or source is None:
            raise UserError("--write-table is for folders of image files: a table of images has its columns already")
        for file, label in zip(listing.items, listing.labels, strict=True):
            number = None if groups is None else groups[len(rows)]
            group = number if sizes is not None and sizes[number] > 1 else ""
            rows[os.path.relpath(file, root)] = [source.classes[label] if source.classes else "", split, group]
    for image in filter(is_image, walk(root)):
        guess = ["", UNUSED, ""] if source else [image.parent.name, "train", ""]
        rows.setdefault(os.path.relpath(image, root), guess)
    with replacing(path, keep=True) as draft, draft.open("w", newline="", encoding="utf-8-sig") as table:
        writer = csv.writer(table)
        writer.writerow(COLUMNS)
        writer.writerows([as_cell(normal(str(cell))) for cell in (name, *row)] for name, row in rows.items())


def is_own_table(path: Path) -> bool:
    with blame(f"cannot read {path}", OSError), path.open(encoding="utf-8-sig", errors="replace") as file:
        header = file.readline(100).strip().replace('"', "")
    return header in [mark.join(COLUMNS) for mark in ",;\t"]


def read_own_table(tree: Tree, path: Path, reading: Reading) -> tuple[Labelled, Labelled | None]:
    on_disk = {normal(name): name for stretch in tree.images for name in stretch.paths()}
    rows: dict[str, list[str]] = {}
    for cells in read_cells(path)[1:]:
        name, *row = map(from_cell, cells[: len(COLUMNS)])
        if name not in on_disk and not (tree.root / name).is_file() and row[1] != UNUSED:
            raise UserError(f"{path} names {name!r}, which is no image in {tree.root}: correct or remove that row")
        if rows.setdefault(on_disk.get(name, name), row) != row:
            raise UserError(f'{path} has two rows for {name}: keep one, and write several labels as ["a", "b"]')
    if unlisted := len(on_disk.values() - rows.keys()):
        reading.note(f"skipping {unlisted:,} images that {path} does not list")

    splits = list(dict.fromkeys(split for _, split, _ in rows.values()))
    trains = [reading.train_split] if reading.train_split else list(filter(is_training, splits))
    evaluations = [reading.eval_split] if reading.eval_split else evaluation_names(splits)
    if odd := [split for split in splits if split not in (*trains, UNUSED, *evaluation_names(splits), *evaluations)]:
        raise UserError(f"{path} has the split {odd[0]!r}: write train, val, test or {UNUSED}")
    has_labels = reading.label_column != NONE and any(label for label, _, _ in rows.values())

    warn_of_twins(dict.fromkeys(label for label, _, _ in rows.values()), reading)

    def labelled(wanted: list) -> Labelled:
        chosen = [(label if has_labels else None, name) for name, (label, split, _) in rows.items() if split in wanted]
        if not chosen or any(label == "" for label, _ in chosen):
            raise UserError(
                f"{path} needs rows for {' '.join(wanted) or 'train'}, each with a label or marked {UNUSED}"
            )
        runs = groupby(chosen, lambda row: (row[0], Path(row[1]).parts[:-1]))
        groups = [(label, Stretch(parts, [Path(name).name for _, name in run])) for (label, parts), run in runs]
        group_of = {} if reading.group_column == NONE else {name: rows[name][2] for _, name in chosen}
        return Labelled(f"the rows for {wanted[0]}", groups, path.name, group_of=group_of, column="label")

    return labelled(trains), labelled(evaluations[:1]) if evaluations not in ([], [NONE]) else None
