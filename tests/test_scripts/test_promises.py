"""One row for each training script: exact resume, the same training on any number of processes, and compilation."""

import pytest
from launching import ROOT, after_step, assert_same_weights, launch, results, tiny_vit, weights

from trainkit.check.promises import Trial, exact_metrics, exact_resume, same_training

# Flags for a run of six steps that switch on what could depend on the processes.
ROWS = {
    "template.py": "--shift 1",
    "train_cifar.py": "--crop-padding 1 --flip --base-lr 0.01 --ddp-bucket-cap-mb 0.05",
    "train_cifar.py --recipe fast": "--crop-padding 1 --flip --tta --base-lr 0.02",
    "finetune_classifier.py": "--flip --rand-augment 5 --mixup 1 --ema 0.5 --balance --backbone-lr 1e-3",
    "pretrain_imagegpt.py": "--flip --resid-pdrop 0.1 --attn-pdrop 0.1 --hidden-size 64 --samples 2",
    "pretrain_imagegpt.py --optimizer muon": "--objective bert",
    "train_vqvae.py": "--hflip --revive-every 2 --lr 1e-3",
    "train_vqvae.py --recipe sharp": "--adversarial 1 --revive-every 0 --lr 1e-3",
    "train_var.py": "--groups 4 --hflip --drop-path 0.2 --alng 1 --pg 0.8 --pg0 0 --ls 0.1 --tblr 2e-3 --samples 2",
    "train_var.py --optimizer muon": "--samples 0 --tlr 1e-3 --drop-path 0",
    "fit_triplane.py": "--warmup-steps 0 --lr 0.01",
    "train_meta.py": (
        "-mc performer -o favor_redraw=2|attn_loss_steps=4|distributed_loss_steps=4|lr_sched_args.step_size=2"
    ),
}
# Those with no batch norm and no random numbers in the loop.
INDEPENDENT = (
    "template.py",
    "finetune",
    "pretrain_imagegpt.py --",
    "train_vqvae.py",
    "train_var.py --",
    "fit_",
    "tune_",
)
NOISY = "train_vqvae.py --recipe small"
# From three processes on, the order of DDP's buckets shows in the bits. `resume` settles it, for one model and for two.
ON_FOUR = ("train_cifar.py", "train_vqvae.py --recipe sharp")
MORE_ROWS = {
    "train_meta.py -mc tf": "-o tf_dropout=0.2",
    "train_meta.py -mc oml": "-o optim=SGD|optim_args.lr=0.1",  # whose gradients are of the second order
    "tune_decoder.py": "--lr 1e-2",
    "train_triplane.py": "--fine-samples 4",
    "smoke_triplane.py": "--image-size 8 --patch 1 --rays 8",
    "train_vqvae.py --recipe small": "--revive-every 0 --lr 1e-3",
    "../examples/flow_matching.py": "",
    "../examples/simclr.py": "",
    "../examples/segmentation.py": "",
}


def trial_of(row, scratch, *more):
    script, *flags = f"{row} --smoke {(ROWS | MORE_ROWS)[row]}".split()
    return Trial(tiny_vit() if script == "smoke_triplane.py" else ROOT / "scripts" / script, [*flags, *more], scratch)


@pytest.mark.long
@pytest.mark.parametrize("row", ON_FOUR)
def test_a_killed_run_with_compressed_gradients_resumes_to_the_same_bits_on_four_processes(row, tmp_path):
    trial = trial_of(row, tmp_path, "--quantization-bits", 3)
    assert_ok(exact_resume(trial, processes=4))
    whole = sum(weight.nbytes for weight in weights(trial.unbroken(4)).values())
    assert 0 < results(trial.unbroken(4))["bytes_sent_per_step"] < whole  # an exact ring of four sends 1.5 times that


@pytest.mark.long
@pytest.mark.parametrize("row", [row for row in ROWS | MORE_ROWS if row != "train_meta.py -mc tf"])
def test_the_checker_finds_the_first_three_promises_kept(row, tmp_path):
    trial = trial_of(row, tmp_path)
    assert_ok(exact_metrics(trial))
    assert_ok(verdict := same_training(trial))
    independent = row.startswith(INDEPENDENT) and row != NOISY
    assert ("2 processes match 1 process with --grad-accum 1" in verdict.reason) == independent, verdict.reason
    assert ("the loss gathers" in verdict.reason) == ("simclr" in row) and "first in" not in verdict.reason
    processes = 4 if row == ON_FOUR[0] else 2
    assert_ok(exact_resume(trial, processes))
    assert "bytes_sent_per_step" not in results(trial.unbroken(1))


@pytest.mark.long
@pytest.mark.parametrize("row", ["train_cifar.py", "train_meta.py -mc tf"])
def test_four_micro_batches_train_alike_however_they_are_spread(row, tmp_path):
    # The transformer's key bias has no true gradient, so Adam would move it by rounding noise.
    trial = trial_of(row, tmp_path, *(["-o", "tf_dropout=0.2|optim=SGD|optim_args.lr=0.01"] if "meta" in row else []))
    runs = [trial.launch(str(processes), processes, "--grad-accum", 4 // processes) for processes in (4, 2, 1)]
    for other in runs[1:]:
        assert_same_weights(runs[0], other, tolerance=1e-4)
    assert [results(run)["micro_batches"] for run in runs] == [4] * 3


def assert_ok(verdict):
    assert verdict.outcome == "ok", verdict.reason


@pytest.mark.long
@pytest.mark.parametrize("script", [row for row in ROWS if "muon" not in row and row != "train_vqvae.py"])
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
