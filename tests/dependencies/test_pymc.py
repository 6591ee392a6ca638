"""What the package assumes of PyMC beyond its documentation, and where it does so."""

import inspect
import os

import numpy as np
import pymc as pm
import pymc.dims as pmd
import pytest
from pymc.gp import cov as gp
from pymc.sampling.mcmc import assign_step_methods, get_default_tune_steps
from pymc.sampling.parallel import ParallelSampler
from pymc.step_methods import STEP_METHODS
from pymc.step_methods.compound import BlockedStep, Competence
from pymc.util import get_random_generator

PYTHON = "FAST_COMPILE"


class Probe(BlockedStep):
    """Records the calls that PyMC makes to a step."""

    name, default_tune_steps = "probe", 2
    stats_dtypes_shapes = dict.fromkeys(
        ["stream", "plan", "tuning", "process", "model_logp"], (np.float64, [])
    )

    def __init__(self, vars=None, model=None, **kwargs):
        self.vars, self.calls = pm.modelcontext(model).value_vars, set()

    def setup_chain(self, rng, tune, draws):
        self.tune, self.plan = True, 100 * tune + draws
        self.stream = rng.bit_generator.seed_seq.spawn_key[-1]

    def step(self, point):
        values = self.stream, self.plan, self.tune, os.getpid(), 7.0
        return point, [dict(zip(self.stats_dtypes_shapes, values, strict=True))]

    def _progressbar_config(self, n_chains=1):
        self.calls.add("columns")
        return [], {}

    def _make_progressbar_update_functions(self):
        self.calls.add("updates")
        return (lambda stats: {},)


@pytest.fixture
def model():
    with pm.Model() as model:
        pm.Flat("u")
        yield model


@pytest.mark.parametrize("cores", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_step_method_call_protocol(model, cores):
    """steps/base.py resets a chain in `setup_chain`, and names its own progress columns."""
    step = Probe()
    options = {"compute_convergence_checks": False, "compile_kwargs": {"mode": PYTHON}}
    idata = pm.sample(3, step=step, chains=2, cores=cores, discard_tuned_samples=False, **options)
    stats = idata.sample_stats
    assert get_default_tune_steps(step, None) == 2
    assert (stats["plan"] == 203).all(), "setup_chain receives tune and draws"
    assert idata.warmup_sample_stats["tuning"].all() and not stats["tuning"].any()
    assert (stats["lp"] == 7).all(), "model_logp is stored as lp"
    assert step.calls == {"columns", "updates"}
    assert (idata.posterior["u"] == 0).all(), "a custom step gets no jitter, so ours add it"


@pytest.mark.slow
def test_generator_spawn_key_identifies_chain(model):
    """sampling/checkpoint drives `ParallelSampler`, and finds a chain's state by its spawn key."""
    rngs, starts = np.random.default_rng(0).spawn(4)[2:], [{"u": np.zeros(())}] * 2
    options = {"draws": 1, "tune": 0, "chains": 2, "cores": 2, "progressbar": False}
    with ParallelSampler(step_method=Probe(), rngs=rngs, start_points=starts, **options) as run:
        assert {draw.chain: draw.stats[0]["stream"] for draw in run} == {0: 2, 1: 3}


def test_step_assignment_calls_private_competence(model, monkeypatch):
    """_step_registration.py registers a placeholder class that imports PCN on demand."""
    queries = []

    class Placeholder:
        @staticmethod
        def _competence(variable, has_gradient):
            queries.append((variable, has_gradient))
            return [Competence.IDEAL + 1]

    assert pm.sampling.mcmc.STEP_METHODS is STEP_METHODS
    monkeypatch.setattr(pm.sampling.mcmc, "STEP_METHODS", [*STEP_METHODS, Placeholder])
    pm.Normal("y", model["u"], observed=0.0)
    assert list(assign_step_methods(model)[1]) == [Placeholder]
    assert queries == [(model["u"], True)]
    assert pm.Slice._competence(model["u"], False) == [pm.Slice.competence(model["u"], False)]


def test_parallel_sampler_accepts_checkpoint_options():
    parameters = inspect.signature(ParallelSampler).parameters
    assert {"rngs", "start_points", "step_method", "mp_ctx", "blas_cores"} <= parameters.keys()


def test_get_random_generator_copies_its_argument():
    rng = np.random.default_rng(0)
    assert get_random_generator(rng).random() == get_random_generator(rng).random()


def test_kernel_operands_are_in_flat_factor_list():
    """priors/covariance.py decomposes kernels."""
    first, second = gp.Matern32(1, 1.0), gp.ExpQuad(1, ls_inv=4.0)
    assert (first * second * 2.0)._factor_list == [first, second, 2.0]
    *terms, constant = (first + second + 2.0)._factor_list
    assert terms == [first, second] and type(constant) is gp.Constant and constant.c == 2
    assert list(gp.Kron([first, second])._factor_list) == [first, second]
    assert (first**2).kernel is first and second.ls.eval(mode=PYTHON) == 0.25


@pytest.mark.parametrize(
    ("kernel", "expected"),
    [
        (gp.Matern12(1, 2.0), np.exp(-0.5)),
        (gp.Exponential(1, 2.0), np.exp(-0.25)),
        (gp.Matern32(1, 2.0), (1 + 0.75**0.5) * np.exp(-(0.75**0.5))),
        (gp.Matern52(1, 2.0), (1 + 1.25**0.5 + 1.25 / 3) * np.exp(-(1.25**0.5))),
        (gp.ExpQuad(1, 2.0), np.exp(-0.125)),
        (gp.RatQuad(1, 3.0, 2.0), (1 + 0.125 / 3) ** -3),
    ],
)
def test_kernel_formulas_match_those_in_priors(kernel, expected):
    """priors/markov.py and mixture.py never evaluate the kernel; covariance.py scales distances."""
    values = [kernel(np.array([[0.0], [1.0]]))[0, 1], kernel.full_from_distance(np.array(0.5))]
    assert [pm.math.as_tensor(x).eval(mode=PYTHON) for x in values] == pytest.approx([expected] * 2)


@pytest.mark.parametrize(
    ("dist", "name", "parameters"),
    [
        (pm.Normal.dist(1, tau=0.25), "normal", [1, 2]),
        (pm.LogNormal.dist(1, 2), "lognormal", [1, 2]),
        (pm.MvNormal.dist([1], chol=[[2]]), "multivariate_normal", [1, 4]),
        (pm.Poisson.dist(2), "poisson", [2]),
        (pm.Bernoulli.dist(logit_p=0), "bernoulli", [0.5]),
        (pm.Binomial.dist(3, 0.5), "binomial", [3, 0.5]),
    ],
)
def test_distribution_names_and_parameter_order(dist, name, parameters):
    """model/likelihood.py and gaussian_prior.py read them by position."""
    op = dist.owner.op
    actual = [x.eval(mode=PYTHON).item() for x in op.dist_params(dist.owner)]
    assert (op.name, actual) == (name, pytest.approx(parameters))


def test_random_walk_inputs_have_time_as_first_axis():
    """model/gaussian_prior.py whitens them in turn."""
    walk = pm.GaussianRandomWalk.dist(1, 2, init_dist=pm.Normal.dist(3, 4), shape=(2, 6))
    first, steps = walk.owner.inputs[:2]
    assert [tuple(x.shape.eval(mode=PYTHON)) for x in (first, steps)] == [(1, 2), (5, 2)]
    assert [x.owner.inputs[-1].eval(mode=PYTHON).item() for x in (first, steps)] == [4, 2]


def test_log_transforms_share_class_name():
    with pm.Model() as model:
        pm.LogNormal("plain"), pmd.LogNormal("named")
    assert {type(x).__name__ for x in model.rvs_to_transforms.values()} == {"LogTransform"}


def test_set_data_replaces_the_array_in_a_shared_variables_storage():
    """model/posterior.py detects new data by that array's identity."""
    with pm.Model():
        data = pm.Data("d", np.zeros(2))
        before = data.container.storage[0]
        assert data.get_value(borrow=True) is before
        pm.set_data({"d": np.ones(2)})
    assert data.container.storage[0] is not before and not before.any()
