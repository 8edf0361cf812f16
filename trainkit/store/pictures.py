"""The PNGs of a run. matplotlib is slow to import, so it is imported when one is drawn."""

import math
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from trainkit.errors import blame, rank
from trainkit.store.files import replacing

MAX_POINTS = 4000  # of a curve
LINE_HEIGHT = 12  # of a caption
NOT_PLOTTED = ("step", "epoch", "images_per_second", "episodes_per_second", "rays_per_second", "bytes_sent_per_step")


def new_figure(width: float, height: float) -> Any:
    from matplotlib.figure import Figure

    return Figure(figsize=(width, height), layout="constrained")


def short_label(name: str) -> str:
    """Short, and without the bytes of a file name that is not UTF-8."""
    return name.encode(errors="backslashreplace").decode()[:30]


def save_figure(figure: Any, path: Path) -> None:
    with replacing(path) as draft, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # a letter that the font lacks is drawn as a box
        figure.savefig(draft, dpi=110)


def _thinned(rows: Iterable[dict[str, Any]]) -> dict[str, list[tuple[int, float]]]:
    """Each metric's points. Whenever they grow too many, every other one is dropped."""
    points: dict[str, list[tuple[int, float]]] = defaultdict(list)
    seen: Counter[str] = Counter()
    strides: dict[str, int] = defaultdict(lambda: 1)
    for row in rows:
        for name, value in row.items():
            if name in NOT_PLOTTED or not isinstance(value, int | float):
                continue
            if seen[name] % strides[name] == 0:
                points[name].append((row["step"], value))
            seen[name] += 1
            if len(points[name]) > MAX_POINTS:
                points[name] = points[name][::2]
                strides[name] *= 2
    return points


def plot_curves(rows: Iterable[dict[str, Any]], path: Path) -> None:
    """One panel for each metric, shared with its evaluation twin. Names with a slash are left to the trackers."""
    curves = _thinned(rows)
    names = [name for name in curves if not name.endswith("_seconds")]
    panels: dict[str, list[str]] = {}
    for name in names:
        # The evaluation of `loss` is `val_loss`, that of VAR's `L_mean` is `vL_mean`, and of `acc/train`, `acc/test`.
        twins = (name.removeprefix("val_"), name.removeprefix("v"), name.replace("/test", "/train"))
        title = next((twin for twin in twins if twin != name and twin in names), name)
        if "/" not in title or title.endswith("/train"):
            panels.setdefault(title, []).append(name)
    columns = max(1, min(len(panels), 3))
    lines = max(1, math.ceil(len(panels) / columns))
    figure = new_figure(4 * columns, 3 * lines)
    for place, (title, members) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(lines, columns, place, xlabel="step")
        axes.set_title(title, parse_math=False)
        for name in members:
            points = curves[name]
            axes.plot(*zip(*points, strict=True), label=name, marker="." if len(points) < 40 else None)
        axes.grid(alpha=0.3)
        if len(members) > 1:
            axes.legend()
    save_figure(figure, path)


def plot_lines(lines: Mapping[str, Sequence[float]], xlabel: str, ylabel: str, path: Path) -> None:
    """Plot sequences against their positions 0, 1, 2 and so on. Only the main process draws.

    Args:
        lines: each sequence, by its name in the legend.
        xlabel: the title of the horizontal axis.
        ylabel: that of the vertical axis.
        path: the PNG to write.
    """
    if rank() != 0:
        return
    figure = new_figure(5.5, 3.5)
    axes = figure.add_subplot(xlabel=xlabel, ylabel=ylabel)
    for name, values in lines.items():
        axes.plot(values, label=name, marker=".")
    axes.xaxis.get_major_locator().set_params(integer=True)
    axes.grid(alpha=0.3)
    axes.legend()
    save_figure(figure, path)


def plot_contact_sheet(
    rows: Sequence[tuple[str, Sequence[Sequence[Any]]]], titles: list[str], each: int, path: Path
) -> None:
    """A row has a name, and under each title up to `each` images as (side, side, 3) uint8 arrays."""
    figure = new_figure(2 + 0.9 * each * len(titles), 0.5 + 0.9 * len(rows))
    for column, title in enumerate(titles):
        axes = figure.add_subplot(1, len(titles), column + 1, title=title, xticks=[], yticks=[], frame_on=False)
        for top, (_, groups) in enumerate(rows):
            for left, image in enumerate(groups[column]):
                axes.imshow(image, extent=(left, left + 0.96, top + 0.48, top - 0.48))
        axes.set(xlim=(0, each), ylim=(len(rows) - 0.5, -0.5), aspect="equal")
        if column == 0:
            axes.set_yticks(range(len(rows)), [short_label(name) for name, _ in rows], parse_math=False)
    save_figure(figure, path)


def plot_captioned(images: Tensor, captions: Sequence[Sequence[str]], path: Path, columns: int = 8) -> None:
    """Draw a grid of images, each under its caption. Only the main process draws.

    Args:
        images: (images, 3, height, width) uint8.
        captions: the lines of text of each image.
        path: the PNG to write.
        columns: images in a row.
    """
    if rank() != 0:
        return
    from matplotlib import get_data_path

    font = ImageFont.truetype(f"{get_data_path()}/fonts/ttf/DejaVuSans.ttf", 10)
    zoom = math.ceil(96 / images.shape[3])  # so that there is room for a name
    height, width = zoom * images.shape[2], zoom * images.shape[3]
    strip = 2 + LINE_HEIGHT * max(map(len, captions))  # the captions' height
    columns = min(columns, len(images))
    rows = math.ceil(len(images) / columns)
    sheet = Image.new("RGB", (columns * (width + 2), rows * (strip + height + 2)), "white")
    for place, (image, lines) in enumerate(zip(images.cpu(), captions, strict=True)):
        cell = Image.new("RGB", (width, strip + height), "white")
        for number, line in enumerate(lines):
            text = " ".join(short_label(line).split())
            ImageDraw.Draw(cell).text((0, 1 + LINE_HEIGHT * number), text, "black", font)
        picture = Image.fromarray(image.permute(1, 2, 0).numpy())
        cell.paste(picture.resize((width, height), Image.Resampling.NEAREST), (0, strip))
        row, column = divmod(place, columns)
        sheet.paste(cell, (column * (width + 2), row * (strip + height + 2)))
    with replacing(path) as draft:
        sheet.save(draft)


def save_grid(images: Tensor, path: Path, columns: int = 8) -> None:
    """Write a grid of images, with tiny ones enlarged. Only the main process draws.

    Args:
        images: (images, 3, height, width) uint8.
        path: the PNG to write.
        columns: images in a row.
    """
    if rank() != 0:
        return
    from torchvision.utils import make_grid  # slow to import

    grid = Image.fromarray(make_grid(images.cpu(), nrow=columns, padding=1, pad_value=255).permute(1, 2, 0).numpy())
    zoom = max(1, 64 // images.shape[-1])
    with replacing(path) as draft:
        grid.resize((grid.width * zoom, grid.height * zoom), Image.Resampling.NEAREST).save(draft)


def save_image(image: Tensor, path: Path) -> None:
    """Write one image. Only the main process writes.

    Args:
        image: (3, height, width) uint8.
        path: the PNG to write.
    """
    if rank() == 0:
        with blame(f"cannot write {path}", OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(image.permute(1, 2, 0).cpu().numpy()).save(path)
