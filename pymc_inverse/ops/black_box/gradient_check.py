"""Checks a solver's derivatives against finite differences."""

from collections.abc import Sequence

import numpy as np

from pymc_inverse.ops.black_box.finite_differences import FiniteDifferences
from pymc_inverse.ops.black_box.solver import Solver

# No step suits both a noisy and a strongly nonlinear solver, so the smallest error is used.
_STEPS = (1e-2, 1e-3, 1e-4, 1e-5, 1e-6)


def check_derivatives(
    solver: Solver,
    inputs: Sequence[np.ndarray],
    has_vjp: bool,
    has_jvp: bool,
    rtol: float,
    rng: np.random.Generator,
) -> None:
    """Raise a ValueError that lists every wrong derivative, by input and output."""
    if not np.isfinite(solver.compute_flat_value(inputs)).all():
        raise ValueError(f"{solver.name} fails at these inputs; check it where it has a solution.")
    mismatches = []
    for i, x in enumerate(inputs):
        tangents = [np.zeros_like(other) for other in inputs]
        size = FiniteDifferences(0.5, None).compute_steps(x)
        tangents[i] = np.asarray(size * rng.standard_normal(x.shape))
        estimates = [_compute_central_difference(solver, inputs, tangents, step) for step in _STEPS]
        jvps = [np.empty(shape) for shape in solver.shapes]
        if has_jvp:
            solver.push_forward(*inputs, *tangents, *jvps)
        for j, shape in enumerate(solver.shapes):
            expected = np.array([estimate[j].ravel() for estimate in estimates])
            errors = {"jvp": _compute_min_error(jvps[j].ravel(), expected)} if has_jvp else {}
            if has_vjp:
                cotangents = [np.zeros(s) for s in solver.shapes]
                cotangents[j] = np.asarray(rng.standard_normal(shape))
                vjps = [np.empty_like(other) for other in inputs]
                solver.pull_back(*inputs, *cotangents, *vjps)
                product = np.vdot(vjps[i], tangents[i])
                errors["vjp"] = _compute_min_error(product, expected @ cotangents[j].reshape(-1, 1))
            mismatches += [
                f"the {kind} of output {j} with respect to input {i} has relative error {error:.2g}"
                for kind, error in errors.items()
                if not error <= rtol
            ]
    if mismatches:
        raise ValueError(
            f"{solver.name} disagrees with finite differences: {'; '.join(mismatches)}."
        )


def _compute_central_difference(
    solver: Solver, inputs: Sequence[np.ndarray], tangents: Sequence[np.ndarray], step: float
) -> list[np.ndarray]:
    sides = [[np.empty(shape) for shape in solver.shapes] for _ in range(2)]
    for sign, outputs in zip((step, -step), sides, strict=True):
        perturbed = [np.asarray(x + sign * t) for x, t in zip(inputs, tangents, strict=True)]
        solver.compute_value(*perturbed, *outputs)
    return [(above - below) / (2 * step) for above, below in zip(*sides, strict=True)]


def _compute_min_error(actual: np.ndarray, estimates: np.ndarray) -> float:
    size = np.maximum(np.linalg.norm(estimates, axis=1), np.linalg.norm(actual))
    errors = np.linalg.norm(estimates - actual, axis=1) / np.where(size == 0, 1, size)
    return float(np.fmin.reduce(errors))
