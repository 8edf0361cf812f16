"""The comparison as Markdown, LaTeX and CSV. Users' text stays text in each."""

import math
import re
from collections.abc import Callable

import numpy as np
import pandas as pd

from trainkit.store.files import as_cell, as_line
from trainkit.tasks.comparison.jobs import Job
from trainkit.tasks.comparison.rows import Row
from trainkit.tasks.comparison.statistics import Difference, Summary, difference, summarise

LATEX = {character: "\\" + character for character in "&%$#_{}"}
LATEX |= {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "`": r"\textasciigrave{}"}
LATEX |= {"[": "{[}", "*": "{*}"}  # at the start of a line, these would be arguments of the \\ before it
ARROWS = {1: r" $\uparrow$", -1: r" $\downarrow$"}


def _markdown_text(text: str) -> str:
    return re.sub(r"[\\`*\[\]<>|~&$]|(?<!\w)_|_(?!\w)", r"\\\g<0>", as_line(text))


def _latex_text(text: str) -> str:
    return re.sub("-(?=-)", "-{}", as_line(text).translate(str.maketrans(LATEX)))  # two would join to a dash


def _csv_text(text: str) -> str:
    is_negative_number = re.fullmatch(r"-[\d.]+(e[-+]?\d+)?", text)
    return text if is_negative_number else as_cell(text)


def _descriptions(rows: list[Row]) -> pd.DataFrame:
    table = pd.DataFrame([row.settings for row in rows], index=range(len(rows)))
    if any(row.label for row in rows):
        table.insert(0, "label", [row.label for row in rows], allow_duplicates=True)
    table["seeds"] = [row.seeds for row in rows]
    if any(row.runs[0].results is None for row in rows):
        table["state"] = [row.runs[0].state for row in rows]
    return table


def _folders(rows: list[Row]) -> list[str]:
    return ["; ".join(str(run.folder) for run in row.runs) for row in rows]


def _decimals(summaries: list[Summary]) -> int:
    """For a whole column: two significant digits of its usual spread, or without any, four of its largest mean."""
    means = [abs(mean) for mean, _ in summaries if math.isfinite(mean)]
    spreads = [spread for _, spread in summaries if spread > 0]
    if not spreads and all(float(mean).is_integer() for mean in means):
        return 0
    if spreads:
        return max(0, min(1 - math.floor(math.log10(np.median(spreads))), 5 - math.floor(math.log10(max(means) or 1))))
    return max(0, 3 - math.floor(math.log10(max(means))))


def _summary_text(summary: Summary, decimals: int, plus_minus: str) -> str:
    return plus_minus.join(f"{value:z.{decimals}f}" for value in summary if not math.isnan(value))


def _difference_text(change: Difference, decimals: int) -> str:
    mean, low, high = (f"{value:+z.{decimals}f}" for value in change)
    if math.isnan(change.mean):
        return ""
    return mean if math.isnan(change.low) else f"{mean} ({low} to {high})"


def _results(
    rows: list[Row],
    metrics: list[str],
    baseline: Row | None,
    heading: Callable[[str], str],
    cells: Callable[[str, list[Summary], int], list[str]],
) -> pd.DataFrame:
    """`cells` spells a metric's column from its name, its summaries and its decimals."""
    columns = {}
    for metric in metrics:
        summaries = [summarise(row, metric) for row in rows]
        decimals = _decimals(summaries)
        columns[heading(metric)] = cells(metric, summaries, decimals)
        if baseline:
            changes = [_difference_text(difference(row, baseline, metric), decimals) for row in rows]
            changes[[row is baseline for row in rows].index(True)] = "baseline"
            columns[heading(f"{metric} difference (95%)")] = changes
    return pd.DataFrame(columns, index=range(len(rows)))


def _as_markdown(table: pd.DataFrame) -> str:
    return table.to_markdown(index=False, disable_numparse=True, tablefmt="github")


def as_markdown(rows: list[Row], metrics: list[str], baseline: Row | None, notes: list[str]) -> str:
    def cells(_: str, summaries: list[Summary], decimals: int) -> list[str]:
        return [_summary_text(summary, decimals, " ± ") for summary in summaries]

    descriptions = _descriptions(rows).map(lambda text: _markdown_text(text[:80])).rename(columns=_markdown_text)
    numbers = pd.Series(range(1, len(rows) + 1), name="row").astype(str)
    folders = pd.Series(_folders(rows), name="folders").map(_markdown_text)
    table = pd.concat(
        [numbers, descriptions, _results(rows, metrics, baseline, _markdown_text, cells), folders], axis=1
    )
    return "\n\n".join([_as_markdown(table), *map(_markdown_text, notes)]) + "\n"


def as_latex(rows: list[Row], metrics: list[str], baseline: Row | None, directions: dict[str, int]) -> str:
    """A tabular for the package booktabs. Means that are the best of their column, as printed, are in bold."""

    def heading(name: str) -> str:
        return _latex_text(name) + ARROWS.get(directions.get(name, 0), "")

    def cells(metric: str, summaries: list[Summary], decimals: int) -> list[str]:
        merits = pd.Series([float(f"{mean:.{decimals}f}") for mean, _ in summaries]) * directions.get(metric, np.nan)
        is_best = (merits == merits.max()) & (merits.count() > 1)
        texts = [_summary_text(summary, decimals, r" $\pm$ ") for summary in summaries]
        return [rf"\textbf{{{text}}}" if best else text for text, best in zip(texts, is_best, strict=True)]

    descriptions = _descriptions(rows)
    if any(row.label for row in rows):  # they stand in for the options
        descriptions = descriptions.iloc[:, [0]].set_axis([""], axis=1).join(descriptions.filter(["state"]))
    descriptions = descriptions.map(_latex_text).rename(columns=_latex_text)
    results = _results(rows, metrics, baseline, heading, cells).replace(
        r"(?<![\w{}])-(?=\d)|(?<={)-", "$-$", regex=True
    )
    alignment = "l" * descriptions.shape[1] + "r" * results.shape[1]
    table = pd.concat([descriptions, results], axis=1)
    return "% Needs \\usepackage{booktabs}.\n" + table.to_latex(index=False, escape=False, column_format=alignment)


def as_csv(rows: list[Row], metrics: list[str], baseline: Row | None) -> str:
    """With every digit, and each run's own value."""
    lines = []
    for row in rows:
        line: dict[str, float] = {}
        for metric in metrics:
            line[metric], line[f"{metric}_std"] = summarise(row, metric)
            if baseline:
                endings = "_difference", "_difference_low", "_difference_high"
                line |= {
                    metric + end: value for end, value in zip(endings, difference(row, baseline, metric), strict=True)
                }
            seeds = [run.seed for run in row.runs]
            for place, value in enumerate(row.values(metric)):
                repeats = seeds[:place].count(seeds[place])  # under --group-by
                line[f"{metric}_seed_{seeds[place]}" + f"_{repeats + 1}" * bool(repeats)] = value
        lines.append(line)
    places = pd.DataFrame({"folders": map(_csv_text, _folders(rows)), "row": range(1, len(rows) + 1)})
    table = pd.concat([_descriptions(rows).map(_csv_text), pd.DataFrame(lines), places], axis=1)
    return table.rename(columns=_csv_text).to_csv(index=False)


def listing(jobs: list[Job]) -> str:
    """As plain text, so that a folder or a command can be pasted."""
    lines = [dict(folder=str(job.folder), date=job.date, state=job.state, typed=job.typed) for job in jobs]
    return pd.DataFrame(lines).map(as_line).to_markdown(index=False, disable_numparse=True, tablefmt="plain")
