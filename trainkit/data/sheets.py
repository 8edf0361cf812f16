"""A label file as cells of text, whatever its format. What cannot be read whole stops the job."""

import io
import json
import re
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from trainkit.data.columns import as_column, called, split_word
from trainkit.data.files import ENDINGS, is_image, normal
from trainkit.errors import UserError, blame

MAX_BYTES = 2**28  # for a compressed format, of its contents
MAX_ROWS = 5_000_000
MAX_CELLS = 40_000_000
FIRST_LINES = 2000  # which show how a text file separates its cells
SPREADSHEETS = (".xlsx", ".xls", ".ods", ".mat")  # only the first can be read, and the others stop the job
ENDING = "|".join(map(re.escape, ENDINGS))


class Sheets(NamedTuple):
    cells: dict[str, pd.DataFrame]  # with any header among them, by the name of a sheet or of a JSON file's split
    hidden: int = 0  # sheets that a spreadsheet does not show, and that are not read


def read_sheets(path: Path) -> Sheets:
    kind = path.suffix.lower()
    hidden = 0
    with blame(f"cannot read {path}, which should be text in UTF-8, JSON, parquet or .xlsx", Exception):
        _check_size(size=path.stat().st_size)
        if kind in SPREADSHEETS:
            sheets, hidden = _read_workbook(path)
        elif kind == ".parquet":
            sheets = {"": _read_parquet(path)}
        elif kind == ".jsonl":
            sheets = _from_json([json.loads(line) for line in as_text(path.read_bytes()).split("\n") if line.strip()])
        elif kind == ".json":
            sheets = _from_json(json.loads(path.read_bytes()))
        else:
            sheets = {"": _read_delimited(as_text(path.read_bytes()))}
        for cells in sheets.values():
            _check_size(rows=len(cells) - 1, cells=cells[1:].size)  # less a header
    return Sheets({name: _tidy(cells) for name, cells in sheets.items() if cells.size}, hidden)


def as_text(content: bytes, errors: str = "strict") -> str:
    """UTF-8, or the UTF-16 that Windows writes."""
    return io.TextIOWrapper(io.BytesIO(content), json.detect_encoding(content), errors).read()


def _check_size(size: int = 0, rows: int = 0, cells: int = 0) -> None:
    if size > MAX_BYTES or rows > MAX_ROWS or cells > MAX_CELLS:
        raise UserError(
            f"it is over the limit of {MAX_BYTES // 2**20} MiB, {MAX_ROWS:,} rows or {MAX_CELLS:,} cells. "
            "Save only the columns that you need, or give parquet files with the images' paths as --data"
        )


def _read_workbook(path: Path) -> Sheets:
    """A formula gives the value that its spreadsheet saved. A merged cell stands in all its rows and columns."""
    import openpyxl

    with zipfile.ZipFile(path) as archive:
        _check_size(size=sum(member.file_size for member in archive.infolist()))
    book = openpyxl.load_workbook(path, data_only=True)
    sheets = {}
    for sheet in book.worksheets:
        if sheet.sheet_state != "visible":
            continue
        _check_size(cells=sheet.max_row * sheet.max_column)
        cells = pd.DataFrame(list(sheet.values), dtype=object)
        for span in sheet.merged_cells.ranges:
            top, left = span.min_row - 1, span.min_col - 1
            cells.iloc[top : span.max_row, left] = sheet.cell(span.min_row, span.min_col).value
            if span.max_row > span.min_row:  # one that lies in a single row is a title
                cells.iloc[top : span.max_row, left : span.max_col] = cells.iat[top, left]
        sheets[sheet.title] = cells.map(str, na_action="ignore")
    return Sheets(sheets, hidden=len(book.worksheets) - len(sheets))


def _read_parquet(path: Path) -> pd.DataFrame:
    import pyarrow.parquet as pq

    facts = pq.read_metadata(path)
    size = sum(facts.row_group(group).total_byte_size for group in range(facts.num_row_groups))
    _check_size(size, facts.num_rows, facts.num_rows * facts.num_columns)
    frame = pd.read_parquet(path, dtype_backend="pyarrow")
    is_numbered = frame.index.names == [None] and pd.api.types.is_integer_dtype(frame.index)
    return _with_header(frame.reset_index(drop=is_numbered))


def _with_header(frame: pd.DataFrame) -> pd.DataFrame:
    def text(cell: Any) -> str:
        return str(cell.tolist() if isinstance(cell, np.ndarray) else cell)

    columns = {}
    for place, (name, column) in enumerate(frame.items()):
        columns[place] = pd.Categorical([str(name), *column.astype(object).map(text, na_action="ignore").fillna("")])
    return pd.DataFrame(columns)


def _from_json(content: Any, classes: Any = None) -> dict[str, pd.DataFrame]:
    """Records, rows, columns, or a map from names to labels or the reverse, perhaps beside the classes' names."""
    if isinstance(content, list):
        if content and isinstance(content[0], dict):
            return {"": _with_header(pd.json_normalize(content))}
        return {"": pd.DataFrame(content, dtype=object).map(str, na_action="ignore")}
    if {"images", "annotations", "categories"} <= content.keys():  # COCO's
        files = {each["id"]: each["file_name"] for each in content["images"]}
        names = {each["id"]: each["name"] for each in content["categories"]}
        pairs = [(files[each["image_id"]], names[each["category_id"]]) for each in content["annotations"]]
        return {"": pd.DataFrame([("file", "label"), *pairs])}
    if content and all(map(_is_pandas_column, content.values())):
        return {"": _with_header(pd.DataFrame(content, dtype=object))}

    nested = {key: value for key, value in content.items() if isinstance(value, dict | list)}
    if any(map(split_word, nested)) and len(content) <= 8 and not any(map(is_image, content)):
        return {key: _from_json(value, content.get("classes"))[""] for key, value in nested.items() if split_word(key)}
    if inner := called(nested, ["labels", "annotations", "images", "data", "samples", "items"]):
        return _from_json(nested[inner], content.get("classes"))
    if nested and all(isinstance(value, dict) for value in content.values()):
        return _from_json([{"file": key, **value} for key, value in content.items()])

    pairs = []
    for key, value in content.items():
        values = (value or ["[]"]) if key in nested else [value]
        pairs += [(key, classes[each] if classes and isinstance(each, int) else each) for each in values]
    return _from_json(pairs)


def _is_pandas_column(value: Any) -> bool:
    """`DataFrame.to_json` writes each column as a map from the rows' numbers."""
    return isinstance(value, dict) and len(value) > 1 and all(map(str.isdigit, value))


def _read_delimited(text: str) -> pd.DataFrame:
    """Title lines above the table have fewer cells than it, so pandas is told the separator and the width."""
    if not text.strip():
        return pd.DataFrame()
    _check_size(rows=text.count("\n") - 1)
    lines = text.split("\n", FIRST_LINES)[:FIRST_LINES]
    separator = max("\t;,|", key=lambda mark: sum(mark in line for line in lines))
    lines_with_it = sum(separator in line for line in lines)
    lines_with_spaces = sum(" " in line.strip() and "." in line for line in lines)
    if 2 * lines_with_it < lines_with_spaces or separator not in text:
        text, separator = _spaces_as_separators(re.sub(r"(?m)^#.*", "", text))
        lines = text.split("\n", FIRST_LINES)[:FIRST_LINES]

    width = 2 + max(line.count(separator) for line in lines)
    settings = dict(names=range(width), dtype="category", na_filter=False, skipinitialspace=True, index_col=False)
    cells = pd.read_csv(io.StringIO(text), sep=separator, **settings)
    if not text.endswith("\n"):
        _check_last_cell(cells)
    return cells.loc[:, (cells != "").any()]


def _spaces_as_separators(text: str) -> tuple[str, str]:
    """Lines of as many words each are a table. Otherwise each is an image's name and one label, either with spaces."""
    lines = [line for line in text.split("\n", FIRST_LINES)[:FIRST_LINES] if line.strip()]
    with_files = [line for line in lines if re.search(rf"(?i)({ENDING})( |$)", line)]
    are_alike = len({len(line.split()) for line in with_files or lines}) == 1
    if are_alike:
        return text, " "
    if with_files:
        return re.sub(rf"(?im)^(.*?(?:{ENDING}))(?: +|$)", r"\1\t", text), "\t"
    return re.sub(r"(?m)^ *(\S+) +", r"\1\t", text), "\t"


def _check_last_cell(cells: pd.DataFrame) -> None:
    """A file that breaks off inside a label would give one image a class of its own."""
    filled = [place for place, cell in cells.iloc[-1].items() if cell]
    if not filled:
        return
    counts = cells[filled[-1]].value_counts()
    last = cells[filled[-1]].iloc[-1]
    longer = [value for value in counts.index[counts > 1] if value.startswith(last)]
    if counts[last] == 1 and longer and not last.isdigit():
        raise UserError(f"it ends in {last!r}, which looks like {longer[0]!r} cut short. If not, add a line break")


def _tidy(cells: pd.DataFrame) -> pd.DataFrame:
    """Without empty rows and columns, or spaces around a cell."""

    def tidy(cell: object) -> str:
        text = normal(str(cell)).strip().strip("\0")
        if text.endswith("0"):
            return re.sub(r"^(-?\d+)\.0+$", r"\1", text)  # a column with gaps saves 3 as 3.0
        return text

    cells = pd.DataFrame({place: as_column(column.astype(object).fillna(""), tidy) for place, column in cells.items()})
    filled = cells != ""
    return cells.loc[filled.any(axis=1), filled.any()].reset_index(drop=True)
