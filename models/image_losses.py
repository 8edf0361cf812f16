"""The losses that make a tokenizer sharp: a perceptual one, and an adversarial one, whose discriminator reads pixels
(Esser et al. 2021) or a frozen network's features (Sauer et al. 2021).

Images are (b, 3, side, side) in [-1, 1].
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

__all__ = [
    "Discriminator",
    "FirstStage",
    "PerceptualLoss",
    "Stages",
    "adaptive_weight",
    "feature_discriminator",
    "fooling_loss",
    "hinge_loss",
    "pixel_loss",
]

IMAGENET_MEAN = (0.485, 0.456, 0.406)  # what hub backbones expect
IMAGENET_STD = (0.229, 0.224, 0.225)


class _Frozen(nn.Module):
    """A pretrained backbone, which sees the images at `side`."""

    mean: Tensor
    std: Tensor

    def __init__(self, backbone: nn.Module, side: int) -> None:
        super().__init__()
        self.backbone = backbone.eval().requires_grad_(False)
        self.side = side
        self.register_buffer("mean", torch.tensor(IMAGENET_MEAN).view(3, 1, 1))
        self.register_buffer("std", torch.tensor(IMAGENET_STD).view(3, 1, 1))

    def pixel_values(self, images: Tensor) -> Tensor:
        pixels = F.interpolate(images / 2 + 0.5, self.side, mode="bilinear")
        return (pixels - self.mean) / self.std


class PerceptualLoss(_Frozen):
    """The cosine distance between a frozen backbone's features of two batches, over its layers and places."""

    def features(self, images: Tensor) -> list[Tensor]:
        return self.backbone(pixel_values=self.pixel_values(images), output_hidden_states=True).hidden_states[1:]

    def forward(self, images: Tensor, targets: Tensor) -> Tensor:
        distances = []
        for ours, theirs in zip(self.features(images), self.features(targets), strict=True):
            channels = -1 if ours.ndim == 3 else 1  # last in a transformer, and first in a convolutional network
            distances.append(1 - F.cosine_similarity(ours, theirs, channels).mean())
        return torch.stack(distances).mean()


class Discriminator(nn.Module):
    """Judges overlapping patches. It has group norm, so that an image's verdict does not depend on its batch."""

    def __init__(self, side: int, width: int) -> None:
        super().__init__()
        halvings = max(1, min(3, int(math.log2(side)) - 3))  # 2 at 32 pixels; VQGAN has 3
        layers: list[nn.Module] = [nn.Conv2d(3, width, 4, stride=2, padding=1), nn.LeakyReLU(0.2)]
        for level in range(1, halvings + 1):
            kernel, stride = (4, 2) if level < halvings else (3, 1)
            layers.append(nn.Conv2d(width, 2 * width, kernel, stride, padding=1, bias=False))
            width *= 2
            layers += [nn.GroupNorm(math.gcd(8, width), width), nn.LeakyReLU(0.2)]
        self.layers = nn.Sequential(*layers, nn.Conv2d(width, 1, 3, padding=1))

    def forward(self, images: Tensor) -> Tensor:
        """-> (b, patches), above 0 for what it takes to be real."""
        return self.layers(images).flatten(1).float()


class FirstStage(_Frozen):
    """A timm ResNet's features at a quarter of `side`. Deeper ones cost more, and gave no better samples."""

    def __init__(self, resnet: Any, side: int) -> None:
        super().__init__(nn.Sequential(resnet.conv1, resnet.bn1, resnet.act1, resnet.maxpool, resnet.layer1), side)
        self.channels = resnet.feature_info[1]["num_chs"]

    def forward(self, images: Tensor) -> Tensor:
        return self.backbone(self.pixel_values(images)).float()


def feature_discriminator(channels: int, width: int) -> nn.Sequential:
    """(b, channels, y, x) -> (b, regions). A verdict is a mean over 8 x 8 places, and does not depend on the batch."""
    return nn.Sequential(
        nn.GroupNorm(1, channels),
        nn.Conv2d(channels, width, 1),
        nn.LeakyReLU(0.2),
        nn.Conv2d(width, width, 3, stride=2, padding=1),
        nn.LeakyReLU(0.2),
        nn.Conv2d(width, 1, 1),
        nn.AvgPool2d(4, ceil_mode=True),
        nn.Flatten(),
    )


class Stages(_Frozen):
    """A timm ResNet's features at a quarter, an eighth and a sixteenth of `side`."""

    def __init__(self, resnet: Any, side: int) -> None:
        super().__init__(nn.ModuleList([FirstStage(resnet, side).backbone, resnet.layer2, resnet.layer3]), side)

    def forward(self, images: Tensor) -> list[Tensor]:
        maps = []
        x = self.pixel_values(images).contiguous(memory_format=torch.channels_last)
        for stage in self.backbone.children():
            x = stage(x)
            maps.append(x.float())
        return maps


def pixel_loss(images: Tensor, targets: Tensor) -> Tensor:
    return F.l1_loss(images, targets) + F.mse_loss(images, targets)


def hinge_loss(real: Tensor, fake: Tensor) -> Tensor:
    """The discriminator's, from its verdicts."""
    return ((1 - real).relu().mean() + (1 + fake).relu().mean()) / 2


def fooling_loss(discriminator: nn.Module, images: Tensor) -> Tensor:
    """The tokenizer's. Its gradient reaches the images, and not the discriminator's weights."""
    weights = {name: weight.detach() for name, weight in discriminator.named_parameters()}
    return -torch.func.functional_call(discriminator, weights, (images,)).mean()


def adaptive_weight(gradients: Tensor) -> Tensor:
    """(2, ...) gradients of the image loss and the fooling loss -> the factor that makes the second as long."""
    image, fooling = gradients.flatten(1).norm(dim=1)
    return (image / (fooling + 1e-4 * image)).nan_to_num(0, 0)  # an fp16 overflow is the scaler's to handle
