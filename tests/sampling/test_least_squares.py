import numpy as np
import pymc as pm
import pytest
from scipy import optimize, special

import pymc_inverse as pmi

x = np.linspace(0, 1, 40)
MATRIX = np.exp(-0.5 * ((x[:, None] - x) / 0.06) ** 2) / 6
NOISE = 0.01
DATA = MATRIX @ np.sin(7 * x) + NOISE * np.random.default_rng(0).standard_normal(40)
LEFT, SINGULAR, RIGHT = np.linalg.svd(MATRIX / NOISE)
WEIGHTS = np.geomspace(1e-3, 1e4, 20_001)


def build_blur_model(black_box=False, noise=NOISE):
    with pm.Model() as model:
        u = pm.Normal("u", shape=40)
        predicted = pmi.ForwardModel(MATRIX.dot, 40)(u) if black_box else MATRIX @ u
        pm.Normal("y", predicted, noise, observed=DATA)
    return model


def solve_tikhonov(weight):
    """Return the solution, misfit, penalty and degrees of freedom, by the SVD."""
    gains = SINGULAR**2 / (SINGULAR**2 + np.asarray(weight)[..., None])
    projected = LEFT.T @ DATA / NOISE
    u = (gains * projected / SINGULAR) @ RIGHT
    return u, (((1 - gains) * projected) ** 2).sum(-1), (u**2).sum(-1), gains.sum(-1)


@pytest.mark.parametrize(("weight", "black_box"), [(1.0, False), (0.03, False), (7, True)])
def test_fixed_weight_matches_tikhonov(weight, black_box):
    result = pmi.least_squares(weight, model=build_blur_model(black_box))
    u, misfit, penalty, _ = solve_tikhonov(weight)
    np.testing.assert_allclose(result["u"], u, atol=1e-4)
    assert (result.attrs["misfit"], result.attrs["penalty"]) == pytest.approx(
        (misfit, penalty), 1e-4
    )


def test_discrepancy_principle():
    result = pmi.least_squares("discrepancy", model=build_blur_model())
    assert solve_tikhonov(result.attrs["weight"])[1] == pytest.approx(40, rel=1e-4)
    with pytest.raises(ValueError, match="noise level may be too low"):
        pmi.least_squares("discrepancy", model=build_blur_model(noise=NOISE / 10))


@pytest.mark.slow
def test_generalized_cross_validation():
    _, misfit, _, dof = solve_tikhonov(WEIGHTS)
    expected = WEIGHTS[np.argmin(misfit / (40 - dof) ** 2)]
    assert pmi.least_squares("gcv", model=build_blur_model()).attrs["weight"] == pytest.approx(
        expected, rel=0.01
    )


@pytest.mark.slow
def test_l_curve_corner():
    dx, dy = np.gradient(np.log(solve_tikhonov(WEIGHTS)[1:3]), axis=1)
    expected = WEIGHTS[
        np.argmax((dx * np.gradient(dy) - dy * np.gradient(dx)) / np.hypot(dx, dy) ** 3)
    ]
    result = pmi.least_squares("l_curve", model=build_blur_model())
    # The corner is interpolated between weights half a decade apart.
    assert abs(np.log10(result.attrs["weight"] / expected)) < 0.25
    path = result["path"]
    np.testing.assert_allclose(path["misfit"], solve_tikhonov(path["weight"].values)[1], rtol=1e-3)


@pytest.mark.slow
def test_count_data_use_the_deviance():
    counts = np.array([0, 3, 40])
    with pm.Model():
        pm.Poisson("y", pm.math.exp(pm.Normal("u", shape=3)), observed=counts)
        result = pmi.least_squares("discrepancy")
    u = optimize.fsolve(lambda u: counts - np.exp(u) - result.attrs["weight"] * u, np.ones(3))
    np.testing.assert_allclose(result["u"], u, atol=1e-3)
    assert 2 * special.kl_div(counts, np.exp(u)).sum() == pytest.approx(3, rel=1e-3)


def test_rules_need_a_gaussian_prior():
    with pm.Model(), pytest.raises(ValueError, match="needs Gaussian priors"):
        pm.Normal("y", pm.Logistic("u", shape=2), observed=[1.0, 2.0])
        pmi.least_squares("gcv")


def build_mirrored_model():
    """Return a bimodal model whose dominant mode has u > 0."""
    with pm.Model() as model:
        u = pm.Normal("u", 0.5, 1)
        pm.Normal("y", pmi.ForwardModel(np.square, ())(u), 0.05, observed=1)
    return model


@pytest.mark.parametrize(("initvals", "expected"), [({"u": -0.01}, -1), (None, 1)])
def test_initvals_make_the_fit_local(initvals, expected):
    result = pmi.least_squares(model=build_mirrored_model(), initvals=initvals)
    assert result["u"] == pytest.approx(expected, abs=0.005)


def test_start_at_a_stationary_point():
    with pm.Model():
        u = pm.Normal("u", shape=2)
        solver = pmi.ForwardModel(lambda u: np.array([u[0], u[1] ** 2]), 2)
        pm.Normal("y", solver(u), 0.01, observed=[2, 1])
        result = pmi.least_squares(initvals={"u": np.array([1.0, 0.0])})
    np.testing.assert_allclose(np.abs(result["u"]), [2, 1], atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("black_box", [False, True])
@pytest.mark.parametrize(
    "variant", ["vague", "uniform", "unknown_noise", "student_t", "zero_residual"]
)
def test_badly_scaled_fit_in_other_forms(variant, black_box):
    def predict(b):
        return b[0] * (1 - np.exp(-b[1] * x))

    x, truth, noise = np.linspace(70, 760, 14), np.array([240, 5.5e-4]), 0.1
    errors = np.random.default_rng(0).normal(0, noise, 14) * (variant != "zero_residual")
    data = predict(truth) + errors
    loss = {"loss": "cauchy", "f_scale": 2 * noise} if variant == "student_t" else {}
    options = {"x_scale": truth, "ftol": 1e-14, "xtol": 1e-14, "gtol": 1e-14} | loss
    expected = optimize.least_squares(lambda b: predict(b) - data, truth, "cs", **options).x
    with pm.Model():
        if variant == "uniform":
            b = pm.Uniform("b", 0, [1e3, 1e-2])
        else:
            b = pm.Normal("b", 0, 1e6, shape=2) if variant == "vague" else pm.Flat("b", shape=2)
        mean = pmi.ForwardModel(predict, 14)(b) if black_box else predict(b)
        if variant == "student_t":
            pm.StudentT("y", 4, mu=mean, sigma=noise, observed=data)
        else:
            sd = pm.HalfFlat("sd") if variant == "unknown_noise" else noise
            pm.Normal("y", mean, sd, observed=data)
        initvals = {"b": np.array([500, 1e-4])}
        solution, fit = pmi.least_squares(initvals=initvals), pmi.laplace(10, initvals=initvals)
    # The log Jacobian of the interval transform shifts a mode by about 0.01 sds.
    for result in (solution["b"], fit["mode"]["b"]):
        assert np.max(np.abs(result - expected) / fit["sd"]["b"]) < 0.02
