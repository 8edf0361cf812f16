"""ResNet-18 (He et al. 2016, arXiv 1512.03385), with torchvision's layers, names and initial weights.

Axes: b batch, c channels, h height, w width.
"""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from models.pixels import check_pixels

__all__ = ["ResNet", "ResNetConfig"]


@dataclass(frozen=True)
class ResNetConfig:
    classes: tuple[str, ...]
    image_size: int = 32  # the side that it was trained on
    mean: tuple[float, ...] = (0.5, 0.5, 0.5)  # of each channel, for pixels in [0, 1]
    std: tuple[float, ...] = (0.25, 0.25, 0.25)
    stem: str = "imagenet"  # 7x7 with stride 2 and a max-pool, or "cifar": 3x3 at full resolution
    norm: str = "batch"  # or "group"
    width: int = 64  # channels of the first stage
    trained_on: str = ""  # identifies the training data


def norm_layer(kind: str, channels: int) -> nn.Module:
    if kind == "batch":
        return nn.BatchNorm2d(channels)
    # At least four channels to a group: the last stage can be a single pixel, and one value has no variance.
    groups = math.gcd(32, max(1, channels // 4), channels)
    return nn.GroupNorm(groups, channels)


class Conv3x3(nn.Conv2d):
    """Skips the taps that would only meet padding.

    The ImageNet stem leaves a 32-pixel image a single pixel in the last stage, which holds three quarters of the
    weights. There eight of the nine taps multiply zeros.
    """

    def __init__(self, inputs: int, outputs: int, stride: int = 1) -> None:
        super().__init__(inputs, outputs, 3, stride, padding=1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        side = x.shape[-1]
        if x.shape[-2] != side or side > self.stride[0]:
            return super().forward(x)

        # The output is one pixel, so this is a linear layer over the taps that meet the input.
        taps = self.weight[:, :, 1 : 1 + side, 1 : 1 + side]
        taps = taps.permute(0, 2, 3, 1).flatten(1)  # (outputs, h w c)
        pixels = x.permute(0, 2, 3, 1).flatten(1)  # (b, h w c)
        return F.linear(pixels, taps)[:, :, None, None]  # (b, outputs, 1, 1)


class Shortcut(nn.Conv2d):
    """A strided 1x1 convolution that picks its pixels first.

    Left to stride by itself over a few channels stored last, torch's CPU kernel returns wrong gradients and can corrupt
    memory (https://github.com/uxlfoundation/oneDNN/issues/6035).
    """

    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__(inputs, outputs, 1, stride, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return F.conv2d(x[:, :, :: self.stride[0], :: self.stride[1]], self.weight)


class Block(nn.Module):
    """The basic block: relu(x + F(x)), where F is two 3x3 convolutions."""

    def __init__(self, inputs: int, outputs: int, stride: int, norm: str) -> None:
        super().__init__()
        self.conv1 = Conv3x3(inputs, outputs, stride)
        self.bn1 = norm_layer(norm, outputs)
        self.conv2 = Conv3x3(outputs, outputs)
        self.bn2 = norm_layer(norm, outputs)
        self.downsample: nn.Module = nn.Identity()
        if stride > 1:
            self.downsample = nn.Sequential(Shortcut(inputs, outputs, stride), norm_layer(norm, outputs))

    def forward(self, x: Tensor) -> Tensor:
        y = self.bn1(self.conv1(x)).relu_()
        y = self.bn2(self.conv2(y))
        return y.add_(self.downsample(x)).relu_()  # in place, which saves two passes over memory


class ResNet(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, config: ResNetConfig) -> None:
        super().__init__()
        self.config = config
        width = config.width
        norm = config.norm
        self.register_buffer("mean", 255 * torch.tensor(config.mean).view(3, 1, 1), persistent=False)
        self.register_buffer("std", 255 * torch.tensor(config.std).view(3, 1, 1), persistent=False)

        if config.stem == "cifar":
            self.conv1: nn.Module = Conv3x3(3, width)
            self.maxpool: nn.Module = nn.Identity()
        else:
            self.conv1 = nn.Conv2d(3, width, 7, stride=2, padding=3, bias=False)
            self.maxpool = nn.MaxPool2d(3, stride=2, padding=1)
        self.bn1 = norm_layer(norm, width)

        def stage(inputs: int, outputs: int, stride: int) -> nn.Module:
            return nn.Sequential(Block(inputs, outputs, stride, norm), Block(outputs, outputs, 1, norm))

        self.layer1 = stage(width, width, 1)
        self.layer2 = stage(width, 2 * width, 2)
        self.layer3 = stage(2 * width, 4 * width, 2)
        self.layer4 = stage(4 * width, 8 * width, 2)
        self.fc = nn.Linear(8 * width, len(config.classes))
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")

    def forward(self, images: Tensor) -> Tensor:
        """(b, 3, h, w) pixels in [0, 255], of any dtype -> (b, classes) logits."""
        check_pixels(images)
        x = self.bn1(self.conv1((images - self.mean) / self.std))
        x = self.maxpool(x).relu()  # the same as pooling after the ReLU, on a quarter of the values
        x = self.layer1(x)  # (b, width, s, s), where s is the side after the stem
        x = self.layer2(x)  # (b, 2 width, s / 2, s / 2)
        x = self.layer3(x)  # (b, 4 width, s / 4, s / 4)
        x = self.layer4(x)  # (b, 8 width, s / 8, s / 8)
        return self.fc(x.mean((2, 3)))

    def example_inputs(self) -> tuple[Tensor]:
        """A saved model keeps its logits for these, and loading compares them."""
        side = self.config.image_size
        return (torch.randint(256, (1, 3, side, side), dtype=torch.uint8),)
