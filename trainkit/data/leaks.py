"""Which images belong together, and so must not lie on both sides of a split: copies, and the rows of one group."""

import hashlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from PIL import Image

from trainkit.data.images import BadImage, Item, open_small
from trainkit.data.sources.listing import Source
from trainkit.data.sources.scan import Files
from trainkit.errors import say
from trainkit.store.cache import load_cached, try_to_cache
from trainkit.store.files import cache_dir, digest

MOST_SEARCHED = 10_000  # images, at the start of a job
SIDE = 16  # of a thumbnail
TOLERANCE = 0.1  # the distance between the thumbnails of two copies, as a share of their contrast
NEIGHBOURS = 6


class _Look(NamedTuple):
    pixels: bytes  # a digest
    thumbnail: np.ndarray
    contrast: float
    size: tuple[int, ...]
    lossy: bool


def _look(item: Item) -> _Look | None:
    try:
        image, size, lossy = open_small(item, 4 * SIDE)
    except BadImage:
        return None
    brightness, *colours = image.resize((SIDE, SIDE), Image.Resampling.BILINEAR).convert("YCbCr").split()
    grey = np.asarray(brightness, np.float32).ravel()
    coarse = [4 * np.asarray(colour.reduce(4), np.float32).ravel() for colour in colours]  # JPEG keeps little colour
    pixels = hashlib.sha256(image.tobytes() + repr(size).encode()).digest()
    return _Look(pixels, np.concatenate([grey, *coarse]), float(np.linalg.norm(grey - grey.mean())), size, lossy)


def copies_among(splits: Sequence) -> np.ndarray:
    """For each image of the splits in turn, a number that its copies share.

    A copy has the same pixels, or was resized or saved with loss, and has nearly the same thumbnail.
    """
    from sklearn.neighbors import NearestNeighbors  # slow to import

    with ThreadPoolExecutor(4) as pool:  # Pillow decodes without Python's lock
        places = [(items, row) for items in splits for row in range(len(items))]
        looks = list(pool.map(lambda place: _look(place[0][place[1]]), places))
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


def find_groups(source: Source, most: float = MOST_SEARCHED) -> np.ndarray | None:
    """A number for each image of both splits, which those that belong together share. None if each is alone."""
    splits = [listing.items for listing in source.listings]
    count = sum(map(len, splits))
    keys: list = []
    if count <= most and not isinstance(splits[0], np.ndarray):  # a published dataset stays as it is
        path = cache_dir() / "copies" / f"{digest(source.revision, SIDE, TOLERANCE)}.npy"
        cached = load_cached(path, (count,))
        keys.append((cached.array if cached else copies_among(splits)).tolist())
        if not cached:
            try_to_cache(path, np.array(keys[0]), {})
    if any(listing.groups is not None for listing in source.listings):
        named = [[""] * len(each.items) if each.groups is None else each.groups.tolist() for each in source.listings]
        keys.append([name for names in named for name in names])

    links = []
    for values in keys:
        firsts: dict[object, int] = {}
        links += [(firsts.setdefault(value, row), row) for row, value in enumerate(values) if value != ""]
    links = [(first, row) for first, row in links if first != row]
    return _connected(links, count) if links else None


def describe_leaks(source: Source, groups: np.ndarray | None, leaked: np.ndarray | None) -> None:
    count = sum(len(listing.items) for listing in source.listings)
    if leaked is not None and leaked.any():
        say(
            f"warning: {leaked.sum():,} evaluation images are copies of training images, or in their groups. They "
            "flatter `accuracy`, and `accuracy_without_copies` leaves them out, if any others remain"
        )
    elif groups is not None and source.val is None:
        say(f"note: the {count:,} images are {groups.max() + 1:,} groups or sets of copies, none of which is divided")
    elif count > MOST_SEARCHED and source.train.groups is None and isinstance(source.train.items, Files):
        say("note: these are too many to search for copies now; python -m trainkit.data --write-table does that")
