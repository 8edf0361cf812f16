"""The fingerprints of a dataset and of source code, which follow from their contents alone.

A dataset's has 16 digits from a sample of its bytes, which is all that releases before 0.4.0 stored. If the sample
leaves any byte out, 16 more follow that cover every byte.
"""

import ast
import hashlib
import mmap
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trainkit.store.files import digest

FEW = 2**14  # a split of up to this many images has every one's checksum
SAMPLE = 1024  # the files that stand for a larger one
PIECE = 2**14  # the least bytes that are read from each of a file's start, middle and end
PIECES = 2**28  # bytes that all files share for each of the three, so that those of a small dataset are read whole


def spread(length: int, count: int) -> np.ndarray:
    """Up to `count` positions below `length`, spread evenly."""
    return np.unique(np.linspace(0, length - 1, min(length, count)).astype(np.int64))


def checked_positions(files: int) -> Sequence[int]:
    """Which files of a split get a checksum."""
    if files <= FEW:
        return range(files)
    return spread(files, SAMPLE).tolist()


def piece_size(files: int) -> int:
    return max(PIECE, PIECES // files)


def checksums_of_file(path: str | Path, piece: int) -> tuple[int, int]:
    """`checksums_of_bytes`, for a file that may not fit in memory."""
    with open(path, "rb") as file:
        if os.path.getsize(path) <= PIECES:
            return checksums_of_bytes(file.read(), piece)
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            return checksums_of_bytes(content, piece)


def checksums_of_bytes(content: Any, piece: int) -> tuple[int, int]:
    """Two positive numbers: from a file's size and three pieces of it, and from all of it."""
    size = len(content)
    whole = _checksum(size, content)
    if size <= 3 * piece:
        return whole, whole
    return _checksum(size, *(content[start : start + piece] for start in (0, size // 2, size - piece))), whole


def _checksum(size: int, *parts: bytes) -> int:
    hashed = hashlib.blake2b(str(size).encode(), digest_size=7)
    for part in parts:
        hashed.update(part)
    return int.from_bytes(hashed.digest()) + 1


def in_sample(*splits: int) -> np.ndarray:
    """For each file of splits of these lengths, whether it is one of those that stand for its split."""
    return np.concatenate([np.isin(np.arange(files), checked_positions(files)) for files in splits])


def dataset_fingerprint(
    classes: Sequence[str],
    unseen_classes: Sequence[str],
    sizes: np.ndarray,
    labels: np.ndarray,
    checksums: np.ndarray,
    is_trained: np.ndarray,
    whole_checksums: np.ndarray | None,
) -> str:
    """Each array has an entry for each image, in the dataset's order."""
    hashes = [hashlib.sha256(array.data).hexdigest() for array in (sizes, labels, checksums, is_trained)]
    of_sample = digest(classes, unseen_classes, hashes)
    if whole_checksums is None or np.array_equal(whole_checksums, checksums):
        return of_sample
    return of_sample + digest(hashlib.sha256(whole_checksums.data).hexdigest())


def is_same_data(stored: str, today: str) -> bool:
    """By two fingerprints, of which the stored one may cover only the sample."""
    return stored == today or (stored == today[:16] and bool(re.fullmatch("[0-9a-f]{32}", today)))


def source_fingerprint(text: bytes) -> str:
    """Of a Python file's syntax tree, in which comments, docstrings and formatting play no part."""
    try:
        return digest(_plain_tree(ast.parse(text)))
    except (SyntaxError, ValueError):
        return digest(repr(text))


def _plain_tree(node: Any) -> Any:
    """Unlike `ast.dump`, this leaves empty fields out, so that it does not change when a later Python adds one."""
    if isinstance(node, list):
        return [_plain_tree(each) for each in node if not _is_docstring(each)]
    if not isinstance(node, ast.AST):
        return repr(node)
    fields = {name: _plain_tree(value) for name, value in ast.iter_fields(node) if value not in (None, [])}
    return type(node).__name__, fields


def _is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant) and isinstance(node.value.value, str)
