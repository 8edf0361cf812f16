"""The layers of trainkit, its declared names, and the import paths that were released."""

import ast
import inspect
import re
from importlib import import_module

import pytest
from launching import ROOT
from released import RELEASES

import trainkit

LAYERS = dict(errors=1, seeds=1, aliases=1, version=1, launch=2, store=2, allreduce=2, data=3, run=4, tasks=5, check=5)
LAYERS |= dict(released=6)


def imported(file):
    """The dotted name of everything that a file imports, anywhere in it."""
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{file} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_each_layer_imports_only_from_those_below():
    faults = []
    for file in set((ROOT / "trainkit").rglob("*.py")) - {ROOT / "trainkit" / "__init__.py"}:
        part = file.relative_to(ROOT).with_suffix("").parts[1]
        for name in imported(file):
            package, other, *_ = [*name.split("."), ""]
            upward = package == "trainkit" and other != part and LAYERS.get(other, 99) >= LAYERS[part]
            if upward or (package == "models" and part != "tasks"):
                faults.append(f"{file} imports {name}")
    assert faults == []


def test_models_import_no_trainkit_and_scripts_reach_only_their_task_by_name():
    for file in (ROOT / "models").rglob("*.py"):
        assert [name for name in imported(file) if name.startswith(("trainkit", "scripts"))] == []
    for file in (ROOT / "scripts").glob("*.py"):
        inner = [name for name in imported(file) if name.startswith("trainkit.") and name.count(".") > 1]
        assert [name for name in inner if not name.startswith("trainkit.tasks.")] == [], file


def declared():
    """By module."""
    files = [file for file in sorted((ROOT / "models").rglob("*.py")) if file.parts[-2:] != ("triplane", "__init__.py")]
    paths = [".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__") for file in files]
    return {path: set(import_module(path).__all__) for path in ["trainkit", *paths]}


def test_the_reference_lists_the_declared_names():
    own, models = (ROOT / "docs" / "api.md").read_text().split("## The models")
    listed = {"trainkit": set(re.findall(r"`(\w+)`", " ".join(re.findall(r"^\| (.*?) \|", own, re.MULTILINE))))}
    for module, names in re.findall(r"^\| `(models[\w.]*)` \| (.*?) \|", models, re.MULTILINE):
        listed[module] = set(re.findall(r"`(\w+)`", names))
    assert listed == {path: names for path, names in declared().items() if names}


def test_scripts_use_only_declared_names():
    api = declared()
    for file in [*ROOT.glob("scripts/*.py"), *ROOT.glob("examples/*.py")]:
        used = [f"trainkit.{name}" for name in re.findall(r"\btk\.(\w+)", file.read_text())]
        for module, _, name in (each.rpartition(".") for each in [*used, *imported(file)]):
            assert name in api.get(module, [name]), f"{file} uses {module}.{name}"


def test_nothing_of_ours_imports_the_module_that_carries_released_state():
    files = [file for folder in ("trainkit", "scripts", "benchmarks") for file in (ROOT / folder).rglob("*.py")]
    assert [file for file in files if any(name.startswith("trainkit.released") for name in imported(file))] == []


def public_nodes(file):
    """What a module defines, and in a package's __init__ also what it imports from the project."""
    for node in ast.parse(file.read_text()).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name, node
        elif isinstance(node, ast.Assign | ast.AnnAssign) and "TypeVar" not in ast.unparse(node.value):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            yield from ((name.id, node) for each in targets for name in ast.walk(each) if isinstance(name, ast.Name))
        elif isinstance(node, ast.ImportFrom) and file.stem == "__init__" and node.module.startswith(("train", "mod")):
            yield from ((alias.name, node) for alias in node.names)


def released_names(tree):
    for file in [*(tree / "trainkit").rglob("*.py"), *(tree / "models").rglob("*.py")]:
        module = import_module(".".join(file.relative_to(tree).with_suffix("").parts).removesuffix(".__init__"))
        yield from ((module, name, node) for name, node in public_nodes(file) if name[0] != "_")


@pytest.mark.parametrize("commit", RELEASES)
def test_every_released_name_is_still_found_where_it_was(releases, commit):
    names = released_names(releases[commit])
    assert [f"{module.__name__}.{name}" for module, name, _ in names if not hasattr(module, name)] == []


@pytest.mark.parametrize("commit", RELEASES)
def test_every_released_call_still_fits_its_function(releases, commit):
    misfits = []
    for module, name, node in released_names(releases[commit]):
        if not isinstance(node, ast.FunctionDef):
            continue
        signature = inspect.signature(getattr(module, name))
        positional = [each.arg for each in node.args.args]
        keywords = {each.arg: None for each in node.args.kwonlyargs}
        try:
            assert list(signature.bind(*positional, **keywords).arguments)[: len(positional)] == positional
            signature.bind(*positional[: len(positional) - len(node.args.defaults)], **keywords)
        except (TypeError, AssertionError):
            misfits.append(f"{module.__name__}.{name}")
    assert misfits == []


def test_an_old_path_gives_the_same_objects_as_the_new():
    assert trainkit.files is trainkit.store.files
    assert import_module("trainkit.meta.config").Recipe is import_module("trainkit.tasks.meta.config").Recipe
    assert import_module("trainkit.batches").train_batches is trainkit.train_batches
