"""Whatever `--data` names, as tables of columns with their roles. Nothing is decoded."""

import os
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from trainkit.data.arrow import arrow_table, shards_source, table_files
from trainkit.data.columns import NONE, READING_FLAGS, Reading, Table, folder_table, some, values_of, words_of
from trainkit.data.combinations import has_several
from trainkit.data.files import Listing, is_image, list_folder, walk
from trainkit.data.images import EXTENSIONS, GET_HEIF, HEIC, can_read_heic
from trainkit.data.index import DataRequest
from trainkit.data.label_files import is_named_for_labels, label_files, with_label_files
from trainkit.data.named import is_cifar_archive, read_cifar_archive, read_published, sets_in
from trainkit.data.roles import Purpose, Roles, choose_roles
from trainkit.errors import UserError, blame, say
from trainkit.launch.options import DATASET_NAMES, DataOptions, flag

WHAT_TO_GIVE = f"Give a folder, a hub id (owner/name) or one of {', '.join(DATASET_NAMES)}"
# The flags that each kind of source has no use for.
UNUSABLE = {
    "files": ("hub_config",),
    "shards": ("label_table", "class_depth"),
    "hub": ("label_table", "class_depth"),
    "named": ("label_table", "class_depth", "hub_config", "image_column"),
}
Lister = Callable[[Path], Listing]


class Source(NamedTuple):
    flag: str  # the option that says where it lies
    table: Table
    roles: Roles


def request_for(options: DataOptions) -> DataRequest:
    reading = Reading(**{name: getattr(options, name) for name in READING_FLAGS})
    names = ("dataset_dir", "white_level", "bands", "unseen_data", "max_device_gib", "max_bad_share")
    return DataRequest(options.data, reading=reading, **{name: getattr(options, name) for name in names})


def data_of_folder(dataset_dir: str) -> str:
    """The --data that a --dataset-dir stands for by itself, if any. As in CGX, one that names cifar100 means that."""
    folder = Path(dataset_dir).expanduser()
    with blame(f"--dataset-dir {folder}", OSError):
        named = sets_in(folder)
        files = walk(folder) if folder.is_dir() else ()
        has_own = not named and any(is_image(file) or file.suffix.lower() == ".parquet" for file in files)
    if re.search(r"cifar[-_]?100", dataset_dir, re.IGNORECASE) and not has_own:
        return "cifar100"
    return dataset_dir if named or has_own else ""


def read_table(data: str, dataset_dir: str | None, reading: Reading, lister: Lister = list_folder) -> Table:
    if not data.strip():
        raise UserError(f"--data is empty. {WHAT_TO_GIVE}")
    with blame(f"--data {data:.200}", OSError, ValueError, RuntimeError):
        path = Path(data).expanduser()
        if table := read_published(data, dataset_dir):
            pass
        elif path.is_dir():
            table = _read_folder(lister(path), reading)
        elif path.is_file() and table_files([path]):  # a file that is named alone is meant, whatever it is called
            table = arrow_table({"kind": "shards", "files": [["train", path.name]]}, data, None, reading)
        elif path.is_file():
            raise UserError(f"--data {data} is a file: give a folder of images or tables, unpacked")
        elif re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", data) and not path.parent.exists():
            table = arrow_table({"kind": "hub", "config": reading.hub_config}, data, dataset_dir, reading)
        else:
            raise UserError(f"--data {data}: no such folder. {WHAT_TO_GIVE}")
    for name in UNUSABLE[table.source["kind"]]:
        if getattr(reading, name) not in (None, NONE):
            raise UserError(f"{flag(name)} {getattr(reading, name)} does not apply to {data}: leave it out")
    return table


def _read_folder(listing: Listing, reading: Reading) -> Table:
    folder = listing.images.root
    if listing.hidden:
        say(f"ignored: {listing.hidden:,} hidden files or folders")
    archives = [] if listing.images else list(filter(is_cifar_archive, listing.others))
    if len(archives) > 1:
        raise UserError(f"{folder} holds {some([file.name for file in archives])}: give one as --data {archives[0]}")
    if archives:
        table = read_cifar_archive(archives[0])
        return replace(table, source=table.source | {"file": archives[0].relative_to(folder).as_posix()})
    # A picture or two beside tables is a README's; a table beside many pictures is their labels.
    shards = table_files(listing.others)
    if shards and len(listing.images) <= max(len(shards), 8):
        if others := sorted({*listing.others, *map(Path, listing.images)} - set(shards)):
            say(f"ignored: {len(others):,} files beside the tables, such as {others[0]}")
        return arrow_table(shards_source(folder, shards, reading), str(folder), None, reading)
    if not listing.images:
        raise UserError(f"--data {folder} holds no tables and no images ({', '.join(sorted(EXTENSIONS))})")
    if not can_read_heic() and any(f"{ending}\0".encode() in listing.images.packed.lower() for ending in HEIC):
        raise UserError(f"--data {folder}: {GET_HEIF}")
    files = label_files(listing, reading)
    if others := sorted(set(listing.others) - set(files)):
        say(f"ignored: {len(others):,} files that are neither images nor label files, such as {others[0]}")
    has_tables = any(map(is_named_for_labels, files)) or bool(reading.label_table and files)
    table = folder_table(listing, reading, has_tables)
    if reading.image_column and not files:
        raise UserError(f"--image-column needs a table, and {folder} has none: give --label-table")
    return with_label_files(table, listing, files, reading) if files else table


def lies_elsewhere(split: str | None, data: str, splits: list[str] | None = None) -> bool:
    """Whether a split's flag is a path outside the data. A bare word is that only if none of `splits` has it."""
    if not split or split in (NONE, "."):
        return False
    folder = Path(data).expanduser()
    path = next((each for each in (folder / split, Path(split).expanduser()) if os.path.exists(each)), None)
    if path is None or Path(os.path.abspath(path)).is_relative_to(os.path.abspath(folder)):
        return False
    if os.sep in split or split == "..":
        return True
    if splits is None:
        return path.is_file()
    return not any(split.lower() in (name.lower(), *words_of(name)) for name in splits)


def read_sources(request: DataRequest, purpose: Purpose, lister: Lister = list_folder) -> list[Source]:
    """The data, and any evaluation split that lies elsewhere."""

    def read(name: str, reading: Reading, purpose: Purpose) -> list[Source]:
        place = request.place(name)
        table = read_table(place, request.dataset_dir, reading, lister)
        names = values_of(table.frame.split)
        if name == "data" and os.path.isdir(place) and lies_elsewhere(reading.train_split, place, names):
            return read("train_split", replace(reading, train_split="."), purpose)
        if not lies_elsewhere(reading.eval_split, place, names):
            return [Source(name, table, choose_roles(table, reading, purpose))]

        roles = choose_roles(table, replace(reading, eval_split=NONE), purpose)
        # Not with training's table, whose ids may well be those of other images there.
        whole = replace(reading, train_split=".", eval_split=NONE, label_table=None, hub_config=None)
        if has_several(roles.classes):
            whole = replace(whole, label_kind="several")
        return [Source(name, table, roles), *read("eval_split", whole, "scoring")]

    if lies_elsewhere(request.reading.train_split, request.data):
        sources = read("train_split", replace(request.reading, train_split="."), purpose)
    else:
        sources = read("data", request.reading, purpose)
    if unmapped := set.intersection(*(source.roles.unmapped for source in sources)):
        raise sources[0].table.undecided(f"no image has the label {min(unmapped) or 'blank'}, which --label-map names")
    return sources
