"""A mesh as views with opacity and depth, by casting rays on a CPU, and as a folder in nerfstudio's layout."""

import json
import math
import zlib
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from models.triplane.poses import flipped
from models.triplane.stage import Stage, orbit_camera
from trainkit.errors import require_extra
from trainkit.launch.environment import local_processes, usable_cores
from trainkit.store.files import write_json
from trainkit.tasks.triplane.object_views import view_rays
from trainkit.tasks.triplane.solids import Solid, part_colours

DISTANCE = 4.0  # of the cameras, whose views just hold [-1, 1] at the origin
ELEVATIONS = (-20, 50)  # degrees
FINENESS = 2  # rays along a pixel's side
LIGHT = (0.28, -0.53, 0.8)  # towards it, so that every face of a box has its own shade
DEPTH_UNIT = 1e-4
MOST_LAYERS = 256  # of transparent surfaces behind one another
GAP = 1e-4  # by which a ray goes on beyond a surface, so that it passes a face's twin on the back too


def rendering_workers() -> int:
    """For each process. It stops the job if rays cannot be cast here."""
    require_extra("embreex", "capture")
    cores = usable_cores(local_processes())
    return cores if cores > 1 else 0


def camera_poses(count: int) -> torch.Tensor:
    """(count, 3, 4) on a rising spiral, a golden angle apart. Every object has the same."""
    elevations = np.radians(np.linspace(*ELEVATIONS, count))
    stages = [Stage(distance=DISTANCE, elevation=each, azimuth=-math.pi / 2) for each in elevations.tolist()]
    return torch.stack([orbit_camera(stage, place * (3 - 5**0.5) / 2, 1)[0] for place, stage in enumerate(stages)])


def cast_view(solid: Solid, pose: torch.Tensor, side: int) -> tuple[np.ndarray, np.ndarray]:
    """(side, side, 4) uint8, and the depth along the camera's axis. A point has the same colour in every view."""
    mesh = solid.mesh
    fine = FINENESS * side
    origin = pose[:, 3].double().numpy()
    axes = pose[:, :3].double().numpy()
    local = (mesh.vertices.view(np.ndarray) - origin) @ axes
    places = (DISTANCE * local[:, :2] / local[:, 2:] + 1) * fine / 2
    left, top = places.min(0).astype(int)
    right, bottom = places.max(0).astype(int) + 1
    pixels = np.arange(fine * fine).reshape(fine, fine)[top:bottom, left:right].ravel()  # the others miss it
    directions = view_rays(pose.double(), torch.from_numpy(pixels), fine).numpy()

    # Each ray adds up the surfaces that it meets, from the front, until nothing more shows through.
    samples = np.zeros((fine * fine, 5))  # colour, depth and opacity, each times the share that it shows
    starts = np.zeros(len(pixels))
    for _ in range(MOST_LAYERS):
        faces = mesh.ray.intersects_first(origin + starts[:, None] * directions, directions)
        pixels, directions, starts, faces = (each[faces >= 0] for each in (pixels, directions, starts, faces))
        colours, distances = _shade(solid, faces, origin, directions)
        shown = colours[:, 3] * (1 - samples[pixels, 4])
        depths = distances * (directions @ axes[:, 2])
        samples[pixels] += shown[:, None] * np.column_stack([colours[:, :3], depths, np.ones(len(faces))])
        goes_on = samples[pixels, 4] < 0.999
        if not goes_on.any():
            break
        starts = np.maximum(starts, distances) + GAP
        pixels, directions, starts = pixels[goes_on], directions[goes_on], starts[goes_on]

    sums = samples.reshape(side, FINENESS, side, FINENESS, 5).sum((1, 3))
    means = sums[..., :4] / sums[..., 4:].clip(min=1e-6)
    rgba = np.dstack([means[..., :3], sums[..., 4] / FINENESS**2])
    return (255 * rgba).round().clip(0, 255).astype(np.uint8), means[..., 3]


def _shade(
    solid: Solid, faces: np.ndarray, origin: np.ndarray, directions: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Where each ray meets its face: the (n, 4) lit colour and opacity, and the distance."""
    from trimesh.triangles import points_to_barycentric

    triangles = solid.mesh.triangles[faces]
    normals = solid.mesh.face_normals[faces]
    slopes = (normals * directions).sum(1)
    distances = (normals * (triangles[:, 0] - origin)).sum(1) / np.where(slopes == 0, 1, slopes)
    with np.errstate(all="ignore"):  # a face may have no area
        weights = np.nan_to_num(points_to_barycentric(triangles, origin + distances[:, None] * directions))
    colours = np.zeros((len(faces), 4))
    first = 0
    for part in solid.parts:
        end = first + len(part.mesh.faces)
        if (own := (first <= faces) & (faces < end)).any():
            colours[own] = part_colours(part, faces[own] - first, weights[own], solid)
        first = end
    light = 0.7 - 0.3 * np.sign(slopes) * (normals @ LIGHT)  # on whichever side of a face is seen
    colours[:, :3] *= light[:, None]
    return colours, distances


def is_rendered(file: Path, folder: Path) -> bool:
    """Whether `folder` is whole, and the mesh, its materials and its textures have the bytes that it was made from."""
    with suppress(OSError, ValueError, KeyError):
        top = json.loads((folder / "transforms.json").read_bytes())
        checksums = top["source_files"]
        is_whole = all(
            (folder / frame[key]).exists() for frame in top["frames"] for key in ("file_path", "depth_file_path")
        )
        are_same = all(zlib.crc32((file.parent / name).read_bytes()) == value for name, value in checksums.items())
        return is_whole and are_same and file.name in checksums
    return False


def write_views(solid: Solid, count: int, side: int, folder: Path, source: str) -> None:
    """transforms.json comes last, with the name of the `source`, and marks the folder as whole."""
    (folder / "transforms.json").unlink(missing_ok=True)
    for name in ("images", "depth"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    frames = []
    for place, pose in enumerate(camera_poses(count)):
        rgba, depth = cast_view(solid, pose, side)
        names = {"file_path": f"images/{place:03}.png", "depth_file_path": f"depth/{place:03}.png"}
        Image.fromarray(rgba).save(folder / names["file_path"])
        Image.fromarray((depth / DEPTH_UNIT).round().astype(np.uint16)).save(folder / names["depth_file_path"])
        frames.append(names | {"transform_matrix": [*flipped(pose).tolist(), [0, 0, 0, 1]]})
    focal = DISTANCE * side / 2
    lens = dict(w=side, h=side, fl_x=focal, fl_y=focal, cx=side / 2, cy=side / 2)
    origin = {"source": source, "source_files": solid.files, "shape": solid.shape}
    top = {"camera_angle_x": 2 * math.atan(1 / DISTANCE), "depth_unit_scale_factor": DEPTH_UNIT}
    write_json(folder / "transforms.json", origin | top | lens | {"frames": frames})
