"""The two fingerprints, the training record, and which run a command resumes."""

import random
import shutil

import pandas as pd
import pytest
import torch
from launching import assert_same_weights, launch, results
from layouts import dataset, index_of
from PIL import Image
from torch import nn
from torchvision.transforms.functional import pil_to_tensor

import trainkit as tk
from models.resnet import ResNet
from trainkit.old_runs.runs import has_identity
from trainkit.store.record import RECORD, TrainingRecord, load_record, save_record

# Without --smoke, so that it finds its default folder.
TEMPLATE = ["template.py", "--image-size", 8, "--width", 4, "--batch-size", 32, "--max-steps", 4]


def fingerprint(path):
    return index_of(path).fingerprint


@pytest.fixture
def data(digit_folders, tmp_path):
    return shutil.copytree(digit_folders, tmp_path / "data")


def test_a_datasets_fingerprint_ignores_places_names_and_times(data, digit_folders):
    for file in list(data.glob("*/*")):
        file.rename(file.with_name(f"scan-{file.name}")).touch()
    assert fingerprint(data) == fingerprint(digit_folders)


def test_a_datasets_fingerprint_does_not_depend_on_streaming(accelerator, data):
    both = [tk.load_data(accelerator, tk.DataRequest(str(data), max_device_gib=gib), 8) for gib in (0, 1)]
    assert {each.fingerprint for each in both} == {fingerprint(data)}


def test_one_pixel_of_a_large_file_changes_the_fingerprint(tmp_path):
    image = Image.new("RGB", (400, 400))
    for name in "ab":
        image.save(tmp_path / f"{name}.bmp")
    before = fingerprint(tmp_path)
    image.putpixel((5, 100), (1, 0, 0))
    image.save(tmp_path / "b.bmp")
    assert fingerprint(tmp_path) != before


def test_a_label_changes_the_fingerprint(data):
    before = fingerprint(data)
    max(data.glob("0/*")).rename(data / "1" / "0.png")  # the order of the images stays
    assert fingerprint(data) != before


def test_a_row_outside_a_large_tables_sample_counts_by_its_size(tmp_path, monkeypatch):
    monkeypatch.setattr("trainkit.store.fingerprints.FEW", 4)
    monkeypatch.setattr("trainkit.store.fingerprints.SAMPLE", 2)
    for name, middle in {"a": 0, "b": 77}.items():
        dataset(dict.fromkeys([1, 2, middle, 3, 4], "x"), random.Random(0)).to_parquet(
            tmp_path / name / "train.parquet"
        )
    assert fingerprint(tmp_path / "a") != fingerprint(tmp_path / "b")


def test_a_models_fingerprint_reads_every_weight_and_buffer():
    model = nn.Sequential(nn.Linear(100, 100), nn.BatchNorm1d(100))
    seen = {tk.model_fingerprint(model)}
    for tensor in (model[0].weight.data.view(-1), model[1].running_mean):
        tensor[7] += 1
        seen.add(tk.model_fingerprint(model))
    assert len(seen) == 3


def test_a_models_fingerprint_ignores_the_memory_layout():
    model = nn.Conv2d(3, 4, 3)
    assert tk.model_fingerprint(model) == tk.model_fingerprint(model.to(memory_format=torch.channels_last))


@pytest.mark.parametrize(
    ("stored", "expected"),
    [("cifar10", True), ("cifar100", False), ("cifar10" + "0" * 16, True), ("cifar100" + "0" * 16, False)],
)
def test_cifar100_is_not_cifar10_with_an_addition(stored, expected):
    assert has_identity(stored, "cifar10") == expected


def test_a_cleaned_copy_beside_its_original_is_another_run(data, tmp_path):
    launch(*TEMPLATE, "--data", data, "--stop-after", 1, cwd=tmp_path)
    cleaned = shutil.copytree(data, tmp_path / "cleaned")
    (cleaned / "0" / "0.png").unlink()
    output = launch(*TEMPLATE, "--data", cleaned, cwd=tmp_path)
    assert "resuming" not in output and "warning" not in output and len(list(tmp_path.glob("runs/*"))) == 2


@pytest.mark.long
@pytest.mark.parametrize(
    "words",
    [
        "template.py --image-size 8 --width 16",
        "pretrain_imagegpt.py --samples 0 --optimizer muon",
        "train_vqvae.py",
        "finetune_classifier.py",
    ],
)
def test_a_run_resumes_with_its_data_moved_and_its_source_gone(data, tmp_path, words):
    script, *flags = words.split()
    launch(script, "--smoke", "--max-steps", 1, "--output-dir", tmp_path / "source")
    flags += ["--init-from", "source", "--batch-size", 32, "--max-steps", 2]
    launch(script, *flags, "--data", data, "--output-dir", "whole", cwd=tmp_path)
    launch(script, *flags, "--data", data, "--stop-after", 1, cwd=tmp_path)
    shutil.rmtree(tmp_path / "source")
    assert "resuming from step 1" in launch(script, *flags, "--data", data.rename(tmp_path / "moved"), cwd=tmp_path)
    (run,) = (tmp_path / "runs").iterdir()
    assert_same_weights(tmp_path / "whole", run)


@pytest.fixture(scope="module")
def published(digit_folders, tmp_path_factory):
    """A model that was trained without flips, and its run, from which it has been copied."""
    root = tmp_path_factory.mktemp("record")
    launch("train_cifar.py", "--smoke", "--data", digit_folders, "--tta", "--output-dir", root / "run")
    return shutil.copytree(root / "run" / "model", root / "published"), root / "run"


def test_a_model_that_was_trained_without_flips_is_scored_without_them(published, digit_folders, tmp_path):
    model, run = published
    launch(
        "train_cifar.py", "--eval-only", "--tta", "--init-from", model, "--data", digit_folders, "--log-dir", tmp_path
    )
    assert results(tmp_path)["loss"] == pytest.approx(results(run)["loss"], rel=1e-5)


def test_the_record_says_how_the_model_was_trained(published, digit_folders):
    record = tk.read_record(published[0])
    assert (record.data_fingerprint, record.classes) == (fingerprint(digit_folders), tuple("0123456789"))
    assert (record.flip, record.preprocessing["side"]) == (False, 8)


def test_the_record_of_a_scripts_own_data_holds_no_path(tmp_path):
    save_record(TrainingRecord("/home/ada/scans", "/home/ada/scans"), tmp_path)
    assert load_record(tmp_path).data_fingerprint == tk.digest("/home/ada/scans")
    assert b"ada" not in (tmp_path / RECORD).read_bytes()


def test_a_copied_model_predicts_unasked_what_it_gives_in_python(published, data, tmp_path):
    (data / "0" / "0.png").unlink()  # so that it is other data
    launch("train_cifar.py", "--predict", data, "--init-from", published[0], "--output-dir", tmp_path / "out")
    rows = pd.read_csv(tmp_path / "out" / "predictions.csv")
    images = torch.stack([pil_to_tensor(Image.open(file).convert("RGB")) for file in rows["file"]])
    confidences, classes = tk.load_model(published[0], ResNet)(images).softmax(1).max(1)
    assert rows["class"].tolist() == classes.tolist() and results(tmp_path / "out")["examples"] == len(rows) == 299
    assert rows["confidence"].tolist() == pytest.approx(confidences.tolist(), abs=1e-3)
