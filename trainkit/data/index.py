"""The Index of what a run trains on and holds out. A new run decides it once, and all later work reads it."""

import hashlib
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
from trainkit.data.combinations import has_several
from trainkit.data.files import Files, measure, sizes_and_times
from trainkit.data.images import Encoded, Item, Items
from trainkit.data.named import read_published
from trainkit.errors import UserError, say_once
from trainkit.launch.options import DataOptions
from trainkit.run.bad_images import ALWAYS_ALLOWED
from trainkit.run.datasets import HELD_OUT, hold_out
from trainkit.store.cache import load_cached, try_to_cache
from trainkit.store.files import cache_dir, digest, with_tuples
from trainkit.store.fingerprints import (
    PIECE,
    SAMPLE,
    checksums_of_bytes,
    checksums_of_file,
    dataset_fingerprint,
    in_sample,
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
    checksums: np.ndarray  # of pieces of some files, and 0 for the others; see store/fingerprints.py
    trained: np.ndarray  # false for what is evaluated on
    piece: int = PIECE
    groups: np.ndarray | None = None  # a number that copies and the rows of one group share
    sources: tuple[dict[str, Any], ...] = ()  # of each split: its Table's, with the `flag` that says where it lies
    rows: np.ndarray | None = None  # of its source, for the splits that are not files
    revision: str = ""  # changes whenever a file is touched
    marks: np.ndarray | None = None  # (images, 4), by which an image is known when it is saved again; see copies.py
    inherited: np.ndarray | None = None  # the marks of all that the model's parents were trained on
    seen_before: np.ndarray | None = None  # true for the images that are among those
    unrecorded_classes: tuple[str, ...] = ()  # of the parents that came without a record of their images
    whole_checksums: np.ndarray | None = None  # of every byte of every file; None in a run from before 0.4.0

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
        return dataset_fingerprint(self.classes, self.unseen_classes, *arrays, self.whole_checksums)

    @property
    def images_fingerprint(self) -> str:
        """The same, whichever images of the training split are held out."""
        return replace(self, trained=np.arange(len(self.labels)) < self.first_split).fingerprint

    @property
    def scored_fingerprint(self) -> str:
        """Of which images count in a score. It tells splits of one dataset apart, so the sample is enough."""
        is_scored = ~(self.trained | self.leaked)
        return digest(self.images_fingerprint[:16], hashlib.sha256(is_scored.data).hexdigest())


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


def checksums_of_item(item: Item, piece: int) -> tuple[int, int]:
    """Of three pieces of an image's file, and of all of it. 0 for a file that is gone, and negative for pixels."""
    if isinstance(item, np.ndarray):
        checksum = -1 - zlib.crc32(item.tobytes())
        return checksum, checksum
    if isinstance(item, Encoded):
        return checksums_of_bytes(item.content, piece)
    try:
        return checksums_of_file(item, piece)
    except OSError:  # decoding counts it as a bad image
        return 0, 0


def sampled_checksums(splits: Sequence[Items], piece: int) -> np.ndarray:
    """`Index.checksums`, without reading the other files."""
    found = [np.zeros(len(items), np.int64) for items in splits]
    for checksums, items in zip(found, splits, strict=True):
        for row in np.flatnonzero(in_sample(len(items))).tolist():
            checksums[row] = checksums_of_item(items[row], piece)[0]
    return np.concatenate(found)


def with_checksums(index: Index, checksums: np.ndarray) -> Index:
    """`checksums` is (images, 2), as `checksums_of_item` gives them."""
    is_sampled = in_sample(index.first_split, len(index.labels) - index.first_split)
    return replace(index, checksums=checksums[:, 0] * is_sampled, whole_checksums=checksums[:, 1].copy())


def read_like(kept: Index, today: Index, splits: Sequence[Items]) -> Index:
    """`today`, with the checksums that `kept` can be compared with. They are cached until a file is touched."""
    today = replace(today, piece=kept.piece)
    if kept.whole_checksums is None:
        return replace(today, checksums=sampled_checksums(splits, kept.piece), whole_checksums=None)
    path = cache_dir() / "checksums" / f"{digest(today.revision, kept.piece)}.npy"
    if cached := load_cached(path, (len(today.labels), 2)):
        return with_checksums(today, np.array(cached.array))
    checksums = np.array([checksums_of_item(items[row], kept.piece) for items in splits for row in range(len(items))])
    if checksums.all():
        try_to_cache(path, checksums, {})
    return with_checksums(today, checksums)


def select(items: Any, rows: np.ndarray) -> Items:
    if isinstance(items, list):
        return [items[row] for row in rows]
    return items[rows] if isinstance(items, np.ndarray) else items.take(rows)


def measured(splits: Sequence[Items], sources: Sequence[dict[str, Any]]) -> tuple[np.ndarray, str]:
    """The images' sizes, and their revision."""
    found = [_measure_split(items, source) for items, source in zip(splits, sources, strict=True)]
    return np.concatenate([sizes for sizes, _ in found]), digest([revision for _, revision in found])


def _measure_split(items: Items, source: dict[str, Any]) -> tuple[np.ndarray, str]:
    if isinstance(items, Files):
        return measure(items)
    if isinstance(items, ArrowImages):
        sizes = items.sizes()
        revision = digest(items.revision, source, hashlib.sha256(items.rows.data).hexdigest())
        if len(paths := np.flatnonzero(sizes == 0)):  # the table holds paths, whose files change without it
            facts = sizes_and_times(str(items[row]) for row in paths.tolist())
            revision = digest(revision, hashlib.sha256(facts.data).hexdigest())
        return sizes, revision
    revision = digest(source, len(items))
    if isinstance(items, np.ndarray):
        revision = digest(revision, zlib.crc32(np.ascontiguousarray(items).data))
    return np.zeros(len(items), np.int64), revision


def new_index(
    splits: Sequence[Items],
    sources: Sequence[dict[str, Any]],
    rows: np.ndarray,
    labels: np.ndarray,
    classes: Sequence[str],
    unseen: Sequence[str] = (),
) -> Index:
    """Before any file is read, or any image is held out."""
    sizes, revision = measured(splits, sources)
    return Index(
        identity="",
        classes=tuple(classes),
        unseen_classes=tuple(unseen),
        first_split=len(splits[0]),
        names=np.frombuffer(b"".join(items.packed for items in splits if isinstance(items, Files)), np.uint8),
        sizes=sizes,
        labels=labels.astype(np.int64, copy=False),
        checksums=np.zeros(len(labels), np.int64),
        trained=np.arange(len(labels)) < len(splits[0]),
        piece=piece_size(len(labels)),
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
            archive = os.path.join(place, source["file"]) if "file" in source else place
            table = read_published(archive, request.dataset_dir)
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
    changed_share: float  # for a run from before 0.4.0, estimated from a sample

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
    today = read_like(kept, replace(kept, revision=revision), splits)

    # A file that has gone keeps what the run knew of it, and counts as a bad image.
    index = replace(today, sizes=np.where(sizes != 0, sizes, kept.sizes))
    for name in ("checksums", "whole_checksums"):
        if (checksums := getattr(today, name)) is not None:
            index = replace(index, **{name: np.where(checksums != 0, checksums, getattr(kept, name))})

    compared = (_best_checksums(today) != 0) & (_best_checksums(kept) != 0)
    other_bytes = compared & (_best_checksums(today) != _best_checksums(kept))
    other_size = (kept.sizes != 0) & (index.sizes != kept.sizes)
    share = max(other_bytes.sum() / max(1, compared.sum()), other_size.mean())
    return Match(index, splits, np.flatnonzero(other_bytes | other_size).tolist(), float(share))


def _best_checksums(index: Index) -> np.ndarray:
    return index.checksums if index.whole_checksums is None else index.whole_checksums


def has_same_images(kept: Index, today: Index, splits: Sequence[Items]) -> bool:
    """In the same order and splits, under whatever names. `splits` are today's."""
    if (kept.first_split, len(kept.labels)) != (today.first_split, len(today.labels)):
        return False
    if not ((kept.sizes == today.sizes) | (kept.sizes == 0)).all():
        return False
    if today.whole_checksums is None or today.piece != kept.piece:
        today = read_like(kept, today, splits)
    if kept.whole_checksums is None:
        return np.array_equal(kept.checksums, today.checksums)
    return np.array_equal(kept.whole_checksums, _best_checksums(today))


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
        found[index] = checksums_of_item(items[index], kept.piece)[0] in checksums
    return found
