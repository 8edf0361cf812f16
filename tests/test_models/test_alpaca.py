"""ALPaCA beside scikit-learn's ridge regression."""

import pytest
import torch
from sklearn.linear_model import Ridge

from models.meta.alpaca import ALPaCA, ALPaCAConfig
from trainkit.tasks.meta.episodes import made_up_episode

SINE = ALPaCAConfig("ALPaCA", tasks=4, input_type="vector", output_type="vector", hidden_dim=32, basis_dim=16)
CLASSES = ALPaCAConfig("ALPaCA", tasks=4, x_c=1, x_h=16, x_w=16, basis_dim=16)


@pytest.mark.parametrize("config", [SINE, CLASSES], ids=["regression", "classes"])
@torch.no_grad()
def test_it_predicts_as_ridge_regression_does_in_any_order_of_the_stream(config):
    model, episode = ALPaCA(config).eval(), made_up_episode(config)
    model.log_prior.normal_(-3)
    inputs = [x[0] / 127.5 - 1 if config.classifies else x[0] for x in (episode.train_x, episode.test_x)]
    # A prior precision on each feature is a penalty of 1 on features that are divided by its root.
    train, test = (model.basis(model.x_encoder(x).flatten(1)) / (model.log_prior / 2).exp() for x in inputs)
    targets = 10 * torch.eye(4)[episode.train_y[0]] if config.classifies else episode.train_y[0]
    expected = Ridge(1, fit_intercept=False).fit(train.double(), targets.double()).predict(test.double())

    order = torch.randperm(20)
    shuffled = episode._replace(train_x=episode.train_x[:, order], train_y=episode.train_y[:, order])
    for each in (episode, shuffled):
        assert model(each).logits[0].numpy() == pytest.approx(expected, abs=2e-3)
