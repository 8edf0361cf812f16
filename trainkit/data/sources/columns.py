"""The label column of a table of images. Each shard may number the classes in its own way."""

from typing import Any

import numpy as np

from trainkit.data.sources.label_kinds import as_class
from trainkit.data.sources.listing import normal
from trainkit.errors import UserError, blame

Shards = list[Any]  # a split as datasets.Dataset parts, each with its own features


def selected_rows(shard: Any) -> np.ndarray | None:
    """Where a selection's rows lie in its Arrow table. `datasets` keeps that privately."""
    return None if shard._indices is None else shard._indices.column(0).to_numpy()


def all_columns(features: Any) -> dict[str, Any]:
    """The columns, and those inside a column of records, such as json.label."""
    nested = {
        f"{name}.{key}": kind for name, inner in features.items() if type(inner) is dict for key, kind in inner.items()
    }
    return {**features, **nested}


def distinct(shard: Any, label: str | None) -> tuple[list[Any], np.ndarray]:
    """A label column's different values, and each row's position among them."""
    import pyarrow as pa
    import pyarrow.compute as pc

    if label is None or label not in all_columns(shard.features):
        return [None], np.zeros(len(shard), np.int64)
    if label in shard.features:
        column = shard.data.column(label)
    else:
        column = pc.struct_field(shard.data.column(label.partition(".")[0]), label.partition(".")[2])
    if (rows := selected_rows(shard)) is not None:
        column = column.take(rows)
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    if pa.types.is_nested(column.type) and not pa.types.is_struct(column.type):  # several labels
        names = getattr(getattr(shard.features.get(label), "feature", None), "names", None)
        cells = [[names[each] if names else each for each in cell or []] for cell in column.to_pylist()]
        column = pa.array(list(map(as_class, cells)))
    with blame(f"the column {label} must hold one class for every row, or give --label-column", pa.ArrowException):
        values = pc.unique(column)
        return values.to_pylist(), pc.index_in(column, values).to_numpy()


def has_labels(shards: Shards, label: str | None) -> bool:
    """Hub datasets hide their test labels as -1."""
    return any(value not in (-1, None) for shard in shards for value in distinct(shard, label)[0])


def _name_of(value: Any, shard: Any, label: str | None, train_names: list[str] | None) -> str:
    """A number means what its own shard calls it, and else what training does."""
    names = getattr(shard.features.get(label), "names", None) or train_names
    if names and isinstance(value, int) and 0 <= value < len(names):
        return normal(names[value])
    return normal(str(value))


def names_in(shards: Shards, label: str | None, train_names: list[str] | None) -> list[str]:
    return [_name_of(value, shard, label, train_names) for shard in shards for value in distinct(shard, label)[0]]


def classes_of(name: str, shards: Shards, label: str | None) -> list[str]:
    """The training shards' label names in their own order, or else their values, sorted."""
    if not has_labels(shards, label):
        return []
    values = {value for shard in shards for value in distinct(shard, label)[0]}
    if not all(isinstance(value, int | float | str) and value == value and value != -1 for value in values):
        raise UserError(f"{name}: the column {label} must hold one class for every row: choose with --label-column")
    named = [each for shard in shards for each in getattr(shard.features.get(label), "names", ())]
    if len(shards) == 1 and named:
        return list(map(normal, named))  # as they are: ImageNet's once had two classes called crane
    ordered = sorted(values, key=lambda value: (isinstance(value, str), value))
    return list(dict.fromkeys(normal(str(each)) for each in named or ordered))


def class_numbers(
    shard: Any, label: str | None, classes: list[str], train_names: list[str] | None, place: str
) -> np.ndarray:
    """Each row's class, matched by name."""
    values, positions = distinct(shard, label)
    own_names = getattr(shard.features.get(label), "names", None) or train_names or []
    numbered_alike = list(map(normal, own_names)) == classes[: len(own_names)]
    index = {name: number for number, name in enumerate(classes)}
    numbers = []
    for value in values:
        name = _name_of(value, shard, label, train_names)
        if numbered_alike and isinstance(value, int) and 0 <= value < len(own_names):
            numbers.append(value)
        elif name in index:
            numbers.append(index[name])
        elif not train_names and str(value) in index:  # training has bare numbers, and only this split names them
            numbers.append(index[str(value)])
        else:
            raise UserError(f"{place} has the label {name!r}, which training does not: give --eval-split none")
    return np.array(numbers, np.int64)[positions]
