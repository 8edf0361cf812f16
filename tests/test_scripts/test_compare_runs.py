"""compare_runs.py, on folders that are written by hand and on real runs."""

import csv
import json
import os
import re
import shutil
import statistics
import subprocess
from types import SimpleNamespace

import pandas as pd
import pytest
from launching import ROOT, edited, launch, refusal, results
from PIL import Image
from scipy.stats import binomtest
from stored_runs import RELEASES

from trainkit.tasks.comparison.figure import curve_of
from trainkit.tasks.comparison.names import directions

SCRIPT = ROOT / "scripts" / "compare_runs.py"


def fake_run(folder, accuracy, identity="abc", **options):
    folder.mkdir(parents=True)
    options = {"data": "photos", "output_dir": str(folder), "log_every": len(folder.name), **options}
    stored = {"format_version": 1, "script": "train_cifar", "options": options, "data_fingerprint": identity}
    (folder / "run.json").write_text(json.dumps(stored))
    (folder / "metrics.jsonl").write_text('{"step": 1, "loss": 2.0}\n{"step": 2, "loss": 1.0}\n{"step": 3, "lo')
    if accuracy:
        (folder / "results.json").write_text(json.dumps({"accuracy": accuracy, "steps": 2, "by_class": [1]}))


def compared(cwd, *words):
    printed = launch(SCRIPT, *words, cwd=cwd, plots=True)
    with (cwd / "comparison" / "comparison.csv").open() as file:
        return printed, list(csv.DictReader(file))


def cells_of(printed):
    return [[cell.strip() for cell in line.split(" | ")] for line in re.findall(r"^\| (.*) \|$", printed, re.MULTILINE)]


def test_three_seeds_at_two_rates_are_two_rows(tmp_path):
    for rate, accuracies in {0.1: (0.7, 0.8, 0.9), 0.01: (0.5, 0.5, 0.8)}.items():
        for seed, accuracy in enumerate(accuracies):
            fake_run(tmp_path / "runs" / f"{rate}-{seed}", accuracy, base_lr=rate, seed=seed, data=f"copy-{seed}")
    printed, rows = compared(tmp_path, "runs")
    assert [list(row)[:4] for row in rows] == [["base_lr", "seeds", "accuracy", "accuracy_std"]] * 2
    figures = {row["base_lr"]: (float(row["accuracy"]), float(row["accuracy_std"])) for row in rows}
    assert figures["0.1"] == pytest.approx((0.8, 0.1))
    assert figures["0.01"] == pytest.approx((0.6, ((0.01 + 0.01 + 0.04) / 2) ** 0.5))
    assert ["2", "0.1", "0 1 2", "0.80 ± 0.10", "runs/0.1-0; runs/0.1-1; runs/0.1-2"] in cells_of(printed)
    assert (tmp_path / "comparison" / "comparison.md").read_text() in printed
    assert Image.open(tmp_path / "comparison" / "comparison.png").width > 500


def test_unfinished_runs_other_data_and_odd_names_stay_apart(tmp_path):
    fake_run(tmp_path / "a", 0.5, seed=0, note="=cmd|x", ini=-1.0)
    fake_run(tmp_path / "b", None, seed=1, note="=cmd|x", ini=-1.0)
    fake_run(tmp_path / "c", 0.9, "other contents", seed=2, note="=cmd|x", ini=-1.0)
    fake_run(tmp_path / "d", 0.7, seed=0, note="$\\bad{<b>", ini=2.0)
    printed, rows = compared(tmp_path, *"abcda")
    assert [row["accuracy"] for row in rows] == ["0.5", "", "0.9", "0.7"]
    assert (rows[1]["state"], rows[0]["note"], rows[0]["ini"]) == ("unfinished, at step 2", "'=cmd|x", "-1")
    assert rows[0]["data"] != rows[2]["data"] and r"=cmd\|x" in printed and r"\<b\>" in printed


def test_a_row_differs_from_the_baseline_by_a_paired_or_an_unpaired_interval(tmp_path):
    scores = {"a": {0: 1000, 1: 1300, 2: 1600}, "b": {0: 1100, 1: 1500, 2: 1900}, "c": {3: 1000, 4: 1300, 5: 1600}}
    for name, seeds in scores.items():
        for seed, value in seeds.items():
            fake_run(tmp_path / "runs" / f"{name}{seed}", value, name=name, seed=seed)
    printed, (_, paired, unpaired) = compared(tmp_path, "runs", "--baseline", "runs/a1")
    ends = ("accuracy_difference_low", "accuracy_difference_high")
    half = 4.3027 * 100 / 3**0.5  # Student's t for 2 degrees of freedom, and below for 4
    assert [float(paired[end]) for end in ends] == pytest.approx([200 - half, 200 + half], abs=0.01)
    half = 2.7764 * 300 * (2 / 3) ** 0.5
    assert [float(unpaired[end]) for end in ends] == pytest.approx([-half, half], abs=0.1)
    assert "1300 ± 300" in printed and "+200 (-48 to +448)" in printed and paired["accuracy_seed_1"] == "1500.0"
    assert (tmp_path / "comparison" / "comparison.pdf").read_bytes().startswith(b"%PDF")


def test_a_curve_is_averaged_over_runs_that_logged_at_different_steps():
    curves = [
        pd.DataFrame({"loss": [4.0, 2.0], "elapsed_seconds": [10, 20]}, index=[2, 4]),
        pd.DataFrame({"loss": [9.0, 3.0], "elapsed_seconds": [10, 40]}, index=[1, 4]),
    ]
    places, values = curve_of([SimpleNamespace(curves=each) for each in curves], "loss", "time")
    assert (places.tolist(), values.tolist()) == ([15, 30], [[4, 2], [7, 3]])


def test_the_best_evaluation_can_replace_the_last(tmp_path):
    fake_run(tmp_path / "a", 0.5, seed=0)
    (tmp_path / "a" / "best").mkdir()
    (tmp_path / "a" / "best" / "score.json").write_text('{"step": 1, "accuracy": 0.75}')
    printed, (row,) = compared(tmp_path, "a", "--best")
    assert (row["accuracy"], row["best_step"]) == ("0.75", "1") and "optimistic" in printed


def add_to_run(folder, **entries):
    (folder / "run.json").write_text(json.dumps(results(folder, "run.json") | entries))


@pytest.mark.long
@pytest.mark.parametrize(
    ("column", "options", "entries"),
    [
        ("dropout", {"dropout": 0.1}, {}),
        ("data", {}, {"data_fingerprint": "other pixels"}),
        ("init_from", {}, {"sources": {"init_from": "trained further"}}),
        ("init_from", {}, {"sources": {}}),
        ("code", {}, {"script_copy": "code/train_cifar-edited.py"}),
        ("history", {}, {"history": [{"from_step": 0, "total_steps": 1}, {"from_step": 1, "total_steps": 2}]}),
    ],
)
def test_runs_that_may_differ_in_more_than_the_seed_stay_apart(tmp_path, column, options, entries):
    for seed in range(3):
        fake_run(tmp_path / "runs" / str(seed), 0.5, seed=seed, init_from="start", **options if seed == 2 else {})
        add_to_run(tmp_path / "runs" / str(seed), data_fingerprint="same", sources={"init_from": "same"})
    add_to_run(tmp_path / "runs" / "2", **entries)
    _, rows = compared(tmp_path, "runs")
    assert [list(row)[:2] for row in rows] == [[column, "seeds"]] * 2
    assert [row["seeds"] for row in rows] == ["0 1", "2"]


@pytest.fixture(scope="module")
def seeds(tmp_path_factory):
    """Real runs, of which the third was extended to the length of the others. Each has been scored again."""
    root = tmp_path_factory.mktemp("seeds")
    for seed, steps in [(1, 2), (2, 2), (3, 1), (3, 2)]:
        launch("train_cifar.py", "--smoke", "--max-steps", steps, "--seed", seed, "--output-dir", root / str(seed))
    for seed in (1, 2):
        launch("train_cifar.py", "--smoke", "--eval-only", "--output-dir", root / str(seed))
    return root


@pytest.mark.long
def test_an_extended_run_is_no_seed_of_a_fresh_one(seeds, tmp_path):
    _, rows = compared(tmp_path, seeds)
    assert [(row["seeds"], row["history"]) for row in rows] == [("1 2", ""), ("3", "at step 1: total_steps 1 to 2")]
    assert float(rows[0]["val_loss"]) == pytest.approx(sum(results(seeds / name)["loss"] for name in "12") / 2)


def test_a_loss_has_one_name_for_each_split(seeds, tmp_path):
    _, (row,) = compared(tmp_path, seeds / "1", "--figures", "train_loss", "val_loss")
    last_line = json.loads((seeds / "1" / "metrics.jsonl").read_text().splitlines()[-1])
    assert float(row["train_loss"]) == last_line["loss"] != float(row["val_loss"]) == results(seeds / "1")["loss"]
    assert "loss" not in row
    assert "There are: val_" in refusal(SCRIPT, seeds, "--figures", "vall_loss", cwd=tmp_path)


def test_evaluations_alone_lead_to_the_row_of_their_runs(seeds, tmp_path):
    scores = sorted(seeds.glob("*/evaluations/*"))
    _, (row,) = compared(tmp_path, *scores)
    assert row["seeds"] == "1 2"
    assert float(row["val_loss (train_cifar)"]) == pytest.approx(
        statistics.mean(results(each)["loss"] for each in scores)
    )


@pytest.mark.long
def test_a_score_follows_the_weights_and_keeps_its_settings_apart(seeds, tmp_path):
    for name in "12":
        shutil.copytree(seeds / name, tmp_path / name)
    shutil.copytree(tmp_path / "1" / "model", tmp_path / "copy")
    for model, name in (("copy", "a"), ("2", "b")):
        flags = "--smoke", "--eval-only", "--tta", "--init-from", model, "--output-dir", f"scores/{name}"
        launch("train_cifar.py", *flags, cwd=tmp_path)
    _, (row,) = compared(tmp_path, "1", "2", "scores")
    assert float(row["val_loss (train_cifar, tta True)_seed_1"]) == results(tmp_path / "scores" / "a")["loss"]
    assert float(row["val_loss (train_cifar, tta False)"]) == pytest.approx(float(row["val_loss"]))

    shutil.rmtree(tmp_path / "2" / "evaluations")  # which lead to the run that this is a copy of
    shutil.copytree(tmp_path / "scores" / "b", tmp_path / "2" / "evaluations" / "b")
    launch("train_cifar.py", "--smoke", "--max-steps", 3, "--output-dir", tmp_path / "2")
    printed, (extended, alone) = compared(tmp_path, "2", "scores/b")
    assert "not known to be of the run's model" in printed and alone["folders"] == "scores/b"
    assert [name for name in extended if "train_cifar" in name] == []


@pytest.mark.long
def test_scores_of_two_guidances_are_two_columns(tmp_path):
    for seed in "01":
        launch(
            "train_var.py", "--smoke", "--max-steps", 1, "--seed", seed, "--output-dir", f"runs/{seed}", cwd=tmp_path
        )
        sampling = "--model", f"runs/{seed}", "--samples", 8, "--cfg", 0, 3, "--seed", seed
        launch("sample_var.py", *sampling, "--output-dir", f"samples/{seed}", cwd=tmp_path)
        for cfg in "03":
            scoring = "--samples", f"samples/{seed}/cfg-{cfg}", "--reference-images", 16
            launch("score_samples.py", "--smoke", *scoring, "--output-dir", f"scores/{seed}-{cfg}", cwd=tmp_path)
    printed, (row,) = compared(
        tmp_path, "runs", "samples", "scores", "--figures", "fd", "vL_tail", "--group-by", "depth"
    )
    assert "vae" in printed  # each seed has made its own tokenizer
    for cfg in "03":
        values = [results(tmp_path / "scores" / f"{seed}-{cfg}")["fd"] for seed in "01"]
        assert float(row[f"fd (cfg {cfg})"]) == pytest.approx(statistics.mean(values))
    assert float(row["val_vL_tail_seed_0"]) == results(tmp_path / "runs" / "0")["vL_tail"]


def test_samples_from_before_a_runs_last_launch_are_not_its_models(seeds, tmp_path):
    from trainkit import LaunchOptions
    from trainkit.run.links import link_through_samples

    samples = shutil.copytree(seeds / "1", tmp_path / "run") / "samples.npy"
    samples.touch()
    assert link_through_samples(str(samples), LaunchOptions())["run"] == str(tmp_path / "run")
    os.utime(samples, (0, 0))
    assert link_through_samples(str(samples), LaunchOptions()) is None


def test_runs_of_all_releases_are_compared(stored, tmp_path):
    runs = [shutil.move(stored(commit, "cifar"), tmp_path / commit) for commit in RELEASES]
    _, rows = compared(tmp_path, *runs, "--figures", "train_loss")
    assert len(rows) == 4 and {row["state"] for row in rows} == {"unfinished, at step 2"}
    assert launch(SCRIPT, *runs, "--list", cwd=tmp_path).count("unfinished, at step 2") == 4


def test_the_user_chooses_and_names_the_rows(tmp_path):
    for lr, width, seed in [(0.01, 8, 0), (0.01, 16, 0), (0.01, 16, 1), (0.002, 8, 0)]:
        fake_run(tmp_path / "runs" / f"{width}-{lr}-{seed}", lr * width + seed, base_lr=lr, width=width, seed=seed)
    printed, (slow, fast) = compared(tmp_path, "runs", "--group-by", "base-lr", "--labels", "slow", "fast")
    assert (slow["label"], slow["base_lr"], fast["seeds"]) == ("slow", "0.002", "0 0 1")
    assert float(fast["accuracy"]) == pytest.approx((0.08 + 0.16 + 1.16) / 3)
    assert "The runs of row 2 also differ in width (16, 8)." in printed
    assert "These differ: base_lr, width" in refusal(SCRIPT, "runs", "--group-by", "lr", cwd=tmp_path)
    assert "these are the 3 rows" in refusal(SCRIPT, "runs", "--labels", "one", cwd=tmp_path)


def test_the_list_has_what_was_typed(seeds, tmp_path):
    printed = launch(SCRIPT, seeds / "1", "--list", cwd=tmp_path)
    assert re.search(
        rf"{seeds}/1 +\d{{4}}-\d\d-\d\d \d\d:\d\d +finished +train_cifar.py --smoke --max-steps 2 ", printed
    )
    assert "train_cifar.py --smoke --eval-only" in printed and not (tmp_path / "comparison").exists()


LABELS = ["[a]_b 5% & c", "*x^2 ~ {y} \\z $1 #<2>|--"]


@pytest.fixture
def paper(tmp_path):
    for name, accuracies in {"a": (0.91234, 0.91834), "b": (0.5, 0.504)}.items():
        for seed, accuracy in enumerate(accuracies):
            fake_run(tmp_path / "runs" / f"{name}{seed}", accuracy, name=name, seed=seed)
    compared(tmp_path, "runs", "--labels", *LABELS)
    return tmp_path / "comparison"


def test_the_latex_has_the_best_in_bold_with_the_digits_of_its_spread(paper):
    lines = (paper / "comparison.tex").read_text().splitlines()
    assert r"{[}a]\_b 5\% \& c & \textbf{0.9153 $\pm$ 0.0042} \\" in lines
    assert lines[-3].endswith(r"& 0.5020 $\pm$ 0.0028 \\")


def test_the_figure_has_a_columns_width_in_truetype(paper):
    pdf = (paper / "comparison.pdf").read_bytes()
    assert b"/MediaBox [ 0 0 234 " in pdf and b"/FontFile2" in pdf and b"/Type3" not in pdf


@pytest.mark.skipif(not (shutil.which("pdflatex") and shutil.which("pdftotext")), reason="it needs LaTeX and poppler")
def test_the_latex_compiles_to_the_labels(paper):
    page = r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{comparison.tex}\end{document}"
    (paper / "page.tex").write_text(page)
    subprocess.run(["pdflatex", "-halt-on-error", "page.tex"], cwd=paper, check=True, capture_output=True)
    text = subprocess.run(["pdftotext", "-layout", "page.pdf", "-"], cwd=paper, text=True, capture_output=True).stdout
    assert re.search(r"\[a\].b 5% & c +0.9153", text) and "\\z $1 #<2>|--" in text


def test_only_a_known_or_a_stated_direction_has_a_best_value():
    columns = ["val_loss", "fd (cfg 2)", "real_fd", "acc/test", "val_code_usage", "val_mine", "precision_loss"]
    assert directions(columns, ["mine"], []) == {"val_loss": -1, "fd (cfg 2)": -1, "acc/test": 1, "val_mine": 1}


SWEEP = """
import trainkit as tk
import mine, unrelated

def main():
    {}
    mine.main(["--smoke", "--max-steps", "2", "--seed", "{}", "--output-dir", "runs/{}", *{}])

main()
"""


@pytest.mark.long
def test_a_sweeps_runs_are_those_of_the_script_whose_main_ran(tmp_path):
    script = edited("template.py", tmp_path / "mine.py")
    (tmp_path / "unrelated.py").touch()
    sweep = tmp_path / "sweep.py"
    for seed, (patch, more) in enumerate([("", ["--stop-after", "1"]), ("", []), ("mine.F.x = 1", [])]):
        sweep.write_text(SWEEP.format(patch, seed, seed, more))
        launch(sweep, cwd=tmp_path)
    launch(script, "--output-dir", "runs/0", cwd=tmp_path)
    stored = results(tmp_path / "runs" / "1", "run.json")
    assert (stored["script"], list(stored["code_files"])) == ("mine", ["mine.py"]) and str(script) in stored["command"]
    assert [row["seeds"] for row in compared(tmp_path, "runs")[1]] == ["0 1", "2"]


@pytest.mark.long
def test_a_run_that_an_earlier_release_recorded_under_its_sweep_resumes(tmp_path):
    script = edited("template.py", tmp_path / "mine.py")
    launch(script, "--smoke", "--max-steps", 2, "--seed", 0, "--stop-after", 1, "--output-dir", "runs/0", cwd=tmp_path)
    add_to_run(tmp_path / "runs" / "0", script="sweep")
    (tmp_path / "unrelated.py").touch()
    (tmp_path / "sweep.py").write_text(SWEEP.format("", 0, 0, []))
    launch(tmp_path / "sweep.py", cwd=tmp_path)
    assert results(tmp_path / "runs" / "0")["steps"] == 2


@pytest.mark.parametrize(("groups", "verdict"), [(None, "by more than chance"), ([0] * 6 + [1] * 34, "no more than")])
def test_two_runs_on_the_same_images_get_a_paired_test(tmp_path, groups, verdict):
    for name, correct in dict(a="0" * 10 + "1" * 30, b="1" * 39 + "0").items():
        settings = {"script": "x", "name": name, "fingerprints": {"data": "same", "model": name}}
        (tmp_path / name).mkdir()
        (tmp_path / name / "results.json").write_text(json.dumps({"accuracy": 0.5, "settings": settings}))
        (tmp_path / name / "answers.json").write_text(json.dumps({"images": "x", "correct": correct, "groups": groups}))
    output = launch("compare_runs.py", tmp_path / "a", tmp_path / "b", cwd=tmp_path)
    chance = float(output.split("p = ")[1].split(")")[0])
    assert verdict in output and chance == pytest.approx(0.5 if groups else binomtest(1, 11).pvalue, rel=0.25)
