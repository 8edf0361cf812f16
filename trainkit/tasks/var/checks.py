"""The made-up input that a saved VAR keeps its answer to, and the check of its key-value cache."""

from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from models.quantiser import Quantiser
from models.var_sampling import Sampling, sample
from trainkit.store.known_answer import affordable_tokens, device_of
from trainkit.tasks.cache_check import check_cache, logits_of


def example_scales(model: Any) -> tuple[Tensor, Tensor]:
    """A label, and the inputs of as many whole scales as are quick for a model of this size."""
    first = model.lengths[0]
    end = max((end for end in accumulate(model.lengths) if end <= affordable_tokens(model)), default=first)
    width = model.groups.codes_per_input * model.config.z_channels
    return torch.zeros(1, dtype=torch.long), torch.randn(1, end - first, width)


def check_sampling(model: Any, quantiser: Quantiser) -> None:
    """Stop if the model's cache is broken. It samples one image's tokens. Waits for sharded processes."""

    def both_ways() -> tuple[list[Tensor], list[Tensor]]:
        label = torch.zeros(1, dtype=torch.long, device=device_of(model))
        with logits_of(model) as cached:
            tokens, _ = sample(model, quantiser, label, [torch.Generator().manual_seed(0)], Sampling(cfg=0))
        plain = model(label, model.groups.teacher_input(quantiser, tokens))
        plain = plain[:, model.groups.order]  # in the order of sampling
        return cached, list(plain.split([logits.shape[1] for logits in cached], 1))

    check_cache(model, both_ways)
