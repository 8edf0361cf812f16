"""Muon beside AdamW, as ImageGPT and VAR use it."""

import pytest
import torch
from launching import ROOT, WITH_SCALER, assert_same_weights, launch, metrics, refusal, results

from models.muon import MuonAdamW, held_then_linear
from models.var_recipe import Schedule
from trainkit.check.promises import Trial, exact_resume, same_training


def test_it_steps_as_torchs_muon_and_adamw_do():
    shapes = [(24, 8), (8, 32), (8, 32), (5, 8), (8,)]
    first = [torch.randn(shape) for shape in shapes]
    ours, theirs = ([torch.nn.Parameter(weight.clone()) for weight in first] for _ in range(2))
    groups = [dict(params=ours[:3], orthogonal=True, lr=0.02, weight_decay=0.1), dict(params=ours[3:], lr=0.01)]
    optimizers = [
        MuonAdamW(groups, betas=(0.9, 0.95)),
        torch.optim.Muon(theirs[:3], lr=0.02, momentum=0.9, weight_decay=0.1),
        torch.optim.AdamW(theirs[3:], lr=0.01, betas=(0.9, 0.95), weight_decay=0),
    ]
    for _ in range(4):
        for one, other in zip(ours, theirs, strict=True):
            one.grad = other.grad = torch.randn_like(one)
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(ours[3:], theirs[3:])
    for one, other, start in zip(ours[:3], theirs[:3], first[:3], strict=True):
        assert (one - other).norm() < 0.03 * (other - start).norm()  # torch's rounds to bf16


def test_the_rate_is_held_and_then_falls_in_a_line():
    expected = [0.5, 1, 1, 1, 1, 5 / 6, 4 / 6, 3 / 6, 2 / 6, 1 / 6]
    assert [held_then_linear(step, 10, 2) for step in range(1, 11)] == pytest.approx(expected)
    assert [Schedule(6, 0, "hold0.4", last=0.1).rate_ratio(step) for step in range(6)] == pytest.approx(
        [1, 1, 1, 0.7, 0.4, 0.1]
    )


@pytest.mark.long
@pytest.mark.parametrize(("script", "loss"), [("pretrain_imagegpt.py", "loss"), ("train_var.py", "vL_mean")])
def test_it_learns_through_fp16s_overflows_and_resumes_exactly(script, loss, tmp_path):
    flags = ["--smoke", "--optimizer", "muon", "--max-steps", 16, "--samples", 0, "--log-every", 4]
    launch(script, *flags, "--output-dir", tmp_path / "whole", prelude=WITH_SCALER)
    for more in (["--stop-after", 7], []):
        launch(script, *flags, *more, "--output-dir", tmp_path / "broken", prelude=WITH_SCALER)
    assert_same_weights(tmp_path / "whole", tmp_path / "broken")
    assert results(tmp_path / "whole")[loss] < 0.9 * metrics(tmp_path / "whole")[0]["loss"]
    assert "needs --optimizer muon" in refusal(script, "--smoke", "--muon-lr", 0.1)


@pytest.mark.long
@pytest.mark.parametrize(
    "words", ["train_vqvae.py --optimizer muon --lr 1e-3", "train_meta.py -dc sine --frozen-bn -o optim=MuonAdamW"]
)
def test_the_tokenizer_and_the_meta_transformer_keep_the_promises_with_it(words, tmp_path):
    script, *flags = words.split()
    trial = Trial(ROOT / "scripts" / script, ["--smoke", *flags], tmp_path)
    for verdict in (same_training(trial), exact_resume(trial)):
        assert verdict.outcome == "ok", verdict.reason
    state = torch.load(tmp_path / "unbroken-1" / "checkpoints" / "step-6" / "optimizer.bin")
    rest, matrices = state["param_groups"]
    assert matrices["lr"] == pytest.approx(5 * rest["lr"]) and state["state"][matrices["params"][0]]["velocity"].any()
