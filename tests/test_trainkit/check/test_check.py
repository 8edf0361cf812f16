"""The checker: it passes what is right, and names what an edit has broken."""

import re
import subprocess
import sys

import pytest
from launching import ROOT, edited

from trainkit.check.__main__ import main

EMA = [
    ("    tk.resume(run, net)\n", "    tk.resume(run, net)\n    ema = torch.optim.swa_utils.AveragedModel(model)\n"),
    (
        "                optimizer.zero_grad()\n",
        "                optimizer.zero_grad()\n            ema.update_parameters(model)\n",
    ),
    ("classify(accelerator, net, batches,", "classify(accelerator, ema, batches,"),
]


@pytest.fixture
def check(capsys):
    """Returns each promise's outcome, and all that was printed."""

    def run(script, *flags):
        code = main([str(script), *flags])
        printed = capsys.readouterr()
        outcomes = re.findall(r"^\d\. .*?: (ok|FAILED|not checked) - ", printed.out, re.MULTILINE)
        assert code == ("FAILED" in outcomes or not outcomes), printed
        return outcomes, printed.out + printed.err

    return run


@pytest.mark.parametrize(
    ("words", "exception"),
    [
        ("train_cifar.py", "batch norm"),
        ("train_cifar.py --recipe fast", "batch norm"),
        ("pretrain_imagegpt.py", None),
        ("train_vqvae.py", None),
        ("train_var.py", "dropout"),
        ("train_meta.py", "batch norm"),
        ("smoke_triplane.py", "random numbers inside the model"),
    ],
)
def test_every_smoke_preset_passes_and_an_exception_is_never_called_ok(check, words, exception):
    script, *flags = words.split()
    outcomes, output = check(ROOT / "scripts" / script, "--smoke", *flags)
    assert outcomes == ["ok", "not checked" if exception else "ok", "ok"], output
    assert (exception or "") in output


def test_the_command_passes_the_template_and_leaves_nothing_behind(tmp_path):
    words = [sys.executable, "-m", "trainkit.check", ROOT / "scripts" / "template.py"]
    done = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout.count(": ok - ")) == (0, 3), done
    assert not list(tmp_path.iterdir())


def test_an_unregistered_ema_fails_resume(check, format_1, tmp_path):
    outcomes, output = check(edited(format_1 / "scripts" / "train_cifar.py", tmp_path / "ema.py", *EMA))
    assert outcomes[2] == "FAILED" and "resumes to another end" in output and "register" in output


@pytest.mark.parametrize("gather", ["tuple", "accelerator.gather"], ids=["not at all", "with the repeats"])
def test_metrics_that_are_not_gathered_fail(check, tmp_path, gather):
    script = edited("train_cifar.py", tmp_path / "mine.py", ("accelerator.gather_for_metrics", gather))
    outcomes, output = check(script)
    assert outcomes == ["FAILED", "not checked", "ok"] and "gather_for_metrics" in output


def test_augmentation_that_depends_on_the_processes_fails(check, tmp_path):
    change = ("batch.images, batch.noise, options", "batch.images, torch.rand(batch.noise.shape), options")
    script = edited("train_cifar.py", tmp_path / "mine.py", change)
    outcomes, output = check(script, "--smoke", "--norm", "group", "--crop-padding", "1")
    assert outcomes == ["ok", "FAILED", "ok"] and "batch.noise" in output


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (("    tk.resume(run, net)", "    pass"), "tk.resume"),
        (("        tk.end_step(run, lr=lr)", "        pass"), "tk.end_step"),
        (
            ("        if tk.evaluation_due", "        model.head.bias.data *= 0.9\n        if tk.evaluation_due"),
            "while evaluating",
        ),
        (("net(images), batch", "net(images + __import__('random').random()), batch"), "even before the resume"),
    ],
)
def test_each_way_to_break_resume_gets_its_own_cause(check, tmp_path, change, cause):
    outcomes, output = check(edited("template.py", tmp_path / "mine.py", change))
    assert outcomes[2] == "FAILED" and cause in output.splitlines()[2]


def test_a_script_that_cannot_run_gets_one_line(check):
    assert "is not a file" in check("nothing.py")[1]
    (line,) = check(ROOT / "scripts" / "template.py", "--smoke", "--oops")[1].splitlines()
    assert line.startswith("error: ") and "unrecognized arguments: --oops" in line
