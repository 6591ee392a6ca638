import numpy as np
import pymc as pm
import pymc.dims as pmd
import pytensor.tensor as pt
import pytest
from scipy import stats

import pymc_inverse as pmi
from tests.filters.cases import (
    NILE,
    QUIET,
    assert_close,
    assert_evidence,
    build_level_model,
    build_nile_filter,
    get_log_evidence,
    parametrize_methods,
    slow,
)
from tests.support import compute_linear_posterior, mark_slow_except


@parametrize_methods
def test_each_observation_counts_once(method):
    tracker = pmi.Filter(build_level_model(), method, 4000, **QUIET)
    assert get_log_evidence(tracker.result()) == 0
    for value in (1, 2, np.nan, 3):
        tracker.update({"d": value})
        tracker.update({})
    result = tracker.result()
    assert_close(method, result.filtered["u"][:, -1], 1.5, 0.5, 1000)
    assert_close(
        "particle", [result.posterior["u"].mean(), result.posterior["u"].std()], 1.5, 0.5, 1000
    )
    assert_evidence(method, result, -5.9499628, 10)
    assert ("approximation" in result.posterior.attrs) == (method == "ensemble")


def test_kalman_filter_matches_statsmodels_on_nile():
    tracker = build_nile_filter("kalman", smooth=True)
    tracker.update_series({"d": pmi.problems.nile_record()})
    result = tracker.result()
    assert get_log_evidence(result) == pytest.approx(-641.585578, abs=1e-6)
    np.testing.assert_array_equal(result.filtered["time"], NILE["year"])
    np.testing.assert_allclose(
        result.updates["log_likelihood"], NILE["loglik_increment"], atol=1e-6
    )
    for group in ("filtered", "smoothed"):
        mean, sd = result[group]["u"].values
        np.testing.assert_allclose(
            [mean, sd**2], [NILE[f"{group}_{k}"] for k in ("mean", "var")], 0, 1e-6
        )


@pytest.mark.parametrize("method", mark_slow_except(["ensemble", "particle"], quick=["ensemble"]))
def test_monte_carlo_filters_match_statsmodels_on_nile(method):
    tracker = build_nile_filter(method, 20_000, smooth=True)
    tracker.update_series({"d": NILE["volume"]})
    result = tracker.result()
    for group in ("filtered", "smoothed"):
        # The level shift in 1899 reduces the ESS to about 2% of the particles.
        expected = NILE[f"{group}_mean"], np.sqrt(NILE[f"{group}_var"])
        assert_close("particle", result[group]["u"], *expected, ess=20_000 / 50)
    assert_evidence("particle", result, -641.585578, 150)


@slow
@parametrize_methods
def test_time_varying_model_with_missing_and_resized_data(method, monkeypatch):
    rng = np.random.default_rng(0)
    matrices = [rng.standard_normal((n, 4)) for n in (3, 1, 0, 5, 2)]
    data = [a @ [1, 2, 3, 4] + 0.05 * rng.standard_normal(len(a)) for a in matrices]
    data[3][1] = np.nan
    with pm.Model(coords={"site": list("abc")}) as model:
        u = pm.Normal("u", 2, 1.5, shape=4)
        fit = pm.Deterministic(
            "fit", pm.Data("A", matrices[0], dims=("site", None)) @ u, dims="site"
        )
        pm.Normal("y", fit, 0.05, observed=pm.Data("d", data[0], dims="site"), dims="site")
    tracker = pmi.Filter(model, method, **QUIET)
    tracker.update({"A": matrices[0], "d": data[0]})
    with monkeypatch.context() as patch:
        patch.delattr("pymc_inverse.backends.numba._compile_to_address")  # forbid compilation
        tracker.update_series({"A": matrices[1:], "d": data[1:]})
    result, is_observed = tracker.result(), ~np.isnan(np.concatenate(data))
    a, y = np.vstack(matrices)[is_observed], np.concatenate(data)[is_observed]
    mean, covariance = compute_linear_posterior(np.full(4, 2.0), 2.25 * np.eye(4), a, 0.05, y)
    assert_close(method, result.filtered["u"][:, -1], mean, np.sqrt(np.diag(covariance)))
    marginal = stats.multivariate_normal(
        2 * a.sum(axis=1), 2.25 * a @ a.T + 0.0025 * np.eye(len(y))
    )
    assert_evidence(method, result, marginal.logpdf(y), 30)
    assert result.posterior["fit"].shape == (1, 1000, 2)
    np.testing.assert_array_equal(model["d"].get_value(), data[0])


@slow
@parametrize_methods
def test_correlated_noise_with_missing_component(method):
    covariance = np.array([[1.0, 0.8, 0.1], [0.8, 2.0, 0.5], [0.1, 0.5, 1.5]])
    with pm.Model():
        u = pm.Normal("u", shape=3)
        pm.MvNormal("y", u, covariance, observed=pm.Data("d", np.zeros(3)))
        tracker = pmi.Filter(method=method, **QUIET)
    tracker.update({"d": np.ma.array([1.0, 2.0, 99.0], mask=[0, 0, 1])})
    total = covariance[:2, :2] + np.eye(2)
    mean, variance = np.linalg.solve(total, [1, 2]), 1 - np.diag(np.linalg.inv(total))
    result = tracker.result()
    assert_close(method, result.filtered["u"][:, 0], [*mean, 0], np.sqrt([*variance, 1]))
    assert_evidence(method, result, stats.multivariate_normal.logpdf([1, 2], cov=total), 5)


def build_motion_model(noise):
    """A position with a velocity that drifts, and a fixed bias; the time steps are uneven."""
    with pm.Model() as model:
        position, _, bias = (
            pm.Normal("position"),
            pm.Normal("speed", 1, 1),
            pm.Normal("bias", 0, 0.5),
        )
        pm.Data("dt", 1.0)
        pm.Normal(
            "y", pt.stack([position + bias, position]), 0.7, observed=pm.Data("d", np.zeros(2))
        )

    def transition(state):
        speed = state["speed"] + (pm.Normal("acceleration", 0, noise) if noise else 0)
        return {"position": state["position"] + state["dt"] * state["speed"], "speed": speed}

    return model, transition


@slow
@parametrize_methods
@pytest.mark.parametrize("noise", [0.0, 0.3])
def test_smoothing_matches_the_joint_posterior(method, noise):
    steps, rng = np.array([9.0, 1, 0.5, 2, 1, 1]), np.random.default_rng(0)
    # Rows give the positions in terms of the first position and speed, the bias and the noise.
    position, speed, rows = np.eye(8)[0], np.eye(8)[1], [np.eye(8)[0]]
    for k, dt in enumerate(steps[1:]):
        position, speed = position + dt * speed, speed + noise * np.eye(8)[3 + k]
        rows.append(position)
    rows, prior_mean, prior = np.array(rows), np.eye(8)[1], np.diag([1, 1, 0.25, *[1] * 5])
    matrix = np.stack([rows + np.eye(8)[2], rows], axis=1).reshape(12, 8)
    data = matrix @ rng.multivariate_normal(prior_mean, prior) + 0.7 * rng.standard_normal(12)
    mean, covariance = compute_linear_posterior(prior_mean, prior, matrix, 0.7, data)
    model, transition = build_motion_model(noise)
    tracker = pmi.Filter(model, method, 20_000, transition, smooth=True, **QUIET)
    tracker.update_series({"d": data.reshape(6, 2), "dt": steps})
    tolerance_kind = "kalman" if method == "kalman" else "particle"
    expected = rows @ mean, np.sqrt(np.diag(rows @ covariance @ rows.T))
    assert_close(tolerance_kind, tracker.result().smoothed["position"], *expected, ess=1000)
    assert "acceleration" not in model.named_vars


@slow
def test_kalman_raises_for_nonlinear_model_unless_linearized():
    with pm.Model():
        u = pm.Normal("u", 1, 0.5)
        cube = pmi.ForwardModel(lambda u: u**3, shape=())
        pm.Normal("y", cube(u), 2, observed=pm.Data("d", 0.0))
        with pytest.raises(ValueError, match=r"'y' is not linear.*linearise=True"):
            pmi.Filter(method="kalman")
        tracker = pmi.Filter(method="kalman", linearise=True, **QUIET)
    tracker.update({"d": 2.0})
    result = tracker.result()
    np.testing.assert_allclose(result.filtered["u"][:, 0], [1 + 0.75 / 6.25, 0.4], rtol=1e-5)
    assert "approximation" in result.posterior.attrs
    with pytest.raises(ValueError, match="transition of 'u' is not linear"):
        pmi.Filter(build_level_model(), "kalman", transition=lambda state: pt.sin(state["u"]))


@slow
@parametrize_methods
def test_gaussian_field_as_state(method):
    x, kernel = np.linspace(0, 1, 6), pm.gp.cov.Matern32(1, 0.5)
    prior = kernel(x[:, None]).eval()
    with pm.Model():
        u = pmi.GaussianField("u", x, kernel, dims="x")
        pm.Normal("y", u[:2], 0.5, observed=pm.Data("d", np.zeros(2)))
        tracker = pmi.Filter(method=method, transition=lambda s: pt.roll(s["u"], 2), **QUIET)
    tracker.update_series({"d": [[1.0, 1.0], [-1.0, 0.0]]})
    mean, covariance = compute_linear_posterior(
        np.zeros(6), prior, np.eye(6)[[0, 1, 4, 5]], 0.5, [1, 1, -1, 0]
    )
    moments = tracker.result().filtered["u"].isel(time=-1)
    assert moments.dims == ("statistic", "x")
    exact = "particle" if method == "ensemble" else method  # its inflation is not quite one
    assert_close(exact, moments, np.roll(mean, 2), np.roll(np.sqrt(np.diag(covariance)), 2))


@slow
def test_constant_terms_count_once():
    with pm.Model():
        u = pm.Normal("u")
        pm.Normal("known", u, 1, observed=2.0)
        pm.Potential("penalty", -0.5 * (u - 1) ** 2)
        pm.Normal("y", u, 1, observed=pm.Data("d", 0.0))
        tracker = pmi.Filter(**QUIET)
    tracker.update_series({"d": [3.0, 4.0]})
    assert_close("particle", tracker.result().filtered["u"][:, -1], 2, np.sqrt(0.2))


@slow
@parametrize_methods
def test_named_dims(method):
    with pm.Model(coords={"x": range(2), "t": range(3)}):
        u = pmd.Normal("u", 0, 1, dims=("x",))
        data = pmd.Data("d", np.zeros((2, 3)), dims=("x", "t"))
        sds = pmd.as_xtensor(np.array([9.0, 1.0, 9.0]), dims=("t",))
        pmd.Normal("y", u, sds, observed=data, dims=("t", "x"))
        tracker = pmi.Filter(method=method, **QUIET)
    tracker.update({"d": [[np.nan, 2.0, np.nan], [np.nan] * 3]})
    assert_close(method, tracker.result().filtered["u"][:, 0], [1, 0], np.sqrt([0.5, 1]))


@pytest.mark.slow
@pytest.mark.parametrize("coarsen", [lambda x: np.round(x, 3), np.float32], ids=["text", "float32"])
def test_linearization_of_low_precision_solvers(coarsen):
    def run_filter(wrap):
        with pm.Model():
            predicted = wrap(lambda u: 280 + 2 * u)(pm.Normal("u"))
            pm.Normal("y", predicted, 0.3, observed=pm.Data("d", 0.0))
            transition = lambda s: wrap(lambda u: 0.9 * u)(s["u"]) + pm.Normal.dist(0, 0.5)
            tracker = pmi.Filter(None, "kalman", None, transition, linearise=True, **QUIET)
        tracker.update_series({"d": [np.nan, 281.0, 282.5, 279.0]})
        return tracker.result().filtered["u"]

    result = run_filter(lambda f: pmi.ForwardModel(lambda u: coarsen(f(u)), shape=()))
    np.testing.assert_allclose(result, run_filter(lambda f: f), atol=2e-3)  # two rounding steps
