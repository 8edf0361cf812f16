"""A run folder holds its experiment: it can be repeated, forked and timed, also from a notebook."""

import csv
import json
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from jupyter_client.manager import start_new_kernel
from launching import ROOT, assert_same_weights, contents, edited, free_port, launch, metrics, refusal, results

SHORT = ["--smoke", "--max-steps", 6, "--log-every", 1]
SECRET = "0123456789abcdef" * 2 + "01234567"


def project(folder, smoothing):
    """The loss is in a package, which imports one module inside a function, and another by a computed name."""
    (folder / "lib").mkdir(parents=True, exist_ok=True)
    files = {
        "lib/__init__.py": "",
        "lib/loss.py": "import torch\ndef loss_of(logits, labels):\n    from .settings import SMOOTHING\n"
        "    return torch.nn.functional.cross_entropy(logits, labels, label_smoothing=SMOOTHING)\n",
        "lib/settings.py": f"SMOOTHING = {smoothing}\nCLASSES = ['secret', 'internal']\n",
        "plugin.py": "",
        "unused.py": "",
        ".env": f"KEY={SECRET}",
    }
    for name, text in files.items():
        (folder / name).write_text(text)
    imports = "import trainkit as tk\nfrom lib.loss import loss_of\n__import__('plug' + 'in')\n"
    dropout = ("nn.GroupNorm(1, width), nn.GELU()", "nn.BatchNorm2d(width), nn.Dropout(0.1)")
    return edited(
        "template.py", folder / "mine.py", ("import trainkit as tk\n", imports), ("F.cross_entropy", "loss_of"), dropout
    )


def rows_of(tmp_path, *runs):
    launch("compare_runs.py", *runs, cwd=tmp_path, plots=True)
    with (tmp_path / "comparison" / "comparison.csv").open() as file:
        return list(csv.DictReader(file))


def test_a_run_repeats_from_its_folder_and_a_changed_helper_gets_its_own_row(tmp_path):
    first, other, again = (tmp_path / name for name in ("first", "other", "again"))
    script = project(tmp_path / "src", 0.0)
    for words in (
        ["init"],
        ["add", "mine.py", "lib"],
        ["-c", "user.name=a", "-c", "user.email=a@b", "commit", "-m", "a"],
    ):
        subprocess.run(["git", *words], cwd=script.parent, check=True, capture_output=True)
    launch(script, *SHORT, "--lr", 0.01, "--grad-accum", 2, "--output-dir", first)
    launch(project(script.parent, 0.25), *SHORT, "--lr", 0.01, "--grad-accum", 2, "--seed", 1, "--output-dir", other)
    shutil.rmtree(script.parent)

    stored = results(first, "run.json")
    copy = first / stored["script_copy"]
    kept = contents(copy.parent)
    assert set(map(str, kept)) == {"mine.py", "plugin.py", "lib/__init__.py", "lib/loss.py", "lib/settings.py"}
    assert kept[Path("lib/settings.py")] == b"SMOOTHING = 0.0\nCLASSES = ['secret', 'internal']\n"
    assert stored["command"].endswith(
        f"{script} --smoke --max-steps 6 --log-every 1 --lr 0.01 --grad-accum 2 --output-dir {first}"
    )
    assert (stored["git_dirty"], results(other, "run.json")["git_dirty"]) == (False, True)

    launch(copy, "--config", first / "run.json", "--output-dir", again)
    assert_same_weights(first, again)
    assert results(again, "run.json")["code"] == stored["code"]
    assert [next(iter(row)) for row in rows_of(tmp_path, first, other)] == ["code", "code"]


def test_any_script_takes_a_file_of_options_or_a_jobs_results(tmp_path):
    (tmp_path / "mine.yaml").write_text("smoke: true\nsamples: 3\nseed: 5\n")
    launch("sample_var.py", "--config", tmp_path / "mine.yaml", "--output-dir", tmp_path / "a")
    launch("sample_var.py", "--config", tmp_path / "a" / "results.json", "--output-dir", tmp_path / "b")
    assert len(contents(tmp_path / "a/samples")) == 3 and contents(tmp_path / "a/samples") == contents(
        tmp_path / "b/samples"
    )
    assert "is a run of sample_var" in refusal("template.py", "--config", tmp_path / "a" / "results.json")


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parent")
    launch("train_cifar.py", *SHORT, "--save-every", 3, "--grad-accum", 2, "--output-dir", folder)
    return folder


@pytest.mark.long
def test_a_fork_without_changes_ends_as_its_parent_and_is_not_its_seed(parent, tmp_path):
    before = contents(parent)
    fork = ["train_cifar.py", "--output-dir", tmp_path / "fork"]
    launch(*fork, "--fork", parent / "checkpoints" / "step-3", "--stop-after", 1)
    launch(*fork)
    assert_same_weights(parent, tmp_path / "fork")
    assert metrics(parent) == metrics(tmp_path / "fork") and contents(parent) == before
    assert [row["history"] for row in rows_of(tmp_path, parent, tmp_path / "fork")] == ["", "at step 3: forked"]


def test_a_forks_flags_reach_the_optimiser_and_are_recorded(parent, tmp_path):
    launch("train_cifar.py", "--fork", parent, "--wd", 0.5, "--max-steps", 7, cwd=tmp_path)
    (fork,) = tmp_path.glob("runs/*")
    assert torch.load(fork / "checkpoints/step-7/optimizer.bin")["param_groups"][0]["weight_decay"] == 0.5
    record = results(fork, "run.json")["parent"]
    assert (record["run"], record["step"]) == (str(parent), 6)
    assert record["changes"] == {"wd": [1e-4, 0.5], "total_steps": [6, 7]}


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--batch-size 32", "--batch-size was 64, is now 32"),
        ("--recipe fast", "--recipe was original"),
        ("--lr 1", "leaves none of the 6 steps"),
    ],
)
def test_a_fork_that_cannot_go_on_is_refused(parent, tmp_path, flags, cause):
    assert cause in refusal("train_cifar.py", "--fork", parent, *flags.split(), "--output-dir", tmp_path / "fork")
    assert not (tmp_path / "fork").exists()


@pytest.mark.long
@pytest.mark.parametrize(
    "script",
    [
        "train_var",
        "train_vqvae",
        "pretrain_imagegpt",
        "train_meta",
        "finetune_classifier",
        "fit_triplane",
        "train_triplane",
    ],
)
def test_every_trainer_is_forked_and_repeated_to_the_same_bits(tmp_path, script):
    script = f"{script}.py"
    launch(script, "--smoke", "--max-steps", 2, "--save-every", 1, "--output-dir", tmp_path / "run")
    launch(script, "--fork", tmp_path / "run/checkpoints/step-1", "--output-dir", tmp_path / "fork")
    launch(script, "--config", tmp_path / "run/run.json", "--output-dir", tmp_path / "again")
    for name in ("fork", "again"):
        assert_same_weights(tmp_path / "run", tmp_path / name)


def test_a_free_option_that_changes_is_in_the_history(tmp_path):
    script = edited("template.py", tmp_path / "mine.py", ('to 0", above=0)', 'to 0", free=True)'))
    for more in (["--stop-after", 2], ["--lr", 0.1]):
        launch(script, *SHORT, *more, "--output-dir", tmp_path / "run")
    assert [(entry["from_step"], entry["lr"]) for entry in results(tmp_path / "run", "run.json")["history"]] == [
        (0, 3e-3),
        (2, 0.1),
    ]


# The clock moves only here: loading a step's data takes 1 s, or 9 from step 5 on, its update 1, an evaluation 20.
CLOCK = """
import time, trainkit
from torch.optim.optimizer import register_optimizer_step_post_hook
from trainkit.run.batches import Shares
now = [0.0]
time.perf_counter = lambda: now[0]
def taking(seconds, function=lambda *_: None):
    def slow(*args):
        now[0] += seconds(*args)
        return function(*args)
    return slow
Shares.__getitem__ = taking(lambda _, step: 9 if step > 4 else 1, Shares.__getitem__)
register_optimizer_step_post_hook(taking(lambda optimizer, *_: type(optimizer).__name__ == "AdamW"))
trainkit.accuracy_scores = taking(lambda *_: 20, trainkit.accuracy_scores)
trainkit.run.checkpoints._publish_checkpoint = taking(lambda *_: 7, trainkit.run.checkpoints._publish_checkpoint)
"""


def test_each_line_has_the_times_of_its_own_interval(tmp_path):
    words = ["template.py", *SHORT, "--log-every", 2, "--save-every", 4, "--output-dir", tmp_path]
    for more in (["--stop-after", 2], []):
        launch(*words, *more, prelude=CLOCK)
    rows = map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())
    names = ("images_per_second", "data_wait_share", "eval_seconds", "save_seconds", "elapsed_seconds")
    expected = [[32, 0.5, 0, 0, 4], [32, 0.5, 0, 0, 8], [6.4, 0.9, 20, 7, 55]]
    assert [[row[name] for name in names] for row in rows] == [pytest.approx(row, abs=0.01) for row in expected]


def test_a_profile_has_three_steps_of_each_process(tmp_path):
    launch("template.py", *SHORT, "--stop-after", 5, "--profile", "--output-dir", tmp_path, processes=2)
    for rank in range(2):
        events = json.loads((tmp_path / "profile" / f"profile_{rank}.json").read_text())["traceEvents"]
        assert sum(event["name"] == "Optimizer.step#AdamW.step" for event in events) == 3


@pytest.mark.long
def test_a_notebook_gives_main_its_flags_and_its_code_is_never_the_same(tmp_path, monkeypatch):
    monkeypatch.setenv("JUPYTER_RUNTIME_DIR", str(tmp_path / "runtime"))
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    manager, client = start_new_kernel(cwd=tmp_path)

    def cell(code):
        return client.execute_interactive(code, timeout=300)["content"].get("evalue")

    try:
        assert cell((ROOT / "scripts" / "template.py").read_text().partition("if __name__")[0]) is None
        assert cell("assert tk.parse_options(Options, SMOKE).data == 'cifar10'") is None
        cell("flags = '--data digits --image-size 8 --max-steps 2'.split()")
        two = f"([*flags, '--output-dir', 'two'],), 2, use_port='{free_port()}'"
        assert cell(f"import accelerate; accelerate.notebook_launcher(main, {two})") is None
        assert cell("main([*flags, '--grad-accum', 2]); main([*flags, '--grad-accum', 2, '--seed', 42])") is None
        assert "holds a finished run" in cell("main(['--output-dir', 'two'])")
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    runs = [*tmp_path.glob("runs/notebook-*"), tmp_path / "two"]
    assert results(runs[-1])["num_processes"] == 2 and not (runs[0] / "code").exists()
    assert_same_weights(runs[0], runs[-1], 1e-5)
    assert len(rows_of(tmp_path, *runs)) == 3
