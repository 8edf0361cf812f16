"""Nothing that speaks of the images is ignored, labels look like classes, and no leak goes unseen."""

import csv
import json
import random

import datasets
import layouts
import numpy as np
import pytest
import torch
from layouts import choices, index_of, labelled, photo, png, put, read, save, tree
from PIL import Image
from scipy.stats import binomtest
from sklearn.datasets import load_digits

import trainkit as tk
from trainkit.data.__main__ import main as show
from trainkit.data.accuracy import interval

FOLDER_WRITERS = [*layouts.WRITERS[:6], layouts.lists_of_paths]


def written_table(root, path, *flags):
    show([str(root), "--write-table", str(path), "--output-dir", str(path.parent), *flags])
    return list(csv.DictReader(path.read_text("utf-8-sig").splitlines()))


@pytest.mark.parametrize("seed", range(3))
def test_every_layout_of_files_gives_the_same_table(seed, tmp_path, monkeypatch):
    monkeypatch.setattr("trainkit.data.__main__.plot_contact_sheet", lambda *_: None)
    chance = random.Random(seed)
    splits = layouts.random_splits(chance)
    plural = {name: {shade: f"{label}s" for shade, label in split.items()} for name, split in splits.items()}
    expected = {
        (shade, label, role)
        for role, split in zip(("train", "val"), plural.values(), strict=True)
        for shade, label in split.items()
    }
    for write in FOLDER_WRITERS:
        root = tmp_path / write.__name__
        write(root, splits if write is layouts.lists_of_paths else plural, chance)
        rows = written_table(root, tmp_path / f"{write.__name__}.csv")
        assert {
            (Image.open(root / row["file"]).getpixel((0, 0)), row["label"], row["split"]) for row in rows
        } == expected
        assert labelled(read(root, label_table=str(tmp_path / f"{write.__name__}.csv"))) == list(plural.values())


def test_a_corrected_table_overrides_every_guess(tmp_path):
    root = tree(tmp_path / "data", "train/=a/-0.png", "train/NA/1.png", "val/NA/2.png", "val/NA/3.png")
    put(root / "labels.csv", "file,label\n-0.png,=a\n1.png,NA\n")
    table = tmp_path / "table.csv"
    assert written_table(root, table, "--label-table", "none")[0]["label"] == "'=a"
    text = table.read_text().replace("2.png,NA,val", "2.png,b,train").replace("3.png,NA", "3.png,b")
    put(table, text.replace(",", ";"))
    assert labelled(read(root, label_table=str(table))) == [{0: "=a", 1: "NA", 2: "b"}, {3: "b"}]


def test_a_folder_that_cannot_be_understood_still_gets_a_table(tmp_path):
    root = tree(tmp_path / "data", "a/0.png", "b/1.png", "test/a/2.png")
    written_table(root, tmp_path / "table.csv")
    assert labelled(read(root, label_table=str(tmp_path / "table.csv"))) == [{0: "a", 1: "b"}, {2: "a"}]


PETS = ("cat/a 1.png", "cat/b.png", "dog/c.png", "dog/d.png")
WHOLE = [{0: "cat", 1: "cat", 2: "dog", 3: "dog"}]
HALVES = [{0: "cat", 2: "dog"}, {1: "cat", 3: "dog"}]


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"test.txt": "cat/b\ndog/d\n"}, HALVES),
        ({"test_list.txt": "cat/b.png 0\ndog/d.png 1\n"}, HALVES),
        ({"trainval.txt": "cat/a 1.png 0\ndog/c.png 1\n", "test.txt": "cat/b.png 0\ndog/d.png 1\n"}, HALVES),
        ({"splits.json": json.dumps({"train": PETS[::2], "test": PETS[1::2]})}, HALVES),
        ({"train.txt": "cat/a 1.png\ndog/c.png\n"}, HALVES[:1]),
        ({"all.lst": "\n".join(PETS)}, WHOLE),
        ({"answers.json": json.dumps({name: name[0] for name in PETS})}, WHOLE),
        (
            {"LICENSE.txt": "b.png and c.png are by us", "classes.txt": "cat\ndog\n", "notes.txt": "Taken in May."},
            WHOLE,
        ),
    ],
)
def test_a_list_is_a_split_and_one_that_repeats_the_folders_changes_nothing(tmp_path, files, expected):
    tree(tmp_path, *PETS)
    for name, text in files.items():
        put(tmp_path / name, text)
    assert labelled(read(tmp_path)) == expected


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("blurred.txt", "b.png\nc.png\n"),
        ("marks.xml", "<a><b>b.png</b><b>c.png</b></a>"),
        ("latin.csv", b"file,label\nb.png,caf\xe9\nc.png,x\n"),
        ("sheet.xlsx", b"PK"),
    ],
)
def test_whatever_else_names_the_images_stops_any_job(accelerator, tmp_path, name, text):
    put(tree(tmp_path, *PETS) / name, text)
    with pytest.raises(tk.UserError, match=name):
        tk.load_data(accelerator, tk.DataRequest(str(tmp_path)), 4)
    assert labelled(read(tmp_path, label_table="none")) == WHOLE


def test_labels_that_disagree_stop_only_a_job_that_uses_them(accelerator, tmp_path):
    put(tree(tmp_path, *PETS) / "corrected.csv", "file,label\nb.png,dog\nc.png,cat\n")
    with pytest.raises(tk.UserError, match=r"corrected\.csv"):
        tk.load_data(accelerator, tk.DataRequest(str(tmp_path)), 4, labelled=True)
    assert len(tk.load_data(accelerator, tk.DataRequest(str(tmp_path)), 4).train) == 3


def test_splits_with_unknown_names_are_named_by_flags(tmp_path):
    put(tree(tmp_path, *PETS) / "parts.csv", "file,partition\na 1.png,0\nb.png,1\nc.png,0\nd.png,1\n")
    assert [labelled(read(tmp_path, flags)) for flags in choices(tmp_path, "which split")] == [HALVES, WHOLE]


def test_a_name_beats_a_tasks_number_and_two_possible_joins_are_an_error(tmp_path):
    tree(tmp_path, *(f"{number}.png" for number in range(4)))
    rows = "".join(f"{3 - number},/upload/1/0a1b2c3d-{number}.png,{'xxyy'[number]}\n" for number in range(4))
    table = put(tmp_path / "export.csv", f"id,image,choice\n{rows}")
    assert labelled(read(tmp_path)) == [dict(enumerate("xxyy"))]
    put(table, table.read_text().replace("0a1b2c3d-", "other_"))
    assert "--image-column id" in choices(tmp_path, "'id' and 'image' of export.csv could both name images")


def with_labels(root, values, column="label", **flags):
    tree(root, *(f"i{number}.png" for number in range(len(values))))
    with (root / "labels.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("file", column), *((f"i{at}.png", value) for at, value in enumerate(values))])
    return read(root, **flags)


LISTS = [["a"], ["b", "a"], ["c"], ["a", "b"], ["b", "c"], ["b"]]
COMBINED = [{at: json.dumps(sorted(labels)) for at, labels in enumerate(LISTS)}]


@pytest.mark.parametrize("spell", [" ".join, ", ".join, "|".join, ";".join, repr, json.dumps])
def test_several_labels_in_a_cell_are_one_combination_however_they_are_spelt(tmp_path, spell):
    assert labelled(with_labels(tmp_path, list(map(spell, LISTS)))) == COMBINED


def test_several_labels_in_rows_in_columns_and_in_parquet_are_the_same(accelerator, tmp_path):
    with_labels(folder := tmp_path / "files", LISTS)
    rows = "".join(f"i{at}.png,{label}\n" for at, labels in enumerate(LISTS) for label in labels)
    hot = "".join(f"i{at}.png,{','.join(str(int(x in each)) for x in 'abc')}\n" for at, each in enumerate(LISTS))
    for text in (f"file,label\n{rows}", f"file,a,b,c\n{hot}"):
        put(folder / "labels.csv", text)
        assert labelled(read(folder)) == COMBINED
    columns = {"image": list(map(png, range(6))), "labels": [["abc".index(x) for x in each] for each in LISTS]}
    kind = datasets.List(datasets.ClassLabel(names=list("abc")))
    datasets.Dataset.from_dict(columns).cast_column("labels", kind).to_parquet(tmp_path / "table" / "train.parquet")
    assert labelled(read(tmp_path / "table")) == COMBINED
    with pytest.raises(tk.UserError, match=r"only finetune_classifier\.py"):
        tk.load_data(accelerator, tk.DataRequest(str(folder)), 4, labelled=True)


@pytest.mark.parametrize(
    "values",
    [
        ["golden retriever", "labrador retriever", "pug", "red fox", "red panda"],
        [f"{colour} {thing}" for colour in ("red", "blue", "grey") for thing in ("hat", "shoe", "coat")],
        ["tench, Tinca tinca", "goldfish, Carassius auratus", "hen"],
        ["0", "0.5", "1", "1.5", "2"],
        list(map(str, range(40))),
    ],
)
def test_names_with_spaces_a_few_grades_and_class_numbers_stay_classes(tmp_path, values):
    source = with_labels(tmp_path, values)
    assert labelled(source) == [dict(enumerate(values))]


@pytest.mark.parametrize(
    ("values", "column", "cause"),
    [
        ([f"{number / 7 + 0.05:.2f}" for number in range(30)], "target", "measurements"),
        ([number // 2 for number in range(60)], "age", "measurements"),
        ([f"masks/{number}.png" for number in range(9)], "label", "masks"),
        (["sea", "lion", "sea lion"], "label", "--label-kind several"),
    ],
)
def test_other_labels_are_named_and_a_flag_settles_it(tmp_path, values, column, cause):
    with pytest.raises(tk.UserError, match=cause):
        with_labels(tmp_path, values, column)
    assert labelled(read(tmp_path, label_kind="classes")) == [dict(enumerate(map(str, values)))]


def test_masks_are_known_by_their_pixels_and_not_by_their_folders_name(tmp_path):
    for number in range(6):
        save(photo(number), tmp_path / "one" / "scans" / f"{number}.jpg")
        save(photo(number).convert("L").point(lambda x: x > 128), tmp_path / "one" / "drawn" / f"{number}.png")
        save(photo(number), tmp_path / "two" / "no_mask" / f"{number}.jpg")
        save(photo(number + 9), tmp_path / "two" / "mask" / f"{number}.jpg")
    assert choices(tmp_path / "one", "pair up", label_column="none")[0] == "--where folder1=scans"
    assert read(tmp_path / "two").index.classes == ("mask", "no_mask")


def test_versions_of_the_same_photos_are_no_classes(tmp_path):
    for number in range(12):
        for version, mode in {"bw": "L", "original": "RGB"}.items():
            save(photo(number).convert(mode), tmp_path / version / "ab"[number % 2] / f"{number}.jpg")
    found = read(tmp_path, choices(tmp_path, "pair up")[0])
    assert found.index.classes == ("a", "b") and all("original" in file for file in found.splits[0])


def test_prediction_leaves_masks_out_too(tmp_path):
    tree(tmp_path, "1.png", "1_mask.png", "2.png", "2_mask.png")
    with pytest.raises(tk.UserError, match="pair up"):
        tk.load_unlabelled(str(tmp_path), 4, where=[])
    assert [file.name for file in tk.load_unlabelled(str(tmp_path), 4, where=["suffix="]).items] == ["1.png", "2.png"]


@pytest.mark.parametrize("gib", [0, 1])
def test_copies_stay_on_one_side_of_our_split(accelerator, tmp_path, gib):
    for number in range(40):
        folder = tmp_path / "ab"[number % 2]
        save(photo(number), folder / f"{number}-first.png")
        save(photo(number), folder / f"{number}-same.bmp")
        save(photo(number).resize((40, 40)), folder / f"{number}-small.jpg", quality=80)
    data = tk.load_data(accelerator, tk.DataRequest(str(tmp_path), max_device_gib=gib), 8)
    train, val = (
        {each.items[row].split("/")[-1].split("-")[0] for row in each.rows} for each in (data.train, data.val)
    )
    assert (len(train) + len(val), len(data.val)) == (40, 3 * len(val)) and val


def test_copies_across_a_given_split_are_counted_and_scored_apart(accelerator, tmp_path, capsys):
    for number in range(8):
        save(photo(number), tmp_path / "train" / "ab"[number % 2] / f"{number}.png")
        save(photo(number + 5).resize((90, 90)), tmp_path / "test" / "a" / f"{number}.webp", quality=90)
    data = tk.load_data(accelerator, tk.DataRequest(str(tmp_path)), 8, labelled=True)
    assert "leaves out 3 evaluation images" in capsys.readouterr().out
    scores = tk.accuracy_scores(torch.arange(8) < 4, torch.arange(8), data.val)
    assert [scores[name] for name in ("accuracy", "accuracy_with_copies", "copies", "examples")] == [0.2, 0.5, 3, 5]
    assert len(tk.load_data(accelerator, tk.DataRequest(str(tmp_path)), 8).val) == 5  # for a job without labels


@pytest.mark.parametrize("side", [8, 64])
def test_distinct_digits_are_no_copies(tmp_path, side):
    digits = load_digits()
    for number in np.flatnonzero(digits.target == 1):
        save(
            Image.fromarray((15 * digits.images[number]).astype("uint8")).resize((side, side)),
            tmp_path / f"{number}.png",
        )
    assert index_of(tmp_path).groups is None


@pytest.mark.parametrize("form", ["csv", "parquet"])
def test_a_group_stays_on_one_side_of_our_split(accelerator, tmp_path, form):
    rows = [{"image": png(at), "Patient ID": f"p{at // 4}", "label": "ab"[at // 4 % 2]} for at in range(160)]
    if form == "csv":
        rows = [row | {"image": put(tmp_path / f"{at}.png", row["image"]).name} for at, row in enumerate(rows)]
    layouts.write_table(tmp_path / f"train.{form}", rows, random.Random(0))
    data = tk.load_data(accelerator, tk.DataRequest(str(tmp_path)), 4)
    assert (data.val.pixels[:, 0, 0, 0] // 4).unique(return_counts=True)[1].unique().tolist() == [4]
    with pytest.raises(tk.UserError, match="--group-column ward"):
        read(tmp_path, group_column="ward")
    assert index_of(tmp_path, group_column="none").groups is None


def test_of_nested_groups_the_outer_is_used_and_unrelated_ones_stop(tmp_path):
    tree(tmp_path, *(f"{at}.png" for at in range(24)))
    rows = [
        dict(file=f"{at}.png", label=at % 2, lesion_id=at // 2, patient=at // 6, age_group=at % 5) for at in range(24)
    ]
    layouts.write_table(tmp_path / "labels.csv", rows, random.Random(0))
    assert len(set(index_of(tmp_path).groups)) == 4
    layouts.write_table(
        tmp_path / "labels.csv", [row | {"session": at % 3} for at, row in enumerate(rows)], random.Random(0)
    )
    assert "--group-column patient" in choices(tmp_path, "which column names the groups")


@pytest.mark.parametrize(("right", "count"), [(32, 34), (0, 9), (9, 9), (500, 1000)])
def test_the_interval_of_independent_images_is_wilsons(right, count):
    expected = binomtest(right, count).proportion_ci(method="wilson")
    assert interval(np.arange(count) < right) == pytest.approx(list(expected), abs=1e-9)


def test_the_interval_of_groups_covers_the_truth_and_one_that_ignores_them_does_not():
    generator = np.random.default_rng(0)
    groups = np.repeat(np.arange(20), generator.integers(2, 16, 20))
    trials = [generator.random(len(groups)) < generator.beta(0.4, 0.1, 20)[groups] for _ in range(1000)]
    covered = [np.mean([low < 0.8 < high for low, high in (interval(x, by) for x in trials)]) for by in (groups, None)]
    assert 0.92 < covered[0] < 0.99 and covered[1] < 0.7
