"""The distance between an approximation and the true posterior."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import xarray as xr
from pymc import Model
from pymc.util import get_random_generator

from pymc_inverse.diagnostics import inputs
from pymc_inverse.diagnostics.approximation import pooling
from pymc_inverse.diagnostics.approximation.approximate_posterior import Approximation
from pymc_inverse.diagnostics.approximation.budget import SolveBudget
from pymc_inverse.model.full_model import FullModel, check_same_data
from pymc_inverse.model.results import Quantities, build_dataset
from pymc_inverse.runtime.validation import check_allocation, check_count
from pymc_inverse.smc.weights import Weights

# A lower bound this high is close to the distance, which is at most one.
_MIN_REPORTED_BOUND = 0.9


def approximation_error(
    idata: xr.DataTree,
    *,
    approximate_model: Model | None = None,
    posterior: xr.DataTree | Literal["auto", "never"] = "auto",
    draws: int = 2000,
    max_solves: int = 50_000,
    var_names: str | Sequence[str] | None = None,
    random_seed: Any = 0,
    model: Model | None = None,
) -> xr.DataTree:
    """Measure how far an approximation is from the posterior of the true model.

    An approximation's own draws cannot show mass that it never visits. So they are pooled with as
    many from a defensive mixture: the Gaussians that exploration fits, inflated copies of them, and
    the prior. If the weights are still degenerate, they are pooled with draws of the true
    posterior.

    Parameters
    ----------
    idata : DataTree
        A result of `laplace`; draws of `approximate_model`; or any other draws, such as an
        ensemble, which represent the Gaussian with their mean and covariance.
    approximate_model : Model, optional
        The coarse or surrogate model that made `idata`, with the true model's free variables.
    posterior : DataTree, "auto" or "never"
        Draws of the true posterior, which replace the mixture. Under ``"auto"`` they are sampled if
        the mixture's weights are degenerate: within `max_solves` if the model calls a solver in
        Python, and otherwise by `sample`.
    draws : int
        The number of draws from the approximation, and the number that are pooled with them.
    max_solves : int
        The maximum number of solves of the true model, apart from a run of `sample`. The draws take
        ``2 * draws``, or twice that if a reported deterministic calls the solver.
    var_names : str or list of str, optional
        The variables to report on.
    random_seed : optional
        As in `pm.sample`.
    model : Model, optional
        The true model; by default, the model in context.

    Returns
    -------
    DataTree
        With ``hellinger`` (H² = 1 - ∫√(pq)) and its ``mcse``; ``reliable``; and the ``pareto_k`` of
        the approximation's own importance weights. The groups ``mean_shift`` (approximate minus
        true, in true sds) and ``sd_ratio`` (approximate over true) have each variable, and
        ``posterior`` has corrected draws, whose effective sample size is ``ess``.

        If it is not reliable, ``attrs["note"]`` says why, there is no ``posterior``, and the
        shifts and ratios are NaN. Only ``lower_bound`` is known then, and ``hellinger`` is NaN
        unless that bound is above 0.9.

    References
    ----------
    Vehtari, Simpson, Gelman, Yao and Gabry (2024), "Pareto smoothed importance sampling", JMLR 25.

    Examples
    --------
    >>> import pymc as pm, pymc_inverse as pmi
    >>> with pm.Model():
    ...     y = pm.Normal("y", pm.math.exp(pm.Normal("u")), 0.5, observed=1)
    ...     error = pmi.approximation_error(pmi.laplace(random_seed=0))
    >>> round(float(error["hellinger"]), 1), bool(error["reliable"])
    (0.2, True)
    """
    check_count("draws", draws, minimum=2 * pooling.MIN_ESS)
    check_count("max_solves", max_solves, minimum=4 * draws)
    if not isinstance(posterior, xr.DataTree) and str(posterior) not in ("auto", "never"):
        raise ValueError(f"posterior must be a result, 'auto' or 'never', not {posterior!r}.")
    inputs.get_posterior(idata)
    model, rng = inputs.get_model(model), get_random_generator(random_seed)
    problem = FullModel(model, inputs.get_whitening(idata))
    quantities = Quantities(problem, inputs.to_name_list(var_names))
    check_allocation("The pooled draws", 4 * draws * (problem.size + quantities.size))
    reported = [model[name] for name in quantities.shapes]
    extra_solves = 2 * draws if len(problem.select_solver_free(reported)) < len(reported) else 0
    budget = SolveBudget(problem, max_solves - 2 * draws - extra_solves)
    approximation = Approximation(idata, approximate_model, budget, draws, rng)
    if isinstance(posterior, str):
        pool = pooling.pool_with_new_draws(approximation, budget, posterior == "auto", rng)
    else:
        if inputs.is_approximate(posterior) and not problem.is_gaussian:
            raise ValueError("posterior is itself an approximation; pass a result of pmi.sample.")
        check_same_data(model, posterior)
        pool = pooling.pool_with_result(approximation, problem, posterior)

    distance, error, bound = pool.distance, pool.mcse, pool.lower_bound
    note = pool.unreliable_reason
    if pool.unreliable_reason:
        distance, error = bound if bound > _MIN_REPORTED_BOUND else np.nan, np.nan
    if approximation.redefined_fields:
        distance, error, bound = np.nan, np.nan, 0.0
        fields = approximation.redefined_fields
        note += f" The models define {fields} differently; compare moments only."
    summary = {
        "hellinger": distance,
        "mcse": error,
        "lower_bound": bound,
        "reliable": not pool.unreliable_reason,
        "pareto_k": pool.unpooled_weights.pareto_k,
        "ess": pool.true_weights.ess,
    }
    attrs = {
        "approximate": approximation.kind,
        "pooled_with": pool.source,
        "note": note.strip(),
        "solves": budget.solve_count + (0 if pool.unreliable_reason else extra_solves),
    }
    groups = _compare_moments(pool, approximation, problem, quantities, rng)
    return xr.DataTree.from_dict({"/": xr.Dataset(summary, attrs=attrs)} | groups)


def _compare_moments(
    pool: pooling.PooledSample,
    approximation: Approximation,
    problem: FullModel,
    quantities: Quantities,
    rng: np.random.Generator,
) -> dict[str, xr.Dataset]:
    """Return the shifts of the means, the ratios of the sds, and corrected draws."""

    def to_dataset(flat: np.ndarray) -> xr.Dataset:
        return build_dataset(problem.model, quantities.unflatten(flat, cast=False))

    if pool.unreliable_reason:
        nans = np.full(quantities.size, np.nan)
        return {group: to_dataset(nans.copy()) for group in ("mean_shift", "sd_ratio")}
    # A Laplace fit is reweighted like the true posterior, so that common Monte Carlo error cancels.
    is_reweighted = approximation.kind == "Laplace fit" and approximation.gaussian is not None
    true, approximate = pool.true_weights.normalized, pool.approximate_weights.normalized
    is_used = (true > 0) | (is_reweighted & (approximate > 0))
    values = quantities.evaluate_flat(pool.points if is_used.all() else pool.points[is_used])
    mean, sd = map(to_dataset, _compute_moments(values, true[is_used]))
    if is_reweighted:
        fit_mean, fit_sd = map(to_dataset, _compute_moments(values, approximate[is_used]))
    else:
        fit_mean, fit_sd = approximation.compute_moments(mean)
    rows = Weights(pool.true_weights.log[is_used]).resample(rng, len(approximation.points))
    draws = quantities.unflatten(values[rng.permutation(rows)][None])
    return {
        "mean_shift": -(mean - fit_mean) / sd.where(sd > 0),
        "sd_ratio": 1 / sd.where(sd > 0) * fit_sd,
        "posterior": build_dataset(problem.model, draws, inputs.SAMPLE_DIMS),
    }


def _compute_moments(values: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return weighted moments of each column, over the rows where it is finite."""
    mean, sd = np.empty((2, values.shape[1]))
    for start in range(0, len(mean), 256):
        part = slice(start, start + 256)
        mass = weights @ (is_finite := np.isfinite(values[:, part]))
        with np.errstate(invalid="ignore"):
            mean[part] = weights @ np.where(is_finite, values[:, part], 0) / mass
            squares = np.where(is_finite, values[:, part] - mean[part], 0) ** 2
            sd[part] = np.sqrt(weights @ squares / mass)
    return mean, sd
