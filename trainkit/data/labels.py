"""What the values of the label's columns mean: one class for each image, or several labels."""

import re
from collections import Counter

import numpy as np
import pandas as pd

from trainkit.data import columns as c
from trainkit.data.columns import Reading, Table, as_column, called, paste, renamed, some, spelling, values_of, words_of
from trainkit.data.combinations import as_class, labels_in
from trainkit.data.files import is_image
from trainkit.errors import UserError

ID_WORDS = {"id", "ids", "uid", "no", "nr", "num", "number", "name", "code", "key", "instance", "index"}
FILE_WORDS = {"width", "height", "size", "format", "licence", "license", "url", "date", "author", "caption"}
MEASURES = {"age", "count", "length", "price", "rating", "score", "value", "weight", "year", "loss", *FILE_WORDS}
MOST_GRADES = 10  # different numbers that still count as classes
FINDINGS = {"1": "1", "true": "1", "yes": "1", "0": "0", "false": "0", "no": "0"}
MISSING = r"(?i)nan|n/a|null|#[a-z/0]+[!?]?"  # the last are a spreadsheet's errors
AS_CLASSES = "--label-kind classes"
AS_SEVERAL = "--label-kind several"


def is_number(text: str) -> bool:
    return bool(re.fullmatch(r"[-+]?\d*[.,]?\d+(e[-+]?\d+)?", text))


def label_map(reading: Reading) -> dict[str, str]:
    """What --label-map says that each value means, by its `spelling`."""
    pairs = [pair.rpartition("=") for pair in (reading.label_map or "").split(",") if pair]
    if not all(sign and new for _, sign, new in pairs):
        raise UserError(f"--label-map {reading.label_map} should be pairs, as in blank=0,-1=skip")
    return {spelling(re.sub(r"^blank$|(?<=\d)\.0+$", "", old.strip())): new.strip() for old, _, new in pairs}


def _map_flag(reading: Reading, *pairs: str) -> str:
    """A second --label-map replaces the first, so it repeats that one's pairs."""
    return paste("--label-map", ",".join(filter(None, [reading.label_map, *pairs])))


def as_absent(values: list[str], reading: Reading) -> str:
    return _map_flag(reading, *(f"{value or 'blank'}=0" for value in values[:8]))


def read_labels(table: Table, names: list[str], reading: Reading) -> tuple[pd.Series, set[str]]:
    """Each row's class by the columns `names`, which is blank if it has none, and the spellings that they hold."""
    meanings = label_map(reading)
    if len(names) > 1 and not set(names) <= set(table.folders):
        spellings = {spelling(value) for name in names for value in table.frame[name].cat.categories}
        labels = _findings(table, names, reading)
    else:
        labels = _joined_folders(table.frame[names]) if names[0] in table.folders else table.frame[names[0]]
        spellings = set(map(spelling, labels.cat.categories))
        new_names = {name: meanings.get(spelling(name), name) for name in labels.cat.categories}
        labels = renamed(labels, {old: "" if new == "skip" and old != new else new for old, new in new_names.items()})

    is_plain = names[0] not in table.origins or names[0] in table.declared
    if not is_plain or reading.label_kind == "several":
        labels = _as_classes(table, labels, ",".join(names), reading)
    return labels, spellings


def _joined_folders(frame: pd.DataFrame) -> pd.Series:
    paths = frame.drop_duplicates().sort_values(list(frame)).to_numpy().tolist()
    codes = frame.groupby(list(frame), observed=True).ngroup()
    return pd.Series(pd.Categorical.from_codes(codes, ["/".join(filter(None, path)) for path in paths]), frame.index)


def odd_findings(frame: pd.DataFrame, reading: Reading) -> list[str]:
    """The values that mean neither yes nor no."""
    meanings = label_map(reading)
    values = {meanings.get(spelling(value), value) for _, column in frame.items() for value in column.dropna().unique()}
    return sorted(value for value in values if value.lower() not in (*FINDINGS, "skip"))


def _findings(table: Table, names: list[str], reading: Reading) -> pd.Series:
    """The list of the columns that hold a 1."""
    if odd := odd_findings(table.frame[names], reading):
        problem = f"what do {some([value or 'blanks' for value in odd])} mean in {some(names)}? Give each 0, 1 or skip"
        raise table.undecided(problem, as_absent(odd, reading))
    meanings = label_map(reading)

    def as_finding(value: str) -> str:
        return FINDINGS.get(meanings.get(spelling(value), value).lower(), "")

    cells = pd.DataFrame({name: as_column(table.frame[name], as_finding) for name in names}, table.frame.index)
    kinds, codes = np.unique((cells == "1").to_numpy(), axis=0, return_inverse=True)
    lists = np.array([as_class(np.array(names)[kind]) for kind in kinds], object)[codes.ravel()]
    is_known = cells.isin(["0", "1"]).all(axis=1)
    return pd.Series(as_column(np.where(is_known, lists, "")), cells.index)


def _as_classes(table: Table, labels: pd.Series, column: str, reading: Reading) -> pd.Series:
    """Give each class, or each combination of labels, one name. Labels that may be no classes stop the job."""
    is_told = bool(reading.label_kind or table.literal)
    are_classes = reading.label_kind == "classes"
    are_several = reading.label_kind == "several"
    if not (table.literal or are_classes):
        labels = renamed(labels, {name: "" for name in values_of(labels) if re.fullmatch(MISSING, name)})
    if not is_told:
        _check_values(table, labels, column, reading)
        labels = _in_one_spelling(table, labels, reading)

    # The labels in each cell
    names = values_of(labels)
    lists = {name: set(labels_in(name)) for name in names}
    may_be_joined = all(lists[name] == {name} for name in names) and (are_several or not is_told)
    if may_be_joined and (mark := _separator(table, names, reading)):
        lists = {name: set(_parts(name, mark)) for name in names}

    others = [name for name in names if len(lists[name]) != 1]
    count = labels.isin(others).sum()
    if are_classes:
        others = [name for name in others if lists[name]]
    is_rare = not is_told and count <= max(2, 0.01 * len(labels)) and count < len(labels) / 2
    if others and (is_rare or are_classes):
        problem = f"{count:,} images do not have one label, such as {others[0]}: correct them, if they should"
        raise table.undecided(problem, AS_SEVERAL, paste("--where", *(f"{column}!={name}" for name in others[:3])))
    if others or are_several:
        return renamed(labels, {name: as_class(each) for name, each in lists.items()})
    return renamed(labels, {name: min(each, default="") for name, each in lists.items()})


def _check_values(table: Table, labels: pd.Series, column: str, reading: Reading) -> None:
    names = values_of(labels)
    blanks = [""] * bool((labels == "").any())
    if "NA" in names:
        raise table.undecided(
            f"is NA a class in {column}, or a missing label?", AS_CLASSES, _map_flag(reading, "NA=skip")
        )
    if blanks and set(names) in ({"1"}, {"1", "0", "-1"}) and not reading.label_map:
        problem = f"{column} looks like a finding: what do its blanks and any -1 mean? Give each 0, 1 or skip"
        raise table.undecided(problem, as_absent([*sorted({"-1"} & set(names)), ""], reading), AS_CLASSES)
    if any(name.startswith(("[", "{")) and labels_in(name) == [name] for name in names):
        raise table.undecided(f"the column {column} holds records, and not labels", "--label-column none")
    if names and all(map(is_image, names)):
        raise table.undecided(f"{column} looks like masks, which examples/segmentation.py trains on", AS_CLASSES)
    if len(names) > MOST_GRADES and all(map(is_number, names)):
        is_whole = all(name.lstrip("+-").isdigit() for name in names)
        is_of_classes = called([column], c.LABEL_NAMES) or words_of(column) & {*ID_WORDS, *c.LABEL_NAMES, "column"}
        has_gaps = is_whole and max(map(int, names)) > 1.1 * len(names)
        if not is_whole or MEASURES & words_of(column) or (has_gaps and not is_of_classes):
            problem = f"{column} looks like measurements: put them into a few ranges, or edit template.py's loss"
            raise table.undecided(problem, AS_CLASSES)


def _in_one_spelling(table: Table, labels: pd.Series, reading: Reading) -> pd.Series:
    """Cat is cat. Yet A and a may be two classes."""
    spellings = c.usual_spellings(labels)
    for name, usual in spellings.items():
        if name != usual and len(name) < 3:
            problem = f"are the labels {usual!r} and {name!r} two classes, or one?"
            raise table.undecided(problem, AS_CLASSES, _map_flag(reading, f"{name}={usual}"))
    return renamed(labels, spellings)


def _parts(name: str, mark: str) -> list[str]:
    return [label.strip() for label in name.split(mark) if label.strip()]


def _separator(table: Table, names: list[str], reading: Reading) -> str | None:
    """The mark between the labels in a cell. Golden retriever and Labrador retriever share a word, and are classes."""
    for mark in "|;, ":
        lists = [_parts(name, mark) for name in names]
        joined = [each for each in lists if len(each) > 1]
        uses = Counter(label for each in lists for label in each)
        reordered = len({frozenset(each) for each in joined}) < len({tuple(each) for each in joined})
        of_classes = [each for each in joined if set(each) <= set(names)]
        is_no_prose = reading.label_kind or (mark in "|;" and max(uses.values(), default=0) > 1)
        if joined and (reordered or len(of_classes) > 1 or is_no_prose):
            return mark
        has_few_words = len(set(map(len, lists))) > 1 and 1.5 * len(uses) <= len(names)
        if of_classes or has_few_words:
            example = mark.join((of_classes or joined)[0])
            raise table.undecided(f"is {example!r} one class, or several labels?", AS_CLASSES, AS_SEVERAL)
    return None
