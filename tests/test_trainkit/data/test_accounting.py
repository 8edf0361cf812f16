"""Each file, row and column is used, is counted, or stops the job, and each flag that a stop prints keeps its word."""

import csv
import random
import re

import openpyxl
import pandas as pd
import pytest
from layouts import choices, index_of, labelled, photo, put, read, save, tree
from PIL import Image, ImageOps

import trainkit as tk
from trainkit.data.__main__ import main as show
from trainkit.data.combinations import has_several

ANIMALS = ["heron"] * 6 + ["otter"] * 6
TABLE = pd.DataFrame({"file": [f"n{at}.png" for at in range(12)], "label": ANIMALS})
CLEAN = [dict(enumerate(ANIMALS))]


def by_farm(root):
    return tree(root, *(f"farm {'AB'[at % 2]}/n{at}.png" for at in range(12)))


def workbook(path, change):
    TABLE.to_excel(path, index=False)
    change(book := openpyxl.load_workbook(path))
    book.save(path)


def with_hidden_draft(book):
    draft = book.copy_worksheet(book.active)
    draft.sheet_state = "hidden"
    draft["B2"] = "otter"


SAVED = {
    "index": lambda root: TABLE.set_index("file").to_parquet(root / "metadata.parquet"),
    "columns": lambda root: TABLE.to_json(root / "metadata.json"),
    "utf-16": lambda root: TABLE.to_csv(root / "metadata.txt", sep="\t", index=False, encoding="utf-16"),
    "hidden": lambda root: workbook(root / "metadata.xlsx", with_hidden_draft),
    "merged": lambda root: workbook(root / "metadata.xlsx", lambda book: book.active.merge_cells("B2:B7")),
    "open": lambda root: (workbook(root / "metadata.xlsx", id), put(root / "~$metadata.xlsx", b"\3Ann")),
    "preamble": lambda root: put(root / "metadata.csv", "remark\n" * 1500 + TABLE.to_csv(index=False)),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_table_as_a_program_saves_it_gives_its_labels(tmp_path, form):
    SAVED[form](by_farm(tmp_path))
    assert labelled(read(tmp_path)) == CLEAN


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda path: TABLE.assign(label="=A1").to_excel(path.with_suffix(".xlsx"), index=False), "has no values"),
        (lambda path: TABLE.assign(label="", barn=[1, 2] * 6).to_csv(path, index=False), "has no values"),
        (lambda path: TABLE.assign(file=TABLE.file + "x").to_csv(path, index=False), "names none of the images"),
        (lambda path: put(path, TABLE.to_csv(index=False)[:-3]), "cut short"),
        (lambda path: put(path, "file,label,label\nn0.png,a,b\nn1.png,a,b\n"), "two different columns"),
        (lambda path: put(path, ""), "names none of the images"),
    ],
)
def test_a_table_that_yields_no_labels_never_leaves_them_to_the_folders(tmp_path, write, cause):
    write(by_farm(tmp_path) / "labels.csv")
    choices(tmp_path, cause)


def test_a_table_of_the_classes_names_is_counted_and_ignored(tmp_path, capsys):
    put(tree(tmp_path, "00/a.png", "01/b.png") / "labels.csv", "ClassId,Name\n0,stop\n1,yield\n")
    assert labelled(read(tmp_path)) == [{0: "00", 1: "01"}]
    assert "1 files that name no image, such as labels.csv" in capsys.readouterr().out


def test_a_split_that_cannot_be_decoded_stops_a_job_without_labels(tmp_path):
    rows = TABLE.assign(split=["train", "test"] * 6, town="Malmö")
    rows.to_csv(by_farm(tmp_path) / "sheet.csv", index=False, encoding="cp1252")
    with pytest.raises(tk.UserError, match=r"sheet\.csv, which should be text in UTF-8"):
        index_of(tmp_path, label_column="none")


def test_one_rule_of_spelling_serves_flags_labels_and_groups(tmp_path):
    rows = TABLE.assign(
        label=["heron", "otter", "Unsure", "unsure"] * 3,
        agreed=["No", "no.", "yes"] * 4,
        patient=[f"{'Pp'[at >= 10]}{at % 5}" for at in range(12)],
        split=["train"] * 10 + ["val"] * 2,
    )
    rows.to_csv(by_farm(tmp_path) / "metadata.csv", index=False)
    assert sorted(labelled(read(tmp_path, "--where agreed!=NO --eval-split none"))[0]) == [2, 5, 8]
    assert read(tmp_path, "--label-map UNSURE=skip --eval-split none").index.classes == ("heron", "otter")
    choices(tmp_path, "no image has the label unsrue", "--label-map unsrue=skip")
    assert index_of(tmp_path).leaked.sum() == 2


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_tagged_tiff_is_turned_once(accelerator, tmp_path, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    for name in ("a.png", "a.tif"):
        photo(0).resize((48, 32)).save(tmp_path / name, exif=exif)
    png_pixels, tiff_pixels = (tk.load_unlabelled(str(tmp_path / name), 16)[0][0] for name in ("a.png", "a.tif"))
    assert (png_pixels == tiff_pixels).all()


# Each writes a layout that has to stop, and returns the right reading: a class and a split for each shade.


def attributes(root):
    tree(root, *(f"faces/{at:03}.png" for at in range(13)))
    signs = [(1 - 2 * (at % 2), 1 - 2 * (at // 2 % 2)) for at in range(12)]
    lines = [f"{at:03}.png {young:2} {bald:2}" for at, (young, bald) in enumerate(signs)]
    put(root / "notes" / "list_attr.txt", "\n".join(["12", "Young Bald", *lines, ""]))
    put(root / "parts" / "list_eval_partition.txt", "".join(f"{at:03}.png {at // 4}\n" for at in range(12)))
    names = ['["Bald", "Young"]', '["Bald"]', '["Young"]', "[]"]
    return [{at: names[at % 4] for at in span} for span in (range(4), range(4, 8))]


def levels(root):
    tree(root, *(f"d/pictures/{100 + at}.png" for at in range(24)))
    kinds = {"model": ["Tern 1", "Tern 2 b", "Kite", "Auk"], "maker": ["North Works"] * 2 + ["Aero"] * 2}
    spans = {"train": range(8), "val": range(8, 16), "test": range(16, 24), "trainval": range(16)}
    for level, names in kinds.items():
        for split, span in spans.items():
            put(root / "d" / f"by_{level}_{split}.txt", "".join(f"{100 + at} {names[at % 4]}\n" for at in span))
    return [{at: kinds["model"][at % 4] for at in spans[split]} for split in ("train", "val")]


def signs(root):
    tree(root, *(f"Training/0{at // 4}/s{at}.png" for at in range(8)), *(f"Testing/s{at}.png" for at in range(8, 12)))
    spans = {"Training/00/GT.csv": range(4), "Training/01/GT.csv": range(4, 8), "GT-test.csv": range(8, 12)}
    for name, span in spans.items():
        put(root / name, "Filename;Roi.X;ClassId\n" + "".join(f"s{at}.png;{at % 3};{at // 4 % 2}\n" for at in span))
    return [{at: str(at // 4 % 2) for at in span} for span in (range(8), range(8, 12))]


def batches(root):
    tree(root, *(f"Lot {1 + at // 6}/{at % 6 + 1}.png" for at in range(12)))
    for lot in (1, 2):
        put(root / f"Labels of Lot {lot}.csv", "id,class\n" + "".join(f"{at + 1},{at % 2}\n" for at in range(6)))
    return [{at: str(at % 2) for at in range(12)}]


def promises(error):
    return re.findall(r"(?m)^  (--.*)\n +gives (.*)", str(error))


@pytest.mark.parametrize("write", [attributes, levels, signs, batches])
def test_each_printed_flag_gives_what_the_stop_promised(tmp_path, write):
    expected = write(tmp_path)
    with pytest.raises(tk.UserError, match="--write-table") as stop:
        read(tmp_path)
    readings = []
    for flags, promise in promises(stop.value):
        found = read(tmp_path, flags)
        readings.append(labelled(found))
        sizes = re.findall(r"(\d+) (?:training|evaluation|images)", promise)
        assert list(map(int, sizes)) == list(map(len, found.splits)), flags
        if found.index.classes and not has_several(found.index.classes):
            assert promise.startswith(f"{len(found.index.classes)} classes ({found.index.classes[0]}"), flags
    assert readings and (expected in readings or write is batches)


@pytest.mark.parametrize("write", [attributes, levels, signs, batches])
def test_a_table_of_ones_own_always_works(tmp_path, write):
    expected = write(root := tmp_path / "data")
    show([str(root), "--write-table", str(table := root / "table.csv")])
    rows = pd.read_csv(table, dtype=str, keep_default_na=False)
    truth = {
        at: (name, split) for part, split in zip(expected, ("train", "val"), strict=False) for at, name in part.items()
    }
    shades = [Image.open(root / file).getpixel((0, 0)) for file in rows.file]
    rows[["label", "split"]] = [truth.get(shade, ("", "unused")) for shade in shades]
    rows.to_csv(table, index=False)
    assert labelled(read(root, label_table="table.csv")) == expected


def test_the_answers_of_an_evaluation_split_count_when_the_folders_are_the_label(tmp_path):
    signs(tmp_path)
    assert labelled(read(tmp_path, "--label-column folder1"))[1] == dict.fromkeys(range(8, 12), "00")


@pytest.mark.parametrize("restarts", [False, True])
def test_kept_versions_of_a_picture_are_one_group(tmp_path, restarts):
    for at in range(12):
        save(
            photo(at), tmp_path / ("train" if at < 8 else "test") / "ab"[at % 2] / f"x_{at % 8 if restarts else at}.png"
        )
        if at < (8 if restarts else 10):
            save(ImageOps.mirror(photo(at)), tmp_path / "train" / "ab"[at % 2] / f"x_{at}_mirror.png")
            save(photo(at).point(lambda level: level // 2 + 60), tmp_path / "train" / "ab"[at % 2] / f"x_{at}_pale.png")
    assert "--where 'suffix=*'" in choices(tmp_path, "pair up")
    assert index_of(tmp_path, where=["suffix=*"]).leaked.sum() == (0 if restarts else 2)


def with_a_table(root):
    rows = [(f"n{at}.png", ANIMALS[at], "test" if at % 3 == 0 else "train") for at in range(12)]
    tree(root, *(f"photos/{name}" for name, *_ in rows))
    with (root / "labels.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("file", "label", "split"), *rows])


def with_lists(root):
    names = [f"{ANIMALS[at]}/n{at}.png" for at in range(12)]
    tree(root, *names)
    put(root / "test.txt", "".join(f"{name}\n" for name in names[::3]))
    put(root / "train.txt", "".join(f"{name}\n" for name in names if name not in names[::3]))


def damage(file, root, chance):
    content = file.read_bytes()
    ways = ["remove", "cut", "move"] + ["utf-16", "utf-16-le", "utf-32", "header"] * (file.suffix != ".png")
    way = chance.choice(ways)
    if way == "cut":
        file.write_bytes(content[: chance.randrange(len(content))])
    elif way == "header":
        file.write_bytes(content.replace(chance.choice([b"file", b"label", b"split"]), b"zz", 1))
    elif way.startswith("utf"):
        file.write_text(content.decode(), way)
    else:
        file.unlink()
        if way == "move":
            put(root / chance.choice(["old", "old/2019"]) / file.name, content)


@pytest.mark.parametrize("seed", range(80))
def test_one_damaged_file_gives_the_clean_result_or_a_count_or_a_stop(accelerator, tmp_path, seed, capsys):
    chance = random.Random(seed)
    chance.choice([with_a_table, with_lists])(tmp_path)
    files = sorted(tmp_path.rglob("*.png" if seed % 4 == 0 else "*.[ct][sx][vt]"))
    damage(chance.choice(files), tmp_path, chance)
    try:
        data = tk.load_data(accelerator, tk.DataRequest(str(tmp_path)), 4, labelled=True)
    except tk.UserError:
        return
    train, val = (
        {int(shade): data.classes[label] for shade, label in zip(part.pixels[:, 0, 0, 0], part.labels, strict=True)}
        for part in (data.train, data.val)
    )
    assert (train | val).items() <= CLEAN[0].items() and all(shade % 3 for shade in train)
    if len(train | val) < 12:
        assert re.search(r"skipping \d|\d rows of|cannot read the image|ignored: \d", capsys.readouterr().out)
