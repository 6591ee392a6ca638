"""The forward models. The table was computed with xsarsea 2.1.2 (Ifremer, MIT licence)."""

from pathlib import Path

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.gradient import verify_grad

from pymc_inverse import wind

SERIES = wind.CosineSeries.fit()
MODELS = pytest.mark.parametrize("forward", [wind.cmod5n, SERIES], ids=["cmod5n", "series"])


def test_cmod5n_matches_reference_table():
    path = Path(__file__).with_name("cmod5n_reference_xsarsea.csv")
    incidence, speed, phi, expected, _ = np.loadtxt(path, delimiter=",", skiprows=1).T
    assert incidence.max() > 57.1
    np.testing.assert_allclose(wind.cmod5n(speed, phi, incidence), expected, rtol=1e-10)
    symbolic = wind.cmod5n(pt.constant(speed), phi, incidence).eval(mode="FAST_COMPILE")
    np.testing.assert_allclose(symbolic, expected, rtol=1e-10)


@MODELS
@pytest.mark.parametrize("mode", ["FAST_COMPILE", pytest.param("NUMBA", marks=pytest.mark.slow)])
def test_gradients_are_finite_at_every_incidence_and_at_zero_wind(forward, mode):
    inputs = [pt.vector(name) for name in ("speed", "phi", "incidence")]
    sigma0 = forward(*inputs)
    function = pytensor.function(inputs, [sigma0, *pt.grad(sigma0.sum(), inputs)], mode=mode)
    incidences = [*np.linspace(10, 70, 61), 40 + 25 * 0.4971 / 0.725]  # the last is where s0 = 0
    grid = [a.ravel() for a in np.meshgrid([0, 1e-12, 0.1, 7, 80], [0.0, 77, 180], incidences)]
    values, *gradients = function(*grid)
    assert np.isfinite(gradients).all()
    np.testing.assert_allclose(values, forward(*grid), rtol=1e-10)


@MODELS
@pytest.mark.slow
def test_gradients_match_finite_differences(forward):
    point = [
        np.array([0.71, 6.33, 24.1]),
        np.array([20.0, 100, -140]),
        np.array([22.1, 41.3, 62.2]),
    ]
    scaled = lambda *inputs: pt.log(forward(*inputs))
    verify_grad(scaled, point, rng=np.random.default_rng(0), mode="FAST_COMPILE")


def test_fitted_series_matches_cmod5n():
    rng = np.random.default_rng(0)
    point = rng.uniform(2, 30, 5000), rng.uniform(0, 360, 5000), rng.uniform(18, 64, 5000)
    errors = SERIES(*point) / wind.cmod5n(*point) - 1
    assert errors.std() < 0.005  # a tenth of the model error


def test_series_interpolates_given_coefficients():
    terms = np.array([1, 0.2, 0.4, -0.1, 0.05])
    series = wind.CosineSeries([[terms, 3 * terms], [terms, 3 * terms]], [20, 60], [0, 10])
    expected = terms @ np.cos(np.arange(5) * np.radians(50))
    np.testing.assert_allclose(series([5, 99], 50, 33), [2 * expected, 3 * expected])
    assert np.isnan(series(np.nan, 50, 33))
    with pytest.raises(ValueError, match="evenly spaced"):
        wind.CosineSeries(np.ones((2, 3, 5)), [20, 60], [0, 1, 10])
    with pytest.raises(ValueError, match="decibels"):
        wind.CosineSeries(-np.ones((2, 2, 5)), [20, 60], [0, 1])
