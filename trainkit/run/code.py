"""The code that a job runs: its script, and the modules that it imports from anywhere but an installed library.

Of trainkit, only the tasks count. They hold what is particular to an experiment, and the rest is known by its version.
"""

import ast
import re
import stat
import sys
import sysconfig
import uuid
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from importlib.util import find_spec, resolve_name
from pathlib import Path
from typing import NamedTuple

from trainkit.errors import say
from trainkit.launch.classes import IMPORTED, root_of_runs_copy
from trainkit.launch.environment import Script, in_notebook, launched_program, running_script
from trainkit.launch.options import Values
from trainkit.run.git import ignored_files
from trainkit.store.files import digest, replacing
from trainkit.store.fingerprints import source_fingerprint

TASKS = "trainkit/tasks/"
TASKS_COPY = "trainkit-tasks/"  # under their own name, the copies would hide trainkit from the copy of the script


class SourceFile(NamedTuple):
    path: Path
    text: bytes
    mode: int  # its permissions
    fingerprint: str  # comments and formatting play no part in it
    imports: list[str]


class Code(NamedTuple):
    files: dict[str, SourceFile]  # by their paths from the import root, the script first. Empty for a notebook
    fingerprint: str

    @property
    def fingerprints(self) -> dict[str, str]:
        return {name: file.fingerprint for name, file in self.files.items()}


def read_code() -> Code:
    """A notebook's code cannot be known, and gets a fingerprint that nothing else has."""
    script = running_script()
    program = launched_program()
    if in_notebook() or not (script.path.is_file() and program.path.is_file()):
        return Code({}, f"unknown-{uuid.uuid4().hex[:8]}")

    script_file = _read_source(script.path, script.package)
    files = {_name_of(script): script_file}
    of_classes = {name: _read_source(path, _package_of(name)) for name, path in IMPORTED.items() if name not in files}
    imports = [module for file in (script_file, *of_classes.values()) for module in file.imports]
    imported = _follow(imports, script.path)
    loaded = _follow(list(_loaded_modules_beside(script.path)), script.path)

    if not program.path.samefile(script.path):  # a sweep, which is no part of the code while it only passes flags
        sweep = _read_source(program.path, program.package)
        of_sweep = {_name_of(program): sweep} | _follow(sweep.imports, script.path)
        if _may_patch(sweep.text):
            loaded |= of_sweep
        else:
            loaded = {name: file for name, file in loaded.items() if name not in of_sweep}
    files |= imported | loaded | of_classes

    modules = {name: file.fingerprint for name, file in files.items() if file is not script_file}
    return Code(files, digest(script_file.fingerprint, modules)[:8])


def _name_of(script: Script) -> str:
    return "/".join([*filter(None, script.package.split(".")), script.path.name])


def _follow(imports: list[str], script: Path) -> dict[str, SourceFile]:
    """The files of these modules and of all that they import, which includes what a function has yet to import."""
    files: dict[str, SourceFile] = {}
    pending = list(imports)
    visited = set()
    while pending:
        module = pending.pop()
        is_library_part = module.partition(".")[0] == "trainkit" and not module.startswith("trainkit.tasks.")
        if module in visited or is_library_part:
            continue
        visited.add(module)
        for name, path in _source_files(module):
            if name in files or name == "trainkit/__init__.py" or _is_library(path.parent) or path.samefile(script):
                continue
            files[name] = _read_source(path, _package_of(name))
            pending += files[name].imports
    return files


def _may_patch(text: bytes) -> bool:
    """Whether a program could change a module that it has imported, as `mine.WIDTH = 8` does."""
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store):
            return True
        if isinstance(node, ast.Call) and re.search(r"setattr|patch|update", ast.unparse(node.func)):
            return True
    return False


def _package_of(name: str) -> str:
    return ".".join(Path(name).parent.parts)


def changed_files(stored: Values, code: Code) -> list[str]:
    """The files that differ from those of a run's last launch. A new import shows in the file that makes it."""
    before = stored["code_files"]
    return [name for name, file in code.files.items() if before.get(name, file.fingerprint) != file.fingerprint]


@cache
def _read_source(path: Path, package: str) -> SourceFile:
    """Cached, because Python too reads a module once, so that later edits do not count."""
    text = path.read_bytes()
    imports = []
    with suppress(SyntaxError, ValueError, ImportError):  # in a module that is never really imported
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.Import):
                imports += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                module = resolve_name("." * node.level + (node.module or ""), package)
                imports += [f"{module}.{alias.name}" for alias in node.names]
    return SourceFile(path, text, stat.S_IMODE(path.stat().st_mode), source_fingerprint(text), imports)


def _loaded_modules_beside(script: Path) -> Iterator[str]:
    """Among them are those that were imported by a computed name."""
    folder = f"{script.resolve().parent}/"
    for name, module in sys.modules.copy().items():
        file = str(getattr(module, "__dict__", {}).get("__file__"))  # an attribute could wake a lazy module
        if file.startswith(folder) and not _is_library(Path(file).parent):
            yield name


@cache
def _is_library(folder: Path) -> bool:
    """Whether it lies in the standard library, or where packages were installed."""
    if folder == Path(sysconfig.get_path("stdlib")) or folder.name in ("site-packages", "dist-packages"):
        return True
    if str(folder) in sys.path[1:] and any(folder.glob("*.dist-info")):  # that of pip install --target
        return True
    return folder != folder.parent and _is_library(folder.parent)


def _source_files(module: str) -> Iterator[tuple[str, Path]]:
    """The files that importing `module` would run, each with its path from the import root. Nothing is imported."""
    top, *inner = module.split(".")
    try:
        spec = find_spec(top)
    except (ValueError, ImportError):
        return
    if spec is None or (spec.origin and _is_library(Path(spec.origin).parent)):
        return
    folders = [Path(folder) for folder in spec.submodule_search_locations or ()]
    if spec.origin and spec.origin.endswith(".py"):
        yield f"{top}/__init__.py" if folders else f"{top}.py", Path(spec.origin)

    package = top
    for part in inner:
        candidates = ((folder, ending) for folder in folders for ending in (f"{part}/__init__.py", f"{part}.py"))
        for folder, ending in candidates:
            if (folder / ending).is_file():
                yield f"{package}/{ending}", folder / ending
                break
        folders = [folder / part for folder in folders]
        package = f"{package}/{part}"


def copy_code(code: Code, run: Path) -> str | None:
    """Copy the files into the run folder, byte for byte and with their permissions. Returns the script's place there.

    A file that may hold secrets stays out: one that only its owner may read, and a module that git ignores.
    """
    if not code.files:
        return None
    script, *modules = code.files
    paths = [code.files[name].path for name in modules]
    ignored = ignored_files([path for path in paths if not root_of_runs_copy(path)])  # git ignores a run as a whole
    folder = Path("code", code.fingerprint)
    for name, file in code.files.items():
        target = run / folder / name.replace(TASKS, TASKS_COPY)
        if not file.mode & (stat.S_IRGRP | stat.S_IROTH):
            say(f"note: only its owner may read {file.path}, so the run keeps its fingerprint and no copy")
        elif file.path in ignored:
            say(f"note: git ignores {file.path}, so the run keeps its fingerprint and no copy")
        elif not target.exists():
            with replacing(target) as draft:
                draft.touch(0o600)
                draft.write_bytes(file.text)
                draft.chmod(file.mode)
    return str(folder / script) if (run / folder / script).exists() else None
