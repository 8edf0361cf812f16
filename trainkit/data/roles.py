"""Give three columns their roles: split, label and group. A flag decides, or a familiar name, or the only candidate.

An image with several labels has the class that is their sorted list in JSON, such as ["green", "red"].
"""

import ast
import json
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from trainkit.data import columns as c
from trainkit.data.columns import NONE, ROW, Reading, Table, as_column, called, paste, some, values_of, words_of
from trainkit.data.copies import check_pairs
from trainkit.data.files import is_image
from trainkit.errors import UserError, say

PEOPLE = "patient|subject|participant|person|speaker|case"
GROUP = f"({PEOPLE}|lesion|specimen|slide|study|series|session|video|clip|seq|sequence|group)"
ID_WORDS = {"id", "ids", "uid", "no", "nr", "num", "number", "name", "code", "key", "instance", "index"}
PART_WORDS = {"part", "batch", "shard", "chunk", "fold", "folder", "vol", *c.IMAGE_WORDS}
FILE_WORDS = {"width", "height", "size", "format", "licence", "license", "url", "date", "author", "caption"}
MEASURES = {"age", "count", "length", "price", "rating", "score", "value", "weight", "year", "loss", *FILE_WORDS}
MOST_GRADES = 10  # different numbers that still count as classes
FINDINGS = {"1": "1", "true": "1", "yes": "1", "0": "0", "false": "0", "no": "0"}
MISSING = r"(?i)nan|n/a|null|#[a-z/0]+[!?]?"  # the last are a spreadsheet's errors
AS_CLASSES = "--label-kind classes"
AS_SEVERAL = "--label-kind several"
Purpose = Literal["training", "scoring", "few-shot"]


class Split(NamedTuple):
    name: str
    rows: np.ndarray  # of the table's items
    labels: pd.Series | None
    groups: pd.Series | None


class Roles(NamedTuple):
    splits: list[Split]  # for training, and then any for evaluation
    classes: list[str]  # those of training
    label: list[str]  # its columns
    group: str | None
    undecided: str  # why there are no labels, for a job that needs them


def as_class(labels: Iterable[object]) -> str:
    return json.dumps(sorted(set(map(str, labels))), ensure_ascii=False)


def labels_in(name: str) -> list[str]:
    """Those of a list, as JSON or Python writes it. Any other name is one label."""
    if name.startswith(("[", "{")):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            value = ast.literal_eval(name)
            value = value.get("choices") if isinstance(value, dict) else value  # Label Studio's
            if isinstance(value, list) and all(isinstance(each, int | str) for each in value):
                return list(map(str, value))
    return [name]


def has_several(classes: Sequence[str]) -> bool:
    return bool(classes) and all(labels_in(name) != [name] for name in classes)


def _column(table: Table, name: str, flag: str) -> str:
    if found := called(table.frame, [name]):
        return found
    raise table.undecided(f"{flag} {name} is no column of {table.place}")


def chosen_rows(table: Table, reading: Reading) -> tuple[Table, set[str]]:
    """The rows that --where asks for, and the columns whose values a flag has chosen."""
    typed = " ".join([reading.label_column or "", reading.group_column or "", *(reading.where or ())]).lower()
    if table.names is not None and (wanted := [name for name in c.NAME_COLUMNS if name in typed]):
        added = c.name_columns(table.names)[[name for name in wanted if not called(table.frame, [name])]]
        table = replace(table, frame=table.frame.join(added))
    kept: dict[str, pd.Series] = {}
    dropped = pd.Series(False, table.frame.index)
    for condition in reading.where or ():
        if not (parts := re.fullmatch(r"(.+?)\s*(!?)=\s*(.*)", condition)):
            raise UserError(f"--where {condition} should be COLUMN=VALUE or COLUMN!=VALUE")
        name = _column(table, parts[1], "--where")
        column = table.frame[name]
        value = c.normal(parts[3]).replace("(blank)", "")
        values = [each for each in column.cat.categories if each == value]
        values = values or [each for each in column.cat.categories if value.lower() in (each.lower(), "*")]
        matches = column.isin(values) | (column.isna() & (value in ("", "*")))
        if not matches.any():
            raise table.undecided(f"no image has {name}={value}, which --where names")
        if parts[2]:
            dropped |= matches
        else:
            kept[name] = matches | kept.get(name, False)
    frame = table.frame[np.logical_and.reduce([~dropped, *kept.values()])] if reading.where else table.frame
    if frame.empty:
        raise table.undecided("no image meets every --where")
    return replace(table, frame=frame), set(kept)


def choose_roles(table: Table, reading: Reading, purpose: Purpose) -> Roles:
    table, settled = chosen_rows(table, reading)
    trains, evaluations = _split_names(table, reading, purpose)
    everything = table.frame.split
    table = replace(table, frame=table.frame[everything.isin([*trains, *evaluations])])
    frame = table.frame
    settled |= {called(frame, [reading.label_column or ""]) or ""}
    check_pairs(table, settled | set(table.folders if reading.label_kind and len(table.folders) == 1 else ()))

    is_training = frame.split.isin(trains)
    try:
        label, labels = _labels(table, is_training, reading)
        undecided = ""
    except c.Undecided as error:
        label, labels, undecided = [], None, str(error)
    classes = [] if labels is None else values_of(labels[is_training])
    group = _group_column(table, label, reading)

    def split(name: str, chosen: pd.Series) -> Split:
        rows = frame[chosen]
        own = None if labels is None else _own_labels(rows, labels[chosen], classes)
        if own is not None and (lacking := own.isna() | (own == "")).any():
            example = table.items[rows.index[lacking][0]] if table.names is not None else "a row"
            say(f"note: skipping {lacking.sum():,} images of {name} that have no label, such as {example}")
            rows, own = rows[~lacking], own[~lacking]
        return Split(name, rows.index.to_numpy(), own, rows[group] if group else None)

    others = [split(name, frame.split == name) for name in evaluations]
    usable = [each for each in others if labels is None or each.labels is not None]
    if others and not usable and reading.eval_split:
        raise table.undecided(f"--eval-split {reading.eval_split} has no labels", "--eval-split none")
    if purpose == "few-shot" and classes:  # published scores are of the test classes
        usable.sort(key=lambda each: "test" not in each.name.lower() or bool({*values_of(each.labels)} & {*classes}))
    splits = [split(" and ".join(trains), is_training), *usable[:1]]
    for name, count in everything.value_counts(sort=False).items():
        if count and name not in (*trains, splits[-1].name):
            reason = "have no labels" if name in evaluations and not usable else "are in no split that is used"
            say(f"note: skipping {count:,} images{f' of {name}' if name else ''}, which {reason}")
    declared = table.declared.get(label[0], []) if label and not (reading.where or reading.label_map) else []
    return Roles(splits, declared if set(classes) <= set(declared) else classes, label, group, undecided)


def _split_names(table: Table, reading: Reading, purpose: Purpose) -> tuple[list[str], list[str]]:
    """The training splits, and the candidates for evaluation, the preferred first."""
    for role in ("split", *(() if purpose == "scoring" else ["training"])):
        if role in table.problems:
            raise table.undecided(*table.problems[role])
    names = values_of(table.frame.split)

    def named(wanted: str, flag: str) -> list[str]:
        found = [name for name in names if name.lower() == wanted.lower()]
        found = found or [name for name in names if wanted.lower() in (*words_of(name), c.split_word(name))]
        if len(found) != 1:
            raise table.undecided(f"{flag} {wanted} is not one split of {table.place}, which has {some(names, 12)}")
        return found

    asked = named(reading.eval_split, "--eval-split") if reading.eval_split not in (None, NONE) else []
    rest = [name for name in names if name not in asked]
    worded = c.without_masks([name for name in rest if c.split_word(name) == "train"])
    if reading.train_split not in (None, "."):
        trains = [name for name in named(str(reading.train_split), "--train-split") if name in rest]
    else:
        trains = [name for name in rest if name.lower() in c.TRAINING] or (worded if len(worded) == 1 else [])
        is_meant = purpose == "scoring" or reading.train_split or not c.evaluation_names(rest)
        trains = trains or (rest if len(rest) == 1 and is_meant else [])
    if not trains:
        choices = [paste("--train-split", name) for name in worded or rest]
        if len(names) > 1 and not (worded or asked or c.evaluation_names(names)):
            choices = [f"{choices[0]} {paste('--eval-split', name)}" for name in names[1:4]] + ["--train-split ."]
        raise table.undecided(f"which split of {table.place} is for training?", *choices[:8])
    return trains, asked if reading.eval_split else c.evaluation_names(name for name in rest if name not in trains)


def _own_labels(rows: pd.DataFrame, labels: pd.Series, classes: list[str]) -> pd.Series | None:
    """A split that lacks the label column may have the classes in another, as ImageNet's val has them in a table."""
    if values_of(labels) not in ([], ["-1"]) or values_of(labels) == classes:  # hidden test labels are all -1
        return labels
    others = (rows[name] for name in rows if name != "split")
    return next((column for column in others if values_of(column) and set(values_of(column)) <= set(classes)), None)


def _labels(table: Table, is_training: pd.Series, reading: Reading) -> tuple[list[str], pd.Series | None]:
    frame = table.frame
    if reading.label_column == NONE:
        return [], None
    if "" in table.problems:
        raise table.undecided(*table.problems[""])
    if ROW in frame and len(twice := frame[ROW][frame[ROW].duplicated(keep=False)].dropna()):
        files = " and ".join(str(table.items[at]) for at in twice.index[twice == twice.iloc[0]][:2])
        problem = f"{twice.iloc[0]} could name {files}: write paths in it, or name it for its split"
        raise table.undecided(problem, "--label-table none")
    if typed := reading.label_column:
        names = [
            _column(table, name, "--label-column") for name in ([typed] if called(frame, [typed]) else typed.split(","))
        ]
    elif reading.class_depth:
        names = table.folders[: reading.class_depth]
    else:
        names = _only_candidate(replace(table, frame=frame[is_training]), reading)
    for name in set(names) & set(table.problems):
        raise table.undecided(*table.problems[name])
    if not names:
        return [], None

    meanings = _label_map(reading)
    if set(names) <= set(table.folders):
        labels = _joined_folders(frame[names])
    else:
        labels = frame[names[0]] if len(names) == 1 else _findings(table, names, meanings)
    if meanings and (len(names) == 1 or names[0] in table.folders):
        labels = _renamed(labels, {old: "" if new == "skip" else new for old, new in meanings.items()})
    is_plain = names[0] not in table.origins or names[0] in table.declared
    if not is_plain or reading.label_kind == "several":
        labels = _as_classes(table, labels, ",".join(names), reading)
    lacking = labels[is_training].isna() | (labels[is_training] == "")
    if lacking.all() or (lacking.mean() > 0.5 and names[0] in table.folders and not (typed or reading.where)):
        raise table.undecided(f"most images have no value in {names[0]}", paste("--where", f"{names[0]}!="))
    return names, labels


def _is_group(table: Table, name: str) -> bool:
    """Such as patient_id, or folders such as patient007, and not such as age_group."""
    if name in table.folders:
        return all(re.fullmatch(rf"(?i){GROUP}[-_ ]*\d+", value) for value in values_of(table.frame[name]) or [""])
    return bool(re.fullmatch(rf"(?i)(\w+\.)?{GROUP}([-_ ]?({'|'.join(ID_WORDS)}))*", name))


def _decides(one: pd.Series, other: pd.Series) -> bool:
    """Whether each value of `one` goes with a single value of `other`, where both have one."""
    pairs = pd.DataFrame({"one": one, "other": other})[(one != "") & (other != "")].dropna()
    return pairs.drop_duplicates().one.is_unique


def _says_the_same(folder: pd.Series, column: pd.Series) -> bool:
    """A column that gives an image another folder's name disagrees, unless those are numbers."""
    names = [name for name in values_of(folder) if not name.isdigit()]
    swapped = (column.isin(names) & (column.astype(object) != folder.astype(object)) & (folder != "")).any()
    is_shorter = ((folder == "") & column.notna()).mean() > 0.05  # than the paths that the column labels
    return not (swapped or is_shorter) and _decides(folder, column) and _decides(column, folder)


def _only_candidate(table: Table, reading: Reading) -> list[str]:
    """The label's columns. `table` has the training rows."""
    frame = table.frame
    values = {name: values_of(frame[name]) for name in frame if name not in (ROW, "split")}
    folders = table.folders
    levels = [name for depth, name in enumerate(folders) if len(values[name]) > 1 and _forks(frame, folders, depth)]
    if len(folders) > 1 and all(re.fullmatch(r"character\d+", name) for name in values[folders[1]] or [""]):
        return folders[:2]  # Omniglot's alphabet/character
    parts = [
        name
        for name in levels
        if all(PART_WORDS & words_of(value) and re.search(r"\d", value) for value in values[name])
    ]
    strong = [name for name in levels if name not in parts and not _is_group(table, name)]

    filled = [name for name in table.origins if values[name]]
    named = called(filled, c.LABEL_NAMES + c.LABEL_NAMES_OF_TOOLS)
    columns = [[named]] if named else _table_candidates(table, filled, values, has_folders=bool(strong))
    is_metadata = named and re.search(r"^metadata\.|\.parquet$", table.origins[named], re.IGNORECASE)
    if columns and (reading.label_table or is_metadata):
        strong = []
    for column in [each for each in columns if len(each) == 1]:
        same = [name for name in strong if _says_the_same(frame[name], frame[column[0]])]
        if same and named:
            return same[:1]
        columns = [each for each in columns if not same or each != column]

    candidates = [*columns, *([name] for name in strong)]
    if len(candidates) == 1:
        return candidates[0]
    if not candidates:
        shown = table.shown()
        in_names = [name for name in c.NAME_COLUMNS[:2] if name in shown and name not in frame]
        in_names = [name for name in in_names if _repeats(shown[name]) and (shown[name] != "").mean() > 0.9]
        if len(levels) < 2 and not in_names:
            return levels or [name for name in folders if values[name]][:1]
        candidates = [[name] for name in (*in_names, *levels)]
        frame = shown

    def rank(names: list[str]) -> tuple[bool, int]:
        """Tables' columns in their order, and then the paths', the finest first."""
        coarseness = 0 if names[0] in table.origins else len(frame) - frame[names[0]].nunique()
        return bool(MEASURES & words_of(names[0])), coarseness

    choices = list(filter(None, (_choice(frame, names) for names in sorted(candidates, key=rank))))
    if len(levels) > 1:
        choices.append(f"--class-depth {len(folders)}")
    raise table.undecided("which column is the label? To use a part of the images, add --where COLUMN=VALUE", *choices)


def _forks(frame: pd.DataFrame, folders: list[str], depth: int) -> bool:
    """Whether this level tells images apart that the levels above do not."""
    paths = frame[folders[: depth + 1]].drop_duplicates()
    return not depth or paths[paths[folders[depth]] != ""].duplicated(folders[:depth]).any()


def _repeats(column: pd.Series) -> bool:
    return 1 < len(values_of(column)) <= max(2, 0.8 * (column.notna() & (column != "")).sum())


def _table_candidates(
    table: Table, names: list[str], values: dict[str, list[str]], has_folders: bool
) -> list[list[str]]:
    """Columns of findings are one candidate, and so are columns that say the same."""
    frame = table.frame
    names = [name for name in names if name in table.declared] or names
    names = [name for name in names if not FILE_WORDS & words_of(name) and not _is_group(table, name)]
    numbered = [name for name in names if re.fullmatch(r"column\d+", name)]
    findings = [name for name in names if {each.lower() for each in values[name]} <= {*FINDINGS, "-1"}]
    findings = [name for name in findings if name not in numbered]
    findings = findings if len(findings) > 1 else []
    numbers = [name for name in names if all(map(_is_number, values[name]))]
    if any(name not in numbers and _repeats(frame[name]) for name in numbered):  # a box's numbers may follow the label
        names = [name for name in names if name not in numbered or name not in numbers]

    found: list[str] = []
    for name in [name for name in names if name not in findings and len(values[name]) > 1]:
        is_measure = name in numbers and name not in numbered and not ID_WORDS & words_of(name)
        is_measure &= bool(MEASURES & words_of(name)) or not _repeats(frame[name])
        is_new = not any(_decides(frame[name], frame[each]) and _decides(frame[each], frame[name]) for each in found)
        if is_new and (not has_folders if is_measure else _repeats(frame[name])):
            found.append(name)
    return [*([findings] if findings else []), *([name] for name in found)]


def _is_number(text: str) -> bool:
    return bool(re.fullmatch(r"[-+]?\d*[.,]?\d+(e[-+]?\d+)?", text))


def _choice(frame: pd.DataFrame, names: list[str]) -> str:
    """The flags that make these columns the label. A level that many paths lack is no choice."""
    if names[0].startswith("folder") and names[0] != "folder1" and (frame[names[0]] == "").mean() > 0.05:
        return ""
    odd = _odd_findings(frame[names], {}) if len(names) > 1 else []
    return " ".join([paste("--label-column", ",".join(names)), *([_as_absent(odd)] if odd else [])])


def _odd_findings(frame: pd.DataFrame, meanings: dict[str, str]) -> list[str]:
    values = {meanings.get(value, value) for _, column in frame.items() for value in column.dropna().unique()}
    return sorted(value for value in values if value.lower() not in (*FINDINGS, "skip"))


def _as_absent(values: list[str]) -> str:
    return paste("--label-map", ",".join(f"{value or 'blank'}=0" for value in values[:8]))


def _label_map(reading: Reading) -> dict[str, str]:
    pairs = [pair.rpartition("=") for pair in (reading.label_map or "").split(",") if pair]
    if not all(sign and new for _, sign, new in pairs):
        raise UserError(f"--label-map {reading.label_map} should be pairs, as in blank=0,-1=skip")
    return {re.sub(r"^blank$|(?<=\d)\.0+$", "", old.strip()): new.strip() for old, _, new in pairs}


def _renamed(labels: pd.Series, names: dict[str, str]) -> pd.Series:
    if all(names.get(name, name) == name for name in labels.cat.categories):
        return labels
    return pd.Series(as_column(labels, lambda name: names.get(name, name)), labels.index)


def _joined_folders(frame: pd.DataFrame) -> pd.Series:
    paths = frame.drop_duplicates().sort_values(list(frame)).to_numpy().tolist()
    codes = frame.groupby(list(frame), observed=True).ngroup()
    return pd.Series(pd.Categorical.from_codes(codes, ["/".join(filter(None, path)) for path in paths]), frame.index)


def _findings(table: Table, names: list[str], meanings: dict[str, str]) -> pd.Series:
    """The list of the columns that hold a 1."""
    if odd := _odd_findings(table.frame[names], meanings):
        problem = f"what do {some([value or 'blanks' for value in odd])} mean in {some(names)}? Give each 0, 1 or skip"
        raise table.undecided(problem, _as_absent(odd))
    columns = [as_column(table.frame[name], lambda x: FINDINGS.get(meanings.get(x, x).lower(), "")) for name in names]
    cells = pd.DataFrame(dict(zip(names, columns, strict=True)), table.frame.index)
    kinds, codes = np.unique((cells == "1").to_numpy(), axis=0, return_inverse=True)
    lists = np.array([as_class(np.array(names)[kind]) for kind in kinds], object)[codes.ravel()]
    return pd.Series(as_column(np.where(cells.isin(["0", "1"]).all(axis=1), lists, "")), cells.index)


def _as_classes(table: Table, labels: pd.Series, column: str, reading: Reading) -> pd.Series:
    """Give each class, or each combination of labels, one name. Labels that may be no classes stop the job."""
    is_told = bool(reading.label_kind or table.literal)
    if not (table.literal or reading.label_kind == "classes"):
        labels = _renamed(labels, {name: "" for name in values_of(labels) if re.fullmatch(MISSING, name)})
    if not is_told:
        _check_values(table, labels, column, reading)
        labels = _renamed(labels, _spellings(table, labels))
    names = values_of(labels)
    are_plain = all(labels_in(name) == [name] for name in names)
    mark = _separator(table, names, reading) if are_plain and (not is_told or reading.label_kind == "several") else None
    lists = {name: set(_parts(name, mark) if mark else labels_in(name)) for name in names}
    others = [name for name in names if len(lists[name]) != 1]
    count = labels.isin(others).sum()
    if reading.label_kind == "classes":
        others = [name for name in others if lists[name]]
    is_rare = not is_told and count <= max(2, 0.01 * len(labels)) and count < len(labels) / 2
    if others and (is_rare or reading.label_kind == "classes"):
        problem = f"{count:,} images do not have one label, such as {others[0]}: correct them, if they should"
        raise table.undecided(problem, AS_SEVERAL, paste("--where", *(f"{column}!={name}" for name in others[:3])))
    if others or reading.label_kind == "several":
        return _renamed(labels, {name: as_class(each) for name, each in lists.items()})
    return _renamed(labels, {name: min(each, default="") for name, each in lists.items()})


def _check_values(table: Table, labels: pd.Series, column: str, reading: Reading) -> None:
    names = values_of(labels)
    blanks = [""] * bool((labels == "").any())
    if "NA" in names:
        raise table.undecided(f"is NA a class in {column}, or a missing label?", AS_CLASSES, "--label-map NA=skip")
    if blanks and set(names) in ({"1"}, {"1", "0", "-1"}) and not reading.label_map:
        problem = f"{column} looks like a finding: what do its blanks and any -1 mean? Give each 0, 1 or skip"
        raise table.undecided(problem, _as_absent([*sorted({"-1"} & set(names)), ""]), AS_CLASSES)
    if any(name.startswith(("[", "{")) and labels_in(name) == [name] for name in names):
        raise table.undecided(f"the column {column} holds records, and not labels", "--label-column none")
    if names and all(map(is_image, names)):
        raise table.undecided(f"{column} looks like masks, which examples/segmentation.py trains on", AS_CLASSES)
    if len(names) > MOST_GRADES and all(map(_is_number, names)):
        is_whole = all(name.lstrip("+-").isdigit() for name in names)
        is_of_classes = called([column], c.LABEL_NAMES) or words_of(column) & {*ID_WORDS, *c.LABEL_NAMES, "column"}
        if (
            not is_whole
            or MEASURES & words_of(column)
            or (not is_of_classes and max(map(int, names)) > 1.1 * len(names))
        ):
            problem = f"{column} looks like measurements: put them into a few ranges, or edit template.py's loss"
            raise table.undecided(problem, AS_CLASSES)


def _spellings(table: Table, labels: pd.Series) -> dict[str, str]:
    """Each name's commonest spelling, as Cat is cat. Yet A and a may be two classes."""
    usual: dict[str, str] = {}
    counts = labels.value_counts()
    names = sorted(values_of(labels), key=lambda name: (-counts[name], name != name.lower()))
    spellings = {name: usual.setdefault(name.casefold().strip(" .,;") or name, name) for name in names}
    for name, other in spellings.items():
        if name != other and len(name) < 3:
            problem = f"are the labels {other!r} and {name!r} two classes, or one?"
            raise table.undecided(problem, AS_CLASSES, paste("--label-map", f"{name}={other}"))
    return spellings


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


def _group_column(table: Table, label: list[str], reading: Reading) -> str | None:
    """Of groups within groups, such as a patient's lesions, the outer ones."""
    frame = table.frame
    if reading.group_column:
        return None if reading.group_column == NONE else _column(table, reading.group_column, "--group-column")
    of_folders = [name for name in table.folders if name not in label and _is_group(table, name)][:1]
    names = [name for name in table.origins if name not in label and _is_group(table, name)]
    counts = {name: len(values_of(frame[name])) for name in (*names, *of_folders)}
    fewest = 1 if table.literal else 3
    found = sorted((name for name in counts if fewest <= counts[name] < frame[name].count()), key=counts.__getitem__)
    if not all(_decides(frame[name], frame[found[0]]) for name in found[1:]):
        problem = "which column names the groups that must stay on one side of the split?"
        raise table.undecided(problem, *(paste("--group-column", name) for name in (*found, NONE)))
    return next(iter(found), None)
