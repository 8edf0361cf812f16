"""What the tasks need in order to use an earlier release's tokenizers, token caches and fits."""

import hashlib
import io
import os
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image
from torch import nn

from trainkit.data.arrow import ArrowImages
from trainkit.data.columns import split_word
from trainkit.data.files import Files
from trainkit.data.index import sampled_checksums
from trainkit.data.sets import ImageData
from trainkit.errors import UserError, say
from trainkit.old_runs.datasets import names_and_sizes
from trainkit.old_runs.runs import read_run_json
from trainkit.store.files import digest
from trainkit.store.fingerprints import PIECE
from trainkit.store.weights import model_fingerprint

NAMED_BY_FINGERPRINTS = ".fingerprinted"  # marks a token cache of today's form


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


def has_turned_tiffs(data: ImageData) -> bool:
    """Releases before 0.4.0 turned a TIFF with an orientation twice, so their tokens of it are wrong."""
    for items in (data.train.items, data.val.items):
        if not (isinstance(items, Files) and b".tif" in items.packed.lower()):
            continue
        for name in items.relative():
            if name.lower().endswith((".tif", ".tiff")):
                with suppress(Exception), Image.open(items.root / name) as image:  # Pillow opens all that it turned
                    if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
                        return True
    return False


def link_token_cache(folder: Path, of_sample: Path, data: ImageData, tokenizer: nn.Module) -> Path:
    """An earlier release's cache of the same tokens, to which `folder` then links, or else `folder`.

    Such a cache is named from a sample of the data's bytes, as `of_sample` is, or from the data's identity.
    """
    earlier = of_sample if of_sample.is_dir() else _named_by_identity(folder, data, tokenizer)
    is_sample_enough = of_sample == folder
    if earlier is None or not (is_sample_enough or _is_newer_than_data(earlier, data)):
        return folder
    with suppress(OSError):
        folder.unlink(missing_ok=True)
        folder.symlink_to(earlier.name)
    return earlier


def _is_newer_than_data(cache: Path, data: ImageData) -> bool:
    files: set[str] = set()
    for items in (data.train.items, data.val.items):
        if isinstance(items, ArrowImages):  # its Arrow files are made again when the table changes
            files.update(each["filename"] for _, shard in items.shards for each in shard.cache_files)
            files.update(str(items[row]) for row in np.flatnonzero(items.sizes() == 0).tolist())
        elif isinstance(items, Files):
            files.update(items)
    written = min((shard.stat().st_mtime for shard in cache.glob("*/*.npy")), default=0)
    return all(os.stat(file).st_ctime < written for file in files if os.path.exists(file))


def _named_by_identity(folder: Path, data: ImageData, tokenizer: nn.Module) -> Path | None:
    others = list(folder.parent.glob("[0-9a-f]" * 16))
    # Those names miss some edits, so only the first fingerprint that asks for one may have it.
    linked = {
        other.resolve().name for other in others if other.is_symlink() or (other / NAMED_BY_FINGERPRINTS).exists()
    }
    if not (unclaimed := {other.name for other in others if not other.is_symlink()} - linked):
        return None
    splits: list[Any] = [data.train.items] if data.held_out else [data.train.items, data.val.items]
    checksums = hashlib.sha256(sampled_checksums(splits, PIECE).clip(min=0).data).hexdigest()
    identity = data.identity[:16]
    marks = [(identity, data.index.revision), (identity, identity)]
    has_old_split = data.identity != data.fingerprint or not data.held_out  # a new run may hold out other images
    if has_old_split and all(isinstance(items, Files) for items in splits):
        marks.append(names_and_sizes(splits[0].root, (name for items in splits for name in items.relative())))
    settings = _tokenizer_digest(tokenizer), data.train.framing.key, data.train.random_crop
    for name in (digest(1, each, *settings) for mark in marks for each in (digest(mark[0], checksums), mark[1])):
        if name in unclaimed:
            return folder.with_name(name)
    return None


def as_known_to(run: Path | None, capture: Any) -> Any:
    """`capture`, with the identity of `run` if that fit hashed its exact bits, which differ between CPUs."""
    if run is None:
        return capture
    views = [*capture.fitted, *capture.held]
    exact = hashlib.sha256()
    for view in views:
        exact.update(view.image.numpy().tobytes() + view.pose.numpy().tobytes() + repr(view.lens).encode())
        for tensor in (view.mask, *(view.sightings or ())):
            exact.update(b"" if tensor is None else tensor.float().numpy().tobytes())
    stored = read_run_json(run)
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
    lenient = dict(max_bad_share=1.0, needs_listed_split=False)
    unchecked = lenient | dict(trust_cameras=True, only_ours=True)
    literal = unchecked | dict(masks=False, sparse_points=False, literal=True)
    for changes in (lenient, unchecked, literal) if identity else ():
        with suppress(UserError):
            with redirect_stdout(io.StringIO()):
                then = read(**changes)
            if then.identity == identity:
                say("note: this run began when --data was read in another way, and keeps that reading")
                return then
    if failure:
        raise failure
    return capture


def objects_as_begun(names: list[Path], contents: list[str], identity: str) -> tuple[set[str], set[str]] | None:
    """The contents that a run from before 0.4.0 trains on and scores, if these objects gave it its identity.

    Its splits were the top folders, and only objects with the same pixels were copies.
    """
    words = [split_word("".join(name.parts[:-1][:1])) for name in names]
    splits: dict[str | None, set[str]] = {}
    for word, content in zip(words, contents, strict=True):
        splits.setdefault(word if "train" in words else "train", set()).add(content)
    train = splits.pop("train", set())
    test = (splits.get("test") or next(iter(splits.values()), set())) - train
    if not splits:
        test = set(sorted(train)[: min(200, max(1, round(len(train) / 10)))])
    train -= test
    return (train, test) if digest(sorted(train), sorted(test)) == identity else None
