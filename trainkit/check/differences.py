"""Whether two runs trained alike, and if not, what differed first."""

import math
from typing import Any

import torch
from torch import Tensor

WEIGHT_TOLERANCE = 0.02  # the distance between two runs' weights, over the distance that they have moved
GRADIENT_TOLERANCE = 2e-3  # relative, at the first step, where both runs have the same weights
LATER_TOLERANCE = 0.05  # the same at later steps, by which rounding has grown
GROWTH = 50  # or this many times the last step's gap: once rounding has tipped a ReLU, the runs part ever faster
VALUE_TOLERANCE = 1e-4  # relative, for batches, inputs, outputs and losses
STAGES = {"batch": "batches", "inputs": "model's inputs", "outputs": "model's outputs", "loss": "losses"}  # in order
Notes = dict[str, Any]  # see probe.py


def _gap(one: Tensor | None, other: Tensor | None) -> float:
    if one is None or other is None or one.shape != other.shape:
        return 0.0 if one is other else math.inf
    return ((one - other).double().norm() / other.double().norm().clamp(min=1e-30)).item()


def first_difference(one: Notes, other: Notes) -> int | None:
    """The first step whose gradients differ. Without batch norm a model may diverge, and later ones do not count."""
    first_loss = None
    tolerance = GRADIENT_TOLERANCE
    for number in sorted(one["steps"].keys() & other["steps"].keys()):
        loss = _mean(other["steps"][number], "loss").abs().sum()
        if "batch norm is off" in other["seen"] and first_loss is not None and not loss < 10 * first_loss + 1:
            return None
        gap = _gap(one["steps"][number].get("gradients"), other["steps"][number].get("gradients"))
        if not gap <= tolerance:
            return number
        tolerance = max(LATER_TOLERANCE, GROWTH * gap)
        first_loss = loss if first_loss is None else first_loss
    moves = [notes["last_weights"] - other["first_weights"] for notes in (one, other)]
    return None if _gap(*moves) <= WEIGHT_TOLERANCE else max(other["steps"], default=0)


def _mean(step: Notes, stage: str) -> Tensor:
    rows = [notes[stage] for notes in step["micro_batches"].values()]
    return torch.tensor([row[: min(map(len, rows))] for row in rows] or [[]], dtype=torch.float64).mean(0)


def first_stage(two: Notes, one: Notes, number: int) -> str:
    """What differs first in a step at which two runs part."""
    ours, theirs = (notes["steps"].get(number, {"micro_batches": {}}) for notes in (two, one))
    for stage, words in STAGES.items():
        means = _mean(ours, stage), _mean(theirs, stage)
        if means[0].shape != means[1].shape or not torch.allclose(*means, rtol=VALUE_TOLERANCE, atol=1e-6):
            return words
    return "gradients" if _gap(ours.get("gradients"), theirs.get("gradients")) > GRADIENT_TOLERANCE else "weights"
