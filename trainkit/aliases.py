"""The import paths of earlier releases, which keep working."""

import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

# The modules of format 1 that moved whole into a package, by that package.
MOVED_INTO = {
    "allreduce": ["codec"],
    "data": ["augment", "images", "sources", "sources.listing", "sources.named"],
    "run": ["checkpoints", "compression", "loop", "state"],
    "store": ["files", "pictures", "weights"],
    "tasks": ["classification", "imagegpt", "posed", "presets", "token_cache", "var"],
}
# Each released module that is gone, and those that hold its names now.
MOVED = {old: [f"{package}.{old}"] for package, modules in MOVED_INTO.items() for old in modules}
MOVED |= {old: [f"tasks.{old}"] for old in ("meta", "meta.classes", "meta.config", "meta.episodes", "meta.runs")}
MOVED |= {
    "batches": ["data.batches", "run.loop"],
    "health": ["tasks.triplane.health", "errors"],
    "launch.health": ["tasks.triplane.health", "errors"],
    "launch.presets": ["tasks.presets"],
    "launch_env": ["launch.environment"],
    "metrics": ["run.metrics", "run.trackers"],
    "naming": ["run.naming", "tasks.outputs", "released"],
    "options": ["launch.options", "launch.parsing", "data.options"],
    "pretrained": ["tasks.pretrained", "store.weights"],
    "run.outputs": ["tasks.outputs", "released"],
    "run.samples": ["tasks.samples"],
    "sources.folders": ["data.sources.folders", "data.sources.scan"],
    "sources.tables": ["data.sources.tables", "data.sources.shards"],
    "store.pretrained": ["tasks.pretrained", "store.weights"],
}
# Where a name that a module has lost is looked for, in turn. The last ones need `models`.
HOMES = ["released", "allreduce.hook", "data.finding", "data.sets", "data.sources.folders", "launch.job", "run.folder"]
HOMES += ["tasks.classification", "tasks.presets", "tasks.samples", "tasks.triplane.health", "tasks.triplane.showing"]
HOMES += ["tasks.triplane.capture", "tasks.triplane.lenses", "tasks.triplane.meshes", "tasks.triplane.views"]


class AliasImporter(MetaPathFinder, Loader):
    """Imports nothing until an old path is asked for, since the tasks' modules need `models`."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        package, _, old = name.partition(".")
        return ModuleSpec(name, self) if package == "trainkit" and old in MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        homes = [import_module(f"trainkit.{new}") for new in MOVED[module.__name__.removeprefix("trainkit.")]]
        if len(homes) == 1:
            sys.modules[module.__name__] = homes[0]  # the very module, so that patching one patches both
            return
        for home in reversed(homes):
            vars(module).update({name: value for name, value in vars(home).items() if not name.startswith("__")})


def lookup(module: str) -> Callable[[str], Any]:
    """A `__getattr__` by which `module` still has its released names."""
    path = module.partition(".")[2]

    def find(name: str) -> Any:
        if f"{path}.{name}".lstrip(".") in MOVED:
            return import_module(f"{module}.{name}")
        is_a_submodule = PathFinder.find_spec(name, vars(sys.modules[module]).get("__path__", []))
        for home in [] if name.startswith("_") or is_a_submodule else HOMES:
            if name in (names := vars(import_module(f"trainkit.{home}"))):
                return names[name]
        raise AttributeError(f"module {module!r} has no attribute {name!r}")

    return find


def install() -> None:
    sys.meta_path.insert(0, AliasImporter())
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == "trainkit":
            vars(module)["__getattr__"] = lookup(name)
