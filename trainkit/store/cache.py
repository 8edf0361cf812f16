"""Caches that notice their own damage, and that a job can do without."""

import atexit
import json
import shutil
import tempfile
import zlib
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from trainkit.errors import UserError, say_once
from trainkit.store.files import remove_drafts, replacing, write_json

BLOCK = 2**20
BLOCKS = 64  # a file with more is checked by this many, evenly spread
SEAL = "seal.json"


class Cached(NamedTuple):
    array: np.ndarray  # memory-mapped
    notes: dict[str, Any]  # empty for an array of format 1


def spot_checksum(file: Path) -> list[int]:
    """The size and a checksum, which covers a large file only in part."""
    size = file.stat().st_size
    value = 0
    with file.open("rb") as stream:
        for start in range(0, size, max(BLOCK, size // BLOCKS)):
            stream.seek(start)
            value = zlib.crc32(stream.read(BLOCK), value)
    return [size, value]


_tidy_once = cache(remove_drafts)


def save_cached(path: Path, array: np.ndarray, notes: dict[str, Any]) -> None:
    """The notes go first, so that no array of ours is ever found without them."""
    _tidy_once(path.parent)
    with replacing(path) as draft:
        np.save(draft, array)
        write_json(path.with_suffix(".json"), {**notes, "checksum": spot_checksum(draft)})


def try_to_cache(path: Path, array: np.ndarray, notes: dict[str, Any]) -> None:
    try:
        save_cached(path, array, notes)
    except UserError:
        say_once(f"note: {path.parent} cannot be written, so the next launch does this work again")


def load_cached(path: Path, shape: tuple[int, ...] | None = None) -> Cached | None:
    """None if it is absent or damaged."""
    with suppress(Exception):  # a damaged header can fail anywhere in NumPy's reader
        array = np.load(path, mmap_mode="r")
        notes = {}
        if path.with_suffix(".json").exists():
            notes = json.loads(path.with_suffix(".json").read_bytes())
        is_whole = not notes or notes["checksum"] == spot_checksum(path)
        if is_whole and shape in (None, array.shape):
            return Cached(array, notes)
    return None


def _checksums(folder: Path) -> dict[str, list[int]]:
    files = [file for file in folder.rglob("*") if file.suffix in (".arrow", ".json") and file.name != SEAL]
    return {str(file.relative_to(folder)): spot_checksum(file) for file in files}


def seal(folder: Path) -> None:
    """Note what a library has left in a cache folder."""
    if not (folder / SEAL).exists():
        with suppress(UserError):
            write_json(folder / SEAL, _checksums(folder))


def is_sealed(folder: Path) -> bool:
    """Whether the folder is as `seal` found it, and can take the library's lock files."""
    with suppress(OSError, ValueError):
        return json.loads((folder / SEAL).read_bytes()) == _checksums(folder) and is_writable(folder)
    return False


def is_writable(folder: Path) -> bool:
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as trial:
            trial.write(b"?")
        return True
    return False


def writable_or_temporary(folder: Path) -> Path:
    """`folder`, or else one that lasts as long as this process."""
    return folder if is_writable(folder) else in_place_of(folder)


def in_place_of(folder: Path) -> Path:
    """A folder that lasts as long as this process, for a cache that is full or cannot be written."""
    say_once(f"note: {folder.parent} cannot be written, so the next launch does this work again")
    temporary = Path(tempfile.mkdtemp(prefix="accelerate-vision-"))
    atexit.register(shutil.rmtree, temporary, ignore_errors=True)
    return temporary
