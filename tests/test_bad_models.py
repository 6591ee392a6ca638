"""Every inference method raises an error that names the defect of an invalid model."""

import numpy as np
import pymc as pm
import pytest

import pymc_inverse as pmi

QUIET = {"random_seed": 0, "progressbar": False, "cores": 1}
CALLS = {
    "sample": lambda: pmi.sample(20, **QUIET),
    "pcn": lambda: pm.sample(20, tune=20, step=pmi.PCN(), **QUIET),
    "laplace": lambda: pmi.laplace(20),
    "least_squares": pmi.least_squares,
    "importance": lambda: pmi.sample_importance(200, **QUIET),
    "pmc": lambda: pmi.sample_pmc(200, **QUIET),
    "smc": lambda: pmi.sample_smc(200, **QUIET),
    "inversion": lambda: pmi.ensemble_inversion(20, **QUIET),
}
INDEFINITE = np.array([[1.0, 2.0], [2.0, 1.0]])


def add_unknown():
    return pm.Normal("u", shape=2)


def add_nan_data():
    data = pm.Data("d", np.zeros(2))
    pm.Normal("y", add_unknown(), 1, observed=data)
    data.set_value(np.array([0.0, np.nan]))


DEFECTS = {
    "infinite data": (
        lambda: pm.Normal("y", add_unknown(), 1, observed=[0, np.inf]),
        "'y'.*infinit",
    ),
    "NaN data": (add_nan_data, "'y'.*NaN"),
    "negative sd": (lambda: pm.Normal("y", add_unknown(), -1, observed=[0, 0]), "'y'.*sigma > 0"),
    "indefinite noise": (
        lambda: pm.MvNormal("y", add_unknown(), INDEFINITE, observed=[0, 0]),
        "'y'.*posdef",
    ),
    "indefinite prior": (
        lambda: pm.Normal("y", pm.MvNormal("u", [0, 0], INDEFINITE), 1, observed=[0, 0]),
        "'u'.*posdef",
    ),
    "impossible data": (
        lambda: pm.Poisson("y", pm.math.exp(add_unknown()), observed=[1, -1]),
        "'y'.*zero density",
    ),
    "wrong shape": (
        lambda: pm.Normal("y", pmi.ForwardModel(np.sum, (2,))(add_unknown()), 1, observed=[0, 0]),
        r"returned shape \(\), but \(2,\)",
    ),
    "nothing unknown": (lambda: pm.Normal("y", 0, 1, observed=0.0), "free .*variable"),
}


@pytest.mark.slow
@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("defect", DEFECTS)
def test_error_names_the_cause(call, defect):
    build, message = DEFECTS[defect]
    if (call, defect) == ("inversion", "impossible data"):
        message = "not Gaussian"
    if (call, defect) == ("inversion", "NaN data"):
        pytest.skip("As in a filter, NaN marks a missing observation")
    with pm.Model(), pytest.raises((ValueError, pm.exceptions.SamplingError), match=message):
        build()
        CALLS[call]()


@pytest.mark.slow
@pytest.mark.parametrize("call", [name for name in CALLS if name != "least_squares"])
def test_empty_data_give_the_prior(call):
    with pm.Model():
        pm.Normal("y", add_unknown()[:0], 1, observed=np.empty(0))
        draws = CALLS[call]().posterior["u"].values
    assert abs(draws.mean()) < 5 / np.sqrt(draws.size / 4)


@pytest.mark.parametrize("call", [pmi.sample, pmi.laplace, pmi.sample_smc, pmi.ensemble_inversion])
def test_draws_above_memory_limit_raise(call):
    with pm.Model(), pytest.raises(ValueError, match="limit"):
        pm.Normal("y", add_unknown(), 1, observed=[0, 0])
        call(10**12)


@pytest.mark.parametrize("call", [pmi.sample, pmi.laplace])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"var_names": ["w"]}, r"var_names has \['w'\]"),
        ({"var_names": "u"}, "must be a list"),
        ({"var_names": []}, "at least one name"),
        ({"initvals": {"w": 1}}, "initvals names 'w'"),
        ({"initvals": {"u": [np.nan, 0]}}, "finite, but 'u'"),
        ({"initvals": {"u": [1, 2, 3]}}, r"'u': \(3,\)"),
        ({"chains": 0}, "chains must be"),
    ],
)
def test_invalid_keyword_error_names_it(call, options, message):
    with pm.Model(), pytest.raises(ValueError, match=message):
        pm.Normal("y", add_unknown(), 1, observed=[0, 0])
        call(5, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    "proposal",
    [pm.HalfNormal.dist(1), pm.Uniform.dist(-2, 2), pm.Normal.dist(0, -1)],
    ids=["half", "bounded", "invalid"],
)
def test_proposal_with_insufficient_support_raises(proposal):
    with pm.Model(), pytest.raises(ValueError, match="must cover the whole posterior"):
        pm.Normal("y", add_unknown(), 1, observed=[0, 0])
        pmi.sample_importance(200, proposal=proposal, **QUIET)
