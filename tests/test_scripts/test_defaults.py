"""The best recipe needs no flag."""

import json

import pytest
from launching import launch, results

SHORT = ["--data", "digits", "--max-steps", 1, "--output-dir"]


def options_of(run, *names):
    return [results(run, "run.json")["options"][name] for name in names]


def test_var_and_its_sampler_follow_the_default_tokenizer(tmp_path):
    launch("train_vqvae.py", "--image-size", 64, "--projected", "untrained", *SHORT, tmp_path / "vae")
    launch("train_var.py", "--vae", tmp_path / "vae", "--samples", 0, *SHORT, tmp_path / "var")
    launch("sample_var.py", "--model", tmp_path / "var", "--samples", 1, "--output-dir", tmp_path / "out")
    assert options_of(tmp_path / "vae", "recipe", "stride") == ["small", 8]
    assert options_of(tmp_path / "var", "recipe", "depth", "shift", "groups") == ["small", 2, 4, 4]
    settings = json.loads((tmp_path / "out" / "results.json").read_text())["settings"]
    assert (settings["cfg"], settings["top_p"]) == ([2], 0.7)


def test_imagegpt_trains_with_muon_and_is_fine_tuned_more_gently(tmp_path):
    launch("pretrain_imagegpt.py", "--image-size", 8, "--n-clusters", 4, "--samples", 0, *SHORT, tmp_path / "a")
    launch("pretrain_imagegpt.py", "--init-from", tmp_path / "a", "--samples", 0, *SHORT, tmp_path / "b")
    names = "optimizer", "muon_lr", "learning_rate"
    assert options_of(tmp_path / "a", *names) == ["muon", 0.02, 0.01]
    assert options_of(tmp_path / "b", *names) == ["muon", pytest.approx(0.002), pytest.approx(0.001)]


def test_the_originals_preset_keeps_adamw(tmp_path):
    launch("pretrain_imagegpt.py", "--config", "configs/xs.yaml", "--n-pixels", 8, "--samples", 0, *SHORT, tmp_path)
    assert options_of(tmp_path, "optimizer", "learning_rate") == ["adamw", 1e-4]
