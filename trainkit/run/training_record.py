"""The one record of how a model was trained. It lies with the weights, for everything that scores or predicts."""

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError

from trainkit.data.index import INDEX, DataRequest, read_index
from trainkit.data.sets import ImageData, ImageSet
from trainkit.errors import UserError, blame, say
from trainkit.old_runs import record_fields, stored_index, with_marks
from trainkit.store.record import RECORD, TRAINING, TrainingRecord, load_record
from trainkit.store.weights import hub_file, is_hub_name


def record_of(data: ImageData | str, flip: bool | None) -> TrainingRecord:
    if isinstance(data, str):
        return TrainingRecord(data, data, flip=flip)
    return TrainingRecord(
        data_fingerprint=data.fingerprint,
        data_identity=data.identity,
        classes=data.classes,
        preprocessing=data.train.framing._asdict(),
        flip=flip,
        images_fingerprint=data.index.images_fingerprint,
        scored_fingerprint=data.index.scored_fingerprint,
    )


def run_of(model: Path) -> Path | None:
    """The run whose model/ or best/ this is, perhaps under finished/step-N/."""
    model = model.resolve()
    folder = model.parent.parent.parent if model.parent.parent.name == "finished" else model.parent
    return folder if model.name in ("model", "best") and (folder / "run.json").exists() else None


def read_record(model: str | Path | None) -> TrainingRecord:
    """Of a run, a model folder or a hub id. It is empty for what others trained."""
    folder = Path(model or "").expanduser()
    if is_hub_name(str(model), 2):
        with suppress(UserError):  # the model's own loader says what is wrong with its name
            folder = hub_file(str(model), "config.json").parent
        for name in ("record.json", INDEX) if os.path.isdir(folder) else ():
            with blame(f"cannot fetch the record of {model}", Exception), suppress(EntryNotFoundError):
                hf_hub_download(str(model), f"{TRAINING}/{name}")
    if os.path.exists(folder / "run.json"):
        folder /= "model"
    if not model or not os.path.isdir(folder):
        return TrainingRecord()
    run = run_of(folder)
    if (folder / RECORD).exists():
        return replace(load_record(folder), manifest=run or folder / TRAINING)  # 0.3.0 kept an index there
    return TrainingRecord(**record_fields(folder, run))


def knowing(request: DataRequest, model: str | Path) -> DataRequest:
    """`request` with the Index of a saved model, which knows what that has seen. For the main process."""
    record = read_record(model)
    run = record.manifest if record.manifest and (record.manifest / "run.json").exists() else None
    if record.manifest and not run:
        return replace(request, index=read_index(record.manifest), model=str(model), record=record)
    index = stored_index(record.manifest, record.data_identity, request)
    if run and not request.is_own and (index is None or index.marks is None):
        index = with_marks(run) or index
    return replace(request, index=index, model=str(model), record=record)


def unseen_images(data: ImageData) -> ImageSet:
    """The evaluation split, or all of a dataset that has none, without any image that the model has seen."""
    images = data.train.joined(data.val) if data.held_out else data.val
    if data.trained is None:
        say("warning: the model has no record of its training images, so none can be left out of this score")
    elif data.trained[images.rows].any():
        fresh = np.flatnonzero(~data.trained[images.rows])
        say(f"note: {len(images) - len(fresh):,} images are left out, as the model has seen them or their groups")
        images = images.subset(torch.from_numpy(fresh))
    if not len(images):
        raise UserError("--data has no image left to score: give images that the model was not trained on")
    return images
