"""Time two functions in turn, so that whatever else the machine does slows both alike."""

import statistics
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache
from typing import Any, NamedTuple

import torch
from torch.profiler import ProfilerActivity, profile
from torch.utils.flop_counter import FlopCounterMode

from trainkit.launch.accelerator import has_native_bf16

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
PRECISIONS = ["fp32", "bf16"] if has_native_bf16(DEVICE.type == "cpu") else ["fp32"]
HEADER = (
    "| Work | Baseline | Its time | Our time | Ratio (range) | Its memory | Our memory | Of matmul speed |\n"
    "|---|---|--:|--:|--:|--:|--:|--:|"
)


class Comparison(NamedTuple):
    work: str
    baseline_name: str
    baseline: Callable[[], Any]
    ours: Callable[[], Any]
    precision: str = "fp32"
    rounds: int = 7
    profiled: bool = True  # false leaves out memory and FLOPs, which take minutes to count over very many small calls


def autocast(precision: str) -> AbstractContextManager[Any]:
    return torch.autocast(DEVICE.type, torch.bfloat16, enabled=precision == "bf16")


def seconds(function: Callable[[], Any]) -> float:
    start = time.perf_counter()
    function()
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - start


def peak_bytes(function: Callable[[], Any]) -> int:
    """The most tensor memory that one call holds beyond what it began with."""
    if DEVICE.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        function()
        return torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        function()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return int(torch.tensor([0, *changes]).cumsum(0).max())


def flops(function: Callable[[], Any]) -> int:
    """Of matrix products, convolutions and attention. Attention counts as if unmasked, as torch counts it on GPUs."""

    def attention(query: torch.Size, key: torch.Size, value: torch.Size, *_: Any, **__: Any) -> int:
        return 2 * query[:-1].numel() * key[-2] * (query[-1] + value[-1])

    on_cpu = {
        torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: attention,
        torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward: lambda _, *s, **__: 2 * attention(*s),
    }
    with FlopCounterMode(display=False, custom_mapping=on_cpu) as counter:
        function()
    return counter.get_total_flops()


@cache
def matmul_rate(precision: str) -> float:
    side = 8192 if DEVICE.type == "cuda" else 2048
    matrix = torch.randn(side, side, device=DEVICE, dtype=torch.bfloat16 if precision == "bf16" else torch.float32)
    return 2 * side**3 / min(seconds(lambda: matrix @ matrix) for _ in range(5))


def measure(comparison: Comparison) -> str:
    """One row of the table."""
    sides = comparison.baseline, comparison.ours
    sides[0]()  # this and the FLOP count warm both up
    work = flops(comparison.ours) if comparison.profiled else sides[1]()
    memory = [f"{peak_bytes(side) / 2**20:,.0f} MiB" if comparison.profiled else "" for side in sides]
    pairs = [[seconds(side) for side in sides] for _ in range(comparison.rounds)]
    times = [statistics.median(column) for column in zip(*pairs, strict=True)]
    ratios = [baseline / ours for baseline, ours in pairs]
    cells = [
        f"{comparison.work}, {comparison.precision}",
        comparison.baseline_name,
        *(f"{1000 * each:,.0f} ms" for each in times),
        f"{statistics.median(ratios):.2f}x ({min(ratios):.2f}-{max(ratios):.2f})",
        *memory,
        f"{work / times[1] / matmul_rate(comparison.precision):.0%}" if comparison.profiled else "",
    ]
    return f"| {' | '.join(cells)} |"
