import csv
import runpy
import shutil

import pytest
import torch
import torch.nn.functional as F
from launching import ROOT, assert_same_weights, contents, launch, metrics, refusal, results, weights
from PIL import Image

import trainkit as tk
from models.resnet import ResNet

SCRIPT = "train_cifar.py"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    launch(SCRIPT, "--smoke", "--output-dir", folder, plots=True)
    return folder


def test_smoke_learns_the_digits_and_fills_the_run_folder(trained):
    assert results(trained)["accuracy"] > 0.8
    assert (results(trained)["steps"], results(trained)["num_processes"]) == (100, 1)
    assert results(trained)["images_per_second"] > 0
    assert results(trained, "best/score.json")["accuracy"] == max(row["val_accuracy"] for row in metrics(trained))
    assert results(trained, "run.json")["versions"]["torch"] in torch.__version__
    assert Image.open(trained / "pictures" / "confusion.png").width > 300


@pytest.mark.parametrize(("processes", "batch"), [(1, 50), (2, 32), (3, 21), (3, 1000)])
def test_a_saved_model_scores_the_same_on_any_processes_and_batch(trained, accelerator, tmp_path, processes, batch):
    val = tk.load_data(accelerator, tk.DataRequest("digits"), 8).val
    logits = tk.load_model(trained, ResNet)(val.pixels.permute(0, 3, 1, 2))
    flags = ["--eval-only", "--init-from", trained, "--data", "digits", "--val-batch-size", batch]
    launch(SCRIPT, *flags, "--output-dir", tmp_path, processes=processes)
    scored = results(tmp_path)
    assert scored["examples"] == 179  # a prime
    assert round(179 * scored["accuracy"]) == (logits.argmax(1) == val.labels).sum()
    assert scored["accuracy"] == results(trained)["accuracy"]
    assert scored["loss"] == pytest.approx(F.cross_entropy(logits, val.labels).item(), rel=1e-4)


def test_with_batch_norm_the_reported_score_belongs_to_the_saved_weights(tmp_path):
    flags = ["--smoke", "--max-steps", 5, "--output-dir", tmp_path]
    launch(SCRIPT, *flags, processes=2)
    before = (tmp_path / "results.json").read_bytes()
    launch(SCRIPT, *flags, "--eval-only")
    (again,) = (tmp_path / "evaluations").iterdir()
    assert results(again)["loss"] == pytest.approx(results(tmp_path)["loss"], rel=1e-5)
    assert (tmp_path / "results.json").read_bytes() == before


def test_new_data_is_scored_whole_with_classes_matched_by_name(trained, digit_folders, tmp_path):
    for name in "37":
        shutil.copytree(digit_folders / name, tmp_path / "new" / name)
    for file in (tmp_path / "new").glob("*/*"):  # or they would be the images that it was trained on
        Image.open(file).point(lambda shade: shade ^ 1).save(file)
    launch(SCRIPT, "--eval-only", "--init-from", trained, "--data", tmp_path / "new", "--output-dir", tmp_path / "out")
    assert results(tmp_path / "out")["examples"] == len(contents(tmp_path / "new"))
    assert results(tmp_path / "out")["accuracy"] > 0.8


def test_predictions_name_each_file_once(trained, digit_folders, tmp_path):
    shutil.copytree(digit_folders / "4", tmp_path / "=in")
    shutil.copy(digit_folders / "0" / "0.png", tmp_path / "=in" / 'zéro, "0".PNG')
    flags = ["--eval-only", "--init-from", trained / "best", "--predict", "=in", "--output-dir", "out"]
    launch(SCRIPT, *flags, "--val-batch-size", 8, "--workers", 1, processes=2, cwd=tmp_path)
    rows = list(csv.DictReader((tmp_path / "out" / "predictions.csv").read_text().splitlines()))
    assert [row["file"] for row in rows] == sorted(f"'=in/{path.name}" for path in (tmp_path / "=in").iterdir())
    assert rows[-1]["class"] == "0" and sum(row["class"] == "4" for row in rows) > 0.8 * len(rows)


def test_reading_from_disk_trains_as_holding_on_the_device_does(digit_folders, tmp_path):
    flags = ["--smoke", "--data", digit_folders, "--max-steps", 6, "--crop-padding", 1, "--flip"]
    assert "held on the device" in launch(SCRIPT, *flags, "--output-dir", tmp_path / "a")
    assert "read from disk" in launch(SCRIPT, *flags, "--output-dir", tmp_path / "b", "--max-device-gib", 0)
    assert_same_weights(tmp_path / "a", tmp_path / "b")


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        ("step", [1, 1, 1, 0.2, 0.2, 0.2, 0.04, 0.04, 0.008, 0.008]),
        ("cosine", [1, 0.9755, 0.9045, 0.7939, 0.6545, 0.5, 0.3455, 0.2061, 0.0955, 0.0245]),
        ("constant", [1] * 10),
    ],
)
def test_the_schedule_is_laid_over_the_runs_length(tmp_path, schedule, rates):
    flags = ["--schedule", schedule, "--max_steps", 10, "--log-every", 1, "--base-lr", 0.01]
    launch(SCRIPT, "--smoke", *flags, "--log-dir", tmp_path)
    assert [100 * row["lr"] for row in metrics(tmp_path)] == pytest.approx(rates, abs=1e-4)


def test_the_originals_flags_work(digit_folders, tmp_path):
    flags = "--batch-size 128 --val-batch-size 64 --epochs 1 --base-lr 0.1 --momentum 0.8 --wd 1e-3 --no-cuda --seed 1"
    more = "--dist-backend nccl --quantization-bits 32 --quantization-bucket-size 512 --local_rank -1 --width 4"
    output = launch(SCRIPT, *flags.split(), *more.split(), "--dataset-dir", digit_folders, "--log-dir", tmp_path)
    group = torch.load(tmp_path / "checkpoints" / "step-2" / "optimizer.bin")["param_groups"][0]
    assert (group["momentum"], group["weight_decay"]) == (0.8, 1e-3)
    assert "--local_rank is not needed" in output


def test_init_from_keeps_the_body_and_renews_the_head_for_other_classes(trained, digit_folders, tmp_path):
    for name in "012":
        shutil.copytree(digit_folders / name, tmp_path / "three" / name)
    flags = ["--smoke", "--init-from", shutil.copytree(trained, tmp_path / "start"), "--base-lr", 1e-12]
    launch(SCRIPT, *flags, "--max-steps", 1, "--output-dir", tmp_path / "same")
    torch.testing.assert_close(weights(tmp_path / "same")["fc.weight"], weights(trained)["fc.weight"])
    assert "(8,) there and (16,) here" in refusal(SCRIPT, *flags, "--width", 16)

    flags += ["--data", tmp_path / "three", "--output-dir", tmp_path / "other"]
    launch(SCRIPT, *flags, "--stop-after", 1)
    shutil.rmtree(tmp_path / "start")  # a resume does not need it
    launch(SCRIPT, *flags)
    assert weights(tmp_path / "other")["fc.weight"].shape == (3, 64)
    torch.testing.assert_close(weights(tmp_path / "other")["conv1.weight"], weights(trained)["conv1.weight"])


def test_the_default_folder_follows_the_experiment(tmp_path):
    flags = ["--data", "digits", "--image-size", 8, "--width", 4]
    launch(SCRIPT, *flags, "--max-steps", 1, cwd=tmp_path)
    assert "resuming from step 1" in launch(SCRIPT, *flags, "--max-steps", 2, "--log-every", 7, cwd=tmp_path)
    launch(SCRIPT, *flags, "--max-steps", 1, "--wd", 0, cwd=tmp_path)
    assert len(list(tmp_path.glob("runs/train_cifar-digits-*"))) == 2


@pytest.mark.parametrize(
    ("flags", "processes", "cause"),
    [
        (["--epoch", 3], 1, "unrecognized arguments: --epoch"),
        (["--data", "/no/such/place"], 2, "--data /no/such/place: no such folder"),
        (["--batch-size", 64], 3, "use a multiple of 3"),
        (["--batch-size", 64, "--grad-accum", 5], 1, "use a multiple of 5"),
        (["--batch-size", 5000], 1, "more than the 1618 training examples"),
        (["--batch-size", 0], 1, "--batch-size must be at least 1"),
        (["--base-lr", "nan"], 1, "--base-lr must be a finite number"),
        (["--report-to", "nothing"], 1, "--report-to nothing"),
        (["--quantization-bits", 16], 1, "--quantization-bits"),
        (["--quantization-bucket-size", 100], 1, "multiple of 8"),
        (["--eval-only", "--init-from", "nowhere"], 1, "nowhere holds no model"),
    ],
)
def test_bad_input_gets_one_line(flags, processes, cause):
    assert cause in refusal(SCRIPT, "--smoke", *flags, processes=processes)


def test_the_faster_recipe_has_its_own_batch_length_and_learning_rate(monkeypatch):
    monkeypatch.setattr("sys.argv", [SCRIPT, "--recipe", "faster"])
    options = runpy.run_path(ROOT / "scripts" / SCRIPT)["read_options"](None)
    assert (options.batch_size, options.epochs, options.base_lr, options.stem) == (1000, 7, 0.19, "whitening")


def test_the_faster_recipe_learns(tmp_path):
    launch(SCRIPT, "--smoke", "--recipe", "faster", "--log-every", 1, "--output-dir", tmp_path)
    assert metrics(tmp_path)[0]["lr"] == 0.19 and results(tmp_path)["accuracy"] > 0.8


@pytest.mark.parametrize(("name", "side"), [("test_resnet", 16), ("test_vit", 32)])
def test_a_timm_architecture_resumes_and_scores_as_ours_do(tmp_path, name, side):
    words = [SCRIPT, "--smoke", "--model", name, "--image-size", side, "--max-steps", 3]
    for folder, more in [("whole", []), ("broken", ["--stop-after", 1]), ("broken", [])]:
        launch(*words, *more, "--output-dir", tmp_path / folder)
    assert_same_weights(tmp_path / "whole", tmp_path / "broken")
    launch(SCRIPT, "--eval-only", "--init-from", tmp_path / "whole", "--output-dir", tmp_path / "score")
    assert results(tmp_path / "score")["loss"] == pytest.approx(results(tmp_path / "whole")["loss"])


@pytest.mark.parametrize(
    ("flags", "cause"), [("resnet18 --norm group", "--norm belongs to our own"), ("hf-hub:a/b", "no such architecture")]
)
def test_a_timm_architecture_refuses_what_it_cannot_use(flags, cause):
    assert cause in refusal(SCRIPT, "--smoke", "--model", *flags.split())
