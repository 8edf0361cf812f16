"""The cells of a table of labels, as text."""

import io
import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trainkit.data.images import EXTENSIONS
from trainkit.data.sources.listing import normal
from trainkit.errors import blame

MAX_BYTES = 2**30


def read_cells(path: Path) -> list[list[str]]:
    """Every row that is not empty, as trimmed text. The header is one of them."""
    import pandas as pd  # slow to import

    with blame(f"cannot read the table {path}, which should be CSV in UTF-8, JSON or parquet", Exception):
        if path.stat().st_size > MAX_BYTES:
            raise ValueError("it is over 1 GiB")
        if path.suffix.lower() == ".parquet":
            frame = pd.read_parquet(path, dtype_backend="pyarrow")
        elif path.suffix.lower() == ".jsonl":
            lines = io.StringIO(path.read_text("utf-8-sig"))
            frame = pd.read_json(lines, lines=True, dtype=False)
        elif path.suffix.lower() == ".json":
            content = json.loads(path.read_text("utf-8-sig"))
            if isinstance(content, dict):  # from names to labels, or from splits or classes to lists of names
                lists = {key: value if isinstance(value, list) else [value] for key, value in content.items()}
                return _tidy([key, each] for key, values in lists.items() for each in values)
            frame = pd.json_normalize(content)
        else:
            return _tidy(_read_delimited(path.read_text("utf-8-sig")).to_numpy().tolist())
        return _tidy([list(frame.columns), *frame.astype(object).where(frame.notna(), "").to_numpy().tolist()])


def _read_delimited(text: str) -> Any:
    """Title lines above the table have fewer cells than it, so pandas is told the separator and the width."""
    import pandas as pd

    lines = text.split("\n", 1000)[:1000]
    separator = max("\t;,|", key=lambda mark: sum(mark in line for line in lines))
    if not any(separator in line for line in lines):
        separator = " "
        if len({len(line.split()) for line in lines if line.strip()}) > 1:  # some paths or labels have spaces
            text, count = re.subn(
                rf"(?im)^(.*?(?:{'|'.join(map(re.escape, EXTENSIONS))}))(?: +|(?=\r?$))", r"\1\t", text
            )
            if count:
                return _read_delimited(text)
    width = 1 + max(line.count(separator) for line in lines)
    settings = dict(sep=separator, names=range(width), dtype=str, na_filter=False, skipinitialspace=True)
    return pd.read_csv(io.StringIO(text), index_col=False, **settings)


def _tidy(rows: Iterable[Sequence[object]]) -> list[list[str]]:
    """A column with gaps has its whole numbers saved as 3.0."""
    texts = ([str(cell.tolist() if isinstance(cell, np.ndarray) else cell) for cell in row] for row in rows)
    tidied = ([re.sub(r"^(-?\d+)\.0+$", r"\1", normal(cell).strip()) for cell in row] for row in texts)
    return [row for row in tidied if any(row)]
