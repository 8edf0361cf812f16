"""The four rules of docs/change-the-loop.md: each edit trains rightly, or stops with a fix that does."""

import ast
import re
import shutil

import pytest
import torch
from launching import ROOT, Job, assert_same_weights, edited, launch, metrics, patched, refusal, results, weights
from PIL import Image

from trainkit.check.promises import Trial, same_training
from trainkit.run.batches import cumulative_weights, global_batch

PAGE = (ROOT / "docs" / "change-the-loop.md").read_text()
SHORT = ["--smoke", "--max-steps", 6, "--log-every", 1]
BACKWARD = "                accelerator.backward(loss)\n"
STEP = "                optimizer.step()\n"
CLEAR = "                optimizer.zero_grad()\n"
LOSS = "                loss = F.cross_entropy(net(images), batch.labels)\n"
RESUME = "    tk.resume(run, net)"
OPTIMIZER = "    optimizer = torch.optim.AdamW(model.parameters())"
EVALUATE = "            correct, positions = evaluate(accelerator, net, batches)\n"
KEEP_BEST = '            tk.log_and_keep_best(run, scores, "accuracy", higher_is_better=True)\n'
END_STEP = "        tk.end_step(run, lr=lr)"
GATHER = "accelerator.gather_for_metrics((correct, batch.indices))"
SCORES = "tk.accuracy_scores(correct, positions, data.val)"
HEAD = "        self.head = nn.Linear(4 * width, classes)\n"


def mine(folder, *changes):
    return edited("template.py", folder / "mine.py", *changes)


def documented(heading, folder):
    diff = re.search(rf"## {heading}\n.*?```diff\n(.*?)```", PAGE, re.DOTALL)[1]
    return patched("template.py", diff, folder / "mine.py")


def before(line, *added):
    return line, "".join(added) + line


def after(line, *added):
    return line, line + "".join(added)


def in_step(*lines):
    return "".join(f"                {line}\n" for line in lines)


def assert_resumes(script, folder, processes):
    launch(script, *SHORT, "--output-dir", folder / "whole", processes=processes)
    for more in (["--stop-after", 3], []):
        launch(script, *SHORT, *more, "--output-dir", folder / "parts", processes=processes)
    assert_same_weights(folder / "whole", folder / "parts")


@pytest.mark.long
@pytest.mark.parametrize("heading", ["Clipping", "A GAN", "Class weights", "Balanced sampling", "A second dataset"])
def test_a_documented_diff_trains_alike_on_two_processes_and_across_a_resume(heading, tmp_path):
    script = documented(heading, tmp_path)
    micro_batches = 1 if heading == "Class weights" else 2  # that loss does not depend on their number
    launch(script, *SHORT, "--grad-accum", micro_batches, "--output-dir", tmp_path / "one")
    for more in (["--stop-after", 3], []):
        launch(script, *SHORT, *more, "--output-dir", tmp_path / "two", processes=2)
    assert_same_weights(tmp_path / "one", tmp_path / "two", 2e-5)


def test_weights_draw_each_example_in_proportion():
    cumulative = cumulative_weights([0, 1, 3, 0, 4], 5)
    drawn = torch.cat([global_batch(0, step, 5, 1000, cumulative)[0] for step in range(1, 21)])
    assert (drawn.bincount() / len(drawn)).tolist() == pytest.approx([0, 1 / 8, 3 / 8, 0, 1 / 2], abs=0.01)
    assert not {0, 3} & set(drawn.tolist())


PARTIAL = "while micro-batches were still being added"
EARLY = "stepped after accelerator.backward had seen"
LOADER = """    stream = iter(torch.utils.data.DataLoader(data.train, 8, shuffle=True))\n"""
STOPS = {
    "clipped": ([after(BACKWARD, in_step("accelerator.clip_grad_norm_(model.body[0].parameters(), 0.1)"))], PARTIAL),
    "clamped data": ([after(BACKWARD, in_step("model.head.weight.grad.data.clamp_(-1e-4, 1e-4)"))], PARTIAL),
    "cleared first": ([(CLEAR, ""), before(LOSS, CLEAR)], PARTIAL),
    "cleared by the model": ([(CLEAR, in_step("model.zero_grad()"))], PARTIAL),
    "never cleared": ([(CLEAR, "")], "has used already"),
    "no accumulate": ([("accelerator.accumulate(net)", "torch.enable_grad()")], EARLY),
    "plain backward": ([(BACKWARD, in_step("loss.backward()"))], EARLY),
    "skipped": ([before("            images = tk", "            if step == 2 == run.place.first / 16:\n                continue\n")], EARLY),  # noqa: E501
    "unprepared": ([("net, optimizer, val_loader = accelerator.prepare(model, optimizer,", "net, val_loader = accelerator.prepare(model,")], "would reset the AdamW"),  # noqa: E501
    "loose parameter": ([("AdamW(model.parameters())", "AdamW([*model.parameters(), nn.Parameter(torch.ones(7))])")], "shape (7,)"),  # noqa: E501
    "loose average": ([before(RESUME, "    run.model_to_save = Net(16, 10)\n")], "hold run.model_to_save"),
    "own loader": ([before(RESUME, LOADER), before(LOSS, in_step("next(stream)"))], "goes on from step to step"),
    "other model scored": ([("evaluate(accelerator, net, b", "evaluate(accelerator, Net(16, 10), b")], "never called"),
    "train mode": ([("nn.GroupNorm(1, width)", "nn.BatchNorm2d(width)"), ("    net.eval()\n", "")], "in eval mode"),
}  # fmt: skip


@pytest.mark.parametrize("name", STOPS)
def test_an_edit_that_would_go_wrong_stops_the_run(name, tmp_path):
    changes, cause = STOPS[name]
    assert cause in refusal(mine(tmp_path, *changes), *SHORT, "--grad-accum", 2)


AFTERWARDS = ("torch.cat(column) for", "accelerator.gather_for_metrics(torch.cat(column)) for")
MEAN = (SCORES, '{"accuracy": (correct * positions).float().mean()}')
STOPS_OF_TWO = {
    "gathered afterwards": ([(GATHER, "(correct, batch.indices)"), AFTERWARDS, MEAN], "after the loop"),
    "plain gather": ([("accelerator.gather_for_metrics(", "accelerator.gather(")], "scored twice"),
    "not gathered": ([(GATHER, "(correct, batch.indices)"), MEAN], "different values for accuracy"),
    "names": ([("(correct, batch.indices))", "(correct, batch.indices, ['a'] * len(correct)))")], "a call of its own"),
    "own state": ([before(END_STEP, '        run.state["loss"] = loss.item()\n')], "run.state differs"),
}  # fmt: skip


@pytest.mark.parametrize("name", STOPS_OF_TWO)
def test_an_edit_that_would_go_wrong_on_two_processes_stops_the_run(name, tmp_path):
    changes, cause = STOPS_OF_TWO[name]
    assert cause in refusal(mine(tmp_path, *changes), *SHORT, "--timeout-minutes", 0.1, processes=2)


def test_a_gan_that_lets_one_loss_reach_the_other_model_trains_until_it_accumulates(tmp_path):
    """In this order, that of torch's DCGAN tutorial, the second loss leaves gradients that are cleared unused."""
    head = "    head_optimizer = accelerator.prepare(torch.optim.SGD(model.head.parameters(), 0.1))\n"
    first = in_step(
        "accelerator.backward(F.cross_entropy(model.head(torch.ones(len(images), 64)), batch.labels))",
        "head_optimizer.step()",
    )
    changes = [("AdamW(model.parameters())", "AdamW(model.body.parameters())"), before(RESUME, head)]
    script = mine(tmp_path, *changes, before(LOSS, first), after(CLEAR, in_step("head_optimizer.zero_grad()")))
    assert "results: " in launch(script, *SHORT)
    assert "whose optimiser has stepped already" in refusal(script, *SHORT, "--grad-accum", 2)


def test_a_further_update_after_the_micro_batches_and_a_model_compiled_by_hand_are_valid(tmp_path):
    penalty = "        accelerator.backward(model.head.weight.square().sum() * options.grad_accum)\n"
    update = f"{penalty}        optimizer.step()\n        optimizer.zero_grad()\n"
    compiled = ("    # Training\n", '    net = torch.compile(net, backend="eager")\n')
    script = mine(tmp_path, before("        if batches :=", update), compiled)
    for count in (1, 2):
        launch(script, *SHORT, "--grad-accum", count, "--output-dir", tmp_path / str(count))
    assert_same_weights(tmp_path / "1", tmp_path / "2", 5e-4)  # a step moves a weight by up to 3e-3


def test_a_process_that_leaves_alone_ends_the_job(tmp_path):
    script = mine(
        tmp_path, before(END_STEP, "        if step == 5 and accelerator.is_main_process:\n            break\n")
    )
    job = Job(script, *SHORT, "--timeout-minutes", 0.05, processes=2).wait()
    assert job.codes[0] == 1 and "only some processes left the loop in step 5" in job.output


def test_valid_edits_train_as_the_template_does(tmp_path):
    buffers = "".join(
        f"        self.register_buffer('{name}', {value}, False)\n"
        for name, value in {"turns": "torch.ones(2) * 1j", "lowest": "torch.tensor(math.inf)"}.items()
    )
    script = mine(
        tmp_path,
        before(RESUME, "    next(iter(val_loader))\n"),
        after(HEAD, buffers),
        (SCORES, '{"accuracy": correct.float().mean(), "other": correct.numpy().mean(dtype="float32")}'),
        ("lr=lr)", "lr=torch.tensor(lr))"),
    )
    flags = [*SHORT, "--batch-size", 1024, "--grad-accum", 4, "--output-dir"]
    launch(script, *flags, tmp_path / "edited")
    launch("template.py", *flags, tmp_path / "plain")
    assert_same_weights(tmp_path / "plain", tmp_path / "edited")
    assert results(tmp_path / "edited")["other"] == pytest.approx(results(tmp_path / "plain")["accuracy"])


def test_the_checker_names_the_diff_for_class_weights(tmp_path):
    script = mine(tmp_path, ("batch.labels)\n", "batch.labels, torch.arange(10.0) ** 2)\n"))
    verdict = same_training(Trial(script, ["--smoke", "--max-steps", 2], tmp_path / "trial"))
    assert verdict.outcome == "FAILED" and "'Class weights' in docs/change-the-loop.md" in verdict.reason


def test_a_learned_loss_resumes_with_the_printed_lines(tmp_path):
    built = "    criterion = nn.Linear(10, 10)\n    optimizer = torch.optim.AdamW([*model.parameters(), *criterion.parameters()])"  # noqa: E501
    changes = [(OPTIMIZER, built), ("cross_entropy(net(images),", "cross_entropy(criterion(net(images)),")]
    lines = refusal(mine(tmp_path, *changes), *SHORT).splitlines()[-2:]
    assert_resumes(mine(tmp_path, *changes, (RESUME, "\n".join(f"  {line}" for line in lines))), tmp_path, 2)


def test_a_hook_of_the_users_own_resumes_to_the_same_bits(tmp_path):
    script = documented("A gradient hook of your own", tmp_path)
    assert_resumes(script, tmp_path, 2)
    assert "bytes_sent_per_step" not in results(tmp_path / "whole")
    shared = ('tk.register_per_process(run, "residuals", residuals, additive=True)', "accelerator.register_for_checkpointing(residuals)")  # noqa: E501  # fmt: skip
    assert "tk.register_per_process" in refusal(edited(script, tmp_path / "shared.py", shared), *SHORT, processes=2)
    exact = edited(script, script, (", additive=True", ""))
    assert "launch as many again" in refusal(exact, "--max-steps", 7, "--output-dir", tmp_path / "whole", processes=4)


def test_timms_scheduler_takes_a_forks_rate_and_a_new_length(tmp_path):
    scheduler = """    from timm.scheduler import PolyLRScheduler
    scheduler = PolyLRScheduler(optimizer, run.total_steps, power=1, t_in_epochs=False)
    accelerator.register_for_checkpointing(scheduler)
"""
    script = mine(
        tmp_path,
        ("AdamW(model.parameters())", "AdamW(model.parameters(), options.lr)"),
        before(RESUME, scheduler),
        (
            '            group["lr"] = lr\n',
            '            scheduler.step_update(step - 1)\n            lr = group["lr"]\n',
        ),
    )
    launch(script, *SHORT, "--save-every", 3, "--output-dir", tmp_path / "run")
    launch(script, "--fork", tmp_path / "run/checkpoints/step-3", "--lr", 0.1, "--output-dir", tmp_path / "fork")
    launch(script, "--max-steps", 8, "--output-dir", tmp_path / "run")
    assert [row["lr"] for row in metrics(tmp_path / "fork")[3:]] == pytest.approx([0.1 * n / 6 for n in (3, 2, 1)])
    assert [row["lr"] for row in metrics(tmp_path / "run")[6:]] == pytest.approx([3e-3 * n / 8 for n in (2, 1)])


def test_a_rate_that_training_has_changed_cannot_take_a_forks(tmp_path):
    decay = '            run.state["lr"] *= 0.9\n            group["lr"] = run.state["lr"]\n'
    script = mine(
        tmp_path, before(RESUME, '    run.state["lr"] = options.lr\n'), ('            group["lr"] = lr\n', decay)
    )
    launch(script, *SHORT, "--stop-after", 2, "--output-dir", tmp_path / "run")
    assert "run.state['lr'] is built from" in refusal(script, "--fork", tmp_path / "run", "--lr", 0.1)


def test_weights_that_are_switched_for_the_evaluation_are_saved_so_or_not_at_all(tmp_path):
    halve, double = (f"model.head.weight.data.mul_({factor})\n" for factor in (0.5, 2))
    switched = before(EVALUATE, "            ", halve)
    script = mine(tmp_path, switched, before(KEEP_BEST, "            ", double))
    assert "head.weight has changed" in refusal(script, *SHORT)

    late = [switched, after(KEEP_BEST, "            ", double)]
    assert "before tk.finish_run" in refusal(mine(tmp_path, *late), *SHORT, "--output-dir", tmp_path / "run")
    launch(mine(tmp_path, *late, before("    tk.finish_run", "    ", halve)), "--output-dir", tmp_path / "run")
    launch("template.py", *SHORT, "--output-dir", tmp_path / "plain")
    assert torch.equal(2 * weights(tmp_path / "run")["head.weight"], weights(tmp_path / "plain")["head.weight"])


def test_evaluations_noise_does_not_follow_the_seed(tmp_path):
    script = mine(tmp_path, (EVALUATE, "            noise = [tk.example_noise(run, b.labels.shape).sum() for b in batches if net(b.images).ndim]\n"), (SCORES, '{"accuracy": sum(noise)}'))  # noqa: E501  # fmt: skip
    scores = []
    for number, flags in enumerate([[], ["--seed", 1], ["--eval-seed", 1]]):
        launch(script, "--smoke", "--max-steps", 1, *flags, "--output-dir", tmp_path / str(number))
        scores.append(results(tmp_path / str(number))["accuracy"])
    assert scores[0] == scores[1] != scores[2]


def test_early_stopping_records_its_step_and_can_be_extended(tmp_path):
    words = [documented("Early stopping", tmp_path), "--smoke", "--eval-every", 2, "--lr", 1e-6, "--output-dir", tmp_path / "run"]  # noqa: E501  # fmt: skip
    launch(*words, "--max-steps", 50, processes=2)
    found = results(tmp_path / "run")
    assert (found["steps"], found["planned_steps"]) == (6, 50)  # the first evaluation, and two that are no better
    assert found["accuracy"] == metrics(tmp_path / "run")[-1]["val_accuracy"]
    assert "is finished, after 6 steps" in launch(*words, "--max-steps", 50)
    assert "resuming from step 6" in launch(*words, "--max-steps", 60)


@pytest.mark.parametrize(("line", "steps"), [("        lr = options.lr", 3), (END_STEP, 4)], ids=["before", "after"])
def test_a_step_that_was_left_counts_if_it_was_trained(line, steps, tmp_path):
    script = mine(tmp_path, before(line, "        if step == 4:\n            break\n"))
    launch(script, *SHORT, "--eval-every", 3, "--output-dir", tmp_path / "run")
    launch("template.py", *SHORT, "--stop-after", steps, "--output-dir", tmp_path / "plain")
    saved = (tmp_path / name / f"checkpoints/step-{steps}/model.safetensors" for name in ("run", "plain"))
    assert next(saved).read_bytes() == next(saved).read_bytes()
    assert [row["step"] for row in metrics(tmp_path / "run")] == list(range(1, steps + 1))
    assert results(tmp_path / "run")["steps"] == steps and ("accuracy" in results(tmp_path / "run")) == (steps == 3)


def test_the_manual_scores_and_samples_from_a_copys_run(tmp_path, digit_folders):
    shutil.copytree(digit_folders / "7", tmp_path / "new_photos")
    launch(documented("A GAN", tmp_path), *SHORT, "--output-dir", "runs/gan", cwd=tmp_path)
    launch(mine(tmp_path), "--smoke", "--output-dir", "runs/mine", cwd=tmp_path)
    outputs = []
    for snippet in re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL):
        (tmp_path / "snippet.py").write_text(snippet)
        outputs.append(launch(tmp_path / "snippet.py", cwd=tmp_path))
    labels = ast.literal_eval(outputs[0].splitlines()[-1])
    assert labels.count("7") > 0.9 * len(labels) and min(Image.open(tmp_path / "samples.png").size) >= 4 * 8


def test_a_teacher_that_was_copied_before_sharding_is_told_when_to_be_made(tmp_path):
    teacher = before("    tk.init_model(", "    teacher = __import__('copy').deepcopy(model)\n")
    follow = before(END_STEP, "        teacher.head.weight.data.lerp_(model.head.weight.data, 0.1)\n")
    message = refusal(mine(tmp_path, teacher, follow), *SHORT, processes=2, env={"ACCELERATE_USE_FSDP": "true"})
    assert "copy.deepcopy(model) after" in message


def test_processes_that_round_differently_go_on_and_report_their_bytes(tmp_path):
    nudge = "model.head.weight.data.mul_(1 + 2e-7 * accelerator.process_index)"
    output = launch(mine(tmp_path, after(STEP, in_step(nudge))), *SHORT, "--output-dir", tmp_path / "run", processes=2)
    launch("template.py", *SHORT, "--grad-accum", 2, "--output-dir", tmp_path / "plain")
    assert "round differently" in output
    assert_same_weights(tmp_path / "run", tmp_path / "plain", 1e-5)
    assert results(tmp_path / "run")["bytes_sent_per_step"] == sum(w.nbytes for w in weights(tmp_path / "run").values())
    # At this rate an unwrapped model's weights differ by no more, and its gradients tell.
    unwrapped = mine(tmp_path, ("cross_entropy(net(", "cross_entropy(model("))
    assert "different weights" in refusal(unwrapped, *SHORT, "--lr", 1e-8, processes=2)


def test_a_process_that_would_wait_for_days_ends_when_another_fails():
    prelude = """
import time, trainkit as tk, trainkit.launch.watchdog as watchdog
watchdog.GRACE_SECONDS = 0
tk.load_splits = lambda *_, **__: time.sleep(1000) if RANK else 1 / 0  # as NCCL waits
"""
    job = Job("template.py", *SHORT, processes=2, prelude=prelude).wait(as_launcher=False)
    assert job.codes == [1, 1] and "another process of this job has failed" in job.output


def test_a_fork_of_a_read_only_run_can_write_all_that_it_copies(tmp_path):
    launch("template.py", *SHORT, "--output-dir", tmp_path / "run")
    for path in (tmp_path / "run").rglob("*"):
        path.chmod(path.stat().st_mode & ~0o222)
    launch("template.py", "--fork", tmp_path / "run", "--max-steps", 7, "--output-dir", tmp_path / "fork")
    copies = [path for path in (tmp_path / "fork").rglob("*") if path.suffix != ".py"]
    assert results(tmp_path / "fork")["steps"] == 7 and all(path.stat().st_mode & 0o200 for path in copies)
