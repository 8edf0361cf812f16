"""Which images of a dataset a saved model has been trained on, so that no score counts them.

A run folder has an index of its images, and so can tell for any dataset. A model folder alone has only fingerprints of
the whole dataset: it can tell for that dataset, and for any other the user has to vouch with --unseen-data.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from trainkit.data.copies import find_seen
from trainkit.data.images import Items
from trainkit.data.index import DataRequest, Index, has_same_images, trained_on
from trainkit.errors import UserError
from trainkit.store.fingerprints import is_same_data
from trainkit.store.record import TrainingRecord

UNLABELLED = ""  # stands for the classes of a dataset that has none


class Seen(NamedTuple):
    images: np.ndarray | None = None  # true for each image of the dataset that was seen; None if that is unknown
    marks: np.ndarray | None = None  # of all that was seen, in any dataset
    unrecorded_classes: tuple[str, ...] = ()  # those of seen images that are not among the marks


def seen_by_model(request: DataRequest, index: Index, splits: list[Items], *, exactly: bool, tuning: bool) -> Seen:
    """What the request's model, and the models that it started from, have seen of a dataset.

    Args:
        request: it has the model's record, and its run's index if there is one.
        index: the dataset, held out as it would be for a new model.
        splits: its images.
        exactly: count only the same pixels as seen, and not an image that was resized or saved again.
        tuning: the model will be trained on the dataset, and not only scored.
    """
    record = request.record
    kept = request.index
    if not (kept or record.data_identity):  # there is no model, or others trained it
        return Seen()
    model_classes = record.classes or (UNLABELLED,)

    if kept and has_same_images(kept, index, splits):
        return Seen(kept.trained | kept.leaked, kept.seen, kept.unrecorded_classes)
    if kept and kept.seen is not None and index.marks is not None:
        if _shares_a_class(index, kept.unrecorded_classes):
            _ask_to_vouch(request, "started from a model that had no record of its training images")
        return Seen(find_seen(index.marks, kept.seen, exactly), kept.seen, kept.unrecorded_classes)
    if not kept and _is_its_own_data(record, index):
        return _seen_of_its_own_data(request, index)

    # Under other classes a model gets a new head, so the labels that it was trained on cannot help it.
    is_other_task = tuning and record.data_fingerprint and not _shares_a_class(index, model_classes)
    if not is_other_task:
        _ask_to_vouch(request, "has no record of its training images")
    images = np.zeros(len(index.labels), bool)
    if kept:  # the index of an earlier release knows files by their bytes alone
        images = np.concatenate([trained_on(kept, items, range(len(items))) for items in splits])
    return Seen(images, unrecorded_classes=model_classes)


def _is_its_own_data(record: TrainingRecord, index: Index) -> bool:
    has_same_split = is_same_data(record.data_fingerprint, index.fingerprint)
    return has_same_split or is_same_data(record.images_fingerprint, index.images_fingerprint)


def _seen_of_its_own_data(request: DataRequest, index: Index) -> Seen:
    if request.record.scored_fingerprint not in ("", index.scored_fingerprint):  # 0.3.0 stored none
        raise UserError(
            f"{request.model} was trained on these images, and its run held out others than this job would.\n"
            "Give the run folder in place of the model, or the --group-column that the run had."
        )
    assert index.marks is not None
    images = index.trained | index.leaked
    return Seen(images, index.marks[images])


def _shares_a_class(index: Index, classes: tuple[str, ...]) -> bool:
    return not set(classes).isdisjoint(index.classes or (UNLABELLED,))


def _ask_to_vouch(request: DataRequest, reason: str) -> None:
    if request.unseen_data:
        return
    raise UserError(
        f"{request.model} {reason}, and {request.data} is not known to be the dataset that it was trained on.\n"
        "If the model has seen none of these images, add --unseen-data. Otherwise give its run folder, which has the "
        "record, or its own dataset with the flags that read it in training."
    )


def with_parent(index: Index, seen: Seen, keeps_its_split: bool) -> Index:
    """The index of a run that starts from a model, with what that model has seen."""
    seen_before = None if keeps_its_split else seen.images
    return replace(index, inherited=seen.marks, seen_before=seen_before, unrecorded_classes=seen.unrecorded_classes)
