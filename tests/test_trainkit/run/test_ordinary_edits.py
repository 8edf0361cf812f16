"""Ordinary PyTorch in a copy of the template: it trains as on one process, or stops with a fix that works."""

import math
import re

import pytest
import torch
from launching import ROOT, assert_same_weights, edited, launch, metrics, patched, refusal, results, weights

SHARDED = {"ACCELERATE_USE_FSDP": "true"}
SHORT = ["--smoke", "--max-steps", 8, "--log-every", 1]
PREPARE = "    net, optimizer, val_loader = accelerator.prepare(model, optimizer, val_loader)\n"
SET_RATE = """        for group in optimizer.param_groups:
            group["lr"] = lr
"""
HEAD = "        self.head = nn.Linear(4 * width, classes)\n"
STEP = "                optimizer.step()\n"
COSINE = "torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, run.total_steps)"


def scheduled(scheduler=COSINE, prepared="accelerator.prepare(scheduler)"):
    return [
        ("AdamW(model.parameters())", "AdamW(model.parameters(), options.lr)"),
        (PREPARE, f"    scheduler = {scheduler}\n{PREPARE}    scheduler = {prepared}\n"),
        (SET_RATE, '        lr = optimizer.param_groups[0]["lr"]\n'),
        (STEP, f"{STEP}                scheduler.step()\n"),
    ]


THAWING = """        if step == 2:
            model.body[0].requires_grad_(True)
            optimizer.add_param_group({"params": model.body[0].parameters(), "weight_decay": 0.5})
        model.body[1:].requires_grad_(step > 4)
"""
THAWED = [  # one layer before the run is stopped, and the others after it
    ("    tk.init_model(", "    model.body.requires_grad_(False)\n    tk.init_model("),
    ("AdamW(model.parameters())", "AdamW([*model.body[1:].parameters(), *model.head.parameters()], options.lr)"),
    (SET_RATE, f"{THAWING}{SET_RATE}"),
    (
        STEP,
        f"                accelerator.sync_gradients and accelerator.clip_grad_norm_(net.parameters(), 0.1)\n{STEP}",
    ),
]
TIED = [
    (HEAD, f"{HEAD}        self.twin = nn.Linear(4 * width, classes)\n        self.twin.weight = self.head.weight\n"),
    (
        "return self.head(self.body(images / 127.5 - 1).mean((2, 3)))",
        "x = self.body(images / 127.5 - 1).mean((2, 3))\n        return self.head(x) + self.twin(x.square())",
    ),
    ("    model = Net(", "    with tk.building(accelerator):\n        model = Net("),
]


def mine(tmp_path, *changes):
    return edited("template.py", tmp_path / "mine.py", *changes)


def assert_two_train_as_one(script, tmp_path, env=None):
    """The two are stopped and resumed on the way."""
    launch(script, *SHORT, "--grad-accum", 2, "--output-dir", tmp_path / "one")
    for more in (["--stop-after", 3], []):
        launch(script, *SHORT, *more, "--output-dir", tmp_path / "two", processes=2, env=env)
    assert_same_weights(tmp_path / "one", tmp_path / "two", 1e-5)


def cosine(peak, step, length):
    return peak * (1 + math.cos(math.pi * (step - 1) / length)) / 2


@pytest.mark.long
def test_a_prepared_scheduler_follows_the_steps_the_length_and_a_forks_rate(tmp_path):
    script = mine(tmp_path, *scheduled())
    assert_two_train_as_one(script, tmp_path)
    launch(script, "--fork", tmp_path / "two/checkpoints/step-3", "--lr", 0.01, "--output-dir", tmp_path / "fork")
    launch(script, "--max-steps", 12, "--output-dir", tmp_path / "two")
    extended = [cosine(3e-3, step, 8 if step <= 8 else 12) for step in range(1, 13)]
    assert [row["lr"] for row in metrics(tmp_path / "two")] == pytest.approx(extended)
    forked = [cosine(3e-3 if step <= 3 else 0.01, step, 8) for step in range(1, 9)]
    assert [row["lr"] for row in metrics(tmp_path / "fork")] == pytest.approx(forked)


def test_a_sequence_of_schedulers_is_extended_too(tmp_path):
    parts = "[torch.optim.lr_scheduler.ConstantLR(optimizer, 0.5, 2), " + COSINE.replace("steps", "steps - 2") + "]"
    script = mine(tmp_path, *scheduled(f"torch.optim.lr_scheduler.SequentialLR(optimizer, {parts}, [2])"))
    for steps in (4, 8):
        launch(script, *SHORT, "--max-steps", steps, "--output-dir", tmp_path / "run")
    assert [row["lr"] for row in metrics(tmp_path / "run")[4:]] == pytest.approx(
        [cosine(3e-3, step, 6) for step in range(3, 7)]
    )


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (scheduled(prepared="scheduler"), "would reset the learning rate scheduler"),
        ([*scheduled(), ("sharding=True))", "sharding=True), step_scheduler_with_optimizer=False)")], "took 2 steps"),
    ],
)
def test_a_scheduler_that_would_go_wrong_stops_the_run(tmp_path, changes, cause):
    assert cause in refusal(mine(tmp_path, *changes), *SHORT, "--grad-accum", 2)


@pytest.mark.long
@pytest.mark.parametrize("env", [None, SHARDED], ids=["ddp", "fsdp"])
def test_layers_that_thaw_are_averaged_and_stay_thawed_on_resume(tmp_path, env):
    script = mine(tmp_path, *THAWED)
    assert_two_train_as_one(script, tmp_path, env)
    fork = ["--fork", tmp_path / "two/checkpoints/step-3", "--lr", 0.01, "--output-dir", tmp_path / "fork"]
    assert "groups that the script added" in refusal(script, *fork)


@pytest.mark.long
def test_tied_weights_stay_tied_and_resume_when_sharded(tmp_path):
    assert_two_train_as_one(mine(tmp_path, *TIED), tmp_path, SHARDED)
    assert torch.equal(weights(tmp_path / "two")["head.weight"], weights(tmp_path / "two")["twin.weight"])


@pytest.mark.long
def test_the_manuals_average_of_the_weights_resumes_when_sharded(tmp_path):
    page = (ROOT / "docs" / "template.md").read_text()
    diff = re.search(r"## An average of the weights\n.*?```diff\n(.*?)```", page, re.DOTALL)[1]
    assert_two_train_as_one(patched("template.py", diff, tmp_path / "mine.py"), tmp_path, SHARDED)
    assert results(tmp_path / "one")["accuracy"] == results(tmp_path / "two")["accuracy"]


@pytest.mark.long
def test_an_unused_layer_is_named_with_a_fix_that_works(tmp_path):
    spare = (HEAD, f"{HEAD}        self.spare = nn.Linear(2, 2)\n")
    line = refusal(mine(tmp_path, spare), *SHORT, processes=2)
    assert "spare.weight, spare.bias got no gradient in step 1" in line
    fix = re.search(r"accelerate\.(Distributed\S+)", line)[1]
    handler = ("settings(options,", f"settings(options, __import__('accelerate').{fix},")
    assert_two_train_as_one(mine(tmp_path, spare, handler), tmp_path)


@pytest.mark.parametrize(
    ("change", "found"),
    [
        (
            ("cross_entropy(net(", "cross_entropy(model("),
            "by step 1 the processes hold different weights (body.0.weight",
        ),
        (
            (SET_RATE, f"{SET_RATE}        model.head.bias.data += (step == 6) * accelerator.process_index\n"),
            "by step 8 the processes hold different weights (head.bias)",
        ),
    ],
    ids=["at once", "later"],
)
def test_weights_that_differ_between_processes_are_never_saved(tmp_path, change, found):
    assert found in refusal(mine(tmp_path, change), *SHORT, "--output-dir", tmp_path / "run", processes=2)
    assert not list(tmp_path.glob("run/**/*model.safetensors"))


def test_a_logged_loss_weighs_steps_alike_when_the_accumulation_changes(tmp_path):
    launch("template.py", *SHORT, "--output-dir", tmp_path / "each")
    for more in (["--stop-after", 3, "--grad-accum", 4], ["--grad-accum", 1]):
        launch("template.py", *SHORT, "--log-every", 8, *more, "--output-dir", tmp_path / "once")
    mean = sum(row["loss"] for row in metrics(tmp_path / "each")) / 8
    assert metrics(tmp_path / "once")[0]["loss"] == pytest.approx(mean, rel=1e-5)
