"""Random layouts with a known answer. Each is read rightly, or stops with flags that lead to the right reading."""

import random

import numpy as np
import pytest
from layouts import EVALUATION_NAMES, TRAINING_NAMES, offered, read, write_table
from PIL import Image

import trainkit as tk

CLASSES = ["cat", "dog", "red_fox", "Heron", "café"]


def write_layout(root, chance):
    """Returns {path: class} for each split."""
    classes = chance.sample(CLASSES, chance.choice([2, 3]))
    splits = chance.choice([[""], [chance.choice(TRAINING_NAMES), chance.choice(EVALUATION_NAMES)]])
    label_in = chance.choice(["folder", "folder", "prefix", "table"])
    split_in = chance.choice(["folder", "table"]) if label_in == "table" and splits[0] else "folder"
    twin = chance.choice([None, None, "folder above", "folder below", "suffix", "extension"])
    is_version = "folder" in (twin or "") and chance.random() < 0.4
    kinds = chance.choice([("color", "grey")] if is_version else [("images", "masks"), ("scans", "drawn")])
    wrapper, has_parts, restarts = chance.choice(["", "archive/data"]), chance.random() < 0.3, chance.random() < 0.5

    answer, rows, count = [], [], 0
    for split in splits:
        answer.append({})
        for label in classes:
            for number in range(6):
                count += 1
                stem = f"{number if restarts and label_in != 'table' else count:03}"
                stem = f"{label}.{stem}" if label_in == "prefix" else stem
                inner = [f"part{number % 2}"] * has_parts + [label] * (label_in == "folder")
                home = root / wrapper / (split if split_in == "folder" else "")
                image, other = (
                    home.joinpath(*[kind] * (twin == "folder above"), *inner, *[kind] * (twin == "folder below"))
                    for kind in kinds
                )
                blocks = np.random.default_rng(chance.getrandbits(32)).integers(256, size=(4, 4, 3), dtype=np.uint8)
                photo = Image.fromarray(blocks).resize((48, 48), Image.Resampling.BICUBIC)
                image.mkdir(parents=True, exist_ok=True)
                photo.save(image / f"{stem}.jpg")
                if twin:
                    other.mkdir(parents=True, exist_ok=True)
                    derived = photo.convert("L").point(lambda x: x if is_version else 255 * (x > 128))
                    derived.save(other / f"{stem}{'_m' if twin == 'suffix' else ''}.png")
                answer[-1][str(image / f"{stem}.jpg")] = label
                rows.append({"Image": stem, "Kind": label} | ({"split": split} if split_in == "table" else {}))
    if label_in == "table":
        write_table(root / wrapper / f"labels.{chance.choice(['csv', 'json', 'jsonl', 'xlsx'])}", rows, chance)
    return answer


@pytest.mark.parametrize("seed", range(60))
def test_no_layout_is_misread(seed, tmp_path):
    answer = write_layout(tmp_path, random.Random(seed))
    words = ""
    for _ in range(3):
        try:
            found = read(tmp_path, words)
            break
        except tk.UserError as stop:
            words += f" {offered(stop)[0]}"
    labels = iter(found.index.labels)
    assert [{file: found.index.classes[next(labels)] for file in files} for files in found.splits] == answer, words
