"""What happens to data, caches and folders during a long run. Each refusal's advice is followed."""

import json
import os
import random
import shutil
import signal
import tracemalloc
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch
from launching import (
    DIE,
    Job,
    after_step,
    assert_same_weights,
    contents,
    launch,
    metrics,
    refusal,
    results,
    wait_until,
)
from layouts import dataset, index_of, labelled, png, put, read, tree
from PIL import Image

import trainkit as tk
from trainkit.launch.environment import Launcher
from trainkit.run.metrics import start_logs, stream_rows
from trainkit.store.pictures import plot_curves

CIFAR = ["train_cifar.py", "--smoke", "--norm", "group", "--base-lr", 0.005, "--batch-size", 32, "--max-steps", 10]
STREAMED = ["--max-device-gib", 0, "--workers", 2]
# Without --smoke, so that they find their default folders.
TEMPLATE = ["template.py", "--image-size", 8, "--width", 4, "--batch-size", 32, "--max-steps", 4]
VAR = ["train_var.py", "--depth", 1, "--bs", 32, "--max-steps", 4, "--samples", 0]


@pytest.fixture
def data(digit_folders, tmp_path):
    return shutil.copytree(digit_folders, tmp_path / "data")


@pytest.fixture(scope="module")
def split(digit_folders):
    """The paths of the training images and of the held-out ones, below the data's folder."""
    index = index_of(digit_folders)
    names = np.array(index.names.tobytes().decode().split("\0")[:-1])
    return [names[index.trained].tolist(), names[~index.trained].tolist()]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    launch("train_vqvae.py", "--smoke", "--max-steps", 2, "--output-dir", folder := tmp_path_factory.mktemp("vqvae"))
    return folder


@pytest.fixture
def given(data, split, tmp_path):
    """The same with its split in folders, so that damage to a file does not move it to the other side."""
    for folder, names in zip(("train", "val"), split, strict=True):
        for name in names:
            put(tmp_path / "given" / folder / name, (data / name).read_bytes())
    return tmp_path / "given"


def cut(*paths):
    for path in paths:
        path.write_bytes(path.read_bytes()[:60])


def overwrite_middle(path):
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 2)
        file.write(b"\x01" * 64)


@pytest.mark.long
def test_a_bad_image_is_named_once_and_replaced_alike_however_the_set_is_read(given, split, tmp_path):
    data = given
    bad = [data / "train" / split[0][5], data / "val" / split[1][5]]
    cut(*bad)
    for name, flags, processes in [("held", [], 1), ("read", STREAMED, 1), ("two", STREAMED, 2)]:
        output = launch(
            *CIFAR,
            "--epochs",
            3,
            "--max-steps",
            24,
            "--data",
            data,
            *flags,
            "--log-dir",
            tmp_path / name,
            processes=processes,
        )
        assert [output.count(f"cannot read the image {path}") for path in bad] == [1, 1]
        counted = results(tmp_path / name)
        assert (counted["bad_images"], counted["bad_evaluation_images"]) == (2, 1)
        assert counted["examples"] == len(split[1]) - 1
    assert_same_weights(tmp_path / "held", tmp_path / "read")
    assert_same_weights(tmp_path / "held", tmp_path / "two", tolerance=1e-3)


@pytest.mark.long
def test_cached_tokens_replace_a_bad_image_alike_until_it_is_mended(given, digit_folders, split, tokenizer, tmp_path):
    flags = [*VAR, "--vae", tokenizer, "--data", given, "--mid_reso", 1, "--max-device-gib", 0, "--max-steps", 8]
    cached = [*flags, "--token-cache", tmp_path / "tokens", "--log-dir", tmp_path / "cached"]
    cut(given / "train" / split[0][5], given / "val" / split[1][5])
    launch(*flags, "--log-dir", tmp_path / "direct")
    launch(*cached)
    assert_same_weights(tmp_path / "direct", tmp_path / "cached", tolerance=1e-5)
    assert results(tmp_path / "cached")["examples"] == len(split[1]) - 1
    shutil.copy(digit_folders / split[1][5], given / "val" / split[1][5])
    launch(*cached, "--max-steps", 9)
    assert results(tmp_path / "cached")["examples"] == len(split[1])


@pytest.mark.long
def test_files_that_go_or_come_during_a_run_cost_only_themselves(data, split, tmp_path):
    flags = [*CIFAR, "--data", data, *STREAMED, "--eval-every", 2, "--log-dir", tmp_path / "run"]
    launch(*flags, "--stop-after", 4, prelude=after_step(3, f"os.remove({str(data / split[1][0])!r})"))
    (data / split[0][0]).unlink()
    put(data / "new class" / "1.png", png(1))
    output = launch(*flags, "--max-steps", 24)
    assert "resuming from step 4" in output and "own index of 300 images" in output
    assert (results(tmp_path / "run")["bad_images"], results(tmp_path / "run")["examples"]) == (2, len(split[1]) - 1)
    launch(*flags, "--max-steps", 30, "--data", data.rename(tmp_path / "moved"))
    assert results(tmp_path / "run")["bad_images"] == 2


@pytest.mark.long
@pytest.mark.parametrize(("part", "flags"), [(0, STREAMED), (1, STREAMED), (0, [])], ids=["read", "scored", "held"])
def test_too_many_bad_images_end_every_process_and_the_advice_resumes(data, split, tmp_path, part, flags):
    words = [*CIFAR, "--data", data, *flags, "--eval-every", 4, "--log-dir", tmp_path / "run"]
    launch(*words, "--stop-after", 1)
    for name in split[part][::4]:
        (data / name).unlink()
    job = Job(*words, processes=2).wait(as_launcher=False)
    assert job.codes == [1, 1] and "raise --max-bad-share" in job.output and "Traceback" not in job.output
    assert ("resuming from step 1 " in launch(*words, "--max-bad-share", 0.5)) == (not flags)  # it saved, if it trained
    assert results(tmp_path / "run")["steps"] == 10


def test_when_the_disk_of_the_data_goes_the_run_saves_and_leaves_no_worker(data, tmp_path):
    words = [*CIFAR, "--data", data, *STREAMED, "--max-steps", 40, "--eval-every", 40, "--log-dir", tmp_path / "run"]
    report = "print('workers', *[p.pid for p in __import__('psutil').Process().children()], flush=True)"
    job = Job(*words, prelude=after_step(2, f"{report}; os.rename({str(data)!r}, 'gone')"), cwd=tmp_path).wait()
    assert job.codes == [1] and "error: " in job.output and "Traceback" not in job.output
    workers = list(map(int, job.output.split("workers ")[1].splitlines()[0].split()))
    wait_until(lambda: not any(psutil.pid_exists(pid) and psutil.Process(pid).status() != "zombie" for pid in workers))
    (tmp_path / "gone").rename(data)
    assert len(workers) == 2 and "resuming from step" in launch(*words)


def test_an_image_that_was_trained_on_is_never_scored_and_no_score_is_overwritten(data, split, tmp_path):
    run = tmp_path / "run"
    launch(*CIFAR, "--data", data, "--log-dir", run)

    def score(folder, *more):
        output = launch("train_cifar.py", "--eval-only", "--init-from", run, "--data", folder, *more, cwd=tmp_path)
        return json.loads((tmp_path / output.split("written to ")[1].strip()).read_text()) | {"output": output}

    (data / split[0][0]).unlink()
    (data / split[0][1]).rename((data / split[0][1]).with_name("renamed.png"))
    assert score(data)["loss"] == pytest.approx(results(run)["loss"], rel=1e-5)
    assert score(data, "--tta")["examples"] == len(split[1])
    shutil.copy(data / split[0][2], data / split[1][0])
    assert score(data)["examples"] == len(split[1]) - 1
    assert len(list(run.glob("evaluations/**/results.json"))) == 3

    for number, name in enumerate([*split[0][2:40], *split[1][1:]]):
        put(tmp_path / "other" / name[0] / f"copy-{number}.png", (data / name).read_bytes())
    assert score(tmp_path / "other")["examples"] == len(split[1]) - 1

    score(data, "--output-dir", "mine")
    flags = ["--eval-only", "--init-from", run, "--data", data, "--tta", "--output-dir", tmp_path / "mine"]
    assert "choose another --output-dir" in refusal("train_cifar.py", *flags)


@pytest.mark.long
@pytest.mark.parametrize("script", ["train_var.py", "pretrain_imagegpt.py", "train_vqvae.py"])
def test_a_run_needs_its_first_inputs_no_longer(script, tokenizer, tmp_path):
    start = tmp_path / "start"
    if script == "pretrain_imagegpt.py":
        launch(script, "--smoke", "--max-steps", 1, "--output-dir", start)
    else:
        shutil.copytree(tokenizer, start)
    words = [*VAR, "--mid_reso", 1, "--vae"] if script == "train_var.py" else [script, "--max-steps", 4, "--init-from"]
    launch(*words, "start", "--data", "digits", "--output-dir", "whole", cwd=tmp_path)

    launch(*words, "start", "--data", "digits", "--stop-after", 1, cwd=tmp_path)
    trainer = "pretrain_imagegpt.py" if script == "pretrain_imagegpt.py" else "train_vqvae.py"
    launch(trainer, "--smoke", "--max-steps", 3, "--output-dir", start)  # trained further
    launch(*words, f"{start}/model/", "--data", "digits", "--stop-after", 1, cwd=tmp_path)
    shutil.rmtree(start)
    assert "resuming from step 2" in launch(*words, "./start", "--data", "digits", cwd=tmp_path)
    (run,) = (tmp_path / "runs").iterdir()
    assert_same_weights(tmp_path / "whole", run)


def test_moved_data_finds_its_run_and_its_tokens(data, tokenizer, tmp_path):
    words = [*VAR, "--vae", tokenizer, "--token-cache", "tokens", "--data"]
    first = shutil.copytree(data, tmp_path / "first")
    launch(*words, first, "--stop-after", 2, cwd=tmp_path)
    times = {path: path.stat().st_mtime_ns for path in tmp_path.glob("tokens/**/*.npy")}
    scratch = shutil.copytree(data, tmp_path / "node" / "copy", copy_function=shutil.copyfile)
    shutil.rmtree(first)
    assert "resuming from step 2" in launch(*words, scratch, cwd=tmp_path, processes=2)
    assert {path: path.stat().st_mtime_ns for path in tmp_path.glob("tokens/**/*.npy")} == times != {}


def test_other_bytes_under_the_same_names_and_sizes_are_noticed(tmp_path):
    def write(folder, shade, count=40):
        for index in range(count):
            (folder / str(index % 2)).mkdir(parents=True, exist_ok=True)
            Image.new("L", (8, 8), shade + index).save(folder / str(index % 2) / f"{index}.bmp")

    write(tmp_path / "a", 0)
    launch(*TEMPLATE, "--data", "a", "--stop-after", 1, cwd=tmp_path)
    write(tmp_path / "a", 100, count=1)
    assert "note: 1 images have changed" in launch(*TEMPLATE, "--data", "a", "--stop-after", 1, cwd=tmp_path)
    write(tmp_path / "b", 100)
    output = launch(*TEMPLATE, "--data", "b", cwd=tmp_path)
    assert "resuming" not in output and "unfinished run" not in output

    write(tmp_path / "a", 100)
    assert "--max-bad-share 1" in refusal(*TEMPLATE, "--data", "a", cwd=tmp_path)
    assert "resuming from step 2" in launch(*TEMPLATE, "--data", "a", "--max-bad-share", 1, cwd=tmp_path)


@pytest.mark.parametrize("damage", ["cut", "overwritten", "unwritable"])
def test_a_damaged_or_unwritable_cache_costs_only_time(accelerator, tmp_path, monkeypatch, damage):
    shades = {shade: "ab"[shade % 2] for shade in range(200)}
    dataset(shades, random.Random(0)).to_parquet(tmp_path / "set" / "train.parquet")
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache := tmp_path / "cache"))
    options = tk.DataOptions(data=str(tmp_path / "set"))
    pixels = tk.load_splits(accelerator, options, 4).train.pixels
    files = [*cache.rglob("*.npy"), *cache.rglob("*.arrow")]
    assert len(files) == 3
    for file in files:
        os.truncate(file, file.stat().st_size - 7) if damage == "cut" else overwrite_middle(file)
    if damage == "unwritable":  # a file in the folder's place stops root too
        shutil.rmtree(cache)
        cache.touch()
    assert torch.equal(tk.load_splits(accelerator, options, 4).train.pixels, pixels)
    assert labelled(read(options.data)) == [shades]


@pytest.mark.long
def test_damaged_tokens_are_encoded_again_and_an_unwritable_cache_is_done_without(tokenizer, tmp_path):
    words = [*VAR, "--vae", tokenizer, "--data", "digits", "--mid_reso", 1, "--token-cache"]
    launch(*words, tmp_path / "tokens", "--log-dir", tmp_path / "a", "--stop-after", 1)
    whole = contents(tmp_path / "tokens")
    overwrite_middle(min(tmp_path.glob("tokens/*/train-1/*.npy")))
    launch(*words, tmp_path / "tokens", "--log-dir", tmp_path / "a")
    assert contents(tmp_path / "tokens") == whole
    launch(*words, put(tmp_path / "file", "") / "tokens", "--log-dir", tmp_path / "b")
    assert_same_weights(tmp_path / "a", tmp_path / "b")


@pytest.mark.long
def test_odd_machines_and_folders_do_not_stop_a_run(data, tmp_path):
    os.rename(data / "3", os.fsencode(data) + b"/caf\xe9")
    no_locks = "import errno, fcntl\ndef lockf(*_): raise OSError(errno.ENOSYS, 'Not implemented')\nfcntl.lockf = lockf"
    words = [*CIFAR, "--data", data, "--log-every", 1, "--log-dir", run := tmp_path / "run"]
    env = {"WORLD_SIZE": 1, "RANK": 0, "LOCAL_RANK": 0}
    assert "cannot be locked" in launch(*words, "--stop-after", 5, prelude=no_locks, env=env)

    lines = (run / "metrics.jsonl").read_bytes().splitlines(keepends=True)
    (run / "metrics.jsonl").write_bytes(b"".join([lines[0], b"\0\xff{\n", b"[]\n", *lines[3:]]))
    put(run / "pictures", "in the way")
    assert "pictures should be a folder" in refusal(*words)
    (run / "pictures").unlink()
    assert "line 2 of" in launch(*words, plots=True)
    assert [row["step"] for row in metrics(run)] == [1, *range(4, 11)]
    assert results(run / "model", "config.json")["classes"][-1] == "caf\\xe9"


def test_a_launcher_that_starts_fewer_processes_than_asked_is_noticed(monkeypatch, capsys):
    monkeypatch.setattr(
        "trainkit.launch.accelerator.LAUNCHER", Launcher(1, ["accelerate", "launch", "--num_processes", "2"])
    )
    tk.accelerator_settings(tk.LaunchOptions())
    assert "--multi_gpu" in capsys.readouterr().out


@pytest.mark.long
@pytest.mark.parametrize(("script", "more"), [("sample_var.py", ["--save", "png", "npz"]), ("sample_imagegpt.py", [])])
def test_a_killed_sampling_job_resumes_to_the_same_samples(script, more, tmp_path):
    words = [script, "--smoke", "--samples", 11, "--batch-size", 4, *more, "--output-dir"]
    launch(*words, tmp_path / "whole")
    die_at = """
from PIL.Image import Image
save = Image.save
Image.save = lambda image, path, **more: {} if "{}" in str(path) else save(image, path, **more)
"""
    for name in ("000005", "000010"):
        assert Job(*words, tmp_path / "broken", prelude=die_at.format(DIE, name)).wait().codes == [-signal.SIGKILL]
    put(tmp_path / "broken" / ".draft-4999999-samples.npz", "left by a kill")
    assert "resuming from sample 8 of 11" in launch(*words, tmp_path / "broken")
    whole, broken = contents(tmp_path / "whole"), contents(tmp_path / "broken")
    assert broken.keys() == whole.keys()
    assert all(broken[name].replace(b"broken", b"whole") == whole[name] for name in whole if name.suffix != ".npz")
    if more:
        assert np.array_equal(*(np.load(tmp_path / name / "samples.npz")["arr_0"] for name in ("whole", "broken")))


def test_samples_of_a_model_that_has_trained_further_do_not_replace_the_earlier_ones(tmp_path):
    for steps in (1, 2):
        launch("pretrain_imagegpt.py", "--smoke", "--max-steps", steps, "--lr", 1, "--output-dir", tmp_path / "run")
        before = contents(tmp_path / "out" / "samples")
        launch("sample_imagegpt.py", "--model", tmp_path / "run", "--output-dir", tmp_path / "out")
    assert contents(tmp_path / "out" / "earlier" / "1" / "samples") == before != contents(tmp_path / "out" / "samples")


@pytest.mark.long
def test_a_meaningless_length_is_named():
    for script in ("template.py", "train_meta.py"):
        assert "--epochs 1e-09 is far less than one step" in refusal(script, "--smoke", "--epochs", 1e-9)
    short = ["--smoke", "--max-steps", 2, "--samples", 0]
    assert "lower --warmup-steps" in launch("pretrain_imagegpt.py", *short)
    assert "lower --wp" in launch("train_var.py", *short, "--wp", 1)


@pytest.mark.long
def test_a_long_log_is_cut_and_plotted_in_bounded_memory(tmp_path):
    def peak(lines):
        put(tmp_path / "metrics.jsonl", "".join(f'{{"step": {step}, "loss": 0.5}}\n' for step in range(lines)))
        accelerator = SimpleNamespace(is_main_process=True, project_configuration=SimpleNamespace(), logging_dir=".")
        accelerator.init_trackers, accelerator.trackers = lambda *_, **__: None, []
        tracemalloc.start()
        start_logs(SimpleNamespace(accelerator=accelerator, folder=tmp_path, options=tk.TrainOptions()), lines - 1)
        plot_curves((row for _, row in stream_rows(tmp_path)), tmp_path / "curves.png")
        used = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert (tmp_path / "metrics.jsonl").read_text().count("\n") == lines - 1
        return used

    peak(10)  # matplotlib's own first use
    assert peak(30_000) < 1.3 * peak(8_000)


def test_a_run_with_its_evaluation_split_elsewhere_survives_a_lost_file(data, digit_folders, tmp_path):
    words = [*TEMPLATE, "--data", "data", "--eval-split", tree(tmp_path / "other", "0/a.png", "1/b.png")]
    launch(*words, "--stop-after", 1, cwd=tmp_path)
    (data / "0" / "0.png").unlink()
    assert "resuming from step 1" in launch(*words, "--stop-after", 1, cwd=tmp_path)

    larger = shutil.copytree(digit_folders, tmp_path / "larger")
    put(larger / "0" / "new.png", png(1))
    assert "resuming" not in launch(*words, "--data", larger, cwd=tmp_path)


@pytest.mark.long
@pytest.mark.parametrize("form", ["files", "parquet"])
def test_a_resume_and_a_score_on_the_runs_own_data_list_nothing(data, tmp_path, form):
    if form == "parquet":
        data = tmp_path / "table"
        dataset({shade: "ab"[shade % 2] for shade in range(80)}, random.Random(0)).to_parquet(data / "train.parquet")
    launch(*CIFAR, "--data", data, "--stop-after", 1, "--output-dir", run := tmp_path / "run")
    unable = "import trainkit.data as d; d.loading.list_folder = d.loading.choose_roles = d.index.checksums_of = None"
    launch("train_cifar.py", "--output-dir", run, prelude=unable)
    launch("train_cifar.py", "--eval-only", "--init-from", run, "--output-dir", tmp_path / "score", prelude=unable)
    assert results(tmp_path / "score")["loss"] == pytest.approx(results(run)["loss"], rel=1e-5)
