"""The layers of trainkit, its declared names, and what the scripts keep in sight."""

import ast
import re
from importlib import import_module

import pytest
from launching import ROOT

LAYERS = dict(errors=1, seeds=1, version=1, launch=2, store=2, compression=2, data=3, old_runs=4, run=5)
LAYERS |= dict(tasks=6, check=6)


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
    for file in set((ROOT / "trainkit").rglob("*.py")) - {
        ROOT / "trainkit" / "__init__.py",
        *ROOT.glob("trainkit/*/__main__.py"),
    }:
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
        assert [name for name in inner if not name.startswith(("trainkit.tasks.", "trainkit.old_runs."))] == [], file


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


@pytest.mark.parametrize("task", ["classification", "imagegpt", "meta", "samples", "triplane", "var"])
def test_a_tasks_package_declares_what_the_scripts_take_from_it(task):
    package = import_module(f"trainkit.tasks.{task}")
    names = (name.rpartition(".") for file in ROOT.glob("scripts/*.py") for name in imported(file))
    used = {name for module, _, name in names if module.startswith(package.__name__) and "_classifier" not in module}
    assert used == set(package.__all__) and all(hasattr(package, name) for name in used)


@pytest.mark.parametrize(
    "script", ["train_cifar", "pretrain_imagegpt", "train_var", "meta_train_score", "smoke_triplane", "template"]
)
def test_a_task_shows_accelerate_in_its_own_text(script):
    calls = [
        node.func
        for node in ast.walk(ast.parse((ROOT / "scripts" / f"{script}.py").read_text()))
        if isinstance(node, ast.Call)
    ]
    wanted = {"Accelerator", "prepare", "gather_for_metrics"} | (
        {"backward", "step"} if "score" not in script else set()
    )
    assert wanted <= {ast.unparse(call).rpartition(".")[2] for call in calls}
