"""The moment loss, against the distance that it stands for."""

import numpy as np
import pytest
import torch
from scipy.linalg import fractional_matrix_power

from models.moments import MomentLoss, second_moments

RIDGE = 0.05


def maps(seed, shift=0.0):
    stream = torch.Generator().manual_seed(seed)
    mixed = torch.randn(6, 4, 4, 5, generator=stream).double() @ torch.randn(5, 5, generator=stream).double()
    return mixed.permute(0, 3, 1, 2) + shift


def test_the_gap_is_that_of_the_whitened_means_and_covariances():
    real, fake = maps(0, 3.0), maps(1, 2.0)
    theirs, ours = (each.permute(0, 2, 3, 1).reshape(-1, 5).numpy() for each in (real, fake))
    covariance = np.cov(theirs.T, bias=True)
    whitening = fractional_matrix_power(covariance + RIDGE * covariance.trace() / 5 * np.eye(5), -0.5)
    white = (ours - theirs.mean(0)) @ whitening
    of_covariance = white.T @ white / len(white) - whitening @ covariance @ whitening
    expected = np.sqrt((of_covariance**2).sum() + 4 * (white.mean(0) ** 2).sum())

    criterion = MomentLoss(second_moments(real), RIDGE)
    assert criterion.gap_of(fake).norm().item() == pytest.approx(expected, rel=1e-4)
    assert criterion.gap_of(real).norm().item() == 0


def test_the_halves_of_a_batch_add_up_to_the_gradient_of_its_distance():
    criterion = MomentLoss(second_moments(maps(0)), RIDGE)
    fake = maps(1).requires_grad_()
    assert criterion(criterion.gap_of(fake)).item() == 0
    criterion.track(criterion.gap_of(fake))
    criterion.track(torch.full_like(criterion.gap, torch.inf))
    (expected,) = torch.autograd.grad(criterion.gap_of(fake).norm(), fake)
    for half in fake.chunk(2):
        (criterion(criterion.gap_of(half)) / 2).backward()
    torch.testing.assert_close(fake.grad, expected)
