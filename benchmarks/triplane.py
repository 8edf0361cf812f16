"""A forward and backward pass of EG3D's renderer at 128x128 rays of 36 + 36 samples, and of the direct fit's."""

import io
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.harness import DEVICE, Comparison
from models.triplane.cameras import Rig, camera_rays, frontal_camera
from models.triplane.direct import Planes
from models.triplane.field import FieldDecoder, read_planes
from models.triplane.render import draws, importance_samples, middles, render
from trainkit import DataOptions, load_model
from trainkit.tasks.triplane.capture import read_capture
from trainkit.tasks.triplane.rays import rays_of


def literally(planes: Tensor, decoder: FieldDecoder, rig: Rig, rays: tuple[Tensor, ...]) -> Tensor:
    """The method step by step: two whole marches, and the colours sorted. It has our three colours."""
    origins, directions, xi, u = rays

    def field(t: Tensor) -> tuple[Tensor, Tensor]:
        points = (origins[:, :, None] + t[..., None] * directions[:, :, None]).flatten(1, 2)
        x = read_planes(planes, points, rig.box_warp, "corrected").mean(1).mT
        x = F.softplus(F.linear(x, decoder.w1 / 32**0.5, decoder.b1))
        y = F.linear(x, decoder.w2[:4] / 64**0.5, decoder.b2[:4]).unflatten(1, t.shape[1:])
        return y[..., 0], 1.002 * y[..., 1:].sigmoid() - 0.001

    def march(t: Tensor, s: Tensor, colours: Tensor) -> tuple[Tensor, Tensor]:
        alpha = 1 - (-F.softplus(middles(s) - 1) * t.diff()).exp()
        weights = alpha * F.pad(1 - alpha + 1e-10, (1, 0), value=1).cumprod(-1)[..., :-1]
        return weights, (weights[..., None] * (colours[:, :, :-1] + colours[:, :, 1:]) / 2).sum(2)

    steps = torch.arange(rig.n_coarse, device=DEVICE) + xi
    coarse = rig.ray_start + steps * (rig.ray_end - rig.ray_start) / (rig.n_coarse - 1)
    first = field(coarse)
    fine = importance_samples(coarse, march(coarse, *first)[0], u)
    s, colours = (torch.cat(pair, 2) for pair in zip(first, field(fine), strict=True))
    t, order = torch.cat([coarse, fine], 2).sort()
    return 2 * march(t, s.gather(2, order), colours.gather(2, order[..., None].expand_as(colours)))[1] - 1


def comparisons() -> Iterator[Comparison]:
    rig, decoder = Rig(), FieldDecoder().to(DEVICE)
    planes = torch.randn(1, 3, 32, 224, 224, device=DEVICE, requires_grad=True)
    origins, directions = camera_rays(frontal_camera(rig).to(DEVICE), 128)
    rays = origins, directions, *draws(rig, origins, random=True)

    def ours(chunk: int) -> Tensor:
        laid_out = planes.permute(0, 1, 3, 4, 2).contiguous().permute(0, 1, 4, 2, 3)
        return render(
            lambda p: decoder(read_planes(laid_out, p, rig.box_warp, "corrected"), 3), rig, *rays, chunk
        ).features

    def step(chunk: int) -> None:
        ours(chunk).square().mean().backward()

    def baseline() -> None:
        literally(planes, decoder, rig, rays).square().mean().backward()

    with torch.no_grad():
        torch.testing.assert_close(ours(2048), literally(planes, decoder, rig, rays), atol=1e-3, rtol=0)
    name = "reimplementation: the method step by step"
    yield Comparison("EG3D's renderer", name, baseline, partial(step, 0), rounds=5)
    yield Comparison("EG3D's renderer, recomputed in chunks", name, baseline, partial(step, 2048), rounds=5)
    yield direct_fit()


def direct_fit() -> Comparison:
    """On the built-in scene, fitted for long enough to know its empty space."""
    script = Path(__file__).parents[1] / "scripts" / "fit_triplane.py"
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()):
        subprocess.run(
            [sys.executable, script, "--fit-steps=150", "--log-dir", folder], capture_output=True, check=True
        )
        model = load_model(folder, Planes).to(DEVICE)
        views = rays_of(read_capture(DataOptions(data="scene"), 256).fitted, model.config, DEVICE)
    rays = views.take(torch.randint(len(views), (4096,)), torch.rand(4096, 8))

    def step(skip: bool) -> None:
        model(rays.origins, rays.directions, rays.jitter, skip).colour.square().mean().backward()

    return Comparison(
        "Direct fit, 4,096 rays", "ablation: --exact", partial(step, False), partial(step, True), rounds=5
    )
