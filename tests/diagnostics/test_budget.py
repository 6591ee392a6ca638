"""The limit on the solves of a diagnostic."""

import numpy as np
import pymc as pm
import pytest

import pymc_inverse as pmi
from pymc_inverse.diagnostics.approximation.budget import SolveBudget
from pymc_inverse.model.full_model import FullModel

SIZE = 30


@pytest.mark.parametrize("has_vjp", [False, True])
def test_informed_axes_count_their_solves_and_respect_the_limit(has_vjp):
    calls = []

    def solve(u):
        calls.append(u)
        return np.sinh(u)

    def apply_vjp(u, cotangent):
        return np.cosh(u) * cotangent

    with pm.Model() as model:
        forward = pmi.ForwardModel(solve, SIZE, vjp=apply_vjp if has_vjp else None)
        pm.Normal("y", forward(pm.Normal("u", shape=SIZE)), 0.5, observed=np.zeros(SIZE))
    problem, rng = FullModel(model, "all"), np.random.default_rng(0)
    for limit in (1000, SIZE // 2, 0):
        budget = SolveBudget(problem, limit)
        calls.clear()
        eigenpairs = budget.find_informed_axes(np.zeros(SIZE), rng)
        assert len(calls) <= budget.solve_count <= limit
        if limit > SIZE:
            np.testing.assert_allclose(eigenpairs[0], np.full(SIZE, 4.0), rtol=1e-3)
        else:
            assert eigenpairs is None
            assert has_vjp or not calls
