"""A long sampling job's progress, so that the same command goes on where a kill left it."""

import os
import shutil
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO
from zipfile import ZipFile

import numpy as np
import torch
from accelerate import Accelerator
from numpy.lib.format import write_array_header_1_0
from PIL import Image
from torch import Tensor

from trainkit.errors import UserError, blame, say
from trainkit.launch.environment import local_processes, usable_cores
from trainkit.launch.job import on_main
from trainkit.store.files import read_json, replacing, write_json

UNFINISHED = ".unfinished"  # in the output folder; claim this name too, so that another command's is never resumed


@dataclass
class Samples:
    accelerator: Accelerator
    folder: Path  # the hidden one
    count: int
    side: int
    kept: int  # how many of the first are stored, for a grid or an .npz
    done: int = 0

    @property
    def file(self) -> Path:
        return self.folder / "pixels"

    @property
    def image_bytes(self) -> int:
        return self.side * self.side * 3


def resume_samples(accelerator: Accelerator, folder: Path, count: int, side: int, kept: int) -> Samples:
    """Its `done` is the first index that is left to generate. Waits for all processes."""
    samples = Samples(accelerator, folder / UNFINISHED, count, side, min(kept, count))
    samples.done = on_main(accelerator, _read_progress, samples)
    if samples.done:
        say(f"resuming from sample {samples.done} of {count}")
    return samples


def _read_progress(samples: Samples) -> int:
    with blame(f"cannot write {samples.folder}", OSError):
        samples.folder.mkdir(parents=True, exist_ok=True)
        samples.file.touch()
    with suppress(UserError, KeyError):
        done = read_json(samples.folder / "progress.json")["done"]
        if samples.file.stat().st_size >= min(done, samples.kept) * samples.image_bytes:
            return done
    return 0


def write_pngs(images: Tensor, paths: Sequence[Path]) -> None:
    """(batch, 3, side, side) uint8, in threads. Harder compression would take twice as long, and save a tenth."""

    def write(image: np.ndarray, path: Path) -> None:
        with blame(f"cannot write {path}", OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(path, compress_level=1)

    with ThreadPoolExecutor(usable_cores(local_processes())) as pool:
        list(pool.map(write, images.permute(0, 2, 3, 1).contiguous().cpu().numpy(), paths))


def add_samples(samples: Samples, images: Tensor, paths: Sequence[Path] = ()) -> None:
    """Write the next gathered images to their `paths`, and note them as done. Waits for all processes."""
    if paths:
        process = samples.accelerator.process_index
        writers = min(local_processes(), samples.accelerator.num_processes)  # other machines may not see the folder
        if process < writers:
            write_pngs(images[process::writers], paths[process::writers])
        samples.accelerator.wait_for_everyone()
    first = samples.done
    samples.done += len(images)
    if not samples.accelerator.is_main_process:
        return
    stored = images[: max(0, samples.kept - first)].permute(0, 2, 3, 1).cpu()
    with (
        blame(f"cannot write {samples.file}; make room and run the same command", OSError),
        samples.file.open("r+b") as file,
    ):
        file.seek(first * samples.image_bytes)
        file.write(stored.numpy().tobytes())
        file.flush()
        os.fsync(file.fileno())
    if samples.done < samples.count:  # a resumed job always has a batch to generate
        write_json(samples.folder / "progress.json", {"done": samples.done})


def finish_samples(samples: Samples, shown: int, npz: Path | None = None) -> Tensor:
    """Write the kept images as an .npz if asked, and return the first `shown`. Waits for all processes."""
    return on_main(samples.accelerator, _finish, samples, min(shown, samples.kept), npz)


def _finish(samples: Samples, shown: int, npz: Path | None) -> Tensor:
    with samples.file.open("rb") as file:
        first = torch.frombuffer(bytearray(file.read(shown * samples.image_bytes)), dtype=torch.uint8)
        if npz:
            file.seek(0)
            with writing_npz(npz, samples.kept, samples.side) as array:
                shutil.copyfileobj(file, array)
    shutil.rmtree(samples.folder)
    return first.view(shown, samples.side, samples.side, 3).permute(0, 3, 1, 2)


@contextmanager
def writing_npz(path: Path, count: int, side: int) -> Iterator[IO[bytes]]:
    """An .npz whose `arr_0` is (count, side, side, 3) uint8. Write each image's bytes in turn; none stays in memory."""
    header = {"descr": "|u1", "fortran_order": False, "shape": (count, side, side, 3)}
    with replacing(path) as draft, ZipFile(draft, "w") as npz, npz.open("arr_0.npy", "w", force_zip64=True) as array:
        write_array_header_1_0(array, header)
        yield array
