"""Mistakes that a user can fix end the job with one line, not a traceback."""

import multiprocessing
import os
import re
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from traceback import format_exception
from types import TracebackType
from typing import Any, TextIO, cast

from torch import OutOfMemoryError
from torch.distributed import DistError, distributed_c10d
from tqdm import tqdm

from trainkit.transcript import add_to_transcript

# The key that a failing process sets in its job's store. torchrun may keep that store when it restarts the job.
FAILED = f"accelerate-vision/failed/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}"
OUR_MODELS = Path(__file__).resolve().parents[1] / "models"


class UserError(Exception):
    """Ends the job with its message and no traceback. The message names the file or flag at fault, and the fix."""


@contextmanager
def blame(subject: object, *kinds: type[Exception]) -> Iterator[None]:
    """Turn a library's exception into a UserError, inside a `with` block.

    Args:
        subject: the file or flag at fault, with which the message begins.
        kinds: the exceptions to turn; by default ValueError and OSError.
    """
    kinds = kinds or (ValueError, OSError)
    try:
        yield
    except kinds as error:
        if is_device_fault(error):
            raise
        raise UserError(f"{subject}: {one_line(error)}") from error


def require_extra(module: str, extra: str) -> None:
    """Stop if a library that only some features need is missing. It is not imported."""
    if find_spec(module) is None:
        raise UserError(
            f"this needs {module}, from the extra `{extra}`: run `pip install '.[{extra}]'` in accelerate-vision. "
            "The README lists the platforms for which it has wheels"
        )


def import_extra(module: str, extra: str) -> Any:
    require_extra(module.partition(".")[0], extra)
    return import_module(module)


def counted(count: int, one: str, many: str) -> str:
    return f"{count} {one if count == 1 else many}"


def one_line(error: BaseException) -> str:
    return " ".join(str(error).split())[:400] or type(error).__name__


def rank() -> int:
    return int(os.environ.get("RANK", "0"))


def say(message: str) -> None:
    """Print on the main process alone, above the progress bar.

    Args:
        message: one or more lines.
    """
    if rank() == 0:
        tqdm.write(message)
        sys.stdout.flush()


@cache
def say_once(message: str) -> None:
    """Once in a job; `end_job` forgets what was said."""
    say(message)


def say_table(rows: list[dict[str, Any]]) -> None:
    """Print a table on the main process alone.

    Args:
        rows: each has its cells by the columns' headings.
    """
    lines = [list(rows[0]), *([str(cell) for cell in row.values()] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    padded = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]
    say("\n".join(["", *padded, ""]))


def watch_for_hidden_models() -> None:
    """A script imports `models` before it reads its options, so a user's own one calls for the hook this early."""
    found = PathFinder.find_spec("models")
    if found and set(found.submodule_search_locations or ()) != {str(OUR_MODELS)}:
        sys.excepthook = exit_on_error


def _hidden_models(error: BaseException) -> UserError | None:
    """The cause of an import that failed because a user's `models` stands in front of ours."""
    if not isinstance(error, ImportError) or (error.name or "").partition(".")[0] != "models":
        return None
    wanted = [*(error.name or "").split(".")[1:], *re.findall(r"import name '(\w+)'", str(error))]
    if not wanted or not ((OUR_MODELS / wanted[0]).is_dir() or (OUR_MODELS / f"{wanted[0]}.py").is_file()):
        return None
    file = error.path or getattr(sys.modules.get("models"), "__file__", None)
    if file is None or Path(file).resolve().is_relative_to(OUR_MODELS):
        return None
    is_package = Path(file).parts[-2:] == ("models", "__init__.py")
    fix = "delete that file, so that both folders are searched, or rename your folder" if is_package else "rename it"
    return UserError(f"{file} hides accelerate-vision's models.{wanted[0]}, which this script needs: {fix}")


def is_out_of_memory(error: BaseException) -> bool:
    """CUDA has a class for it. cuBLAS, cuDNN, NCCL, MPS and the CPU's allocator have only their words."""
    if isinstance(error, MemoryError | OutOfMemoryError):
        return True
    signs = ("out of memory", "_alloc_failed", "can't allocate memory")
    return isinstance(error, RuntimeError) and any(sign in str(error).lower() for sign in signs)


def is_lost_peer(error: BaseException) -> bool:
    signs = "Timed out waiting|Connection (closed|reset) by peer|Read error.*Connection|Broken pipe"
    return isinstance(error, RuntimeError) and "gloo" in str(error).lower() and bool(re.search(signs, str(error)))


def is_device_fault(error: BaseException) -> bool:
    """Such an error is a RuntimeError too, and says nothing about the file that was being read or written."""
    of_a_card = isinstance(error, RuntimeError) and re.search(r"CUDA error|CUBLAS_|cuDNN|NCCL|MPS backend", str(error))
    return bool(of_a_card) or is_out_of_memory(error) or is_lost_peer(error)


def end_workers() -> None:
    """Kill the loader's worker processes, which ignore gentler signals."""
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # torch's handler would raise for each
    for worker in multiprocessing.active_children():
        if worker.daemon:
            worker.kill()


def exit_on_error(
    kind: type[BaseException],
    error: BaseException,
    traceback: TracebackType | None,
    memory_advice: str = "use a smaller batch or model",
) -> None:
    """A `sys.excepthook` that prints a UserError as one line and never waits for the other processes."""
    # torch.distributed wraps this hook, and would hold its output back until it returns.
    sys.stderr = cast(TextIO, sys.__stderr__)
    if rank() != 0:
        # Most errors strike every process. If rank 0 has this one too, the launcher ends us before we repeat it.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        time.sleep(2)
    error = _hidden_models(error) or error
    if is_out_of_memory(error):
        error = UserError(f"out of memory ({one_line(error)[:120]}): {memory_advice}")
    if is_lost_peer(error):
        error = UserError(
            f"another process has died or hangs ({one_line(error)[:200]}): its own output may say why, or "
            "a call that waits for all processes, such as an evaluation, was made by only some. The same command "
            "resumes the job, and --timeout-minutes allows slower steps"
        )
    if isinstance(error, RuntimeError) and "mixed torch.Tensor and DTensor" in str(error):
        error = UserError(
            f"a sharded weight met one that is not ({one_line(error)[:80]}): make a teacher or an average with "
            "copy.deepcopy(model) after tk.init_model or tk.shard, so that it is sharded too"
        )
    if isinstance(error, UserError):
        # An error from a loader worker arrives with that worker's traceback in front of its message.
        message = f"error: {str(error).rpartition('UserError: ')[2].strip()}"
        print(message, file=sys.stderr)
        add_to_transcript(f"{message}\n")
    else:
        add_to_transcript("".join(format_exception(error)))
        sys.__excepthook__(kind, error, traceback)
    sys.stderr.flush()
    end_workers()
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        sys.stdout.flush()
        with suppress(DistError, ValueError):  # the processes may not be connected, or no longer
            distributed_c10d._get_default_store().set(FAILED, "")
        os._exit(1)  # a normal exit can wait for collectives that the others will never join
