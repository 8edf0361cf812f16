"""A folder of 12 MP JPEGs: its first load, and predicting its classes."""

import io
import runpy
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from functools import partial
from pathlib import Path

import numpy as np
from accelerate import Accelerator
from accelerate.utils import patch_environment
from PIL import Image

import trainkit as tk
from benchmarks.harness import Comparison
from benchmarks.waiting import SCRIPTS, python
from trainkit.data.images import Framing, read_squares

COUNT = 24
SIZE = (4000, 3000)


def write_photos(folder: Path) -> list[Path]:
    """Blotches under grain, of about 3 MB each as a phone's are."""
    generator = np.random.default_rng(0)
    grain = generator.normal(0, 5, (*SIZE[::-1], 1)).astype(np.float32)
    files = [folder / f"class{index % 2}" / f"photo{index}.jpg" for index in range(COUNT)]
    for file in files:
        file.parent.mkdir(exist_ok=True)
        blotches = Image.fromarray(generator.integers(256, size=(60, 80, 3), dtype=np.uint8)).resize(SIZE)
        Image.fromarray((np.asarray(blotches) + grain).clip(0, 255).astype(np.uint8)).save(file, quality=90)
    return files


@contextmanager
def empty_cache() -> Iterator[str]:
    """Yield a scratch folder that serves as the user cache, and hide what is printed."""
    with (
        tempfile.TemporaryDirectory() as scratch,
        patch_environment(XDG_CACHE_HOME=scratch),
        redirect_stdout(io.StringIO()),
    ):
        yield scratch


def first_load(files: list[Path], side: int) -> Comparison:
    def whole() -> None:
        for file in files:
            Image.open(file).convert("RGB").resize((side * 4 // 3, side), Image.Resampling.LANCZOS)

    def ours() -> None:
        options = tk.DataOptions(data=str(files[0].parents[1]))
        with empty_cache():
            tk.load_splits(Accelerator(cpu=True), options, side, training=False)

    work = f"First load of {COUNT} photos of 12 MP, at {side} pixels"
    return Comparison(work, "reimplementation: whole, in one thread", whole, ours, rounds=3, profiled=False)


def predicting(files: list[Path], runs: Path) -> Comparison:
    """With the tiny model of --smoke and without the imports, so that nearly all of the time is decoding."""
    script = SCRIPTS / "train_cifar.py"
    python(script, "--smoke", "--output-dir", runs / "model")
    main = runpy.run_path(str(script))["main"]
    flags = ["--eval-only", "--init-from", str(runs / "model"), "--predict", str(files[0].parents[1])]

    def ours() -> None:
        with empty_cache() as scratch:
            main([*flags, "--output-dir", f"{scratch}/predictions"])

    work = f"--predict on {COUNT} photos of 12 MP"
    once = partial(read_squares, files, Framing(32))
    return Comparison(work, "ablation: only decoding each once", once, ours, rounds=3, profiled=False)


def comparisons() -> Iterator[Comparison]:
    with tempfile.TemporaryDirectory() as photos, tempfile.TemporaryDirectory() as runs:
        files = write_photos(Path(photos))
        yield first_load(files, 224)
        yield predicting(files, Path(runs))
