"""What scoring images takes: a feature network, and samples as samplers leave them."""

import zipfile
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import torch
from accelerate.utils import patch_environment
from numpy.lib import format as npy
from PIL import Image
from torch import Tensor

from models.distances import Gaussian
from trainkit.data.images import Framing, open_image
from trainkit.data.sets import ImageSet
from trainkit.errors import UserError, blame, one_line
from trainkit.run.datasets import files_fingerprint
from trainkit.run.restore import WEIGHTS_ONLY
from trainkit.store.files import checksum, digest
from trainkit.store.weights import model_fingerprint
from trainkit.tasks.classification.backbones import build_classifier, starting_model
from trainkit.tasks.classification.features import Extractor, extractor_of
from trainkit.tasks.samples.progress import UNFINISHED

ARRAYS = (".npz", ".npy")
STATISTICS = ("mu", "sigma", "mu_s", "sigma_s")  # the last two are ADM's spatial ones
INCEPTION_PART = 5000
LARGEST_DEFAULT_SIDE = 512  # no feature network sees more


class FeatureNetwork(NamedTuple):
    extractor: Extractor
    description: dict[str, Any]  # for results.json


def feature_network(name: str, side: int | None, weights: str | None, device: torch.device) -> FeatureNetwork:
    """`name` is inception, untrained, or a hub id or folder. It sees the whole image, resized to `side`."""
    if name == "inception":
        if side not in (None, 299):
            raise UserError("Inception always sees 299 pixels: leave --feature-size out")
        return _inception(weights, device)
    if weights:
        raise UserError(f"--inception-weights goes with --features inception, not {name}")
    source = starting_model(None if name == "untrained" else name, side, smoke=True)
    model = build_classifier(source, ("unused", "head")).to(device)
    side = source.preprocessing.side

    extractor = Extractor(
        partial(model.features, whole=True), model.width, digest(extractor_of(model).identity, "whole")
    )
    resizing = f"the whole image, bicubic with antialiasing, to {side} pixels"
    return FeatureNetwork(extractor, {"features": name, "resizing": resizing})


def _inception(weights: str | None, device: torch.device) -> FeatureNetwork:
    from torch_fidelity.feature_extractor_inceptionv3 import URL_INCEPTION_V3, FeatureExtractorInceptionV3

    path = str(Path(weights).expanduser()) if weights else None
    try:
        with patch_environment(**WEIGHTS_ONLY):  # the library would unpickle whatever the file holds
            model = FeatureExtractorInceptionV3("inception", ["2048"], path).to(device)
    except Exception as error:  # those of urllib, pickle and torch
        fix = f"download {URL_INCEPTION_V3} and give it as --inception-weights, or use --features facebook/dinov2-small"
        raise UserError(f"cannot load Inception's weights ({one_line(error)[:120]}): {fix}") from error
    identity = model_fingerprint(model)
    extractor = Extractor(lambda images: model(images.contiguous())[0], 2048, identity, model.fc.weight.detach())
    resizing = "the whole image, bilinear as in TensorFlow 1, to 299 pixels"
    return FeatureNetwork(extractor, {"features": "inception", "weights": weights or "published", "resizing": resizing})


def inception_score(extractor: Extractor, features: Tensor) -> dict[str, float]:
    """As ADM's evaluation has it: from logits without their bias, and a mean over parts of about 5,000 images.

    The library shuffles the images first, or the parts of a folder that is sorted by class would each hold few classes.
    """
    if extractor.head is None:
        return {}
    from torch_fidelity.metric_isc import isc_features_to_metric

    logits = features.cpu() @ extractor.head.cpu().T
    scores = isc_features_to_metric(logits, splits=max(1, round(len(logits) / INCEPTION_PART)))
    return {"inception_score": scores["inception_score_mean"]}


class NpzImages:
    """An .npy, or the images of an .npz, read one at a time. Reading in order is much the quickest."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.stack = ExitStack()
        self.file: IO[bytes]
        with blame(f"{path} is not an array of images", OSError, ValueError, KeyError, zipfile.BadZipFile):
            if path.suffix == ".npy":
                self.file = self.stack.enter_context(path.open("rb"))
                self.checksum = checksum(path)
            else:
                archive = self.stack.enter_context(zipfile.ZipFile(path))
                names = _other_arrays(archive.namelist())
                if len(names) != 1 and "arr_0.npy" not in names:
                    raise ValueError(f"it holds {', '.join(archive.namelist())}, and needs one array, or an arr_0")
                name = names[0] if len(names) == 1 else "arr_0.npy"
                self.checksum = archive.getinfo(name).CRC
                self.file = self.stack.enter_context(archive.open(name))
            first_version = npy.read_magic(self.file) == (1, 0)
            read_header = npy.read_array_header_1_0 if first_version else npy.read_array_header_2_0
            self.shape, transposed, dtype = read_header(self.file)
            if dtype != np.uint8 or len(self.shape) != 4 or self.shape[3] != 3 or transposed:
                raise ValueError(f"it has {dtype} of shape {self.shape}, and needs uint8 of (images, height, width, 3)")
        self.start = self.file.tell()

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: int) -> np.ndarray:
        size = int(np.prod(self.shape[1:]))
        with blame(f"{self.path} is damaged", Exception):
            self.file.seek(self.start + index * size)
            return np.frombuffer(self.file.read(size), np.uint8).reshape(self.shape[1:])


def _other_arrays(names: list[str]) -> list[str]:
    return [name for name in names if name.removesuffix(".npy") not in STATISTICS]


def has_only_statistics(name: str) -> bool:
    if not name.endswith(".npz"):
        return False
    with blame(f"cannot read {name}", OSError, zipfile.BadZipFile), zipfile.ZipFile(Path(name).expanduser()) as archive:
        return not _other_arrays(archive.namelist()) and {"mu.npy", "sigma.npy"} <= set(archive.namelist())


def stored_gaussian(path: Path) -> Gaussian | None:
    """ADM's reference files hold Inception's statistics of the whole training split, beside some of its images."""
    with blame(f"cannot read {path}", OSError, ValueError, zipfile.BadZipFile), np.load(path) as arrays:
        if "mu" not in arrays or "sigma" not in arrays:
            return None
        return Gaussian(torch.from_numpy(arrays["mu"]).double(), torch.from_numpy(arrays["sigma"]).double())


def read_samples(
    name: str, side: int | None, white: int | None = None, whole: bool = True, where: list[str] | None = None
) -> ImageSet:
    """A folder of images, a sampler's output folder or an array. By default they keep their size.

    With `whole`, samples that would be cropped, or shrunk to the size of the first, are refused.
    """
    from trainkit.data.loading import load_unlabelled  # pandas is slow to import

    path = _images_in(Path(name).expanduser())
    items: Any
    if path.suffix not in ARRAYS:
        items = load_unlabelled(str(path), 1, white=white, where=where, where_flag="--samples-where").items
    elif where:
        raise UserError(f"--samples-where chooses among files, and {path} is one array: leave it out")
    else:
        items = NpzImages(path)
    if not len(items):
        raise UserError(f"{path} holds no image")
    sizes = _sizes(items) if whole else {}
    if oblong := [size for size in sizes if size[0] != size[1]]:
        raise UserError(f"{sizes[oblong[0]]} is not square, so it cannot be scored whole: crop or pad the samples")
    if len(sizes) > 1 and not side:
        one, other, *_ = sizes.values()
        raise UserError(f"the samples {one} and {other} differ in size: give the one to score at as --image-size")
    side = side or min(*open_image(items[0]).size, LARGEST_DEFAULT_SIDE)
    labels = torch.zeros(len(items), dtype=torch.long)
    return ImageSet(items, np.arange(len(items)), labels, Framing(side, white=white))


def _sizes(items: Any) -> dict[tuple[int, ...], str]:
    """Each width and height, with a file that has it. One that cannot be read is counted later."""
    if isinstance(items, NpzImages):
        return {(items.shape[2], items.shape[1]): str(items.path)}
    sizes: dict[tuple[int, ...], str] = {}
    for file in items:
        with suppress(Exception), Image.open(file) as image:
            sizes.setdefault(image.size, str(file))
    return sizes


def _images_in(path: Path) -> Path:
    """A sampler's grid is no sample, and neither is what it has set aside."""
    for folder in (path, path.parent):
        if (folder / UNFINISHED).exists():
            raise UserError(f"the sampler has not finished {folder}: run its command again")
    if (path / "run.json").exists():
        raise UserError(f"{path} is a training run: generate samples with its sampler, and give that output folder")
    if (path / "grid.png").exists() and (path / "results.json").exists():
        for kept in (path / "samples.npz", path / "samples"):
            if kept.exists():
                return kept
        raise UserError(f"{path} holds only a grid: sample again with --save png or --save npz")
    if inner := [grid.parent for grid in sorted(path.glob("*/grid.png")) if grid.with_name("results.json").exists()]:
        raise UserError(f"{path} holds several folders of samples: give one at a time, such as {inner[0]}")
    return path


def samples_fingerprint(images: ImageSet) -> str:
    """Of what `read_samples` gives."""
    if isinstance(images.items, NpzImages):
        return digest(images.items.checksum)
    items: Any = images.items
    return files_fingerprint(items)
