"""Generating and repainting images with VAR, as sample_var.py and the pipeline do."""

from collections.abc import Sequence

import torch
from torch import Tensor

from models.var import VAR
from models.var_sampling import Sampling, kept_tokens, sample
from models.vqvae import VQVAE
from trainkit.data.images import Framing, Item, read_squares
from trainkit.errors import UserError
from trainkit.seeds import generator

BATCH = 32  # images at once, on each process


def parse_labels(words: Sequence[str | int], names: Sequence[str]) -> list[int]:
    """A class's name wins over a number that is written as text. "No class" is -1."""
    known: dict[str | int, int] = {"none": -1}
    for index in range(-1, len(names)):
        known |= {index: index, str(index): index}
    known |= {name: index for index, name in enumerate(names)}
    if unknown := [word for word in words if word not in known]:
        raise UserError(
            f"there is no class {unknown[0]!r}: give a name such as {names[0]}, 0 to {len(names) - 1}, or none"
        )
    return [known[word] for word in words] or list(range(len(names)))


def tokens_to_keep(vae: VQVAE, box: Sequence[float], mask: Item | None) -> Tensor:
    """(l,) true outside the box of left, top, right and bottom from 0 to 1, or else where the mask is dark."""
    scales = vae.config.patch_nums
    side = scales[-1]
    if mask is not None:
        keep = read_squares([mask], Framing(side))[0].float().mean(0) < 127.5
    else:
        left, top, right, bottom = (round(edge * side) for edge in box)
        keep = torch.ones(side, side, dtype=torch.bool)
        keep[top:bottom, left:right] = False
    if keep.all():
        raise UserError(f"the part to repaint covers none of the {side}x{side} tokens: make it larger")
    return kept_tokens(keep, scales)


def generate(
    model: VAR, vae: VQVAE, labels: Tensor, indices: Tensor, seed: int, settings: Sampling, given: Tensor | None = None
) -> Tensor:
    """(b, 3, side, side) uint8. Each image depends on the seed and its index, and `given` is as in `sample`."""
    streams = [generator(seed, "sample", index) for index in indices.tolist()]
    _, f_hat = sample(model, vae.quantize, labels, streams, settings, given)
    return vae.paint(f_hat).contiguous()
