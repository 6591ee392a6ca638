import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import special, stats

import pymc_inverse as pmi
from tests.support import STEPS, assert_mean, build_black_box_model, parametrize_steps, sample_step

SIZE = 20


class SkewedMixture:
    """Rotated modes whose coordinates are logits of beta variables, of unequal widths and skews."""

    weights = np.array([0.15, 0.25, 0.6])

    def __init__(self, seed):
        rng = np.random.default_rng(seed)
        self.centers = 3 * rng.standard_normal((3, SIZE))
        self.unmixing = stats.ortho_group.rvs(SIZE, 3, random_state=rng)
        self.unmixing /= rng.uniform(0.3, 0.6, (3, SIZE, 1))
        self.a, self.b = rng.uniform(2, 6, (2, 3, SIZE))
        self.offsets = np.log(self.weights) + np.linalg.slogdet(self.unmixing)[1]
        self.offsets -= special.betaln(self.a, self.b).sum(axis=1)

    def compute_log_components(self, x, math):
        t = (self.unmixing * (x - self.centers)[:, None, :]).sum(axis=-1)
        return (self.a * t - (self.a + self.b) * math.logaddexp(0, t)).sum(axis=1) + self.offsets

    def build_model(self, gradient):
        if not gradient:
            return build_black_box_model(self._compute_log_ratio_to_prior, SIZE, prior_sd=4.0)
        with pm.Model() as model:
            x = pm.Normal("x", 0, 4, shape=SIZE)
            pm.Potential(
                "density", pt.logsumexp(self.compute_log_components(x, pt)) + (x**2).sum() / 32
            )
        return model

    def _compute_log_ratio_to_prior(self, x):
        return np.logaddexp.reduce(self.compute_log_components(x, np)) + x @ x / 32


@pytest.mark.slow
@pytest.mark.parametrize(
    ("seed", "gradient"), [(0, True)] + [(s, g) for s in range(1, 5) for g in (True, False)]
)
def test_mode_weights_without_initial_modes_20d(seed, gradient):
    mixture = SkewedMixture(seed)
    with mixture.build_model(gradient):
        idata = sample_step(pmi.ModeJump())
    x = idata.posterior["x"].values
    nearest = np.linalg.norm(x[..., None, :] - mixture.centers, axis=-1).argmin(axis=-1)
    assert_mean(nearest[..., None] == np.arange(3), mixture.weights, min_ess=400)
    labels = idata.sample_stats["mode"].values
    assert len(set(zip(labels.flat, nearest.flat, strict=True))) == 3
    assert (idata.sample_stats["n_switches"][:, 1:] >= (np.diff(labels) != 0)).all()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"modes": [{"x": 2.5}, {"x": 900}]},
        {"modes": [{"x": 2.5}], "shifts": {"x": 997}},
        {"modes": [{"x": 2.5}], "symmetries": lambda point: {"x": 3000 / point["x"]}},
        {"delayed_rejection": True, "scales": [1, 0.3, 0.1], "jump_probability": 0.05},
    ],
    ids=["search", "modes", "shift", "symmetry", "retry"],
)
def test_jumps_use_constrained_coordinates(options):
    with pm.Model():
        parts = [pm.LogNormal.dist(np.log(3), 0.1), pm.LogNormal.dist(np.log(1000), 0.02)]
        pm.Mixture("x", [0.2, 0.8], parts)
        assert_mean(sample_step(pmi.ModeJump(**options)).posterior["x"] < 50, 0.2, min_ess=400)


@parametrize_steps(
    {name: STEPS[name] for name in ["pcn", "hmc", "scam", "adaptive", "slice"]}, quick=["pcn"]
)
@pytest.mark.slow
def test_tempering_mode_weights_without_initial_modes(make_step):
    with pm.Model():
        pm.Normal("y", pm.Normal("v", 0.5, 2) ** 2, 0.1, observed=4.0)
        idata = sample_step(pmi.ParallelTempering(kernel=make_step()), draws=600)
    v = np.linspace(-3, 3, 60_001)
    density = stats.norm.pdf(v, 0.5, 2) * stats.norm.pdf(4, v**2, 0.1)
    assert_mean(idata.posterior["v"] < 0, density[v < 0].sum() / density.sum(), min_ess=200)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"modes": [{"u": 1.0}, {"u": -1.0}]},
        {"modes": [{"u": 1.0}], "symmetries": lambda point: {"u": -point["u"]}},
    ],
    ids=["modes", "symmetry"],
)
def test_jumps_may_name_a_field(options):
    with pm.Model():
        u = pmi.GaussianField("u", np.linspace(0, 1, 12), pm.gp.cov.Matern32(1, 0.5))
        pm.Normal("y", u**2, 0.1, observed=np.ones(12))
        idata = sample_step(pmi.ModeJump(**options))
    assert_mean(idata.posterior["u"][..., 0] < 0, 0.5, min_ess=400)


@pytest.mark.slow
@pytest.mark.parametrize("kernel", [pmi.PCN, pmi.HilbertHMC])
def test_tempering_a_field_with_a_hyperparameter(kernel):
    with pm.Model():
        u = pm.Normal("u", shape=8)
        predicted = pt.stack([u[0] ** 2, u[0] ** 2, u.sum() ** 2 / 100])
        pm.Normal("y", predicted, pm.LogNormal("s", -2, 0.3), observed=[2.0, 2.1, 0.0])
        idata = sample_step(pmi.ParallelTempering(kernel=kernel))
    assert_mean(idata.posterior["u"][..., 0] < 0, 0.5)
