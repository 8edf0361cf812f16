"""A copy of what a run prints, for its log.txt."""

import sys
from contextlib import suppress
from pathlib import Path
from typing import Any, TextIO


class Transcript:
    """Stands in for `sys.stdout`. It keeps the text in memory until the run's folder is known."""

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream
        self.path: Path | None = None
        self.unsaved = ""

    def write(self, text: str) -> int:
        self.keep(text)
        return self.stream.write(text)

    def keep(self, text: str) -> None:
        """Add to the log without printing."""
        self.unsaved += text
        if self.path is None or "\n" not in text:
            return
        # A full disk is reported by the next checkpoint, which says what to do about it.
        with suppress(OSError), self.path.open("a", encoding="utf-8", errors="backslashreplace") as file:
            file.write(self.unsaved)
        self.unsaved = ""

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


def start_transcript() -> None:
    end_transcript()
    sys.stdout = Transcript(sys.stdout)


def save_transcript(path: Path) -> None:
    """Append what has been printed so far to `path`, and from now on each new line."""
    if isinstance(sys.stdout, Transcript):
        sys.stdout.path = path


def add_to_transcript(text: str) -> None:
    if isinstance(sys.stdout, Transcript):
        sys.stdout.keep(text)


def end_transcript() -> None:
    if isinstance(sys.stdout, Transcript):
        sys.stdout = sys.stdout.stream
