"""Label files, as Kaggle, `datasets` and spreadsheets write them: each column becomes a column of the images.

A file that could hold labels or a split is used, is counted as ignored, or stops the job, also a job without labels.
"""

import json
import os
import re
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from trainkit.data import columns as c
from trainkit.data.columns import NONE, ROW, Reading, Table, as_column, called, paste, some, split_word, words_of
from trainkit.data.files import Listing, normal
from trainkit.data.matching import (
    FIRST_COLUMNS,
    Finder,
    image_column,
    match_rows,
    mentions_images,
    names_images,
    under_header,
    without_zeros,
)
from trainkit.data.sheets import SPREADSHEETS, read_sheets
from trainkit.errors import UserError, say
from trainkit.store.files import from_cell
from trainkit.store.fingerprints import spread

OWN_COLUMNS = ["file", "label", "split", "group"]  # those of --write-table
TABLES = (".csv", ".tsv", ".jsonl", ".parquet", *SPREADSHEETS)
TEXTS = (".txt", ".json", ".lst", ".list", ".xml", ".yaml", ".yml")  # which count only if they name images
# A sample submission's labels are made up. Credits, checksums and boxes say nothing of classes or splits.
UNRELATED = r"\w*submissions?|predictions?|licen[cs]es?|readme|credits?|attributions?|md|sha|b?box(es)?"
LABEL_WORDS = {"label", "labels", "annotations", "solution", "metadata", "truth", "list"}
LIST = "_list"  # a hidden column: the split that a file is named for


def label_files(listing: Listing, reading: Reading) -> list[Path]:
    """The files that could hold labels or splits. One that was asked for comes first, with its evaluation splits."""
    if reading.label_table == NONE:
        return []
    found = [file for file in listing.others if file.suffix.lower() in TABLES + TEXTS]
    found = [file for file in found if not any(re.fullmatch(UNRELATED, word) for word in words_of(file.stem))]
    if len(found) > 10:  # an image's own caption or boxes
        stems = {name.rpartition(".")[0] for name in listing.names.to_pylist()}
        found = [file for file in found if normal(file.stem) not in stems]
    if reading.label_table is None:
        return found

    places = listing.images.root / reading.label_table, Path(reading.label_table).expanduser()
    asked = next((path for path in places if path.is_file()), None)
    if asked is None:
        raise UserError(f"--label-table {reading.label_table}: no such file, in {listing.images.root} or here")
    others = [file for file in found if split_word(file.stem) in c.EVALUATION or _typed_as(file.stem, reading)]
    others = [file for file in others if not file.samefile(asked)]
    namesakes = [file for file in others if _subject(file) == _subject(asked) or _typed_as(file.stem, reading)]
    return [asked, *(namesakes if _subject(asked) and namesakes else others)]


def _list_word(stem: str) -> str | None:
    return split_word(stem.replace("trainval", "train"))


def _subject(file: Path) -> set[str]:
    """The words of a file's name that are of no split, such as `variant` in variant_train.txt."""
    return {word for word in words_of(file.stem) if not _list_word(word)}


def is_named_for_labels(file: Path) -> bool:
    return bool(_list_word(file.stem) or LABEL_WORDS & words_of(file.stem))


def _typed_as(stem: str, reading: Reading) -> str | None:
    typed = filter(None, (reading.eval_split, reading.train_split))
    return next((name for name in typed if stem.lower() in (Path(name).stem.lower(), name.lower())), None)


def _kind(split: str, reading: Reading) -> str:
    """train, val or test, or nothing for a name such as extra."""
    word = split_word(split) or {reading.train_split: "train", reading.eval_split: "val"}.get(split)
    if word in (None, "train"):
        return word or ""
    return "test" if str(word).startswith("test") else "val"


@dataclass(frozen=True)
class _Folder:
    """What each file's rows are matched against."""

    listing: Listing
    finder: Finder
    kinds: np.ndarray  # of the split that each image's folder gives it
    has_training_list: bool


class _Part(NamedTuple):
    """One sheet of a file."""

    file: str  # as --label-table takes it
    rows: pd.DataFrame  # by their images' positions, with `split` from a column, or LIST from the file's name
    is_own: bool  # whether it has the columns of --write-table


def with_label_files(table: Table, listing: Listing, files: list[Path], reading: Reading) -> Table:
    """`table` with the files' columns. A column of splits, or a file that is named for one, divides the images."""
    kinds = np.asarray(as_column(table.frame.split, lambda split: _kind(split, reading)), object)
    has_training_list = any(_list_word(file.stem) == "train" for file in files)
    folder = _Folder(listing, Finder(listing), kinds, has_training_list)

    parts: list[_Part] = []
    unused: dict[Path, list[pd.DataFrame]] = {}  # the cells of each file that names no image
    ignored: Counter[str] = Counter()
    for file in files:
        is_asked = bool(reading.label_table) and file == files[0]
        try:
            own_parts, sheets = _read_file(file, folder, reading, is_asked, ignored)
        except UserError as error:
            raise _at_fault(table, error, file, files, is_asked) from None
        parts += own_parts
        if not own_parts:
            unused[file] = sheets
        if is_asked and any("split" in part.rows for part in own_parts):
            ignored[f"other label files, as {file.name} has the splits"] += len(files) - 1
            break

    for file, sheets in unused.items():
        if _should_name_images(file, sheets, parts, listing):
            raise _at_fault(table, _names_none(file, folder), file, files, is_asked=False)
    if unused:
        ignored[f"files that name no image, such as {next(iter(unused)).name}"] += len(unused)
    if ignored := +ignored:
        say("ignored: " + "; ".join(f"{count:,} {what}" for what, count in ignored.items()))
    if not parts:
        return table
    table = _with_columns(table, parts, kinds, reading)
    return _with_splits(table, parts, kinds, reading)


def _read_file(
    file: Path, folder: _Folder, reading: Reading, is_asked: bool, ignored: Counter[str]
) -> tuple[list[_Part], list[pd.DataFrame]]:
    """Its sheets that name images, and the cells of all. What it leaves out is added to `ignored`."""
    is_meant = is_asked or is_named_for_labels(file) or bool(_typed_as(file.stem, reading))
    if not (is_meant or file.suffix.lower() in TABLES or mentions_images(file, folder.finder)):
        return [], []
    try:
        sheets, hidden = read_sheets(file)
    except UserError:
        is_log = file.suffix.lower() in TEXTS and not _subject(file) <= LABEL_WORDS  # such as train_config.yaml
        if is_log and not is_asked and not mentions_images(file, folder.finder):
            return [], []
        raise
    ignored["hidden sheets"] += hidden

    parts = []
    for name, cells in sheets.items():
        part = _read_sheet(file, name, cells, folder, reading, ignored)
        some_cells = cells.iloc[spread(len(cells), 2000), :FIRST_COLUMNS].to_numpy().ravel()
        if part:
            parts.append(part)
        elif names_images(dict.fromkeys(some_cells), folder.finder):
            raise _names_none(file, folder)
    if not parts and (is_asked or mentions_images(file, folder.finder)):
        raise _names_none(file, folder)
    if parts:
        ignored["sheets that name no image"] += len(sheets) - len(parts)
    if parts and not is_meant and not any("train" in folder.kinds[part.rows.index] for part in parts):
        raise c.Undecided(f"{file.name} could hold predictions: if not, put the word labels in its name")
    return parts, list(sheets.values())


def _names_none(file: Path, folder: _Folder) -> UserError:
    return UserError(f"{file} names none of the images, such as {folder.finder.paths[0]}, in a column of its own")


def _should_name_images(file: Path, sheets: list[pd.DataFrame], parts: list[_Part], listing: Listing) -> bool:
    """Whether a file that names no image looks like the one that holds the labels or a split."""
    is_plain = is_named_for_labels(file) and _subject(file) <= LABEL_WORDS
    if is_plain and _list_word(file.stem):
        # Without it, its images would be trained on, unless another file says which are.
        has_training_list = any("split" in part.rows or _list_word(Path(part.file).stem) == "train" for part in parts)
        return _list_word(file.stem) == "train" or not has_training_list
    if parts:
        return False

    folders = {without_zeros(c.spelling(normal(name))) for path in listing.folders for name in path}
    for cells in sheets:
        for _, column in cells.head(100_000).items():
            is_folder = [without_zeros(c.spelling(value)) in folders for value in column.unique()]
            if len(cells) <= len(folders) + 1 and 2 * sum(is_folder) >= len(cells):
                return False  # it lists the classes
    has_a_row_each = any(len(cells) >= max(10, len(listing.images) / 2) for cells in sheets)
    is_a_table = not sheets or any(cells.shape[1] > 1 for cells in sheets)
    return (is_plain and is_a_table) or (has_a_row_each and file.suffix.lower() in TABLES)


def _at_fault(table: Table, error: UserError, file: Path, files: list[Path], is_asked: bool) -> c.Undecided:
    choices = list(getattr(error, "choices", ()))
    if not is_asked:
        others = [other for other in files if other != file and is_named_for_labels(other)]
        others = [other for other in others if split_word(other.stem) not in c.EVALUATION]
        choices += [paste("--label-table", _as_flag(other, Path(table.place))) for other in others[:4]]
        choices.append(paste("--label-table", NONE))
    return table.undecided(str(error), *choices)


def _as_flag(file: Path, root: Path) -> str:
    return os.path.relpath(file, root) if file.is_relative_to(root) else str(file)


def _read_sheet(
    file: Path, sheet: str, cells: pd.DataFrame, folder: _Folder, reading: Reading, ignored: Counter[str]
) -> _Part | None:
    rows, titles = under_header(cells, folder.finder, file)
    if is_own := list(rows) == OWN_COLUMNS:
        rows = pd.DataFrame({name: as_column(column, from_cell) for name, column in rows.items()})
    names = image_column(rows, folder.finder, reading, file)
    if names is None:
        return None
    stem = sheet if split_word(sheet) else file.stem
    if list(rows) == ["column1", "column2"] and words_of(stem) & {"split", "partition"} and _has_numbers(rows.column2):
        rows = rows.rename(columns={"column2": "split"})  # a file that is named for its only column

    # A row's split narrows down which image it names.
    root = folder.listing.images.root
    parents = file.parent.relative_to(root).parts if file.is_relative_to(root) else ()
    own_split = next(filter(None, [_list_word(stem), *map(split_word, reversed(parents))]), "")
    split_name, splits = c.split_column(rows.drop(columns=names), reading) or ("", pd.Series(own_split, rows.index))
    row_kinds = as_column(splits, lambda split: _kind(own_split or split, reading))
    home = normal("/".join(["", *parents, ""]))
    pairs = match_rows(rows, names, home, row_kinds, folder.kinds, folder.finder)
    if not len(pairs):
        return None
    ignored["rows above a header"] += titles
    if unmatched := len(rows) - len(np.unique(pairs[:, 0])):
        say(f"note: {unmatched:,} rows of {file} name no image")

    rows = rows.drop(columns=[names, split_name], errors="ignore")
    if split_name:
        rows["split"] = splits
    rows = rows.iloc[pairs[:, 0]].astype(object).set_axis(pairs[:, 1])
    if boxes := called(rows, ["PredictionString"]):  # Kaggle's ImageNet: a class, then its boxes
        rows[boxes] = rows[boxes].str.partition(" ")[0]

    # A table such as eval_log.csv, with no twin for training, is no list of a split.
    is_plain = all(split_word(word) or word in LABEL_WORDS for word in words_of(stem))
    is_a_list = folder.has_training_list or is_plain or called(rows, c.LABEL_NAMES)
    listed = _typed_as(stem, reading) or (is_a_list and _list_word(stem))
    if listed and not split_name:
        rows[LIST] = listed
    elif rows.columns.empty:
        rows[file.name] = "listed"
    rows[ROW] = [f"row {row + 1} of {file} {sheet}".strip() for row in pairs[:, 0].tolist()]
    return _Part(_as_flag(file, root), rows, is_own)


def _has_numbers(column: pd.Series) -> bool:
    return all(map(str.isdigit, c.values_of(column)))


def _with_columns(table: Table, parts: list[_Part], kinds: np.ndarray, reading: Reading) -> Table:
    """Columns of one name in several files are one column."""
    spellings: dict[str, str] = {}
    cells: dict[str, dict[str, list[pd.Series]]] = defaultdict(lambda: defaultdict(list))
    for part in parts:
        for name, column in part.rows.drop(columns=["split", LIST], errors="ignore").items():
            cells[spellings.setdefault(c.column_key(name), name)][part.file].append(column)

    frame = table.frame.copy()
    origins = {}
    problems = dict(table.problems)
    for name, by_file in cells.items():
        values = pd.concat([_one_each(pd.concat(columns), name) for columns in by_file.values()])
        is_filled = values != ""
        values = values[is_filled | ~values.index.isin(values.index[is_filled])]  # a value wins over a blank
        frame[name] = as_column(values[~values.index.duplicated()].reindex(frame.index))
        if name == ROW:
            continue
        origins[name] = some([Path(file).name for file in by_file], 3)
        if differing := _differing(values):
            problem = f"{origins[name]} give {table.items[differing[0]]} different values of {name}"
            files = [file for file in by_file if split_word(Path(file).stem) not in c.EVALUATION]  # those join theirs
            problems[name] = problem, *(paste("--label-table", file) for file in files)

        is_bare_list = any(Path(file).name == name for file in by_file)
        is_decided = any(name in condition for condition in reading.where or ())
        if is_bare_list and not is_decided and 0 < len(values) < (kinds == "train").sum():
            raise replace(table, frame=frame, origins=origins).undecided(
                f"{name} lists {len(values):,} of the {len(frame):,} images",
                paste("--where", f"{name}=listed"),
                paste("--where", f"{name}!=listed"),
                paste("--eval-split", name),
                paste("--label-table", NONE),
            )
    return replace(table, frame=frame, origins=origins, problems=problems, literal=any(part.is_own for part in parts))


def _with_splits(table: Table, parts: list[_Part], kinds: np.ndarray, reading: Reading) -> Table:
    """The files divide the images that their folders would train on. An own table divides them all."""

    def gathered(name: str) -> pd.Series:
        return pd.concat([pd.Series(dtype=object), *(part.rows[name] for part in parts if name in part.rows)])

    problems = dict(table.problems)
    files = [part.file for part in parts if "split" in part.rows]
    in_column = gathered("split")
    if differing := _differing(in_column):
        raise table.undecided(f"{some(files)} puts {table.items[differing[0]]} in two splits: keep one")

    is_free = pd.Series(kinds == "train") | table.literal
    moved = in_column[~is_free[in_column.index] & (in_column.map(split_word) == "train")]
    if len(moved) and not reading.label_table:
        problem = f"{files[0]} trains on {table.items[moved.index[0]]}, which its folder keeps from training"
        problems["split"] = problem, paste("--label-table", files[0]), paste("--label-table", NONE)
    elif len(in_column):
        problems.pop("split", None)
        problems.pop("training", None)
        is_free[moved.index] = True

    # An image that is listed twice goes where a flag says, and else to evaluation.
    order = [reading.eval_split, reading.train_split, *c.EVALUATION, "train"]
    given = pd.concat([in_column, gathered(LIST).sort_values(key=lambda names: names.map(order.index))])
    given = given[~given.index.duplicated() & is_free[given.index].to_numpy()]
    splits = table.frame.split.astype(object)
    if len(in_column) or given.isin(["train", reading.train_split]).any():
        splits[is_free] = ""  # what no file lists is in no split
    splits[given.index] = given
    return replace(table, frame=table.frame.assign(split=as_column(splits)), problems=problems)


def _differing(values: pd.Series) -> list[int]:
    """The images that have several values."""
    counts = values[values.index.duplicated(keep=False)].groupby(level=0).nunique()
    return counts.index[counts > 1].tolist()


def _one_each(values: pd.Series, name: str) -> pd.Series:
    """An image with several rows in one file has the list of their values."""
    several = values.index.isin([] if name == ROW else _differing(values))
    lists = values[several].groupby(level=0).agg(lambda each: json.dumps(sorted(set(each) - {""}), ensure_ascii=False))
    return pd.concat([values[~several & ~values.index.duplicated()], lists])
