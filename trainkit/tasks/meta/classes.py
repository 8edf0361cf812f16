"""A labelled dataset's images, pooled and sorted by class, and the split of its classes for meta-learning."""

import random
import unicodedata
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from PIL.Image import Resampling
from torch import Tensor

from models.meta import MetaConfig
from trainkit.data.index import DataRequest
from trainkit.data.loading import load_data
from trainkit.data.named import sets_in
from trainkit.errors import UserError, blame
from trainkit.launch.options import DATASET_NAMES
from trainkit.tasks.meta.config import Recipe

CELEB_MIN_IMAGES = 20  # upstream drops people with fewer
LUMA = (0.299, 0.587, 0.114)  # Pillow's weights


@dataclass(frozen=True)
class Pool:
    pixels: Tensor  # (images, channels, side, side) uint8, on the device
    members: dict[str, np.ndarray]  # each class's rows; the classes are in order of first appearance
    names: tuple[str, ...]  # by label
    reserved: tuple[str, ...]  # the classes that the dataset's authors keep for meta-testing
    identity: str
    split_by_user: bool = False  # the reserved classes are those of evaluation splits, and are never trained on
    data: Any = None  # the ImageData, without its pixels


def overrules_folder(config: Mapping[str, Any], folder: str) -> bool:
    """Whether a data config names a dataset of its own, which is then meant whatever else lies in `--dataset-dir`."""
    dataset = config.get("dataset")
    if config.get("input_type") == "vector":
        return True
    return dataset in DATASET_NAMES and list(sets_in(Path(folder).expanduser())) != [dataset]


def in_channels_of(config: MetaConfig, pixels: Tensor) -> Tensor:
    """(images, side, side, 3) uint8, in grey if the learner takes that."""
    if config.x_c != 1:
        return pixels
    luma = torch.tensor(LUMA, device=pixels.device)
    return torch.cat([(part * luma).sum(-1, keepdim=True).round().byte() for part in pixels.split(4096)])


def read_pool(accelerator: Accelerator, request: DataRequest, config: MetaConfig, dataset: str) -> Pool:
    """Every split of `--data` together, since here it is classes that are held out, not images."""
    if config.x_c not in (1, 3):
        raise UserError(f"x_c is {config.x_c}, and images have 1 or 3 channels")
    pad = dataset.startswith("casia")  # handwriting is centred on white, not cropped
    settings: dict[str, Any] = dict(labelled=True, training=False, few_shot=True, resample=Resampling.BILINEAR, pad=pad)
    data = load_data(accelerator, request, config.x_w, **settings)
    if data.train.pixels is None or data.val.pixels is None:
        gib = (len(data.train) + len(data.val)) * 3 * config.x_w**2 / 2**30
        raise UserError(f"episodes are sampled from memory, and --data takes {gib:.1f} GiB: raise --max-device-gib")
    pixels = in_channels_of(config, torch.cat([data.train.pixels, data.val.pixels]))

    labels = torch.cat([data.train.labels, data.val.labels]).cpu().numpy()
    in_files = labels[np.concatenate([data.train.rows, data.val.rows]).argsort()] if data.held_out else labels
    rows = np.split(labels.argsort(kind="stable"), np.bincount(labels).cumsum())
    least = CELEB_MIN_IMAGES if dataset == "celeb" else 1
    members = {data.classes[c]: rows[c] for c in dict.fromkeys(in_files.tolist()) if len(rows[c]) >= least}
    reserved = tuple(name for name in data.unseen_classes if name in members)
    split_by_user = bool(reserved) and not data.held_out
    data = replace(data, train=replace(data.train, pixels=None), val=replace(data.val, pixels=None))
    return Pool(pixels.permute(0, 3, 1, 2), members, data.classes, reserved, data.identity, split_by_user, data)


def split_classes(pool: Pool, recipe: Recipe, tasks: int) -> dict[str, list[str]]:
    """The "train" and "test" classes. Given one list, the other is the rest; given none, it is upstream's split."""
    train, test = _named(pool, recipe.meta_train_classes), _named(pool, recipe.meta_test_classes)
    if pool.split_by_user and not train:
        test = test or set(pool.reserved)
        train = pool.members.keys() - test - set(pool.reserved)
    if not train and not test:
        shuffled = list(pool.members)
        random.Random(0).shuffle(shuffled)
        count = recipe.meta_test_tasks or max(tasks, len(shuffled) // 5)
        test = set(pool.reserved if pool.reserved and not recipe.meta_test_tasks else shuffled[:count])
    if both := train & test:
        raise UserError(f"the class {min(both)!r} is in both the meta-train and the meta-test classes")
    return {"train": sorted(train or pool.members.keys() - test), "test": sorted(test or pool.members.keys() - train)}


def counts_that_fit(
    pool: Pool, config: MetaConfig, sides: Callable[[int], list[list[str]]]
) -> tuple[str, dict[str, int]]:
    """What the data lacks for these episodes, and the counts that would fit. Both are empty if it lacks nothing.

    `sides` gives the lists of classes that episodes of so many tasks are drawn from.
    """
    tasks = next((count for count in range(config.tasks, 0, -1) if min(map(len, sides(count))) >= count), 0)
    if tasks < min(config.tasks, 2 if config.classifies else 1):
        sizes = " and ".join(str(len(side)) for side in sides(2))
        raise UserError(
            f"the classes are too few for any episode ({sizes} to sample from): "
            "meta-training and meta-testing need two each, so add classes, or change the class lists"
        )
    faults, counts = [], {}
    if tasks < config.tasks:
        faults.append(f"the {len(pool.members)} classes are too few for {config.tasks} tasks")
        counts["tasks"] = tasks
    smallest = min((name for side in sides(tasks) for name in side), key=lambda name: len(pool.members[name]))
    images = len(pool.members[smallest])
    if images < 2:
        raise UserError(f"the class {smallest!r} has one image, and a task needs two: add one, or remove the class")
    if images < (shots := config.train_shots + config.test_shots):
        faults.append(f"the class {smallest!r} has {images} images, and train_shots + test_shots is {shots}")
        counts["train_shots"] = min(config.train_shots, max((images + 1) // 2, images - config.test_shots))
        counts["test_shots"] = images - counts["train_shots"]
    return ", and ".join(faults), counts


def _named(pool: Pool, words: list) -> set[str]:
    """A word is a class, a group such as an Omniglot alphabet, a label's number, or a file with one of those a line."""
    known: dict[str, list[str]] = {str(label): [name] for label, name in enumerate(pool.names) if name in pool.members}
    for group, names in groupby(sorted(pool.members), lambda name: name.rpartition("/")[0]):
        known[group] = list(names)
    known |= {name: [name] for name in pool.members}
    words = list(map(str, words))
    if len(words) == 1 and words[0] not in known and (path := Path(words[0]).expanduser()).is_file():
        with blame(f"cannot read {path} as UTF-8"):
            words = [line.strip() for line in path.read_text("utf-8-sig").splitlines() if line.strip()]
        if not words:
            raise UserError(f"{path} lists no classes")
    words = [word if word in known else unicodedata.normalize("NFC", word) for word in words]  # macOS splits accents
    if unknown := [word for word in words if not word or word not in known]:
        raise UserError(f"--data has no class {unknown[0][:80]!r}; one that it has is {next(iter(pool.members))!r}")
    return {name for word in words for name in known[word]}
