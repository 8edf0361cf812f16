"""The files of an earlier release's run folder, in today's form."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from trainkit.errors import UserError
from trainkit.launch.environment import NOTEBOOKS
from trainkit.store.files import read_json
from trainkit.store.fingerprints import source_fingerprint
from trainkit.store.record import INDEX, TRAINING, TrainingRecord

INDEX_IN_MODEL = f"{TRAINING}/{INDEX}"  # where 0.3.0 put a copy of the run's index
# An option that a run lacks had its default, but for these, whose defaults have changed since they were added.
FORMER_DEFAULTS: dict[str, dict[str, Any]] = {
    "finetune_classifier": dict(recipe="gentle"),
    "pretrain_imagegpt": dict(optimizer="adamw"),
    "train_vqvae": dict(
        recipe="pixels",
        light=False,
        optimizer="adam",
        latent_noise=0.0,
        projected=None,
        projected_weight=0.05,
        adversarial_start=0.25,
        discriminator_lr=5e-4,
    ),
}


def read_run_json(folder: Path, name: str = "run.json") -> dict[str, Any]:
    stored = read_json(folder / name)
    if not {"format_version", "script", "options", "data_identity"} <= stored.keys():
        raise UserError(f"{folder} holds another program's run.json: choose another --output-dir")
    if "code_files" in stored:
        return stored

    options = FORMER_DEFAULTS.get(stored["script"], {}) | stored["options"]
    absent: dict[str, Any] = {
        "key": None,
        "launches": [],
        "repeat_of": None,
        "parent": None,
        "defaults": {},
        "model_config": {},
        "sources": {},
        "data_fingerprint": "",
        "script_copy": None,
        "code": Path(stored.get("script_copy") or "").stem.rpartition("-")[2],  # of the script alone
        "history": [{"from_step": 0, "total_steps": stored.get("total_steps")}],
    }
    stored = absent | stored | {"options": options, "request": _request(stored, options)}
    stored["code_files"] = _code_files(folder, stored)
    stored["history"][0].setdefault("precision", stored.get("precision", "fp32"))
    if stored["script"] in NOTEBOOKS:
        stored["script"] = "notebook"
    return stored


def _request(stored: dict[str, Any], options: dict[str, Any]) -> dict[str, Any]:
    # Of all that was typed, only this shaped training in a way that the value does not show.
    typed = ["perceptual_size"] if options.get("perceptual_size", 224) != 224 else []
    request = stored.get("request") or {"directory": os.getcwd(), "values": options, "typed": typed}
    values = options | request["values"]
    values.setdefault("eval_seed", options.get("seed", 42))  # its evaluation followed --seed
    if isinstance(options.get("config"), dict):  # a meta-learner's, which was kept apart from the flags
        values["config"] = stored.get("asked", options).get("config", options["config"])
    return request | {"values": values}


def _code_files(run: Path, stored: dict[str, Any]) -> dict[str, str]:
    """From the run's copy of its code. Before 0.3.0 that was the script alone, and at first there was none."""
    script = run / (stored["script_copy"] or "")
    if not script.is_file():
        return {}
    root = run / "code" / stored["code"]
    files = {f"{stored['script']}.py": script}
    if script.is_relative_to(root):
        files = {path.relative_to(root).as_posix(): path for path in root.rglob("*.py")}

    fingerprints = {}
    for name, path in files.items():
        text = path.read_bytes()
        # 0.3.0 replaced strings that looked like secrets, so such a copy is not the code that ran.
        fingerprints[name] = "redacted" if b"REDACTED" in text else source_fingerprint(text)
    return fingerprints


def read_progress_json(checkpoint: Path) -> dict[str, Any]:
    stored: dict[str, Any] = {"bad_images": {}, "data_folder": None} | read_json(checkpoint / "progress.json")
    progress = stored["progress"]
    if not progress.get("grad_accum"):  # nor does it say whether the micro-batches mattered
        progress["grad_accum"] = read_run_json(checkpoint.parent.parent)["options"]["grad_accum"]
        progress["micro_batches_matter"] = True
    if "built" not in progress:  # its totals count micro-batches, and not steps
        for name, pair in progress["totals"].items():
            progress["totals"][name] = [each / progress["grad_accum"] for each in pair]
    return stored


def record_without_file(model: Path, run: Path | None) -> TrainingRecord:
    """For a model with no training record. Its run knows as much, and a classifier's config a little."""
    if run:
        stored = read_run_json(run)
        return TrainingRecord(
            data_identity=stored["data_identity"],
            preprocessing={"white": stored["options"].get("white_level")},
            flip=stored["options"].get("flip"),
            index_folder=run,
        )
    config = read_json(model / "config.json") if (model / "config.json").exists() else {}
    return TrainingRecord(data_identity=config.get("trained_on", ""))


def remove_indexes_of_models(run: Path) -> None:
    """They would be published with the models. The run keeps its own."""
    for model in ("model", "best", "finished/*/model", "finished/*/best"):
        for path in run.glob(f"{model}/{INDEX_IN_MODEL}"):
            path.unlink()


def has_identity(stored: str, identity: str) -> bool:
    """A script may have added to the identity that it stored. Yet cifar100 is not cifar10 with an addition."""
    addition = ".*" if re.fullmatch("([0-9a-f]{16})+", identity) else r"(\D.*|[0-9a-f]{16})?"
    return bool(re.fullmatch(re.escape(identity) + addition, stored, re.DOTALL))


def output_owners(folder: Path) -> dict[str, list[str]]:
    """From the hidden file that each script kept, with lines of `command:inputs name`. The first form had no lines."""
    owners: dict[str, list[str]] = {}
    for mark in folder.glob(".*-output"):
        script = mark.name[1:].removesuffix("-output")
        lines = [line.partition(" ") for line in mark.read_text().splitlines()]
        named = {name: [script, *owner.partition(":")[::2]] for owner, _, name in lines if name}
        owners |= named or {path.name: [script, "", ""] for path in folder.glob("[!.]*")}
    return owners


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
