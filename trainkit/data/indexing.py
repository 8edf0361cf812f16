"""Decide which images a job trains on and evaluates on, saying what was understood. For the main process.

a new run:  --data -> Table of columns -> Roles -> Index -> copies and groups -> hold out
a resume:   the run's stored Index
"""

import hashlib
import os
import shlex
from dataclasses import dataclass, replace
from functools import cache
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from trainkit.data.advice import Outcome, with_advice
from trainkit.data.columns import Reading, Undecided, as_column, renamed, some, usual_spellings, values_of
from trainkit.data.combinations import has_several, labels_in
from trainkit.data.copies import PIXEL_HASH, Survey, find_groups, find_seen, items_at, marks_of
from trainkit.data.files import list_folder
from trainkit.data.images import Items, check_depth
from trainkit.data.index import (
    DataRequest,
    Index,
    Match,
    find_again,
    has_same_images,
    hashed_tenth,
    new_index,
    select,
    trained_on,
    with_checksums,
    with_held_out,
    with_their_groups,
)
from trainkit.data.roles import Purpose, Split
from trainkit.data.seen import Seen, seen_by_model, with_parent
from trainkit.data.sources import Lister, Source, read_sources
from trainkit.errors import UserError, say
from trainkit.store.fingerprints import spread

# What a job does with labels: nothing; uses them if the data has any; needs a class, or any labels, for each image.
LabelUse = Literal["none", "if any", "classes", "classes or several"]


@dataclass(frozen=True)
class Found:
    """What the main process makes of `--data`."""

    index: Index
    splits: list[Items]
    named_groups: np.ndarray | None = None  # each image's value in the group column
    versions: np.ndarray | None = None  # a name that the versions of one picture share
    undecided: str = ""  # why there are no labels, where more than one column could be the label
    trained: np.ndarray | None = None  # see ImageData
    readable: np.ndarray | None = None  # true for the images that need not be tried before a pass over them
    is_settled: bool = True  # false until `divided` has looked at the images


class Understood(NamedTuple):
    """The data as today's flags read it."""

    parts: list[tuple[Source, Split]]  # for training, and then any for evaluation
    classes: list[str]
    unseen_classes: list[str]


def understand(request: DataRequest, purpose: Purpose, labels: LabelUse) -> Understood:
    """Stops with flags that were tried, if the data does not say how it is to be read."""
    lister = cache(list_folder)

    def attempt(reading: Reading) -> Outcome:
        return _outcome(_understand(replace(request, reading=reading), purpose, labels, lister))

    try:
        return _understand(request, purpose, labels, lister)
    except Undecided as stop:
        ending = ""
        if stop.table and stop.table.source["kind"] == "files":
            ending = (
                "A table of your own always works. Write one, correct it, and add --label-table table.csv:\n"
                f"  python -m trainkit.data {shlex.quote(stop.table.place)} --write-table table.csv"
            )
        raise with_advice(stop, request.reading, attempt, ending=ending) from None


def _understand(request: DataRequest, purpose: Purpose, labels: LabelUse, lister: Lister) -> Understood:
    sources = read_sources(request, purpose, lister)
    _, table, roles = sources[0]
    if roles.undecided and labels != "none":
        raise table.undecided(str(roles.undecided), *roles.undecided.choices, "--label-column none")

    parts = [(sources[0], split) for split in roles.splits]
    if len(sources) > 1:
        parts = [(source, source.roles.splits[0]) for source in sources]
    last_source, last_split = parts[-1]
    if roles.classes and last_split.labels is None:
        raise last_source.roles.undecided or UserError(f"--eval-split {request.reading.eval_split} has no labels")

    new_classes: list[str] = []
    unseen: list[str] = []
    if roles.classes and len(parts) > 1:
        evaluated = values_of(last_split.labels)
        trained = values_of(parts[0][1].labels) if purpose == "few-shot" else roles.classes
        new_classes = [name for name in evaluated if name not in set(trained)]
        if purpose == "few-shot" and new_classes == evaluated:  # a few-shot test split has other classes by design
            unseen = new_classes
        known = {label for name in (*roles.classes, *unseen) for label in labels_in(name)}
        if unknown := [label for name in new_classes for label in labels_in(name) if label not in known]:
            problem = f"{last_split.name} has the class {unknown[0]!r}, which training does not: rename or remove it"
            raise table.undecided(problem, "--eval-split none")

    classes = list(dict.fromkeys([*roles.classes, *new_classes]))
    if problem := fault_of_classes(classes, request.data, labels):
        raise table.undecided(problem)
    return Understood(parts, classes, unseen or [name for name in table.source.get("unseen", ()) if name in classes])


def fault_of_classes(classes: list[str], data: str, labels: LabelUse) -> str:
    """Why a job cannot use them, if it cannot."""
    if labels == "classes" and has_several(classes):
        return f"--data {data} has several labels for an image, which only finetune_classifier.py trains"
    if labels in ("classes", "classes or several") and len(classes) < 2:
        return (
            f"--data {data} has {len(classes)} classes, and this needs at least two: give each class a folder, or "
            "name the labels with --label-table or --label-column"
        )
    return ""


def _outcome(understood: Understood) -> Outcome:
    classes = understood.classes
    if has_several(classes):
        names = sorted({label for name in classes for label in labels_in(name)})
        labels = f"{len(names):,} labels, several for an image ({some(names, 4)})"
    elif classes:
        labels = f"{len(classes):,} classes ({some(classes, 4)})"
    else:
        labels = "no labels"
    sizes = [len(split.rows) for _, split in understood.parts]
    images = f"{sizes[0]:,} images, of which about a tenth is held out"
    if len(sizes) > 1:
        images = f"{sizes[0]:,} training and {sizes[1]:,} evaluation images"
        groups = find_groups(np.arange(sum(sizes)), _named_groups(understood.parts), _versions(understood.parts))
        is_trained = np.arange(sum(sizes)) < sizes[0]
        leaked = with_their_groups(is_trained, groups).sum() - sizes[0]
        if leaked == sizes[1]:
            raise Undecided("every evaluation image has a group that is trained on", "--eval-split none")
        if leaked:
            images += f", of which {leaked:,} are not scored, as their groups are trained on"

    hashed = hashlib.sha256(repr(classes).encode())
    for source, split in understood.parts:
        hashed.update(repr(source.table.source).encode() + split.rows.tobytes())
        for column in (split.labels, split.groups):
            hashed.update(b"-" if column is None else column.cat.codes.to_numpy().tobytes())
    return Outcome(f"{labels}, and {images}", hashed.digest())


def list_images(understood: Understood) -> Found:
    """Today's reading of the data as an Index, before any file is read or any image is held out."""
    parts, classes, unseen = understood
    _, table, roles = parts[0][0]
    for source, split in parts:
        role = "training" if split is roles.splits[0] and source.flag != "eval_split" else "evaluation"
        line = f"{role} split: {len(split.rows):,} images from {split.name} in {source.table.place}"
        line += f", labelled by {some(roles.label)}" if roles.classes else ", with no labels"
        if split.groups is not None:
            line += f", grouped by {source.roles.group}"
        say(line)
    if classes:
        say(f"{'combinations of labels' if has_several(classes) else 'classes'}: {some(classes, 10)}")

    splits = [select(source.table.items, split.rows) for source, split in parts]
    rows = np.concatenate([split.rows for _, split in parts])
    labels = np.zeros_like(rows)
    if classes:
        labels = np.concatenate([pd.Series(split.labels).cat.set_categories(classes).cat.codes for _, split in parts])
    sources = [source.table.source | {"flag": source.flag} for source, _ in parts]
    index = new_index(splits, sources, rows, labels, classes, unseen)

    is_whole = all(source.table is table for source, _ in parts) and len(rows) == len(table.items)
    is_as_published = table.source["kind"] == "named" and is_whole and parts[0][1].name == "train"
    if is_as_published and classes == table.declared["label"]:
        index = replace(index, identity=table.source["name"])
    return Found(index, splits, _named_groups(parts), _versions(parts), str(roles.undecided or ""), is_settled=False)


def _named_groups(parts: list[tuple[Source, Split]]) -> np.ndarray | None:
    """In one spelling, so that p003 of one split is P003 of the other."""
    if all(split.groups is None for _, split in parts):
        return None
    columns = [pd.Series("", split.rows) if split.groups is None else split.groups for _, split in parts]
    names = pd.Series(as_column(pd.concat([column.astype(object) for column in columns]).fillna("")))
    return renamed(names, usual_spellings(names)).to_numpy(object)


def _versions(parts: list[tuple[Source, Split]]) -> np.ndarray | None:
    if all(split.versions is None for _, split in parts):
        return None
    names: list[str] = []
    for source, split in parts:
        if split.versions is None:
            names += [""] * len(split.rows)
        else:
            names += [f"{source.flag} {key}" for key in split.versions]
    return np.array(names, object)


def find_images(request: DataRequest, purpose: Purpose, labels: LabelUse = "none") -> Found:
    """A run's own images, or else today's, which have yet to be `divided`."""
    kept = request.index
    match = find_again(kept, request) if kept and request.is_own else None
    if kept and match and (request.resumes or match.is_mostly_same(request.max_bad_share)):
        say(f"reading the run's own index of {len(kept.labels):,} images")
        if problem := fault_of_classes(list(kept.classes), request.data, labels):
            raise UserError(problem)
        return _as_stored(kept, match, request)

    understood = understand(request, purpose, labels)
    is_of_others = request.model and not (kept or request.record.data_identity)
    if is_of_others and purpose == "scoring":  # nothing is known of its training, so the training split plays no part
        understood = understood._replace(parts=understood.parts[-1:])
    found = list_images(understood)
    today = found.index
    if kept and request.resumes and has_same_images(kept, today, found.splits):  # under other names
        places = {name: getattr(today, name) for name in ("names", "sizes", "sources", "rows", "revision")}
        return Found(replace(kept, **places), found.splits)
    items = found.splits[0]
    check_depth([items[at] for at in spread(len(items), 64)], request.white_level, request.bands)
    return found


def fits_device(index: Index, request: DataRequest, side: int) -> bool:
    return len(index.labels) * side * side * 3 / 2**30 <= request.max_device_gib


def _as_stored(kept: Index, match: Match, request: DataRequest) -> Found:
    """A run's own images. If a changed file has made an evaluation image a copy, that image is no longer scored."""
    index = match.index
    if match.changed:
        changed = items_at(match.splits, match.changed)
        example = f"number {match.changed[0]}"
        if not isinstance(changed[0], np.ndarray):
            example = os.fspath(getattr(changed[0], "name", changed[0]))  # type: ignore[arg-type]
        if not match.is_mostly_same(request.max_bad_share):
            raise UserError(
                f"about {match.changed_share:.0%} of the images have changed since this run began, such as "
                f"{example}: restore them, use a new --output-dir, or go on with them under --max-bad-share 1"
            )
        say(f"note: {len(changed):,} images have changed since this run began, such as {example}")
        index = replace(index, seen_before=_seen_after_changes(kept, match, request))
    last_split = slice(len(kept.labels) - len(match.splits[-1]), None)
    readable = None
    if kept.marks is not None and kept.whole_checksums is not None:
        readable = kept.marks[:, PIXEL_HASH] != 0
        readable[match.changed] = False
    return Found(index, match.splits, trained=(index.trained | index.leaked)[last_split], readable=readable)


def _seen_after_changes(kept: Index, match: Match, request: DataRequest) -> np.ndarray:
    changed = np.array(match.changed)
    items = items_at(match.splits, changed)
    seen = np.zeros(len(kept.labels), bool) if kept.seen_before is None else kept.seen_before.copy()
    if kept.marks is None or kept.seen is None:  # the index of an earlier release knows files by their bytes alone
        seen[changed] |= trained_on(kept, items, range(len(items)))
        return seen
    marks = kept.marks.copy()
    marks[changed] = marks_of(items, request.bands)
    newly_trained = marks[changed[kept.trained[changed]]]
    seen[changed] |= find_seen(marks[changed], kept.seen)
    return seen | find_seen(marks, newly_trained)


def divided(found: Found, request: DataRequest, purpose: Purpose, survey: Survey) -> Found:
    """With its checksums, its copies, its groups, what the request's model has seen, and any held-out images."""
    found = replace(found, readable=survey.marks[:, PIXEL_HASH] != 0, is_settled=True)
    index = replace(with_checksums(found.index, survey.checksums), marks=survey.marks)
    is_published = index.sources[0]["kind"] == "named"  # it keeps its protocol
    if not is_published:
        index = replace(index, groups=find_groups(survey.copies, found.named_groups, found.versions))

    def with_tenth_held_out(index: Index) -> Index:
        needs_hashing = index.trained.all() and not is_published
        return with_held_out(index, hashed_tenth(index, found.named_groups) if needs_hashing else None)

    as_for_a_new_model = with_tenth_held_out(index)
    seen = Seen()
    if not request.resumes:
        tuning = purpose != "scoring"
        seen = seen_by_model(request, as_for_a_new_model, found.splits, exactly=is_published, tuning=tuning)
    if seen.images is None:
        return replace(found, index=as_for_a_new_model, named_groups=None, versions=None)

    if purpose == "training":  # what the model has seen is not held out
        index = with_tenth_held_out(with_parent(index, seen, keeps_its_split=is_published))
    else:
        index = as_for_a_new_model
    trained = with_their_groups(seen.images, index.groups)[-len(found.splits[-1]) :]
    return replace(found, index=index, named_groups=None, versions=None, trained=trained)


def describe_split(index: Index) -> None:
    if index.first_split == len(index.labels):
        groups = "" if index.groups is None else f", and none of the {index.groups.max() + 1:,} groups is divided"
        say(f"note: there is no validation split, so {(~index.trained).sum():,} images are held out{groups}")
    if count := index.leaked.sum():
        say(
            f"note: the score leaves out {count:,} evaluation images that are trained on, or whose copies or groups are"
        )


def check_split(index: Index, request: DataRequest) -> None:
    """Stop unless an image is left that the model will not have seen."""
    fix = "Add other images, or if the groups need not stay apart, give --group-column none"
    if index.trained.all():
        raise UserError(
            f"--data {request.data} has too few different images that the model has not seen to hold any out. {fix}"
        )
    is_unreadable = index.marks is not None and index.marks[:, PIXEL_HASH] == 0
    if not ((index.trained | index.leaked | is_unreadable).all() and index.leaked.any()):
        return
    problem = f"every evaluation image of {request.data} is trained on, or has a copy or a group that is"
    if request.resumes:
        raise UserError(f"{problem}, so this run can have no score. Start one with --eval-split none and a new folder")
    raise UserError(f"{problem}. To hold out a part of the training split instead, give --eval-split none. {fix}")
