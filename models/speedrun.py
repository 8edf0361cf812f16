"""The network of the CIFAR-10 speedrun (Jordan 2024, arXiv 2404.00498): a whitening stem and six convolutions.

Axes: b batch, c channels, h height, w width.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from models.pixels import check_pixels
from models.resnet import norm_layer

__all__ = ["MIN_SIDE", "MUON_RATE", "STEM_SHARE", "SpeedNet", "SpeedNetConfig", "parameter_groups"]

MIN_SIDE = 9  # the stem takes one pixel, and three poolings halve the rest
STEM_SHARE = 3 / 8  # of the run; after that the stem's bias is frozen
# airbench94's, for a loss that is summed over the batch
MUON_RATE = 0.24
BIAS_RATE = 0.053
HEAD_RATE = 0.67


@dataclass(frozen=True)
class SpeedNetConfig:
    classes: tuple[str, ...]
    image_size: int = 32  # the side that it was trained on
    mean: tuple[float, ...] = (0.5, 0.5, 0.5)  # of each channel, for pixels in [0, 1]
    std: tuple[float, ...] = (0.25, 0.25, 0.25)
    norm: str = "batch"  # or "group"
    width: int = 64  # channels of the first group; the other two have four times as many
    trained_on: str = ""  # identifies the training data


def convolution(inputs: int, outputs: int) -> nn.Module:
    layer = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
    nn.init.dirac_(layer.weight[:inputs])  # the first filters pass their input on, in place of a residual connection
    return layer


def shift_only_norm(kind: str, channels: int) -> nn.Module:
    layer = nn.BatchNorm2d(channels, eps=1e-12, momentum=0.4) if kind == "batch" else norm_layer(kind, channels)
    layer.get_parameter("weight").requires_grad_(False)
    return layer


class Group(nn.Module):
    def __init__(self, inputs: int, outputs: int, norm: str) -> None:
        super().__init__()
        self.conv1 = convolution(inputs, outputs)
        self.norm1 = shift_only_norm(norm, outputs)
        self.conv2 = convolution(outputs, outputs)
        self.norm2 = shift_only_norm(norm, outputs)

    def forward(self, x: Tensor) -> Tensor:
        if x.is_cpu and all(side % 2 and side < 16 for side in x.shape[2:]):
            # Pooling drops the last row and column of an odd side, which here are up to a quarter of the products.
            x = F.conv2d(F.pad(x, (1, 0, 1, 0)), self.conv1.get_parameter("weight"))
        else:
            x = self.conv1(x)
        x = F.gelu(self.norm1(F.max_pool2d(x, 2)))
        return F.gelu(self.norm2(self.conv2(x)))


class SpeedNet(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, config: SpeedNetConfig) -> None:
        super().__init__()
        self.config = config
        self.stem_frozen = False  # true spares the backward pass through the largest activations
        width = config.width
        norm = config.norm
        self.register_buffer("mean", 255 * torch.tensor(config.mean).view(3, 1, 1), persistent=False)
        self.register_buffer("std", 255 * torch.tensor(config.std).view(3, 1, 1), persistent=False)
        self.stem_weight = nn.Parameter(torch.randn(24, 3, 2, 2), requires_grad=False)  # set by `whiten`
        self.stem_bias = nn.Parameter(torch.zeros(24))
        self.groups = nn.Sequential(
            Group(24, width, norm), Group(width, 4 * width, norm), Group(4 * width, 4 * width, norm)
        )
        self.fc = nn.Linear(4 * width, len(config.classes), bias=False)
        self.fc.weight.data /= self.fc.weight.data.std()

    @torch.no_grad()
    def whiten(self, images: Tensor) -> None:
        """Make the stem decorrelate the 2x2 patches of (b, 3, h, w) pixels in [0, 255]."""
        moment = torch.zeros(12, 12, dtype=torch.float64)
        for some in images.split(100):
            patches = rearrange(F.unfold((some - self.mean) / self.std, 2), "b patch places -> patch (b places)")
            moment += patches.double() @ patches.double().T / (len(images) * patches.shape[1] / len(some))
        values, vectors = torch.linalg.eigh(moment)
        filters = (vectors / (values + 5e-4).sqrt()).T
        # Grey images leave eight directions empty, and normalising a constant channel blows the gradients up.
        if (empty := values < 1e-7).any():
            filters[empty] = F.normalize(torch.randn(int(empty.sum()), int((~empty).sum())).double()) @ filters[~empty]
        filters = filters.reshape(12, 3, 2, 2)
        self.stem_weight.copy_(torch.cat([filters, -filters]))  # both signs, as the GELU keeps only one

    def forward(self, images: Tensor) -> Tensor:
        """(b, 3, h, w) pixels in [0, 255], of any dtype -> (b, classes) logits."""
        check_pixels(images)
        bias = self.stem_bias.detach() if self.stem_frozen else self.stem_bias
        x = self.groups(F.gelu(F.conv2d((images - self.mean) / self.std, self.stem_weight, bias)))
        logits = self.fc(F.max_pool2d(x, x.shape[2:]).flatten(1)) / self.fc.in_features
        return logits + 0 * self.stem_bias.sum()  # DDP waits for every parameter's gradient

    def example_inputs(self) -> tuple[Tensor]:
        """A saved model keeps its logits for these, and loading compares them."""
        side = self.config.image_size
        return (torch.randint(256, (1, 3, side, side), dtype=torch.uint8),)


def parameter_groups(model: SpeedNet, batch_size: int, momentum: float, decay: float) -> list[dict[str, Any]]:
    """For `Muon` and a mean loss. A group has `scale` times Muon's learning rate, `until` a share of the run."""

    def plain(parameters: list[Tensor], rate: float, **more: float) -> dict[str, Any]:
        scale = rate / MUON_RATE * batch_size
        return dict(params=parameters, scale=scale, momentum=momentum, weight_decay=decay / rate, **more)

    trained: list[Tensor] = [parameter for parameter in model.groups.parameters() if parameter.requires_grad]
    return [
        plain([model.stem_bias], BIAS_RATE, until=STEM_SHARE),
        plain([parameter for parameter in trained if parameter.ndim == 1], BIAS_RATE),
        plain([model.fc.weight], HEAD_RATE),
        dict(params=[parameter for parameter in trained if parameter.ndim == 4], momentum=0.6, orthogonal=True),
    ]
