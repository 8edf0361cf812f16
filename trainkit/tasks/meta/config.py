"""A meta-learning config is one dict: the model's YAML, the data's on top of it, and then the overrides."""

import math
from collections.abc import Mapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field, fields
from difflib import get_close_matches
from pathlib import Path
from types import UnionType
from typing import Any, Literal, TypeVar, get_args, get_origin, get_type_hints

from models.meta import MetaConfig
from trainkit.errors import UserError, blame
from trainkit.launch.options import LaunchOptions
from trainkit.launch.presets import MAX_DEPTH, as_options, find_preset, parse_yaml, read_yaml, whole

# Keys that are other names for options of the scripts.
AS_OPTIONS = {
    "batch_size": "batch_size",
    "num_bites": "grad_accum",
    "max_train_steps": "max_steps",
    "ckpt_interval": "save_every",
    "eval_interval": "eval_every",
    "summary_interval": "log_every",
    "eval_batch_size": "eval_batch_size",
    "eval_iters": "eval_iters",
}
IGNORED = ("device", "num_workers", "x_encoder_ckpt", "ewc_loss", "ewc_strength", "log_dir")  # upstream's, with no job
MAX_INCLUDES = 20


@dataclass(frozen=True)
class Recipe:
    """The keys that do not concern the learner."""

    dataset: str = "images"
    meta_test_tasks: int | None = None  # how many classes to keep for meta-testing, unless lists are given
    meta_train_classes: list = field(default_factory=list)
    meta_test_classes: list = field(default_factory=list)
    optim: str = "Adam"
    optim_args: dict = field(default_factory=dict)
    lr_sched: str | None = None
    lr_sched_args: dict = field(default_factory=dict)
    attn_loss: float = 0.0  # its weight
    attn_loss_steps: float = math.inf
    distributed_loss: bool = False
    distributed_loss_steps: float = math.inf
    eval_iters: int = 32  # the scorer reads these three here, and the trainer as options
    eval_batch_size: int = 32
    num_bites: int = 1


KNOWN = {spec.name for kind in (MetaConfig, Recipe) for spec in fields(kind)} | {*AS_OPTIONS, *IGNORED}


def read_config(path: Path, children: tuple[Path, ...] = ()) -> dict[str, Any]:
    """The file at `path`, on top of the one that it includes. The merge is shallow, as upstream's is."""
    path = path.resolve()
    if path in children:
        raise UserError(f"the includes form a cycle: {' -> '.join(map(str, (*children, path)))}")
    if len(children) > MAX_INCLUDES:
        raise UserError(f"{children[0]} has a chain of over {MAX_INCLUDES} includes")
    config = read_yaml(path)
    if (parent := config.pop("include", None)) is None:
        return config
    if not isinstance(parent, str):
        raise UserError(f"{path}: include takes one path")
    # Upstream's files spell the path from their repository's root. Our presets come last, so that users can extend one.
    places = [folder / parent.replace("\\", "/") for folder in (*path.parents, Path.cwd())]
    found = next(filter(Path.is_file, places), None)
    for family in ("meta/model", "meta/data"):
        with suppress(UserError):
            found = found or find_preset(parent, family)
    if found is None:
        raise UserError(f"{path} includes {parent}, which is neither a file nor a preset")
    return read_config(found, (*children, path)) | config


def read_preset(name: str, family: str) -> dict[str, Any]:
    """`family` is model or data."""
    return read_config(find_preset(name, f"meta/{family}"))


def options_in(kind: type[LaunchOptions], config: Mapping[str, Any]) -> dict[str, Any]:
    return as_options(kind, {key: config[key] for key in AS_OPTIONS if key in config}, "the config")


def overridden(config: Mapping[str, Any], overrides: str) -> dict[str, Any]:
    """`overrides` has the form a=1|b.c=2, and each value is YAML."""
    result = deepcopy(dict(config))
    for item in filter(str.strip, overrides.split("|")):
        name, equals, text = item.partition("=")
        *parents, last = keys = name.strip().split(".")
        if not equals or not all(keys) or len(keys) > MAX_DEPTH:
            raise UserError(f"--override {item!r} should have the form name=value")
        place = result
        for parent in parents:
            place[parent] = {} if place.get(parent) is None else place[parent]
            if not isinstance(place := place[parent], dict):
                raise UserError(f"--override {name}: {parent} holds a value, not more keys")
        place[last] = parse_yaml(text, f"--override {name}")
    return result


def check_keys(config: Mapping[str, Any], kind: type[MetaConfig] = MetaConfig) -> None:
    """`kind` is the learner's config, which may have fields of its own."""
    known = KNOWN | {spec.name for spec in fields(kind)}
    for key in sorted(config.keys() - known):
        guess = get_close_matches(key, known, 1)
        fix = f"did you mean {guess[0]}?" if guess else "remove it"
        raise UserError(f"nothing reads the config key {key!r}: {fix}")


Kind = TypeVar("Kind", bound=MetaConfig | Recipe)


def typed(kind: type[Kind], config: Mapping[str, Any]) -> Kind:
    """The part of `config` that `kind` holds, with each value checked. A null stands for the default."""
    if config.get("model") is None:
        raise UserError(
            "the config names no model: give --model-config a preset such as tf, oml or pn, or give --model-class"
        )
    annotations = get_type_hints(kind)
    values = {}
    with blame("the config", ValueError, TypeError):
        for name in (spec.name for spec in fields(kind) if config.get(spec.name) is not None):
            check = _checked if name in KNOWN else _checked_own
            values[name] = check(name, config[name], annotations[name])
        return kind(**values)


def _checked_own(name: str, value: Any, kind: Any) -> Any:
    """A field of a learner's own config, whose bounds are its own business."""
    if kind is int:
        value = whole(value)
    elif kind is float and type(value) is int:
        value = float(value)
    if kind in (int, float, bool, str) and type(value) is not kind:
        raise ValueError(f"{name} is {str(value)[:80]!r}, and should be of the type {kind.__name__}")
    if get_origin(kind) is Literal and value not in get_args(kind):
        raise ValueError(f"{name} is {str(value)[:80]!r}, and should be one of {get_args(kind)}")
    return tuple(value) if isinstance(value, list) else value


def _checked(name: str, value: Any, kind: Any) -> Any:
    kind = get_args(kind)[0] if isinstance(kind, UnionType) else kind
    if get_origin(kind) is Literal:
        fits, wanted = value in get_args(kind), f"one of {', '.join(get_args(kind))}"
    elif get_origin(kind) is tuple and isinstance(value, list | tuple):
        return tuple(_checked(name, each, int) for each in value)
    elif kind is int:
        value = whole(value)
        fits, wanted = type(value) is int and value >= 1, "a whole number, 1 or more"
    elif kind is float:
        fits, wanted = type(value) in (int, float) and value >= 0, "a number, 0 or more"
    elif kind is bool:
        fits, wanted = value in (0, 1), "true or false"
    else:
        fits, wanted = type(value) is kind, {str: "a name", dict: "`key: value` pairs"}.get(kind, "a list")
    if not fits:
        raise ValueError(f"{name} is {str(value)[:80]!r}, and should be {wanted}")
    return value
