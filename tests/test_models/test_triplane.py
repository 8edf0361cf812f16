"""The renderer against closed forms."""

import math
from dataclasses import replace

import pytest
import torch

from models.triplane.cameras import RIGS, camera_rays, check_camera, frontal_camera, share_in_box
from models.triplane.field import FieldDecoder, density_penalty, read_planes
from models.triplane.model import Triplane, TriplaneConfig
from models.triplane.render import draws, render

FFHQ = RIGS["ffhq"]
SMALL = TriplaneConfig(grid=3, width=16, heads=2, patch=2, image_size=8, chunk=20)
REGULARISERS = ["l1", "l1-alt", "monotonic-detach", "monotonic-fixed", "total-variation"]
every_rig = pytest.mark.parametrize("rig", RIGS.values(), ids=RIGS)


def look(density, rig, side):
    rays = camera_rays(frontal_camera(rig), side)
    return render(lambda p: (density(p), torch.full_like(p, 0.25)), rig, *rays, *draws(rig, rays[0], False)), rays


def ball(centre, radius):
    return lambda points: torch.where((points - torch.tensor(centre)).norm(dim=-1) < radius, 1000.0, -1000.0)


@pytest.mark.parametrize("rig", [*RIGS.values(), replace(FFHQ, n_fine=0)])
def test_one_ray_through_a_slab(rig):
    seen, _ = look(lambda points: torch.full(points.shape[:2], 1 + math.log(math.expm1(2))), rig, 1)
    length = rig.ray_end - rig.ray_start
    opacity = 1 - math.exp(-2 * length)
    assert seen.opacity.item() == pytest.approx(opacity, abs=1e-5)
    features = 2 * (0.25 * opacity + rig.white_back * (1 - opacity)) - 1
    assert seen.features.flatten().tolist() == pytest.approx([features] * 3, abs=1e-5)
    depth = rig.ray_start + length / (rig.n_coarse - 1) / 2 + 0.5 - length * (1 - opacity) / opacity
    assert seen.depth.item() == pytest.approx(depth, abs=1e-3)


@every_rig
def test_a_sphere_has_its_depth_and_outline(rig):
    seen, (origins, directions) = look(ball([0.0, 0, 0], 0.25), rig, 32)
    miss = torch.linalg.cross(origins, directions).norm(dim=-1)
    depth, inside = -(origins * directions).sum(-1) - (0.25**2 - miss**2).sqrt(), miss < 0.9 * 0.25
    assert seen.opacity[inside].min() > 0.999 and seen.opacity[miss > 0.25].max() < 1e-6
    assert (seen.depth - depth)[inside].abs().max() < (rig.ray_end - rig.ray_start) / (rig.n_coarse - 1) / 2
    share = math.pi * rig.focal**2 * 0.25**2 / (rig.radius**2 - 0.25**2)
    assert (seen.opacity > 0.5).float().mean().item() == pytest.approx(share, abs=0.02)


@every_rig
def test_empty_space_is_background_with_finite_depth_and_gradients(rig):
    level = torch.tensor(-1000.0, requires_grad=True)
    seen, _ = look(lambda points: level.expand(points.shape[:2]), rig, 3)
    (seen.features.sum() + seen.depth.sum() + seen.opacity.sum()).backward()
    assert (seen.features == (1 if rig.white_back else -1)).all() and level.grad.isfinite()
    assert (seen.depth > rig.ray_end).all() and seen.depth.isfinite().all()


@every_rig
def test_x_is_right_y_is_up_and_the_middle_ray_meets_the_pivot(rig):
    for centre, (rows, columns) in {(0.2, 0, 0): (0, 1), (0, 0.2, 0): (-1, 0)}.items():
        seen, (origins, directions) = look(ball(centre, 0.08), rig, 15)
        assert ((seen.opacity.view(15, 15) > 0.5).nonzero() - 7).sum(0).sign().tolist() == [rows, columns]
    assert torch.cosine_similarity(directions[0, 112], torch.tensor(rig.pivot) - origins[0, 112], 0) > 0.999999


def test_each_plane_is_read_along_its_axes():
    centres = (torch.arange(8) + 0.5) / 4 - 1
    planes = torch.stack(torch.meshgrid(centres, centres, indexing="xy")).expand(1, 3, 2, 8, 8)
    for axes, second in {"corrected": [0.2, 0.3], "eg3d": [0.1, 0.3]}.items():
        read = read_planes(planes, torch.tensor([[[0.1, 0.2, 0.3]]]), 2.0, axes)
        assert read.flatten().tolist() == pytest.approx([0.1, 0.2, *second, 0.3, 0.1], abs=1e-6)


@pytest.mark.parametrize("kind", REGULARISERS)
def test_regularisers_on_constant_and_sloping_density(kind):
    def penalty(slope, weight):
        planes = slope * torch.arange(4.0).expand(8, 3, 2, 4, 4)
        return density_penalty(lambda p: (slope * p[..., 2], p), planes, kind, weight, 0.01, 2.0).item()

    texel, mean_step = 2 / 256, math.sqrt(2 / math.pi)
    assert penalty(0, 0.25) == 0 == penalty(-1, 0)
    assert penalty(1, 0) == pytest.approx(10 * texel * kind.startswith("monotonic"), rel=1e-3)
    expected = {"l1": 0.01 * mean_step, "total-variation": 1}.get(kind, texel * mean_step)
    assert penalty(-1, 0.25) == pytest.approx(0.25 * expected, rel=0.03)


def test_only_the_detached_monotonic_term_pushes_density_up():
    for kind, expected in {"monotonic-detach": -10, "monotonic-fixed": 0}.items():
        level = torch.zeros((), requires_grad=True)
        density_penalty(lambda p, level=level: (level + p[..., 2], p), torch.zeros(1), kind, 0, 0, 1).backward()
        assert level.grad.item() == pytest.approx(expected, abs=1e-4)


def test_the_decoders_rate_factor_leaves_its_initial_function_alone():
    features, outputs = torch.randn(1, 3, 32, 5), []
    for factor in (1, 0.1):
        torch.manual_seed(1)
        outputs.append(FieldDecoder(lr_mul=factor)(features, 32))
    torch.testing.assert_close(*outputs)


def test_tokens_tile_the_planes_and_the_camera_conditions_them():
    model, tokens = Triplane(replace(SMALL, c_scale=2.0)).eval(), torch.randn(1, 9, 16)
    cameras = frontal_camera(FFHQ)
    rows = model.to_planes(model.norm(model.blocks(tokens + model.positions + model.pose(2 * cameras))))
    views = model(tokens, cameras, details=True)
    torch.testing.assert_close(views.planes[0, :, :, 2 + 1, 4 + 0].flatten(), rows[0, 1 * 3 + 2].view(2, 2, 96)[1, 0])
    assert views.features.shape == (1, 32, 8, 8) and views.samples.positions.shape == (1, 64, 72, 3)
    chosen = model(tokens, cameras, pixels=torch.tensor([[10, 63]])).image
    torch.testing.assert_close(chosen[..., 0], views.image.flatten(2)[..., [10, 63]])


@pytest.mark.parametrize("kind", REGULARISERS)
def test_the_model_runs_on_the_meta_device(kind):
    model = Triplane(replace(SMALL, c_scale=1.0, super_resolution=True, reg_type=kind)).to("meta")
    views = model(torch.zeros(2, 9, 16, device="meta"), torch.zeros(2, 25, device="meta"), regularise=True)
    (views.image.sum() + views.penalty).backward()
    assert (views.image.shape, views.image_raw.shape) == ((2, 3, 8, 8), (2, 3, 4, 4))
    assert all(parameter.grad.is_meta for parameter in model.parameters())


def test_impossible_cameras_are_named_and_a_distant_one_misses_the_box():
    good = frontal_camera(FFHQ)[0]
    expected = [1, 0, 0, 0, 0, -1, 0, 0, 0, 0, -1, 2.7, 0, 0, 0, 1, 4.2647, 0, 0.5, 0, 4.2647, 0.5, 0, 0, 1]
    assert good.tolist() == pytest.approx(expected, abs=1e-4)
    for camera, cause in [(0 * good, "focal"), (good / 0, "finite"), (2 * good, "orthonormal"), (good[1:], "25")]:
        with pytest.raises(ValueError, match=cause):
            check_camera(camera)
    assert share_in_box(good[None], FFHQ) > 0 == share_in_box(frontal_camera(replace(FFHQ, radius=4)), FFHQ)
