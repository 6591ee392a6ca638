"""Regularized least squares."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import numpy as np
import xarray as xr
from pymc import Model, modelcontext
from scipy import interpolate, optimize

from pymc_inverse.gaussian.reference import compute_variances
from pymc_inverse.model.linearization.misfit import MisfitEvaluator
from pymc_inverse.model.results import Quantities, build_dataset
from pymc_inverse.optimize.newton import Mode
from pymc_inverse.runtime.validation import check_positive
from pymc_inverse.sampling.full_problem import initialize_problem, require_objective
from pymc_inverse.sampling.mode_fitting import ModeFitter, describe_failure_causes, has_start

type Rule = Literal["discrepancy", "gcv", "l_curve"]

# The search covers this many powers of ten below a weight at which the penalty dominates.
_DECADES = 12


class _Solution(NamedTuple):
    mode: Mode
    misfit: float
    penalty: float
    degrees_of_freedom: float


def least_squares(
    weight: float | Rule = 1.0,
    *,
    initvals: dict[str, Any] | None = None,
    model: Model | None = None,
) -> xr.DataTree:
    """Minimize ``misfit + weight * penalty`` by Gauss-Newton steps.

    The misfit is chi-square, or the deviance for other likelihoods. The penalty is minus twice the
    log prior: for a Gaussian prior, the squared norm of the whitened unknowns.

    Parameters
    ----------
    weight : float, "discrepancy", "gcv" or "l_curve", default 1
        At 1 the solution is the posterior mode. ``"discrepancy"`` makes the misfit equal to the
        number of data, and relies on the noise level. Generalized cross-validation and the
        L-curve's corner need no noise level. All three need a Gaussian prior.
    initvals : dict, optional
        The start of a local search. By default a global search finds the mode of largest mass.
    model : Model, optional
        By default, the model in context.

    Returns
    -------
    DataTree
        With each variable at the solution, and ``weight``, ``misfit``, ``penalty`` and ``n_data``
        in `attrs`. If the weight was chosen, the group ``path`` has every weight that was tried.

    References
    ----------
    Hansen (2010), "Discrete Inverse Problems: Insight and Algorithms", SIAM, chapter 5.

    Examples
    --------
    >>> import pymc as pm, pymc_inverse as pmi
    >>> with pm.Model():
    ...     u = pm.Normal("u", 0, 1)
    ...     y = pm.Normal("y", u, 1, observed=2)
    ...     solution = pmi.least_squares(weight=3)
    >>> round(float(solution["u"]), 6)
    0.5
    """
    rules = {"discrepancy": _match_discrepancy, "gcv": _minimize_gcv, "l_curve": _find_corner}
    if not isinstance(weight, str):
        check_positive("weight", weight, required=True)
    elif weight not in rules:
        choices = f"a positive number or one of {list(rules)}"
        raise ValueError(f"weight must be {choices}, not {weight!r}.")
    model, rng = modelcontext(model), np.random.default_rng(0)
    problem, start = initialize_problem(model, initvals, rng)
    misfit = MisfitEvaluator(problem)
    if isinstance(weight, str) and not (problem.has_gaussian_prior and misfit.is_complete):
        raise ValueError(
            f"weight={weight!r} needs Gaussian priors, no potentials, fixed noise, and a "
            "likelihood such as Normal or Poisson. Otherwise give the weight as a number."
        )
    if isinstance(weight, str) and problem.precision.is_stochastic:
        raise ValueError(
            f"weight={weight!r} compares misfits, but the solver is stochastic. Give the weight as "
            "a number, or fix the solver's random seed."
        )
    fitter = ModeFitter(problem, start, rng, 1e-4)
    solutions: dict[float, _Solution] = {}

    def solve(log_weight: float) -> _Solution:
        if log_weight not in solutions:
            inverse_temperature = float(np.exp(-log_weight))
            objective = require_objective(misfit.build_objective(inverse_temperature))
            if solutions:
                nearest = solutions[min(solutions, key=lambda known: abs(known - log_weight))].mode
                mode = fitter.fit_from(objective, inverse_temperature, nearest.reference.mean)
            else:
                mode = fitter.fit_first(objective, inverse_temperature, has_start(model, initvals))
            mean, dof = mode.reference.mean, problem.size - compute_variances(mode.reference).sum()
            solutions[log_weight] = _Solution(mode, *misfit.evaluate_terms(mean), dof)
        return solutions[log_weight]

    if isinstance(weight, str):
        # The largest signal-to-noise ratio of any direction, from its posterior variance.
        gain = max(solve(0.0).mode.reference.direction_scales.min(initial=1.0) ** -2 - 1, 1e-6)
        grid = np.log(10 * gain) - np.log(10) * np.arange(0, _DECADES + 0.1, 0.5)
        log_weight = rules[weight](solve, grid, misfit.n_data)
    else:
        log_weight = float(np.log(weight))
    best = solve(log_weight)
    if not best.mode.converged and not best.mode.stalled:
        raise ValueError(f"Gauss-Newton did not converge. {describe_failure_causes(problem)}")
    quantities, point = Quantities(problem), best.mode.reference.mean
    values = build_dataset(model, quantities.unflatten(quantities.evaluate_flat(point[None])[0]))
    values.attrs |= {"weight": float(np.exp(log_weight)), "n_data": misfit.n_data}
    values.attrs |= {"misfit": best.misfit, "penalty": best.penalty}
    if not isinstance(weight, str):
        return xr.DataTree(values)
    tried = sorted(solutions)
    path = {f: ("weight", [getattr(solutions[w], f) for w in tried]) for f in _Solution._fields[1:]}
    return xr.DataTree.from_dict({"/": values, "path": xr.Dataset(path, {"weight": np.exp(tried)})})


type Solve = Callable[[float], _Solution]


def _match_discrepancy(solve: Solve, grid: np.ndarray, n_data: int) -> float:
    grid = np.concatenate([grid[:1] + np.log(1e4), grid])
    if solve(grid[0]).misfit <= n_data:
        raise ValueError(
            f"The prior mean alone fits the {n_data} data within their noise, so no weight makes "
            "the misfit that large. The noise level may be too high; try weight='gcv'."
        )
    for above, below in pairwise(grid):
        if solve(below).misfit < n_data:
            root = optimize.brentq(lambda w: solve(w).misfit - n_data, below, above, xtol=1e-6)
            return float(root)
    raise ValueError(
        f"No weight brings the misfit down to the number of data, {n_data}; the minimum is "
        f"{solve(grid[-1]).misfit:.4g}. The noise level may be too low; try weight='gcv'."
    )


def _truncate_grid(solve: Solve, grid: np.ndarray, n_data: int) -> np.ndarray:
    """Truncate the grid where the solution interpolates the data, or has stopped converging."""
    for count, log_weight in enumerate(grid):
        solution = solve(log_weight)
        has_failed = not (solution.mode.converged or solution.mode.stalled)
        if count > 4 and (has_failed or solution.degrees_of_freedom > 0.95 * n_data):
            return grid[:count]
    return grid


def _minimize_gcv(solve: Solve, grid: np.ndarray, n_data: int) -> float:
    def compute_gcv(log_weight: float) -> float:
        solution = solve(log_weight)
        return solution.misfit / (n_data - solution.degrees_of_freedom) ** 2

    grid = _truncate_grid(solve, grid, n_data)
    k = int(np.argmin([compute_gcv(log_weight) for log_weight in grid]))
    bounds = grid[min(k + 1, len(grid) - 1)], grid[max(k - 1, 0)]
    return float(optimize.minimize_scalar(compute_gcv, bounds=bounds, options={"xatol": 1e-3}).x)


def _find_corner(solve: Solve, grid: np.ndarray, n_data: int) -> float:
    grid = _truncate_grid(solve, grid, n_data)[::-1]
    log_terms = np.log([(solve(w).misfit, solve(w).penalty) for w in grid])
    curve = interpolate.CubicSpline(grid, log_terms)
    fine = np.linspace(grid[0], grid[-1], 1000)
    (dx, dy), (ddx, ddy) = curve(fine, 1).T, curve(fine, 2).T
    # Where the solution has stopped changing the curve is a point, and its curvature is noise.
    curvature = (dx * ddy - dy * ddx) / np.maximum(np.hypot(dx, dy), 0.02) ** 3
    if curvature.max() <= 0:
        raise ValueError("This problem's L-curve has no corner; try weight='gcv'.")
    return float(fine[np.argmax(curvature)])
