"""List a folder's files once, and hold a million names in little memory."""

import hashlib
import os
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainkit.data.images import EXTENSIONS, HEIC
from trainkit.errors import UserError
from trainkit.store.files import digest, size_and_time

MAX_DEPTH = 16  # also ends a loop of symbolic links
SYSTEM_NAMES = {"__MACOSX", "@eaDir", "Thumbs.db", "desktop.ini", "$RECYCLE.BIN", "lost+found"}
HIDDEN = (".", "~$")  # the second begins the lock file of an open spreadsheet
NAMES_AT_ONCE = 100_000
ENDINGS = tuple(EXTENSIONS | HEIC)
Parts = tuple[str, ...]  # a path below the listed folder


def normal(name: str) -> str:
    """A name as text that can be compared and printed. macOS splits accents, and a file's name may not be UTF-8."""
    if name.isascii():
        return name
    return unicodedata.normalize("NFC", name.encode("utf-8", "surrogateescape").decode("utf-8", "backslashreplace"))


def is_image(file: Path | str) -> bool:
    return str(file).lower().endswith(ENDINGS)


class Files(Sequence[str]):
    """Paths below one folder, packed into one string of bytes."""

    def __init__(self, root: Path, packed: bytes) -> None:
        self.root = root
        self.packed = packed  # each relative path, followed by a zero
        self.starts = np.append(0, np.flatnonzero(np.frombuffer(packed, np.uint8) == 0) + 1)

    def __len__(self) -> int:
        return len(self.starts) - 1

    def __getitem__(self, index: int) -> str:  # type: ignore[override]
        index = range(len(self))[index]
        return str(self.root / os.fsdecode(self.packed[self.starts[index] : self.starts[index + 1] - 1]))

    def relative(self) -> Iterator[str]:
        bounds = [*self.starts[:-1:NAMES_AT_ONCE], len(self.packed)]
        for start, end in pairwise(bounds):
            yield from os.fsdecode(self.packed[start : end - 1]).split("\0")

    def take(self, rows: np.ndarray) -> "Files":
        buffers = [None, pa.py_buffer(self.starts), pa.py_buffer(self.packed)]
        chosen = pa.Array.from_buffers(pa.large_binary(), len(self), buffers).take(rows)
        return Files(self.root, chosen.buffers()[2][: chosen.total_values_length].to_pybytes())


class Listing(NamedTuple):
    images: Files
    names: pa.Array  # each image's file name, as `normal` text
    folders: list[Parts]  # those that hold images
    folder_of: np.ndarray  # each image's place among them
    others: list[Path]  # the files that are no images
    bare: list[Parts]  # the folders that hold no images themselves
    hidden: int  # hidden files and folders, and the litter of operating systems


class _Stretch(NamedTuple):
    """Files that follow one another in a folder. A folder's first stretch is empty, and counts what is hidden."""

    folder: Parts
    names: list[str]
    hidden: int = 0


def _stretches(root: Path, parts: Parts = (), depth: int = 0) -> Iterator[_Stretch]:
    """Every file that is not hidden, in sorted order."""
    folder = root.joinpath(*parts)
    if depth + len(parts) > MAX_DEPTH:
        raise UserError(f"{folder} is nested more than {MAX_DEPTH} folders deep: is there a loop of links?")
    with os.scandir(folder) as entries:
        is_folder = {entry.name: entry.is_dir() for entry in entries}
    visible = [name for name in is_folder if not name.startswith(HIDDEN) and name not in SYSTEM_NAMES]
    visible.sort(key=lambda name: unicodedata.normalize("NFC", name))
    yield _Stretch(parts, [], hidden=len(is_folder) - len(visible))
    for are_folders, names in groupby(visible, is_folder.get):
        if not are_folders:
            yield _Stretch(parts, list(names))
            continue
        for name in names:
            yield from _stretches(root, (*parts, name), depth)


def walk(folder: Path, depth: int = 0) -> Iterator[Path]:
    """`depth` is that of `folder` itself, and counts towards MAX_DEPTH."""
    for parts, names, _ in _stretches(folder, depth=depth):
        yield from (folder.joinpath(*parts, name) for name in names)


def list_folder(root: Path) -> Listing:
    return _listing(root, _stretches(root), ENDINGS)


def listing_of(root: Path, paths: Sequence[Path]) -> Listing:
    """Any files or folders below `root`, such as meshes, in the place of images."""
    stretches = (_Stretch(path.parent.relative_to(root).parts, [path.name]) for path in paths)
    return _listing(root, stretches, endings=("",))


def _listing(root: Path, stretches: Iterable[_Stretch], endings: tuple[str, ...]) -> Listing:
    paths, names, places, counts, others, visited = [], [], [], [], [], []
    folders: dict[Parts, int] = {}
    all_hidden = 0
    for parts, found, hidden in stretches:
        all_hidden += hidden
        images = [name for name in found if name.lower().endswith(endings)]
        if not found:
            visited.append(parts)
        if len(images) < len(found):
            others += [root.joinpath(*parts, name) for name in found if not is_image(name)]
        if images:
            prefix = "/".join((*parts, ""))
            paths.append(os.fsencode(prefix + f"\0{prefix}".join(images) + "\0"))
            names.append(normal("\0".join(images)))
            places.append(folders.setdefault(parts, len(folders)))
            counts.append(len(images))
    return Listing(
        images=Files(root, b"".join(paths)),
        names=pc.split_pattern(pa.array(names, pa.large_string()), "\0").flatten(),
        folders=list(folders),
        folder_of=np.repeat(np.array(places, np.int32), counts),
        others=others,
        bare=[parts for parts in visited if parts not in folders],
        hidden=all_hidden,
    )


def revision_of(files: Sequence[Path]) -> str:
    """Changes whenever one of a few files is touched or moved."""
    return digest([(file.resolve(), size_and_time(file)) for file in files])


def measure(files: Files) -> tuple[np.ndarray, str]:
    """The files' sizes, and a revision that changes whenever one is touched or moved."""
    place = digest(files.root.resolve(), hashlib.sha256(files.packed).hexdigest())
    facts = sizes_and_times(f"{files.root}/{path}" for path in files.relative())
    return facts[:, 0].copy(), digest(place, hashlib.sha256(facts.data).hexdigest())


def sizes_and_times(paths: Iterable[str]) -> np.ndarray:
    """(files, 2)."""
    return np.fromiter(map(size_and_time, paths), (np.int64, 2))
