"""A file that speaks of the images is used, or repeats the folders, or raises a doubt."""

import re
from pathlib import Path

from trainkit.data.sources.labels import Finder, Table
from trainkit.data.sources.listing import NONE, Reading, normal, some
from trainkit.data.sources.splits import split_word

SCANNED = 2**20  # bytes of a text in which images' names are looked for


def is_named_for_split(file: Path) -> bool:
    return bool(split_word(file.stem)) or file.stem.lower() == "trainval"


def mentions_images(file: Path, finder: Finder) -> bool:
    """By name, and not by a bare number, which could count anything."""
    with file.open("rb") as stream:
        text = stream.read(SCANNED).decode(errors="replace")
    words = {*re.findall(r"""[^\s,;|"'<>=]+""", text), *map(str.strip, re.split(r"""[\n\t,;|"'<>=]""", text))}
    words |= set(re.findall(r"(?m)^.*?\.\w+\b", text))  # a path with spaces
    return sum(bool(finder.find(normal(word))) for word in words if not word.isdigit()) > 1


def unheeded(table: Table, spans: list[range], is_divided: bool) -> str:
    """What a table says, apart from its labels, that neither is used nor repeats the folders."""
    splits = sorted({row.split for row in table.rows.values() if row.split})
    if len(splits) > 1 and not is_divided and not all(map(split_word, splits)):
        return f"its splits are called {some(splits)}, so name two with --train-split and --eval-split"
    if table.grouped or (is_divided and (splits or is_named_for_split(table.path))):
        return ""
    if table.doubt:
        return f"{table.doubt}, so name the labels with --label-column"
    says_no_more = table.column and not is_named_for_split(table.path)
    if not says_no_more and not all(len(table.rows.keys() & span) in (0, len(span)) for span in spans):
        return "it lists some of them, so name it with --train-split or --eval-split"
    return ""


def doubt_about(file: Path, reason: str, reading: Reading) -> None:
    if reading.label_column != NONE:
        reading.doubts.append(
            f"{file} speaks of the images, and is not used: {reason}. To ignore it, give --label-table another, or "
            "none. For a table of file,label,split,group, run python -m trainkit.data PATH --write-table FILE"
        )
