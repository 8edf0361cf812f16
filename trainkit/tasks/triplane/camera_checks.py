"""Signs of wrong cameras: in their numbers before a fit, and in the views that it cannot explain afterwards."""

import math
import shlex
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F

from models.pixels import psnr
from models.triplane.direct import Planes
from models.triplane.poses import find_strays, flipped, inverted, inward_error
from trainkit.errors import UserError, say
from trainkit.seeds import generator
from trainkit.tasks.triplane.rays import RaySet
from trainkit.tasks.triplane.rendering import RAYS_AT_ONCE
from trainkit.tasks.triplane.views import View

OR_TRUST = "If the cameras are right, add --trust-cameras"
USUAL_VIEW = (1, 130)  # degrees across the longer side, which the widest rectilinear lenses have
UNEQUAL_FOCALS = 1.2  # a mixed-up aspect ratio gives 4 / 3 or more
INWARD = math.radians(20)  # cameras that typically miss one point by less than this look at it
STRIPS_PER_VIEW = 128
STRIPS_ACROSS = 24
FAR_WORSE = 7  # dB below the median view
NOTICEABLE = 0.05  # share of the photos' variance, below which a view is good however the others do
UNEXPLAINED = 0.15  # and above which a whole fit is bad
SHORT_FIT = 100  # steps, in which right cameras may not get below that either
NAMES_SHOWN = 10


def named(views: list[View]) -> str:
    """As words of a command line."""
    return shlex.join(view.name for view in views[:NAMES_SHOWN]) + " ..." * (len(views) > NAMES_SHOWN)


def check_lenses(views: list[View]) -> None:
    fix = f"give the true angle across the image's width as --field-of-view DEGREES. {OR_TRUST}"
    pinholes = [view for view in views if not view.lens.fisheye]
    angles = [
        2 * math.atan(max(each.lens.width / each.lens.fx, each.lens.height / each.lens.fy) / 2) for each in pinholes
    ]
    for view, angle in zip(pinholes, map(math.degrees, angles), strict=True):
        fault = f"the focal length of {view.name} gives a field of view of {angle:.3g} degrees"
        if not USUAL_VIEW[0] < angle < USUAL_VIEW[1]:
            raise UserError(f"{fault}. It may be in millimetres, and should be in pixels: {fix}")
    if unequal := [view for view in views if abs(math.log(view.lens.fy / view.lens.fx)) > math.log(UNEQUAL_FOCALS)]:
        ratio = unequal[0].lens.fy / unequal[0].lens.fx
        raise UserError(f"the focal lengths of {unequal[0].name} are unequal: fl_y is {ratio:.3g} times fl_x, so {fix}")


def check_poses(views: list[View], axes: str, world_to_camera: bool) -> set[str]:
    """Stops if another convention fits far better, and returns the names of stray views.

    `axes` and `world_to_camera` are how the poses were read. A ring of cameras that look outward has the same numbers
    as one with other axes, so that is not corrected unasked.
    """
    poses = torch.stack([view.pose for view in views])
    if len(views) >= 4 and inward_error(poses) > INWARD:
        other_axes = f"--camera-axes {'opencv' if axes == 'opengl' else 'opengl'}"
        other_way = f"--world-to-camera{' no' * world_to_camera}"
        inverse = flipped(inverted(flipped(poses))) if axes == "opengl" else inverted(poses)
        behind = "the cameras' axes meet behind them, as when OpenCV's axes and OpenGL's are mixed up"
        backward = "the cameras look at one place only when their matrices are inverted"
        guesses = [
            (inward_error(flipped(poses)), behind, other_axes),
            (inward_error(inverse), backward, other_way),
            (inward_error(flipped(inverse)), backward, f"{other_way} {other_axes}"),
        ]
        error, fault, flags = min(guesses)
        if error < INWARD:
            raise UserError(f"{fault}: give {flags}. {OR_TRUST}")
    strays = [view for view, is_stray in zip(views, find_strays(poses), strict=True) if is_stray]
    if strays:
        say(f"note: these cameras stand far off or look away, and are left out: {named(strays)}. {OR_TRUST}")
    return {view.name for view in strays}


@torch.no_grad()
def judge_fit(model: Planes, rays: RaySet, views: list[View], skip: bool, steps: int, trusted: bool) -> dict[str, Any]:
    """The metrics of a sample of each training view's rays. Stops if the fit explains them badly."""
    pixels = rays.views.bincount(minlength=len(views)).tolist()
    random = generator("judge")
    strips = []
    for view, count, end in zip(views, pixels, accumulate(pixels), strict=True):
        length = min(count, max(1, view.lens.width // STRIPS_ACROSS))
        starts = end - count + torch.randint(count - length + 1, (STRIPS_PER_VIEW, 1), generator=random)
        strips.append(starts + torch.arange(length))
    indices = torch.cat([each.flatten() for each in strips])
    *sample, colours = rays.take(indices, torch.full((len(indices), 2), 0.5))
    chunks = zip(*(each.split(RAYS_AT_ONCE) for each in sample), strict=True)
    pairs = torch.stack([torch.cat([model(*chunk, skip).colour for chunk in chunks]), colours / 255])
    rows = []
    for pair in pairs.split([each.numel() for each in strips], 1):
        # The strips' means are compared too, as no short fit has the fine texture of a carpet.
        ours, photo = pair.unflatten(1, (STRIPS_PER_VIEW, -1)).mean(2)
        rows.append(torch.stack([F.mse_loss(*pair), F.mse_loss(ours, photo), photo.var(0).mean()]))
    error, coarse_error, variance = torch.stack(rows).cpu().T
    unexplained = (coarse_error.median() / variance.median().clamp(min=1e-6)).item()
    are_poor = (error > 10 ** (FAR_WORSE / 10) * error.median()) & (coarse_error > NOTICEABLE * variance.median())
    poor = [view for view, is_poor in zip(views, are_poor, strict=True) if is_poor]
    if poor:
        say(
            f"warning: training views, {len(poor)} of {len(views)}, stay over {FAR_WORSE} dB below the rest. Their "
            f"cameras may be wrong, or something moved. To leave them out, give --skip-views {named(poor)}"
        )
    if unexplained > UNEXPLAINED:
        fault = f"the fit leaves {unexplained:.0%} of its own training views' variance unexplained"
        if steps < SHORT_FIT:
            say(f"note: {fault}. After so few steps that may be normal, or else the poses are wrong")
        elif not trusted:
            advice = f"find them with pose_photos.py. {OR_TRUST}, which finishes this fit"
            raise UserError(f"{fault}, so the poses or focal lengths are likely wrong: {advice}")
    return {"train_psnr": psnr(error), "unexplained": unexplained, "poor_views": [view.name for view in poor]}
