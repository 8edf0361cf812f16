"""All that reads what earlier releases stored in another form. It gives today's form, and leaves the files as they are.

Format 1 began with a run.json of options and a data identity. Later releases added optional files and keys to it.
"""

import hashlib
import io
import os
import re
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import nn

from trainkit.data.finding import has_identity
from trainkit.data.roster import PIECE, ROSTER, checksums_of
from trainkit.data.sets import ImageData
from trainkit.errors import UserError, say
from trainkit.store.files import digest, read_json
from trainkit.store.weights import model_fingerprint

NAMED_BY_FINGERPRINTS = ".fingerprinted"  # marks a token cache of today's form


def read_run_json(folder: Path) -> dict[str, Any]:
    stored = read_json(folder / "run.json")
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
        "history": [{"from_step": 0, "total_steps": stored.get("total_steps")}],
    }
    return absent | stored


def complete_progress(stored: dict[str, Any], run: Path) -> dict[str, Any]:
    """A checkpoint's progress.json. One without `grad_accum` does not say whether the micro-batches mattered."""
    progress = stored["progress"]
    if not progress.get("grad_accum"):
        progress = progress | {"grad_accum": read_run_json(run)["options"]["grad_accum"], "micro_batches_matter": True}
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


def is_data_of(stored: dict[str, Any], data: ImageData) -> bool:
    """Whether a run trained on `data`. Without a fingerprint, the files' names and sizes have to tell."""
    if stored["data_fingerprint"]:
        return stored["data_fingerprint"] == data.fingerprint
    return has_identity(stored["data_identity"], data.identity)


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
    splits = [data.train.items] if data.held_out else [data.train.items, data.val.items]
    content = digest(data.identity, hashlib.sha256(checksums_of(splits, PIECE).clip(min=0).data).hexdigest())
    settings = _tokenizer_digest(tokenizer), data.train.framing.key, data.train.random_crop
    for name in (digest(1, each, *settings) for each in (content, data.revision)):
        if name in unclaimed:
            with suppress(OSError):
                folder.unlink(missing_ok=True)
                folder.symlink_to(name)
            return folder.with_name(name)
    return folder


def views_as_begun(run: Path | None, read: Callable[..., Any]) -> Any:
    """`read()`, unless `run` is a fit that began before lenses were checked and masks were read, and would notice."""
    identity = read_run_json(run)["data_identity"] if run else None
    failure = None
    try:
        capture = read()
        if identity is None or capture.identity == identity:
            return capture
    except UserError as error:
        failure = error
    with suppress(UserError):
        with redirect_stdout(io.StringIO()):
            literal = read(masks=False, sparse_points=False, literal=True) if identity else None
        if literal and literal.identity == identity:
            say("warning: this run began when --data was read in another way, and keeps that; a new run gets today's")
            return literal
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
    data = None if by_names_alone or (run / ROSTER).exists() else identity
    with suppress(OSError, SafetensorError, KeyError, TypeError), safe_open(run / ROSTER, "numpy") as file:
        data = file.metadata()["checksum"]

    changes = [f"extended from {path.name}" for path in sorted(run.glob("finished/*"))]
    if len(texts := sorted(path.stem for path in run.glob("code/*.py"))) > 1:
        changes.append(f"trained by {', '.join(texts)}")
    history = [{"from_step": 0}, *({"from_step": "?", "change": change} for change in changes)]
    return stored | {"sources": sources, "data_fingerprint": data, "history": history}
