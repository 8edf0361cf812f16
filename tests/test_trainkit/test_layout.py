"""The layers of trainkit, its declared names, and what the scripts keep in sight."""

import ast
import inspect
import re
from importlib import import_module

import pytest
from launching import ROOT, command, results

import trainkit as tk

# By the start of a module's name within trainkit. The longest that matches counts.
LAYERS = {"transcript": 0, "errors": 1, "seeds": 1, "version": 1, "launch": 2, "store": 2, "old_runs": 3, "run": 4}
LAYERS |= {
    "data": 5,
    "old_runs.datasets": 5,
    "compression": 5,
    "old_runs.tasks": 6,
    "old_runs.token_caches": 6.5,
    "set_up": 6,
    "tasks": 7,
    "check": 7,
    "pipelines": 8,
}


def part_of(name):
    """The readers of old data belong to `data`, which calls them."""
    part = max((each for each in LAYERS if f"{name}.".startswith(f"{each}.")), key=len, default="")
    return "data" if part == "old_runs.datasets" else part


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
        part = part_of(".".join(file.relative_to(ROOT / "trainkit").with_suffix("").parts))
        for name in imported(file):
            package, _, inner = name.partition(".")
            other = part_of(inner)
            upward = package == "trainkit" and other != part and LAYERS.get(other, 99) >= LAYERS[part]
            if upward or (package == "models" and part not in ("tasks", "pipelines")):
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


def test_each_declared_function_documents_its_arguments():
    functions = [value for value in (getattr(tk, name) for name in tk.__all__) if inspect.isfunction(value)]
    assert len(functions) > 60
    for function in functions:
        listed = (function.__doc__ or "").partition("Args:")[2]
        absent = [name for name in inspect.signature(function).parameters if not re.search(rf"\b{name}[:`]", listed)]
        assert absent == [], function.__name__


def test_only_one_module_reads_accelerates_private_lists():
    files = [*ROOT.glob("trainkit/**/*.py"), *ROOT.glob("scripts/*.py")]
    assert [file.name for file in files if re.search(r"accelerator\._", file.read_text())] == ["prepared.py"]


def test_a_script_with_its_own_dataset_imports_no_reader(tmp_path):
    program = f"""
import runpy, sys
sys.argv = [{str(ROOT / "examples" / "segmentation.py")!r}, "--smoke", "--max-steps=1", "--output-dir={tmp_path}"]
runpy.run_path(sys.argv[0], run_name="__main__")
print([name for name in sys.modules if name.startswith(("trainkit.data", "trainkit.tasks", "openpyxl", "datasets"))])
"""
    assert command("python", "-c", program).endswith("\n[]\n") and results(tmp_path)["steps"] == 1


def test_scripts_use_only_declared_names():
    api = declared()
    for file in [*ROOT.glob("scripts/*.py"), *ROOT.glob("examples/*.py")]:
        used = [f"trainkit.{name}" for name in re.findall(r"\btk\.(\w+)", file.read_text())]
        for module, _, name in (each.rpartition(".") for each in [*used, *imported(file)]):
            assert name in api.get(module, [name]), f"{file} uses {module}.{name}"


@pytest.mark.parametrize("task", ["classification", "comparison", "imagegpt", "meta", "samples", "triplane", "var"])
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
