"""How `--data` is understood: splits, classes, and the flags that settle a doubt."""

import os
import random

import layouts
import pytest
from launching import launch, refusal, results
from layouts import dataset, labelled, read, tree, warnings
from PIL import Image

import trainkit as tk
from trainkit.data.__main__ import main as show
from trainkit.data.sources import find_source
from trainkit.data.sources.listing import Reading, fingerprints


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
    assert warnings(source) == []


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
        # The flags.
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
    assert (labelled(source), warnings(source)) == (expected, [])


@pytest.mark.parametrize(
    ("names", "kind", "flag", "settled"),
    [
        ("a/0 b/1 test/a/2", "error", "--train-split . --eval-split test", dict(train_split=".", eval_split="test")),
        ("fit/a/0 fit/b/1 val/a/2 val/b/3", "error", "--train-split fit", dict(train_split="fit")),
        ("train_1/a/0 train_2/b/1 test/2", "error", "--train-split", dict(train_split="train_1")),
        ("x/train/a/0 x/test/a/1 y/train/b/2 y/test/b/3", "error", "--data", dict(train_split="x/train")),
        ("toy_train/x/0 bus/x/1", "warning", "--train-split .", dict(train_split=".")),
        ("photos/0 test/1", "warning", "--eval-split test", dict(eval_split="test")),
        ("a/x/0 a/y/1 b/x/2 b/y/3", "warning", "--class-depth 2", dict(class_depth=1)),
        ("a/0 a/test/1 b/2", "warning", "--eval-split", dict(train_split=".")),
    ],
)
def test_a_doubt_names_the_flag_that_settles_it(tmp_path, names, kind, flag, settled):
    tree(tmp_path, *(f"{name}.png" for name in names.split()))
    if kind == "error":
        with pytest.raises(tk.UserError, match=flag):
            read(tmp_path)
    else:
        (warning,) = warnings(read(tmp_path))
        assert flag in warning and labelled(read(tmp_path)) == labelled(read(tmp_path, format_1=True))
    assert warnings(read(tmp_path, **settled)) == []


def test_splits_may_lie_anywhere_and_be_of_different_kinds(tmp_path):
    tree(tmp_path / "one", "cat/0.png", "dog/1.png")
    dataset({7: "dog"}, random.Random(0)).to_parquet(tmp_path / "other.parquet")
    flags = dict(train_split=str(tmp_path / "one"), eval_split=str(tmp_path / "other.parquet"))
    assert labelled(find_source("cifar10", reading=Reading(**flags))) == [{0: "cat", 1: "dog"}, {7: "dog"}]


def test_plain_layouts_keep_the_identity_of_format_1_and_other_readings_do_not(tmp_path):
    names = ["train/é/1.png", "train/é/deeper/2.png", 'train/z"/3.png', "val/é/4.png"]
    names = [names[2], *names[:2], names[3]]
    source = read(tree(tmp_path, *names))
    assert (source.identity, source.revision) == fingerprints(tmp_path, [tmp_path / name for name in names])
    assert read(tmp_path, label_column="none").identity != source.identity


def test_the_inspector_counts_each_class_and_draws_them(tmp_path, capsys):
    tree(tmp_path / "set", "Training/$cat$/0.png", "Training/$cat$/1.png", "Training/犬/2.png", "dev/犬/3.png")
    show([str(tmp_path / "set"), "--output-dir", str(tmp_path)])
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["$cat$", "2", "0"] in lines and ["犬", "1", "1"] in lines
    assert lines[1][:6] == ["evaluation", "split:", "1", "images", "from", "dev"]
    assert Image.open(tmp_path / "contact-sheet.png").width > 500


@pytest.mark.parametrize("data", ["", " ", "a" * 5000, "a\0b", "~nobody-at-all/x", os.devnull])
def test_no_value_of_data_gives_a_traceback(data):
    with pytest.raises(tk.UserError, match="--data"):
        find_source(data)


def test_flags_that_cannot_apply_are_refused():
    assert "--data is empty" in refusal("train_cifar.py", "--data", "")
    with pytest.raises(tk.UserError, match="--label-column x does not apply to digits"):
        find_source("digits", reading=Reading(label_column="x"))


def test_few_shot_splits_are_meta_train_and_meta_test_and_the_data_config_beats_the_folder(tmp_path):
    splits = {"train": "abc", "val": "de", "test": "fg"}
    tree(
        tmp_path / "mini", *(f"{split}/{name}/{i}.png" for split in splits for name in splits[split] for i in range(4))
    )
    flags = ["--smoke", "-mc", "pn", "--max-steps", 1, "-o", "tasks=2|meta_test_tasks=2"]
    launch("train_meta.py", *flags, "--data", tmp_path / "mini", "-l", tmp_path / "a")
    config = results(tmp_path / "a", "run.json")["options"]["config"]
    assert (config["meta_train_classes"], config["meta_test_classes"]) == (list("abc"), list("defg"))
    launch("train_meta.py", *flags, "-dc", "digits", "--dataset-dir", tmp_path / "mini", "-l", tmp_path / "b")
    assert results(tmp_path / "b", "run.json")["data_identity"] == "digits"
