"""From meshes to posed views, to a model that turns one photo into a mesh."""

import json
import math
import shutil

import numpy as np
import pytest
import torch
import trimesh
from launching import launch, refusal, results
from PIL import Image, ImageFilter
from trimesh.visual import TextureVisuals
from trimesh.visual.material import PBRMaterial

import trainkit as tk
from models.triplane.photo import PhotoToPlanes, at_pixels
from trainkit.tasks.triplane import (
    ScoredObjects,
    TrainingObjects,
    framed_photo,
    load_objects,
    read_solid,
    retrieval_errors,
)
from trainkit.tasks.triplane.mesh_views import LIGHT, camera_poses, cast_view
from trainkit.tasks.triplane.object_cache import cache_objects
from trainkit.tasks.triplane.object_views import sphere_records
from trainkit.tasks.triplane.views import ViewReading

pytest.importorskip("embreex")
RED, GREEN, BLUE = np.eye(3, dtype=np.uint8) * 255


@pytest.fixture(scope="module")
def objects(tmp_path_factory):
    """A sphere, six boxes, and two broken files."""
    root = tmp_path_factory.mktemp("objects")
    (root / "meshes").mkdir()
    sphere = trimesh.creation.icosphere(4, radius=3).apply_translation([5, 6, 7])
    sphere.visual.vertex_colors = (200, 100, 50)
    sphere.export(root / "meshes" / "sphere.ply")
    for number, ending in enumerate(["obj", "stl", "glb"] * 2):
        trimesh.creation.box([1, 0.3 + number / 4, 1.5]).export(root / "meshes" / f"box{number}.{ending}")
    (root / "meshes" / "nan.obj").write_text("v nan nan nan\nv 0 1 0\nv 1 0 0\nf 1 2 3\n")
    (root / "meshes" / "cut.glb").write_bytes(b"glTF")
    launch(
        "render_meshes.py",
        "--data",
        "meshes",
        "--views",
        12,
        "--image-size",
        32,
        "--output-dir",
        "views",
        cwd=root,
        processes=2,
    )
    return root / "views"


def test_a_rendered_sphere_is_the_one_that_its_cameras_see(objects):
    top = results(objects / "sphere_ply", "transforms.json")
    for frame in top["frames"][::5]:
        pose = np.array(frame["transform_matrix"])
        rows, columns = (np.mgrid[:32, :32] + 0.5 - 16) / top["fl_x"]
        rays = np.dstack([columns, -rows, -np.ones_like(rows)]) @ pose[:3, :3].T  # of length 1 along the axis
        a, b, c = (rays**2).sum(2), rays @ pose[:3, 3], pose[:3, 3] @ pose[:3, 3] - 0.9**2
        inside = b * b - a * c
        depth = (-b - np.sqrt(inside.clip(0))) / a
        light = 0.7 + 0.3 * (pose[:3, 3] + depth[..., None] * rays) @ LIGHT / 0.9
        rgba = np.asarray(Image.open(objects / "sphere_ply" / frame["file_path"]))
        ours = (
            np.asarray(Image.open(objects / "sphere_ply" / frame["depth_file_path"])) * top["depth_unit_scale_factor"]
        )
        well = inside > 0.2
        assert (rgba[well, 3] == 255).all() and (rgba[inside < -0.1, 3] == 0).all()
        assert np.abs(ours - depth)[well].max() < 0.01
        assert np.abs(rgba[..., :3] - light[..., None] * (200, 100, 50))[well].max() < 4


def test_broken_meshes_are_named_and_finished_ones_are_not_rendered_again(objects):
    times = {file: file.stat().st_mtime_ns for file in objects.glob("*/images/*")}
    (objects / "box1_stl" / "transforms.json").unlink()
    output = launch(
        "render_meshes.py", "--config", objects / "results.json", "--output-dir", objects, cwd=objects.parent
    )
    assert "nan.obj is left out" in output and results(objects)["broken"] == ["cut.glb", "nan.obj"]
    assert {file.parts[-3] for file, time in times.items() if file.stat().st_mtime_ns != time} == {"box1_stl"}


@pytest.mark.parametrize(("ending", "up"), [("obj", 1), ("glb", 1), ("ply", 2), ("stl", 2)])
def test_each_format_stands_upright(tmp_path, ending, up):
    trimesh.creation.box(1 + 2 * np.eye(3)[up]).export(tmp_path / f"a.{ending}")
    assert read_solid(tmp_path / f"a.{ending}").mesh.extents == pytest.approx(np.array([1, 1, 3]) * 1.8 / 11**0.5)


@pytest.mark.parametrize("ending", ["obj", "glb"])
def test_a_texture_is_kept_the_right_way_round(tmp_path, ending):
    texture = Image.fromarray(np.array([[RED, GREEN], [BLUE, BLUE]])).resize((64, 64), Image.Resampling.NEAREST)
    corners = np.array([[0, 0], [1, 0], [1, 1], [0, 1]])
    visual = TextureVisuals(corners, PBRMaterial(baseColorTexture=texture))
    trimesh.Trimesh(np.pad(corners, ((0, 0), (0, 1))), [[0, 1, 2], [0, 2, 3]], visual=visual).export(
        tmp_path / f"a.{ending}"
    )
    rgba, _ = cast_view(read_solid(tmp_path / f"a.{ending}"), camera_poses(2)[0], 32)
    assert (
        np.abs(rgba[[11, 11, 21], [11, 21, 16], :3] - (0.7 - 0.3 * LIGHT[1]) * np.array([RED, GREEN, BLUE])).max() < 2
    )


def objects_in(accelerator, folder):
    return load_objects(accelerator, tk.DataOptions(data=str(folder)), ViewReading(), 32)


def test_objects_are_read_alike_in_any_coordinates_and_on_a_plain_background(accelerator, objects, tmp_path):
    other = shutil.copytree(objects / "sphere_ply", tmp_path / "test" / "moved")
    top = results(other, "transforms.json")
    turn = trimesh.transformations.euler_matrix(0.3, 1, 2)
    for frame in top["frames"]:
        pose = turn @ frame["transform_matrix"]
        pose[:3, 3] = 5 * pose[:3, 3] + 40
        frame["transform_matrix"] = pose.tolist()
        image = Image.open(other / frame["file_path"])
        Image.alpha_composite(Image.new("RGBA", image.size, "blue"), image).convert("RGB").save(
            other / frame["file_path"]
        )
    (other / "transforms.json").write_text(json.dumps(top | {"depth_unit_scale_factor": 5e-4}))

    found = cache_objects(accelerator, [objects / "sphere_ply", other], tk.DataOptions(), ViewReading(), 32)
    one, two = (ScoredObjects([each.path], 3).take(torch.tensor([0]), None) for each in found)
    for name in ("origins", "directions"):  # in the axes of the photo's camera
        torch.testing.assert_close(
            *(getattr(each, name) @ each.poses[..., :3] for each in (one, two)), rtol=0, atol=5e-3
        )
    torch.testing.assert_close(one.depths, two.depths, rtol=0, atol=5e-3)
    is_clear = one.photos[0, 3] % 1 == 0  # the outline has some of the background's colour
    assert (one.photos - two.photos)[..., is_clear].abs().max() < 0.01 and (two.alphas == -1).all()

    rays = TrainingObjects([found[0].path], 200).take(torch.zeros(4, dtype=torch.long), torch.rand(4, 8))
    ends = (rays.origins + rays.depths[..., None] * rays.directions)[rays.alphas == 1]
    assert (ends.norm(dim=1) - 0.9).abs().max() < 0.02


def test_a_ray_of_the_photos_own_view_ends_on_its_own_pixel_however_it_is_augmented(tmp_path):
    np.save(tmp_path / "a.npy", sphere_records(0, 16))
    batch = TrainingObjects([tmp_path / "a.npy"], 300).take(torch.zeros(16, dtype=torch.long), torch.rand(16, 8))
    is_own = (batch.origins - batch.poses[:, None, :, 3]).norm(dim=2) < 1e-4
    seen = at_pixels(batch.photos, batch.poses, batch.origins + 4 * batch.directions).mT
    torch.testing.assert_close(seen[is_own][:, :3], batch.colours[is_own], rtol=0, atol=1e-3)
    turned = batch.poses[batch.is_aligned == 0, :2, 3]
    assert len(turned) and turned[:, 0].abs().max() < 1e-5 and turned[:, 1].max() < 0


def test_whole_objects_are_held_out_and_a_copy_is_not_scored(accelerator, objects, tmp_path):
    for name in ("train/sphere_ply", "train/box0_obj", "test/sphere_ply", "test/box1_stl"):
        shutil.copytree(objects / name.partition("/")[2], tmp_path / name)
    found = objects_in(accelerator, tmp_path)
    assert (len(found.train), len(found.test)) == (2, 1)
    found = objects_in(accelerator, objects)
    assert (len(found.train), len(found.test)) == (6, 1) and found.test[0] not in found.train


def test_retrieval_shows_the_views_of_the_object_with_the_nearest_photo(tmp_path):
    records = [sphere_records(number, 16) for number in range(9)]
    paths = [tmp_path / f"{number}.npy" for number in range(9)]
    for path, each in zip(paths, records, strict=True):
        np.save(path, each)
    scored = ScoredObjects(paths[:1], 7)
    images = np.stack([each["pixels"][..., :3] / 255 for each in records])
    (given,) = np.flatnonzero((records[0]["pose"] == scored.records(0)[0]["pose"]).all((1, 2)))
    errors = ((images[1:] - images[0]) ** 2).mean((2, 3, 4))
    assert retrieval_errors(paths[1:], scored).item() == pytest.approx(
        np.delete(errors[errors[:, given].argmin()], given).mean()
    )


@pytest.mark.long
def test_one_objects_folder_is_fitted_with_no_flag_for_it(objects, tmp_path):
    launch(
        "fit_triplane.py",
        "--data",
        objects / "sphere_ply",
        "--smoke",
        "--image-size",
        32,
        "--max-steps",
        150,
        "--output-dir",
        tmp_path,
    )
    assert results(tmp_path)["psnr"] > 18
    assert "use fit_triplane.py" in refusal("train_triplane.py", "--data", objects / "sphere_ply")


def write_disc(path, background):
    rows, columns = np.mgrid[:90, :140]
    is_disc = np.hypot(rows - 30, columns - 100)[..., None] < 20
    Image.fromarray(np.where(is_disc, (200, 40, 40, 255), background).astype(np.uint8)).save(path)
    return path


@pytest.mark.parametrize("background", [(0, 0, 0, 0), (30, 160, 90, 255)], ids=["transparent", "plain"])
def test_a_photo_is_centred_and_scaled(tmp_path, background):
    photo = framed_photo(write_disc(tmp_path / "a.png", background), 32, fill=0.5)
    rows, columns = np.mgrid[:32, :32] - 15.5
    assert (photo[3] - torch.tensor(np.hypot(rows, columns) < 8).float()).abs().mean() < 0.03
    assert photo[:, 0, 0].tolist() == pytest.approx([1, 1, 1, 0]) and (255 * photo[:3, 16, 16]).round().tolist() == [
        200,
        40,
        40,
    ]


def test_a_cluttered_photo_is_told_how_to_be_cut_out(tmp_path):
    clutter = np.random.default_rng(0).integers(256, size=(90, 140, 4)) | (0, 0, 0, 255)
    with pytest.raises(tk.UserError, match="not plain: cut the object out"):
        framed_photo(write_disc(tmp_path / "a.png", clutter), 32, 0.5)


@pytest.mark.parametrize("colour", [(200, 40, 40), (70, 70, 70)])
def test_a_photo_with_a_shadow_is_refused_and_one_without_is_not(tmp_path, colour):
    table = Image.new("RGB", (256, 256), (240, 240, 240))
    shaded = table.copy()
    shaded.paste((180, 180, 180), (90, 150, 220, 190))
    for name, image in {"plain": table, "shadow": shaded.filter(ImageFilter.GaussianBlur(6))}.items():
        image.paste(colour, (80, 60, 150, 170))
        image.save(tmp_path / f"{name}.jpg", quality=92)
    assert (framed_photo(tmp_path / "plain.jpg", 32, 0.5)[3] > 0.5).any(1).sum() == 16
    with pytest.raises(tk.UserError, match="its shadow: cut the object out"):
        framed_photo(tmp_path / "shadow.jpg", 32, 0.5)


@pytest.mark.long
def test_a_trained_model_turns_each_photo_of_a_folder_into_a_mesh_of_its_colour(tmp_path):
    pytest.importorskip("xatlas")
    launch("train_triplane.py", "--smoke", "--max-steps", 400, "--output-dir", tmp_path / "run")
    assert results(tmp_path / "run")["psnr"] > results(tmp_path / "run")["retrieval_psnr"] + 1
    assert tk.load_model(tmp_path / "run", PhotoToPlanes).config.elevation == pytest.approx(0.25, abs=1e-3)

    (tmp_path / "photos").mkdir()
    for name in ("a.png", "b.png"):
        write_disc(tmp_path / "photos" / name, (0, 0, 0, 0))
    Image.new("RGB", (9, 9)).save(tmp_path / "photos" / "0.png")  # it is refused, and the others go on
    flags = ["--smoke", "--model", "run", "--photo", "photos", "--mesh", "glb", "--texture-size", 64]
    launch("render_triplane.py", *flags, "--output-dir", "out", cwd=tmp_path)
    for name in ("a.png", "b.png"):
        mesh = trimesh.load_mesh(tmp_path / "out" / name / "mesh.glb")
        red, green, blue = np.asarray(mesh.visual.material.baseColorTexture).mean((0, 1))
        assert red > 1.2 * max(green, blue) and math.hypot(*mesh.centroid) < 0.3
    assert results(tmp_path / "out")["refused"] == 1
    assert "give --photo" in refusal("render_triplane.py", "--model", tmp_path / "run")
