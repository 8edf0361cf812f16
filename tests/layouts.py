"""One labelled dataset, written in the many ways in which people keep one. An image's grey level says which it is."""

import io
import json
import shlex
import tarfile

import datasets
import numpy as np
import pandas as pd
import pytest
from PIL import Image

from trainkit import DataOptions, UserError
from trainkit.data.copies import look_at
from trainkit.data.images import open_image
from trainkit.data.indexing import divided, find_images, list_images, understand
from trainkit.data.sources import request_for
from trainkit.launch.parsing import typed_flags

TRAINING_NAMES = ["train", "Training", "TRAIN", "seg_train", "train_images", "train2017", "TrainSet"]
EVALUATION_NAMES = ["val", "Valid", "validation", "dev", "Testing", "seg_test", "test_images", "eval"]


def png(shade):
    Image.new("L", (4, 4), int(shade)).save(stream := io.BytesIO(), "PNG")
    return stream.getvalue()


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def photo(seed, side=64):
    blocks = np.random.default_rng(seed).integers(256, size=(5, 5, 3), dtype=np.uint8)
    return Image.fromarray(blocks).resize((side, side), Image.Resampling.BICUBIC)


def save(image, path, **settings):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **settings)


def tree(root, *names):
    """Each image's shade is its place among the names."""
    for shade, name in enumerate(names):
        put(root / name, png(shade))
    return root


def read(root, words="", purpose="training", **flags):
    """As a classifier reads it, with `words` as on a command line, before any images are held out."""
    options = DataOptions(data=str(root), **typed_flags(DataOptions, shlex.split(words)), **flags)
    return list_images(understand(request_for(options), purpose, "if any"))


def index_of(root, **flags):
    request = request_for(DataOptions(data=str(root), **flags))
    found = find_images(request, "training")
    return divided(found, request, "training", look_at(found.splits, found.index.revision, None)).index


def choices(root, cause, words="", **flags):
    """The flags that a stop offers."""
    with pytest.raises(UserError, match=cause) as stop:
        read(root, words, **flags)
    return offered(stop.value)


def offered(error):
    return [line.strip() for line in str(error).splitlines() if line.startswith("  --")]


def labelled(found):
    """Each split as {shade: class}."""
    classes, labels = found.index.classes or [None], iter(found.index.labels)
    return [
        {open_image(items[row]).getpixel((0, 0))[0]: classes[next(labels)] for row in range(len(items))}
        for items in found.splits
    ]


def write_table(path, rows, random):
    """`rows` are dicts. A delimited file gets one of the separators, and perhaps the mark that Excel begins with."""
    path.parent.mkdir(parents=True, exist_ok=True)
    frame = pd.DataFrame(random.sample(rows, len(rows)))
    frame = frame[random.sample(list(frame), frame.shape[1])]
    if path.suffix == ".jsonl":
        frame.to_json(path, orient="records", lines=True)
    elif path.suffix == ".json":
        frame.to_json(path, orient="records")
    elif path.suffix == ".xlsx":
        frame.to_excel(path, index=False, startrow=random.randrange(3))
    elif path.suffix == ".parquet":
        frame.to_parquet(path)
    else:
        frame.to_csv(path, index=False, sep=random.choice(",;\t"), encoding=random.choice(["utf-8", "utf-8-sig"]))


def dataset(split, random):
    """With the classes numbered in an order of its own."""
    names = sorted(set(split.values()))
    random.shuffle(names)
    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=names))
    images = [{"bytes": png(shade), "path": None} for shade in split]
    return datasets.Dataset.from_dict({"image": images, "label": list(map(names.index, split.values()))}, features)


# Each takes a folder, {split's name: {shade: class}} and a random.Random.


def class_folders(root, splits, random):
    doubled = random.random() < 0.5
    for name, split in splits.items():
        for shade, label in split.items():
            put(root / name / (name if doubled else "") / label / f"{shade}.png", png(shade))


def classes_above_splits(root, splits, random):
    for name, split in splits.items():
        for shade, label in split.items():
            put(root / f"{label}" / name / f"{shade}.png", png(shade))


def metadata_files(root, splits, random):
    suffix = random.choice([".csv", ".jsonl"])
    for name, split in splits.items():
        rows = [{"file_name": f"part{shade % 2}/{shade}.png", "label": label} for shade, label in split.items()]
        for shade, row in zip(split, rows, strict=True):
            put(root / name / row["file_name"], png(shade))
        write_table(root / name / f"metadata{suffix}", rows, random)


def kaggle_tables(root, splits, random):
    """Ids start again in each split, and the submission's labels are made up."""
    ending = random.choice(["", ".png"])
    column = random.choice(["label", "Breed", "Class Name"])
    for name, split in splits.items():
        rows = [{"Id": f"{number:04}{ending}", column: label} for number, label in enumerate(split.values())]
        for number, shade in enumerate(split):
            put(root / name / f"{number:04}.png", png(shade))
        write_table(root / f"{name}_labels.csv", rows, random)
    write_table(root / "sample_submission.csv", [row | {column: "cat"} for row in rows], random)


def one_table_with_a_split_column(root, splits, random):
    rows = []
    for name, split in splits.items():
        for shade, label in split.items():
            put(root / "images" / f"{shade}.png", png(shade))
            rows.append({"path": f"images\\{shade}.png", "class": label, "split": name})
    write_table(root / f"labels.{random.choice(['csv', 'json', 'xlsx'])}", rows, random)


def lists_of_paths(root, splits, random):
    line = random.choice(["{path}", "{path} {label}", "{path}, {number}, 0", "./{path}\t{number}\r"])
    classes = sorted(set(next(iter(splits.values())).values()))
    for name, split in splits.items():
        lines = []
        for shade, label in split.items():
            put(root / (path := f"photos/{label}s/{shade}.png"), png(shade))
            lines.append(line.format(path=path, label=f"{label}s", number=classes.index(label)))
        put(root / "lists" / f"{name}.txt", "\n".join(lines))


def parquet_of_paths(root, splits, random):
    for name, split in splits.items():
        for shade in split:
            put(root / "pictures" / f"{shade}.png", png(shade))
        rows = [{"image": f"pictures/{shade}.png", "label": label} for shade, label in split.items()]
        write_table(root / f"{name}.parquet", rows, random)


def parquet_shards(root, splits, random):
    pattern = random.choice(["data/{}-0000{}-of-00002.parquet", "{}/{}.parquet"])
    for name, split in splits.items():
        for part in (0, 1):
            shard = dict(list(split.items())[part::2])
            (path := root / pattern.format(name, part)).parent.mkdir(parents=True, exist_ok=True)
            dataset(shard, random).to_parquet(path)


def saved_to_disk(root, splits, random):
    datasets.DatasetDict({name: dataset(split, random) for name, split in splits.items()}).save_to_disk(root)


def web_dataset(root, splits, random):
    root.mkdir(parents=True, exist_ok=True)
    for name, split in splits.items():
        with tarfile.open(root / f"{name}-000.tar", "w") as tar:
            for shade, label in split.items():
                add_to_tar(tar, f"{shade}.json", json.dumps({"label": label}).encode())
                add_to_tar(tar, f"{shade}.png", png(shade))


def add_to_tar(tar, name, content):
    member = tarfile.TarInfo(name)
    member.size = len(content)
    tar.addfile(member, io.BytesIO(content))


def random_splits(random):
    classes = random.sample(["cat", "dog", "café", "test", "train", "007", "NA-1"], 3)
    shades = iter(np.random.default_rng(random.getrandbits(32)).permutation(256).tolist())
    sizes = {random.choice(TRAINING_NAMES): 4, random.choice(EVALUATION_NAMES): 2}
    return {name: {next(shades): label for label in classes * size} for name, size in sizes.items()}


WRITERS = [
    class_folders,
    classes_above_splits,
    metadata_files,
    kaggle_tables,
    one_table_with_a_split_column,
    parquet_of_paths,
    parquet_shards,
    saved_to_disk,
    web_dataset,
]
