"""The made-up input that a saved ImageGPT keeps its answer to, and the check of its key-value cache."""

from typing import Any

import torch
from torch import Tensor

from trainkit.store.known_answer import affordable_tokens, device_of
from trainkit.tasks.cache_check import check_cache, logits_of

CACHED_STEPS = 8


def example_tokens(model: Any) -> tuple[Tensor]:
    """One image, or as much of it as is quick for a large model."""
    length = min(model.config.image_size**2, affordable_tokens(model))
    return (torch.randint(model.config.n_clusters, (1, length)),)


def check_sampling(model: Any) -> None:
    """Stop if the cache is broken. It samples the last pixels of a made-up image. Waits for sharded processes."""

    def both_ways() -> tuple[list[Tensor], list[Tensor]]:
        image = example_tokens(model)[0].to(device_of(model))
        noise = torch.rand(image.shape).to(image.device)
        known = max(0, image.shape[1] - CACHED_STEPS)
        with logits_of(model) as cached:
            tokens = model.sample(noise, image[:, :known])
        return [logits[:, -1] for logits in cached], list(model(tokens)[:, known:].unbind(1))

    check_cache(model, both_ways)
