"""Decode one image, however it was saved, to 8-bit RGB at a given size."""

import io
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps

from trainkit.errors import UserError, one_line

EXTENSIONS = frozenset(
    {".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pbm", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
)
HEIC = frozenset({".heic", ".heif"})
FULL_RANGE = 2**16 - 1
# What makes an image upright, by its EXIF orientation.
TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class Encoded(NamedTuple):
    """An image file's bytes, from inside a table or an archive."""

    name: str
    content: bytes


Item = str | Path | Encoded | np.ndarray  # a path, a file's bytes, or uint8 pixels


class BadImage(UserError):
    def __init__(self, message: str, name: str = "", reason: str = "") -> None:
        super().__init__(message)
        self.name = name
        self.reason = reason


@cache
def can_read_heic() -> bool:
    if find_spec("pillow_heif") is None:
        return False
    from pillow_heif import register_heif_opener

    register_heif_opener()
    return True


def _open(item: str | Path | Encoded) -> Image.Image:
    can_read_heic()
    return Image.open(io.BytesIO(item.content) if isinstance(item, Encoded) else item)


def open_image(item: Item, white: int | None = None, upright: bool = True) -> Image.Image:
    """RGB, with anything transparent laid over white. `white` is the brightest value of a 16-bit image."""
    if isinstance(item, np.ndarray):
        return Image.fromarray(item).convert("RGB")
    try:
        with _open(item) as opened:
            opened.load()
            return _to_rgb(_upright(opened) if upright else opened, white or FULL_RANGE)
    except MemoryError:
        raise
    except Exception as error:  # each of Pillow's decoders has its own ways to fail
        name = item.name if isinstance(item, Encoded) else str(item)
        reason = one_line(error)
        raise BadImage(f"cannot read the image {name} ({reason}): replace or remove it", name, reason) from error


def open_small(item: Item, side: int) -> tuple[Image.Image, tuple[int, ...], bool]:
    """As `open_image`, but a JPEG is decoded at little more than `side`. With its size, and whether it may be lossy."""
    if isinstance(item, np.ndarray):
        return open_image(item), item.shape[:2], False
    with suppress(Exception), _open(item) as opened:
        size = opened.size
        opened.draft(None, (side, side))
        brightest = int(np.asarray(opened).max()) if opened.mode.startswith("I") else 0
        white = 2 ** max(8, brightest.bit_length()) - 1
        return _to_rgb(_upright(opened), white), size, opened.format not in ("PNG", "BMP", "PPM", "TIFF")
    raise BadImage("cannot read the image")


def _upright(image: Image.Image) -> Image.Image:
    """Not `exif_transpose`, which writes all the tags back and so fails on any odd one."""
    turn = None
    with suppress(Exception):
        turn = TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return image if turn is None else image.transpose(turn)


def _to_rgb(image: Image.Image, white: int) -> Image.Image:
    if image.mode == "F":
        raise ValueError("floating-point pixels have no fixed range; save it with 8 or 16 bits")
    if image.mode.startswith("I"):
        # Pillow's own conversion clips 16-bit values at 255, which turns nearly everything white.
        scaled = np.asarray(image) / (white / 255)
        image = Image.fromarray(np.rint(scaled).clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def brightest_16_bit(item: Item) -> int | None:
    """The greatest value of a 16-bit grey image. Any other image is not decoded, and has none."""
    if not isinstance(item, np.ndarray):
        with suppress(Exception), _open(item) as opened:
            if opened.mode.startswith("I"):
                return int(np.asarray(opened).max())
    return None


class Centring(NamedTuple):
    """How a pretrained model's own processor comes to the square that the network sees."""

    side: int  # of that square
    to_even: bool = False  # whether half of an odd margin is rounded to even, as torchvision does, or down
    padded: int = 0  # if it pads: the length to which it first resizes the shorter side
    by_longer: bool = False  # or the longer
    fill: tuple[int, ...] = (0, 0, 0)

    def margin(self, length: int) -> int:
        if length < self.side:
            return -((self.side - length) // 2)
        return round((length - self.side) / 2) if self.to_even else (length - self.side) // 2


class Framing(NamedTuple):
    """Resize the shorter side to round(zoom * side), then cut out a square."""

    side: int
    zoom: float = 1.0
    resample: Image.Resampling = Image.Resampling.LANCZOS
    pad: bool = False  # instead fit the longer side, and centre the image on white
    white: int | None = None  # see `open_image`
    stretch: bool = False  # instead resize the whole image to the square
    centring: Centring | None = None

    @property
    def key(self) -> tuple[object, ...]:
        """For a cache's name. Format 1 has only the first four."""
        if self.centring:
            return self[:]
        return self[:4] if self[4:6] == (None, False) else self[:6]


def read_square(item: Item, framing: Framing, across: float = 0.5, down: float = 0.5) -> np.ndarray:
    """(side, side, 3) uint8. `across` and `down`, in [0, 1), place the square; by default it is centred."""
    image = open_image(item, framing.white)
    side = framing.side
    if framing.stretch:
        return np.asarray(image.resize((side, side), framing.resample))
    if framing.pad:
        return np.asarray(ImageOps.pad(image, (side, side), framing.resample, "white"))
    centring = framing.centring
    if centring and centring.padded:
        return np.asarray(_padded(image, centring, framing.resample))
    short = round(framing.zoom * side)
    width, height = (length * short // min(image.size) for length in image.size)
    left = int(across * (width - side + 1))
    top = int(down * (height - side + 1))
    if centring:  # the network cuts its own centre from this square
        left, top = (centring.margin(length) - centring.margin(side) for length in (width, height))
    resized = image.resize((width, height), framing.resample)
    return np.asarray(resized.crop((left, top, left + side, top + side)))


def _padded(image: Image.Image, centring: Centring, resample: Image.Resampling) -> Image.Image:
    if centring.by_longer:
        width, height = (max(1, round(length * centring.padded / max(image.size))) for length in image.size)
    else:
        width, height = (length * centring.padded // min(image.size) for length in image.size)
    square = Image.new("RGB", (centring.side, centring.side), centring.fill)
    square.paste(image.resize((width, height), resample), (-centring.margin(width), -centring.margin(height)))
    return square
