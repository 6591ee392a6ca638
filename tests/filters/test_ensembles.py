import numpy as np
import pymc as pm
import pytest
from scipy import sparse

import pymc_inverse as pmi
from tests.filters.cases import QUIET, assert_close, build_level_model, slow
from tests.support import compute_linear_posterior


@slow
@pytest.mark.parametrize(("draws", "radius", "bound"), [(40, None, 0.22), (10, 14, 0.26)])
def test_lorenz_96(draws, radius, bound):
    """Without localization, a filter of ten members diverges, with an error over 3."""
    model, transition, truth, observations = pmi.problems.lorenz_96(2000)
    taper = radius and pmi.filters.taper(range(40), range(40), radius, period=40)
    tracker = pmi.Filter(
        model, "ensemble", draws, transition, localisation=taper, smooth=True, **QUIET
    )
    tracker.update_series({"measured": observations})
    result = tracker.result()
    filtered, smoothed = (
        np.sqrt(((result[group]["x"][0] - truth) ** 2).mean("site"))[200:].mean()
        for group in ("filtered", "smoothed")
    )
    print(draws, filtered.item(), smoothed.item())
    assert smoothed < filtered < bound


@slow
def test_small_ensembles_are_independent_runs_with_no_evidence():
    idata = pmi.ensemble_inversion(5, chains=2, model=build_level_model(noise=0.1), **QUIET)
    assert set(idata.sample_stats) == {"n_evals", "n_failed", "n_stages"}
    assert not np.isin(*idata.posterior["u"].values).any()
    np.testing.assert_allclose(idata.posterior["u"].std("draw", ddof=1), 101**-0.5)
    np.testing.assert_array_equal(idata.stages["power"].max("stage"), 1)


@slow
def test_ensemble_inversion_with_failing_solver():
    matrix = np.random.default_rng(0).standard_normal((6, 3))
    data = matrix @ [0.5, -0.5, 0.2]
    mean, covariance = compute_linear_posterior(np.zeros(3), np.eye(3), matrix, 0.1, data)

    def run_inversion(limit):
        with pm.Model():
            solver = pmi.ForwardModel(lambda u: matrix @ u if u[0] < limit else np.nan, (6,))
            pm.Normal("y", solver(pm.Normal("u", shape=3)), 0.1, observed=data)
            idata = pmi.ensemble_inversion(**QUIET)
        assert idata.posterior.attrs["approximation"]
        assert idata.sample_stats["n_evals"] == 200 * idata.sample_stats["n_stages"] < 3000
        draws = idata.posterior["u"].values[0]
        return draws.mean(axis=0), draws.std(axis=0, ddof=1)

    assert_close("kalman", run_inversion(np.inf), mean, np.sqrt(np.diag(covariance)))
    with pytest.warns(UserWarning, match="evaluations failed"):
        assert_close("particle", run_inversion(1.0), mean, np.sqrt(np.diag(covariance)), 200)


@pytest.mark.parametrize("convert", [np.array, sparse.csr_array])
def test_complex_localization_raises(convert):
    weights = convert([[1 + 1j]])
    tracker = pmi.Filter(
        build_level_model(), "ensemble", 10, lambda x: x["u"], localisation=weights
    )
    with pytest.raises(TypeError, match="localisation of 'u' is complex"):
        tracker.update({"d": 1.0})
