"""Any of timm's architectures with random weights, behind the same normalisation as our own classifiers."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from models.pixels import check_pixels

__all__ = ["TimmClassifier", "TimmClassifierConfig"]


@dataclass(frozen=True)
class TimmClassifierConfig:
    name: str
    classes: tuple[str, ...]
    image_size: int
    mean: tuple[float, ...]  # of each channel, in [0, 1]
    std: tuple[float, ...]


class TimmClassifier(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, config: TimmClassifierConfig) -> None:
        import timm  # slow to import

        super().__init__()
        if config.name not in timm.list_models():  # nor is it then a hub id, whose config would be downloaded
            raise ValueError("timm has no such architecture; timm.list_models() gives their names")
        self.config = config
        self.register_buffer("mean", 255 * torch.tensor(config.mean).view(3, 1, 1), persistent=False)
        self.register_buffer("std", 255 * torch.tensor(config.std).view(3, 1, 1), persistent=False)
        is_sized = getattr(timm.get_pretrained_cfg(config.name), "fixed_input_size", False)  # as a ViT is
        size = {"img_size": config.image_size} if is_sized else {}
        self.network = timm.create_model(config.name, num_classes=len(config.classes), **size)

    @property
    def head_names(self) -> tuple[str, ...]:
        """How the names of the weights that depend on the classes begin."""
        names = self.network.pretrained_cfg["classifier"]
        return tuple(f"network.{name}." for name in ([names] if isinstance(names, str) else names))

    def forward(self, images: Tensor) -> Tensor:
        """(b, 3, h, w) pixels in [0, 255], of any dtype -> (b, classes) logits."""
        check_pixels(images)
        pixels = (images - self.mean) / self.std
        # On a CPU, strided 1x1 convolutions can get wrong gradients with channels last: see Shortcut in resnet.py.
        return self.network(pixels.contiguous() if pixels.is_cpu else pixels)

    def example_inputs(self) -> tuple[Tensor]:
        """A saved model keeps its logits for these, and loading compares them."""
        side = self.config.image_size
        return (torch.randint(256, (1, 3, side, side), dtype=torch.uint8),)
