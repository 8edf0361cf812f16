"""Sampling images from VAR, a group at a time. Axes: b batch, l tokens, v codes, p the side of the finest map."""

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
    cached: bool = True  # false runs all earlier groups again for each new one, and gives the same result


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


def choose_codes(
    logits: Tensor, noise: Tensor, codebook: Tensor, settings: Sampling, progress: float
) -> tuple[Tensor, Tensor]:
    """The tokens and their vectors. `progress` goes from 0 at the first scale to 1 at the last."""
    if settings.cfg:
        labelled, unlabelled = logits.chunk(2)
        logits = (1 + settings.cfg * progress) * labelled - settings.cfg * progress * unlabelled
    logits = filter_logits(logits, settings.top_k, settings.top_p)
    if not settings.more_smooth:
        ids = draw(logits, noise)
        return ids, codebook[ids]
    noisy = (1 + progress) * logits - (-noise.clamp(min=1e-20).log()).log()
    weights = (noisy / max(0.27 * (1 - 0.95 * progress), 0.005)).softmax(-1)
    return weights.argmax(-1), (weights @ codebook).float()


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
    tokens = torch.zeros(len(labels), sum(model.lengths), dtype=torch.long, device=device)
    coarse = torch.zeros(*tokens.shape, config.z_channels, device=device)
    codes = torch.zeros_like(coarse)
    start = 0  # how many tokens have been sampled
    for scale, length in enumerate(model.lengths):
        this_scale = slice(start, start + length)
        coarse[:, this_scale] = quantiser.shrink(f_hat, scale)
        progress = scale / max(1, len(model.lengths) - 1)
        noise_shape = (length, config.vocab_size) if settings.more_smooth else (length,)
        noise = torch.stack([torch.rand(noise_shape, generator=stream) for stream in streams]).to(device)

        for positions in model.groups.order[this_scale].split(model.groups.lengths[scale]):
            if settings.cached:
                inputs = model.groups(coarse, codes, positions if scale else slice(0))
                logits = model(rows, inputs.repeat(copies, 1, 1), caches, start)
            else:
                inputs = model.groups(coarse, codes, slice(model.lengths[0], this_scale.stop))
                logits = model(rows, inputs.repeat(copies, 1, 1))[:, positions]
            own_noise = noise[:, positions - this_scale.start]
            ids, vectors = choose_codes(logits, own_noise, quantiser.embedding.weight, settings, progress)
            if given is not None:
                kept = given[:, positions]
                ids = kept.where(kept >= 0, ids)
                vectors = quantiser.embedding(ids).where(kept[..., None] >= 0, vectors)
            tokens[:, positions] = ids
            codes[:, positions] = vectors
            start += len(positions)
        f_hat = f_hat + quantiser.spread(codes[:, this_scale], scale)
    model.train(training)
    return tokens, f_hat
