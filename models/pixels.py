"""Between a network's range of values and an image file's."""

import math
from typing import Any

import torch
from torch import Tensor

__all__ = ["check_pixels", "psnr", "squared_errors", "ssim", "to_pixels"]


def to_pixels(images: Tensor) -> Tensor:
    """[-1, 1] -> uint8."""
    return (127.5 * (images.float() + 1)).round().clamp(0, 255).byte()


def check_pixels(images: Tensor) -> None:
    """Refuse floats that are not in [0, 255], as those in [0, 1] and normalised ones are."""
    if not images.is_floating_point() or images.is_meta or torch.compiler.is_compiling():
        return
    brightest = images.detach().abs().max()
    are_pixels = (brightest == 0) | ~(brightest < 3)
    problem = "this model takes pixels in [0, 255], and these are all below 3: pass uint8, or 255 times [0, 1]"
    if torch.is_grad_enabled() and not images.is_cpu:
        torch._assert_async(are_pixels, problem)  # so that training does not wait for the device
    elif not are_pixels:
        raise ValueError(problem)


def squared_errors(images: Tensor, targets: Tensor) -> Tensor:
    """(b, 3, y, x) in [-1, 1], and uint8 -> each image's mean squared error in [0, 1], once it is rounded to 8 bits."""
    return ((to_pixels(images).float() - targets) / 255).square().mean((1, 2, 3))


def psnr(errors: Tensor) -> float:
    """The peak signal-to-noise ratio in dB of a whole dataset's `squared_errors`, at most 100."""
    return -10 * math.log10(max(1e-10, errors.cpu().double().mean().item()))


def ssim(images: Tensor, targets: Tensor, mask: Tensor | None = None) -> Tensor:
    """(b, 3, y, x) uint8 -> each image's structural similarity, with the window of Wang et al. 2004.

    With a (y, x) mask it is the mean over the windows that lie wholly on true pixels, and NaN if there are none.
    """
    from scipy.ndimage import minimum_filter  # these two are slow to import
    from skimage.metrics import structural_similarity

    window = min(11, (min(images.shape[2:]) - 1) | 1)  # odd, and no larger than the image
    settings: dict[str, Any] = dict(win_size=window, gaussian_weights=True, use_sample_covariance=False, full=True)
    pairs = zip(images.cpu().numpy(), targets.cpu().numpy(), strict=True)
    maps = (structural_similarity(*pair, data_range=255, channel_axis=0, **settings)[1] for pair in pairs)
    kept = torch.ones(images.shape[2:], dtype=torch.bool) if mask is None else mask.cpu()
    whole = minimum_filter(kept.numpy(), window, mode="constant")
    values = [each[:, whole].mean() if whole.any() else math.nan for each in maps]
    return torch.tensor(values, dtype=torch.float32, device=images.device)
