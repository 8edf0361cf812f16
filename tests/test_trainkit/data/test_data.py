import io
import struct
import unicodedata

import imagecodecs
import numpy as np
import pytest
import tifffile
import torch
from layouts import labelled, read
from PIL import Image

from trainkit import DataOptions, UserError, load_splits
from trainkit.data.images import Encoded, Framing, can_read_heic, open_image, read_square
from trainkit.run.batches import global_batch
from trainkit.tasks.classification import channel_statistics

COLOUR = (200, 100, 50)


def make(root, *names, shade=None):
    for index, name in enumerate(names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (9, 7), (shade or index,) * 3).save(root / name, "PNG")
    return str(root)


def through_file(image, kind, side=4, **settings):
    image.save(stream := io.BytesIO(), kind, **settings)
    return read_square(Encoded("test", stream.getvalue()), Framing(side))


@pytest.mark.parametrize(
    ("image", "kind", "expected"),
    [
        (Image.new("RGB", (31, 9), COLOUR), "BMP", COLOUR),
        (Image.new("L", (5, 20), 77), "PNG", (77,) * 3),
        (Image.new("1", (8, 8), 1), "PNG", (255,) * 3),
        (Image.new("RGBA", (8, 8), (*COLOUR, 255)), "PNG", COLOUR),
        (Image.new("RGBA", (8, 8), (0, 0, 0, 0)), "PNG", (255,) * 3),
        (Image.new("LA", (8, 8), (0, 128)), "PNG", (127,) * 3),
        (Image.new("RGB", (8, 8), COLOUR).quantize(), "GIF", COLOUR),
        (Image.new("CMYK", (8, 8), (55, 155, 205, 0)), "JPEG", COLOUR),
        (Image.fromarray(np.full((8, 8), 100 * 257, np.uint16)), "PNG", (100,) * 3),
        (Image.fromarray(np.full((8, 8), 100 * 257, ">u2")), "TIFF", (100,) * 3),
    ],
)
def test_every_pixel_format_gives_the_colour_it_shows(image, kind, expected):
    np.testing.assert_allclose(through_file(image, kind), np.broadcast_to(expected, (4, 4, 3)), atol=2)


def test_exif_rotation_is_undone():
    upright = np.random.default_rng(0).integers(256, size=(4, 4, 3), dtype=np.uint8)
    exif = Image.Exif()
    exif[0x0112] = 6  # to show it, turn it clockwise
    assert (through_file(Image.fromarray(np.rot90(upright)), "PNG", exif=exif) == upright).all()


def test_a_wide_image_is_cropped_in_the_centre_not_squeezed():
    pixels = np.zeros((4, 12, 3), np.uint8)
    pixels[:, 4:8] = 255
    assert (through_file(Image.fromarray(pixels), "PNG") == 255).all()


def test_untidy_folders_load_and_no_name_moves_an_image_to_another_split(tmp_path):
    decomposed = unicodedata.normalize("NFD", "café noir")
    training = ["Train/café noir/a b.JPG", "Train/test/test_1.png", "Train/test/val/x.png", "Train/train/1.Png"]
    hidden = ["Train/.ipynb_checkpoints/1.png", "Train/test/._test_1.png", "__MACOSX/Train/a/1.png"]
    source = read(make(tmp_path, *training, f"VAL/{decomposed}/train_1.png", "VAL/train/2.png", *hidden))
    assert source.index.classes == ("café noir", "test", "train")
    assert list(source.splits[0]) == [str(tmp_path / name) for name in training]
    assert source.index.labels.tolist() == [0, 1, 1, 2, 0, 2]


def test_a_class_called_train_is_a_class(tmp_path):
    source = read(make(tmp_path, "bus/1.png", "test/1.png", "train/1.png"))
    assert labelled(source) == [{0: "bus", 1: "test", 2: "train"}]


def test_flat_splits_are_unlabelled(tmp_path):
    source = read(make(tmp_path, "train/1.png", "train/2.png", "test/1.png"))
    assert labelled(source) == [{0: None, 1: None}, {2: None}]


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (["train/a/1.png", "val/b/1.png"], "val has the class 'b'"),
        (["test/a/1.png"], "no train folder"),
        (["train/a/1.png", "bus/1.png"], "a split or a class"),
        (["/".join("a" * 18) + "/1.png"], "nested more than 16"),
    ],
)
def test_an_unclear_layout_is_named(tmp_path, names, cause):
    with pytest.raises(UserError, match=cause):
        read(make(tmp_path, *names))


def test_an_empty_class_is_named(tmp_path):
    (tmp_path / "empty one").mkdir()
    with pytest.raises(UserError, match="empty one holds no images"):
        read(make(tmp_path, "a/1.png", "b/1.png"))


def test_the_held_out_split_is_stratified_and_the_same_for_every_seed(accelerator, tmp_path, capsys):
    folder = make(tmp_path, *(f"{name}/{i}.png" for name, n in dict(a=50, b=20, c=3, d=1).items() for i in range(n)))
    one, other = (load_splits(accelerator, DataOptions(data=folder, seed=seed), 4) for seed in (1, 2))
    counts = one.val.labels.bincount(minlength=4).tolist()
    assert 2 <= counts[0] <= 12 and min(counts[:3]) >= 1 and counts[2] < 3 and counts[3] == 0
    assert sorted([*one.train.rows, *one.val.rows]) == list(range(74))
    assert torch.equal(one.val.pixels, other.val.pixels)
    assert f"{sum(counts)} images are held out" in capsys.readouterr().out


def test_the_decoded_cache_is_used_until_a_file_changes(accelerator, tmp_path, monkeypatch):
    options = DataOptions(data=make(tmp_path, "train/a/1.png", shade=10))
    make(tmp_path, "val/a/1.png", shade=30)
    load_splits(accelerator, options, 4)
    with monkeypatch.context() as patch:
        patch.setattr("trainkit.data.decoding.read_square", None)
        assert load_splits(accelerator, options, 4).train.pixels.unique().tolist() == [10]
    make(tmp_path, "train/a/1.png", shade=20)
    assert load_splits(accelerator, options, 4).train.pixels.unique().tolist() == [20]


def test_channel_statistics_are_those_of_the_pixels(accelerator):
    images = load_splits(accelerator, DataOptions(data="digits"), 8).train
    pixels = images.pixels.numpy() / 255
    np.testing.assert_allclose(channel_statistics(images), (pixels.mean((0, 1, 2)), pixels.std((0, 1, 2))), atol=1e-4)


def test_an_epoch_repeats_no_example_and_every_seed_and_epoch_has_its_own_order():
    def epoch(seed, number):
        return tuple(torch.cat([global_batch(seed, 10 * number + step, 103, 10)[0] for step in range(1, 11)]).tolist())

    orders = {epoch(seed, number) for seed in (0, 1) for number in (0, 1)}
    assert len(orders) == 4
    assert all(len(set(order)) == 100 for order in orders)


def test_heic_is_read_or_its_package_is_named(tmp_path, monkeypatch):
    assert can_read_heic()
    Image.new("RGB", (16, 16), (200, 200, 200)).save(tmp_path / "IMG_1.HEIC", "HEIF")
    assert next(iter(labelled(read(tmp_path))[0])) == pytest.approx(200, abs=2)
    monkeypatch.setattr("trainkit.data.sources.can_read_heic", lambda: False)
    with pytest.raises(UserError, match="pip install pillow-heif"):
        read(tmp_path)


def test_exif_that_cannot_be_read_or_written_back_costs_no_image():
    turned = struct.pack("<HHII", 274, 3, 1, 6)
    resolution_as_text = struct.pack("<HHI4s", 282, 2, 3, b"72")
    odd = b"II*\0" + struct.pack("<IH", 8, 2) + turned + resolution_as_text + bytes(4)
    for exif, size in [(odd, (4, 8)), (b"junk", (8, 4))]:
        Image.new("RGB", (8, 4)).save(stream := io.BytesIO(), "JPEG", dpi=(72, 72), exif=b"Exif\0\0" + exif)
        assert open_image(Encoded("photo", stream.getvalue())).size == size


BANDS = np.arange(1, 14, dtype=np.uint16) * 257 * np.ones((8, 8, 1), np.uint16)
DEEP_WRITERS = {
    "interleaved": lambda path, x: tifffile.imwrite(path, x, photometric="minisblack", planarconfig="contig"),
    "planar": lambda path, x: tifffile.imwrite(
        path, x.transpose(2, 0, 1), photometric="minisblack", planarconfig="separate", compression="lzw"
    ),
    "pages": lambda path, x: tifffile.imwrite(path, np.tile(x, (2, 2, 1)).transpose(2, 0, 1), photometric="minisblack"),
    "floats": lambda path, x: tifffile.imwrite(path, x.astype("f4"), photometric="minisblack", planarconfig="contig"),
}


@pytest.mark.parametrize("form", DEEP_WRITERS)
def test_three_of_many_bands_are_chosen(accelerator, tmp_path, form):
    for index in range(4):
        DEEP_WRITERS[form](tmp_path / f"{index}.tif", np.tile(BANDS, (1, 1 + index, 1)))
    with pytest.raises(UserError, match=r"has 13 bands.*--bands"):
        load_splits(accelerator, DataOptions(data=str(tmp_path)), 4)
    data = load_splits(accelerator, DataOptions(data=str(tmp_path), bands="4,3,13", white_level=17 * 257), 4)
    assert data.train.pixels[0, 0, 0].tolist() == [4 * 15, 3 * 15, 13 * 15]


@pytest.mark.parametrize("name", ["grey.tif", "grey.png", "grey.pgm", "colour.tif", "colour.png"])
def test_dark_16_bit_images_stop_with_a_white_level_that_reads_their_full_depth(accelerator, tmp_path, name):
    pixels = np.full((40, 40, 3), (2730, 200, 100), np.uint16)
    pixels[0, 0] = 65535  # a hot pixel
    for index in range(4):
        path = tmp_path / f"{index}.{name[-3:]}"
        pixels[1, index] = 0
        if name == "grey.pgm":
            path.write_bytes(b"P5 40 40 65535\n" + pixels[..., 0].astype(">u2").tobytes())
        elif "grey" in name:
            Image.fromarray(pixels[..., 0]).save(path)
        else:
            (tifffile if name == "colour.tif" else imagecodecs).imwrite(path, pixels)
    with pytest.raises(UserError, match="nearly black: add --white-level 4095"):
        load_splits(accelerator, DataOptions(data=str(tmp_path)), 4)
    data = load_splits(accelerator, DataOptions(data=str(tmp_path), white_level=4095), 4)
    assert data.train.pixels[0, -1, -1].tolist() == ([170, 12, 6] if "colour" in name else [170] * 3)
