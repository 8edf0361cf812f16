"""ImageGPT's colours: fitted by k-means, read from a file, or inherited and then checked against the data."""

from pathlib import Path

import numpy as np
import torch
from einops import rearrange
from torch import Tensor

from models.imagegpt import ImageGPT, nearest_colours
from trainkit.data.sets import ImageSet
from trainkit.errors import UserError, blame
from trainkit.seeds import generator

RANGES = {"unit": (0, 1), "signed": (-1, 1), "bytes": (0, 255)}
PALETTE_PIXELS = 2**17  # k-means sees about this many
# A palette from other data is refused if its RMS error is above all three of these.
LEAST_ERROR = 2.0  # of 255
SHARE_OF_CONTRAST = 0.1  # of the pixels' standard deviation
TIMES_FRESH = 2.0  # the error of a palette that is fitted to the data


def _pixels_of(images: ImageSet) -> tuple[Tensor, Tensor]:
    """Those of a sample of the images, as (n, 3) bytes, and PALETTE_PIXELS of them."""
    sample = images.sample(max(64, 2**22 // images.framing.side**2))
    pixels = rearrange(sample, "b c y x -> (b y x) c")
    # The seed is its own, so that runs on the same data share a palette.
    return pixels, pixels[torch.randperm(len(pixels), generator=generator("palette"))[:PALETTE_PIXELS]]


def _k_means(distinct: np.ndarray, counts: np.ndarray, colours: int) -> Tensor:
    from sklearn.cluster import KMeans  # slow to import

    centres = KMeans(colours, max_iter=50, random_state=0).fit(distinct / 127.5 - 1, sample_weight=counts)
    palette = torch.from_numpy(centres.cluster_centers_).float().clamp(-1, 1)
    return palette[palette.sum(1).argsort()]


def fit_palette(images: ImageSet, colours: int, allow_repeats: bool = False) -> Tensor:
    """k-means centres, (colours, 3) in [-1, 1]. With `allow_repeats`, the data may have fewer colours than that."""
    pixels, some = _pixels_of(images)
    distinct, counts = np.unique(some.numpy(), axis=0, return_counts=True)
    if len(distinct) < colours:
        distinct, counts = np.unique(pixels.numpy(), axis=0, return_counts=True)
    if len(distinct) < colours and not allow_repeats:
        raise UserError(f"--n-clusters {colours} is more than the {len(distinct)} colours found in the data: lower it")
    palette = _k_means(distinct, counts, min(colours, len(distinct)))
    return palette[torch.arange(colours).clamp(max=len(palette) - 1)]  # a repeat is never a pixel's nearest colour


def _error(pixels: Tensor, palette: Tensor) -> float:
    """The RMS error, of 255, with which a palette shows (n, 3) pixels."""
    tokens = nearest_colours(pixels[:, :, None, None], palette).flatten()
    return (127.5 * (palette[tokens] + 1) - pixels).square().mean().sqrt().item()


def check_palette(palette: Tensor, images: ImageSet, way_to_refit: str) -> None:
    """Stop if a palette from other data shows these images much worse than their own would."""
    palette = palette.cpu()
    _, pixels = _pixels_of(images)
    error = _error(pixels, palette)
    contrast = pixels.float().std(0).mean().item()
    if error <= max(LEAST_ERROR, SHARE_OF_CONTRAST * contrast):  # which saves fitting one
        return
    fresh_error = _error(pixels, fit_palette(images, len(palette), allow_repeats=True))
    if error > TIMES_FRESH * fresh_error:
        raise UserError(
            f"the palette is from other data, and shows these images with an RMS error of {error:.1f} of 255, where "
            f"one that is fitted to them has {fresh_error:.1f}. The model would not see what it loses.\n"
            f"To fit a new palette, {way_to_refit}. To use this one all the same, add --keep-palette."
        )


@torch.no_grad()
def replace_palette(model: ImageGPT, palette: Tensor) -> None:
    """Each new colour starts with the embedding and the head's row of the nearest old one."""
    nearest = torch.cdist(palette, model.palette).argmin(1)
    model.wte.weight[:-1] = model.wte.weight[nearest]
    model.lm_head.weight.copy_(model.lm_head.weight[nearest])
    model.palette.copy_(palette)


def read_palette(path: str, value_range: str | None, colours: int) -> Tensor:
    """A (colours, 3) .npy file, brought to [-1, 1]. `value_range` is a key of RANGES."""
    with blame(f"--clusters {path} is not a .npy array of numbers", OSError, ValueError, TypeError, EOFError):
        palette = torch.from_numpy(np.array(np.load(Path(path).expanduser(), mmap_mode="r"), dtype=np.float64))
    if palette.ndim != 2 or palette.shape[1] != 3:
        raise UserError(f"--clusters {path} has the shape {tuple(palette.shape)}, and a palette has (colours, 3)")
    if len(palette) != colours:
        raise UserError(
            f"--clusters {path} has {len(palette)} colours, and the model {colours}: use --n-clusters {len(palette)}"
        )
    least, most = palette.min().item(), palette.max().item()
    fitting = [name for name, (low, high) in RANGES.items() if low - 1e-3 <= least and most <= high + 1e-3]
    span = f"--clusters {path} has values from {least:.3g} to {most:.3g}"
    if not fitting or value_range not in (None, *fitting):
        raise UserError(f"{span}, which is outside {list(RANGES[value_range]) if value_range else 'every range'}")
    if value_range is None and len(fitting) > 1:
        raise UserError(f"{span}: state --clusters-range unit for [0, 1], or signed for [-1, 1]")
    low, high = RANGES[value_range or fitting[0]]
    return ((palette - low) / (high - low) * 2 - 1).float()
