"""From `--data` to a training and an evaluation split, saying what was understood."""

from dataclasses import replace

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import broadcast_object_list
from PIL import Image
from torch import Tensor
from tqdm import tqdm

from trainkit.data.bad_images import replace_bad
from trainkit.data.batches import UNUSED_WORKERS
from trainkit.data.finding import DataRequest, Found, find_images, with_labels
from trainkit.data.images import BadImage, Centring, Framing, brightest_16_bit, read_square
from trainkit.data.leaks import describe_leaks
from trainkit.data.roster import files_of
from trainkit.data.sets import ImageData, ImageSet
from trainkit.data.sources import find_source
from trainkit.data.sources.label_kinds import has_several
from trainkit.data.sources.listing import READING_FLAGS, Items, Reading, Source, some
from trainkit.errors import UserError, rank, say, say_once
from trainkit.launch.options import DataOptions
from trainkit.store.cache import load_cached, try_to_cache
from trainkit.store.files import FORMAT_VERSION, cache_dir, digest

DARK = 2**14  # a 16-bit dataset whose values stay below this has 14 bits at most
Unread = dict[int, tuple[str, str]]  # by its position, the name and the fault of each image that cannot be read


def reading_of(options: DataOptions, purpose: str = "training") -> Reading:
    flags = {name: getattr(options, name) for name in READING_FLAGS}
    return Reading(**flags, purpose=purpose)  # type: ignore[arg-type]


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

    Images are resized by their shorter side and cropped in the centre. With `crop_zoom` they are resized to that many
    times `side` and training images are cropped at random, which needs the whole image, so they are read from disk.
    With `pad` they are fitted into the square on white, and with `stretch` they fill it. `labelled` demands two classes
    or more, and `training` an image to evaluate on. With `few_shot`, the evaluation splits may have their own classes.
    `several_labels` accepts classes that are lists of labels.
    """
    purpose = "training" if training else "scoring"
    if few_shot:
        purpose = "few-shot"
    request = replace(request, reading=replace(request.reading, purpose=purpose))  # type: ignore[arg-type]
    found = _find_once(accelerator, request)
    with accelerator.local_main_process_first():
        source = found.source or find_source(request.data, request.dataset_dir, found.reading)
    if found.outline and not found.source:  # a resumed run's labels and split may not be today's
        labels = np.concatenate([listing.labels for listing in found.outline.listings])
        source = with_labels(source, found.outline.classes, labels)
        source = replace(source, identity=found.outline.identity, doubts=found.outline.doubts)
    if source.doubts and (labelled or few_shot):
        raise UserError(source.doubts[0])
    if has_several(source.classes) and (labelled or few_shot) and not several_labels:
        raise UserError(
            f"--data {request.data} has several labels for an image, which only finetune_classifier.py trains: use "
            "that, or give --label-kind classes"
        )
    describe(source, request.white_level)
    describe_leaks(source, found.groups, found.leaked)
    if labelled and len(source.classes) < 2:
        raise UserError(
            f"--data {request.data} has {len(source.classes)} classes, and this needs at least two: "
            "give each class a folder, or name the labels with --label-table or --label-column"
        )
    if source.val is None and training:
        if not found.held.any():
            raise UserError(f"--data {request.data} has too few images to hold any out: add some, or a val folder")
        say(f"note: there is no validation split, so {found.held.sum():,} images are held out, a tenth of each class")

    framing = Framing(side, crop_zoom or 1.0, resample, pad, request.white_level, stretch, centring)
    gib = sum(len(listing.items) for listing in source.listings) * side * side * 3 / 2**30
    resident = crop_zoom is None and gib <= request.max_device_gib
    if resident and request.asked_for_workers:
        say_once(UNUSED_WORKERS)
    with accelerator.local_main_process_first():  # the others then find the cache
        splits = [_split(source, split, framing, found.content, resident) for split in range(len(source.listings))]
    train, train_faults = splits[0]
    val, val_faults = splits[-1]
    if found.groups is not None and found.leaked is not None:
        train = replace(train, groups=found.groups[: len(train)], leaked=found.leaked[: len(train)])
        val = replace(val, groups=found.groups[-len(val) :], leaked=found.leaked[-len(val) :])
    if source.val is None:
        held = torch.from_numpy(found.held)
        val = train.subset(held.nonzero()[:, 0])
        train = train.subset((~held).nonzero()[:, 0])

    train = _without_bad(train, train_faults, request.max_bad_share, training)
    val = _without_bad(val, val_faults, request.max_bad_share, training=False)
    say(
        f"data: {request.data}, {len(train):,} training and {len(val):,} evaluation images of {side}x{side}, "
        f"{len(source.classes)} classes, {'held on the device' if resident else 'read from disk'}"
    )
    return ImageData(
        train=replace(_on_device(train, accelerator.device), random_crop=crop_zoom is not None),
        val=_on_device(val, accelerator.device),
        classes=source.classes,
        identity=source.identity,
        revision=source.revision,
        held_out=source.val is None,
        unseen_classes=source.unseen_classes,
        fingerprint=found.content,
        trained=found.trained,
        manifest=found.manifest,
        doubts=source.doubts,
    )


def _find_once(accelerator: Accelerator, request: DataRequest) -> Found:
    """A folder is listed by one process. Anything else is downloaded or converted by one on each machine."""
    shared = None
    if accelerator.is_main_process:
        found = find_images(request)
        is_small = found.source is not None and files_of(found.source) is not None
        shared = replace(found, manifest=None)
        if found.source and not is_small:
            train, *val = (replace(listing, items=(), groups=None) for listing in found.source.listings)
            outline = replace(found.source, train=train, val=next(iter(val), None))
            shared = replace(shared, source=None, outline=outline)
    shared = broadcast_object_list([shared])[0]
    return found if accelerator.is_main_process else shared


def describe(source: Source, white_level: int | None) -> None:
    """Say where the splits and the labels came from, and what was left out."""
    if rank() != 0:
        return
    for role, listing in zip(("training", "evaluation"), source.listings, strict=False):
        say(f"{role} split: {len(listing.items):,} images from {listing.origin}")
    if source.classes:
        say(f"{'combinations of labels' if has_several(source.classes) else 'classes'}: {some(source.classes, 10)}")
    for remark in [*source.remarks, *(f"warning: {doubt}" for doubt in source.doubts)]:
        say(remark)

    items = source.train.items
    spread = range(0, len(items), len(items) // 64 + 1)
    peaks = [peak for index in spread if (peak := brightest_16_bit(items[index])) is not None]
    if peaks and white_level is None and max(peaks) < DARK:
        white = 2 ** max(8, max(peaks).bit_length()) - 1
        say(
            f"warning: the 16-bit images use little of their range (a sample reaches {max(peaks):,} of 65,535), "
            f"and come out dark: give the value of white, as in --white-level {white}, or 65535 to keep them so"
        )
    elif peaks and white_level and max(peaks) > white_level:
        say(f"warning: the 16-bit images reach {max(peaks):,}, which --white-level {white_level} clips")


def _split(source: Source, split: int, framing: Framing, content: str, decoded: bool) -> tuple[ImageSet, Unread]:
    listing = source.listings[split]
    images = ImageSet(listing.items, np.arange(len(listing.items)), torch.tensor(listing.labels).long(), framing)
    if not decoded:
        return images, {}
    key = digest(FORMAT_VERSION, source.revision, content, split, framing.key)
    pixels, unread = _decode(listing.items, framing, key)
    return replace(images, pixels=pixels), unread


def _decode(items: Items, framing: Framing, key: str) -> tuple[Tensor, Unread]:
    shape = (len(items), framing.side, framing.side, 3)
    if isinstance(items, np.ndarray) and items.shape == shape:
        return torch.from_numpy(np.ascontiguousarray(items)), {}
    path = cache_dir() / "decoded" / f"{key}.npy"
    cached = load_cached(path, shape)
    if cached:
        pixels = np.load(path)
        wanted = cached.notes.get("bad", [])  # tried again, as a fault may pass
    else:
        pixels = np.zeros(shape, np.uint8)
        wanted = range(len(items))

    faults = {}
    for index in tqdm(wanted, "decoding", leave=False, disable=rank() != 0 or None):
        try:
            pixels[index] = read_square(items[index], framing)
        except BadImage as error:
            faults[index] = error.name, error.reason
    if not cached:
        try_to_cache(path, pixels, {"bad": list(faults)})
    return torch.from_numpy(pixels), faults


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
