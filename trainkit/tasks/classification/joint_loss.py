"""Fine-tuning an ImageGPT with its own objective beside the classifier's, as in its paper."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from models.classifier import Classifier
from models.imagegpt import MASKED_SHARE, nearest_colours
from trainkit.errors import UserError
from trainkit.run.micro_batches import example_noise
from trainkit.run.state import Run
from trainkit.tasks.imagegpt.checkpoint_format import BERT, load_imagegpt


def add_pixel_head(model: Classifier, pretrained: str | None) -> None:
    """The head that a classifier drops. A resumed run has no `pretrained` model, and its checkpoint fills the head."""
    network = model.network
    if not model.preprocessing.palette:
        raise UserError("--pretraining-loss needs an ImageGPT as --model: leave it out")
    network.lm_head = nn.Linear(network.config.n_embd, network.config.vocab_size - 1, bias=False)
    if pretrained:
        network.lm_head.load_state_dict(load_imagegpt(pretrained).lm_head.state_dict())


def pretraining_loss(run: Run, model: Classifier, images: Tensor) -> Tensor:
    """In nats per pixel, as in pretraining. The classifier sees every pixel in place, so this is a second pass."""
    network = model.network
    tokens = nearest_colours(images, model.palette)
    extra = len(model.palette)  # the start token, or a hidden pixel
    inputs = F.pad(tokens[:, :-1], (1, 0), value=extra)
    weights: Any = 1
    if network.config.model_type == BERT["model_type"]:
        hidden = example_noise(run, tokens.shape, uniform=True) < MASKED_SHARE
        inputs = tokens.masked_fill(hidden, extra)
        weights = hidden / MASKED_SHARE
    with run.accelerator.autocast():
        logits = network.lm_head(network.transformer(inputs, use_cache=False).last_hidden_state)
    return (weights * F.cross_entropy(logits.float().mT, tokens, reduction="none")).mean()
