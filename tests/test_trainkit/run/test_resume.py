"""Kills, signals, damage and mistakes, all against train_cifar.py."""

import json
import os
import shutil
import signal
import zlib

import pytest
import torch
from launching import (
    DIE,
    WITH_SCALER,
    Job,
    after_step,
    assert_same_weights,
    contents,
    launch,
    metrics,
    refusal,
    results,
    weights,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

SCRIPT = "train_cifar.py"
# Six steps to an epoch, with augmentation, batch norm, and intervals that do not line up.
FLAGS = [
    "--smoke",
    "--batch-size",
    "256",
    "--max-steps",
    "14",
    "--crop-padding",
    "1",
    "--flip",
    "--save-every",
    "4",
    "--log-every",
    "3",
]


def train(folder, *more, how=launch, **settings):
    return how(SCRIPT, *FLAGS, "--output-dir", folder, *more, **settings)


def checkpoints(folder):
    return sorted(
        int(path.parent.name[5:])
        for path in folder.glob("checkpoints/step-*[0-9]/progress.json")
        if "." not in path.parent.name
    )


def on_rename(name, action):
    """A prelude that runs `action` just before something is given the final name `name`."""
    return f"""
replace = os.replace
def replacing(source, target):
    if str(target).endswith({name!r}):
        {action}
    replace(source, target)
os.replace = replacing
"""


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    train(folder := tmp_path_factory.mktemp("unbroken"))
    return folder


@pytest.fixture(scope="module")
def _at_step_nine(tmp_path_factory):
    train(folder := tmp_path_factory.mktemp("stopped"), "--stop-after", 9)
    return folder


@pytest.fixture
def stopped(_at_step_nine, tmp_path):
    """A run with checkpoints at steps 8 and 9."""
    return shutil.copytree(_at_step_nine, tmp_path / "run")


@pytest.mark.long
@pytest.mark.parametrize("processes", [1, 4])
def test_a_run_killed_again_and_again_ends_as_an_unbroken_one(tmp_path, processes):
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    train(whole, processes=processes)
    kills = [
        (after_step(4, DIE), []),  # before the first checkpoint
        (after_step(7, DIE), [4]),  # after an evaluation and a log line that the checkpoint does not know of
        (f"torch.save = lambda *_, **__: {DIE}", [4]),  # between a checkpoint's files
        (on_rename("step-12", DIE), [4, 8]),  # with a checkpoint written but not published
        (on_rename("results.json", DIE), [12, 14]),  # with only the results to go
    ]
    for prelude, left in kills:
        assert -signal.SIGKILL in train(broken, how=Job, processes=processes, prelude=prelude).wait().codes
        assert checkpoints(broken) == left
    train(broken, processes=processes)

    assert_same_weights(whole, broken)
    for name in ("model.safetensors", "score.json"):
        assert (whole / "best" / name).read_bytes() == (broken / "best" / name).read_bytes()
    assert metrics(broken) == metrics(whole)
    (events,) = (broken / "logs").iterdir()
    assert [event.step for event in EventAccumulator(str(events)).Reload().Scalars("loss")] == [3, 6, 9, 12, 14]


@pytest.mark.long
def test_a_run_stopped_on_two_processes_sees_the_same_examples_on_one_and_four(tmp_path):
    def seen(folder, *more, processes):
        """The examples of each step of one launch, in order."""
        prelude = f"""
import trainkit
batches = trainkit.train_batches
def spy(run, images):
    for step, micro_batches in batches(run, images):
        with open({str(tmp_path / "seen")!r}, "a") as file:
            for number, batch in zip(micro_batches.numbers, micro_batches):
                file.write(f"[{{step}}, {{number}}, {{batch.indices.tolist()}}]\\n")
        yield step, micro_batches
trainkit.train_batches = spy
"""
        train(tmp_path / folder, "--norm", "group", "--base-lr", 0.002, *more, processes=processes, prelude=prelude)
        rows = sorted(map(json.loads, (tmp_path / "seen").read_text().splitlines()))
        (tmp_path / "seen").unlink()
        return [index for _, _, indices in rows for index in indices]

    whole, start = seen("whole", processes=1), seen("1", "--stop-after", 5, processes=2)
    shutil.copytree(tmp_path / "1", tmp_path / "4")
    assert len(whole) == 14 * 256
    for processes in (1, 4):
        assert start + seen(str(processes), "--grad-accum", 2, processes=processes) == whole
        assert_same_weights(tmp_path / "whole", tmp_path / str(processes), tolerance=1e-4)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_to_one_rank_saves_and_stops_all(tmp_path, number):
    job = train(tmp_path, how=Job, processes=2, prelude=after_step(5, f"RANK and os.kill(os.getpid(), {int(number)})"))
    assert job.wait(as_launcher=False).codes == [128 + number] * 2
    assert checkpoints(tmp_path) == [4, 5]


@pytest.mark.long
@pytest.mark.parametrize("step", [6, 14])
def test_a_signal_during_an_evaluation_loses_neither_the_step_nor_the_evaluation(unbroken, tmp_path, step):
    train(tmp_path, how=Job, prelude=after_step(step, "os.kill(os.getpid(), signal.SIGTERM)")).wait()
    assert checkpoints(tmp_path)[-1] == step > metrics(tmp_path)[-1]["step"]
    train(tmp_path)
    assert_same_weights(unbroken, tmp_path)
    assert metrics(tmp_path) == metrics(unbroken)


def test_a_signal_to_loader_workers_too_still_saves(digit_folders, tmp_path):
    everyone = "[p.terminate() for me in [__import__('psutil').Process()] for p in [*me.children(), me]]"
    flags = ["--data", digit_folders, "--batch-size", 16, "--max-device-gib", 0, "--workers", 2]
    job = train(tmp_path, *flags, how=Job, prelude=after_step(5, everyone)).wait()
    assert (job.codes, checkpoints(tmp_path)) == ([143], [4, 5])


def test_checkpoints_come_by_elapsed_time_and_only_the_newest_are_kept(tmp_path):
    train(tmp_path, "--save-every", 1000, "--save-minutes", 1e-9, "--keep-checkpoints", 3)
    assert checkpoints(tmp_path) == [12, 13, 14]


def test_a_truncated_checkpoint_gives_way_to_the_one_before(unbroken, stopped):
    os.truncate(stopped / "checkpoints" / "step-9" / "optimizer.bin", 1000)
    output = train(stopped)
    assert "warning:" in output and "step-9 is damaged" in output and "resuming from step 8" in output
    assert_same_weights(unbroken, stopped)
    assert metrics(stopped) == metrics(unbroken)


def test_with_no_whole_checkpoint_the_run_does_not_start_over(stopped):
    for file in stopped.glob("checkpoints/*/model.safetensors"):
        os.truncate(file, 10)
    assert "no earlier checkpoint is whole" in train(stopped, how=refusal)
    assert metrics(stopped)[-1]["step"] == 9


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_is_named_and_leaves_the_checkpoints_whole(unbroken, stopped):
    before = contents(stopped / "checkpoints")
    prelude = "save = torch.save; torch.save = lambda value, *_, **__: save(value, open('/dev/full', 'wb', 0))"
    line = train(stopped, how=refusal, prelude=prelude)
    assert "cannot write step-12" in line and "disk" in line
    assert contents(stopped / "checkpoints") == before
    train(stopped)
    assert_same_weights(unbroken, stopped)


def test_a_live_run_refuses_a_second_writer_and_a_dead_one_does_not(tmp_path):
    first = train(tmp_path, how=Job, prelude=after_step(5, "print('waiting', flush=True); signal.pause()"))
    try:
        first.wait_for("waiting")
        assert "another launch is writing" in train(tmp_path, how=refusal)
    finally:
        first.send(signal.SIGKILL)
    first.wait()
    assert "resuming from step 4" in train(tmp_path)


@pytest.mark.parametrize("name", ["notes.txt", "checkpoints/step-1/mine", "results.json", "run.json", "model/a.bin"])
def test_someone_elses_files_are_never_lost(tmp_path, name):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text("{}")
    if name == "notes.txt":
        train(tmp_path)
    else:
        assert "choose another --output-dir" in train(tmp_path, how=refusal)
    assert (tmp_path / name).read_text() == "{}"


def test_changed_training_options_are_refused_with_both_values(stopped):
    before = contents(stopped)
    line = train(stopped, "--base-lr", 0.3, "--seed", 1, "--batch-size", 128, how=refusal)
    for change in ("--base-lr was 0.05, is now 0.3", "--seed was 42, is now 1", "--batch-size was 256, is now 128"):
        assert change in line
    assert contents(stopped) == before


def test_free_options_may_change(stopped):
    flags = "--max-steps 16 --grad-accum 2 --dist-backend gloo --log-every 1 --eval-every 5 --save-every 2 --cpu"
    train(stopped, *flags.split(), "--report-to", "none", "--val-batch-size", 10, processes=2)
    assert [row["step"] for row in metrics(stopped)] == [3, 6, *range(9, 17)]


def test_a_run_can_be_cut_short_at_its_checkpoint_but_not_before(stopped):
    assert "is at step 9, past the 5" in train(stopped, "--max-steps", 5, how=refusal)
    train(stopped, "--max-steps", 9)
    assert results(stopped)["loss"] == metrics(stopped)[-1]["val_loss"]
    assert [row["step"] for row in metrics(stopped)] == [3, 6, 9]


def test_data_may_move_but_not_change(digit_folders, tmp_path):
    train(tmp_path / "run", "--data", digit_folders, "--stop-after", 1)
    moved = shutil.copytree(digit_folders, tmp_path / "moved")
    assert "resuming from step 1" in train(tmp_path / "run", "--data", moved, "--stop-after", 1)
    assert "holds another experiment" in train(tmp_path / "run", "--data", "digits", how=refusal)


def test_a_finished_run_is_left_alone_and_keeps_its_results_when_extended(unbroken, tmp_path):
    run = shutil.copytree(unbroken, tmp_path / "run")
    assert "is finished" in train(run)
    assert contents(run) == contents(unbroken)
    assert "schedule is laid out again" in train(run, "--max-steps", 20)
    assert results(run)["steps"] == 20
    assert results(run / "finished" / "step-14") == results(unbroken)
    assert_same_weights(run / "finished" / "step-14", unbroken)
    assert not torch.equal(weights(run)["fc.weight"], weights(unbroken)["fc.weight"])


def test_the_best_model_is_remembered_across_a_resume(stopped):
    (stopped / "best" / "score.json").write_text('{"step": 6, "accuracy": 1.0}')
    before = contents(stopped / "best")
    train(stopped)
    assert contents(stopped / "best") == before


@pytest.mark.long
@pytest.mark.parametrize(
    "fault",
    [
        "import torch.nn.functional as F; ce = F.cross_entropy\n"
        "F.cross_entropy = lambda *a, **k: ce(*a, **k) + (float('inf') if RANK else 0)",
        after_step(3, "RANK and optimizer.param_groups[0]['params'][0].data.fill_(float('nan'))"),
    ],
    ids=["loss", "weights on the step of a save"],
)
def test_non_finite_numbers_on_one_rank_stop_all_and_replace_nothing(stopped, fault):
    before = contents(stopped / "checkpoints"), contents(stopped / "best")
    job = train(stopped, how=Job, processes=2, prelude=fault).wait(as_launcher=False)
    assert job.codes == [1, 1] and "is not finite" in job.output
    assert (contents(stopped / "checkpoints"), contents(stopped / "best")) == before


@pytest.mark.long
def test_an_overflow_that_the_scaler_handles_does_not_stop_the_run(tmp_path):
    train(tmp_path / "whole", "--base-lr", 0.2, prelude=WITH_SCALER, processes=2)
    assert torch.load(tmp_path / "whole" / "checkpoints" / "step-14" / "scaler.pt")["scale"] < 2.0**17
    assert metrics(tmp_path / "whole")[-1]["loss"] < metrics(tmp_path / "whole")[0]["loss"]
    for more in (["--stop-after", 7], []):
        train(tmp_path / "broken", "--base-lr", 0.2, *more, prelude=WITH_SCALER, processes=2)
    assert_same_weights(tmp_path / "whole", tmp_path / "broken")


@pytest.mark.long
def test_an_exception_on_one_rank_ends_the_job(tmp_path):
    job = train(tmp_path, how=Job, processes=2, prelude=after_step(2, "RANK and 1 / 0")).wait(as_launcher=False)
    assert job.codes == [1, 1] and "ZeroDivisionError" in job.output


def test_a_checkpoint_that_would_run_code_is_refused(stopped, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    checkpoint = stopped / "checkpoints" / "step-9"
    torch.save(Trap(), checkpoint / "optimizer.bin")
    stored = results(checkpoint, "progress.json")
    stored["files"]["optimizer.bin"] = zlib.crc32((checkpoint / "optimizer.bin").read_bytes())
    (checkpoint / "progress.json").write_text(json.dumps(stored))
    assert "could run code" in train(stopped, how=refusal)
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize("name", ["run.json", "checkpoints/step-9/progress.json", "best/config.json"])
def test_a_newer_format_is_refused_by_name(stopped, name):
    (stopped / name).write_text(json.dumps({**results(stopped, name), "format_version": 99}))
    flags = ["--eval-only", "--init-from", stopped / "best"] if "best" in name else []
    assert f"{name} has format version 99" in train(stopped, *flags, how=refusal)
