"""Augmentation of a whole batch on its device. Each image's change follows from its own row of noise."""

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from trainkit.run.batches import Noise


def crop_and_flip(images: Tensor, noise: Tensor, padding: int, flip: bool, speedrun: bool = False) -> Tensor:
    """Shift each image at random, and mirror half of them. It is one gather on their device.

    Args:
        images: (batch, channels, side, side).
        noise: `batch.noise`.
        padding: the most pixels by which an image shifts. Black fills the gap.
        flip: whether to mirror.
        speedrun: fill the gap with a reflection, and mirror each image in every other epoch.
    """
    batch, _, side, _ = images.shape
    span = torch.arange(side, device=images.device)
    shifts = 2 * padding + 1
    left, top = (noise[:, Noise.ACROSS : Noise.DOWN + 1, None] * shifts).long().unbind(1)
    rows = top + span
    if flip:
        coin = noise[:, Noise.ALTERNATING if speedrun else Noise.MIRROR, None]
        span = torch.where(coin < 0.5, span.flip(0), span)
    columns = left + span

    source = rearrange(images, "b c h w -> b h w c")
    if speedrun:
        rows = _reflect(rows - padding, side)
        columns = _reflect(columns - padding, side)
    else:
        source = F.pad(source, (0, 0, padding, padding, padding, padding))
    _, height, width, _ = source.shape
    rows = rows + torch.arange(batch, device=images.device)[:, None] * height
    places = rows[:, :, None] * width + columns[:, None, :]
    pixels = source.flatten(0, 2).index_select(0, places.flatten())
    return rearrange(pixels, "(b h w) c -> b c h w", b=batch, h=side)


def _reflect(places: Tensor, side: int) -> Tensor:
    """Fold places that lie past either edge back inside."""
    last = side - 1
    return last - (last - places.abs()).abs()
