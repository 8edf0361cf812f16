"""compare_runs.py, on folders that are written by hand and on real runs."""

import csv
import json
import runpy
import sys
from types import SimpleNamespace

import pytest
from launching import ROOT, command, launch, results
from PIL import Image
from scipy.stats import binomtest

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


def test_three_seeds_at_two_rates_are_two_rows(tmp_path):
    for rate, accuracies in {0.1: (0.7, 0.8, 0.9), 0.01: (0.5, 0.5, 0.8)}.items():
        for seed, accuracy in enumerate(accuracies):
            fake_run(tmp_path / "runs" / f"{rate}-{seed}", accuracy, base_lr=rate, seed=seed, data=f"copy-{seed}")
    printed, rows = compared(tmp_path, "runs")
    assert [list(row)[:4] for row in rows] == [["base_lr", "seeds", "accuracy", "accuracy_std"]] * 2
    figures = {row["base_lr"]: (float(row["accuracy"]), float(row["accuracy_std"])) for row in rows}
    assert figures["0.1"] == pytest.approx((0.8, 0.1))
    assert figures["0.01"] == pytest.approx((0.6, ((0.01 + 0.01 + 0.04) / 2) ** 0.5))
    assert "| 2   | 0.1     | 0 1 2 | 0.8 ± 0.1  |" in printed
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
    assert "1300 ± 300" in printed and "+200 (-48.4 to +448)" in printed and paired["accuracy_seed_1"] == "1500"
    assert (tmp_path / "comparison" / "comparison.pdf").read_bytes().startswith(b"%PDF")


def test_a_curve_is_averaged_over_runs_that_logged_at_different_steps():
    script = runpy.run_path(str(SCRIPT))
    curves = [
        {"loss": [(2, 4.0), (4, 2.0)], "elapsed_seconds": [(2, 10), (4, 20)]},
        {"loss": [(1, 9.0), (4, 3.0)], "elapsed_seconds": [(1, 10), (4, 40)]},
    ]
    places, values = script["curve_of"]([SimpleNamespace(curves=each) for each in curves], "loss", "time")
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
    assert float(rows[0]["loss"]) == pytest.approx(sum(results(seeds / name)["loss"] for name in "12") / 2)


def test_evaluations_of_different_models_stay_apart(seeds, tmp_path):
    _, rows = compared(tmp_path, *seeds.glob("*/evaluations/*"))
    assert len({row["model"] for row in rows}) == 2


def test_an_old_run_is_compared_too(stored, tmp_path):
    runs = [stored("d69fd4e", case) / "runs" for case in ("cifar", "template")]
    _, rows = compared(tmp_path, *runs)
    assert [row["script"] for row in rows] == ["train_cifar", "template"] and "data" not in rows[0]


def test_neither_torch_nor_trainkit_is_imported(seeds, tmp_path):
    blocked = "import sys, runpy; sys.modules.update(torch=None, trainkit=None); del sys.argv[0]"
    program = f"{blocked}; runpy.run_path(sys.argv[0], run_name='__main__')"
    assert "written to" in command(sys.executable, "-c", program, SCRIPT, seeds, cwd=tmp_path)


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
