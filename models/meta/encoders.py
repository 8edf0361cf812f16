"""Networks that turn each input into a vector of `MetaConfig.features` values."""

from itertools import pairwise

import torch
from torch import Tensor, nn

from models.meta.common import MetaConfig, scaled

__all__: list[str] = []

CHANNELS = (32, 64, 128, 256, 256)
STRIDES = (1, 2, 2, 2, 2)
CPU_SLICE = 100  # images


def cnn(channels: int) -> nn.Sequential:
    """(b, channels, side, side) -> (b, 256, side / 16, side / 16)."""
    layers = nn.Sequential()
    for (inputs, outputs), stride in zip(pairwise((channels, *CHANNELS)), STRIDES, strict=True):
        layers.extend([nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU(True)])
    return layers


def mlp(inputs: int, width: int) -> nn.Sequential:
    layers = nn.Sequential()
    for each in (inputs, width, width):
        layers.extend([nn.Linear(each, width, bias=False), nn.BatchNorm1d(width), nn.ReLU(True)])
    return layers


def resnet(channels: int, depths: tuple[int, ...]) -> nn.Sequential:
    """Every stage halves the side, the first too, and nothing is pooled."""
    from torchvision.models.resnet import BasicBlock  # slow to import

    layers = named(conv1=nn.Conv2d(channels, 32, 3, 1, 1, bias=False), bn1=nn.BatchNorm2d(32), relu=nn.ReLU(True))
    for stage, ((inputs, width), depth) in enumerate(zip(pairwise((32, 32, 64, 128, 256)), depths, strict=True), 1):
        shortcut = nn.Sequential(nn.Conv2d(inputs, width, 1, 2, bias=False), nn.BatchNorm2d(width))
        blocks = [BasicBlock(inputs, width, 2, shortcut), *(BasicBlock(width, width) for _ in range(depth - 1))]
        layers.add_module(f"layer{stage}", nn.Sequential(*blocks))
    for module in layers.modules():
        if isinstance(module, nn.Conv2d):
            nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")
    return layers


def named(**modules: nn.Module) -> nn.Sequential:
    """A sequence whose layers have the names that they have in the authors' checkpoints."""
    layers = nn.Sequential()
    for name, module in modules.items():
        layers.add_module(name, module)
    return layers


def build_encoder(config: MetaConfig) -> nn.Module:
    if config.input_type == "vector":
        return named(mlp=mlp(config.x_dim, config.hidden_dim))
    if config.x_encoder == "ResNetEncoder":
        return resnet(config.x_c, config.resnet_layers)
    return named(net=cnn(config.x_c))


def encode(encoder: nn.Module, train: Tensor, test: Tensor) -> tuple[Tensor, Tensor]:
    """(b, n, ...) and (b, m, ...) -> (b, n, d) and (b, m, d). They pass as one batch, which matters to batch norm."""
    inputs = scaled(torch.cat([train, test], 1)).flatten(0, 1)  # (b (n + m), ...)
    are_images = inputs.ndim == 4
    if are_images:  # not `contiguous`, which would leave a single channel's layout ambiguous
        inputs = torch.empty_like(inputs, memory_format=torch.channels_last).copy_(inputs)

    # In eval mode examples are independent, and a CPU is faster on slices that fit its cache.
    size = len(inputs)
    if are_images and inputs.is_cpu and not encoder.training:
        size = CPU_SLICE
    features = torch.cat([encoder(some).flatten(1) for some in inputs.split(size)])
    features = features.unflatten(0, (len(train), -1))  # (b, n + m, d)
    return features[:, : train.shape[1]], features[:, train.shape[1] :]
