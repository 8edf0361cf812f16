"""What a script needs to train on a Dataset of its own."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import IterableDataset, default_collate

from trainkit.errors import UserError
from trainkit.launch.devices import forked_generators, seed_generators
from trainkit.seeds import derive_seed, generator
from trainkit.store.cache import load_cached, try_to_cache
from trainkit.store.files import cache_dir, digest, size_and_time
from trainkit.store.fingerprints import checksums_of_file, dataset_fingerprint, in_sample, piece_size

Collate = Callable[[list[Any]], Any]
HELD_OUT = 0.1  # of each class, when the data brings no validation split


def files_fingerprint(files: Sequence[str | Path]) -> str:
    """Return the fingerprint of a dataset of your own, for `claim_run`. Names, places and times play no part in it.

    It covers every byte. The files are read again only when the size or the time of one has changed.

    Args:
        files: its files, in the order in which it reads them.
    """
    facts = [(os.path.abspath(file), size_and_time(file)) for file in files]
    path = cache_dir() / "checksums" / f"{digest(facts)}.npy"
    if cached := load_cached(path, (len(files), 2)):
        checksums = np.array(cached.array)
    else:
        checksums = np.zeros((len(files), 2), np.int64)
        for position, file in enumerate(files):
            with suppress(OSError):  # the Dataset reports a file that is missing
                checksums[position] = checksums_of_file(file, piece_size(len(files)))
        if checksums.all():
            try_to_cache(path, checksums, {})

    # It is that of as many unlabelled images of unknown size, of which a tenth is held out.
    zeros = np.zeros(len(files), np.int64)
    _, held = hold_out(torch.from_numpy(zeros))
    is_trained = ~np.isin(np.arange(len(files)), held)
    sampled = checksums[:, 0] * in_sample(len(files))
    return dataset_fingerprint((), (), zeros, zeros, sampled, is_trained, checksums[:, 1].copy())


def hold_out(labels: Tensor, groups: np.ndarray | None = None) -> tuple[Tensor, Tensor]:
    """Return the indices to keep and to hold out: a tenth of each class, and at least one unless that is its last.

    It has a seed of its own, so that runs with different `--seed` are scored on the same examples.

    Args:
        labels: each example's class, or zeros.
        groups: a number for each example. A group stays whole, and counts as one example of its first one's class.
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
    """A dataset that hands out whole batches, as ours do."""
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
