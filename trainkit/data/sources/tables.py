"""Tables that hold their images or paths to them, memory-mapped by `datasets`, which is imported late as it is slow."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from trainkit.data.images import Encoded, Item
from trainkit.data.sources import labels
from trainkit.data.sources.columns import (
    Shards,
    all_columns,
    class_numbers,
    classes_of,
    distinct,
    has_labels,
    names_in,
    selected_rows,
)
from trainkit.data.sources.listing import EVALUATION_SPLITS, NONE, Listing, Reading, Source, some
from trainkit.data.sources.splits import evaluation_names, is_training, training_name, words_of
from trainkit.errors import UserError, blame, one_line
from trainkit.store.files import digest

IMAGE_COLUMNS = ("image", "img")
LABEL_COLUMNS = ("label", "fine_label", "labels", "class")
# Tried when no column has one of those names or the right type. The first are WebDataset's.
MORE_IMAGE_COLUMNS = ("jpg", "jpeg", "png", "webp", "image_bytes", "bytes", *labels.NAME_COLUMNS[:-1])
MORE_LABEL_COLUMNS = (*labels.LABEL_COLUMNS, *(f"json.{name}" for name in labels.LABEL_COLUMNS))


@dataclass(frozen=True)
class ImageColumn:
    table: Any  # a datasets.Dataset of one undecoded column
    name: str
    base: Path = Path()  # that relative paths start from
    rows: np.ndarray | None = None  # see `selected_rows`

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, row: int) -> Item:
        # Arrow's own indexing walks the column's chunks; this finds the right one by its offset.
        cell = self.table.data.fast_slice(row if self.rows is None else int(self.rows[row]), 1).column(0)[0].as_py()
        if isinstance(cell, dict):
            cell = cell.get("bytes") or cell.get("path")
        if isinstance(cell, str):
            return str(self.base / cell.replace("\\", "/"))
        return Encoded(f"in row {row} of {self.name}", cell or b"")

    def sizes(self) -> np.ndarray:
        """Of each row's bytes, from Arrow's offsets alone. 0 for a row that holds a path."""
        import pyarrow as pa
        import pyarrow.compute as pc

        column = self.table.data.column(0)
        if pa.types.is_struct(column.type) and "bytes" in column.type.names:
            column = pc.struct_field(column, "bytes")
        if not (pa.types.is_binary(column.type) or pa.types.is_large_binary(column.type)):
            return np.zeros(len(self), np.int64)
        sizes = pc.binary_length(column).fill_null(0).to_numpy().astype(np.int64)
        return sizes if self.rows is None else sizes[self.rows]


class Joined:
    """Several columns as one."""

    def __init__(self, parts: Sequence[ImageColumn]) -> None:
        self.parts = parts
        self.starts = list(accumulate(map(len, parts), initial=0))

    def __len__(self) -> int:
        return self.starts[-1]

    def __getitem__(self, row: int) -> Item:
        part = bisect_right(self.starts, row) - 1
        return self.parts[part][row - self.starts[part]]

    @property
    def sizes(self) -> np.ndarray:
        return np.concatenate([part.sizes() for part in self.parts])


def read_hub(repository: str, root: Path | None, reading: Reading | None = None) -> Source:
    import datasets

    reading = reading or Reading()
    config = [reading.hub_config] if reading.hub_config else []
    try:
        tables = datasets.load_dataset(repository, *config, cache_dir=str(root / "huggingface") if root else None)
    except Exception as error:  # the hub's client raises those of whichever HTTP library it uses
        cause = one_line(error).partition("Example of usage")[0].strip()
        if isinstance(error, ValueError) and "config" in cause.lower():  # it lists them
            raise UserError(f"--data {repository}: {cause}. Name one with --hub-config") from error
        raise UserError(
            f"--data {repository} is no folder here, and loading it from the hub failed: {cause}"
        ) from error
    identity = digest(repository, {split: len(table) for split, table in tables.items()}, *config)
    revision = digest(identity, [table._fingerprint for table in tables.values()])
    return from_tables(repository, {split: [table] for split, table in tables.items()}, identity, revision, reading)


def from_tables(
    name: str, splits: dict[str, Shards], identity: str, revision: str, reading: Reading, bases: Sequence[Path] = ()
) -> Source:
    """`bases` are the folders from which relative paths may start."""
    if reading.label_table not in (None, NONE) or reading.class_depth:
        raise UserError(f"--label-table and --class-depth are for folders of images, and {name} holds tables")
    divided = _by_split_column(*splits.values()) if len(splits) == 1 and not reading.format_1 else {}
    splits = divided or splits
    train_split, candidates = _choose_splits(name, list(splits), reading)
    features = splits[train_split][0].features
    image, label = _choose_columns(name, features, reading)

    classes = classes_of(name, splits[train_split], label)
    if label and not classes:
        reading.note(f"the column {label} of {name} holds no labels")
    train_names = getattr(features.get(label), "names", None)
    usable = [split for split in candidates if not classes or has_labels(splits[split], label)]
    if candidates and not usable and reading.eval_split:
        raise UserError(f"--eval-split {reading.eval_split} has no labels in the column {label}")
    chosen = usable[:1]
    unseen: list[str] = []
    if reading.purpose == "few-shot" and classes:
        seen = set(names_in(splits[train_split], label, train_names))
        own = {split: names_in(splits[split], label, train_names) for split in usable}
        if chosen and seen.isdisjoint(own[chosen[0]]):
            chosen = [split for split in usable if seen.isdisjoint(own[split])]
            unseen = list(dict.fromkeys(each for split in chosen for each in own[split]))
            classes += [each for each in unseen if each not in classes]
    kinds = [shard.features.get(label) for shards in splits.values() for shard in shards]
    is_bare = bool(classes) and not any(hasattr(kind, "names") for kind in kinds)
    if is_bare and chosen and not unseen and not reading.format_1:  # `settle_labels` judges them
        unseen = sorted(set(names_in(splits[chosen[0]], label, None)) - set(classes))
        classes += unseen
    named = [column for column in features if column not in (image, label) and labels.GROUP_WORDS & {*words_of(column)}]
    labels.warn_of_groups([each for each in named if labels.is_group(each, _texts(splits[train_split], each))], reading)
    if unused := [split for split in splits if split not in (train_split, *chosen)]:
        hidden = " (evaluation needs labels)" if set(unused) & set(candidates) - set(usable) else ""
        reading.note(f"these splits of {name} are not used: {some(unused)}{hidden}")

    def listing(names: list[str]) -> Listing:
        place = f"the {' and '.join(names)} split of {name}"
        shards = [shard for split in names for shard in splits[split] if len(shard)]
        if not shards or any(image not in shard.features for shard in shards):
            raise UserError(f"{place} has no images in the column {image}")
        items = Joined([_image_column(shard, image, place, bases) for shard in shards])
        groups = np.array(_texts(shards, reading.group_column)) if reading.group_column in features else None
        if not classes:
            return Listing(items, np.zeros(len(items), np.int64), f"{place}, column {image}, with no labels", groups)
        numbers = [class_numbers(shard, label, classes, train_names, place) for shard in shards]
        origin = f"{place}, column {image}, labelled by the column {label}"
        return Listing(items, np.concatenate(numbers), origin, groups)

    train = listing([train_split])
    val = listing(chosen) if chosen else None

    # The same files under another reading are other data. Format 1's own reading keeps format 1's identity.
    old_choice = [split for split in EVALUATION_SPLITS if split in splits]
    old_choice = [split for split in old_choice if not classes or has_labels(splits[split], label)][:1]
    same_splits = not divided and train_split == "train" and chosen == old_choice
    same_columns = (image, label) == _find_columns(features, Reading(format_1=True))
    if not (same_splits and same_columns) and not reading.format_1:
        identity, revision = (digest(each, train_split, chosen, image, label) for each in (identity, revision))
    return Source(
        train, val, tuple(classes), identity, revision, tuple(unseen), label_column=label if is_bare else None
    )


def _texts(shards: Shards, column: str | None) -> list[str]:
    found = [distinct(shard, column) for shard in shards]
    return ["" if values[at] is None else str(values[at]) for values, positions in found for at in positions]


def _by_split_column(shards: Shards) -> dict[str, Shards]:
    """The splits of one table that says in a column which each row is in. Empty if it has no evaluation rows."""
    column = next((name for name in shards[0].features if name.lower() in labels.SPLIT_COLUMNS), None)
    splits: dict[str, Shards] = {}
    for shard in shards if column else []:
        values, positions = distinct(shard, column)
        for number, value in enumerate(values):
            splits.setdefault(str(value), []).append(
                shard.select(np.flatnonzero(positions == number), keep_in_memory=True)
            )
    return splits if evaluation_names(splits) and len(splits) > 1 else {}


def _choose_splits(name: str, splits: list[str], reading: Reading) -> tuple[str, list[str]]:
    """The training split, and the candidates for evaluation."""
    if reading.format_1:
        train = "train" if "train" in splits else splits[0]
        return train, [split for split in EVALUATION_SPLITS if split in splits and split != train]

    def named(wanted: str, flag: str) -> str:
        found = [split for split in splits if split.lower() == wanted.lower()]
        found = found or [split for split in splits if is_training(wanted) and is_training(split)]
        if len(found) == 1:
            return found[0]
        raise UserError(f"{flag} {wanted} is not among the splits of {name}: {some(splits, 12)}")

    asked = [named(reading.eval_split, "--eval-split")] if reading.eval_split not in (None, NONE) else []
    rest = [split for split in splits if split not in asked]
    found = named(reading.train_split, "--train-split") if reading.train_split else training_name(rest, name)
    if found is None and len(rest) == 1 and (reading.purpose == "scoring" or not evaluation_names(rest)):
        found = rest[0]
    if found is None or found in asked:
        raise UserError(f"{name} has no split for training among {some(splits, 12)}: name one with --train-split")
    return found, asked if reading.eval_split else [split for split in evaluation_names(splits) if split != found]


def _find_columns(features: Any, reading: Reading) -> tuple[str | None, str | None]:
    from datasets import ClassLabel, Image

    fields = all_columns(features)

    def find(wanted: str | None, usual: Sequence[str], kind: type, more: Sequence[str], flag: str) -> str | None:
        def called(names: Sequence[str]) -> list[str]:
            return [column for name in names for column in fields if column.lower() == name.lower()]

        if wanted:
            if wanted != NONE and not called([wanted]):
                raise UserError(f"{flag} {wanted} is not among the columns: {some(list(fields), 12)}")
            return next(iter(called([wanted])), None)
        typed = [column for column, feature in features.items() if isinstance(feature, kind)]
        if len(typed) > 1 and not called(usual):
            reading.warn(f"of the columns {some(typed)}, the first is used: choose with {flag}")
        return next(iter(called(usual) + typed + ([] if reading.format_1 else called(more))), None)

    return (
        find(reading.image_column, IMAGE_COLUMNS, Image, MORE_IMAGE_COLUMNS, "--image-column"),
        find(reading.label_column, LABEL_COLUMNS, ClassLabel, MORE_LABEL_COLUMNS, "--label-column"),
    )


def _choose_columns(name: str, features: Any, reading: Reading) -> tuple[str, str | None]:
    with blame(name, UserError):
        image, label = _find_columns(features, reading)
    if image is None:
        raise UserError(f"{name} has no image column among {some(list(features), 12)}: name it with --image-column")
    others = [column for column in features if column != image and not column.startswith("__")]
    if label is None and others and not reading.label_column:
        reading.note(f"{name} has no column that is clearly the label; --label-column names one of {some(others)}")
    return image, label


def _image_column(shard: Any, column: str, place: str, bases: Sequence[Path]) -> ImageColumn:
    images = ImageColumn(shard.select_columns(column), place, rows=selected_rows(shard))
    cell = images.table.data.fast_slice(0, 1).column(0)[0].as_py()
    is_record = isinstance(cell, dict) and cell.keys() & {"bytes", "path"}
    if not (is_record or cell is None or isinstance(cell, bytes | str)):
        raise UserError(
            f"the column {column} of {place} holds {type(cell).__name__} values, not image files or paths to them: "
            "name another with --image-column, or cast it to datasets.Image"
        )
    if isinstance(images[0], Encoded):
        return images
    first = [images[row] for row in range(min(len(images), 20))]
    with blame(f"the column {column} of {place} holds text that is no path", OSError, ValueError):
        for base in [*bases, Path()]:
            if any(isinstance(path, str) and (base / path).is_file() for path in first):
                return replace(images, base=base)
    raise UserError(
        f"the column {column} of {place} has paths such as {first[0]!s:.100}, and no such files lie beside the table: "
        "move them there, or name another column with --image-column"
    )
