"""ImageGPT (Chen et al. 2020, "Generative Pretraining from Pixels"): a GPT over an image's colours in raster order.

Axes: b batch, t pixels, d width, h heads, e a head's width, k colours.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from models.pixels import to_pixels
from models.sampling import draw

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
    """(b, 3, side, side) pixels in [0, 255], and (k, 3) in [-1, 1] -> (b, t)."""
    tokens = []
    for pixels in rearrange(images, "b c y x -> (b y x) c").split(2**24 // len(palette)):
        # Not a matrix product, which autocast or TF32 would round.
        distances = palette.square().sum(1)
        for channel, centres in zip((pixels / 127.5 - 1).T, palette.T, strict=True):
            distances = torch.addcmul(distances, channel[:, None], centres, value=-2)
        tokens.append(distances.argmin(1))
    return torch.cat(tokens).view(len(images), -1)


class Block(nn.Module):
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
        self.qkv = linear(width, 3 * width, width**-0.5)
        self.merge = linear(width, width, (width * config.n_layers) ** -0.5)
        self.widen = linear(width, 4 * width, 0.02)
        self.narrow = linear(4 * width, width, 0.02)

    def forward(self, x: Tensor, cache: Tensor | None = None, start: int = 0, mask: Tensor | None = None) -> Tensor:
        """x: (b, t, d), either from position 0 or one position at `start`. cache: (2, b, h, all pixels, e).

        With `mask`, (1, 1, 1, all pixels), that one position reads the whole cache, and the mask hides what is to come.
        """
        config = self.config
        qkv = rearrange(self.qkv(self.ln_1(x)), "b t (n h e) -> n b h t e", n=3, h=config.n_heads)
        q, k, v = qkv.unbind()
        if cache is not None:
            end = start + x.shape[1]
            cache[:, :, :, start:end] = qkv[1:]
            k, v = (cache[:, :, :, :end] if mask is None else cache).unbind()
        dropout = config.attn_pdrop * self.training
        y = F.scaled_dot_product_attention(
            q, k, v, mask, dropout, is_causal=start == 0 and config.objective == "causal"
        )
        x = x + F.dropout(self.merge(rearrange(y, "b h t e -> b t (h e)")), config.resid_pdrop, self.training)
        y = F.silu(1.702 * self.widen(self.ln_2(x))) / 1.702  # x sigmoid(1.702 x), keeping one tensor fewer
        return x + F.dropout(self.narrow(y), config.mlp_pdrop, self.training)

    def next_pixel(self, x: Tensor, cache: Tensor, position: int) -> Tensor:
        """`forward` for (b, d) at one position, in as few calls as it takes, as on a CPU those are half of its time."""
        qkv = self.qkv(self.ln_1(x)).view(len(x), 3, self.config.n_heads, -1).transpose(0, 1)
        cache[:, :, :, position] = qkv[1:]
        keys, values = cache.flatten(1, 2)[:, :, : position + 1].unbind()
        queries = (qkv[0] * keys.shape[2] ** -0.5).view(len(keys), 1, -1)
        scores = torch.bmm(queries, keys.mT)
        x = x + self.merge(torch.bmm(scores.softmax(-1), values).view_as(x))
        y = self.widen(self.ln_2(x))
        return x + self.narrow((1.702 * y).sigmoid_().mul_(y))


class ImageGPT(nn.Module):
    palette: Tensor  # (k, 3) in [-1, 1]

    def __init__(self, config: ImageGPTConfig, palette: Tensor | None = None) -> None:
        """Without a `palette` the colours are evenly spaced greys."""
        super().__init__()
        self.config = config
        colours = config.n_clusters
        width = config.hidden_size
        self.recompute = False  # activation checkpointing: keep each block's input only
        greys = torch.linspace(-1, 1, colours)[:, None].repeat(1, 3)
        self.register_buffer("palette", greys if palette is None else palette.float().contiguous())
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

    def embed(self, tokens: Tensor) -> Tensor:
        """In a causal model, position i gets pixel i - 1, and position 0 the start token."""
        if self.config.objective == "causal":
            tokens = F.pad(tokens[:, :-1], (1, 0), value=self.config.n_clusters)
        x = self.wte(tokens) + self.wpe.weight[: tokens.shape[1]]
        return F.dropout(x, self.config.embed_pdrop, self.training)

    def forward(self, tokens: Tensor) -> Tensor:
        """(b, t) -> (b, t, k) logits. Those at position i predict token i, from the tokens before it.

        With the BERT objective they predict it from all tokens, of which the hidden ones have the value k.
        """
        x = self.embed(tokens)
        for block in self.h:
            x = checkpoint(block, x, use_reentrant=False) if self.recompute and self.training else block(x)
        return self.lm_head(self.ln_f(x))

    def features(self, tokens: Tensor) -> Tensor:
        """(b, t) -> (b, layers + 1, d): each block's normalised input, then the head's, averaged over the pixels."""
        x = self.embed(tokens)
        means = []
        for block in self.h:
            means.append(block.get_submodule("ln_1")(x).mean(1))
            x = block(x)
        return torch.stack([*means, self.ln_f(x).mean(1)], 1).float()

    @torch.no_grad()  # under inference_mode, autocast would cast every weight again for each pixel
    def sample(
        self,
        noise: Tensor,
        prefix: Tensor | None = None,
        temperature: float = 1.0,
        top_k: int = 0,
        fixed_shapes: bool | None = None,
    ) -> Tensor:
        """Continue `prefix` (b, fewer than t) to whole images (b, t), in eval mode.

        noise: (b, t), uniform in [0, 1). It is all the randomness, so a row's result does not depend on the others.
        With `fixed_shapes` every pixel attends to the whole cache, so that a GPU plans its kernels once. That is the
        default except on a CPU, where reading the cache is most of the work.
        """
        config = self.config
        if config.objective != "causal":
            raise ValueError("a model with the BERT objective predicts hidden pixels, and cannot sample images")
        batch, length = noise.shape
        known = 0 if prefix is None else prefix.shape[1]
        training = self.training
        self.eval()
        tokens = torch.zeros(batch, length, dtype=torch.long, device=noise.device)
        if prefix is not None:
            tokens[:, :known] = prefix

        x = self.embed(tokens[:, : known + 1])
        dtype = self.lm_head(x[:, :1]).dtype  # what autocast makes of a layer's output
        shape = (config.n_layers, 2, batch, config.n_heads, length, config.hidden_size // config.n_heads)
        caches = noise.new_zeros(shape, dtype=dtype).unbind()
        if fixed_shapes is None:
            fixed_shapes = noise.device.type != "cpu"
        hidden = noise.new_full((1, 1, 1, length), -math.inf, dtype=dtype)

        blocks: list[Any] = list(self.h)
        for block, cache in zip(blocks, caches, strict=True):
            x = block(x, cache)
        x = x[:, -1]

        for position in range(known, length):
            if position > known:
                x = self.wte(tokens[:, position - 1]) + self.wpe.weight[position]
                hidden[..., : position + 1].zero_()
                for block, cache in zip(blocks, caches, strict=True):
                    if fixed_shapes:
                        x = block(x[:, None], cache, position, hidden)[:, 0]
                    else:
                        x = block.next_pixel(x, cache, position)
            logits = self.lm_head(self.ln_f(x)).float() / temperature
            if 0 < top_k < config.n_clusters:
                logits = logits.masked_fill(logits < logits.topk(top_k).values[:, -1:], -math.inf)
            tokens[:, position] = draw(logits, noise[:, position])
        self.train(training)
        return tokens
