"""A mesh as a PLY or glTF file, in the input's coordinates, with colours on its vertices or in a texture."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor

from models.pixels import to_pixels
from models.triplane.fusion import POINTS_AT_ONCE
from models.triplane.stage import Stage
from trainkit.errors import import_extra
from trainkit.store.files import replacing

Paint = Callable[[Tensor, Tensor], Tensor]  # (p, 3) points on the stage and their normals -> colours in [0, 1]
FAR = 100  # box sides from the origin, beyond which float32 would show in a mesh
GUTTER = 2  # texels around each chart of a texture
Z_UP_TO_Y_UP = np.array([[1, 0, 0], [0, 0, 1], [0, -1, 0]])


def _colours_at(paint: Paint, device: torch.device, points: np.ndarray, normals: np.ndarray) -> np.ndarray:
    chunks = (torch.tensor(each, dtype=torch.float32).split(POINTS_AT_ONCE) for each in (points, normals))
    return torch.cat([paint(*(each.to(device) for each in pair)).cpu() for pair in zip(*chunks, strict=True)]).numpy()


def coloured_mesh(mesh: Any, paint: Paint, stage: Stage, device: torch.device) -> Any:
    """A Trimesh in the input's coordinates, with colours on its vertices."""
    vertices = stage.to_world(torch.tensor(mesh.vertices)).numpy()
    colours = _bytes(_colours_at(paint, device, mesh.vertices, mesh.vertex_normals))
    return type(mesh)(vertices, mesh.faces, vertex_colors=colours, process=False)


def write_mesh(
    mesh: Any, paint: Paint, stage: Stage, device: torch.device, path: Path, texture_size: int | None = None
) -> None:
    with replacing(path) as draft:
        if path.suffix == ".glb":
            draft.write_bytes(_glb(mesh, partial(_colours_at, paint, device), stage, texture_size))
        else:
            coloured = coloured_mesh(mesh, paint, stage, device)
            draft.write_bytes(_ply(coloured.vertices, coloured.visual.vertex_colors[:, :3], coloured.faces))


def _bytes(colours: np.ndarray) -> np.ndarray:
    return to_pixels(2 * torch.from_numpy(colours) - 1).numpy()


def _ply(vertices: np.ndarray, colours: np.ndarray, faces: np.ndarray) -> bytes:
    """trimesh would round the vertices to float32, which is half a metre in map coordinates."""
    header = ["ply", "format binary_little_endian 1.0", f"element vertex {len(vertices)}"]
    header += [f"property double {axis}" for axis in "xyz"]
    header += [f"property uchar {channel}" for channel in ("red", "green", "blue")]
    header += [f"element face {len(faces)}", "property list uchar int vertex_indices", "end_header", ""]
    points = np.rec.fromarrays([vertices, colours], dtype=np.dtype("3<f8, 3u1"))
    triangles = np.rec.fromarrays([np.full(len(faces), 3), faces], dtype=np.dtype("u1, 3<i4"))
    return "\n".join(header).encode() + points.tobytes() + triangles.tobytes()


def _glb(mesh: Any, colours_at: Callable[..., np.ndarray], stage: Stage, texture_size: int | None) -> bytes:
    """glTF has y up and holds float32, so the node's transform has the turn, and any large offset."""
    from trimesh import Scene, Trimesh
    from trimesh.visual import TextureVisuals
    from trimesh.visual.material import PBRMaterial

    material = PBRMaterial(metallicFactor=0, roughnessFactor=1, doubleSided=True)
    kept: Any = slice(None)
    faces = mesh.faces
    if texture_size:
        kept, faces, uv = _unwrap(mesh, texture_size)
        material.baseColorTexture = _bake(mesh, uv[faces], colours_at, texture_size)
        visual = TextureVisuals(uv, material)
    else:
        shares = colours_at(mesh.vertices, mesh.vertex_normals)
        linear = np.where(shares < 0.04045, shares / 12.92, ((shares + 0.055) / 1.055) ** 2.4)  # as glTF's vertices are
        visual = TextureVisuals(material=material)
        opaque = np.column_stack([linear, np.ones(len(linear))])  # older versions of trimesh need the alpha
        visual.vertex_attributes["color"] = _bytes(opaque)

    centre = np.array(stage.centre)
    offset = centre if np.abs(centre).max() > FAR * stage.size else np.zeros(3)
    axes = stage.axes().numpy()
    vertices = stage.to_world(torch.tensor(mesh.vertices[kept])).numpy() - offset
    part = Trimesh(vertices, faces, vertex_normals=mesh.vertex_normals[kept] @ axes, visual=visual, process=False)
    transform = np.eye(4)
    transform[:3, :3] = Z_UP_TO_Y_UP @ axes
    transform[:3, 3] = transform[:3, :3] @ offset
    scene = Scene()
    scene.add_geometry(part, transform=transform)
    return scene.export(file_type="glb", include_normals=True)


def _unwrap(mesh: Any, size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The vertex that each new one copies, the faces in their order as new vertices, and those vertices' u and v."""
    xatlas = import_extra("xatlas", "capture")
    atlas = xatlas.Atlas()
    atlas.add_mesh(100 * mesh.vertices, mesh.faces)  # it drops faces whose area is below a fixed limit
    packing = xatlas.PackOptions()
    packing.resolution = size
    packing.padding = GUTTER
    atlas.generate(pack_options=packing)
    return atlas[0]


def _bake(mesh: Any, uv: np.ndarray, colours_at: Callable[..., np.ndarray], size: int) -> Image.Image:
    """`uv` is (faces, 3, 2). Texels beside a chart continue it, so that no seam shows when a viewer blends them."""
    from scipy.ndimage import distance_transform_edt
    from trimesh.triangles import points_to_barycentric

    corners = np.stack([uv[..., 0], 1 - uv[..., 1], 0 * uv[..., 0]], -1).astype(float) * size - [0.5, 0.5, 0]
    owners = Image.new("I", (size, size), -1)
    pen = ImageDraw.Draw(owners)
    for face, triangle in enumerate(corners[..., :2].round().tolist()):
        pen.polygon([tuple(corner) for corner in triangle], fill=face)
    _, nearest = distance_transform_edt(np.asarray(owners) < 0, return_indices=True)
    rows, columns = np.nonzero(np.asarray(owners) >= 0)
    faces = np.asarray(owners)[rows, columns]

    with np.errstate(all="ignore"):  # a face may have no area
        weights = points_to_barycentric(corners[faces], np.stack([columns, rows, 0 * rows], 1))
    weights = np.nan_to_num(weights, nan=1).clip(-0.5, 1.5)[..., None]
    weights /= weights.sum(1, keepdims=True)
    points, normals = ((weights * each[mesh.faces[faces]]).sum(1) for each in (mesh.vertices, mesh.vertex_normals))
    texture = np.zeros((size, size, 3), np.uint8)
    texture[rows, columns] = _bytes(colours_at(points, normals))
    return Image.fromarray(texture[tuple(nearest)])
