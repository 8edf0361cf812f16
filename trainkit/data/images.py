"""Decode one image, however it was saved, to 8-bit RGB at a given size."""

import io
import math
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache
from importlib.util import find_spec
from itertools import repeat
from pathlib import Path
from typing import BinaryIO, NamedTuple, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from trainkit.errors import UserError, blame, one_line
from trainkit.launch.environment import usable_cores

EXTENSIONS = frozenset(
    {".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pbm", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
)
HEIC = frozenset({".heic", ".heif"})
GET_HEIF = "HEIC photos need the extra `heic`, or `pip install pillow-heif`"
DECODING = 2  # joins the keys of cached pixels and features. Raise it when a file decodes to other pixels
FULL_RANGE = 2**16 - 1
LEAST_DRAFT = 64  # pixels a side, below which no JPEG is reduced while it is decoded
DARK = 2**14  # 16-bit images whose values stay below this use a quarter of their range at most
LEAST_TORCH_SIDE = 96  # below this, Pillow resizes as fast
# The filters that torch has for uint8, where it is several times as fast as Pillow and within 2 of 255 of it.
TORCH_FILTERS = {Image.Resampling.BILINEAR: "bilinear", Image.Resampling.BICUBIC: "bicubic"}
if torch.__version__ >= "2.13":
    TORCH_FILTERS[Image.Resampling.LANCZOS] = "lanczos"
if not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
    TORCH_FILTERS.clear()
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
Picture = Image.Image | np.ndarray  # RGB


class Items(Protocol):
    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> Item: ...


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


@contextmanager
def _opened(item: str | Path | Encoded) -> Iterator[BinaryIO]:
    """A file that cannot be decoded is a BadImage. One that is whole, and needs a flag, stops the job."""
    can_read_heic()
    name = item.name if isinstance(item, Encoded) else str(item)
    try:
        with io.BytesIO(item.content) if isinstance(item, Encoded) else open(item, "rb") as file:
            yield file
    except MemoryError:
        raise
    except UserError as error:
        raise UserError(f"the image {name} {error}") from None
    except Exception as error:  # each decoder has its own ways to fail
        reason = "it is in no known format" if isinstance(error, UnidentifiedImageError) else one_line(error)
        raise BadImage(f"cannot read the image {name} ({reason}): replace or remove it", name, reason) from error


def in_memory(item: Item) -> Item:
    """A file as its bytes, so that several uses of it read it once."""
    if isinstance(item, np.ndarray | Encoded):
        return item
    with _opened(item) as file:
        return Encoded(str(item), file.read())


def as_item(image: str | os.PathLike | Image.Image, white: int | None = None) -> Item:
    """A path, or a PIL image as its file would be read: upright, in 8 bits, and over white."""
    if isinstance(image, str | os.PathLike):
        return os.path.expanduser(image)
    if not isinstance(image, Image.Image):
        raise UserError(f"an image should be a path or a PIL image, and this is a {type(image).__name__}")
    image = _upright(image, None)
    if image.mode.startswith(("I", "F")):
        with blame("an image", UserError):
            image = _to_8_bits(np.atleast_3d(np.asarray(image)), white)
    return np.array(_to_rgb(image))


def _deep_pixels(file: BinaryIO, bands: str | None) -> tuple[np.ndarray, int] | None:
    """(height, width, channels) and the orientation of an image that Pillow would clip, cut to 8 bits or refuse."""
    head = file.read(26)
    file.seek(0)
    if head.startswith(b"\x89PNG") and head[24] == 16:
        import imagecodecs

        pixels = np.atleast_3d(imagecodecs.png_decode(file.read()))
        return (_chosen(pixels, bands) if pixels.shape[2] > 2 else pixels), 1
    if head.startswith((b"II*", b"II+", b"MM\0")):
        return _tiff_pixels(file, bands)
    if head.startswith(b"P") and (image := Image.open(file)).mode == "I":  # a PGM of 16 bits
        return np.atleast_3d(np.asarray(image)), 1
    return None


def _tiff_pixels(file: BinaryIO, bands: str | None) -> tuple[np.ndarray, int] | None:
    import tifffile

    with tifffile.TiffFile(file) as tiff:
        page, series = tiff.pages.first, tiff.series[0]
        has_bands = series.ndim == 3 and (series.kind == "shaped" or bool({"S", "C"} & set(series.axes)))
        source = series if has_bands else page
        axes = [place for place, name in enumerate(source.axes) if name in "SC"] or [int(np.argmin(source.shape))]
        count = source.shape[axes[0]] if source.ndim == 3 else 1
        is_usual = count == page.samplesperpixel <= (2 if page.photometric == 1 else 4)
        if page.photometric not in (1, 2) or (page.bitspersample <= 8 and is_usual and not bands):  # grey, RGB
            return None
        if source.size > 2 * count * (Image.MAX_IMAGE_PIXELS or source.size):
            raise ValueError("it has more pixels than the limit")
        pixels = np.moveaxis(source.asarray(), axes[0], -1) if count > 1 else np.atleast_3d(source.asarray())
        has_alpha = count in (2, 4) and any(page.extrasamples)
        pixels = _chosen(pixels, bands)
        if not has_alpha:
            pixels = pixels[..., : 3 if pixels.shape[2] > 2 else 1]
        return pixels, page.tags.valueof("Orientation", 1)


def _chosen(pixels: np.ndarray, bands: str | None) -> np.ndarray:
    count = pixels.shape[2]
    numbers = [int(band) for band in bands.split(",")] if bands else []
    if max(numbers, default=0) > count or (count > 4 and not bands):
        raise UserError(f"has {count} bands: choose the red, green and blue ones, counted from 1, as in --bands 3,2,1")
    return pixels[..., [number - 1 for number in numbers]] if bands else pixels


def open_image(item: Item, white: int | None = None, upright: bool = True, bands: str | None = None) -> Image.Image:
    """RGB, with anything transparent laid over white. `white` is the brightest value of an image of over 8 bits."""
    if isinstance(item, np.ndarray):
        return Image.fromarray(item).convert("RGB")
    with _opened(item) as file:
        deep = _deep_pixels(file, bands)
        image = _to_8_bits(deep[0], white) if deep else Image.open(file)
        image.load()
        if upright:
            image = _upright(image, deep and deep[1])
        return _to_rgb(image)


class Small(NamedTuple):
    image: Image.Image
    size: tuple[int, int]  # of the file's own pixels, before any rotation
    is_lossy: bool
    serves: float  # asking for any side up to this would give the same image
    content: bytes = b""  # of a large JPEG's file, if `large_side` was given


def open_small(item: Item, side: int, white: int | None = None, bands: str | None = None, large_side: int = 0) -> Small:
    """As `open_image`, but a JPEG is decoded at a half, a quarter or an eighth, if that leaves `side` pixels a side.

    With a `white` of 0, an image of over 8 bits is scaled by its own range. `large_side` replaces `side` for a JPEG
    that would be decoded at an eighth.
    """
    if isinstance(item, np.ndarray):
        return Small(open_image(item), (item.shape[1], item.shape[0]), False, math.inf)
    with _opened(item) as file:
        deep = _deep_pixels(file, bands)
        if deep and white == 0:
            white = max(255, white_for(deep[0].max()))
        image = _to_8_bits(deep[0], white) if deep else Image.open(file)
        size = image.size
        content = b""
        if large_side and image.format in ("JPEG", "MPO") and min(size) >= 8 * side:
            side = large_side
            file.seek(0)
            content = file.read()
        image.draft(None, (side, side))
        factor = round(size[0] / image.width)
        serves = min(size) // factor if factor > 1 else math.inf
        if deep:  # it was scaled by another white
            serves = 0
        is_lossy = image.format not in (None, "PNG", "BMP", "PPM", "TIFF")
        return Small(_to_rgb(_upright(image, deep and deep[1])), size, is_lossy, serves, content)


def _upright(image: Image.Image, orientation: int | None) -> Image.Image:
    """Not `exif_transpose`, which writes all the tags back and so fails on any odd one."""
    image.load()  # Pillow turns a TIFF here, and drops its tag
    turn = None
    with suppress(Exception):  # viewers too show an image with damaged EXIF as it is stored
        turn = TURNS.get(orientation or image.getexif().get(ExifTags.Base.Orientation, 1))
    return image if turn is None else image.transpose(turn)


def _to_8_bits(pixels: np.ndarray, white: int | None) -> Image.Image:
    if pixels.dtype.kind == "f" and not white:
        raise UserError(f"has floating-point pixels: give white, as in --white-level {white_for(np.nanmax(pixels))}")
    scaled = np.nan_to_num(pixels / (255 if pixels.itemsize == 1 else white or FULL_RANGE) * 255)
    if pixels.shape[2] in (2, 4) and pixels.dtype == np.uint16:  # opacity always has the full range
        scaled[..., -1] = pixels[..., -1] / 257
    scaled = np.rint(scaled).clip(0, 255).astype(np.uint8)
    return Image.fromarray(scaled[..., 0] if pixels.shape[2] == 1 else scaled)


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def white_for(brightest: float) -> int:
    return 2 ** max(1, int(np.nan_to_num(np.ceil(brightest))).bit_length()) - 1


def check_depth(sample: list[Item], white: int | None, bands: str | None) -> None:
    """Stop at images that need --bands or --white-level. A few bright pixels or images do not hide a dark dataset."""
    peaks = []
    for item in sample:
        if not isinstance(item, np.ndarray):
            with suppress(BadImage), _opened(item) as file:
                if (deep := _deep_pixels(file, bands)) and deep[0].itemsize > 1:
                    _to_8_bits(deep[0], white)
                    peaks.append(np.percentile(deep[0][..., : 3 if deep[0].shape[2] > 2 else 1], 99.9))
    if peaks and not white and not DARK <= (peak := np.percentile(peaks, 90)) <= FULL_RANGE:
        raise UserError(
            f"the images have more than 8 bits, and their bright values are about {peak:,.0f} where white is 65,535, "
            f"so they would come out {'nearly black' if peak < DARK else 'white'}: add --white-level {white_for(peak)}"
        )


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
    bands: str | None = None  # as --bands gives them

    @property
    def draft_side(self) -> int:
        """Twice what is wanted. The pixels then differ from those of a full decoding by about 0.6 of 255."""
        return max(LEAST_DRAFT, 2 * round(self.zoom * self.side), 2 * self.centring.padded if self.centring else 0)

    @property
    def key(self) -> tuple[object, ...]:
        """For a cache's name. The later fields count only if they are set, so that a new one renames no cache."""
        if self.centring or self.bands:
            return self[: 8 if self.bands else 7]
        return self[:4] if self[4:6] == (None, False) else self[:6]


def read_square(item: Item, framing: Framing, across: float = 0.5, down: float = 0.5) -> np.ndarray:
    """(side, side, 3) uint8. `across` and `down`, in [0, 1), place the square; by default it is centred."""
    item = in_memory(item)
    if isinstance(item, Encoded) and (pixels := _plain_jpeg(item, framing.draft_side)) is not None:
        return _square(pixels, [pixels.shape[1], pixels.shape[0]], framing, across, down)
    return square_of(open_small(item, framing.draft_side, framing.white, framing.bands), framing, across, down)


def _plain_jpeg(item: Encoded, draft_side: int) -> np.ndarray | None:
    """Pillow's pixels without its two copies, for a whole and upright RGB JPEG that is too small to be drafted."""
    if not (item.content.startswith(b"\xff\xd8") and item.content.endswith(b"\xff\xd9")):
        return None
    from imagecodecs import jpeg8_decode

    with suppress(Exception):  # Pillow then says what is wrong
        image = Image.open(io.BytesIO(item.content))
        is_upright = image.getexif().get(ExifTags.Base.Orientation, 1) not in TURNS
        if image.mode == "RGB" and is_upright and min(image.size) < 2 * draft_side:
            return jpeg8_decode(item.content)
    return None


def square_of(small: Small, framing: Framing, across: float = 0.5, down: float = 0.5) -> np.ndarray:
    size = sorted(small.size, reverse=small.image.width > small.image.height)  # a draft's own is rounded up
    return _square(small.image, size, framing, across, down)


def _square(image: Picture, size: list[int], framing: Framing, across: float, down: float) -> np.ndarray:
    side = framing.side
    centring = framing.centring
    if framing.stretch:
        return _resized(image, side, side, framing.resample)
    if framing.pad:
        return np.asarray(ImageOps.pad(_as_image(image), (side, side), framing.resample, "white"))
    if centring and centring.padded:
        return np.asarray(_padded(_as_image(image), size, centring, framing.resample))
    short = round(framing.zoom * side)
    width, height = (length * short // min(size) for length in size)
    left = int(across * (width - side + 1))
    top = int(down * (height - side + 1))
    if centring:  # the network cuts its own centre from this square
        left, top = (centring.margin(length) - centring.margin(side) for length in (width, height))
    return _resized(image, width, height, framing.resample)[top : top + side, left : left + side]


def _as_image(image: Picture) -> Image.Image:
    return Image.fromarray(image) if isinstance(image, np.ndarray) else image


def _resized(image: Picture, width: int, height: int, resample: Image.Resampling) -> np.ndarray:
    if min(width, height) < LEAST_TORCH_SIDE or resample not in TORCH_FILTERS:
        return np.asarray(_as_image(image).resize((width, height), resample))
    pixels = torch.from_numpy(image if isinstance(image, np.ndarray) else np.array(image))
    resized = F.interpolate(
        pixels[None].permute(0, 3, 1, 2), (height, width), mode=TORCH_FILTERS[resample], antialias=True
    )
    return resized[0].permute(1, 2, 0).numpy()


def _padded(image: Image.Image, size: list[int], centring: Centring, resample: Image.Resampling) -> Image.Image:
    if centring.by_longer:
        width, height = (max(1, round(length * centring.padded / max(size))) for length in size)
    else:
        width, height = (length * centring.padded // min(size) for length in size)
    square = Image.new("RGB", (centring.side, centring.side), centring.fill)
    square.paste(image.resize((width, height), resample), (-centring.margin(width), -centring.margin(height)))
    return square


def read_squares(images: Sequence[Item], framing: Framing) -> torch.Tensor:
    """(images, 3, side, side) uint8, cut from the centre, in threads."""
    with ThreadPoolExecutor(usable_cores()) as pool:
        squares = list(pool.map(read_square, images, repeat(framing)))
    return torch.from_numpy(np.stack(squares)).permute(0, 3, 1, 2)
