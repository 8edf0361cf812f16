"""Images encoded once into tokens on disk, so that a training step needs no encoder."""

import math
import os
import zlib
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import gather_object
from torch import Tensor
from torch.utils.data import DataLoader, Dataset
from tqdm import tqdm

from models.vqvae import VQVAE
from trainkit.data.images import BadImage, read_square
from trainkit.data.sets import ImageData, ImageSet
from trainkit.errors import UserError, blame, say
from trainkit.launch.job import on_main
from trainkit.launch.options import DataOptions
from trainkit.launch.timeouts import long_timeout
from trainkit.run.bad_images import Tally, replace_bad
from trainkit.run.batches import Noise, usable_workers
from trainkit.seeds import generator
from trainkit.store.cache import load_cached, save_cached, writable_or_temporary
from trainkit.store.files import FORMAT_VERSION, cache_dir, digest
from trainkit.store.weights import model_fingerprint

MAX_SHARDS = 128  # of a split; each is an open file
MIN_SHARD = 64  # images


class TokenBatch(NamedTuple):
    tokens: Tensor  # (batch, tokens of all scales)
    labels: Tensor
    noise: Tensor


@dataclass
class TokenSet:
    """Shards of (images, crops, tokens), memory-mapped. An example's noise chooses its crop."""

    paths: list[Path]
    shard_size: int
    labels: Tensor
    streamed: bool = False  # a batch is a few copies from the page cache, which needs no loader workers
    rows: np.ndarray | None = None  # each example's row of the shards and the labels, if some images are bad
    bad: Tally = field(default_factory=Tally)
    shards: list[np.ndarray] = field(init=False)

    def __post_init__(self) -> None:
        self.shards = [np.load(path, mmap_mode="r") for path in self.paths]

    def __len__(self) -> int:
        return len(self.labels if self.rows is None else self.rows)

    def take(self, indices: Tensor, noise: Tensor) -> TokenBatch:
        rows = indices.tolist() if self.rows is None else self.rows[indices.numpy()].tolist()
        crops = (noise[:, Noise.CACHED_CROP] * self.shards[0].shape[1]).long().tolist()
        places = (divmod(row, self.shard_size) for row in rows)
        tokens = [self.shards[shard][row, crop] for (shard, row), crop in zip(places, crops, strict=True)]
        return TokenBatch(torch.from_numpy(np.stack(tokens).astype(np.int64)), self.labels[rows], noise)


@dataclass
class _Views(Dataset):
    """Item (first, end, crop) is that crop of those images. The seed is the cache's own, so that runs can share it."""

    images: ImageSet
    flip: bool

    def __getitem__(self, key: tuple[int, int, int]) -> tuple[Tensor, list[int]]:
        """The pixels, and the positions that could not be read, which are black."""
        first, end, crop = key
        indices = torch.arange(first, end)
        noise = torch.rand(len(indices), 2, generator=generator("crop", *key))
        bad = []
        try:
            pixels = self.images.take(indices, noise).images
        except BadImage:
            side = self.images.framing.side
            pixels = torch.zeros(len(indices), side, side, 3, dtype=torch.uint8).permute(0, 3, 1, 2)
            for place, index in enumerate(indices.tolist()):
                if self.fault(index):
                    bad.append(index)
                else:
                    pixels[place] = self.images.take(indices[place, None], noise[place, None]).images[0]
        mirrored = ((indices + crop) % 2 == 1) & self.flip  # in turn, so that two crops give both sides
        return torch.where(mirrored.to(pixels.device)[:, None, None, None], pixels.flip(3), pixels), bad

    def fault(self, index: int) -> tuple[str, str] | None:
        try:
            read_square(self.images.items[int(self.images.rows[index])], self.images.framing)
        except BadImage as error:
            return error.name, error.reason
        return None


@long_timeout()
def cached_tokens(
    accelerator: Accelerator,
    data: ImageData,
    tokenizer: VQVAE,
    root: str | None,
    crops: int,
    flip: bool,
    workers: int,
    max_bad_share: float = DataOptions.max_bad_share,
) -> tuple[TokenSet, TokenSet]:
    """The training and evaluation tokens, encoding only the shards that are missing. Waits for all processes.

    The folder is named from everything that the tokens depend on, so another cache is never taken for this one.
    """
    home = Path(root).expanduser() if root else cache_dir() / "tokens"
    folder = on_main(accelerator, _cache_folder, home, data, tokenizer)
    say(f"tokens: {crops} crops of each image, in {folder}")
    train_name = f"train-{crops}-flip" if flip else f"train-{crops}"
    train = _encode(accelerator, _Views(data.train, flip), tokenizer, folder / train_name, crops, workers)
    has_leaked = data.val.leaked is not None and data.val.leaked.any()
    val_name = f"val-{digest(data.val.rows.tolist())}" if has_leaked else "val"  # those are left out
    val = _encode(accelerator, _Views(data.val, False), tokenizer, folder / val_name, 1, workers)
    train_set = _without_bad(*train, max_bad_share, training=True)
    val_set = _without_bad(*val, max_bad_share, training=False)
    return train_set, val_set


def _cache_folder(home: Path, data: ImageData, tokenizer: VQVAE) -> Path:
    # pandas is slow to import.
    from trainkit.old_runs.token_caches import NAMED_BY_FINGERPRINTS, has_turned_tiffs, link_token_cache

    settings = model_fingerprint(tokenizer), data.train.framing.key, data.train.random_crop
    folder = home / digest(FORMAT_VERSION, data.fingerprint, *settings)
    if has_turned_tiffs(data):
        folder = home / digest(folder.name, "upright")
    elif not os.path.isdir(folder):
        of_sample = home / digest(FORMAT_VERSION, data.fingerprint[:16], *settings)
        folder = link_token_cache(folder, of_sample, data, tokenizer)
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / NAMED_BY_FINGERPRINTS).touch()
    return folder


@torch.no_grad()
def _encode(
    accelerator: Accelerator, views: _Views, tokenizer: VQVAE, folder: Path, crops: int, workers: int
) -> tuple[TokenSet, dict[int, tuple[str, str]]]:
    """The tokens, and by its position the name and the fault of each image that has none."""
    # Shards and batches do not depend on the processes, so neither do the tokens, and any launch can finish a cache.
    count = len(views.images)
    length = sum(tokenizer.quantize.lengths)
    size = max(MIN_SHARD, math.ceil(count / MAX_SHARDS))
    batch = min(128, max(1, 2**21 // views.images.framing.side**2))
    dtype = np.uint16 if tokenizer.config.vocab_size <= 2**16 else np.uint32
    spans = [range(first, min(first + size, count)) for first in range(0, count, size)]
    own_spans = spans[accelerator.process_index :: accelerator.num_processes]
    paths = {span: folder / f"{span.start:09}.npy" for span in own_spans}

    def rows_digest(span: range) -> int:
        """A dataset on the device leaves out or replaces its bad images, so the same positions may hold other ones."""
        return zlib.crc32(views.images.rows[span.start : span.stop].tobytes())

    def stored_faults(span: range) -> dict[int, tuple[str, str]] | None:
        """None if the shard has to be encoded: it is absent or damaged, or one of its bad images has been fixed."""
        cached = load_cached(paths[span], (len(span), crops, length))
        if cached is None or cached.notes.get("rows", rows_digest(span)) != rows_digest(span):
            return None
        faults = {index: fault for index in cached.notes.get("bad", []) if (fault := views.fault(index))}
        return faults if len(faults) == len(cached.notes.get("bad", [])) else None

    def pieces(span: range) -> list[tuple[int, int, int]]:
        return [(start, min(start + batch, span.stop), crop) for crop in range(crops) for start in span[::batch]]

    faults = {span: stored_faults(span) for span in own_spans}
    missing = [span for span in own_spans if faults[span] is None]
    if any(gather_object([bool(missing)])):
        folder = on_main(accelerator, writable_or_temporary, folder)
    keys = [key for span in missing for key in pieces(span)]
    workers = usable_workers(workers) if views.images.streamed and missing else 0
    loader = iter(DataLoader(views, None, sampler=keys, num_workers=workers, generator=torch.Generator()))
    hidden = None if accelerator.is_main_process else True
    for span in tqdm(missing, "encoding", unit="shard", leave=False, disable=hidden):
        tokens = []
        bad = set()
        for pixels, unread in islice(loader, len(pieces(span))):
            tokens.append(tokenizer.encode(pixels.to(accelerator.device)).tokens.cpu())
            bad.update(unread)
        shard = np.ascontiguousarray(torch.cat(tokens).view(crops, -1, length).transpose(0, 1), dtype)
        paths[span] = folder / paths[span].name
        with blame("the token cache needs room; make some, or give another --token-cache", UserError):
            save_cached(paths[span], shard, {"bad": sorted(bad), "rows": rows_digest(span)})
        faults[span] = {index: views.fault(index) or (f"number {index}", "a passing fault") for index in sorted(bad)}

    all_paths = sorted(gather_object(list(paths.values())), key=lambda path: path.name)
    if not all(path.exists() for path in all_paths):
        raise UserError(f"not every machine sees {folder}: put --token-cache on a file system that they share")
    all_faults = gather_object([pair for each in faults.values() for pair in (each or {}).items()])
    return TokenSet(all_paths, size, views.images.labels.cpu()), dict(sorted(all_faults))


def _without_bad(tokens: TokenSet, faults: dict[int, tuple[str, str]], share: float, training: bool) -> TokenSet:
    if not faults:
        return tokens
    is_bad = np.isin(np.arange(len(tokens)), list(faults))
    rows, bad = replace_bad(is_bad, dict(faults.values()), share, training)
    return replace(tokens, rows=rows, bad=bad)
