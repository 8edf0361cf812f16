"""Which images are copies of one another, by the marks that one pass over all the files gives."""

import hashlib
import shutil
import zlib
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from accelerate import Accelerator
from accelerate.utils import gather_object
from PIL import Image

from trainkit.data.decoding import Arrays, chunks_of, decoded_path, in_chunks, keep_decoded
from trainkit.data.images import (
    LEAST_DRAFT,
    BadImage,
    Framing,
    Item,
    Items,
    in_memory,
    open_small,
    read_square,
    square_of,
)
from trainkit.data.index import checksums_of_item
from trainkit.launch.job import on_main
from trainkit.store.cache import load_cached, try_to_cache
from trainkit.store.files import cache_dir, digest
from trainkit.store.fingerprints import piece_size

SIDE = 16  # of a thumbnail
TOLERANCE = 0.1  # the distance between the thumbnails of two copies, as a share of their contrast
ORDERS = 12  # in which the thumbnails are sorted, each by its own random code
NEIGHBOURS = 6  # that an image is compared with in each of those
FLIPPED_BITS = 7  # of a sketch, at most, when an image is saved again
TONE_CHANGE = 2  # and levels by which its mean colour or its contrast then changes
READING = "reading the images"

# The columns of an image's marks.
PIXEL_HASH = 0  # 0 for an image that cannot be read. A large JPEG's is of its bytes, as it is never decoded whole
SKETCH = 1  # 64 bits that saving the image again hardly changes; 0 for a flat or tiny one
SIZE_HASH = 2  # 0 for a lossy format
TONES = 3  # its mean Y, Cb and Cr and its contrast, of 16 bits each


class Survey(NamedTuple):
    """Each array has a row for each image of the splits in turn."""

    marks: np.ndarray  # (images, 4)
    checksums: np.ndarray  # (images, 2), as `checksums_of_item` gives them
    copies: np.ndarray  # a number that copies share


def _code(features: np.ndarray, name: str) -> np.ndarray:
    """64 bits for each row: on which side of as many fixed random planes it lies. Similar rows share most of them."""
    planes = np.frombuffer(hashlib.shake_128(name.encode()).digest(features.shape[1] * 64), np.int8).reshape(-1, 64)
    return np.packbits(features @ (planes + np.float32(0.5)) > 0, axis=1).view(">u8")[:, 0].astype(np.uint64)


def _centred(thumbnails: np.ndarray) -> np.ndarray:
    grey = thumbnails[:, : SIDE**2].astype(np.float32)
    return grey - grey.mean(1, keepdims=True)


def _look(items: Items, bands: str | None, framing: Framing | None, piece: int, rows: Sequence[int]) -> Arrays:
    """The marks, thumbnails and checksums of some images, and with `framing` their squares. Each file is read once."""
    marks = np.zeros((len(rows), 4), np.uint64)
    checksums = np.zeros((len(rows), 2), np.int64)
    small = np.zeros((len(rows), SIDE, SIDE, 3), np.uint8)
    side = framing.side if framing else 0
    squares = np.zeros((len(rows), side, side, 3), np.uint8)
    for place, row in enumerate(rows):
        with suppress(BadImage):  # its marks stay 0
            item = in_memory(items[row])
            checksums[place] = checksums_of_item(item, piece)
            opened = open_small(item, LEAST_DRAFT, 0, bands, framing.draft_side if framing else LEAST_DRAFT)
            if framing and opened.serves >= framing.draft_side:
                squares[place] = square_of(opened, framing)
            elif framing:
                squares[place] = read_square(item, framing)
            size = repr(opened.size).encode()
            hashed = hashlib.sha256(size + (opened.content or opened.image.tobytes())).digest()
            marks[place, PIXEL_HASH] = int.from_bytes(hashed[:8])
            if not opened.is_lossy:
                marks[place, SIZE_HASH] = zlib.crc32(size)
            if min(opened.size) >= SIDE:
                small[place] = np.asarray(opened.image.resize((SIDE, SIDE), Image.Resampling.BILINEAR))

    grey, *colours = Image.fromarray(small.reshape(-1, SIDE, 3)).convert("YCbCr").split()
    planes = [grey, *(colour.reduce(4) for colour in colours)]  # JPEG keeps little colour
    thumbnails = np.concatenate([np.asarray(plane).reshape(len(rows), -1) for plane in planes], 1)
    coarse = np.asarray(grey.reduce(2), np.float32).reshape(len(rows), SIDE // 2, SIDE // 2)
    slopes = np.concatenate([np.diff(coarse, axis=axis).reshape(len(rows), -1) for axis in (1, 2)], 1)
    has_contrast = np.linalg.norm(_centred(thumbnails), axis=1) > 4 * SIDE
    marks[has_contrast, SKETCH] = _code(slopes[has_contrast], "sketch")
    tones = [*(np.asarray(plane).reshape(len(rows), -1).mean(1) for plane in planes), coarse.std((1, 2))]
    marks[:, TONES] = np.stack(tones, 1).round().astype("<u2").view("<u8")[:, 0]
    return marks, thumbnails, checksums, squares


def marks_of(items: Sequence[Item], bands: str | None) -> np.ndarray:
    """Of a few images, with no cache."""
    return _look(items, bands, None, piece_size(1), range(len(items)))[0]


def _are_all_read(arrays: Arrays) -> bool:
    return bool(arrays[0][:, PIXEL_HASH].all())


def _may_differ(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """By their marks: whether one of two images was resized or saved with loss. If not, a copy has the same pixels."""
    return (one[:, SIZE_HASH] != other[:, SIZE_HASH]) | (one[:, SIZE_HASH] == 0)


def _near_copies(marks: np.ndarray, thumbnails: np.ndarray) -> np.ndarray:
    """(2, pairs). Each order puts similar thumbnails side by side, and only those are compared."""
    rows = np.unique(marks[:, PIXEL_HASH], return_index=True)[1]
    rows = rows[marks[rows, SKETCH] != 0]
    chunks = np.array_split(rows, len(rows) // 2**14 + 1)
    contrast = np.concatenate([np.linalg.norm(_centred(thumbnails[chunk]), axis=1) for chunk in chunks])
    weights = np.where(np.arange(thumbnails.shape[1]) < SIDE**2, 1, 4).astype(np.float32)
    pairs = [np.zeros((2, 0), np.int64)]
    for number in range(ORDERS):
        codes = np.concatenate([_code(_centred(thumbnails[chunk]), f"order {number}") for chunk in chunks])
        order = codes.argsort()
        for step in range(1, NEIGHBOURS + 1):
            ends = np.stack([order[:-step], order[step:]])
            ends = ends[:, np.bitwise_count(codes[ends[0]] ^ codes[ends[1]]) <= 6]  # a copy differs in about two
            for part in np.array_split(ends, ends.shape[1] // 2**14 + 1, axis=1):
                one, other = rows[part]
                distance = np.linalg.norm(weights * (thumbnails[one] - thumbnails[other].astype(np.float32)), axis=1)
                are_copies = (distance < TOLERANCE * contrast[part].min(0)) & _may_differ(marks[one], marks[other])
                pairs.append(rows[part[:, are_copies]])
    return np.concatenate(pairs, 1)


def links(keys: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """(2, pairs), which join each position that `counts` to the first with its key."""
    rows = np.flatnonzero(counts)
    _, firsts, members = np.unique(keys[rows], return_index=True, return_inverse=True)
    return np.stack([rows, rows[firsts][members]])


def connected(pairs: Sequence[np.ndarray], count: int) -> np.ndarray:
    from scipy.sparse import coo_array, csgraph  # slow to import

    ends = np.concatenate(pairs, 1)
    return csgraph.connected_components(coo_array((np.ones(ends.shape[1]), ends), (count, count)))[1].astype(np.int64)


def look_on_all(
    accelerator: Accelerator, splits: Sequence[Items], revision: str, bands: str | None, framing: Framing | None
) -> Survey | None:
    """`look_at`, for the main process, with the images shared out between the machines. Waits for all processes.

    With `framing` they are not, as each machine has to decode them all in any case.
    """
    is_main = accelerator.is_main_process
    machines = sorted(gather_object([accelerator.process_index] if accelerator.is_local_main_process else []))
    if len(machines) == 1 or framing:
        return look_at(splits, revision, bands, framing) if is_main else None
    path = _cache_path(revision, bands)
    survey = _cached(path, splits, bands) if is_main else None
    if on_main(accelerator, bool, survey):
        return survey

    parts = []
    for number, items in enumerate(splits):
        own = []
        if accelerator.is_local_main_process:
            chunks = chunks_of(len(items))
            machine = machines.index(accelerator.process_index)
            chunks = chunks[len(chunks) * machine // len(machines) : len(chunks) * (machine + 1) // len(machines)]
            work = partial(_look, items, bands, None, piece_size(sum(map(len, splits))))
            folder = path.with_suffix(".chunks") / str(number)
            own = [in_chunks(work, chunks, folder, READING, keeps=_are_all_read)[:3]] if chunks else []
        parts += gather_object(own)
    if accelerator.is_local_main_process:
        shutil.rmtree(path.with_suffix(".chunks"), ignore_errors=True)
    return _survey(parts, path) if is_main else None


def _cache_path(revision: str, bands: str | None) -> Path:
    return cache_dir() / "copies" / f"{digest(revision, bands, SIDE, TOLERANCE, Survey._fields)}.npy"


def _cached(path: Path, splits: Sequence[Items], bands: str | None) -> Survey | None:
    cached = load_cached(path, (sum(map(len, splits)), 7))
    if cached is None:
        return None
    marks, checksums, copies = np.split(np.array(cached.array), [4, 6], axis=1)
    unread = items_at(splits, np.flatnonzero(marks[:, PIXEL_HASH] == 0))
    if unread and marks_of(unread, bands)[:, PIXEL_HASH].any():  # a fault may pass, as a permission's does
        return None
    return Survey(marks.copy(), checksums.astype(np.int64), copies[:, 0].astype(np.int64))


def look_at(splits: Sequence[Items], revision: str, bands: str | None, framing: Framing | None = None) -> Survey:
    """Read every image once. With `framing`, the same pass fills the cache of decoded images."""
    path = _cache_path(revision, bands)
    if survey := _cached(path, splits, bands):
        return survey
    parts = []
    for number, items in enumerate(splits):
        decoded = decoded_path(revision, number, items, framing) if framing else None
        work = partial(_look, items, bands, framing if decoded else None, piece_size(sum(map(len, splits))))
        folder = path.with_suffix(".chunks") / (decoded.stem if decoded else str(number))
        *arrays, squares = in_chunks(work, chunks_of(len(items)), folder, READING, keeps=_are_all_read)
        if decoded:
            keep_decoded(decoded, squares, is_bad=arrays[0][:, PIXEL_HASH] == 0)
        parts.append(arrays)
    return _survey(parts, path)


def _survey(parts: list[list[np.ndarray]], path: Path) -> Survey:
    """A copy has the same pixels, or was resized or saved with loss, and has nearly the same thumbnail."""
    marks, thumbnails, checksums = map(np.concatenate, zip(*parts, strict=True))
    same_pixels = links(marks[:, PIXEL_HASH], marks[:, PIXEL_HASH] != 0)
    copies = connected([same_pixels, _near_copies(marks, thumbnails)], len(marks))
    try_to_cache(path, np.column_stack([marks, checksums.astype(np.uint64), copies.astype(np.uint64)]), {})
    shutil.rmtree(path.with_suffix(".chunks"), ignore_errors=True)
    return Survey(marks, checksums, copies)


def items_at(splits: Sequence[Items], positions: Sequence[int] | np.ndarray) -> list[Item]:
    """By their positions in the splits in turn."""
    first = len(splits[0])
    return [splits[0][at] if at < first else splits[1][at - first] for at in map(int, positions)]


def find_groups(copies: np.ndarray, *names: np.ndarray | None) -> np.ndarray | None:
    """A number for each image, which copies share, and those with one name that is not blank. None if each is alone."""
    named = [links(pd.factorize(each)[0], each != "") for each in names if each is not None]
    if named:
        copies = connected([links(copies, copies >= 0), *named], len(copies))
    return copies if copies.max() + 1 < len(copies) else None


def _rotate_left(codes: np.ndarray, bits: np.uint64) -> np.ndarray:
    return (codes << bits) | (codes >> (np.uint64(64) - bits))


def _are_near_copies(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """Row by row of two arrays of marks: whether one image could be the other, resized or saved again."""
    has_similar_sketch = (ours[:, SKETCH] != 0) & (
        np.bitwise_count(ours[:, SKETCH] ^ theirs[:, SKETCH]) <= FLIPPED_BITS
    )
    found = has_similar_sketch & _may_differ(ours, theirs)
    our_tones, their_tones = (each[found, TONES:].astype("<u8").view("<i2") for each in (ours, theirs))
    found[found] = (np.abs(our_tones - their_tones) <= TONE_CHANGE).all(1)
    return found


def find_seen(marks: np.ndarray, seen: np.ndarray, exactly: bool = False) -> np.ndarray:
    """Which images are among the `seen`, by their marks: with the same pixels, or unless `exactly` saved again."""
    found = np.isin(marks[:, PIXEL_HASH], seen[:, PIXEL_HASH], kind="sort")  # NumPy 2.0's table overflows on uint64
    found &= marks[:, PIXEL_HASH] != 0
    seen = seen[seen[:, SKETCH] != 0]
    if exactly or not len(seen):
        return found

    # Sorting puts sketches with the same leading bits side by side, and each rotation lets other bits lead.
    for bits in np.arange(1, 64, 3, dtype=np.uint64):
        keys = _rotate_left(seen[:, SKETCH], bits)
        order = keys.argsort()
        places = np.searchsorted(keys[order], _rotate_left(marks[:, SKETCH], bits))
        for offset in range(-NEIGHBOURS, NEIGHBOURS):
            found |= _are_near_copies(marks, seen[order[(places + offset) % len(seen)]])
    return found
