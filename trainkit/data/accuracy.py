"""An accuracy with its 95% interval, which respects groups, and without the evaluation images that have leaked."""

import hashlib
import math
from typing import Any

import numpy as np
from torch import Tensor

from trainkit.data.sets import ImageSet
from trainkit.errors import UserError
from trainkit.run.metrics import ANSWERS


def interval(correct: np.ndarray, groups: np.ndarray | None = None, weights: np.ndarray | None = None) -> list[float]:
    """Wilson's, for the number of independent examples that would give a mean of the same variance."""
    from scipy.special import ndtri, stdtrit  # slow to import

    weights = np.ones(len(correct)) if weights is None else weights
    weights = weights / weights.sum()
    members = np.arange(len(correct)) if groups is None else np.unique(groups, return_inverse=True)[1]
    mean = float(np.average(correct, weights=weights))
    variance = np.square(np.bincount(members, weights * (correct - mean))).sum()
    is_grouped = members.max() + 1 < len(members)
    if is_grouped:
        variance *= 1 + 1 / max(1, members.max())  # few groups understate it
    count = 1 / np.square(np.bincount(members, weights)).sum()  # as if each group's images were all alike
    if 0 < mean < 1 and variance > 1e-12:
        count = min(mean * (1 - mean) / variance, 1 / np.square(weights).sum())

    width = (stdtrit(max(1, members.max()), 0.975) if is_grouped else ndtri(0.975)) ** 2 / count
    centre = (mean + width / 2) / (1 + width)
    half = math.sqrt(width * (mean * (1 - mean) + width / 4)) / (1 + width)
    return [max(0.0, float(centre - half)), min(1.0, float(centre + half))]


def groups_of(images: ImageSet, positions: Tensor) -> np.ndarray | None:
    return None if images.groups is None else images.groups[images.rows[positions.cpu().numpy()]]


def unseen_among(images: ImageSet, positions: Tensor) -> np.ndarray:
    """False for each that the model has seen, itself or through a copy or its group."""
    rows = images.rows[positions.cpu().numpy()]
    return np.ones(len(rows), bool) if images.leaked is None else ~images.leaked[rows]


def accuracy_scores(correct: Tensor, positions: Tensor, images: ImageSet) -> dict[str, Any]:
    """Return the accuracy on the unseen images with its 95% interval, as scores for `log_evaluation` or `finish_job`.

    Args:
        correct: whether each image was classified correctly.
        positions: the gathered batches' `indices`, in the same order.
        images: the split that was evaluated.
    """
    if len(positions.unique()) < len(positions):
        raise UserError(
            "some images were scored twice, as the repeats that fill the last batch were kept. Inside the loop over "
            "the batches, write:\n  correct, positions = accelerator.gather_for_metrics((correct, batch.indices))"
        )
    whole = correct.cpu().numpy().astype(bool)
    unseen = unseen_among(images, positions)
    right = whole[unseen]
    positions = positions.cpu()[unseen]
    rows = images.rows[positions.numpy()]
    groups = groups_of(images, positions)
    scores: dict[str, Any] = {"accuracy": float(right.mean()), "accuracy_interval": interval(right, groups)}
    if not unseen.all():
        scores |= {"accuracy_with_copies": float(whole.mean()), "copies": int((~unseen).sum())}
    scores[ANSWERS] = {
        "images": hashlib.sha256(rows.tobytes()).hexdigest()[:16],
        "correct": "".join(np.where(right, "1", "0")),
        "groups": None if groups is None else groups.tolist(),
    }
    return scores | {"examples": len(right)}
