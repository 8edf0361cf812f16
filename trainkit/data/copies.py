"""Which files show the same thing: copies, which stay on one side of a split, and masks, which are no examples."""

import hashlib
import re
import shutil
import zlib
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
from PIL import Image

from trainkit.data import columns as c
from trainkit.data.columns import MASK_WORDS, ROW, Table, paste, words_of
from trainkit.data.decoding import Arrays, chunks_of, decoded_path, in_chunks, keep_decoded
from trainkit.data.images import LEAST_DRAFT, BadImage, Framing, Item, Items, open_small, read_square, square_of
from trainkit.errors import UserError
from trainkit.store.cache import load_cached, try_to_cache
from trainkit.store.files import cache_dir, digest
from trainkit.store.fingerprints import spread

SIDE = 16  # of a thumbnail
TOLERANCE = 0.1  # the distance between the thumbnails of two copies, as a share of their contrast
ORDERS = 12  # in which the thumbnails are sorted, each by its own random code
NEIGHBOURS = 6  # that an image is compared with in each of those
FLIPPED_BITS = 7  # of a sketch, at most, when an image is saved again
TONE_CHANGE = 2  # and levels by which its mean colour or its contrast then changes
ORIGINALS = {"", "color", "colour", "rgb", "original", "raw", *c.IMAGE_WORDS}  # the version to keep


def _code(features: np.ndarray, name: str) -> np.ndarray:
    """64 bits for each row: on which side of as many fixed random planes it lies. Similar rows share most of them."""
    planes = np.frombuffer(hashlib.shake_128(name.encode()).digest(features.shape[1] * 64), np.int8).reshape(-1, 64)
    return np.packbits(features @ (planes + np.float32(0.5)) > 0, axis=1).view(">u8")[:, 0].astype(np.uint64)


def _centred(thumbnails: np.ndarray) -> np.ndarray:
    grey = thumbnails[:, : SIDE**2].astype(np.float32)
    return grey - grey.mean(1, keepdims=True)


def _look(items: Items, bands: str | None, framing: Framing | None, rows: range) -> Arrays:
    """The marks and the thumbnails of a chunk of images, and with `framing` their squares, from the same decoding.

    An image's marks are a hash of its pixels, a sketch that saving it again hardly changes, a hash of its size, and
    its mean colour and contrast. The first three are 0 for an unreadable image, a flat or tiny one, and a lossy one.
    A large JPEG is decoded at the size that `framing` needs, so its bytes are hashed in place of its pixels.
    """
    marks = np.zeros((len(rows), 4), np.uint64)
    small = np.zeros((len(rows), SIDE, SIDE, 3), np.uint8)
    side = framing.side if framing else 0
    squares = np.zeros((len(rows), side, side, 3), np.uint8)
    for place, row in enumerate(rows):
        with suppress(BadImage):
            opened = open_small(items[row], LEAST_DRAFT, 0, bands, framing.draft_side if framing else LEAST_DRAFT)
            image, size, is_lossy, serves, content = opened
            if framing:
                is_enough = serves >= framing.draft_side
                squares[place] = square_of(opened, framing) if is_enough else read_square(items[row], framing)
            hashed = hashlib.sha256(repr(size).encode() + (content or image.tobytes())).digest()
            marks[place, 0] = int.from_bytes(hashed[:8])
            marks[place, 2] = 0 if is_lossy else zlib.crc32(repr(size).encode())
            if min(size) >= SIDE:
                small[place] = np.asarray(image.resize((SIDE, SIDE), Image.Resampling.BILINEAR))
    grey, *colours = Image.fromarray(small.reshape(-1, SIDE, 3)).convert("YCbCr").split()
    planes = [grey, *(colour.reduce(4) for colour in colours)]  # JPEG keeps little colour
    thumbnails = np.concatenate([np.asarray(plane).reshape(len(rows), -1) for plane in planes], 1)
    coarse = np.asarray(grey.reduce(2), np.float32).reshape(len(rows), SIDE // 2, SIDE // 2)
    slopes = np.concatenate([np.diff(coarse, axis=axis).reshape(len(rows), -1) for axis in (1, 2)], 1)
    has_contrast = np.linalg.norm(_centred(thumbnails), axis=1) > 4 * SIDE
    marks[has_contrast, 1] = _code(slopes[has_contrast], "sketch")
    tones = [*(np.asarray(plane).reshape(len(rows), -1).mean(1) for plane in planes), coarse.std((1, 2))]
    marks[:, 3] = np.stack(tones, 1).round().astype("<u2").view("<u8")[:, 0]
    return marks, thumbnails, squares


def _may_differ(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """By their marks: whether one of two images was resized or saved with loss. If not, a copy has the same pixels."""
    return (one[:, 2] != other[:, 2]) | (one[:, 2] == 0)


def _near_copies(marks: np.ndarray, thumbnails: np.ndarray) -> np.ndarray:
    """(2, pairs). Each order puts similar thumbnails side by side, and only those are compared."""
    rows = np.unique(marks[:, 0], return_index=True)[1]
    rows = rows[marks[rows, 1] != 0]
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


def _links(keys: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """(2, pairs), which join each position that `counts` to the first with its key."""
    rows = np.flatnonzero(counts)
    _, firsts, members = np.unique(keys[rows], return_index=True, return_inverse=True)
    return np.stack([rows, rows[firsts][members]])


def _connected(links: Sequence[np.ndarray], count: int) -> np.ndarray:
    from scipy.sparse import coo_array, csgraph  # slow to import

    ends = np.concatenate(links, 1)
    return csgraph.connected_components(coo_array((np.ones(ends.shape[1]), ends), (count, count)))[1].astype(np.int64)


def look_at(
    splits: Sequence[Items], revision: str, bands: str | None, framing: Framing | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """For each image of the splits in turn, its marks, and a number that its copies share. They are cached.

    A copy has the same pixels, or was resized or saved with loss, and has nearly the same thumbnail.
    With `framing`, the same pass fills the cache of decoded images.
    """
    count = sum(map(len, splits))
    path = cache_dir() / "copies" / f"{digest(revision, bands, SIDE, TOLERANCE)}.npy"
    if cached := load_cached(path, (count, 5)):
        return np.array(cached.array[:, :4]), cached.array[:, 4].astype(np.int64)
    folder = path.with_suffix(".chunks")
    parts = []
    for number, items in enumerate(splits):
        decoded = decoded_path(revision, number, items, framing) if framing else None
        work = partial(_look, items, bands, framing if decoded else None)
        own_folder = folder / (decoded.stem if decoded else str(number))
        marks, thumbnails, squares = in_chunks(work, chunks_of(len(items)), own_folder, "reading the images")
        if decoded:
            keep_decoded(decoded, squares, marks[:, 0] == 0)
        parts.append((marks, thumbnails))
    marks, thumbnails = map(np.concatenate, zip(*parts, strict=True))
    copies = _connected([_links(marks[:, 0], marks[:, 0] != 0), _near_copies(marks, thumbnails)], count)
    try_to_cache(path, np.column_stack([marks, copies.astype(np.uint64)]), {})
    shutil.rmtree(folder, ignore_errors=True)
    return marks, copies


def find_groups(copies: np.ndarray, named: np.ndarray | None) -> np.ndarray | None:
    """A number for each image, which copies and the rows of a `named` group share. None if each is alone."""
    if named is not None:
        links = [_links(copies, copies >= 0), _links(pd.factorize(named)[0], named != "")]
        copies = _connected(links, len(copies))
    return copies if copies.max() + 1 < len(copies) else None


def among(marks: np.ndarray, seen: np.ndarray, exactly: bool = False) -> np.ndarray:
    """Which images are among the `seen`, by their marks: with the same pixels, or else saved again."""
    found = np.isin(marks[:, 0], seen[:, 0]) & (marks[:, 0] != 0)
    seen = seen[seen[:, 1] != 0]
    for bits in np.arange(1, 64, 3, dtype=np.uint64) if len(seen) and not exactly else ():
        ours, theirs = ((each[:, 1] << bits) | (each[:, 1] >> (np.uint64(64) - bits)) for each in (marks, seen))
        order = theirs.argsort()
        places = np.searchsorted(theirs[order], ours)
        for step in range(-NEIGHBOURS, NEIGHBOURS):
            other = seen[order[(places + step) % len(seen)]]
            is_near = np.bitwise_count(marks[:, 1] ^ other[:, 1]) <= FLIPPED_BITS
            rows = np.flatnonzero(is_near & (marks[:, 1] != 0) & _may_differ(marks, other))
            one, two = (each[rows, 3:].astype("<u8").view("<i2") for each in (marks, other))
            found[rows] |= (np.abs(one - two) <= TONE_CHANGE).all(1)
    return found


class _Pair(NamedTuple):
    """Two files whose names have the same core."""

    rows: tuple[int, int]
    values: tuple[str, str]  # of the column in question
    differences: int  # how many columns differ
    neighbours: list[int]  # other files that lie and are named as the second is


def _pairs(table: Table, names: pd.Series) -> tuple[dict[str, list[_Pair]], int]:
    """By each column of the paths, a sample's nearest namesakes that differ in it; and the size of the sample."""
    frame = table.frame[["split", *table.folders]]
    suspects = names.str.contains("|".join(MASK_WORDS), case=False).to_numpy(bool, copy=True)
    for name in table.folders:
        suspects |= frame[name].isin([each for each in frame[name].cat.categories if MASK_WORDS & words_of(each)])
    sample = np.union1d(frame.index[spread(len(frame), 32)], frame.index[suspects][spread(suspects.sum(), 8)])
    cores = {max(re.findall(r"\d+", core) or [core], key=len) for core in c.name_columns(names[sample]).core}
    is_near = names.str.contains(rf"(?:^|\D)(?:{'|'.join(map(re.escape, cores))})\D").to_numpy(bool)
    frame = frame[is_near].join(c.name_columns(names[is_near]))
    columns = [name for name in frame if name not in ("split", "core")]
    codes = np.stack([frame[name].cat.codes for name in ("split", "core", *columns)], 1)

    pairs = defaultdict(list)
    for row in np.flatnonzero(frame.index.isin(sample)):
        namesakes = np.flatnonzero((codes[:, :2] == codes[row, :2]).all(1))
        differing = codes[namesakes, 2:] != codes[row, 2:]
        for place in np.flatnonzero(differing.any(0)):
            counts = np.where(differing[:, place], differing.sum(1), np.inf)
            other = namesakes[counts.argmin()]
            alike = frame.index[(codes[:, 2:] == codes[other, 2:]).all(1) & (codes[:, 1] != codes[other, 1])]
            rows, values = frame.index[[row, other]], frame[columns[place]].iloc[[row, other]]
            pairs[columns[place]].append(_Pair(tuple(rows), tuple(values), counts.min(), alike[:3].tolist()))
    return pairs, len(sample)


class _Sight(NamedTuple):
    thumbnail: np.ndarray
    is_mask: bool  # it has a few values, in flat regions
    is_photo: bool

    def likeness(self, other: "_Sight") -> float:
        """Their correlation where neither is black, as a background that was cut out is."""
        from scipy.ndimage import minimum_filter  # slow to import

        one, two = (sight.thumbnail @ (0.299, 0.587, 0.114) for sight in (self, other))
        shown = minimum_filter(np.minimum(one, two), 3) > 20
        shown |= shown.mean() < 0.2
        one, two = (grey[shown] - grey[shown].mean() for grey in (one, two))
        return float(one @ two / (1e-6 + np.linalg.norm(one) * np.linalg.norm(two)))


def _sight(item: Item) -> _Sight:
    image = open_small(item, 128, white=0).image
    pixels = np.asarray(image.resize((min(128, image.width), min(128, image.height)), Image.Resampling.NEAREST))
    commonest = np.sort(np.bincount(pixels.ravel()))[-8:].sum() / pixels.size
    is_flat = (pixels[:, 1:] == pixels[:, :-1]).sum() > 0.75 * pixels[:, 1:].size
    thumbnail = np.asarray(image.resize((SIDE, SIDE), Image.Resampling.BILINEAR), np.float32)
    return _Sight(thumbnail, commonest > 0.9 and is_flat, commonest < 0.6)


def _by_words(pair: _Pair, column: str, is_only_level: bool) -> str | None:
    """The value that the pair's names give to its mask. Yet mask and no_mask are classes."""
    for image, mask in (pair.values, pair.values[::-1]):
        is_named = MASK_WORDS & words_of(mask) and not MASK_WORDS & words_of(image)
        if is_named and (not is_only_level or image in mask):
            return mask
        if column.startswith("folder") and image.lower() in c.IMAGE_WORDS and mask.lower() not in c.IMAGE_WORDS:
            return mask
    return None


def _by_pixels(table: Table, pairs: list[_Pair]) -> tuple[set[str], bool]:
    """The values of the masks or the further versions, if most pairs show one thing; and whether they are copies."""
    masks, versions, copies = [], [], 0
    for pair in (pairs := [pairs[place] for place in spread(len(pairs), 12)]):
        try:
            one, other, *neighbours = (_sight(table.items[row]) for row in (*pair.rows, *pair.neighbours))
        except UserError:
            continue
        copies += np.abs(one.thumbnail - other.thumbnail).mean() < 4
        if (one.is_mask and other.is_photo) or (one.is_photo and other.is_mask):
            masks.append(pair.values[int(other.is_mask)])
        elif one.likeness(other) > max(map(one.likeness, neighbours), default=0.8) + 0.1:
            versions.append(max(pair.values, key=lambda value: (value.lower() not in ORIGINALS, value)))
    is_found = len(masks) >= max(2, len(pairs) / 2) or len(masks + versions) >= max(4, 0.6 * len(pairs))
    return set(masks or versions) if is_found else set(), copies > len(pairs) / 2


def check_pairs(table: Table, settled: set[str]) -> None:
    """Stop at files that pair up as images and masks do, unless a flag has `settled` the column that tells them apart.

    Names alone are no evidence among folders, as classes often number their files from 1.
    """
    if table.names is None:
        return
    found, sampled = _pairs(table, table.names.loc[table.frame.index])
    label_rows = table.frame.get(ROW)
    for column, pairs in sorted(found.items(), key=lambda each: np.mean([pair.differences for pair in each[1]])):
        if column in settled:
            continue
        dropped = {_by_words(pair, column, table.folders == [column]) for pair in pairs} - {None}
        others = []
        if not dropped and len(pairs) > 1:
            of_pixels, are_copies = _by_pixels(table, pairs)
            row_counts = set() if label_rows is None else {label_rows[list(pair.rows)].nunique() for pair in pairs}
            if row_counts == {2} or (are_copies and column not in table.folders and 1 not in row_counts):
                continue  # a label file names each of them, or they will be kept together as copies
            dropped |= of_pixels
            are_most = 2 * sum(pair.differences == 1 for pair in pairs) > sampled
            if not dropped and are_most and column in ("suffix", "extension"):
                dropped = {max(pair.values) for pair in pairs}
                others = [paste("--label-column", column)]
        if dropped:
            kept = set(table.frame[column].unique()) - dropped if column in table.folders else set()
            conditions = [f"{column}={min(kept)}"] if len(kept) == 1 else sorted(f"{column}!={x}" for x in dropped)
            one, other = (table.items[row] for row in next(pair for pair in pairs if dropped & {*pair.values}).rows)
            problem = f"the files pair up as images and their masks or versions do, such as {one} and {other}"
            problem += f". (If all of them are examples, --where with '{column}=*' keeps them)"
            raise table.undecided(problem, paste("--where", *conditions), *others)
