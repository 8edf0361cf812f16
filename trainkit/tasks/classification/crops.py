"""torchvision's RandomResizedCrop and flip for a whole batch, as two matrix products on its device."""

import torch
from torch import Tensor
from torchvision.transforms import v2

from trainkit.launch.devices import to_device


def random_window(side: int, least_share: float, flip: bool) -> list[int]:
    """Top, left, height, width and whether to mirror: what those two transforms would draw from the global stream."""
    image = torch.empty(0, side, side)
    window = v2.RandomResizedCrop(side, scale=(least_share, 1)).make_params([image])
    is_mirrored = flip and bool(torch.rand(1) < 0.5)
    return [window["top"], window["left"], window["height"], window["width"], is_mirrored]


def _weights(starts: Tensor, lengths: Tensor, places: Tensor, source: int) -> Tensor:
    """(b, side, source): bilinear with antialiasing, from each window to the pixels' centres in `places`."""
    scales = lengths / places.shape[-1]
    pixels = torch.arange(source, device=starts.device) + 0.5 - starts
    weights = 1 - (pixels - places[..., None] * scales).abs() / scales.clamp(min=1)
    weights = weights.clamp(min=0) * ((pixels > 0) & (pixels < lengths))
    return weights / weights.sum(-1, keepdim=True)


def resized_crops(images: Tensor, windows: list[list[int]], side: int) -> Tensor:
    """(b, 3, y, x) uint8, and a `random_window` for each -> (b, 3, side, side) uint8."""
    values = to_device(torch.tensor(windows, dtype=torch.float32), images.device)
    top, left, height, width, is_mirrored = values.T[..., None, None]
    places = torch.arange(side, device=images.device) + 0.5
    down = _weights(top, height, places, images.shape[2])
    across = _weights(left, width, torch.where(is_mirrored[:, 0] > 0, side - places, places), images.shape[3])
    return (down[:, None] @ images.float() @ across.mT[:, None]).round().to(torch.uint8)
