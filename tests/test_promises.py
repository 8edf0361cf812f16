"""One row for each training script: exact resume, the same training on any number of processes, and compilation."""

import pytest
from launching import DIE, Job, after_step, assert_same_weights, launch, metrics, results

# Each row: flags for a run of six steps, then those that switch off what depends on the process count.
ROWS = {
    "train_cifar.py": ("--crop-padding 1 --flip --base-lr 0.01", "--norm group"),
    "train_cifar.py --recipe fast": ("--crop-padding 1 --flip --tta --base-lr 0.02", "--norm group"),
    "pretrain_imagegpt.py": ("--flip --resid-pdrop 0.1 --hidden-size 64 --samples 2", "--resid-pdrop 0"),
    "train_vqvae.py": ("--hflip --revive-every 2 --lr 1e-3", ""),
    "train_var.py": ("--hflip --drop-path 0.2 --pg 0.8 --pg0 0 --ls 0.1 --tblr 2e-3 --samples 2", "--drop-path 0"),
    "train_meta.py": (
        "-mc performer -o favor_redraw=2|attn_loss_steps=4|distributed_loss_steps=4|lr_sched_args.step_size=2",
        "--frozen-bn -mc oml -o optim=SGD|optim_args.lr=0.1",  # whose gradients are of the second order
    ),
}


def words_of(script, folder):
    return [*f"{script} --smoke --max-steps 6 --save-every 3 --log-every 2 {ROWS[script][0]} --log-dir".split(), folder]


@pytest.mark.parametrize("script", ROWS)
@pytest.mark.parametrize("bits", [32, 3])
def test_a_killed_run_resumes_to_the_same_bits_on_four_processes(script, bits, tmp_path):
    whole, broken = ([*words_of(script, tmp_path / name), "--quantization-bits", bits] for name in ("whole", "broken"))
    launch(*whole, processes=4)
    Job(*broken, processes=4, prelude=after_step(5, DIE)).wait()
    assert "resuming from step 3" in launch(*broken, processes=4)
    assert_same_weights(tmp_path / "whole", tmp_path / "broken")
    assert metrics(tmp_path / "whole") == metrics(tmp_path / "broken")
    assert ("bytes_sent_per_step" in results(tmp_path / "whole")) == (bits < 32)


@pytest.mark.parametrize("script", ROWS)
def test_one_two_and_four_processes_train_and_score_alike(script, tmp_path):
    for processes, accum in [(1, 1), (2, 2), (4, 1)]:
        flags = [*words_of(script, tmp_path / str(processes)), *ROWS[script][1].split(), "--grad-accum", accum]
        launch(*flags, processes=processes)
    for other in (tmp_path / "2", tmp_path / "4"):
        assert_same_weights(tmp_path / "1", other, tolerance=1e-4)
        assert results(other)["examples"] == results(tmp_path / "1")["examples"]
        for ours, theirs in zip(metrics(tmp_path / "1"), metrics(other), strict=True):
            losses = [name for name in ours if "loss" in name or "L_" in name]
            assert losses and [theirs[name] for name in losses] == pytest.approx(
                [ours[name] for name in losses], rel=1e-3
            )


@pytest.mark.parametrize("script", ROWS)
def test_a_compiled_model_is_not_compiled_again_from_step_to_step(script, tmp_path):
    report = 'print("graphs", torch._dynamo.utils.counters["stats"]["unique_graphs"], flush=True)'
    prelude = after_step("len(taken)", report)  # that is, after every one
    flags = [*script.split(), "--smoke", "--max-steps", 24, "--stop-after", 7, "--log-dir", tmp_path]
    output = launch(*flags, prelude=prelude, env={"ACCELERATE_DYNAMO_BACKEND": "eager"})
    counts = [int(line.split()[1]) for line in output.splitlines() if line.startswith("graphs ")]
    assert len(counts) == 7 and counts[0] == counts[-1] > 0
