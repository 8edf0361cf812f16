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

from trainkit.errors import UserError, say
from trainkit.old_runs.runs import read_run_json
from trainkit.store.files import digest
from trainkit.store.weights import model_fingerprint


def tokenizer_folders(run: Path) -> list[Path]:
    """Where a VAR run may keep its tokenizer. At first it lay only beside the saved models."""
    return [run / "tokenizer", run / "best" / "tokenizer", run / "model" / "tokenizer"]


def is_tokenizer_of(run: Path, tokenizer: nn.Module) -> bool:
    stored = read_run_json(run)
    if "vae" in stored["sources"]:
        return stored["sources"]["vae"] == model_fingerprint(tokenizer)
    return stored["data_identity"].endswith(tokenizer_digest(tokenizer))


def tokenizer_digest(tokenizer: Any) -> str:
    weights = hashlib.sha256()
    for _, parameter in sorted(tokenizer.named_parameters()):
        weights.update(parameter.detach().cpu().contiguous().numpy().tobytes())
    config = asdict(tokenizer.config)
    del config["light"]  # there was no such field
    return digest(config, weights.hexdigest())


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
    from trainkit.data.columns import split_word  # pandas is slow to import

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
