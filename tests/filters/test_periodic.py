"""Periodic unknowns in filters and ensemble inversion, against quadrature on the circle."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import stats

import pymc_inverse as pmi
from pymc_inverse.runtime.window import wrap_angles
from tests.filters.cases import QUIET, assert_close, get_log_evidence
from tests.support import mark_slow_except

GRID = np.linspace(-np.pi, np.pi, 1000, endpoint=False)
NOISE_SD, DRIFT_SD = 0.2, 0.1
CENTERS = mark_slow_except([0.0, 3.1], quick=[3.1])


def to_vector(angle):
    return np.stack([np.cos(angle), np.sin(angle)], axis=-1)


def simulate_data(center, length):
    return to_vector(center) + np.random.default_rng(0).normal(0, NOISE_SD, (length, 2))


def build_model(center, kappa, first=(1.0, 0.0), has_noisy_state=False):
    with pm.Model() as model:
        angle = pm.VonMises("a", center, kappa)
        predicted = pt.stack([pt.cos(angle), pt.sin(angle)])
        pm.Normal("y", predicted, NOISE_SD, observed=pm.Data("d", np.array(first)))
        if has_noisy_state:
            pm.Normal("z", pm.Normal("x"), 1, observed=pm.Data("e", 0.0))
    return model


def integrate_posterior(center, kappa, data, drifts=False):
    """Return the last posterior's circular mean and sd, and the log evidence."""
    mass, log_evidence = stats.vonmises.pdf(GRID, kappa, center) * 2 * np.pi / len(GRID), 0.0
    kernel = stats.norm.pdf(wrap_angles(GRID[:, None] - GRID), 0, DRIFT_SD) * 2 * np.pi / len(GRID)
    for time, value in enumerate(data):
        mass = kernel @ mass if drifts and time else mass
        mass = mass * stats.norm.pdf(value, to_vector(GRID), NOISE_SD).prod(axis=1)
        log_evidence += np.log(mass.sum())
        mass /= mass.sum()
    mean = np.angle(mass @ np.exp(1j * GRID))
    return mean, np.sqrt(mass @ wrap_angles(GRID - mean) ** 2), log_evidence


def get_offset_moments(result, mean):
    """Return the mean offset and the sd of the last `filtered` entry, and of the draws."""
    filtered = result["filtered"]["a"].values[:, -1]
    offsets = wrap_angles(result.posterior["a"].values - mean)
    return [(wrap_angles(filtered[0] - mean), filtered[1]), (offsets.mean(), offsets.std())]


def drift_angle(state):
    return {"a": pm.Normal.dist(state["a"], DRIFT_SD)}


def drift_and_wrap(state):
    return {"a": (drift_angle(state)["a"] + np.pi) % (2 * np.pi) - np.pi}


def advance_other(state):
    return {"x": pm.Normal.dist(0.5 * state["x"], 1)}


@pytest.mark.parametrize("seed", mark_slow_except(range(10), quick=[0]))
@pytest.mark.parametrize("center", CENTERS)
@pytest.mark.parametrize(
    "transition", mark_slow_except([None, drift_angle, advance_other], quick=[None])
)
def test_particle_filter_matches_quadrature(transition, center, seed):
    data = simulate_data(center, 12)
    mean, sd, log_evidence = integrate_posterior(0.0, 0.5, data, transition is drift_angle)
    model = build_model(0.0, 0.5, has_noisy_state=transition is advance_other)
    tracker = pmi.Filter(model, transition=transition, **QUIET | {"random_seed": seed})
    tracker.update_series({"d": data})
    result = tracker.result()
    for moments in get_offset_moments(result, mean):
        assert_close("particle", moments, 0.0, sd)
    # Each of the 12 updates adds a variance of at most 2 / 1,000.
    assert get_log_evidence(result) == pytest.approx(log_evidence, abs=4 * np.sqrt(24 / 1000))


@pytest.mark.parametrize("center", CENTERS)
@pytest.mark.parametrize(
    "transition", mark_slow_except([None, drift_and_wrap], quick=[drift_and_wrap])
)
@pytest.mark.parametrize("method", ["kalman", "ensemble"])
def test_gaussian_filter_matches_quadrature(method, transition, center):
    data = simulate_data(center, 12)
    mean, sd, log_evidence = integrate_posterior(center, 50, data, transition is not None)
    model, linearise = build_model(center, 50), method == "kalman"
    tracker = pmi.Filter(model, method, transition=transition, linearise=linearise, **QUIET)
    tracker.update_series({"d": data})
    result = tracker.result()
    for offset, actual_sd in get_offset_moments(result, mean):
        assert abs(offset) < 0.15 * sd
        assert actual_sd == pytest.approx(sd, rel=0.15)
    assert get_log_evidence(result) == pytest.approx(log_evidence, abs=0.3)


@pytest.mark.parametrize("center", CENTERS)
def test_ensemble_inversion_matches_quadrature(center):
    [value] = data = simulate_data(center, 1)
    mean, sd, _ = integrate_posterior(center, 50, data)
    result = pmi.ensemble_inversion(1000, model=build_model(center, 50, value), **QUIET)
    offsets = wrap_angles(result.posterior["a"].values - mean)
    assert_close("particle", (offsets.mean(), offsets.std()), 0.0, sd, ess=1000)


def test_gaussian_methods_raise_for_diffuse_angle():
    model, message = build_model(0.0, 0.5), "'a' is periodic with an sd of 1.*particle"
    with pytest.raises(ValueError, match=message):
        pmi.Filter(model, "ensemble", **QUIET)
    with pytest.raises(ValueError, match=message):
        pmi.Filter(model, "kalman", linearise=True, **QUIET)
    with pytest.raises(ValueError, match=message):
        pmi.ensemble_inversion(model=model, **QUIET)
