"""Download a file whole or not at all, and go on from where an earlier try ended."""

import hashlib
import time
from collections.abc import Sequence
from http.client import HTTPException
from pathlib import Path
from urllib.request import Request, urlopen

from filelock import FileLock
from tqdm import tqdm

from trainkit.errors import say_once
from trainkit.store.files import publish

SILENCE_SECONDS = 120  # after which a try counts as failed
SLOW_SECONDS = 60  # after which the way around a download is printed
PIECE = 2**16


def download(urls: Sequence[str], target: Path, md5: str, way_around: str) -> None:
    """From the first of `urls` that gives a file with this checksum. Raises OSError if none does."""
    if _has_checksum(target, md5):
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{target.name}.partial")
    with FileLock(partial.with_suffix(".lock")):
        if _has_checksum(target, md5):  # another job has fetched it meanwhile
            return
        failure: Exception = OSError("there is no address for it")
        for url in urls:
            try:
                _fetch_whole(url, partial, md5, way_around)
            except (OSError, HTTPException) as error:
                failure = error
            else:
                publish(partial, target)
                return
        raise OSError(str(failure)) from failure


def _has_checksum(file: Path, md5: str) -> bool:
    if not file.is_file():
        return False
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, lambda: hashlib.md5(usedforsecurity=False)).hexdigest() == md5


def _size(file: Path) -> int:
    return file.stat().st_size if file.exists() else 0


def _fetch_whole(url: str, partial: Path, md5: str, way_around: str) -> None:
    """It tries again for as long as each try gets further than the last."""
    while not _has_checksum(partial, md5):
        before = _size(partial)
        try:
            _fetch_rest(url, partial, way_around)
        except (OSError, HTTPException) as error:
            if getattr(error, "code", None) == 416:  # there is no rest, so what we have is another file
                partial.unlink()
            elif _size(partial) <= before:
                raise
        else:
            if not _has_checksum(partial, md5):
                partial.unlink()
                if not before:  # or else the part that was there may be at fault
                    raise OSError(f"{url} does not have the published checksum")


def _fetch_rest(url: str, partial: Path, way_around: str) -> None:
    began = time.monotonic()
    headers = {"User-Agent": "accelerate-vision"}
    if _size(partial):
        headers["Range"] = f"bytes={_size(partial)}-"
    with urlopen(Request(url, headers=headers), timeout=SILENCE_SECONDS) as response:
        mode = "ab" if response.status == 206 else "wb"  # a server may ignore the range
        bar = tqdm(desc=url.rpartition("/")[2], total=response.length, unit="B", unit_scale=True, disable=None)
        with partial.open(mode) as file, bar:
            while piece := response.read1(PIECE):
                bar.update(file.write(piece))
                if time.monotonic() - began > SLOW_SECONDS:
                    say_once(f"note: this download is slow. You can stop it, and {way_around}")
        if response.length:
            raise OSError(f"the connection closed {response.length:,} bytes before the end")
