"""Tables that hold their images or paths to them: parquet files, WebDataset shards, `save_to_disk` folders and the hub.

They are memory-mapped by `datasets`, which is imported late as it is slow.
"""

import errno
import json
import re
import shutil
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, groupby
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from filelock import FileLock

from trainkit.data import columns as c
from trainkit.data.columns import Reading, Table, Undecided, as_column, called, paste, some, split_word
from trainkit.data.files import normal, revision_of
from trainkit.data.images import Encoded, Item
from trainkit.errors import UserError, blame, one_line, say
from trainkit.store.cache import in_place_of, is_sealed, is_writable, seal
from trainkit.store.files import cache_dir, digest

# Tried when no column is called image or has that type. The first are WebDataset's.
IMAGE_NAMES = ("jpg", "jpeg", "png", "webp", "image_bytes", "bytes", "file_name", "filename", "file", "image_path")
PATH_NAMES = ("file_path", "filepath", "path")
Shards = list[tuple[str, Any]]  # each is a split's name and a datasets.Dataset, which has its own features
FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@dataclass(frozen=True)
class ArrowImages:
    """The column of images of several shards, or some rows of it."""

    shards: Shards  # with that column alone
    bases: list[Path]  # from which each one's relative paths start
    starts: list[int]
    revision: str
    rows: np.ndarray

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Item:
        part = bisect_right(self.starts, self.rows[index]) - 1
        row = int(self.rows[index]) - self.starts[part]
        place, shard = self.shards[part]
        # Arrow's own indexing walks the column's chunks; this finds the right one by its offset.
        cell = shard.data.fast_slice(row, 1).column(0)[0].as_py()
        if isinstance(cell, dict):
            cell = cell.get("bytes") or cell.get("path")
        if isinstance(cell, str):
            return str(self.bases[part] / cell.replace("\\", "/"))
        return Encoded(f"in row {row} of {place}", cell or b"")

    def take(self, rows: np.ndarray) -> "ArrowImages":
        return replace(self, rows=self.rows[rows])

    def sizes(self) -> np.ndarray:
        """Of each row's bytes, from Arrow's offsets alone. 0 for a row that holds a path."""
        found = []
        for _, shard in self.shards:
            column = shard.data.column(0)
            if pa.types.is_struct(column.type) and "bytes" in column.type.names:
                column = pc.struct_field(column, "bytes")
            has_bytes = pa.types.is_binary(column.type) or pa.types.is_large_binary(column.type)
            found.append(pc.binary_length(column).fill_null(0).to_numpy() if has_bytes else np.zeros(len(shard)))
        return np.concatenate(found).astype(np.int64)[self.rows]


def table_files(files: Sequence[Path]) -> list[Path]:
    """Those of one kind. A `save_to_disk` folder stands as its Arrow files."""
    saved = [file for file in files if file.suffix == ".arrow" and file.with_name("state.json").exists()]
    saved = [file for file in saved if not file.name.startswith("cache-")]
    parquet = [file for file in files if file.suffix.lower() == ".parquet"]
    return parquet or saved or [file for file in files if file.suffix.lower() == ".tar"]


def shards_source(folder: Path, files: list[Path], reading: Reading) -> dict[str, Any]:
    """The files of one config, each with its split: by the flags, or else by the innermost name with a split's word."""
    rows = []
    for file in files:
        parts = file.relative_to(folder).with_suffix("").parts
        plain = [re.sub(r"[-_.]?\d+(-of-\d+.*)?$", "", part) for part in parts]
        depth = max((depth for depth, part in enumerate(plain) if split_word(part)), default=len(parts) - 1)
        split = plain[depth] if split_word(plain[depth]) and reading.train_split != "." else ""
        for wanted in filter(None, (reading.train_split, reading.eval_split)):
            paths = (folder / wanted, Path(wanted).expanduser())
            by_path = any(file.absolute().is_relative_to(path.absolute()) for path in paths) and wanted != "."
            split = wanted if by_path or wanted.lower() in map(str.lower, (*parts, *plain)) else split
        rows.append((file.relative_to(folder).as_posix(), split, "/".join(parts[:depth]) or "."))
    frame = pd.DataFrame(rows, columns=["file", "split", "config"])

    if reading.hub_config:
        chosen = [name for name in frame.config.unique() if reading.hub_config in (name, *name.split("/"))]
        if len(chosen) != 1:
            raise UserError(f"--hub-config {reading.hub_config} is not one of {some(frame.config.unique(), 12)}")
        frame = frame[frame.config == chosen[0]]
    is_training = (frame.split.map(split_word) == "train") | (frame.split == reading.train_split)
    if not is_training.any():
        is_training = frame.split == ""
        frame.loc[is_training, "split"] = "train"
    configs = frame.config[is_training].unique()
    if len(configs) > 1 and reading.train_split != ".":
        choices = [paste("--hub-config", name) for name in configs[:11]]
        raise Undecided(f"{folder} holds several configs", *choices, "--train-split .")
    if len(unnamed := frame.file[frame.split == ""]):
        say(f"note: skipping {len(unnamed)} files whose names give no split, such as {unnamed.iloc[0]}")
    return {"kind": "shards", "files": frame[frame.split != ""][["split", "file"]].to_numpy().tolist()}


def _folder_of(data: str) -> Path:
    path = Path(data).expanduser()
    return path.parent if path.is_file() else path


def open_shards(source: dict[str, Any], data: str, dataset_dir: str | None) -> tuple[Shards, str]:
    """Those that are not empty, and a revision that changes with them."""
    import datasets

    datasets.disable_progress_bars()
    if source["kind"] == "hub":
        tables = _download(data, source["config"], dataset_dir)
        revision = digest(data, [table._fingerprint for table in tables.values()])
        return [(split, table) for split, table in tables.items() if len(table)], revision
    folder = _folder_of(data)
    shards = []
    for split, pairs in groupby(source["files"], lambda pair: pair[0]):
        with blame(f"cannot read the {split} files of {folder}", Exception):
            shards += [(split, shard) for shard in _load([folder / name for _, name in pairs]) if len(shard)]
    return shards, revision_of([folder / name for _, name in source["files"]])


def _download(repository: str, config: str | None, dataset_dir: str | None) -> Any:
    import datasets

    cache = str(Path(dataset_dir).expanduser() / "huggingface") if dataset_dir else None
    try:
        return datasets.load_dataset(repository, *filter(None, [config]), cache_dir=cache)
    except Exception as error:  # the hub's client raises those of whichever HTTP library it uses
        cause = one_line(error).partition("Example of usage")[0].strip()
        if isinstance(error, ValueError) and "config" in cause.lower():  # it lists them
            raise UserError(f"--data {repository}: {cause}. Name one with --hub-config") from error
        raise UserError(
            f"--data {repository} is no folder here, and loading it from the hub failed: {cause}"
        ) from error


def _load(paths: list[Path]) -> list[Any]:
    """Parquet files are loaded together only while they agree, as each may number its classes in its own way."""
    import datasets
    import pyarrow.parquet as pq

    if paths[0].suffix == ".arrow":
        return [datasets.load_from_disk(str(folder)) for folder in dict.fromkeys(path.parent for path in paths)]
    if paths[0].suffix.lower() == ".tar":
        return [_convert("webdataset", paths)]

    def features(path: Path) -> Any:
        with path.open("rb") as file:
            return datasets.Features.from_arrow_schema(pq.read_schema(file))

    return [_convert("parquet", list(alike)) for _, alike in groupby(paths, features)]


def _convert(kind: str, paths: list[Path]) -> Any:
    """`datasets` rewrites the files as Arrow, to map them. A copy that is not as it was left is made again."""
    from datasets.exceptions import DatasetGenerationError

    cache = cache_dir() / "arrow" / revision_of(paths)
    if is_writable(cache.parent):
        with FileLock(cache.with_suffix(".lock")):  # or a second job would take the first one's draft for damage
            if not is_sealed(cache):
                shutil.rmtree(cache, ignore_errors=True)
            try:
                return _as_arrow(kind, paths, cache)
            except (OSError, DatasetGenerationError) as error:
                if not any(getattr(each, "errno", None) in FULL for each in (error, error.__cause__)):
                    raise
                shutil.rmtree(cache, ignore_errors=True)  # the part that took the last room
    return _as_arrow(kind, paths, in_place_of(cache))


def _as_arrow(kind: str, paths: list[Path], cache: Path) -> Any:
    import datasets

    patterns = [re.sub(r"([*?[])", r"[\1]", str(path.absolute())) for path in paths]  # it expands wildcards
    if kind == "parquet":
        table = datasets.Dataset.from_parquet(patterns, cache_dir=str(cache))
    else:
        table = datasets.load_dataset(kind, data_files=patterns, split="train", cache_dir=str(cache))
    seal(cache)
    return table


def images_in(shards: Shards, revision: str, source: dict[str, Any], data: str) -> ArrowImages:
    column = source["column"]
    if lacking := [split for split, shard in shards if column not in shard.features]:
        raise UserError(f"the {lacking[0]} split of {data} has no column {column}: name another with --image-column")
    alone = [(f"the {split} split of {data}", shard.select_columns(column)) for split, shard in shards]
    starts = list(accumulate((len(shard) for _, shard in shards), initial=0))
    images = ArrowImages(alone, [Path()] * len(shards), starts, revision, np.arange(starts[-1]))
    folder = _folder_of(data)
    bases = []
    for start, (split, _), (place, shard) in zip(starts, shards, alone, strict=False):
        cell = shard.data.fast_slice(0, 1).column(0)[0].as_py()
        if not (cell.keys() & {"bytes", "path"} if isinstance(cell, dict) else isinstance(cell, bytes | str | None)):
            raise UserError(
                f"the column {column} of {place} holds {type(cell).__name__} values, not image files or paths to "
                "them: name another with --image-column, or cast it to datasets.Image"
            )
        paths = [path for row in range(min(len(shard), 20)) if isinstance(path := images[start + row], str)]
        homes = [(folder / name).parent for owner, name in source.get("files", []) if owner == split][:1]
        homes += [folder, folder / "images", folder.absolute().parent, Path()]
        with blame(f"the column {column} of {place} holds text that is no path", OSError, ValueError):
            bases += [home for home in homes if not paths or any((home / path).is_file() for path in paths)][:1]
        if len(bases) <= starts.index(start):
            raise UserError(
                f"the column {column} of {place} has paths such as {paths[0]:.100}, and no such files lie beside the "
                "table: move them there, or name another column with --image-column"
            )
    return replace(images, bases=bases)


def arrow_table(source: dict[str, Any], data: str, dataset_dir: str | None, reading: Reading) -> Table:
    from datasets import Image

    shards, revision = open_shards(source, data, dataset_dir)
    if not shards:
        raise UserError(f"--data {data} has no rows")
    training = [shard for split, shard in shards if split_word(split) == "train" or split == reading.train_split]
    features = (training or [shards[0][1]])[0].features
    typed = [name for name, feature in features.items() if isinstance(feature, Image)]
    column = called(features, [reading.image_column] if reading.image_column else ["image", "img"])
    if not (column or reading.image_column) and len(typed) < 2:
        column = next(iter(typed), None) or called(features, IMAGE_NAMES + PATH_NAMES)
    if column is None:
        choices = [paste("--image-column", name) for name in typed or features]
        raise Undecided(f"which column of {data} holds the images? It has {some(list(features), 12)}", *choices)
    source = source | {"column": column}

    lengths = [len(shard) for _, shard in shards]
    frame = pd.DataFrame({"split": as_column(np.array([split for split, _ in shards], object)).repeat(lengths)})
    declared = {}
    inner = [f"{name}.{key}" for name, feature in features.items() if type(feature) is dict for key in feature]
    typed_names = " ".join(map(str, vars(reading).values())).lower()
    others = pd.DataFrame(index=frame.index)
    for name in [name for name in (*features, *inner) if name != column and not name.startswith("__")]:
        lists = [_class_names(shard, name) for shard in (*training, *(shard for _, shard in shards))]
        is_wanted = name.lower() in typed_names or bool(called([name], c.LABEL_NAMES))
        values = [text_column(shard, name, next(filter(None, lists), []), is_wanted) for _, shard in shards]
        if any(len(each.categories) for each in values):
            order = dict.fromkeys([*(each for names in lists for each in names)])
            joined = pd.api.types.union_categoricals(values)
            order |= dict.fromkeys(sorted(joined.categories, key=_as_number))
            others[name] = joined.reorder_categories([each for each in order if each in joined.categories])
            if names := dict.fromkeys(each for names in lists[: len(training) or None] for each in names):
                declared[name] = list(names)
    if (found := c.split_column(others, reading)) and found[1].nunique() > 1:
        name, splits = found
        if frame.split.nunique() > 1:  # the files are splits too, so the column can only keep rows from training
            is_held = (frame.split.map(split_word) == "train") & splits.map(split_word).isin(c.EVALUATION)
            splits = splits.where(is_held, frame.split.astype(object))
        frame["split"] = as_column(splits)
        others = others.drop(columns=name)
    others = others.drop(columns="split", errors="ignore")
    origins = dict.fromkeys(others, "its tables")
    images = images_in(shards, revision, source, data)
    return Table(data, images, frame.join(others), source, origins=origins, declared=declared)


def _as_number(text: str) -> tuple[int, str]:
    return (int(text), "") if re.fullmatch(r"-?\d+", text) and str(int(text)) == text else (2**63, text)


def _class_names(shard: Any, column: str) -> list[str]:
    """ImageNet's once had two classes called crane."""
    names = [normal(str(name)) for name in getattr(shard.features.get(column), "names", ())]
    firsts = {name: place for place, name in reversed(list(enumerate(names)))}
    return [name if firsts[name] == place else f"{name} ({place})" for place, name in enumerate(names)]


def text_column(shard: Any, name: str, usual_names: list[str], is_wanted: bool) -> pd.Categorical:
    """A number means what its own shard calls it, and else `usual_names`. What can have no role is left missing."""
    nothing = pd.Categorical.from_codes(np.full(len(shard), -1), pd.Index([], str))
    outer = name if name in shard.features else name.partition(".")[0]
    if outer not in shard.features:
        return nothing
    column = shard.data.column(outer)
    column = column if outer == name else pc.struct_field(column, name.partition(".")[2])
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    if pa.types.is_nested(column.type) and not pa.types.is_struct(column.type) and is_wanted:  # several labels
        inner = getattr(getattr(shard.features.get(name), "feature", None), "names", None)
        lists = ([inner[each] if inner else each for each in cell or []] for cell in column.to_pylist())
        column = pa.chunked_array([[json.dumps(each, ensure_ascii=False) for each in lists]])
    if pa.types.is_nested(column.type) or "binary" in str(column.type) or pa.types.is_null(column.type):
        return nothing
    if not is_wanted and len(column) > 20_000 and len(pc.unique(column[:20_000])) > 19_900:  # such as captions
        return nothing
    names = _class_names(shard, name) or usual_names

    def text(value: Any) -> str:
        if names and isinstance(value, int):
            return names[value] if 0 <= value < len(names) else ""  # hub datasets hide their test labels as -1
        return "" if value != value else normal(str(value))

    found = as_column(pd.arrays.ArrowExtensionArray(column), text)
    return found.set_categories(found.categories.astype(str))
