"""All that uses pycolmap. `in_colmap` runs this file as a program, which must never import torch or trainkit.

On a Mac, pycolmap and torch each bundle an OpenMP runtime, and a process that loads both aborts.
"""

import pickle
import sys
from pathlib import Path
from typing import Any

import numpy as np
import pycolmap


def find_features(work: Path, cameras: list[list[str]], camera_model: str, most: int) -> float:
    """Each list of names shares one camera. Returns how many a typical image has."""
    reader = pycolmap.ImageReaderOptions(camera_model=camera_model)
    if (work / "masks").exists():
        reader.mask_path = work / "masks"
    extraction = pycolmap.FeatureExtractionOptions(sift={"max_num_features": most})
    database = work / "database.db"
    for names in cameras:
        pycolmap.extract_features(database, work / "images", names, pycolmap.CameraMode.SINGLE, reader, extraction)
    with pycolmap.Database.open(database) as opened:
        return float(np.median([opened.num_keypoints_for_image(each.image_id) for each in opened.read_all_images()]))


def match(work: Path, matching: str, seed: int) -> None:
    pycolmap.set_random_seed(seed)
    getattr(pycolmap, f"match_{matching}")(work / "database.db")


def place_cameras(work: Path, fewest: int, seed: int) -> dict[str, Any] | None:
    """Writes the largest model to colmap/sparse/0 and sparse_pc.ply, and returns its points and its error in pixels."""
    pycolmap.set_random_seed(seed)
    mapping = pycolmap.IncrementalPipelineOptions(random_seed=seed, min_model_size=fewest)
    models = pycolmap.incremental_mapping(work / "database.db", work / "images", work / "models", mapping).values()
    model = max(models, key=lambda each: each.num_reg_images(), default=None)
    if model is None or model.num_reg_images() < fewest:
        return None
    (work / "colmap" / "sparse" / "0").mkdir(parents=True)
    model.write(work / "colmap" / "sparse" / "0")  # a PLY file cannot say which photos show a point
    model.export_PLY(work / "sparse_pc.ply")
    return {
        "points": np.array([point.xyz for point in model.points3D.values()]),
        "colours": np.array([point.color for point in model.points3D.values()]),
        "error": model.compute_mean_reprojection_error(),
    }


def read_images(model: Path) -> list[dict[str, Any]]:
    """The fields of PosedImage, for each image that has a pose."""
    reconstruction = pycolmap.Reconstruction(model)
    return [_described(image) for image in reconstruction.images.values() if image.has_pose]


def _described(image: Any) -> dict[str, Any]:
    camera = image.camera
    seen = image.get_observation_points2D()
    return {
        "name": image.name,
        "camera_model": camera.model.name,
        "size": (camera.width, camera.height),
        "lens": dict(zip(camera.params_info.split(", "), camera.params.tolist(), strict=True)),
        "cam_from_world": np.array(image.cam_from_world().matrix()),
        "point_ids": [point.point3D_id for point in seen],
        "points": camera.cam_from_img(np.array([point.xy for point in seen])) if seen else None,
    }


if __name__ == "__main__":
    pycolmap.logging.minloglevel = pycolmap.logging.FATAL  # the caller says what went wrong
    name, arguments, answer = pickle.load(sys.stdin.buffer)
    answer.write_bytes(pickle.dumps(globals()[name](*arguments)))
