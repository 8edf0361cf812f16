"""Time and memory of pretrain_imagegpt.py on 4 processes, with DDP and sharded.

On a CPU, memory is the growth of private resident memory, sampled every millisecond. That is the tensors and a
little more, without the pages of mapped files, which the processes share.
"""

import json
import os
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import psutil
import torch

from trainkit.check.jobs import Job
from trainkit.store.files import read_json, write_json

PROCESSES = 4
SCRIPT = Path(__file__).parents[1] / "scripts" / "pretrain_imagegpt.py"
FLAGS = "--smoke --hidden-size 1024 --n-layers 8 --n-heads 8 --batch-size 16 --max-steps 9 --samples 0 --log-every 1"
PHASES = {"save_checkpoint": "save", "resume": "resume"}  # by a function on the main thread's stack
ON_GPUS = torch.cuda.device_count() >= PROCESSES


def held_bytes() -> int:
    if ON_GPUS:
        peak = torch.cuda.max_memory_allocated(int(os.environ["LOCAL_RANK"]))
        if peak:
            torch.cuda.reset_peak_memory_stats(int(os.environ["LOCAL_RANK"]))
        return peak
    memory = psutil.Process().memory_info()
    return memory.rss - getattr(memory, "shared", 0)


def watch(folder: Path) -> None:
    """In each process: keep a file of each phase's peak."""
    path = folder / f"peaks-{os.environ['RANK']}.json"
    peaks = read_json(path) if path.exists() else {}
    first = held_bytes()
    main = threading.get_ident()

    def sample() -> None:
        while frame := sys._current_frames().get(main):
            names = [each.f_code.co_name for each, _ in traceback.walk_stack(frame)]
            phase = next((PHASES[name] for name in names if name in PHASES), "step")
            if (now := held_bytes() - first) > peaks.get(phase, 0) + 2**20:
                peaks[phase] = now
                write_json(path, peaks)
            time.sleep(1e-3)

    threading.Thread(target=sample, daemon=True).start()


def measure(sharded: bool) -> tuple[float, list[dict[str, int]]]:
    """Seconds for a step, and each process's peaks. The run is stopped once, and resumed."""
    with tempfile.TemporaryDirectory() as scratch:
        run = Path(scratch, "run")
        words = [SCRIPT, *FLAGS.split(), *([] if ON_GPUS else ["--cpu"]), "--output-dir", run]
        for steps in (1, 7):
            env = {"ACCELERATE_USE_FSDP": sharded}
            job = Job([*words, "--stop-after", steps], PROCESSES, partial(watch, Path(scratch)), env).finish(900)
            if any(job.codes):
                raise RuntimeError(job.output)
        last = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])
        seconds = read_json(run / "run.json")["options"]["batch_size"] / last["images_per_second"]
        return seconds, [read_json(Path(scratch, f"peaks-{rank}.json")) for rank in range(PROCESSES)]


def rows() -> Iterator[str]:
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"  # so that a freed tensor leaves the process at once
    os.environ["OMP_NUM_THREADS"] = "1"  # as a launcher gives
    ddp_seconds, ddp = measure(sharded=False)
    our_seconds, ours = measure(sharded=True)

    def row(work: str, phase: str, ranks: slice, times: str = "| |") -> str:
        memory = " | ".join(f"{max(peaks[phase] for peaks in side[ranks]) / 2**20:,.0f} MiB" for side in (ddp, ours))
        return f"| {work} | ablation: DDP | {times} | {memory} | |"

    times = f"{1000 * ddp_seconds:,.0f} ms | {1000 * our_seconds:,.0f} ms | {ddp_seconds / our_seconds:.2f}x"
    yield row(f"ImageGPT 8x1024 step, sharded over {PROCESSES} processes, fp32", "step", slice(None), times)
    for phase in PHASES.values():
        yield row(f"Its {phase}, in the main process", phase, slice(1))
        yield row(f"Its {phase}, in each other process", phase, slice(1, None))
