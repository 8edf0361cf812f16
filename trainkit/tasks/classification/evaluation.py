"""Score a classifier or predict with it, whether an image has one class or several labels."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from accelerate import Accelerator
from torch import Tensor

from models.classifier import Classifier
from trainkit.data.accuracy import accuracy_scores, groups_of, interval, unseen_among
from trainkit.data.combinations import has_several, labels_in
from trainkit.data.sets import Batch, ImageData, ImageSet, read_part, unseen_images
from trainkit.errors import UserError
from trainkit.store.files import folder_name
from trainkit.tasks.classification.reports import (
    plot_confusion,
    plot_mistakes,
    write_label_predictions,
    write_predictions,
)


def gives_several(model: Classifier) -> bool:
    return model.network.config.problem_type == "multi_label_classification"


def _names(model: Classifier) -> tuple[str, ...]:
    config = model.network.config
    return tuple(config.id2label[index] for index in range(config.num_labels))


@torch.no_grad()
def _logits(accelerator: Accelerator, model: Classifier, batches: Iterable[Batch]) -> list[Tensor]:
    """The images' positions and their logits, in order, on the CPU of every process."""
    rows = []
    for batch in batches:
        with accelerator.autocast():
            logits = model(batch.images).float()
        # One row per image, so that the repeats which fill the last batch can be dropped.
        rows.append([each.cpu() for each in accelerator.gather_for_metrics((batch.indices, logits))])
    return [torch.cat(column) for column in zip(*rows, strict=True)]


def score(
    accelerator: Accelerator,
    model: Classifier,
    batches: Iterable[Batch],
    images: ImageSet,
    matrix: Tensor | None,
    pictures: Path | None = None,
) -> dict[str, Any]:
    """`batches` are those of `images`, or of their features. `matrix` is a `label_matrix`, for several labels."""
    positions, logits = _logits(accelerator, model, batches)
    labels = images.labels.cpu()[positions]
    if matrix is None:
        accuracies = accuracy_scores(logits.argmax(1) == labels, positions, images)
    else:  # an image is correct if all its labels are
        accuracies = accuracy_scores(((logits > 0) == matrix.cpu()[labels].bool()).all(1), positions, images)
    unseen = unseen_among(images, positions)
    positions, logits, labels = (each[unseen] for each in (positions, logits, labels))
    names = _names(model)
    if matrix is not None:
        return _score_labels(logits, matrix.cpu()[labels], names, accuracies)
    confidences, predictions = logits.softmax(1).max(1)
    if pictures:
        plot_confusion(labels, predictions, names, pictures / "confusion.png")
        plot_mistakes(images, positions, predictions, confidences, names, pictures / "mistakes.png")
    correct = predictions == labels
    in_top_5 = (logits.topk(min(5, len(names))).indices == labels[:, None]).any(1)
    groups = groups_of(images, positions)
    weights = 1 / labels.bincount()[labels].double().numpy()
    return accuracies | {
        "top5_accuracy": in_top_5.double().mean().item(),
        "top5_accuracy_interval": interval(in_top_5.numpy(), groups),
        "balanced_accuracy": float(np.average(correct.numpy(), weights=weights)),
        "balanced_accuracy_interval": interval(correct.numpy(), groups, weights),
        "loss": F.cross_entropy(logits, labels, reduction="none").double().mean().item(),
        "classes": class_figures(labels, predictions, names),
    }


def _score_labels(logits: Tensor, targets: Tensor, names: Sequence[str], accuracies: dict[str, Any]) -> dict:
    """A label that no image has is left out of the mean."""
    from sklearn.metrics import average_precision_score  # slow to import

    classes = {}
    for name, true, scores in zip(names, targets.T.long(), logits.T, strict=True):
        classes[name] = class_figures(true, (scores > 0).long(), ["without", "with"])["with"]
        if true.any():
            classes[name]["average_precision"] = float(average_precision_score(true, scores))
    precisions = [each["average_precision"] for each in classes.values() if each["examples"]]
    return {
        "mean_average_precision": sum(precisions) / max(1, len(precisions)),
        **accuracies,
        "loss": F.binary_cross_entropy_with_logits(logits.double(), targets.double()).item(),
        "classes": classes,
    }


def predict(
    accelerator: Accelerator,
    model: Classifier,
    batches: Iterable[Batch],
    images: ImageSet,
    path: Path,
    bad_share: float,
) -> ImageSet:
    """Write a row for each image that can be read, and return those. `images` `skips_unreadable`."""
    positions, logits = _logits(accelerator, model, batches)
    images = read_part(images, positions, bad_share)
    logits = logits[positions >= 0]
    if gives_several(model):
        write_label_predictions(path, images, _names(model), logits)
    else:
        confidences, predictions = logits.softmax(1).max(1)
        write_predictions(path, images, _names(model), predictions, confidences)
    return images


def label_names(data: ImageData) -> tuple[str, ...]:
    """Empty if each image has one class. Otherwise the classes are combinations, and each label gets a logit."""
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


def images_to_score(data: ImageData, classes: Sequence[str]) -> ImageSet:
    """`unseen_images`, labelled by a model's `classes`."""
    images = unseen_images(data)
    if not data.classes:
        raise UserError("--data has no labels to score against: add them, or use --predict")
    # ImageNet's are lists of synonyms, such as "tabby, tabby cat". One that two classes share names neither.
    synonyms = [(word, index) for index, name in enumerate(classes) for word in set(name.split(", "))]
    uses = Counter(word for word, _ in synonyms)
    known = {word: index for word, index in synonyms if uses[word] == 1}
    known |= {spelt(name): index for spelt in (folder_name, str) for index, name in enumerate(classes)}
    if unknown := [name for name in data.classes if name not in known]:
        raise UserError(f"--data has the class {unknown[0]!r}, which the model does not: give the data it knows")
    positions = torch.tensor([known[name] for name in data.classes], device=images.labels.device)
    return replace(images, labels=positions[images.labels])


def class_figures(labels: Tensor, predictions: Tensor, classes: Sequence[str]) -> dict[str, dict[str, float]]:
    """By name. Those of a class with no example, or that is never predicted, are 0."""
    from sklearn.metrics import precision_recall_fscore_support  # slow to import

    columns = precision_recall_fscore_support(labels, predictions, labels=range(len(classes)), zero_division=0)
    return {
        name: {"precision": float(precision), "recall": float(recall), "f1": float(f1), "examples": int(count)}
        for name, precision, recall, f1, count in zip(classes, *columns, strict=True)
    }


def shifted_views(images: Tensor, flip: bool) -> list[tuple[float, Tensor]]:
    """Weights that sum to 1, and views: the images, two diagonal shifts by a pixel, and with `flip` their mirrors."""
    padded = F.pad(images.float(), (1, 1, 1, 1), mode="reflect").to(images.dtype)
    views = [(0.5, images), (0.25, padded[:, :, :-2, :-2]), (0.25, padded[:, :, 2:, 2:])]
    if not flip:
        return views
    return [(weight / 2, each) for weight, view in views for each in (view, view.flip(3))]
