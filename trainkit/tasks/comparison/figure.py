"""The rows' curves, at the size at which a paper prints them."""

import math
import textwrap
import warnings
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from trainkit.errors import UserError, say
from trainkit.store.files import as_line, replacing
from trainkit.tasks.comparison.jobs import Job
from trainkit.tasks.comparison.rows import Row

COLUMN_INCHES = 3.25  # of a page with two columns
PANEL_INCHES = 1.7
LEGEND_LINE_INCHES = 0.15
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9", "#000000")  # Okabe and Ito's
STYLES = list(product(("-", "-.", ":"), COLOURS))
MOST_PANELS = 8
MOST_POINTS = 2000
SETTINGS: Any = {"font.size": 8, "legend.fontsize": 7, "lines.linewidth": 1.2, "text.parse_math": False}
SETTINGS["pdf.fonttype"] = 42  # TrueType, as conferences refuse the default Type 3


def curve_of(runs: list[Job], metric: str, against: str) -> tuple[np.ndarray, np.ndarray] | None:
    """(points,) places, and each run's values there, (runs, points). Runs may have logged at different steps."""
    if any(metric not in run.curves for run in runs):
        return None
    curves = [run.curves[metric].dropna() for run in runs]
    steps = curves[0].loc[max(curve.index[0] for curve in curves) : min(curve.index[-1] for curve in curves)].index
    if steps.empty:
        return None
    steps = steps[:: -math.ceil(len(steps) / MOST_POINTS)][::-1]  # thinned from the end, which keeps the last point

    def at_steps(curve: pd.Series) -> np.ndarray:
        return np.interp(steps, curve.index, curve)

    values = np.array([at_steps(curve) for curve in curves])
    if against == "steps":
        return steps.to_numpy(), values
    if untimed := [run for run in runs if "elapsed_seconds" not in run.curves]:
        raise UserError(f"{untimed[0].folder} logged no times: leave it out, or give --against steps")
    return np.mean([at_steps(run.curves["elapsed_seconds"].dropna()) for run in runs], 0), values


def _draw_panel(axes: Any, rows: list[Row], metric: str, against: str) -> dict[int, Any]:
    """Each row's mean, dashed if it is unfinished, in a band of one standard deviation. Returns the rows' lines."""
    axes.set(xlabel="step" if against == "steps" else "seconds", ylabel=as_line(metric))
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    lines = {}
    for place, (row, (dashes, colour)) in enumerate(zip(rows, STYLES, strict=False)):
        if (curve := curve_of(row.runs, metric, against)) is None:
            continue
        places, values = curve
        mean = values.mean(0)
        dashes = "--" if row.runs[0].results is None else dashes
        marker = "." if len(places) < 20 else None
        lines[place] = axes.plot(places, mean, linestyle=dashes, color=colour, marker=marker)[0]
        if len(values) > 1:
            spread = values.std(0, ddof=1)
            axes.fill_between(places, mean - spread, mean + spread, color=colour, alpha=0.2, linewidth=0)
    return lines


def _legend_text(row: Row, number: int, width: int) -> str:
    settings = ", ".join(map(" ".join, row.settings.items())) or f"seeds {row.seeds}"
    return textwrap.fill(as_line(row.label or f"{number}: {settings}"), width, max_lines=2)


def plot_rows(rows: list[Row], metrics: list[str], against: str, paths: list[Path]) -> None:
    """A panel for each metric. Up to three fill one column of a page, and more fill both."""
    from matplotlib import rc_context  # slow to import
    from matplotlib.figure import Figure

    if left_out := metrics[MOST_PANELS:]:
        say(f"note: the figure has no room for {', '.join(left_out)}: choose with --figures")
    if len(rows) > len(STYLES):
        say(f"note: the figure can tell {len(STYLES)} rows apart, and shows the first: give fewer, or --group-by")
    metrics = metrics[:MOST_PANELS]
    columns = 1 if len(metrics) <= 3 else 2
    panels_down = math.ceil(len(metrics) / columns)
    labels = [_legend_text(row, number, 50 * columns) for number, row in enumerate(rows[: len(STYLES)], 1)]
    legend_columns = max(1, min(len(labels), 50 * columns // (8 + max(map(len, labels)))))
    legend_lines = math.ceil(sum(1 + label.count("\n") for label in labels) / legend_columns)
    size = COLUMN_INCHES * columns, PANEL_INCHES * panels_down + LEGEND_LINE_INCHES * (1 + legend_lines)

    with rc_context(SETTINGS), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # a letter that the font lacks is drawn as a box
        figure = Figure(figsize=size, layout="constrained")
        lines: dict[int, Any] = {}
        for place, metric in enumerate(metrics, 1):
            lines |= _draw_panel(figure.add_subplot(panels_down, columns, place), rows, metric, against)
        handles = [lines[place] for place in sorted(lines)]
        # Matplotlib would leave out a label that begins with an underscore.
        legend = figure.legend(
            handles, ["?"] * len(lines), loc="outside lower center", ncols=legend_columns, frameon=False
        )
        for place, text in zip(sorted(lines), legend.get_texts(), strict=True):
            text.set_text(labels[place])
        for path in paths:
            with replacing(path) as draft:
                figure.savefig(draft, dpi=200)
