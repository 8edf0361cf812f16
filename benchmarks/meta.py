"""Scoring meta-learners at the presets' sizes: 20 tasks, 5 + 5 shots, 32x32 grey images."""

from collections.abc import Iterator
from functools import partial
from unittest.mock import patch

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.harness import DEVICE, Comparison
from models.meta import OML, ContinualTransformer, Episodes, MetaConfig
from models.meta.common import targets
from models.meta.encoders import encode
from trainkit.tasks.meta.classes import Pool
from trainkit.tasks.meta.episodes import Stream, draw_episodes


def random_episodes(config: MetaConfig, count: int) -> Episodes:
    members = {str(label): np.arange(10 * label, 10 * label + 10) for label in range(20)}
    pool = Pool(torch.randint(256, (200, 1, 32, 32), dtype=torch.uint8, device=DEVICE), members, (), (), "")
    return draw_episodes(Stream(config, 0, "bench", DEVICE, pool, list(members)), range(count))


def with_graph(model: OML, train: Tensor, codes: Tensor, test: Tensor) -> Tensor:
    """Each episode copies the weights, and every step's graph is kept, as training needs and scoring does not."""
    weights = [weight.expand(len(train), *weight.shape) for weight in model.fast_weights]

    def predict(x: Tensor) -> Tensor:
        return (x @ weights[0].mT + weights[1][:, None]).relu() @ weights[2].mT

    for x, code in zip(train.split(1, 1), codes.unbind(1), strict=True):
        loss = F.cross_entropy(predict(x)[:, 0], code[:, 0], reduction="sum")
        gradients = torch.autograd.grad(loss, weights, create_graph=True)
        weights = [w - model.inner_log_lr.exp() * gradient for w, gradient in zip(weights, gradients, strict=True)]
    return predict(test)


@torch.no_grad()
def pass_per_code(model: ContinualTransformer, episodes: Episodes) -> Tensor:
    """The images are encoded once, as they are on our side."""
    labels = (torch.full_like(episodes.test_y, task) for task in range(model.config.tasks))
    features = encode(model.x_encoder, episodes.train_x, episodes.test_x)
    with patch("models.meta.transformer.encode", return_value=features):
        losses = [model(episodes._replace(test_y=label), judge=False).loss.sum(2) for label in labels]
    return torch.stack(losses).argmin(0) == episodes.test_y


def comparisons() -> Iterator[Comparison]:
    oml = OML(MetaConfig("OML", x_c=1)).to(DEVICE).eval()
    episodes = random_episodes(oml.config, 8)

    @torch.no_grad()
    def encoded() -> tuple[Tensor, Tensor, Tensor]:
        train, test = encode(oml.x_encoder, episodes.train_x, episodes.test_x)
        return train, targets(episodes, oml.config)[0], test

    inputs = encoded()
    name = "reimplementation: an inner loop that keeps its graph"
    baseline, ours = partial(with_graph, oml, *inputs), torch.no_grad()(partial(oml.adapt, *inputs))
    torch.testing.assert_close(ours(), baseline(), atol=1e-2, rtol=0)
    yield Comparison("OML inner loop, 8 episodes", name, baseline, ours, rounds=5)
    ours = torch.no_grad()(partial(oml, episodes))
    yield Comparison("OML scoring with the encoder", name, lambda: with_graph(oml, *encoded()), ours, rounds=5)

    for length in (2, 3):
        model = ContinualTransformer(MetaConfig("ContinualTransformer", x_c=1, y_vocab=8, y_len=length))
        episodes = random_episodes(model.to(DEVICE).eval().config, 8 if DEVICE.type == "cuda" else 1)
        baseline, ours = partial(pass_per_code, model, episodes), torch.no_grad()(partial(model, episodes))
        work = f"Transformer scoring, {length}-token labels"
        yield Comparison(work, "reimplementation: a pass per label", baseline, ours, rounds=3)
