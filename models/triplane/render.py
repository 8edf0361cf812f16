"""Volume rendering of any field: stratified samples, importance samples, and compositing."""

from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from models.triplane.cameras import Rig
from models.triplane.field import Field

__all__ = ["Rendered", "render"]


class Rendered(NamedTuple):
    features: Tensor  # (b, r, c), about [-1, 1]
    depth: Tensor  # (b, r), along the ray
    opacity: Tensor  # (b, r)
    # On request, as they are large. The coarse samples come first, then the fine ones as they were drawn.
    distances: Tensor | None = None  # (b, r, n)
    positions: Tensor | None = None  # (b, r, n, 3)
    densities: Tensor | None = None  # (b, r, n), raw
    weights: Tensor | None = None  # (b, r, n - 1), of the intervals between the sorted samples


def middles(values: Tensor) -> Tensor:
    return (values[..., :-1] + values[..., 1:]) / 2


def interval_weights(distances: Tensor, densities: Tensor) -> Tensor:
    """(..., n) sorted samples -> (..., n - 1): the share of the ray's light that each interval stops."""
    thickness = F.softplus(middles(densities) - 1) * distances.diff()
    before = F.pad(thickness[..., :-1].cumsum(-1), (1, 0))
    return -torch.expm1(-thickness) * (-before).exp()


@torch.no_grad()
def importance_samples(distances: Tensor, weights: Tensor, u: Tensor) -> Tensor:
    """A distance for each uniform draw in `u`, from the coarse weights, blurred and with a floor."""
    edges = middles(distances)
    mass = middles(torch.maximum(weights[..., :-1], weights[..., 1:])) + 0.01 + 1e-5
    cdf = F.pad((mass / mass.sum(-1, keepdim=True)).cumsum(-1), (1, 0))
    upper = torch.searchsorted(cdf, u.contiguous(), right=True).clamp(max=mass.shape[-1])
    low, high = cdf.gather(-1, upper - 1), cdf.gather(-1, upper)
    return edges.gather(-1, upper - 1).lerp(edges.gather(-1, upper), (u - low) / (high - low))


def march(
    field: Field, rig: Rig, details: bool, origins: Tensor, directions: Tensor, xi: Tensor, u: Tensor
) -> Rendered:
    def positions(distances: Tensor) -> Tensor:
        return torch.addcmul(origins[:, :, None], distances[..., None], directions[:, :, None])

    def probe(distances: Tensor) -> list[Tensor]:
        return [each.unflatten(1, distances.shape[1:]) for each in field(positions(distances).flatten(1, 2))]

    spacing = (rig.ray_end - rig.ray_start) / (rig.n_coarse - 1)
    distances = rig.ray_start + (torch.arange(rig.n_coarse, device=xi.device) + xi) * spacing
    densities, colours = probe(distances)
    if rig.n_fine:
        fine = importance_samples(distances, interval_weights(distances, densities.detach()), u)
        pairs = zip((distances, densities, colours), (fine, *probe(fine)), strict=True)
        distances, densities, colours = (torch.cat(pair, 2) for pair in pairs)

    ordered, order = distances.sort()
    weights = interval_weights(ordered, densities.gather(-1, order))
    # A sample has half the weight of each interval beside it. Sending that back spares sorting the colours.
    shares = torch.zeros_like(distances).scatter(-1, order, middles(F.pad(weights, (1, 1))))
    opacity = weights.sum(-1)
    colour = (shares[..., None] * colours).sum(2)
    if rig.white_back:
        colour = colour + (1 - opacity[..., None])
    depth = torch.where(opacity > 1e-12, (shares * distances).sum(-1) / opacity.clamp(min=1e-12), ordered[..., -1])
    extras = (distances, positions(distances), densities, weights) if details else ()
    return Rendered(2 * colour - 1, depth, opacity, *extras)


def draws(rig: Rig, rays: Tensor, random: bool) -> tuple[Tensor, Tensor]:
    """`xi` and `u` for rays (b, r, 3): uniform in training, evenly spaced in evaluation."""
    shape = rays.shape[:2]
    device = rays.device
    if random:
        return torch.rand(*shape, rig.n_coarse, device=device), torch.rand(*shape, rig.n_fine, device=device)
    evenly = (torch.arange(rig.n_fine, device=device) + 0.5) / max(1, rig.n_fine)
    return torch.full((1,), 0.5, device=device).expand(*shape, rig.n_coarse), evenly.expand(*shape, -1)


def render(
    field: Field,
    rig: Rig,
    origins: Tensor,
    directions: Tensor,
    xi: Tensor,
    u: Tensor,
    chunk: int = 0,
    details: bool = False,
) -> Rendered:
    """Rays (b, r, 3), and the draws that place their coarse and fine samples.

    With `chunk`, about that many rays are marched at a time, and again in backward, so memory does not grow with r.
    """
    march_chunk = partial(march, field, rig, details)
    size = max(1, chunk // len(origins))
    if not chunk or size >= origins.shape[1]:
        return march_chunk(origins, directions, xi, u)
    if torch.is_grad_enabled():
        march_chunk = partial(checkpoint, march_chunk, use_reentrant=False)
    parts = map(march_chunk, *(each.split(size, 1) for each in (origins, directions, xi, u)))
    return Rendered(*(torch.cat(column, 1) for column in zip(*parts, strict=True) if column[0] is not None))
