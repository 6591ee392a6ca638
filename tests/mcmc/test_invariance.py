"""After tuning, a step must map exact posterior draws to exact posterior draws.

The data are a free variable that no step moves, so a joint draw of (u, y) is such a draw.
"""

import numpy as np
import pymc as pm
import pytest
from scipy import stats

import pymc_inverse as pmi
from pymc_inverse.backends.numba import CompiledGraph
from pymc_inverse.mcmc.independence import IndependenceTransition
from tests.support import STEPS, parametrize_steps

N_PAIRS, N_STEPS = 2000, 20
# Five statistics for each of about twenty kernels give one false positive in a thousand runs.
SIGNIFICANCE_LEVEL = 1e-5
MEAN = np.array([1.0, -0.5])
COV = np.array([[1.0, 0.5], [0.5, 2.0]])
NOISE = 1.5

OPTIONS = {
    "mala": lambda *a, **k: pmi.HilbertHMC(*a, n_steps=1, **k),
    "proposal": lambda *a, **k: pmi.Independence(
        *a, proposal={"u": pm.StudentT.dist(3, sigma=2), "s": pm.Gamma.dist(2, 1)}, **k
    ),
    "jump-maps": lambda *a, **k: pmi.ModeJump(
        *a,
        shifts={"u": [2.0, 0.0], "s": 0.5},
        symmetries=lambda point: {"u": point["u"] * [-1, 1]},
        delayed_rejection=True,
        **k,
    ),
    "jump-hmc": lambda *a, **k: pmi.ModeJump(*a, local="hmc", **k | {"thin": 3}),
    "tempered-hmc": lambda vars, **k: pmi.ParallelTempering(vars, kernel=pmi.HilbertHMC, **k),
}


def predict_data(u, s, library=np):
    return library.stack([u[..., 0] ** 2 + s, u[..., 1] - u[..., 0]], axis=-1)


@pytest.fixture(scope="module")
def model():
    with pm.Model() as model:
        u = pm.MvNormal("u", MEAN, COV)
        s = pm.Gamma("s", 3, 2)
        pm.Normal("y", predict_data(u, s, pm.math), NOISE)
    return model


def draw_joint(rng, count):
    u, s = rng.multivariate_normal(MEAN, COV, count), rng.gamma(3, 1 / 2, count)
    return u, s, predict_data(u, s) + NOISE * rng.standard_normal((count, 2))


def compute_statistics(u, s, y):
    log_prior = stats.multivariate_normal.logpdf(u, MEAN, COV) + stats.gamma.logpdf(s, 3, scale=0.5)
    return [*u.T, s, log_prior, stats.norm.logpdf(y, predict_data(u, s), NOISE).sum(axis=1)]


def compute_min_p_value(step, before_each=lambda rng, point: None):
    rng = np.random.default_rng(0)
    step.setup_chain(np.random.default_rng(1), 40, N_PAIRS)
    point = {"u": MEAN, "s_log__": np.array(0.0), "y": np.array([4.0, 0.0])}
    for _ in range(40):
        point, _ = step.step(point)
    step.stop_tuning()
    u, s, y = draw_joint(rng, N_PAIRS)
    ends = []
    for i in range(N_PAIRS):
        point = {"u": u[i], "s_log__": np.array(np.log(s[i])), "y": y[i]}
        before_each(rng, point)
        ends.append(step.step(point)[0])
    new_u, new_s = np.array([p["u"] for p in ends]), np.exp([p["s_log__"] for p in ends])
    assert np.mean(new_u != u) > 0.3
    pairs = zip(
        compute_statistics(new_u, new_s, y),
        compute_statistics(*draw_joint(rng, 50_000)),
        strict=True,
    )
    return min(stats.ks_2samp(*pair).pvalue for pair in pairs)


@parametrize_steps(
    {name: make for name, make in (STEPS | OPTIONS).items() if not name.startswith("temper")}
)
def test_kernel_is_invariant(model, make_step):
    assert (
        compute_min_p_value(make_step(["u", "s"], thin=N_STEPS, model=model)) > SIGNIFICANCE_LEVEL
    )


@parametrize_steps(
    {name: make for name, make in (STEPS | OPTIONS).items() if name.startswith("temper")}
)
def test_tempering_is_invariant(model, make_step):
    """The hot replicas are part of the state, so each pair gets exact draws of those too."""
    step = make_step(["u", "s"], thin=4, n_replicas=2, model=model)

    def draw_from_the_prior(rng, point):
        transition = step.chain.transition
        position = np.array([*rng.standard_normal(2), np.log(rng.gamma(3, 1 / 2))])
        transition.tempered_states = [transition.replicas[1].build_state(position)]

    assert compute_min_p_value(step, draw_from_the_prior) > SIGNIFICANCE_LEVEL


@pytest.mark.slow
def test_compound_step_is_invariant(model):
    with model:
        step = pm.step_methods.CompoundStep([pmi.PCN(["u"], thin=5), pmi.SCAM(["s"], thin=5)])
    assert compute_min_p_value(step) > SIGNIFICANCE_LEVEL


def test_prior_counted_twice_is_detected():
    with pm.Model():
        u = pm.MvNormal("u", MEAN, COV)
        s = pm.Gamma("s", 3, 2)
        pm.Normal("y", predict_data(u, s, pm.math), NOISE)
        pm.Potential("again", pm.logp(pm.MvNormal.dist(MEAN, COV), u))
        assert compute_min_p_value(pmi.PCN([u, s], thin=N_STEPS)) < SIGNIFICANCE_LEVEL


def test_dropped_hastings_term_is_detected(model, monkeypatch):
    step = OPTIONS["proposal"](["u", "s"], thin=N_STEPS, model=model)
    transition = step.chain.transition
    assert isinstance(transition, IndependenceTransition)
    flat = CompiledGraph(step.problem.block.z, step.problem.context)
    monkeypatch.setattr(transition.proposal, "get_log_density", flat.get_function)
    assert compute_min_p_value(step) < SIGNIFICANCE_LEVEL
