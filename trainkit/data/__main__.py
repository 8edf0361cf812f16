"""Show how the scripts would read a dataset of images, without training.

    python -m trainkit.data PATH [FLAGS]

It prints the splits, each class's counts and what is left out, and shows some images of each class with their labels.
--write-table FILE also writes each image's file, label, split and group. Correct that, and give it as --label-table.
"""

import math
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from trainkit.data.images import BadImage, Framing, read_square
from trainkit.data.leaks import MOST_SEARCHED, describe_leaks, find_groups
from trainkit.data.loading import describe, reading_of
from trainkit.data.roster import roster_of
from trainkit.data.sources import find_source
from trainkit.data.sources.label_kinds import has_several
from trainkit.data.sources.listing import Listing, Source
from trainkit.data.sources.own_table import write_table
from trainkit.errors import UserError, say, say_table
from trainkit.launch.options import DataOptions, option
from trainkit.run.options import parse_options
from trainkit.run.outputs import claim_folder
from trainkit.store.pictures import plot_contact_sheet

SHOWN_CLASSES = 24
SHOWN_IMAGES = 4  # of a class, from each split


@dataclass
class Options(DataOptions):
    omitted = ("seed", "cpu", "mixed_precision", "tf32", "workers", "max_device_gib", "max_bad_share")
    write_table: str | None = option(None, "a CSV file for each image's label, split and group; copies share a group")


def read(options: Options) -> tuple[Source, np.ndarray | None]:
    """The dataset and its groups. A table is written even for a folder that cannot be understood."""
    root = Path(options.data).expanduser()
    table = Path(options.write_table).expanduser() if options.write_table else None
    try:
        source = find_source(options.data, options.dataset_dir, reading_of(options, "few-shot"))
    except UserError as error:
        if not (table and root.is_dir()):
            raise
        write_table(table, root, None, None)
        raise UserError(f"{error}. Or correct {table}, which labels each image by its folder") from error
    groups = find_groups(source, math.inf if table else MOST_SEARCHED)
    if table:
        write_table(table, root, source, groups)
        say(f"written to {table}")
    return source, groups


def some_images(listing: Listing, rows: np.ndarray, framing: Framing) -> list[np.ndarray]:
    images = []
    for row in rows[:: max(1, len(rows) // SHOWN_IMAGES)][:SHOWN_IMAGES].tolist():
        try:
            images.append(read_square(listing.items[row], framing))
        except BadImage as error:
            say(f"warning: {error}")
    return images


def main(words: list[str]) -> None:
    if words and not words[0].startswith("-"):
        words = ["--data", *words]
    options = parse_options(Options, {"data": "digits"}, argv=words or ["--help"])
    source, groups = read(options)
    describe(source, options.white_level)
    if source.unseen_classes and source.val and not has_several(source.classes):
        say("note: evaluation has classes of its own, which suits only meta-learning")

    manifest = roster_of(source, groups=groups)
    describe_leaks(source, groups, manifest.leaked)
    trained = manifest.trained[: len(source.train.items)]
    splits = {
        "training": (source.train, np.flatnonzero(trained)),
        "evaluation": (source.train, np.flatnonzero(~trained)),
    }
    if source.val:
        splits["evaluation"] = (source.val, np.arange(len(source.val.items)))
    else:
        say(f"note: there is no validation split, so {(~trained).sum():,} images are held out, a tenth of each class")
    names = source.classes or ("(no label)",)
    counts = {role: np.bincount(each.labels[rows], minlength=len(names)) for role, (each, rows) in splits.items()}
    say_table([{"class": name} | {role: counts[role][label] for role in splits} for label, name in enumerate(names)])

    framing = Framing(min(options.image_size or 96, 256), white=options.white_level)
    sheet = []
    for label in range(0, len(names), len(names) // SHOWN_CLASSES + 1):
        images = [some_images(each, rows[each.labels[rows] == label], framing) for each, rows in splits.values()]
        sheet.append((names[label], images))
    folder = Path(options.output_dir or f"runs/data-{manifest.fingerprint[:8]}").expanduser()
    claim_folder(folder, ["contact-sheet.png"], command="data")
    plot_contact_sheet(sheet, list(splits), SHOWN_IMAGES, folder / "contact-sheet.png")
    say(f"written to {folder / 'contact-sheet.png'}")


if __name__ == "__main__":
    main(sys.argv[1:])
