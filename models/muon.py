"""Muon (Jordan et al. 2024) as the CIFAR-10 speedrun uses it, with Nesterov SGD for the other parameters."""

from typing import Any

import torch
from torch import Tensor

COEFFICIENTS = 3.4445, -4.7750, 2.0315  # of an odd quintic that draws singular values towards 1
ROUNDS = 3


def orthogonalise(matrix: Tensor) -> Tensor:
    """The same singular vectors, with singular values near 1."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalise(matrix.T).T
    a, b, c = COEFFICIENTS
    # Many CPUs only emulate bf16, and there these products are a tiny part of a step.
    x = (matrix / (matrix.norm() + 1e-7)).to(torch.bfloat16 if matrix.is_cuda else matrix.dtype)
    for _ in range(ROUNDS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


class Muon(torch.optim.Optimizer):
    """In a group marked `orthogonal`, each filter bank is held at a fixed norm and takes an orthogonalised step."""

    def __init__(self, groups: list[dict[str, Any]], lr: float) -> None:
        super().__init__(groups, dict(lr=lr, momentum=0.0, weight_decay=0.0, orthogonal=False))

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                state, gradient = self.state[weight], weight.grad.add(weight, alpha=group["weight_decay"])
                if not state:
                    state["velocity"] = torch.zeros_like(weight)
                velocity = state["velocity"].mul_(group["momentum"]).add_(gradient)
                direction = gradient.add_(velocity, alpha=group["momentum"])
                if group["orthogonal"]:
                    weight *= len(weight) ** 0.5 / weight.norm()
                    direction = orthogonalise(direction.flatten(1)).reshape(weight.shape)
                weight.sub_(direction, alpha=group["lr"])
