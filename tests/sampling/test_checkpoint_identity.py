"""A checkpoint resumes the run that wrote it, even with a noisy solver, and rejects any other."""

import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from pymc.step_methods import CauchyProposal
from pymc.step_methods.hmc.quadpotential import QuadPotentialDiagAdapt
from scipy import optimize

import pymc_inverse as pmi
from pymc_inverse.runtime import storage
from pymc_inverse.sampling.checkpoint import identity
from tests.sampling import version_1_cases
from tests.sampling.test_checkpoint import OPTIONS, read_files
from tests.support import mark_slow_except

MATRIX = np.array([[1.0, 0.4, 0.1], [0.4, 1.0, 0.4], [0.1, 0.4, 1.0]])
DATA = np.array([1.8, 0.5, -1.0])
SEEDS = mark_slow_except(range(10), quick=[0])


def build_model(solver, data=DATA, noise_sd=0.2):
    with pm.Model(model=None) as model:
        u = pm.Normal("u", shape=3)
        pm.Normal("y", pmi.ForwardModel(solver, 3)(u), noise_sd, observed=data)
    return model


def run_checkpointed(
    directory, solver, draws=100, seed=3, build_step=pmi.AdaptiveMetropolis, **options
):
    with build_model(solver):
        options = OPTIONS | {"random_seed": seed, "tune": 60} | options
        return pmi.sample(draws, step=build_step(), checkpoint=directory, **options)


def assert_rejected(directory, message, function, *arguments, **options):
    files = read_files(directory)
    with pytest.raises(ValueError, match=message):
        function(*arguments, **options)
    assert read_files(directory) == files


def solve_exactly(u):
    return np.linalg.solve(MATRIX, u)


def solve_in_float32(u):
    return np.linalg.solve(MATRIX.astype("float32"), u.astype("float32"))


class WarmStarted:
    """Starts each solve from the previous solution."""

    def __init__(self, iterate):
        self.iterate, self.solution = iterate, np.zeros(3)

    def __call__(self, u):
        self.solution = self.iterate(u, self.solution)
        return self.solution


def iterate_richardson(u, x, tolerance=1e-6):
    while np.abs(residual := u - MATRIX @ x).max() > tolerance:
        x = x + 0.8 * residual
    return x


def iterate_newton(u, x):
    while np.abs(residual := u - MATRIX @ x - 0.05 * x**3).max() > 1e-6:
        x = x + np.linalg.solve(MATRIX + np.diag(0.15 * x**2), residual)
    return x


def iterate_powell(u, x):
    # The shift keeps the start from zero, where the method's initial trust region is empty.
    compute_residual = lambda y: MATRIX @ (y - 10) + 0.05 * (y - 10) ** 3 - u
    return optimize.root(compute_residual, x + 10, tol=1e-6).x - 10


def build_stochastic(rng):
    return lambda u: solve_exactly(u) + rng.normal(0, 0.03, 3)


# Each takes a generator, and returns a solver as a new process would have it.
IMPRECISE_SOLVERS = {
    "richardson": lambda rng: WarmStarted(iterate_richardson),
    "loose": lambda rng: WarmStarted(partial(iterate_richardson, tolerance=1e-3)),
    "newton": lambda rng: WarmStarted(iterate_newton),
    "powell": lambda rng: WarmStarted(iterate_powell),
    "float32": lambda rng: solve_in_float32,
    # A threaded sum adds in another order each time.
    "threaded-float32": lambda rng: (
        lambda u: rng.permutation((np.linalg.inv(MATRIX) * u).T.astype("float32")).sum(axis=0)
    ),
    "stochastic": build_stochastic,
    "flaky": lambda rng: lambda u: solve_exactly(u) if rng.random() > 0.05 else np.full(3, np.nan),
}


@pytest.mark.parametrize("seed", SEEDS)
def test_cap_that_acts_only_in_the_posterior_is_rejected(tmp_path, seed):
    draws = run_checkpointed(tmp_path, np.array, seed=seed).posterior["u"]
    # The second cap changes the density of one draw in a hundred.
    for cap in (2.0, draws[..., 0].quantile(0.99).item()):
        capped = partial(np.minimum, cap)
        assert_rejected(
            tmp_path, "differs at saved draws", run_checkpointed, tmp_path, capped, seed=seed
        )


@pytest.mark.slow
def test_cap_is_rejected_after_an_extension_without_the_free_variables(tmp_path):
    def sample_total(solver, draws):
        with build_model(solver) as model:
            pm.Deterministic("total", model["u"].sum())
            step = pm.Slice()
            pmi.sample(
                draws, tune=20, step=step, checkpoint=tmp_path, var_names=["total"], **OPTIONS
            )

    sample_total(np.array, 100)
    sample_total(np.array, 101)
    assert_rejected(tmp_path, "at saved draws", sample_total, partial(np.minimum, 2), 102)


@pytest.mark.slow
def test_model_without_continuous_variables(tmp_path):
    def sample_count(solver):
        with pm.Model():
            n = pm.DiscreteUniform("n", 0, 20)
            pm.Normal("y", pmi.ForwardModel(solver, ())(n), 1.0, observed=15.0)
            pmi.sample(30, tune=50, checkpoint=tmp_path, **OPTIONS)

    rng = np.random.default_rng(0)
    solver = lambda n: n + rng.normal(0, 1e-6)
    for _ in range(2):
        sample_count(solver)
    assert_rejected(tmp_path, "at saved draws", sample_count, lambda n: min(solver(n), 14.0))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    "name", mark_slow_except(IMPRECISE_SOLVERS, quick=["richardson", "stochastic"])
)
def test_imprecise_solver_resumes_until_it_changes(tmp_path, name, seed):
    build_solver = partial(IMPRECISE_SOLVERS[name], np.random.default_rng(seed))
    build_step = partial(pmi.AdaptiveMetropolis, reference="prior", thin=5)
    run = partial(run_checkpointed, tmp_path, seed=seed, build_step=build_step)
    first = run(build_solver(), 30)
    second = run(build_solver(), 40)
    np.testing.assert_array_equal(second.posterior["u"][:, :30], first.posterior["u"])

    # Each offset is at least ten times the solver's error.
    solver, offset = build_solver(), {"stochastic": 0.3, "loose": 3e-2}.get(name, 2e-3)
    assert_rejected(tmp_path, "density differs", run, lambda u: solver(u) + offset)


@pytest.mark.slow
def test_solver_that_becomes_stochastic_is_rejected(tmp_path):
    run_checkpointed(tmp_path, solve_exactly, 10)
    solver = build_stochastic(np.random.default_rng(0))
    assert_rejected(tmp_path, "density differs", run_checkpointed, tmp_path, solver)


@pytest.mark.slow
def test_solver_that_starts_to_fail_in_the_posterior_is_rejected(tmp_path):
    run_checkpointed(tmp_path, np.array, 10)
    failing = lambda u: np.where(u < 1, u, np.nan)
    assert_rejected(tmp_path, "at saved draws .* is now -inf", run_checkpointed, tmp_path, failing)


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        (
            {"build_step": partial(pmi.AdaptiveMetropolis, stages=1)},
            {"build_step": partial(pmi.AdaptiveMetropolis, stages=3)},
            "step.stages was 1 and is now 3",
        ),
        (
            {"build_step": pmi.ModeJump},
            {"build_step": partial(pmi.ModeJump, jump_probability=0.2)},
            "step.jump_probability was 0.5 and is now 0.2",
        ),
        ({}, {"initvals": {"u": np.ones(3)}}, "initvals was None and is now"),
        ({"initvals": {"u": DATA}}, {"initvals": {"u": -DATA}}, r"initvals\['u'\] was \[1.8,"),
        ({"build_step": lambda: None}, {}, "step was None and is now"),
        (
            {"build_step": lambda: None},
            {"build_step": lambda: None, "target_accept": 0.9},
            "target_accept was None and is now 0.9",
        ),
        pytest.param(
            {"build_step": lambda: pmi.DelayedAcceptance(build_model(lambda u: 0.9 * u))},
            {"build_step": lambda: pmi.DelayedAcceptance(build_model(lambda u: 0.8 * u))},
            r"likelihood of coarse_models\[0\] differs",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_changed_option_is_rejected_by_name(tmp_path, before, after, message):
    for draws in (2, 3):
        run_checkpointed(tmp_path, np.array, draws, tune=0, **before)
    assert_rejected(tmp_path, message, run_checkpointed, tmp_path, np.array, tune=0, **after)


def build_graph_model(data=DATA):
    with pm.Model(model=None) as model:
        pm.Normal("y", pt.sinh(pm.Normal("u", shape=3)), 0.2, observed=data)
    return model


def build_symmetry(center):
    return lambda point: {"u": center - point["u"]}


def build_potential(variance):
    return QuadPotentialDiagAdapt(3, np.zeros(3), np.full(3, variance), 1)


# A step, an argument, two functions that return different values for it, and the name to report.
OPTION_CHANGES = [
    (pmi.AdaptiveMetropolis, "ridge", lambda: 1e-6, lambda: 1e-9, "ridge"),
    (pmi.AdaptiveMetropolis, "stages", lambda: [1, 0.2], lambda: [1, 0.3], "stages"),
    (pmi.AdaptiveMetropolis, "cov", lambda: np.eye(3), lambda: np.diag([1, 1, 1.01]), "cov"),
    (pmi.PCN, "thin", lambda: "auto", lambda: np.int64(4), "thin"),
    (pmi.PCN, "reference", pmi.laplace, lambda: "auto", "reference"),
    (
        *(pmi.PCN, "reference", pmi.laplace),
        *(lambda: pmi.laplace(model=build_graph_model(DATA + 0.3)), "reference"),
    ),
    (pmi.ModeJump, "delayed_rejection", lambda: False, lambda: True, "delayed_rejection"),
    (pmi.ModeJump, "shifts", lambda: [{"u": 1}], lambda: [{"u": 2}], "shifts[0]['u']"),
    (pmi.ModeJump, "modes", lambda: [{"u": 1}], lambda: [{"u": 1}, {"u": 2}], "modes"),
    (pmi.ModeJump, "symmetries", *(partial(build_symmetry, x) for x in (1.0, 2.0)), "symmetries"),
    (
        *(pmi.ModeJump, "symmetries", lambda: lambda point: {"u": -point["u"]}),
        *(lambda: lambda point: {"u": point["u"][::-1]}, "symmetries"),
    ),
    (
        *(pmi.Independence, "proposal", lambda: pm.Normal.dist(0, 2, shape=3)),
        *(lambda: pm.Normal.dist(0, 4, shape=3), "proposal"),
    ),
    (
        *(pmi.Independence, "proposal", lambda: pm.Normal.dist(0, 2, shape=3)),
        *(lambda: pm.Laplace.dist(0, 2, shape=3), "proposal"),
    ),
    (pmi.ParallelTempering, "kernel", lambda: pmi.PCN, lambda: pmi.SCAM, "kernel"),
    (pmi.ParallelTempering, "kernel", lambda: pmi.PCN, lambda: pmi.PCN(beta=0.5), "kernel.beta"),
    (
        *(pmi.DelayedAcceptance, "coarse_models", build_graph_model),
        *(lambda: build_graph_model(-DATA), "coarse_models[0].data['y']"),
    ),
    (pm.NUTS, "target_accept", lambda: 0.8, lambda: 0.9, "target_accept"),
    (pm.NUTS, "potential", *(partial(build_potential, x) for x in (1.0, 2.0)), "potential"),
    (pm.Metropolis, "scaling", lambda: 1.0, lambda: 0.5, "scaling"),
    (pm.Metropolis, "proposal_dist", lambda: None, lambda: CauchyProposal, "proposal_dist"),
    (pm.Slice, "w", lambda: 1.0, lambda: 2.0, "w"),
]


def describe_step(step, directory):
    """Return the step's options after a round trip through a file."""
    storage.save_npz(
        directory / "options.npz", identity.describe_options(identity.list_steps(step), {})
    )
    return storage.read_npz(directory / "options.npz")


@pytest.mark.slow
@pytest.mark.parametrize(("cls", "argument", "build_first", "build_second", "name"), OPTION_CHANGES)
def test_every_kind_of_option_is_compared(tmp_path, cls, argument, build_first, build_second, name):
    descriptions = []
    for build_value in (build_first, build_first, build_second):
        with build_graph_model():
            step = cls(**{argument: build_value()})
            if not descriptions:  # an instance can be used again after it has been tuned
                pmi.sample(2, tune=120, step=step, chains=1, quiet=True)
        descriptions.append(describe_step(step, tmp_path))
    first, rebuilt, second = descriptions
    assert identity.compare_options(first, rebuilt) == []
    mismatches = identity.compare_options(first, second)
    assert mismatches and all(mismatch.startswith(f"step.{name}") for mismatch in mismatches)


def test_default_given_explicitly_and_kernel_instance_are_no_change(tmp_path):
    with build_model(np.array):
        steps = pmi.ParallelTempering(), pmi.ParallelTempering(kernel=pmi.PCN(rng=1), thin="auto")
    assert describe_step(steps[0], tmp_path) == describe_step(steps[1], tmp_path)


@pytest.mark.slow
def test_target_accept_reaches_nuts(tmp_path):
    with pm.Model():
        pm.Normal("y", pm.Normal("u") + pm.Bernoulli("k", 0.5), observed=1.0)
        step = pm.BinaryGibbsMetropolis([pm.modelcontext(None)["k"]])
        options = OPTIONS | {"tune": 50, "target_accept": 0.99, "step": step}
        pmi.sample(5, checkpoint=tmp_path, **options)
    saved = storage.read_npz(tmp_path / "chain-0.npz")["step"]["methods"]
    assert [state["target_accept"] for state in saved if "target_accept" in state] == [0.99]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "path"),
    [
        ("pymc-inverse-checkpoint", []),
        ("probes", []),
        ("chain-1", []),
        ("chain-1", ["step"]),
        ("chain-1", ["step", "progress", "chain", "transition", "step_size"]),
    ],
)
def test_unknown_key_in_a_file_is_an_error(tmp_path, name, path):
    run_checkpointed(tmp_path, np.array, 2, tune=0)
    part = saved = storage.read_npz(tmp_path / f"{name}.npz")
    for key in path:
        part = part[key]
    part["renamed"] = 1.0
    storage.save_npz(tmp_path / f"{name}.npz", saved)
    with pytest.raises(ValueError, match=r"unknown keys \['renamed'\]"):
        run_checkpointed(tmp_path, np.array, 3, tune=0)


@pytest.fixture
def version_1_directory(tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("runs_version_1.tar.xz"), tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    "name", mark_slow_except(["plan-hmc", "plan-pcn-integer", "plan-nuts"], ["plan-pcn-integer"])
)
def test_version_1_is_compared_at_its_last_draws(version_1_directory, name):
    case, directory = version_1_cases.RUNS[name], version_1_directory / name
    model, _ = case.build_model()
    start = storage.read_npz(directory / "pymc-inverse-checkpoint.npz")["probe_points"][0]["u"]
    with model:
        pm.Potential("penalty", -pt.maximum(abs(model["u"] - start) - 0.05, 0).sum())
    assert_rejected(directory, "differs at saved draws", case.sample, model, 5, directory)


@pytest.mark.slow
def test_version_1_compares_the_options_that_it_holds(version_1_directory):
    case = version_1_cases.RUNS["hierarchical-pcn"]
    directory, (model, _) = version_1_directory / "hierarchical-pcn", case.build_model()
    for build_step, message in [
        (partial(pmi.PCN, reference="prior"), "PCN.reference was 'auto' and is now 'prior'"),
        (partial(pmi.PCN, thin=3), "PCN.thin was None and is now 3"),
        (pmi.HilbertHMC, "step was .*PCN.* and is now .*HilbertHMC"),
    ]:
        changed = case._replace(build_step=build_step)
        assert_rejected(directory, message, changed.sample, model, 5, directory)
