"""Tables on the disk: parquet files, WebDataset shards, and folders from `save_to_disk`."""

import os
import re
import shutil
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

from trainkit.data.sources.columns import Shards
from trainkit.data.sources.listing import EVALUATION_SPLITS, NONE, Reading, Source, fingerprints, some
from trainkit.data.sources.splits import TRAINING, split_word, words_of
from trainkit.data.sources.tables import from_tables
from trainkit.errors import UserError, blame
from trainkit.store.cache import is_sealed, seal, writable_or_temporary
from trainkit.store.files import cache_dir, digest

UNNAMED = "unnamed"  # the split of files whose names give none


def table_files(files: Sequence[Path]) -> list[Path]:
    """Those of one kind. A `save_to_disk` folder stands as its Arrow files."""
    saved = [file for file in files if file.suffix == ".arrow" and file.with_name("state.json").exists()]
    saved = [file for file in saved if not file.name.startswith("cache-")]
    parquet = [file for file in files if file.suffix.lower() == ".parquet"]
    return parquet or saved or [file for file in files if file.suffix.lower() == ".tar"]


def read_parquet(folder: Path, files: list[Path], reading: Reading | None = None) -> Source:
    """`files` are tables of any one kind."""
    reading = reading or Reading()
    if not reading.format_1:
        files = _choose_config(folder, files, reading)
    splits: dict[str, list[Path]] = defaultdict(list)
    for file in files:
        splits[_split_of(folder, file, reading)].append(file)
    if not reading.format_1:
        _settle_variants(folder, splits, reading)
    if (list(splits) == [UNNAMED] and not reading.train_split) or (reading.format_1 and len(splits) == 1):
        splits = {"train": files}
    if UNNAMED in splits and "eval" in splits and "train" not in splits and not reading.train_split:
        splits["train"] = splits.pop(UNNAMED)
    # The flags have done their job, and from here on the splits go by these names. One table may have a split column.
    if reading.train_split:
        _check_found("train" in splits, "--train-split", reading.train_split, folder, files)
        reading = replace(reading, train_split="train")
    if reading.eval_split and reading.eval_split != NONE and list(splits) != ["train"]:
        _check_found("eval" in splits, "--eval-split", reading.eval_split, folder, files)
        reading = replace(reading, eval_split="eval")

    identity, revision = fingerprints(folder, files)
    division = {str(file.relative_to(folder)): split for split, paths in splits.items() for file in paths}
    old_division = {name: _split_of(folder, folder / name, Reading(format_1=True)) for name in division}
    if len(division) < len(files) or (
        len(splits) > 1 and division != old_division
    ):  # format 1's own reading keeps format 1's identity
        identity, revision = digest(identity, division), digest(revision, division)
    tables = {}
    for split, paths in splits.items():
        if split != UNNAMED:
            with blame(f"cannot read the {split} files of {folder}", Exception):
                tables[split] = _load(paths)
    if UNNAMED in splits:
        if "train" not in splits and not reading.format_1:
            example = splits[UNNAMED][0].relative_to(folder)
            raise UserError(f"{folder} has no file named for training: name it, as in --train-split {example}")
        reading.note(f"skipping {len(splits[UNNAMED])} files whose names give no split, such as {splits[UNNAMED][0]}")
    bases = [*dict.fromkeys(file.parent for file in files), folder, folder / "images", folder.absolute().parent]
    return from_tables(str(folder), tables, identity, revision, reading, bases)


def _settle_variants(folder: Path, splits: dict[str, list[Path]], reading: Reading) -> None:
    """train and train_extra have the same word. They are pooled, unless a flag names one of them exactly."""
    asked = {"train": reading.train_split, "eval": reading.eval_split}
    for split, paths in list(splits.items()):
        variants = defaultdict(list)
        for path in paths:
            parts = path.relative_to(folder).with_suffix("").parts
            name = next((part for part in reversed(parts) if split_word(part)), "")
            variants[re.split(r"[-_.]?\d", name)[0].lower()].append(path)
        wanted = (asked.get(split) or "").lower()
        if wanted in variants and wanted:
            splits[split] = variants[wanted]
        elif len(variants) > 1 and not wanted:
            flag = "--train-split" if split == "train" else "--eval-split"
            reading.warn(f"the tables {some(list(variants))} are pooled as one split: {flag} names one of them")


def _check_found(found: bool, flag: str, wanted: str, folder: Path, files: list[Path]) -> None:
    if not found:
        names = [file.relative_to(folder) for file in files]
        raise UserError(f"{flag} {wanted} names none of the tables in {folder}: {some(names)}")


def _split_of(folder: Path, file: Path, reading: Reading) -> str:
    """By the flags, or else by the innermost name that has a split's word."""
    parts = file.relative_to(folder).parts
    if reading.format_1:
        words = re.split(r"[^a-z]+", "/".join(parts).lower())
        return next((word for word in words if word in ("train", *EVALUATION_SPLITS)), UNNAMED)
    for split, wanted in [("eval", reading.eval_split), ("train", reading.train_split)]:
        if wanted and wanted != NONE and _is_called(folder, file, wanted):
            return split
    word = next(filter(None, map(split_word, reversed(parts))), UNNAMED)
    if word in TRAINING:
        return UNNAMED if reading.train_split else "train"
    return UNNAMED if word == "eval" and reading.eval_split else word


def _is_called(folder: Path, file: Path, wanted: str) -> bool:
    for path in (folder / wanted, Path(wanted).expanduser()):
        if path.exists() and Path(os.path.abspath(file)).is_relative_to(os.path.abspath(path)):
            return True
    for part in file.relative_to(folder).with_suffix("").parts:
        without_number = re.sub(r"[-_]?\d+(-of-\d+.*)?$", "", part)
        if wanted.lower() in (part.lower(), without_number.lower(), *words_of(part)):
            return True
    return False


def _choose_config(folder: Path, files: list[Path], reading: Reading) -> list[Path]:
    """The folders above the splits are configs, which are different datasets."""
    configs: dict[str, list[Path]] = defaultdict(list)
    named = [file for file in files if any(map(split_word, file.relative_to(folder).parts))]
    for file in named or files:
        parts = file.relative_to(folder).parts
        depth = next((depth for depth, part in enumerate(parts) if split_word(part)), len(parts) - 1)
        configs["/".join(parts[:depth]) or "."].append(file)
    if reading.hub_config:
        chosen = [name for name in configs if reading.hub_config in (name, *name.split("/"))]
        if len(chosen) != 1:
            raise UserError(f"--hub-config {reading.hub_config} is not one config of {folder}: {some(list(configs))}")
        return configs[chosen[0]]
    trained = [
        name for name, paths in configs.items() if any(_split_of(folder, path, reading) == "train" for path in paths)
    ]
    if len(trained) > 1:
        raise UserError(f"{folder} holds the configs {some(trained, 12)}: name one with --hub-config")
    if len(configs) > 1 and not named and not reading.train_split:
        reading.warn(f"the tables in {some(list(configs))} are pooled: if they are configs, name one with --hub-config")
    return files


def _load(paths: list[Path]) -> Shards:
    """Parquet files are loaded together only while they agree, as each may number its classes in its own way."""
    import datasets
    import pyarrow.parquet as pq

    datasets.disable_progress_bars()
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
    import datasets

    key = digest(fingerprints(paths[0].parent, paths), paths)
    cache = cache_dir() / "arrow" / key
    if not is_sealed(cache):
        cache = writable_or_temporary(cache)
        shutil.rmtree(cache, ignore_errors=True)
    patterns = [re.sub(r"([*?[])", r"[\1]", str(path.absolute())) for path in paths]  # it expands wildcards
    if kind == "parquet":
        table = datasets.Dataset.from_parquet(patterns, cache_dir=str(cache))
    else:
        table = datasets.load_dataset(kind, data_files=patterns, split="train", cache_dir=str(cache))
    seal(cache)
    return table
