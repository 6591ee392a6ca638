"""The interface of GaussianField: means, dims, sizes and errors."""

import numpy as np
import pymc as pm
import pytensor
import pytest
import xarray as xr
from pymc.gp import cov as gp

from pymc_inverse.priors import GaussianField
from tests.priors.covariances import compile_covariance_columns, compile_function, get_latent_size

X, Y = np.linspace(0, 1, 4), np.array([2.0, 0.0, 1.0])
MATERN = gp.Matern32(1, 0.2)


@pytest.mark.parametrize(
    ("mean", "expected"),
    [
        (3, np.full((4, 3), 3.0)),
        (list(Y), np.tile(Y, (4, 1))),
        (pm.gp.mean.Linear(np.array([1.0, 10.0]), 5.0), 5 + X[:, None] + 10 * Y),
    ],
)
def test_means(mean, expected):
    with pm.Model() as model:
        field = GaussianField("u", (X, Y), gp.ExpQuad(2, 1.0), mean)
    np.testing.assert_allclose(
        compile_function(model, field)(np.zeros(get_latent_size(model))), expected
    )


def test_names_dims_and_a_random_mean_in_a_nested_model():
    with pm.Model(coords={"x": X}) as model, pm.Model("inner") as inner:
        mean = pm.Normal("m")
    field = GaussianField("u", (X, Y), gp.ExpQuad(2, 1.0), mean, dims=("x", "y"), model=inner)
    assert [rv.name for rv in model.free_RVs] == ["inner::m", "inner::u_white_"]
    assert model.named_vars_to_dims["inner::u"] == ("x", "y")
    assert model.coords["y"] == tuple(Y)
    zero = np.zeros(model.free_RVs[1].type.shape)
    np.testing.assert_allclose(compile_function(model, field)(2.0, zero), 2.0)


def test_single_precision():
    x = np.linspace(0, 1, 50, dtype="float32")
    with pytensor.config.change_flags(floatX="float32"), pm.Model() as model:
        field = GaussianField("u", x, MATERN, method="fft")
        column = compile_covariance_columns(model, [0])()[:, 0]
    assert field.dtype == "float32"
    r = np.sqrt(3) * x / 0.2
    np.testing.assert_allclose(column, (1 + r) * np.exp(-r), atol=1e-6)


def test_latent_size_is_bounded():
    axis = np.linspace(0, 1, 100)
    for points, cov, max_size in [
        (np.linspace(0, 1, 5000), gp.Matern52(1, 0.01), 5000),
        (axis, gp.ExpQuad(1, 0.5), 12),
        ((axis, axis), gp.ExpQuad(2, 0.5), 70),
        ((axis, axis), gp.Matern32(2, 0.01), 120**2),
    ]:
        with pm.Model() as model:
            GaussianField("u", points, cov)
        assert get_latent_size(model) <= max_size


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "ls", "growth"),
    [((10**6,), 10.0, 1), ((1000, 1000), 0.01, 1.5), ((1000, 1000), 5.0, 3), ((100,) * 3, 0.01, 2)],
)
def test_million_point_grid(shape, ls, growth):
    axes = tuple(np.linspace(0, 1, n) for n in shape)
    with pm.Model() as model:
        GaussianField("u", axes, gp.Matern32(len(shape), ls))
    assert get_latent_size(model) <= growth * 10**6
    r = np.sqrt(3) / ls * np.linalg.norm(pm.math.cartesian(*axes), axis=1)
    column = compile_covariance_columns(model, [0])()[:, 0]
    np.testing.assert_allclose(column, (1 + r) * np.exp(-r), rtol=0, atol=1e-7)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"points": [0, np.nan]}, "NaN or infinity"),
        ({"points": []}, "empty"),
        ({"points": ["a", "b"]}, "real numbers"),
        ({"points": [X, Y]}, "ragged"),
        ({"points": tuple(np.meshgrid(X, Y))}, "meshgrid"),
        ({"points": np.zeros((2, 2, 2))}, r"shape \(2, 2, 2\)"),
        ({"points": pytensor.shared(X)}, "not pm.Data"),
        ({"points": (X, Y)}, "input_dim=1, but the points have 2"),
        ({"cov": np.eye(4)}, "pm.gp.cov kernel"),
        ({"cov": gp.Matern32(1, -1.0)}, "length scale must be positive"),
        ({"cov": gp.Matern32(1, [1.0, 2.0])}, "`ls` has shape"),
        ({"cov": -2 * MATERN}, "not a valid variance"),
        ({"cov": MATERN + -0.9}, "positive semi-definite"),
        ({"cov": gp.Cosine(2, 1.3), "points": (X, Y)}, "positive semi-definite"),
        ({"mean": np.zeros((4, 1))}, r"shape \(4, 1\).*\(4,\)"),
        ({"mean": np.nan}, "`mean` contains NaN"),
        ({"mean": np.sin}, "pm.gp.mean"),
        ({"dims": ("a", "b")}, "do not match"),
        ({"dims": "y"}, "'y' has length 3, but there are 4"),
        ({"cov": gp.WhiteNoise(np.nan)}, "`sigma` of the kernel contains NaN"),
        ({"cov": gp.Linear(1, np.inf)}, "`c` of the kernel contains NaN"),
        ({"cov": gp.RatQuad(1, np.inf, 1.0)}, "`alpha` of the kernel contains NaN"),
        ({"cov": gp.Matern32(1, 1.0, active_dims=[1])}, "`active_dims`"),
        ({"cov": gp.Matern32(1, 1.0) + np.tri(4).T}, "not symmetric"),
        ({"points": np.ma.masked_greater(X, X[1])}, "contains NaN"),
        ({"mean": np.ma.masked_greater(X, X[1])}, "`mean` contains NaN"),
        ({"points": (np.arange(1e5),) * 2, "cov": gp.ExpQuad(2, 1e5)}, "10,000,000,000 points"),
        ({"method": "svd"}, "must be 'auto' or one of"),
        ({"method": "fft", "points": X**2}, "'fft' needs an even grid"),
        ({"method": "markov", "cov": gp.ExpQuad(1, 1.0)}, "'markov' needs"),
        (
            {"points": np.random.default_rng(0).random((10**5, 2)), "cov": gp.Matern12(2, 0.1)},
            "cannot represent this kernel on 100,000 points",
        ),
    ],
)
def test_invalid_input_raises_without_modifying_model(arguments, message):
    with pm.Model(coords={"y": Y}) as model, pytest.raises((ValueError, TypeError)) as error:
        GaussianField("u", **{"points": X, "cov": MATERN} | arguments)
    error.match(f"^GaussianField 'u': (?s:.*){message}")
    assert not model.named_vars


def test_labeled_mean_is_aligned_with_grid():
    mean = xr.DataArray(np.add.outer(X, 10 * X), {"a": X, "b": X})
    for given, expected in [(mean.T[::-1], mean), (mean[:, 0].drop_vars("b"), mean[:, [0] * 4])]:
        with pm.Model():
            field = GaussianField("u", (X, X), 0 * gp.ExpQuad(2, 1.0), given, dims=("a", "b"))
        np.testing.assert_allclose(pm.draw(field, mode="FAST_COMPILE"), expected)
