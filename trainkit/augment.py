"""Augmentation of a whole batch on its device. Each image's change follows from its own row of noise."""

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor


def crop_and_flip(images: Tensor, noise: Tensor, padding: int, flip: bool) -> Tensor:
    """Pad with black, cut out a window of the old size, and mirror half of the images: all in one gather.

    images: (batch, channels, side, side); noise: (batch, at least 3) in [0, 1), for across, down and the mirror.
    """
    batch, _, side, _ = images.shape
    padded = F.pad(rearrange(images, "b c h w -> b h w c"), (0, 0, *[padding] * 4))
    left, top = (noise[:, :2] * (2 * padding + 1)).long().unbind(1)
    span = torch.arange(side, device=images.device)
    columns = left[:, None] + (torch.where(noise[:, 2:3] < 0.5, span.flip(0), span) if flip else span)
    rows = top[:, None] + span + torch.arange(batch, device=images.device)[:, None] * padded.shape[1]
    places = rows[:, :, None] * padded.shape[2] + columns[:, None, :]
    pixels = padded.flatten(0, 2).index_select(0, places.flatten())
    return rearrange(pixels, "(b h w) c -> b c h w", b=batch, h=side)
