"""What a classifier's answers are written as: a confusion matrix, its worst mistakes, and tables of predictions."""

import csv
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainkit.data.combinations import as_class
from trainkit.data.images import Encoded
from trainkit.data.sets import ImageSet
from trainkit.errors import rank, say
from trainkit.store.files import as_cell, replacing
from trainkit.store.pictures import new_figure, plot_captioned, save_figure, short_label

MISTAKES_SHOWN = 24


def plot_confusion(labels: Tensor, predictions: Tensor, classes: Sequence[str], path: Path) -> None:
    """Counts of true class against predicted, for up to 2,000 classes. Only the main process draws."""
    count = len(classes)
    if rank() != 0 or count > 2000:
        return
    counts = (labels * count + predictions).bincount(minlength=count**2).view(count, count)
    side = min(12, 4 + count / 6)
    figure = new_figure(side + 1, side)
    axes = figure.add_subplot(xlabel="predicted", ylabel="true")
    figure.colorbar(axes.imshow(counts, cmap="Blues"), shrink=0.8)
    if count <= 100:
        names = [short_label(name) for name in classes]
        style = {"fontsize": 9 if count <= 30 else 6, "parse_math": False}  # a $ in a class name is no formula
        axes.set_xticks(range(count), names, rotation=90, **style)
        axes.set_yticks(range(count), names, **style)
    if count <= 20:
        for true, predicted in counts.nonzero().tolist():
            value = int(counts[true, predicted])
            colour = "white" if value > counts.max() / 2 else "black"
            axes.text(predicted, true, value, ha="center", va="center", fontsize=8, color=colour)
    save_figure(figure, path)


def plot_mistakes(
    images: ImageSet, positions: Tensor, predictions: Tensor, confidences: Tensor, classes: Sequence[str], path: Path
) -> None:
    """The most confident ones, which often are wrong labels, and beside the picture a table of their files.

    `positions` are those in `images` of the predictions.
    """
    labels = images.labels.cpu()[positions]
    wrong = (predictions != labels).nonzero()[:, 0]
    worst = wrong[confidences[wrong].argsort(descending=True, stable=True)][:MISTAKES_SHOWN]
    if rank() != 0 or not len(worst):
        return
    pixels = images.take(positions[worst], torch.full((len(worst), 8), 0.5), faults={}).images
    rows = list(zip(labels[worst].tolist(), predictions[worst].tolist(), confidences[worst].tolist(), strict=True))
    captions = [(f"is {classes[true]}", f"{confidence:.0%} {classes[said]}") for true, said, confidence in rows]
    plot_captioned(pixels, captions, path, columns=6)
    named = zip(names_of(images.subset(positions[worst])), rows, strict=True)
    table = ([name, classes[true], classes[said], f"{sure:.4f}"] for name, (true, said, sure) in named)
    write_csv(path.with_suffix(".csv"), ["file", "label", "class", "confidence"], table)


def write_predictions(
    path: Path, images: ImageSet, classes: Sequence[str], predictions: Tensor, confidences: Tensor
) -> None:
    """One row for each file. Only the main process writes."""
    columns = zip(names_of(images), predictions.tolist(), confidences.tolist(), strict=True)
    rows = ([name, classes[label], f"{confidence:.4f}"] for name, label, confidence in columns)
    write_csv(path, ["file", "class", "confidence"], rows)
    say(f"{len(predictions):,} predictions written to {path}")


def names_of(images: ImageSet) -> list[str]:
    """Each image's file, or its place in its table or array."""
    if isinstance(images.items, np.ndarray):
        return list(map(str, images.rows.tolist()))
    items = (images.items[row] for row in images.rows.tolist())
    return [item.name if isinstance(item, Encoded) else str(item) for item in items]


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Only the main process writes."""
    if rank() == 0:
        settings: dict[str, Any] = dict(newline="", encoding="utf-8", errors="backslashreplace")
        with replacing(path, keep=True) as draft, draft.open("w", **settings) as file:
            csv.writer(file).writerows(map(as_cell, row) for row in chain([header], rows))


def write_label_predictions(path: Path, images: ImageSet, names: Sequence[str], logits: Tensor) -> None:
    """A row for each file: the labels whose probability is above a half, and then each label's."""
    rows = []
    for file, chances in zip(names_of(images), logits.sigmoid().tolist(), strict=True):
        labels = as_class(name for name, chance in zip(names, chances, strict=True) if chance > 0.5)
        rows.append([file, labels, *(f"{chance:.4f}" for chance in chances)])
    write_csv(path, ["file", "labels", *names], rows)
    say(f"{len(rows):,} predictions written to {path}")
