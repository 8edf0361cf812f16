"""VAR's multi-scale residual quantiser (Tian et al. 2024, arXiv 2404.02905), under the official parameter names.

Each scale, from coarse to fine, quantises what the coarser ones have left unexplained.
Axes: b batch, z a code's width, p the side of the finest map, l the tokens of all scales, v codes.
"""

import math
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from models.precision import full_precision

__all__ = ["Quantised", "Quantiser", "VQVAEConfig"]

# The published lists of scales, by image side.
SCALES = {
    "256": (1, 2, 3, 4, 5, 6, 8, 10, 13, 16),
    "512": (1, 2, 3, 4, 6, 9, 13, 18, 24, 32),
    "1024": (1, 2, 3, 4, 5, 7, 9, 12, 16, 21, 27, 36, 48, 64),
}


@dataclass(frozen=True)
class VQVAEConfig:
    """The defaults are the official tokenizer's."""

    vocab_size: int = 4096
    z_channels: int = 32
    ch: int = 160  # channels at full resolution
    ch_mult: tuple[int, ...] = (1, 1, 2, 2, 4)  # each level's width, in units of ch; each level halves the side
    num_res_blocks: int = 2  # in each level of the encoder; the decoder has one more
    patch_nums: tuple[int, ...] = SCALES["256"]  # the side of each token map
    share_quant_resi: int = 4  # refining convolutions that the scales share; 0 is one each
    quant_resi: float = 0.5  # the refined share of a scale's output
    beta: float = 0.25  # the weight of the commitment loss
    using_znorm: bool = False  # choose codes by cosine, not distance
    light: bool = False  # the encoder and decoder of light_vqvae.py

    @property
    def stride(self) -> int:
        return 2 ** (len(self.ch_mult) - 1)

    @property
    def image_size(self) -> int:
        return self.stride * self.patch_nums[-1]


class Quantised(NamedTuple):
    tokens: Tensor  # (b, l): row by row within a map, maps from coarse to fine
    f_hat: Tensor  # (b, z, p, p); its gradient goes straight to the features
    loss: Tensor
    residuals: Tensor  # (b, l, z): the vector that each token stands for


def refiner_indices(refiners: int, scales: int) -> list[int]:
    """The convolution of each scale. The official scales meet ties, which float64's rounding must settle this way."""
    edge = 1 / 2 / refiners
    if refiners == 4:  # as in the official code
        edge = 1 / 3 / refiners
    ticks = np.linspace(edge, 1 - edge, refiners)
    places = [scale / max(1, scales - 1) for scale in range(scales)]  # from 0 to 1, as the ticks are
    return [int(np.abs(ticks - place).argmin()) for place in places]


def averaging_weights(length: int, side: int) -> Tensor:
    """(side, length): each row averages the window that adaptive pooling gives it. Windows may overlap."""
    weights = torch.zeros(side, length)
    for row in range(side):
        start, end = row * length // side, math.ceil((row + 1) * length / side)
        weights[row, start:end] = 1 / (end - start)
    return weights


class Quantiser(nn.Module):
    ema_vocab_hit_SV: Tensor  # (scales, v): a running mean of each code's uses; never affects an output

    def __init__(self, config: VQVAEConfig) -> None:
        super().__init__()
        self.config = config
        shared = config.share_quant_resi
        scales = len(config.patch_nums)
        self.lengths = [side * side for side in config.patch_nums]
        self.register_buffer("ema_vocab_hit_SV", torch.zeros(scales, config.vocab_size))
        for side in config.patch_nums:
            self.register_buffer(f"averaging_{side}", averaging_weights(config.patch_nums[-1], side), persistent=False)

        # The paper's phi_k: a convolution that refines each scale's enlarged codes.
        convs = [nn.Conv2d(config.z_channels, config.z_channels, 3, padding=1) for _ in range(shared or scales)]
        self.refiners = [convs[index] for index in refiner_indices(len(convs), scales)]
        if shared == 0:  # each kind of sharing has other names in the official weights
            self.quant_resi: nn.Module = nn.ModuleList(convs)
        elif shared == 1:
            self.quant_resi = nn.ModuleDict({"qresi": convs[0]})
        else:
            self.quant_resi = nn.ModuleDict({"qresi_ls": nn.ModuleList(convs)})
        self.embedding = nn.Embedding(config.vocab_size, config.z_channels)

    def shrink(self, maps: Tensor, scale: int) -> Tensor:
        """(b, z, p, p) -> (b, tokens of `scale`, z), by averaging."""
        side = self.config.patch_nums[scale]
        if maps.shape[-1] % side == 0:
            means = F.adaptive_avg_pool2d(maps, side)
        else:
            # Apple's MPS cannot pool to such a size. These are sums, as autocast or TF32 would round a matrix product.
            weights = self.get_buffer(f"averaging_{side}")
            across = (maps[..., None, :] * weights).sum(-1)  # (b, z, p, side)
            means = (across[..., None, :, :] * weights[..., None]).sum(-2)  # (b, z, side, side)
        return rearrange(means, "b z y x -> b (y x) z")

    def spread(self, vectors: Tensor, scale: int) -> Tensor:
        """(b, tokens of `scale`, z) -> (b, z, p, p): what this scale adds to f_hat."""
        sides = self.config.patch_nums
        maps = rearrange(vectors, "b (y x) z -> b z y x", x=sides[scale])
        with full_precision(maps.device):
            if scale < len(sides) - 1:
                maps = F.interpolate(maps, sides[-1], mode="bicubic")
            return maps.lerp(self.refiners[scale](maps), self.config.quant_resi)

    @torch.no_grad()
    def nearest(self, vectors: Tensor) -> Tensor:
        """(..., z) -> (...) tokens."""
        codes = self.embedding.weight  # (v, z)
        with full_precision(vectors.device):
            if self.config.using_znorm:
                return F.linear(vectors, F.normalize(codes)).argmax(-1)
            # The squared distance, less the vector's own square, which is the same for every code.
            return F.linear(vectors, -2 * codes, codes.square().sum(1)).argmin(-1)

    def forward(self, features: Tensor) -> Quantised:
        """The paper's Algorithm 1, on (b, z, p, p) features."""
        features = features.float()
        f_hat = torch.zeros_like(features)
        tokens = []
        residuals = []
        losses = []
        for scale in range(len(self.lengths)):
            residual = self.shrink((features - f_hat).detach(), scale)  # (b, this scale's tokens, z)
            ids = self.nearest(residual)
            f_hat = f_hat + self.spread(self.embedding(ids), scale)

            commitment_loss = F.mse_loss(f_hat.detach(), features)  # moves the encoder towards the codes
            codebook_loss = F.mse_loss(f_hat, features.detach())  # and the codes towards the encoder
            losses.append(self.config.beta * commitment_loss + codebook_loss)
            tokens.append(ids)
            residuals.append(residual)

        straight_through = features + (f_hat - features).detach()
        return Quantised(torch.cat(tokens, 1), straight_through, torch.stack(losses).mean(), torch.cat(residuals, 1))

    def partial_sums(self, tokens: Tensor) -> list[Tensor]:
        """(b, l) -> f_hat after each scale."""
        by_scale = tokens.split(self.lengths, 1)
        return list(accumulate(self.spread(self.embedding(ids), scale) for scale, ids in enumerate(by_scale)))

    def teacher_input(self, tokens: Tensor) -> Tensor:
        """(b, l) -> (b, l less the first scale, z): at each scale, all that the coarser ones add up to."""
        inputs = [self.embedding(tokens[:, :0])]  # empty, and the whole result when there is one scale
        for scale, f_hat in enumerate(self.partial_sums(tokens)[:-1], start=1):
            inputs.append(self.shrink(f_hat, scale))
        return torch.cat(inputs, 1)
