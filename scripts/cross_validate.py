#!/usr/bin/env python
"""Score every image once, by k folds on a frozen backbone's features, and rank the labels that are likely wrong.

    python scripts/cross_validate.py --smoke
    python scripts/cross_validate.py --model facebook/dinov2-small --data my_photos --image-size 112

Both splits of --data are pooled. Copies, and the images of one --group-column, share a fold. suspects.csv lists the
images by the probability that a head which never saw them gives to their label, and suspects.png shows the first.
"""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from accelerate import Accelerator
from torch import Tensor

import trainkit as tk
from trainkit import option
from trainkit.tasks.classification import (
    FeatureSet,
    backbone_fingerprint,
    build_classifier,
    class_figures,
    feature_sets,
    names_of,
    regression,
    starting_model,
    write_csv,
)

SHOWN = 24


@dataclass
class Options(tk.DataOptions):
    model: str | None = option(None, "a hub id, a transformers folder, or an ImageGPT's run")
    folds: int = option(5, "parts that the images are cut into; each is scored by a head fitted to the rest", low=2)
    val_batch_size: int = option(64, "images per forward pass, over all processes", "--batch-size", low=1, free=True)


def check_labels_are_new(options: Options, model_classes: tuple[str, ...], data_classes: tuple[str, ...]) -> None:
    """The features of a model that was fine-tuned on an image give its label away, in whichever fold it lies."""
    is_ours = bool(tk.read_record(options.model).data_identity)
    if is_ours and set(model_classes) & set(data_classes) and not options.unseen_data:
        raise tk.UserError(
            f"{options.model} was fine-tuned on these classes, so its features may give the labels away.\n"
            "Give the model that it started from, or if it has seen none of these images, add --unseen-data."
        )


def held_out_chances(examples: FeatureSet, classes: int, groups: np.ndarray | None, options: Options) -> Tensor:
    """(images, classes) on the CPU."""
    from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold  # slow to import

    kind = StratifiedKFold if groups is None else StratifiedGroupKFold
    labels = examples.labels.cpu()
    with tk.blame(f"the images cannot be cut into --folds {options.folds}", ValueError):
        folds = list(kind(options.folds, shuffle=True, random_state=options.seed % 2**32).split(labels, labels, groups))
    chances = torch.zeros(len(labels), classes, dtype=torch.float64)
    for fitted, held in folds:
        weight, bias = regression(examples.subset(torch.from_numpy(fitted)), classes, has_bias=True, balanced=False)
        chances[held] = F.linear(examples.features[held].cpu(), weight, bias).double().softmax(1)
    return chances


def plot_suspects(sets: list[tk.ImageSet], rows: list[int], captions: list[list[str]], path: Path) -> None:
    train, val = sets
    images = [train[row][0] if row < len(train) else val[row - len(train)][0] for row in rows]
    tk.plot_captioned(torch.stack(images), captions, path, columns=6)


def main(argv: list[str] | None = None) -> None:
    # Set-up
    options = tk.parse_options(Options, dict(data="digits"), argv=argv)
    accelerator = Accelerator(**tk.accelerator_settings(options))
    tk.start_job(accelerator, options)
    source = starting_model(options.model, options.image_size, options.smoke)

    # The images, and their features
    data = tk.load_splits(accelerator, options, labelled=True, training=False, **source.framing)
    check_labels_are_new(options, source.classes, data.classes)
    sets = [tk.drop_unreadable(accelerator, options, each) for each in (data.train, data.val)]
    model = build_classifier(source, data.classes).to(accelerator.device)
    fingerprints = {"model": backbone_fingerprint(model), "data": data.fingerprint}
    outputs = ("results.json", "suspects.csv", "suspects.png")
    folder = tk.claim_output(accelerator, options, outputs, tk.digest(fingerprints))
    parts = feature_sets(accelerator, options, model, replace(data, val=sets[1]), sets[0])
    features = torch.cat([part.features for part in parts])
    labels = torch.cat([part.labels for part in parts])
    examples = FeatureSet(features, labels, torch.arange(len(labels), device=labels.device))
    labels = labels.cpu()
    known = [each.groups[each.rows] for each in sets if each.groups is not None]
    groups = np.concatenate(known) if known else None

    # The folds
    chances = tk.on_main(accelerator, held_out_chances, examples, len(data.classes), groups, options)
    confidences, predictions = chances.max(1)
    of_label = chances[torch.arange(len(labels)), labels]

    # The suspects, the likeliest first
    names = names_of(sets[0]) + names_of(sets[1])
    order = of_label.argsort(stable=True).tolist()
    rows = [
        [
            names[at],
            data.classes[labels[at]],
            f"{of_label[at]:.4f}",
            data.classes[predictions[at]],
            f"{confidences[at]:.4f}",
        ]
        for at in order
    ]
    write_csv(folder / "suspects.csv", ["file", "label", "label_probability", "predicted", "confidence"], rows)
    captions = [[f"labelled {row[1]}", f"{float(row[4]):.0%} {row[3]}"] for row in rows[:SHOWN]]
    plot_suspects(sets, order[:SHOWN], captions, folder / "suspects.png")

    pooled = replace(sets[0], rows=np.arange(len(labels)), groups=groups, leaked=None)
    results = tk.accuracy_scores(predictions == labels, torch.arange(len(labels)), pooled)
    results |= {"classes": class_figures(labels, predictions, data.classes)} | (sets[0].bad | sets[1].bad).counts()
    tk.finish_job(accelerator, options, folder, results, **fingerprints)


if __name__ == "__main__":
    main()
