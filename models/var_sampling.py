"""Sampling images from VAR, a group at a time.

Axes: b batch, l tokens, v codes, z a code's width, p the side of the finest map.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from models.quantiser import Quantiser
from models.sampling import KVCache, draw, keep_top_k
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
    """Set the codes that top-k and then top-p rule out to -inf. Either is off at 0, and the best code stays."""
    logits = keep_top_k(logits, top_k)
    if top_p <= 0:
        return logits
    ascending, order = logits.sort()
    dropped = ascending.softmax(-1).cumsum(-1) <= 1 - top_p
    dropped[..., -1] = False
    dropped = dropped.scatter(-1, order, dropped)  # back in the codes' order
    return logits.masked_fill(dropped, -math.inf)


def kept_tokens(keep: Tensor, patch_nums: Sequence[int]) -> Tensor:
    """(p, p), 1 where the source image stays -> (l,) bool. A 1x1 map is always kept."""
    kept = []
    for side in patch_nums:
        share = F.interpolate(keep[None, None].float(), side, mode="bilinear").flatten()
        kept.append((share > 0.5) | (side == 1))
    return torch.cat(kept)


def choose_codes(
    logits: Tensor, noise: Tensor, codebook: Tensor, settings: Sampling, progress: float
) -> tuple[Tensor, Tensor]:
    """The (b, l) tokens and their (b, l, z) vectors. `progress` goes from 0 at the first scale to 1 at the last."""
    if settings.cfg:  # classifier-free guidance pushes the logits away from those without the class
        labelled, unlabelled = logits.chunk(2)
        guidance = settings.cfg * progress
        logits = (1 + guidance) * labelled - guidance * unlabelled
    logits = filter_logits(logits, settings.top_k, settings.top_p)
    if not settings.more_smooth:
        ids = draw(logits, noise)
        return ids, codebook[ids]

    # A Gumbel softmax, which grows sharper from scale to scale. The constants are the official code's.
    gumbel = -(-noise.clamp(min=1e-20).log()).log()
    temperature = max(0.27 * (1 - 0.95 * progress), 0.005)
    weights = (((1 + progress) * logits + gumbel) / temperature).softmax(-1)  # (b, l, v)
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
    """Return the (b, l) tokens, and f_hat for the decoder. It runs in eval mode, whichever mode the model is in.

    Args:
        model: the transformer.
        quantiser: that of its tokenizer.
        labels: (b,) classes, negative for "no class".
        streams: a CPU generator for each row, so that no row depends on another.
        settings: guidance and filtering.
        given: (b, l) tokens to keep, and -1 where they are to be drawn.
    """
    config = model.config
    device = labels.device
    batch = len(labels)
    total = sum(model.lengths)
    side = config.patch_nums[-1]
    was_training = model.training
    model.eval()

    # With guidance the batch is doubled: once with its classes, and once without.
    no_class = torch.full_like(labels, config.num_classes)
    rows = labels.where(labels >= 0, no_class)
    if settings.cfg:
        rows = torch.cat([rows, no_class])
    copies = len(rows) // batch
    caches = [KVCache(total) for _ in model.blocks]

    f_hat = torch.zeros(batch, config.z_channels, side, side, device=device)  # the sum of the scales so far
    tokens = torch.zeros(batch, total, dtype=torch.long, device=device)
    codes = torch.zeros(batch, total, config.z_channels, device=device)  # the tokens' vectors
    coarse = torch.zeros_like(codes)  # at each position, what the coarser scales add up to
    start = 0  # how many tokens have been sampled
    for scale, length in enumerate(model.lengths):
        this_scale = slice(start, start + length)
        coarse[:, this_scale] = quantiser.shrink(f_hat, scale)
        progress = scale / max(1, len(model.lengths) - 1)
        noise_shape = (length, config.vocab_size) if settings.more_smooth else (length,)
        noise = torch.stack([torch.rand(noise_shape, generator=stream) for stream in streams]).to(device)

        for positions in model.groups.order[this_scale].split(model.groups.lengths[scale]):
            if settings.cached:
                with_input = positions if scale else slice(0)  # the first scale's input is the class
                inputs = model.groups(coarse, codes, with_input)
                logits = model(rows, inputs.repeat(copies, 1, 1), caches, start)
            else:
                inputs = model.groups(coarse, codes, slice(model.lengths[0], this_scale.stop))
                logits = model(rows, inputs.repeat(copies, 1, 1))[:, positions]

            own_noise = noise[:, positions - this_scale.start]
            ids, vectors = choose_codes(logits, own_noise, quantiser.embedding.weight, settings, progress)
            if given is not None:
                is_drawn = given[:, positions] < 0
                ids = torch.where(is_drawn, ids, given[:, positions])
                vectors = torch.where(is_drawn[..., None], vectors, quantiser.embedding(ids))
            tokens[:, positions] = ids
            codes[:, positions] = vectors
            start += len(positions)
        f_hat = f_hat + quantiser.spread(codes[:, this_scale], scale)

    model.train(was_training)
    return tokens, f_hat
