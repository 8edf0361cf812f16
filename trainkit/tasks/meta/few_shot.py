"""Classify new images with a learner, from a few examples of each class."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
from PIL.Image import Resampling
from torch import Tensor, nn

from models.meta import Episodes, MetaConfig
from trainkit.data.files import is_image, normal, walk
from trainkit.data.images import Framing, Item, read_squares
from trainkit.errors import UserError, blame
from trainkit.store.record import TrainingRecord
from trainkit.tasks.meta.classes import in_channels_of
from trainkit.tasks.meta.runs import build_learner

QUERIES = 256  # images that are classified at once
TAKE_UNEVEN = ("ALPaCA", "ANML", "ContinualTransformer", "OML")  # the others need as many examples of each class


class Taught(NamedTuple):
    """A learner that is built for these examples."""

    learner: nn.Module
    config: MetaConfig
    classes: list[str]
    images: Tensor  # (n, channels, side, side) uint8, class by class
    labels: Tensor


def learner_framing(config: MetaConfig, record: TrainingRecord) -> Framing:
    """As its training images were read. It stops unless the learner classifies images."""
    if not (config.input_type == "image" and config.classifies):
        raise UserError("this learner does regression, so it cannot classify images")
    pad = bool(record.preprocessing.get("pad"))
    return Framing(config.x_w, resample=Resampling.BILINEAR, pad=pad, white=record.white_level, bands=record.bands)


def examples_in(folder: str | Path) -> dict[str, list[Item]]:
    """The images of each class, which is a folder at any depth below `folder`."""
    root = Path(folder).expanduser()
    examples: dict[str, list[Item]] = defaultdict(list)
    with blame(f"the examples in {root}", OSError):
        for file in filter(is_image, walk(root)):
            if file.parent == root:
                raise UserError(f"{file} is in no class's folder: give each class a folder of examples")
            examples[normal(file.parent.relative_to(root).as_posix())].append(file)
    return examples


def teach(model: nn.Module, config: MetaConfig, examples: Mapping[str, Sequence[Item]], framing: Framing) -> Taught:
    """Stops unless the learner can take that many classes, and such numbers of examples."""
    counts = [len(items) for items in examples.values()]
    if len(counts) < 2 or not min(counts):
        raise UserError(
            f"there are examples of {sum(map(bool, counts))} classes: give some of each, and of two or more"
        )
    if min(counts) < max(counts) and config.model not in TAKE_UNEVEN:
        fewest = min(examples, key=lambda name: len(examples[name]))
        raise UserError(
            f"this learner needs as many examples of each class, and {fewest} has {min(counts)} where another has "
            f"{max(counts)}: even them out, or train one with -mc alpaca"
        )
    if config.coded and len(counts) > config.y_vocab**config.y_len:
        raise UserError(f"this learner tells {config.y_vocab**config.y_len} classes apart at most, not {len(counts)}")
    longest = config.tasks * config.train_shots
    if config.model == "ContinualTransformer" and sum(counts) > longest:
        raise UserError(f"this transformer was trained to read {longest} examples at most, not {sum(counts)}")

    device = next(model.parameters()).device
    config = replace(config, tasks=len(counts), train_shots=max(counts))
    with torch.random.fork_rng([]):
        learner = build_learner(config, model.state_dict(), type(model)).to(device).eval()
    squares = read_squares([item for items in examples.values() for item in items], framing)
    labels = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    return Taught(learner, config, list(examples), _as_input(config, squares.to(device)), labels.to(device))


def _as_input(config: MetaConfig, images: Tensor) -> Tensor:
    return in_channels_of(config, images.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


@torch.no_grad()
def few_shot_logits(taught: Taught, images: Tensor) -> Tensor:
    """(m, 3, side, side) uint8 -> (m, classes)."""
    config = taught.config
    device = taught.labels.device
    codebook = None
    if config.coded:  # class t gets the digits of t as its code
        places = config.y_vocab ** torch.arange(config.y_len)
        codebook = (torch.arange(config.tasks)[None, :, None] // places % config.y_vocab).to(device)
    queries = _as_input(config, images.to(device))

    def episode(label: int) -> Episodes:
        guesses = torch.full((1, len(queries)), label, device=device)
        return Episodes(taught.images[None], taught.labels[None], queries[None], guesses, codebook)

    if config.coded and config.y_len > 1:  # a code's later tokens are predicted from its earlier ones
        losses = [taught.learner(episode(label), judge=False).loss[0].sum(1) for label in range(config.tasks)]
        return -torch.stack(losses, 1)
    return taught.learner(episode(0)).logits.reshape(len(queries), -1)[:, : config.tasks].float()
