"""A mesh file as views with opacity and depth, by casting rays on a CPU, and as a folder in nerfstudio's layout."""

import math
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from models.triplane.poses import flipped
from models.triplane.stage import Stage, orbit_camera
from trainkit.data.files import walk
from trainkit.errors import UserError, blame, require_extra
from trainkit.launch.environment import local_processes, usable_cores
from trainkit.store.files import write_json
from trainkit.tasks.triplane.object_views import view_rays

UP_AXES = {".glb": "y", ".gltf": "y", ".obj": "y", ".ply": "z", ".stl": "z"}  # by the format's rule or custom
TO_Z_UP = {"x": [[0, 1, 0], [0, 0, 1], [1, 0, 0]], "y": [[1, 0, 0], [0, 0, -1], [0, 1, 0]], "z": np.eye(3)}
RADIUS = 0.9  # of the sphere that a mesh is scaled to fit, which leaves a view's border empty
DISTANCE = 4.0  # of the cameras, whose views just hold [-1, 1] at the origin
ELEVATIONS = (-20, 50)  # degrees
FINENESS = 2  # rays along a pixel's side
LIGHT = (0.28, -0.53, 0.8)  # towards it, so that every face of a box has its own shade
DEPTH_UNIT = 1e-4


class Solid(NamedTuple):
    mesh: Any  # all the parts' faces, centred and scaled, with z up
    parts: list[Any]
    is_linear: bool  # whether its colours, other than those of textures, are linear as glTF's are, and not sRGB
    paint: np.ndarray  # for parts with no colours. It is random, as a model that saw only grey would ignore a photo's


def rendering_workers() -> int:
    """For each process. It stops the job if rays cannot be cast here."""
    require_extra("embreex", "capture")
    cores = usable_cores(local_processes())
    return cores if cores > 1 else 0


def find_meshes(path: Path) -> tuple[Path, list[Path]]:
    """The folder that their names start from, and the files."""
    files = [file for file in (sorted(walk(path)) if path.is_dir() else [path]) if file.suffix.lower() in UP_AXES]
    if not (files and path.exists()):
        raise UserError(f"--data {path} holds no mesh: give a folder of {', '.join(UP_AXES)} files")
    return path if path.is_dir() else path.parent, files


def read_solid(file: Path, up: str | None = None) -> Solid:
    import trimesh  # slow to import

    with blame("it cannot be read", Exception):  # each format's reader has its own ways to fail
        parts = trimesh.load_scene(file, process=False).dump()
    parts = [part for part in parts if isinstance(part, trimesh.Trimesh) and len(part.faces)]
    if not parts:
        raise UserError("it has no faces")
    with blame("its faces are broken", IndexError):
        corners = np.concatenate([part.vertices[part.faces] for part in parts]).reshape(-1, 3)
    if not np.isfinite(corners).all() or not np.ptp(corners, axis=0).any():
        raise UserError("its vertices are not finite, or are all in one place")
    corners = corners @ np.array(TO_Z_UP[up or UP_AXES[file.suffix.lower()]]).T
    corners -= (corners.min(0) + corners.max(0)) / 2
    corners *= RADIUS / np.linalg.norm(corners, axis=1).max()
    mesh = trimesh.Trimesh(corners, np.arange(len(corners)).reshape(-1, 3), process=False)
    paint = np.random.default_rng(zlib.crc32(file.read_bytes())).uniform(0.1, 0.9, 3)
    return Solid(mesh, parts, file.suffix.lower() in (".glb", ".gltf"), paint)


def _part_colours(part: Any, faces: np.ndarray, weights: np.ndarray, solid: Solid) -> np.ndarray:
    """(n, 3) in sRGB, at the barycentric `weights` of its faces."""
    from trimesh.visual.color import linear_to_srgb, to_float, uv_to_interpolated_color

    def blended(values: np.ndarray) -> np.ndarray:
        return (weights[..., None] * np.asarray(values)[part.faces[faces]]).sum(1)

    visual = part.visual
    if visual.kind is None:
        return np.tile(solid.paint, (len(faces), 1))
    texture = None
    if visual.kind == "face":
        colours = visual.face_colors[faces] / 255
    elif visual.kind == "vertex":
        colours = blended(visual.vertex_colors / 255)
    else:
        material = visual.material
        texture = getattr(material, "baseColorTexture", None) or getattr(material, "image", None)
        texture = None if visual.uv is None else texture
        factor = getattr(material, "baseColorFactor", None) if solid.is_linear or texture else material.main_color
        colours = np.ones((len(faces), 3)) * (1 if factor is None else np.asarray(factor)[:3] / 255)
        if "color" in visual.vertex_attributes:
            colours *= blended(to_float(visual.vertex_attributes["color"]))[:, :3]
        elif factor is None and texture is None:
            return solid.paint * colours
    colours = linear_to_srgb(colours[:, :3].clip(0, 1)) if solid.is_linear else colours[:, :3]
    if texture is None:
        return colours
    return colours * uv_to_interpolated_color(blended(visual.uv) % 1, texture)[:, :3] / 255


def camera_poses(count: int) -> torch.Tensor:
    """(count, 3, 4) on a rising spiral, a golden angle apart. Every object has the same."""
    elevations = np.radians(np.linspace(*ELEVATIONS, count))
    stages = [Stage(distance=DISTANCE, elevation=each, azimuth=-math.pi / 2) for each in elevations.tolist()]
    return torch.stack([orbit_camera(stage, place * (3 - 5**0.5) / 2, 1)[0] for place, stage in enumerate(stages)])


def cast_view(solid: Solid, pose: torch.Tensor, side: int) -> tuple[np.ndarray, np.ndarray]:
    """(side, side, 4) uint8, and the depth along the camera's axis. A point has the same colour in every view."""
    from trimesh.triangles import points_to_barycentric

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
    faces = mesh.ray.intersects_first(np.broadcast_to(origin, directions.shape), directions)
    pixels, directions, faces = (each[faces >= 0] for each in (pixels, directions, faces))

    triangles = mesh.triangles[faces]
    normals = mesh.face_normals[faces]
    slopes = (normals * directions).sum(1)
    distances = (normals * (triangles[:, 0] - origin)).sum(1) / np.where(slopes == 0, 1, slopes)
    with np.errstate(all="ignore"):  # a face may have no area
        weights = np.nan_to_num(points_to_barycentric(triangles, origin + distances[:, None] * directions))
    colours = np.zeros((len(faces), 3))
    first = 0
    for part in solid.parts:
        if (own := (first <= faces) & (faces < first + len(part.faces))).any():
            colours[own] = _part_colours(part, faces[own] - first, weights[own], solid)
        first += len(part.faces)
    light = 0.7 - 0.3 * np.sign(slopes) * (normals @ LIGHT)  # on whichever side of a face is seen

    samples = np.zeros((fine * fine, 5))
    samples[pixels] = np.column_stack([colours * light[:, None], distances * (directions @ axes[:, 2]), light > 0])
    sums = samples.reshape(side, FINENESS, side, FINENESS, 5).sum((1, 3))
    means = sums[..., :4] / sums[..., 4:].clip(min=1)
    rgba = np.dstack([means[..., :3], sums[..., 4] / FINENESS**2])
    return (255 * rgba).round().clip(0, 255).astype(np.uint8), means[..., 3]


def write_views(solid: Solid, count: int, side: int, folder: Path, source: str) -> None:
    """transforms.json comes last, with `source`, and marks the folder as whole."""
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
    top = {"source": source, "camera_angle_x": 2 * math.atan(1 / DISTANCE), "depth_unit_scale_factor": DEPTH_UNIT}
    write_json(folder / "transforms.json", top | lens | {"frames": frames})
