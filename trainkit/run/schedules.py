"""Learning rate schedulers and the optimisers' settings, on any number of processes and when a run changes course."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from trainkit.errors import UserError
from trainkit.launch.options import training_options
from trainkit.run import prepared
from trainkit.run.state import Run
from trainkit.store.files import digest


def schedulers_of(run: Run) -> list[LRScheduler]:
    """Those of torch's that the script has prepared or registered."""
    wrapped = [each.scheduler for each in prepared.schedulers(run.accelerator)]
    return [each for each in (*wrapped, *prepared.registered(run.accelerator)) if isinstance(each, LRScheduler)]


def steps_taken(scheduler: Any) -> int:
    if hasattr(scheduler, "last_epoch"):
        return scheduler.last_epoch
    return steps_taken(scheduler._schedulers[0])  # a ChainedScheduler, which keeps no count of its own


def _groups(run: Run) -> list[dict[str, Any]]:
    """Those that the script built, without any that it added in a step."""
    pairs = zip(prepared.optimizers(run.accelerator), run.first_groups, strict=True)
    return [group for optimizer, count in pairs for group in optimizer.param_groups[:count]]


def _numbers(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if type(value) in (int, float, tuple)}


def _settings(run: Run) -> list[dict[str, Any]]:
    """Those of each parameter group, and of each scheduler that cannot be replayed, as it follows a metric."""
    return [*_groups(run), *(vars(each) for each in schedulers_of(run) if isinstance(each, ReduceLROnPlateau))]


def adopt_schedulers(run: Run) -> None:
    """Have each step once for each optimiser step, and stop if there is one that a checkpoint would lack."""
    wrappers = prepared.schedulers(run.accelerator)
    for wrapper in wrappers:
        wrapper.split_batches = True  # or Accelerate steps it once for each process
    optimizers = [each for wrapper in prepared.optimizers(run.accelerator) for each in (wrapper, wrapper.optimizer)]
    is_scheduled = any(hasattr(each.step, "_wrapped_by_lr_sched") for each in optimizers)
    if is_scheduled and not (wrappers or schedulers_of(run)):
        raise UserError("a resumed run would reset the learning rate scheduler: give it to accelerator.prepare")


def built_settings(run: Run) -> dict[str, str]:
    """A digest of each setting as the script has built it, and under "run" one of the options and the length."""
    options = training_options(run.options) | {"fork": None}
    del options["eval_seed"]  # which sets nothing here, and which earlier releases lack
    built = {"run": digest(run.total_steps, options)}
    for number, values in enumerate(_settings(run)):
        built |= {f"{number}.{name}": digest(value) for name, value in _numbers(values).items()}
    return built


@contextmanager
def keeping_new_settings(run: Run, built: dict[str, str]) -> Iterator[None]:
    """Around the loading of a checkpoint, whose settings would undo a new length or a fork's options.

    A setting that the script now builds differently wins. The schedulers are then replayed up to where they were.
    """
    fresh_settings = [_numbers(values) for values in _settings(run)]
    schedulers = [each for each in schedulers_of(run) if not isinstance(each, ReduceLROnPlateau)]
    fresh_states = [deepcopy(each.state_dict()) for each in schedulers]
    yield

    built = _of_optimizers(built)
    built_before = _of_optimizers(run.progress.built)
    if not built_before and not run.options.fork:  # an earlier release kept none, and only its length can have changed
        built_before = built | {"run": ""}
    if built_before == built:
        return
    if run.progress.added_groups and built_before | {"run": ""} != built | {"run": ""}:
        raise UserError(
            "the optimiser's new settings cannot reach the parameter groups that the script added in a step: "
            "fork from a checkpoint before that step"
        )

    scheduled = [id(group) for each in schedulers for group in each.optimizer.param_groups]
    for number, (fresh, loaded) in enumerate(zip(fresh_settings, _settings(run), strict=True)):
        for name, value in fresh.items():
            is_new = built_before.get(f"{number}.{name}") != digest(value)
            if is_new or id(loaded) in scheduled:
                loaded[name] = value
    _replay(schedulers, fresh_states)


def _of_optimizers(built: dict[str, str]) -> dict[str, str]:
    """Without the digests that new_values.py keeps beside these."""
    return {key: value for key, value in built.items() if key == "run" or key[0].isdecimal()}


def _replay(schedulers: list[LRScheduler], fresh_states: list[dict[str, Any]]) -> None:
    """Take each from its fresh state to the step that it is at. They go in turns, as they may share an optimiser."""
    counts = [steps_taken(scheduler) for scheduler in schedulers]
    for scheduler, state in zip(schedulers, fresh_states, strict=True):
        scheduler.load_state_dict(state)
    with warnings.catch_warnings(action="ignore"):  # that no optimiser has stepped
        for step in range(max(counts, default=0)):
            for scheduler, count in zip(schedulers, counts, strict=True):
                if step < count:
                    scheduler.step()


def check_schedulers(run: Run, before: list[int]) -> None:
    """Stop if one has stepped more than once. `before` are their `steps_taken` when this step began."""
    for scheduler, count in zip(schedulers_of(run), before, strict=True):
        if steps_taken(scheduler) > count + 1:
            raise UserError(
                f"the {type(scheduler).__name__} took {steps_taken(scheduler) - count} steps in one optimiser step: "
                "give it to accelerator.prepare, and leave step_scheduler_with_optimizer as it is"
            )
