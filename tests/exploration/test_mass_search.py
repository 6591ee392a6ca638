"""The tempered search for posterior mass."""

import numpy as np

from pymc_inverse.exploration.mass_search import temper_population
from pymc_inverse.gaussian.reference import build_reference
from pymc_inverse.optimize import domain
from pymc_inverse.optimize.subspace import Subspace
from pymc_inverse.runtime.window import NO_WINDOW


def temper_gaussian(size):
    """Return the tempered sample, and the largest batch of rows that was evaluated."""
    prior, no_indices = build_reference(np.zeros(size), np.ones(size)), np.empty(0, dtype=int)
    batch_sizes = []

    def evaluate(points):
        batch_sizes.append(len(points))
        return -0.5 * (points**2).sum(axis=1) - 0.5 * ((points[:, 0] - 1) / 0.2) ** 2

    sample = temper_population(
        evaluate,
        domain.Domain(prior, no_indices, no_indices, no_indices),
        Subspace(np.eye(1, size), prior, prior),
        prior.mean[None],
        NO_WINDOW,
        4000,
        np.random.default_rng(0),
    )
    return sample, max(batch_sizes)


def test_tempering_does_not_depend_on_row_blocks(monkeypatch):
    expected, particle_count = temper_gaussian(10)
    monkeypatch.setattr(domain, "_MAX_BLOCK_ENTRIES", 2000)
    sample, block_size = temper_gaussian(10)
    assert block_size < particle_count / 2
    np.testing.assert_allclose(sample.coordinates, expected.coordinates)
    np.testing.assert_allclose(sample.log_evidence, expected.log_evidence)
