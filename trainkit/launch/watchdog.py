"""End this process when another has failed.

Under NCCL a process does not notice that. Outside the steps it waits for days, and a bare `srun` does not end it.
The store where the processes met tells: a failing process leaves a key there, and a dead first one takes it away.
"""

import atexit
import os
import sys
import threading

from torch.distributed import DistError, Store
from torch.distributed import distributed_c10d as c10d

from trainkit.errors import FAILED, end_workers

POLL_SECONDS = 1
GRACE_SECONDS = 10  # in which a launcher, or this process's own error, can end it first


class _Watchdog(threading.Thread):
    def __init__(self, store: Store) -> None:
        super().__init__(daemon=True)
        self.store = store
        self.is_over = threading.Event()

    def run(self) -> None:
        while not self.has_failure():
            if self.is_over.wait(POLL_SECONDS):
                return
        if not self.is_over.wait(GRACE_SECONDS):
            print("error: another process of this job has failed or died: its own output says why", file=sys.stderr)
            end_workers()
            os._exit(1)

    def has_failure(self) -> bool:
        try:
            return self.store.check([FAILED])
        except DistError:
            return True


def start_watchdog() -> None:
    stop_watchdog()
    _Watchdog(c10d._get_default_store()).start()
    atexit.register(stop_watchdog)


def stop_watchdog() -> None:
    for thread in threading.enumerate():
        if isinstance(thread, _Watchdog):
            thread.is_over.set()
            thread.join()
