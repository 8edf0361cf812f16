"""From `--data` to datasets of square images, which are held on the device or read from disk."""

import os
import re
import time
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import broadcast_object_list
from PIL import Image

from trainkit.data.advice import Outcome, with_advice
from trainkit.data.arrow import table_files
from trainkit.data.columns import NONE, Reading, Undecided
from trainkit.data.copies import look_on_all
from trainkit.data.decoding import Unread, decode, decoded_path
from trainkit.data.files import Files, list_folder
from trainkit.data.images import Centring, Framing, Items, check_depth
from trainkit.data.index import DataRequest, Index, open_items, select
from trainkit.data.indexing import Found, LabelUse, check_split, describe_split, divided, find_images, fits_device
from trainkit.data.pairs import check_pairs
from trainkit.data.roles import Purpose, chosen_rows
from trainkit.data.sets import ImageData, ImageSet
from trainkit.data.sources import read_table
from trainkit.errors import UserError, say, say_once
from trainkit.launch.timeouts import long_timeout
from trainkit.run.bad_images import replace_bad
from trainkit.run.batches import UNUSED_WORKERS
from trainkit.store.fingerprints import spread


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
    labels_if_any: bool = False,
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
        labels_if_any: accept data without labels, but stop if more than one column could be the label.
    """
    purpose: Purpose = "training" if training else "scoring"
    if few_shot:
        purpose = "few-shot"
    labels: LabelUse = "if any" if labels_if_any else "none"
    if labelled or few_shot:
        labels = "classes or several" if several_labels else "classes"
    framing = Framing(side, crop_zoom or 1.0, resample, pad, request.white_level, stretch, centring, request.bands)

    began = time.time()
    found = _find_on_all(accelerator, request, purpose, labels, None if crop_zoom else framing)
    index = found.index
    if training and accelerator.is_main_process:  # only it knows whether the run resumes
        check_split(index, request)
    held_out = len(found.splits) == 1
    leaked = index.leaked
    if not training and (found.trained is not None or (index.trained | leaked).all()):
        leaked = np.zeros_like(leaked)  # no model is trained on this split, or the scored one has its own record
    if training:
        describe_split(index)

    resident = crop_zoom is None and fits_device(index, request, side)
    if resident and request.asked_for_workers:
        say_once(UNUSED_WORKERS)
    splits = []
    for number, items in enumerate(found.splits):
        path = decoded_path(index.revision, number, items, framing)
        pixels, unread = decode(accelerator, items, framing, path) if resident else (None, {})
        splits.append((replace(_split(found, leaked, number, framing), pixels=pixels, readable_at=began), unread))
    train, train_faults = splits[0]
    val, val_faults = splits[-1]
    if held_out:
        val = train.subset(torch.from_numpy(np.flatnonzero(~index.trained)))
        train = train.subset(torch.from_numpy(np.flatnonzero(index.trained)))
    if training and not labelled and leaked.any():  # a classifier scores those too, under another name
        val = val.subset(torch.from_numpy(np.flatnonzero(~leaked[len(leaked) - len(val.items) :][val.rows])))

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


def _find_on_all(
    accelerator: Accelerator, request: DataRequest, purpose: Purpose, labels: LabelUse, framing: Framing | None
) -> Found:
    """The main process decides. `framing` is that in which the images will be decoded, if they fit the device."""
    is_main = accelerator.is_main_process

    def shared(found: Found | None) -> Found:
        return broadcast_object_list([found and replace(found, splits=[], named_groups=None, versions=None)])[0]

    def opened(index: Index) -> list[Items]:
        with accelerator.local_main_process_first():  # one process on each machine downloads or converts
            return found.splits if found else open_items(index, request)

    found = find_images(request, purpose, labels) if is_main else None
    listed = shared(found)
    splits = opened(listed.index)
    if not listed.is_settled:
        if framing and not fits_device(listed.index, request, framing.side):
            framing = None
        survey = look_on_all(accelerator, splits, listed.index.revision, request.bands, framing)
        found = divided(found, request, purpose, survey) if found and survey else None
        listed = shared(found)
    return replace(listed, splits=splits)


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
    where_flag: str = "--where",
) -> ImageSet:
    """Return images to predict on, which are read from disk as they are needed. The `items` of files are their paths.

    Args:
        path: an image file, or a folder of images or of tables. All its splits are used.
        side: as in `load_data`, as are `resample`, `stretch` and `centring`.
        white: the value of white in 16-bit images.
        bands: a TIFF's red, green and blue bands, as in `--bands`.
        where: the script's `--where`, if it has that option. Masks among the images then stop the job.
        where_flag: that option's flag, for messages.
    """
    place = Path(path).expanduser()
    if not place.exists():
        raise UserError(f"{path}: no such file or folder")
    items: Items = [place]
    if place.is_dir() or table_files([place]):
        items = _items_in(place, where, where_flag)
    if where is not None:
        check_depth([items[at] for at in spread(len(items), 64)], white, bands)
    framing = Framing(side, resample=resample, white=white, stretch=stretch, centring=centring, bands=bands)
    return ImageSet(items, np.arange(len(items)), torch.zeros(len(items), dtype=torch.long), framing)


def _items_in(place: Path, where: list[str] | None, flag: str) -> Items:
    lister = cache(list_folder)

    def choose(reading: Reading) -> tuple[Items, np.ndarray]:
        # A label file is read only for a column that the paths do not give.
        of_paths = all(
            re.match(r"(split|folder\d+|prefix|suffix|extension)\s*!?=", each) for each in reading.where or ()
        )
        reading = replace(reading, label_table=NONE if of_paths else None)
        table = read_table(os.path.join(os.curdir, place), None, reading, lister)
        table, accepted = chosen_rows(table, reading, flag)
        if where is not None:
            check_pairs(table, accepted, set(), flag)
        return table.items, table.frame.index.to_numpy()

    def attempt(reading: Reading) -> Outcome:
        items, rows = choose(reading)
        return Outcome(f"{len(rows):,} images, such as {Path(str(items[rows[0]])).name}", rows.tobytes())

    try:
        items = select(*choose(Reading(where=where)))
    except Undecided as stop:
        stop.choices = tuple(choice for choice in stop.choices if choice.startswith(flag))
        raise with_advice(stop, Reading(where=where), attempt, flag) from None
    return list(map(Path, items)) if isinstance(items, Files) else items


def _split(found: Found, leaked: np.ndarray, number: int, framing: Framing) -> ImageSet:
    index = found.index
    items = found.splits[number]
    span = slice(index.first_split, None) if number else slice(index.first_split)
    groups, readable = (None if each is None else each[span] for each in (index.groups, found.readable))
    images = ImageSet(items, np.arange(len(items)), torch.tensor(index.labels[span]), framing)
    return replace(images, groups=groups, leaked=leaked[span], readable=readable)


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
