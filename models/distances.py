"""How far one set of features is from another. Nothing here holds a matrix of all pairs.

Axes: n samples, m reference images, d features.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

__all__ = ["NEIGHBOURS", "Gaussian", "compare", "frechet_distance", "gaussian_of", "kernel_distance", "nearest"]

TILE = 1024  # rows of each set at a time
NEIGHBOURS = 3  # the k of Kynkäänniemi et al. 2019, as ADM's evaluation has it


class Gaussian(NamedTuple):
    mean: Tensor  # (d,) in float64, on the CPU
    covariance: Tensor


def gaussian_of(features: Tensor) -> Gaussian:
    mean = sum((block.cpu().double().sum(0) for block in features.split(TILE)), torch.zeros(())) / len(features)
    scatter = torch.zeros(len(mean), len(mean), dtype=torch.float64)
    for block in features.split(TILE):
        centred = block.cpu().double() - mean
        scatter.addmm_(centred.T, centred)
    return Gaussian(mean, scatter / (len(features) - 1))


def frechet_distance(one: Gaussian, other: Gaussian) -> float:
    """The square of it, as FID reports (Heusel et al. 2017)."""
    values, vectors = torch.linalg.eigh(one.covariance)
    root = vectors * values.clamp(min=0).sqrt()
    # This symmetric matrix has the eigenvalues of the product of the two covariances.
    shared = torch.linalg.eigvalsh(root.T @ other.covariance @ root).clamp(min=0).sqrt().sum()
    spreads = one.covariance.trace() + other.covariance.trace() - 2 * shared
    return max(0.0, ((one.mean - other.mean).square().sum() + spreads).item())


class _Tile(NamedTuple):
    """Some rows of a set. Distances subtract squared lengths, which loses less near the origin."""

    rows: slice
    centred: Tensor  # (rows, d), less a centre that all tiles share
    squares: Tensor  # (rows,) squared lengths of those
    offsets: Tensor  # (rows,): the product of two uncentred rows is that of the centred ones, plus both offsets


def _tiles(features: Tensor, centre: Tensor, first: int = 0) -> Iterator[_Tile]:
    for start in range(first, len(features), TILE):
        centred = features[start : start + TILE] - centre
        offsets = centred @ centre + centre @ centre / 2
        yield _Tile(slice(start, start + TILE), centred, centred.square().sum(1), offsets)


def _squared_distances(products: Tensor, one: _Tile, other: _Tile) -> Tensor:
    return torch.add(one.squares[:, None], products, alpha=-2).add_(other.squares)


def _kernel(products: Tensor, one: _Tile, other: _Tile) -> Tensor:
    """KID's cubic kernel (Bińkowski et al. 2018). It overwrites `products`."""
    return products.add_(one.offsets[:, None]).add_(other.offsets).div_(one.centred.shape[1]).add_(1).pow_(3)


def _total(values: Tensor) -> float:
    return values.sum(-1).cpu().double().sum().item()


def _within(features: Tensor, centre: Tensor) -> tuple[float, Tensor]:
    """The kernel's mean over pairs of different rows, and each row's squared distance to its third neighbour."""
    least = features.new_full((len(features), NEIGHBOURS + 1), torch.inf)  # the first is the row itself
    total = 0.0

    def note(rows: slice, distances: Tensor) -> None:
        least[rows] = torch.cat([least[rows], distances], 1).topk(NEIGHBOURS + 1, largest=False).values

    for one in _tiles(features, centre):
        for other in _tiles(features, centre, first=one.rows.start):  # each pair of tiles serves both ways
            products = one.centred @ other.centred.T
            distances = _squared_distances(products, one, other)
            kernel = _kernel(products, one, other)
            note(one.rows, distances)
            if other.rows == one.rows:
                total += _total(kernel.fill_diagonal_(0))
            else:
                note(other.rows, distances.T)
                total += 2 * _total(kernel)
    return total / (len(features) * (len(features) - 1)), least[:, -1]


def nearest(samples: Tensor, reference: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """(n, count) distances and positions in `reference`, the nearest first."""
    centre = reference[:TILE].mean(0)
    least = samples.new_full((len(samples), count), torch.inf)
    positions = torch.zeros_like(least, dtype=torch.long)
    for other in _tiles(reference, centre):
        for one in _tiles(samples, centre):
            distances = _squared_distances(one.centred @ other.centred.T, one, other)
            values, places = distances.topk(min(count, distances.shape[1]), largest=False)
            least[one.rows], kept = torch.cat([least[one.rows], values], 1).topk(count, largest=False)
            positions[one.rows] = torch.cat([positions[one.rows], other.rows.start + places], 1).gather(1, kept)
    return least.clamp(min=0).sqrt(), positions


def _pairwise_metrics(samples: Tensor, reference: Tensor) -> dict[str, float]:
    """KID over all pairs, precision and recall. One product of each pair of rows serves all three."""
    centre = reference[:TILE].mean(0)
    within_samples, sample_radii = _within(samples, centre)
    within_reference, reference_radii = _within(reference, centre)
    is_precise = torch.zeros(len(samples), dtype=torch.bool, device=samples.device)
    is_recalled = torch.zeros(len(reference), dtype=torch.bool, device=samples.device)
    between = 0.0
    for one in _tiles(samples, centre):
        for other in _tiles(reference, centre):
            products = one.centred @ other.centred.T
            distances = _squared_distances(products, one, other)
            # A point is covered if it is as near to a row of the other set as that row's third neighbour is.
            is_precise[one.rows] |= (distances <= reference_radii[other.rows]).any(1)
            is_recalled[other.rows] |= (distances <= sample_radii[one.rows, None]).any(0)
            between += _total(_kernel(products, one, other))
    return {
        "kid": within_samples + within_reference - 2 * between / (len(samples) * len(reference)),
        "precision": is_precise.sum().item() / len(samples),
        "recall": is_recalled.sum().item() / len(reference),
    }


def kernel_distance(samples: Tensor, reference: Tensor) -> float:
    """KID over all pairs: the value that a mean over random subsets tends to."""
    return _pairwise_metrics(samples, reference)["kid"]


def compare(samples: Tensor, reference: Tensor, gaussian: Gaussian | None = None) -> dict[str, float]:
    """(n, d) and (m, d), each of at least four rows. `gaussian` replaces the reference's own."""
    distance = frechet_distance(gaussian_of(samples), gaussian or gaussian_of(reference))
    return {"fd": distance, **_pairwise_metrics(samples, reference)}
