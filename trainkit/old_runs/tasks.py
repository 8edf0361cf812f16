"""What the tasks need in order to use an earlier release's tokenizers, token caches and fits."""

import hashlib
import io
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from trainkit.data.files import Files
from trainkit.data.index import checksums_of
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
        marks.append(names_and_sizes(splits[0].root, (name for items in splits for name in items.relative())))
    settings = _tokenizer_digest(tokenizer), data.train.framing.key, data.train.random_crop
    for name in (digest(1, each, *settings) for mark in marks for each in (digest(mark[0], checksums), mark[1])):
        if name in unclaimed:
            with suppress(OSError):
                folder.unlink(missing_ok=True)
                folder.symlink_to(name)
            return folder.with_name(name)
    return folder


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
