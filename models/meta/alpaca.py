"""ALPaCA (Harrison et al. 2018, arXiv 1807.08912): Bayesian linear regression on learned features.

All that it keeps of a stream of examples is two sums. Their order plays no part, so it cannot forget, and its memory
does not grow with the stream (Lee, Jeon, Son and Kim 2024, arXiv 2405.18758).

This file is the pattern for a learner of your own: copy it, and give it as `--model-class my_learner.py:ALPaCA`.
Axes: b episodes, n train examples, m test examples, f features, o outputs.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn

from models.meta.common import Episodes, MetaConfig, Outcome, outcome, scaled
from models.meta.encoders import build_encoder, encode
from models.precision import full_precision

__all__ = ["ALPaCA", "ALPaCAConfig"]


@dataclass(frozen=True)
class ALPaCAConfig(MetaConfig):
    """Each field is a key of the YAML files and of -o."""

    basis_dim: int = 128  # features that the regression is over
    logit_scale: float = 10.0  # at first: on classes, the factor from a prediction of 0 or 1 to a logit


class ALPaCA(nn.Module):
    def __init__(self, config: ALPaCAConfig) -> None:
        super().__init__()
        self.config = config
        self.x_encoder = build_encoder(config)
        self.basis = nn.Linear(config.features, config.basis_dim)
        # The prior on the regression's weights is a Gaussian at 0. These are the logarithms of its precisions.
        self.log_prior = nn.Parameter(torch.zeros(config.basis_dim))
        if config.classifies:
            self.log_scale = nn.Parameter(torch.tensor(float(config.logit_scale)).log())

    def forward(self, episodes: Episodes) -> Outcome:
        config = self.config
        train, test = encode(self.x_encoder, episodes.train_x, episodes.test_x)
        if config.classifies:  # a regression onto one output for each task
            train_y = F.one_hot(episodes.train_y, config.tasks).float()  # (b, n, o)
            test_y = episodes.test_y[..., None]
        else:
            train_y = scaled(episodes.train_y)
            test_y = scaled(episodes.test_y)

        with full_precision(train.device):  # 16 bits would spoil the solve
            train = self.basis(train.float())  # (b, n, f)
            test = self.basis(test.float())  # (b, m, f)

            # The two sums over the stream, to which each example adds one outer product.
            precision = self.log_prior.exp().diag() + train.mT @ train  # (b, f, f)
            correlation = train.mT @ train_y  # (b, f, o)

            # The posterior mean. The precision is positive definite, and solve_ex does not wait for a GPU to say so.
            weights, _ = torch.linalg.solve_ex(precision, correlation)  # (b, f, o)
            predictions = test @ weights  # (b, m, o)

        if config.classifies:
            predictions = self.log_scale.exp() * predictions
        return outcome(predictions, test_y, config)
