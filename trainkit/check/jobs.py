"""Start a script as real, connected processes on this machine.

Importing torch and its friends takes longer than a short run, so they are forked from a server that has done it once.
"""

import gc
import multiprocessing
import os
import runpy
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self
from unittest.mock import MagicMock, patch

from torch.distributed import TCPStore

FORKS = multiprocessing.get_context("forkserver")
PRELOADED = [
    *("torch", "torch._dynamo", "torch.utils.tensorboard", "torchvision", "accelerate", "einops", "datasets"),
    *("transformers.hf_argparser", "sklearn.datasets", "matplotlib.figure", "trainkit.data.evaluation"),
    __name__,  # and so trainkit, which a process imports in any case to find what it should call
]
FORKS.set_forkserver_preload(PRELOADED)
GRACE_SECONDS = 30  # from SIGTERM to SIGKILL, as in torchrun


def wait_for(condition: Callable[[], object], seconds: float) -> bool:
    """Whether the condition came true in time."""
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.01)
    return True


def leave_plots_empty() -> None:
    """For a prelude. Nobody looks at those of a trial, and rendering them takes longer than all its steps."""
    figure = MagicMock(savefig=lambda path, **_: Path(path).touch())
    patch("matplotlib.figure.Figure", return_value=figure).start()


def _be_script(argv: list[str], env: dict[str, str], cwd: str, log: Path, prelude: Callable[[], None]) -> None:
    gc.freeze()  # or the first collection would walk, and so copy, all that the server imported
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    os.environ.update(env)
    os.chdir(cwd)
    multiprocessing.set_start_method("fork", force=True)
    sys.argv = argv
    sys.path.insert(0, str(Path(argv[0]).resolve().parent))
    try:
        prelude()
        runpy.run_path(argv[0], run_name="__main__")
    except Exception:
        sys.excepthook(*sys.exc_info())
        sys.exit(1)


class Job:
    """Each process calls `prelude` and then runs the script. All of them write to one log."""

    def __init__(
        self,
        argv: Sequence[object],
        processes: int,
        prelude: Callable[[], None],
        env: Mapping[str, object] | None = None,
        cwd: str | Path | None = None,
    ) -> None:
        self.scratch = tempfile.TemporaryDirectory()
        self.log = Path(self.scratch.name, "log")
        self.log.touch()
        group: dict[str, object] = {}
        if processes > 1:
            # As torchrun does, this hosts the store where the processes meet, so that none has to retry its connection.
            self.store = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
            group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": self.store.port, "TORCHELASTIC_USE_AGENT_STORE": True}
            group |= {"WORLD_SIZE": processes, "LOCAL_WORLD_SIZE": processes}
        self.workers = []
        for rank in range(processes):
            own = {**group, "RANK": rank, "LOCAL_RANK": rank} if processes > 1 else {}
            variables = {name: str(value) for name, value in {**own, **(env or {})}.items()}
            task = (list(map(str, argv)), variables, str(cwd or self.scratch.name), self.log, prelude)
            self.workers.append(FORKS.Process(target=_be_script, args=task))
            self.workers[-1].start()

    @property
    def output(self) -> str:
        return self.log.read_text(errors="replace")

    @property
    def codes(self) -> list[int | None]:
        return [worker.exitcode for worker in self.workers]

    def send(self, number: int) -> None:
        for worker in self.workers:
            if worker.pid and worker.exitcode is None:
                with suppress(ProcessLookupError):  # it has just ended
                    os.kill(worker.pid, number)

    def finish(self, seconds: float, as_launcher: bool = True) -> Self:
        """Wait for the end, or raise TimeoutError. As a launcher does, end the others once one has failed."""
        try:
            if not wait_for(lambda: None not in self.codes or (as_launcher and any(self.codes)), seconds):
                raise TimeoutError(f"the job did not end within {seconds:.0f} s. It printed:\n{self.output}")
            self.send(signal.SIGTERM)
            wait_for(lambda: None not in self.codes, GRACE_SECONDS)
        finally:
            self.send(signal.SIGKILL)
            for worker in self.workers:
                worker.join()
        return self
