"""List a folder's files once, and hold a million names in little memory."""

import hashlib
import json
import os
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from json.encoder import encode_basestring_ascii
from pathlib import Path
from typing import NamedTuple

import numpy as np

from trainkit.data.images import EXTENSIONS, HEIC
from trainkit.errors import UserError
from trainkit.store.cache import load_cached, try_to_cache
from trainkit.store.files import cache_dir, digest

MAX_DEPTH = 16  # also ends a loop of symbolic links
SYSTEM_NAMES = {"__MACOSX", "@eaDir", "Thumbs.db", "desktop.ini", "$RECYCLE.BIN", "lost+found"}
MANY_FILES = 100_000  # above this, asking for each file's size at every launch takes too long
SAMPLE = 1024  # files that stand for a large dataset
Parts = tuple[str, ...]  # a path below the scanned folder


class Stretch(NamedTuple):
    """Files of one folder that follow each other in sorted order."""

    parts: Parts
    names: list[str]

    def paths(self) -> list[str]:
        prefix = "".join(f"{part}/" for part in self.parts)
        return [prefix + name for name in self.names]


@dataclass
class Tree:
    root: Path
    images: list[Stretch] = field(default_factory=list)
    others: list[Path] = field(default_factory=list)  # files that are no images
    folders: list[Parts] = field(default_factory=list)


def visible_entries(folder: Path) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        visible = [entry for entry in entries if entry.name[0] != "." and entry.name not in SYSTEM_NAMES]
    return sorted(visible, key=lambda entry: unicodedata.normalize("NFC", entry.name))


def stretches(root: Path, parts: Parts = (), depth: int = 0) -> Iterator[Stretch]:
    """Every file that is not hidden, in sorted order. Each folder begins with a stretch that has no names."""
    folder = root.joinpath(*parts)
    if depth + len(parts) > MAX_DEPTH:
        raise UserError(f"{folder} is nested more than {MAX_DEPTH} folders deep: is there a loop of links?")
    yield Stretch(parts, [])
    for is_folder, entries in groupby(visible_entries(folder), os.DirEntry.is_dir):
        names = [entry.name for entry in entries]
        if not is_folder:
            yield Stretch(parts, names)
            continue
        for name in names:
            yield from stretches(root, (*parts, name), depth)


def walk(folder: Path, depth: int = 0) -> Iterator[Path]:
    """`depth` is that of `folder` itself, and counts towards MAX_DEPTH."""
    for parts, names in stretches(folder, depth=depth):
        yield from (folder.joinpath(*parts, name) for name in names)


def is_image(file: Path) -> bool:
    return file.suffix.lower() in EXTENSIONS | HEIC


def sort_out(root: Path, found: Iterable[Stretch], extensions: Iterable[str]) -> Tree:
    tree = Tree(root)
    endings = tuple(extensions)
    for parts, names in found:
        images = [name for name in names if name.lower().endswith(endings)]
        if not names:
            tree.folders.append(parts)
        if images:
            tree.images.append(Stretch(parts, images))
        if len(images) < len(names):
            folder = root.joinpath(*parts)
            tree.others += [folder / name for name in names if not name.lower().endswith(endings)]
    return tree


def count(found: Iterable[Stretch]) -> int:
    return sum(len(stretch.names) for stretch in found)


def sample_of(length: int) -> np.ndarray:
    """Positions spread evenly over a dataset."""
    return np.unique(np.linspace(0, length - 1, min(length, SAMPLE)).astype(np.int64))


class Files(Sequence[str]):
    """Paths below one folder, packed into one string of bytes."""

    def __init__(self, root: Path, packed: bytes, sizes: np.ndarray | None = None) -> None:
        self.root = root
        self.packed = packed  # each relative path, followed by a zero
        self.ends = np.flatnonzero(np.frombuffer(packed, np.uint8) == 0)
        self.sizes = np.zeros(len(self.ends), np.int64) if sizes is None else sizes  # in bytes, once they are known

    @classmethod
    def of(cls, root: Path, found: Iterable[Stretch]) -> "Files":
        return cls(root, b"".join(os.fsencode("\0".join([*stretch.paths(), ""])) for stretch in found))

    def __len__(self) -> int:
        return len(self.ends)

    def __getitem__(self, index: int) -> str:  # type: ignore[override]
        index = range(len(self))[index]
        start = self.ends[index - 1] + 1 if index else 0
        return str(self.root / os.fsdecode(self.packed[start : self.ends[index]]))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    def relative(self) -> list[bytes]:
        return self.packed.split(b"\0")[:-1]


def measure(tree: Tree, used: Sequence[Stretch], files: Files) -> tuple[str, str, np.ndarray]:
    """The identity, revision and sizes of the used files, as `fingerprints` defines the first two.

    Those of a large dataset are cached, until a name, a folder's time, or a sampled file's size or time changes.
    """
    if len(files) <= MANY_FILES:
        return _measure(tree.root, used)
    sampled = [size_and_time(files[index]) for index in sample_of(len(files))]
    folder_times = [size_and_time(tree.root.joinpath(*parts)) for parts in tree.folders]
    key = digest(tree.root.resolve(), hashlib.sha256(files.packed).hexdigest(), sampled, folder_times)
    path = cache_dir() / "sizes" / f"{key}.npy"
    if (cached := load_cached(path, (len(files),))) and cached.notes:
        return cached.notes["identity"], cached.notes["revision"], np.array(cached.array)
    identity, revision, sizes = _measure(tree.root, used)
    try_to_cache(path, sizes, {"identity": identity, "revision": revision})
    return identity, revision, sizes


def size_and_time(path: str | Path) -> tuple[int, int]:
    """Zeros for a broken link, which is then a bad image like any other."""
    try:
        stat = os.stat(path)
    except OSError:
        return 0, 0
    return stat.st_size, stat.st_mtime_ns


def _measure(root: Path, used: Sequence[Stretch]) -> tuple[str, str, np.ndarray]:
    """The JSON that `digest` would hash is fed in pieces, since a million small lists take a gibibyte."""
    hashed = hashlib.sha256(b"[[")
    facts = [np.zeros((0, 2), np.int64)]
    for place, (parts, names) in enumerate(used):
        folder = root.joinpath(*parts)
        facts.append(np.array([size_and_time(f"{folder}/{name}") for name in names], np.int64))
        start = "[[" + "".join(f"{json.dumps(part)}, " for part in parts)
        sizes = facts[-1][:, 0].tolist()
        entries = [f"{start}{encode_basestring_ascii(name)}], {size}]" for name, size in zip(names, sizes, strict=True)]
        hashed.update(", ".join(["", *entries] if place else entries).encode())
    hashed.update(b"]]")
    identity = hashed.hexdigest()[:16]
    all_sizes, times = np.concatenate(facts).T
    return identity, digest(identity, root.resolve(), times.tolist()), all_sizes.copy()
