"""Show how the scripts would read a dataset of images, without training.

    python -m trainkit.data PATH [FLAGS]

It prints the columns and their roles, and each class's counts, and shows some images of each class with their labels.
--write-table FILE also writes each image's file, label, split and group. Correct that, and give it as --label-table.
"""

import csv
import os
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from trainkit.data.columns import EVALUATION, describe, split_word
from trainkit.data.copies import look_at
from trainkit.data.files import Files, is_image, normal, walk
from trainkit.data.images import BadImage, Framing, Items, check_depth, read_square
from trainkit.data.indexing import Found, describe_split, divided, list_images, understand
from trainkit.data.label_files import OWN_COLUMNS
from trainkit.data.sources import request_for
from trainkit.errors import UserError, say, say_table
from trainkit.launch.options import DataOptions, option
from trainkit.run.outputs import claim_folder
from trainkit.set_up import parse_options
from trainkit.store.files import as_cell, replacing
from trainkit.store.fingerprints import spread
from trainkit.store.pictures import plot_contact_sheet

SHOWN_CLASSES = 24
SHOWN_IMAGES = 4  # of a class, from each split


@dataclass
class Options(DataOptions):
    omitted = ("seed", "cpu", "mixed_precision", "tf32", "workers", "max_device_gib", "max_bad_share", "unseen_data")
    write_table: str | None = option(None, "a CSV file for each image's label, split and group; copies share a group")


def read(options: Options) -> Found:
    request = request_for(options)
    understood = understand(request, "few-shot", "if any")
    _, table, roles = understood.parts[0][0]
    role_of = {"split": "split", roles.group: "group"} | dict.fromkeys(roles.label, "label")
    say("\n".join(["columns:", *(f"  {role_of.get(name, ''):6}{line}" for name, line in describe(table).items())]))
    found = list_images(understood)
    check_depth([found.splits[0][at] for at in spread(len(found.splits[0]), 64)], request.white_level, request.bands)
    return divided(found, request, "few-shot", look_at(found.splits, found.index.revision, request.bands))


def write_table(path: Path, root: Path, found: Found | None) -> None:
    """A row for every image below `root`. If nothing was `found`, its folders give a first guess."""
    rows: dict[str, list] = {}
    if found:
        index = found.index
        if not all(isinstance(items, Files) for items in found.splits):
            raise UserError("--write-table is for folders of image files: a table of images has its columns already")
        groups = np.arange(len(index.labels)) if index.groups is None else index.groups
        sizes = np.bincount(groups)
        for at, file in enumerate(str(items[row]) for items in found.splits for row in range(len(items))):
            label = index.classes[index.labels[at]] if index.classes else ""
            split = "train" if at < index.first_split else "val"
            rows[os.path.relpath(file, root)] = [label, split, groups[at] if sizes[groups[at]] > 1 else ""]
    for image in filter(is_image, walk(root)):
        row = ["", "unused", ""]
        if not found:
            is_held = any(split_word(name) in EVALUATION for name in image.parent.relative_to(root).parts)
            row = [image.parent.name, "val" if is_held else "train", ""]
        rows.setdefault(os.path.relpath(image, root), row)
    with replacing(path, keep=True) as draft, draft.open("w", newline="", encoding="utf-8-sig") as table:
        writer = csv.writer(table)
        writer.writerow(OWN_COLUMNS)
        writer.writerows([as_cell(normal(str(cell))) for cell in (name, *row)] for name, row in rows.items())
    say(f"written to {path}")


def some_images(items: Items, rows: np.ndarray, framing: Framing) -> list[np.ndarray]:
    images = []
    for row in rows[spread(len(rows), SHOWN_IMAGES)].tolist():
        try:
            images.append(read_square(items[row], framing))
        except BadImage as error:
            say(f"warning: {error}")
    return images


def main(words: list[str]) -> None:
    if words and not words[0].startswith("-"):
        words = ["--data", *words]
    options = parse_options(Options, {"data": "digits"}, argv=words or ["--help"])
    root = Path(options.data).expanduser()
    table = Path(options.write_table).expanduser() if options.write_table else None
    try:
        found = read(options)
    except UserError as error:
        if not (table and root.is_dir()):
            raise
        write_table(table, root, None)
        problem = str(error).partition("\n")[0]
        say(f"note: {problem}\nSo {table} labels each image by its folder: correct it, and give it as --label-table")
        return
    if table:
        write_table(table, root, found)
    index = found.index
    describe_split(index)
    if index.unseen_classes and len(found.splits) > 1:
        say("note: evaluation has classes of its own, which suits only meta-learning")

    names = index.classes or ("(no label)",)
    offset = len(index.labels) - len(found.splits[-1])
    sides = {"training": (found.splits[0], 0, index.trained), "evaluation": (found.splits[-1], offset, ~index.trained)}
    counts = {role: np.bincount(index.labels[chosen], minlength=len(names)) for role, (*_, chosen) in sides.items()}
    say_table([{"class": name} | {role: counts[role][label] for role in sides} for label, name in enumerate(names)])

    framing = Framing(min(options.image_size or 96, 256), white=options.white_level, bands=options.bands)
    sheet = []
    for label in range(0, len(names), len(names) // SHOWN_CLASSES + 1):
        rows = [(items, np.flatnonzero(chosen & (index.labels == label)) - at) for items, at, chosen in sides.values()]
        sheet.append((names[label], [some_images(*each, framing) for each in rows]))
    folder = Path(options.output_dir or f"runs/data-{index.fingerprint[:8]}").expanduser()
    claim_folder(folder, ["contact-sheet.png"], command="data")
    plot_contact_sheet(sheet, list(sides), SHOWN_IMAGES, folder / "contact-sheet.png")
    say(f"written to {folder / 'contact-sheet.png'}")


if __name__ == "__main__":
    main(sys.argv[1:])
