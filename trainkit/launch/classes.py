"""Import the class that a flag such as `--model-class my_model.py:Name` names.

Only a typed flag ever reaches this module. No run, config or model folder can choose what is imported.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module, invalidate_caches
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from trainkit.errors import UserError

IMPORTED: dict[str, Path] = {}  # the files that such flags brought in, by their paths from the import root


def load_class(typed: str | None, default: Any = None) -> Any:
    """Return the model class that a flag names, or `default` if the flag was not given.

    Args:
        typed: the value of a `class_option`, such as "my_model.py:Name".
        default: the script's own class.
    """
    if not typed:
        return default
    path, name = split_class(typed)
    kind = getattr(_import_file(path), name, None)
    if not (isinstance(kind, type) and issubclass(kind, nn.Module)):
        raise UserError(f"{path} has no torch.nn.Module class called {name}")
    return kind


def split_class(typed: str) -> tuple[Path, str]:
    """The absolute path of the file, and the name of the class."""
    file, _, name = typed.rpartition(":")
    if not file.endswith(".py") or not name.isidentifier():
        raise UserError(f"{typed} should name a file and a class in it, as in my_model.py:MyModel")
    return Path(file).expanduser().resolve(), name


def root_of_runs_copy(path: Path) -> Path | None:
    """The folder RUN/code/FINGERPRINT that a file lies in, if it does."""
    roots = (folder for folder in path.parents if folder.parent.name == "code")
    return next((root for root in roots if (root.parent.parent / "run.json").exists()), None)


@cache
def _import_file(path: Path) -> ModuleType:
    """As a module of its package, if it is in one. It may import the files beside it."""
    if not path.is_file():
        raise UserError(f"there is no file {path}, which should hold the model's class")
    copy_root = root_of_runs_copy(path)
    root = copy_root or next(folder for folder in path.parents if not (folder / "__init__.py").exists())
    name = ".".join(path.relative_to(root).with_suffix("").parts)
    invalidate_caches()

    if copy_root:
        with _importing_from(copy_root):
            return import_module(name)
    sys.path.append(str(root))
    module = import_module(name)
    if Path(module.__file__ or "").resolve() != path:
        raise UserError(f"Python already has a module called {name}: give {path} another name")
    IMPORTED[path.relative_to(root).as_posix()] = path
    return module


@contextmanager
def _importing_from(root: Path) -> Iterator[None]:
    """In this block a run's copies take the place of the live modules, as the edit may lie in any of them."""
    packages = {entry.stem for entry in root.iterdir()}

    def take_modules() -> dict[str, ModuleType]:
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in packages}

    live = take_modules()
    sys.path.insert(0, str(root))
    writes_bytecode = sys.dont_write_bytecode
    sys.dont_write_bytecode = True  # which would land in the run folder
    try:
        yield
    finally:
        sys.dont_write_bytecode = writes_bytecode
        sys.path.remove(str(root))
        copies = [Path(module.__file__) for module in take_modules().values() if module.__file__]
        IMPORTED.update({file.relative_to(root).as_posix(): file for file in copies if file.is_relative_to(root)})
        sys.modules.update(live)
