"""Images as the scripts use them: one uint8 tensor on the device, or read from disk when they are too many."""

import os
import time
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from accelerate import Accelerator
from torch import Tensor

from trainkit.data.images import LEAST_DRAFT, BadImage, Framing, Item, Items, open_small, read_square
from trainkit.errors import UserError, say
from trainkit.launch.devices import to_device
from trainkit.launch.options import DataOptions
from trainkit.run.bad_images import Faults, Tally, replace_bad, stand_ins
from trainkit.run.batches import InOrder, leave_out_unreadable
from trainkit.seeds import generator
from trainkit.store.files import size_and_time
from trainkit.store.record import INDEX, TrainingRecord

CLOCK_SECONDS = 0.05  # by which a file's time may lag


class Batch(NamedTuple):
    """What a loop over an ImageSet gets."""

    images: Tensor  # (batch, 3, side, side) uint8, channels-last
    labels: Tensor  # (batch,)
    noise: Tensor  # (batch, 8): each example's own random numbers for this step; see Noise
    indices: Tensor  # (batch,) positions in the dataset


@dataclass(frozen=True)
class ImageSet:
    """One split of a dataset."""

    items: Items
    rows: np.ndarray  # which of the items belong to this dataset
    labels: Tensor
    framing: Framing
    pixels: Tensor | None = None  # (images, side, side, 3) uint8, unless the dataset is read from disk
    random_crop: bool = False  # the noise then places each square, as it is read
    bad: Tally = field(default_factory=Tally)  # the images that were replaced or left out
    groups: np.ndarray | None = None  # for each item, a number that its copies and its group share
    leaked: np.ndarray | None = None  # for each item, whether it is for evaluation, and yet the model has seen it
    readable: np.ndarray | None = None  # for each item, whether it is known to have been readable at `readable_at`
    readable_at: float = field(default_factory=time.time)
    skips_unreadable: bool = False  # an image that cannot be read is then black, with -1 among the batch's indices

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        """One (3, side, side) uint8 image, cropped in the centre, and its label: for a Dataset of your own to wrap."""
        position = torch.tensor([range(len(self))[index]])
        batch = self.take(position, torch.full((1, 8), 0.5))
        return batch.images[0], batch.labels[0]

    def on_cpu(self) -> "ImageSet":
        """For loader workers, which cannot reach a GPU."""
        return replace(self, labels=self.labels.cpu(), pixels=None if self.pixels is None else self.pixels.cpu())

    @property
    def streamed(self) -> bool:
        return self.pixels is None

    def take(self, indices: Tensor, noise: Tensor, faults: Faults | None = None) -> Batch:
        """`indices` and `noise` are on the CPU; the batch is wherever the pixels are.

        Given `faults`, an image that cannot be read is noted there, and another replaces it with its own label.
        """
        if self.pixels is not None:
            indices, noise = to_device((indices, noise), self.pixels.device)
            pixels = self.pixels.index_select(0, indices)
            return Batch(pixels.permute(0, 3, 1, 2), self.labels[indices], noise, indices)

        places = noise[:, :2].tolist() if self.random_crop else [[0.5, 0.5]] * len(indices)
        side = self.framing.side
        squares = np.empty((len(indices), side, side, 3), np.uint8)
        used = indices.tolist()
        for row, place in enumerate(places):
            used[row], squares[row] = self._read(used[row], place, faults)
        if self.skips_unreadable:
            indices = torch.tensor(used)
        return Batch(torch.from_numpy(squares).permute(0, 3, 1, 2), self.labels[used], noise, indices)

    def _read(self, index: int, place: list[float], faults: Faults | None) -> tuple[int, np.ndarray | int]:
        first = None
        for candidate in stand_ins(index, len(self)):
            try:
                return candidate, read_square(self.items[int(self.rows[candidate])], self.framing, *place)
            except BadImage as error:
                if self.skips_unreadable:
                    return -1, 0
                if faults is None:
                    raise
                first = first or error
                faults[first.name] = first.reason
        raise UserError(
            f"no image can be read ({first}). If their disk is gone, bring it back and run the same command"
        )

    def stamp(self, position: int) -> object:
        item = self.items[int(self.rows[position])]
        return size_and_time(item) if isinstance(item, str | Path) else "in a table"

    def fault(self, position: int) -> tuple[str, str] | None:
        row = int(self.rows[position])
        if self.readable is not None and self.readable[row] and _is_untouched(self.items[row], self.readable_at):
            return None
        try:
            open_small(self.items[row], LEAST_DRAFT, self.framing.white, self.framing.bands)
        except BadImage as error:
            return error.name, error.reason
        return None

    def subset(self, indices: Tensor) -> "ImageSet":
        pixels = None if self.pixels is None else self.pixels[indices]
        return replace(self, rows=self.rows[indices.numpy()], labels=self.labels[indices], pixels=pixels)

    def joined(self, other: "ImageSet") -> "ImageSet":
        """This dataset followed by another subset of the same items."""
        pixels = None if self.pixels is None or other.pixels is None else torch.cat([self.pixels, other.pixels])
        rows = np.concatenate([self.rows, other.rows])
        labels = torch.cat([self.labels, other.labels])
        return replace(self, rows=rows, labels=labels, pixels=pixels, bad=self.bad | other.bad)

    def sample(self, count: int) -> Tensor:
        """Up to `count` images, the same ones on every call and every process, on the CPU."""
        indices = torch.randperm(len(self), generator=generator("sample"))[:count]
        faults: Faults | None = {} if len(self) > 1 else None
        return self.take(indices, torch.full((len(indices), 8), 0.5), faults).images.cpu()


def _is_untouched(item: Item, since: float) -> bool:
    if not isinstance(item, str | Path):
        return True
    with suppress(OSError):
        return os.stat(item).st_ctime < since - CLOCK_SECONDS and os.access(item, os.R_OK)
    return False


@dataclass(frozen=True)
class ImageData:
    """A dataset, as `load_data` returns it."""

    train: ImageSet
    val: ImageSet
    classes: tuple[str, ...]  # empty for unlabelled images
    identity: str  # see Index
    revision: str
    held_out: bool = False  # whether `val` was cut from the training images
    unseen_classes: tuple[str, ...] = ()
    fingerprint: str = ""
    # Of the items of `val`, those that the model being scored has seen. None for a model with no record.
    trained: np.ndarray | None = None
    index: Any = None  # the Index
    undecided: str = ""  # why there are no labels, where more than one column could be the label

    def training_record(self, flip: bool | None) -> TrainingRecord:
        return TrainingRecord(
            data_fingerprint=self.fingerprint,
            data_identity=self.identity,
            classes=self.classes,
            preprocessing=self.train.framing._asdict(),
            flip=flip,
            images_fingerprint=self.index.images_fingerprint,
            scored_fingerprint=self.index.scored_fingerprint,
        )

    def bad_images(self) -> Tally:
        return self.train.bad | self.val.bad

    def files_for_run(self, folder: Path) -> dict[str, bytes]:
        """A run keeps the index that it began with, against which changes are measured, unless names have changed."""
        from trainkit.data.index import index_bytes, read_index  # pandas is slow to import

        kept = read_index(folder)
        if kept and np.array_equal(kept.names, self.index.names):
            return {}
        return {INDEX: index_bytes(self.index)}


def drop_unreadable(accelerator: Accelerator, options: DataOptions, images: ImageSet) -> ImageSet:
    """Return the images that can be read, for a pass that is no part of a run. Waits for all processes.

    Args:
        accelerator: the job's.
        options: for `--workers` and `--max-bad-share`.
        images: the result's `bad` names those of them that were dropped.
    """
    order = InOrder(images)
    list(leave_out_unreadable(accelerator, options, order))
    if not order.faults:
        return images
    return replace(
        images.subset(order.positions[: order.count]), bad=images.bad.reporting(order.faults, training=False)
    )


def read_part(images: ImageSet, indices: Tensor, max_bad_share: float) -> ImageSet:
    """After a pass over a dataset that `skips_unreadable`, with its batches' indices: the images that were read."""
    is_bad = (indices < 0).numpy()
    faults = dict(images.fault(at) or (f"number {at}", "a passing fault") for at in np.flatnonzero(is_bad).tolist())
    positions, bad = replace_bad(is_bad, faults, max_bad_share, training=False)
    return replace(images.subset(torch.from_numpy(positions)), bad=images.bad | bad, skips_unreadable=False)


def unseen_images(data: ImageData) -> ImageSet:
    """Return the evaluation split, or all of a dataset that has none, without any image that the model has seen.

    Args:
        data: loaded with the request of `start_evaluation`.
    """
    images = data.train.joined(data.val) if data.held_out else data.val
    if data.trained is None:
        say("warning: the model has no record of its training images, so none can be left out of this score")
    elif data.trained[images.rows].any():
        fresh = np.flatnonzero(~data.trained[images.rows])
        say(f"note: {len(images) - len(fresh):,} images are left out, as the model has seen them or their groups")
        images = images.subset(torch.from_numpy(fresh))
    if not len(images):
        raise UserError("--data has no image left to score: give images that the model was not trained on")
    return images
