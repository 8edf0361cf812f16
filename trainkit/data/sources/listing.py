"""What every kind of source is reduced to, and what the user may say about how to read one."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Protocol

import numpy as np

from trainkit.data.images import Item
from trainkit.store.files import digest

EVALUATION_SPLITS = ("val", "validation", "valid", "test")  # the only names that format 1 knew, in order of preference
NONE = "none"  # as a flag's value: do without


class Items(Protocol):
    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> Item: ...


@dataclass(frozen=True)
class Listing:
    items: Items
    labels: np.ndarray  # indices into the source's classes; zeros if it has none
    origin: str = ""  # where the images and their labels came from, in words
    groups: np.ndarray | None = None  # each image's value of --group-column; empty text for none


@dataclass(frozen=True)
class Source:
    train: Listing
    val: Listing | None
    classes: tuple[str, ...]  # empty for unlabelled images
    identity: str  # from names and sizes; runs that have no manifest know their data by it
    revision: str  # changes whenever a file is touched, which a fingerprint's sample can miss; it expires caches
    unseen_classes: tuple[str, ...] = ()  # those that the dataset's authors reserve for few-shot evaluation
    remarks: tuple[str, ...] = ()  # notes and warnings, to print
    doubts: tuple[str, ...] = ()  # each stops a job that needs the labels, and warns any other
    label_column: str | None = None  # if the classes are the bare values of a table's column

    @property
    def listings(self) -> list[Listing]:
        return [self.train] if self.val is None else [self.train, self.val]


@dataclass(frozen=True)
class Reading:
    """The flags that say how to read `--data`, and the remarks gathered on the way."""

    train_split: str | None = None
    eval_split: str | None = None
    label_table: str | None = None
    image_column: str | None = None
    label_column: str | None = None
    hub_config: str | None = None
    class_depth: int | None = None
    purpose: Literal["training", "scoring", "few-shot"] = "training"
    format_1: bool = False  # read it as the release did that began a run
    remarks: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    label_kind: str | None = None
    group_column: str | None = None

    def note(self, text: str) -> None:
        self.remarks.append(f"note: {text}")

    def warn(self, text: str) -> None:
        self.remarks.append(f"warning: {text}")


READING_FLAGS = (
    "train_split",
    "eval_split",
    "label_table",
    "image_column",
    "label_column",
    "label_kind",
    "group_column",
    "hub_config",
    "class_depth",
)


def normal(name: str) -> str:
    """A name as text that can be compared and printed. macOS splits accents, and a file's name may not be UTF-8."""
    if name.isascii():
        return name
    return unicodedata.normalize("NFC", name.encode("utf-8", "surrogateescape").decode("utf-8", "backslashreplace"))


def some(names: Sequence[object], count: int = 6) -> str:
    """The first few, for a message."""
    shown = ", ".join(f"{name!s:.40}" for name in names[:count])
    return shown if len(names) <= count else f"{shown} and {len(names) - count:,} more"


def fingerprints(folder: Path, files: Sequence[Path]) -> tuple[str, str]:
    """A source's identity, from its files' names and sizes, and its revision, which adds their place and times."""
    stats = [file.stat() for file in files]
    prefix = len(folder.parts)
    identity = digest([(file.parts[prefix:], stat.st_size) for file, stat in zip(files, stats, strict=True)])
    return identity, digest(identity, folder.resolve(), [stat.st_mtime_ns for stat in stats])
