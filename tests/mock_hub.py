"""A hub on this machine. Each folder owner/name below its root is a repository."""

import hashlib
import http.server
import json
import re
import threading
from contextlib import contextmanager
from urllib.parse import unquote, urlsplit

COMMIT = "1" * 40


@contextmanager
def serving(root, cache):
    """Yields the environment of a process that uses it, and the list of the files that were downloaded."""
    downloaded = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            path = unquote(urlsplit(self.path).path)
            is_api, repository, rest = re.fullmatch(r"(/api/models)?/([^/]+/[^/]+)/?(.*)", path).groups()
            folder = root / repository
            if not folder.is_dir():
                return self.answer(404, b"{}", "RepoNotFound")
            if is_api:
                files = {str(file.relative_to(folder)): file for file in folder.rglob("*") if file.is_file()}
                tree = [
                    dict(type="file", path=name, size=file.stat().st_size, oid=COMMIT) for name, file in files.items()
                ]
                info = dict(id=repository, sha=COMMIT, siblings=[{"rfilename": name} for name in files])
                return self.answer(200, json.dumps(tree if rest.startswith("tree") else info).encode())
            file = folder / rest.split("/", 2)[2]  # after resolve/REVISION
            if not file.is_file():
                return self.answer(404, b"{}", "EntryNotFound")
            if self.command == "GET":
                downloaded.append(file)
            self.answer(200, file.read_bytes())

        do_HEAD = do_GET

        def answer(self, status, body, error=""):
            self.send_response(status)
            headers = {"Content-Length": len(body), "ETag": f'"{hashlib.sha1(body).hexdigest()}"'}
            for name, value in (headers | {"X-Repo-Commit": COMMIT, "X-Error-Code": error}).items():
                self.send_header(name, value)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        env = dict(HF_ENDPOINT=f"http://127.0.0.1:{server.server_port}", HF_HUB_OFFLINE="0", HF_HOME=str(cache))
        yield env | dict(HF_HUB_DISABLE_TELEMETRY="1", NO_PROXY="127.0.0.1", no_proxy="127.0.0.1"), downloaded
        server.shutdown()
