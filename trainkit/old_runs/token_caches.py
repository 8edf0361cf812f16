"""The token caches of earlier releases, which have other names than today's."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image
from torch import nn

from trainkit.data.arrow import ArrowImages
from trainkit.data.files import Files
from trainkit.data.index import sampled_checksums
from trainkit.data.sets import ImageData
from trainkit.old_runs.datasets import names_and_sizes
from trainkit.old_runs.tasks import tokenizer_digest
from trainkit.store.files import digest
from trainkit.store.fingerprints import PIECE

NAMED_BY_FINGERPRINTS = ".fingerprinted"  # marks a token cache of today's form


def has_turned_tiffs(data: ImageData) -> bool:
    """Releases before 0.4.0 turned a TIFF with an orientation twice, so their tokens of it are wrong."""
    for items in (data.train.items, data.val.items):
        if not (isinstance(items, Files) and b".tif" in items.packed.lower()):
            continue
        for name in items.relative():
            if name.lower().endswith((".tif", ".tiff")):
                with suppress(Exception), Image.open(items.root / name) as image:  # Pillow opens all that it turned
                    if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
                        return True
    return False


def link_token_cache(folder: Path, of_sample: Path, data: ImageData, tokenizer: nn.Module) -> Path:
    """An earlier release's cache of the same tokens, to which `folder` then links, or else `folder`.

    Such a cache is named from a sample of the data's bytes, as `of_sample` is, or from the data's identity.
    """
    earlier = of_sample if of_sample.is_dir() else _named_by_identity(folder, data, tokenizer)
    is_sample_enough = of_sample == folder
    if earlier is None or not (is_sample_enough or _is_newer_than_data(earlier, data)):
        return folder
    with suppress(OSError):
        folder.unlink(missing_ok=True)
        folder.symlink_to(earlier.name)
    return earlier


def _is_newer_than_data(cache: Path, data: ImageData) -> bool:
    files: set[str] = set()
    for items in (data.train.items, data.val.items):
        if isinstance(items, ArrowImages):  # its Arrow files are made again when the table changes
            files.update(each["filename"] for _, shard in items.shards for each in shard.cache_files)
            files.update(str(items[row]) for row in np.flatnonzero(items.sizes() == 0).tolist())
        elif isinstance(items, Files):
            files.update(items)
    written = min((shard.stat().st_mtime for shard in cache.glob("*/*.npy")), default=0)
    return all(os.stat(file).st_ctime < written for file in files if os.path.exists(file))


def _named_by_identity(folder: Path, data: ImageData, tokenizer: nn.Module) -> Path | None:
    others = list(folder.parent.glob("[0-9a-f]" * 16))
    # Those names miss some edits, so only the first fingerprint that asks for one may have it.
    linked = {
        other.resolve().name for other in others if other.is_symlink() or (other / NAMED_BY_FINGERPRINTS).exists()
    }
    if not (unclaimed := {other.name for other in others if not other.is_symlink()} - linked):
        return None
    splits: list[Any] = [data.train.items] if data.held_out else [data.train.items, data.val.items]
    checksums = hashlib.sha256(sampled_checksums(splits, PIECE).clip(min=0).data).hexdigest()
    identity = data.identity[:16]
    marks = [(identity, data.index.revision), (identity, identity)]
    has_old_split = data.identity != data.fingerprint or not data.held_out  # a new run may hold out other images
    if has_old_split and all(isinstance(items, Files) for items in splits):
        marks.append(names_and_sizes(splits[0].root, (name for items in splits for name in items.relative())))
    settings = tokenizer_digest(tokenizer), data.train.framing.key, data.train.random_crop
    for name in (digest(1, each, *settings) for mark in marks for each in (digest(mark[0], checksums), mark[1])):
        if name in unclaimed:
            return folder.with_name(name)
    return None
