"""What git knows about the code of a run. Without git, or outside a repository, it knows nothing."""

import json
import shutil
import subprocess
from collections import defaultdict
from collections.abc import Iterable
from importlib.metadata import distributions
from pathlib import Path

from trainkit.launch.environment import running_script, script_name

ROOT = Path(__file__).resolve().parents[2]


def _git(folder: Path, *words: str) -> str:
    if shutil.which("git") is None:
        return ""
    command = ["git", "--no-optional-locks", "-c", "core.quotePath=false", "-C", str(folder), *words]
    return subprocess.run(command, capture_output=True, text=True, errors="replace").stdout.strip()


def _head(folder: Path) -> str | None:
    return _git(folder, "rev-parse", "--verify", "--quiet", "HEAD") or None


def git_facts() -> dict[str, str | bool | None]:
    """For run.json. The script's tree is dirty if a tracked file has changes, or the script is not tracked."""
    script = running_script().path.resolve()
    folder = Path.cwd() if script_name() == "notebook" else script.parent
    commit = _head(folder)
    is_dirty = None
    if commit:
        is_tracked = bool(_git(folder, "ls-files", "--", script.name))
        has_changes = bool(_git(folder, "status", "--porcelain", "--untracked-files=no"))
        is_dirty = has_changes or not is_tracked
    return {"git_commit": commit, "git_dirty": is_dirty, "library_commit": library_commit()}


def library_commit() -> str | None:
    """That of accelerate-vision itself, in a checkout or installed from a git URL."""
    if (ROOT / ".git").exists():
        return _head(ROOT)
    for distribution in distributions(name="accelerate-vision", path=[str(ROOT)]):
        origin = json.loads(distribution.read_text("direct_url.json") or "{}")
        return origin.get("vcs_info", {}).get("commit_id")
    return None


def ignored_files(paths: Iterable[Path]) -> set[Path]:
    """Git is asked in each file's own folder, as the files may lie in different repositories."""
    by_folder = defaultdict(list)
    for path in paths:
        by_folder[path.parent].append(path.name)
    ignored: set[Path] = set()
    for folder, names in by_folder.items():
        ignored.update(folder / name for name in _git(folder, "check-ignore", "--", *names).splitlines())
    return ignored
