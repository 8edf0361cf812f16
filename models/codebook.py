"""Keeping a codebook in use: codes that nothing chooses any more are moved onto the data.

Axes: b batch, l the tokens of all scales, z a code's width, v codes.
"""

import torch
from torch import Tensor

from models.quantiser import Quantiser

__all__ = ["count_uses", "revive_codes", "track_usage"]

USAGE_DECAY = 0.9
DEAD_BELOW = 0.02  # a code is dead when its running use falls below this share of the mean


def count_uses(quantiser: Quantiser, tokens: Tensor) -> Tensor:
    """(b, l) -> (scales, v)."""
    hits = torch.zeros_like(quantiser.ema_vocab_hit_SV)
    for row, ids in zip(hits, tokens.split(quantiser.lengths, 1), strict=True):
        row.index_add_(0, ids.flatten(), row.new_ones(ids.numel()))
    return hits


def track_usage(quantiser: Quantiser, hits: Tensor) -> None:
    quantiser.ema_vocab_hit_SV.lerp_(hits, 1 - USAGE_DECAY)


@torch.no_grad()
def revive_codes(quantiser: Quantiser, residuals: Tensor, stream: torch.Generator) -> None:
    """Move dead codes onto some of the (b, l, z) vectors that were just quantised."""
    codes = quantiser.embedding.weight
    usage = quantiser.ema_vocab_hit_SV
    vectors = residuals.flatten(0, 1)
    picks = torch.randperm(max(len(vectors), len(codes)), generator=stream)[: len(codes)] % len(vectors)
    # Plain backgrounds give many near-equal vectors, between which rounding would choose. The jitter parts them.
    jitter = 0.05 * vectors.std() * torch.randn(codes.shape, generator=stream).to(codes.device)
    dead = usage.sum(0) < DEAD_BELOW * usage.sum(0).mean()
    codes.copy_(torch.where(dead[:, None], vectors[picks] + jitter, codes))
    usage.copy_(torch.where(dead, 0.2 * usage.mean(1, keepdim=True), usage))  # enough for about twenty steps' grace
