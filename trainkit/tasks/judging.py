"""Score a fine-tuned classifier or predict with it, whether an image has one class or several labels."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from torch import Tensor

from models.classifier import Classifier
from trainkit.data.sets import Batch, ImageSet
from trainkit.tasks.classification import Answers, class_figures, plot_answers, score_answers, write_predictions
from trainkit.tasks.several_labels import label_logits, score_labels, write_label_predictions


def gives_several(model: Classifier) -> bool:
    return model.network.config.problem_type == "multi_label_classification"


def _names(model: Classifier) -> tuple[str, ...]:
    config = model.network.config
    return tuple(config.id2label[index] for index in range(config.num_labels))


@torch.no_grad()
def classify(accelerator: Accelerator, model: Classifier, batches: Iterable[Batch]) -> Answers:
    """In order, on the CPU of every process."""
    rows = []
    for batch in batches:
        with accelerator.autocast():
            logits = model(batch.images).float()
        confidences, predictions = logits.softmax(1).max(1)
        losses = F.cross_entropy(logits, batch.labels, reduction="none")
        best = logits.topk(min(5, logits.shape[1])).indices
        in_top_5 = (best == batch.labels[:, None]).sum(1)
        # One row per image, so that the repeats which fill the last batch can be dropped.
        row = batch.indices, batch.labels, predictions, confidences, losses, in_top_5
        rows.append(accelerator.gather_for_metrics(row))
    return Answers(*(torch.cat(column).cpu() for column in zip(*rows, strict=True)))


def score(
    accelerator: Accelerator,
    model: Classifier,
    batches: Iterable[Batch],
    images: ImageSet,
    matrix: Tensor | None,
    pictures: Path | None = None,
) -> dict[str, Any]:
    """`batches` are those of `images`, or of their features. `matrix` is a `label_matrix`, for several labels."""
    if matrix is not None:
        positions, logits = label_logits(accelerator, model, batches)
        return score_labels(positions, logits, images, matrix, _names(model))
    answers = classify(accelerator, model, batches)
    if pictures:
        plot_answers(answers, images, _names(model), pictures)
    return score_answers(answers, images) | {
        "classes": class_figures(answers.labels, answers.predictions, _names(model))
    }


def predict(
    accelerator: Accelerator, model: Classifier, batches: Iterable[Batch], images: ImageSet, path: Path
) -> None:
    if gives_several(model):
        write_label_predictions(path, images, _names(model), label_logits(accelerator, model, batches)[1])
    else:
        answers = classify(accelerator, model, batches)
        write_predictions(path, images, _names(model), answers.predictions, answers.confidences)
