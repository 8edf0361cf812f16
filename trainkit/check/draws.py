"""Hold batch norm, dropout and other random numbers equal, however the batch is cut into micro-batches."""

import random
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from trainkit.run.state import Run
from trainkit.seeds import derive_seed

DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout")


def switch_layers_off() -> None:
    """Batch norm and dropout act as in eval mode, whichever mode the script puts them in."""
    batch_norm = F.batch_norm

    def with_first_statistics(
        values: Tensor, mean: Any, variance: Any, weight: Any = None, bias: Any = None, *_: Any, **__: Any
    ) -> Tensor:
        if mean is None:
            mean = torch.zeros(values.shape[1])
            variance = torch.ones(values.shape[1])
        return batch_norm(values, mean, variance, weight, bias)

    vars(F)["batch_norm"] = with_first_statistics
    vars(F).update(dict.fromkeys(DROPOUTS, lambda values, *_, **__: values))


class HeldDraws(TorchDispatchMode):
    """A draw with a row for each example is made for the whole batch, and this micro-batch gets its own rows.

    Any other draw is one vector, repeated, and a permutation leaves the order as it is.
    """

    def __init__(self, run: Run) -> None:
        super().__init__()
        assert run.place
        self.place = run.place
        self.copies = run.options.batch_size // run.place.size
        self.count = 0
        random.seed(run.progress.step)
        np.random.seed(run.progress.step)

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded not in operation.tags or "attention" in operation.__name__:
            return operation(*args, **kwargs)
        if "randperm" in operation.__name__:
            return operation(*args, **kwargs).sort().values
        first = self.place.first
        size = self.place.size
        shape: Any = next(getattr(each, "shape", each) for each in args if isinstance(each, Tensor | list))
        by_example: bool = len(shape) > 0 and shape[0] == size
        self.count += by_example

        def resized(value: Any) -> Any:
            if isinstance(value, list):
                return [self.copies * size, *value[1:]] if by_example else value[-1:]
            if not isinstance(value, Tensor) or not value.ndim:
                return value
            return (
                torch.cat([value] * self.copies).contiguous()
                if by_example
                else value.reshape(-1, value.shape[-1])[0].clone()
            )

        seed = derive_seed(self.place.name, self.count if by_example else 0)
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(seed)
            drawn = operation(*map(resized, args), **kwargs | ({"generator": None} if "generator" in kwargs else {}))
        drawn = drawn[first : first + size] if by_example else drawn.expand(*shape[:-1], *drawn.shape).contiguous()
        return args[0].copy_(drawn) if operation.overloadpacket.__name__.endswith("_") else drawn
