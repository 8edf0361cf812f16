"""Images that cannot be read: which to use instead, a tally of them, and when they are too many."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from trainkit.errors import UserError, say, say_once
from trainkit.launch.options import DataOptions, LaunchOptions

ALWAYS_ALLOWED = 3  # so that one file does not stop a run on a small dataset
NAMED = 20  # at most; a checkpoint's progress.json lists them all
Faults = dict[str, str]  # each image's name, and why it cannot be read


class TooManyBad(UserError):
    """Raised on every process together."""


@dataclass
class Tally:
    """The bad images of a dataset or of a run. It is the same on every process."""

    training: Faults = field(default_factory=dict)
    evaluation: Faults = field(default_factory=dict)

    def __or__(self, other: "Tally") -> "Tally":
        return Tally(self.training | other.training, self.evaluation | other.evaluation)

    def reporting(self, faults: Mapping[str, str], training: bool) -> "Tally":
        """This tally with `faults` added. Each image that is new to it is named."""
        known = self.training if training else self.evaluation
        remedy = "another replaces it" if training else "it is left out"
        new = [name for name in faults if name not in known]
        for name in new[: max(0, NAMED - len(known))]:
            say(f"warning: cannot read the image {name} ({faults[name]}), so {remedy}")
        if new and len(known) + len(new) > NAMED:
            say_once("warning: further images cannot be read; results.json counts them")
        if training:
            return self | Tally(training=dict(faults))
        return self | Tally(evaluation=dict(faults))

    def counts(self) -> dict[str, int]:
        """For results.json. Empty if there were none."""
        total = len(self.training) + len(self.evaluation)
        if not total:
            return {}
        return {"bad_images": total, "bad_evaluation_images": len(self.evaluation)}


def stand_ins(index: int, length: int) -> Iterator[int]:
    """The positions to try in turn for an example: its own, the next, which is mostly of its class, then far ones."""
    return ((index + attempt**3) % length for attempt in range(min(length, 100) + 1))


def with_stand_ins(is_bad: np.ndarray) -> np.ndarray:
    """Each position, or for a bad one the first of its substitutes that is not."""
    positions = np.arange(len(is_bad))
    for index in np.flatnonzero(is_bad).tolist():
        candidates = (each for each in stand_ins(index, len(is_bad)) if not is_bad[each])
        positions[index] = next(candidates, is_bad.argmin())
    return positions


def allowed_share(options: LaunchOptions) -> float:
    return getattr(options, "max_bad_share", DataOptions.max_bad_share)


def too_many(faults: Mapping[str, str], examples: int, share: float, what: str = "images cannot be read") -> str | None:
    """Why the job has to stop, if it has."""
    allowed = min(examples - 1, max(ALWAYS_ALLOWED, share * examples))
    if not faults or len(faults) <= allowed:
        return None
    name, reason = next(iter(faults.items()))
    fix = "restore or fix them"
    if len(faults) < examples:
        fix += f", or raise --max-bad-share from {share:g}"
    return f"{len(faults):,} of {examples:,} {what}, such as {name} ({reason}): {fix}"


def replace_bad(is_bad: np.ndarray, faults: Faults, share: float, training: bool) -> tuple[np.ndarray, Tally]:
    """The positions to use. In training a bad image has the substitute that it would have when read from disk."""
    if reason := too_many(faults, len(is_bad), share):
        raise TooManyBad(reason)
    positions = with_stand_ins(is_bad) if training else np.flatnonzero(~is_bad)
    return positions, Tally().reporting(faults, training)
