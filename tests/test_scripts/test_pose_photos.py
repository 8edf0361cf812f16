"""From photos or a video to cameras, a fit with the depth loss, and a textured mesh."""

import json
import shutil
import sys
from importlib.util import find_spec

import numpy as np
import pytest
import torch
import trimesh
from captures import CENTRE, RADIUS, TURN, UP, photo, pose_errors, similarity, walk
from launching import ROOT, command, launch, refusal, results
from PIL import ExifTags, Image, ImageFilter

import trainkit as tk
from models.triplane.direct import Planes
from trainkit.check.promises import Trial, exact_metrics, exact_resume, same_training
from trainkit.tasks.triplane.capture import read_capture
from trainkit.tasks.triplane.photos import find_inputs, read_video
from trainkit.tasks.triplane.sparse import sparse_depths
from trainkit.tasks.triplane.views import ViewReading

av = pytest.importorskip("av")
SCRIPT = "pose_photos.py"
pytestmark = pytest.mark.skipif(not find_spec("pycolmap"), reason="pycolmap has no wheel for this platform")
POSES = list(walk(12))


def edit_model(model, code):
    """In a process of its own, since a Mac cannot load pycolmap beside torch."""
    command(sys.executable, "-c", f"import pycolmap; model = pycolmap.Reconstruction({str(model)!r})\n{code}")


def capture_of(folder, **reading):
    return read_capture(tk.DataOptions(data=str(folder)), 64, ViewReading(**reading))


@pytest.fixture(scope="module")
def posed(tmp_path_factory):
    """From two cameras, one of them held upright, with a photo of nothing, a broken one, and a masked finger."""
    root = tmp_path_factory.mktemp("posed")
    (root / "photos" / "masks").mkdir(parents=True)
    for number, pose in enumerate(POSES):
        exif = Image.Exif()
        exif[ExifTags.IFD.GPSInfo] = {ExifTags.GPS.GPSLatitudeRef: "N"}
        image = photo(pose, 256, 192, 260)
        if number % 3 == 1:
            image = photo(pose, 192, 256, 300).transpose(Image.Transpose.ROTATE_90)
            exif[ExifTags.Base.Orientation] = 6
        if number == 5:
            image.paste("red", (0, 0, 64, 64))
            mask = Image.new("1", image.size, 1)
            mask.paste(0, (0, 0, 64, 64))
            mask.save(root / "photos" / "masks" / "my photo 05.png")
        image.save(root / "photos" / f"my photo {number:02}.jpg", quality=95, exif=exif)
    Image.effect_noise((256, 192), 60).save(root / "photos" / "pocket.png")
    (root / "photos" / "torn.jpg").write_bytes(b"\xff\xd8\xff")
    output = launch(SCRIPT, "--data", root / "photos", "--features", 1000, "--output-dir", root / "out")
    (root / "output.txt").write_text(output)
    return root / "out"


def found_poses(posed):
    return np.array([frame["transform_matrix"] for frame in results(posed, "transforms.json")["frames"]])


def to_truth(posed, points):
    scale, rotation, shift = similarity(found_poses(posed)[:, :3, 3], np.array(POSES)[:, :3, 3])
    return scale * np.asarray(points) @ rotation.T + shift


def from_the_surface(points):
    """Of the sphere, the floor or a wall."""
    x, y, z = ((points - CENTRE) @ TURN).T
    return abs(np.stack([np.sqrt(x * x + y * y + z * z) - RADIUS, z + RADIUS, abs(x) - 4.5, abs(y) - 4.5])).min(0)


@pytest.mark.long
def test_photos_of_two_cameras_get_their_true_poses(posed):
    position, degrees = pose_errors(found_poses(posed), POSES)
    assert position < 0.01 and degrees < 1
    frames = results(posed, "transforms.json")["frames"]
    assert [frame["fl_x"] for frame in frames] == pytest.approx([260, 300, 260] * 4, rel=0.02)
    assert np.median(from_the_surface(to_truth(posed, trimesh.load(posed / "sparse_pc.ply").vertices))) < 0.03


def test_what_is_left_out_is_named(posed):
    assert (results(posed)["placed"], results(posed)["unplaced"]) == (12, ["pocket.png"])
    assert "torn.jpg is left out" in (posed.parent / "output.txt").read_text()


def test_the_copies_are_upright_without_their_location(posed):
    copy = Image.open(posed / "images" / "frame_00002.jpg")
    assert copy.size == (192, 256) and not {ExifTags.Base.Orientation, ExifTags.IFD.GPSInfo} & copy.getexif().keys()


def test_the_same_command_keeps_its_cameras(posed):
    before = (posed / "transforms.json").stat().st_mtime_ns
    launch(SCRIPT, "--data", posed.parent / "photos", "--features", 1000, "--output-dir", posed)
    assert (posed / "transforms.json").stat().st_mtime_ns == before


def test_photos_are_taken_in_the_order_of_their_numbers_wherever_the_output_lies(tmp_path):
    photos = tmp_path / "photos"
    for name in ("a10.jpg", "a9.jpg", "masks/a9.png", "posed/cameras.png", "posed/.outputs.json"):
        (photos / name).parent.mkdir(exist_ok=True)
        (photos / name).touch()
    for output in (tmp_path, photos / "posed"):
        assert [file.name for file in find_inputs(photos, output)] == ["a9.jpg", "a10.jpg"]


@pytest.mark.long
def test_a_sideways_video_gives_its_sharp_frames_with_their_true_poses(tmp_path):
    path = list(walk(72))
    with av.open(tmp_path / "clip.mp4", "w") as container:
        stream = container.add_stream("mpeg4", width=256, height=192, options={"qmin": "1", "qmax": "2"})
        stream.set_display_rotation(-90)
        for number, pose in enumerate(path):
            image = photo(pose, 192, 256, 260).filter(ImageFilter.GaussianBlur(2 * (number % 3 > 0)))
            container.mux(stream.encode(av.VideoFrame.from_image(image.transpose(Image.Transpose.ROTATE_90))))
        container.mux(stream.encode())
    launch(SCRIPT, "--data", tmp_path / "clip.mp4", "--frames", 12, "--output-dir", tmp_path / "out")
    frames = results(tmp_path / "out", "transforms.json")["frames"]
    numbers = [int(frame["original_name"][6:12]) for frame in frames]
    assert numbers == list(range(3, 72, 6))
    position, degrees = pose_errors(found_poses(tmp_path / "out"), [path[number] for number in numbers])
    assert position < 0.01 and degrees < 1


@pytest.mark.long
@pytest.mark.parametrize(
    ("count", "image", "cause"),
    [
        (2, lambda: Image.effect_noise((128, 128), 60), "2 photos are too few"),
        (4, lambda: Image.new("L", (128, 128), 90), "too little texture"),
        (4, lambda: Image.effect_noise((48, 48), 60).resize((192, 192)), "do not overlap"),
    ],
)
def test_hopeless_photos_get_one_line_on_how_to_shoot(count, image, cause, tmp_path):
    for number in range(count):
        image().save(tmp_path / f"{number}.png")
    line = refusal(SCRIPT, "--data", tmp_path, "--output-dir", tmp_path / "out")
    assert cause in line and "walk around" in line
    assert {file.name for file in (tmp_path / "out").iterdir()} == {".outputs.json", ".run.lock"}


@pytest.mark.long
@pytest.mark.parametrize("form", ["write_binary", "write_text"])
def test_a_colmap_model_gives_the_same_views_as_its_transforms(posed, tmp_path, form):
    for name in ("images", "masks"):
        shutil.copytree(posed / name, tmp_path / name)
    (tmp_path / "sparse" / "0").mkdir(parents=True)
    edit_model(posed / "colmap" / "sparse" / "0", f"model.{form}('{tmp_path}/sparse/0')")
    for data in (tmp_path, tmp_path / "sparse" / "0"):
        for ours, theirs in zip(capture_of(data).fitted, capture_of(posed).fitted, strict=True):
            torch.testing.assert_close(
                (ours.pose, ours.mask, ours.sightings), (theirs.pose, theirs.mask, theirs.sightings)
            )
            assert ours.lens[:6] == pytest.approx(theirs.lens[:6])


def test_the_largest_of_a_projects_models_is_read(posed, tmp_path):
    shutil.copytree(posed / "images", tmp_path / "images")
    whole = shutil.copytree(posed / "colmap" / "sparse" / "0", tmp_path / "sparse" / "1")
    (tmp_path / "sparse" / "0").mkdir()
    edit_model(
        whole, f"list(map(model.deregister_frame, model.reg_frame_ids()[4:])); model.write('{tmp_path}/sparse/0')"
    )
    assert len(capture_of(tmp_path).fitted) == len(capture_of(posed).fitted)


def test_a_posed_folder_holds_no_absolute_path(posed):
    files = [file for file in posed.rglob("*") if file.is_file()]
    assert files and not any(str(posed.parent).encode() in file.read_bytes() for file in files)


@pytest.mark.long
def test_hdr_video_is_tone_mapped(tmp_path):
    """BT.2408 puts diffuse white at 75% of HLG's signal, which read as sRGB would be 191."""
    with av.open(tmp_path / "clip.mkv", "w") as container:
        stream = container.add_stream("ffv1", width=32, height=32, pix_fmt="yuv420p10le")
        context = stream.codec_context
        context.color_primaries, context.color_trc, context.colorspace, context.color_range = 9, 18, 9, 1
        frame = av.VideoFrame(32, 32, "yuv420p10le")
        for plane, level in zip(frame.planes, (64 + 0.75 * 876, 512, 512), strict=True):
            plane.update(np.full(plane.buffer_size // 2, level, np.uint16).tobytes())
        container.mux([*stream.encode(frame), *stream.encode()])
    (found,) = read_video(tmp_path / "clip.mkv", 1)
    assert np.asarray(found.image).min() > 240


def test_a_colmap_model_of_cameras_alone_is_fitted_without_a_depth_loss(posed, tmp_path):
    shutil.copytree(posed / "images", tmp_path / "images")
    edit_model(posed / "colmap/sparse/0", f"model.delete_all_points2D_and_points3D(); model.write_text('{tmp_path}')")
    assert sparse_depths(*capture_of(tmp_path)[:2]) == (None, None)


def test_points_and_masks_are_used_in_another_tools_file(posed, tmp_path):
    """Whose coordinates need not be those of the COLMAP model."""
    other = shutil.copytree(posed, tmp_path / "other")
    top = results(other, "transforms.json")
    del top["posed_by"]
    for frame, pose in zip(top["frames"], found_poses(posed)[:, [1, 2, 0, 3]], strict=True):
        pose[:3, 3] = 7 * pose[:3, 3] + 5e6
        frame["transform_matrix"] = pose.tolist()
    (other / "transforms.json").write_text(json.dumps(top))
    declined = capture_of(other, masks=False, sparse_points=False)
    assert {(view.mask, view.sightings) for view in declined.fitted} == {(None, None)}
    assert all(view.mask is not None for view in capture_of(other).fitted)
    ours, _ = sparse_depths(*capture_of(posed)[:2])
    theirs, _ = sparse_depths(*capture_of(other)[:2])
    torch.testing.assert_close(theirs.lengths, 7 * ours.lengths, rtol=1e-5, atol=0)
    with pytest.raises(tk.UserError, match="not those of the COLMAP model"):
        sparse_depths(*capture_of(other, sparse_points=True, camera_axes="opengl", world_to_camera=True)[:2])


def test_held_out_views_lend_nothing_to_the_depth_loss(posed):
    fitted, held, *_ = capture_of(posed)
    training, scored = sparse_depths(fitted, held)
    assert np.median(from_the_surface(to_truth(posed, scored.points))) < 0.03
    assert np.median(from_the_surface(to_truth(posed, training.points))) < 0.03
    torch.testing.assert_close(sparse_depths(fitted, [])[0], training, rtol=0, atol=0)


@pytest.fixture(scope="module")
def fit(posed):
    flags = ["--image-size", 64, "--fit-steps", 200, "--rays", 1024, "--resolution", 64, "--samples", 64]
    assert "warning" not in launch("fit_triplane.py", "--data", posed, *flags, "--output-dir", posed.parent / "fit")
    return posed.parent / "fit"


@pytest.mark.long
def test_the_depth_loss_puts_the_surface_at_the_held_out_points(posed, fit):
    model = tk.load_model(fit, Planes)
    origins, directions, lengths = sparse_depths(*capture_of(posed)[:2])[1].on(model.config, "cpu")
    ends = model.config.to_world(origins + model.surface_depth(origins, directions)[:, None] * directions)
    assert (from_the_surface(to_truth(posed, ends.detach())) < 0.05).mean() > 0.5
    rendered = model(origins, directions, torch.full((len(lengths), 2), 0.5), True).depth
    assert results(fit)["depth_error"] == pytest.approx(np.median(abs(rendered / lengths - 1)), rel=0.05)
    assert results(fit)["depth_error"] < 0.03


@pytest.mark.long
def test_the_glb_is_an_upright_textured_surface_of_the_scene(posed, fit, tmp_path):
    sizes = ["--frames", 1, "--size", 8, "--mesh-resolution", 96, "--faces", 3000, "--texture-size", 512]
    launch("render_triplane.py", "--model", fit, "--mesh", "glb", *sizes, "--output-dir", tmp_path)
    scene = trimesh.load(tmp_path / "mesh.glb")
    (mesh,) = scene.geometry.values()
    assert 2500 < len(mesh.faces) <= 3000 and mesh.visual.material.metallicFactor == 0
    assert results(tmp_path)["largest_piece"] > 0.9 and results(tmp_path)["points_on_mesh"] > 0.4
    assert np.median(from_the_surface(to_truth(posed, mesh.triangles_center))) < 0.1  # a cell of the volume
    heights = (to_truth(posed, mesh.vertices) - CENTRE) @ UP
    assert np.corrcoef(scene.to_mesh().vertices[:, 1], heights)[0, 1] > 0.95

    # What the texture has at each face's centre is what a new photo from the middle of the path has there.
    pose = list(walk(3))[1]
    x, y, z = ((to_truth(posed, mesh.triangles_center) - pose[:3, 3]) @ pose[:3, :3]).T
    columns, rows = (128 - 260 * x / z).astype(int), (96 + 260 * y / z).astype(int)
    seen = (abs(columns - 128) < 100) & (abs(rows - 96) < 90)
    true = np.asarray(photo(pose, 256, 192, 260))[rows[seen], columns[seen]]
    baked = trimesh.visual.uv_to_color(mesh.visual.uv[mesh.faces].mean(1), mesh.visual.material.baseColorTexture)
    assert np.median(abs(baked[seen, :3].astype(int) - true)) < 0.4 * true.std()


@pytest.mark.long
def test_a_fit_with_points_and_masks_keeps_the_promises(posed, tmp_path):
    flags = ["--smoke", "--data", posed, "--warmup-steps", 2, "--lr", 0.01, "--rays", 24]
    trial = Trial(ROOT / "scripts" / "fit_triplane.py", flags, tmp_path)
    verdicts = [check(trial) for check in (exact_metrics, same_training, exact_resume)]
    assert [each.outcome for each in verdicts] == ["ok"] * 3
    assert "2 processes match 1 process with --grad-accum 1" in verdicts[1].reason


def test_pycolmap_is_never_loaded_beside_torch(posed):
    assert len(capture_of(posed).fitted) > 4 and "pycolmap" not in sys.modules
    worker = ROOT / "trainkit" / "tasks" / "triplane" / "colmap_process.py"
    command(
        sys.executable, "-c", f"import runpy, sys; runpy.run_path({str(worker)!r}); assert 'torch' not in sys.modules"
    )
