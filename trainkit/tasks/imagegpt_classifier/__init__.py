"""Fine-tuning an ImageGPT: the paper's joint loss, and a classifier for models with the BERT objective.

Importing this module makes that classifier known to transformers' Auto classes and its pipeline.
"""

from typing import Any

import torch.nn.functional as F
import transformers
from torch import Tensor, nn

from models.classifier import Classifier
from models.imagegpt import MASKED_SHARE, nearest_colours
from trainkit.errors import UserError
from trainkit.run.micro_batches import example_noise
from trainkit.run.state import Run
from trainkit.tasks.imagegpt.checkpoint_format import BERT, FIXED, load_imagegpt

__all__ = ["add_pixel_head", "pretraining_loss"]


class ImageGPTBertConfig(transformers.ImageGPTConfig):
    model_type = BERT["model_type"]


class ImageGPTBertForImageClassification(transformers.ImageGPTForImageClassification):
    config_class = ImageGPTBertConfig

    def __init__(self, config: Any) -> None:
        config.activation_function = FIXED["activation_function"]
        super().__init__(config)
        config.activation_function = BERT["activation_function"]
        config.is_causal = False
        for block in self.transformer.h:
            block.attn.register_forward_pre_hook(_see_everything)


def _see_everything(attention: Any, _: Any) -> None:
    """Each layer also has a causal mask of its own, which transformers fills in again when it loads weights."""
    attention.bias = attention.bias.new_ones(attention.bias.shape)


transformers.AutoConfig.register(BERT["model_type"], ImageGPTBertConfig)
transformers.AutoModelForImageClassification.register(ImageGPTBertConfig, ImageGPTBertForImageClassification)


def add_pixel_head(model: Classifier, pretrained: str | None) -> None:
    """The head that a classifier drops. A resumed run has no `pretrained` model, and its checkpoint fills the head."""
    network = model.network
    if not isinstance(network.config, transformers.ImageGPTConfig):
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
    if isinstance(network.config, ImageGPTBertConfig):
        hidden = example_noise(run, tokens.shape, uniform=True) < MASKED_SHARE
        inputs = tokens.masked_fill(hidden, extra)
        weights = hidden / MASKED_SHARE
    with run.accelerator.autocast():
        logits = network.lm_head(network.transformer(inputs, use_cache=False).last_hidden_state)
    return (weights * F.cross_entropy(logits.float().mT, tokens, reduction="none")).mean()
