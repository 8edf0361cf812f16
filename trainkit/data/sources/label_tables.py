"""Label and divide the images of a folder by the tables that lie with them."""

import re
from collections.abc import Sequence
from functools import cache
from itertools import accumulate, groupby, pairwise
from operator import itemgetter
from pathlib import Path

from trainkit.data.sources.label_kinds import labels_in
from trainkit.data.sources.labelling import FOLDERS, Labelled
from trainkit.data.sources.labels import SPREADSHEETS, TABLES, Finder, Table, may_hold_labels, read_table, warn_of_twins
from trainkit.data.sources.listing import NONE, Reading, some
from trainkit.data.sources.scan import Stretch, Tree, count
from trainkit.data.sources.splits import (
    EVALUATION,
    TRAINING,
    Split,
    evaluation_names,
    is_training,
    split_word,
    words_of,
)
from trainkit.data.sources.unheeded import doubt_about, is_named_for_split, mentions_images, unheeded
from trainkit.errors import UserError

LABEL_WORDS = {"label", "labels", "annotations", "solution", "metadata", "classes", "truth"}
MANY_TEXTS = 10


def label_tables(tree: Tree, reading: Reading) -> list[Path]:
    """The one that was asked for comes first, and then only those of evaluation splits join it."""
    if reading.label_table == NONE:
        return []
    found = list(filter(may_hold_labels, tree.others))
    if len(found) > MANY_TEXTS:  # an image's own caption or boxes
        stems = {name.rpartition(".")[0] for stretch in tree.images for name in stretch.names}
        found = [file for file in found if file.stem not in stems]
    if not reading.label_table:
        return found
    for path in (Path(reading.label_table).expanduser(), tree.root / reading.label_table):
        if path.is_file():
            return [path, *(file for file in found if split_word(file.stem) in EVALUATION and not file.samefile(path))]
    raise UserError(f"--label-table {reading.label_table}: no such file, here or in {tree.root}")


def is_named_for_labels(file: Path) -> bool:
    return is_named_for_split(file) or bool(LABEL_WORDS & set(words_of(file.stem)))


def by_tables(
    tree: Tree, splits: list[Split], labelled: list[Labelled], files: list[Path], reading: Reading
) -> list[Labelled]:
    """The splits as the tables label them, and as they divide the first. `reading` names only splits of tables."""
    images = [(stretch.parts, name) for split in splits for _, stretch in split.members for name in stretch.names]
    paths = ["/".join((*parts, name)) for parts, name in images]
    finder = Finder(tree.root, paths)
    ends = accumulate((count(stretch for _, stretch in split.members) for split in splits), initial=0)
    spans = [range(start, end) for start, end in pairwise(ends)]
    asked = files[0] if reading.label_table else None
    read = [table for file in files if (table := _read(file, file == asked, finder, splits, spans, reading))]
    tables = [table for table in read if table.rows]

    if not any(len(labels_in(row.label or "")) > 1 for table in tables for row in table.rows.values()):
        for table in tables if reading.label_kind != "several" else []:  # a row of zeros is then an unlabelled image
            table.rows.update({at: row._replace(label=None) for at, row in table.rows.items() if row.label == "[]"})
    group_of = {paths[at]: row.group for table in tables if table.grouped for at, row in table.rows.items()}

    train, divided = _divide(tables, spans[0], reading)
    others: dict[str, Sequence[int]] = {split.name: span for split, span in zip(splits[1:], spans[1:], strict=True)}
    if divided and reading.eval_split not in (None, NONE):
        others = {}
    others |= {f"the rows for {name}": positions for name, positions in divided.items()}
    parts_of_set = {"the rows for training" if divided else splits[0].name: train}
    parts_of_set |= {name: others[name] for name in sorted(others, key=lambda name: _kind(name) == "test")}

    in_folders = {
        (stretch.parts, name): label for each in labelled for label, stretch in each.groups for name in stretch.names
    }
    result = []
    for name, span in parts_of_set.items():
        labels, origin, column = _labels_of(
            {at: in_folders.get(images[at]) for at in span}, tables, asked, finder, reading
        )
        kept = [at for at in span if labels[at] is not None] or span
        if len(kept) < len(span):
            example = tree.root / finder.paths[next(at for at in span if labels[at] is None)]
            say = reading.warn if 2 * len(kept) < len(span) else reading.note
            say(f"skipping {len(span) - len(kept):,} images with no label in {origin}, such as {example}")
        runs = groupby(((labels[at], *images[at]) for at in kept), itemgetter(0, 1))
        groups = [(label, Stretch(parts, [file for _, _, file in run])) for (label, parts), run in runs]
        result.append(Labelled(name, groups, origin, group_of=group_of, column=column))

    for table in tables:
        is_named = table.path.stem.lower() in _named_splits(reading)
        if not is_named and (reason := unheeded(table, spans, len(train) < len(spans[0]))):
            beside = [file.name for file in files if file != table.path]
            doubt_about(table.path, reason + (f" (beside it lie {some(beside)})" if beside else ""), reading)
    if result[0].labels_from != FOLDERS:
        warn_of_twins(result[0].classes, reading)
    for table in read if len(result[0].classes) < 2 else []:
        if table.unmatched and not table.rows:
            reading.note(
                f"{table.path} is not used: it has {table.unmatched[0]!r} for images such as {finder.paths[0]}"
            )
    return result


def _named_splits(reading: Reading) -> list[str | None]:
    return [name and Path(name).stem.lower() for name in (reading.train_split, reading.eval_split)]


def _word_of(parts: Sequence[str]) -> str | None:
    return next(filter(None, map(split_word, reversed(parts))), None)


def _kind(name: str) -> str:
    """train, val or test. What has no split's word is for training."""
    word = _word_of(name.split("/"))
    if word is None or word in TRAINING:
        return "train"
    return "test" if word.startswith("test") else "val"


def _read(
    file: Path, asked: bool, finder: Finder, splits: list[Split], spans: list[range], reading: Reading
) -> Table | None:
    place = file.relative_to(finder.root).parts if file.is_relative_to(finder.root) else (file.name,)
    own_split = _word_of(place)
    kinds = ["train", *(_kind(split.name) if _word_of(split.name.split("/")) else "val" for split in splits[1:])]

    @cache
    def allowed(row_split: str | None) -> list[range]:
        """A split's rows speak of its folder. If it has none, they speak of the training folder."""
        split = own_split or (row_split and split_word(row_split))
        if not split:
            return spans
        return [span for span, kind in zip(spans, kinds, strict=True) if kind == _kind(split)] or spans[:1]

    if file.suffix.lower() in SPREADSHEETS and not asked:
        doubt_about(file, "save it as CSV", reading)
        return None
    is_table = asked or file.suffix.lower() in TABLES or (is_named_for_labels(file) and file.stem.lower() != "classes")
    is_table |= file.stem.lower() in _named_splits(reading)
    if not is_table and not mentions_images(file, finder):
        return None
    try:
        table = read_table(file, finder, allowed, reading)
    except UserError as error:
        if asked:
            raise
        if file.suffix.lower() in TABLES or mentions_images(file, finder):
            doubt_about(file, str(error), reading)
        return None
    if not table.rows and not asked and mentions_images(file, finder):
        doubt_about(file, "its rows cannot be matched to them", reading)
    if asked and not table.rows:
        rows = (
            f"it has {table.unmatched[0]!r}, and they are called {finder.paths[0]}"
            if table.unmatched
            else "it is empty"
        )
        raise UserError(f"{file} names none of the images: {rows}")
    if asked and table.doubt and not (table.grouped or any(row.split for row in table.rows.values())):
        raise UserError(f"{file}: {table.doubt}. Name the labels with --label-column")
    if table.rows and min(table.rows) not in spans[0] and not (asked or own_split or is_named_for_labels(file)):
        doubt_about(file, "it could hold predictions, and if not needs the word labels in its name", reading)
        return None
    return table


def _divide(tables: list[Table], span: range, reading: Reading) -> tuple[Sequence[int], dict[str, list[int]]]:
    """The training images, and those that a split column or a table's name gives to each evaluation split."""
    wanted_train, wanted_eval = _named_splits(reading)
    has_training_table = any(is_training(table.path.stem.replace("trainval", "train")) for table in tables)
    members: dict[str, set[int]] = {}
    for table in tables:
        stem = table.path.stem.lower()
        # A table such as eval_log.csv, with no labels and no twin for training, is no list of a split.
        is_plain = all(split_word(word) or word in (*LABEL_WORDS, "list") for word in re.findall(r"[a-z]+", stem))
        is_a_list = is_named_for_split(table.path) and (
            has_training_table or is_plain or not (table.doubt or table.guessed)
        )
        name = table.path.stem if is_a_list or stem in (wanted_train, wanted_eval) else None
        name = "train" if name == "trainval" and not wanted_train else name
        for at, row in table.rows.items():
            if at in span and (split := row.split or name):
                members.setdefault(split, set()).add(at)

    def called(wanted: str, flag: str) -> list[str]:
        found = [name for name in members if name.lower() == wanted] or [n for n in members if wanted in words_of(n)]
        if not found:
            raise UserError(f"{flag} {wanted} is neither a folder of images nor a split of the tables")
        return found

    trains = called(wanted_train, "--train-split") if wanted_train else list(filter(is_training, members))
    evaluations = [name for name in evaluation_names(members) if name not in trains]
    chosen = called(wanted_eval, "--eval-split") if wanted_eval not in (None, "", NONE) else evaluations
    if not chosen and not trains:
        return span, {}
    held = set().union(*(members[name] for name in (*evaluations, *chosen)))  # even if it is listed for training too
    listed = set().union(*(members[name] for name in trains)) if trains else set(span)
    if not listed - held:
        return span, {}
    if strays := len(span) - len(listed | held):
        say = reading.warn if strays > len(listed | held) else reading.note
        say(f"skipping {strays:,} images that no table puts in a split that is used")
    return sorted(listed - held), {name: sorted(members[name]) for name in chosen}


def _labels_of(
    from_folders: dict[int, str | None], tables: list[Table], asked: Path | None, finder: Finder, reading: Reading
) -> tuple[dict[int, str | None], str, str | None]:
    """One split's labels by position, where they came from, and the column if that is a table."""
    useful = [table for table in tables if any(row.label and at in from_folders for at, row in table.rows.items())]
    decisive = [table for table in useful if table.path == asked] or [
        each for each in useful if _is_meant(each, reading)
    ]
    if len(set(from_folders.values()) - {None}) > 1 and not decisive:
        for table in useful:
            pairs = {
                (from_folders[at], row.label) for at, row in table.rows.items() if row.label and at in from_folders
            }
            folders, theirs = map(set, zip(*pairs, strict=True))
            swapped = any(label != folder and label in folders and not str(label).isdigit() for folder, label in pairs)
            if swapped or not len(pairs) == len(folders) == len(theirs):
                doubt_about(
                    table.path, "the labels are the folders' names, and it has others for --label-table", reading
                )
        return from_folders, FOLDERS, None
    if not useful:
        return from_folders, FOLDERS if any(from_folders.values()) else "", None

    labels: dict[int, str | None] = dict.fromkeys(from_folders)
    used = decisive or useful
    names = some([table.path.name for table in used], 3)
    for table in used:
        for at, row in table.rows.items():
            if at not in labels or row.label is None:
                continue
            if labels[at] not in (None, row.label):
                raise UserError(f"{names} label {finder.paths[at]} differently: choose with --label-table")
            labels[at] = row.label
        if table.unmatched:
            reading.note(f"{len(table.unmatched):,} rows of {table.path} name no image, such as {table.unmatched[0]!r}")
    return labels, f"the column {used[0].column} of {names}", used[0].column


def _is_meant(table: Table, reading: Reading) -> bool:
    """Whether its labels beat those of class folders."""
    belongs = table.path.stem.lower() == "metadata" or table.path.suffix.lower() == ".parquet"
    return bool(reading.label_column) or (belongs and not table.guessed)
