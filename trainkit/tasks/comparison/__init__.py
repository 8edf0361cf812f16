"""From run folders to a table and a figure."""

from trainkit.errors import exit_on_error
from trainkit.tasks.comparison.figure import plot_rows
from trainkit.tasks.comparison.jobs import find_jobs
from trainkit.tasks.comparison.later_scores import join_scores
from trainkit.tasks.comparison.names import choose_metrics, directions
from trainkit.tasks.comparison.rows import find_baseline, group_rows, name_rows
from trainkit.tasks.comparison.statistics import compare_accuracies
from trainkit.tasks.comparison.tables import as_csv, as_latex, as_markdown, listing

__all__ = ["as_csv", "as_latex", "as_markdown", "choose_metrics", "compare_accuracies", "directions", "find_baseline"]
__all__ += ["exit_on_error", "find_jobs", "group_rows", "join_scores", "listing", "name_rows", "plot_rows"]
