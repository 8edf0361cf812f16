"""Whether rows differ by more than chance: that of their seeds, and that of the images that they were scored on."""

from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from trainkit.store.files import digest, read_json
from trainkit.tasks.comparison.rows import Row

FLIPS = 10_000  # of the paired test on images


class Summary(NamedTuple):
    mean: float = np.nan
    spread: float = np.nan  # the sample standard deviation, which one run lacks


class Difference(NamedTuple):
    mean: float = np.nan
    low: float = np.nan  # the ends of its 95% interval
    high: float = np.nan


def summarise(row: Row, metric: str) -> Summary:
    values = np.array(row.values(metric))
    if len(values) < 2:
        return Summary(*values)
    return Summary(values.mean(), values.std(ddof=1))


def difference(row: Row, baseline: Row, metric: str) -> Difference:
    """Student's paired interval if both rows have the same seeds, once each, and otherwise Welch's."""
    from scipy.special import stdtrit  # slow to import

    ours, theirs = np.array(row.values(metric)), np.array(baseline.values(metric))
    if row is baseline or not (len(ours) and len(theirs)):
        return Difference()
    mean = ours.mean() - theirs.mean()
    if min(len(ours), len(theirs)) < 2:
        return Difference(mean)

    our_seeds, their_seeds = ([run.seed for run in each.runs] for each in (row, baseline))
    samples = [ours, theirs]
    if row.seeds == baseline.seeds and len(set(our_seeds)) == len(ours):
        samples = [ours - theirs[[their_seeds.index(seed) for seed in our_seeds]]]
    counts = np.array([len(sample) for sample in samples])
    variances = np.array([sample.var(ddof=1) for sample in samples]) / counts  # of their means
    if not variances.any():
        return Difference(mean, mean, mean)
    freedom = variances.sum() ** 2 / (variances**2 / (counts - 1)).sum()  # for one sample, its count less 1
    half = stdtrit(freedom, 0.975) * variances.sum() ** 0.5
    return Difference(mean, mean - half, mean + half)


def _answers_of(row: Row) -> tuple[Any, np.ndarray] | None:
    """Which images a row's runs were scored on, and how many of each group they got right on average."""
    files = [run.folder / "answers.json" for run in row.runs if run.results]
    answers = [read_json(file) for file in files if file.exists()]
    if len(answers) < len(row.runs) or len({each["images"] for each in answers}) > 1:
        return None
    correct = np.mean([np.frombuffer(each["correct"].encode(), np.uint8) == ord("1") for each in answers], 0)
    groups = answers[0]["groups"]
    images = row.runs[0].inputs.get("data", [None])[0], answers[0]["images"], digest(groups)
    return images, np.bincount(groups, correct) if groups else correct


def _chance_of(differences: np.ndarray) -> float:
    """How often their sum is as large with random signs. For two single runs this is McNemar's test."""
    sizes, counts = np.unique(np.abs(differences[differences != 0]).round(9), return_counts=True)
    positive = np.random.default_rng(0).binomial(counts, 0.5, (FLIPS, len(counts)))  # how many of each size
    sums = (2 * positive - counts) @ sizes
    return float(np.mean(np.abs(sums) >= abs(differences.sum()) - 1e-4))


def compare_accuracies(rows: list[Row]) -> list[str]:
    """A sentence on each row, beside the best of those that were scored on the same images."""
    by_images: dict[Any, dict[int, np.ndarray]] = defaultdict(dict)
    for number, row in enumerate(rows, 1):
        if found := _answers_of(row):
            images, correct = found
            by_images[images][number] = correct

    sentences = []
    for answers in by_images.values():
        best = max(answers, key=lambda number: answers[number].sum())
        for number in sorted(answers.keys() - {best}):
            chance = _chance_of(answers[best] - answers[number])
            verdict = "by no more than chance" if chance >= 0.05 else "by more than chance"
            p = f"p = {chance:.2g}" if chance else f"p < {1 / FLIPS}"
            sentences.append(f"On the same images, the accuracies of rows {number} and {best} differ {verdict} ({p}).")
    return sentences
