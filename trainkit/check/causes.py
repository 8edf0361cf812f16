"""Whether two runs trained alike, and if not, what differed first and what the evidence says of its cause."""

import math
from typing import Any

import torch
from torch import Tensor

WEIGHT_TOLERANCE = 0.02  # the distance between two runs' weights, over the distance that they have moved
GRADIENT_TOLERANCE = 2e-3  # relative, at the first step, where both runs have the same weights
LATER_TOLERANCE = 0.05  # the same at later steps, by which rounding has grown
VALUE_TOLERANCE = 1e-4  # relative, for batches, inputs, outputs and losses
STAGES = ("batch", "inputs", "outputs", "loss")  # of a micro-batch, in order
Notes = dict[str, Any]  # see probe.py


def _gap(one: Tensor | None, other: Tensor | None) -> float:
    if one is None or other is None or one.shape != other.shape:
        return 0.0 if one is other else math.inf
    return ((one - other).double().norm() / other.double().norm().clamp(min=1e-30)).item()


def weight_gap(one: Notes, other: Notes) -> float:
    return _gap(one["last_weights"] - other["first_weights"], other["last_weights"] - other["first_weights"])


def first_difference(one: Notes, other: Notes) -> int | None:
    """The first step whose gradients differ. Without batch norm a model may diverge, and later ones do not count."""
    first_loss = None
    for number in sorted(one["steps"].keys() & other["steps"].keys()):
        loss = _mean(other["steps"][number], "loss").abs().sum()
        if "batch norm is off" in other["seen"] and first_loss is not None and not loss < 10 * first_loss + 1:
            return None
        gap = _gap(one["steps"][number].get("gradients"), other["steps"][number].get("gradients"))
        if not gap <= (GRADIENT_TOLERANCE if first_loss is None else LATER_TOLERANCE):
            return number
        first_loss = loss if first_loss is None else first_loss
    return None if weight_gap(one, other) <= WEIGHT_TOLERANCE else max(other["steps"], default=0)


def _mean(step: Notes, stage: str) -> Tensor:
    rows = [notes[stage] for notes in step["micro_batches"].values()]
    return torch.tensor([row[: min(map(len, rows))] for row in rows] or [[]], dtype=torch.float64).mean(0)


def _differs(one: Tensor, other: Tensor) -> bool:
    return one.shape != other.shape or not torch.allclose(one, other, rtol=VALUE_TOLERANCE, atol=1e-6)


def first_stage(two: Notes, one: Notes, number: int) -> str | None:
    ours, theirs = two["steps"].get(number), one["steps"].get(number)
    if not ours or not theirs:
        return None
    return next((stage for stage in STAGES if _differs(_mean(ours, stage), _mean(theirs, stage))), None)


def draws_differ(two: Notes, accumulated: Notes) -> bool:
    """Whether the same micro-batch got other random numbers from torch on another process."""
    for number in two["steps"].keys() & accumulated["steps"].keys():
        theirs = accumulated["steps"][number]["micro_batches"]
        for place, ours in two["steps"][number]["micro_batches"].items():
            if place in theirs and _differs(torch.tensor(ours["draws"]), torch.tensor(theirs[place]["draws"])):
                return True
    return False


def unsynchronised(two: Notes) -> str | None:
    """Why the two processes step with different gradients, if they do."""
    gaps = [_gap(step.get("gradients"), step.get("other_gradients")) for step in two["steps"].values()]
    if max(gaps, default=0) < 1e-6:
        return None
    if "calls the prepared model" not in two["seen"]:
        return (
            "the processes' gradients are never averaged, since the forward pass goes through the unwrapped model: "
            "call the one that accelerator.prepare returned"
        )
    return (
        "the processes step with different gradients, so some are computed outside the prepared model's backward pass"
    )


def _factors(two: Notes, one: Notes) -> list[float] | None:
    """By how much each micro-batch's loss pulls harder on the model's outputs, if that is all the difference."""

    def pulls(step: Notes) -> list[Tensor]:
        return [notes.get("pulls", torch.zeros(0)) for _, notes in sorted(step["micro_batches"].items())]

    ours, theirs = pulls(two), torch.cat(pulls(one))
    if sum(map(len, ours)) != len(theirs) or not len(theirs):
        return None
    pairs = list(zip(ours, theirs.split(list(map(len, ours))), strict=True))
    factors = [(part.norm() / whole.norm().clamp(min=1e-30)).item() for part, whole in pairs]
    fits = all(_gap(part, factor * whole) < 1e-3 for (part, whole), factor in zip(pairs, factors, strict=True))
    return factors if fits else None


def cause_of(two: Notes, one: Notes, number: int) -> str:
    """Why 2 processes and 1 part at that step. It names a cause only where the notes show one."""
    stage = first_stage(two, one, number)
    if stage == "batch":
        return "the batches differ: an example must depend only on its index and on the global generators"
    if stage == "inputs":
        return "the batches agree, and the model's inputs differ: what comes between them depends on the process"
    if stage == "outputs":
        return "the model's inputs agree, and its outputs differ: a layer mixes examples, or has its own state"

    factors = _factors(two["steps"][number], one["steps"][number]) if number in two["steps"] else None
    if factors and max(factors) > 1.001 * min(factors):
        return (
            "the model's outputs agree, and each micro-batch's loss is scaled by a factor of its own, as when it is "
            "divided by a local count: divide its sum by tk.mean_count"
        )
    if stage == "loss" and factors:
        return "the model's outputs agree, and the loss grows with the micro-batch: make it a mean, not a sum"
    if "gathers" in two["seen"] and "exchanges in backward" not in two["seen"] and stage is None:
        return "the losses agree, but not the gradients: a gather carries none, so use tk.gather_with_gradients"
    if stage == "loss":
        return "the model's outputs agree, and the losses differ"
    if (
        number in two["steps"]
        and _gap(two["steps"][number].get("gradients"), one["steps"][number].get("gradients")) > LATER_TOLERANCE
    ):
        return "the batches and the losses agree, and the gradients differ"
    return "the batches and the losses agree, and the updates differ"
