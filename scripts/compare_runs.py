#!/usr/bin/env python
"""Compare runs: a table of their results as a mean and a spread over seeds, and a figure of their curves.

    python scripts/compare_runs.py runs
    python scripts/compare_runs.py runs --list
    python scripts/compare_runs.py runs --group-by lr --labels slow fast --figures val_loss fd --output-dir paper
    python scripts/compare_runs.py runs/* --baseline runs/a --best --against time

It prints the table, and writes comparison.md, .tex, .csv, .png and .pdf. By default, runs share a row only if they are
known to differ in nothing but --seed. A spread, like a curve's band, is their sample standard deviation. Later scores
of a run's model, such as those of its samples, are columns of its row. docs/comparing.md has the rules.
"""

import argparse
import sys
from difflib import get_close_matches
from pathlib import Path

import trainkit as tk
from trainkit.tasks.comparison import (
    as_csv,
    as_latex,
    as_markdown,
    choose_metrics,
    compare_accuracies,
    directions,
    exit_on_error,
    find_baseline,
    find_jobs,
    group_rows,
    join_scores,
    listing,
    name_rows,
    plot_rows,
)

BEST = "Each run's best evaluation was chosen on the images that it is scored on, so these results are optimistic."


def read_options(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("runs", nargs="+", type=Path, help="run folders, or folders of them")
    add("--list", action="store_true", help="print each run's folder, date, state and command, and nothing else")
    add("--figures", nargs="+", default=[], metavar="METRIC", help="the results and curves to show; by default all")
    add("--group-by", "--group_by", nargs="+", default=[], metavar="OPTION", help="make rows of these options alone")
    add("--labels", nargs="+", default=[], metavar="NAME", help="a name for each row, in their order")
    add("--baseline", help="a run, a label or a row's number; the other rows show their differences from it")
    add("--best", action="store_true", help="show each run's best evaluation, and not its last")
    add("--against", choices=["steps", "time"], default="steps", help="the curves' horizontal axis")
    add("--higher-is-better", nargs="+", default=[], metavar="METRIC", help="of your own, for LaTeX's bold")
    add("--lower-is-better", nargs="+", default=[], metavar="METRIC", help="the same for losses and errors")
    add("--output-dir", "--output_dir", type=Path, default=Path("comparison"), help="default: comparison")
    options, unknown = parser.parse_known_intermixed_args(argv)
    if unknown:
        nearest = get_close_matches(unknown[0], [tk.flag(name) for name in vars(options)], n=1, cutoff=0)[0]
        raise tk.UserError(f"unrecognized arguments: {unknown[0]}; did you mean {nearest}?")
    return options


def main(argv: list[str] | None = None) -> None:
    # The runs, with their later scores
    sys.excepthook = exit_on_error
    options = read_options(argv)
    jobs = find_jobs(options.runs)
    if options.list:
        tk.say(listing(jobs))
        return
    runs, on_scores = join_scores(jobs, options.best)

    # The rows and the columns
    rows, on_rows = group_rows(runs, options.group_by)
    rows = name_rows(rows, options.labels)
    baseline = find_baseline(rows, options.baseline) if options.baseline else None
    scores = (name for run in runs for name in run.metrics)
    logged = (name for run in runs for name in run.curves)
    metrics, curves = choose_metrics(options.figures, scores, logged)
    best_is = directions(metrics, options.higher_is_better, options.lower_is_better)

    # The tables
    on_chance = [BEST] if options.best else compare_accuracies(rows)
    tables = {
        "comparison.md": as_markdown(rows, metrics, baseline, on_rows + on_scores + on_chance),
        "comparison.tex": as_latex(rows, metrics, baseline, best_is),
        "comparison.csv": as_csv(rows, metrics, baseline),
    }
    tk.say(tables["comparison.md"])
    folder = tk.claim_folder(options.output_dir, ())
    for name, text in tables.items():
        with tk.replacing(folder / name) as draft:
            draft.write_text(text, encoding="utf-8", errors="backslashreplace")

    # The figure
    pictures = [folder / "comparison.png", folder / "comparison.pdf"]
    for picture in pictures:
        picture.unlink(missing_ok=True)
    if curves:
        plot_rows(rows, curves, options.against, pictures)
    tk.say(f"written to {folder}")


if __name__ == "__main__":
    main()
