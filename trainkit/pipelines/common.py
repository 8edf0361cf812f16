"""What goes into a pipeline and what comes out: paths or PIL images, one or a list of them."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor

from trainkit.data.images import Framing, as_item, read_squares
from trainkit.errors import UserError
from trainkit.run.records import read_record

Picture = str | os.PathLike | Image.Image
Pictures = Picture | Sequence[Picture]
BATCH = 64
SEED = 42  # the scripts' default


class Source(NamedTuple):
    folder: Path
    device: torch.device
    model_class: Any = None
    tokenizer_class: Any = None

    def framing(self, side: int, **settings: Any) -> Framing:
        """With the white level and the bands that the model was trained with."""
        record = read_record(self.folder)
        return Framing(side, white=record.white_level, bands=record.bands, **settings)


def as_list(images: Pictures) -> list[Picture]:
    return list(images) if isinstance(images, list | tuple) else [images]  # type: ignore[list-item]


def like(images: Pictures, results: Any) -> Any:
    """One result for one image, and all of them for a list."""
    return results if isinstance(images, list | tuple) else results[0]


@torch.no_grad()
def in_batches(
    function: Callable[[Tensor], Tensor], images: Pictures, framing: Framing, device: torch.device
) -> Tensor:
    """`function` of (batch, 3, side, side) uint8, with a row for each image, on the CPU."""
    pictures = as_list(images)
    if not pictures:
        raise UserError("the list of images is empty")
    rows = []
    for first in range(0, len(pictures), BATCH):
        items = [as_item(picture, framing.white) for picture in pictures[first : first + BATCH]]
        rows.append(function(read_squares(items, framing).to(device)).cpu())
    return torch.cat(rows)


def as_images(pixels: Tensor) -> list[Image.Image]:
    return [Image.fromarray(each) for each in pixels.permute(0, 2, 3, 1).contiguous().cpu().numpy()]


def check_count(count: Any) -> None:
    if not isinstance(count, int) or count < 1:
        raise UserError(f"count should be the number of images to generate, and is {count!r:.60}")
