"""A classifier for an ImageGPT with the BERT objective.

Importing this module makes it known to transformers' Auto classes and its pipeline.
"""

from typing import Any

import transformers

from trainkit.tasks.imagegpt.checkpoint_format import BERT, FIXED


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
