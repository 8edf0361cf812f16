"""A folder of photos, or a video, as upright JPEG files that COLMAP and every other tool read alike."""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import ExifTags, Image

from models.triplane.cameras import Rig, orbit_cameras
from models.triplane.scene import trace_table
from trainkit.data.files import is_image, walk
from trainkit.data.images import GET_HEIF, HEIC, BadImage, can_read_heic, open_image
from trainkit.errors import UserError, blame, import_extra, say
from trainkit.store.files import checksum, digest
from trainkit.tasks.triplane.views import mask_in, read_mask

VIDEOS = (".mp4", ".mov", ".m4v", ".avi", ".mkv", ".webm", ".mts", ".3gp")
HDR = (16, 18)  # FFmpeg's numbers for the transfer functions PQ and HLG
MOST_PHOTOS = 2000
CAMERA_TAGS = (ExifTags.Base.Make, ExifTags.Base.Model)
LENS_TAGS = (ExifTags.Base.FocalLength, ExifTags.Base.FocalLengthIn35mmFilm)


class Photo(NamedTuple):
    name: str  # a relative path
    image: Image.Image  # upright
    tags: dict[int, Any]  # of the camera and its lens. Others, such as where it was taken, are not passed on
    mask: Path | None = None


def find_inputs(path: Path, output: Path) -> list[Path]:
    """The photos in and below a folder, with 2 before 10, but not its masks/ or earlier output; or one video."""
    if path.is_file() and not is_image(path):
        return [path]
    if not path.is_dir():
        raise UserError(f"--data {path} should be a folder of photos, or a video")
    if path.resolve() == output.resolve():
        raise UserError(f"the next launch would take the output for photos: give --output-dir {path / 'posed'}")
    files = sorted(walk(path), key=lambda file: re.sub(r"\d+", lambda number: number[0].zfill(20), str(file)))
    marks = [path / "masks", *(mark.parent for mark in path.glob("*/**/.*output*"))]
    files = [file for file in files if not any(map(file.is_relative_to, marks))]
    photos = list(filter(is_image, files))
    videos = [file for file in files if file.suffix.lower() in VIDEOS]
    if len(videos) == 1 and not photos:
        return videos
    if videos:
        say(f"warning: {len(videos)} videos in the folder are not used. To use one, give --data {videos[0]}")
    if not can_read_heic() and any(file.suffix.lower() in HEIC for file in photos):
        raise UserError(GET_HEIF)
    if len(photos) > MOST_PHOTOS:
        raise UserError(
            f"{path} holds {len(photos):,} photos, and the limit is {MOST_PHOTOS:,}: choose those of one scene"
        )
    return photos


def is_video(files: list[Path]) -> bool:
    return len(files) == 1 and not is_image(files[0])


def inputs_fingerprint(files: list[Path], data: str | None, masks: str | None) -> str:
    """Of the bytes of the photos and their masks."""
    folder = Path(masks or Path(data or "", "masks")).expanduser()
    with blame(f"--data {data}", OSError):
        return digest([checksum(file) for file in (*files, *(sorted(walk(folder)) if folder.is_dir() else ()))])


def read_photos(files: list[Path], root: Path, masks: Path | None) -> Iterator[Photo]:
    for file in files:
        name = file.relative_to(root).as_posix()
        try:
            image = open_image(file)
        except BadImage as error:
            say(f"warning: {name} is left out, as it cannot be read ({error.reason})")
            continue
        tags: dict[int, Any] = {}
        with suppress(Exception), Image.open(file) as opened:  # damaged EXIF does not spoil the image
            found = dict(opened.getexif()) | opened.getexif().get_ifd(ExifTags.IFD.Exif)
            tags = {tag: str(found[tag]) for tag in CAMERA_TAGS if tag in found}
            tags |= {tag: found[tag] for tag in LENS_TAGS if 0 < found.get(tag, 0) < math.inf}
        yield Photo(name, image, tags, mask_in(masks, name) if masks else None)


def read_video(file: Path, count: int) -> Iterator[Photo]:
    """The sharpest frame from the middle half of each of `count` equal stretches, so that no two are neighbours."""
    av = import_extra("av", "capture")
    faults = (av.FFmpegError, IndexError, OSError)
    with blame(f"--data {file} cannot be read as a video", *faults), file.open("rb") as stream:
        with av.open(stream) as container:
            total = sum(packet.size > 0 for packet in container.demux(video=0))
        stream.seek(0)
        stretch = max(1, total / count)
        best: dict[int, tuple[float, int, Any]] = {}
        with av.open(stream) as container:
            for number, frame in enumerate(container.decode(video=0)):
                part, offset = divmod(number + 0.5, stretch)
                if abs(offset - stretch / 2) > max(0.5, stretch / 4):
                    continue
                if best and part not in best:
                    yield _as_photo(*best.popitem()[1][1:])
                candidate = (_sharpness(frame), number, frame)
                best[int(part)] = max(candidate, best.get(int(part), candidate), key=lambda each: each[0])
        yield from (_as_photo(*chosen[1:]) for chosen in best.values())


def _sharpness(frame: Any) -> float:
    """The variance of its Laplacian."""
    from scipy.ndimage import laplace

    shrink = min(1, 960 / max(frame.width, frame.height))
    grey = frame.to_ndarray(width=round(shrink * frame.width), height=round(shrink * frame.height), format="gray")
    return float(laplace(grey.astype(np.float32)).var())


def _as_photo(number: int, frame: Any) -> Photo:
    """A phone stores a portrait video sideways, with the angle that turns it upright."""
    image = (_tone_mapped(frame) if frame.color_trc in HDR else frame).to_image()
    return Photo(f"frame_{number:06}.jpg", image.rotate(frame.rotation, expand=True), {})


def _tone_mapped(frame: Any) -> Any:
    """In sRGB, by FFmpeg. Its perceptual intent would leave the frames pale."""
    graph = import_extra("av.filter", "capture").Graph()
    source = graph.add_buffer(width=frame.width, height=frame.height, format=frame.format, time_base=frame.time_base)
    mapping = graph.add("scale", "out_transfer=iec61966-2-1:out_primaries=bt709:intent=relative_colorimetric")
    graph.link_nodes(source, mapping, graph.add("format", "rgb24"), graph.add("buffersink")).configure()
    graph.push(frame)
    return graph.pull()


def traced_photos(count: int, side: int) -> Iterator[Photo]:
    """Of the built-in scene."""
    around = 0.2 * torch.arange(count)
    cameras = orbit_cameras(Rig(radius=1, pivot=(0, -0.1, 0), focal=1.2), around, 0.6 + 0.1 * (7 * around).sin())
    for number, camera in enumerate(cameras):
        yield Photo(f"{number:03}.jpg", Image.fromarray(trace_table(camera, side).numpy()), {})


def write_photos(photos: Iterator[Photo], longest: int, folder: Path) -> tuple[dict[str, str], list[list[str]]]:
    """Writes images/, and masks/ if there are any. Returns each file's original name, and the files of each camera."""
    originals: dict[str, str] = {}
    cameras: dict[str, list[str]] = {}
    (folder / "images").mkdir()
    for photo in photos:
        # COLMAP's text files cannot hold a name with a space, and two folders may have photos of one name.
        name = f"frame_{len(originals) + 1:05}.jpg"
        originals[name] = photo.name
        cameras.setdefault(repr((photo.image.size, photo.tags)), []).append(name)
        exif = Image.Exif()
        exif.update({tag: value for tag, value in photo.tags.items() if tag in CAMERA_TAGS})
        exif[ExifTags.IFD.Exif] = {tag: value for tag, value in photo.tags.items() if tag in LENS_TAGS}
        photo.image.thumbnail((longest, longest), Image.Resampling.LANCZOS, reducing_gap=None)
        photo.image.save(folder / "images" / name, quality=95, subsampling=0, exif=exif, comment=b"", xmp=b"")
        if photo.mask:
            (folder / "masks").mkdir(exist_ok=True)
            Image.fromarray(read_mask(photo.mask, photo.image.size)).convert("L").save(folder / "masks" / f"{name}.png")
    if (folder / "masks").exists():  # COLMAP skips an image without a mask, and nerfstudio wants all or none
        for name in originals:
            if not (mask := folder / "masks" / f"{name}.png").exists():
                Image.new("L", open_image(folder / "images" / name).size, 255).save(mask)
    return originals, list(cameras.values())
