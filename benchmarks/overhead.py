"""The share of a real script's step that is spent outside the model's forward and backward pass and the optimiser.

    python -m benchmarks.overhead scripts/train_cifar.py --data my_photos

It runs the script for a few steps in a temporary folder. The loss and the clipping of gradients count as outside.
"""

import runpy
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import wraps
from itertools import pairwise
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.optimizer import AcceleratedOptimizer

STEPS, WARM_UP = 12, 3


def now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def main() -> None:
    inside: list[float] = []
    marks: list[tuple[float, float]] = []  # after each optimiser step: the clock, and the seconds inside so far

    def timed(function: Callable[..., Any], ends_step: bool = False) -> Callable[..., Any]:
        @wraps(function)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            start, result = now(), function(*args, **kwargs)
            inside.append(now() - start)
            if ends_step and args[0].gradient_state.sync_gradients:
                marks.append((now(), sum(inside)))
            return result

        return wrapper

    def prepare_timed(*args: Any, **kwargs: Any) -> Any:
        model = prepare_model(*args, **kwargs)
        model.forward = timed(model.forward)
        return model

    prepare_model, Accelerator.prepare_model = Accelerator.prepare_model, prepare_timed
    Accelerator.backward = timed(Accelerator.backward)
    AcceleratedOptimizer.step = timed(AcceleratedOptimizer.step, ends_step=True)
    with tempfile.TemporaryDirectory() as folder:
        sys.argv = [*sys.argv[1:], "--stop-after", str(STEPS), "--output-dir", folder]
        try:
            runpy.run_path(sys.argv[0], run_name="__main__")
        except SystemExit as stop:
            if stop.code:
                raise
    steps = [(b[0] - a[0], b[1] - a[1]) for a, b in pairwise(marks[WARM_UP - STEPS - 1 :])]
    outside = statistics.median(1 - within / whole for whole, within in steps)
    print(f"a step takes {1000 * statistics.median(whole for whole, _ in steps):,.0f} ms, {outside:.1%} of it outside")


if __name__ == "__main__":
    main()
