"""The Index of what a run trains on and holds out. A new run decides it once, and all later work reads it."""

import hashlib
import io
import json
import os
import zlib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import safetensors.numpy
import torch
from safetensors import SafetensorError, safe_open

from trainkit.data.arrow import ArrowImages, images_in, open_shards
from trainkit.data.columns import Reading
from trainkit.data.files import Files, measure
from trainkit.data.images import Encoded, Item, Items
from trainkit.data.named import read_published
from trainkit.data.roles import has_several
from trainkit.errors import UserError, say_once
from trainkit.launch.options import DataOptions
from trainkit.run.bad_images import ALWAYS_ALLOWED
from trainkit.run.datasets import HELD_OUT, hold_out
from trainkit.store.files import digest, with_tuples
from trainkit.store.fingerprints import (
    PIECE,
    SAMPLE,
    checked_positions,
    dataset_fingerprint,
    file_checksum,
    piece_size,
    spread,
)
from trainkit.store.record import INDEX, TrainingRecord


@dataclass(frozen=True)
class Index:
    """Each array has an entry for each image: those of the training split, then those of any evaluation split."""

    identity: str  # a published dataset's name, or else the fingerprint that the run began with
    classes: tuple[str, ...]  # empty for unlabelled images
    unseen_classes: tuple[str, ...]  # those that are reserved for few-shot evaluation
    first_split: int  # images in the training split
    names: np.ndarray  # as in Files.packed, of the splits that are files
    sizes: np.ndarray  # 0 where it is not known
    labels: np.ndarray
    checksums: np.ndarray  # 0 where it was not taken
    trained: np.ndarray  # false for what is evaluated on
    piece: int = PIECE
    groups: np.ndarray | None = None  # a number that copies and the rows of one group share
    sources: tuple[dict[str, Any], ...] = ()  # of each split: its Table's, with the `flag` that says where it lies
    rows: np.ndarray | None = None  # of its source, for the splits that are not files
    revision: str = ""  # changes whenever a file is touched, which a sample of checksums can miss
    marks: np.ndarray | None = None  # (images, 4), by which an image is known when it is saved again; see copies.py
    inherited: np.ndarray | None = None  # the marks of all that the model's parents were trained on
    seen_before: np.ndarray | None = None  # true for the images that are among those
    unrecorded_classes: tuple[str, ...] = ()  # of the parents that came without a record of their images

    @property
    def leaked(self) -> np.ndarray:
        """The evaluation images that a parent was trained on, or whose group is trained on."""
        seen = self.trained if self.seen_before is None else self.trained | self.seen_before
        return ~self.trained & with_their_groups(seen, self.groups)

    @property
    def seen(self) -> np.ndarray | None:
        """The marks of all that the model and its parents were trained on, if they are known."""
        if self.marks is None:
            return None
        return np.concatenate([self.marks[self.trained], *([] if self.inherited is None else [self.inherited])])

    @property
    def fingerprint(self) -> str:
        """Of the images' contents, order, labels and splits, and not of their names, place or times."""
        arrays = self.sizes, self.labels, self.checksums, self.trained
        return dataset_fingerprint(self.classes, self.unseen_classes, *arrays)

    @property
    def images_fingerprint(self) -> str:
        """The same, whichever images of the training split are held out."""
        return replace(self, trained=np.arange(len(self.labels)) < self.first_split).fingerprint

    @property
    def scored_fingerprint(self) -> str:
        """Of which images count in a score."""
        is_scored = ~(self.trained | self.leaked)
        return digest(self.images_fingerprint, hashlib.sha256(is_scored.data).hexdigest())


def with_their_groups(chosen: np.ndarray, groups: np.ndarray | None) -> np.ndarray:
    return chosen if groups is None else np.isin(groups, groups[chosen])


@dataclass(frozen=True)
class DataRequest:
    """All that loading a dataset depends on. The first fields are those of DataOptions."""

    data: str
    dataset_dir: str | None = None
    reading: Reading = field(default_factory=Reading)
    white_level: int | None = None
    max_device_gib: float = DataOptions.max_device_gib
    max_bad_share: float = DataOptions.max_bad_share
    asked_for_workers: bool = False
    bands: str | None = None
    unseen_data: bool = False
    index: Index | None = None  # on the main process: of the run that is resumed, or the model that is scored or tuned
    is_own: bool = False  # whether `data` is meant to be that run's
    resumes: bool = False
    model: str = ""  # the name of that model
    record: TrainingRecord = field(default_factory=TrainingRecord)  # what its folder says about its training

    def place(self, flag: str) -> str:
        """Where the split of this flag lies. Its path is looked for inside the data first."""
        path = getattr(self.reading, flag, None) or ""
        inside = os.path.join(os.path.expanduser(self.data), path)
        return inside if path and os.path.exists(inside) else path or self.data


def item_checksum(item: Item, piece: int = PIECE) -> int:
    """Of an image file's size and three pieces. 0 for a file that is gone, and negative for decoded pixels."""
    if isinstance(item, np.ndarray):
        return -1 - zlib.crc32(item.tobytes())
    try:
        with io.BytesIO(item.content) if isinstance(item, Encoded) else open(item, "rb") as file:
            return file_checksum(file, piece)
    except OSError:
        return 0


def checksums_of(splits: Sequence[Items], piece: int) -> np.ndarray:
    found = [np.zeros(len(items), np.int64) for items in splits]
    for checksums, items in zip(found, splits, strict=True):
        for index in checked_positions(len(items)):
            checksums[index] = item_checksum(items[index], piece)
    return np.concatenate(found)


def select(items: Any, rows: np.ndarray) -> Items:
    if isinstance(items, list):
        return [items[row] for row in rows]
    return items[rows] if isinstance(items, np.ndarray) else items.take(rows)


def measured(splits: Sequence[Items], sources: Sequence[dict[str, Any]]) -> tuple[np.ndarray, str]:
    """The images' sizes, and their revision."""
    found = []
    for items, source in zip(splits, sources, strict=True):
        if isinstance(items, ArrowImages):
            found.append((items.sizes(), digest(items.revision, source, hashlib.sha256(items.rows.data).hexdigest())))
        else:
            found.append(
                measure(items) if isinstance(items, Files) else (np.zeros(len(items), np.int64), digest(source))
            )
    return np.concatenate([sizes for sizes, _ in found]), digest([revision for _, revision in found])


def new_index(
    splits: Sequence[Items],
    sources: Sequence[dict[str, Any]],
    rows: np.ndarray,
    labels: np.ndarray,
    classes: Sequence[str],
    unseen: Sequence[str] = (),
    piece: int | None = None,
) -> Index:
    """Before any images are held out."""
    sizes, revision = measured(splits, sources)
    piece = piece or piece_size(len(labels))
    return Index(
        identity="",
        classes=tuple(classes),
        unseen_classes=tuple(unseen),
        first_split=len(splits[0]),
        names=np.frombuffer(b"".join(items.packed for items in splits if isinstance(items, Files)), np.uint8),
        sizes=sizes,
        labels=labels.astype(np.int64, copy=False),
        checksums=checksums_of(splits, piece),
        trained=np.arange(len(labels)) < len(splits[0]),
        piece=piece,
        sources=tuple(sources),
        rows=None if all(isinstance(items, Files) for items in splits) else rows,
        revision=revision,
    )


def with_held_out(index: Index, held: np.ndarray | None = None) -> Index:
    """Without an evaluation split, `held` are held out. By default they are a seeded tenth of each class."""
    if index.trained.all():
        if held is None:
            held = np.isin(np.arange(len(index.labels)), hold_out(torch.from_numpy(index.labels))[1])
        index = replace(index, trained=~held)
    return replace(index, identity=index.identity or index.fingerprint)


def hashed_tenth(index: Index, named: np.ndarray | None) -> np.ndarray:
    """The groups that a hash of their name, or else of their pixels, holds out. Other files play no part in that.

    A class that would have under half of its share gets those that come next, and each keeps a group for training.
    """
    assert index.marks is not None
    keys = index.marks[:, 0] | np.uint64(2**63)
    if named is not None:
        keys = np.where(named != "", pd.util.hash_array(named) >> np.uint64(1), keys)
    groups = np.arange(len(keys)) if index.groups is None else index.groups
    order = np.lexsort((keys, groups))
    firsts = order[np.diff(groups[order], prepend=-1) != 0]  # of each group, the image with the least key
    chances = pd.util.hash_array(keys[firsts]) / 2.0**64
    if index.seen_before is not None:
        chances[groups[index.seen_before]] = np.inf
    chances[index.marks[firsts, 0] == 0] = np.inf  # unreadable
    strata = 0 * firsts if has_several(index.classes) else index.labels[firsts]  # most combinations are rare
    ranks = pd.Series(chances).groupby(strata).rank(method="first").to_numpy()
    sizes = np.bincount(strata)[strata]
    is_wanted = (chances < HELD_OUT) | (ranks <= np.maximum(1, HELD_OUT / 2 * sizes))
    return (is_wanted & (ranks < sizes) & np.isfinite(chances))[groups]


def open_items(index: Index, request: DataRequest) -> list[Items]:
    """Each split's images, wherever the request says that they lie now. No folder is listed."""
    splits: list[Items] = []
    opened: dict[str, Any] = {}
    names = index.names.tobytes()
    for source, span in zip(index.sources, np.split(np.arange(len(index.labels)), [index.first_split]), strict=False):
        place = request.place(source["flag"])
        if source["kind"] == "files":
            files = Files(Path(place).expanduser(), names)
            splits.append(Files(files.root, names[: files.starts[len(span)]]))
            names = names[files.starts[len(span)] :]
            continue
        if (key := digest(source)) not in opened and source["kind"] == "named":
            table = read_published(
                os.path.join(place, source["file"]) if "file" in source else place, request.dataset_dir
            )
            opened[key] = table.items if table and table.source["name"] == source["name"] else []
        elif key not in opened:
            opened[key] = images_in(*open_shards(source, place, request.dataset_dir), source, place)
        if index.rows is None or index.rows[span].max() >= len(opened[key]):
            raise UserError(f"{place} is not the data that the run began with")
        splits.append(select(opened[key], index.rows[span]))
    return splits


@dataclass(frozen=True)
class Match:
    """A run's images, found again."""

    index: Index  # with today's sizes and checksums
    splits: list[Items]
    changed: list[int]  # positions whose size or bytes differ
    changed_share: float  # estimated from the checksums' sample

    def is_mostly_same(self, share: float) -> bool:
        few = len(self.changed) <= ALWAYS_ALLOWED and self.changed_share < 0.5
        return few or self.changed_share <= share


def find_again(kept: Index, request: DataRequest) -> Match | None:
    """None if most of the images are not where the Index has them. Their bytes are read only if one was touched."""
    try:
        splits = open_items(kept, request)
    except UserError:
        return None
    files = [items[at] for items in splits if isinstance(items, Files) for at in spread(len(items), SAMPLE)]
    if not splits or 2 * sum(map(os.path.exists, files)) < len(files):
        return None
    sizes, revision = measured(splits, kept.sources)
    if revision == kept.revision:
        return Match(kept, splits, [], 0.0)
    sizes = np.where(sizes != 0, sizes, kept.sizes)
    checksums = checksums_of(splits, kept.piece)
    compared = (checksums != 0) & (kept.checksums != 0)
    other_bytes = compared & (checksums != kept.checksums)
    other_size = (kept.sizes != 0) & (sizes != kept.sizes)
    share = max(other_bytes.sum() / max(1, compared.sum()), other_size.mean())
    index = replace(kept, sizes=sizes, checksums=np.where(checksums != 0, checksums, kept.checksums), revision=revision)
    return Match(index, splits, np.flatnonzero(other_bytes | other_size).tolist(), float(share))


def has_same_images(kept: Index, today: Index) -> bool:
    """In the same order and splits, under whatever names."""
    is_as_long = (kept.first_split, len(kept.labels), kept.piece) == (today.first_split, len(today.labels), today.piece)
    return (
        is_as_long
        and (kept.checksums == today.checksums).all()
        and ((kept.sizes == today.sizes) | (kept.sizes == 0)).all()
    )


def _seal(arrays: dict[str, np.ndarray], facts: str) -> str:
    value = zlib.crc32(facts.encode())
    for name in sorted(arrays):
        value = zlib.crc32(np.ascontiguousarray(arrays[name]).data, value)
    return str(value)


def index_bytes(index: Index) -> bytes:
    """The contents of its file."""
    arrays = {name: value for name, value in vars(index).items() if isinstance(value, np.ndarray)}
    facts = json.dumps({name: value for name, value in vars(index).items() if name not in arrays and value is not None})
    return safetensors.numpy.save(arrays, metadata={"facts": facts, "checksum": _seal(arrays, facts)})


def read_index(folder: Path) -> Index | None:
    """None if there is none, or a damaged one."""
    path = folder / INDEX
    if not path.exists():
        return None
    with suppress(OSError, ValueError, KeyError, TypeError, SafetensorError):
        arrays: dict[str, Any] = safetensors.numpy.load_file(path)
        with safe_open(path, "numpy") as file:
            metadata = file.metadata()
        if metadata["checksum"] == _seal(arrays, metadata["facts"]):
            return Index(**arrays, **with_tuples(json.loads(metadata["facts"])))
    say_once(f"warning: {path} is damaged, so the data must be as it was when the run began")
    return None


def trained_on(kept: Index, items: Items, positions: Iterable[int]) -> np.ndarray:
    """Which of `items` at `positions` have the checksum of an image that the run trained on."""
    checksums = set(kept.checksums[kept.trained].tolist()) - {0}
    found = np.zeros(len(items), bool)
    for index in positions:
        found[index] = item_checksum(items[index], kept.piece) in checksums
    return found
