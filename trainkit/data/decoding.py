"""Decode a whole split once, on all the job's cores. A launch that is stopped keeps the chunks that it has finished."""

import shutil
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import torch
from accelerate import Accelerator
from torch import Tensor
from torch.utils.data import DataLoader, Dataset
from tqdm import tqdm

from trainkit.data.images import DECODING, BadImage, Framing, Items, read_square
from trainkit.errors import UserError, rank
from trainkit.launch.environment import local_processes, usable_cores
from trainkit.store.cache import load_cached, try_to_cache
from trainkit.store.files import cache_dir, digest, replacing

Arrays = tuple[np.ndarray, ...]  # each with a row for each image
Unread = dict[int, tuple[str, str]]  # by its row, the name and the fault of each image that cannot be read
QUICK_SECONDS = 2.0  # shorter work is worth neither workers nor files
MOST_WORKERS = 64


def chunks_of(count: int) -> list[range]:
    size = min(1024, max(4, count // 256))
    return [range(count)[first : first + size] for first in range(0, count, size)]


@dataclass
class _Kept(Dataset):
    work: Callable[[range], Arrays]
    folder: Path
    keeps: Callable[[Arrays], bool]

    def __getitem__(self, rows: range) -> Arrays:
        path = self.folder / f"{rows.start}-{rows.stop}.npz"
        with suppress(OSError, ValueError, EOFError, BadZipFile), np.load(path) as stored:  # which has checksums
            return tuple(stored.values())
        arrays = self.work(rows)
        if self.keeps(arrays):
            with suppress(UserError), replacing(path) as draft:  # a full cache only slows the next launch
                np.savez(draft, *arrays)
        return arrays


def in_chunks(
    work: Callable[[range], Arrays],
    chunks: Sequence[range],
    folder: Path,
    title: str,
    sharers: int = 1,
    keeps: Callable[[Arrays], bool] = bool,
) -> list[np.ndarray]:
    """`work` on each chunk, joined. Those that it `keeps` stay in `folder`. `sharers` use this machine's cores."""
    hidden = rank() != 0 or None
    bar = tqdm(total=sum(map(len, chunks)), desc=title, unit="image", leave=False, disable=hidden)
    began = time.perf_counter()
    first = work(chunks[0])
    rest: Any = map(work, chunks[1:])
    if folder.exists() or (time.perf_counter() - began) * len(chunks) > QUICK_SECONDS:
        workers = min(len(chunks), usable_cores(sharers), MOST_WORKERS)
        settings: dict[str, Any] = dict(batch_size=None, collate_fn=tuple, generator=torch.Generator())
        rest = DataLoader(
            _Kept(work, folder, keeps), sampler=chunks[1:], num_workers=workers * (workers > 1), **settings
        )

    wholes = [np.empty((bar.total, *each.shape[1:]), each.dtype) for each in first]
    done = 0
    with bar:
        for arrays in chain([first], rest):
            for whole, part in zip(wholes, arrays, strict=True):
                whole[done : done + len(part)] = part
            done += len(part)
            bar.update(len(part))
    return wholes


def decoded_path(revision: str, number: int, items: Items, framing: Framing) -> Path | None:
    """Of a split's cached pixels. None if it needs no decoding."""
    if isinstance(items, np.ndarray) and items.shape[1:] == (framing.side, framing.side, 3):
        return None
    name = digest(DECODING, revision, len(items), framing.key, framing.draft_side)
    return cache_dir() / "decoded" / f"{name}-{number}.npy"


def keep_decoded(path: Path, pixels: np.ndarray, is_bad: np.ndarray) -> None:
    try_to_cache(path, pixels, {"bad": np.flatnonzero(is_bad).tolist()})
    shutil.rmtree(path.with_suffix(".chunks"), ignore_errors=True)


def _squares(items: Items, framing: Framing, rows: range) -> Arrays:
    pixels = np.zeros((len(rows), framing.side, framing.side, 3), np.uint8)
    is_bad = np.zeros(len(rows), bool)
    for place, row in enumerate(rows):
        try:
            pixels[place] = read_square(items[row], framing)
        except BadImage:
            is_bad[place] = True
    return pixels, is_bad


def decode(accelerator: Accelerator, items: Items, framing: Framing, path: Path | None) -> tuple[Tensor, Unread]:
    """(images, side, side, 3) uint8, black where they cannot be read. Waits for all processes."""
    if path is None:
        return torch.from_numpy(np.ascontiguousarray(items)), {}
    shape = (len(items), framing.side, framing.side, 3)
    work = partial(_squares, items, framing)
    chunks = chunks_of(len(items))
    folder = path.with_suffix(".chunks")
    own_chunks = chunks[accelerator.local_process_index :: local_processes()]
    if local_processes() > 1 and own_chunks and not load_cached(path, shape):
        in_chunks(work, own_chunks, folder, "decoding", local_processes())
    accelerator.wait_for_everyone()

    with accelerator.local_main_process_first():  # it joins the chunks, and the others then find the whole
        if cached := load_cached(path, shape):
            pixels = np.load(path)
            bad = cached.notes.get("bad", [])
        else:
            pixels, is_bad = in_chunks(work, chunks, folder, "decoding")
            keep_decoded(path, pixels, is_bad)
            bad = np.flatnonzero(is_bad).tolist()
    faults = {}
    for row in bad:  # again, as a fault may pass
        try:
            pixels[row] = read_square(items[row], framing)
        except BadImage as error:
            faults[row] = error.name, error.reason
    return torch.from_numpy(pixels), faults
