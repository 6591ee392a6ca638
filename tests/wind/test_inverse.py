from pathlib import Path

import numpy as np
import pytest
from scipy.special import logsumexp

from pymc_inverse import wind
from pymc_inverse.wind.swath import read_cells

FIXTURE = Path(__file__).with_name("network_version_1.npz")
AXIS = np.linspace(-32, 32, 321)
GRID = np.stack(np.meshgrid(AXIS, AXIS), axis=-1).reshape(-1, 2)


def evaluate_posterior_on_grid(likelihood, site):
    """Return the log of likelihood times the training distribution, in each box of the grid."""
    prior = -(GRID**2).sum(axis=1) / 2 / 81 + np.log(0.2**2 / (2 * np.pi * 81))
    return likelihood.evaluate(site, GRID) + prior


@pytest.mark.parametrize(("instrument", "cells"), [("ers", [2, 10, 18]), ("ascat", [2, 19, 35])])
def test_network_matches_forward_model(instrument, cells):
    """Both sides of the track, which checks the conventions as well as the training."""
    prior = wind.Prior(1, 10, 0.5, 6)
    swath = wind.simulate(instrument=instrument, rows=4, cells=cells, prior=prior, random_seed=0)
    forward, inverse = (
        likelihood_class().build_site_likelihood(read_cells(swath))
        for likelihood_class in (wind.ForwardLikelihood, wind.InverseLikelihood)
    )
    distances = []
    for site in range(12):
        exact, network = (
            evaluate_posterior_on_grid(likelihood, site) for likelihood in (forward, inverse)
        )
        if np.hypot(*GRID[exact.argmax()]) > 4:  # slower winds are finer than the grid
            assert logsumexp(network) == pytest.approx(0, abs=0.02)  # p(v | s) is normalised
            distances.append(1 - np.exp((exact - logsumexp(exact) + network) / 2).sum())
    assert len(distances) > 5
    assert np.mean(distances) < 0.05


def test_component_count_matches_held_out_scores():
    network = wind.Network.load()
    sizes, scores = network.held_out.T
    assert network.n_components == sizes[scores > scores.max() - 0.03].min()


def test_format_1_network_loads(tmp_path):
    beams = np.array([[0.02, 0.05, 0.012]]), np.array([[45.0, 35, 45]]), np.array([70.0])
    wind.Network.load(FIXTURE).save(tmp_path / "copy")
    mixtures = wind.Network.load(tmp_path / "copy").compute_mixtures(*beams)
    expected = [4.3428683, 4.9080972, -12.694048, 0.45617974, -0.097475818, 0.6155426]
    np.testing.assert_allclose(mixtures[0, 0], expected, rtol=1e-6)
    np.savez(tmp_path / "later.npz", format=2)
    with pytest.raises(ValueError, match="upgrade"):
        wind.Network.load(tmp_path / "later.npz")
