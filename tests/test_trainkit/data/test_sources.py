"""Named datasets, parquet files and the hub. Downloads come from a stand-in on loopback."""

import functools
import gzip
import hashlib
import http.server
import io
import os
import pickle
import random
import struct
import tarfile
import threading
import zipfile

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from launching import free_port
from layouts import add_to_tar, dataset, labelled, put, read, tree
from PIL import Image
from torchvision.datasets import CIFAR10, FashionMNIST, Omniglot

from trainkit import DataOptions, UserError, load_splits, parse_options

PIXELS = np.random.default_rng(0).integers(256, size=(6, 32, 32, 3), dtype=np.uint8)


def md5(content):
    return hashlib.md5(content).hexdigest()


def png(pixels):
    Image.fromarray(pixels).save(stream := io.BytesIO(), "PNG")
    return stream.getvalue()


@pytest.fixture
def site(tmp_path):
    """A folder and the address that serves it."""
    (folder := tmp_path / "site").mkdir()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield folder, f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


def test_cifar_is_downloaded_and_then_found_by_its_contents(site, tmp_path, monkeypatch, accelerator):
    planes = PIXELS.transpose(0, 3, 1, 2).reshape(6, -1)
    files = {
        "data_batch_1": pickle.dumps({"data": planes[:4], "labels": [0, 1, 1, 0]}),
        "test_batch": pickle.dumps({"data": planes[4:], "labels": [1, 0]}),
        "batches.meta": pickle.dumps({"label_names": ["cat", "dog"]}),
    }
    with tarfile.open(archive := site[0] / "cifar.tar.gz", "w:gz") as tar:
        for name, content in files.items():
            member = tarfile.TarInfo(f"cifar-10-batches-py/{name}")
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    monkeypatch.setattr(CIFAR10, "url", site[1] + archive.name)
    monkeypatch.setattr(CIFAR10, "tgz_md5", md5(archive.read_bytes()))
    monkeypatch.setattr(CIFAR10, "train_list", [["data_batch_1", md5(files["data_batch_1"])]])
    monkeypatch.setattr(CIFAR10, "test_list", [["test_batch", md5(files["test_batch"])]])
    monkeypatch.setitem(CIFAR10.meta, "md5", md5(files["batches.meta"]))

    root = tmp_path / "downloads"
    data = load_splits(accelerator, parse_options(DataOptions, {}, argv=["--dataset-dir", str(root)]), 32)
    assert (data.classes, data.val.labels.tolist()) == (("cat", "dog"), [1, 0])
    assert (data.train.pixels.numpy() == PIXELS[:4]).all()

    archive.unlink()
    assert parse_options(DataOptions, {}, argv=["--dataset-dir", str(root)]).data == str(root)
    assert read(root).index.identity == read(root / "cifar-10-batches-py").index.identity == "cifar10"


def test_fashion_mnist_loads_from_a_mirror_or_a_folder_of_its_archives(site, tmp_path, monkeypatch):
    resources = []
    for split in ("train", "t10k"):
        images = struct.pack(">4i", 2051, 6, 28, 28) + PIXELS[:, :28, :28, 0].tobytes()
        labels = struct.pack(">2i6B", 2049, 6, 9, 2, 1, 1, 6, 1)
        for name, content in {"images-idx3": images, "labels-idx1": labels}.items():
            (file := site[0] / f"{split}-{name}-ubyte.gz").write_bytes(gzip.compress(content))
            resources.append((file.name, md5(file.read_bytes())))
    monkeypatch.setattr(FashionMNIST, "resources", resources)
    monkeypatch.setattr(FashionMNIST, "mirrors", [site[1]])
    downloaded = read("fashion-mnist", dataset_dir=str(tmp_path / "sets"))
    monkeypatch.setattr(FashionMNIST, "mirrors", [site[1] + "gone/"])
    for file in site[0].iterdir():  # as Debian's copy is
        file.write_bytes(gzip.compress(gzip.decompress(file.read_bytes()), 1))
    for source in (downloaded, read(str(site[0]))):
        assert (source.splits[0] == PIXELS[:, :28, :28, 0]).all()
        assert source.index.classes[source.index.labels[6 + 2]] == "Trouser"


def test_omniglot_pools_its_sets_and_knows_the_evaluation_classes(site, tmp_path, monkeypatch):
    for name, alphabet in {"images_background": "Latin", "images_evaluation": "Angelic"}.items():
        with zipfile.ZipFile(file := site[0] / f"{name}.zip", "w") as archive:
            for index in range(4):
                archive.writestr(f"{name}/{alphabet}/character0{index // 2}/{index}.png", png(PIXELS[index]))
        monkeypatch.setitem(Omniglot.zips_md5, name, md5(file.read_bytes()))
    monkeypatch.setattr(Omniglot, "download_url_prefix", site[1])
    (site[0] / "images_evaluation.zip").rename(site[0] / "later")
    with pytest.raises(UserError, match="could not be downloaded"):  # which must not leave half a dataset
        read("omniglot", dataset_dir=str(tmp_path / "sets"))
    (site[0] / "later").rename(site[0] / "images_evaluation.zip")
    source = read("omniglot", dataset_dir=str(tmp_path / "sets"))
    assert source.index.labels.tolist() == [0, 0, 1, 1, 2, 2, 3, 3]
    assert source.index.unseen_classes == ("Angelic/character00", "Angelic/character01") == source.index.classes[:2]


def test_a_failed_download_names_the_way_out(tmp_path, monkeypatch):
    monkeypatch.setattr(CIFAR10, "url", f"http://127.0.0.1:{free_port()}/cifar.tar.gz")
    with pytest.raises(UserError, match=r"could not be downloaded .*uoft-cs/cifar10.*--dataset-dir"):
        read("cifar10", dataset_dir=str(tmp_path))


def table(rows, labels):
    features = datasets.Features(
        coarse_label=datasets.ClassLabel(names=["x"]),
        img=datasets.Image(),
        fine_label=datasets.ClassLabel(names=["zebra", "ant"]),
    )
    columns = {"coarse_label": [0] * len(rows), "img": [{"bytes": png(row), "path": None} for row in rows]}
    return datasets.Dataset.from_dict({**columns, "fine_label": labels}, features)


def test_parquet_shards_load_with_their_class_names(accelerator, tmp_path):
    (folder := tmp_path / "test [set]" / "data").mkdir(parents=True)
    for name, rows in {"train-0-of-2": [0, 1], "train-1-of-2": [2, 3], "Test-0-of-1": [4, 5]}.items():
        with (folder / f"{name}.parquet").open("wb") as file:
            table(PIXELS[rows], [1, 0]).to_parquet(file)
    data = load_splits(accelerator, DataOptions(data=str(folder.parent)), 32)
    assert (data.classes, data.train.labels.tolist()) == (("zebra", "ant"), [1, 0, 1, 0])
    assert (data.train.pixels.numpy() == PIXELS[:4]).all() and (data.val.pixels.numpy() == PIXELS[4:]).all()


def test_plain_parquet_with_bytes_and_text_labels_loads_and_a_bad_row_is_named(accelerator, tmp_path, capsys):
    pq.write_table(pa.table({"image": [png(PIXELS[0]), b"junk"], "label": ["dog", "cat"]}), tmp_path / "all.parquet")
    source = read(str(tmp_path))
    assert (source.index.classes, source.index.labels.tolist()) == (("cat", "dog"), [1, 0])
    assert len(load_splits(accelerator, DataOptions(data=str(tmp_path)), 32, training=False).train) == 1
    assert "row 1 of the train split" in capsys.readouterr().out


def test_a_hub_set_with_hidden_test_labels_is_not_scored_on_them(monkeypatch):
    hub = {"owner/set": {"train": table(PIXELS[:4], [0, 1, 1, 0]), "test": table(PIXELS[4:], [-1, -1])}}
    monkeypatch.setattr(datasets, "load_dataset", lambda name, cache_dir: hub[name])
    source = read("owner/set")
    assert (source.index.labels.tolist(), len(source.splits)) == ([0, 1, 1, 0], 1)


def test_a_name_that_is_neither_folder_nor_hub_set_says_both():
    with pytest.raises(UserError, match="no folder here, and loading it from the hub failed"):
        read("nobody/nothing")


def test_tables_of_images_take_the_flags_too(tmp_path):
    chance = random.Random(0)
    for name, split in {"pets/a": {1: "cat", 2: "dog"}, "pets/b": {3: "dog"}, "cars/a": {4: "bus"}}.items():
        table = dataset(split, chance).rename_columns({"image": "photo", "label": "kind"})
        table = table.add_column("label", ["x"] * len(split)).add_column("image", [[1, 2]] * len(split))
        table.to_parquet(tmp_path / f"{name}.parquet")
    flags = dict(hub_config="pets", train_split="a", eval_split="pets/b.parquet", label_column="kind")
    assert labelled(read(tmp_path, **flags, image_column="photo")) == [{1: "cat", 2: "dog"}, {3: "dog"}]
    with pytest.raises(UserError, match=r"the column image .* holds list values"):
        read(tmp_path, **flags)


def test_configs_are_listed_and_chosen_on_the_disk_and_on_the_hub(tmp_path, monkeypatch):
    load = datasets.load_dataset
    monkeypatch.setattr(datasets, "load_dataset", lambda _, *config, **more: load(str(tmp_path), *config, **more))
    for config, split in {"small": {1: "a", 2: "b"}, "large": {3: "a", 4: "b"}}.items():
        dataset(split, random.Random(0)).to_parquet(tmp_path / config / "train.parquet")
    configs = "".join(f"- config_name: {name}\n  data_files: {name}/train.parquet\n" for name in ("small", "large"))
    put(tmp_path / "README.md", f"---\nconfigs:\n{configs}---\n")
    for reader in (read, lambda root, **flags: read("owner/set", **flags)):
        with pytest.raises(UserError, match=r"(?s)(?=.*small)(?=.*large).*--hub-config"):
            reader(tmp_path)
        assert labelled(reader(tmp_path, hub_config="large")) == [{3: "a", 4: "b"}]


def test_paths_in_parquet_start_from_the_table_and_evaluation_data_is_not_trained_on_unasked(tmp_path):
    tree(tmp_path, "a.png", "b.png")
    pd.DataFrame({"file_name": ["b.png", "a.png"], "target": [10, 9]}).to_parquet(tmp_path / "validation.parquet")
    with pytest.raises(UserError, match="--train-split"):
        read(tmp_path)
    source = read(tmp_path, train_split="validation")
    assert (source.index.classes, labelled(source)) == (("9", "10"), [{1: "10", 0: "9"}])


@pytest.mark.parametrize("version", ["10-python", "100-python", "10-binary", "100-binary", "10-trap"])
def test_cifar_archives_are_read_where_they_lie_and_run_no_code(tmp_path, version):
    pixels = np.random.default_rng(0).integers(256, size=(3, 32, 32, 3), dtype=np.uint8)
    planes = pixels.transpose(0, 3, 1, 2).reshape(3, -1)
    ten, binary = version.startswith("10-"), version.endswith("binary")
    train, test = ("data_batch_1", "test_batch") if ten else ("train", "test")
    fine = "" if ten else "fine_"
    files = {}
    for name, rows, labels in [(train, planes[:2], [1, 0]), (test, planes[2:], [1])]:
        records = [
            bytes([label] if ten else [9, label]) + row.tobytes() for label, row in zip(labels, rows, strict=True)
        ]
        batch = pickle.dumps({"data": rows, f"{fine}labels": labels}, 2)
        files |= {f"{name}.bin": b"".join(records)} if binary else {name: batch}
    names = os.system if version == "10-trap" else ["cat", "dog"]
    if binary:
        files["batches.meta.txt" if ten else "fine_label_names.txt"] = b"cat\ndog\n\n"
    else:
        files["batches.meta" if ten else "meta"] = pickle.dumps({f"{fine}label_names": names})
    with tarfile.open(archive := tmp_path / f"cifar-{version}.tar.gz", "w:gz") as tar:
        for name, content in files.items():
            add_to_tar(tar, f"cifar/{name}", content)
    if version == "10-trap":
        with pytest.raises(UserError, match="could run code"):
            read(archive)
        return
    for source in (read(archive), read(tmp_path)):
        assert (source.splits[0] == pixels[:2]).all() and (source.splits[1] == pixels[2:]).all()
        assert (source.index.classes, source.index.labels.tolist()) == (("cat", "dog"), [1, 0, 1])
    assert list(tmp_path.iterdir()) == [archive]


def test_a_table_of_images_is_divided_by_its_split_column_and_variants_of_a_split_are_named(tmp_path):
    rows = dataset({1: "cat", 2: "dog", 3: "dog", 4: "cat", 5: "cat"}, random.Random(0))
    rows.add_column("split", ["train", "test", "train", "val", "test"]).to_parquet(tmp_path / "one" / "all.parquet")
    assert labelled(read(tmp_path / "one")) == [{1: "cat", 3: "dog"}, {4: "cat"}]
    assert labelled(read(tmp_path / "one", eval_split="test")) == [{1: "cat", 3: "dog"}, {2: "dog", 5: "cat"}]
    for name, split in {"train-00": {1: "a", 2: "b"}, "train_extra-00": {3: "a"}}.items():
        dataset(split, random.Random(0)).to_parquet(tmp_path / "two" / f"{name}.parquet")
    assert labelled(read(tmp_path / "two")) == [{1: "a", 2: "b"}]
    assert labelled(read(tmp_path / "two", train_split="train_extra")) == [{3: "a"}]
