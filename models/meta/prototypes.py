"""Learners that keep statistics of each class: the prototypical network, and GeMCL (Banayeeanzade et al. 2021)."""

import torch
from torch import Tensor, nn

from models.meta.common import Episodes, MetaConfig, Outcome, outcome
from models.meta.encoders import build_encoder, encode

__all__ = ["ClassIncrementalModel"]


class Core(nn.Module):
    def __init__(self, config: MetaConfig) -> None:
        super().__init__()
        self.config = config
        if config.cil_core == "GeMCL":  # the Gamma prior on each dimension's precision
            self.alpha = nn.Parameter(torch.tensor(100.0))
            self.beta = nn.Parameter(torch.tensor(1000.0))
        self.image_proj = nn.Linear(config.features, config.hidden_dim)

    def forward(self, train: Tensor, test: Tensor) -> Tensor:
        """Features (b, n, d) and (b, m, d) -> (b, m, t) logits."""
        shots = self.config.train_shots
        train = self.image_proj(train).float().unflatten(1, (-1, shots))  # (b, t, shots, d)
        test = self.image_proj(test).float()
        means = train.mean(2)  # (b, t, d): the prototypes
        squares = (test[:, :, None] - means[:, None]).square()  # (b, m, t, d)
        if self.config.cil_core == "PrototypicalNetwork":
            return -squares.sum(-1)

        # GeMCL: the Gamma posterior on each dimension's precision.
        spread = (train - means[:, :, None]).square().sum(2)  # (b, t, d)
        alpha = self.alpha + shots / 2
        beta = (self.beta + spread / 2)[:, None]  # (b, 1, t, d)
        if self.config.map:  # a Gaussian with the likeliest precision
            variance = beta / (alpha - 0.5)
            return -(squares / variance + (variance + 1e-8).log()).sum(-1) / 2
        variance = beta / alpha * (1 + 1 / shots)
        # The predictive distribution, a Student-t. As upstream: a true one would halve the last term.
        return -((alpha + 0.5) * (squares / (2 * alpha * variance)).log1p() + (variance + 1e-8).log()).sum(-1)


class ClassIncrementalModel(nn.Module):
    def __init__(self, config: MetaConfig) -> None:
        super().__init__()
        self.config = config
        self.x_encoder = build_encoder(config)
        self.cil_core = Core(config)

    def forward(self, episodes: Episodes) -> Outcome:
        logits = self.cil_core(*encode(self.x_encoder, episodes.train_x, episodes.test_x))
        return outcome(logits, episodes.test_y[..., None], self.config)
