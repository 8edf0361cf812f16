"""The time in which Muon reaches AdamW's final held-out loss, through the real scripts.

    python -m benchmarks.to_loss SCRIPT --steps 600 300 --rates 5e-3 1e-2 2e-2 -- FLAGS

AdamW gets its best learning rate on the first seed, and Muon its defaults. The times are those of the training steps.
"""

import argparse
import json
import statistics
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trainkit.check.jobs import Job

SCRIPTS = Path(__file__).parents[1] / "scripts"
ADAMW = ("--optimizer", "adamw")
NAMES = {
    "pretrain_imagegpt.py": ("--lr", "loss"),
    "train_var.py": ("--tlr", "vL_mean"),
}  # its learning rate, and its loss
SEEDS = (0, 1, 2)


def _nothing() -> None:
    """A job's prelude."""


def train(script: str, steps: int, *flags: Any) -> tuple[float, float]:
    """The held-out loss, and the seconds."""
    with tempfile.TemporaryDirectory() as scratch:
        length = "--max-steps", steps, "--eval-every", steps, "--samples", 0, "--report-to", "none"
        job = Job([SCRIPTS / script, *length, *flags, "--output-dir", scratch], 1, _nothing, cwd=Path.cwd())
        if any(job.finish(24 * 3600).codes):
            sys.exit(job.output)
        results, run = (json.loads(Path(scratch, name).read_text()) for name in ("results.json", "run.json"))
    return results[NAMES[script][1]], steps * run["options"]["batch_size"] / results["images_per_second"]


def rows() -> Iterator[str]:
    """For `make bench`, on the built-in digits and one seed. Muon gets the shortest of three lengths that is enough."""
    for script, name in zip(NAMES, ("ImageGPT", "VAR"), strict=True):
        flags = "--smoke", "--batch-size", 16
        goal, theirs = min(train(script, 180, *flags, *ADAMW, NAMES[script][0], rate) for rate in (3e-3, 1e-2, 3e-2))
        cells = "never | "
        for steps in (90, 120, 180):
            loss, ours = train(script, steps, *flags, "--optimizer", "muon")
            if loss <= goal:
                cells = f"{ours:.1f} s | {theirs / ours:.2f}x"
                break
        work = f"{name} with Muon, to a loss of {goal:.3f} on the digits"
        yield f"| {work} | ablation: AdamW, the best of three learning rates | {theirs:.1f} s | {cells} | | | |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("script", choices=NAMES)
    parser.add_argument("--steps", type=int, nargs=2, required=True, help="AdamW's and Muon's")
    parser.add_argument("--rates", type=float, nargs="+", required=True, help="AdamW's")
    parser.add_argument("flags", nargs="*", help="for the script")
    asked = parser.parse_intermixed_args()
    script, (adamw_steps, muon_steps) = asked.script, asked.steps

    def with_adamw(rate: float, seed: int) -> tuple[float, float]:
        return train(script, adamw_steps, *asked.flags, *ADAMW, NAMES[script][0], rate, "--seed", seed)

    trials = {rate: with_adamw(rate, SEEDS[0]) for rate in asked.rates}
    print("AdamW by learning rate:", {rate: round(loss, 4) for rate, (loss, _) in trials.items()}, flush=True)
    best = min(trials, key=lambda rate: trials[rate][0])
    runs: dict[str, list[tuple[float, float]]] = {"AdamW": [], "Muon": []}
    for seed in SEEDS:  # in turns, so that whatever else the machine does slows both alike
        runs["AdamW"].append(trials[best] if seed == SEEDS[0] else with_adamw(best, seed))
        runs["Muon"].append(train(script, muon_steps, *asked.flags, "--optimizer", "muon", "--seed", seed))
    for name, pairs in runs.items():
        losses, seconds = zip(*pairs, strict=True)
        print(
            f"{name}: {statistics.mean(losses):.4f} ± {statistics.stdev(losses):.4f}, {statistics.mean(seconds):.1f} s"
        )


if __name__ == "__main__":
    main()
