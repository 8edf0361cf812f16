"""A job's options, from the script's presets, the run that it resumes and the command line."""

import io
import json
import os
import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from accelerate import Accelerator

from trainkit.data.loading import holds_a_set
from trainkit.data.named import NAMES
from trainkit.errors import UserError, exit_on_error
from trainkit.launch.environment import adopt_ranks, script_arguments, script_name
from trainkit.launch.job import on_main
from trainkit.launch.options import (
    DataOptions,
    LaunchOptions,
    Layer,
    Options,
    TrainOptions,
    defaults_of,
    flag,
    has_flag,
    layer_of,
    merge_options,
    training_options,
    was_typed,
)
from trainkit.launch.parsing import typed_flags
from trainkit.launch.presets import as_options, find_preset, read_yaml
from trainkit.old_runs import ADJUSTED, read_run_json
from trainkit.run.checkpoints import list_checkpoints
from trainkit.run.code import read_code
from trainkit.run.find import DATA_PATHS, first_inputs, moved_run, own_run, same_name, same_place
from trainkit.run.forks import parent_run
from trainkit.run.state import Run
from trainkit.store.files import read_json
from trainkit.store.weights import is_hub_name

THIS_LAUNCH = (
    "output_dir",
    "stop_after",
    "cpu",
    "grad_accum",
    "profile",
)  # options that a run stores, and does not pass on
# What a fork keeps. Its place in the data rests on these, or they act only when a run begins.
FIXED = {"batch_size", "init_from", "recipe", *DataOptions.__dataclass_fields__} - {*LaunchOptions.__dataclass_fields__}
Values = Mapping[str, Any]


def parse_options(
    kind: type[Options],
    smoke: Values,
    preset: Values | None = None,
    argv: Sequence[str] | None = None,
    *,
    recipes: Mapping[str, Values] | None = None,
    configs: str | None = None,
    recommended: Values | None = None,
) -> Options:
    """Read `argv`, by default the command line. Of these, the last that sets an option wins:

    defaults < `preset`, the recipe or a named --config < `smoke` < a stored run < a YAML --config < flags

    `recipes` are chosen by the option `recipe`, and one's entry `under_smoke` amends `smoke`. `configs` is the folder
    in configs/ with the names that the option `config` takes. Given alone, a --dataset-dir with a dataset is the data.
    `recommended` are defaults for a new run, such as its recipe. A run that began without them keeps its own.
    """
    sys.excepthook = exit_on_error
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a file's name need not be printable
    adopt_ranks()
    read_code()  # now, as the files may be edited while the data loads
    argv = script_arguments() if argv is None else list(map(str, argv))
    typed = typed_flags(kind, argv)
    config = typed.get("config") if has_flag(kind, "config") else typed.pop("config", None)
    repeated = _job_to_repeat(kind, config)
    named: dict[str, Any] = {}
    file: dict[str, Any] = {}
    if repeated:
        typed.pop("config", None)
    elif config and (configs or not has_flag(kind, "config")):
        named, file = _read_config(kind, config, configs)
    chosen = named | file | typed

    if recommended and not (chosen.get("output_dir") or chosen.get("smoke") or chosen.get("fork") or repeated):
        plain = parse_options(kind, smoke, preset, argv, recipes=recipes, configs=configs)
        unknown = {name for typed_name in chosen for name in ADJUSTED.get(typed_name, "").split()} - chosen.keys()
        run = own_run(plain, unknown)
        if run and not (recommended.keys() - chosen.keys()) & set(read_run_json(run)["request"]["typed"]):
            return plain

    wanted = {**defaults_of(kind), **(recommended or {}), **(smoke if chosen.get("smoke") else {}), **chosen}
    recipe = dict(recipes[wanted["recipe"]]) if recipes else {}
    smoke = {**smoke, **recipe.pop("under_smoke", {})}
    stored = _run_to_resume(kind, chosen)
    source = repeated or stored or (_same_script(parent_run(chosen["fork"])) if chosen.get("fork") else None)
    layers = {
        Layer.PRESET: {**(preset or {}), **recipe, **(recommended or {}), **named},
        Layer.SMOKE: smoke if chosen.get("smoke") else {},
        **(_stored_layers(kind, source) if source else {}),
        Layer.FILE: file,
        Layer.TYPED: typed,
    }
    if repeated and not stored:
        layers[Layer.RUN] = {**layers[Layer.RUN], **_same_micro_batches(kind, repeated)}
    options = merge_options(kind(), layers)
    options._words = tuple(argv)
    if source and isinstance(getattr(options, "config", None), dict):  # which the script resolves from its own files
        vars(options)["config"] = (source["options"] | source["asked"])["config"]

    folder = (file | typed).get("dataset_dir")
    if folder and not was_typed(options, "data") and holds_a_set(Path(folder).expanduser()):
        options = merge_options(options, {Layer.RUN: {"data": folder}})
    if isinstance(options, TrainOptions) and not (chosen.get("eval_only") or chosen.get("predict")):
        run = None if source else own_run(options)
        options._precision = first_precision(source or (read_run_json(run) if run else {}))
    if stored:  # before the script acts on a contradiction. Paths are judged later, by what they hold
        names = {*training_options(options), "smoke", *(["config"] if named else [])} & (file | typed).keys()
        _refuse(chosen["output_dir"], _changes(options, stored, names - {*DATA_PATHS, *first_inputs(options)}))
    elif source:  # whose values would win over another recipe's
        _refuse_fixed(_changes(options, source, {"recipe", *(["config"] if named else [])} & typed.keys()))
    return options


def first_precision(stored: Values) -> str:
    """That which a stored run began with. Empty for no run."""
    return stored.get("history", [{}])[0].get("precision") or stored.get("precision", "")


def _job_to_repeat(kind: type[Options], config: str | None) -> dict[str, Any] | None:
    """What a run.json or a results.json records, in the form of the first. None for any other --config."""
    path = Path(config or "").expanduser()
    if config and (path / "run.json").is_file():
        path /= "run.json"
    stored = read_json(path) if path.suffix == ".json" and path.is_file() else {}
    if "data_identity" in stored:
        stored = _same_script(path.parent, path.name)
        checkpoints = list_checkpoints(path.parent)
        stored["gathers"] = checkpoints and read_json(checkpoints[0] / "progress.json")["progress"].get("gathers")
        if stored["parent"]:
            stored["request"]["values"]["fork"] = stored["parent"]["checkpoint"]
        return stored
    if "script" not in stored.get("settings", ()):
        return None
    values = stored["settings"]
    _check_script(path, values["script"])
    typed = [name for name, default in defaults_of(kind).items() if values.get(name, default) != default]
    request = {"directory": os.getcwd(), "values": values, "typed": typed}
    return {"options": values, "asked": {}, "history": [{}], "precision": values["precision"], "request": request}


def _same_micro_batches(kind: type[Options], stored: Values) -> dict[str, int]:
    """The --grad-accum under which these processes train as a stored run's did."""
    count = stored["history"][-1].get("micro_batches")
    processes = int(os.environ.get("WORLD_SIZE", "1"))
    if not count or count % processes or stored.get("gathers"):
        return {"grad_accum": stored["options"]["grad_accum"]} if issubclass(kind, TrainOptions) else {}
    return {"grad_accum": count // processes}


def _read_config(kind: type[Options], name: str, family: str | None) -> tuple[dict, dict]:
    """The options of a named preset, and those of a file. One of the two is empty."""
    path = find_preset(name, family) if family else Path(name).expanduser()
    values = read_yaml(path)
    values.pop("name", None)  # the originals' files have one
    values = as_options(kind, values, path)
    return ({}, values) if Path(name).expanduser().is_file() else (values, {})


def _run_to_resume(kind: type[Options], chosen: Values) -> dict[str, Any] | None:
    """The run.json in --output-dir, for a job that trains."""
    folder = Path(chosen.get("output_dir") or "").expanduser()
    trains = issubclass(kind, TrainOptions) and not (chosen.get("eval_only") or chosen.get("predict"))
    if not (trains and chosen.get("output_dir") and os.path.exists(folder / "run.json")):
        return None
    return _same_script(folder)


def _same_script(folder: Path, name: str = "run.json") -> dict[str, Any]:
    stored = read_run_json(folder, name)
    _check_script(folder, stored["script"])
    return stored


def _check_script(path: Path, script: str) -> None:
    if script != script_name():
        raise UserError(f"{path} is a run of {script}, not {script_name()}: use that script, or choose another folder")


def request_of(options: LaunchOptions) -> dict[str, Any]:
    """For run.json. The values are as they were merged, so that a script that adjusts one never does so twice."""
    values = defaults_of(options) | {name: value for name, (_, value) in options._merged.items()}
    typed = [name for name in values if was_typed(options, name)]
    return {"directory": os.getcwd(), "values": values, "typed": typed}


def stored_values(kind: type[LaunchOptions], stored: Values) -> dict[str, Any]:
    """The options that a run passes on. Its relative paths lead to the same files from any working directory."""
    directory = stored["request"]["directory"]
    defaults = defaults_of(kind)
    given = defaults | stored["request"]["values"]  # an option that was added since then had its default
    values = {spec.name: given[spec.name] for spec in fields(kind) if spec.init and spec.name not in THIS_LAUNCH}
    texts = [spec.name for spec in fields(kind) if spec.type in (str, str | None)]
    for name in texts if directory != os.getcwd() else ():
        value = values.get(name)
        if not value or value == defaults[name] or (name == "data" and value.lower() in NAMES):
            continue
        is_in_data = name in DATA_PATHS[1:] and os.path.exists(Path(directory, given["data"], value))
        if os.path.exists(Path(directory, value)) and not is_in_data:
            values[name] = str(Path(directory, value))
    return values


def _stored_layers(kind: type[LaunchOptions], stored: Values) -> dict[Layer, dict[str, Any]]:
    values = stored_values(kind, stored)
    typed = {name: value for name, value in values.items() if name in stored["request"]["typed"]}
    return {Layer.RUN: values, Layer.TYPED_BEFORE: typed}


def find_run(accelerator: Accelerator, options: Options, derived: Collection[str] = (), data: str = "") -> Options:
    """The options, with `output_dir` at the run that they resume, even if its data has moved. Waits for all processes.

    That run's length and other free options then hold, as if it had been named. `derived` are options that follow from
    `--init-from`, and so are not known yet. `data` is the text that `start_run` will get in place of ImageData.
    """
    unknown = [name for name in derived if not was_typed(options, name)]
    folder = on_main(accelerator, own_run, options, unknown) or on_main(accelerator, moved_run, options, unknown, data)
    if options.output_dir or not folder:
        return options
    unadjusted = {name for name, value in request_of(options)["values"].items() if value == getattr(options, name)}
    names = {*unknown, *(unadjusted - training_options(options).keys())}
    layers = _stored_layers(type(options), read_run_json(folder))
    layers = {layer: {name: values[name] for name in names & values.keys()} for layer, values in layers.items()}
    return merge_options(options, layers | {Layer.DERIVED: {"output_dir": str(folder)}})


def check_same_run(run: Run, stored: Values, same_data: bool) -> None:
    """Refuse a launch that is not the experiment which its run folder holds."""
    options = run.options
    old = defaults_of(options) | stored["options"]
    names = set(training_options(options))
    if same_data:  # wherever it lies now
        names -= {"data", *(name for name in DATA_PATHS if same_name(getattr(options, name), old[name]))}
    names -= {name for name in first_inputs(options) if _is_same_start(run.folder, old[name], getattr(options, name))}
    if layer_of(options, "max_steps") < Layer.RUN:  # without `find_run`, a script is not given the run's length
        names |= {"epochs", "max_steps"}
    _refuse(run.folder, _changes(options, stored, names))
    sources = stored["sources"] | {"init_from": run.sources.get("init_from")}
    if not same_data or any(sources.get(name, value) != value for name, value in run.sources.items()):
        _refuse(run.folder, [f"the contents of --data {options.data}, or of another input, have changed"])


def _is_same_start(run: Path, before: str | None, now: str | None) -> bool:
    """A checkpoint makes the first inputs needless, so those that are gone may be left out or found elsewhere."""
    if same_place(before, now):
        return True
    if not before or not list_checkpoints(run) or os.path.exists(os.path.expanduser(before)):
        return False
    return not (now and is_hub_name(before, 2)) or same_name(before, now)  # a model on the hub has not gone


def check_fork(run: Run, parent: Values, same_data: bool) -> None:
    """Refuse a change under which a fork cannot go on from its parent's place."""
    names = {*FIXED, *first_inputs(run.options)} & training_options(run.options).keys() - {"fork"}
    if same_data:
        names -= {"data"}
    _refuse_fixed(_changes(run.options, parent, names))
    if not same_data or any(parent["sources"].get(name, value) != value for name, value in run.sources.items()):
        _refuse_fixed([f"the contents of --data {run.options.data}, or of another input, have changed"])


def changed_options(options: LaunchOptions, stored: Values, names: Collection[str]) -> dict[str, tuple[Any, Any]]:
    """Those of `names` that are neither as the run was given them nor as its script adjusted them: then, and now."""
    old = defaults_of(options) | stored["options"]
    given = stored_values(type(options), stored)
    pairs: dict[str, tuple[Any, Any]] = {}
    for name in sorted(names):
        value = json.loads(json.dumps(getattr(options, name)))
        if isinstance(value, dict):  # a config, whose keys are named one by one
            pairs |= {key: (old[name].get(key), value.get(key)) for key in old[name] | value}
        elif value != given.get(name, old[name]):
            pairs[name] = old[name], value
    return {name: (was, now) for name, (was, now) in pairs.items() if was != now}


def _changes(options: LaunchOptions, stored: Values, names: Collection[str]) -> list[str]:
    pairs = changed_options(options, stored, names).items()
    return [
        f"{flag(name) if name in names else name} was {was!s:.200}, is now {now!s:.200}" for name, (was, now) in pairs
    ]


def _refuse(run: str | Path, changes: list[str]) -> None:
    if changes:
        raise UserError(f"{run} holds another experiment ({'; '.join(changes)}): undo that, or use a new --output-dir")


def _refuse_fixed(changes: list[str]) -> None:
    if changes:
        raise UserError(
            f"a fork or a repeat cannot make this change ({'; '.join(changes)}): undo it, or start a new run, "
            "which --init-from can give the other's weights"
        )
