"""Images with several labels each. The data's classes are combinations, and the model has a logit for each label."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from torch import Tensor, nn

from trainkit.data.sets import Batch, ImageData, ImageSet
from trainkit.data.sources.label_kinds import as_class, has_several, labels_in
from trainkit.errors import UserError, say
from trainkit.run.accuracy import accuracy_scores
from trainkit.tasks.classification import names_of, write_csv


def label_names(data: ImageData) -> tuple[str, ...]:
    """Empty if each image has one class."""
    if not has_several(data.classes):
        return ()
    return tuple(sorted({label for name in data.classes for label in labels_in(name)}))


def label_matrix(data: ImageData, names: Sequence[str]) -> Tensor:
    """(classes, labels): 1 where a combination has the label."""
    combinations = [set(labels_in(name)) for name in data.classes]
    if not combinations:
        raise UserError("--data has no labels to score against: give it a table of them, or use --predict")
    if unknown := sorted(set().union(*combinations) - set(names)):
        raise UserError(f"--data has the label {unknown[0]!r}, which the model does not: give the data it knows")
    return torch.tensor([[float(name in labels) for name in names] for labels in combinations])


@torch.no_grad()
def label_logits(accelerator: Accelerator, model: nn.Module, batches: Iterable[Batch]) -> list[Tensor]:
    """The images' positions and their logits, on the CPU of every process."""
    with accelerator.autocast():
        rows = [accelerator.gather_for_metrics((batch.indices, model(batch.images).float())) for batch in batches]
    return [torch.cat(column).cpu() for column in zip(*rows, strict=True)]


def score_labels(
    positions: Tensor, logits: Tensor, images: ImageSet, matrix: Tensor, names: Sequence[str]
) -> dict[str, Any]:
    """An image is correct if all its labels are. A label that no image has is left out of the mean."""
    from sklearn.metrics import average_precision_score, precision_recall_fscore_support  # slow to import

    targets = matrix.cpu()[images.labels.cpu()[positions]]
    classes: dict[str, dict[str, float]] = {}
    for name, true, scores in zip(names, targets.T.bool(), logits.T, strict=True):
        precision, recall, f1, _ = precision_recall_fscore_support(true, scores > 0, average="binary", zero_division=0)
        classes[name] = {"precision": precision, "recall": recall, "f1": f1, "examples": int(true.sum())}
        if true.any():
            classes[name]["average_precision"] = float(average_precision_score(true, scores))
    precisions = [each["average_precision"] for each in classes.values() if each["examples"]]
    return {
        "mean_average_precision": sum(precisions) / max(1, len(precisions)),
        **accuracy_scores(((logits > 0) == targets.bool()).all(1), positions, images),
        "loss": F.binary_cross_entropy_with_logits(logits.double(), targets.double()).item(),
        "classes": classes,
    }


def write_label_predictions(path: Path, images: ImageSet, names: Sequence[str], logits: Tensor) -> None:
    """A row for each file: the labels whose probability is above a half, and then each label's."""
    rows = []
    for file, chances in zip(names_of(images), logits.sigmoid().tolist(), strict=True):
        labels = as_class(name for name, chance in zip(names, chances, strict=True) if chance > 0.5)
        rows.append([file, labels, *(f"{chance:.4f}" for chance in chances)])
    write_csv(path, ["file", "labels", *names], rows)
    say(f"{len(rows):,} predictions written to {path}")
