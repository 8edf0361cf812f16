"""Learning rate schedulers and the optimisers' settings, on any number of processes and when a run changes course."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from trainkit.errors import UserError
from trainkit.launch.options import training_options
from trainkit.run.state import Run
from trainkit.store.files import digest


def schedulers_of(run: Run) -> list[LRScheduler]:
    objects = [*(each.scheduler for each in run.accelerator._schedulers), *run.accelerator._custom_objects]
    return [each for each in objects if isinstance(each, LRScheduler)]


def steps_taken(scheduler: Any) -> int:
    return scheduler.last_epoch if hasattr(scheduler, "last_epoch") else steps_taken(scheduler._schedulers[0])


def _groups(run: Run) -> list[dict[str, Any]]:
    """Those that the script built, without any that it added in a step."""
    pairs = zip(run.accelerator._optimizers, run.first_groups, strict=True)
    return [group for optimizer, count in pairs for group in optimizer.param_groups[:count]]


def _numbers(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if type(value) in (int, float, tuple)}


def _settings(run: Run) -> list[dict[str, Any]]:
    """Those of each parameter group, and of each scheduler that cannot be replayed, as it follows a metric."""
    return [*_groups(run), *(vars(each) for each in schedulers_of(run) if isinstance(each, ReduceLROnPlateau))]


def adopt_schedulers(run: Run) -> dict[str, str]:
    """Have them step once for each optimiser step. Returns a digest of each setting, as the script has built it."""
    for prepared in run.accelerator._schedulers:
        prepared.split_batches = True  # or Accelerate steps it once for each process
    optimizers = [each for outer in run.accelerator._optimizers for each in (outer, outer.optimizer)]
    is_scheduled = any(hasattr(each.step, "_wrapped_by_lr_sched") for each in optimizers)
    if is_scheduled and not (run.accelerator._schedulers or schedulers_of(run)):
        raise UserError("a resumed run would reset the learning rate scheduler: give it to accelerator.prepare")
    built = {"run": digest(run.total_steps, training_options(run.options) | {"fork": None})}
    for number, values in enumerate(_settings(run)):
        built |= {f"{number}.{name}": digest(value) for name, value in _numbers(values).items()}
    return built


@contextmanager
def rebuilding(run: Run, built: dict[str, str]) -> Iterator[None]:
    """Around the loading of a checkpoint, whose settings would undo a new length or a fork's options.

    A setting that the script now builds differently wins. The schedulers are then replayed up to where they were.
    """
    fresh = [_numbers(values) for values in _settings(run)]
    replayed = [each for each in schedulers_of(run) if not isinstance(each, ReduceLROnPlateau)]
    states = [deepcopy(each.state_dict()) for each in replayed]
    yield
    then = run.progress.built or ({} if run.options.fork else built | {"run": ""})  # an earlier release kept none
    if then == built:
        return
    if run.progress.added_groups and then | {"run": ""} != built | {"run": ""}:
        raise UserError(
            "the optimiser's new settings cannot reach the parameter groups that the script added in a step: "
            "fork from a checkpoint before that step"
        )
    scheduled = [id(group) for each in replayed for group in each.optimizer.param_groups]
    for number, (values, loaded) in enumerate(zip(fresh, _settings(run), strict=True)):
        for name, value in values.items():
            if id(loaded) in scheduled or then.get(f"{number}.{name}") != digest(value):
                loaded[name] = value
    counts = list(map(steps_taken, replayed))
    for scheduler, state in zip(replayed, states, strict=True):
        scheduler.load_state_dict(state)
    with warnings.catch_warnings(action="ignore"):  # that no optimiser has stepped
        for step in range(max(counts, default=0)):
            for scheduler, count in zip(replayed, counts, strict=True):
                if step < count:
                    scheduler.step()


def check_schedulers(run: Run, before: list[int]) -> None:
    """`before` are their `steps_taken` when this step began."""
    for scheduler, count in zip(schedulers_of(run), before, strict=True):
        if steps_taken(scheduler) > count + 1:
            raise UserError(
                f"the {type(scheduler).__name__} took {steps_taken(scheduler) - count} steps in one optimiser step: "
                "give it to accelerator.prepare, and leave step_scheduler_with_optimizer as it is"
            )
