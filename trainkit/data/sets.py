"""Images as the scripts use them: one uint8 tensor on the device, or read from disk when they are too many."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import IterableDataset, default_collate

from trainkit.data.bad_images import Faults, Tally, stand_ins
from trainkit.data.images import BadImage, Framing, Items, read_square
from trainkit.errors import UserError
from trainkit.launch.devices import forked_generators, seed_generators, to_device
from trainkit.seeds import derive_seed, generator

Collate = Callable[[list[Any]], Any]
HELD_OUT = 0.1  # of each class, when the data brings no validation split


class Batch(NamedTuple):
    images: Tensor  # (batch, 3, side, side) uint8, channels-last
    labels: Tensor  # (batch,)
    noise: Tensor  # (batch, 8): each example's own random numbers for this step; see Noise
    indices: Tensor  # (batch,) positions in the dataset


@dataclass(frozen=True)
class ImageSet:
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


def hold_out(labels: Tensor, groups: np.ndarray | None = None) -> tuple[Tensor, Tensor]:
    """Indices to keep and to hold out: a tenth of each class, and at least one image unless that is its last.

    Its seed is its own, so that runs with different `--seed` are scored on the same images. With `groups`, a
    number for each image, it holds out whole groups, each of which counts as one image of its first one's class.
    """
    if groups is not None:
        _, firsts, members = np.unique(groups, return_index=True, return_inverse=True)
        in_held = torch.from_numpy(np.isin(members, hold_out(labels[firsts])[1]))
        return (~in_held).nonzero()[:, 0], in_held.nonzero()[:, 0]
    order = torch.randperm(len(labels), generator=generator("hold out"))
    by_class = order[labels[order].argsort(stable=True)].split(labels.bincount().tolist())
    held = torch.zeros(len(labels), dtype=torch.bool)
    for each in by_class:
        if len(each) > 1:
            held[each[: max(1, round(HELD_OUT * len(each)))]] = True
    return (~held).nonzero()[:, 0], held.nonzero()[:, 0]


@dataclass(frozen=True)
class SeededDataset:
    """A user's own Dataset. Each example seeds the global generators, so transforms do not depend on who loads it."""

    dataset: Any
    collate_fn: Collate
    streamed = True

    def __len__(self) -> int:
        return len(self.dataset)

    def take(self, indices: Tensor, noise: Tensor) -> Any:
        items = []
        with forked_generators():
            for index, row in zip(indices.tolist(), noise.tolist(), strict=True):
                seed_generators(derive_seed("example", index, repr(row)), torch.device("cpu"))
                items.append(self.dataset[index])
            return self.collate_fn(items)


def as_examples(dataset: Any, collate_fn: Collate | None) -> Any:
    if hasattr(dataset, "streamed"):  # one of ours
        if collate_fn:
            raise UserError(f"{type(dataset).__name__} hands out whole batches, so it takes no collate_fn")
        return dataset
    if isinstance(dataset, IterableDataset) or not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        raise UserError(
            f"{type(dataset).__name__} is an IterableDataset, or cannot be indexed, so a run could not resume in the "
            "middle of it or share it out exactly: use a map-style Dataset, with __len__ and __getitem__"
        )
    return SeededDataset(dataset, collate_fn or default_collate)
