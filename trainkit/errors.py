"""Mistakes that a user can fix end the job with one line, not a traceback."""

import os
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import TracebackType
from typing import TextIO, cast

from tqdm import tqdm


class UserError(Exception):
    """Its message names the file or flag at fault, and the fix."""


@contextmanager
def blame(subject: object, *kinds: type[Exception]) -> Iterator[None]:
    """Report an exception of these kinds (by default ValueError and OSError) as a UserError about `subject`."""
    kinds = kinds or (ValueError, OSError)
    try:
        yield
    except kinds as error:
        raise UserError(f"{subject}: {one_line(error)}") from error


def one_line(error: BaseException) -> str:
    return " ".join(str(error).split())[:400] or type(error).__name__


def rank() -> int:
    return int(os.environ.get("RANK", "0"))


def say(message: str) -> None:
    """Print once per job, above the progress bar."""
    if rank() == 0:
        tqdm.write(message)
        sys.stdout.flush()


def exit_on_error(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
    """A `sys.excepthook` that prints a UserError as one line and never waits for the other processes."""
    # torch.distributed wraps this hook, and would hold its output back until it returns.
    sys.stderr = cast(TextIO, sys.__stderr__)
    if rank() != 0:
        # Most errors strike every process. If rank 0 has this one too, the launcher ends us before we repeat it.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        time.sleep(2)
    if isinstance(error, UserError):
        # An error from a loader worker arrives with that worker's traceback in front of its message.
        print(f"error: {str(error).rpartition('UserError: ')[2].strip()}", file=sys.stderr)
    else:
        sys.__excepthook__(kind, error, traceback)
    sys.stderr.flush()
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        sys.stdout.flush()
        os._exit(1)  # a normal exit can wait for collectives that the others will never join
