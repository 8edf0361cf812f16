"""Metrics stay on the device until a line is logged; then they go to metrics.jsonl and the trackers."""

import json
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from trainkit.errors import UserError, blame, say
from trainkit.run.checks.scores import check_scores
from trainkit.run.state import Run
from trainkit.run.trackers import start_trackers
from trainkit.store.files import replacing
from trainkit.store.pictures import plot_captioned, save_grid
from trainkit.store.weights import unsharded

ANSWERS = "paired_answers"  # among the scores. It goes into answers.json, from which compare_runs.py pairs two runs


def record(run: Run, **means: Tensor) -> None:
    """Note training metrics for the next log line, without waiting for the device.

    Args:
        run: from `claim_run`.
        means: each metric's mean over one micro-batch. Those are equal in size, so the mean of these is exact.
    """
    for name, mean in means.items():
        mean = unsharded(mean)  # such as the norm of sharded gradients
        run.recorded.setdefault(name, {}).setdefault(run.progress.step, []).append(mean.detach())


def collect(run: Run) -> None:
    """Add what all processes have recorded to the totals, and stop if any of it is not finite. Waits for the device."""
    if not run.recorded:
        return
    own_means = []
    for steps in run.recorded.values():
        values = [mean for step in steps.values() for mean in step]
        own_means.append(torch.stack(values).float().mean())
    means = run.accelerator.reduce(torch.stack(own_means), "mean").tolist()
    for (name, steps), mean in zip(run.recorded.items(), means, strict=True):
        if not math.isfinite(mean):
            stop_diverged(run, f"the {name}")
        # By steps, as a resumed run may have another number of micro-batches in each.
        total, count = run.progress.totals.get(name, (0.0, 0))
        run.progress.totals[name] = [total + mean * len(steps), count + len(steps)]
    run.recorded.clear()


def stop_diverged(run: Run, what: str) -> NoReturn:
    raise UserError(
        f"{what} is not finite by step {run.progress.step}; the checkpoints in {run.folder} are from before that. "
        "Start a new run with a lower learning rate, or without fp16"
    )


def plain_numbers(values: Mapping[str, Any]) -> dict[str, Any]:
    """With Python's numbers and lists in place of torch's and NumPy's."""
    return tree_map(lambda value: value.tolist() if hasattr(value, "tolist") else value, dict(values))


def log_evaluation(run: Run, scores: Mapping[str, Any], prefix: str = "val_") -> None:
    """Log an evaluation with this step. That of the last step becomes results.json. Waits for all processes.

    Args:
        run: from `claim_run`.
        scores: the metrics by name, the same on every process.
        prefix: what their names begin with in the logs.
    """
    scores = plain_numbers(scores)
    for name, value in scores.items():
        if isinstance(value, float) and not math.isfinite(value):
            stop_diverged(run, f"the evaluation's {name}")
    check_scores(run, scores)
    run.progress.scores = scores
    run.progress.scored_step = run.progress.step
    curves = [name for name in scores if name not in ("examples", ANSWERS) and not _is_interval(name, scores)]
    run.row |= {prefix + name: scores[name] for name in curves}


def log_picture(run: Run, name: str, images: Tensor, columns: int = 8, labels: Sequence[str] = ()) -> None:
    """Write a grid of images to pictures/ and to TensorBoard. Only the main process writes.

    Args:
        run: from `claim_run`.
        name: what the file's name begins with, before the step.
        images: (images, 3, height, width) uint8.
        columns: images in a row.
        labels: a caption for each image, or none.
    """
    if not run.accelerator.is_main_process:
        return
    from torchvision.utils import make_grid  # slow to import

    path = run.folder / "pictures" / f"{name}-{run.progress.step:07}.png"
    if labels:
        plot_captioned(images, [[label] for label in labels], path, columns)
    else:
        save_grid(images, path, columns)
    for tracker in run.accelerator.trackers:
        if tracker.name == "tensorboard":
            with writing(run.folder / "logs"):
                tracker.writer.add_image(name, make_grid(images.cpu(), nrow=columns), run.progress.step)


def writing(path: Path) -> AbstractContextManager[None]:
    return blame(f"cannot write {path}; make room and run the same command", OSError)


def write_row(run: Run, values: Mapping[str, float]) -> dict[str, Any]:
    """Write this step's line: the means since the last one, `values`, and any evaluation."""
    means = {name: total / count for name, (total, count) in run.progress.totals.items()}
    row = {**means, **plain_numbers(values), **run.row}
    run.progress.totals = {}
    run.row = {}
    if run.accelerator.is_main_process:
        path = run.folder / "metrics.jsonl"
        with writing(path), path.open("a") as file:
            file.write(json.dumps({"step": run.progress.step, **row}) + "\n")
        for tracker in run.accelerator.trackers:
            # Only TensorBoard can forget the steps after a checkpoint. The others have them already.
            if tracker.name == "tensorboard" or run.progress.step > run.tracked_until:
                with writing(run.folder / "logs"):
                    tracker.log(row, step=run.progress.step)
    return row


def _is_interval(name: str, scores: Mapping[str, Any]) -> bool:
    return name.endswith("_interval") and isinstance(scores.get(name), list) and len(scores[name]) == 2


def headline(figures: Mapping[str, Any]) -> str:
    """The numbers to print. A name with a slash is a detail, unless what follows is a split."""
    numbers = {name: value for name, value in figures.items() if isinstance(value, int | float)}
    shown = {name: value for name, value in numbers.items() if name.partition("/")[2] in ("", "train", "test")}
    words = []
    for name, value in shown.items():
        words.append(f"{name} {value:.4g}" if isinstance(value, float) else f"{name} {value}")
        if _is_interval(f"{name}_interval", figures):
            bounds = figures[f"{name}_interval"]
            words[-1] += f" (95%: {bounds[0]:.3g} to {bounds[1]:.3g})"
    return "  ".join(words)


def flush_logs(run: Run) -> None:
    """A resume keeps the lines up to its checkpoint, so they must reach the disk before that does."""
    with (run.folder / "metrics.jsonl").open("a") as file:
        os.fsync(file.fileno())
    for tracker in run.accelerator.trackers:
        if tracker.name == "tensorboard":
            with writing(run.folder / "logs"):
                tracker.writer.flush()


def stream_rows(folder: Path, quiet: bool = False) -> Iterator[tuple[bytes, dict[str, Any]]]:
    """Each line of a run's metrics.jsonl, as text and as read. One that is garbled or cut short is passed over."""
    path = folder / "metrics.jsonl"
    if not path.exists():
        return
    with blame(f"cannot read {path}", OSError), path.open("rb") as file:
        for number, line in enumerate(file, 1):
            row = None
            with suppress(ValueError, RecursionError):
                row = json.loads(line)
            if not line.endswith(b"\n"):
                return  # as a kill leaves it
            if isinstance(row, dict) and isinstance(row.get("step"), int):
                yield line, row
            elif line.strip() and not quiet:
                say(f"warning: line {number:,} of {path} is garbled, and is left out")


def read_rows(folder: Path) -> list[dict[str, Any]]:
    return [row for _, row in stream_rows(folder)]


def start_logs(run: Run, first_step: int) -> None:
    """Start the trackers, forgetting whatever an earlier launch logged from `first_step` on."""
    if not run.accelerator.is_main_process:
        return
    run.tracked_until = max((row["step"] for _, row in stream_rows(run.folder, quiet=True)), default=0)
    start_trackers(run, first_step)
    with replacing(run.folder / "metrics.jsonl") as draft, draft.open("wb") as file:
        file.writelines(line for line, row in stream_rows(run.folder) if row["step"] < first_step)
