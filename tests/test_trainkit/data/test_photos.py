"""Large photos are decoded at a reduced size, once, and a stopped launch keeps its work."""

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image, ImageOps
from torchvision.transforms import v2

import trainkit as tk
from trainkit.data import decoding
from trainkit.data.copies import look_at
from trainkit.data.images import Framing, read_square
from trainkit.tasks.classification import random_window, resized_crops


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
    sizes = []
    convert = Image.Image.convert
    monkeypatch.setattr(
        Image.Image, "convert", lambda image, *more: sizes.append(image.format) or convert(image, *more)
    )
    monkeypatch.setattr(decoding, "QUICK_SECONDS", np.inf)
    data = tk.load_splits(accelerator, tk.DataOptions(data=str(tmp_path)), side)
    assert np.array_equal(data.train.pixels, expected) and sizes.count("JPEG") == 6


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
def test_a_batchs_crops_are_torchvisions_with_the_same_random_numbers(side):
    images = torch.randint(256, (12, 3, 37, 37), dtype=torch.uint8)
    change = v2.Compose([v2.RandomResizedCrop(side, scale=(0.2, 1)), v2.RandomHorizontalFlip()])
    torch.manual_seed(1)
    expected = torch.stack([change(image.float()) for image in images])
    torch.manual_seed(1)
    ours = resized_crops(images, [random_window(37, 0.2, flip=True) for _ in images], side)
    assert (ours - expected).abs().max() <= 0.501
