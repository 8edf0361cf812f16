"""Find the unreadable images of a dataset that is read from disk, so that an evaluation can leave them out.

That has to come before its pass: `gather_for_metrics` needs batches of equal size, and the dataset's true length.
"""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import torch
from accelerate import Accelerator
from accelerate.utils import gather_object

from trainkit.data.bad_images import TooManyBad, too_many
from trainkit.data.batches import InOrder
from trainkit.data.images import BadImage, open_image
from trainkit.data.sets import ImageSet
from trainkit.data.sources.scan import size_and_time
from trainkit.launch.options import DataOptions

CHUNK = 256  # images for each process


def screening(accelerator: Accelerator, options: DataOptions, order: InOrder) -> Iterator[None]:
    """Leave the unreadable images out of `order`, and note them in it. Waits for all processes.

    It yields after each chunk, so that a run can stop. A file is decoded again only if it has changed since last time.
    """
    images = order.examples
    if not isinstance(images, ImageSet) or not images.streamed:
        return

    def fault(position: int) -> tuple[int, str, str] | None:
        item = images.items[int(images.rows[position])]
        stamp = size_and_time(item) if isinstance(item, str | Path) else "in a table"
        try:
            if order.stamps.get(position) != stamp:
                open_image(item)
        except BadImage as error:
            return position, error.name, error.reason
        order.stamps[position] = stamp
        return None

    mine: list[tuple[int, str, str]] = []
    step = CHUNK * accelerator.num_processes
    with ThreadPoolExecutor(max(1, options.workers)) as pool:  # Pillow decodes without Python's lock
        for first in range(0, len(images), step):
            positions = range(len(images))[first : first + step][accelerator.process_index :: accelerator.num_processes]
            mine += filter(None, pool.map(fault, positions))
            yield
    found = sorted(gather_object(mine))

    order.faults = {name: reason for _, name, reason in found}
    if reason := too_many(order.faults, len(images), options.max_bad_share):
        raise TooManyBad(reason)
    readable = torch.ones(len(images), dtype=torch.bool)
    readable[[position for position, _, _ in found]] = False
    order.positions = readable.nonzero()[:, 0]


def drop_unreadable(accelerator: Accelerator, options: DataOptions, images: ImageSet) -> ImageSet:
    """For a pass that is no part of a run. The result's `bad` has what was dropped. Waits for all processes."""
    order = InOrder(images)
    list(screening(accelerator, options, order))
    if order.positions is None:
        return images
    return replace(images.subset(order.positions), bad=images.bad.reporting(order.faults, training=False))
