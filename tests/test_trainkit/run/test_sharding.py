"""FSDP2 on CPU processes: the same training as without it, and the same files."""

import shutil
import signal

import pytest
import torch
from launching import DIE, Job, after_step, assert_same_weights, edited, launch, metrics, refusal, results, weights
from safetensors.torch import load_file

from trainkit.check.__main__ import main as check

SHARDED = {"ACCELERATE_USE_FSDP": "true"}
SHORT = ["--smoke", "--max-steps", 6, "--eval-every", 3, "--log-every", 1, "--samples", 2]
RECOMPUTE = "--activation-checkpointing"
RECIPES = {
    "var": [
        "train_var.py",
        *SHORT,
        "--groups",
        4,
        "--drop-path",
        0.2,
        "--alng",
        1,
        "--tclip",
        0.1,
        "--tlr",
        1e-3,
        RECOMPUTE,
    ],
    "gpt": ["pretrain_imagegpt.py", *SHORT, "--warmup-steps", 2, "--resid-pdrop", 0.1, RECOMPUTE],
    "gpt-muon": ["pretrain_imagegpt.py", *SHORT, "--optimizer", "muon"],
}
ROUNDING = 1e-4
# Fails if a process holds a whole gradient after any backward pass, or, before sharding, weights that it need not.
WATCH = """
import accelerate, trainkit
backward, shard = accelerate.Accelerator.backward, trainkit.shard
def watched(self, loss):
    backward(self, loss)
    assert all(each.grad.to_local().numel() < each.numel() for each in self._models[0].parameters() if len(each) > 1)
def sharding(accelerator, model, **settings):
    assert all(each.is_meta == (RANK > 0) for each in model.parameters())
    shard(accelerator, model, **settings)
accelerate.Accelerator.backward, trainkit.shard = watched, sharding
"""


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    """An unbroken run of a recipe on 4 sharded processes."""
    root = tmp_path_factory.mktemp("sharded")

    def run(name):
        if not (root / name).exists():
            output = launch(*RECIPES[name], "--output-dir", root / name, processes=4, env=SHARDED)
            assert "sharding: FSDP2, 2 blocks over 4 processes" in output and "warning" not in output.lower(), output
        return root / name

    return run


@pytest.mark.long
@pytest.mark.parametrize("name", RECIPES)
def test_four_sharded_processes_train_log_and_save_as_one(sharded, name, tmp_path):
    launch(*RECIPES[name], "--grad-accum", 4, "--output-dir", tmp_path)
    run = sharded(name)
    assert_same_weights(run, tmp_path, ROUNDING)
    best = [load_file(folder / "best" / "model.safetensors") for folder in (run, tmp_path)]
    torch.testing.assert_close(*best, rtol=0, atol=ROUNDING)
    assert metrics(run) == [pytest.approx(row, rel=1e-3) for row in metrics(tmp_path)]
    assert results(run / "model", "config.json") == results(tmp_path / "model", "config.json")
    pictures = [sorted(path.name for path in folder.glob("pictures/*")) for folder in (run, tmp_path)]
    assert pictures[0] == pictures[1]


@pytest.mark.long
@pytest.mark.parametrize("name", ["var", "gpt-muon"])
def test_a_killed_run_resumes_to_the_same_bits(sharded, name, tmp_path):
    words = [*RECIPES[name], "--save-every", 2, "--output-dir", tmp_path]
    assert -signal.SIGKILL in Job(*words, processes=4, env=SHARDED, prelude=after_step(3, DIE)).wait().codes
    assert "resuming from step" in launch(*words, processes=4, env=SHARDED)
    assert_same_weights(sharded(name), tmp_path)
    assert metrics(sharded(name)) == metrics(tmp_path)


@pytest.mark.long
def test_a_run_moves_from_fsdp_to_ddp_to_one_process_and_back(sharded, tmp_path):
    name = "gpt-muon"
    words = [*RECIPES[name], "--output-dir", tmp_path]
    for processes, env in [(4, SHARDED), (2, {}), (1, {}), (2, {})]:
        launch(*words, "--stop-after", 1, processes=processes, env=env)
    launch(*words, processes=4, env=SHARDED)
    assert_same_weights(sharded(name), tmp_path, ROUNDING)


def test_the_samplers_and_transformers_load_the_models(sharded, tmp_path):
    from transformers import ImageGPTForCausalImageModeling

    for script, name in [("sample_var.py", "var"), ("sample_imagegpt.py", "gpt")]:
        launch(script, "--model", sharded(name), "--samples", 2, "--output-dir", tmp_path / name)
        assert list((tmp_path / name).rglob("*.png"))
    theirs = ImageGPTForCausalImageModeling.from_pretrained(sharded("gpt") / "model")
    torch.testing.assert_close(theirs.state_dict(), weights(sharded("gpt")), rtol=0, atol=0)


@pytest.mark.long
@pytest.mark.parametrize("name", ["var", "gpt"])
def test_a_trained_model_goes_on_in_bf16_with_accumulation_and_no_whole_gradients(sharded, name, tmp_path):
    source = shutil.copytree(sharded(name), tmp_path / "source")
    words = [*RECIPES[name], "--init-from", source, "--mixed-precision", "bf16", "--seed", 1]
    launch(*words, "--grad-accum", 4, "--output-dir", tmp_path / "one")
    words += ["--grad-accum", 2, "--output-dir", tmp_path / "two"]
    launch(*words, "--stop-after", 2, processes=2, env=SHARDED, prelude=WATCH)
    shutil.rmtree(source)
    launch(*words, processes=2, env=SHARDED, prelude=WATCH)
    one, two = ([row["loss"] for row in metrics(tmp_path / each)] for each in ("one", "two"))
    assert two == pytest.approx(one, rel=5e-3)
    assert results(tmp_path / "one", "run.json")["sources"] == results(tmp_path / "two", "run.json")["sources"]


@pytest.mark.long
def test_replicas_of_shards_train_alike(sharded, tmp_path):
    env = SHARDED | {"PARALLELISM_CONFIG_DP_REPLICATE_SIZE": 2, "PARALLELISM_CONFIG_DP_SHARD_SIZE": 2}
    for more in (["--stop-after", 2], []):
        launch(*RECIPES["gpt-muon"], *more, "--output-dir", tmp_path, processes=4, env=env)
    assert_same_weights(sharded("gpt-muon"), tmp_path, ROUNDING)


@pytest.mark.long
def test_the_checker_shards_a_copy_with_batch_norm(tmp_path, capsys):
    change = ("nn.GroupNorm(1, width), nn.GELU()", "nn.BatchNorm2d(width), nn.GELU(), nn.Dropout(0.1)")
    assert check(["--sharded", str(edited("template.py", tmp_path / "mine.py", change))]) == 0
    assert capsys.readouterr().out.count(": ok - ") == 3


@pytest.mark.parametrize(
    ("words", "env", "cause"),
    [
        (["train_cifar.py"], {}, "this script uses DDP, not FSDP"),
        (["template.py", "--quantization-bits", 4], {}, "--quantization-bits"),
        (["template.py"], {"FSDP_VERSION": 1}, "fsdp_version is 1"),
        (["template.py"], {"FSDP_OFFLOAD_PARAMS": "true"}, "fsdp_offload_params"),
        (["template.py"], {"PARALLELISM_CONFIG_DP_SHARD_SIZE": 4}, "there are 2 processes"),
        (["template.py"], {"ACCELERATE_DYNAMO_BACKEND": "eager"}, "not compiled"),
    ],
)
def test_what_cannot_be_sharded_gets_one_line(words, env, cause):
    assert cause in refusal(*words, "--smoke", processes=2, env=SHARDED | env)


SHARD = "    tk.init_model(accelerator, options, model, blocks=model.children())"


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ([(SHARD, "")], "does not call tk.shard"),
        ([(SHARD, ""), ("    run = tk.claim_run", f"{SHARD}\n    run = tk.claim_run")], "built before tk.shard"),
        ([("    tk.resume(", "    run.state['mean'] = model.head.bias * 1\n    tk.resume(")], "sharded tensors"),
    ],
)
def test_an_edit_that_would_be_silently_wrong_gets_one_line(tmp_path, changes, cause):
    script = edited("template.py", tmp_path / "mine.py", *changes)
    assert cause in refusal(script, "--smoke", processes=2, env=SHARDED)
