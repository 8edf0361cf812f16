"""A copied script under a user's edits: the docs' snippets, further state, and calls left out."""

import json
import os
import re
import runpy
import shutil
import textwrap
import zlib

import pytest
import torch
from launching import ROOT, assert_same_weights, edited, launch, patched, refusal, results, weights
from safetensors.torch import load_file

import trainkit as tk
from trainkit.check.__main__ import main as check

PAGE = (ROOT / "docs" / "template.md").read_text()
RESUME = "    tk.resume(run, net)"


def with_snippet(heading, target):
    """The template, with the diff that stands under `heading` in the docs."""
    diff = re.search(rf"## {heading}\n.*?```diff\n(.*?)```", PAGE, re.DOTALL)[1]
    return patched("template.py", diff, target)


@pytest.mark.long
def test_the_template_learns_is_short_and_needs_no_models(tmp_path):
    text = (ROOT / "scripts" / "template.py").read_text()
    assert len(text.splitlines()) <= 120 and "models" not in text
    launch("template.py", "--smoke", "--output-dir", tmp_path / "a")
    assert results(tmp_path / "a")["accuracy"] > 0.8
    launch("template.py", "--smoke", "--init-from", tmp_path / "a", "--lr", 1e-12, "--output-dir", tmp_path / "b")
    assert_same_weights(tmp_path / "a", tmp_path / "b", tolerance=1e-6)


def test_the_docs_use_only_declared_names():
    assert set(re.findall(r"tk\.(\w+)", PAGE)) <= set(tk.__all__)


def test_a_model_without_a_config_is_told_how_to_load(tmp_path):
    net = runpy.run_path(ROOT / "scripts" / "template.py")["Net"]
    tk.save_model(net(4, 3), tmp_path)
    with pytest.raises(tk.UserError, match=r"build it yourself, and fill it with tk.load_weights\(model, "):
        tk.load_model(tmp_path, net)


@pytest.mark.long
def test_the_ema_snippet_keeps_the_promises_and_saves_the_average(tmp_path):
    script = with_snippet("An average of the weights", tmp_path / "ema.py")
    assert check([str(script)]) == 0
    flags = ["--max-steps", 3, "--save-every", 1, "--keep-checkpoints", 3, "--grad-accum", 2]
    launch(script, "--smoke", *flags, "--output-dir", tmp_path / "run")
    steps = [load_file(file) for file in sorted(tmp_path.glob("run/checkpoints/*/model.safetensors"))]
    for name, saved in weights(tmp_path / "run").items():
        first, second, third = (step[name] for step in steps)
        torch.testing.assert_close(saved, 0.99**2 * first + 0.99 * 0.01 * second + 0.01 * third)


@pytest.mark.long
def test_the_two_optimiser_snippet_keeps_the_promises(tmp_path, capsys):
    script = with_snippet("Two optimisers", tmp_path / "two.py")
    assert check([str(script)]) == 0 and capsys.readouterr().out.count(": ok - ") == 3
    launch(script, "--smoke", "--max-steps", 2, "--output-dir", tmp_path / "run")
    states = [torch.load(file)["state"][0] for file in sorted(tmp_path.glob("run/checkpoints/step-2/optimizer*.bin"))]
    assert ["exp_avg" in states[0], "momentum_buffer" in states[1]] == [True, True]


@pytest.mark.long
def test_a_second_model_and_plain_state_resume_to_the_same_bits_on_four_processes(tmp_path):
    set_up = """
        critic = nn.Sequential(nn.Linear(10, 300), nn.Tanh(), nn.Linear(300, 1))
        critic, critic_optimizer = accelerator.prepare(critic, torch.optim.Adam(critic.parameters()))
        run.state = {"seen": 0, "sum": torch.zeros(())}
        tk.resume(run, net, critic)
    """
    step = """
        critic_loss = critic(net(images).detach()).square().mean()
        accelerator.backward(critic_loss)
        critic_optimizer.step()
        critic_optimizer.zero_grad()
        optimizer.zero_grad()
        run.state["seen"] += 1
        run.state["sum"] += accelerator.reduce(critic_loss.detach())
    """
    script = edited(
        "template.py",
        tmp_path / "two.py",
        (RESUME, textwrap.indent(textwrap.dedent(set_up), " " * 4)),
        ("            tk.record(run, loss=loss)", textwrap.indent(textwrap.dedent(step), " " * 12)),
        ("tk.finish_run(run)", 'tk.finish_run(run, seen=run.state["seen"], total=run.state["sum"].item())'),
    )
    for name, more in [("whole", []), ("broken", ["--stop-after", 3]), ("broken", [])]:
        launch(script, "--smoke", "--max-steps", 6, *more, "--output-dir", tmp_path / name, processes=4)
    whole, broken = results(tmp_path / "whole"), results(tmp_path / "broken")
    assert (broken["seen"], broken["total"]) == (6, whole["total"])


@pytest.mark.parametrize("name", ["custom_checkpoint_0.pkl", "state.pt"])
def test_a_trap_in_a_scripts_own_state_is_refused(tmp_path, name):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    own = f"    accelerator.register_for_checkpointing(nn.Linear(1, 1))\n    run.state['a'] = 1\n{RESUME}"
    words = [edited("template.py", tmp_path / "mine.py", (RESUME, own)), "--smoke", "--output-dir", tmp_path / "run"]
    launch(*words, "--stop-after", 1)
    checkpoint = tmp_path / "run" / "checkpoints" / "step-1"
    torch.save({"weight": Trap()}, checkpoint / name)
    stored = results(checkpoint, "progress.json")
    stored["files"][name] = zlib.crc32((checkpoint / name).read_bytes())
    (checkpoint / "progress.json").write_text(json.dumps(stored))
    assert "could run code" in refusal(*words, env={"TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "1"})
    assert not (tmp_path / "sprung").exists()


def test_a_step_that_is_never_ended_stops_the_run(tmp_path):
    script = edited("template.py", tmp_path / "mine.py", ("        tk.end_step(run, lr=lr)", "        pass"))
    assert "tk.end_step(run)" in refusal(script, "--smoke", "--output-dir", tmp_path / "run")


def test_state_that_cannot_be_resumed_stops_the_run(tmp_path):
    script = edited("template.py", tmp_path / "mine.py", (RESUME, f"{RESUME}; run.state['where'] = run.folder"))
    assert "a resume would refuse (pathlib." in refusal(script, "--smoke", "--max-steps", 3)


@pytest.mark.parametrize(
    ("instead", "cause"),
    [
        ("    pass", "call tk.resume(run, net)"),
        (f"{RESUME}; accelerator.register_for_checkpointing(nn.ReLU())", "call tk.resume last"),
    ],
)
def test_a_script_that_would_lose_state_on_a_resume_does_not_train(tmp_path, instead, cause):
    assert cause in refusal(edited("template.py", tmp_path / "mine.py", (RESUME, instead)), "--smoke")


def test_a_run_keeps_the_scripts_text_and_says_when_it_has_changed(tmp_path):
    script = shutil.copy(ROOT / "scripts" / "template.py", tmp_path / "mine.py")
    words = [script, "--smoke", "--max-steps", 3, "--output-dir", tmp_path / "run"]
    texts = [script.read_text()]
    assert "warning" not in launch(*words, "--stop-after", 1) + launch(*words, "--stop-after", 1)
    for state, edit in {"resuming": "EDITED = 1", "is finished": "# a comment"}.items():
        texts.append(f"{texts[-1]}{edit}\n")
        script.write_text(texts[-1])
        output = launch(*words)
        assert state in output and ("note: mine.py has changed" in output) == (state == "resuming")
    assert sorted(file.read_text() for file in tmp_path.glob("run/code/*/mine.py")) == texts[:2]


def test_typed_workers_that_are_ignored_are_noted():
    assert launch("template.py", "--smoke", "--max-steps", 1, "--workers", 2).count("--workers is ignored") == 1
