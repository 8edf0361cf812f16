"""Tables of labels beside a folder of images, as Kaggle, `datasets` and spreadsheets write them."""

import re
import shlex
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from trainkit.data.images import EXTENSIONS, HEIC
from trainkit.data.sources.cells import read_cells
from trainkit.data.sources.label_kinds import as_class, labels_in
from trainkit.data.sources.listing import NONE, Reading, normal, some
from trainkit.data.sources.scan import is_image
from trainkit.data.sources.splits import TRAINING, split_word, words_of
from trainkit.errors import UserError

LABEL_COLUMNS: tuple[str, ...] = (
    "label",
    "fine_label",
    "labels",
    "class",
    "cls",
    "class_name",
    "label_name",
    "category",
    "target",
)
LABEL_COLUMNS += ("choice",)  # Label Studio's
GROUP_WORDS = {"patient", "subject", "participant", "person", "video", "clip", "lesion", "slide", "study", "case"}
GROUP_WORDS |= {"group", "session", "sequence", "series", "speaker", "specimen"}
NAME_COLUMNS = ("file_name", "filename", "file", "image_path", "file_path", "filepath", "path", "image", "img", "id")
NAME_WORDS = {"file", "filename", "path", "image", "img", "id", "name"}
SPLIT_COLUMNS = ("split", "set", "subset", "usage", "data_set", "partition")
MISSING = re.compile(r"|nan|n/?a|null|#[a-z/0]+[!?]?", re.IGNORECASE)  # the last are a spreadsheet's errors
TABLES = (".csv", ".tsv", ".jsonl", ".parquet")
TEXTS = (".txt", ".json", ".lst", ".list", ".xml", ".yaml", ".yml")  # which count only if they name images
SPREADSHEETS = (".xlsx", ".xls", ".ods", ".mat")  # which are not read
TOP_ROWS = 20  # among which the header lies


class Row(NamedTuple):
    label: str | None
    split: str | None  # by its split column
    group: str = ""


class Table(NamedTuple):
    path: Path
    column: str | None  # that has the labels
    rows: dict[int, Row]  # by the image's position
    unmatched: list[str]  # rows that name no image
    doubt: str = ""  # why it has no label column
    guessed: bool = False  # its label column is only the one that was left
    grouped: bool = False  # it has --group-column


def may_hold_labels(file: Path) -> bool:
    """A sample submission's labels are made up. Credits, checksums and boxes say nothing of classes or splits."""
    if re.search(r"submission|prediction|licen[cs]e|readme|credit|attribution|md5|sha\d|boxes|bbox", file.stem.lower()):
        return False
    return file.suffix.lower() in (*TABLES, *TEXTS, *SPREADSHEETS)


def column_key(name: object) -> str:
    return re.sub(r"[\s-]+", "_", unicodedata.normalize("NFKC", str(name)).strip().lower())


class Finder:
    """Finds an image by its path or its name, with or without the extension."""

    def __init__(self, root: Path, paths: Sequence[str]) -> None:
        self.root = root
        self.paths = [normal(path) for path in paths]
        self.by_stem: dict[str, list[int]] = defaultdict(list)
        self.by_number: dict[str, list[int]] = defaultdict(list)  # a spreadsheet drops leading zeros
        for position, path in enumerate(self.paths):
            stem = _without_extension(path.rpartition("/")[2])
            self.by_stem[stem].append(position)
            if stem.isdigit():
                self.by_number[stem.lstrip("0")].append(position)

    def find(self, cell: str) -> list[int]:
        cell = cell.replace("\\", "/").removeprefix("./")
        folders, _, name = cell.rpartition("/")
        stem = _without_extension(name)
        if stem not in self.by_stem:
            stem = re.sub(r"^[0-9a-f]{8}-", "", stem)  # Label Studio's prefix for an upload
        found = self.by_stem.get(stem, [])
        if not found and stem.isdigit() and stem == (stem.lstrip("0") or "0"):
            found = self.by_number.get(stem.lstrip("0"), [])
        if folders:  # one path must end with the other, unless it is from another machine
            alike = [at for at in found if _share_an_end(f"/{folders}/", f"/{self.paths[at]}".rpartition("/")[0] + "/")]
            is_foreign = re.match(r"/|\w+:/", cell) and not any(map(split_word, folders.split("/")))
            found = found if is_foreign and not alike else alike
        return [at for at in found if self.paths[at].endswith(name)] or found


def _share_an_end(one: str, other: str) -> bool:
    return one.endswith(other) or other.endswith(one)


def _without_extension(name: str) -> str:
    stem, dot, extension = name.rpartition(".")
    return stem if dot and f".{extension.lower()}" in EXTENSIONS | HEIC else name


def read_table(path: Path, finder: Finder, allowed: Callable[[str | None], Sequence[range]], reading: Reading) -> Table:
    """Match a table's rows to images. `allowed` gives the positions where a split's rows may look, in turn."""
    cells = read_cells(path)
    if not cells:
        return Table(path, None, {}, [])
    header, body = _header_and_body(cells, finder)
    splits = _split_column(header, body)

    def split_of(row: list[str]) -> str | None:
        return None if splits is None else _split_named(header[splits], row[splits])

    def images_of(row: list[str], column: int) -> list[int]:
        found = finder.find(row[column])
        inside = ([at for at in found if at in positions] for positions in allowed(split_of(row)))
        return next(filter(None, inside), [])

    names = _name_column(header, body, images_of, reading, path)
    free = [place for place in range(len(header)) if place not in (names, splits) and any(row[place] for row in body)]
    groups = _first_named(header, [column_key(reading.group_column)]) if reading.group_column else None
    alike = [place for place in free if is_group(header[place], [row[place] for row in body])]
    free = [place for place in free if place != groups]
    labels = _labels(header, body, [place for place in free if place not in alike] or free, reading)
    warn_of_groups([header[place] for place in alike if labels.guessed or header[place] != labels.column], reading)
    table = Table(path, labels.column, {}, [], labels.doubt, labels.guessed, groups is not None)
    for row, label in zip(body, labels.values, strict=True):
        found = images_of(row, names)
        if len(found) > 1:  # the path from the table's own folder is the likeliest meaning
            found = [at for at in found if finder.root / finder.paths[at] == path.parent / row[names]] or found
        if len(found) > 1:
            twins = some([finder.paths[at] for at in found])
            raise UserError(f"{path}: {row[names]} could be {twins}: write paths in it, or give --label-table none")
        if not found:
            table.unmatched.extend(filter(None, [row[names]]))
            continue
        entry = Row(None if MISSING.fullmatch(label) else label, split_of(row), "" if groups is None else row[groups])
        first = table.rows.setdefault(found[0], entry)
        if first[1:] != entry[1:] or (first.label != entry.label and reading.label_kind == "classes"):
            raise UserError(f"{path} has two rows for {row[names]} that differ: keep one")
        if first.label != entry.label:
            both = [each for name in (first.label, entry.label) if name for each in labels_in(name)]
            table.rows[found[0]] = first._replace(label=as_class(both))
    return table


def is_group(column: str, values: Sequence[object]) -> bool:
    return bool(GROUP_WORDS & set(words_of(column))) and 2 < len(set(values)) < len(values)


def warn_of_groups(columns: Sequence[str], reading: Reading) -> None:
    if columns and not reading.group_column:
        reading.warn(
            f"images with the same {columns[0]} may lie on both sides of the split, which flatters a score: give "
            f"--group-column {shlex.quote(columns[0])}, or --group-column none"
        )


def _header_and_body(cells: list[list[str]], finder: Finder) -> tuple[list[str], list[list[str]]]:
    """The header is the row with the most familiar names, or else the fullest, above any row that names an image."""
    known = NAME_COLUMNS + LABEL_COLUMNS
    top = cells[:TOP_ROWS]
    first_image = next((place for place, row in enumerate(top) if any(map(finder.find, row))), len(top))
    if first_image == 0:
        return [str(number) for number in range(1, len(cells[0]) + 1)], cells

    def merit(place: int) -> tuple[int, int]:
        return sum(column_key(cell) in known for cell in top[place]), sum(map(bool, top[place]))

    place = max(range(first_image), key=merit)
    return cells[place], cells[place + 1 :]


def _first_named(header: Sequence[str], wanted: Iterable[str]) -> int | None:
    keys = [column_key(name) for name in header]
    return next((keys.index(name) for name in wanted if name in keys), None)


def _split_column(header: list[str], body: list[list[str]]) -> int | None:
    """One with a familiar name, one such as is_valid, or one whose values are splits of both kinds."""
    for place, name in enumerate(map(column_key, header)):
        if name in SPLIT_COLUMNS or (name.startswith("is_") and split_word(name)):
            return place
        values = {row[place] for row in body} - {""}
        words = list(map(split_word, values)) if len(values) <= 5 and name not in LABEL_COLUMNS else []
        if all(words) and {word in TRAINING for word in words} == {True, False}:
            return place
    return None


def _split_named(column: str, cell: str) -> str:
    word = split_word(column) if column_key(column).startswith("is_") else None
    if word is None:
        return cell
    if cell.lower() in ("1", "true", "yes"):
        return word
    return "test" if word in TRAINING else "train"


def _name_column(
    header: list[str],
    body: list[list[str]],
    images_of: Callable[[list[str], int], list[int]],
    reading: Reading,
    path: Path,
) -> int:
    """The one asked for, or the one that names the most images. Row numbers match numbered files too."""
    if reading.image_column:
        asked = _first_named(header, [column_key(reading.image_column)])
        if asked is None:
            raise UserError(f"--image-column {reading.image_column} is not a column of {path}: {some(header, 12)}")
        return asked
    spread = body[:: len(body) // 2000 + 1]
    found = [[images_of(row, place) for row in spread] for place in range(len(header))]
    hits = [len({at for images in column for at in images}) for column in found]
    candidates = [place for place in range(len(header)) if 2 * hits[place] >= max(hits)]
    named = [place for place in candidates if NAME_WORDS & set(words_of(header[place]))]
    best, *rivals = sorted(named or candidates, key=lambda place: -hits[place])
    files = [place for place in range(len(header)) if all(is_image(Path(row[place])) for row in spread if row[place])]
    files = [place for place in files if any(row[place] for row in spread)]
    if written_out := [place for place in files if place in candidates and hits[place]]:
        best, *rivals = sorted(written_out, key=lambda place: -hits[place])
    elif all(row[best].isdigit() for row in spread):  # a bare number may count anything, such as a tool's tasks
        rivals += files
    for rival in rivals if hits[best] > 2 else []:
        if not hits[rival] or any(a and b and a != b for a, b in zip(found[rival], found[best], strict=True)):
            raise UserError(
                f"{path}: {header[best]!r} and {header[rival]!r} could both name images: give --image-column"
            )
    return best


class _Labels(NamedTuple):
    values: list[str]  # of each row; empty where it has none
    column: str | None = None
    doubt: str = ""
    guessed: bool = False


def _labels(header: list[str], body: list[list[str]], free: list[int], reading: Reading) -> _Labels:
    """From the column asked for, one with a familiar name, columns of 0 and 1, or the only one whose values repeat."""
    nothing = [""] * len(body)
    if reading.label_column == NONE:
        return _Labels(nothing)
    place = _first_named(header, [column_key(reading.label_column)] if reading.label_column else LABEL_COLUMNS)
    if place is None and reading.label_column:
        return _Labels(nothing, doubt=f"--label-column {reading.label_column} is not among {some(header, 12)}")

    has_header = header[0] != "1"  # without one, a box's numbers may follow the label
    guessed = place is None
    if place is None:
        free = [each for each in free if header[each] and not header[each].startswith("Unnamed:")]  # pandas' index
        if not free:
            return _Labels(nothing)
        is_binary = all(row[each].lower() in ("0", "1", "false", "true") for row in body for each in free)
        if len(free) > 1 and is_binary and has_header:
            lists = [[header[each] for each in free if row[each].lower() in ("1", "true")] for row in body]
            values = [labels[0] if len(labels) == 1 else as_class(labels) for labels in lists]
            return _Labels(values, "that holds a 1", guessed=True)
        place = free[0]
    values = [row[place] for row in body]
    if header[place] == "PredictionString":  # Kaggle's ImageNet: a class, then its boxes
        values = [value.partition(" ")[0] for value in values]

    are_flags = guessed and is_binary and sum(len({row[each] for row in body}) > 1 for each in free) > 1
    if guessed and (are_flags or (has_header and len(free) > 1) or len(set(values)) > max(2, 0.8 * len(values))):
        columns = some([header[each] for each in free], 12)
        return _Labels(nothing, doubt=f"none of its columns ({columns}) is clearly the label")
    if any(value.startswith(("[", "{")) and labels_in(value) == [value] for value in set(values)):
        return _Labels(nothing, doubt=f"the column {header[place]} holds records, and not labels")
    return _Labels(nothing if set(values) == {"-1"} else values, header[place], guessed=guessed)


def warn_of_twins(classes: Iterable[str], reading: Reading) -> None:
    spellings = defaultdict(list)
    for name in classes:
        spellings[unicodedata.normalize("NFKC", name).casefold().strip(" .,;")].append(name)
    for names in spellings.values():
        if len(names) > 1:
            reading.warn(f"the labels {names[0]!r} and {names[1]!r} are two classes: if they are one, spell them alike")
            return
