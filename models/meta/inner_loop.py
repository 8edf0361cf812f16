"""Learners that take one SGD step per train example: OML (Javed and White 2019) and ANML (Beaulieu et al. 2020).

The steps are ordinary differentiable operations. So `backward` gives second-order gradients, which DDP synchronises,
and under `no_grad` no graph is kept.
"""

import math
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import grad, vmap

from models.meta.common import Episodes, MetaConfig, Outcome, example_losses, outcome, scaled, targets
from models.meta.encoders import CHANNELS, STRIDES, build_encoder, cnn, encode, mlp
from models.precision import full_precision

__all__ = ["ANML", "OML"]


def log_rate(config: MetaConfig) -> nn.Parameter:
    return nn.Parameter(torch.tensor(math.log(config.inner_lr)), requires_grad=config.learnable_lr)


def dense_weights(widths: list[int]) -> list[nn.Parameter]:
    """Weight, bias, weight, bias, ..., weight: the last layer has no bias."""
    weights = []
    for inputs, outputs in pairwise(widths):
        weights.append(nn.Parameter(nn.init.xavier_normal_(torch.empty(outputs, inputs))))
        weights.append(nn.Parameter(torch.zeros(outputs)))
    return weights[:-1]


class OML(nn.Module):
    def __init__(self, config: MetaConfig) -> None:
        super().__init__()
        self.config = config
        self.inner_log_lr = log_rate(config)
        self.x_encoder = build_encoder(config)
        hidden = [config.fast_dim or config.hidden_dim] * (config.fast_layers - 1)
        self.fast_weights = nn.ParameterList(dense_weights([config.features, *hidden, config.outputs]))

    def forward(self, episodes: Episodes) -> Outcome:
        train, test = encode(self.x_encoder, episodes.train_x, episodes.test_x)
        train_targets, test_targets = targets(episodes, self.config)
        with full_precision(train.device):
            return outcome(self.adapt(train.float(), train_targets, test.float()), test_targets, self.config)

    @torch.compiler.disable  # it would unroll every step
    def adapt(self, train: Tensor, train_targets: Tensor, test: Tensor) -> Tensor:
        """The outputs (b, m, outputs) for `test`, after a step on each row of `train` in turn.

        No episode has a copy of the weights. A step adds the outer product of a layer's input and its change, so
        the adapted layer is the initial one plus the earlier changes, each weighted by its input's dot product with
        the new one. That takes n vectors an episode instead of a matrix, and in training instead of n matrices.
        """
        weights = list(self.fast_weights)[::2]
        biases = [*list(self.fast_weights)[1::2], None]
        # For each layer, a row for each step so far: its input (b, steps, in), and its output's change (b, steps, out).
        inputs = [train.new_zeros(len(train), 0, weight.shape[1]) for weight in weights]  # the first stays unused
        changes = [train.new_zeros(len(train), 0, len(weight)) for weight in weights]

        def loss_gradient(z: Tensor, target: Tensor) -> Tensor:
            if self.config.classifies:  # in closed form, as `grad` would double the time of the loop
                return z.softmax(-1).scatter_add(-1, target, -torch.ones_like(z))
            return grad(lambda z: example_losses(z, target, self.config).sum())(z)

        def run(initial: Tensor, overlaps: Tensor) -> list[Tensor]:
            """Each layer's output. The first layer's inputs are known ahead, so it gets its two terms ready-made."""
            outputs = [torch.baddbmm(initial, overlaps, changes[0])]
            for layer in range(1, len(weights)):
                x = outputs[-1].relu()
                outputs[-1] = x
                overlaps = x @ inputs[layer].mT + (biases[layer] is not None)  # a bias is a weight whose input is 1
                outputs.append(torch.baddbmm(F.linear(x, weights[layer], biases[layer]), overlaps, changes[layer]))
            return outputs

        rate = self.inner_log_lr.exp()
        initials = F.linear(train, weights[0], biases[0])  # (b, n, out): the first layer's output before any step
        all_overlaps = train @ train.mT + 1  # (b, n, n)
        examples = zip(initials.split(1, 1), all_overlaps.split(1, 1), train_targets.split(1, 1), strict=True)
        for step, (initial, overlaps, target) in enumerate(examples):
            outputs = run(initial, overlaps[..., :step])

            # Backpropagation by hand, through the adapted layers and their ReLUs.
            change = -rate * loss_gradient(outputs[-1], target)  # (b, 1, outputs)
            for layer in range(len(weights) - 1, 0, -1):
                x = outputs[layer - 1]
                below = (change @ weights[layer] + change @ changes[layer].mT @ inputs[layer]) * (x > 0)
                inputs[layer] = torch.cat([inputs[layer], x], 1)
                changes[layer] = torch.cat([changes[layer], change], 1)
                change = below
            changes[0] = torch.cat([changes[0], change], 1)
        return run(F.linear(test, weights[0], biases[0]), test @ train.mT + 1)[-1]


class PredictionNetwork(nn.Module):
    """ANML's adapted network. `net` only holds the initial weights, under upstream's names."""

    def __init__(self, config: MetaConfig) -> None:
        super().__init__()
        self.config = config
        self.inner_log_lr = log_rate(config)
        self.net = nn.Module()
        if config.input_type == "image":
            for index, (inputs, outputs) in enumerate(pairwise((config.x_c, *CHANNELS))):
                self.net.add_module(str(2 * index), nn.Conv2d(inputs, outputs, 3))
            self.net.add_module("11", nn.Linear(config.features, config.outputs))
        else:
            weights = dense_weights([config.x_dim, *[config.hidden_dim] * 3, config.outputs])
            for name, weight in zip(("fc1", "b1", "fc2", "b2", "fc3", "b3", "fc4"), weights, strict=True):
                self.net.register_parameter(name, weight)

    def predict(self, weights: list[Tensor], x: Tensor, gates: Tensor) -> Tensor:
        """One episode's examples, with that episode's weights."""
        if self.config.input_type == "vector":
            for layer in range(3):
                x = F.linear(x, *weights[2 * layer : 2 * layer + 2]).relu()
            return F.linear(x * gates, weights[-1])
        for layer, stride in enumerate(STRIDES):
            x = F.conv2d(x, weights[2 * layer], weights[2 * layer + 1], stride, padding=1).relu()
        return F.linear(x.flatten(1) * gates, *weights[-2:])

    @torch.compiler.disable  # it would unroll every step
    def forward(self, train: tuple[Tensor, Tensor, Tensor], test: tuple[Tensor, Tensor]) -> Tensor:
        """train: inputs, gates and targets, each (b, n, ...). test: inputs and gates -> (b, m, outputs)."""

        def loss(weights: list[Tensor], x: Tensor, gates: Tensor, target: Tensor) -> Tensor:
            return example_losses(self.predict(weights, x, gates), target, self.config).sum()

        episodes = len(test[0])
        weights = []
        for weight in self.net.parameters():
            value: Tensor = weight
            if weight.ndim == 4:  # as upstream: a kernel is read as if it were stored with its input channels last
                value = weight.reshape(len(weight), 3, 3, -1).permute(0, 3, 1, 2)
            weights.append(value.expand(episodes, *value.shape))  # each episode adapts its own

        rate = self.inner_log_lr.exp()
        for example in zip(*(each.split(1, 1) for each in train), strict=True):  # one SGD step on each
            gradients = vmap(grad(loss))(weights, *example)
            weights = [torch.addcmul(w, rate, g, value=-1) for w, g in zip(weights, gradients, strict=True)]
        return vmap(self.predict)(weights, *test)


class ANML(nn.Module):
    def __init__(self, config: MetaConfig) -> None:
        super().__init__()
        self.config = config
        # It does not adapt. Its outputs, from 0 to 1, gate the prediction network's last features.
        if config.input_type == "image":
            self.neuromodulatory_network = cnn(config.x_c)
        else:
            self.neuromodulatory_network = mlp(config.x_dim, config.hidden_dim)
        self.neuromodulatory_network[-1] = nn.Sigmoid()
        self.prediction_network = PredictionNetwork(config)

    def forward(self, episodes: Episodes) -> Outcome:
        train_gates, test_gates = encode(self.neuromodulatory_network, episodes.train_x, episodes.test_x)
        train_targets, test_targets = targets(episodes, self.config)
        with full_precision(train_gates.device):
            train = scaled(episodes.train_x), train_gates.float(), train_targets
            z = self.prediction_network(train, (scaled(episodes.test_x), test_gates.float()))
        return outcome(z, test_targets, self.config)
