"""`linear=True` is verified: false declarations raise, and inexact linear solvers do not."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from pytensor.gradient import pushforward
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, cg, gmres

import pymc_inverse as pmi
from pymc_inverse.ops.black_box.linearity import LinearityError
from tests.support import assert_moments, compute_linear_posterior, mark_slow_except, sample_step

SIZE = 30
MATRIX = np.random.default_rng(0).standard_normal((SIZE, SIZE))
STIFFNESS = sparse.diags_array([-1.0, 2.05, -1.0], offsets=[-1, 0, 1], shape=(SIZE, SIZE)).toarray()
SEEDS = mark_slow_except(range(10), quick=[0])


def round_digits(values, digit_count=4):
    return np.array([float(f"{value:.{digit_count}g}") for value in values])


def solve_jacobi(rhs):
    x = np.zeros(SIZE)
    for _ in range(2000):
        if abs(residual := rhs - STIFFNESS @ x).max() < 1e-4:
            break
        x += residual / 2.05
    return x


def make_warm_started_solver():
    x = np.zeros(SIZE)

    def solve(rhs):
        x[:] = cg(STIFFNESS, rhs, x, rtol=1e-4)[0]
        return x

    return solve


def make_inexact_solvers():
    """Return pairs of a linear or affine function and its adjoint."""
    single = MATRIX.astype("f")
    symmetric = {
        "cg": lambda u: cg(STIFFNESS, u, rtol=1e-3)[0],
        "gmres": lambda u: gmres(STIFFNESS, u, rtol=1e-4)[0],
        "jacobi": solve_jacobi,
        "warm_start": make_warm_started_solver(),
    }
    return {name: (solve, solve) for name, solve in symmetric.items()} | {
        "cg_offset": (lambda u: cg(STIFFNESS, u + 3, rtol=1e-4)[0], symmetric["cg"]),
        "float32": (lambda u: single @ u.astype("f"), lambda w: w.astype("f") @ single),
        "digits": (lambda u: round_digits(MATRIX @ u), lambda w: round_digits(w @ MATRIX)),
        "digits_offset": (lambda u: round_digits(280 + MATRIX @ u), lambda w: w @ MATRIX),
        "input_digits": (lambda u: MATRIX @ round_digits(u), lambda w: w @ MATRIX),
        "decimals": (lambda u: np.round(MATRIX @ u, 4), lambda w: np.round(w @ MATRIX, 4)),
        "small_decimals": (lambda u: np.round(1e-6 * u, 4), lambda w: 1e-6 * w),
    }


def simulate_sampler_calls(op, center, prior_sd, posterior_sd, seed, size=SIZE):
    rng, output = np.random.default_rng(seed), np.empty(op.shapes[0])
    op.routine(np.zeros(size), output)
    for mean, sd, count in [(0, prior_sd, 4), (center, posterior_sd, 30)]:
        for _ in range(count):
            op.routine(mean + sd * rng.standard_normal(size), output)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", make_inexact_solvers())
def test_inexact_linear_solver_is_accepted(name, seed):
    rng = np.random.default_rng(seed)
    for prior_sd in 10 ** (np.array([-6, -3, 0, 4]) + rng.uniform(-1, 1, 4)):
        function, adjoint = make_inexact_solvers()[name]
        op = pmi.ForwardModel(function, SIZE, vjp=lambda u, w, f=adjoint: f(w), linear=True)
        center, posterior_sd = prior_sd * rng.standard_normal(SIZE), 10 ** rng.uniform(-5, 0)
        simulate_sampler_calls(op, center, prior_sd, prior_sd * posterior_sd, seed)
        np.testing.assert_allclose(
            op.solver.compute_flat_value([np.zeros(SIZE)]), function(np.zeros(SIZE)), atol=1e-12
        )


NONLINEAR = {
    "cap": lambda u: np.minimum(u, 1.2),
    "distant_cap": lambda u: np.minimum(u, 100),
    "cap_with_offset": lambda u: round_digits(280 + np.minimum(u, 1.2)),
    "cap_on_small_output": lambda u: np.append(1e3 * u[:-1], np.clip(u[-1], -1.2, 1.2)),
    "absolute": np.abs,
    "sign": np.sign,
    "odd": np.tanh,
    "weak_square": lambda u: u + 1e-4 * u**2,
    "bounded_term": lambda u: u + 0.5 * np.sin(u),
    "only_in_posterior": lambda u: u + 0.05 * np.exp(-(((u - 0.7) / 0.01) ** 2)),
}


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", NONLINEAR)
def test_nonlinear_function_raises(name, seed):
    op = pmi.ForwardModel(NONLINEAR[name], 3, linear=True, fails_on=Exception)
    for _ in range(2):
        with pytest.raises(LinearityError, match="not linear"):
            simulate_sampler_calls(op, 0.7, 1.0, 0.005, seed, size=3)


@pytest.mark.parametrize(
    ("derivative", "message"),
    [
        ({"vjp": lambda u, w: w @ MATRIX / 2}, "vjp.*0.5 times"),
        ({"vjp": lambda u, w: w @ MATRIX * 1.03}, "vjp.*1.03 times"),
        ({"vjp": lambda u, w: MATRIX @ w}, "vjp is not its adjoint"),
        ({"jvp": lambda u, v: v @ MATRIX}, "jvp does not match"),
    ],
)
def test_wrong_derivative_raises(derivative, message):
    op = pmi.ForwardModel(lambda u: MATRIX @ u, SIZE, linear=True, **derivative)
    with pytest.raises(LinearityError, match=message):
        simulate_sampler_calls(op, 0.0, 1.0, 0.1, seed=0)


@pytest.mark.parametrize("index", [0, 417, 999])
def test_adjoint_error_in_one_value_is_located(index):
    weights = np.where(np.arange(1000) == index, 0.5, 1.0)
    op = pmi.ForwardModel(lambda u: weights * u, 1000, vjp=lambda u, w: w, linear=True)
    with pytest.raises(LinearityError, match=f"index {index} .* 2 times"):
        simulate_sampler_calls(op, 0.0, 1.0, 0.1, seed=0, size=1000)


def test_linear_operator_is_checked():
    operator = LinearOperator((SIZE, SIZE), matvec=MATRIX.dot, rmatvec=MATRIX.dot)
    with pytest.raises(LinearityError, match="adjoint"):
        pmi.ops.matvec(operator, np.ones(SIZE)).eval(mode="FAST_COMPILE")


def test_solve_count_grows_logarithmically():
    calls, rng = [], np.random.default_rng(0)
    op = pmi.ForwardModel(lambda u: calls.append(1) or MATRIX @ u, SIZE, linear=True)
    for _ in range(4096):
        op.routine(rng.standard_normal(SIZE), np.empty(SIZE))
    assert len(calls) - 4096 < 3 * np.log2(4096)


def test_solver_exception_on_probe_inputs_is_ignored():
    def solve(u, gain):
        if (u <= 0).any():
            raise ValueError("negative concentration")
        return gain * u, u.sum()

    op = pmi.ForwardModel(solve, [(2,), ()], linear=True)
    assert op([1.0, 2.0], 3.0)[0].eval(mode="FAST_COMPILE").tolist() == [3, 6]


def build_model(op, data=(1.0, 0.5)):
    with pm.Model(model=None) as model:
        pm.Normal("y", op(pm.Normal("u", shape=2)), 0.3, observed=pm.Data("data", np.array(data)))
    return model


def run_diagnostic():
    fit = pmi.laplace(20, model=build_model(lambda u: u), random_seed=0)
    return pmi.diagnostics.information(fit)


METHODS = {
    "sample": lambda: pmi.sample(random_seed=0, cores=1, quiet=True),
    "laplace": lambda: pmi.laplace(random_seed=0),
    "least_squares": pmi.least_squares,
    "scam": lambda: sample_step(pmi.SCAM(), draws=10, tune=10),
    "kalman": lambda: pmi.Filter(pm.modelcontext(None)).update({"data": [1.0, 0.5]}),
    "information": run_diagnostic,
}
FALSE_DECLARATIONS = {
    "not linear": {"function": NONLINEAR["cap"], "vjp": lambda u, w: w},
    "not its adjoint": {"function": lambda u: 3 * u, "vjp": lambda u, w: w},
}


@pytest.mark.parametrize("message", FALSE_DECLARATIONS)
@pytest.mark.parametrize("method", mark_slow_except(METHODS, quick=["sample"]))
def test_every_method_raises(method, message):
    op = pmi.ForwardModel(shape=2, linear=True, **FALSE_DECLARATIONS[message])
    with build_model(op), pytest.raises(LinearityError, match=message):
        METHODS[method]()


@pytest.mark.parametrize("seed", SEEDS)
def test_affine_function_gives_exact_draws(seed):
    matrix = MATRIX[:2, :2]
    op = pmi.ForwardModel(lambda u: matrix @ u + 5, 2, vjp=lambda u, w: w @ matrix, linear=True)
    idata = pmi.sample(model=build_model(op, (6.0, 5.5)), random_seed=seed, quiet=True)
    mean, cov = compute_linear_posterior(np.zeros(2), np.eye(2), matrix, 0.3, np.array([1.0, 0.5]))
    assert idata.posterior.attrs["method"].startswith("exact draws")
    assert_moments(idata.posterior["u"], mean, np.diag(cov))


def test_affine_pushforward_excludes_the_offset():
    u = pt.dvector(shape=(2,))
    y = pmi.ForwardModel(lambda u: 3 * u + 5, 2, linear=True)(u)
    tangent = pushforward(y, u, u, use_op_pushforward=True).eval(
        {u: [1.0, 2.0]}, mode="FAST_COMPILE"
    )
    assert tangent.tolist() == [3, 6]


@pytest.mark.parametrize(
    "name", mark_slow_except(["cg", "gmres", "jacobi", "warm_start"], quick=["cg"])
)
def test_laplace_with_an_iterative_linear_solver(name):
    function, adjoint = make_inexact_solvers()[name]
    solver = pmi.ForwardModel(function, SIZE, vjp=lambda u, w: adjoint(w), linear=True)
    matrix = np.linalg.inv(STIFFNESS)
    data = matrix @ np.linspace(-1, 1, SIZE)
    with pm.Model():
        pm.Normal("y", solver(pm.Normal("u", shape=SIZE)), 0.3, observed=data)
        fit = pmi.laplace(random_seed=0)
    mean, covariance = compute_linear_posterior(np.zeros(SIZE), np.eye(SIZE), matrix, 0.3, data)
    np.testing.assert_allclose(fit["mode"]["u"], mean, atol=0.01)
    np.testing.assert_allclose(fit["sd"]["u"], np.sqrt(np.diag(covariance)), rtol=0.01)
