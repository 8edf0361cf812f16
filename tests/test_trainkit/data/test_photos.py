"""Large photos are decoded at a reduced size, once, and a stopped launch keeps its work."""

import numpy as np
import pytest
import torch
from launching import launch
from layouts import put, tree
from PIL import ExifTags, Image, ImageOps
from scipy.stats import ks_2samp
from torchvision.transforms import v2

import trainkit as tk
from trainkit.data import decoding
from trainkit.data.copies import look_at
from trainkit.data.images import Framing, read_square
from trainkit.data.index import read_index
from trainkit.tasks.classification import WINDOW_NOISE, random_windows, resized_crops


def write_photo(path, seed, orientation=1):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    blotches = np.random.default_rng(seed).integers(256, size=(9, 12, 3), dtype=np.uint8)
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(blotches).resize((1203, 901), Image.Resampling.BICUBIC).save(path, exif=exif)
    return path


@pytest.mark.parametrize("orientation", [1, 6])
def test_a_reduced_decoding_is_near_the_full_one(tmp_path, orientation):
    file = write_photo(tmp_path / "a.jpg", 0, orientation)
    whole = ImageOps.exif_transpose(Image.open(file))
    expected = v2.functional.center_crop(v2.functional.resize(whole, 96, Image.Resampling.LANCZOS), 96)
    assert 0 < np.abs(read_square(file, Framing(96)) - np.asarray(expected, float)).mean() < 1.5


@pytest.mark.parametrize("side", [48, 96])
def test_the_search_for_copies_shares_its_decoding(accelerator, tmp_path, monkeypatch, side):
    files = [
        write_photo(tmp_path / split / f"{index}.jpg", index) for index, split in enumerate(["train"] * 5 + ["val"])
    ]
    expected = np.stack([read_square(file, Framing(side)) for file in files[:5]])
    decoders = []
    get_decoder = Image._getdecoder
    monkeypatch.setattr(Image, "_getdecoder", lambda *words: decoders.append(words[1]) or get_decoder(*words))
    monkeypatch.setattr("imagecodecs.jpeg8_decode", lambda _: decoders.append("jpeg"))
    monkeypatch.setattr(decoding, "QUICK_SECONDS", np.inf)
    data = tk.load_splits(accelerator, tk.DataOptions(data=str(tmp_path)), side)
    assert np.array_equal(data.train.pixels, expected) and decoders.count("jpeg") == 6


def test_a_large_photo_is_known_at_any_size_of_decoding_and_under_other_tags(tmp_path):
    files = [write_photo(tmp_path / f"{seed}.jpg", seed) for seed in range(3)]
    (tmp_path / "tagged.jpg").write_bytes(files[0].read_bytes().replace(b"JFIF\0\1\1", b"JFIF\0\1\2", 1))
    files.append(tmp_path / "tagged.jpg")
    (small, _, copies), (large, _, others) = (
        look_at([files], f"{tmp_path}{side}", None, Framing(side)) for side in (32, 200)
    )
    assert copies.tolist() == others.tolist() == [0, 1, 2, 0] and np.array_equal(small[:, 0], large[:, 0])


def test_a_stopped_decoding_keeps_its_finished_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr(decoding, "QUICK_SECONDS", 0)
    monkeypatch.setattr(decoding, "MOST_WORKERS", 1)
    starts = []

    def work(rows):
        starts.append(rows.start)
        if starts == [0, 4, 8, 12]:
            raise KeyboardInterrupt
        return (np.array(rows),)

    with pytest.raises(KeyboardInterrupt):
        decoding.in_chunks(work, decoding.chunks_of(18), tmp_path / "chunks", "")
    (tmp_path / "chunks" / "8-12.npz").write_bytes(b"damaged")
    (rows,) = decoding.in_chunks(work, decoding.chunks_of(18), tmp_path / "chunks", "")
    assert rows.tolist() == list(range(18)) and starts[4:] == [0, 8, 12, 16]


@pytest.mark.parametrize("side", [16, 40])
def test_a_batchs_crops_are_torchvisions(side):
    images = torch.randint(256, (12, 3, 37, 37), dtype=torch.uint8)
    windows = random_windows(torch.rand(12, WINDOW_NOISE), 37, 0.2, flip=True)
    for image, ours, window in zip(images, resized_crops(images, windows, side), windows.int().tolist(), strict=True):
        expected = v2.functional.resized_crop(image.float(), *window[:4], [side, side])
        assert (ours - (expected.flip(2) if window[4] else expected)).abs().max() <= 0.501


def test_windows_are_drawn_as_torchvision_draws_them():
    crop = v2.RandomResizedCrop(64, scale=(0.5, 1))
    theirs = [crop.make_params([torch.empty(0, 64, 64)]) for _ in range(2000)]
    ours = random_windows(torch.rand(20_000, WINDOW_NOISE), 64, 0.5, flip=True)
    for column, name in enumerate(["top", "left", "height", "width"]):
        assert ks_2samp(ours[:, column], [each[name] for each in theirs]).pvalue > 0.01
    assert ours[:, 4].mean() == pytest.approx(0.5, abs=0.02)


@pytest.mark.parametrize("resample", [Image.Resampling.BILINEAR, Image.Resampling.BICUBIC, Image.Resampling.LANCZOS])
def test_the_quick_way_to_a_square_is_within_two_levels_of_pillows(tmp_path, resample):
    Image.fromarray(np.random.default_rng(0).integers(256, size=(150, 200, 3), dtype=np.uint8)).save(tmp_path / "a.jpg")
    expected = np.asarray(Image.open(tmp_path / "a.jpg").resize((128, 96), resample))[:, 16:112]
    assert np.abs(read_square(tmp_path / "a.jpg", Framing(96, resample=resample)) - expected.astype(int)).max() <= 2


COUNT_DECODINGS = """
import trainkit.data.images as images
def counted(*words, decode=images._deep_pixels):
    print("decoding", flush=True)
    return decode(*words)
images._deep_pixels = counted
images.check_depth.__code__ = (lambda *_: None).__code__
"""


@pytest.mark.long
def test_predicting_decodes_each_image_once_and_leaves_a_bad_one_out(tmp_path):
    launch("train_cifar.py", "--smoke", "--max-steps", 1, "--output-dir", tmp_path / "run")
    tree(tmp_path / "new", *(f"{at}.png" for at in range(9)))
    put(tmp_path / "new" / "4.png", "")
    flags = ["--init-from", tmp_path / "run", "--predict", tmp_path / "new", "--output-dir", tmp_path / "out"]
    said = launch("train_cifar.py", *flags, prelude=COUNT_DECODINGS)
    rows = (tmp_path / "out" / "predictions.csv").read_text().splitlines()[1:]
    assert [row.split(",")[0][-5] for row in rows] == list("01235678")
    assert said.count("decoding") == 9 + 1  # the bad one again, for its reason


@pytest.mark.long
def test_machines_share_the_search_for_copies(tmp_path):
    tree(tmp_path / "data", *(f"{'ab'[at % 2]}/{at}.png" for at in range(64)))
    flags = ["--smoke", "--data", tmp_path / "data", "--max-device-gib", 0, "--batch-size", 4, "--max-steps", 1]
    as_machines = f"""
os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1", XDG_CACHE_HOME="{tmp_path}/cache" + str(RANK))
import trainkit.data.copies as copies
def look(*words, look=copies._look):
    with open("{tmp_path}/read" + str(RANK), "a") as counts:
        print(len(words[-1]), file=counts)
    return look(*words)
copies._look = look
"""
    launch("template.py", *flags, "--output-dir", tmp_path / "two", processes=2, prelude=as_machines)
    assert [(tmp_path / f"read{rank}").read_text().split().count("4") for rank in (0, 1)] == [8, 8]
    launch("template.py", *flags, "--output-dir", tmp_path / "one")
    one, two = (read_index(tmp_path / name) for name in ("one", "two"))
    assert one.fingerprint == two.fingerprint and np.array_equal(one.marks, two.marks)
