"""The maths of VAR's training recipe: schedules, progressive stages and metrics. Steps count from 0 here."""

import math
import re
from bisect import bisect_left
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

__all__ = ["Schedule", "code_usage", "image_metrics", "objective", "parameter_groups", "token_losses"]

UNDECAYED = ("pos_start", "pos_1LC", "lvl_embed", "ada_gss", "scale_mul_1H11")  # as are all one-dimensional tensors
PLATEAUS = {"lin": 0.15, "lin0": 0.05, "lin00": 0.0}  # the share of the run after warm-up that stays at the peak


@dataclass(frozen=True)
class Schedule:
    steps: int
    warmup: float  # in steps, unrounded
    kind: str = "lin0"
    first: float = 0.005  # the learning rate's first and last ratio to its peak
    last: float = 0.01
    progressive: float = 0.0  # the share of the run before all scales are trained
    first_stage: int = 4
    ramp: float = 1.0  # steps over which a new scale's loss is faded in

    def __post_init__(self) -> None:
        numbered = re.fullmatch(r"(?:lin|hold)((\d+\.?\d*|\.\d+)(e-\d+)?)", self.kind)
        if not (self.kind in (*PLATEAUS, "cos", "exp") or (numbered and float(numbered[1]) <= 1)):
            raise ValueError(f"{self.kind} is not cos, exp, lin, lin0, lin00, or lin or hold with a number up to 1")

    def rate_ratio(self, step: int) -> float:
        """The learning rate, as a share of its peak."""
        warmup = round(self.warmup)
        end = self.last
        if step < warmup:
            return self.first + (1 - self.first) * step / warmup
        done = (step - warmup) / max(1, self.steps - 1 - warmup)
        if self.kind == "cos":
            return end + (1 - end) * (1 + math.cos(math.pi * done)) / 2
        if self.kind == "exp":
            return end ** (max(0, done - 0.15) / 0.85)

        # The other kinds are two straight lines, which meet at a knee.
        knee, at_knee = self._knee()
        if done < knee:
            return 1 + (at_knee - 1) * done / knee
        if knee == 1:
            return end
        return end + (at_knee - end) * (1 - done) / (1 - knee)

    def _knee(self) -> tuple[float, float]:
        """Its place as a share of the run after warm-up, and the ratio there."""
        if self.kind in PLATEAUS:
            return PLATEAUS[self.kind], 1
        if self.kind.startswith("hold"):
            return float(self.kind.removeprefix("hold")), 1
        knee = float(self.kind.removeprefix("lin"))
        return knee, 1 - knee * (1 - self.last) / 2  # half as steep as one straight line

    def weight_decay(self, step: int, first: float, last: float) -> float:
        """A cosine from `first` to `last`."""
        return last + (first - last) * (1 + math.cos(math.pi * step / max(1, self.steps - 1))) / 2

    def stage(self, step: int, scales: int) -> int:
        """The finest scale that this step trains."""
        end = self.progressive * self.steps
        if not self.progressive or (step > self.warmup and step >= end):
            return scales - 1
        if step <= self.warmup:
            return self.first_stage
        later_scales = scales - 1 - self.first_stage
        return self.first_stage + round(later_scales * (step - self.warmup) / (end - self.warmup))

    def newest_weight(self, step: int, scales: int) -> float:
        """The factor on the loss of that scale. Found by bisection, so that a resumed run needs no counter."""
        stage = self.stage(step, scales)
        if not self.first_stage < stage < scales - 1:
            return 1.0
        began = bisect_left(range(step), stage, key=lambda earlier: self.stage(earlier, scales))
        return min(1.0, max(0.01, (step - began + 1) / self.ramp))


def parameter_groups(model: nn.Module, muon: bool = False) -> list[dict]:
    """The undecayed parameters, then the decayed, and with `muon` the blocks' matrices apart from those."""
    undecayed: dict = {"name": "undecayed", "params": [], "weight_decay": 0.0}
    decayed: dict = {"name": "decayed", "params": []}
    matrices: dict = {"name": "matrices", "params": [], "orthogonal": True}
    for name, parameter in model.named_parameters():
        if muon and parameter.ndim == 2 and (".attn." in name or ".ffn." in name):
            matrices["params"].append(parameter)
        elif parameter.ndim > 1 and not any(part in name for part in UNDECAYED):
            decayed["params"].append(parameter)
        else:
            undecayed["params"].append(parameter)
    return [undecayed, decayed, matrices] if muon else [undecayed, decayed]


def token_losses(logits: Tensor, tokens: Tensor, smoothing: float = 0.0) -> tuple[Tensor, Tensor]:
    """(b, l, v) and (b, l) -> each token's cross-entropy, plain and with label smoothing."""
    log_probabilities = logits.log_softmax(-1)
    plain = F.nll_loss(log_probabilities.flatten(0, 1), tokens.flatten(), reduction="none").view_as(tokens)
    if not smoothing:
        return plain, plain
    return plain, plain.lerp(-log_probabilities.mean(-1), smoothing)


def objective(losses: Tensor, lengths: list[int], stage: int, newest_weight: float) -> Tensor:
    """Each token of the scales up to `stage` weighs 1 / all tokens, so the value jumps when a scale is added."""
    older, newest = losses.mean(0).split([sum(lengths[:stage]), lengths[stage]])
    return (older.sum() + newest_weight * newest.sum()) / sum(lengths)


@torch.no_grad()
def image_metrics(losses: Tensor, correct: Tensor, lengths: list[int]) -> dict[str, Tensor]:
    """Each image's loss and percent correct: over all its tokens, by scale, and as "tail" over the last scale."""
    # Progressive training has only the first scales.
    trained = [length for scale, length in enumerate(lengths) if sum(lengths[:scale]) < losses.shape[1]]
    figures = {}
    for name, values in {"L": losses, "acc": 100.0 * correct}.items():
        scales = values.split(trained, 1)
        figures[f"{name}_mean"] = values.mean(1)
        figures |= {f"{name}/scale_{index}": scale.mean(1) for index, scale in enumerate(scales)}
        if len(scales) == len(lengths):
            figures[f"{name}_tail"] = scales[-1].mean(1)
    return figures


def code_usage(counts: Tensor) -> float:
    """The percentage of codes that are used over a thousandth as often as even use would have it."""
    return 100 * (counts > 0.001 * counts.sum() / len(counts)).sum().item() / len(counts)
