"""The index of a run that stored none, or an incomplete one, from its data as that release read it."""

import io
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import redirect_stdout, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from trainkit.data.arrow import images_in, open_shards, table_files, text_column
from trainkit.data.columns import READING_FLAGS, Reading, called, split_word
from trainkit.data.copies import look_at
from trainkit.data.files import Files, is_image, list_folder, normal, walk
from trainkit.data.images import EXTENSIONS, Items
from trainkit.data.index import (
    DataRequest,
    Index,
    find_again,
    new_index,
    read_index,
    sampled_checksums,
    with_held_out,
)
from trainkit.data.indexing import list_images, understand
from trainkit.data.named import read_published
from trainkit.data.sets import ImageData
from trainkit.data.sources import lies_elsewhere
from trainkit.errors import UserError
from trainkit.old_runs.runs import has_identity, read_run_json
from trainkit.store.files import cache_dir, digest, size_and_time
from trainkit.store.fingerprints import is_same_data

EVALUATION = ("val", "validation", "valid", "test")  # the only names that format 1 knew, in order of preference


def stored_index(folder: Path | None, identity: str, request: DataRequest) -> Index | None:
    """A run's or a model's Index. Format 1 stored none, and later ones did not say where a split's images lie."""
    index = read_index(folder) if folder else None
    if (index and index.sources) or not (index or identity):
        return index
    if index and len(index.names):
        flag = "train_split" if lies_elsewhere(request.reading.train_split, request.data) else "data"
        count = 1 + (index.first_split < len(index.labels))
        return replace(index, sources=({"kind": "files", "flag": flag},) * count)
    if index and not request.is_own:  # where its images lie matters only for its own data
        return index
    with suppress(UserError, OSError), redirect_stdout(io.StringIO()):
        for then in _as_first_read(request):
            if index is None and has_identity(identity, then.identity):
                return with_held_out(then)
            if index and (then.first_split, len(then.labels)) == (index.first_split, len(index.labels)):
                return replace(index, sources=then.sources, rows=then.rows)
    return index


def with_marks(run: Path) -> Index | None:
    """The Index of a run that stored no marks of its images, if its data is still where it was."""
    stored = read_run_json(run)
    options = stored["options"]
    reading = Reading(**{name: options.get(name) for name in READING_FLAGS})
    request = DataRequest(options.get("data") or "", options.get("dataset_dir"), reading, is_own=True)
    index = stored_index(run, stored["data_identity"], request) if request.data else None
    match = find_again(index, request) if index else None
    if not match or match.changed:
        return None
    marks = look_at(match.splits, match.index.revision, None).marks
    return replace(match.index, marks=marks) if marks[match.index.trained, 0].all() else None


def _sampled(index: Index, splits: Sequence[Items]) -> Index:
    return replace(index, checksums=sampled_checksums(splits, index.piece))


def names_and_sizes(root: Path, names: Iterable[str]) -> tuple[str, str]:
    """Format 1's identity of some files, and its revision, which adds their place and times."""
    facts = [(name.split("/"), *size_and_time(root / name)) for name in names]
    identity = digest([fact[:2] for fact in facts])
    return identity, digest(identity, root.resolve(), [fact[2] for fact in facts])


def _as_first_read(request: DataRequest) -> Iterator[Index]:
    """The data under each rule by which an earlier release divided it, with format 1's identity and revision."""
    path = Path(request.data).expanduser()
    if read_published(request.data, request.dataset_dir):
        found = list_images(understand(request, "scoring", "none"))
        index = _sampled(found.index, found.splits)
        if index.identity == "omniglot":
            yield from (replace(index, identity=identity) for identity in _omniglot_identities(request))
        else:
            yield replace(index, revision=index.identity)
        return
    if not path.exists():
        yield from _first_tables({"kind": "hub", "config": request.reading.hub_config}, request, None)
        return
    listing = list_folder(path) if path.is_dir() else None
    files = table_files(listing.others if listing else [path])
    if listing and len(listing.images) > max(len(files), 8 * bool(files)):
        yield _first_folder(listing.images)
    root = path if listing else path.parent
    names = [file.relative_to(root).as_posix() for file in files]
    first_words = [
        [word for word in re.split("[^a-z]+", name.lower()) if word in ("train", *EVALUATION)] for name in names
    ]
    later_words = [list(filter(None, map(split_word, reversed(name.split("/"))))) for name in names]
    for words in (first_words, later_words) if files else ():
        named = [[each[0], name] for each, name in zip(words, names, strict=True) if each]
        source = {"kind": "shards", "files": named or [["train", name] for name in names]}
        yield from _first_tables(source, request, names_and_sizes(root, names))


def _omniglot_identities(request: DataRequest) -> Iterator[str]:
    root = Path(request.dataset_dir or cache_dir() / "datasets") if request.data == "omniglot" else Path(request.data)
    for folder in (root.expanduser(), root.expanduser() / "omniglot-py"):
        sets = {path.name.removesuffix(".zip"): path for path in sorted(folder.glob("images_*"))}.values()
        files = [file for path in sets for file in (filter(is_image, walk(path)) if path.is_dir() else [path])]
        yield names_and_sizes(folder, [file.relative_to(folder).as_posix() for file in files])[0]


def _first_folder(files: Files) -> Index:
    """Splits only at the top and under their plain names, classes directly below, and no tables."""
    paths = {at: name.split("/") for at, name in enumerate(files.relative()) if Path(name).suffix.lower() in EXTENSIONS}
    top = list(dict.fromkeys(parts[0] for parts in paths.values() if parts[1:]))
    trains = [name for name in top if name.lower() == "train"][:1]
    vals = [name for split in EVALUATION for name in top if name.lower() == split]
    is_a_class = len(top) > 1 + len(vals) and any(parts[:-1] == trains for parts in paths.values())

    def classes_below(*home: str) -> dict[int, str]:
        inside = {at: parts[len(home) :] for at, parts in paths.items() if tuple(parts[: len(home)]) == home}
        return {at: normal(rest[0]) for at, rest in inside.items() if rest[1:]} or dict.fromkeys(inside, "")

    splits = [classes_below(*([] if is_a_class else trains))]
    classes = list(filter(None, dict.fromkeys(splits[0].values())))
    for name in vals if trains and not is_a_class else []:
        if len(splits) == 1 and (not classes or any(classes_below(name).values())):
            inside = [at for at, parts in paths.items() if parts[0] == name]
            splits.append(classes_below(name) if classes else dict.fromkeys(inside, ""))
    numbers = {name: number for number, name in enumerate(classes)}
    labels = np.array([numbers.get(name, 0) for split in splits for name in split.values()])
    items = [files.take(np.array(list(split))) for split in splits]
    identity, revision = names_and_sizes(files.root, (name for each in items for name in each.relative()))
    index = new_index(items, [{"kind": "files", "flag": "data"}] * len(items), labels, labels, classes)
    return replace(_sampled(index, items), identity=identity, revision=revision)


def _first_tables(source: dict[str, Any], request: DataRequest, marks: tuple[str, str] | None) -> Iterator[Index]:
    """Splits by their files' names, and the first column that could hold the images, or the labels."""
    from datasets import ClassLabel, Image

    shards, revision = open_shards(source, request.data, request.dataset_dir)
    splits = np.repeat([split for split, _ in shards], [len(shard) for _, shard in shards])
    train = "train" if "train" in splits else splits[0]
    features = next(shard.features for split, shard in shards if split == train)

    def column(names: Sequence[str], kind: type) -> str:
        return called(features, names) or next((name for name in features if isinstance(features[name], kind)), "")

    source = source | {"column": column([request.reading.image_column or "image", "img"], Image), "flag": "data"}
    items = images_in(shards, revision, source, request.data)
    label = column(["label", "fine_label", "labels", "class"], ClassLabel)
    texts = np.concatenate([np.asarray(text_column(shard, label, [], True), object) for _, shard in shards])
    is_labelled = np.array([isinstance(text, str) and text not in ("", "-1") for text in texts])
    has_numbers = "int" in str(getattr(features.get(label), "dtype", "")) and not hasattr(features[label], "names")
    classes = sorted(set(texts[(splits == train) & is_labelled]), key=int if has_numbers else str)
    classes = classes and list(getattr(features[label], "names", classes))
    usable = [name for name in EVALUATION if name != train and (is_labelled | (not classes))[splits == name].any()]
    rows = [np.flatnonzero(splits == name) for name in (train, *usable[:1])]
    numbers = {name: number for number, name in enumerate(classes)}
    labels = np.array([numbers.get(text, 0) for text in texts[np.concatenate(rows)]])
    if marks is None:
        identity = digest(request.data, {split: len(shard) for split, shard in shards})
        marks = identity, digest(identity, [shard._fingerprint for _, shard in shards])
    parts: list[Items] = [items.take(each) for each in rows]
    index = new_index(parts, [source] * len(rows), np.concatenate(rows), labels, classes)
    yield replace(_sampled(index, parts), identity=marks[0], revision=marks[1])


def is_data_of(stored: dict[str, Any], data: ImageData, request: DataRequest) -> bool:
    """Whether a run trained on `data`. Without a fingerprint, the files' names and sizes have to tell."""
    if stored["data_fingerprint"]:
        whole = replace(data.index, trained=np.arange(len(data.index.labels)) < data.index.first_split)
        fingerprints = data.fingerprint, with_held_out(whole).fingerprint  # the second holds out a seeded tenth
        return any(is_same_data(stored["data_fingerprint"], each) for each in fingerprints)
    return stored_index(None, stored["data_identity"], request) is not None
