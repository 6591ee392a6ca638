"""Standardized residuals, and the chi-square test of the model's fit."""

from typing import Any

import numpy as np
import xarray as xr
from pymc import Model
from pymc.util import get_random_generator
from scipy import stats

from pymc_inverse.diagnostics.autocorrelation import AutocorrelationTest
from pymc_inverse.diagnostics.inputs import SAMPLE_DIMS, get_posterior, read_model, thin_draws
from pymc_inverse.diagnostics.residual_scores import ResidualScorer
from pymc_inverse.model.full_model import FullModel
from pymc_inverse.model.results import build_dataset
from pymc_inverse.model.solvers.noise import count_noise_solves, measure_solver_noise
from pymc_inverse.runtime.validation import check_count

# The p-value below which a fit is rejected.
FIT_SIGNIFICANCE = 0.003
_BLOCK_ENTRIES = 2**21


def residuals(
    idata: xr.DataTree, *, draws: int = 200, random_seed: Any = 0, model: Model | None = None
) -> xr.DataTree:
    """Return the predictions at some draws, and the data's residuals in units of their noise.

    Parameters
    ----------
    idata : DataTree
        A result with draws.
    draws : int
        The maximum number of draws to use, at one solve each.
    random_seed : optional
        The seed of the randomized quantile residuals of discrete data.
    model : Model, optional
        By default, the model in context.

    Returns
    -------
    DataTree
        With each observed variable in the groups ``predicted`` (without noise) and ``residual``.
        A residual is whitened for Gaussian noise, and otherwise is the normal quantile of the
        datum's distribution function.

    References
    ----------
    Dunn and Smyth (1996), "Randomized quantile residuals", J. Comput. Graph. Stat. 5.

    Examples
    --------
    >>> import pymc_inverse as pmi
    >>> with pmi.problems.deconvolution(size=32):
    ...     result = pmi.diagnostics.residuals(pmi.laplace(random_seed=0))
    >>> result["residual"]["data"].shape
    (1, 200, 64)
    """
    check_count("draws", draws)
    problem = read_model(idata, model)
    thinned = thin_draws(get_posterior(idata), draws)
    scorer = _require_residuals(ResidualScorer(problem, get_random_generator(random_seed)))
    shape = tuple(thinned.sizes[dim] for dim in SAMPLE_DIMS)
    groups = {}
    outputs = scorer.evaluate(problem.read_points(thinned))
    for group, arrays in zip(("predicted", "residual"), outputs, strict=True):
        arrays = {name: array.reshape(shape + array.shape[1:]) for name, array in arrays.items()}
        labeled = build_dataset(problem.model, arrays, SAMPLE_DIMS)
        groups[group] = labeled.assign_coords({dim: thinned[dim].values for dim in SAMPLE_DIMS})
    return xr.DataTree.from_dict(groups)


def chi_square(
    idata: xr.DataTree, *, draws: int = 200, random_seed: Any = 0, model: Model | None = None
) -> xr.Dataset:
    """Test whether the data could have come from the prior, the forward model and the noise.

    The statistic is the squared posterior mean of the `residuals`, plus that of the whitened
    unknowns. In a linear-Gaussian model it is the minimum of the retrieval's cost, which is
    chi-square with one degree of freedom for each datum. The second term matters: a flexible field
    can fit data whose noise is understated, but only with a large prior penalty. Variables with
    other priors are excluded from it, which makes the test conservative.

    Parameters
    ----------
    idata, draws, random_seed, model
        As in `residuals`.

    Returns
    -------
    Dataset
        ``chi_square``, its parts ``misfit`` and ``penalty``, ``n_data``, and the upper-tail
        ``p_value``. ``residual_sd`` is the root mean square residual of the draws, which is near 1
        when the noise level is right.

    References
    ----------
    Rodgers (2000), "Inverse Methods for Atmospheric Sounding", World Scientific, chapter 12.

    Examples
    --------
    >>> import pymc_inverse as pmi
    >>> with pmi.problems.deconvolution(size=32):
    ...     test = pmi.diagnostics.chi_square(pmi.laplace(random_seed=0))
    >>> bool(test["p_value"] > 0.01)
    True
    """
    check_count("draws", draws, minimum=2)
    problem = read_model(idata, model)
    scorer = _require_residuals(ResidualScorer(problem, get_random_generator(random_seed)))
    points, initial_count = problem.read_points(get_posterior(idata)), problem.evaluator.solve_count
    is_stochastic = problem.calls_python and problem.precision.is_stochastic
    precision_solve_count = problem.evaluator.solve_count - initial_count
    test = run_chi_square_test(problem, scorer, points, draws, is_stochastic=is_stochastic)
    return test.assign_attrs(solves=test.attrs["solves"] + precision_solve_count)


def run_chi_square_test(
    problem: FullModel,
    scorer: ResidualScorer,
    points: np.ndarray,
    draws: int,
    autocorrelation: AutocorrelationTest | None = None,
    prior_weight: float = 1.0,
    is_stochastic: bool = False,
) -> xr.Dataset:
    """Return the chi-square test from `points`, solving the model at up to `draws` of them.

    The same solves are added to `autocorrelation`. `prior_weight` multiplies the penalty. If the
    solver `is_stochastic`, its covariance is measured and added to the data's.
    """
    if len(points) < 2:
        raise ValueError(f"The chi-square test needs at least two draws, not {len(points)}.")
    thinned = points[np.linspace(0, len(points) - 1, min(draws, len(points))).astype(int)]
    count, sums, square_sum = len(thinned), np.zeros(scorer.size), 0.0
    noise, solve_count = None, count
    if is_stochastic:
        solve = scorer.evaluate
        noise = measure_solver_noise(
            lambda rows: scorer.concatenate_scores(solve(rows)[1]), thinned[-1], scorer.size
        )
        solve_count += count_noise_solves(scorer.size)
    for block in np.array_split(thinned, min(count, 1 + count * scorer.size // _BLOCK_ENTRIES)):
        scores_by_name = scorer.evaluate(block)[1]
        scores = scorer.concatenate_scores(scores_by_name)
        scores = scores if noise is None else scores @ noise.whitening
        if autocorrelation is not None:
            autocorrelation.add_draws(scores_by_name)
        sums, square_sum = sums + scores.sum(axis=0), square_sum + (scores**2).sum()
    if np.isnan(square_sum):
        raise ValueError("The model fails at some of the draws. Pass the sampled model.")
    # Products of different draws only: the square of a mean would include its Monte Carlo noise.
    misfit = max(float(sums @ sums - square_sum) / (count * (count - 1)), 0.0)
    if noise is not None:  # each solve has added independent noise to the residuals
        square_sum = max(square_sum - count * noise.whitened_variance, 0.0)
    is_whitened = problem.block.mask_variables(lambda rv: rv in problem.block.priors)
    first, second = (half.mean(axis=0)[is_whitened] for half in np.array_split(points, 2))
    penalty = prior_weight * max(float(first @ second), 0.0)
    summary = {
        "chi_square": misfit + penalty,
        "misfit": misfit,
        "penalty": penalty,
        "n_data": scorer.size,
        "p_value": stats.chi2.sf(misfit + penalty, scorer.size),
        "residual_sd": np.sqrt(square_sum / (count * scorer.size)),
    }
    return xr.Dataset(summary, attrs={"solves": solve_count, "variables": ", ".join(scorer.shapes)})


def _require_residuals(scorer: ResidualScorer) -> ResidualScorer:
    if not scorer.size:
        raise ValueError(
            "The model has no observed variable with a distribution function, so its residuals are "
            "not defined. Write the likelihood as, for example, pm.Normal(..., observed=data)."
        )
    return scorer
