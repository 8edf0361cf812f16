"""What changed while a run was training, so that compare_runs.py averages it only with runs that changed alike."""

from collections.abc import Mapping
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from trainkit.errors import UserError
from trainkit.launch.job import real_precision
from trainkit.launch.options import TrainOptions, training_options
from trainkit.run.checkpoints import step_of
from trainkit.run.find import DATA_PATHS, first_inputs
from trainkit.run.options import changed_options
from trainkit.run.state import Run


def _changed(run: Run, stored: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Of the options that shape training, and of the script's own free ones, which may."""
    own = {spec.name for spec in fields(run.options)} - TrainOptions.__dataclass_fields__.keys()
    names = {*training_options(run.options), *own} - {*DATA_PATHS, *first_inputs(run.options), "mixed_precision"}
    return changed_options(run.options, stored, names)


def parent_record(run: Run, parent: Mapping[str, Any], checkpoint: Path) -> dict[str, Any]:
    step = step_of(checkpoint)
    changes = _changed(run, parent)
    if run.total_steps < step or (run.total_steps == step and changes):
        raise UserError(
            f"{checkpoint} leaves none of the {run.total_steps} steps to train: raise --epochs or --max-steps, or "
            "fork an earlier checkpoint"
        )
    if run.total_steps != parent["total_steps"]:
        changes["total_steps"] = parent["total_steps"], run.total_steps
    return {"run": str(checkpoint.parent.parent), "checkpoint": str(checkpoint), "step": step, "changes": changes}


def extended_history(
    run: Run, stored: Mapping[str, Any], step: int, code: str, parent: Mapping[str, Any] | None
) -> list[dict[str, Any]]:
    """There is an entry for each step from which something differed. This launch goes on from `step` of `stored`."""
    now = {
        "total_steps": run.total_steps,
        "data": run.record.data_fingerprint,
        "code": code,
        "precision": real_precision(run.accelerator),
        "micro_batches": run.accelerator.num_processes * run.options.grad_accum,
    }
    if parent:
        now["forked"] = parent["step"]
    history = [dict(entry) for entry in stored.get("history", ()) if entry["from_step"] < step]
    if not history:
        return [{"from_step": step, **now}]

    # An option is listed once it has changed.
    last = history[-1]
    for name, (was, _) in _changed(run, stored).items():
        last.setdefault(name, was)
    values = asdict(run.options)
    values |= values["config"] if isinstance(values.get("config"), dict) else {}
    now = {name: values[name] for name in last if name in values} | now
    return history if last == last | now else [*history, {"from_step": step, **now}]
