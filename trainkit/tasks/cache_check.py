"""Check that a model's key-value cache gives the logits of a plain forward pass. An edit can break that unseen."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from trainkit.errors import UserError, blame
from trainkit.store.known_answer import TOLERANCE, difference, evaluating, without_autocast
from trainkit.store.weights import class_name, is_sharded

SHARDED_TOLERANCE = 0.1  # of a model whose blocks FSDP gathers in bf16, and which cannot run in full precision


@contextmanager
def logits_of(model: nn.Module) -> Iterator[list[Tensor]]:
    """A list that receives the output of each call of the model."""
    outputs: list[Tensor] = []
    with model.register_forward_hook(lambda _, __, output: outputs.append(output)):
        yield outputs


def check_cache(model: nn.Module, both_ways: Callable[[], tuple[list[Tensor], list[Tensor]]]) -> None:
    """Stop unless `both_ways` returns the same logits with and without the cache. Call it under the job's autocast."""
    name = class_name(model)
    is_rough = is_sharded(model) and torch.is_autocast_enabled(next(model.parameters()).device.type)
    with ExitStack() as stack:
        stack.enter_context(evaluating(model))
        if not is_rough:
            stack.enter_context(without_autocast(model))
        with blame(f"{name} cannot sample with a key-value cache, which its `forward` must take", TypeError):
            cached, plain = both_ways()

    if not cached:
        raise UserError(f"{name} samples without calling its `forward`, so the two may differ: make `sample` call it")
    distance = difference(plain, cached)
    if distance > (SHARDED_TOLERANCE if is_rough else TOLERANCE):
        raise UserError(
            f"the logits of {name} with its key-value cache differ from those of a plain forward pass by "
            f"{distance:.2%}, so its samples would be wrong.\n"
            "With a cache, a layer sees only the new positions: it must count them from `start`, and must not look at "
            "others except through the cache. To train without sampling, give --samples 0."
        )
