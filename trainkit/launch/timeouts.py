"""How long a process waits for the others: `--timeout-minutes` in a step, and days while one of them works alone."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from torch.distributed import distributed_c10d as c10d

LIMIT = "ACCELERATE_VISION_TIMEOUT"  # where the environment keeps the present one, in minutes
SET_UP_MINUTES = 7 * 24 * 60  # a process that dies is noticed at once, so this bounds only one that hangs


def limit_waits(minutes: float | None = None) -> None:
    """In every process group, FSDP's too. With no argument, the present limit is given to new groups."""
    minutes = minutes or float(os.environ.get(LIMIT, SET_UP_MINUTES))
    os.environ[LIMIT] = str(minutes)
    set_timeout = getattr(c10d, "set_timeout", None) or c10d._set_pg_timeout  # its name before torch 2.14
    for group in c10d._world.pg_map:
        set_timeout(timedelta(minutes=minutes), group)


@contextmanager
def patiently() -> Iterator[None]:
    """Around work that one process does for all, such as a download."""
    before = float(os.environ.get(LIMIT, SET_UP_MINUTES))
    limit_waits(SET_UP_MINUTES)
    yield
    limit_waits(before)
