"""The manifest of what a run trains on and holds out, and the one fingerprint of a dataset, which digests it."""

import hashlib
import io
import json
import os
import zlib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import torch
from safetensors import SafetensorError, safe_open

from trainkit.data.images import Encoded, Item
from trainkit.data.sets import hold_out
from trainkit.data.sources.label_kinds import has_several
from trainkit.data.sources.listing import Items, Listing, Source
from trainkit.data.sources.scan import Files, sample_of
from trainkit.errors import blame, say_once
from trainkit.store.files import digest, replacing, with_tuples

ROSTER = "roster.safetensors"  # in the run folder
FEW = 2**14  # a split of up to this many images has every one's checksum, and a larger one a sample's
PIECE = 2**14  # bytes read from the start, the middle and the end of a file, at least
PIECES = 2**28  # bytes that the images share for each of the three, so that those of a small dataset are read whole


@dataclass(frozen=True)
class Roster:
    """Each array has an entry for each image: those of the training split, then those of any evaluation split."""

    identity: str
    classes: tuple[str, ...]
    unseen_classes: tuple[str, ...]
    first_split: int  # images in the training split
    names: np.ndarray  # as in Files.packed; empty unless the images are files
    sizes: np.ndarray  # 0 where it is not known
    labels: np.ndarray
    checksums: np.ndarray  # 0 where it was not taken
    trained: np.ndarray  # false for what is evaluated on
    piece: int = PIECE
    groups: np.ndarray | None = None  # see leaks.py

    @property
    def leaked(self) -> np.ndarray | None:
        """The evaluation images whose group is trained on."""
        return None if self.groups is None else ~self.trained & np.isin(self.groups, self.groups[self.trained])

    @property
    def fingerprint(self) -> str:
        """Of the images' contents, order, labels and splits, and not of their names, place or times."""
        arrays = self.sizes, self.labels, self.checksums, self.trained
        return digest(self.classes, self.unseen_classes, [hashlib.sha256(each.data).hexdigest() for each in arrays])


def item_checksum(item: Item, piece: int = PIECE) -> int:
    """Of an image file's size and three pieces. 0 for a file that is gone, and negative for decoded pixels."""
    if isinstance(item, np.ndarray):
        return -1 - zlib.crc32(item.tobytes())
    try:
        with io.BytesIO(item.content) if isinstance(item, Encoded) else open(item, "rb") as file:
            size = file.seek(0, os.SEEK_END)
            hashed = hashlib.blake2b(str(size).encode(), digest_size=7)
            for start in range(0, size, piece) if size <= 3 * piece else (0, size // 2, size - piece):
                file.seek(start)
                hashed.update(file.read(piece))
    except OSError:
        return 0
    return int.from_bytes(hashed.digest()) + 1


def checksums_of(splits: Sequence[Items], piece: int) -> np.ndarray:
    found = [np.zeros(len(items), np.int64) for items in splits]
    for checksums, items in zip(found, splits, strict=True):
        for index in range(len(items)) if len(items) <= FEW else sample_of(len(items)).tolist():
            checksums[index] = item_checksum(items[index], piece)
    return np.concatenate(found)


def files_of(source: Source) -> Files | None:
    """All its images as one list, if they are files. Those of another folder are named from the training split's."""
    lists = [listing.items for listing in source.listings if isinstance(listing.items, Files)]
    if len(lists) < len(source.listings):
        return None
    sizes = np.concatenate([files.sizes for files in lists])
    packed = lists[0].packed
    for files in lists[1:]:
        if files.root == lists[0].root:
            packed += files.packed
        else:
            prefix = os.fsencode(os.path.relpath(files.root.resolve(), lists[0].root.resolve()))
            packed += b"".join(prefix + b"/" + name + b"\0" for name in files.relative())
    return Files(lists[0].root, packed, sizes)


def grouped_identity(source: Source) -> str:
    """So that a run whose manifest is lost is never given the split that ignores its groups."""
    return digest(source.identity, "grouped")


def roster_of(source: Source, piece: int | None = None, groups: np.ndarray | None = None) -> Roster:
    splits = [listing.items for listing in source.listings]
    labels = np.concatenate([listing.labels for listing in source.listings]).astype(np.int64)
    trained = np.arange(len(labels)) < len(source.train.items)
    if source.val is None:
        strata = torch.from_numpy(0 * labels if has_several(source.classes) else labels)  # most combinations are rare
        held = hold_out(strata, groups)[1]
        trained[(held if len(held) else hold_out(strata)[1]).numpy()] = False
    files = files_of(source)
    piece = piece or max(PIECE, PIECES // len(labels))
    return Roster(
        identity=source.identity if groups is None or source.val else grouped_identity(source),
        classes=source.classes,
        unseen_classes=source.unseen_classes,
        first_split=len(source.train.items),
        names=np.frombuffer(files.packed if files else b"", np.uint8),
        sizes=np.concatenate([getattr(items, "sizes", np.zeros(len(items), np.int64)) for items in splits]),
        labels=labels,
        checksums=checksums_of(splits, piece),
        trained=trained,
        piece=piece,
        groups=groups,
    )


def _seal(arrays: dict[str, np.ndarray], facts: str) -> str:
    value = zlib.crc32(facts.encode())
    for name in sorted(arrays):
        value = zlib.crc32(np.ascontiguousarray(arrays[name]).data, value)
    return str(value)


def save_roster(roster: Roster, folder: Path) -> None:
    arrays = {name: value for name, value in vars(roster).items() if isinstance(value, np.ndarray)}
    facts = json.dumps(
        {name: value for name, value in vars(roster).items() if name not in arrays and value is not None}
    )
    with replacing(folder / ROSTER) as draft, blame(f"cannot write {folder / ROSTER}", SafetensorError):
        safetensors.numpy.save_file(arrays, draft, metadata={"facts": facts, "checksum": _seal(arrays, facts)})


def read_roster(folder: Path) -> Roster | None:
    """None for a run of format 1, which has none, and for a damaged one."""
    path = folder / ROSTER
    if not path.exists():
        return None
    with suppress(OSError, ValueError, KeyError, TypeError, SafetensorError):
        arrays: dict[str, Any] = safetensors.numpy.load_file(path)
        with safe_open(path, "numpy") as file:
            metadata = file.metadata()
        if metadata["checksum"] == _seal(arrays, metadata["facts"]):
            return Roster(**arrays, **with_tuples(json.loads(metadata["facts"])))
    say_once(f"warning: {path} is damaged, so the data must be as it was when the run began")
    return None


def trained_on(kept: Roster, items: Items, positions: Iterable[int] | None = None) -> np.ndarray | None:
    """Which of `items`, or of those at `positions`, the run trained on. None if its manifest cannot tell.

    An image is known by its bytes, or, where the run took no checksum of its file, by that file's name and size.
    """
    unsampled = kept.trained & (kept.checksums <= 0)
    by_name = unsampled.any() and len(kept.names) and isinstance(items, Files)
    if unsampled.any() and not by_name and positions is None:
        return None
    checksums = set(kept.checksums[kept.trained].tolist()) - {0}
    found = np.zeros(len(items), bool)
    for index in range(len(items)) if positions is None else positions:
        found[index] = item_checksum(items[index], kept.piece) in checksums
    if by_name and positions is None and isinstance(items, Files):
        names = kept.names.tobytes().split(b"\0")
        known = {(os.path.basename(names[index]), kept.sizes[index]) for index in np.flatnonzero(unsampled)}
        pairs = zip(items.relative(), items.sizes, strict=True)
        found |= [(os.path.basename(name), size) in known for name, size in pairs]
    return found


def files_fingerprint(files: Sequence[str | Path]) -> str:
    """The fingerprint of a dataset of your own, from its files in the order in which it reads them."""
    listing = Listing(files, np.zeros(len(files), np.int64))
    return roster_of(Source(listing, None, (), "", "")).fingerprint
