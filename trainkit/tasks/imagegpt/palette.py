"""ImageGPT's colours: fitted by k-means, or read from a file."""

from pathlib import Path

import numpy as np
import torch
from einops import rearrange
from torch import Tensor

from trainkit.data.sets import ImageSet
from trainkit.errors import UserError, blame
from trainkit.seeds import generator

RANGES = {"unit": (0, 1), "signed": (-1, 1), "bytes": (0, 255)}
PALETTE_PIXELS = 2**17  # k-means sees about this many


def fit_palette(images: ImageSet, colours: int) -> Tensor:
    """k-means centres, (colours, 3) in [-1, 1]. The seed is its own, so that runs on the same data share a palette."""
    from sklearn.cluster import KMeans  # slow to import

    pixels = rearrange(images.sample(max(64, 2**22 // images.framing.side**2)), "b c y x -> (b y x) c")
    some = pixels[torch.randperm(len(pixels), generator=generator("palette"))[:PALETTE_PIXELS]]
    distinct, counts = np.unique(some.numpy(), axis=0, return_counts=True)
    if len(distinct) < colours:
        distinct, counts = np.unique(pixels.numpy(), axis=0, return_counts=True)
    if len(distinct) < colours:
        raise UserError(f"--n-clusters {colours} is more than the {len(distinct)} colours found in the data: lower it")
    centres = KMeans(colours, max_iter=50, random_state=0).fit(distinct / 127.5 - 1, sample_weight=counts)
    palette = torch.from_numpy(centres.cluster_centers_).float().clamp(-1, 1)
    return palette[palette.sum(1).argsort()]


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
