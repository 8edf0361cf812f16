"""An object's views in one form, whatever its cameras were: square, aimed at its centre, and just holding its box."""

import math
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps
from torch import Tensor

from models.triplane.poses import inward_error
from models.triplane.stage import Stage, orbit_camera, project
from trainkit.data.images import as_item, can_read_heic, open_image
from trainkit.errors import UserError, blame
from trainkit.seeds import generator
from trainkit.tasks.triplane.camera_checks import INWARD
from trainkit.tasks.triplane.rays import BUSY_SHARE, find_stage
from trainkit.tasks.triplane.views import BAD_JSON, Frame, View

NEAR_BACKDROP = 24  # levels of 255, within which a pixel is taken for a plain background
SHADOW_SHARE = 0.1  # of a cut-out, from which a shadow would change its framing
CUT_OUT = "cut the object out, as with `rembg i`, and save it as a PNG with transparency"
# The key of a depth map in nerfstudio's frames and in instant-ngp's, and the key of its unit.
DEPTH_KEYS = {"depth_file_path": "depth_unit_scale_factor", "depth_path": "integer_depth_scale"}


def record_type(side: int) -> np.dtype:
    """Of one view. Its pixels are RGB over the backdrop, opacity, and whether they are known. No depth is 0."""
    fields = dict(pixels=(side, side, 5), backdrop=(3,), has_alpha=())
    bytes_ = [(name, "u1", shape) for name, shape in fields.items()]
    return np.dtype([*bytes_, ("depth", "f2", (side, side)), ("pose", "f4", (3, 4))])


def view_rays(poses: Tensor, pixels: Tensor, side: int) -> Tensor:
    """(..., 3, 4) poses of such views, and (...) numbers of their pixels -> (..., 3) unit directions."""
    across, down = ((2 * each + 1) / side - 1 for each in (pixels % side, pixels // side))
    targets = across[..., None] * poses[..., 0] + down[..., None] * poses[..., 1]
    return F.normalize(targets - poses[..., 3], dim=-1)


def _rim(image: np.ndarray) -> np.ndarray:
    return np.concatenate([image[0], image[-1], image[:, 0], image[:, -1]])


def cut_out(colours: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """(y, x, 3) uint8 -> the opacity in [0, 1], and the colour of the plain background, which may not be cluttered."""
    from scipy import ndimage  # slow to import

    backdrop = np.median(_rim(colours), 0)
    differences = np.abs(colours - backdrop).max(2)
    if (_rim(differences) > NEAR_BACKDROP).mean() > BUSY_SHARE:
        raise UserError(f"its background is not plain: {CUT_OUT}")
    limit = min(NEAR_BACKDROP, 6 + 2 * np.quantile(_rim(differences), 1 - BUSY_SHARE))  # as little as its noise allows
    opacity = (differences / limit - 1).clip(0, 1)
    # What the object encloses is a part of it, unless it is just the backdrop's colour, as a handle's hole is.
    enclosed = ndimage.binary_fill_holes(opacity == 1) & (differences > limit / 3)
    return np.maximum(opacity, enclosed).astype(np.float32), backdrop


def may_hold_a_shadow(colours: np.ndarray, alpha: np.ndarray, backdrop: np.ndarray) -> bool:
    """Whether much of a cut-out is the backdrop's own colour, darkened, and either stands beside the rest or fades."""
    from scipy import ndimage  # slow to import

    inner = ndimage.binary_erosion(alpha > 0, iterations=2)  # the outline's pixels are blends
    shares = colours / np.maximum(backdrop, 1)
    is_dimmed = inner & (np.ptp(shares, axis=2) < 0.08) & (shares.max(2) < 1) & (shares.min(2) > 0.3)
    regions, _ = ndimage.label(is_dimmed)
    at_outline = np.unique(regions[~ndimage.binary_erosion(inner)])  # a patch that the object encloses is no shadow
    is_dimmed &= np.isin(regions, at_outline)
    if is_dimmed.sum() <= SHADOW_SHARE * inner.sum():
        return False
    if is_dimmed.sum() < (1 - SHADOW_SHARE) * inner.sum():
        return True
    # It is all grey. An object has its full contrast just inside its outline, and a soft shadow does not.
    darkness = 1 - shares.mean(2)
    rim = inner & ~ndimage.binary_erosion(inner)
    nearby = ndimage.maximum_filter(darkness, 1 + max(alpha.shape) // 25)
    return bool((darkness[rim] < 0.5 * nearby[rim]).mean() > 2 * SHADOW_SHARE)


def own_alpha(file: Path | Image.Image, upright: bool) -> np.ndarray | None:
    """(y, x) in [0, 1], if anything in the image is transparent."""
    can_read_heic()
    with (
        blame(f"cannot read {file}"),
        nullcontext(file) if isinstance(file, Image.Image) else Image.open(file) as image,
    ):
        if not image.has_transparency_data:
            return None
        alpha = np.asarray((ImageOps.exif_transpose(image) if upright else image).convert("RGBA"))[..., 3]
    return alpha / np.float32(255) if alpha.min() < 128 else None


def _own_depth(frame: Frame) -> np.ndarray | None:
    """Along the camera's axis, in the poses' units."""
    for key, unit in DEPTH_KEYS.items():
        if name := frame.settings.get(key):
            with blame(f"cannot read the depth map {name}", OSError, *BAD_JSON):
                file = frame.source.parent / name
                values = np.load(file) if file.suffix == ".npy" else np.asarray(Image.open(file))
                scale = frame.settings.get(unit, 1e-3)
                return np.nan_to_num(values.reshape(values.shape[:2]).astype(np.float32) * scale, posinf=0)
    return None


def _layers(view: View) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """(y, x, 5) in [0, 255] as in a record, the backdrop if the view has no opacity of its own, and its depth."""
    colours = view.image.numpy()
    known = np.ones(colours.shape[:2], np.float32) if view.mask is None else view.mask.numpy().astype(np.float32)
    alpha = own_alpha(view.frame.file, upright=False) if view.frame else None
    backdrop = np.zeros(0)
    if alpha is not None:
        alpha = np.asarray(Image.fromarray(alpha).resize(colours.shape[1::-1], Image.Resampling.BOX))
    elif _rim(known).mean() < 0.5:  # a mask that hides most of the border outlines the object
        alpha, known = known, np.ones_like(known)
        colours = np.where(alpha[..., None] > 0, colours, 255)
    else:
        alpha, backdrop = cut_out(colours)
    return np.dstack([colours, 255 * alpha, 255 * known]), backdrop, _own_depth(view.frame) if view.frame else None


def as_records(views: list[View], side: int) -> np.ndarray:
    """In coordinates where the object's box is [-1, 1], and z is up."""
    if inward_error(torch.stack([view.pose for view in views])) > INWARD:
        raise UserError("its cameras do not look at one place")
    found = find_stage(views, [], [], None, "object")
    stage = Stage(found.centre, found.up, size=found.size * found.distance * found.view)
    records = np.zeros(len(views), record_type(side))
    for record, view in zip(records, views, strict=True):
        with blame(view.name, UserError):
            layers, backdrop, depth = _layers(view)
        pose = stage.pose_from_world(view.pose).float()
        forward = -F.normalize(pose[:, 3], dim=0)
        right = F.normalize(torch.linalg.cross(pose[:, 1], forward), dim=0)
        aimed = torch.stack([right, torch.linalg.cross(forward, right), forward, pose[:, 3]], 1)

        fineness = max(1, min(4, round(2 * view.lens.fx / pose[:, 3].norm().item() / side)))  # samples a pixel's side
        fine = side * fineness
        directions = view_rays(aimed, torch.arange(fine * fine), fine) @ pose[:, :3]
        places, in_view = project(view.lens, directions)
        grid = (2 * places / places.new_tensor(view.lens[:2]) - 1).view(1, fine, fine, 2)
        source = torch.from_numpy(layers).float().permute(2, 0, 1)[None]
        pixels = F.grid_sample(source, grid, padding_mode="border", align_corners=False)[0]
        record["has_alpha"] = not len(backdrop)
        record["backdrop"] = backdrop if len(backdrop) else 255
        outside = torch.tensor([*record["backdrop"].tolist(), 0, 0]).view(5, 1, 1)
        pixels = F.avg_pool2d(pixels.where(in_view.view(fine, fine), outside), fineness)
        record["pixels"] = pixels.round().permute(1, 2, 0).numpy()
        record["pose"] = aimed.numpy()
        if depth is not None:
            along_axis = F.grid_sample(torch.from_numpy(depth)[None, None], grid, "nearest", align_corners=False)[0, 0]
            along_ray = along_axis / directions[:, 2].view(fine, fine) * (2 / stage.size)
            record["depth"] = along_ray[fineness // 2 :: fineness, fineness // 2 :: fineness].numpy()
    return records


def sphere_records(number: int, side: int, views: int = 8) -> np.ndarray:
    """A built-in object: three shaded spheres of one colour."""
    draws = torch.rand(5, 3, generator=generator("spheres", number))
    centres = 0.7 * draws[:3] - 0.35
    radii = 0.2 + 0.2 * draws[3]
    records = np.zeros(views, record_type(side))
    for place, record in enumerate(records):
        pose, _ = orbit_camera(Stage(distance=4, elevation=0.5 * (place % 2)), place / views, side)
        directions = view_rays(pose, torch.arange(side * side), side)
        offsets = centres - pose[:, 3]
        closest = directions @ offsets.T
        depths, hit = (closest - (radii**2 - offsets.square().sum(1) + closest**2).sqrt()).nan_to_num(math.inf).min(1)
        heights = (pose[2, 3] + depths * directions[:, 2] - centres[hit, 2]) / radii[hit]
        solid = F.pad(draws[4] * (0.7 + 0.3 * heights[:, None]), (0, 2), value=1)
        pixels = solid.where(depths[:, None].isfinite(), torch.tensor([1, 1, 1, 0, 1]))
        record["pixels"] = (255 * pixels).round().view(side, side, 5).numpy()
        record["depth"] = depths.nan_to_num(posinf=0).view(side, side).numpy()
        record["pose"] = pose.numpy()
        record["backdrop"] = 255
        record["has_alpha"] = True
    return records


def outline(alpha: np.ndarray) -> tuple[float, float, int]:
    """The centre of what is opaque, across and down, and its longer side."""
    rows, columns = np.nonzero(alpha > 0.5)
    if not len(rows):
        return 0, 0, 0
    centre = (columns.min() + columns.max() + 1) / 2, (rows.min() + rows.max() + 1) / 2
    return *centre, 1 + int(max(np.ptp(rows), np.ptp(columns)))


def as_photo(colours: Tensor, alpha: Tensor, backdrop: Tensor) -> Tensor:
    """(y, x, 3) over the (3,) backdrop, and (y, x), all in [0, 1] -> the model's input, (4, y, x)."""
    on_white = (colours + (1 - alpha[..., None]) * (1 - backdrop)).clamp(0, 1)
    return torch.cat([on_white.where(alpha[..., None] > 0, 1), alpha[..., None]], 2).permute(2, 0, 1)


def framed_photo(file: Path | Image.Image, side: int, fill: float | None) -> Tensor:
    """The model's input. The object is centred and takes `fill` of the side. Without that the photo is only resized."""
    from scipy import ndimage  # slow to import

    colours = np.asarray(open_image(as_item(file)))
    alpha = own_alpha(file, upright=True)
    backdrop = np.full(3, 255)
    if alpha is None:
        with blame(file, UserError):
            alpha, backdrop = cut_out(colours)
        parts, _ = ndimage.label(alpha > 0)
        areas = np.bincount(parts.ravel(), alpha.ravel())
        alpha = alpha * (areas >= 0.02 * areas.max())[parts]  # a speck would widen the frame
        if may_hold_a_shadow(colours, alpha, backdrop):
            raise UserError(f"{file}: a part of it could be the object or its shadow: {CUT_OUT}")
    across, down, length = outline(alpha)
    if not length:
        raise UserError(f"{file}: nothing stands out from its background: {CUT_OUT}")
    height, width = alpha.shape
    across, down, span = (across, down, length / fill) if fill else (width / 2, height / 2, max(height, width))

    photo = as_photo(*(torch.tensor(each, dtype=torch.float32) for each in (colours / 255, alpha, backdrop / 255)))
    empty = torch.tensor([1.0, 1.0, 1.0, 0.0]).view(4, 1, 1)
    left, top, span = round(across - span / 2), round(down - span / 2), max(1, round(span))
    square = F.pad(photo - empty, (-left, left + span - width, -top, top + span - height)) + empty
    return F.interpolate(square[None], side, mode="bilinear", antialias=True)[0]
