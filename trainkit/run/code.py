"""The code that a job runs: its script, and the modules that it imports from anywhere but an installed library."""

import ast
import hashlib
import json
import re
import shutil
import subprocess
import sys
import sysconfig
import uuid
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from importlib.metadata import distributions
from importlib.util import find_spec, resolve_name
from pathlib import Path
from typing import NamedTuple

from trainkit.errors import say
from trainkit.launch.environment import in_notebook, script_name
from trainkit.store.files import replacing

ROOT = Path(__file__).resolve().parents[2]
REDACTED = b"REDACTED"
# In each, the secret follows the group: a value under a telling name, a long one under a vague name, a known prefix.
SECRETS = (
    rb"""(?i)((?:api_?key|access_?key|secret(?:_?key)?|passw(?:or)?d|(?:hf|hub|auth|access|api)_?token)["'\]]*"""
    rb"""\s*(?::\s*str\s*)?[=:,]\s*["'])[^"'\s]{6,}(?=["'])""",
    rb"""(?i)((?:key|token)["'\]]*\s*[=:]\s*["'])(?=[a-z]*\d)[a-z\d]{24,}(?=["'])""",
    rb"""(["'])(?:hf_[A-Za-z\d]{30,}|gh[pousr]_\w{30,}|sk-[\w-]{32,}|AKIA[A-Z\d]{16})(?=["'])""",
)


class Code(NamedTuple):
    files: dict[str, bytes]  # by their paths from the import root, the script first. Empty if they cannot be known
    fingerprint: str

    @property
    def script_copy(self) -> str | None:
        """Where in a run folder the script belongs."""
        return f"code/{self.fingerprint}/{next(iter(self.files))}" if self.files else None


def fingerprint_of(files: dict[str, bytes]) -> str:
    """Of a script alone, it is that of its text."""
    script, *others = files
    parts = [files[script], *(name.encode() + b"\0" + files[name] for name in sorted(others))]
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:8]


@cache
def _read(file: Path, package: str) -> tuple[bytes, list[str]]:
    """Its text without secrets, and what it imports. Python reads a module once, so later edits do not count."""
    text = file.read_bytes()
    names = []
    with suppress(SyntaxError, ValueError, ImportError):  # of an import that has never run
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.Import):
                names += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                module = resolve_name("." * node.level + (node.module or ""), package)
                names += [f"{module}.{alias.name}" for alias in node.names]
    for pattern in SECRETS:
        text = re.sub(pattern, rb"\1" + REDACTED, text)
    return text, names


@cache
def _is_library(folder: Path) -> bool:
    """Whether it lies in the standard library, or where packages were installed."""
    if folder == Path(sysconfig.get_path("stdlib")) or folder.name in ("site-packages", "dist-packages"):
        return True
    is_target = str(folder) in sys.path[1:] and any(folder.glob("*.dist-info"))  # of pip install --target
    return is_target or (folder != folder.parent and _is_library(folder.parent))


def _files_of(name: str) -> Iterator[tuple[str, Path]]:
    """The source files that importing `name` runs, each with its path from the import root. Nothing is imported."""
    top, *rest = parts = name.split(".")
    try:
        spec = find_spec(top)
    except (ValueError, ImportError):
        return
    if spec and spec.origin and spec.origin.endswith(".py"):
        yield f"{top}/__init__.py" if spec.submodule_search_locations else f"{top}.py", Path(spec.origin)
    folders = list(map(Path, (spec and spec.submodule_search_locations) or ()))
    for depth, part in enumerate(rest, 1):
        files = [(end, folder / end) for folder in folders for end in (f"{part}/__init__.py", f"{part}.py")]
        for end, file in [each for each in files if each[1].is_file()][:1]:
            yield "/".join([*parts[:depth], end]), file
        folders = [folder / part for folder in folders]


def read_code() -> Code:
    """A notebook's cannot be known, and gets a fingerprint that nothing else has."""
    script = Path(sys.argv[0]).absolute()
    if in_notebook() or not script.is_file():
        return Code({}, f"unknown-{uuid.uuid4().hex[:8]}")
    package = getattr(sys.modules["__main__"], "__package__", None) or ""
    text, wanted = _read(script, package)
    files = {"/".join([*filter(None, package.split(".")), script.name]): text}
    # Those that were imported by a computed name are found among the loaded modules.
    beside = f"{script.resolve().parent}/"
    loaded = [
        (name, str(getattr(module, "__dict__", {}).get("__file__"))) for name, module in sys.modules.copy().items()
    ]
    wanted = [
        *wanted,
        *(name for name, file in loaded if file.startswith(beside) and not _is_library(Path(file).parent)),
    ]

    seen = set()
    while wanted:
        name = wanted.pop()
        is_ours = name.partition(".")[0] == "trainkit"  # of which only the tasks lead on, to models/
        if name in seen or (is_ours and not name.startswith("trainkit.tasks.")):
            continue
        seen.add(name)
        for path, file in _files_of(name):
            if _is_library(file.parent) or file.resolve() == script.resolve():
                continue
            text, imports = _read(file, path.rpartition("/")[0].replace("/", "."))
            wanted += imports
            if not is_ours:
                files[path] = text
    return Code(files, fingerprint_of(files))


def keep_code(code: Code, run: Path) -> None:
    for name, text in code.files.items():
        path = run / "code" / code.fingerprint / name
        if not path.exists():
            with replacing(path) as draft:
                draft.write_bytes(text)
            if REDACTED in text:
                say(f"note: {path} has {REDACTED.decode()} in place of what looks like a secret")


def _git(folder: Path, *words: str) -> str:
    if shutil.which("git") is None:
        return ""
    command = ["git", "--no-optional-locks", "-C", str(folder), *words]
    return subprocess.run(command, capture_output=True, text=True, errors="replace").stdout.strip()


def git_facts() -> dict[str, str | bool | None]:
    """For run.json. The tree has changes if a tracked file has any, or the script is not tracked."""
    script = Path(sys.argv[0]).resolve()
    here = Path.cwd() if script_name() == "notebook" else script.parent
    commit = _git(here, "rev-parse", "--verify", "--quiet", "HEAD") or None
    has_changes = None
    if commit:
        is_tracked = _git(here, "ls-files", "--", script.name)
        has_changes = bool(_git(here, "status", "--porcelain", "--untracked-files=no")) or not is_tracked
    return {"git_commit": commit, "git_dirty": has_changes, "library_commit": _library_commit()}


def _library_commit() -> str | None:
    """That of accelerate-vision itself, in a checkout or installed from a git URL. A copied script has its own."""
    if (ROOT / ".git").exists():
        return _git(ROOT, "rev-parse", "--verify", "--quiet", "HEAD") or None
    origins = (each.read_text("direct_url.json") for each in distributions(name="accelerate-vision", path=[str(ROOT)]))
    return json.loads(next(origins, None) or "{}").get("vcs_info", {}).get("commit_id")
