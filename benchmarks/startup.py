"""How start-up grows with the data: a million files beside a thousand, and a million parquet rows beside 10,000."""

import io
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from trainkit.data.columns import Reading
from trainkit.data.images import Items
from trainkit.data.sources import read_table

TEMPLATE = Path(__file__).parents[1] / "scripts" / "template.py"
CLASSES = 100
DIFFERENT = 10  # images in a class, since a dataset of nothing but copies has none to hold out
ROUNDS = 3
READ_ROWS = 20_000
# Runs a script, and ends it at its first optimiser step with the peak of its resident memory.
TO_FIRST_STEP = """
import os, resource, runpy, sys
if os.fork():  # on Linux a launched process inherits its launcher's peak, and a forked one does not
    sys.exit(os.wait()[1] > 0)
import trainkit
from trainkit.errors import end_workers

def stop(*_, **__):
    unit = 1 if sys.platform == "darwin" else 1024
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit, flush=True)
    end_workers()
    os._exit(0)

trainkit.end_step = stop
sys.argv = sys.argv[1:]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def png() -> bytes:
    Image.new("RGB", (8, 8)).save(stream := io.BytesIO(), "PNG")
    return stream.getvalue()


def write_folder(root: Path, files: int) -> Path:
    """As hard links, which take no room."""
    for label in range(CLASSES):
        folder = root / f"class-{label}"
        folder.mkdir(parents=True)
        for index in range(DIFFERENT):
            Image.new("RGB", (8, 8), (label, index, 0)).save(folder / f"image-{index}.png")
        for index in range(DIFFERENT, files // CLASSES):
            os.link(folder / f"image-{index % DIFFERENT}.png", folder / f"image-{index}.png")
    return root


def first_step(data: Path) -> tuple[float, int]:
    """Seconds from the launch, and peak bytes."""
    flags = ["--smoke", "--data", str(data), "--max-device-gib", "0", "--workers", "0", "--output-dir", f"{data}-run"]
    start = time.perf_counter()
    done = subprocess.run([sys.executable, "-c", TO_FIRST_STEP, TEMPLATE, *flags], capture_output=True, check=True)
    return time.perf_counter() - start, int(done.stdout.split()[-1])


def write_table(path: Path, count: int) -> Items:
    """Its rows, as training reads them."""
    pq.write_table(pa.table({"image": [png()] * count, "label": [row % CLASSES for row in range(count)]}), path, 1000)
    return read_table(str(path), None, Reading()).items


def row_seconds(items: Items) -> float:
    chosen = random.choices(range(len(items)), k=READ_ROWS)
    start = time.perf_counter()
    for row in chosen:
        items[row]
    return (time.perf_counter() - start) / READ_ROWS


def rows() -> Iterator[str]:
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["XDG_CACHE_HOME"] = scratch
        folders = [write_folder(Path(scratch, str(files)), files) for files in (1000, 1_000_000)]
        firsts, *laters = ([first_step(folder) for folder in folders] for _ in range(1 + ROUNDS))
        middle = sorted(laters, key=lambda pair: pair[1][0] - pair[0][0])[ROUNDS // 2]
        for name, ((few, few_bytes), (many, many_bytes)) in {"First": firsts, "Second": middle}.items():
            times = f"{few:.1f} s | {many:.1f} s | {many - few:+.1f} s"
            memory = f"{few_bytes / 2**20:,.0f} MiB | {many_bytes / 2**20:,.0f} MiB"
            yield f"| {name} launch to step 1, a million 8x8 PNGs | ablation: a thousand | {times} | {memory} | |"
        tables = [write_table(Path(scratch, f"{count}.parquet"), count) for count in (10_000, 1_000_000)]
        pairs = [[row_seconds(table) for table in tables] for _ in range(3 * ROUNDS)]
        few, many = map(statistics.median, zip(*pairs, strict=True))
        times = f"{few * 1e6:.1f} us | {many * 1e6:.1f} us | {few / many:.2f}x"
        yield f"| A parquet row among a million | ablation: among 10,000 | {times} | | | |"
