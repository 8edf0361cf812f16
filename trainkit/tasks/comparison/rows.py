"""Which runs share a row."""

from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd

from trainkit.errors import UserError, counted, say
from trainkit.tasks.comparison.jobs import Job

# Options that say where and how a job runs, and not what it computes. A fork shows in the history.
INCIDENTAL = {"seed", "output_dir", "dataset_dir", "token_cache", "cpu", "device", "dist_backend", "workers"}
INCIDENTAL |= {"max_device_gib", "val_batch_size", "stop_after", "log_every", "eval_every", "save_every"}
INCIDENTAL |= {"save_minutes", "keep_checkpoints", "report_to", "project", "run_name", "mixed_precision", "override"}
INCIDENTAL |= {"timeout_minutes", "profile", "fork", "grad_accum"}
NOT_SET = "(not set)"


@dataclass
class Row:
    settings: dict[str, str]  # those that tell it from the others
    runs: list[Job]
    label: str = ""

    @property
    def seeds(self) -> str:
        return " ".join(sorted((str(run.seed) for run in self.runs), key=lambda seed: (len(seed), seed)))

    def values(self, metric: str) -> list[float]:
        """Each run's, or none unless all have it. That of a curve is its last, once the run has finished."""
        values = [_final_value(run, metric) for run in self.runs]
        return [] if any(map(pd.isna, values)) else values


def _final_value(run: Job, metric: str) -> float:
    if metric in run.metrics:
        return run.metrics[metric]
    is_evaluation = metric.startswith(("val_", "test_"))  # its last point may be of earlier weights
    if run.results is None or is_evaluation or metric not in run.curves or "best_step" in run.metrics:
        return float("nan")
    return run.curves[metric].ffill().iloc[-1]


def spelt(value: Any) -> str:
    if isinstance(value, list):
        return " ".join(map(spelt, value))
    return repr(value).removesuffix(".0") if isinstance(value, float) else str(value)


def distinct_names(inputs: list[tuple[str, str]]) -> dict[str, str]:
    """One name for each fingerprint. An input is known by its content, so a name that two have is not enough."""
    names = dict(reversed(inputs))
    is_shared = pd.Series(names, dtype=object).duplicated(keep=False)
    return {key: f"{name} ({key})" if is_shared[key] else name for key, name in names.items()}


def _settings_table(runs: list[Job]) -> pd.DataFrame:
    """As text, with a line for each run. A run that stored no defaults had a later run's."""
    defaults = {run.settings.get("script"): run.defaults for run in runs if run.defaults}
    kinds = {kind for run in runs for kind in run.inputs}
    names = {kind: distinct_names([run.inputs[kind] for run in runs if kind in run.inputs]) for kind in kinds}
    lines = []
    for run in runs:
        settings = (run.defaults or defaults.get(run.settings.get("script"), {})) | run.settings
        settings |= {kind: names[kind][fingerprint] for kind, (fingerprint, _) in run.inputs.items()}
        lines.append({name: spelt(value) for name, value in settings.items()})
    return pd.DataFrame(lines, dtype=object).fillna(NOT_SET)


def _differing(table: pd.DataFrame) -> list[str]:
    return [name for name in table.columns[table.nunique() > 1] if name not in INCIDENTAL]


def group_rows(runs: list[Job], group_by: list[str]) -> tuple[list[Row], list[str]]:
    """Returns the rows, and notes on what else differs within them. An unfinished run has a row of its own."""
    table = _settings_table(runs)
    differing = _differing(table)
    names = [name.lstrip("-").replace("-", "_") for name in group_by] or differing
    if unknown := [name for name in names if name not in table]:
        raise UserError(f"no run has the option {unknown[0]}. These differ: {', '.join(differing) or 'only the seeds'}")
    if group_by:
        table = table.sort_values(names, key=_numbers_if_all, kind="stable")

    members: dict[Any, list[int]] = defaultdict(list)
    originals: dict[Any, Job] = {}
    for index, settings in table.to_dict("index").items():
        run = runs[index]
        apart = run.folder if run.results is None else None
        original = originals.setdefault((*(settings[name] for name in differing + names), run.seed, apart), run)
        if original is run:
            members[*(settings[name] for name in names), apart].append(index)
        else:  # it would shrink the spread
            say(f"note: {run.folder} is left out, as it repeats the settings and the seed of {original.folder}")

    rows = []
    notes = []
    for number, (key, indices) in enumerate(members.items(), 1):
        rows.append(Row(dict(zip(names, key, strict=False)), [runs[index] for index in indices]))
        own = table.loc[indices, differing] if group_by else pd.DataFrame()
        if mixed := [f"{name} ({', '.join(own[name].unique())})" for name in _differing(own)]:
            notes.append(f"The runs of row {number} also differ in {' and '.join(mixed)}.")
    return rows, notes


def _numbers_if_all(column: pd.Series) -> pd.Series:
    numbers = pd.to_numeric(column, errors="coerce")
    return column if numbers.isna().any() else numbers


def name_rows(rows: list[Row], labels: list[str]) -> list[Row]:
    if not labels:
        return rows
    if len(labels) != len(rows):
        listed = "".join(f"\n  {' '.join(str(run.folder) for run in row.runs)}" for row in rows[:20])
        raise UserError(
            f"--labels has {counted(len(labels), 'name', 'names')}, and these are the {len(rows)} rows:{listed}"
        )
    return [replace(row, label=label) for row, label in zip(rows, labels, strict=True)]


def find_baseline(rows: list[Row], name: str) -> Row:
    """`name` is the folder of one of a row's runs, or else that row's label or number."""
    for row in rows:
        if Path(name).resolve() in [run.folder.resolve() for run in row.runs]:
            return row
    by_name = {str(number): row for number, row in enumerate(rows, 1)} | {row.label: row for row in rows}
    if name not in by_name:
        raise UserError(f"--baseline {name} is neither one of the runs, nor a label, nor a row from 1 to {len(rows)}")
    return by_name[name]
