"""Cameras that were written wrongly, frames that have moved, masks, and coordinates far from the origin."""

import json
import math
import re
import shlex
import shutil

import numpy as np
import pytest
import torch
import trimesh
from captures import CENTRE, RADIUS, UP, local_rays, poses, trace, write
from launching import assert_same_weights, launch, refusal, results
from PIL import Image
from skimage.metrics import structural_similarity

import trainkit as tk
from models.triplane.stage import Lens, Stage, lens_directions, project
from trainkit.tasks.triplane.capture import read_capture
from trainkit.tasks.triplane.rays import find_stage, rays_of
from trainkit.tasks.triplane.rendering import score_views
from trainkit.tasks.triplane.views import ViewReading

SCRIPT = "fit_triplane.py"
LENS = dict(w=32, h=32, fl_x=48, fl_y=48, cx=16, cy=16)
FLIP = np.diag([1, -1, -1, 1])
QUICK = ["--fit-steps", 200, "--rays", 512, "--resolution", 32, "--samples", 32]


@pytest.fixture(scope="module")
def right(tmp_path_factory):
    local = local_rays(**LENS)
    frames = [(f"v/{i:02}.png", f"v/{i:02}.png", pose, trace(pose, local), {}) for i, pose in enumerate(poses(30))]
    return write(tmp_path_factory.mktemp("right"), LENS, frames)


def changed(right, folder, pose=lambda pose, _: pose, frame=lambda _: {}, **top):
    shutil.copytree(right, folder, dirs_exist_ok=True)
    content = results(right, "transforms.json") | top
    for number, own in enumerate(content["frames"]):
        own |= {"transform_matrix": pose(np.array(own["transform_matrix"]), number).tolist(), **frame(own)}
    (folder / "transforms.json").write_text(json.dumps(content))
    return folder


def capture_of(folder, longest=64, **reading):
    return read_capture(tk.DataOptions(data=str(folder)), longest, ViewReading(**reading))


def shifted(offset):
    return np.pad(np.array(offset, float)[:, None], [(0, 1), (3, 0)])


@pytest.mark.parametrize(
    ("fault", "flags", "reading"),
    [
        (lambda pose: pose @ FLIP, "--camera-axes opencv", dict(camera_axes="opencv")),
        (np.linalg.inv, "--world-to-camera", dict(world_to_camera=True)),
        (
            lambda pose: np.linalg.inv(pose @ FLIP),
            "--world-to-camera --camera-axes opencv",
            dict(world_to_camera=True, camera_axes="opencv"),
        ),
    ],
)
def test_another_convention_is_named_with_the_flags_that_fix_it(right, tmp_path, capsys, fault, flags, reading):
    with pytest.raises(tk.UserError, match=rf"give {flags}\."):
        capture_of(changed(right, tmp_path, lambda pose, _: fault(pose)))
    fixed, true = ([view.pose for view in each.fitted] for each in (capture_of(tmp_path, **reading), capture_of(right)))
    torch.testing.assert_close(fixed, true)
    assert "warning" not in capsys.readouterr().out


def test_a_focal_length_in_millimetres_is_refused(right, tmp_path):
    with pytest.raises(tk.UserError, match=r"millimetres.*--field-of-view"):
        capture_of(changed(right, tmp_path, fl_x=1.5, fl_y=1.5))
    lens = capture_of(tmp_path, field_of_view=math.degrees(2 * math.atan(16 / 48))).fitted[0].lens
    assert (lens.fx, lens.fy) == pytest.approx((48, 48))


@pytest.mark.parametrize(
    ("top", "cause"), [(dict(fl_y=85), "are unequal"), (dict(fl_x=4.25, fl_y=4.25), "150 degrees")]
)
def test_an_unlikely_lens_stops_unless_it_is_trusted(right, tmp_path, top, cause):
    with pytest.raises(tk.UserError, match=cause):
        capture_of(changed(right, tmp_path, **top))
    assert capture_of(tmp_path, trust_cameras=True).fitted[0].lens.fy == top["fl_y"]


@pytest.mark.parametrize(
    "fault", [lambda pose: pose + shifted([90, 0, 0]), lambda pose: pose[:, [2, 1, 0, 3]] @ np.diag([-1, 1, 1, 1])]
)
def test_a_stray_camera_is_named_and_left_out(right, tmp_path, capsys, fault):
    capture = capture_of(changed(right, tmp_path, lambda pose, number: fault(pose) if number == 7 else pose))
    assert "left out: 07.png." in capsys.readouterr().out
    stage = find_stage(capture.fitted, [], [], None)
    assert stage.centre == pytest.approx(CENTRE) and stage.size == pytest.approx(2 * 3 * 16 / 48)
    assert capture.identity == capture_of(right, skip_views=("07.png",)).identity
    assert len(capture_of(tmp_path, trust_cameras=True).fitted) == len(capture.fitted) + 1


def test_one_zoomed_view_does_not_shrink_the_box(right):
    first, *others = capture_of(right).fitted
    zoomed = first._replace(lens=first.lens._replace(fx=96, fy=96))
    assert find_stage([zoomed, *others], [], [], None).size == pytest.approx(2)


def test_distortion_params_are_read_in_nerfstudios_order(right, tmp_path):
    view = capture_of(changed(right, tmp_path, distortion_params=[-0.2, 0.05, 0, 0, 0.01, -0.02])).fitted[0]
    true = local_rays(**LENS, k1=-0.2, k2=0.05, p1=0.01, p2=-0.02) * [1, -1, -1]
    np.testing.assert_allclose(lens_directions(view.lens), true.reshape(-1, 3), atol=1e-6)


@pytest.mark.parametrize(
    "top", [dict(latlong=True), dict(ftheta_p0=0), dict(k5=0.1), dict(distortion_params=[0.1] * 4)]
)
def test_a_lens_that_is_not_read_is_refused(right, tmp_path, top):
    with pytest.raises(tk.UserError, match=next(iter(top))):
        capture_of(changed(right, tmp_path, **top))


@pytest.mark.parametrize("fisheye", [False, True])
def test_a_pixels_ray_projects_back_onto_it(fisheye):
    settings = dict(w=8, h=6, fl_x=9, fl_y=8, cx=4.2, cy=2.9, k1=-0.2, k2=0.01, p1=0.01, p2=-0.02)
    rays = torch.tensor(local_rays(**settings, fisheye=fisheye) * [1, -1, -1]).view(-1, 3)
    lens = Lens(8, 6, 9, 8, 4.2, 2.9, (-0.2, 0.01), (0.01, -0.02), fisheye)
    places, in_view = project(lens, 3 * rays)
    np.testing.assert_allclose(places, [(x + 0.5, y + 0.5) for y in range(6) for x in range(8)], atol=1e-6)
    assert in_view.all() and not project(lens, torch.cat([-rays, torch.tensor([[2.4, 0, 1]])]))[1].any()


@pytest.mark.parametrize("prefix", ["/home/someone/scan/v/", "C:\\scan\\v\\", "captures/other_name/"])
def test_frames_from_another_machine_are_found_by_name(right, tmp_path, prefix):
    changed(right, tmp_path, frame=lambda own: {"file_path": prefix + own["file_path"][2:]})
    assert capture_of(tmp_path).identity == capture_of(right).identity
    shutil.copytree(tmp_path / "v", tmp_path / "v_2")
    if "other_name" in prefix:
        with pytest.raises(tk.UserError, match="0 are found"):
            capture_of(tmp_path)
    else:
        assert capture_of(tmp_path).identity == capture_of(right).identity


def test_missing_test_images_are_not_replaced_by_training_images_of_their_name(right, tmp_path):
    changed(right, tmp_path, frame=lambda own: {"file_path": "test/" + own["file_path"][2:]})
    (tmp_path / "transforms.json").rename(tmp_path / "transforms_test.json")
    shutil.copy(right / "transforms.json", tmp_path / "transforms_train.json")
    with pytest.raises(tk.UserError, match=r"none of the 30 frames of .*transforms_test\.json has an image"):
        capture_of(tmp_path)


def test_a_capture_stops_when_many_frames_are_missing(right, tmp_path):
    for file in sorted(shutil.copytree(right, tmp_path / "copy").rglob("*.png"))[:5]:
        file.unlink()
    with pytest.raises(tk.UserError, match="5 of 30 images cannot be read"):
        capture_of(tmp_path / "copy")
    assert capture_of(tmp_path / "copy", max_bad_share=0.2).missing == 5


@pytest.mark.parametrize(("mode", "hidden", "kept"), [("L", 0, 255), ("L", 0, 1), ("RGBA", (9, 9, 9, 0), "white")])
def test_masked_pixels_stay_out_of_the_loss(right, tmp_path, mode, hidden, kept):
    changed(right, tmp_path, frame=lambda _: {"mask_path": "mask.png"})
    mask = Image.new(mode, (32, 32), kept)
    mask.paste(hidden, (0, 0, 7, 32))
    mask.save(tmp_path / "mask.png")
    views = capture_of(tmp_path, 16, masks=True).fitted
    expected = torch.cat([view.image[:, 4:].flatten(0, 1) for view in views])  # the fourth column is half hidden
    torch.testing.assert_close(rays_of(views, Stage(), "cpu", masked=True).colours, expected)


def test_masked_pixels_stay_out_of_the_scores():
    photo, render = torch.randint(256, (2, 3, 24, 32), dtype=torch.uint8)
    render[:, :, 10:] = photo[:, :, 10:] // 2
    scores = score_views([torch.stack([photo, render, render])], [(torch.arange(32) >= 10).expand(24, 32)])
    pair = photo[:, :, 10:].numpy(), render[:, :, 10:].numpy()
    assert scores["psnr"] == pytest.approx(-10 * np.log10(np.mean((pair[0] / 255 - pair[1] / 255) ** 2)), abs=1e-4)
    settings = dict(data_range=255, channel_axis=0, gaussian_weights=True, use_sample_covariance=False)
    assert scores["ssim"] == pytest.approx(structural_similarity(*pair, **settings), abs=1e-6)


@pytest.mark.long
def test_a_fit_with_shaken_poses_fails_until_it_is_trusted(right, tmp_path):
    shakes = np.random.default_rng(0).normal(0, 0.3, (30, 3))
    data = changed(right, tmp_path / "data", lambda pose, number: pose + shifted(shakes[number]))
    assert "so the poses or focal lengths" in refusal(SCRIPT, "--data", data, *QUICK, "--output-dir", tmp_path / "run")
    launch(SCRIPT, "--output-dir", tmp_path / "run", "--trust-cameras")
    assert results(tmp_path / "run")["unexplained"] > 0.15


@pytest.fixture(scope="module")
def far_fit(right, tmp_path_factory):
    """In map coordinates, and with one photo that does not belong to its camera."""
    root = tmp_path_factory.mktemp("far")
    changed(right, root / "data", lambda pose, _: pose + shifted([5e5, 5.4e6, 300]))
    shutil.copy(root / "data" / "v" / "20.png", root / "data" / "v" / "07.png")
    (root / "output.txt").write_text(launch(SCRIPT, "--data", root / "data", *QUICK, "--output-dir", root / "run"))
    return root


@pytest.mark.long
def test_a_view_that_the_fit_cannot_explain_is_listed(far_fit):
    output = (far_fit / "output.txt").read_text()
    assert (
        shlex.split(re.search("--skip-views (.*)", output)[1]) == results(far_fit / "run")["poor_views"] == ["07.png"]
    )
    assert "likely wrong" not in output


@pytest.mark.long
@pytest.mark.parametrize("flags", ["ply", "glb", "glb --surface fused --texture-size 64"])
def test_a_mesh_in_map_coordinates_keeps_its_shape(far_fit, tmp_path, flags):
    model = shutil.copytree(far_fit / "run" / "model", tmp_path / "model")
    (model / "cameras.safetensors").unlink()  # as in an earlier release's fit
    sizes = ["--frames", 1, "--size", 8, "--mesh-resolution", 32, "--output-dir", tmp_path / "out"]
    launch("render_triplane.py", "--model", model, *sizes, "--mesh", *flags.split())
    scene = trimesh.load_scene(next(tmp_path.glob("out/mesh.*")))
    turn = scene.graph[scene.graph.nodes_geometry[0]][0][:3, :3]
    offsets = scene.to_mesh().vertices @ turn - CENTRE - [5e5, 5.4e6, 300]
    assert np.median(abs(np.linalg.norm(offsets, axis=1) - RADIUS)) < 0.06 and len(set(offsets[:, 1])) > 200
    assert flags == "ply" or (turn @ UP)[1] > 0.99


def test_a_fit_resumes_after_its_views_have_moved(right, tmp_path):
    flags = ["--fit-steps", 4, "--rays", 64, "--resolution", 8, "--samples", 8]
    launch(SCRIPT, *flags, "--data", right, "--output-dir", tmp_path / "whole")
    data = changed(right, tmp_path / "a", frame=lambda own: {"file_path": str(tmp_path / "a" / own["file_path"])})
    launch(SCRIPT, *flags, "--data", data, "--stop-after", 2, cwd=tmp_path)
    assert "resuming from step 2" in launch(SCRIPT, *flags, "--data", data.rename(tmp_path / "b"), cwd=tmp_path)
    assert_same_weights(tmp_path / "whole", *(tmp_path / "runs").iterdir())
