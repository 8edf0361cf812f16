"""Generating and completing images with ImageGPT, as sample_imagegpt.py and the pipeline do."""

from torch import Tensor

from models.imagegpt import ImageGPT
from trainkit.errors import UserError
from trainkit.seeds import sample_noise


def check_can_sample(model: ImageGPT, name: str) -> None:
    if model.config.objective == "bert":
        raise UserError(f"{name} has the BERT objective, and cannot sample images: give a causal model")
    if not model.lm_head.weight.any():
        raise UserError(f"{name} cannot sample: first train its head, with pretrain_imagegpt.py --init-from")


def rows_to_show(keep: float, side: int) -> int:
    """Of an image that is to be completed."""
    rows = round(keep * side)
    if not 0 <= rows < side:
        raise UserError(f"keeping {keep} leaves none of the {side} rows to complete: give a share from 0 to below 1")
    return rows


def generate(model: ImageGPT, prefixes: Tensor, indices: Tensor, seed: int, temperature: float, top_k: int) -> Tensor:
    """(b, fewer than t) tokens to go on from -> (b, 3, side, side) uint8. Each depends on the seed and its index."""
    noise = sample_noise(seed, indices.tolist(), model.config.image_size**2).to(prefixes.device)
    return model.paint(model.sample(noise, prefixes, temperature, top_k))
