"""Images as the scripts use them: one uint8 tensor on the device, or read from disk when they are too many."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from accelerate import Accelerator
from torch import Tensor

from trainkit.data.images import LEAST_DRAFT, BadImage, Framing, Items, open_small, read_square
from trainkit.data.index import index_bytes, read_index
from trainkit.errors import UserError
from trainkit.launch.devices import to_device
from trainkit.launch.options import DataOptions
from trainkit.run.bad_images import Faults, Tally, stand_ins
from trainkit.run.batches import InOrder, leave_out_unreadable
from trainkit.seeds import generator
from trainkit.store.files import size_and_time
from trainkit.store.record import INDEX, TrainingRecord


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
        found = [self._read(index, place, faults) for index, place in zip(indices.tolist(), places, strict=True)]
        used = [index for index, _ in found]
        pixels = torch.from_numpy(np.stack([square for _, square in found]))
        return Batch(pixels.permute(0, 3, 1, 2), self.labels[used], noise, indices)

    def _read(self, index: int, place: list[float], faults: Faults | None) -> tuple[int, np.ndarray]:
        first = None
        for candidate in stand_ins(index, len(self)):
            try:
                return candidate, read_square(self.items[int(self.rows[candidate])], self.framing, *place)
            except BadImage as error:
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
        try:
            open_small(self.items[int(self.rows[position])], LEAST_DRAFT, self.framing.white, self.framing.bands)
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
    if order.positions is None:
        return images
    return replace(images.subset(order.positions), bad=images.bad.reporting(order.faults, training=False))
