"""A classifier's linear head, fitted to its frozen backbone's features by logistic regression."""

import math
from dataclasses import dataclass, field, replace
from typing import TypeVar

import numpy as np
import torch
from accelerate import Accelerator
from torch import Tensor

from models.classifier import Classifier
from models.logistic import fit_logistic
from trainkit.data.sets import Batch, ImageData, ImageSet, drop_unreadable
from trainkit.errors import say
from trainkit.launch.devices import to_device
from trainkit.launch.job import on_main
from trainkit.launch.options import DataOptions
from trainkit.run.bad_images import Tally
from trainkit.seeds import generator
from trainkit.tasks.classification.features import extract_features, extractor_of

MOST_IMAGES = 20_000  # that the regression sees; the training steps see all
PENALTY = 0.1  # 1 / C, for features whose mean squared distance from their centre is 1


@dataclass(frozen=True)
class FeatureSet:
    """A substitute for an ImageSet: a batch's `images` are their features."""

    features: Tensor
    labels: Tensor
    positions: Tensor  # in that ImageSet
    bad: Tally = field(default_factory=Tally)
    streamed = False

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, indices: Tensor, noise: Tensor) -> Batch:
        indices, noise = to_device((indices, noise), self.features.device)
        return Batch(self.features[indices], self.labels[indices], noise, self.positions[indices])

    def subset(self, indices: Tensor) -> "FeatureSet":
        return FeatureSet(self.features[indices], self.labels[indices], self.positions[indices], self.bad)


def feature_sets(
    accelerator: Accelerator, options: DataOptions, model: Classifier, data: ImageData, chosen: ImageSet
) -> list[FeatureSet]:
    """Of the readable ones among the `chosen` training images and the evaluation split. Waits for all processes."""
    parts = []
    for split, images in {"train": chosen, "val": data.val}.items():
        good = drop_unreadable(accelerator, options, images)
        key = data.fingerprint, data.revision, split
        batch_size = vars(options)["val_batch_size"]
        features = extract_features(accelerator, extractor_of(model), good, batch_size, options.workers, key)
        positions = torch.from_numpy(np.flatnonzero(np.isin(images.rows, good.rows)))
        parts.append(FeatureSet(*to_device((features, good.labels, positions), accelerator.device), good.bad))
    return parts


Labelled = TypeVar("Labelled", ImageSet, FeatureSet)


def filling_a_batch(examples: Labelled, batch_size: int) -> Labelled:
    copies = math.ceil(batch_size / len(examples))
    if copies == 1:
        return examples
    say(f"note: the batch is larger than the training split, so an image may come up to {copies} times in it")
    return examples.subset(torch.arange(len(examples)).repeat(copies))


def some_of_each(examples: Labelled) -> Labelled:
    """All of a small dataset. Of a large one, an equal share of MOST_IMAGES for each class, and at least ten."""
    if len(examples) <= MOST_IMAGES:
        return examples
    labels = examples.labels.cpu()
    order = torch.randperm(len(labels), generator=generator("head"))
    by_class = order[labels[order].argsort(stable=True)].split(labels.bincount().tolist())
    share = max(10, MOST_IMAGES // len(by_class))
    return examples.subset(torch.cat([members[:share] for members in by_class]).sort().values)


def class_weights(data: ImageData) -> Tensor:
    """(classes,): under them every class of the training split weighs the same, and an image 1 on average."""
    counts = data.train.labels.cpu().bincount(minlength=len(data.classes)).double()
    return torch.where(counts > 0, counts.sum() / (counts.count_nonzero() * counts), 1).float()


def fit_head(
    accelerator: Accelerator, model: Classifier, examples: FeatureSet, balanced: bool, matrix: Tensor | None = None
) -> None:
    """With a `label_matrix`, each label gets a regression of its own. Waits for all processes."""
    classes = model.network.config.num_labels
    has_bias = model.heads[0].bias is not None
    if matrix is None:
        weight, bias = on_main(accelerator, regression, examples, classes, has_bias, balanced)
    else:
        binary = (replace(examples, labels=has) for has in matrix[examples.labels].T.long())
        fits = [on_main(accelerator, regression, each, 2, has_bias, balanced) for each in binary]
        weight, bias = (torch.cat([each.diff(dim=0) for each in column]) for column in zip(*fits, strict=True))
    model.set_head(weight.to(accelerator.device), bias.to(accelerator.device))


def regression(examples: FeatureSet, classes: int, has_bias: bool, balanced: bool) -> tuple[Tensor, Tensor]:
    """The weight and the bias, on the CPU."""
    features = examples.features
    centre = features.mean(0) if has_bias else torch.zeros_like(features[0])
    # One scale for all, so that the penalty suits any backbone and its faint features stay faint.
    spread = features.var(0, correction=0).sum().sqrt().clamp(min=1e-12)
    weight, bias = fit_logistic((features - centre) / spread, examples.labels, classes, PENALTY, has_bias, balanced)
    weight = weight / spread
    return weight.cpu(), (bias - weight @ centre).cpu()
