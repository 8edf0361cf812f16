"""A dataset as one table, with a row for each image, and the columns that its paths give."""

import re
import shlex
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, fields
from functools import cache
from os.path import relpath
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from trainkit.data.files import Listing, Parts, normal
from trainkit.data.images import Items
from trainkit.errors import UserError
from trainkit.store.fingerprints import spread

NONE = "none"  # as a flag's value: do without
ROW = "_row"  # a hidden column, which numbers the rows of the label files
TRAINING = ("train", "training")
# In order of preference.
EVALUATION = ("val", "validation", "valid", "validate", "dev", "eval", "evaluation", "test", "testing", "holdout")
SPARE_SPLITS = {"unlabeled", "unlabelled", "pred", "predict", "prediction", "inference", "extra", "sample", "samples"}
LABEL_NAMES = ("label", "fine_label", "labels", "class", "cls", "class_name", "label_name", "category", "target")
LABEL_NAMES_OF_TOOLS = ("choice", "predictionstring")  # Label Studio's, and that of Kaggle's ImageNet
SPLIT_NAMES = ("split", "set", "subset", "usage", "data_set", "partition")
IMAGE_WORDS = {"images", "image", "imgs", "img", "jpegimages"}
MASK_WORDS = {"mask", "masks", "seg", "segmentation", "gt", "truth", "label", "labels", "annotations", "depth"}
NAME_COLUMNS = ["prefix", "suffix", "extension"]
WORDS = r"[^\W\d_]+(?:[-_. ]+[^\W\d_]+)*"
# The words after the number, as in 007_mask and 007_mask_1, or else the last word.
SUFFIX = re.compile(rf"(.*?\d[^-_. ]*)[-_. ]+({WORDS})(?:[-_. ]\d)?|(\D+)[-_. ]([^\W\d_]+)")
PREFIX = re.compile(rf"({WORDS})[-_. ]|([^-_. ]+)[-_. ]|([^\W\d_]+)\d")
# What keeps a column from its role, and then the flags that settle it. "training" keeps any split from training.
Problems = dict[str, tuple[str, ...]]


@dataclass(frozen=True)
class Reading:
    """The flags that say how to read `--data`."""

    train_split: str | None = None
    eval_split: str | None = None
    label_table: str | None = None
    image_column: str | None = None
    label_column: str | None = None
    label_kind: str | None = None
    label_map: str | None = None
    group_column: str | None = None
    hub_config: str | None = None
    class_depth: int | None = None
    where: Sequence[str] | None = None


READING_FLAGS = tuple(spec.name for spec in fields(Reading))


class Undecided(UserError):
    """More than one reading of the data fits. Its `choices` are flags, which advice.py tries before it prints them."""

    def __init__(self, problem: str, *choices: str, table: "Table | None" = None) -> None:
        super().__init__(problem)
        self.choices = choices
        self.table = table


@dataclass(frozen=True)
class Table:
    """Every column is categorical text, in the order that classes have. A row's index is its place among `items`."""

    place: str
    items: Items
    frame: pd.DataFrame  # always with the column `split`
    source: dict[str, Any]  # how to open `items` again
    names: pd.Series | None = None  # of the files, from which `name_columns` are made when they are needed
    origins: dict[str, str] = field(default_factory=dict)  # each column that is not of the paths, and its file
    declared: dict[str, list[str]] = field(default_factory=dict)  # the classes that a column's type lists
    problems: Problems = field(default_factory=dict)
    literal: bool = False  # whether its label file has the columns of --write-table, so that nothing needs interpreting

    @property
    def folders(self) -> list[str]:
        return [name for name in self.frame if re.fullmatch(r"folder\d+", name) and name not in self.origins]

    def shown(self) -> pd.DataFrame:
        """The columns that a user can name. Of a large table, some rows."""
        frame = self.frame.iloc[spread(len(self.frame), 100_000)].drop(columns=ROW, errors="ignore")
        if self.names is None:
            return frame
        of_names = name_columns(self.names.loc[frame.index])
        return frame.join(of_names[[name for name in NAME_COLUMNS if name not in frame]])

    def undecided(self, problem: str, *choices: str) -> Undecided:
        return Undecided(problem, *choices, table=self)


def describe(table: Table) -> dict[str, str]:
    """A line for each column that varies, or that is the split."""
    lines = {}
    for name, column in table.shown().items():
        values = [value or "(blank)" for value, count in column.value_counts().items() if count]
        if len(values) > 1 or name == "split":
            origin = f" (in {table.origins[name]})" if name in table.origins else ""
            lines[name] = f"{name}{origin}: {some(values, 4)}"
    return dict(list(lines.items())[:40])


def some(names: Sequence[object], count: int = 6) -> str:
    """The first few, for a message."""
    shown = ", ".join(f"{name!s:.40}" for name in names[:count])
    return shown if len(names) <= count else f"{shown} and {len(names) - count:,} more"


def paste(flag: str, *values: object) -> str:
    """The flag once for each value, as a shell needs it."""
    return " ".join(f"{flag} {shlex.quote(str(value))}" for value in values)


def as_column(values: Any, convert: Callable[[Any], str] = str, order: Callable[[str], Any] | None = None) -> Any:
    """Categorical text. `convert` sees each different value once, and a missing one stays missing."""
    codes, found = pd.factorize(values)
    texts = [convert(value) for value in found]
    column = pd.Categorical(texts, sorted(set(texts), key=order))
    return pd.Categorical.from_codes(np.append(column.codes, -1)[codes], dtype=column.dtype)


def values_of(column: pd.Series) -> list[str]:
    """Those that occur and are not blank, in the column's order."""
    return [value for value, count in column.value_counts(sort=False).items() if count and value]


def spelling(value: str) -> str:
    """What the spellings of one value share: Cat, cat and "cat." are one label, one group and one value of a flag."""
    folded = unicodedata.normalize("NFKC", value).casefold()
    return folded.strip(" .,;") or folded


def usual_spellings(column: pd.Series) -> dict[str, str]:
    """For each value of a column, its commonest spelling."""
    counts = column.value_counts().to_dict()
    values = sorted(values_of(column), key=lambda value: (-counts[value], value != value.lower()))
    usual: dict[str, str] = {}
    return {value: usual.setdefault(spelling(value), value) for value in values}


def renamed(column: pd.Series, names: dict[str, str]) -> pd.Series:
    if all(names.get(name, name) == name for name in column.cat.categories):
        return column
    return pd.Series(as_column(column, lambda name: names.get(name, name)), column.index)


def column_key(name: object) -> str:
    return re.sub(r"[\s-]+", "_", unicodedata.normalize("NFKC", str(name)).strip().lower())


def called(columns: Iterable[str], names: Iterable[str]) -> str | None:
    """The column with the first of these names, in any case. 2 is column2, and label is also json.label."""
    keys = {column_key(column).rpartition(".")[2]: column for column in columns}
    keys |= {column_key(column): column for column in columns}
    return next((keys[key] for name in names for key in (column_key(name), f"column{name}") if key in keys), None)


@cache
def words_of(name: str) -> frozenset[str]:
    """seg_train, SegTrain, train2017 and trainset all have the word train."""
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name) + re.findall(r"[A-Za-z]+", name)
    return frozenset(re.sub(r"^(train|test|val|valid)(set|data|images)$", r"\1", word.lower()) for word in words)


def split_word(name: str) -> str | None:
    """The word by which `name` is a split. One such as train_test_split, with words of both kinds, has none."""
    found = [word for word in TRAINING + EVALUATION if word in words_of(name)]
    if not found or (found[0] in TRAINING) != (found[-1] in TRAINING):
        return None
    return "train" if found[0] in TRAINING else found[0]


def without_masks(splits: list[str]) -> list[str]:
    """Beside test_images, test_masks is no split. Yet seg_test alone is."""
    return [name for name in splits if not MASK_WORDS & words_of(name)] or splits


def evaluation_names(names: Iterable[str]) -> list[str]:
    """Those that name evaluation data, the preferred first."""
    found = without_masks([name for name in names if split_word(name) in EVALUATION])
    return sorted(found, key=lambda name: (EVALUATION.index(split_word(name) or ""), len(name)))


def split_column(frame: pd.DataFrame, reading: Reading) -> tuple[str, pd.Series] | None:
    """A table's column with a familiar name, one such as is_valid, or one of splits of both kinds; and its splits."""
    labels = called(frame, [reading.label_column] if reading.label_column else LABEL_NAMES)
    for name, column in frame.drop(columns=[labels] if labels else []).items():
        words = {split_word(value) for value in values_of(column)[:8]}
        if column_key(name).startswith("is_") and (word := split_word(name)):
            is_set = column.isin([value for value in values_of(column) if value.lower() in ("1", "true", "yes")])
            return name, is_set.map({True: word, False: "test" if word == "train" else "train"})
        is_named = column_key(name) in SPLIT_NAMES
        if is_named and reading.train_split == "." and "train" not in words:
            return name, pd.Series("train", frame.index)
        if is_named or ("train" in words and None not in words and len(words) > 1):
            return name, column.astype(object).fillna("").str.lower()
    return None


def name_columns(names: pd.Series) -> pd.DataFrame:
    """The words that begin and end each name, its extension, and the `core` that an image shares with its mask."""
    codes, found = pd.factorize(names)
    rows = []
    for name in found.tolist():
        stem, _, extension = name.rpartition(".")
        ending = SUFFIX.fullmatch(stem)
        rest, suffix = filter(None, ending.groups()) if ending else (stem, "")
        start = PREFIX.match(rest if re.search(r"\d", rest) else stem)
        core = re.search(r"\d.*", rest)
        whole = rest if suffix.lower() in MASK_WORDS else stem
        rows.append(
            (start[start.lastindex or 0] if start else "", suffix, extension.lower(), core[0] if core else whole)
        )
    return pd.DataFrame(rows, columns=[*NAME_COLUMNS, "core"], dtype="category").iloc[codes].set_axis(names.index)


def folder_table(listing: Listing, reading: Reading, has_tables: bool) -> Table:
    """The split, and folder1, folder2 ... for the other levels that vary."""
    folders = [tuple(map(normal, parts)) for parts in listing.folders]
    homes, problems = _split_folders(listing.images.root, folders, reading, has_tables)
    trains = [name for name in homes.values() if name == reading.train_split or split_word(name) == "train"]
    splits, rests = [], []
    for parts in folders:
        depth = next((depth for depth in range(len(parts), 0, -1) if parts[:depth] in homes), 0)
        splits.append(homes[parts[:depth]] if depth else "" if trains else "train")
        rests.append(parts[: max(0, depth - 1)] + parts[depth:])

    known: set[str] = set()
    class_homes: set[Parts] = set()
    for split in sorted(set(splits), key=lambda name: (name not in (*trains, "train"), len(name), name)):
        members = [place for place, name in enumerate(splits) if name == split]
        start = _class_level([rests[place] for place in members], known)
        for place in members:
            rests[place] = rests[place][start:]
        if not known:
            known = {rests[place][0] for place in members if rests[place]}
            class_homes = {folders[place][: -len(rests[place])] for place in members if rests[place]}
    filled = {parts[:depth] for parts in folders for depth in range(len(parts) + 1)}
    filled |= {file.parent.relative_to(listing.images.root).parts for file in listing.others if has_tables}
    for parts in listing.bare:
        if parts[:-1] in class_homes and tuple(map(normal, parts)) not in filled:
            problems["folder1"] = (f"the class folder {'/'.join(parts)} holds no images: add some or remove it",)

    frame = pd.DataFrame({"split": as_column(np.array(splits, object))})
    for level in range(max(map(len, rests))):
        column = pd.Series(as_column(np.array([rest[level] if rest[level:] else "" for rest in rests], object)))
        if level == 0 or column.groupby(frame.split, observed=True).nunique().max() > 1:
            frame[f"folder{frame.shape[1]}"] = column
    frame = frame.iloc[listing.folder_of].reset_index(drop=True)
    names = pd.Series(pd.arrays.ArrowExtensionArray(listing.names))
    return Table(str(listing.images.root), listing.images, frame, {"kind": "files"}, names, problems=problems)


def _class_level(rests: list[Parts], known: set[str]) -> int:
    """How many wrapper folders lie above a split's class folders. `known` are the training split's classes."""
    levels = [{rest[level] for rest in rests if rest[level:]} for level in range(max(map(len, rests)))]
    if any(known & names for names in levels):
        return max(range(len(levels)), key=lambda level: len(known & levels[level]))
    varying = [level for level, names in enumerate(levels) if len(names) > 1]
    lone = [level for level, names in enumerate(levels) if len(known) < 2 and not any(map(split_word, names))]
    return [*varying, *lone, len(levels)][0]


def _split_folders(
    root: Path, folders: list[Parts], reading: Reading, has_tables: bool
) -> tuple[dict[Parts, str], Problems]:
    """The folders that are splits, each with its name. The shallowest count, and class folders may lie above them."""
    children: dict[Parts, dict[str, None]] = defaultdict(dict)
    for parts in folders:
        for depth, name in enumerate(parts):
            children[parts[:depth]][name] = None
    places = [(*parent, name) for parent, names in children.items() for name in names]
    typed_train, typed_eval = (_located(root, places, name) for name in (reading.train_split, reading.eval_split))

    flat = set(folders)
    parents = [place[:-1] for place in typed_train]
    for depth in range(0 if parents or reading.train_split == "." else max(map(len, folders))):
        level = [parent for parent in children if len(parent) == depth]
        evidence = [_split_evidence(parent, list(children[parent]), flat, has_tables) for parent in level]
        if max(evidence) == 2 or min(evidence) == 1:
            parents = [parent for parent, strength in zip(level, evidence, strict=True) if strength]
            break

    homes = {}
    for parent in parents:
        for name in children[parent]:
            is_shared = len(parents) > 1 and not MASK_WORDS & words_of(name)  # as cat/cat_train and dog/Training are
            homes[*parent, name] = (is_shared and split_word(name)) or name
    homes |= dict.fromkeys(typed_train, reading.train_split or "")
    homes |= dict.fromkeys(typed_eval, reading.eval_split or "")
    return homes, {} if homes or reading.train_split else _stray_split(places, children, flat)


def _located(root: Path, places: list[Parts], wanted: str | None) -> list[Parts]:
    """The folder at this path, or else the shallowest that have this name or this word, or else a path from here."""
    if wanted in (None, "", ".", NONE):
        return []
    wanted = normal(str(wanted))
    inside, from_here = (Path(relpath(path, root)).parts for path in (root / wanted, Path(wanted).expanduser()))
    found = [place for place in places if place == inside]
    found = found or [place for place in places if place[-1].lower() == wanted.lower()]
    found = found or [place for place in places if wanted.lower() in words_of(place[-1])]
    found = found or [place for place in places if place == from_here]
    shallowest = min(map(len, found), default=0)
    return [place for place in found if len(place) == shallowest]


def _split_evidence(parent: Parts, names: list[str], flat: set[Parts], has_tables: bool) -> int:
    """2 if a folder's subfolders are splits of both kinds, 1 if it holds a training split alone, and else 0."""
    trains = [name for name in names if split_word(name) == "train"]
    evaluations = evaluation_names(names)
    others = [name for name in names if not split_word(name) and not SPARE_SPLITS & words_of(name)]
    like_classes = all((*parent, name) in flat for name in trains)  # they hold images themselves
    if not (trains and evaluations):
        return int(bool(trains) and not others and (len(trains) == 1 or not like_classes))
    ours, theirs = (words_of(name) - {*TRAINING, *EVALUATION, *IMAGE_WORDS} for name in (trains[0], evaluations[0]))
    unrelated = ours and theirs and not ours & theirs  # as bullet_train and test_tube are
    return 0 if like_classes and not has_tables and (others or unrelated) else 2


def _stray_split(places: list[Parts], children: dict[Parts, dict[str, None]], flat: set[Parts]) -> Problems:
    """A folder that is named for a split, where no splits were found, is a class only if it looks like its siblings."""
    for place in places:
        *parent, name = place
        siblings = [other for other in children[place[:-1]] if other != name]
        is_plain = name.lower() in TRAINING + EVALUATION
        path = "/".join(place)
        if name.lower() in TRAINING and place not in flat:
            return {"split": (f"{path} could be a split or a class", paste("--train-split", path), "--train-split .")}
        is_one_of_two = len(siblings) == 1 and not split_word(siblings[0])
        is_a_class = place in flat and len(siblings) > 1
        if split_word(name) in EVALUATION and (is_plain or is_one_of_two) and not is_a_class:
            problem = f"{path} looks like a split for evaluation, and has no train folder beside it"
            if not siblings and place[:-1] not in flat:
                return {"training": (problem, paste("--train-split", path))}
            train = "/".join([*parent, siblings[0]]) if len(siblings) == 1 else "."
            as_splits = f"{paste('--train-split', train)} {paste('--eval-split', path)}"
            return {"split": (problem, as_splits, "--train-split .")}
    return {}
