"""Which files show the same thing: copies, which stay on one side of a split, and masks, which are no examples."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import pandas as pd
from PIL import Image

from trainkit.data import columns as c
from trainkit.data.columns import MASK_WORDS, ROW, Table, paste, words_of
from trainkit.data.files import spread
from trainkit.data.images import BadImage, Item, Items, open_small
from trainkit.errors import UserError
from trainkit.store.cache import load_cached, try_to_cache
from trainkit.store.files import cache_dir, digest

MOST_SEARCHED = 10_000  # images, at the start of a job
SIDE = 16  # of a thumbnail
TOLERANCE = 0.1  # the distance between the thumbnails of two copies, as a share of their contrast
NEIGHBOURS = 6
ORIGINALS = {"", "color", "colour", "rgb", "original", "raw", *c.IMAGE_WORDS}  # the version to keep


class _Look(NamedTuple):
    pixels: bytes  # a digest
    thumbnail: np.ndarray
    contrast: float
    size: tuple[int, ...]
    lossy: bool


def _look(item: Item, bands: str | None) -> _Look | None:
    try:
        image, size, lossy = open_small(item, 4 * SIDE, bands)
    except BadImage:
        return None
    brightness, *colours = image.resize((SIDE, SIDE), Image.Resampling.BILINEAR).convert("YCbCr").split()
    grey = np.asarray(brightness, np.float32).ravel()
    coarse = [4 * np.asarray(colour.reduce(4), np.float32).ravel() for colour in colours]  # JPEG keeps little colour
    pixels = hashlib.sha256(image.tobytes() + repr(size).encode()).digest()
    return _Look(pixels, np.concatenate([grey, *coarse]), float(np.linalg.norm(grey - grey.mean())), size, lossy)


def copies_among(splits: Sequence[Items], bands: str | None) -> np.ndarray:
    """For each image of the splits in turn, a number that its copies share.

    A copy has the same pixels, or was resized or saved with loss, and has nearly the same thumbnail.
    """
    from sklearn.neighbors import NearestNeighbors  # slow to import

    with ThreadPoolExecutor(4) as pool:  # Pillow decodes without Python's lock
        places = [(items, row) for items in splits for row in range(len(items))]
        looks = list(pool.map(lambda place: _look(place[0][place[1]], bands), places))
    firsts: dict[bytes, int] = {}
    links = [(firsts.setdefault(look.pixels, row), row) for row, look in enumerate(looks) if look]
    # A flat or a tiny image looks like too many others.
    usable = {row: look for row in firsts.values() if (look := looks[row]) and look.contrast > 4 * SIDE}
    usable = {row: look for row, look in usable.items() if min(look.size) >= SIDE}
    if len(usable) > 1:
        rows = list(usable)
        thumbnails = np.stack([look.thumbnail for look in usable.values()])
        search = NearestNeighbors(n_neighbors=min(NEIGHBOURS, len(rows) - 1)).fit(thumbnails - thumbnails.mean(0))
        for row, distances, nearest in zip(rows, *search.kneighbors(), strict=True):
            for distance, place in zip(distances, nearest, strict=True):
                one, other = usable[row], usable[rows[place]]
                was_changed = one.size != other.size or one.lossy or other.lossy
                if was_changed and distance < TOLERANCE * min(one.contrast, other.contrast):
                    links.append((row, rows[place]))
    return _connected(links, len(looks))


def _connected(links: Sequence[tuple[int, int]], count: int) -> np.ndarray:
    from scipy.sparse import coo_array, csgraph

    ends = np.array(links, np.int64).reshape(-1, 2).T
    return csgraph.connected_components(coo_array((np.ones(len(links)), ends), (count, count)))[1].astype(np.int64)


def find_groups(
    splits: Sequence[Items], named: np.ndarray | None, revision: str, bands: str | None, most: float = MOST_SEARCHED
) -> np.ndarray | None:
    """A number for each image of the splits, which copies and the rows of a `named` group share. None if none do."""
    count = sum(map(len, splits))
    keys = [] if named is None else [named.tolist()]
    if count <= most and not isinstance(splits[0], np.ndarray):  # a published dataset stays as it is
        path = cache_dir() / "copies" / f"{digest(revision, bands, SIDE, TOLERANCE)}.npy"
        cached = load_cached(path, (count,))
        keys.append((cached.array if cached else copies_among(splits, bands)).tolist())
        if not cached:
            try_to_cache(path, np.array(keys[-1]), {})
    links = []
    for values in keys:
        firsts: dict[object, int] = {}
        links += [(firsts.setdefault(value, row), row) for row, value in enumerate(values) if value != ""]
    links = [(first, row) for first, row in links if first != row]
    return _connected(links, count) if links else None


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
    image = open_small(item, 128)[0]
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
