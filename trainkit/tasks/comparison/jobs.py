"""What a folder says about the job that wrote it: a training run, or any other."""

import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from datetime import datetime
from itertools import pairwise, takewhile
from pathlib import Path
from typing import Any

import pandas as pd

from trainkit.errors import UserError, blame, say
from trainkit.launch.environment import NOTEBOOKS
from trainkit.old_runs.runs import evidence_of
from trainkit.run.links import Link
from trainkit.run.metrics import stream_rows
from trainkit.store.files import read_json
from trainkit.tasks.comparison.names import job_metrics, metrics_in, name_by_split

RESULTS = ("results.json", "meta_train_scores.json")
MODEL_OPTIONS = ("init_from", "vae", "clusters", "perceptual")
DEPTH = 3  # of the folders that are searched below each one that is given


@dataclass
class Job:
    folder: Path
    settings: dict[str, Any]  # its options, and its `script`, `code` and `precision`
    inputs: dict[str, tuple[str, str]]  # the fingerprint and the name of its data and of each model
    results: dict[str, Any] | None  # as they are stored, or None if it is unfinished
    metrics: dict[str, float]  # by the names that the table has
    date: str
    typed: str
    is_run: bool = False
    defaults: dict[str, Any] = field(default_factory=dict)
    curves: pd.DataFrame = field(default_factory=pd.DataFrame)  # by step
    names: dict[str, str] = field(default_factory=dict)  # in the table, by those in its results
    link: Link | None = None

    @property
    def seed(self) -> Any:
        return self.settings.get("seed")

    @property
    def state(self) -> str:
        return f"unfinished, at step {max(self.curves.index, default=0)}" if self.results is None else "finished"


def find_jobs(paths: list[Path]) -> list[Job]:
    """Each path is a job's folder, or holds such folders. The later scores inside a run's folder come with it."""
    jobs: dict[Path, Job] = {}
    for path in paths:
        if not path.exists():
            raise UserError(f"{path} does not exist")
        found = {file.resolve(): file for file in _job_files(path, DEPTH)}
        if not found:
            say(f"note: {path} holds no run")
        for place, file in found.items():
            if place not in jobs and (job := read_job(file)):
                jobs[place] = job
    if not jobs:
        raise UserError("there is no run to compare: give run folders, or the folder that holds them")
    return list(jobs.values())


def _job_files(folder: Path, depth: int) -> Iterator[Path]:
    if (folder / "run.json").is_file():
        yield folder / "run.json"
        for pattern in (RESULTS[1], "*/results.json", "evaluations/*/results.json"):
            yield from sorted(folder.glob(pattern))
    elif own := [folder / name for name in RESULTS if (folder / name).is_file()]:
        yield from own
        yield from sorted(folder.glob("*/results.json"))  # scores may lie beside their samples
    elif depth:
        for inner in sorted(folder.glob("[!.]*/")):
            yield from _job_files(inner, depth - 1)


def read_job(file: Path) -> Job | None:
    """From a run.json or a file of results. None if it is not one of ours."""
    with blame(f"cannot read {file}", KeyError, TypeError, AttributeError):
        return _read_run(file.parent) if file.name == "run.json" else _read_other_job(file)


def _read_run(folder: Path) -> Job:
    stored = read_json(folder / "run.json")
    if "data_fingerprint" not in stored:
        stored = evidence_of(folder)
    results = read_json(folder / "results.json") if (folder / "results.json").exists() else None
    history = stored.get("history", [])

    settings = _flattened(stored["options"]) | {
        name: stored[name] for name in ("script", "precision") if name in stored
    }
    settings["code"] = stored.get("code") or Path(stored.get("script_copy") or "").stem.rpartition("-")[2]
    if stored["script"] in NOTEBOOKS:  # which earlier releases took for the script
        settings["code"] = f"unknown, of {folder}"
    settings["history"] = _changes_in(history)
    # Training depends on these two, and not on the processes or --grad-accum as such.
    count = settings.get("grad_accum", 1) * (results or {}).get("num_processes", 1)
    settings["micro_batches"] = history[-1].get("micro_batches", count) if history else count
    settings["gathered_batch"] = (results or {}).get("gathered_batch")

    fingerprints = {name: None for name in MODEL_OPTIONS if settings.get(name)} | stored.get("sources", {})
    inputs = _take_inputs(settings, fingerprints | {"data": stored["data_fingerprint"]}, folder)

    log = pd.DataFrame([{"step": row["step"], **metrics_in(row)} for _, row in stream_rows(folder)], dtype=float)
    log = log.groupby(log.pop("step").astype(int)).last() if len(log) else log
    best = folder / "best" / "score.json"
    scores = metrics_in(results or (read_json(best) if best.exists() else {}))
    names, curve_names = name_by_split(scores, log)
    first_launch: dict[str, str] = next(iter(stored.get("launches", ())), {})
    return Job(
        folder=folder,
        settings=settings,
        inputs=inputs,
        results=results,
        metrics={names[name]: value for name, value in scores.items()} if results else {},
        date=first_launch.get("time", "")[:16].replace("T", " ") or _date_of(folder / "run.json"),
        typed=_from_script_on(first_launch.get("command") or stored.get("command") or "", stored["script"]),
        is_run=True,
        defaults=_flattened(stored.get("defaults", {})),
        curves=log.rename(columns=curve_names),
        names=names,
    )


def _read_other_job(file: Path) -> Job | None:
    results = read_json(file)
    if not results.get("settings"):
        return None
    stored = dict(results["settings"])
    link = stored.pop("link", None)
    typed = stored.pop("typed", {})
    fingerprints = {"model": None} | stored.pop("fingerprints", {})
    settings = _flattened(stored) | {"code": fingerprints.pop("code", "")}
    settings.setdefault("model", settings.pop("init_from", None))
    return Job(
        folder=file.parent,
        metrics=job_metrics(results, settings),
        inputs=_take_inputs(settings, fingerprints, file.parent),
        settings=settings,
        results=results,
        date=_date_of(file),
        typed=shlex.join([f"{settings['script']}.py", *typed]) if "script" in settings else "",
        link=link,
    )


def _take_inputs(settings: dict[str, Any], fingerprints: dict[str, Any], folder: Path) -> dict[str, tuple[str, str]]:
    """Removes their names from `settings`. An input without a fingerprint is like no other."""
    inputs = {}
    for name, fingerprint in fingerprints.items():
        shown = settings.pop(name, None) or name
        if fingerprint:
            inputs[name] = fingerprint, shown
        else:
            inputs[name] = str(folder.resolve()), f"{shown}, as it was for {folder}"
    return inputs


def _flattened(options: dict[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in options.items():
        if isinstance(value, dict):
            flat |= {f"{name}.{key}".removeprefix("config."): each for key, each in _flattened(value).items()}
        else:
            flat[name] = value
    return flat


def _changes_in(history: list[dict[str, Any]]) -> str:
    """In words, what changed while the run was training. Empty if nothing did."""
    changes = []
    for before, after in pairwise(history):
        words = [
            "forked" if name == "forked" else f"{name} {before.get(name, '?')} to {value}"
            for name, value in after.items()
            if name not in ("from_step", "seed", "override") and value != before.get(name)
        ]
        changes.append(f"at step {after['from_step']}: {', '.join(words)}")
    return "; ".join(changes)


def _date_of(file: Path) -> str:
    return datetime.fromtimestamp(file.stat().st_mtime).isoformat(" ", "minutes")


def _from_script_on(command: str | list[str], script: str) -> str:
    """Without the launcher and the script's path."""
    words = shlex.split(command) if isinstance(command, str) else command
    launcher = list(takewhile(lambda word: Path(word).stem != script, words))
    if len(launcher) == len(words):  # a notebook's call
        return " ".join(words)
    return shlex.join([f"{script}.py", *words[len(launcher) + 1 :]])


def with_best_scores(job: Job) -> Job:
    """A run with the scores of its best evaluation in place of its last one's."""
    if job.results is None:
        return job
    path = job.folder / "best" / "score.json"
    if not path.exists():
        raise UserError(f"{job.folder} kept no best evaluation: leave it out, or --best")
    best = read_json(path)
    scores = {job.names.get(name, name): value for name, value in metrics_in(best).items()}
    return replace(job, metrics=scores | {"best_step": best["step"]})
