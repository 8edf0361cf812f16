"""Sampling images from VAR, one scale at a time. Axes: b batch, l tokens, v codes, p the side of the finest map."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from models.quantiser import Quantiser
from models.sampling import draw
from models.var import VAR

__all__ = ["Sampling", "kept_tokens", "sample"]


@dataclass(frozen=True)
class Sampling:
    cfg: float = 1.5  # guidance at the last scale, rising from none at the first; 0 is off
    top_k: int = 0
    top_p: float = 0.0
    more_smooth: bool = False  # mix codes by a Gumbel softmax instead of choosing one
    cached: bool = True  # false runs all coarser scales again for each new one, and gives the same result


def filter_logits(logits: Tensor, top_k: int, top_p: float) -> Tensor:
    """Sets the codes that top-k and then top-p rule out to -inf. Either is off at 0, and the best code stays."""
    if 0 < top_k < logits.shape[-1]:
        logits = logits.masked_fill(logits < logits.topk(top_k).values[..., -1:], -math.inf)
    if top_p > 0:
        ascending, order = logits.sort()
        dropped = ascending.softmax(-1).cumsum(-1) <= 1 - top_p
        dropped[..., -1] = False
        logits = logits.masked_fill(dropped.scatter(-1, order, dropped), -math.inf)
    return logits


def kept_tokens(keep: Tensor, patch_nums: Sequence[int]) -> Tensor:
    """(p, p), 1 where the source image stays -> (l,) bool. A 1x1 map is always kept."""
    maps = (F.interpolate(keep[None, None].float(), side, mode="bilinear") for side in patch_nums)
    return torch.cat([(each.flatten() > 0.5) | (each.numel() == 1) for each in maps])


@torch.no_grad()
def sample(
    model: VAR,
    quantiser: Quantiser,
    labels: Tensor,
    streams: Sequence[torch.Generator],
    settings: Sampling,
    given: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns the tokens (b, l), and f_hat for the decoder. Runs in eval mode, whichever mode the model is in.

    labels: (b,), negative for "no class". streams: a CPU generator for each row, so that no row depends on another.
    given: (b, l) tokens to keep, and -1 where they are to be drawn.
    """
    config = model.config
    device = labels.device
    training = model.training
    model.eval()
    no_class = torch.full_like(labels, config.num_classes)
    copies = 2 if settings.cfg else 1
    rows = torch.cat([labels.where(labels >= 0, no_class), no_class][:copies])
    caches = None
    if settings.cached:
        unit = torch.ones(1, 1, dtype=model.pos_start.dtype, device=device)
        dtype = F.linear(unit, unit).dtype  # what autocast makes of a layer's output
        shape = (config.depth, 2, len(rows), config.num_heads, sum(model.lengths), config.embed_dim // config.num_heads)
        caches = torch.empty(shape, dtype=dtype, device=device)

    f_hat = torch.zeros(len(labels), config.z_channels, *[config.patch_nums[-1]] * 2, device=device)
    inputs = torch.zeros(len(rows), 0, config.z_channels, device=device)
    tokens = []
    start = 0
    for scale, length in enumerate(model.lengths):
        if scale:
            new = quantiser.shrink(f_hat, scale).repeat(copies, 1, 1)
            inputs = new if settings.cached else torch.cat([inputs, new], 1)
        logits = model(rows, inputs, caches, start if settings.cached else 0)[:, -length:]
        progress = scale / max(1, len(model.lengths) - 1)
        if settings.cfg:
            labelled, unlabelled = logits.chunk(2)
            logits = (1 + settings.cfg * progress) * labelled - settings.cfg * progress * unlabelled
        logits = filter_logits(logits, settings.top_k, settings.top_p)

        noise_shape = (length, config.vocab_size) if settings.more_smooth else (length,)
        noise = torch.stack([torch.rand(noise_shape, generator=stream) for stream in streams]).to(device)
        if settings.more_smooth:
            noisy = (1 + progress) * logits - (-noise.clamp(min=1e-20).log()).log()
            weights = (noisy / max(0.27 * (1 - 0.95 * progress), 0.005)).softmax(-1)
            ids = weights.argmax(-1)
            vectors = (weights @ quantiser.embedding.weight).float()
        else:
            ids = draw(logits, noise)
            vectors = quantiser.embedding(ids)
        if given is not None:
            kept = given[:, start : start + length]
            ids = kept.where(kept >= 0, ids)
            vectors = quantiser.embedding(ids).where(kept[..., None] >= 0, vectors)
        f_hat = f_hat + quantiser.spread(vectors, scale)
        start = start + length
        tokens.append(ids)
    model.train(training)
    return torch.cat(tokens, 1), f_hat
