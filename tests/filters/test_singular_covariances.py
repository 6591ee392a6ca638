import numpy as np
import pymc as pm
import pytest

import pymc_inverse as pmi
from tests.filters.cases import QUIET, assert_close, slow

RANK_ONE = np.array([[0.25, 0.5], [0.5, 1.0]])
DYNAMICS = np.array([[1.0, 1.0], [0.0, 1.0]])
DATA = np.array([0.3, 1.2, 2.9, 3.5, 5.8, 7.1])
# By name: the distribution of a 2-vector about a mean, and its covariance.
DISTRIBUTIONS = {
    "regular": (lambda mean: pm.Normal.dist(mean, [1.0, 1.0]), np.eye(2)),
    "svd": (lambda mean: pm.MvNormal.dist(mean, RANK_ONE, method="svd"), RANK_ONE),
    "eigh": (lambda mean: pm.MvNormal.dist(mean, RANK_ONE, method="eigh"), RANK_ONE),
    "cholesky": (lambda mean: pm.MvNormal.dist(mean, RANK_ONE), RANK_ONE),
    "factor": (lambda mean: pm.MvNormal.dist(mean, chol=np.array([[0.5, 0], [1, 0]])), RANK_ONE),
    "zero_row": (lambda mean: pm.MvNormal.dist(mean, np.diag([0.0, 1])), np.diag([0.0, 1])),
    "zero_sd": (lambda mean: pm.Normal.dist(mean, [0.0, 1.0]), np.diag([0.0, 1])),
    "zero": (lambda mean: pm.Normal.dist(mean, [0.0, 0.0]), np.zeros((2, 2))),
}


def condition_path(initial, process):
    """Return the smoothed means and sds of the full trajectory, from its joint Gaussian."""
    length = len(DATA)
    powers = [np.linalg.matrix_power(DYNAMICS, k) for k in range(length)]
    mapping = np.block([[(s <= t) * powers[t - s] for s in range(length)] for t in range(length)])
    noise = np.kron(np.eye(length), process)
    noise[:2, :2] = initial
    mean, covariance = mapping[:, :2] @ [0.0, 1.0], mapping @ noise @ mapping.T
    gain = covariance[:, ::2] @ np.linalg.inv(covariance[::2, ::2] + np.eye(length))
    variances = np.diag(covariance - gain @ covariance[::2])
    return (mean + gain @ (DATA - mean[::2])).reshape(-1, 2), np.sqrt(variances).reshape(-1, 2)


def run_filter(method, initial, process):
    with pm.Model() as model:
        state = model.register_rv(initial(np.array([0.0, 1.0])), "u")
        pm.Normal("y", state[0], 1, observed=pm.Data("d", 0.0))
    transition = lambda state: process(DYNAMICS @ state["u"])
    tracker = pmi.Filter(model, method, transition=transition, smooth=True, **QUIET)
    tracker.update_series({"d": DATA})
    return tracker.result()


@pytest.mark.parametrize(
    ("method", "initial", "process"),
    [
        ("auto", "regular", "svd"),
        *(pytest.param("auto", name, name, marks=slow) for name in ("eigh", "cholesky", "factor")),
        *(
            pytest.param(method, *names, marks=slow)
            for method in ("kalman", "ensemble", "particle")
            for names in [
                ("svd", "svd"),
                ("zero_sd", "zero_row"),
                ("zero", "zero_sd"),
                ("zero_row", "zero"),
            ]
        ),
    ],
)
def test_the_smoother_matches_the_joint_gaussian(method, initial, process):
    (draw_initial, initial), (draw_next, process) = DISTRIBUTIONS[initial], DISTRIBUTIONS[process]
    moments = run_filter(method, draw_initial, draw_next).smoothed["u"].values
    mean, sd = condition_path(initial, process)
    is_known = sd == 0
    np.testing.assert_allclose(moments[:, is_known], [mean[is_known], sd[is_known]], atol=1e-6)
    # The ensemble smoother, unlike its filter, has a Monte Carlo error.
    assert_close(
        "particle" if method == "ensemble" else method,
        moments[:, ~is_known],
        mean[~is_known],
        sd[~is_known],
    )


@slow
def test_indefinite_covariance_raises():
    indefinite = lambda mean: pm.MvNormal.dist(mean, np.array([[1.0, 2], [2, 1]]), method="svd")
    with pytest.raises(pm.exceptions.SamplingError, match="negative eigenvalue"):
        run_filter("kalman", DISTRIBUTIONS["regular"][0], indefinite)
