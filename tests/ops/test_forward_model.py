import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.gradient import pushforward, verify_grad

import pymc_inverse as pmi
from tests.support import sample_step

MATRIX = np.array([[1.0, 2.0, -1.0], [0.5, -3.0, 2.0]])
U, S = np.array([0.3, -0.2, 0.9]), np.array(1.7)


def solve(u, s):
    return s * np.sin(MATRIX @ u), u @ u


def vjp(u, s, first, second):
    return MATRIX.T @ (s * np.cos(MATRIX @ u) * first) + 2 * u * second, np.sin(MATRIX @ u) @ first


def jvp(u, s, du, ds):
    return s * np.cos(MATRIX @ u) * (MATRIX @ du) + ds * np.sin(MATRIX @ u), 2 * u @ du


def solve_with_pullback(u, s):
    return solve(u, s), lambda *cotangents: vjp(u, s, *cotangents)


SHAPES = [(2,), ()]
DIFFERENTIABLE = {
    "given": lambda: pmi.ForwardModel(solve, SHAPES, vjp=vjp, jvp=jvp),
    "shared": lambda: pmi.ForwardModel(solve_with_pullback, SHAPES, vjp=True, jvp=jvp),
    "differences": lambda: pmi.ForwardModel(solve, SHAPES, finite_differences=True),
}


def evaluate(op, *inputs):
    return [y.eval(mode="FAST_COMPILE") for y in op(*inputs, return_list=True)]


@pytest.mark.parametrize("build", DIFFERENTIABLE.values(), ids=DIFFERENTIABLE)
@pytest.mark.parametrize("output", [0, 1])
def test_derivatives_of_several_inputs_and_outputs(build, output):
    op, rng = build(), np.random.default_rng(0)
    verify_grad(lambda u, s: op(u, s)[output], [U, S], rng=rng, mode="FAST_COMPILE")
    u, du = pt.vector(shape=(3,)), rng.normal(size=3)
    for direct in (True, False):
        tangent = pushforward(op(u, S)[output], u, pt.as_tensor(du), use_op_pushforward=direct)
        actual = tangent.eval({u: U}, mode="FAST_COMPILE")
        np.testing.assert_allclose(actual, jvp(U, S, du, 0)[output], rtol=1e-4)
    op.check_gradient(U, S)


def test_value_and_gradient_share_one_solve():
    calls = []
    op = pmi.ForwardModel(lambda *x: calls.append(1) or solve_with_pullback(*x), SHAPES, vjp=True)
    u = pt.vector(shape=(3,))
    cost = op(u, S)[0].sum()
    _, gradient = pytensor.function([u], [cost, pt.grad(cost, u)], mode="NUMBA")(U)
    np.testing.assert_allclose(gradient, vjp(U, S, np.ones(2), 0)[0])
    assert len(calls) == 1


def test_one_proposal_costs_one_solve():
    calls = []
    with pm.Model():
        op = pmi.ForwardModel(lambda u: calls.append(1) or np.sin(u), (2,))
        u = pm.Normal("u", shape=2)
        pm.Normal("y", op(u), 0.3, observed=[0.1, 0.2])
        pm.Potential("again", -op(u).sum())
        reset_calls = lambda draw, **_: draw.tuning and calls.clear()
        idata = sample_step(pmi.PCN(), draws=100, tune=50, chains=1, callback=reset_calls)
    assert len(calls) == idata.sample_stats["n_evals"].sum()


def test_check_gradient_names_the_wrong_derivative():
    def compute_wrong_vjp(*arguments):
        first, second = vjp(*arguments)
        return first, 1.01 * second

    with pytest.raises(ValueError, match="vjp of output 0 with respect to input 1") as caught:
        pmi.ForwardModel(solve, SHAPES, vjp=compute_wrong_vjp, jvp=jvp).check_gradient(U, S)
    assert str(caught.value).count("relative error") == 1


def test_finite_differences_run_on_the_executor():
    threads = set()

    def solver(u):
        threads.add(threading.current_thread())
        return MATRIX @ u

    u = pt.vector(shape=(3,))
    for pool, function in [(ThreadPoolExecutor(2), solver), (ProcessPoolExecutor(2), MATRIX.dot)]:
        with pool:
            op = pmi.ForwardModel(function, 2, finite_differences=True, executor=pool)
            gradient = pt.grad(op(u).sum(), u).eval({u: U}, mode="FAST_COMPILE")
        np.testing.assert_allclose(gradient, MATRIX.sum(axis=0), rtol=1e-6)
    assert threads - {threading.main_thread()}


@pytest.mark.parametrize("result", [[1, 2], np.float32([1, 2]), np.arange(1.0, 4.0)[:2]])
def test_array_like_output_is_accepted(result):
    np.testing.assert_array_equal(evaluate(pmi.ForwardModel(lambda u: result, 2), U)[0], [1, 2])


def test_failure_gives_nan_and_skips_downstream_solver():
    masked = pmi.ForwardModel(lambda u: np.ma.array([1.0, 2.0], mask=[0, 1]), 2)
    np.testing.assert_array_equal(evaluate(masked, U)[0], [1, np.nan])
    first = pmi.ForwardModel(lambda u: 1 / 0, 2, fails_on=ZeroDivisionError)
    assert np.isnan(evaluate(pmi.ForwardModel(pytest.fail, 2), first(U))[0]).all()


@pytest.mark.parametrize(
    ("run", "message"),
    [
        (lambda: evaluate(pmi.ForwardModel(lambda u: u, 2), U), r"\(3,\), but \(2,\)"),
        (lambda: evaluate(pmi.ForwardModel(lambda u: None, 2), U), "returned None"),
        (lambda: evaluate(pmi.ForwardModel(lambda u: u, SHAPES), U), "tuple of 2 arrays"),
        (lambda: evaluate(pmi.ForwardModel(lambda u: u * 1j, 3), U), "complex"),
        (lambda: evaluate(pmi.ForwardModel(np.sin, 3, vjp=True), U), "pullback"),
        (lambda: pmi.ForwardModel(np.sin, (None,)), "shape must be"),
        (lambda: pmi.ForwardModel(np.sin, 3, fails_on="ValueError"), "exception classes"),
        (lambda: pmi.ForwardModel(np.sin, 3, vjp=vjp, finite_differences=True), "not both"),
    ],
)
def test_invalid_input_error_names_the_cause(run, message):
    with pytest.raises((ValueError, TypeError), match=message):
        run()


@pytest.mark.parametrize(("unit", "point"), [(1, 1e-13), (1, -1e-9), (1, 0.0), (1e-12, 2e-12)])
def test_finite_differences_near_zero_and_in_small_units(unit, point):
    op = pmi.ForwardModel(lambda u: np.exp(u / unit), (), finite_differences=True)
    gradient = np.empty(())
    op.solver.pull_back(np.array(point), np.array(1.0), gradient)
    assert gradient == pytest.approx(np.exp(point / unit) / unit, rel=1e-3)
