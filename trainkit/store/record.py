"""What a model folder says about its training. The folder may be published, so nothing here is of a single image."""

import re
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from trainkit.store.files import FORMAT_VERSION, digest, read_json, write_json

TRAINING = "training"  # the folder inside a model's that holds the record
RECORD = f"{TRAINING}/record.json"
INDEX = "roster.safetensors"  # the index of a run's images, which stays in the run folder


@dataclass(frozen=True)
class TrainingRecord:
    """All fields are empty for a model that others trained."""

    data_fingerprint: str = ""
    data_identity: str = ""  # a published dataset's name, or the fingerprint that the run began with
    classes: tuple[str, ...] = ()
    preprocessing: dict[str, Any] = field(default_factory=dict)  # the fields of Framing
    flip: bool | None = None  # whether training mirrored the images, if that is known
    images_fingerprint: str = ""  # of the dataset, before any part of it was held out
    scored_fingerprint: str = ""  # of which of those images the run scored
    index_folder: Path | None = None  # where the index of the trained images lies, such as the run. It is not saved

    @property
    def white_level(self) -> int | None:
        return self.preprocessing.get("white")

    @property
    def bands(self) -> str | None:
        return self.preprocessing.get("bands")


def save_record(record: TrainingRecord, model_folder: Path) -> None:
    stored = asdict(record)
    del stored["index_folder"]
    # A script with its own Dataset may give any text as its fingerprint, such as a path.
    for name in ("data_fingerprint", "data_identity"):
        if not re.fullmatch(r"\w*", stored[name]):
            stored[name] = digest(stored[name])
    write_json(model_folder / RECORD, {"format_version": FORMAT_VERSION, **stored})


def load_record(model_folder: Path) -> TrainingRecord:
    stored = read_json(model_folder / RECORD)
    del stored["format_version"]
    stored["classes"] = tuple(stored["classes"])
    return TrainingRecord(**stored)
