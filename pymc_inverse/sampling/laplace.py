"""The Laplace approximation."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import xarray as xr
from pymc import Model, modelcontext
from pymc.util import get_random_generator

from pymc_inverse.gaussian.reference import (
    Reference,
    build_reference,
    compute_max_rank,
    replace_mean,
    unwhiten,
)
from pymc_inverse.model.linearization.misfit import MisfitEvaluator
from pymc_inverse.model.linearization.sensitivity import differentiate_quantities
from pymc_inverse.model.posterior import Problem
from pymc_inverse.model.results import (
    Quantities,
    build_chain_dataset,
    build_data_tree,
    build_dataset,
    check_memory,
)
from pymc_inverse.model.solver_precision import SolverProbe
from pymc_inverse.model.stored_reference import REFERENCE_GROUP, build_reference_group
from pymc_inverse.optimize.banded import compute_banded_variances, find_banded_mode
from pymc_inverse.optimize.exact import EXACT_FIT_TOLERANCE, fit_quadratic, is_at_max_rank
from pymc_inverse.optimize.newton import Mode, evaluate_point
from pymc_inverse.runtime.validation import check_count
from pymc_inverse.sampling.full_problem import (
    compute_initial_point,
    initialize_problem,
    require_objective,
)
from pymc_inverse.sampling.gaussian_draws import draw_quantities
from pymc_inverse.sampling.mode_fitting import ModeFitter, describe_failure_causes, has_start

MAX_DENSE_SIZE = 4096
_MAX_EXACT_SDS = 8192
_SD_PROBES = 2000


def laplace(
    draws: int = 1000,
    *,
    form: Literal["auto", "dense", "low_rank", "banded"] = "auto",
    chains: int = 1,
    var_names: Sequence[str] | None = None,
    initvals: dict[str, Any] | None = None,
    random_seed: Any = None,
    cores: int | None = None,
    progressbar: bool = True,
    model: Model | None = None,
) -> xr.DataTree:
    """Approximate the posterior by the Gaussian at its mode; exactly, if it is Gaussian.

    The fit is made after PyMC's transforms, with Gaussian priors whitened. It uses the Hessian
    where the model has a gradient, and the Gauss-Newton matrix where it has none.

    Parameters
    ----------
    draws, chains : int
        The number of independent draws is their product.
    form : {"auto", "dense", "low_rank", "banded"}
        How the covariance is stored: dense (up to 4,096 unknowns); as the prior with an update in
        the directions that the data inform; or as a banded precision, for Markov priors with local
        observations. ``"auto"`` takes the first of low-rank, dense and banded that applies.
    var_names : list of str, optional
        The variables to keep.
    initvals : dict, optional
        The start of a local search. By default a global search finds the mode of largest mass.
    random_seed, model
        As in `pm.sample`. `cores` and `progressbar` are accepted and ignored.

    Returns
    -------
    DataTree
        With draws in ``posterior``; each variable at the mode in ``mode`` and its linearized
        standard deviation in ``sd``; and the log evidence in
        ``sample_stats.log_marginal_likelihood``. Steps take it as their `reference`.

    Examples
    --------
    >>> import pymc as pm, pymc_inverse as pmi
    >>> with pm.Model():
    ...     u = pm.Normal("u", 3, 1)
    ...     y = pm.Normal("y", u, 1, observed=1)
    ...     fit = pmi.laplace(random_seed=0)
    >>> round(float(fit["mode"]["u"]), 6), round(float(fit["sd"]["u"]) ** 2, 6)
    (2.0, 0.5)
    """
    check_count("draws", draws, required=True)
    check_count("chains", chains, required=True)
    if form not in ("auto", "dense", "low_rank", "banded"):
        raise ValueError(f"form must be 'auto', 'dense', 'low_rank' or 'banded', not {form!r}.")
    model, rng = modelcontext(model), get_random_generator(random_seed)
    mode = None
    check_memory(model, compute_initial_point(model, initvals), var_names, chains * draws)
    if form != "banded":
        problem, start = initialize_problem(model, initvals, rng)
        mode = _fit_whitened_mode(problem, start, form, rng, has_start(model, initvals))
    if mode is None and form in ("auto", "banded"):
        problem, start = initialize_problem(model, initvals, rng, whitening="none")
        diagonal = build_reference(start, problem.prior.scale)
        mode = find_banded_mode(require_objective(problem.build_exact_objective()), diagonal, rng)
    if mode is None:
        raise ValueError(
            f"form={form!r} cannot represent this posterior: its {problem.size} unknowns have no "
            f"banded precision, and over {compute_max_rank(problem.size)} informed directions."
        )
    if not mode.converged:
        causes = describe_failure_causes(problem)
        raise ValueError(f"No mode with positive curvature was found. {causes}")
    quantities, reference = Quantities(problem, var_names), mode.reference
    posterior = draw_quantities(quantities, reference, chains, draws, rng)
    at_mode = quantities.unflatten(quantities.evaluate_flat(reference.mean[None])[0])
    log_evidence = np.full(chains, mode.log_mass)
    groups = {
        "sample_stats": build_chain_dataset({"log_marginal_likelihood": log_evidence}),
        "mode": build_dataset(model, at_mode),
        "sd": build_dataset(model, _compute_sds(problem, quantities, reference, rng)),
        REFERENCE_GROUP: build_reference_group(reference, problem.layout, problem.block.whitening),
    }
    return build_data_tree(model, posterior, {}, **groups)


def _fit_whitened_mode(
    problem: Problem, start: np.ndarray, form: str, rng: np.random.Generator, is_local: bool
) -> Mode | None:
    """Return the dense or low-rank fit, or None if the data inform too many directions."""
    size = problem.size
    if form == "dense" and size > MAX_DENSE_SIZE:
        raise ValueError(f"form='dense' takes at most {MAX_DENSE_SIZE} unknowns, not {size}.")
    max_rank = size if size <= MAX_DENSE_SIZE else compute_max_rank(size)
    is_low_precision = problem.precision.is_low_precision or problem.precision.is_stochastic
    # Second differences of a low-precision solver are far less accurate than its Jacobian.
    misfit = MisfitEvaluator(problem) if is_low_precision else None
    objective = require_objective(
        misfit.build_objective(1.0) if misfit else problem.build_exact_objective()
    )

    mode = None
    if problem.is_gaussian and not is_low_precision:
        tolerance = 0.0 if form == "dense" else EXACT_FIT_TOLERANCE / 100
        initial = replace_mean(problem.prior, start)
        fit, error = fit_quadratic(objective, initial, rng, tolerance, max_rank)
        mode = Mode(fit, evaluate_point(objective, fit.mean), error < EXACT_FIT_TOLERANCE)
        # An iterative solver is smooth, so it measures as precise, but is only nearly linear.
        has_failed = not (mode.converged or is_at_max_rank(fit, max_rank))
        if has_failed and SolverProbe.from_block(problem.block, problem.solver_guard):
            mode = None
    if mode is None:
        tolerance = 0.0 if form == "dense" else 1e-3
        fitter = ModeFitter(problem, start, rng, tolerance, max_rank, needs_curvature=True)
        mode = fitter.fit_first(objective, 1.0, is_local)
    return None if is_at_max_rank(mode.reference, max_rank) else mode


def _compute_sds(
    problem: Problem, quantities: Quantities, reference: Reference, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    """Return each variable's sd by the delta method at the mode."""
    size, derivative = problem.size, differentiate_quantities(quantities, reference.mean)
    is_exact = size <= _MAX_EXACT_SDS
    count, squares = size if is_exact else _SD_PROBES, np.zeros(quantities.size)
    for start in range(0, count, 64):
        rows = min(64, count - start)
        white = np.eye(rows, size, start) if is_exact else rng.standard_normal((rows, size))
        squares += (derivative.evaluate(unwhiten(reference, white), 1e-3, True) ** 2).sum(axis=0)
    sds = quantities.unflatten(np.sqrt(squares if is_exact else squares / count), cast=False)
    if not is_exact and problem.block.whitening == "none":
        flat_variances = compute_banded_variances(reference.scale, reference.bands)
        variances = problem.layout.unflatten(flat_variances)
        sds |= {name: np.sqrt(value) for name, value in variances.items() if name in sds}
    return sds
