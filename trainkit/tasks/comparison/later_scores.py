"""A sample score, a probe or an --eval-only becomes a column in the row of the run that trained its model."""

import os
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from statistics import mean

from trainkit.errors import UserError, say
from trainkit.run.links import weights_of_run
from trainkit.tasks.comparison.jobs import Job, read_job, with_best_scores
from trainkit.tasks.comparison.rows import distinct_names, spelt

ALWAYS_SHOWN = ("weights", "data")  # a score has them only if they are not the run's own
Settings = tuple[tuple[str, str], ...]  # of a score: all that it depends on, but for the model and the seed


def join_scores(jobs: list[Job], best: bool) -> tuple[list[Job], list[str]]:
    """Returns the jobs that get rows, each run with its later scores, and a note on how those were scored.

    With `best`, a run's own scores are those of its best evaluation.
    """
    scores = [job for job in jobs if not job.is_run and job.metrics]
    runs = [job for job in jobs if job.is_run]
    runs += _linked_runs(scores, runs)
    if not runs and not scores:
        raise UserError("these jobs have no metrics: give training runs, or the output of a job that scores")
    if best:
        runs = [with_best_scores(run) for run in runs]
    owners = _owners_of_weights(runs) if any(score.link for score in scores) else {}
    data_names = distinct_names([score.inputs["data"] for score in scores if "data" in score.inputs])

    found: dict[str, dict[Settings, list[tuple[Path, Job]]]] = defaultdict(lambda: defaultdict(list))
    alone = []
    for score in scores:
        link = score.link or {"weights": ""}
        if link["weights"] not in owners:
            alone.append(score)
            continue
        for run, model in owners[link["weights"]]:
            settings = _settings_of(score, run, model, data_names)
            found[score.settings["script"]][settings].append((run.folder, score))

    joined: dict[Path, dict[str, float]] = defaultdict(dict)
    notes = []
    taken = {name for run in runs for name in run.metrics}
    for script, variants in found.items():
        names = {name for pairs in variants.values() for _, score in pairs for name in score.metrics}
        is_shared = bool(names & taken)
        taken |= names
        for settings, pairs in variants.items():
            ending = _ending(settings, list(variants), script if is_shared else "")
            for folder, metrics in _mean_by_run(pairs).items():
                joined[folder] |= {name + ending: value for name, value in metrics.items()}
            first = pairs[0][1]
            notes.append(f"{next(iter(first.metrics))}{ending} was scored as in {first.folder}: {first.typed}")

    with_scores = [replace(run, metrics=run.metrics | joined[run.folder]) for run in runs]
    return with_scores + _outside_runs(alone, runs), notes


def _linked_runs(scores: list[Job], runs: list[Job]) -> list[Job]:
    """Those that were not given, if they still have the model that was scored."""
    given = {run.folder.resolve() for run in runs}
    scored = defaultdict(set)
    for score in scores:
        if score.link and score.link["run"] and Path(score.link["run"]) not in given:
            scored[Path(score.link["run"])].add(score.link["weights"])
    known = _owners_of_weights(runs).keys() if scored else set()  # a run may have been copied

    linked = []
    for folder, weights in scored.items():
        file = Path(os.path.relpath(folder), "run.json")
        run = read_job(file) if file.exists() else None
        if run and (weights - known) & _owners_of_weights([run]).keys():
            linked.append(run)
    return linked


def _owners_of_weights(runs: list[Job]) -> dict[str, list[tuple[Job, str]]]:
    """By fingerprint, each finished run with the name of its folder that has those weights."""
    owners = defaultdict(list)
    for run in runs:
        if run.results is None:
            continue
        weights = weights_of_run(run.folder, run.results)
        for fingerprint in set(weights.values()) - {""}:
            owners[fingerprint].append((run, "model" if fingerprint == weights["model"] else "best"))
    return owners


def _settings_of(score: Job, run: Job, model: str, data_names: dict[str, str]) -> Settings:
    assert score.link
    settings = {name: spelt(value) for name, value in score.link["settings"].items()}
    settings["precision"] = score.settings["precision"]
    if model == "best":
        settings["weights"] = "best"
    if "data" in score.inputs and score.inputs["data"][0] != run.inputs["data"][0]:
        settings["data"] = data_names[score.inputs["data"][0]]
    if score.settings["script"] != run.settings["script"]:  # or the run's row has the code
        settings["code"] = score.settings["code"]
    return tuple(sorted(settings.items()))


def _ending(settings: Settings, all_settings: list[Settings], script: str) -> str:
    """What tells these scores from the others, for the heading of their columns."""
    common = set.intersection(*map(set, all_settings))
    telling = [(name, value) for name, value in settings if (name, value) not in common or name in ALWAYS_SHOWN]
    words = [*filter(None, [script]), *map(" ".join, telling)]
    return f" ({', '.join(words)})" if words else ""


def _mean_by_run(pairs: list[tuple[Path, Job]]) -> dict[Path, dict[str, float]]:
    """A model that was scored with several seeds counts once."""
    values: dict[Path, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for folder, score in pairs:
        for name, value in score.metrics.items():
            values[folder][name].append(value)
    return {folder: {name: mean(each) for name, each in own.items()} for folder, own in values.items()}


def _outside_runs(scores: list[Job], runs: list[Job]) -> list[Job]:
    """Of the scores that belong to no run, those that get a row of their own."""
    folders = {run.folder.resolve() for run in runs}
    outside = []
    for score in scores:
        place = score.folder.resolve()
        if folders.isdisjoint([place, *place.parents]):
            outside.append(score)
        else:
            say(f"note: the scores in {score.folder} are left out, as they are not known to be of the run's model")
    return outside
