"""Tables of labels beside a folder of images, as people save them."""

import pytest
from layouts import labelled, put, read, tree, warnings

import trainkit as tk


@pytest.mark.parametrize(
    "text",
    [
        "id,label\n001,cat\n002,dog\n010,cat\n",
        "\ufeffLabel ;ID \r\n cat ;1\r\n;\r\ndog;2.0\r\ncat;10\r\n;\r\n",  # a spreadsheet has dropped the zeros
        'Our pets\n\nfile,weight,class,\n"001.png",1,cat,\n002.PNG,2,dog,\n./010.png,"1,200",cat,\n',
        "001.png\tcat\t0\t9\n002.png\tdog\t1\t9\n010.png\tcat\t0\t8\n",
        "001 cat\n002 dog\n010 cat\n",
    ],
)
def test_a_table_as_people_save_it_gives_the_same_labels(tmp_path, text):
    tree(tmp_path, "001.png", "002.png", "010.png")
    put(tmp_path / "labels.csv", text)
    source = read(tmp_path)
    assert (labelled(source), source.remarks) == ([{0: "cat", 1: "dog", 2: "cat"}], ())


def test_rows_without_an_image_and_images_without_a_label_are_counted(tmp_path):
    tree(tmp_path, *(f"images/{name}.png" for name in "abcde"))
    put(tmp_path / "train.csv", "id,label\na,1\nb,0\nc,#N/A\ne,0\nx,1\ny,1\nz,0\n")
    source = read(tmp_path)
    assert labelled(source) == [{0: "1", 1: "0", 4: "0"}]
    unlisted, unmatched, unlabelled = source.remarks
    assert "1 images that no table" in unlisted and "3 rows of" in unmatched and "1 images with no label" in unlabelled


def test_a_table_labels_an_evaluation_folder_beside_class_folders(tmp_path):
    tree(tmp_path, "train/n01/a.png", "train/n02/b.png", "val/c.png", "val/d.png", "val/e.png")
    put(tmp_path / "LOC_val_solution.csv", "ImageId,PredictionString\nc,n02 1 2 3 4\nd,n01 5 6 7 8\ne,n01 1 1 2 2\n")
    assert labelled(read(tmp_path)) == [{0: "n01", 1: "n02"}, {2: "n02", 3: "n01", 4: "n01"}]


def test_unclear_tables_are_never_guessed(tmp_path):
    tree(tmp_path, "x/a.png", "x/b.png", "y/c.png")
    table = put(tmp_path / "pets.csv", "name,kind,colour\na,cat,red\nb,dog,red\nc,cat,Red\n")
    assert "--label-column" in warnings(read(tmp_path))[0]
    assert labelled(read(tmp_path, label_table="pets.csv", label_column="kind")) == [{0: "cat", 1: "dog", 2: "cat"}]
    assert "'red' and 'Red'" in warnings(read(tmp_path, label_table=str(table), label_column="colour"))[0]
    for text, cause in [
        (b"id,label\na,caf\xe9\n", "UTF-8"),
        ("id,label,split\na,cat,train\na,cat,test\n", "two rows for a"),
        ("id,label\nq,cat\n", "names none of the images"),
        ("id,one,two\na,5,7\n", "--label-column"),
    ]:
        with pytest.raises(tk.UserError, match=cause):
            read(tmp_path, label_table=str(put(table, text)))


CATS = "a,cat\nb,dog\nc,cat\n"


@pytest.mark.parametrize(
    ("names", "tables", "flags", "expected", "warning"),
    [
        # Row numbers are not the ids, and -1 can be a class.
        ("0 1 2", {"t.csv": ",image_id,y\n0,2,1\n1,0,-1\n2,1,1\n"}, {}, [{0: "-1", 1: "1", 2: "1"}], ""),
        ("a b c", {"t.csv": "id,cat,dog\na,1,0\nb,0,1\nc,1,0\n"}, {}, [{0: "cat", 1: "dog", 2: "cat"}], ""),
        ("a b", {"t.csv": "path,label\n/kaggle/x/a.png,cat\nC:\\x\\b.png,dog\n"}, {}, [{0: "cat", 1: "dog"}], ""),
        ("a b", {"metadata.jsonl": '{"file_name": "a.png", "labels": {"x": 1}}'}, {}, [{0: None, 1: None}], "records"),
        ("a b c", {"train.txt": "a.png, 0, 0\nb.png, 1, 0\nc.png, 1, 0\n"}, {}, [{0: "0", 1: "1", 2: "1"}], ""),
        ("a b", {"train.txt": "a.png 0 1\nb.png 1 0\n"}, {}, [{0: None, 1: None}], "--label-column"),
        # Made-up labels, and tables that are about something else.
        (
            "train/a train/b test/c",
            {"train.csv": "id,label\na,cat\nb,dog\n", "results.csv": "id,label\nc,cat\n"},
            {},
            [{0: "cat", 1: "dog"}],
            "could hold predictions",
        ),
        ("x/a x/b y/c", {"metadata.csv": f"file_name,licence\n{CATS}"}, {}, [{0: "x", 1: "x", 2: "y"}], "has others"),
        ("x/a x/b y/c", {"m.csv": f"id,dx\n{CATS}"}, {"label_column": "dx"}, [{0: "cat", 1: "dog", 2: "cat"}], ""),
        ("x/a y/b", {"eval_log.csv": "file,loss\na,0.5\n"}, {}, [{0: "x", 1: "y"}], "lists some of them"),
        ("x/a y/b", {"metadata.csv": b"caf\xe9"}, {}, [{0: "x", 1: "y"}], "UTF-8"),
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
        ("bullet_train/a test_tube/b", {}, {}, [{0: "bullet_train", 1: "test_tube"}], "--train-split"),
    ],
)
def test_tables_label_and_divide_only_what_they_are_about(tmp_path, names, tables, flags, expected, warning):
    tree(tmp_path, *(f"{name}.png" for name in names.split()))
    for name, text in tables.items():
        put(tmp_path / name, text)
    source = read(tmp_path, **flags)
    assert labelled(source) == expected
    assert [warning in line for line in warnings(source)] == [True] * bool(warning)


def test_an_evaluation_folder_elsewhere_never_takes_the_training_tables_labels(tmp_path):
    tree(tmp_path, "fit/0.png", "fit/1.png", "check/0.png", "check/1.png")
    table = put(tmp_path / "fit.csv", "id,label\n0,cat\n1,dog\n")
    put(tmp_path / "check" / "metadata.csv", "file_name,label\n0.png,dog\n1.png,cat\n")
    source = read(tmp_path / "fit", label_table=str(table), eval_split=str(tmp_path / "check"))
    assert labelled(source) == [{0: "cat", 1: "dog"}, {2: "dog", 3: "cat"}]
