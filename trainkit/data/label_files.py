"""Label files, as Kaggle, `datasets` and spreadsheets write them: each column becomes a column of the images."""

import io
import json
import re
import unicodedata
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from trainkit.data import columns as c
from trainkit.data.columns import NONE, ROW, Reading, Table, as_column, called, paste, some, split_word, words_of
from trainkit.data.files import ENDINGS, Listing, is_image, normal
from trainkit.errors import UserError, blame, say
from trainkit.store.files import from_cell
from trainkit.store.fingerprints import spread

MAX_BYTES = 2**30
TOP_ROWS = 1000  # among which the header lies
FIRST_COLUMNS = 64  # among which that of the images lies
OWN_COLUMNS = ["file", "label", "split", "group"]  # those of --write-table
TABLES = (".csv", ".tsv", ".jsonl", ".parquet", ".xlsx", ".xls", ".ods", ".mat")  # the last three stop a classifier
TEXTS = (".txt", ".json", ".lst", ".list", ".xml", ".yaml", ".yml")  # which count only if they name images
# A sample submission's labels are made up. Credits, checksums and boxes say nothing of classes or splits.
UNRELATED = r"submission|prediction|licen[cs]e|readme|credit|attribution|md5|sha\d|boxes|bbox"
LABEL_WORDS = {"label", "labels", "annotations", "solution", "metadata", "truth", "list"}
NAME_WORDS = {"file", "filename", "path", "filepath", "image", "img", "id", "name"}
ENDING = re.compile(f"(?i)({'|'.join(map(re.escape, ENDINGS))})$")


def label_files(listing: Listing, reading: Reading) -> list[Path]:
    """The one that was asked for comes first, and then only those of evaluation splits join it."""
    found = [file for file in listing.others if file.suffix.lower() in TABLES + TEXTS]
    found = [file for file in found if not re.search(UNRELATED, file.stem.lower())]
    if len(found) > 10:  # an image's own caption or boxes
        stems = {name.rpartition(".")[0] for name in listing.names.to_pylist()}
        found = [file for file in found if normal(file.stem) not in stems]
    if reading.label_table in (None, NONE):
        return [] if reading.label_table else found
    for path in (listing.images.root / str(reading.label_table), Path(str(reading.label_table)).expanduser()):
        if path.is_file():
            others = [file for file in found if split_word(file.stem) in c.EVALUATION or _typed_as(file.stem, reading)]
            return [path, *(file for file in others if not file.samefile(path))]
    raise UserError(f"--label-table {reading.label_table}: no such file, in {listing.images.root} or here")


def is_named_for_labels(file: Path) -> bool:
    return bool(split_word(file.stem.replace("trainval", "train")) or LABEL_WORDS & words_of(file.stem))


def _typed_as(stem: str, reading: Reading) -> str | None:
    typed = filter(None, (reading.eval_split, reading.train_split))
    return next((name for name in typed if stem.lower() in (Path(name).stem.lower(), name.lower())), None)


def read_sheets(path: Path) -> dict[str, pd.DataFrame]:
    """The cells as text, with any header among them. Each sheet, or each split of a JSON file, is under its name."""
    kind = path.suffix.lower()
    with blame(f"cannot read {path}, which should be CSV in UTF-8, JSON, parquet or .xlsx", Exception):
        if path.stat().st_size > MAX_BYTES:
            raise ValueError("it is over 1 GiB")
        if kind in TABLES[4:]:
            sheets = pd.read_excel(path, None, header=None, dtype=str, na_filter=False, engine="openpyxl")
        elif kind == ".parquet":
            sheets = {"": _with_header(pd.read_parquet(path, dtype_backend="pyarrow"))}
        elif kind == ".jsonl":
            sheets = _from_json([json.loads(line) for line in path.read_text("utf-8-sig").split("\n") if line.strip()])
        elif kind == ".json":
            sheets = _from_json(json.loads(path.read_text("utf-8-sig")))
        else:
            sheets = {"": _read_delimited(path.read_text("utf-8-sig"))}
    return {name: _tidy(cells) for name, cells in sheets.items() if cells.size}


def _with_header(frame: pd.DataFrame) -> pd.DataFrame:
    cells = frame.astype(object).map(lambda cell: cell.tolist() if isinstance(cell, np.ndarray) else cell)
    return pd.DataFrame([list(frame.columns), *cells.map(str, na_action="ignore").to_numpy().tolist()])


def _from_json(content: Any, classes: Any = None) -> dict[str, pd.DataFrame]:
    """Records, rows, or a map from names to labels or the reverse, perhaps beside a list of the classes' names."""
    if isinstance(content, list):
        if content and isinstance(content[0], dict):
            return {"": _with_header(pd.json_normalize(content))}
        return {"": pd.DataFrame(content, dtype=object).map(str, na_action="ignore")}
    if {"images", "annotations", "categories"} <= content.keys():  # COCO's
        files = {each["id"]: each["file_name"] for each in content["images"]}
        names = {each["id"]: each["name"] for each in content["categories"]}
        pairs = [(files[each["image_id"]], names[each["category_id"]]) for each in content["annotations"]]
        return {"": pd.DataFrame([("file", "label"), *pairs])}
    nested = {key: value for key, value in content.items() if isinstance(value, dict | list)}
    if any(map(split_word, nested)) and len(content) <= 8 and not any(map(is_image, content)):
        return {key: _from_json(value, content.get("classes"))[""] for key, value in nested.items() if split_word(key)}
    if inner := called(nested, ["labels", "annotations", "images", "data", "samples", "items"]):
        return _from_json(nested[inner], content.get("classes"))
    if nested and all(isinstance(value, dict) for value in content.values()):
        return _from_json([{"file": key, **value} for key, value in content.items()])
    pairs = [(key, each) for key, value in content.items() for each in (value or ["[]"] if key in nested else [value])]
    pairs = [(key, classes[each] if classes and isinstance(each, int) else each) for key, each in pairs]
    return _from_json(pairs)


def _read_delimited(text: str) -> pd.DataFrame:
    """Title lines above the table have fewer cells than it, so pandas is told the separator and the width."""
    lines = text.split("\n", 2 * TOP_ROWS)[: 2 * TOP_ROWS]
    separator = max("\t;,|", key=lambda mark: sum(mark in line for line in lines))
    if 2 * sum(separator in line for line in lines) < sum(" " in line.strip() and "." in line for line in lines):
        separator = " "
    if separator == " " or separator not in text:
        text = re.sub(r"(?m)^#.*", "", text)
        has_spaces = len({len(line.split()) for line in lines if line.strip() and line[0] != "#"}) > 1  # in a path
        tabbed, count = re.subn(rf"(?im)^(.*?(?:{'|'.join(map(re.escape, ENDINGS))}))(?: +|(?=\r?$))", r"\1\t", text)
        text, separator = (tabbed, "\t") if has_spaces and count else (text, " ")
    width = 2 + max(line.count(separator) for line in lines)
    settings = dict(names=range(width), dtype="category", na_filter=False, skipinitialspace=True, index_col=False)
    return pd.read_csv(io.StringIO(text), sep=separator, **settings) if text.strip() else pd.DataFrame()


def _tidy(cells: pd.DataFrame) -> pd.DataFrame:
    def tidy(cell: object) -> str:
        return re.sub(
            r"^(-?\d+)\.0+$", r"\1", normal(str(cell)).strip().strip("\0")
        )  # a column with gaps saves 3 as 3.0

    columns = {place: as_column(column.astype(object).fillna(""), tidy) for place, column in cells.items()}
    cells = pd.DataFrame(columns)
    filled = cells != ""
    return cells.loc[filled.any(axis=1), filled.any()].reset_index(drop=True)


class Finder:
    """Finds an image by the end of its path, in any case, with or without the extension or leading zeros."""

    def __init__(self, listing: Listing) -> None:
        self.paths = [normal(path) for path in listing.images.relative()]
        self.ends: dict[int, dict[str, list[int]]] = {}  # by how many parts of a path they have

    def find(self, cell: str) -> list[int]:
        *folders, name = parts = re.split(r"[/\\]+", cell.removeprefix("./"))
        is_foreign = re.match(r"/|\w+:[/\\]", cell) and not any(map(split_word, folders))  # from another machine
        for length in range(min(len(parts), 17), 0, -1):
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
    stem = ENDING.sub("", unicodedata.normalize("NFKC", parts[-1]).rstrip("."))
    return "/".join([*parts[:-1], stem.lstrip("0") or "0" if stem.isdigit() else stem]).casefold()


def _mentions_images(file: Path, finder: Finder) -> bool:
    """In its first MiB, by name, and not by a bare number, which could count anything."""
    with file.open("rb") as stream:
        text = stream.read(2**20).decode(errors="replace")
    words = {*re.findall(r"""[^\s,;|"'<>=]+""", text), *map(str.strip, re.split(r"""[\n\t,;|"'<>=]""", text))}
    words |= set(re.findall(r"(?m)^.*?\.\w+\b", text))  # a path with spaces
    return sum(bool(finder.find(normal(word))) for word in words if not re.fullmatch(r"[1-9]\d*|0", word)) > 1


def _under_header(cells: pd.DataFrame, finder: Finder) -> pd.DataFrame:
    """The header is the row with the most words above any that names an image. Without one the columns are numbered."""
    top = cells.iloc[:TOP_ROWS].to_numpy().tolist()
    first = next((place for place, row in enumerate(top) if any(map(finder.find, row[:FIRST_COLUMNS]))), len(top))

    def merit(place: int) -> tuple[int, int]:
        words = [cell for cell in top[place] if cell and not cell.isdigit() and not is_image(cell)]
        return len(words), sum(bool(NAME_WORDS & words_of(word)) for word in words)

    place = max(range(first), key=merit, default=None)
    if place is None or any(map(is_image, top[place])):
        return cells.set_axis([f"column{number + 1}" for number in range(cells.shape[1])], axis=1)
    body = cells.iloc[place + 1 :].set_axis(top[place], axis=1)
    return body.loc[:, [bool(name) and not name.startswith("Unnamed:") for name in body] & ~body.columns.duplicated()]


def _image_column(rows: pd.DataFrame, finder: Finder, reading: Reading, file: Path) -> str | None:
    """The one asked for, or the one that names the most images."""
    if reading.image_column:
        return called(rows, [reading.image_column])
    sample = rows.iloc[spread(len(rows), 2000), :FIRST_COLUMNS]
    values = {name: c.values_of(column) for name, column in sample.items()}
    named = [name for name in sample if NAME_WORDS & words_of(name)]
    written_out = [name for name in sample if values[name] and all(map(is_image, values[name]))]
    numbers = [name for name in sample if all(map(str.isdigit, values[name]))]
    counting = set(numbers) - {*named, *sample.columns[:1]}  # a bare number may count anything
    hits = {name: sum(map(bool, map(finder.find, values[name]))) for name in sample if name not in counting}
    candidates = sorted((name for name in hits if 0 < max(hits.values()) <= 2 * hits[name]), key=lambda x: -hits[x])
    for kind in (written_out, named):
        candidates = [name for name in candidates if name in kind] or candidates
    if not candidates:
        return None
    best, *rivals = candidates
    for rival in [*rivals, *(written_out if best in numbers else [])] if hits[best] > 2 else []:
        pairs = zip(*(map(finder.find, sample[name]) for name in (best, rival)), strict=True)
        if not hits[rival] or any(ours and theirs and ours != theirs for ours, theirs in pairs):
            problem = f"{best!r} and {rival!r} of {file.name} could both name images"
            raise c.Undecided(problem, paste("--image-column", best), paste("--image-column", rival))
    return best


def _kind(split: str, reading: Reading) -> str:
    """train, val or test, or nothing for a name such as extra."""
    word = split_word(split) or {reading.train_split: "train", reading.eval_split: "val"}.get(split)
    return word or "" if word in (None, "train") else "test" if word.startswith("test") else "val"


def _match(rows: pd.DataFrame, column: str, home: str, splits: Any, kinds: np.ndarray, finder: Finder) -> np.ndarray:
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


def with_label_files(table: Table, listing: Listing, files: list[Path], reading: Reading) -> Table:
    """`table` with the files' columns. A column of splits, or a file that is named for one, divides the images."""
    finder = Finder(listing)
    kinds = np.asarray(as_column(table.frame.split, lambda split: _kind(split, reading)), object)
    has_training_list = any(split_word(file.stem.replace("trainval", "train")) == "train" for file in files)
    problems = dict(table.problems)
    parts: list[tuple[str, pd.DataFrame]] = []
    for file in files:
        is_asked = bool(reading.label_table) and file == files[0]
        is_meant = is_asked or is_named_for_labels(file) or bool(_typed_as(file.stem, reading))
        is_table = file.suffix.lower() in TABLES
        if not (is_meant or is_table or _mentions_images(file, finder)):
            continue
        try:
            sheets = read_sheets(file).items()
            read = [_rows(file, *sheet, listing, finder, kinds, reading, has_training_list) for sheet in sheets]
            read = [rows for rows in read if len(rows)]
            if not read and (is_asked or _mentions_images(file, finder)):
                raise UserError(f"{file} names none of the images, such as {finder.paths[0]}, in a column of its own")
            if read and not is_meant and not any("train" in kinds[rows.index] for rows in read):
                raise c.Undecided(f"{file.name} could hold predictions: if not, put the word labels in its name")
            parts += [(file.name, rows) for rows in read]
        except UserError as error:
            if is_asked:
                raise table.undecided(*error.args) if isinstance(error, c.Undecided) else error from None
            if is_table or _mentions_images(file, finder):
                others = [other for other in files if other != file and is_named_for_labels(other)]
                tables = [*(other.relative_to(listing.images.root) for other in others[:1]), NONE]
                problems[""] = *error.args, *(paste("--label-table", name) for name in tables)
    return (
        _joined(replace(table, problems=problems), parts, kinds, reading)
        if parts
        else replace(table, problems=problems)
    )


def _rows(
    file: Path,
    sheet: str,
    cells: pd.DataFrame,
    listing: Listing,
    finder: Finder,
    kinds: np.ndarray,
    reading: Reading,
    has_training_list: bool,
) -> pd.DataFrame:
    """A sheet's rows by their images' positions, with `split` from its column, or `list` from its name."""
    rows = _under_header(cells, finder)
    if is_own := list(rows) == OWN_COLUMNS:
        rows = pd.DataFrame({name: as_column(column, from_cell) for name, column in rows.items()})
    column = _image_column(rows, finder, reading, file)
    if column is None:
        return pd.DataFrame()
    root = listing.images.root
    folders = file.parent.relative_to(root).parts if file.is_relative_to(root) else ()
    stem = sheet if split_word(sheet) else file.stem
    word = split_word(stem.replace("trainval", "train"))
    own_split = next(filter(None, [word, *map(split_word, reversed(folders))]), "")
    found = c.split_column(rows.drop(columns=column), reading)
    splits = found[1] if found else pd.Series(own_split, rows.index)
    row_kinds = as_column(splits, lambda split: _kind(own_split or split, reading))
    pairs = _match(rows, column, normal("/".join(["", *folders, ""])), row_kinds, kinds, finder)
    if len(pairs) and (unmatched := (rows[column] != "").sum() - len(set(pairs[:, 0]))):
        say(f"note: {unmatched:,} rows of {file} name no image")

    rows = rows.drop(columns=[column, *(found[:1] if found else [])]).astype(object)
    if boxes := called(rows, ["PredictionString"]):  # Kaggle's ImageNet: a class, then its boxes
        rows[boxes] = rows[boxes].str.partition(" ")[0]
    # A table such as eval_log.csv, with no twin for training, is no list of a split.
    is_plain = all(split_word(each) or each in LABEL_WORDS for each in words_of(stem))
    is_a_list = has_training_list or is_plain or called(rows, c.LABEL_NAMES)
    if found:
        rows["split"] = splits
    elif listed := _typed_as(stem, reading) or (is_a_list and word):
        rows["_list"] = listed
    elif rows.columns.empty:
        rows[file.name] = "listed"
    rows[ROW] = [f"row {row + 1} of {file} {sheet}".strip() for row in range(len(rows))]
    rows.attrs["own"] = is_own
    return rows.iloc[pairs[:, 0]].set_axis(pairs[:, 1])


def _joined(table: Table, parts: list[tuple[str, pd.DataFrame]], kinds: np.ndarray, reading: Reading) -> Table:
    spellings: dict[str, str] = {}
    cells: dict[str, dict[str, list[pd.Series]]] = defaultdict(lambda: defaultdict(list))
    for file, rows in parts:
        for name, column in rows.items():
            cells[spellings.setdefault(c.column_key(name), name)][file].append(column)
    frame = table.frame.copy()
    origins = {}
    problems = dict(table.problems)
    for name in [name for name in cells if name not in ("split", "_list")]:
        values = pd.concat([_one_each(pd.concat(each), name) for each in cells[name].values()])
        values = values[(values != "") | ~values.index.isin(values.index[values != ""])]
        frame[name] = as_column(values[~values.index.duplicated()].reindex(frame.index))
        if name != ROW:
            origins[name] = some(list(cells[name]), 3)
        if name != ROW and (differing := _differing(values)):
            choices = [paste("--label-table", file) for file in cells[name]]
            problems[name] = f"{origins[name]} give {table.items[differing[0]]} different values of {name}", *choices
        is_decided = any(name in condition for condition in reading.where or ())
        if name in cells[name] and not is_decided and kinds.tolist().count("train") > len(values) > 0:
            choices = [
                paste(
                    "--where",
                    f"{name}=listed",
                ),
                paste("--where", f"{name}!=listed"),
            ]
            choices += [paste("--eval-split", name), "--label-table none"]
            problems[""] = f"{name} lists {len(values):,} of the {len(frame):,} images", *choices

    def gathered(name: str) -> pd.Series:
        return pd.concat([pd.Series(dtype=object), *(each for found in cells[name].values() for each in found)])

    is_own = any(rows.attrs["own"] for _, rows in parts)
    in_column = gathered("split")
    if differing := _differing(in_column):
        raise UserError(f"{some(list(cells['split']))} puts {table.items[differing[0]]} in two splits: keep one")
    in_training = pd.Series(kinds == "train") | is_own
    moved = in_column[~in_training[in_column.index] & (in_column.map(split_word) == "train")]
    if len(moved) and not reading.label_table:
        file = next(iter(cells["split"]))
        problem = f"{file} trains on {table.items[moved.index[0]]}, which its folder keeps from training"
        problems["split"] = problem, paste("--label-table", file), "--label-table none"
    elif len(in_column):
        problems.pop("split", None)
        in_training[moved.index] = True

    # An image that is listed twice goes where a flag says, and else to evaluation.
    order = [reading.eval_split, reading.train_split, *c.EVALUATION, "train"]
    given = pd.concat([in_column, gathered("_list").sort_values(key=lambda names: names.map(order.index))])
    given = given[~given.index.duplicated() & in_training[given.index].to_numpy()]
    splits = frame.split.astype(object)
    if len(in_column) or given.isin(["train", reading.train_split]).any():
        splits[in_training] = ""
    splits[given.index] = given
    frame["split"] = as_column(splits)
    return replace(table, frame=frame, origins=origins, problems=problems, literal=is_own)


def _differing(values: pd.Series) -> list[int]:
    """The images that have several values."""
    counts = values[values.index.duplicated(keep=False)].groupby(level=0).nunique()
    return counts.index[counts > 1].tolist()


def _one_each(values: pd.Series, name: str) -> pd.Series:
    """An image with several rows in one file has the list of their values."""
    several = values.index.isin([] if name == ROW else _differing(values))
    lists = values[several].groupby(level=0).agg(lambda each: json.dumps(sorted(set(each) - {""}), ensure_ascii=False))
    return pd.concat([values[~several & ~values.index.duplicated()], lists])
