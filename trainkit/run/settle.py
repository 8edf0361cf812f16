"""A new run settles its options once, and a resumed run reads them back. Of these layers, a later one wins.

a new run:  the script's defaults < its recipe or a named --config < --smoke < a --config file < the flags
a resume:   what the run stored < a --config file < the flags

A fork or a repeat is like a resume, with the options that the other run stored.
"""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainkit.launch.environment import world_size
from trainkit.launch.options import (
    DATA_PATHS,
    LaunchOptions,
    Options,
    Origin,
    RunOptions,
    Values,
    defaults_of,
    first_inputs,
    overlay,
    training_names,
    with_values,
)
from trainkit.run.command import Command
from trainkit.run.find import default_run_folder, gets_fresh_folder, run_key
from trainkit.run.forks import parent_run
from trainkit.run.stored import check_classes, describe_changes, read_own_run, refuse_fork, refuse_resume, stored_values


def settle_options(
    kind: type[Options], command: Command, smoke: Values, recipes: Mapping[str, Values] | None = None
) -> Options:
    """Give every option its value, and find the run that the command resumes. This is the end of `parse_options`.

    Args:
        kind: the script's dataclass of options.
        command: from `read_command`.
        smoke: the values that --smoke sets.
        recipes: values by the option `recipe`. A recipe's entry `under_smoke` amends `smoke`.
    """
    given = command.given
    folder = _run_folder(kind, command)
    resumed = {}
    if folder and os.path.exists(folder / "run.json"):
        resumed = read_own_run(folder)
    stored = command.repeated or resumed
    if given.get("fork") and not stored:
        stored = read_own_run(parent_run(given["fork"]))

    inherited = stored_values(kind, stored) if stored else {}
    typed_before = inherited.keys() & set(stored["request"]["typed"]) if stored else set()
    values = overlay(kind, *_presets(kind, command, inherited, smoke, recipes), inherited, given)
    if command.data_in_dataset_dir and "data" not in {*given, *typed_before}:
        inherited["data"] = values["data"] = command.data_in_dataset_dir
    if command.repeated and not resumed and issubclass(kind, RunOptions) and "grad_accum" not in given:
        inherited["grad_accum"] = values["grad_accum"] = _grad_accum_of_repeat(stored)
    if folder:
        values["output_dir"] = str(folder)

    options = kind()
    options._origin = Origin(
        words=command.words,
        typed=frozenset(given),
        run_key=run_key(kind, command),
        stored=stored,
        inherited=frozenset(inherited),
        typed_before=frozenset(typed_before),
        is_repeat=bool(command.repeated),
    )
    options = with_values(options, values)
    if stored:
        check_classes(options, resumed or stored)
    if resumed:
        _check_resume(options, command, resumed)
    elif stored:
        _check_fork_or_repeat(options, command, stored)
    return options


def _run_folder(kind: type[LaunchOptions], command: Command) -> Path | None:
    """None for a job that trains nothing, and for one that gets a fresh folder once its processes are connected."""
    given = command.given
    if not issubclass(kind, RunOptions) or given.get("eval_only") or given.get("predict"):
        return None
    if given.get("output_dir"):
        return Path(given["output_dir"]).expanduser()
    if gets_fresh_folder(given.get("smoke", False)):
        return None
    return default_run_folder(kind, command)


def _presets(
    kind: type[LaunchOptions], command: Command, inherited: Values, smoke: Values, recipes: Mapping[str, Values] | None
) -> list[Values]:
    """The layers between the script's defaults and what was stored or given."""
    is_smoke = command.given.get("smoke", False)
    recipe: dict[str, Any] = {}
    if recipes:
        chosen = overlay(kind, defaults_of(kind), command.preset, smoke if is_smoke else {}, inherited, command.given)
        recipe = dict(recipes[chosen["recipe"]])
    under_smoke = recipe.pop("under_smoke", {})
    if is_smoke:
        return [recipe, command.preset, {**smoke, **under_smoke}]
    return [recipe, command.preset]


def _grad_accum_of_repeat(stored: Values) -> int:
    """That under which these processes train as the stored run's did."""
    micro_batches = stored["history"][-1].get("micro_batches")
    if not micro_batches or micro_batches % world_size() or stored.get("gathers"):
        return stored["options"]["grad_accum"]
    return micro_batches // world_size()


def _check_resume(options: LaunchOptions, command: Command, stored: Values) -> None:
    """Before any data is read. Paths may move, so `start_run` judges those by what they hold."""
    fixed = {*training_names(options), "smoke"} - {*DATA_PATHS, *first_inputs(options)}
    if command.preset:
        fixed.add("config")
    refuse_resume(str(options.output_dir), describe_changes(options, stored, fixed & command.given.keys()))


def _check_fork_or_repeat(options: LaunchOptions, command: Command, stored: Values) -> None:
    """The stored options would win over those of another recipe or preset, which would then do nothing."""
    fixed = {"recipe"}
    if command.preset:
        fixed.add("config")
    refuse_fork(describe_changes(options, stored, fixed & command.given.keys()))
