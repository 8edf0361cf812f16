"""All that reads what earlier releases stored in another form. It gives today's form, and rewrites no file.

Format 1 began with a run.json of options and a data identity. Later releases added optional files and keys to it.
"""

import hashlib
import io
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import redirect_stdout, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from torch import nn

from trainkit.data.arrow import images_in, open_shards, table_files, text_column
from trainkit.data.columns import READING_FLAGS, Reading, called, split_word
from trainkit.data.copies import look_at
from trainkit.data.files import Files, is_image, list_folder, normal, size_and_time, walk
from trainkit.data.images import EXTENSIONS, Items
from trainkit.data.index import (
    INDEX,
    PIECE,
    DataRequest,
    Index,
    checksums_of,
    find_again,
    new_index,
    read_index,
    with_held_out,
)
from trainkit.data.loading import lies_elsewhere, list_images
from trainkit.data.named import read_published
from trainkit.data.sets import ImageData
from trainkit.errors import UserError, say
from trainkit.launch.environment import NOTEBOOKS
from trainkit.store.files import cache_dir, digest, read_json
from trainkit.store.weights import model_fingerprint

NAMED_BY_FINGERPRINTS = ".fingerprinted"  # marks a token cache of today's form
EVALUATION = ("val", "validation", "valid", "test")  # the only names that format 1 knew, in order of preference
# The options that a script changed after it had read its flags, by the flag that made it do so.
ADJUSTED = {
    "init_from": "light stride ch res_blocks vocab_size z_channels image_size n_clusters hidden_size n_layers n_heads "
    "objective",
    "optimizer": "sche alng twd tlr learning_rate warmup_steps",
    "recipe": "sche alng twd tlr",
    "token_cache": "cache_crops",
    "fp16": "mixed_precision",
}


def read_run_json(folder: Path, name: str = "run.json") -> dict[str, Any]:
    stored = read_json(folder / name)
    if not {"format_version", "script", "options", "data_identity"} <= stored.keys():
        raise UserError(f"{folder} holds another program's run.json: choose another --output-dir")
    options = stored["options"]
    # Of all that was typed, only this shaped training in a way that the value does not show.
    typed = ["perceptual_size"] if options.get("perceptual_size", 224) != 224 else []
    absent = {
        "request": {"directory": os.getcwd(), "values": options, "typed": typed},
        "defaults": {},
        "asked": {},
        "model_config": {},
        "sources": {},
        "data_fingerprint": "",
        "script_copy": None,
        "code": Path(stored.get("script_copy") or "").stem.rpartition("-")[2],  # of the script alone
        "parent": None,
        "history": [{"from_step": 0, "total_steps": stored.get("total_steps")}],
    }
    return absent | stored | ({"script": "notebook"} if stored["script"] in NOTEBOOKS else {})


def complete_progress(stored: dict[str, Any], run: Path) -> dict[str, Any]:
    """A checkpoint's progress.json. One without `grad_accum` does not say whether the micro-batches mattered."""
    progress = stored["progress"]
    if not progress.get("grad_accum"):
        progress = progress | {"grad_accum": read_run_json(run)["options"]["grad_accum"], "micro_batches_matter": True}
    if "built" not in progress:  # its totals count micro-batches, and not steps
        totals = {name: [each / progress["grad_accum"] for each in pair] for name, pair in progress["totals"].items()}
        progress = progress | {"totals": totals}
    return {"bad_images": {}, "data_folder": None} | stored | {"progress": progress}


def record_fields(model: Path, run: Path | None) -> dict[str, Any]:
    """For a model with no training record. Its run knows as much, and a classifier's config a little."""
    if run:
        stored = read_run_json(run)
        white = {"white": stored["options"].get("white_level")}
        flip = stored["options"].get("flip")
        return dict(data_identity=stored["data_identity"], preprocessing=white, flip=flip, manifest=run)
    config = read_json(model / "config.json") if (model / "config.json").exists() else {}
    return dict(data_identity=config.get("trained_on", ""))


def remove_indexes_of_models(run: Path) -> None:
    """0.3.0 copied the run's index into each model folder, where it would be published. The run keeps its own."""
    for model in ("model", "best", "finished/*/model", "finished/*/best"):
        for path in run.glob(f"{model}/training/{INDEX}"):
            path.unlink()


def has_identity(stored: str, identity: str) -> bool:
    """A script may have added to the identity that it stored. Yet cifar100 is not cifar10 with an addition."""
    addition = ".*" if re.fullmatch("[0-9a-f]{16}", identity) else r"(\D.*|[0-9a-f]{16})?"
    return bool(re.fullmatch(re.escape(identity) + addition, stored, re.DOTALL))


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
    marks = look_at(match.splits, match.index.revision, None)[0]
    return replace(match.index, marks=marks) if marks[match.index.trained, 0].all() else None


def _names_and_sizes(root: Path, names: Iterable[str]) -> tuple[str, str]:
    """Format 1's identity of some files, and its revision, which adds their place and times."""
    facts = [(name.split("/"), *size_and_time(root / name)) for name in names]
    identity = digest([fact[:2] for fact in facts])
    return identity, digest(identity, root.resolve(), [fact[2] for fact in facts])


def _as_first_read(request: DataRequest) -> Iterator[Index]:
    """The data under each rule by which an earlier release divided it, with format 1's identity and revision."""
    path = Path(request.data).expanduser()
    if read_published(request.data, request.dataset_dir):
        index = list_images(replace(request, index=None), "scoring").index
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
        yield from _first_tables(source, request, _names_and_sizes(root, names))


def _omniglot_identities(request: DataRequest) -> Iterator[str]:
    root = Path(request.dataset_dir or cache_dir() / "datasets") if request.data == "omniglot" else Path(request.data)
    for folder in (root.expanduser(), root.expanduser() / "omniglot-py"):
        sets = {path.name.removesuffix(".zip"): path for path in sorted(folder.glob("images_*"))}.values()
        files = [file for path in sets for file in (filter(is_image, walk(path)) if path.is_dir() else [path])]
        yield _names_and_sizes(folder, [file.relative_to(folder).as_posix() for file in files])[0]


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
    identity, revision = _names_and_sizes(files.root, (name for each in items for name in each.relative()))
    index = new_index(items, [{"kind": "files", "flag": "data"}] * len(items), labels, labels, classes)
    return replace(index, identity=identity, revision=revision)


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
    yield replace(index, identity=marks[0], revision=marks[1])


def is_data_of(stored: dict[str, Any], data: ImageData, request: DataRequest) -> bool:
    """Whether a run trained on `data`. Without a fingerprint, the files' names and sizes have to tell."""
    if stored["data_fingerprint"]:
        whole = replace(data.index, trained=np.arange(len(data.index.labels)) < data.index.first_split)
        return stored["data_fingerprint"] in (data.fingerprint, with_held_out(whole).fingerprint)  # a seeded tenth
    return stored_index(None, stored["data_identity"], request) is not None


def output_owners(folder: Path) -> dict[str, list[str]]:
    """From the hidden file that each script kept, with lines of `command:inputs name`. The first form had no lines."""
    owners: dict[str, list[str]] = {}
    for mark in folder.glob(".*-output"):
        script = mark.name[1:].removesuffix("-output")
        lines = [line.partition(" ") for line in mark.read_text().splitlines()]
        named = {name: [script, *owner.partition(":")[::2]] for owner, _, name in lines if name}
        owners |= named or {path.name: [script, "", ""] for path in folder.glob("[!.]*")}
    return owners


def tokenizer_folders(run: Path) -> list[Path]:
    """Where a VAR run may keep its tokenizer. At first it lay only beside the saved models."""
    return [run / "tokenizer", run / "best" / "tokenizer", run / "model" / "tokenizer"]


def is_tokenizer_of(run: Path, tokenizer: nn.Module) -> bool:
    stored = read_run_json(run)
    if "vae" in stored["sources"]:
        return stored["sources"]["vae"] == model_fingerprint(tokenizer)
    return stored["data_identity"].endswith(_tokenizer_digest(tokenizer))


def _tokenizer_digest(tokenizer: Any) -> str:
    weights = hashlib.sha256()
    for _, parameter in sorted(tokenizer.named_parameters()):
        weights.update(parameter.detach().cpu().contiguous().numpy().tobytes())
    config = asdict(tokenizer.config)
    del config["light"]  # there was no such field
    return digest(config, weights.hexdigest())


def link_token_cache(folder: Path, data: ImageData, tokenizer: nn.Module) -> Path:
    """The cache beside `folder` that was named from the data's identity, if there is one. `folder` then links to it."""
    others = list(folder.parent.glob("[0-9a-f]" * 16))
    # Those names miss some edits, so only the first fingerprint that asks for one may have it.
    linked = {
        other.resolve().name for other in others if other.is_symlink() or (other / NAMED_BY_FINGERPRINTS).exists()
    }
    if not (unclaimed := {other.name for other in others if not other.is_symlink()} - linked):
        return folder
    splits: list[Any] = [data.train.items] if data.held_out else [data.train.items, data.val.items]
    checksums = hashlib.sha256(checksums_of(splits, PIECE).clip(min=0).data).hexdigest()
    marks = [(data.identity, data.index.revision), (data.identity, data.identity)]
    has_old_split = data.identity != data.fingerprint or not data.held_out  # a new run may hold out other images
    if has_old_split and all(isinstance(items, Files) for items in splits):
        marks.append(_names_and_sizes(splits[0].root, (name for items in splits for name in items.relative())))
    settings = _tokenizer_digest(tokenizer), data.train.framing.key, data.train.random_crop
    for name in (digest(1, each, *settings) for mark in marks for each in (digest(mark[0], checksums), mark[1])):
        if name in unclaimed:
            with suppress(OSError):
                folder.unlink(missing_ok=True)
                folder.symlink_to(name)
            return folder.with_name(name)
    return folder


def as_known_to(runs: Sequence[Path], capture: Any) -> Any:
    """`capture`, with the identity of the fit in `runs` that hashed its exact bits, which differ between CPUs."""
    if not runs:
        return capture
    views = [*capture.fitted, *capture.held]
    exact = hashlib.sha256()
    for view in views:
        exact.update(view.image.numpy().tobytes() + view.pose.numpy().tobytes() + repr(view.lens).encode())
        for tensor in (view.mask, *(view.sightings or ())):
            exact.update(b"" if tensor is None else tensor.float().numpy().tobytes())
    for stored in map(read_run_json, runs):
        if stored["data_identity"] == exact.hexdigest()[:16] or _is_built_in_scene(stored, capture):
            return capture._replace(identity=stored["data_identity"])
    return capture


def _is_built_in_scene(stored: dict[str, Any], capture: Any) -> bool:
    """Whether both are. The cameras' distance tells the run from one on a folder of that name."""
    stage = stored["model_config"]
    if not (capture.identity == stored["options"].get("data") == "scene" and "distance" in stage):
        return False
    places = np.stack([view.pose[:, 3].numpy() for view in capture.fitted])
    distance = np.quantile(np.linalg.norm(places - stage["centre"], axis=1), 0.5, method="lower")
    return bool(np.isclose(2 * distance / stage["size"], stage["distance"]))


def views_as_begun(run: Path | None, read: Callable[..., Any]) -> Any:
    """`read()`, unless `run` is a fit that began before cameras were checked and masks were read, and would notice."""
    identity = read_run_json(run)["data_identity"] if run else None
    failure = None
    try:
        capture = read()
        if identity is None or capture.identity == identity:
            return capture
    except UserError as error:
        failure = error
    unchecked = dict(trust_cameras=True, only_ours=True)
    for changes in (unchecked, unchecked | dict(masks=False, sparse_points=False, literal=True)) if identity else ():
        with suppress(UserError):
            with redirect_stdout(io.StringIO()):
                then = read(**changes)
            if then.identity == identity:
                say("warning: this run began when --data was read in another way, and keeps that reading")
                return then
    if failure:
        raise failure
    return capture


def evidence_of(run: Path) -> dict[str, Any]:
    """run.json for compare_runs.py, with whatever can serve in place of the fingerprints and the history."""
    stored = read_run_json(run)
    options = stored["options"]
    identity = stored["data_identity"]
    sources = {"vae": identity} if options.get("vae") else {}  # which ends with a digest of the tokenizer
    base = run / "base_config" / "config.json"
    if options.get("init_from") and base.exists() and read_json(base).get("hub_origin") == options["init_from"]:
        sources["init_from"] = options["init_from"]

    by_names_alone = re.fullmatch("([0-9a-f]{16})+", identity) and not stored["script_copy"]
    data = None if by_names_alone or (run / INDEX).exists() else identity
    with suppress(OSError, SafetensorError, KeyError, TypeError), safe_open(run / INDEX, "numpy") as file:
        data = file.metadata()["checksum"]

    changes = [f"extended from {path.name}" for path in sorted(run.glob("finished/*"))]
    if len(texts := sorted(path.stem for path in run.glob("code/*.py"))) > 1:
        changes.append(f"trained by {', '.join(texts)}")
    history = [{"from_step": 0}, *({"from_step": "?", "change": change} for change in changes)]
    return stored | {"sources": sources, "data_fingerprint": data, "history": history}
