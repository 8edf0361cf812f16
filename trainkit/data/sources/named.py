"""The datasets that have a name: torchvision downloads and checks them, and scikit-learn ships the digits."""

import gzip
import socket
import zipfile
import zlib
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from torchvision import datasets

from trainkit.data.images import Encoded
from trainkit.data.sources.listing import Listing, Source, fingerprints
from trainkit.data.sources.scan import is_image, walk
from trainkit.errors import UserError, blame, one_line

# Each dataset's torchvision class, and the folder that it makes.
TORCHVISION = {
    "cifar10": (datasets.CIFAR10, "cifar-10-batches-py"),
    "cifar100": (datasets.CIFAR100, "cifar-100-python"),
    "mnist": (datasets.MNIST, "MNIST"),
    "fashion-mnist": (datasets.FashionMNIST, "FashionMNIST"),
    "omniglot": (datasets.Omniglot, "omniglot-py"),
}
NAMES = (*TORCHVISION, "digits")
ARCHIVES = [f"{split}-{part}-ubyte.gz" for split in ("train", "t10k") for part in ("images-idx3", "labels-idx1")]
# The two MNISTs share those names. Checksums cannot tell them apart, as Debian compresses its copy afresh.
FIRST_TEST_LABELS = {"mnist": [7, 2, 1, 0, 4, 1], "fashion-mnist": [9, 2, 1, 1, 6, 1]}
SILENCE_SECONDS = 10  # after which a download counts as failed


def sets_in(folder: Path) -> dict[str, Path]:
    """The named datasets that `folder` holds or is, each with the root to read it from."""
    found = {}
    for name, (_, made) in TORCHVISION.items():
        if _has_layout(name, folder / made) or _has_archives(name, folder):
            found[name] = folder
        elif folder.resolve().name == made and _has_layout(name, folder):
            found[name] = folder.resolve().parent
    return found


def _has_layout(name: str, made: Path) -> bool:
    mark = {"cifar10": "batches.meta", "cifar100": "meta", "omniglot": "images_background*"}.get(name, "raw/*-ubyte")
    return any(made.glob(mark))


def _has_archives(name: str, folder: Path) -> bool:
    """Whether the files as published lie in `folder`."""
    if name == "omniglot":
        return any(folder.glob("images_background*"))
    if name not in FIRST_TEST_LABELS or not all((folder / file).is_file() for file in ARCHIVES):
        return False
    return _read_idx(folder / ARCHIVES[-1])[:6].tolist() == FIRST_TEST_LABELS[name]


def _read_idx(file: Path) -> np.ndarray:
    with blame(f"cannot read {file}", OSError, EOFError, zlib.error, IndexError, ValueError):
        content = gzip.decompress(file.read_bytes())
        shape = np.frombuffer(content, ">u4", count=content[3], offset=4)
        return np.frombuffer(content, np.uint8, offset=4 + shape.nbytes).reshape(shape)


def read_named(name: str, root: Path) -> Source:
    if name == "digits":
        return _read_digits()
    root = sets_in(root).get(name, root)
    kind, made = TORCHVISION[name]
    if name == "omniglot":
        if name not in sets_in(root):
            for background in (True, False):
                _download(name, root, background=background)
        return _read_omniglot(root if _has_archives(name, root) else root / made)

    if _has_archives(name, root):
        arrays = [_read_idx(root / file) for file in ARCHIVES]
        listings = [Listing(images, labels.astype(np.int64)) for images, labels in (arrays[:2], arrays[2:])]
        return Source(listings[0], listings[1], tuple(kind.classes), name, name)
    # CIFAR's files are pickles. torchvision opens them only if their checksums are the published ones.
    train, test = (_download(name, root, train=train) for train in (True, False))
    listings = [Listing(np.asarray(split.data), np.asarray(split.targets)) for split in (train, test)]
    return Source(listings[0], listings[1], tuple(train.classes), name, name)


def _download(name: str, root: Path, **split: bool) -> Any:
    timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(SILENCE_SECONDS)
    try:
        return TORCHVISION[name][0](root, download=True, **split)
    except (OSError, RuntimeError) as error:
        raise UserError(
            f"{name} is not in {root} and could not be downloaded ({one_line(error)}): "
            "point --dataset-dir at a copy, or try the offline --data digits"
        ) from error
    finally:
        socket.setdefaulttimeout(timeout)


def _read_digits() -> Source:
    from sklearn.datasets import load_digits  # slow to import

    digits = load_digits()
    pixels = np.rint(digits.images * 255 / 16).astype(np.uint8)
    return Source(Listing(pixels, digits.target), None, tuple("0123456789"), "digits", "digits")


def _read_omniglot(folder: Path) -> Source:
    """All its `images_*` sets, zipped or not, pooled. A class is one "alphabet/character"."""
    sets = {path.name.removesuffix(".zip"): path for path in sorted(folder.glob("images_*"))}  # a zip beats its folder
    drawings: dict[str, dict[str, Any]] = {}
    files: list[Path] = []
    first_set: set[str] = set()
    for path in sets.values():
        items: dict[PurePosixPath, Any]
        if path.is_dir():
            found = list(filter(is_image, walk(path)))
            items = {PurePosixPath(file): str(file) for file in found}
        else:
            found = [path]
            with blame(f"cannot read {path}", OSError, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
                names = [name for name in archive.namelist() if name.endswith(".png") and "/." not in name]
                items = {PurePosixPath(name): Encoded(f"{name} in {path}", archive.read(name)) for name in names}
        files += found
        for name, item in items.items():
            drawings.setdefault("/".join(name.parts[-3:-1]), {})[name.name] = item
        first_set = first_set or set(drawings)
    if not drawings:
        raise UserError(f"{folder} holds no Omniglot drawings")
    classes = tuple(sorted(drawings))
    ordered = [drawings[name][file] for name in classes for file in sorted(drawings[name])]
    labels = np.repeat(np.arange(len(classes)), [len(drawings[name]) for name in classes])
    unseen = tuple(name for name in classes if name not in first_set)
    return Source(Listing(ordered, labels), None, classes, *fingerprints(folder, files), unseen)
