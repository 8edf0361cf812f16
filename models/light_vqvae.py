"""An encoder and a decoder for short runs. They have no norms and no attention, and do most of their work at the
tokens' resolution. A group norm hides an image's brightness and contrast, which the official ones must learn around.
"""

import torch.nn.functional as F
from torch import Tensor, nn

from models.quantiser import VQVAEConfig

__all__: list[str] = []  # VQVAE builds them


class Residual(nn.Module):
    """Starts as the identity, so that a new tokenizer is a linear one."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.block = nn.ModuleList(nn.Conv2d(width, width, 3, padding=1) for _ in range(2))
        nn.init.zeros_(self.block.get_parameter("1.weight"))

    def forward(self, x: Tensor) -> Tensor:
        first, second = self.block
        return x + second(F.silu(first(F.silu(x))))


def light_encoder(config: VQVAEConfig) -> nn.Sequential:
    """One convolution reads overlapping patches, a patch for each token of the last scale."""
    width = config.ch * config.ch_mult[-1]
    stride = config.stride
    return nn.Sequential(
        nn.Conv2d(3, width, 2 * stride, stride, padding=stride // 2),
        *(Residual(width) for _ in range(config.num_res_blocks)),
        nn.Conv2d(width, config.z_channels, 1),
    )


def light_decoder(config: VQVAEConfig) -> nn.Sequential:
    """It doubles the side by bilinear interpolation, which leaves no edges between patches."""
    width, *finer_widths = (config.ch * factor for factor in reversed(config.ch_mult))
    layers = nn.Sequential(nn.Conv2d(config.z_channels, width, 3, padding=1))
    layers.extend(Residual(width) for _ in range(config.num_res_blocks + 1))
    for finer in finer_widths:
        layers.extend([nn.Conv2d(width, finer, 1), nn.Upsample(scale_factor=2, mode="bilinear"), Residual(finer)])
        width = finer
    layers.conv_out = nn.Conv2d(width, 3, 3, padding=1)
    return layers
