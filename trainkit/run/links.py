"""The link from a later job to the model that it used, by which compare_runs.py finds the row of a score."""

import hashlib
from dataclasses import fields
from datetime import datetime
from pathlib import Path
from typing import Any

from accelerate import Accelerator

from trainkit.launch.job import real_precision
from trainkit.launch.options import (
    DataOptions,
    LaunchOptions,
    RunOptions,
    TrainOptions,
    class_options,
    training_names,
    was_typed,
)
from trainkit.old_runs.runs import read_run_json
from trainkit.run.records import run_of
from trainkit.store.files import digest, read_json

# The fingerprint of the `weights`, the `run` that holds them, and the `settings` on which the job's results depend.
Link = dict[str, Any]
NO_SETTINGS = ("seed", "model", "init_from", "samples", "data", "eval_only", "mixed_precision")  # or known otherwise
ALL_SAMPLES = (".", "samples", "samples.npz", "samples.npy")  # within the folder of the job that wrote them


def weights_fingerprint(model: Path) -> str:
    """Of the files in a model folder, with any tokenizer's, so that no model has to be built."""
    hashes = []
    for path in sorted(model.rglob("model*.safetensors")):
        with path.open("rb") as file:
            hashes.append(hashlib.file_digest(file, "sha256").hexdigest())
    return digest(hashes) if hashes else ""


def weights_of_run(run: Path, results: dict[str, Any]) -> dict[str, str]:
    """The fingerprints of a finished run's `model` and `best`, which its results hold from 0.4.0 on."""
    stored = results.get("settings", {}).get("fingerprints", {})
    return {name: stored.get(f"{name}_weights") or weights_fingerprint(run / name) for name in ("model", "best")}


def link_to_model(
    accelerator: Accelerator, options: LaunchOptions, model: str | Path | None, **settings: Any
) -> Link | None:
    """Return the `link` for `finish_job`, by which the job's scores join the run that trained its model.

    Call it when the model is loaded, as a trainer may replace its best/ at any time.

    Args:
        accelerator: the job's. Only the main process gets a link.
        options: the job's. Scores of jobs that differ in them are never averaged together.
        model: a run or a model folder. For anything else, such as a hub id, there is no link.
        settings: values that replace those of the options.
    """
    if not (model and accelerator.is_main_process):
        return None
    folder = Path(model).expanduser()
    if (folder / "run.json").exists():
        folder /= "model"
    if not (folder / "config.json").exists():
        return None
    run = run_of(folder)
    own = _settings_of(options, read_run_json(run)["options"] if run else {}) | settings
    own["mixed_precision"] = real_precision(accelerator)
    if folder.name == "best":
        own["weights"] = "best"
    return {"weights": weights_fingerprint(folder), "run": str(run or ""), "settings": own}


def link_through_samples(samples: str | None, options: LaunchOptions, /, **settings: Any) -> Link | None:
    """The same for a job that scores samples. They belong to the job in whose folder they lie."""
    if not samples:
        return None
    path = Path(samples).expanduser().resolve()
    folder = next((place for place in (path, *path.parents[:2]) if (place / "results.json").is_file()), None)
    if folder is None:
        return None
    results = read_json(folder / "results.json")
    link = results.get("settings", {}).get("link")
    if (folder / "run.json").exists() and _is_of_last_launch(path, folder):
        link = {"weights": weights_of_run(folder, results)["model"], "run": str(folder), "settings": {}}
    if link is None:
        return None
    part = str(path.relative_to(folder))
    if part not in ALL_SAMPLES:
        settings["part"] = part
    return link | {"settings": link["settings"] | _settings_of(options, {}) | settings}


def _is_of_last_launch(samples: Path, run: Path) -> bool:
    """Those from before a run was extended are of other weights."""
    launches = read_json(run / "run.json").get("launches", [])
    return bool(launches) and samples.stat().st_mtime >= datetime.fromisoformat(launches[-1]["time"]).timestamp()


def _settings_of(options: LaunchOptions, trained_with: dict[str, Any]) -> dict[str, Any]:
    names = training_names(options)
    if isinstance(options, RunOptions):
        # Most of a trainer's options describe the model. Its own free ones, such as --tta, may change a score.
        changed = {
            name for name in names if was_typed(options, name) and getattr(options, name) != trained_with.get(name)
        }
        own_free = {spec.name for spec in fields(options)} - names - TrainOptions.__dataclass_fields__.keys()
        of_training = RunOptions.__dataclass_fields__.keys() - DataOptions.__dataclass_fields__.keys()
        names = (changed - of_training) | (own_free - {"val_batch_size"})
    names -= {*NO_SETTINGS, *class_options(options)}
    return {name: getattr(options, name) for name in sorted(names)}
