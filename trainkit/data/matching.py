"""Which images a label file speaks of: its header, its column of names, and the image of each row."""

import re
import unicodedata
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from trainkit.data.columns import Reading, Undecided, called, paste, split_word, values_of, words_of
from trainkit.data.files import MAX_DEPTH, Listing, is_image, normal
from trainkit.data.sheets import as_text
from trainkit.errors import blame
from trainkit.store.fingerprints import spread

HEADER_ROWS = 1000  # the header is among this many at the top, or above the first row that names an image
FIRST_COLUMNS = 64  # among which that of the images lies
NAME_WORDS = {"file", "filename", "path", "filepath", "image", "img", "id", "name"}


class Finder:
    """Finds an image by the end of its path, in any case, with or without the extension or leading zeros."""

    def __init__(self, listing: Listing) -> None:
        self.paths = [normal(path) for path in listing.images.relative()]
        self.ends: dict[int, dict[str, list[int]]] = {}  # by how many parts of a path they have

    def find(self, cell: str) -> list[int]:
        *folders, name = parts = re.split(r"[/\\]+", cell.removeprefix("./"))
        is_foreign = re.match(r"/|\w+:[/\\]", cell) and not any(map(split_word, folders))  # from another machine
        for length in range(min(len(parts), MAX_DEPTH + 1), 0, -1):
            found = self._ending_in(parts[-length:])
            if length < len(parts) and not is_foreign:  # the cell has more folders, so the path must have no others
                found = [at for at in found if self.paths[at].count("/") == length - 1]
            if found:
                return found
        uploaded = re.match(r"[0-9a-f]{8}-(.+)", name)  # Label Studio's prefix
        return self.find(uploaded[1]) if uploaded else []

    def _ending_in(self, parts: list[str]) -> list[int]:
        length = len(parts)
        if length not in self.ends:
            self.ends[length] = defaultdict(list)
            for at, path in enumerate(self.paths):
                if path.count("/") >= length - 1:
                    self.ends[length][_key(path.split("/")[-length:])].append(at)
        return self.ends[length].get(_key(parts), [])


def _key(parts: list[str]) -> str:
    name = unicodedata.normalize("NFKC", parts[-1]).rstrip(".")
    stem = name.rpartition(".")[0] if is_image(name) else name
    return "/".join([*parts[:-1], without_zeros(stem)]).casefold()


def without_zeros(text: str) -> str:
    """A spreadsheet saves 007 as 7."""
    if text.isdigit():
        return text.lstrip("0") or "0"
    return text


def mentions_images(file: Path, finder: Finder) -> bool:
    """Whether the first MiB of any file has the names of images."""
    with blame(f"cannot read {file}", OSError), file.open("rb") as stream:
        text = as_text(stream.read(2**20), errors="replace")
    words = set(re.findall(r"""[^\s,;|"'<>=]+""", text))
    words |= set(map(str.strip, re.split(r"""[\n\t,;|"'<>=]""", text)))
    words |= set(re.findall(r"(?m)^.*?\.\w+\b", text))  # a path with spaces
    undecodable = [word for word in words if "\N{REPLACEMENT CHARACTER}" in word and is_image(word)]
    return bool(undecodable) or names_images(words, finder)


def names_images(words: Any, finder: Finder) -> bool:
    """Whether two do. A bare number does not count, as it could count anything."""
    found = (word for word in words if not re.fullmatch(r"[1-9]\d*|0", word) and finder.find(normal(word)))
    return next(found, None) is not None and next(found, None) is not None


def under_header(cells: pd.DataFrame, finder: Finder, file: Path) -> tuple[pd.DataFrame, int]:
    """The table with its columns' names, and the number of title rows above it.

    The header is the row with the most words above any that names an image. Without one the columns are numbered.
    """
    numbered = [f"column{number + 1}" for number in range(cells.shape[1])]
    first = _first_row_of_images(cells, finder)
    places = sorted({*range(first)[:HEADER_ROWS], *range(first)[-HEADER_ROWS:]})
    above = dict(zip(places, cells.iloc[places].to_numpy().tolist(), strict=True))

    def merit(place: int) -> tuple[int, int]:
        words = [cell for cell in above[place] if cell and not cell.isdigit() and not is_image(cell)]
        return len(words), sum(bool(NAME_WORDS & words_of(word)) for word in words)

    place = max(above, key=merit, default=None)
    if place is None or any(map(is_image, above[place])):
        return cells.set_axis(numbered, axis=1), 0

    header = above[place]
    body = cells.iloc[place + 1 :]
    # As in R and pandas, a header that is one cell short has no name for the first column.
    is_short = not header[-1] and all(header[:-1]) and not NAME_WORDS & words_of(header[0])
    if is_short and (body.iloc[:, -1] != "").all() and body.iloc[:, 0].head().map(is_image).all():
        header = ["file", *header[:-1]]

    columns: dict[str, pd.Series] = {}
    for name, number, (_, column) in zip(header, numbered, body.items(), strict=True):
        if not name or name.startswith("Unnamed:"):
            values = values_of(column)
            if not values or (len(values) == len(column) and all(map(str.isdigit, values))):
                continue  # the rows' numbers
            name = number
        if name in columns and column.tolist() != columns[name].tolist():
            raise Undecided(f"{file} has two different columns that are called {name}: rename one")
        columns[name] = column
    return pd.DataFrame(columns), place


def _first_row_of_images(cells: pd.DataFrame, finder: Finder) -> int:
    """A long table is searched at its top, and then in ever larger steps. Its length if no row names an image."""
    places = [*range(min(len(cells), 10 * HEADER_ROWS)), *spread(len(cells), HEADER_ROWS).tolist()]
    for start in range(0, len(places), 100):
        some = places[start : start + 100]
        for place, row in zip(some, cells.iloc[some, :FIRST_COLUMNS].to_numpy(), strict=True):
            is_a_count = len(row) > 2 and row[0].isdigit() and not any(row[1:])  # of the rows, above the header
            if not is_a_count and any(map(finder.find, row)):
                return place
    return min(len(cells), HEADER_ROWS)


def image_column(rows: pd.DataFrame, finder: Finder, reading: Reading, file: Path) -> str | None:
    """The one asked for, or the one that names the most images."""
    if reading.image_column:
        return called(rows, [reading.image_column])
    sample = rows.iloc[spread(len(rows), 2000), :FIRST_COLUMNS]
    values = {name: column[column != ""].unique().tolist() for name, column in sample.items()}
    named = [name for name in sample if NAME_WORDS & words_of(name)]
    written_out = [name for name in sample if values[name] and all(map(is_image, values[name]))]
    numbers = [name for name in sample if all(map(str.isdigit, values[name]))]
    counting = set(numbers) - {*named, *sample.columns[:1]}  # a bare number may count anything

    hits = {name: sum(map(bool, map(finder.find, values[name]))) for name in sample if name not in counting}
    most = max(hits.values(), default=0)
    candidates = sorted((name for name in hits if 0 < most <= 2 * hits[name]), key=lambda name: -hits[name])
    for preferred in (written_out, named):
        candidates = [name for name in candidates if name in preferred] or candidates
    if not candidates:
        return None

    best, *rivals = candidates
    if hits[best] <= 2:
        return best
    if best in numbers:
        rivals += written_out
    for rival in rivals:
        pairs = zip(map(finder.find, sample[best]), map(finder.find, sample[rival]), strict=True)
        if not hits[rival] or any(ours and theirs and ours != theirs for ours, theirs in pairs):
            problem = f"{best!r} and {rival!r} of {file.name} could both name images"
            raise Undecided(problem, paste("--image-column", best), paste("--image-column", rival))
    return best


def match_rows(
    rows: pd.DataFrame, column: str, home: str, splits: Any, kinds: np.ndarray, finder: Finder
) -> np.ndarray:
    """Pairs of a row's position and an image's. `splits` are the rows' kinds of split, and `kinds` the images'."""
    present = set(kinds)
    pairs = []
    for row, (cell, split) in enumerate(zip(rows[column], splits, strict=True)):
        found = finder.find(cell)
        if split:  # a split's rows speak of its folder. If it has none, they speak of the training folder
            wanted = split if split in present else "train"
            found = [at for at in found if kinds[at] == wanted or finder.paths[at] == cell]
        if len(found) > 1:
            paths = {at: f"/{finder.paths[at]}" for at in found}
            found = [at for at in found if re.search(rf"/{re.escape(Path(cell).name)}(\.\w+)?$", paths[at])] or found
            found = [at for at in found if paths[at].startswith(home)] or found
            cells = set(rows.iloc[row])
            found = [at for at in found if cells & set(paths[at].split("/")[1:-1])] or found
        pairs += [(row, at) for at in found]
    return np.array(pairs, np.int64).reshape(-1, 2)
