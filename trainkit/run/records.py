"""Find the training record of a saved model, wherever that lies."""

import os
from dataclasses import replace
from pathlib import Path

from trainkit.errors import UserError
from trainkit.old_runs.runs import INDEX_IN_MODEL, record_without_file
from trainkit.store.record import RECORD, TRAINING, TrainingRecord, load_record
from trainkit.store.weights import hub_file, is_hub_name, optional_hub_file


def read_record(model: str | Path | None) -> TrainingRecord:
    """Return how a saved model was trained: its classes, its preprocessing and its data's fingerprint.

    Args:
        model: a run, a model folder or a hub id. The record is empty for None, and for a model that others trained.
    """
    if not model:
        return TrainingRecord()
    folder = Path(model).expanduser()
    if is_hub_name(str(model), 2):
        folder = _download_record(str(model)) or folder
    if os.path.exists(folder / "run.json"):
        folder /= "model"
    if not os.path.isdir(folder):
        return TrainingRecord()

    run = run_of(folder)
    if not (folder / RECORD).exists():
        return record_without_file(folder, run)
    return replace(load_record(folder), index_folder=run or folder / TRAINING)


def _download_record(repository: str) -> Path | None:
    """Returns the model's folder in the hub's cache."""
    try:
        folder = hub_file(repository, "config.json").parent
    except UserError:
        return None  # the model's own loader says what is wrong with its name
    for name in (RECORD, INDEX_IN_MODEL):
        optional_hub_file(repository, name)
    return folder


def run_of(model: Path) -> Path | None:
    """The run whose model/ or best/ this is, perhaps under finished/step-N/."""
    model = model.resolve()
    if model.name not in ("model", "best"):
        return None
    run = model.parent
    if run.parent.name == "finished":
        run = run.parent.parent
    return run if (run / "run.json").exists() else None
