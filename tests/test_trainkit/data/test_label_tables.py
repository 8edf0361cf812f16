"""Tables of labels beside a folder of images, as people save them."""

import json

import pytest
from layouts import choices, labelled, put, read, tree

import trainkit as tk


@pytest.mark.parametrize(
    "text",
    [
        "id,label\n001,cat\n002,dog\n010,cat\n",
        "\ufeffLabel ;ID \r\n cat ;1\r\n;\r\ndog;2.0\r\ncat;10\r\n;\r\n",  # a spreadsheet has dropped the zeros
        'Our pets\n\nfile,weight,class,\n"001.png",1,cat,\n002.PNG,2,dog,\n./010.png,"1,200",cat,\n',
        "001.png\tcat\t0\t9\n002.png\tdog\t1\t9\n010.png\tcat\t0\t8\n",
        "001 cat\n002 dog\n010 cat\n",
        "sep=|\n" + "a title\n" * 30 + "FILE|Class\n001.PNG|cat\n\n002.PNG|dog\n010.PNG|Cat\n",
    ],
)
def test_a_table_as_people_save_it_gives_the_same_labels(tmp_path, text, capsys):
    tree(tmp_path, "001.png", "002.png", "010.png")
    put(tmp_path / "labels.csv", text)
    source = read(tmp_path)
    assert (labelled(source), "note" in capsys.readouterr().out) == ([{0: "cat", 1: "dog", 2: "cat"}], False)


def test_a_table_loads_up_to_the_limit_of_cells_and_not_beyond(tmp_path, monkeypatch):
    tree(tmp_path, "a.png", "b.png", "c.png")
    put(tmp_path / "labels.csv", "id,label\na,cat\nb,dog\nc,cat\n")
    monkeypatch.setattr("trainkit.data.sheets.MAX_CELLS", 6)
    assert labelled(read(tmp_path)) == [{0: "cat", 1: "dog", 2: "cat"}]
    monkeypatch.setattr("trainkit.data.sheets.MAX_CELLS", 5)
    with pytest.raises(tk.UserError, match="over the limit"):
        read(tmp_path)


def test_rows_without_an_image_and_images_without_a_label_are_counted(tmp_path, capsys):
    tree(tmp_path, *(f"images/{name}.png" for name in "abcde"))
    put(tmp_path / "train.csv", "id,label\na,1\nb,0\nc,#N/A\ne,0\nx,1\ny,1\nz,0\n")
    source = read(tmp_path)
    assert labelled(source) == [{0: "1", 1: "0", 4: "0"}]
    said = capsys.readouterr().out
    assert (
        "1 images, which are in no split" in said and "3 rows of" in said and "1 images of train that have no" in said
    )


@pytest.mark.parametrize(
    "content",
    [
        {"a.png": "cat", "b.png": "dog", "c.png": "cat"},
        {"cat": ["a.png", "c.png"], "dog": ["b.png"]},
        {"classes": ["dog", "cat"], "labels": {"a": 1, "b": 0, "c": 1}},
        {"labels": [["a.png", "cat"], ["b.png", "dog"], ["c.png", "cat"]]},
        {name: {"label": label, "width": 4} for name, label in zip("abc", ["cat", "dog", "cat"], strict=True)},
        {
            "images": [{"id": at, "file_name": f"{name}.png"} for at, name in enumerate("abc")],
            "annotations": [{"image_id": at, "category_id": at % 2} for at in range(3)],
            "categories": [{"id": 0, "name": "cat"}, {"id": 1, "name": "dog"}],
        },
    ],
)
def test_every_shape_of_json_gives_the_same_labels(tmp_path, content):
    put(tree(tmp_path, "data/a.png", "data/b.png", "data/c.png") / "labels.json", json.dumps(content))
    assert labelled(read(tmp_path)) == [{0: "cat", 1: "dog", 2: "cat"}]


def test_findings_stop_until_a_flag_says_what_their_blanks_and_doubts_mean(tmp_path):
    tree(tmp_path, *(f"patient{at // 2}/{at}.png" for at in range(4)))
    rows = ["0.png,F,1.0,", "1.png,F,-1.0,1.0", "2.png,M,1.0,1.0", "3.png,M,0.0,0.0"]
    put(tmp_path / "labels.csv", "\n".join(["Path,Sex,Edema,No Finding", *rows]))
    both = '["Edema", "No Finding"]'
    found = read(tmp_path, choices(tmp_path, "which column is the label")[0])
    assert labelled(found) == [{0: '["Edema"]', 1: '["No Finding"]', 2: both, 3: "[]"}]
    choices(tmp_path, "what do blanks, -1 mean", "--label-column edema 'no finding'")
    found = read(tmp_path, "--label-column edema 'no finding' --label-map -1=skip blank=1")
    assert labelled(found) == [{0: both, 2: both, 3: "[]"}]


def test_a_typed_kind_makes_every_value_a_class(tmp_path):
    put(tree(tmp_path, "a.png", "b.png", "c.png") / "labels.csv", "file,label\na,EU\nb,NA\nc,SA")
    as_class, as_missing, _ = choices(tmp_path, "is NA a class")
    assert labelled(read(tmp_path, as_class)) == [{0: "EU", 1: "NA", 2: "SA"}]
    assert labelled(read(tmp_path, as_missing)) == [{0: "EU", 2: "SA"}]


def test_a_table_labels_an_evaluation_folder_beside_class_folders(tmp_path):
    tree(tmp_path, "train/n01/a.png", "train/n02/b.png", "val/c.png", "val/d.png", "val/e.png")
    put(tmp_path / "LOC_val_solution.csv", "ImageId,PredictionString\nc,n02 1 2 3 4\nd,n01 5 6 7 8\ne,n01 1 1 2 2\n")
    assert labelled(read(tmp_path)) == [{0: "n01", 1: "n02"}, {2: "n02", 3: "n01", 4: "n01"}]


def test_unclear_tables_are_never_guessed(tmp_path):
    tree(tmp_path, "x/a.png", "x/b.png", "y/c.png")
    table = put(tmp_path / "pets.csv", "name,kind,colour\na,cat,red\nb,dog,red\nc,cat,Red\n")
    assert "--label-column kind" in choices(tmp_path, "which column is the label")
    assert labelled(read(tmp_path, label_table="pets.csv", label_column="kind")) == [{0: "cat", 1: "dog", 2: "cat"}]
    assert read(tmp_path, label_table=str(table), label_column="colour").index.classes == ("red",)
    for text, cause in [
        (b"id,label\na,caf\xe9\n", "UTF-8"),
        ("id,label,split\na,cat,train\na,cat,test\n", "in two splits"),
        ("id,label\nq,cat\n", "names none of the images"),
        ("id,one,two\na,5,7\nb,5,8\nc,6,8\n", "--label-column"),
    ]:
        with pytest.raises(tk.UserError, match=cause):
            read(tmp_path, label_table=str(put(table, text)))


CATS = "a,cat\nb,dog\nc,cat\n"


@pytest.mark.parametrize(
    ("names", "tables", "flags", "expected", "stop"),
    [
        # Row numbers are not the ids, and -1 can be a class.
        ("0 1 2", {"t.csv": ",image_id,y\n0,2,1\n1,0,-1\n2,1,1\n"}, {}, [{0: "-1", 1: "1", 2: "1"}], ""),
        ("a b c", {"t.csv": "id,cat,dog\na,1,0\nb,0,1\nc,1,0\n"}, {}, [{0: "cat", 1: "dog", 2: "cat"}], ""),
        ("a b", {"t.csv": "path,label\n/kaggle/x/a.png,cat\nC:\\x\\b.png,dog\n"}, {}, [{0: "cat", 1: "dog"}], ""),
        ("a b", {"metadata.jsonl": '{"file_name": "a.png", "labels": [{"x": 1}]}'}, {}, [], "records"),
        ("a b c", {"train.txt": "a.png, 0, 0\nb.png, 1, 0\nc.png, 1, 0\n"}, {}, [{0: "0", 1: "1", 2: "1"}], ""),
        ("a b", {"train.txt": "a.png 0 1\nb.png 1 0\n"}, {}, [{0: "0", 1: "1"}], ""),
        # Made-up labels, and tables that are about something else.
        (
            "train/a train/b test/c",
            {"train.csv": "id,label\na,cat\nb,dog\n", "results.csv": "id,label\nc,cat\n"},
            {},
            [],
            "could hold predictions",
        ),
        ("x/a x/b y/c", {"metadata.csv": f"file_name,licence\n{CATS}"}, {}, [{0: "x", 1: "x", 2: "y"}], ""),
        ("x/a x/b y/c", {"m.csv": f"id,dx\n{CATS}"}, {"label_column": "dx"}, [{0: "cat", 1: "dog", 2: "cat"}], ""),
        ("x/a y/b", {"eval_log.csv": "file,loss\na,0.5\n"}, {}, [{0: "x", 1: "y"}], ""),
        ("x/a y/b", {"metadata.csv": b"caf\xe9"}, {}, [], "UTF-8"),
        ("x/1 x/2 y/1", {"t.csv": "id,label\n1,x\n2,x\n1,y\n"}, {}, [{0: "x", 1: "x", 2: "y"}], ""),
        ("x/1 y/1", {"t.csv": "id,label\n1,cat\n"}, {}, [], "could name"),
        # Splits that only tables know of.
        (
            "train_images/a train_images/b train_images/c test_images/d",
            {"train.csv": "id,label,is_valid\na,cat,False\nb,dog,False\nc,cat,True\n"},
            {},
            [{0: "cat", 1: "dog"}, {2: "cat"}],
            "",
        ),
        (
            "train/a train/b train/c test/d",
            {"train.csv": "id,label\na,cat\nb,dog\n", "val.csv": "id,label\nc,dog\n"},
            {},
            [{0: "cat", 1: "dog"}, {2: "dog"}],
            "",
        ),
        (
            "train/1 train/2 test/1",
            {"labels.csv": "id,label,dataset\n1,cat,train\n2,dog,train\n1,dog,test\n"},
            {},
            [{0: "cat", 1: "dog"}, {2: "dog"}],
            "",
        ),
        (
            "a b c d",
            {"all.csv": "id,label,split\na,cat,train\nb,dog,train\nc,cat,val\nd,dog,test\n"},
            {"eval_split": "test"},
            [{0: "cat", 1: "dog"}, {3: "dog"}],
            "",
        ),
        (
            "a b c",
            {"fit.csv": "id,label\na,cat\nb,dog\n", "check.csv": "id,label\nc,dog\n"},
            {"train_split": "fit.csv", "eval_split": "check"},
            [{0: "cat", 1: "dog"}, {2: "dog"}],
            "",
        ),
        ("bullet_train/a test_tube/b", {}, {}, [{0: "bullet_train", 1: "test_tube"}], ""),
    ],
)
def test_tables_label_and_divide_only_what_they_are_about(tmp_path, names, tables, flags, expected, stop):
    tree(tmp_path, *(f"{name}.png" for name in names.split()))
    for name, text in tables.items():
        put(tmp_path / name, text)
    if stop:
        choices(tmp_path, stop, **flags)
    else:
        assert labelled(read(tmp_path, **flags)) == expected


def test_an_evaluation_folder_elsewhere_never_takes_the_training_tables_labels(tmp_path):
    tree(tmp_path, "fit/0.png", "fit/1.png", "check/0.png", "check/1.png")
    table = put(tmp_path / "fit.csv", "id,label\n0,cat\n1,dog\n")
    put(tmp_path / "check" / "metadata.csv", "file_name,label\n0.png,dog\n1.png,cat\n")
    source = read(tmp_path / "fit", label_table=str(table), eval_split=str(tmp_path / "check"))
    assert labelled(source) == [{0: "cat", 1: "dog"}, {2: "dog", 3: "cat"}]
