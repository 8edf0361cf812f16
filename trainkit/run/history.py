"""What changed while a run was training, so that compare_runs.py averages it only with runs that changed alike."""

from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from trainkit.errors import UserError
from trainkit.launch.job import real_precision
from trainkit.launch.options import DATA_PATHS, TrainOptions, Values, first_inputs, training_names
from trainkit.run.checkpoints import step_of
from trainkit.run.state import Run
from trainkit.run.stored import changed_options


def _changed_options(run: Run, stored: Values) -> dict[str, tuple[Any, Any]]:
    """Among the options that shape training, and the script's own free ones, which may do so too."""
    own = {spec.name for spec in fields(run.options)} - TrainOptions.__dataclass_fields__.keys()
    known_by_content = {*DATA_PATHS, *first_inputs(run.options), "mixed_precision"}
    return changed_options(run.options, stored, (training_names(run.options) | own) - known_by_content)


def parent_record(run: Run, parent: Values, checkpoint: Path) -> dict[str, Any]:
    """What a fork's run.json says about where it branched off."""
    step = step_of(checkpoint)
    changes = _changed_options(run, parent)
    if run.total_steps < step or (run.total_steps == step and changes):
        raise UserError(
            f"{checkpoint} leaves none of the {run.total_steps} steps to train: raise --epochs or --max-steps, or "
            "fork an earlier checkpoint"
        )
    if run.total_steps != parent["total_steps"]:
        changes["total_steps"] = parent["total_steps"], run.total_steps
    return {"run": str(checkpoint.parent.parent), "checkpoint": str(checkpoint), "step": step, "changes": changes}


def extended_history(run: Run, stored: Values, step: int, code: str, parent: Values | None) -> list[dict[str, Any]]:
    """The history has an entry for each step from which something differed. This launch goes on from `step`."""
    now = {
        "total_steps": run.total_steps,
        "data": run.record.data_fingerprint,
        "code": code,
        "precision": real_precision(run.accelerator),
        "micro_batches": run.micro_batches,
    }
    if parent:
        now["forked"] = parent["step"]
    # Entries from this step on are of launches whose steps were lost.
    history = [dict(entry) for entry in stored.get("history", ()) if entry["from_step"] < step]
    if not history:
        return [{"from_step": step, **now}]

    # An option is listed once it has changed: with its old value in the last entry, and from then on in each.
    last = history[-1]
    for name, (was, _) in _changed_options(run, stored).items():
        last.setdefault(name, was)
    values = asdict(run.options)
    if isinstance(values.get("config"), dict):
        values |= values["config"]
    now = {name: values[name] for name in last if name in values} | now

    if all(last.get(name) == value for name, value in now.items()):
        return history
    return [*history, {"from_step": step, **now}]
