"""tune_decoder.py. test_promises.py checks its processes and its resuming."""

import json
import shutil

import pytest
import torch
from launching import launch, refusal, results

from models.var_sampling import Sampling
from trainkit.pipelines import pipeline

pytestmark = pytest.mark.long
SCRIPT = "tune_decoder.py"
TINY = "--resnet", "untrained", "--pool", 20, "--log-every", 5


@pytest.fixture(scope="module")
def source(digit_folders, tmp_path_factory):
    run = tmp_path_factory.mktemp("tuning") / "var"
    launch("train_var.py", "--smoke", "--data", digit_folders, "--max-steps", 2, "--output-dir", run)
    return run


def test_only_the_decoder_learns_and_the_model_has_its_sampling_settings(source, tmp_path):
    launch(SCRIPT, "--model", source, *TINY, "--max-steps", 30, "--cfg", 5, "--output-dir", tmp_path)
    before, after = pipeline(source), pipeline(tmp_path)
    assert after.sampling == Sampling(cfg=5, top_p=0.9)
    torch.testing.assert_close(after.model.state_dict(), before.model.state_dict(), rtol=0, atol=0)
    old, new = before.tokenizer.state_dict(), after.tokenizer.state_dict()
    assert {name.split(".")[0] for name in old if not torch.equal(old[name], new[name])} == {"decoder"}

    stored = [json.loads((run / "run.json").read_text()) for run in (source, tmp_path)]
    assert stored[0]["options"]["data"] == stored[1]["options"]["data"]
    assert results(tmp_path)["examples"] == results(source)["examples"]
    rows = map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())
    losses = [row["moment_loss"] for row in rows if "moment_loss" in row]
    assert losses[-1] < 0.8 * losses[1]


def test_mixed_precision_gives_nearly_the_same_decoder(source, tmp_path):
    for precision in ("no", "bf16"):
        flags = "--max-steps", 10, "--mixed-precision", precision, "--output-dir", tmp_path / precision
        launch(SCRIPT, "--model", source, *TINY, *flags)
    assert results(tmp_path / "bf16")["psnr"] == pytest.approx(results(tmp_path / "no")["psnr"], abs=0.2)


def test_a_stopped_run_resumes_without_its_source(source, tmp_path):
    copy = shutil.copytree(source, tmp_path / "var")
    launch(SCRIPT, "--model", copy, *TINY, "--max-steps", 4, "--stop-after", 2, "--output-dir", tmp_path / "run")
    shutil.rmtree(copy)
    launch(SCRIPT, "--output-dir", tmp_path / "run")
    assert results(tmp_path / "run")["steps"] == 4


def test_a_model_away_from_its_run_needs_data(source, tmp_path):
    copy = shutil.copytree(source / "model", tmp_path / "copy")
    assert "give the run, or --data" in refusal(SCRIPT, "--model", copy, *TINY, cwd=tmp_path)
