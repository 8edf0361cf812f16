"""One row for each training script: exact resume, the same training on any number of processes, and compilation."""

import pytest
from launching import ROOT, after_step, assert_same_weights, launch, results

from trainkit.check.promises import Trial, exact_metrics, exact_resume, same_training

# Each row: flags for a run of six steps, then those that switch off what depends on the process count.
ROWS = {
    "template.py": ("--shift 1", ""),
    "train_cifar.py": ("--crop-padding 1 --flip --base-lr 0.01", "--norm group"),
    "train_cifar.py --recipe fast": ("--crop-padding 1 --flip --tta --base-lr 0.02", "--norm group"),
    "finetune_classifier.py": ("--flip --rand-augment 5 --mixup 1 --ema 0.5 --balance --backbone-lr 1e-3", ""),
    "pretrain_imagegpt.py": ("--flip --resid-pdrop 0.1 --hidden-size 64 --samples 2", "--resid-pdrop 0"),
    "pretrain_imagegpt.py --optimizer muon": ("", ""),
    "train_vqvae.py": ("--hflip --revive-every 2 --lr 1e-3", ""),
    "train_vqvae.py --recipe sharp": ("--adversarial 1 --revive-every 0 --lr 1e-3", ""),
    "train_var.py": ("--hflip --drop-path 0.2 --pg 0.8 --pg0 0 --ls 0.1 --tblr 2e-3 --samples 2", "--drop-path 0"),
    "train_var.py --optimizer muon": ("--samples 0 --tlr 1e-3", "--drop-path 0"),
    "fit_triplane.py": ("--warmup-steps 0 --lr 0.01", ""),
    "train_meta.py": (
        "-mc performer -o favor_redraw=2|attn_loss_steps=4|distributed_loss_steps=4|lr_sched_args.step_size=2",
        "--frozen-bn -mc oml -o optim=SGD|optim_args.lr=0.1",  # whose gradients are of the second order
    ),
}


def trial_of(row, scratch, *more):
    script, *flags = f"{row} --smoke {ROWS[row][0]}".split()
    return Trial(ROOT / "scripts" / script, [*flags, *more], scratch)


@pytest.mark.parametrize("row", ROWS)
@pytest.mark.parametrize("bits", [32, 3])
def test_a_killed_run_resumes_to_the_same_bits_on_four_processes(row, bits, tmp_path):
    trial = trial_of(row, tmp_path, "--quantization-bits", bits)
    assert_ok(exact_resume(trial, processes=4))
    assert ("bytes_sent_per_step" in results(trial.unbroken(4))) == (bits < 32)


@pytest.mark.parametrize("row", [*ROWS, "train_meta.py -mc tf"])
def test_one_two_and_four_processes_train_and_score_alike(row, tmp_path):
    if row in ROWS:
        trial = trial_of(row, tmp_path, *ROWS[row][1].split())
    else:
        flags = ["--smoke", "-mc", "tf", "--frozen-bn", "-o", "tf_dropout=0"]
        trial = Trial(ROOT / "scripts" / "train_meta.py", flags, tmp_path)
    assert_ok(same_training(trial, 2, "--grad-accum", 2))
    assert_ok(same_training(trial, 4))
    assert_ok(exact_metrics(trial))
    if row in ROWS:  # the transformer's key bias has no true gradient, so Adam moves it by rounding noise
        assert_same_weights(trial.unbroken(1), trial.unbroken(4), tolerance=1e-4)


def assert_ok(verdict):
    assert verdict.outcome == "ok", verdict.reason


@pytest.mark.parametrize("script", ROWS)
def test_a_compiled_model_is_not_compiled_again_from_step_to_step(script, tmp_path):
    report = 'print("graphs", torch._dynamo.utils.counters["stats"]["unique_graphs"], flush=True)'
    prelude = after_step("len(taken)", report)  # that is, after every one
    flags = [*script.split(), "--smoke", "--max-steps", 24, "--stop-after", 7, "--log-dir", tmp_path]
    flags += ["--adversarial-start", 0] if "sharp" in script else []
    output = launch(*flags, prelude=prelude, env={"ACCELERATE_DYNAMO_BACKEND": "eager"})
    counts = [int(line.split()[1]) for line in output.splitlines() if line.startswith("graphs ")]
    # On a CPU the fit picks samples out, and torch 2.9 takes a few steps to learn that their number varies.
    settled = 3 if script == "fit_triplane.py" else 1
    assert len(counts) >= 7 and counts[settled] == counts[-1] > 0
