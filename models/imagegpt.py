"""ImageGPT (Chen et al. 2020, "Generative Pretraining from Pixels"): a GPT over an image's colours in raster order.

Axes: b batch, t pixels, d width, h heads, e a head's width, k colours.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from models.pixels import check_pixels, to_pixels
from models.sampling import KVCache, draw, keep_top_k

__all__ = ["MASKED_SHARE", "ImageGPT", "ImageGPTConfig"]

MASKED_SHARE = 0.15  # the probability that the BERT objective hides a pixel


@dataclass(frozen=True)
class ImageGPTConfig:
    image_size: int = 32
    n_clusters: int = 512  # colours in the palette
    hidden_size: int = 512
    n_layers: int = 24
    n_heads: int = 8
    embed_pdrop: float = 0.0
    attn_pdrop: float = 0.0  # of the attention weights
    resid_pdrop: float = 0.0  # of the attention's output
    mlp_pdrop: float = 0.0
    bias: bool = False  # the paper's model has none; one trained in transformers has
    objective: str = "causal"  # or "bert": every pixel sees all the others, and hidden ones are predicted

    def __post_init__(self) -> None:
        if self.hidden_size % self.n_heads:
            raise ValueError(f"n_heads {self.n_heads} does not divide hidden_size {self.hidden_size}")


def nearest_colours(images: Tensor, palette: Tensor) -> Tensor:
    """(b, 3, side, side) pixels in [0, 255], and (k, 3) colours in [-1, 1] -> (b, t) tokens."""
    check_pixels(images)
    all_pixels = rearrange(images, "b c y x -> (b y x) c")
    tokens = []
    for pixels in all_pixels.split(2**24 // len(palette)):  # in parts, which bounds the memory
        # The squared distance, less the pixel's own square, which is the same for every colour.
        # It is not a matrix product, which autocast or TF32 would round.
        distances = palette.square().sum(1)  # (k,), and then (pixels, k)
        for channel, centres in zip((pixels / 127.5 - 1).T, palette.T, strict=True):
            distances = torch.addcmul(distances, channel[:, None], centres, value=-2)
        tokens.append(distances.argmin(1))
    return torch.cat(tokens).view(len(images), -1)


def quick_gelu(x: Tensor) -> Tensor:
    """x sigmoid(1.702 x). Written with SiLU, it keeps one tensor fewer for the backward pass."""
    return F.silu(1.702 * x) / 1.702


class Block(nn.Module):
    """GPT-2's block, with RMSNorm and QuickGELU."""

    def __init__(self, config: ImageGPTConfig) -> None:
        super().__init__()
        self.config = config
        width = config.hidden_size

        def linear(inputs: int, outputs: int, std: float) -> nn.Linear:
            layer = nn.Linear(inputs, outputs, bias=config.bias)
            nn.init.normal_(layer.weight, std=std)
            return layer

        self.ln_1 = nn.RMSNorm(width, eps=1e-5)
        self.ln_2 = nn.RMSNorm(width, eps=1e-5)
        self.qkv = linear(width, 3 * width, std=width**-0.5)
        self.merge = linear(width, width, std=(width * config.n_layers) ** -0.5)
        self.widen = linear(width, 4 * width, std=0.02)
        self.narrow = linear(4 * width, width, std=0.02)

    def dropout(self, x: Tensor, rate: float) -> Tensor:
        """Sampling is bound by the number of calls, so it makes none here."""
        return F.dropout(x, rate) if self.training else x

    def attend(self, x: Tensor, cache: KVCache | None, start: int, mask: Tensor | None) -> Tensor:
        config = self.config
        batch, length, _ = x.shape
        qkv = self.qkv(x).view(batch, length, 3, config.n_heads, -1)  # (b, t, 3, h, e)
        qkv = qkv.permute(2, 0, 3, 1, 4)  # (3, b, h, t, e)
        q, k, v = qkv.unbind()
        if cache is not None:
            k, v = cache.update(k, v, start)  # (b, h, the pixels so far, e)

        # A single later position may see all that the cache returns.
        is_causal = config.objective == "causal" and start == 0
        dropout = config.attn_pdrop if self.training else 0.0
        y = F.scaled_dot_product_attention(q, k, v, mask, dropout, is_causal=is_causal)  # (b, h, t, e)
        return self.merge(y.transpose(1, 2).flatten(2))  # (b, t, d)

    def forward(self, x: Tensor, cache: KVCache | None = None, start: int = 0, mask: Tensor | None = None) -> Tensor:
        """x: (b, t, d), from position 0. With a `cache`, it may instead be the one position at `start`."""
        attended = self.attend(self.ln_1(x), cache, start, mask)
        x = x + self.dropout(attended, self.config.resid_pdrop)
        hidden = quick_gelu(self.widen(self.ln_2(x)))  # (b, t, 4 d)
        return x + self.dropout(self.narrow(hidden), self.config.mlp_pdrop)


class ImageGPT(nn.Module):
    palette: Tensor  # (k, 3) in [-1, 1]

    def __init__(self, config: ImageGPTConfig, palette: Tensor | None = None) -> None:
        """Without a `palette` the colours are evenly spaced greys."""
        super().__init__()
        self.config = config
        self.recompute = False  # activation checkpointing: keep each block's input only
        colours = config.n_clusters
        width = config.hidden_size
        if palette is None:
            palette = torch.linspace(-1, 1, colours)[:, None].repeat(1, 3)
        self.register_buffer("palette", palette.float().contiguous())

        self.wte = nn.Embedding(colours + 1, width)  # the last row is the start token, or stands for a hidden pixel
        self.wpe = nn.Embedding(config.image_size**2, width)
        self.h = nn.ModuleList(Block(config) for _ in range(config.n_layers))
        self.ln_f = nn.RMSNorm(width, eps=1e-5)
        self.lm_head = nn.Linear(width, colours, bias=False)
        nn.init.normal_(self.wte.weight, std=0.02)
        nn.init.normal_(self.wpe.weight, std=0.01)
        nn.init.zeros_(self.lm_head.weight)  # so the first loss is ln(colours)

    def tokenise(self, images: Tensor) -> Tensor:
        """(b, 3, side, side) uint8 -> (b, t), each pixel's nearest colour."""
        return nearest_colours(images, self.palette)

    def paint(self, tokens: Tensor) -> Tensor:
        """(b, t) -> (b, 3, side, side) uint8."""
        colours = to_pixels(self.palette)
        return rearrange(colours[tokens], "b (y x) c -> b c y x", x=self.config.image_size)

    def embed(self, tokens: Tensor, start: int = 0) -> Tensor:
        """(b, t) -> (b, t - start, d). If causal, position i gets pixel i - 1, and position 0 the start token."""
        end = tokens.shape[1]
        if self.config.objective == "causal":
            tokens = F.pad(tokens[:, :-1], (1, 0), value=self.config.n_clusters)
        x = self.wte(tokens[:, start:]) + self.wpe.weight[start:end]
        return F.dropout(x, self.config.embed_pdrop, self.training)

    def forward(self, tokens: Tensor, caches: Sequence[KVCache] | None = None, start: int = 0) -> Tensor:
        """(b, t) -> (b, t - start, k) logits. Those at position i predict token i, from the tokens before it.

        With the BERT objective they predict it from all tokens, of which the hidden ones have the value k.

        Args:
            tokens: an image's first t.
            caches: in sampling, one for each block.
            start: the positions that they hold already: 0, or all but the last.
        """
        x = self.embed(tokens, start)
        mask = None
        if caches and caches[0].fixed_shapes and start > 0:
            mask = x.new_zeros(1, 1, 1, caches[0].length)
            mask[..., start + 1 :].fill_(-math.inf)

        for index, block in enumerate(self.h):
            if caches:
                x = block(x, caches[index], start, mask)
            elif self.recompute and self.training:
                x = checkpoint(block, x, use_reentrant=False)
            else:
                x = block(x)
        return self.lm_head(self.ln_f(x))

    def features(self, tokens: Tensor) -> Tensor:
        """(b, t) -> (b, layers + 1, d): each block's normalised input, then the head's, averaged over the pixels."""
        means = []
        norms = [*(block.get_submodule("ln_1") for block in self.h), self.ln_f]
        # Hooks read them off `forward`, so that an edit there reaches the probe.
        hooks = [norm.register_forward_hook(lambda _, __, output: means.append(output.mean(1))) for norm in norms]
        self(tokens)
        for hook in hooks:
            hook.remove()
        return torch.stack(means, 1).float()

    @torch.no_grad()  # under inference_mode, autocast would cast every weight again for each pixel
    def sample(
        self,
        noise: Tensor,
        prefix: Tensor | None = None,
        temperature: float = 1.0,
        top_k: int = 0,
        fixed_shapes: bool | None = None,
    ) -> Tensor:
        """Return whole images, as (b, t) tokens. It runs in eval mode, whichever mode the model is in.

        Args:
            noise: (b, t), uniform in [0, 1). It is all the randomness, so a row does not depend on the others.
            prefix: (b, fewer than t) tokens to go on from.
            temperature: below 1 favours likely colours.
            top_k: sample from this many likeliest colours; 0 is all.
            fixed_shapes: see `KVCache`. It is on except on a CPU, where reading the cache is most of the work.
        """
        if self.config.objective != "causal":
            raise ValueError("a model with the BERT objective predicts hidden pixels, and cannot sample images")
        if fixed_shapes is None:
            fixed_shapes = noise.device.type != "cpu"
        batch, length = noise.shape
        tokens = torch.zeros(batch, length, dtype=torch.long, device=noise.device)
        known = 0
        if prefix is not None:
            known = prefix.shape[1]
            tokens[:, :known] = prefix

        was_training = self.training
        self.eval()
        caches = [KVCache(length, fixed_shapes) for _ in self.h]
        start = 0  # the first pass reads the whole prefix, and each later one a single pixel
        for position in range(known, length):
            logits = self(tokens[:, : position + 1], caches, start)[:, -1]  # (b, k)
            logits = keep_top_k(logits.float() / temperature, top_k)
            tokens[:, position] = draw(logits, noise[:, position])
            start = position + 1
        self.train(was_training)
        return tokens
