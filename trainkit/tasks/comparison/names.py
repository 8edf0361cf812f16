"""A metric has one name in the table, the CSV and the figure, and the name says which split it is from."""

import re
from collections.abc import Collection, Iterable
from functools import cache
from typing import Any

import pandas as pd

from trainkit.errors import UserError

SPLITS = ("train_", "val_", "test_", "cv_")
COUNTS = {"step", "steps", "planned_steps", "epoch", "examples", "copies", "num_processes", "micro_batches"}
COUNTS |= {"gathered_batch", "image_size", "feature_size", "reference_examples", "real_examples"}
SCHEDULES = ("lr", "wd", "stage")
TIMES = ("_second", "_seconds", "_per_step", "_wait_share")
HIGHER = r"acc(uracy)?|vacc|psnr|ssim|precision|recall|iou|f1|auc|inception_score|per_second"
LOWER = r"loss|vL|fd|fid|kid|error|mse|lpips|chamfer|perplexity|bits|nats|seconds"


def metrics_in(values: dict[str, Any]) -> dict[str, float]:
    return {name: value for name, value in values.items() if type(value) in (int, float) and _is_metric(name)}


@cache
def _is_metric(name: str) -> bool:
    """A name with a slash is a detail, unless what follows is a split."""
    return name not in COUNTS and name.partition("/")[2] in ("", "train", "test")


def _has_no_split(name: str) -> bool:
    return name in SCHEDULES or name.endswith(TIMES)


def _with_split(name: str, split: str) -> str:
    if _has_no_split(name) or name.startswith(SPLITS) or "/" in name:
        return name
    return split + name


def name_by_split(scores: dict[str, float], log: pd.DataFrame) -> tuple[dict[str, str], dict[str, str]]:
    """The names for a run's `scores`, and those for the columns of its `log`.

    An evaluation is logged with a prefix that its results lack, so each score is looked for by its value.
    Whatever else the log has was measured in training.
    """
    of_scores = {name: name for name in scores}
    of_columns = {column: _with_split(column, "train_") for column in log}
    for name, value in scores.items():
        holders = [column for column in log if column.endswith(name) and value in log[column].to_numpy()]
        if prefixed := [column for column in holders if column != name]:
            column = min(prefixed, key=len)
            of_scores[name] = of_columns[column] = column
        elif holders and f"val_{name}" not in log:
            of_scores[name] = of_columns[name] = _with_split(name, "val_")
    return of_scores, of_columns


def job_metrics(results: dict[str, Any], settings: dict[str, Any]) -> dict[str, float]:
    """Those of a job that trains nothing. Samples are of no split."""
    split = ""
    if settings.get("eval_only") or settings.get("script") == "probe_imagegpt":
        split = "val_"
    elif settings.get("script") == "cross_validate":
        split = "cv_"
    return {_with_split(name, split): value for name, value in metrics_in(results).items() if name not in settings}


def _meant_by(given: str, known: Collection[str]) -> list[str]:
    """A name without its split, or without a later score's settings, stands for all that have it."""
    meant = []
    for name in known:
        without_settings = name.partition(" (")[0]
        without_split = re.sub(f"^({'|'.join(SPLITS)})", "", without_settings)
        if given in (name, without_settings, without_split):
            meant.append(name)
    if not meant:
        raise UserError(f"no run has the metric {given}. There are: {', '.join(known)}")
    return meant


def choose_metrics(given: list[str], scores: Iterable[str], logged: Iterable[str]) -> tuple[list[str], list[str]]:
    """The table's columns and the figure's panels: those that are `given`, or else all but the schedules and times."""
    scores = list(dict.fromkeys(scores))
    logged = list(dict.fromkeys(logged))
    if not given:
        return scores, [name for name in logged if not _has_no_split(name)]
    known = dict.fromkeys([*scores, *logged])
    chosen = list(dict.fromkeys(name for each in given for name in _meant_by(each, known)))
    return chosen, [name for name in chosen if name in logged]


def directions(columns: list[str], higher: list[str], lower: list[str]) -> dict[str, int]:
    """1 for each column in which higher is better, and -1 for lower. Others, such as `real_fd`, have no best value."""
    found = {}
    for column in columns:
        name = column.partition(" (")[0]
        is_higher, is_lower = (bool(re.search(rf"(^|_)({words})($|[_/])", name)) for words in (HIGHER, LOWER))
        if is_higher != is_lower and not name.startswith("real_"):
            found[column] = 1 if is_higher else -1
    for sign, names in ((1, higher), (-1, lower)):
        found |= {column: sign for name in names for column in _meant_by(name, columns)}
    return found
