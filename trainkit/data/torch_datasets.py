"""A user's own map-style `torch.utils.data.Dataset`, as a dataset that hands out whole batches."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import IterableDataset, default_collate

from trainkit.errors import UserError
from trainkit.launch.devices import forked_generators, seed_generators
from trainkit.seeds import derive_seed

Collate = Callable[[list[Any]], Any]


@dataclass(frozen=True)
class SeededDataset:
    """The global generators are seeded for each example, so random transforms do not depend on who loads it."""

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
