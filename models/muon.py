"""Muon (Jordan et al. 2024): beside Nesterov SGD for the CIFAR-10 speedrun, and beside AdamW elsewhere.

torch's own Muon does not serve. It would be a second optimiser under fp16's one loss scale, takes each matrix by
itself, and always rounds to bf16, which many CPUs only emulate.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

__all__ = ["Muon", "MuonAdamW", "convolution_groups", "held_then_linear"]

COEFFICIENTS = 3.4445, -4.7750, 2.0315  # of an odd quintic that draws singular values towards 1
ROUNDS = 3  # in the speedrun
TRANSFORMER_ROUNDS = 5


def _iterate(matrices: Tensor, rounds: int = ROUNDS) -> Tensor:
    """(matrices, rows, columns), each of norm 1 at most."""
    if matrices.shape[1] > matrices.shape[2]:
        return _iterate(matrices.mT, rounds).mT
    a, b, c = COEFFICIENTS
    # Many CPUs only emulate bf16, and there these products are a tiny part of a step.
    x = matrices.to(torch.bfloat16 if matrices.is_cuda else matrices.dtype)
    for _ in range(rounds):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def _as_matrix(bank: Tensor) -> Tensor:
    """A view with a row for each filter. Its columns are in memory order, which orthogonalising does not mind."""
    if bank.ndim == 4 and not bank.is_contiguous():
        bank = bank.permute(0, 2, 3, 1)  # channels-last
    return bank.view(len(bank), -1)


def _orthogonalise_in_place(banks: list[Tensor], rounds: int = ROUNDS) -> None:
    norms = torch._foreach_norm(banks)
    torch._foreach_add_(norms, 1e-7)
    torch._foreach_div_(banks, norms)
    by_shape = defaultdict(list)
    for matrix in map(_as_matrix, banks):
        by_shape[matrix.shape].append(matrix)
    for matrices in by_shape.values():
        torch._foreach_copy_(matrices, _iterate(torch.stack(matrices), rounds).unbind())


def _orthogonalise_sharded(shards: Any) -> Tensor:
    """That takes a whole matrix, so each process gathers one at a time, and keeps its own rows."""
    from torch.distributed.tensor import distribute_tensor  # slow to import

    whole = shards.full_tensor()
    _orthogonalise_in_place([whole], TRANSFORMER_ROUNDS)
    return distribute_tensor(whole, shards.device_mesh, shards.placements, src_data_rank=None).clone()


class Muon(torch.optim.Optimizer):
    """In a group marked `orthogonal`, each filter bank is held at a fixed norm and takes an orthogonalised step."""

    def __init__(self, groups: list[dict[str, Any]], lr: float) -> None:
        super().__init__(groups, dict(lr=lr, momentum=0.0, weight_decay=0.0, orthogonal=False))

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            if not weights:
                continue
            for weight in weights:
                if not self.state[weight]:
                    self.state[weight]["velocity"] = torch.zeros_like(weight)
            velocities = [self.state[weight]["velocity"] for weight in weights]

            # A new tensor takes the layout of the first operand, so each direction lies in memory as its weight does.
            directions = list(torch._foreach_mul(weights, group["weight_decay"]))
            torch._foreach_add_(directions, [weight.grad for weight in weights])
            torch._foreach_mul_(velocities, group["momentum"])
            torch._foreach_add_(velocities, directions)
            torch._foreach_add_(directions, velocities, alpha=group["momentum"])
            if group["orthogonal"]:
                excess = torch._foreach_norm(weights)
                torch._foreach_div_(excess, [len(weight) ** 0.5 for weight in weights])
                torch._foreach_div_(weights, excess)
                _orthogonalise_in_place(directions)
            torch._foreach_sub_(weights, directions, alpha=group["lr"])


class MuonAdamW(torch.optim.Optimizer):
    """Muon for the groups marked `orthogonal`, which hold matrices or filter banks, and AdamW for the rest."""

    def __init__(self, groups: list[dict[str, Any]], betas: tuple[float, float], eps: float = 1e-8) -> None:
        # `fused` makes a loaded state keep its step counts on the device.
        settings = dict(lr=0.0, weight_decay=0.0, betas=betas, eps=eps, momentum=0.9, orthogonal=False, fused=True)
        super().__init__(groups, settings)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            gradients = [weight.grad for weight in weights]
            if weights and group["orthogonal"]:
                self._muon(group, weights, gradients)
            elif weights:
                self._adamw(group, weights, gradients)

    def _states(self, name: str, weights: list[Tensor]) -> list[Tensor]:
        for weight in weights:
            if name not in self.state[weight]:
                self.state[weight][name] = (
                    torch.zeros((), device=weight.device) if name == "step" else torch.zeros_like(weight)
                )
        return [self.state[weight][name] for weight in weights]

    def _muon(self, group: dict[str, Any], weights: list[Tensor], gradients: list[Tensor]) -> None:
        velocities = self._states("velocity", weights)
        torch._foreach_mul_(velocities, group["momentum"])
        torch._foreach_add_(velocities, gradients)
        directions = list(torch._foreach_add(gradients, velocities, alpha=group["momentum"]))
        if hasattr(directions[0], "placements"):  # a DTensor
            directions = list(map(_orthogonalise_sharded, directions))
        else:
            _orthogonalise_in_place(directions, TRANSFORMER_ROUNDS)
        # A layer that widens takes a longer step, so that each output changes as much, at any width.
        torch._foreach_mul_(directions, [max(1, weight.shape[0] / weight.shape[1]) ** 0.5 for weight in weights])
        torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"])
        torch._foreach_sub_(weights, directions, alpha=group["lr"])

    def _adamw(self, group: dict[str, Any], weights: list[Tensor], gradients: list[Tensor]) -> None:
        means, squares, steps = (self._states(name, weights) for name in ("exp_avg", "exp_avg_sq", "step"))
        beta1, beta2 = group["betas"]
        settings = dict(beta1=beta1, beta2=beta2, lr=group["lr"], weight_decay=group["weight_decay"], eps=group["eps"])
        adamw(weights, gradients, means, squares, [], steps, fused=True, amsgrad=False, maximize=False, **settings)


def convolution_groups(tokenizer: nn.Module) -> list[dict[str, Any]]:
    """For MuonAdamW and a tokenizer or its decoder. Muon gets the inner convolutions, at `scale` times the rate."""
    plain: dict[str, Any] = {"params": []}
    inner: dict[str, Any] = {"params": [], "orthogonal": True, "scale": 5}
    for name, weight in tokenizer.named_parameters():
        is_inner = weight.ndim == 4 and ("block" in name or "sample" in name)
        group = inner if is_inner else plain
        group["params"].append(weight)
    return [plain, inner]


def held_then_linear(step: int, total_steps: int, warmup_steps: int, held: float = 0.4) -> float:
    """Muon's learning rate, as a share of its peak. Steps count from 1, and for none of them is it 0."""
    left = 1 - (step - 1) / total_steps
    return min(1.0, step / max(1, warmup_steps), left / (1 - held))
