"""torchvision's RandomResizedCrop and flip for a whole batch, as two matrix products on its device."""

import math

import torch
from torch import Tensor

from trainkit.launch.devices import to_device

TRIES = 10  # for a window that fits, as in torchvision
WINDOW_NOISE = 2 * TRIES + 3  # the random numbers of one window


def random_windows(noise: Tensor, side: int, least_share: float, flip: bool) -> Tensor:
    """(b, WINDOW_NOISE) uniform numbers -> (b, 5): top, left, height, width and whether to mirror."""
    shares, ratios, places, coins = noise.split([TRIES, TRIES, 2, 1], 1)
    lengths = side * (least_share + (1 - least_share) * shares).sqrt()
    stretches = torch.exp((ratios - 0.5) * math.log(4 / 3))  # the root of an aspect ratio from 3/4 to 4/3
    sizes = torch.stack([lengths / stretches, lengths * stretches], 2).round()  # (b, TRIES, 2)
    fits = ((sizes > 0) & (sizes <= side)).all(2)
    sizes = sizes[torch.arange(len(noise)), fits.byte().argmax(1)].where(fits.any(1, keepdim=True), side)
    corners = (places * (side - sizes + 1)).floor()
    return torch.cat([corners, sizes, (coins < 0.5) & flip], 1)


def _weights(starts: Tensor, lengths: Tensor, places: Tensor, source: int) -> Tensor:
    """(b, side, source): bilinear with antialiasing, from each window to the pixels' centres in `places`."""
    scales = lengths / places.shape[-1]
    pixels = torch.arange(source, device=starts.device) + 0.5 - starts
    weights = 1 - (pixels - places[..., None] * scales).abs() / scales.clamp(min=1)
    weights = weights.clamp(min=0) * ((pixels > 0) & (pixels < lengths))
    return weights / weights.sum(-1, keepdim=True)


def resized_crops(images: Tensor, windows: Tensor, side: int) -> Tensor:
    """(b, 3, y, x) uint8, and their `random_windows` -> (b, 3, side, side) uint8."""
    values = to_device(windows, images.device)
    top, left, height, width, is_mirrored = values.T[..., None, None]
    places = torch.arange(side, device=images.device) + 0.5
    down = _weights(top, height, places, images.shape[2])
    across = _weights(left, width, torch.where(is_mirrored[:, 0] > 0, side - places, places), images.shape[3])
    return (down[:, None] @ images.float() @ across.mT[:, None]).round().to(torch.uint8)
