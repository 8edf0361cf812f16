"""VAR's tokenizer (Tian et al. 2024, arXiv 2404.02905), under the official parameter names.

Axes: b batch, c channels, y and x a map's rows and columns, z a code's width, p the finest map's side,
l the tokens of all scales.
"""

import math
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from models.light_vqvae import light_decoder, light_encoder
from models.pixels import check_pixels, to_pixels
from models.quantiser import Quantised, Quantiser, VQVAEConfig

__all__ = ["VQVAE"]


def norm(channels: int) -> nn.GroupNorm:
    groups = 32  # the official count, which narrow tokenizers cannot have
    if channels % groups:
        groups = math.gcd(channels, 4)
    return nn.GroupNorm(groups, channels, eps=1e-6)


def conv(inputs: int, outputs: int) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 3, padding=1)


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.norm1 = norm(inputs)
        self.conv1 = conv(inputs, outputs)
        self.norm2 = norm(outputs)
        self.conv2 = conv(outputs, outputs)
        self.nin_shortcut = nn.Identity() if inputs == outputs else nn.Conv2d(inputs, outputs, 1)

    def forward(self, x: Tensor) -> Tensor:
        y = self.conv1(F.silu(self.norm1(x)))
        return self.nin_shortcut(x) + self.conv2(F.silu(self.norm2(y)))


class Attention(nn.Module):
    """One head, over all places of a map."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = norm(width)
        self.qkv = nn.Conv2d(width, 3 * width, 1)
        self.proj_out = nn.Conv2d(width, width, 1)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = rearrange(self.qkv(self.norm(x)), "b (n c) y x -> n b 1 (y x) c", n=3).contiguous()
        y = F.scaled_dot_product_attention(q, k, v)
        return x + self.proj_out(rearrange(y, "b 1 (y x) c -> b c y x", x=x.shape[-1]))


class Level(nn.Module):
    """Residual blocks at one resolution, then the step to the next: `resize` is "down", "up" or None."""

    def __init__(self, inputs: int, width: int, blocks: int, attention: bool, resize: str | None) -> None:
        super().__init__()
        self.resize = resize
        input_widths = [inputs] + [width] * (blocks - 1)
        self.block = nn.ModuleList(Residual(each, width) for each in input_widths)
        self.attn = nn.ModuleList(Attention(width) if attention else nn.Identity() for _ in range(blocks))
        if resize == "down":
            self.downsample = nn.ModuleDict({"conv": nn.Conv2d(width, width, 3, stride=2)})
        elif resize == "up":
            self.upsample = nn.ModuleDict({"conv": conv(width, width)})

    def forward(self, x: Tensor) -> Tensor:
        for block, attention in zip(self.block, self.attn, strict=True):
            x = attention(block(x))
        if self.resize == "down":
            x = self.downsample["conv"](F.pad(x, (0, 1, 0, 1)))  # (b, c, y / 2, x / 2)
        elif self.resize == "up":
            x = self.upsample["conv"](F.interpolate(x, scale_factor=2))  # (b, c, 2 y, 2 x)
        return x


def middle(width: int) -> nn.Sequential:
    layers = nn.Sequential()
    layers.block_1 = Residual(width, width)
    layers.attn_1 = Attention(width)
    layers.block_2 = Residual(width, width)
    return layers


class Encoder(nn.Module):
    def __init__(self, config: VQVAEConfig) -> None:
        super().__init__()
        widths = [config.ch * factor for factor in config.ch_mult]
        blocks = config.num_res_blocks
        self.conv_in = conv(3, config.ch)
        self.down = nn.Sequential()
        *finer, coarsest = pairwise([config.ch, *widths])  # each level's input width and its own
        for inputs, width in finer:
            self.down.append(Level(inputs, width, blocks, attention=False, resize="down"))
        self.down.append(Level(*coarsest, blocks, attention=True, resize=None))
        self.mid = middle(widths[-1])
        self.norm_out = norm(widths[-1])
        self.conv_out = conv(widths[-1], config.z_channels)

    def forward(self, x: Tensor) -> Tensor:
        x = self.conv_in(x)  # (b, ch, side, side)
        x = self.mid(self.down(x))  # (b, the last width, p, p)
        return self.conv_out(F.silu(self.norm_out(x)))  # (b, z, p, p)


class Decoder(nn.Module):
    def __init__(self, config: VQVAEConfig) -> None:
        super().__init__()
        widths = [config.ch * factor for factor in config.ch_mult]
        last = len(config.ch_mult) - 1
        self.conv_in = conv(config.z_channels, widths[-1])
        self.mid = middle(widths[-1])
        self.up = nn.ModuleList()  # from fine to coarse, so it runs backwards
        for index, (inputs, width) in enumerate(zip([*widths[1:], widths[-1]], widths, strict=True)):
            resize = "up" if index > 0 else None
            self.up.append(Level(inputs, width, config.num_res_blocks + 1, attention=index == last, resize=resize))
        self.norm_out = norm(widths[0])
        self.conv_out = conv(widths[0], 3)

    def forward(self, x: Tensor) -> Tensor:
        x = self.mid(self.conv_in(x))  # (b, the last width, p, p)
        for level in reversed(self.up):
            x = level(x)
        return self.conv_out(F.silu(self.norm_out(x)))  # (b, 3, side, side)


class VQVAE(nn.Module):
    def __init__(self, config: VQVAEConfig) -> None:
        super().__init__()
        self.config = config
        width = config.z_channels
        if config.light:
            self.encoder: nn.Module = light_encoder(config)
            self.decoder: nn.Module = light_decoder(config)
            self.quantize = Quantiser(config)
            self.quant_conv: nn.Module = nn.Identity()
            self.post_quant_conv: nn.Module = nn.Identity()
        else:
            self.encoder = Encoder(config)
            self.decoder = Decoder(config)
            self.quantize = Quantiser(config)
            self.quant_conv = conv(width, width)
            self.post_quant_conv = conv(width, width)

    def features(self, images: Tensor) -> Tensor:
        """(b, 3, side, side) pixels in [0, 255], of any dtype -> (b, z, p, p)."""
        check_pixels(images)
        if images.device.type != "cpu":
            images = images.contiguous()  # a GPU's group norm would convert channels-last back in every layer
        return self.quant_conv(self.encoder(images / 127.5 - 1))

    def encode(self, images: Tensor) -> Quantised:
        return self.quantize(self.features(images))

    def decode(self, f_hat: Tensor) -> Tensor:
        """(b, z, p, p) -> (b, 3, side, side), about [-1, 1] and not clamped."""
        return self.decoder(self.post_quant_conv(f_hat))

    def forward(self, images: Tensor, noise: float = 0.0) -> tuple[Tensor, Quantised]:
        """Each image's f_hat gets Gaussian noise, of a random level up to `noise` times the batch's deviation.

        A decoder that has learned to remove it also removes the errors of sampled tokens.
        """
        quantised = self.encode(images)
        f_hat = quantised.f_hat
        if noise:
            levels = noise * f_hat.std() * torch.rand(len(f_hat), 1, 1, 1, device=f_hat.device)
            f_hat = f_hat + levels * torch.randn(f_hat.shape, device=f_hat.device)
        return self.decode(f_hat), quantised

    @torch.no_grad()
    def paint(self, f_hat: Tensor) -> Tensor:
        """(b, z, p, p) -> (b, 3, side, side) uint8."""
        return to_pixels(self.decode(f_hat))

    def example_inputs(self) -> tuple[Tensor, Tensor]:
        """For `smooth_forward`: an image, which is a small one if the tokenizer is large, and the tokens of another."""
        config = self.config
        side = min(config.image_size, max(64, 2 * config.stride))
        image = torch.randint(256, (1, 3, side, side), dtype=torch.uint8)
        return image, torch.randint(config.vocab_size, (1, sum(self.quantize.lengths)))

    def smooth_forward(self, images: Tensor, tokens: Tensor) -> tuple[Tensor, ...]:
        """Each part's output, by which a saved model is checked. In `forward`, rounding can choose another code."""
        features = self.features(images)
        side = features.shape[-1]
        f_hat = self.quantize.partial_sums(tokens)[-1]
        decoded = self.decode(f_hat[:, :, :side, :side])

        vectors = rearrange(features, "b z y x -> b (y x) z")
        nearest = self.quantize.embedding(self.quantize.nearest(vectors))
        distances = (vectors - nearest).norm(dim=-1)  # which are equal for two codes that tie
        return features, decoded, distances, self.quantize.teacher_input(tokens)


def infer_config(state: dict[str, Any]) -> VQVAEConfig:
    """The settings that a bare state dict implies. It does not hold the scales."""

    def count(pattern: str) -> int:
        """How many numbered tensors have a name of this pattern."""
        return next(index for index in range(len(state)) if pattern.format(index) not in state)

    ch = len(state["encoder.conv_in.weight"])
    codes, width = state["quantize.embedding.weight"].shape
    levels = range(count("encoder.down.{}.block.0.conv1.weight"))
    factors = tuple(len(state[f"encoder.down.{level}.block.0.conv1.weight"]) // ch for level in levels)
    shared = count("quantize.quant_resi.qresi_ls.{}.weight") or int("quantize.quant_resi.qresi.weight" in state)
    return VQVAEConfig(
        vocab_size=codes,
        z_channels=width,
        ch=ch,
        ch_mult=factors,
        num_res_blocks=count("encoder.down.0.block.{}.conv1.weight"),
        share_quant_resi=shared,
    )
