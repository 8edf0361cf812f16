"""Writes that survive a kill or a power cut, and the version of what we store."""

import filecmp
import hashlib
import itertools
import json
import os
import platform
import re
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import psutil

from trainkit.errors import UserError, blame, say

FORMAT_VERSION = 1  # docs/runs.md describes it
DRAFT_SECONDS = 3600  # without a write, after which a draft counts as abandoned


def cache_dir() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "accelerate-vision"


def digest(*parts: Any) -> str:
    """Return a hash of 16 hexadecimal digits.

    Args:
        parts: values that JSON can hold. Any other counts as its text.
    """
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:16]


def checksum(file: Path) -> int:
    value = 0
    with file.open("rb") as stream:
        while chunk := stream.read(2**24):
            value = zlib.crc32(chunk, value)
    return value


def sync(path: Path) -> None:
    """Push a file, or a folder's list of names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def publish(draft: Path, target: Path) -> None:
    """Give a finished file or folder its final name, in one step and only once its contents are on the disk."""
    umask = os.umask(0o077)  # it can be read only by setting it
    os.umask(umask)
    for path in [*draft.rglob("*"), draft]:
        if path.suffix == ".safetensors":  # that library writes files which only their owner can read
            with suppress(OSError):
                path.chmod(0o666 & ~umask)
        sync(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    os.replace(draft, target)
    sync(target.parent)


@contextmanager
def replacing(target: Path, keep: bool = False) -> Iterator[Path]:
    """Yield a path to write to, inside a `with` block. That file then replaces the target, whole or not at all.

    Args:
        target: the file's final path.
        keep: move a target that differs from the new file to earlier/N/ first.
    """
    draft = target.with_name(f".draft-{os.getpid()}@{_machine()}-{target.name}")
    with blame(f"cannot write {target}", OSError):
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield draft
            if keep and target.exists() and not filecmp.cmp(draft, target, shallow=False):
                say(f"note: the earlier {target.name} differs, and is kept in {set_aside(target)}")
            publish(draft, target)
        finally:
            with suppress(OSError):
                draft.unlink()


def set_aside(*paths: Path) -> Path:
    """Move files or folders into a new folder earlier/N beside them."""
    places = (paths[0].parent / "earlier" / str(number) for number in itertools.count(1))
    place = next(each for each in places if not each.exists())
    place.mkdir(parents=True)
    for path in paths:
        path.rename(place / path.name)
    return place


def remove_drafts(folder: Path) -> None:
    """Remove the drafts that a killed job left. Of another machine's process, only its silence tells that."""
    for draft in folder.glob(".draft-*"):
        with suppress(OSError, ValueError):
            pid, _, machine = draft.name.split("-")[1].partition("@")
            is_dead = machine in ("", _machine()) and not psutil.pid_exists(int(pid))
            if is_dead or time.time() - draft.stat().st_mtime > DRAFT_SECONDS:
                draft.unlink()


@cache
def _machine() -> str:
    """Within it a process's id is its own. Two containers on one host each have a process 1."""
    namespace = Path("/proc/self/ns/pid")
    return digest(platform.node(), psutil.boot_time() // 3600, namespace.exists() and namespace.stat().st_ino)[:8]


def write_json(path: Path, value: Any, keep: bool = False) -> None:
    """Write a JSON file, whole or not at all.

    Args:
        path: the file.
        value: what it will hold.
        keep: move an existing file with other contents to earlier/N/ first.
    """
    with replacing(path, keep) as draft:
        draft.write_text(json.dumps(value, indent=2) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    """Read a JSON object, and refuse one that a later release wrote."""
    with blame(f"cannot read {path}"):
        value = json.loads(path.read_bytes())
    if not isinstance(value, dict):
        raise UserError(f"{path} should hold a JSON object")
    version = value.get("format_version", FORMAT_VERSION)
    if not isinstance(version, int) or version > FORMAT_VERSION:
        raise UserError(
            f"{path} has format version {version}, and this code reads up to {FORMAT_VERSION}: "
            "upgrade accelerate-vision"
        )
    return value


def with_tuples(settings: dict[str, Any]) -> dict[str, Any]:
    """JSON turns a config's tuples into lists."""
    return {name: tuple(value) if isinstance(value, list) else value for name, value in settings.items()}


def folder_name(text: str) -> str:
    """Return a name for one visible folder. Slashes and the like are percent-encoded, so different texts stay apart.

    Args:
        text: any text, such as a class's name.
    """
    return re.sub(r"[/\\%\x00-\x1f]|^\.", lambda found: f"%{ord(found[0]):02X}", text)


def as_word(path: str) -> str:
    """Return a path's last part as one short word, for the name of a folder.

    Args:
        path: a file, a folder, or a dataset's name.
    """
    name = Path(os.path.realpath(os.path.expanduser(path))).name
    return re.sub(r"[^\w.]+", "-", name)[:40]


def as_line(text: str) -> str:
    """On one line, and with escapes for any bytes of a file's name that are no text."""
    return " ".join(text.encode(errors="backslashreplace").decode().split())


def as_cell(text: str) -> str:
    """For a CSV file. A spreadsheet would run a name such as =cmd() as a formula."""
    return re.sub(r"^(?='*[-=+@\t\r])", "'", text)


def from_cell(cell: str) -> str:
    return re.sub(r"^'(?='*[-=+@\t\r])", "", cell)


def size_and_time(path: str | Path) -> tuple[int, int]:
    """Zeros for a file that is gone, which is then a bad image like any other."""
    try:
        stat = os.stat(path)
    except OSError:
        return 0, 0
    return stat.st_size, stat.st_mtime_ns
