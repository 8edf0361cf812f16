"""A model's preprocessing: from the data, or by showing test images to a processor, whose settings vary too much."""

from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from models.classifier import Preprocessing
from trainkit.data.sets import ImageSet

CARD_HEIGHT = 512
CARD_WIDTH = 1024


def measure(processor: Any) -> Preprocessing:
    """Raises ValueError for a processor that does not make squares."""
    timm = getattr(processor, "data_config", None)
    palette = getattr(processor, "clusters", None)
    settings = {} if palette is None else {"do_color_quantize": False}

    def process(card: Image.Image) -> Tensor:
        return processor(card, return_tensors="pt", **settings)["pixel_values"][0].double()

    def answer_to(colour: str) -> Tensor:
        answer = process(Image.new("RGB", (CARD_WIDTH, CARD_HEIGHT), colour))
        middle = answer[:, answer.shape[1] // 2, answer.shape[2] // 2]
        if timm is None and not torch.allclose(answer, middle[:, None, None], atol=0.05):
            raise ValueError("it pads images, which only timm's can do here: make its crop no larger than its size")
        return middle

    offset = answer_to("black")
    scale = (answer_to("white") - offset) / 255
    bgr = bool((answer_to("red") - offset).abs().argmax() == 2)

    # Red rises from left to right, and green from top to bottom, so their slopes tell how much of the card is kept.
    down, across = np.mgrid[:CARD_HEIGHT, :CARD_WIDTH]
    ramps = np.stack([256 * across // CARD_WIDTH, 256 * down // CARD_HEIGHT, 0 * down], 2).astype(np.uint8)
    seen = (process(Image.fromarray(ramps)) - offset[:, None, None]) / scale[:, None, None]
    _, height, side = seen.shape
    if height != side:
        raise ValueError("its preprocessing does not make square images")
    kept_width = _rise(seen[2 if bgr else 0].mean(0)) / 256
    kept_height = _rise(seen[1].mean(1)) / 256

    padding = _padding(timm, side) if timm else ()
    return Preprocessing(
        square=side if padding else max(side, round(side / kept_height)),
        side=side,
        stretch=not padding and kept_width > 0.75 * kept_height,  # or it is a half, as the card is twice as wide
        resample=Image.Resampling[timm["interpolation"].upper()] if timm else int(processor.resample),
        scale=tuple(scale.tolist()),
        offset=tuple(offset.tolist()),
        bgr=bgr,
        palette=None if palette is None else torch.as_tensor(palette).tolist(),
        to_even=timm is not None,
        padding=padding,
    )


def _padding(settings: dict[str, Any], side: int) -> tuple[Any, ...]:
    """As timm's `transforms_imagenet_eval` pads: with the mean colour under `border`, and else with black."""
    length = int(side / settings["crop_pct"])
    if settings.get("crop_mode") == "border":
        return length, True, tuple(round(255 * mean) for mean in settings["mean"])
    if length < side and settings.get("crop_mode") == "squash":
        raise ValueError("it both stretches and pads images: set its crop_pct to 1")
    return (length, False, (0, 0, 0)) if length < side else ()


def _rise(values: Tensor) -> float:
    """Of the straight line through them, from edge to edge. A filter bends the two ends."""
    return len(values) * float(np.polyfit(np.arange(len(values))[1:-1], values[1:-1].numpy(), 1)[0])


def resized(processor: Any, config: Any, side: int) -> Any:
    """A processor like this one that ends at `side`. timm keeps these settings in `config`, which is changed too."""
    if config.model_type == "timm_wrapper":
        config.pretrained_cfg = {**config.pretrained_cfg, "input_size": [3, side, side]}
        config.pretrained_cfg.pop("test_input_size", None)
        return type(processor)(config.pretrained_cfg, config.architecture)
    factor = side / measure(processor).side
    settings = processor.to_dict()
    for name in ("size", "crop_size"):
        if settings.get(name):
            settings[name] = {edge: round(factor * length) for edge, length in dict(settings[name]).items() if length}
    return type(processor).from_dict(settings)


def channel_statistics(images: ImageSet) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Each channel's mean and standard deviation in [0, 1], from a fixed sample of about ten million pixels."""
    count = max(16, 10**7 // images.framing.side**2)
    pixels = images.sample(count)
    counts = torch.stack([channel.flatten().bincount(minlength=256) for channel in pixels.unbind(1)]).double()
    shares = counts / counts.sum(1, keepdim=True)
    levels = torch.arange(256).double() / 255
    mean = shares @ levels
    variance = (shares * (levels - mean[:, None]) ** 2).sum(1)
    std = variance.sqrt().clamp(min=1 / 255)
    return tuple(mean.round(decimals=4).tolist()), tuple(std.round(decimals=4).tolist())
