"""No score counts an image that the model has seen, whatever became of the files or the model."""

import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from backbones import saved
from launching import contents, launch, refusal, results
from layouts import index_of, put
from PIL import Image

import trainkit as tk
from trainkit.data.columns import Reading
from trainkit.data.copies import find_seen, look_at
from trainkit.data.index import index_bytes, read_index
from trainkit.data.requests import with_model
from trainkit.run import records
from trainkit.store.record import INDEX, RECORD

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
    marks, _, copies = look_at([originals, shrunk], str(tmp_path), None)
    assert len(set(copies[:2500])) == 2500 and (copies[2500:] == copies[:2500:10]).all()
    assert find_seen(marks[2500:], marks[:1250]).tolist() == [True] * 125 + [False] * 125


def test_a_dataset_with_nothing_unseen_to_score_stops(accelerator, tmp_path):
    write(tmp_path / "train", range(8))
    write(tmp_path / "test", range(4))
    with pytest.raises(tk.UserError, match="--eval-split none"):
        tk.load_data(accelerator, tk.DataRequest(str(tmp_path)), 8)


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    """A run on images 0 to 99 with a copy of its model, and the images that it held out."""
    root = tmp_path_factory.mktemp("parent")
    launch(*CIFAR, "--data", write(root / "data", range(100)), "--output-dir", root / "run")
    copy = shutil.copytree(root / "run" / "model", root / "published")
    return SimpleNamespace(run=root / "run", copy=copy, data=root / "data", held=held_out(index_of(root / "data")))


def scored(model, data, folder, *flags):
    launch("train_cifar.py", "--eval-only", "--init-from", model, "--data", data, "--output-dir", folder, *flags)
    return results(folder)["examples"]


def unseen(accelerator, model, data, **settings):
    """The numbers of the images on which `model` would be scored."""
    request = with_model(tk.DataRequest(str(data), **settings), model)
    images = tk.unseen_images(tk.load_data(accelerator, request, 8, training=False))
    return {int(Path(images.items[row]).stem) for row in images.rows}


def tuning_data(accelerator, model, data, **settings):
    return tk.load_data(accelerator, with_model(tk.DataRequest(str(data), **settings), model), 8)


def test_images_that_were_saved_again_are_not_scored(parent, tmp_path):
    assert scored(parent.run, write(tmp_path / "data", range(110), "png"), tmp_path / "out") == len(parent.held) + 10


def test_a_run_knows_what_its_parent_saw(accelerator, parent, tmp_path):
    data = write(tmp_path / "data", range(50, 150), "png")
    launch(*CIFAR, "--init-from", parent.run, "--data", data, "--output-dir", run := tmp_path / "run")
    its_held = held_out(read_index(run))
    assert its_held and its_held <= parent.held | set(range(100, 150))
    expected = (parent.held - set(range(50, 150))) | its_held
    assert unseen(accelerator, run, write(tmp_path / "all", range(150))) == expected

    # Its copy cannot tell which images its parent kept from being held out.
    copy = shutil.copytree(run / "model", tmp_path / "copy")
    with pytest.raises(tk.UserError, match="its run held out others"):
        unseen(accelerator, copy, data, unseen_data=True)


def test_a_model_folder_is_as_large_for_any_number_of_images(parent, tmp_path):
    launch(*CIFAR, "--data", write(tmp_path / "data", range(300)), "--output-dir", tmp_path / "run")
    for name in ("model", "best"):
        few, many = (contents(run / name) for run in (parent.run, tmp_path / "run"))
        assert {str(path) for path in many} - {"score.json", "known_answer.safetensors", "README.md"} == {
            "config.json",
            "model.safetensors",
            RECORD,
        }
        for path in ("model.safetensors", RECORD):  # the others hold floats, of any number of digits
            assert len(few[Path(path)]) == len(many[Path(path)])


def test_a_copied_model_scores_what_its_run_held_out(accelerator, parent, tmp_path):
    moved = shutil.copytree(parent.data, tmp_path / "moved")
    assert unseen(accelerator, parent.copy, moved) == parent.held


@pytest.mark.parametrize("seeds", [range(101), range(1, 100), range(200, 230)], ids=["one more", "one fewer", "new"])
def test_a_copied_model_is_scored_on_other_data_only_on_the_users_word(accelerator, parent, tmp_path, seeds):
    data = write(tmp_path, seeds)
    with pytest.raises(tk.UserError, match="add --unseen-data"):
        unseen(accelerator, parent.copy, data)
    assert unseen(accelerator, parent.copy, data, unseen_data=True) == set(seeds)


def test_a_copied_model_is_fine_tuned_unasked_on_its_own_data_or_on_other_classes(accelerator, parent, tmp_path):
    assert held_out(tuning_data(accelerator, parent.copy, parent.data).index) == parent.held
    data = write(tmp_path, range(50, 150))
    with pytest.raises(tk.UserError, match="add --unseen-data"):
        tuning_data(accelerator, parent.copy, data)
    for old, new in {"0": "cat", "1": "dog"}.items():
        (data / old).rename(data / new)
    assert held_out(tuning_data(accelerator, parent.copy, data).index) == held_out(index_of(data))


def test_the_users_word_for_one_dataset_does_not_cover_the_next(accelerator, parent, tmp_path):
    data = write(tmp_path / "data", range(200, 260))
    launch(*CIFAR, "--init-from", parent.copy, "--data", data, "--unseen-data", "--output-dir", tmp_path / "run")
    assert unseen(accelerator, tmp_path / "run", data) == held_out(index_of(data))
    with pytest.raises(tk.UserError, match="started from a model that had no record"):
        unseen(accelerator, tmp_path / "run", parent.data)


def test_a_copied_model_needs_the_groups_of_its_run(accelerator, tmp_path):
    data = write(tmp_path / "data", range(60))
    rows = [f"{seed % 2}/{seed}.jpg,{seed % 2},{seed // 4}\n" for seed in range(60)]
    (data / "labels.csv").write_text("".join(["file,label,site\n", *rows]))
    launch(*CIFAR, "--data", data, "--group-column", "site", "--output-dir", tmp_path / "run")
    copy = shutil.copytree(tmp_path / "run" / "model", tmp_path / "copy")
    with pytest.raises(tk.UserError, match="--group-column"):
        unseen(accelerator, copy, data)
    expected = held_out(read_index(tmp_path / "run"))
    assert unseen(accelerator, copy, data, reading=Reading(group_column="site")) == expected


@pytest.fixture
def published_before(stored, tmp_path):
    """A model of 0.3.0 away from its run, its data, and the images that it held out."""
    home = stored("cf1ab9e", "cifar")
    (run,) = (home / "runs").iterdir()
    return home / "finished", home / "photos", held_out(read_index(run))


def test_the_index_in_an_earlier_model_is_still_used(accelerator, published_before):
    model, data, held = published_before
    photo(0).save(data / "0" / "500.png")
    assert unseen(accelerator, model, data) == held | {500}


def test_an_earlier_model_without_its_index_scores_what_it_held_out(accelerator, published_before):
    model, data, held = published_before
    (model / "training" / "roster.safetensors").unlink()
    assert unseen(accelerator, model, data) == held


def test_an_earlier_record_comes_from_the_hub_too(published_before, monkeypatch):
    model, _, held = published_before
    asked = []
    monkeypatch.setattr(records, "hub_file", lambda _, name: model / name)
    monkeypatch.setattr(records, "optional_hub_file", lambda _, name: asked.append(name))
    request = with_model(tk.DataRequest("digits"), "owner/model")
    assert len(request.index.seen) == 100 - len(held)
    assert {f"training/{file.name}" for file in (model / "training").iterdir()} == set(asked)


def test_folds_are_not_scored_on_the_features_of_a_model_that_knows_their_labels(stored):
    home = stored("cf1ab9e", "finetune")
    assert "give the labels away" in refusal("cross_validate.py", "--model", "finished", "--data", "photos", cwd=home)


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


def test_a_run_whose_evaluation_images_have_all_leaked_stops_on_two_processes(tmp_path):
    """Earlier releases began such runs."""
    write(tmp_path / "data" / "train", range(32))
    write(tmp_path / "data" / "test", range(32, 40))
    launch(*CIFAR, "--data", tmp_path / "data", "--stop-after", 1, "--output-dir", run := tmp_path / "run")
    (run / INDEX).write_bytes(index_bytes(replace(read_index(run), groups=np.zeros(40, np.int64))))
    assert "this run can have no score" in refusal("train_cifar.py", "--output-dir", run, processes=2)


@pytest.mark.long
@pytest.mark.parametrize("source", ["dinov2", "timm-resnet", "imagegpt", "encoder"])
def test_a_model_folder_has_no_path_of_its_data_or_of_a_local_backbone(source, digit_folders, tmp_path):
    backbone = saved("vit" if source == "encoder" else source, tmp_path / "private-backbone")
    words = ["finetune_classifier.py", "--model", backbone, "--data", digit_folders, "--keep-palette"]
    if source == "encoder":
        words = ["train_triplane.py", "--encoder", backbone, "--grid", 4]
    launch(*words, "--smoke", "--max-steps", 1, "--output-dir", tmp_path / "run")
    published = b"".join(file.read_bytes() for file in (tmp_path / "run" / "model").rglob("*") if file.is_file())
    assert b"config" in published or b"architecture" in published
    assert tmp_path.parent.name.encode() not in published
