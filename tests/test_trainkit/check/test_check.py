"""The checker: it passes what is right, and names what an edit has broken."""

import re
import subprocess
import sys

import pytest
from launching import ROOT, edited

from trainkit.check.__main__ import main
from trainkit.check.promises import Trial, exact_metrics, exact_resume, same_training

EMA = [
    ("    tk.resume(run, net)\n", "    tk.resume(run, net)\n    ema = torch.optim.swa_utils.AveragedModel(model)\n"),
    (
        "                optimizer.zero_grad()\n",
        "                optimizer.zero_grad()\n            ema.update_parameters(model)\n",
    ),
    ("logits = net(images)\n", "logits = net(images) - ema.eval()(images).detach() / 2\n"),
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


@pytest.mark.long
def test_the_command_passes_the_template_and_leaves_nothing_behind(tmp_path):
    words = [sys.executable, "-m", "trainkit.check", ROOT / "scripts" / "template.py"]
    done = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout.count(": ok - ")) == (0, 3), done
    assert not list(tmp_path.iterdir())


def test_an_unregistered_ema_fails_resume(check, tmp_path):
    outcomes, output = check(edited("train_cifar.py", tmp_path / "ema.py", *EMA))
    assert outcomes[2] == "FAILED" and "resumes to another end" in output


@pytest.mark.long
@pytest.mark.parametrize(("gather", "cause"), [("tuple", "different values"), ("accelerator.gather", "scored twice")])
def test_metrics_that_are_not_gathered_fail(check, tmp_path, gather, cause):
    script = edited("train_cifar.py", tmp_path / "mine.py", ("accelerator.gather_for_metrics", gather))
    outcomes, output = check(script)
    assert outcomes[0] == "FAILED" and cause in output and "gather_for_metrics(" in output


LOSS = "F.cross_entropy(net(images), batch.labels)"
CONTRAST = "(lambda z: (z @ {}.T).logsumexp(1).mean())(net(images))"
ALL_GATHER = "__import__('torch.distributed.nn').distributed.nn.all_gather"
OWN_GENERATOR = "images + 50 * torch.randn(images.shape, generator=tk.generator(step, accelerator.process_index))"
# Each loss, and what the checker measures of it.
FAULTS = {
    "a gather without gradients": (CONTRAST.format("accelerator.gather(z)"), "first in the gradients of step 1"),
    "a local count": ("F.cross_entropy(net(images), batch.labels, ignore_index=3)", "first in the gradients of step 1"),
    "a generator for each rank": (LOSS.replace("images", OWN_GENERATOR), "first in the model's inputs of step 1"),
    "a sum": (LOSS.replace("labels)", "labels, reduction='sum')"), "first in the losses of step 1"),
}
BATCH_NORM = ("nn.GroupNorm(1, width), nn.GELU()", "nn.BatchNorm2d(width), nn.GELU(), nn.Dropout(0.1)")


def second_promise(tmp_path, *changes, flags=()):
    script = edited("template.py", tmp_path / "mine.py", *changes)
    return same_training(Trial(script, ["--smoke", "--max-steps", 3, *flags], tmp_path))


@pytest.mark.long
@pytest.mark.parametrize("fault", FAULTS)
def test_batch_norm_hides_no_way_to_break_the_same_training(tmp_path, fault):
    loss, measured = FAULTS[fault]
    verdict = second_promise(tmp_path, (LOSS, loss), BATCH_NORM)
    assert verdict.outcome == "FAILED" and measured in verdict.reason, verdict


@pytest.mark.long
@pytest.mark.parametrize(
    "loss",
    [
        LOSS.replace("images", "images + __import__('numpy').random.randn() * torch.randn(len(images), 1, 8, 8)"),
        CONTRAST.format(f"(torch.cat({ALL_GATHER}(z)) if accelerator.use_distributed else z)"),
    ],
    ids=["global generators", "a gather of torch's that carries gradients"],
)
def test_what_keeps_the_rule_passes(tmp_path, loss):
    assert second_promise(tmp_path, (LOSS, loss), BATCH_NORM).outcome == "ok"


@pytest.mark.long
def test_sync_batch_norm_is_named(tmp_path):
    verdict = second_promise(tmp_path, ("nn.GroupNorm(1, width)", "nn.SyncBatchNorm(width)"))
    assert verdict.outcome == "ok" and "SyncBatchNorm cannot run on a CPU" in verdict.reason


def test_quantised_gradients_do_not_stop_the_check(tmp_path):
    verdict = second_promise(tmp_path, flags=["--quantization-bits", 2])
    assert verdict.outcome == "ok" and "gradients were sent exactly" in verdict.reason


def test_noise_for_a_whole_evaluation_batch_fails(tmp_path):
    change = ("net(batch.images).argmax", "net(batch.images + 99 * torch.randn(batch.images.shape)).argmax")
    verdict = exact_metrics(
        Trial(edited("template.py", tmp_path / "mine.py", change), ["--smoke", "--max-steps", 30], tmp_path)
    )
    assert verdict.outcome == "FAILED" and "score differently" in verdict.reason


@pytest.mark.long
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (
            ("        if batches :=", "        model.head.bias.data *= 0.9\n        if batches :="),
            "while evaluating",
        ),
        (("net(images), batch", "net(images + __import__('time').time() % 1), batch"), "even before the resume"),
    ],
)
def test_each_way_to_break_resume_is_reported(tmp_path, change, cause):
    verdict = exact_resume(Trial(edited("template.py", tmp_path / "mine.py", change), ["--smoke"], tmp_path), 1)
    assert verdict.outcome == "FAILED" and cause in verdict.reason


def test_a_script_that_cannot_run_gets_one_line(check):
    assert "is not a file" in check("nothing.py")[1]
    (line,) = check(ROOT / "scripts" / "template.py", "--smoke", "--oops")[1].splitlines()
    assert line.startswith("error: ") and "unrecognized arguments: --oops" in line


def test_a_crash_is_named_and_not_the_last_line_before_it(check, tmp_path):
    change = ("    tk.resume(run, net)", "    __import__('os').kill(__import__('os').getpid(), 11)")
    assert "it ends with: Segmentation fault" in check(edited("template.py", tmp_path / "mine.py", change))[1]
