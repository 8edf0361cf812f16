"""python -m benchmarks [TASK ...]"""

import argparse
import os
from importlib import import_module

import torch

from benchmarks.harness import DEVICE, HEADER, PRECISIONS, matmul_rate, measure

TASKS = ["cifar", "imagegpt", "var", "meta", "triplane", "photos", "waiting", "to_loss", "startup", "sharding"]


def main() -> None:
    parser = argparse.ArgumentParser(description="Time each task beside its baseline.")
    parser.add_argument("tasks", nargs="*", help=f"any of {', '.join(TASKS)}; by default all")
    tasks = parser.parse_args().tasks or TASKS
    if unknown := set(tasks) - set(TASKS):
        parser.error(f"no benchmark is called {unknown.pop()}")
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # as the scripts run, and for both sides
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler, which counts memory, would print into the table
    device = torch.cuda.get_device_name() if DEVICE.type == "cuda" else f"{torch.get_num_threads()} CPU threads"
    rates = ", ".join(f"{matmul_rate(precision) / 1e9:,.0f} GFLOP/s in {precision}" for precision in PRECISIONS)
    print(f"torch {torch.__version__} on {device}; a large matrix product runs at {rates}\n\n{HEADER}")
    for task in tasks:
        torch.manual_seed(0)
        module = import_module(f"benchmarks.{task}")
        for row in module.rows() if hasattr(module, "rows") else map(measure, module.comparisons()):
            print(row, flush=True)


if __name__ == "__main__":
    main()
