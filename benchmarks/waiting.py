"""Where a user waits outside a training step: loading, crops, distances, linear heads, PNGs, tables and --help."""

import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from sklearn.datasets import load_sample_images
from sklearn.linear_model import LogisticRegression
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

from benchmarks.harness import Comparison
from models.distances import compare, nearest
from models.logistic import fit_logistic
from trainkit.data.images import Framing
from trainkit.data.sets import ImageSet
from trainkit.run.batches import InOrder, worker_settings
from trainkit.store.files import read_json, write_json
from trainkit.tasks.classification.crops import WINDOW_NOISE, random_windows
from trainkit.tasks.samples.progress import write_pngs

SCRIPTS = Path(__file__).parents[1] / "scripts"
PHOTOS = 256


def photo_windows(count: int, width: int, height: int) -> list[Image.Image]:
    """Different parts of the two photos that scikit-learn ships."""
    photos = load_sample_images().images
    generator = np.random.default_rng(0)
    corners = generator.integers((427 - height, 640 - width), size=(count, 2))
    return [Image.fromarray(photos[at % 2][y : y + height, x : x + width]) for at, (y, x) in enumerate(corners)]


def streaming(folder: Path) -> Iterator[Comparison]:
    """With one loader process. Our augmentation and normalisation run on the device."""
    files = [folder / "class" / f"{at}.jpg" for at in range(PHOTOS)]
    files[0].parent.mkdir()
    for file, photo in zip(files, photo_windows(PHOTOS, 500, 375), strict=True):
        photo.save(file, quality=96)
    size = np.mean([file.stat().st_size for file in files]) / 1000

    as_floats = [transforms.ToTensor(), transforms.Normalize([0.5] * 3, [0.5] * 3)]
    flip = transforms.RandomHorizontalFlip()
    of_var = [transforms.Resize(288, transforms.InterpolationMode.LANCZOS), transforms.RandomCrop(256)]
    of_cifar = [transforms.Resize(224), transforms.CenterCrop(224), transforms.RandomCrop(224, 4), flip]
    of_tuning = [transforms.RandomResizedCrop(224), flip]
    cases = {
        "train_var.py": (of_var, Framing(256, zoom=1.125)),
        "train_cifar.py": (of_cifar, Framing(224)),
        "finetune_classifier.py": (of_tuning, Framing(256, resample=Image.Resampling.BICUBIC)),
    }
    for script, (steps, framing) in cases.items():
        theirs = datasets.ImageFolder(str(folder), transforms.Compose([*steps, *as_floats]))
        ours = ImageSet(files, np.arange(PHOTOS), torch.zeros(PHOTOS), framing, random_crop=framing.zoom > 1)
        loaders = (
            DataLoader(theirs, 64, num_workers=1, persistent_workers=True),
            DataLoader(InOrder(ours), 64, persistent_workers=True, **worker_settings(1)),
        )
        work = f"Streaming {PHOTOS} JPEGs of 500x375 and {size:.0f} kB for {script}"
        baseline, one_pass = (partial(drain, loader) for loader in loaders)
        yield Comparison(work, "original: ImageFolder", baseline, one_pass, profiled=False, rounds=5)


def drain(loader: DataLoader) -> None:
    for _ in loader:
        pass


def crops() -> Comparison:
    image = torch.empty(0, 256, 256)
    return Comparison(
        "Windows of 10,000 random crops",
        "original: RandomResizedCrop",
        lambda: [transforms.RandomResizedCrop.get_params(image, [0.5, 1], [3 / 4, 4 / 3]) for _ in range(10_000)],
        lambda: [random_windows(torch.rand(250, WINDOW_NOISE), 256, 0.5, flip=True) for _ in range(40)],
        profiled=False,
        rounds=3,
    )


def all_metrics(samples: int, references: int, width: int) -> Comparison:
    ours, theirs = torch.randn(samples, width), torch.randn(references, width)

    def one_at_a_time() -> None:
        for rows, columns in [(ours, ours), (theirs, theirs), (ours, theirs)]:
            for block in rows.split(2**24 // len(columns)):
                ((block @ columns.T / width + 1) ** 3).sum()
        for points, manifold in [(ours, theirs), (theirs, ours)]:
            radii = in_blocks_of_rows(manifold, manifold)
            for block in points.split(2**24 // len(manifold)):
                (torch.cdist(block, manifold) <= radii).any(1)

    work = f"The metrics of {samples:,} samples and {references:,} references of {width} features"
    baseline = "ablation: each metric by itself, in blocks of whole rows"
    return Comparison(work, baseline, one_at_a_time, lambda: compare(ours, theirs), rounds=1, profiled=False)


def in_blocks_of_rows(rows: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
    blocks = rows.split(2**24 // len(columns))
    return torch.cat([torch.cdist(block, columns).topk(4, largest=False).values[:, -1] for block in blocks])


def neighbours(samples: int, references: int, width: int) -> Comparison:
    ours, theirs = torch.randn(samples, width), torch.randn(references, width)
    work = f"Nearest of {references:,} references of {width} features, for {samples:,} samples"
    baseline = partial(in_blocks_of_rows, ours, theirs)
    return Comparison(
        work, "ablation: blocks of whole rows", baseline, lambda: nearest(ours, theirs, 4), rounds=1, profiled=False
    )


def heads() -> Comparison:
    """Classes that overlap, so that the regression has work to do."""
    labels = torch.arange(20_000) % 1000
    features = (torch.randn(1000, 384)[labels] / 3 + torch.randn(20_000, 384)) / torch.arange(1, 385).sqrt()
    features /= features.var(0).sum().sqrt()
    theirs = LogisticRegression(C=10, max_iter=1000, tol=1e-6)
    return Comparison(
        "A head of 1,000 classes on 20,000 images",
        "original: scikit-learn in fp64",
        lambda: theirs.fit(features.double().numpy(), labels.numpy()),
        lambda: fit_logistic(features, labels, 1000, penalty=0.1),
        profiled=False,
        rounds=1,
    )


def pngs(folder: Path) -> Comparison:
    photos = photo_windows(64, 256, 256)
    images = torch.from_numpy(np.array(photos)).permute(0, 3, 1, 2)
    paths = [folder / f"{at}.png" for at in range(64)]
    return Comparison(
        "64 samples as PNGs, in one process",
        "ablation: one at a time, at Pillow's level",
        lambda: list(map(Image.Image.save, photos, paths)),
        lambda: write_pngs(images, paths),
        profiled=False,
        rounds=3,
    )


def python(*words: Any) -> None:
    subprocess.run([sys.executable, *words], check=True, capture_output=True)


def table_of_runs(folder: Path) -> Comparison:
    """Copies of one run, as 20 settings with 10 seeds each."""
    python(SCRIPTS / "train_cifar.py", "--smoke", "--output-dir", folder / "first")
    for number in range(200):
        skipped = shutil.ignore_patterns("model", "best", "checkpoints", "pictures")
        run = shutil.copytree(folder / "first", folder / "runs" / str(number), ignore=skipped)
        stored = read_json(run / "run.json")
        stored["options"] |= {"base_lr": 0.01 * (1 + number // 10), "seed": number % 10}
        write_json(run / "run.json", stored)

    def table(*runs: Path) -> None:
        python(SCRIPTS / "compare_runs.py", *runs, "--output-dir", folder / "table")

    few, many = partial(table, folder / "runs" / "0", folder / "runs" / "10"), partial(table, folder / "runs")
    return Comparison("compare_runs.py on 200 runs", "ablation: on two", few, many, profiled=False, rounds=3)


def help_text() -> Comparison:
    return Comparison(
        "train_cifar.py --help",
        "ablation: importing torch and Accelerate",
        lambda: python("-c", "import torch; from accelerate import Accelerator"),
        lambda: python(SCRIPTS / "train_cifar.py", "--help"),
        profiled=False,
        rounds=5,
    )


def comparisons() -> Iterator[Comparison]:
    with tempfile.TemporaryDirectory() as scratch:
        yield from streaming(Path(scratch))
        yield pngs(Path(scratch))
        yield table_of_runs(Path(scratch))
    yield crops()
    yield all_metrics(5000, 50_000, 384)
    yield neighbours(512, 1_000_000, 384)
    yield heads()
    yield help_text()
