"""The datasets that have a name: torchvision knows their addresses and checksums, and scikit-learn ships the digits.

Their archives are also read where they lie, without being unpacked.
"""

import gzip
import hashlib
import io
import pickle
import re
import tarfile
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import pandas as pd
from filelock import FileLock

from trainkit.data.columns import Table
from trainkit.data.downloads import download
from trainkit.data.files import is_image, revision_of, walk
from trainkit.data.images import Encoded
from trainkit.errors import UserError, blame, one_line
from trainkit.launch.options import DATASET_NAMES
from trainkit.store.files import cache_dir

# Each dataset's torchvision class, and the folder that it makes.
TORCHVISION = {
    "cifar10": ("CIFAR10", "cifar-10-batches-py"),
    "cifar100": ("CIFAR100", "cifar-100-python"),
    "mnist": ("MNIST", "MNIST"),
    "fashion-mnist": ("FashionMNIST", "FashionMNIST"),
    "omniglot": ("Omniglot", "omniglot-py"),
}
ARCHIVES = [f"{split}-{part}-ubyte.gz" for split in ("train", "t10k") for part in ("images-idx3", "labels-idx1")]
# The two MNISTs share those names. Checksums cannot tell them apart, as Debian compresses its copy afresh.
FIRST_TEST_LABELS = {"mnist": [7, 2, 1, 0, 4, 1], "fashion-mnist": [9, 2, 1, 1, 6, 1]}
ON_THE_HUB = {
    "cifar10": "uoft-cs/cifar10",
    "cifar100": "uoft-cs/cifar100",
    "mnist": "ylecun/mnist",
    "fashion-mnist": "zalando-datasets/fashion_mnist",
}
IMAGE_BYTES = 3 * 32 * 32
MAX_MEMBER_BYTES = 2**28  # of a CIFAR archive; the largest official one has 148 MiB
Split = tuple[Any, Any]  # its images and their labels


def _torchvision_class(name: str) -> Any:
    from torchvision import datasets  # slow to import

    return getattr(datasets, TORCHVISION[name][0])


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
    mark = {"cifar10": "batches.meta", "cifar100": "meta", "omniglot": "images_background*"}.get(name, "raw/*-ubyte*")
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
        content = gzip.decompress(file.read_bytes()) if file.suffix == ".gz" else file.read_bytes()
        shape = np.frombuffer(content, ">u4", count=content[3], offset=4)
        return np.frombuffer(content, np.uint8, offset=4 + shape.nbytes).reshape(shape)


def _table(name: str, splits: Sequence[Split], classes: Sequence[str], **facts: Any) -> Table:
    """`splits` are for training, and then any for testing."""
    images, labels = zip(*splits, strict=True)
    items = images[0] if len(images) == 1 else np.concatenate(images)
    split = pd.Categorical(np.repeat(["train", "test"][: len(images)], list(map(len, images))))
    frame = pd.DataFrame({"split": split, "label": pd.Categorical.from_codes(np.concatenate(labels), list(classes))})
    source = {"kind": "named", "name": name, "revision": name, **facts}
    return Table(name, items, frame, source, None, {"label": "its files"}, {"label": list(classes)}, literal=True)


def read_published(data: str, dataset_dir: str | None) -> Table | None:
    """The dataset that `data` names, is or holds, if it is one of these. A name wins over a folder of that name."""
    path = Path(data).expanduser()
    if data.lower() in DATASET_NAMES:
        return read_named(data.lower(), Path(dataset_dir).expanduser() if dataset_dir else cache_dir() / "datasets")
    if path.is_file():
        return read_cifar_archive(path) if is_cifar_archive(path) else None
    found = sets_in(path)
    if len(found) > 1:
        raise UserError(f"{path} holds {' and '.join(found)}: choose with --data NAME --dataset-dir {path}")
    return read_named(*found.popitem()) if found else None


def read_named(name: str, root: Path) -> Table:
    if name == "digits":
        from sklearn.datasets import load_digits  # slow to import

        digits = load_digits()
        return _table(name, [(np.rint(digits.images * 255 / 16).astype(np.uint8), digits.target)], "0123456789")
    root = sets_in(root).get(name, root)
    kind = _torchvision_class(name)
    _, made = TORCHVISION[name]
    if name == "omniglot":
        if not _has_archives(name, root) and _lacks_a_set(root / made):
            for part, md5 in kind.zips_md5.items():
                _download(name, [f"{kind.download_url_prefix}/{part}.zip"], root / made / f"{part}.zip", md5)
        return _read_omniglot(root if _has_archives(name, root) else root / made)
    if name in FIRST_TEST_LABELS:
        arrays = [_read_idx(file) for file in _mnist_files(name, root)]
        return _table(name, [(arrays[0], arrays[1]), (arrays[2], arrays[3])], kind.classes)

    # CIFAR's files are pickles. torchvision opens them only if their checksums are the published ones.
    try:
        train, test = kind(root, train=True), kind(root, train=False)
    except RuntimeError:
        _download(name, [kind.url], root / kind.filename, kind.tgz_md5)
        with blame(f"cannot unpack {root / kind.filename}", OSError, RuntimeError), FileLock(root / f".{name}.lock"):
            train, test = kind(root, train=True, download=True), kind(root, train=False)  # it finds the archive
    return _table(name, [(np.asarray(each.data), np.asarray(each.targets)) for each in (train, test)], train.classes)


def _lacks_a_set(folder: Path) -> bool:
    """Whether Omniglot has yet to be downloaded, or was interrupted. A folder of the user's own sets is whole."""
    sets = {path.name for path in folder.glob("images_*")}
    if "images_background.zip" not in sets:
        return not sets
    archives = [folder / f"{part}.zip" for part in _torchvision_class("omniglot").zips_md5]
    return not all(zipfile.is_zipfile(each) for each in archives)


def _mnist_files(name: str, root: Path) -> list[Path]:
    """In the order of ARCHIVES: as published, as torchvision has left them, or else downloaded."""
    kind = _torchvision_class(name)
    _, made = TORCHVISION[name]
    raw = root / made / "raw"
    if _has_archives(name, root):
        return [root / file for file in ARCHIVES]
    unpacked = [raw / file.removesuffix(".gz") for file in ARCHIVES]
    if all(map(Path.is_file, unpacked)):
        return unpacked
    for file, md5 in kind.resources:
        _download(name, [mirror + file for mirror in kind.mirrors], raw / file, md5)
    return [raw / file for file in ARCHIVES]


def _download(name: str, urls: list[str], target: Path, md5: str) -> None:
    way_around = "point --dataset-dir at a copy"
    if name in ON_THE_HUB:
        way_around = f"give the hub's copy as --data {ON_THE_HUB[name]}, or {way_around}"
    try:
        download(urls, target, md5, way_around)
    except OSError as error:
        raise UserError(
            f"{name} is not in {target.parent} and could not be downloaded ({one_line(error)}). The same command goes "
            f"on from there. You can also {way_around}, or try the offline --data digits"
        ) from error


def _read_omniglot(folder: Path) -> Table:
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
    return _table("omniglot", [(ordered, labels)], classes, revision=revision_of(files), unseen=unseen)


def is_cifar_archive(file: Path) -> bool:
    return bool(re.fullmatch(r"cifar-?100?\b.*\.(tar|tar\.gz|tgz)", file.name.lower().replace("_", "-")))


class _ArraysOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        is_array = module.split(".")[0] == "numpy" and name in ("_reconstruct", "_frombuffer", "ndarray", "dtype")
        if not (is_array or (module, name) == ("_codecs", "encode")):
            raise pickle.UnpicklingError(f"it holds a {module}.{name}, which could run code")
        return super().find_class(
            module.replace("numpy.core", "numpy._core") if np.__version__ >= "2" else module, name
        )


def read_cifar_archive(path: Path) -> Table:
    with blame(f"{path} is not a whole Python or binary archive of CIFAR", Exception):
        with tarfile.open(path) as tar:
            files = {}
            for member in tar:
                stream = tar.extractfile(member) if member.isfile() and member.size <= MAX_MEMBER_BYTES else None
                if stream:
                    files[PurePosixPath(member.name).name] = stream.read()
        train = sorted(name for name in files if re.fullmatch(r"(data_batch_\d|train)(\.bin)?", name))
        test = [name for name in files if re.fullmatch(r"test(_batch)?(\.bin)?", name)]
        if not train or not test:
            raise ValueError("it has no training or no test batch")
        splits = [_cifar_split(files, names) for names in (train, test)]
        classes = _class_names(files)
    with path.open("rb") as file:
        checksum = hashlib.file_digest(file, "md5").hexdigest()
    official = {_torchvision_class(name).tgz_md5: name for name in ("cifar10", "cifar100")}
    return _table(official.get(checksum, f"cifar-{checksum}"), splits, classes)


def _unpickle(content: bytes) -> dict[str, Any]:
    entries = _ArraysOnly(io.BytesIO(content), encoding="latin1").load()
    return {_text(key): value for key, value in entries.items()}


def _text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else value


def _cifar_split(files: dict[str, bytes], names: list[str]) -> Split:
    planes, labels = [], []
    for name in names:
        if name.endswith(".bin"):
            label_bytes = 1 if "batch" in name else 2  # CIFAR-100 has a coarse label before the fine one
            records = np.frombuffer(files[name], np.uint8).reshape(-1, label_bytes + IMAGE_BYTES)
            planes.append(records[:, label_bytes:])
            labels.append(records[:, label_bytes - 1])
        else:
            batch = _unpickle(files[name])
            planes.append(batch["data"])
            labels.append(batch.get("labels") or batch["fine_labels"])
    pixels = np.concatenate(planes).reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
    return pixels, np.concatenate(labels)


def _class_names(files: dict[str, bytes]) -> tuple[str, ...]:
    if text := files.get("batches.meta.txt") or files.get("fine_label_names.txt"):
        return tuple(text.decode().split())
    meta = _unpickle(files.get("batches.meta") or files["meta"])
    return tuple(map(_text, meta.get("label_names") or meta["fine_label_names"]))
