"""YAML presets: found by name or path, read safely, and as people type them."""

import re
from dataclasses import fields
from pathlib import Path
from typing import Any

import yaml

from trainkit.errors import UserError, blame
from trainkit.launch.options import LaunchOptions, Values, class_options, flag, with_values
from trainkit.launch.parsing import typed_flags

PRESETS = Path(__file__).parents[2] / "configs"  # by path, since a user's own `configs` package could shadow it
MAX_BYTES = 2**20
MAX_DEPTH = 20
MAX_VALUES = 100_000


class _Loader(yaml.SafeLoader):
    """Refuses a key that is set twice, of which PyYAML would keep the last."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = set()
        for key, _ in node.value:
            if str(key.value) in keys:
                raise ValueError(f"{key.value} is set twice (line {key.start_mark.line + 1}): keep one")
            keys.add(str(key.value))
        return super().construct_mapping(node, deep)


# YAML 1.1 reads 1e-4 as text, and a date as an object that JSON cannot store.
_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), None)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def parse_yaml(text: str | bytes, subject: object) -> Any:
    with blame(f"{subject} is not valid YAML", yaml.YAMLError, ValueError, RecursionError):
        value = yaml.load(text, _Loader)

    # YAML's aliases let a short file stand for an enormous or endless value, so it is measured level by level.
    level = [value]
    count = 0
    for _ in range(MAX_DEPTH):
        parents: list[Any] = [each.values() for each in level if isinstance(each, dict)]
        parents += [each for each in level if isinstance(each, list)]
        count += sum(map(len, parents))
        if count > MAX_VALUES:
            break
        level = [child for parent in parents for child in parent]
        if not level:
            return value
    raise UserError(f"{subject} is nested over {MAX_DEPTH} deep, or has over {MAX_VALUES:,} values")


def read_yaml(path: Path) -> dict[str, Any]:
    with blame(f"cannot read {path}", OSError), path.open("rb") as file:
        content = file.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise UserError(f"{path} is over 1 MiB, so it is not a config file")
    value = parse_yaml(content, path)
    if not isinstance(value, dict) or not all(isinstance(key, str) for key in value):
        raise UserError(f"{path} should hold lines of the form `name: value`")
    return value


def find_preset(name: str, family: str) -> Path:
    """The file `name`, or else the preset of that name in configs/`family`."""
    presets = {path.stem: path for path in sorted((PRESETS / family).glob("*.yaml"))}
    path = Path(name).expanduser()
    if path.is_file():
        return path
    # The original repositories' commands spell a preset as configs/xs.yaml or cfg/model/tf.yaml.
    if path.stem.lower() in presets and str(path.parent) in (".", "configs", f"cfg/{Path(family).name}"):
        return presets[path.stem.lower()]
    raise UserError(f"{name} is neither a file nor one of the presets: {', '.join(presets)}")


def as_options(kind: type[LaunchOptions], values: Values, subject: object) -> dict[str, Any]:
    """Check `values` as if they had been typed as flags, and return them under the options' own names."""
    names = {spec.name: spec.name for spec in fields(kind) if spec.init}
    for spec in fields(kind):
        for alias in spec.metadata.get("aliases", ()):
            names[alias.lstrip("-").replace("-", "_")] = spec.name

    argv: list[str] = []
    for key, value in values.items():
        name = names.get(key.replace("-", "_"))
        if name is None:
            raise UserError(f"{subject}: unknown key {key!r} (--help-all lists the options)")
        if name in class_options(kind):
            raise UserError(f"{subject}: a file cannot choose code to run. Remove {key}, and type {flag(name)}")
        if any(word.partition("=")[0] == flag(name) for word in argv):
            raise UserError(f"{subject}: {flag(name)} is set twice, the second time as {key}: keep one")
        if isinstance(value, list):
            argv += [flag(name), *(str(whole(each)) for each in value)]
        elif value is not None:
            argv.append(f"{flag(name)}={whole(value)}")
    with blame(subject, UserError):
        typed = typed_flags(kind, argv)
        with_values(kind(), typed)  # which checks the bounds
    return typed


def whole(value: Any) -> Any:
    """1e5 as an int, since people write step counts that way. Anything else is returned as it is."""
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value
