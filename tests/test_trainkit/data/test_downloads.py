"""Downloads from a server that breaks its connections, and caches that are full or shared."""

import errno
import hashlib
import http.server
import os
import threading
import time

import numpy as np
import pytest

from trainkit.data import arrow
from trainkit.data.downloads import download
from trainkit.store.cache import save_cached

CONTENT = np.random.default_rng(0).bytes(1000)
MD5 = hashlib.md5(CONTENT).hexdigest()


@pytest.fixture
def server():
    """Each request gets as many bytes as the next of `server.allowed`. `server.asked` has where each began."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            first = int(self.headers.get("Range", "=0-").partition("=")[2][:-1]) if site.takes_ranges else 0
            site.asked.append(first)
            self.send_response(206 if first else 200)
            self.send_header("Content-Length", len(CONTENT) - first)
            self.end_headers()
            self.wfile.write(CONTENT[first:][: site.allowed.pop(0)])

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as site:
        site.asked, site.takes_ranges, site.url = [], True, f"http://127.0.0.1:{site.server_port}/file"
        threading.Thread(target=site.serve_forever, args=[0.01], daemon=True).start()
        yield site
        site.shutdown()


def test_a_download_goes_on_from_where_it_broke_and_appears_only_whole(server, tmp_path):
    server.allowed = [300, 300, 0, 1000]
    with pytest.raises(OSError, match="400 bytes before the end"):
        download([server.url], tmp_path / "file", MD5, "")
    assert not (tmp_path / "file").exists()
    download([server.url], tmp_path / "file", MD5, "")
    assert (tmp_path / "file").read_bytes() == CONTENT and server.asked == [0, 300, 600, 600]


@pytest.mark.parametrize("takes_ranges", [True, False])
def test_a_wrong_beginning_is_fetched_again(server, takes_ranges, tmp_path):
    server.allowed, server.takes_ranges = [1000, 1000], takes_ranges
    (tmp_path / ".file.partial").write_bytes(b"other")
    download([server.url], tmp_path / "file", MD5, "")
    assert (tmp_path / "file").read_bytes() == CONTENT


def test_another_file_is_never_published(server, tmp_path):
    server.allowed = [1000]
    with pytest.raises(OSError, match="published checksum"):
        download([server.url], tmp_path / "file", "0" * 32, "")
    assert not (tmp_path / "file").exists()


def test_only_abandoned_drafts_are_removed_from_a_cache(tmp_path):
    dead, elsewhere, stale = (tmp_path / f".draft-{owner}-a.npy" for owner in ("4999999", "4999999@other", "1@gone"))
    for draft in (dead, elsewhere, stale):
        draft.touch()
    os.utime(stale, (0, time.time() - 7200))
    save_cached(tmp_path / "b.npy", np.zeros(1), {})
    assert list(tmp_path.glob(".draft-*")) == [elsewhere]


def test_two_jobs_convert_a_table_in_turn_and_a_full_cache_is_done_without(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (table := tmp_path / "table.parquet").touch()
    survived = []

    def convert(kind, paths, cache):
        cache.mkdir(exist_ok=True)
        (cache / "draft").touch()
        time.sleep(0.2)
        survived.append((cache / "draft").exists())
        if tmp_path in cache.parents:
            raise OSError(errno.ENOSPC, "No space left on device")
        return cache

    monkeypatch.setattr(arrow, "_as_arrow", convert)
    other = threading.Timer(0.1, arrow._convert, ["parquet", [table]])
    other.start()
    assert tmp_path not in arrow._convert("parquet", [table]).parents
    other.join()
    assert survived == [True] * 4 and not list(tmp_path.rglob("draft"))
