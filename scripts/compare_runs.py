#!/usr/bin/env python
"""Compare runs: the options that differ, the results as a mean and a spread over seeds, and the curves in one picture.

    python scripts/compare_runs.py runs/*
    python scripts/compare_runs.py runs/a runs/b --figures accuracy loss --output-dir report
    python scripts/compare_runs.py runs/* --baseline runs/a --best --against time

It prints the table, and writes comparison.md, .csv, .png and .pdf. Runs share a row only if they are known to differ in
nothing but --seed. A spread, like a curve's band, is their sample standard deviation.
"""

import argparse
import csv
import errno
import fcntl
import json
import math
import os
import re
import statistics
import sys
import warnings
from contextlib import suppress
from dataclasses import dataclass, replace
from difflib import get_close_matches
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

FORMAT_VERSION = 1
# Options that say where and how a job runs, and not what it computes.
INCIDENTAL = {"seed", "output_dir", "dataset_dir", "token_cache", "cpu", "device", "dist_backend", "workers"}
INCIDENTAL |= {"max_device_gib", "val_batch_size", "stop_after", "log_every", "eval_every", "save_every"}
INCIDENTAL |= {"save_minutes", "keep_checkpoints", "report_to", "project", "run_name", "mixed_precision", "override"}
INCIDENTAL |= {"fingerprints", "timeout_minutes", "profile", "fork"}  # a fork shows in the history
NOTEBOOKS = ("ipykernel_launcher", "colab_kernel_launcher")  # which earlier releases took for the script
MODEL_OPTIONS = ("init_from", "vae", "clusters", "perceptual")
NOT_FIGURES = (
    "step",
    "steps",
    "planned_steps",
    "epoch",
    "examples",
    "num_processes",
    "micro_batches",
    "gathered_batch",
    "copies",
)
NOT_CURVES = ("lr", "wd", "stage", "data_wait_share")
BEST = "\nEach run's best evaluation was chosen on the images that it is scored on, so these results are optimistic.\n"
MOST_PANELS = 9
MOST_POINTS = 2000
FLIPS = 10_000  # of the paired test


@dataclass
class Run:
    folder: Path
    settings: dict[str, Any]
    defaults: dict[str, Any]
    inputs: dict[str, tuple[str, str]]  # the fingerprint and the name of its data and of each model
    seed: Any
    results: dict[str, Any] | None  # None if it is unfinished
    curves: dict[str, list[tuple[float, float]]]  # against the step


def read_json(path: Path) -> dict[str, Any] | None:
    if not path.exists():
        return None
    try:
        value = json.loads(path.read_bytes())
        if value.get("format_version", FORMAT_VERSION) > FORMAT_VERSION:
            raise ValueError("it is from a later release: upgrade accelerate-vision")
    except (OSError, ValueError, AttributeError, TypeError, RecursionError) as error:
        sys.exit(f"error: cannot read {path}: {error}")
    return value


def figures_in(values: dict[str, Any]) -> dict[str, float]:
    """A name with a slash is a detail, unless what follows is a split."""
    numbers = {name: value for name, value in values.items() if type(value) in (int, float) and name not in NOT_FIGURES}
    return {name: value for name, value in numbers.items() if name.partition("/")[2] in ("", "train", "test")}


def read_curves(path: Path) -> dict[str, list[tuple[float, float]]]:
    curves: dict[str, list[tuple[float, float]]] = {}
    with suppress(FileNotFoundError), path.open("rb") as file:
        for line in file:
            with suppress(ValueError, KeyError, AttributeError):  # a kill may have cut it short
                row = json.loads(line)
                step = row["step"]
                for name, value in figures_in(row).items():
                    curves.setdefault(name, []).append((step, value))
    # Thinned from the end, which keeps the last point.
    return {name: points[:: -math.ceil(len(points) / MOST_POINTS)][::-1] for name, points in curves.items()}


def flattened(options: dict[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in options.items():
        if name in INCIDENTAL:
            continue
        if isinstance(value, dict):
            flat |= {f"{name}.{key}".removeprefix("config."): each for key, each in flattened(value).items()}
        else:
            flat[name] = value
    return flat


def history_of(history: list[dict[str, Any]]) -> str:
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


def read_run(folder: Path) -> Run | None:
    """A training run, or the output of any other job."""
    results = read_json(folder / "results.json")
    stored = read_json(folder / "run.json") or {}
    options = stored.get("options") or (results or {}).get("settings")
    if not options:
        return None
    settings = flattened(options) | {name: stored[name] for name in ("script", "precision") if name in stored}
    if stored:
        if "data_fingerprint" not in stored:
            from trainkit.old_runs.runs import evidence_of  # which imports torch

            stored = evidence_of(folder)
        fingerprints = {name: None for name in MODEL_OPTIONS if options.get(name)} | stored.get("sources", {})
        fingerprints["data"] = stored["data_fingerprint"]
        settings["code"] = stored.get("code") or Path(stored.get("script_copy") or "").stem.rpartition("-")[2]
        if stored["script"] in NOTEBOOKS:
            settings["code"] = f"unknown, of {folder}"
        settings["history"] = history_of(stored.get("history", []))
        # Training depends on these two, and not on the processes or --grad-accum as such.
        count = settings.pop("grad_accum", 1) * (results or {}).get("num_processes", 1)
        settings["micro_batches"] = stored.get("history", [{}])[-1].get("micro_batches", count)
        settings["gathered_batch"] = (results or {}).get("gathered_batch")
    else:
        fingerprints = {"model": None} | options.get("fingerprints", {})
        settings["code"] = fingerprints.pop("code", "")
        settings.setdefault("model", settings.pop("init_from", None))
    inputs = {}
    for name, fingerprint in fingerprints.items():
        shown = settings.pop(name, None) or name
        inputs[name] = (
            (fingerprint, shown) if fingerprint else (str(folder.resolve()), f"{shown}, as it was for {folder}")
        )
    curves = read_curves(folder / "metrics.jsonl")
    return Run(folder, settings, flattened(stored.get("defaults", {})), inputs, options.get("seed"), results, curves)


def find_runs(paths: list[Path]) -> list[Run]:
    """Each path is a run, or a folder of runs."""
    runs: dict[Path, Run] = {}
    for path in paths:
        if not path.exists():
            sys.exit(f"error: {path} does not exist")
        own = read_run(path)
        found = [own] if own else list(filter(None, map(read_run, sorted(path.glob("*/")))))
        if not found:
            print(f"note: {path} holds no run")
        runs |= {run.folder.resolve(): run for run in found}
    if not runs:
        sys.exit("error: there is no run to compare: give run folders, or the folder that holds them")
    return list(runs.values())


def differing_settings(runs: list[Run]) -> list[dict[str, str]]:
    """Of each run, as text. An input is known by its content. A run that stored no defaults had a later run's."""
    defaults = {run.settings.get("script"): run.defaults for run in runs if run.defaults}
    filled = []
    for run in runs:
        settings = (run.defaults or defaults.get(run.settings.get("script"), {})) | run.settings
        for name, (fingerprint, _) in run.inputs.items():
            names = dict(other.inputs[name] for other in reversed(runs) if name in other.inputs)
            shown = names[fingerprint]
            is_shared = list(names.values()).count(shown) > 1
            settings[name] = f"{shown} ({fingerprint})" if is_shared else shown
        filled.append({name: spelt(value) for name, value in settings.items()})
    every = dict.fromkeys(name for settings in filled for name in settings)
    differing = [name for name in every if len({settings.get(name) for settings in filled}) > 1]
    return [{name: settings.get(name, "(not set)") for name in differing} for settings in filled]


def spelt(value: Any) -> str:
    if isinstance(value, list):
        return " ".join(map(spelt, value))
    return repr(value).removesuffix(".0") if isinstance(value, float) else str(value)


Row = tuple[dict[str, str], list[Run]]  # its cells of text, and its runs


def group(runs: list[Run]) -> list[Row]:
    """An unfinished run has a row of its own, so that no mean counts it."""
    rows: dict[Any, Row] = {}
    for run, settings in zip(runs, differing_settings(runs), strict=True):
        key = (*settings.values(), run.folder if run.results is None else None)
        members = rows.setdefault(key, (settings, []))[1]
        if twin := next((each for each in members if each.seed == run.seed), None):  # it would shrink the spread
            print(f"note: {run.folder} is left out, as it repeats the settings and the seed of {twin.folder}")
        else:
            members.append(run)
    for cells, members in rows.values():
        seeds = sorted((str(run.seed) for run in members), key=lambda seed: (len(seed), seed))
        cells["seeds"] = " ".join(seeds)
        if any(run.results is None for run in runs):
            step = max((points[-1][0] for points in members[0].curves.values()), default=0)
            cells["state"] = f"unfinished, at step {step}" if members[0].results is None else "finished"
    return list(rows.values())


def with_best_scores(run: Run) -> Run:
    """The run with the scores of its best evaluation in place of its last one's."""
    if run.results is None:
        return run
    best = read_json(run.folder / "best" / "score.json")
    if best is None:
        sys.exit(f"error: {run.folder} kept no best evaluation: leave it out, or --best")
    return replace(run, results=best | {"best_step": best["step"]})


def values_of(members: list[Run], name: str) -> dict[Any, float]:
    """By seed, if every run has the metric."""
    values = {run.seed: figures_in(run.results or {}).get(name, math.nan) for run in members}
    return values if all(map(math.isfinite, values.values())) else {}


def summarise(members: list[Run], name: str) -> tuple[float | None, float | None]:
    """The mean and the spread. One run has no spread."""
    values = list(values_of(members, name).values())
    return statistics.mean(values) if values else None, statistics.stdev(values) if len(values) > 1 else None


def find_baseline(rows: list[Row], name: str) -> list[Run]:
    """`name` is the folder of one of a row's runs, or else that row's number."""
    for _, members in rows:
        if Path(name).resolve() in [run.folder.resolve() for run in members]:
            return members
    if not (name.isdecimal() and 1 <= int(name) <= len(rows)):
        sys.exit(f"error: --baseline {name} is neither one of the runs nor the number of a row, from 1 to {len(rows)}")
    return rows[int(name) - 1][1]


def difference(members: list[Run], baseline: list[Run], name: str) -> tuple[float | None, float | None, float | None]:
    """That of the means, and the ends of its 95% interval: paired if the seeds are the same, and otherwise Welch's."""
    ours, theirs = values_of(members, name), values_of(baseline, name)
    if members is baseline or not (ours and theirs):
        return None, None, None
    mean = statistics.mean(ours.values()) - statistics.mean(theirs.values())
    if min(len(ours), len(theirs)) < 2:
        return mean, None, None
    from scipy.stats import ttest_ind, ttest_rel  # slow to import

    with warnings.catch_warnings(action="ignore"):  # of values that are all alike
        if ours.keys() == theirs.keys():
            test = ttest_rel(list(ours.values()), [theirs[seed] for seed in ours])
        else:
            test = ttest_ind(list(ours.values()), list(theirs.values()), equal_var=False)
        low, high = np.nan_to_num(test.confidence_interval(), nan=mean)
    return mean, float(low), float(high)


def paired_answers(members: list[Run]) -> tuple[Any, np.ndarray] | None:
    """Which images a row's runs were scored on, and how many of each group they got right on average."""
    stored = [read_json(run.folder / "answers.json") if run.results else None for run in members]
    answers = [each for each in stored if each]
    if len(answers) < len(members) or len({each["images"] for each in answers}) > 1:
        return None
    correct = np.mean([list(map(int, each["correct"])) for each in answers], 0)
    groups = answers[0]["groups"] or list(range(len(correct)))
    return (members[0].inputs.get("data", [None])[0], answers[0]["images"], tuple(groups)), np.bincount(groups, correct)


def chance_of(differences: np.ndarray) -> float:
    """How often their sum is as large with random signs. For two single runs this is McNemar's test."""
    differences = differences[differences != 0]
    generator = np.random.default_rng(0)
    sums = [differences @ generator.choice([-1, 1], len(differences)) for _ in range(FLIPS)]
    return float(np.mean(np.abs(sums) >= abs(differences.sum()) - 1e-9))


def compare_accuracies(rows: list[Row]) -> str:
    """Each row beside the best of those that were scored on the same images."""
    by_images: dict[Any, dict[int, np.ndarray]] = {}
    for number, (_, members) in enumerate(rows, 1):
        if found := paired_answers(members):
            by_images.setdefault(found[0], {})[number] = found[1]
    lines = []
    for answers in by_images.values():
        best = max(answers, key=lambda number: answers[number].sum())
        for number in sorted(answers.keys() - {best}):
            chance = chance_of(answers[best] - answers[number])
            verdict = "by no more than chance" if chance >= 0.05 else "by more than chance"
            p = f"p = {chance:.2g}" if chance else f"p < {1 / FLIPS}"
            lines.append(f"\nOn the same images, the accuracies of rows {number} and {best} differ {verdict} ({p}).\n")
    return "".join(lines)


def printable(text: str) -> str:
    return " ".join(text.encode(errors="backslashreplace").decode().split())


def decimal(value: float, digits: int, sign: bool = False) -> str:
    """With that many significant digits, and no exponent."""
    return np.format_float_positional(float(value), digits, unique=False, fractional=False, trim="-", sign=sign)


def as_markdown(rows: list[Row], figures: list[str], baseline: list[Run] | None) -> str:
    def escaped(text: str) -> str:
        return re.sub(r"[\\`*\[\]<>|~&$]|(?<!\w)_|_(?!\w)", r"\\\g<0>", printable(text)[:80])

    def cells_of(members: list[Run], name: str) -> list[str]:
        mean, spread = summarise(members, name)
        value = "" if mean is None else decimal(mean, 4) + ("" if spread is None else f" ± {decimal(spread, 2)}")
        if baseline is None:
            return [value]
        change, low, high = (
            None if each is None else decimal(each, 3, sign=True) for each in difference(members, baseline, name)
        )
        interval = f" ({low} to {high})" if low else ""
        return [value, "baseline" if members is baseline else (change or "") + interval]

    headings = [each for name in figures for each in ([name, f"{name} difference (95%)"] if baseline else [name])]
    lines = [["row", *map(escaped, [*rows[0][0], *headings])]]
    for number, (cells, members) in enumerate(rows, 1):
        results = [cell for name in figures for cell in cells_of(members, name)]
        lines.append([str(number), *map(escaped, cells.values()), *results])
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "".join(f"| {' | '.join(map(str.ljust, line, widths))} |\n" for line in lines)


def write_csv(rows: list[Row], figures: list[str], baseline: list[Run] | None, path: Path) -> None:
    def as_text(text: str) -> str:
        """A spreadsheet would run a name such as =cmd() as a formula."""
        is_number = re.fullmatch(r"-[\d.]+(e[-+]?\d+)?", text)
        return "'" + text if text.startswith(("=", "+", "-", "@", "\t", "\r")) and not is_number else text

    seeds = dict.fromkeys(run.seed for _, members in rows for run in members)
    lines = []
    for number, (cells, members) in enumerate(rows, 1):
        line: dict[str, Any] = {name: as_text(text) for name, text in cells.items()}
        for name in figures:
            line[name], line[f"{name}_std"] = summarise(members, name)
            if baseline:
                columns = f"{name}_difference", f"{name}_difference_low", f"{name}_difference_high"
                line |= dict(zip(columns, difference(members, baseline, name), strict=True))
            line |= {f"{name}_seed_{seed}": values_of(members, name).get(seed) for seed in seeds}
        lines.append(line | {"folders": as_text("; ".join(str(run.folder) for run in members)), "row": number})
    with path.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file:
        csv.writer(file).writerows([map(as_text, lines[0]), *(line.values() for line in lines)])


def curve_of(members: list[Run], name: str, against: str) -> tuple[np.ndarray, np.ndarray] | None:
    """(points,) places, and each run's values there, (runs, points). Runs may have logged at different steps."""
    curves = [np.array(run.curves[name]).T for run in members if name in run.curves]
    if len(curves) < len(members):
        return None
    steps = curves[0][0]
    steps = steps[steps >= max(curve[0, 0] for curve in curves)]
    values = np.array([np.interp(steps, *curve) for curve in curves])
    if against == "steps":
        return steps, values
    return np.mean([np.interp(steps, *np.array(run.curves["elapsed_seconds"]).T) for run in members], 0), values


def plot(rows: list[Row], names: list[str], against: str, paths: list[Path]) -> None:
    """Each row's mean over its seeds, dashed if it is unfinished, in a band of one standard deviation."""
    from matplotlib.figure import Figure

    columns = min(3, len(names))
    lines = math.ceil(len(names) / columns)
    figure = Figure(figsize=(max(7, 4 * columns), 3 * lines + 0.25 * len(rows)), layout="constrained")
    handles = {}
    for place, name in enumerate(names, 1):
        axes = figure.add_subplot(lines, columns, place, xlabel="step" if against == "steps" else "seconds")
        axes.set_title(printable(name), parse_math=False)
        axes.grid(alpha=0.3)
        for number, (_, members) in enumerate(rows):
            if (curve := curve_of(members, name, against)) is None:
                continue
            places, values = curve
            mean = values.mean(0)
            colour = f"C{number % 10}"
            line = "--" if members[0].results is None else "-"
            handles[number] = axes.plot(places, mean, line, color=colour, marker="." if len(places) < 20 else None)[0]
            if len(values) > 1:
                spread = values.std(0, ddof=1)
                axes.fill_between(places, mean - spread, mean + spread, color=colour, alpha=0.2, linewidth=0)
    labels = [
        f"{number + 1}: " + printable(", ".join(map(" ".join, rows[number][0].items())))[:110] for number in handles
    ]
    for text in figure.legend(handles.values(), labels, loc="outside lower center").get_texts():
        text.set_parse_math(False)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # a letter that the font lacks is drawn as a box
        for path in paths:
            figure.savefig(path, dpi=100)


def lock_folder(folder: Path) -> None:
    """Until this process ends. It is the lock of `tk.claim_folder`, which would take seconds to import."""
    try:
        fcntl.lockf(os.open(folder / ".run.lock", os.O_WRONLY | os.O_CREAT, 0o666), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EAGAIN) and os.access(folder, os.W_OK):
            sys.exit(f"error: another launch is writing to {folder}: stop it, or choose another --output-dir")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", nargs="+", type=Path, help="run folders, or folders of them")
    parser.add_argument("--figures", nargs="+", help="the results and curves to show; by default all")
    parser.add_argument("--baseline", help="a run or a row's number; the other rows show their differences from it")
    parser.add_argument("--best", action="store_true", help="show each run's best evaluation, and not its last")
    parser.add_argument("--against", choices=["steps", "time"], default="steps", help="the curves' horizontal axis")
    parser.add_argument(
        "--output-dir", "--output_dir", type=Path, default=Path("comparison"), help="default: comparison"
    )
    options, unknown = parser.parse_known_intermixed_args(argv)
    if unknown:
        nearest = get_close_matches(
            unknown[0], ["--figures", "--baseline", "--best", "--against", "--output-dir"], 1, cutoff=0
        )[0]
        sys.exit(f"error: unrecognized arguments: {unknown[0]}; did you mean {nearest}?")

    runs = find_runs(options.runs)
    if options.best:
        runs = list(map(with_best_scores, runs))
    untimed = [run for run in runs if run.curves and "elapsed_seconds" not in run.curves]
    if options.against == "time" and untimed:
        sys.exit(f"error: {untimed[0].folder} logged no times: leave it out, or give --against steps")
    figures = list(dict.fromkeys(name for run in runs for name in figures_in(run.results or {})))
    curves = list(dict.fromkeys(name for run in runs for name in run.curves))
    if options.figures:
        if absent := set(options.figures) - {*figures, *curves}:
            sys.exit(f"error: no run has the metric {absent.pop()}: there are {', '.join([*figures, *curves])}")
        figures = [name for name in options.figures if name in figures]
        curves = [name for name in curves if name in options.figures or name.removeprefix("val_") in options.figures]
    else:
        curves = [
            name
            for name in curves
            if name not in NOT_CURVES and not name.endswith(("_second", "_seconds", "_per_step"))
        ]

    if left_out := curves[MOST_PANELS:]:
        print(f"note: the picture has no room for {', '.join(left_out)}: choose with --figures")

    rows = group(runs)
    baseline = find_baseline(rows, options.baseline) if options.baseline else None
    table = as_markdown(rows, figures, baseline) + (BEST if options.best else compare_accuracies(rows))
    print(table)
    try:
        options.output_dir.mkdir(parents=True, exist_ok=True)
        lock_folder(options.output_dir)
        (options.output_dir / "comparison.md").write_text(table, encoding="utf-8")
        write_csv(rows, figures, baseline, options.output_dir / "comparison.csv")
        pictures = [options.output_dir / name for name in ("comparison.png", "comparison.pdf")]
        for picture in pictures:
            picture.unlink(missing_ok=True)
        if curves:
            plot(rows, curves[:MOST_PANELS], options.against, pictures)
    except OSError as error:
        sys.exit(f"error: cannot write to {options.output_dir} ({error.strerror}): give another --output-dir")
    print(f"written to {options.output_dir}")


if __name__ == "__main__":
    main()
