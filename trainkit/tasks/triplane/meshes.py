"""A fitted scene's surface, as a mesh on the stage. Libraries that are slow to import are imported where used."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from models.triplane.fusion import POINTS_AT_ONCE, TRUNCATION, Shot, fuse, surface_colours
from trainkit.errors import UserError, import_extra
from trainkit.tasks.triplane.rendering import Scene

Mesh = Any  # trimesh's
NOTHING_SOLID = "the model shows nothing solid to make a mesh of: fit it for longer"
PHOTO_RESOLUTION = 96  # the defaults for the mesh of one photo
PHOTO_FACES = 5000
LOOSE_BELOW = 0.02  # share of the largest piece's area
NEAR_THE_MESH = 0.01  # share of the median camera distance


def _marched(heights: np.ndarray, first: float, spacing: float) -> Mesh:
    """The surface around positive heights. `first` is the coordinate of index 0."""
    from skimage.measure import marching_cubes
    from trimesh import Trimesh

    corners, faces, _, _ = marching_cubes(heights, 0)
    return Trimesh(first + spacing * corners, faces[:, ::-1], process=False)


@torch.no_grad()
def density_surface(scene: Scene, resolution: int, device: torch.device) -> Mesh:
    """A closed surface of the density, without hollows and specks."""
    from scipy import ndimage

    level = scene.level
    if level is None:
        pictures = [scene.picture(frame, 8, 48) for frame in range(8)]
        ends = torch.cat([picture.points[picture.opacity > 0.8] for picture in pictures])
        if not len(ends):
            raise UserError(NOTHING_SOLID)
        level = scene.density(ends).median().item()

    ticks = ((2 * torch.arange(resolution) + 1) / resolution - 1).to(device)
    slabs = (torch.cartesian_prod(some, ticks, ticks) for some in ticks.split(max(1, POINTS_AT_ONCE // resolution**2)))
    heights = torch.cat([scene.density(points).cpu() for points in slabs]).view(3 * [resolution]).numpy() - level
    heights = np.pad(heights, 1, constant_values=-1)  # so that what the box cuts is closed
    parts, _ = ndimage.label(ndimage.binary_fill_holes(heights > 0))
    sizes = np.bincount(parts.ravel())
    sizes[0] = 0
    if not sizes.any():
        raise UserError(f"no surface shows at --mesh-resolution {resolution}: raise it, or train for longer")
    solid = (sizes > 0.01 * sizes.max())[parts]
    return _marched(np.where(solid, 1, -1) * np.abs(heights).clip(1e-6), -1 - 1 / resolution, 2 / resolution)


def fused_surface(shots: list[Shot], resolution: int) -> Mesh:
    """An open surface, where the shots know it, without loose bits."""
    distances, known = (each.cpu().numpy() for each in fuse(shots, resolution))
    if not (known & (distances < 0)).any() or not (known & (distances > 0)).any():
        raise UserError(NOTHING_SOLID)
    mesh = _marched(np.where(known, -distances, 1), 0, 1)
    # A vertex lies on the edge between two cells.
    is_known = np.logical_and(*(known[tuple(cut(mesh.vertices).astype(int).T)] for cut in (np.floor, np.ceil)))
    mesh.update_faces(is_known[mesh.faces].all(1))
    mesh.vertices = (2 * mesh.vertices + 1) / resolution - 1
    mesh.merge_vertices()
    mesh.update_faces(mesh.nondegenerate_faces())
    if not len(mesh.faces):
        raise UserError(NOTHING_SOLID)
    pieces, areas = _pieces(mesh)
    mesh.update_faces(areas[pieces] >= LOOSE_BELOW * areas.max())
    mesh.remove_unreferenced_vertices()
    return mesh


def _pieces(mesh: Mesh) -> tuple[np.ndarray, np.ndarray]:
    """The number of each face's connected piece, and each piece's area."""
    from trimesh.graph import connected_component_labels

    pieces = connected_component_labels(mesh.edges, len(mesh.vertices))[mesh.faces[:, 0]]
    return pieces, np.bincount(pieces, mesh.area_faces)


def simplified(mesh: Mesh, faces: int | None) -> Mesh:
    if faces is None or len(mesh.faces) <= faces:
        return mesh
    simplify = import_extra("fast_simplification", "capture").simplify
    return type(mesh)(*simplify(mesh.vertices, mesh.faces, target_count=faces), process=False)


def measure_mesh(mesh: Mesh, points: Tensor | None, camera_distance: float) -> dict[str, float]:
    """Its counts, its largest piece's share of the area, and the share of the (p, 3) points that lie on it."""
    from scipy.spatial import KDTree
    from trimesh.sample import sample_surface

    areas = _pieces(mesh)[1]
    metrics = {"vertices": len(mesh.vertices), "faces": len(mesh.faces), "largest_piece": areas.max() / areas.sum()}
    if points is not None:
        gaps, _ = KDTree(sample_surface(mesh, 500_000, seed=0)[0]).query(points.numpy())
        metrics["points_on_mesh"] = (gaps < NEAR_THE_MESH * camera_distance).mean()
    return metrics


def shot_colours(shots: list[Shot], resolution: int, points: Tensor, normals: Tensor) -> Tensor:
    return surface_colours(shots, TRUNCATION * 2 / resolution, points, normals)


def field_colours(scene: Scene, points: Tensor, normals: Tensor) -> Tensor:
    return scene.colour(points, -normals)
