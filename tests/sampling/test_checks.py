"""`pmi.sample` logs a convergence warning if and only if the run has not converged."""

import numpy as np
import pymc as pm
import pytest
from arviz_base import from_dict

import pymc_inverse as pmi
from pymc_inverse.sampling.convergence import warn_of_poor_mixing


def build_model(size):
    with pm.Model() as model:
        pm.Deterministic("total", pm.Normal("u", shape=size).sum())
    return model


def shift_one_chain(u):
    u[0, :, 1234] += 1


def scale_one_chain(u):
    u[0, :, 1234] *= 3


def repeat_draws(u):
    u[..., 1234] = np.repeat(u[:, ::25, 1234], 25, axis=1)


@pytest.mark.parametrize("corrupt", [None, shift_one_chain, scale_one_chain, repeat_draws])
def test_warning_names_one_unconverged_value_among_thousands(corrupt, caplog):
    u = np.random.default_rng(0).normal(size=(4, 500, 2000))
    if corrupt:
        corrupt(u)
    warn_of_poor_mixing(from_dict({"posterior": {"u": u}}), build_model(2000))
    assert ["u[1234]" in message for message in caplog.messages] == [True] * bool(corrupt)


def test_constant_chains_warn(caplog):
    warn_of_poor_mixing(from_dict({"posterior": {"u": np.zeros((2, 100, 3))}}), build_model(3))
    assert caplog.messages == ["The chains have not moved."]


@pytest.mark.parametrize(
    ("options", "warns"),
    [
        ({}, True),
        ({"var_names": ["total"]}, True),
        ({"quiet": True}, False),
        ({"compute_convergence_checks": False}, False),
    ],
    ids=str,
)
def test_poor_mixing_warning_follows_options(options, warns, caplog):
    with build_model(3):
        step = pmi.RandomWalk(scale=1e-3, thin=1)
        pmi.sample(100, tune=0, step=step, cores=1, random_seed=0, progressbar=False, **options)
    assert any("pmi.diagnose" in message for message in caplog.messages) == warns


def test_interrupted_tuning_returns_warmup_draws():
    def interrupt_sampling(draw, **_):
        if draw.draw_idx == 20:
            raise KeyboardInterrupt

    with build_model(3) as model:
        pm.Poisson("y", pm.math.exp(model["total"]), observed=3)
        options = {
            "discard_tuned_samples": False,
            "callback": interrupt_sampling,
            "progressbar": False,
        }
        idata = pmi.sample(chains=1, random_seed=0, **options)
    assert idata.warmup_posterior.sizes["draw"] == 21
