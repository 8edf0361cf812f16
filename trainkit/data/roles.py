"""Give three columns their roles: split, label and group. A flag decides, or a familiar name, or the only candidate."""

import re
from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from trainkit.data import columns as c
from trainkit.data.candidates import decides, only_group, only_label
from trainkit.data.columns import NONE, ROW, Reading, Table, called, paste, some, spelling, values_of, words_of
from trainkit.data.labels import label_map, read_labels
from trainkit.data.pairs import check_pairs, version_keys
from trainkit.errors import UserError, say

Purpose = Literal["training", "scoring", "few-shot"]


class Split(NamedTuple):
    name: str
    rows: np.ndarray  # of the table's items
    labels: pd.Series | None
    groups: pd.Series | None
    versions: pd.Series | None  # a key that the versions of one picture share


class Roles(NamedTuple):
    splits: list[Split]  # for training, and then any for evaluation
    classes: list[str]  # those of training
    label: list[str]  # its columns
    group: str | None
    undecided: c.Undecided | None  # why there are no labels, for a job that needs them
    unmapped: set[str]  # the values of --label-map that no image has


class _Labels(NamedTuple):
    columns: list[str]
    values: pd.Series | None = None
    spellings: set[str] | frozenset[str] = frozenset()  # before --label-map


def _column(table: Table, name: str, flag: str) -> str:
    if found := called(table.frame, [name]):
        return found
    raise table.undecided(f"{flag} {name} is no column of {table.place}")


def chosen_rows(table: Table, reading: Reading, flag: str = "--where") -> tuple[Table, set[str]]:
    """The rows that --where asks for, and the columns whose values it has chosen."""
    typed = " ".join([reading.label_column or "", reading.group_column or "", *(reading.where or ())]).lower()
    if table.names is not None and (wanted := [name for name in c.NAME_COLUMNS if name in typed]):
        added = c.name_columns(table.names)[[name for name in wanted if not called(table.frame, [name])]]
        table = replace(table, frame=table.frame.join(added))
    if not reading.where:
        return table, set()

    kept: dict[str, pd.Series] = {}
    dropped = pd.Series(False, table.frame.index)
    for condition in reading.where:
        if not (parts := re.fullmatch(r"(.+?)\s*(!?)=\s*(.*)", condition)):
            raise UserError(f"{flag} {condition} should be COLUMN=VALUE or COLUMN!=VALUE")
        name = _column(table, parts[1], flag)
        matches = _matches(table.frame[name], c.normal(parts[3]).replace("(blank)", ""))
        if not matches.any():
            raise table.undecided(f"nothing has {name}={parts[3]}, which {flag} names")
        if parts[2]:
            dropped |= matches
        else:
            kept[name] = matches | kept.get(name, False)

    frame = table.frame[np.logical_and.reduce([~dropped, *kept.values()])]
    if frame.empty:
        raise table.undecided(f"nothing meets every {flag}")
    say(f"{flag} keeps {len(frame):,} of {len(table.frame):,}")
    return replace(table, frame=frame), set(kept)


def _matches(column: pd.Series, value: str) -> pd.Series:
    if value == "*":
        return pd.Series(True, column.index)
    matches = column.isin([each for each in column.cat.categories if spelling(each) == spelling(value)])
    return matches if value else matches | column.isna()


def choose_roles(table: Table, reading: Reading, purpose: Purpose) -> Roles:
    table, accepted = chosen_rows(table, reading)
    _check_rows(table)
    trains, evaluations = split_names(table, reading, purpose)
    everything = table.frame.split
    table = replace(table, frame=table.frame[everything.isin([*trains, *evaluations])])
    frame = table.frame
    is_training = frame.split.isin(trains)

    # Files that pair up may be examples, if a flag has made their difference the label.
    as_label = {called(frame, [reading.label_column or ""]) or ""}
    if reading.label_kind and len(table.folders) == 1:
        as_label.update(table.folders)
    versions = version_keys(table, check_pairs(table, accepted, as_label))

    undecided = None
    try:
        label = _labels(table, is_training, reading)
    except c.Undecided as error:
        if reading.label_column or reading.label_map or reading.class_depth:
            raise
        label = _Labels([])
        undecided = error
    classes = [] if label.values is None else values_of(label.values[is_training])
    group = _group_column(table, label.columns, reading)

    def split(name: str, chosen: pd.Series) -> Split:
        rows = frame[chosen]
        labels = None if label.values is None else _own_labels(frame, label.values, chosen, is_training, classes)
        if labels is not None and (lacking := labels.isna() | (labels == "")).any():
            example = table.items[rows.index[lacking][0]] if table.names is not None else "a row"
            say(f"note: skipping {lacking.sum():,} images of {name} that have no label, such as {example}")
            rows = rows[~lacking]
            labels = labels[~lacking]
        groups = rows[group] if group else None
        return Split(name, rows.index.to_numpy(), labels, groups, None if versions is None else versions[rows.index])

    others = [split(name, frame.split == name) for name in evaluations]
    usable = [each for each in others if label.values is None or each.labels is not None]
    if others and not usable and reading.eval_split:
        raise table.undecided(f"--eval-split {reading.eval_split} has no labels", "--eval-split none")
    if purpose == "few-shot" and classes:  # published scores are of the test classes
        usable.sort(key=lambda each: "test" not in each.name.lower() or bool({*values_of(each.labels)} & {*classes}))
    splits = [split(" and ".join(trains), is_training), *usable[:1]]

    for name, count in everything.value_counts(sort=False).items():
        if count and name not in (*trains, splits[-1].name):
            reason = "have no labels" if name in evaluations and not usable else "are in no split that is used"
            say(f"note: skipping {count:,} images{f' of {name}' if name else ''}, which {reason}")
    if idle := [name for name in table.origins if name not in (*label.columns, group, *accepted)]:
        say(f"ignored: {len(idle):,} columns that have no role: {some(idle)}")

    if label.columns and not (reading.where or reading.label_map):
        declared = table.declared.get(label.columns[0], [])
        if set(classes) <= set(declared):
            classes = declared
    return Roles(splits, classes, label.columns, group, undecided, set(label_map(reading)) - label.spellings)


def _check_rows(table: Table) -> None:
    """A label file's row may name an image and its mask, of which --where keeps one, but not two examples."""
    if ROW not in table.frame:
        return
    rows = table.frame[ROW].dropna()
    if len(twice := rows[rows.duplicated(keep=False)]):
        check_pairs(table, set(), set())
        files = " and ".join(str(table.items[at]) for at in twice.index[twice == twice.iloc[0]][:2])
        problem = f"{twice.iloc[0]} could name {files}: write paths in it, or name it for its split"
        raise table.undecided(problem, "--label-table none")


def split_names(table: Table, reading: Reading, purpose: Purpose) -> tuple[list[str], list[str]]:
    """The training splits, and the candidates for evaluation, the preferred first."""
    if "split" in table.problems:
        raise table.undecided(*table.problems["split"])
    if "training" in table.problems and purpose != "scoring":
        raise table.undecided(*table.problems["training"])
    names = values_of(table.frame.split)

    def named(wanted: str, flag: str) -> list[str]:
        found = [name for name in names if name.lower() == wanted.lower()]
        found = found or [name for name in names if wanted.lower() in (*words_of(name), c.split_word(name))]
        if len(found) != 1:
            raise table.undecided(f"{flag} {wanted} is not one split of {table.place}, which has {some(names, 12)}")
        return found

    asked = []
    if reading.eval_split and reading.eval_split != NONE:
        asked = named(reading.eval_split, "--eval-split")
    rest = [name for name in names if name not in asked]
    worded = c.without_masks([name for name in rest if c.split_word(name) == "train"])
    is_any_split_meant = purpose == "scoring" or reading.train_split or not c.evaluation_names(rest)

    trains = [name for name in rest if name.lower() in c.TRAINING]
    if reading.train_split and reading.train_split != ".":
        trains = [name for name in named(reading.train_split, "--train-split") if name in rest]
    elif not trains and len(worded) == 1:
        trains = worded
    elif not trains and len(rest) == 1 and is_any_split_meant:
        trains = rest

    if not trains:
        choices = [paste("--train-split", name) for name in worded or rest]
        if len(names) > 1 and not (worded or asked or c.evaluation_names(names)):
            choices = [f"{choices[0]} {paste('--eval-split', name)}" for name in names[1:4]] + ["--train-split ."]
        raise table.undecided(f"which split of {table.place} is for training?", *choices[:8])
    if reading.eval_split:
        return trains, asked
    return trains, c.evaluation_names(name for name in rest if name not in trains)


def _own_labels(
    frame: pd.DataFrame, labels: pd.Series, chosen: pd.Series, is_training: pd.Series, classes: list[str]
) -> pd.Series | None:
    """The `chosen` split's. One that lacks the label's column may have another that says the same."""
    own = values_of(labels[chosen])
    if own not in ([], ["-1"]) or own == classes:  # hidden test labels are all -1
        return labels[chosen]
    for _, column in frame.drop(columns=["split", ROW], errors="ignore").items():
        values = set(values_of(column[chosen]))
        if values and values <= set(classes):  # as ImageNet's val has the folders' names in a table
            return column[chosen]
        ours, theirs = labels[is_training], column[is_training]
        if values and values <= set(values_of(theirs)) and decides(ours, theirs) and decides(theirs, ours):
            return c.renamed(column[chosen], dict(zip(theirs, ours, strict=True)) | {"": ""})
    return None


def _labels(table: Table, is_training: pd.Series, reading: Reading) -> _Labels:
    frame = table.frame
    typed = reading.label_column
    if typed == NONE:
        return _Labels([])
    if typed and called(frame, [typed]):
        names = [_column(table, typed, "--label-column")]
    elif typed:
        names = [_column(table, name, "--label-column") for name in typed.split(",")]
    elif reading.class_depth:
        names = table.folders[: reading.class_depth]
    else:
        names = only_label(replace(table, frame=frame[is_training]), reading)
    for name in set(names) & set(table.problems):
        raise table.undecided(*table.problems[name])
    if not names:
        return _Labels([])

    labels, spellings = read_labels(table, names, reading)
    lacking = labels[is_training].isna() | (labels[is_training] == "")
    is_a_guess = names[0] in table.folders and not (typed or reading.where)
    if lacking.all() or (lacking.mean() > 0.5 and is_a_guess):
        raise table.undecided(f"most images have no value in {names[0]}", paste("--where", f"{names[0]}!="))
    return _Labels(names, labels, spellings)


def _group_column(table: Table, label: list[str], reading: Reading) -> str | None:
    if reading.group_column == NONE:
        return None
    if reading.group_column:
        group: str | None = _column(table, reading.group_column, "--group-column")
    else:
        group = only_group(table, label)
    if group in table.problems:
        raise table.undecided(*table.problems[group])
    return group
