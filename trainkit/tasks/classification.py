"""Using a trained classifier: which images to score it on, its metrics and mistakes, and its predictions as a CSV."""

import csv
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from trainkit.data.finding import has_identity
from trainkit.data.images import Encoded
from trainkit.data.sets import ImageData, ImageSet
from trainkit.errors import UserError, rank, say
from trainkit.run.accuracy import accuracy_scores, groups_of, interval
from trainkit.store.files import as_cell, folder_name, replacing
from trainkit.store.pictures import new_figure, plot_captioned, save_figure, short_label

MISTAKES_SHOWN = 24


def unseen_images(data: ImageData, trained_on: str = "") -> ImageSet:
    """The evaluation split, or all of a dataset that has none, without any image that the model was trained on.

    `trained_on` is the identity of the model's data, for `data` that was loaded without the model's record.
    """
    if data.doubts:
        raise UserError(data.doubts[0])
    if data.trained is None and has_identity(trained_on, data.identity):
        return data.val
    images = data.train.joined(data.val) if data.held_out else data.val
    if data.trained is None:
        say("warning: the data differs from the model's, and overlap with its training images cannot be ruled out")
    if data.trained is not None and data.trained[images.rows].any():
        fresh = np.flatnonzero(~data.trained[images.rows])
        say(f"note: {len(images) - len(fresh):,} images are left out, as the model was trained on them")
        images = images.subset(torch.from_numpy(fresh))
    elif data.held_out:
        say(f"note: this is not the data that the model was trained on, so all its {len(images):,} images are scored")
    if not len(images):
        raise UserError("--data has no image left to score: give images that the model was not trained on")
    return images


def images_to_score(data: ImageData, classes: Sequence[str], trained_on: str = "") -> ImageSet:
    """`unseen_images`, labelled by a model's `classes`."""
    images = unseen_images(data, trained_on)
    if not data.classes:
        raise UserError("--data has no labels to score against: give each class a folder, or use --predict")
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


def shifted_views(images: Tensor, flip: bool) -> list[tuple[float, Tensor]]:
    """Weights that sum to 1, and views: the images, two diagonal shifts by a pixel, and with `flip` their mirrors."""
    padded = F.pad(images.float(), (1, 1, 1, 1), mode="reflect")
    views = [(0.5, images), (0.25, padded[:, :, :-2, :-2]), (0.25, padded[:, :, 2:, 2:])]
    if not flip:
        return views
    return [(weight / 2, each) for weight, view in views for each in (view, view.flip(3))]


class Answers(NamedTuple):
    """One value for each image."""

    positions: Tensor  # in its dataset
    labels: Tensor
    predictions: Tensor
    confidences: Tensor
    losses: Tensor
    in_top_5: Tensor


def score_answers(answers: Answers, images: ImageSet) -> dict[str, Any]:
    correct = answers.predictions == answers.labels
    groups = groups_of(images, answers.positions)
    weights = 1 / answers.labels.bincount()[answers.labels].double().numpy()
    return accuracy_scores(correct, answers.positions, images) | {
        "top5_accuracy": answers.in_top_5.double().mean().item(),
        "top5_accuracy_interval": interval(answers.in_top_5.numpy(), groups),
        "balanced_accuracy": float(np.average(correct.numpy(), weights=weights)),
        "balanced_accuracy_interval": interval(correct.numpy(), groups, weights),
        "loss": answers.losses.double().mean().item(),
    }


def plot_answers(answers: Answers, images: ImageSet, classes: tuple[str, ...], folder: Path) -> None:
    positions, labels, predictions, confidences, _, _ = answers
    plot_confusion(labels, predictions, classes, folder / "confusion.png")
    plot_mistakes(images, positions, predictions, confidences, classes, folder / "mistakes.png")


def channel_statistics(images: ImageSet) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Each channel's mean and standard deviation in [0, 1], from a fixed sample of about ten million pixels."""
    count = max(16, 10**7 // images.framing.side**2)
    pixels = images.sample(count)
    counts = torch.stack([channel.flatten().bincount(minlength=256) for channel in pixels.unbind(1)]).double()
    shares = counts / counts.sum(1, keepdim=True)
    levels = torch.arange(256).double() / 255
    mean = shares @ levels
    variance = (shares * (levels - mean[:, None]) ** 2).sum(1)
    std = variance.sqrt().clamp(min=1 / 255)
    return tuple(mean.round(decimals=4).tolist()), tuple(std.round(decimals=4).tolist())
