"""The fingerprints of a dataset and of source code, which follow from their contents alone."""

import ast
import hashlib
import os
from collections.abc import Sequence
from typing import Any, BinaryIO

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


def file_checksum(file: BinaryIO, piece: int) -> int:
    """A positive number, from the file's size and three pieces of it."""
    size = file.seek(0, os.SEEK_END)
    starts: Sequence[int] = range(0, size, piece)
    if size > 3 * piece:
        starts = (0, size // 2, size - piece)
    hashed = hashlib.blake2b(str(size).encode(), digest_size=7)
    for start in starts:
        file.seek(start)
        hashed.update(file.read(piece))
    return int.from_bytes(hashed.digest()) + 1


def dataset_fingerprint(
    classes: Sequence[str],
    unseen_classes: Sequence[str],
    sizes: np.ndarray,
    labels: np.ndarray,
    checksums: np.ndarray,
    is_trained: np.ndarray,
) -> str:
    """Each array has an entry for each image, in the dataset's order."""
    hashes = [hashlib.sha256(array.data).hexdigest() for array in (sizes, labels, checksums, is_trained)]
    return digest(classes, unseen_classes, hashes)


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
