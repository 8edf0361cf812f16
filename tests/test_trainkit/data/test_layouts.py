"""How `--data` is understood: splits, classes, and the flags that settle a doubt."""

import os
import random

import layouts
import pytest
from launching import launch, refusal, results
from layouts import choices, dataset, labelled, read, tree
from PIL import Image

import trainkit as tk
from trainkit.data.__main__ import main as show


@pytest.mark.parametrize("write", layouts.WRITERS)
@pytest.mark.parametrize("seed", range(6))
def test_every_layout_gives_the_same_labelled_splits(write, seed, tmp_path):
    chance = random.Random(f"{write.__name__} {seed}")
    splits = layouts.random_splits(chance)
    if write is layouts.classes_above_splits:  # there, a class called train or test cannot be told from a split
        splits = {name: {shade: f"{label}s" for shade, label in split.items()} for name, split in splits.items()}
    write(tmp_path / chance.choice(["", "archive", "archive/my data (1)"]), splits, chance)
    source = read(tmp_path)
    assert labelled(source) == list(splits.values())


@pytest.mark.parametrize(
    ("names", "flags", "expected"),
    [
        # Unlabelled evaluation folders are neither trained on nor scored.
        ("x/y/train/a/0 x/y/train/b/1 x/y/val/2 x/y/test/images/3", {}, [{0: "a", 1: "b"}]),
        ("train/train/0 train/train/1 test/test/2", {}, [{0: None, 1: None}, {2: None}]),
        ("train/a/0 train/b/1 test/a/2 valid/b/3 seg_pred/4", {}, [{0: "a", 1: "b"}, {3: "b"}]),
        ("data/train/a/0 data/train/b/1 data/test/a/2 figures/3", {}, [{0: "a", 1: "b"}, {2: "a"}]),
        ("train/a/0 train/b/1 train_masks/a/2 test/b/3", {}, [{0: "a", 1: "b"}, {3: "b"}]),
        # Names that only sound like splits.
        ("bus/0 steam_train/1 test_tube/2", {}, [{0: "bus", 1: "steam_train", 2: "test_tube"}]),
        ("freight_train/0 toy_train/1", {}, [{0: "freight_train", 1: "toy_train"}]),
        ("train_test_split/contest/0 train_test_split/restrain/1", {}, [{0: "contest", 1: "restrain"}]),
        ("land/train/0 land/bus/1 sea/boat/2", {"class_depth": 2}, [{0: "land/train", 1: "land/bus", 2: "sea/boat"}]),
        (
            "Greek/character01/0 Greek/character02/1 Latin/character01/2",
            {},
            [{0: "Greek/character01", 1: "Greek/character02", 2: "Latin/character01"}],
        ),
        ("toy_train/x/0 bus/x/1", {}, [{0: "toy_train", 1: "bus"}]),
        ("part1/a/0 part1/b/1 part2/a/2 part2/b/3", {}, [{0: "a", 1: "b", 2: "a", 3: "b"}]),
        ("train/0 test/1 unlabeled/2", {}, [{0: None}, {1: None}]),
        ("train_images/0 train_masks/1 test_masks/2 test_images/3", {}, [{0: None}, {3: None}]),
        # The flags.
        ("a/x/0 a/y/1 b/x/2 c/x/3", {"where": ["folder2=X", "folder1!=c"]}, [{0: "a", 2: "b"}]),
        ("fit/a/0 fit/b/1 check/b/2", {"train_split": "fit", "eval_split": "check"}, [{0: "a", 1: "b"}, {2: "b"}]),
        ("train/a/0 train/b/1 val/a/2 test/b/3", {"eval_split": "TEST"}, [{0: "a", 1: "b"}, {3: "b"}]),
        ("train/a/0 train/b/1 val/a/2", {"eval_split": "none"}, [{0: "a", 1: "b"}]),
        ("a/0 b/1 test/a/2", {"train_split": ".", "eval_split": "test"}, [{0: "a", 1: "b"}, {2: "a"}]),
        ("train/0 test/1", {"train_split": "."}, [{0: "train", 1: "test"}]),
        ("a/0 b/1", {"label_column": "none"}, [{0: None, 1: None}]),
    ],
)
def test_folders_are_split_and_labelled(tmp_path, names, flags, expected):
    source = read(tree(tmp_path, *(f"{name}.png" for name in names.split())), **flags)
    assert labelled(source) == expected


@pytest.mark.parametrize(
    ("names", "choice", "expected"),
    [
        ("a/0 b/1 test/a/2", "--train-split . --eval-split test", [{0: "a", 1: "b"}, {2: "a"}]),
        ("fit/a/0 fit/b/1 val/a/2", "--train-split fit --eval-split val", [{0: "a", 1: "b"}, {2: "a"}]),
        ("train_1/a/0 train_2/b/1 test/2", "--train-split train_1", [{0: "a"}]),
        ("photos/0 test/1", "--train-split photos --eval-split test", [{0: None}, {1: None}]),
        ("a/x/0 a/y/1 b/x/2 b/y/3", "--label-column folder2", [{0: "x", 1: "y", 2: "x", 3: "y"}]),
        ("a/0 a/test/1 b/2", "--train-split .", [{0: "a", 1: "a", 2: "b"}]),
        (
            "plant/0 animal/cat/1 animal/dog/big/2",
            "--class-depth 3",
            [{0: "plant", 1: "animal/cat", 2: "animal/dog/big"}],
        ),
        (
            "cat.1 red_fox_2 cat.3 red_fox_14",
            "--label-column prefix",
            [{0: "cat", 1: "red_fox", 2: "cat", 3: "red_fox"}],
        ),
        ("1_cat 2_dog 3_cat", "--label-column suffix", [{0: "cat", 1: "dog", 2: "cat"}]),
        ("a/images/1 a/masks/1 b/images/2 b/masks/2", "--where folder2=images", [{0: "a", 2: "b"}]),
        (
            "images/1 annotations/maps/1 images/2 annotations/maps/2",
            "--where folder1=images",
            [{0: "images", 2: "images"}],
        ),
        ("a/1 a/1_mask a/1_mask_1 b/1 b/1_mask", "--where 'suffix!=mask'", [{0: "a", 3: "b"}]),
        ("a/img_1 a/mask_1 b/img_2 b/mask_2", "--where 'prefix!=mask'", [{0: "a", 2: "b"}]),
    ],
)
def test_a_stop_offers_the_flags_that_give_the_right_reading(tmp_path, names, choice, expected):
    tree(tmp_path, *(f"{name}.png" for name in names.split()))
    assert choice in choices(tmp_path, "The columns")
    assert labelled(read(tmp_path, choice)) == expected


def test_a_splits_name_is_looked_for_in_the_data_before_the_working_directory(tmp_path, monkeypatch):
    tree(tmp_path, "mine/0.png", "mine/1.png", "mine/2.png", "train/bus/3.png", "train/car/4.png", "more/cat/5.png")
    layouts.put(tmp_path / "mine" / "labels.csv", "file,label,split\n0.png,cat,train\n1.png,dog,train\n2.png,cat,test")
    monkeypatch.chdir(tmp_path)
    assert labelled(read("mine", train_split="train")) == [{0: "cat", 1: "dog"}, {2: "cat"}]
    assert labelled(read("mine", eval_split="more"))[1] == {5: "cat"}


def test_splits_may_lie_anywhere_and_be_of_different_kinds(tmp_path):
    tree(tmp_path / "one", "cat/0.png", "dog/1.png")
    dataset({7: "dog"}, random.Random(0)).to_parquet(tmp_path / "other.parquet")
    flags = dict(train_split=str(tmp_path / "one"), eval_split=str(tmp_path / "other.parquet"))
    assert labelled(read("cifar10", **flags)) == [{0: "cat", 1: "dog"}, {7: "dog"}]


def test_the_inspector_counts_each_class_and_draws_them(tmp_path, capsys):
    tree(tmp_path / "set", "Training/$cat$/0.png", "Training/$cat$/1.png", "Training/犬/2.png", "dev/犬/3.png")
    show([str(tmp_path / "set"), "--output-dir", str(tmp_path)])
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["$cat$", "2", "0"] in lines and ["犬", "1", "1"] in lines
    assert ["label", "folder1:", "犬,", "$cat$"] in lines or ["label", "folder1:", "$cat$,", "犬"] in lines
    assert ["evaluation", "split:", "1", "images", "from", "dev"] in [line[:6] for line in lines]
    assert Image.open(tmp_path / "contact-sheet.png").width > 500


@pytest.mark.parametrize("data", ["", " ", "a" * 5000, "a\0b", "~nobody-at-all/x", os.devnull])
def test_no_value_of_data_gives_a_traceback(data):
    with pytest.raises(tk.UserError, match="--data"):
        read(data)


@pytest.mark.long
def test_flags_that_cannot_apply_are_refused():
    assert "--data is empty" in refusal("train_cifar.py", "--data", "")
    with pytest.raises(tk.UserError, match="--label-table x does not apply to digits"):
        read("digits", label_table="x")
    assert read("digits", "--where label=3 --where label=8").index.classes == ("3", "8")


def test_few_shot_data_is_meta_tested_on_its_test_classes_and_the_data_config_beats_the_folder(tmp_path):
    splits = {"train": "abc", "val": "de", "test": "fg"}
    tree(
        tmp_path / "mini", *(f"{split}/{name}/{i}.png" for split in splits for name in splits[split] for i in range(4))
    )
    flags = ["--smoke", "-mc", "pn", "--max-steps", 1, "-o", "tasks=2|meta_test_tasks=2"]
    launch("train_meta.py", *flags, "--data", tmp_path / "mini", "-l", tmp_path / "a")
    config = results(tmp_path / "a", "run.json")["options"]["config"]
    assert (config["meta_train_classes"], config["meta_test_classes"]) == (list("abc"), list("fg"))
    launch("train_meta.py", *flags, "-dc", "digits", "--dataset-dir", tmp_path / "mini", "-l", tmp_path / "b")
    assert results(tmp_path / "b", "run.json")["data_identity"] == "digits"
