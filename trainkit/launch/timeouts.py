"""How long a process waits for the others: `--timeout-minutes` in a step, and days while one of them works alone."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from torch.distributed import distributed_c10d as c10d

TIMEOUT_VARIABLE = "ACCELERATE_VISION_TIMEOUT"  # torch cannot be asked for a group's timeout, so it is kept here
SET_UP_MINUTES = 7 * 24 * 60  # a process that dies is noticed at once, so this bounds only one that hangs


def current_timeout() -> float:
    return float(os.environ.get(TIMEOUT_VARIABLE, SET_UP_MINUTES))


def set_timeout(minutes: float) -> None:
    """For every process group that exists now, FSDP's too."""
    os.environ[TIMEOUT_VARIABLE] = str(minutes)
    set_group_timeout = getattr(c10d, "set_timeout", None) or c10d._set_pg_timeout  # its name before torch 2.14
    for group in c10d._world.pg_map:
        set_group_timeout(timedelta(minutes=minutes), group)


@contextmanager
def long_timeout() -> Iterator[None]:
    """Around work that one process does for all, such as a download."""
    before = current_timeout()
    set_timeout(SET_UP_MINUTES)
    yield
    set_timeout(before)
