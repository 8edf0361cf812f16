"""No cache and no fingerprint outlives a change of a file, however large the dataset is."""

import os
import shutil

import numpy as np
import pandas as pd
import pytest
from launching import launch, results
from layouts import index_of, photo, png, put, save, tree

import trainkit as tk
from trainkit.store.fingerprints import is_same_data

# As if the dataset were too large for each file to be in the sample.
SMALL_SAMPLE = "import trainkit.store.fingerprints as f; f.FEW = f.SAMPLE = 2"


@pytest.fixture
def small_sample(monkeypatch):
    monkeypatch.setattr("trainkit.store.fingerprints.FEW", 2)
    monkeypatch.setattr("trainkit.store.fingerprints.SAMPLE", 2)


def bitmaps(root, count=40):
    for at in range(count):
        save(photo(at, 8), root / "train" / f"{at:02}.bmp")
        save(photo(100 + at % 4, 8), root / "val" / f"{at % 4}.bmp")
    return sorted((root / "train").iterdir())


def test_a_fingerprint_covers_every_byte_and_begins_with_that_of_earlier_releases(tmp_path, small_sample):
    files = bitmaps(tmp_path)
    before = index_of(tmp_path).fingerprint, tk.files_fingerprint(files)
    save(photo(99, 8), files[7])
    after = index_of(tmp_path).fingerprint, tk.files_fingerprint(files)
    for old, new in zip(before, after, strict=True):
        assert not is_same_data(old, new) and is_same_data(old[:16], new)


def test_the_files_that_a_table_of_paths_names_are_watched(accelerator, tmp_path):
    tree(tmp_path / "pictures", *(f"{at}.png" for at in range(6)))
    pd.DataFrame({"image": [f"../pictures/{at}.png" for at in range(6)]}).to_parquet(
        put(tmp_path / "t" / "a.parquet", "")
    )

    def brightest():
        data = tk.load_data(accelerator, tk.DataRequest(str(tmp_path / "t")), 4)
        return data.train.joined(data.val).pixels.max()

    assert brightest() == 5
    put(tmp_path / "pictures" / "2.png", png(200))
    assert brightest() == 200


def test_a_failure_to_read_is_not_cached(tmp_path):
    files = bitmaps(tmp_path, 8)
    copy = shutil.copy(files[0], tmp_path / "val" / "0.bmp")
    times = os.stat(copy)

    def write_in_place(content):
        copy.write_bytes(content)
        os.utime(copy, ns=(times.st_atime_ns, times.st_mtime_ns))

    write_in_place(bytes(times.st_size))
    assert index_of(tmp_path).leaked.sum() == 0
    write_in_place(files[0].read_bytes())
    assert index_of(tmp_path).leaked.sum() == 1


@pytest.mark.parametrize("direction", [1, -1], ids=["into val", "into train"])
def test_a_file_that_becomes_a_copy_during_a_run_is_not_scored(tmp_path, direction):
    for at in range(48):
        save(photo(at, 16), tmp_path / "data" / ("train" if at < 40 else "val") / "ab"[at % 2] / f"{at}.png")
    flags = ["--smoke", "--data", tmp_path / "data", "--batch-size", 8, "--max-steps", 2]
    launch("template.py", *flags, "--stop-after", 1, "--output-dir", run := tmp_path / "run")
    shutil.copy(*[tmp_path / "data" / "train" / "a" / "0.png", tmp_path / "data" / "val" / "a" / "40.png"][::direction])
    launch("template.py", "--output-dir", run)
    assert (results(run)["examples"], results(run)["copies"]) == (7, 1)


@pytest.mark.long
def test_tokens_follow_an_edit_that_keeps_the_files_size(tmp_path):
    files = bitmaps(tmp_path / "data")

    def tokens(cache, run):
        flags = ["--smoke", "--data", "data", "--batch-size", 8, "--max-steps", 1, "--samples", 0]
        said = launch(
            "train_var.py", *flags, "--token-cache", cache, "--output-dir", run, cwd=tmp_path, prelude=SMALL_SAMPLE
        )
        folder = said.partition("crops of each image, in ")[2].split()[0]
        return np.load(tmp_path / folder / "train-1" / "000000000.npy")

    before = tokens("tokens", "before")
    save(photo(99, 8), files[7])
    after = tokens("tokens", "after")
    assert np.array_equal(after, tokens("fresh", "control")) and not np.array_equal(after, before)
