"""A fork's options, or a new length, reach the settings that a registered object or `run.state` holds.

A checkpoint would put the old ones back, as it does the peak and the length in timm's schedulers. So each number in
such state is compared with the one that the last launch built, and those that the script now builds differently win.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils._pytree import keystr, tree_flatten_with_path, tree_map_with_path

from trainkit.errors import UserError
from trainkit.run import prepared
from trainkit.run.state import Run
from trainkit.store.files import digest

MARK = "values"  # among the digests of a launch that kept these


def _holders(run: Run) -> dict[str, Any]:
    """By a name for messages. schedules.py deals with torch's own optimisers and schedulers."""
    objects = prepared.registered_objects(run.accelerator)
    others = [each for each in objects if not isinstance(each, LRScheduler | Optimizer)]
    return {"run.state": run.state} | {f"{type(each).__name__} {number}": each for number, each in enumerate(others)}


def _state_of(holder: Any) -> Any:
    return holder if isinstance(holder, dict) else holder.state_dict()


def _numbers(name: str, holder: Any) -> dict[str, Any]:
    leaves, _ = tree_flatten_with_path(_state_of(holder))
    return {name + keystr(path): value for path, value in leaves if isinstance(value, int | float)}


def built_values(run: Run) -> dict[str, str]:
    """A digest of each number, as the script has built it."""
    numbers = [pair for name, holder in _holders(run).items() for pair in _numbers(name, holder).items()]
    return {MARK: ""} | {key: digest(value) for key, value in numbers}


@contextmanager
def keeping_new_values(run: Run, built: dict[str, str]) -> Iterator[None]:
    """Around the loading of a checkpoint."""
    holders = _holders(run)
    fresh = {name: _numbers(name, holder) for name, holder in holders.items()}
    yield

    before = run.progress.built
    has_new_options = before.get("run", built["run"]) != built["run"] or (not before and run.options.fork)
    for name, holder in holders.items():
        loaded = _numbers(name, holder)
        differing = [key for key, value in fresh[name].items() if loaded.get(key, value) != value]
        if MARK in before:
            new = [key for key in differing if before.get(key, built[key]) != built[key]]
        else:  # an earlier release kept no digests, and so any difference in a scheduler may be a setting
            new = differing if hasattr(holder, "optimizer") else []

        trained = [key for key in new if before.get(key) != digest(loaded[key])]
        if trained and has_new_options:
            raise UserError(
                f"{trained[0]} is built from the options or the length, which have changed, and the checkpoint has "
                "another value for it. Compute it from the step, or start a new run with --init-from"
            )
        _replace(name, holder, {key: fresh[name][key] for key in new if key not in trained})


def _replace(name: str, holder: Any, values: dict[str, Any]) -> None:
    if not values:
        return
    state = tree_map_with_path(lambda path, value: values.get(name + keystr(path), value), _state_of(holder))
    if isinstance(holder, dict):
        holder.update(state)
    else:
        holder.load_state_dict(state)
