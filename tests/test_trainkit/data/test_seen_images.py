"""No score counts an image that the model has seen, whatever became of the files or the model."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
from launching import launch, refusal, results
from layouts import index_of, put
from PIL import Image

import trainkit as tk
from trainkit.data.copies import among, look_at
from trainkit.run import training_record

CIFAR = ["train_cifar.py", "--smoke", "--max-steps", 2, "--batch-size", 16]


def photo(seed, side=32):
    blocks = np.random.default_rng(seed).integers(256, size=(5, 5, 3), dtype=np.uint8)
    return Image.fromarray(blocks).resize((side, side), Image.Resampling.BICUBIC)


def write(folder, seeds, ending="jpg"):
    for seed in seeds:
        (folder / str(seed % 2)).mkdir(parents=True, exist_ok=True)
        photo(seed).save(folder / str(seed % 2) / f"{seed}.{ending}")
    return folder


def held_out(index):
    names = np.array(index.names.tobytes().decode().split("\0")[:-1])
    return {int(name.split("/")[1].split(".")[0]) for name in names[~index.trained]}


def test_an_image_keeps_its_side_when_others_come_and_go(tmp_path):
    before = held_out(index_of(write(tmp_path / "a", range(600))))
    after = held_out(index_of(write(tmp_path / "b", range(60, 660))))
    assert 40 < len(before) < 80 and before - set(range(60)) == after - set(range(600, 660))


def test_copies_are_found_among_many_chunks(tmp_path):
    originals = [np.asarray(photo(seed)) for seed in range(2500)]
    shrunk = [np.asarray(photo(seed).resize((24, 24))) for seed in range(0, 2500, 10)]
    marks, copies = look_at([originals, shrunk], str(tmp_path), None)
    assert len(set(copies[:2500])) == 2500 and (copies[2500:] == copies[:2500:10]).all()
    assert among(marks[2500:], marks[:1250]).tolist() == [True] * 125 + [False] * 125


def test_a_dataset_with_nothing_unseen_to_score_stops(accelerator, tmp_path):
    write(tmp_path / "train", range(8))
    write(tmp_path / "test", range(4))
    with pytest.raises(tk.UserError, match="--eval-split none"):
        tk.load_data(accelerator, tk.DataRequest(str(tmp_path)), 8)


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    """A model that was trained on images 0 to 99, away from its run; and the images that it held out."""
    root = tmp_path_factory.mktemp("parent")
    launch(*CIFAR, "--data", write(root / "data", range(100)), "--output-dir", root / "run")
    return shutil.copytree(root / "run" / "model", root / "published"), held_out(index_of(root / "data"))


def scored(model, data, folder, *flags):
    launch("train_cifar.py", "--eval-only", "--init-from", model, "--data", data, "--output-dir", folder, *flags)
    return results(folder)["examples"]


def test_images_that_were_saved_again_are_not_scored(parent, tmp_path):
    model, held = parent
    assert scored(model, write(tmp_path / "data", range(110), "png"), tmp_path / "out") == len(held) + 10


def test_a_model_knows_what_its_parent_saw(parent, tmp_path):
    model, held = parent
    data = write(tmp_path / "data", range(50, 150), "png")
    launch(*CIFAR, "--init-from", model, "--data", data, "--output-dir", run := tmp_path / "run")
    its_held = held_out(tk.data.index.read_index(run))
    assert its_held and its_held <= held | set(range(100, 150))
    unseen = (held - set(range(50, 150))) | its_held
    assert scored(run, write(tmp_path / "all", range(150)), tmp_path / "out") == len(unseen)


def test_the_record_comes_from_the_hub_too(parent, monkeypatch):
    asked = []
    monkeypatch.setattr(training_record, "hub_file", lambda _, name: parent[0] / name)
    monkeypatch.setattr(training_record, "hf_hub_download", lambda _, name: asked.append(name))
    request = training_record.knowing(tk.DataRequest("digits"), "owner/model")
    assert len(request.index.seen) == 100 - len(parent[1])
    assert {f"training/{file.name}" for file in (parent[0] / "training").iterdir()} == set(asked)


def test_an_older_model_needs_its_data_or_the_users_word(stored, tmp_path):
    home = stored("2e21e6b", "cifar")
    (run,) = (home / "runs").iterdir()
    for file in (home / "photos").glob("*/*.png"):
        Image.open(file).save(put(home / "again" / file.parent.name / f"{file.stem}.bmp", b""))
    words = ["train_cifar.py", "--eval-only", "--init-from", run / "best", "--data", "again", "--output-dir"]
    launch(*words, "told", cwd=home)
    assert results(home / "told")["examples"] == results(run / "best", "score.json")["examples"]
    shutil.rmtree(home / "photos")
    assert "add --unseen-data" in refusal(*words, "untold", cwd=home)
    launch(*words, "vouched", "--unseen-data", cwd=home)
    assert results(home / "vouched")["examples"] == 100


def test_a_run_whose_evaluation_images_have_all_leaked_resumes_on_two_processes(tmp_path):
    """Earlier releases began such runs."""
    write(tmp_path / "data" / "train", range(32))
    write(tmp_path / "data" / "test", range(32, 40))
    launch(*CIFAR, "--data", tmp_path / "data", "--stop-after", 1, "--output-dir", run := tmp_path / "run")
    tk.data.index.save_index(replace(tk.data.index.read_index(run), groups=np.zeros(40, np.int64)), run)
    launch("train_cifar.py", "--output-dir", run, processes=2)
    assert results(run)["examples"] == 8
