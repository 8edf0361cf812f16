"""How far one set of features is from another. Nothing here holds a matrix of all pairs.

Axes: n samples, m reference images, d features.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

__all__ = ["NEIGHBOURS", "Gaussian", "compare", "frechet_distance", "gaussian_of", "kernel_distance", "nearest"]

BLOCK = 2**24  # pairs at a time
NEIGHBOURS = 3  # the k of Kynkäänniemi et al. 2019, as ADM's evaluation has it


class Gaussian(NamedTuple):
    mean: Tensor  # (d,) in float64, on the CPU
    covariance: Tensor


def gaussian_of(features: Tensor) -> Gaussian:
    mean = features.cpu().mean(0, dtype=torch.float64)
    scatter = torch.zeros(len(mean), len(mean), dtype=torch.float64)
    for block in features.split(4096):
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


def _blocks(rows: Tensor, columns: Tensor) -> tuple[Tensor, ...]:
    return rows.split(max(1, BLOCK // len(columns)))


def kernel_distance(samples: Tensor, reference: Tensor) -> float:
    """KID (Bińkowski et al. 2018), over all pairs: the value that a mean over random subsets tends to."""

    def kernel(products: Tensor) -> Tensor:
        return (products / samples.shape[1] + 1) ** 3

    def total(rows: Tensor, columns: Tensor) -> float:
        return sum(kernel(block @ columns.T).sum(1).cpu().double().sum().item() for block in _blocks(rows, columns))

    def mean_within(rows: Tensor) -> float:
        with_itself = kernel(rows.square().sum(1)).cpu().double().sum().item()
        return (total(rows, rows) - with_itself) / (len(rows) * (len(rows) - 1))

    between = total(samples, reference) / (len(samples) * len(reference))
    return mean_within(samples) + mean_within(reference) - 2 * between


def _distances(rows: Tensor, columns: Tensor) -> Iterator[Tensor]:
    centre = columns.mean(0)  # cdist subtracts squared lengths, which loses less near the origin
    columns = columns - centre
    return (torch.cdist(block - centre, columns) for block in _blocks(rows, columns))


def nearest(samples: Tensor, reference: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """(n, count) distances and positions in `reference`, the nearest first."""
    found = [block.topk(count, largest=False) for block in _distances(samples, reference)]
    return torch.cat([each.values for each in found]), torch.cat([each.indices for each in found])


def coverage(points: Tensor, manifold: Tensor) -> float:
    """The share of `points` that are as near to some row of `manifold` as that row's third neighbour is."""
    radii = nearest(manifold, manifold, NEIGHBOURS + 1)[0][:, -1]  # the first is the row itself
    inside = [(block <= radii).any(1) for block in _distances(points, manifold)]
    return torch.cat(inside).sum().item() / len(points)


def compare(samples: Tensor, reference: Tensor, gaussian: Gaussian | None = None) -> dict[str, float]:
    """(n, d) and (m, d), each of at least four rows. `gaussian` replaces the reference's own."""
    return {
        "fd": frechet_distance(gaussian_of(samples), gaussian or gaussian_of(reference)),
        "kid": kernel_distance(samples, reference),
        "precision": coverage(samples, reference),
        "recall": coverage(reference, samples),
    }
