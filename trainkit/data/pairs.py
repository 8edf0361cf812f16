"""Files that pair up by name. Masks are no examples, and the versions of one picture stay on one side of a split."""

import re
from collections import defaultdict
from typing import NamedTuple

import numpy as np
import pandas as pd
from PIL import Image

from trainkit.data import columns as c
from trainkit.data.columns import MASK_WORDS, ROW, Table, paste, words_of
from trainkit.data.images import Item, open_small
from trainkit.errors import UserError
from trainkit.store.fingerprints import spread

SIDE = 16  # of a thumbnail
ORIGINALS = {"", "color", "colour", "rgb", "original", "raw", *c.IMAGE_WORDS}  # the version to keep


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


class _Preview(NamedTuple):
    thumbnail: np.ndarray
    is_mask: bool  # it has a few values, in flat regions
    is_photo: bool

    def likeness(self, other: "_Preview") -> float:
        """Their correlation where neither is black, as a background that was cut out is."""
        from scipy.ndimage import minimum_filter  # slow to import

        one, two = (preview.thumbnail @ (0.299, 0.587, 0.114) for preview in (self, other))
        shown = minimum_filter(np.minimum(one, two), 3) > 20
        shown |= shown.mean() < 0.2
        one, two = (grey[shown] - grey[shown].mean() for grey in (one, two))
        return float(one @ two / (1e-6 + np.linalg.norm(one) * np.linalg.norm(two)))


def _preview(item: Item) -> _Preview:
    image = open_small(item, 128, white=0).image
    pixels = np.asarray(image.resize((min(128, image.width), min(128, image.height)), Image.Resampling.NEAREST))
    commonest = np.sort(np.bincount(pixels.ravel()))[-8:].sum() / pixels.size
    is_flat = (pixels[:, 1:] == pixels[:, :-1]).sum() > 0.75 * pixels[:, 1:].size
    thumbnail = np.asarray(image.resize((SIDE, SIDE), Image.Resampling.BILINEAR), np.float32)
    return _Preview(thumbnail, commonest > 0.9 and is_flat, commonest < 0.6)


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
    pairs = [pairs[place] for place in spread(len(pairs), 12)]
    for pair in pairs:
        try:
            one, other, *neighbours = (_preview(table.items[row]) for row in (*pair.rows, *pair.neighbours))
        except UserError:  # decoding counts it later, or asks for its flag
            continue
        copies += np.abs(one.thumbnail - other.thumbnail).mean() < 4
        if (one.is_mask and other.is_photo) or (one.is_photo and other.is_mask):
            masks.append(pair.values[int(other.is_mask)])
        elif one.likeness(other) > max(map(one.likeness, neighbours), default=0.8) + 0.1:
            versions.append(max(pair.values, key=lambda value: (value.lower() not in ORIGINALS, value)))
    is_found = len(masks) >= max(2, len(pairs) / 2) or len(masks + versions) >= max(4, 0.6 * len(pairs))
    are_copies = copies > len(pairs) / 2
    if is_found:
        return set(masks or versions), are_copies
    return set(), are_copies


def check_pairs(table: Table, accepted: set[str], as_label: set[str], flag: str = "--where") -> list[str]:
    """Stop at files that pair up as images and masks do. Returns the columns in which the kept versions differ.

    Names alone are no evidence among folders, as classes often number their files from 1.

    Args:
        table: the rows that would be used.
        accepted: the columns whose values the user has chosen.
        as_label: those that the user has made the label.
        flag: the one that chooses rows.
    """
    if table.names is None:
        return []
    found, sampled = _pairs(table, table.names.loc[table.frame.index])
    is_dataset = flag == "--where"  # among samples, a near copy is the real image beside its reconstruction
    versions = []
    for column, pairs in sorted(found.items(), key=lambda each: np.mean([pair.differences for pair in each[1]])):
        is_only_level = table.folders == [column]
        dropped = set(filter(None, (_by_words(pair, column, is_only_level) for pair in pairs)))
        is_kept = column in accepted or column in as_label or table.literal
        if not dropped and len(pairs) > 1:
            dropped, are_copies = _by_pixels(table, pairs)
            row_counts = _label_rows(table, pairs)
            is_kept |= row_counts == {2}  # a label file names each of them
            is_kept |= is_dataset and are_copies and column not in table.folders and 1 not in row_counts

        # Most files have a namesake with another ending, though the pixels do not show why.
        are_most = 2 * sum(pair.differences == 1 for pair in pairs) > sampled and len(pairs) > 1
        is_by_names = not dropped and are_most and column in ("suffix", "extension")
        if is_by_names and (column in accepted or not is_kept):
            dropped = {max(pair.values) for pair in pairs}

        if dropped and is_kept:
            versions.append(column)
        elif dropped:
            one, other = (table.items[row] for row in next(pair for pair in pairs if dropped & {*pair.values}).rows)
            choices = _choices(table, column, pairs, dropped, flag)
            if is_by_names and is_dataset:
                choices.insert(1, paste("--label-column", column))
            problem = f"the files pair up as images and their masks or versions do, such as {one} and {other}"
            raise table.undecided(problem, *choices)
    return versions


def _label_rows(table: Table, pairs: list[_Pair]) -> set[int]:
    """By how many rows of the label files the pairs are named."""
    if ROW not in table.frame:
        return set()
    return {table.frame[ROW][list(pair.rows)].nunique() for pair in pairs}


def _choices(table: Table, column: str, pairs: list[_Pair], dropped: set[str], flag: str) -> list[str]:
    """Without the further versions; each version alone; and all of them."""
    conditions = sorted(f"{column}!={value}" for value in dropped)
    if column in table.folders:
        kept = set(table.frame[column].unique()) - dropped
        if len(kept) == 1:
            conditions = [f"{column}={min(kept)}"]
    values = sorted({value for pair in pairs for value in pair.values})[:6]
    return [paste(flag, *conditions), *(paste(flag, f"{column}={value}") for value in (*values, "*"))]


def version_keys(table: Table, columns: list[str]) -> pd.Series | None:
    """A number for each row, which the files share whose names differ only in `columns`."""
    if not columns or table.names is None:
        return None
    frame = table.frame[["split", *table.folders]].join(c.name_columns(table.names.loc[table.frame.index]))
    shared = [name for name in frame if name not in ("split", "extension", *columns)]
    keys = frame.groupby(shared, observed=True).ngroup()

    # One name in two splits shows that each numbers its own files. If those are one picture, they are copies anyway.
    splits_of_name = frame.groupby([*shared, *columns], observed=True).split.transform("nunique")
    restarts = (splits_of_name > 1).groupby(keys).transform("any")
    return keys * (len(frame.split.cat.categories) + 1) + restarts * (frame.split.cat.codes + 1)
