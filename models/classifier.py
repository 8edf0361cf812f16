"""Any of transformers' image classifiers, as a function of pixels and as a backbone under a linear head.

Axes: b batch, d features, k classes.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from models.imagegpt import nearest_colours
from models.pixels import check_pixels

__all__ = ["Classifier", "Preprocessing"]


@dataclass(frozen=True)
class Preprocessing:
    """What a model's image processor does: make a square, cut out its centre, and map the colours."""

    square: int  # the side of that square
    side: int  # and of the centre, which the network sees
    stretch: bool  # the square is the whole image, and not its middle
    resample: int  # Pillow's number for the filter
    scale: tuple[float, ...]  # for each of the network's channels, from pixels in [0, 255]
    offset: tuple[float, ...]
    bgr: bool = False
    palette: list[list[float]] | None = None  # ImageGPT's, which reads each pixel's nearest colour
    to_even: bool = False  # whether half of an odd margin is rounded to even, or down
    padding: tuple[Any, ...] = ()  # if it pads: the resized length, whether that is the longer side's, and the colour


class Classifier(nn.Module):
    """It is meant to stay in eval mode, so that batch norm keeps its statistics and dropout is off."""

    scale: Tensor
    offset: Tensor
    palette: Tensor

    def __init__(self, network: Any, preprocessing: Preprocessing) -> None:
        """Raises ValueError, or whatever the network does, if it cannot read such images."""
        super().__init__()
        self.network = network
        self.preprocessing = preprocessing
        self.register_buffer("scale", torch.tensor(preprocessing.scale).view(3, 1, 1), persistent=False)
        self.register_buffer("offset", torch.tensor(preprocessing.offset).view(3, 1, 1), persistent=False)
        self.register_buffer("palette", torch.tensor(preprocessing.palette or []), persistent=False)
        self.eval()
        self.head_names = self._find_heads()

    @property
    def heads(self) -> list[Any]:
        """The last layer. A distilled network has two, and averages them."""
        return [self.get_submodule(name) for name in self.head_names]

    @property
    def width(self) -> int:
        return sum(head.weight.shape[1] for head in self.heads)

    def head_parameters(self) -> list[nn.Parameter]:
        return [parameter for head in self.heads for parameter in head.parameters()]

    def backbone_parameters(self) -> list[nn.Parameter]:
        of_head = set(self.head_parameters())
        return [parameter for parameter in self.parameters() if parameter not in of_head]

    @property
    def batch_norms(self) -> list[nn.Module]:
        return [module for module in self.modules() if isinstance(module, nn.modules.batchnorm._BatchNorm)]

    def forward(self, inputs: Tensor) -> Tensor:
        """(b, 3, square or side, the same) pixels in [0, 255], or their (b, d) features -> (b, k) logits."""
        if inputs.ndim == 4:
            check_pixels(inputs)
            return self._logits(inputs)
        pairs = zip(self.heads, inputs.split([head.weight.shape[1] for head in self.heads], 1), strict=True)
        return torch.stack([F.linear(part, head.weight.flatten(1), head.bias) for head, part in pairs]).mean(0)

    def example_inputs(self) -> tuple[Tensor]:
        """A saved model keeps its logits for these, and loading compares them."""
        return (self._example().byte(),)

    def features(self, images: Tensor, whole: bool = False) -> Tensor:
        """(b, d): what the head reads. With `whole`, images of any size are resized, and none of them is cut off."""
        check_pixels(images)
        if whole:
            side = self.preprocessing.side
            images = F.interpolate(images.float(), side, mode="bicubic", antialias=True).clamp(0, 255)
        calls, _ = self._watch(self.heads, images)
        return torch.cat([inputs for _, inputs, _ in calls], 1).float()

    @torch.no_grad()
    def set_head(self, weight: Tensor, bias: Tensor) -> None:
        """Make the logits `features @ weight.T + bias`."""
        parts = weight.split([head.weight.shape[1] for head in self.heads], 1)
        for head, part in zip(self.heads, parts, strict=True):
            head.weight.copy_(len(parts) * part.view_as(head.weight))
            if head.bias is not None:
                head.bias.copy_(bias)

    def freeze_unused(self) -> None:
        """DDP would wait for the gradient of a parameter that classifying does not use, such as a mask token."""
        self._logits(self._example()).sum().backward()
        for parameter in self.parameters():
            parameter.requires_grad_(parameter.grad is not None)
        self.zero_grad()

    def freeze_first(self, share: float) -> None:
        """That share of the backbone's tensors. The backward pass then ends before it reaches their layers."""
        backbone = self.backbone_parameters()
        nn.ParameterList(backbone[: round(share * len(backbone))]).requires_grad_(False)

    def _example(self) -> Tensor:
        side = self.preprocessing.side
        return (torch.arange(3 * side * side) % 251).view(1, 3, side, side).to(self.scale.device)

    def _logits(self, images: Tensor) -> Tensor:
        side = self.preprocessing.side
        half = (images.shape[-1] - side) / 2
        margin = round(half) if self.preprocessing.to_even else int(half)
        images = images[:, :, margin : margin + side, margin : margin + side]
        if self.preprocessing.palette:
            return self.network(nearest_colours(images, self.palette), use_cache=False).logits
        if self.preprocessing.bgr:
            images = images.flip(1)
        return self.network((images * self.scale + self.offset).contiguous()).logits

    def _watch(self, layers: list[Any], images: Tensor) -> tuple[list[tuple[Any, Tensor, Tensor]], Tensor]:
        """Each call of one of `layers`, with its input and output, and then the logits."""
        calls = []

        def note(layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
            calls.append((layer, inputs[0].flatten(1), output.flatten(1)))

        hooks = [layer.register_forward_hook(note) for layer in layers]
        try:
            return calls, self._logits(images)
        finally:
            for hook in hooks:
                hook.remove()

    @torch.no_grad()
    def _find_heads(self) -> list[str]:
        """Every architecture has its own name for them, so they are known by what they compute."""
        linear = {module: name for name, module in self.named_modules() if isinstance(module, nn.Linear | nn.Conv2d)}
        classes = self.network.config.num_labels
        calls, logits = self._watch([layer for layer in linear if len(layer.weight) == classes], self._example())
        calls = [call for call in calls if call[2].shape == logits.shape]
        for last in (calls[-1:], calls[-2:]):
            if last and torch.allclose(torch.stack([output for _, _, output in last]).mean(0), logits, atol=1e-7):
                return [linear[layer] for layer, _, _ in last]
        raise ValueError("its logits do not come from a linear layer")
