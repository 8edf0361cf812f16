"""From `--data` to a training and an evaluation split, saying what was understood.

a new run:  --data -> Table of columns -> Roles -> Index -> copies and groups -> hold out
a resume:   the run's stored Index
"""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from accelerate import Accelerator
from accelerate.utils import broadcast_object_list
from PIL import Image

from trainkit.data.arrow import arrow_table, shards_source, table_files
from trainkit.data.columns import NONE, READING_FLAGS, Reading, Table, folder_table, some, values_of, words_of
from trainkit.data.copies import check_pairs, find_groups, look_at
from trainkit.data.decoding import Unread, decode, decoded_path
from trainkit.data.files import Files, is_image, list_folder, walk
from trainkit.data.images import (
    EXTENSIONS,
    GET_HEIF,
    HEIC,
    Centring,
    Framing,
    Items,
    can_read_heic,
    check_depth,
)
from trainkit.data.index import (
    DataRequest,
    Index,
    find_again,
    has_same_images,
    hashed_tenth,
    new_index,
    open_items,
    select,
    trained_on,
    with_held_out,
    with_their_groups,
)
from trainkit.data.label_files import is_named_for_labels, label_files, with_label_files
from trainkit.data.named import is_cifar_archive, read_cifar_archive, read_published, sets_in
from trainkit.data.roles import Purpose, Roles, choose_roles, chosen_rows, has_several, labels_in
from trainkit.data.seen import Seen, seen_by_model, with_parent
from trainkit.data.sets import ImageData, ImageSet
from trainkit.errors import UserError, blame, say, say_once
from trainkit.launch.options import DATASET_NAMES, DataOptions, flag
from trainkit.launch.timeouts import long_timeout
from trainkit.run.bad_images import replace_bad
from trainkit.run.batches import UNUSED_WORKERS
from trainkit.store.fingerprints import spread

WHAT_TO_GIVE = f"Give a folder, a hub id (owner/name) or one of {', '.join(DATASET_NAMES)}"
# The flags that each kind of source has no use for.
UNUSABLE = {
    "files": ("hub_config",),
    "shards": ("label_table", "class_depth"),
    "hub": ("label_table", "class_depth"),
    "named": ("label_table", "class_depth", "hub_config", "image_column"),
}


@dataclass(frozen=True)
class Found:
    """What the main process makes of `--data`."""

    index: Index
    splits: list[Items]
    named_groups: np.ndarray | None = None  # each image's value in the group column
    undecided: str = ""  # see Roles
    trained: np.ndarray | None = None  # see ImageData


def request_for(options: DataOptions) -> DataRequest:
    reading = Reading(**{name: getattr(options, name) for name in READING_FLAGS})
    names = ("dataset_dir", "white_level", "bands", "unseen_data", "max_device_gib", "max_bad_share")
    return DataRequest(options.data, reading=reading, **{name: getattr(options, name) for name in names})


def holds_a_set(folder: Path) -> bool:
    with blame(f"--dataset-dir {folder}", OSError):
        files = walk(folder) if folder.is_dir() else ()
        return bool(sets_in(folder)) or any(is_image(file) or file.suffix.lower() == ".parquet" for file in files)


def read_table(data: str, dataset_dir: str | None, reading: Reading) -> Table:
    """Whatever `data` names, as columns. Nothing is decoded."""
    if not data.strip():
        raise UserError(f"--data is empty. {WHAT_TO_GIVE}")
    with blame(f"--data {data:.200}", OSError, ValueError, RuntimeError):
        path = Path(data).expanduser()
        if table := read_published(data, dataset_dir):
            pass
        elif path.is_dir():
            table = _read_folder(path, reading)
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


def _read_folder(folder: Path, reading: Reading) -> Table:
    listing = list_folder(folder)
    archives = [] if listing.images else list(filter(is_cifar_archive, listing.others))
    if len(archives) > 1:
        raise UserError(f"{folder} holds {some([file.name for file in archives])}: give one as --data {archives[0]}")
    if archives:
        table = read_cifar_archive(archives[0])
        return replace(table, source=table.source | {"file": archives[0].relative_to(folder).as_posix()})
    # A picture or two beside tables is a README's; a table beside many pictures is their labels.
    shards = table_files(listing.others)
    if shards and len(listing.images) <= max(len(shards), 8):
        return arrow_table(shards_source(folder, shards, reading), str(folder), None, reading)
    if not listing.images:
        raise UserError(f"--data {folder} holds no tables and no images ({', '.join(sorted(EXTENSIONS))})")
    if not can_read_heic() and any(f"{ending}\0".encode() in listing.images.packed.lower() for ending in HEIC):
        raise UserError(f"--data {folder}: {GET_HEIF}")
    files = label_files(listing, reading)
    if others := sorted(set(listing.others) - set(files)):
        say(f"note: skipping {len(others):,} files that are not images, such as {others[0]}")
    table = folder_table(listing, reading, any(map(is_named_for_labels, files)) or bool(reading.label_table and files))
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
    return path.is_file() if splits is None else not any(split.lower() in (x.lower(), *words_of(x)) for x in splits)


def read_roles(request: DataRequest, purpose: Purpose) -> list[tuple[str, Table, Roles]]:
    """The data, and any evaluation split that lies elsewhere, each with the flag that says where it is."""

    def read(name: str, reading: Reading, purpose: Purpose) -> list[tuple[str, Table, Roles]]:
        place = request.place(name)
        table = read_table(place, request.dataset_dir, reading)
        names = values_of(table.frame.split)
        if name == "data" and os.path.isdir(place) and lies_elsewhere(reading.train_split, place, names):
            return read("train_split", replace(reading, train_split="."), purpose)
        if not lies_elsewhere(reading.eval_split, place, names):
            return [(name, table, choose_roles(table, reading, purpose))]
        roles = choose_roles(table, replace(reading, eval_split=NONE), purpose)
        # Not with training's table, whose ids may well be those of other images there.
        whole = replace(reading, train_split=".", eval_split=NONE, label_table=None, hub_config=None)
        whole = replace(whole, label_kind="several" if has_several(roles.classes) else reading.label_kind)
        return [(name, table, roles), *read("eval_split", whole, "scoring")]

    reading = request.reading
    if lies_elsewhere(reading.train_split, request.data):
        return read("train_split", replace(reading, train_split="."), purpose)
    return read("data", reading, purpose)


def list_images(request: DataRequest, purpose: Purpose, read: list[tuple[str, Table, Roles]] | None = None) -> Found:
    """Today's reading of the data, before any images are held out."""
    read = read or read_roles(request, purpose)
    _, table, roles = read[0]
    parts = [(name, each, split) for name, each, its in read for split in its.splits[: 2 if len(read) == 1 else 1]]
    for role, (_, each, split) in zip(("training", "evaluation"), parts, strict=False):
        labelled = f"labelled by {some(roles.label)}" if roles.classes else "with no labels"
        grouped = f", grouped by {roles.group}" if split.groups is not None else ""
        say(f"{role} split: {len(split.rows):,} images from {split.name} in {each.place}, {labelled}{grouped}")
    if roles.classes and parts[-1][2].labels is None:
        raise UserError(read[-1][2].undecided or f"--eval-split {request.reading.eval_split} has no labels: add them")

    seen, *scored = (values_of(split.labels) if roles.classes else [] for _, _, split in parts)
    own = [name for names in scored for name in names if name not in (seen if purpose == "few-shot" else roles.classes)]
    unseen = own if purpose == "few-shot" and own == next(iter(scored), []) else []
    known = {label for name in (*roles.classes, *unseen) for label in labels_in(name)}
    if unknown := [label for name in own for label in labels_in(name) if label not in known]:
        problem = f"{parts[-1][2].name} has the class {unknown[0]!r}, which training does not: rename or remove it"
        raise table.undecided(problem, "--eval-split none")
    classes = list(dict.fromkeys([*roles.classes, *own]))
    if classes:
        say(f"{'combinations of labels' if has_several(classes) else 'classes'}: {some(classes, 10)}")

    splits = [select(each.items, split.rows) for _, each, split in parts]
    rows = np.concatenate([split.rows for _, _, split in parts])
    labels = [split.labels.cat.set_categories(classes).cat.codes for _, _, split in parts if split.labels is not None]
    sources = [each.source | {"flag": name} for name, each, _ in parts]
    unseen = unseen or [name for name in table.source.get("unseen", ()) if name in classes]
    # Checksums compare only if they read the same pieces. A model's index needs them only if it has no marks.
    kept = request.index
    piece = kept.piece if kept and (request.resumes or kept.marks is None) else None
    index = new_index(splits, sources, rows, np.concatenate(labels if classes else [0 * rows]), classes, unseen, piece)
    is_as_published = table.source["kind"] == "named" and len(read) == 1 and len(rows) == len(table.items)
    if is_as_published and classes == table.declared["label"] and parts[0][2].name == "train":
        index = replace(index, identity=table.source["name"])
    groups = [pd.Series("", split.rows) if split.groups is None else split.groups for _, _, split in parts]
    named = pd.concat([each.astype(object) for each in groups]).fillna("").to_numpy() if roles.group else None
    return Found(index, splits, named, roles.undecided)


def find_images(request: DataRequest, purpose: Purpose, framing: Framing | None = None) -> Found:
    """`framing` is that in which they will be decoded, if they fit the device."""
    kept = request.index
    match = find_again(kept, request) if kept and request.is_own else None
    if kept and match and (request.resumes or match.is_mostly_same(request.max_bad_share)):
        say(f"reading the run's own list of {len(kept.labels):,} images")
        offset = len(kept.labels) - len(match.splits[-1])
        if request.resumes and match.changed:
            at = match.changed[0]
            item = match.splits[0][at] if at < offset else match.splits[-1][at - offset]
            example = f"number {at}" if isinstance(item, np.ndarray) else getattr(item, "name", item)
            if not match.is_mostly_same(request.max_bad_share):
                raise UserError(
                    f"about {match.changed_share:.0%} of the images have changed since this run began, such as "
                    f"{example}: restore them, use a new --output-dir, or go on with them under --max-bad-share 1"
                )
            say(f"warning: {len(match.changed):,} images have changed since this run began, such as {example}")
        copies = trained_on(kept, match.splits[-1], [at - offset for at in match.changed if at >= offset])
        return Found(match.index, match.splits, trained=(kept.trained | kept.leaked)[offset:] | copies)

    found = list_images(request, purpose)
    today = found.index
    if kept and request.resumes and has_same_images(kept, today):  # under other names
        places = {name: getattr(today, name) for name in ("names", "sizes", "sources", "rows", "revision")}
        return Found(replace(kept, **places), found.splits)
    return divided(found, request, purpose, framing if framing and _fits_device(today, request, framing.side) else None)


def divided(found: Found, request: DataRequest, purpose: Purpose, framing: Framing | None = None) -> Found:
    """With its copies, its groups, what the request's model has seen, and any held-out images."""
    items = found.splits[0]
    check_depth([items[at] for at in spread(len(items), 64)], request.white_level, request.bands)
    marks, copies = look_at(found.splits, found.index.revision, request.bands, framing)
    is_published = found.index.sources[0]["kind"] == "named"  # it keeps its protocol
    index = replace(found.index, marks=marks, groups=None if is_published else find_groups(copies, found.named_groups))

    def with_tenth_held_out(index: Index) -> Index:
        needs_hashing = index.trained.all() and not is_published
        return with_held_out(index, hashed_tenth(index, found.named_groups) if needs_hashing else None)

    as_for_a_new_model = with_tenth_held_out(index)
    seen = Seen()
    if not request.resumes:
        tuning = purpose != "scoring"
        seen = seen_by_model(request, as_for_a_new_model, found.splits, exactly=is_published, tuning=tuning)
    if seen.images is None:
        return replace(found, index=as_for_a_new_model, named_groups=None)

    if purpose == "training":  # what the model has seen is not held out
        index = with_tenth_held_out(with_parent(index, seen, keeps_its_split=is_published))
    else:
        index = as_for_a_new_model
    trained = with_their_groups(seen.images, index.groups)[-len(found.splits[-1]) :]
    return replace(found, index=index, named_groups=None, trained=trained)


def describe_split(index: Index) -> None:
    if index.first_split == len(index.labels):
        groups = "" if index.groups is None else f", and none of the {index.groups.max() + 1:,} groups is divided"
        say(f"note: there is no validation split, so {(~index.trained).sum():,} images are held out{groups}")
    if count := index.leaked.sum():
        say(
            f"note: the score leaves out {count:,} evaluation images that are trained on, or whose copies or groups are"
        )


def _check_split(index: Index, data: str) -> None:
    fix = "Add other images, or if the groups need not stay apart, give --group-column none"
    if index.trained.all():
        raise UserError(
            f"--data {data} has too few different images that the model has not seen to hold any out. {fix}"
        )
    is_unreadable = index.marks is not None and index.marks[:, 0] == 0
    if (index.trained | index.leaked | is_unreadable).all() and index.leaked.any():
        raise UserError(
            f"every evaluation image of {data} is trained on, or has a copy or a group that is. To hold out a part of "
            f"the training split instead, give --eval-split none. {fix}"
        )


@long_timeout()
def load_data(
    accelerator: Accelerator,
    request: DataRequest,
    side: int,
    *,
    labelled: bool = False,
    training: bool = True,
    crop_zoom: float | None = None,
    resample: Image.Resampling = Image.Resampling.LANCZOS,
    pad: bool = False,
    stretch: bool = False,
    few_shot: bool = False,
    centring: Centring | None = None,
    several_labels: bool = False,
) -> ImageData:
    """Turn `--data` into square images, labels and class names. Waits for all processes.

    Args:
        accelerator: the job's.
        request: from `data_request`, or from `start_evaluation`.
        side: images are resized until their shorter side is this, and cropped in the centre.
        labelled: stop unless there are two classes or more.
        training: stop unless there is an unseen image to evaluate on.
        crop_zoom: resize to this many times `side`, and crop training images at random. They are then read from disk.
        resample: Pillow's filter for resizing.
        pad: fit the whole image into the square, on white.
        stretch: fill the square with the whole image.
        few_shot: the evaluation split may have classes of its own.
        centring: how a pretrained model's own preprocessing rounds its crop.
        several_labels: accept images with several labels each.
    """
    purpose: Purpose = "few-shot" if few_shot else "training" if training else "scoring"
    framing = Framing(side, crop_zoom or 1.0, resample, pad, request.white_level, stretch, centring, request.bands)
    found = find_images(request, purpose, None if crop_zoom else framing) if accelerator.is_main_process else None
    if found and (labelled or few_shot):
        _check_labels(found, request.data, several_labels)
    if found and training and not request.resumes:  # only the main process knows whether it does
        _check_split(found.index, request.data)
    shared = broadcast_object_list([found and replace(found, splits=[])])[0]
    with accelerator.local_main_process_first():  # one process on each machine downloads or converts
        found = found or replace(shared, splits=open_items(shared.index, request))
    index = found.index
    held_out = len(found.splits) == 1
    leaked = index.leaked
    if (index.trained | leaked).all() or (found.trained is not None and not training):
        leaked = np.zeros_like(leaked)  # a run that has begun must have a score, and a scored model has its own record
    if training:
        describe_split(index)

    resident = crop_zoom is None and _fits_device(index, request, side)
    if resident and request.asked_for_workers:
        say_once(UNUSED_WORKERS)
    splits = []
    for number, items in enumerate(found.splits):
        path = decoded_path(index.revision, number, items, framing)
        pixels, unread = decode(accelerator, items, framing, path) if resident else (None, {})
        splits.append((replace(_split(index, leaked, number, items, framing), pixels=pixels), unread))
    train, train_faults = splits[0]
    val, val_faults = splits[-1]
    if held_out:
        val = train.subset(torch.from_numpy(np.flatnonzero(~index.trained)))
        train = train.subset(torch.from_numpy(np.flatnonzero(index.trained)))
    elif training and not labelled and leaked.any():  # a classifier scores those too, under another name
        val = val.subset(torch.from_numpy(np.flatnonzero(~leaked[index.first_split :])))

    train = _without_bad(train, train_faults, request.max_bad_share, training)
    val = _without_bad(val, val_faults, request.max_bad_share, training=False)
    say(
        f"data: {request.data}, {len(train):,} training and {len(val):,} evaluation images of {side}x{side}, "
        f"{len(index.classes)} classes, {'held on the device' if resident else 'read from disk'}"
    )
    return ImageData(
        train=replace(_on_device(train, accelerator.device), random_crop=crop_zoom is not None),
        val=_on_device(val, accelerator.device),
        classes=index.classes,
        identity=index.identity,
        revision=index.revision,
        held_out=held_out,
        unseen_classes=index.unseen_classes,
        fingerprint=index.fingerprint,
        trained=found.trained,
        index=index,
        undecided=found.undecided,
    )


def _check_labels(found: Found, data: str, several_labels: bool) -> None:
    classes = found.index.classes
    if found.undecided:
        raise UserError(found.undecided)
    if has_several(classes) and not several_labels:
        raise UserError(f"--data {data} has several labels for an image, which only finetune_classifier.py trains")
    if len(classes) < 2:
        raise UserError(
            f"--data {data} has {len(classes)} classes, and this needs at least two: give each class a folder, or "
            "name the labels with --label-table or --label-column. `python -m trainkit.data` shows the columns"
        )


def load_unlabelled(
    path: str,
    side: int,
    resample: Image.Resampling = Image.Resampling.LANCZOS,
    white: int | None = None,
    stretch: bool = False,
    centring: Centring | None = None,
    *,
    bands: str | None = None,
    where: list[str] | None = None,
) -> ImageSet:
    """Return images to predict on, which are read from disk as they are needed. The `items` of files are their paths.

    Args:
        path: an image file, or a folder of images or of tables. All its splits are used.
        side: as in `load_data`, as are `resample`, `stretch` and `centring`.
        white: the value of white in 16-bit images.
        bands: a TIFF's red, green and blue bands, as in `--bands`.
        where: the script's `--where`, if it has that option. Masks among the images then stop the job.
    """
    place = Path(path).expanduser()
    if not place.exists():
        raise UserError(f"{path}: no such file or folder")
    items: Items = [place]
    if place.is_dir() or table_files([place]):
        reading = Reading(label_table=None if where else NONE, where=where)
        table, settled = chosen_rows(read_table(os.path.join(os.curdir, place), None, reading), reading)
        if where is not None:
            check_pairs(table, settled)
        items = select(table.items, table.frame.index.to_numpy())
        items = list(map(Path, items)) if isinstance(items, Files) else items
    if where is not None:
        check_depth([items[at] for at in spread(len(items), 64)], white, bands)
    framing = Framing(side, resample=resample, white=white, stretch=stretch, centring=centring, bands=bands)
    return ImageSet(items, np.arange(len(items)), torch.zeros(len(items), dtype=torch.long), framing)


def _split(index: Index, leaked: np.ndarray, number: int, items: Items, framing: Framing) -> ImageSet:
    span = slice(index.first_split, None) if number else slice(index.first_split)
    images = ImageSet(items, np.arange(len(items)), torch.tensor(index.labels[span]), framing)
    return replace(images, groups=None if index.groups is None else index.groups[span], leaked=leaked[span])


def _fits_device(index: Index, request: DataRequest, side: int) -> bool:
    return len(index.labels) * side * side * 3 / 2**30 <= request.max_device_gib


def _without_bad(images: ImageSet, unread: Unread, share: float, training: bool) -> ImageSet:
    is_bad = np.isin(images.rows, list(unread))
    if not is_bad.any():
        return images
    faults = dict(unread[row] for row in images.rows[is_bad].tolist())
    positions, bad = replace_bad(is_bad, faults, share, training)
    return replace(images.subset(torch.from_numpy(positions)), bad=bad)


def _on_device(images: ImageSet, device: torch.device) -> ImageSet:
    if images.pixels is None:
        return images
    return replace(images, pixels=images.pixels.to(device), labels=images.labels.to(device))
