"""A frozen network's features of a dataset of images: computed once on all processes, and then cached."""

import hashlib
from collections.abc import Callable
from dataclasses import replace
from importlib.metadata import version
from typing import NamedTuple

import numpy as np
import torch
from accelerate import Accelerator
from torch import Tensor
from tqdm import tqdm

from models.classifier import Classifier
from trainkit.data.images import DECODING
from trainkit.data.sets import ImageSet, read_part
from trainkit.launch.job import on_main, real_precision
from trainkit.run import prepared
from trainkit.run.batches import eval_loader
from trainkit.store.cache import load_cached, try_to_cache
from trainkit.store.files import cache_dir, digest
from trainkit.store.weights import model_fingerprint

# The last two are set by saving a model, and so differ between a run's first launch and its later ones.
HEAD_SETTINGS = ("id2label", "label2id", "label_names", "num_classes", "problem_type", "architectures", "dtype")


class Extractor(NamedTuple):
    function: Callable[[Tensor], Tensor]  # (images, 3, side, side) uint8 -> (images, width)
    width: int
    identity: str  # changes with anything that changes the features
    head: Tensor | None = None  # Inception's (classes, width) weights, for the Inception Score


def backbone_fingerprint(model: Classifier) -> str:
    """Without the head and the classes, on which the features do not depend."""
    return model_fingerprint(model, without=(*(f"{name}." for name in model.head_names), *HEAD_SETTINGS))


def extractor_of(model: Classifier) -> Extractor:
    identity = digest(backbone_fingerprint(model), vars(model.preprocessing), version("transformers"))
    return Extractor(model.features, model.width, identity)


def extract_features(
    accelerator: Accelerator, extractor: Extractor, images: ImageSet, batch_size: int, workers: int, key: object = None
) -> Tensor:
    """(images, width) on the CPU of every process. With a `key` that identifies the dataset's items, they are cached.

    Every image must be readable. Waits for all processes.
    """
    rows = hashlib.sha256(images.rows.tobytes()).hexdigest()
    precision = real_precision(accelerator), torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32
    name = digest(DECODING, key, rows, images.framing.key, images.framing.draft_side, extractor.identity, precision)
    path = cache_dir() / "features" / f"{name}.npy"

    def read_cache() -> Tensor | None:
        cached = load_cached(path, (len(images), extractor.width))
        return torch.from_numpy(np.load(path)) if cached else None

    if key is not None and (features := on_main(accelerator, read_cache)) is not None:
        return features

    features, _ = _one_pass(accelerator, extractor, images, batch_size, workers)
    if key is not None and accelerator.is_main_process:
        try_to_cache(path, features.numpy(), {})
    return features


def features_of_readable(
    accelerator: Accelerator, extractor: Extractor, images: ImageSet, batch_size: int, workers: int, bad_share: float
) -> tuple[ImageSet, Tensor]:
    """The images that can be read, and their features, from one decoding of each. Waits for all processes."""
    features, positions = _one_pass(accelerator, extractor, replace(images, skips_unreadable=True), batch_size, workers)
    if positions.min() < 0:
        features = features[positions >= 0]
    return read_part(images, positions, bad_share), features


@torch.no_grad()
def _one_pass(
    accelerator: Accelerator, extractor: Extractor, images: ImageSet, batch_size: int, workers: int
) -> tuple[Tensor, Tensor]:
    """The features, and the batches' indices."""
    loader = accelerator.prepare(eval_loader(accelerator, images, batch_size, workers))
    features = torch.empty(len(images), extractor.width)
    positions = torch.empty(len(images), dtype=torch.long)
    done = 0
    for batch in tqdm(loader, "features", leave=False, disable=not accelerator.is_main_process or None):
        with accelerator.autocast():
            part = extractor.function(batch.images).float().contiguous()
        part, indices = accelerator.gather_for_metrics((part, batch.indices))
        features[done : done + len(part)] = part
        positions[done : done + len(part)] = indices
        done += len(part)
    prepared.loaders(accelerator).remove(loader)  # or a run's evaluations would screen its images too
    return features, positions
