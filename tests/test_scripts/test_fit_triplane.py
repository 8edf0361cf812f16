"""transforms.json, the direct fit, its renderer, and render_triplane.py."""

import copy
import json
import math
from dataclasses import asdict

import numpy as np
import pytest
import torch
import trimesh
from captures import CENTRE, RADIUS, TURN, UP, local_rays, phone_capture, poses, trace, write
from launching import launch, refusal, results
from PIL import Image

import trainkit as tk
from models.triplane.cameras import RIGS, frontal_camera, orbit_path
from models.triplane.direct import Planes, PlanesConfig
from models.triplane.lookup import plane_products
from models.triplane.model import Triplane, TriplaneConfig
from models.triplane.scene import render_scene, trace_scene
from models.triplane.stage import Stage, orbit_camera, orbit_rays, pixel_rays
from trainkit.tasks.triplane.capture import read_capture
from trainkit.tasks.triplane.rays import find_stage, rays_of
from trainkit.tasks.triplane.rendering import scene_of

SCRIPT = "fit_triplane.py"
PLAIN = dict(w=24, h=16, fl_x=30, fl_y=30, cx=12, cy=8)
BENT = dict(w=24, h=16, fl_x=30, fl_y=28, cx=12.7, cy=7.2, k1=-0.2, k2=0.05, p1=0.01, p2=-0.02)
FISHEYE = dict(w=24, h=16, fl_x=14, fl_y=14, cx=12, cy=8, k1=0.03, k2=0.01)


def capture_of(folder, longest=256):
    return read_capture(tk.DataOptions(data=str(folder)), longest)


def dialect(name, folder):
    """Twelve views. Returns each one's pose and the tracer's rays."""
    all_poses = list(poses(12))
    if name == "nerf":
        local = local_rays(**PLAIN)
        frames = [
            (f"v/r_{i:02}.png", f"./v/r_{i:02}", pose, trace(pose, local), {}) for i, pose in enumerate(all_poses)
        ]
        top = {"camera_angle_x": 2 * math.atan(12 / 30)}
        write(folder, top, frames[:9], "transforms_train.json")
        write(folder, top, frames[9:], "transforms_test.json")
        return [(pose, local) for pose in all_poses]
    if name == "instant-ngp":  # at twice the size of the images, from Windows, and with a frame that was deleted
        local = local_rays(**BENT)
        frames = [(f"v/{i:02}.png", f"v\\{i:02}.png", pose, trace(pose, local), {}) for i, pose in enumerate(all_poses)]
        doubled = {key: value if key[0] in "kp" else 2.0 * value for key, value in BENT.items()}
        write(
            folder, doubled | {"camera_angle_x": 1, "aabb_scale": 4}, [*frames, ("", "v/gone.jpg", np.eye(4), None, {})]
        )
        return [(pose, local) for pose in all_poses]
    lenses = [FISHEYE | {"fl_x": 14 + i / 4, "w": 24 - i % 2 * 4} for i in range(12)]
    local = [local_rays(**lens, fisheye=True) for lens in lenses]
    files = [f"images/{i:02}.png" for i in range(12)]
    frames = [(f, f, p, trace(p, r), lens) for f, p, r, lens in zip(files, all_poses, local, lenses, strict=True)]
    write(
        folder, {"camera_model": "OPENCV_FISHEYE", "train_filenames": files[:10], "val_filenames": files[10:]}, frames
    )
    return list(zip(all_poses, local, strict=True))


@pytest.mark.parametrize(("name", "held", "missing"), [("nerf", 3, 0), ("instant-ngp", 1, 1), ("nerfstudio", 2, 0)])
def test_each_dialect_gives_the_tracers_own_rays(name, held, missing, tmp_path):
    traced = dialect(name, tmp_path)
    capture = capture_of(tmp_path)
    assert (len(capture.fitted), len(capture.held), capture.missing) == (12 - held, held, missing)
    for view in (*capture.fitted, *capture.held):
        ((pose, local),) = [each for each in traced if np.allclose(each[0][:3, 3], view.pose[:, 3])]
        rays = rays_of([view], Stage(), "cpu")
        np.testing.assert_allclose(rays.directions, (local @ pose[:3, :3].T).reshape(-1, 3), atol=1e-5)
        pixels = trace(pose, local).reshape(-1, 4)
        np.testing.assert_array_equal(rays.colours, np.where(pixels[:, 3:] > 0, pixels[:, :3], 255))

    stage = find_stage(capture.fitted, [], [], None)
    np.testing.assert_allclose(stage.centre, CENTRE, atol=5e-3)
    np.testing.assert_allclose(stage.up, UP, atol=0.02)
    assert not stage.surroundings and stage.size > 2 * RADIUS


def test_a_phones_capture_has_a_background_a_box_to_the_cameras_and_an_upright_orbit(tmp_path, capsys):
    folder = phone_capture(tmp_path, 18, 32, count=20)
    turned = Image.open(folder / "images" / "0003.jpg")
    turned.getexif()[0x0112] = 6
    turned.save(folder / "images" / "0003.jpg", exif=turned.getexif())
    stage = find_stage(capture_of(folder, 16).fitted, [], [], None)
    assert "16" in capsys.readouterr().out and stage.surroundings and stage.size == pytest.approx(6, rel=0.2)
    assert stage.up @ UP > 0.99 and stage.sway < 0.9

    origins, directions = orbit_rays(stage, 0.0, 2)
    top_left, top_right, bottom_left, _ = (directions.double() @ stage.axes()).numpy()
    assert abs((top_right - top_left) @ UP) < 0.1 and (top_left - bottom_left) @ UP > 0.2
    cameras = np.array([pose[:3, 3] for pose in poses(20, 0.9, shake=0.06)])
    assert np.linalg.norm(stage.to_world(origins[0]).numpy() - cameras.mean(0)) < 0.8


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda top: top.pop("frames"), 'needs "frames"'),
        (lambda top: top["frames"][1].pop("file_path"), "frame 2 needs"),
        (lambda top: [top.pop(key) for key in ("fl_x", "fl_y", "camera_angle_x")], "needs a focal length"),
        (lambda top: top.update(cx="12"), "its cx should be a number"),
        (lambda top: top.update(w=32, h=48), "is for 32x48 pixels"),
        (lambda top: top.update(camera_model="EQUIRECTANGULAR"), "only OPENCV"),
        (lambda top: top["frames"][0].update(transform_matrix=np.ones((4, 4)).tolist()), "transposed"),
        (lambda top: top["frames"][0].update(transform_matrix=np.diag([1, 1, -1, 1]).tolist()), "not a rotation"),
        (lambda top: [frame.update(file_path="nowhere") for frame in top["frames"]], "0 are found"),
    ],
)
def test_a_malformed_transforms_json_is_named(change, cause, tmp_path):
    dialect("instant-ngp", tmp_path)
    top = results(tmp_path, "transforms.json")
    change(top)
    (tmp_path / "transforms.json").write_text(json.dumps(top), "utf-8-sig")
    with pytest.raises(tk.UserError, match=cause):
        capture_of(tmp_path)


@pytest.fixture(scope="module")
def sphere(tmp_path_factory):
    root = tmp_path_factory.mktemp("sphere")
    lens = dict(w=40, h=40, fl_x=60, fl_y=60, cx=20, cy=20)
    frames = [(f"{i}.png", f"{i}", pose, trace(pose, local_rays(**lens)), {}) for i, pose in enumerate(poses(40))]
    flags = ["--fit-steps", 250, "--rays", 1024, "--resolution", 64, "--samples", 64, "--output-dir", root / "run"]
    off_centre = ["--centre", *CENTRE + 0.15]
    launch(SCRIPT, "--data", write(root, lens, frames), *flags, *off_centre)
    return root


@pytest.mark.long
def test_a_fit_scores_its_held_out_views_and_skipping_changes_little(sphere):
    model = tk.load_model(sphere / "run", Planes)
    rays = rays_of(capture_of(sphere).held, model.config, "cpu")
    batch = rays.take(torch.arange(len(rays)), torch.full((len(rays), 8), 0.5))
    skipping, exact = (model(*batch[:3], skip).colour for skip in (True, False))
    for colours, tolerance in [(skipping, 0.05), (exact, 0.7)]:
        error = (colours - batch.colours / 255).square().mean().item()
        assert results(sphere / "run")["psnr"] == pytest.approx(-10 * math.log10(error), abs=tolerance)
    assert results(sphere / "run")["psnr"] > 23 and results(sphere / "run")["ssim"] > 0.85
    assert model.occupied.float().mean() < 0.3

    def gradients(fixed_shapes):
        model.fixed_shapes = fixed_shapes
        colours = model(*batch[:3], True).colour
        return colours, torch.autograd.grad(colours.square().mean(), [*model.density_planes.parameters()])

    torch.testing.assert_close(gradients(True), gradients(False), atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("count", [0, 500])
def test_the_cpus_lookup_matches_grid_sample(count):
    planes = torch.randn(3, 4, 5, 5, requires_grad=True)
    points = 2.8 * torch.rand(count, 3) - 1.4
    grids = torch.stack([points[:, pair] for pair in ([0, 1], [1, 2], [2, 0])])[:, None]
    both = plane_products(planes, points), torch.nn.functional.grid_sample(planes, grids, align_corners=False)
    ours, theirs = both[0], both[1].prod(0)[:, 0].T
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(each.sin().sum(), planes) for each in (ours, theirs)))


def test_planes_that_have_learnt_nothing_still_get_gradients_when_skipping():
    torch.manual_seed(0)
    model = Planes(PlanesConfig())
    model.find_empty_space()
    origins = torch.cat([torch.full((64, 1), -3.0), torch.rand(64, 2) - 0.5], 1)
    opacity = model(origins, torch.eye(3)[:1].expand(64, 3), torch.rand(64, 2), skip=True).opacity
    assert (opacity > 0).float().mean() > 0.9


def test_uniform_fog_is_rendered_by_beers_law_and_a_card_never_waits():
    model = Planes(PlanesConfig(resolution=8, samples=16))
    for level in model.density_planes.levels:
        level.data.zero_()
    rays = torch.tensor([[-3.0, 0, 0], [-3, 2, 0]]), torch.tensor([[1.0, 0, 0]] * 2), torch.rand(2, 2)
    for skip in (False, True):
        assert model(*rays, skip).opacity.tolist() == pytest.approx([1 - math.exp(-2 * math.exp(-2)), 0], abs=1e-6)
    model = Planes(PlanesConfig(resolution=8, samples=16, surroundings=True))
    model.to("meta").find_empty_space()
    model(*(each.to("meta") for each in rays), True).colour.sum().backward()  # picking samples out would fail here
    assert model.sky.grad.is_meta


@pytest.mark.parametrize(("flags", "processes"), [([], 1), (["glb"], 2)])
def test_the_mesh_of_a_sphere_has_its_centre_radius_and_colours(sphere, tmp_path, flags, processes):
    sizes = ["--image-size", 150, "--frames", 3, "--mesh-resolution", 48, "--output-dir", tmp_path]
    launch("render_triplane.py", "--model", sphere / "run", *sizes, "--mesh", *flags, processes=processes)
    orbit = Image.open(tmp_path / "orbit.gif")
    assert (orbit.size, orbit.n_frames) == ((300, 150), 3)
    (mesh,) = trimesh.load_scene(next(tmp_path.glob("mesh.*"))).geometry.values()  # without the node's turn
    np.testing.assert_allclose(mesh.center_mass, CENTRE, atol=0.03)
    assert np.linalg.norm(mesh.vertices - CENTRE, axis=1).mean() == pytest.approx(RADIUS, rel=0.06)
    assert mesh.volume == pytest.approx(4 / 3 * math.pi * RADIUS**3, rel=0.2)  # and so its faces look outward
    if not flags:
        points = (mesh.vertices - CENTRE) @ TURN
        expected = 0.5 + 0.4 * np.sin(6 * points + 3 * points[:, ::-1])
        assert np.abs(mesh.visual.vertex_colors[:, :3] / 255 - expected).mean() < 0.12


@pytest.mark.long
def test_a_vit_fit_is_rendered(tmp_path):
    flags = ["--smoke", "--fit-steps", 2, "--sr-module", "conv", "--output-dir", tmp_path / "run"]
    launch("smoke_triplane.py", *flags)
    launch("render_triplane.py", "--smoke", "--model", tmp_path / "run", "--size", 33, "--output-dir", tmp_path / "out")
    assert Image.open(tmp_path / "out" / "orbit.gif").size == (3 * 66, 3 * 33)
    assert "nothing solid" in refusal("render_triplane.py", "--smoke", "--mesh")


def test_the_machine_test_sends_a_transforms_json_here(sphere):
    assert "run fit_triplane.py" in refusal("smoke_triplane.py", "--data", sphere, "--fit-steps", 2)


def test_a_vits_rays_for_fusion_see_what_its_picture_does():
    sizes = {**asdict(RIGS["shapenet"]), "image_size": 8, "holds_tokens": True, "patch": 1, "width": 32}
    scene = scene_of(Triplane(TriplaneConfig(**sizes)))
    with torch.no_grad():
        picture = scene.picture(1, 8, 8)
        camera = orbit_path(RIGS["shapenet"], 8, True)[1, :12].view(3, 4).double()
        pose = scene.stage.pose_from_world(camera).float()
        colour, _ = scene.cast(*pixel_rays(pose, orbit_camera(scene.stage, 0, 8)[1]))
    torch.testing.assert_close(colour, picture.colour, atol=1e-4, rtol=0)
    torch.testing.assert_close((picture.points - pose[:, 3]).norm(dim=1) * 0.8, picture.depth)


def test_cameras_that_cannot_see_the_scene_stop_the_job(sphere, tmp_path):
    flags = ["--smoke", "--fit-steps", 1]
    assert "of the rays miss the scene's box" in refusal(SCRIPT, *flags, "--data", sphere, "--box-size", 0.2)
    camera = frontal_camera(RIGS["ffhq"])[0]
    camera[11] = 9
    assert "100% of the rays miss the box" in refusal("smoke_triplane.py", "--smoke", "--camera", *camera.tolist())
    camera[16:22] *= 512
    assert "look like pixels" in refusal("smoke_triplane.py", "--smoke", "--camera", *camera.tolist())


@pytest.mark.parametrize("name", RIGS)
def test_the_volume_renderer_draws_the_spheres_that_the_tracer_does(name):
    pair = [draw(frontal_camera(RIGS[name]), RIGS[name], 48).float() for draw in (render_scene, trace_scene)]
    assert (pair[0] - pair[1]).abs().mean() < 4 < pair[1].std()


def test_photos_that_are_stored_sideways_keep_their_up_and_a_sideways_walk_needs_a_centre(tmp_path, capsys):
    folder = phone_capture(tmp_path, 16, 16, count=20)
    top = results(folder, "transforms.json")
    for frame in top["frames"]:
        stored = Image.open(folder / frame["file_path"]).transpose(Image.Transpose.ROTATE_90)
        exif = Image.Exif()
        exif[0x0112] = 6
        stored.save(folder / frame["file_path"], exif=exif)
        x, y, z, origin = np.array(frame["transform_matrix"]).T
        frame["transform_matrix"] = np.stack([-y, x, z, origin], 1).tolist()  # the scene's top is at the stored left
    (folder / "transforms.json").write_text(json.dumps(top))
    views = capture_of(folder).fitted
    assert find_stage(views, [], [], None).up @ UP > 0.99 and "warning" not in capsys.readouterr().out

    for place, view in enumerate(views):
        wobble = torch.linalg.matrix_exp(0.05 * torch.tensor([[0.0, 0, 1], [0, 0, 0], [-1, 0, 0]]) * (-1) ** place)
        view.pose.copy_(torch.cat([wobble, torch.tensor([[place / 17], [0], [0]])], 1))
    with pytest.raises(tk.UserError, match="do not look at one place"):
        find_stage(views, [], [], None)
    assert find_stage(views, [0.5, 0, 2], [], None).centre == (0.5, 0, 2)


@pytest.fixture(scope="module")
def told(tmp_path_factory):
    """The model of a fit that is told what it would otherwise decide."""
    folder = tmp_path_factory.mktemp("told")
    flags = ["--exact", "--warmup-steps", 0, "--scene", "place", "--up", 1, 0, 0]
    launch(SCRIPT, "--smoke", "--fit-steps", 40, *flags, "--output-dir", folder)
    return tk.load_model(folder, Planes)


@pytest.mark.long
def test_an_exact_fit_marks_no_space_as_empty(told):
    assert told.occupied.all()
    skipping = copy.deepcopy(told)
    skipping.find_empty_space()
    assert not skipping.occupied.all()


def test_scene_overrules_a_plain_backdrop(told):
    assert told.config.surroundings


def test_up_becomes_the_stages_third_axis(told):
    assert told.config.axes()[2].tolist() == [1, 0, 0]
