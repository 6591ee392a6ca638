"""The checks of `diagnose` that solve the model again."""

import numpy as np
import xarray as xr
from scipy import stats

from pymc_inverse.diagnostics.approximation.budget import SolveBudget
from pymc_inverse.diagnostics.autocorrelation import Autocorrelation, AutocorrelationTest
from pymc_inverse.diagnostics.diagnosis.advice import Advice
from pymc_inverse.diagnostics.diagnosis.report import Finding
from pymc_inverse.diagnostics.fit import FIT_SIGNIFICANCE, run_chi_square_test
from pymc_inverse.diagnostics.inputs import get_spaced_indices
from pymc_inverse.diagnostics.residual_scores import ResidualScorer
from pymc_inverse.model.solvers.noise import count_noise_solves
from pymc_inverse.optimize.stochastic import MAX_PREDICTION_COUNT
from pymc_inverse.runtime.target import FAILURES

BUDGET_EXCEEDED = Finding(
    "skipped", "It needs more solves than max_solves leaves.", advice="Raise max_solves."
)
FIT_CHECKS = ("fit", "autocorrelation")
_WIDTH_LEVEL, _AUTOCORRELATION_LEVEL = 0.003, 0.001
# AR(1) noise with this autocorrelation changes the sd of a mean by 10%.
_MAX_NEGLIGIBLE_AUTOCORRELATION = 0.1
_FIT_DRAW_COUNT, _PRIOR_DRAW_COUNT, _PROPOSAL_COUNT, _AXIS_COUNT = 200, 100, 128, 8


def check_fit(
    budget: SolveBudget, points: np.ndarray, rng: np.random.Generator, prior_weight: float = 1.0
) -> dict[str, Finding]:
    """Return the findings on the residuals' size (``fit``) and their ``autocorrelation``.

    A single row of `points` is a point estimate, made with `prior_weight` on the prior's penalty.
    """
    if budget.remaining < _FIT_DRAW_COUNT:
        return dict.fromkeys(FIT_CHECKS, BUDGET_EXCEEDED)
    scorer = ResidualScorer(budget.problem, rng)
    if not scorer.size:
        text = "The model has no observed variable with a distribution function."
        return dict.fromkeys(FIT_CHECKS, Finding("skipped", text))
    is_point_estimate = len(points) == 1
    points = points.repeat(2, axis=0) if is_point_estimate else points
    autocorrelation = AutocorrelationTest(budget.problem.model, scorer.is_missing)
    test = run_chi_square_test(
        budget.problem, scorer, points, _FIT_DRAW_COUNT, autocorrelation, prior_weight
    )
    budget.add_solves(test.attrs["solves"])
    if not test["p_value"] > FIT_SIGNIFICANCE and budget.has_stochastic_solver():
        solve_count = _FIT_DRAW_COUNT + count_noise_solves(scorer.size)
        if scorer.size > MAX_PREDICTION_COUNT:
            text = f"The solver is stochastic, and the data number over {MAX_PREDICTION_COUNT:,}."
            return dict.fromkeys(FIT_CHECKS, Finding("skipped", text))
        if budget.remaining < solve_count:
            return dict.fromkeys(FIT_CHECKS, BUDGET_EXCEEDED)
        test = run_chi_square_test(
            budget.problem, scorer, points, _FIT_DRAW_COUNT, None, prior_weight, True
        )
        budget.add_solves(test.attrs["solves"])
    worst = autocorrelation.get_most_significant(is_point_estimate=is_point_estimate)
    return {
        "fit": _report_chi_square(test, scorer, is_point_estimate),
        "autocorrelation": _report_autocorrelation(worst),
    }


def _report_chi_square(
    test: xr.Dataset, scorer: ResidualScorer, is_point_estimate: bool
) -> Finding:
    p_value, sd = float(test["p_value"]), float(test["residual_sd"])
    text = f"Chi-square is {float(test['chi_square']):,.1f} for {scorer.size:,} data"
    text += f" (p = {p_value:.2g})"
    if not p_value > FIT_SIGNIFICANCE:
        text += f": {float(test['misfit']):,.1f} from the residuals, which are {sd:.2g} times the"
        text += f" noise, and {float(test['penalty']):,.1f} from the prior penalty."
        advice = (
            "The noise level is too small, the prior too narrow, or the forward model wrong. Check "
            "them, or give the noise level a prior."
            if scorer.has_fixed_noise
            else "A prior is too narrow, the data vary more than the likelihood allows, or the "
            "forward model is wrong."
        )
        return Finding("problem", text, p_value, advice)
    # A point estimate fits some of the noise, so its residuals are expected to be small.
    lower_p_value = stats.chi2.cdf(scorer.size * sd**2, scorer.size)
    if not is_point_estimate and lower_p_value < FIT_SIGNIFICANCE:
        cause = "The noise level may be too large"
        if not scorer.has_fixed_noise:
            cause = "The data vary less than the likelihood allows"
        text += f", but the residuals are only {sd:.2g} times the noise."
        return Finding("caution", text, p_value, f"{cause}, which widens the posterior.")
    return Finding("ok", f"{text}.", p_value)


def _report_autocorrelation(worst: Autocorrelation | None) -> Finding:
    if worst is None:
        return Finding(
            "ok", "No observed variable has an ordered axis that is long enough to test."
        )
    if worst.p_value > _AUTOCORRELATION_LEVEL:
        text = f"The residuals are not autocorrelated (p = {worst.p_value:.2g})."
        return Finding("ok", text, worst.value)
    text = (
        f"The residuals of {worst.variable!r} have an autocorrelation of {worst.value:.2f} at lag "
        f"{worst.lag} along {worst.axis} (p = {worst.p_value:.1g})."
    )
    advice = (
        "The forward model or the prior misses structure in the data, or the noise has a "
        "correlation that the likelihood lacks, so the posterior's width is wrong. Plot "
        "pmi.diagnostics.residuals, and extend the model or the noise covariance."
    )
    is_large = abs(worst.value) > _MAX_NEGLIGIBLE_AUTOCORRELATION
    return Finding("problem" if is_large else "caution", text, worst.value, advice)


def check_failures(
    sample_stats: xr.Dataset, budget: SolveBudget | None, rng: np.random.Generator
) -> Finding:
    """Count failed solves in the run, and at draws from the prior, which works for any sampler."""
    parts, run_rate, prior_rate = [], 0.0, 0.0
    if "n_failed" in sample_stats and "n_evals" in sample_stats:
        failure_count = int(sample_stats["n_failed"].sum())
        eval_count = int(sample_stats["n_evals"].sum())
        run_rate = failure_count / max(eval_count, 1)
        parts.append(f"{failure_count:,} of the run's {eval_count:,} proposals")
    if budget is not None and budget.remaining >= _PRIOR_DRAW_COUNT:
        failure_count, exceptions = _count_prior_failures(budget, rng)
        prior_rate = failure_count / _PRIOR_DRAW_COUNT
        parts.append(f"{failure_count} of {_PRIOR_DRAW_COUNT} draws from the prior{exceptions}")
    if not parts:
        return Finding("skipped", "The sampler counted no failures, and the model was not solved.")
    text, max_rate = f"The model failed at {' and at '.join(parts)}.", max(run_rate, prior_rate)
    if not max_rate:
        return Finding("ok", text, 0)
    advice = (
        "The posterior excludes the region where it fails. Make the solver converge there, or "
        "exclude those values in the prior."
    )
    is_frequent = run_rate > 0.01 or prior_rate > 0.1
    return Finding("problem" if is_frequent else "caution", text, max_rate, advice)


def _count_prior_failures(budget: SolveBudget, rng: np.random.Generator) -> tuple[int, str]:
    problem, prior, exceptions = budget.problem, budget.problem.continuous_prior, []
    initial_count = problem.base_target.counts[FAILURES]
    for point in prior.mean + prior.scale * rng.standard_normal((_PRIOR_DRAW_COUNT, problem.size)):
        try:
            problem.evaluate_log_density(point[None])
        except Exception as error:  # the run never reached this point, so fails_on may omit it
            exceptions.append(type(error).__name__)
    budget.add_solves(len(exceptions))
    failure_count = int(problem.base_target.counts[FAILURES] - initial_count) + len(exceptions)
    names = ", ".join(sorted(set(exceptions)))
    return failure_count, f" ({len(exceptions)} raised {names})" if exceptions else ""


def check_width(
    budget: SolveBudget,
    points: np.ndarray,
    excess: np.ndarray,
    axes: np.ndarray,
    rng: np.random.Generator,
    advice: Advice,
) -> Finding:
    """Test whether the draws are as wide as the posterior along informed axes.

    At stationarity, a Metropolis move is as likely as its reverse. So accepted moves go away from
    the mean as often as toward it, whatever the posterior's shape or bounds. From underdispersed
    draws, more go away.
    """
    if budget.has_stochastic_solver():  # moves with noisy densities are not reversible
        return Finding("skipped", "The solver is stochastic, and this check needs exact densities.")
    if budget.remaining < _PROPOSAL_COUNT * (1 + min(len(axes), _AXIS_COUNT)):
        return BUDGET_EXCEEDED
    problem, scale = budget.problem, budget.problem.continuous_prior.scale
    axis_indices = np.unique(np.linspace(0, len(axes) - 1, _AXIS_COUNT).astype(int))
    starts = points[get_spaced_indices(len(points), _PROPOSAL_COUNT)]
    log_densities, offsets = problem.evaluate_log_density(starts), starts - points.mean(axis=0)
    if not np.isfinite(log_densities).all():
        return Finding(
            "problem", "The model has zero density at some draws.", advice="Pass the sampled model."
        )
    tests = []
    for k in axis_indices:
        steps = 1.5 * rng.standard_normal(len(starts)) / np.sqrt(1 + max(excess[k], 0))
        proposals = starts + np.outer(steps, scale * axes[k])
        log_ratios = problem.evaluate_log_density(proposals) - log_densities
        is_accepted = log_ratios > -rng.standard_exponential(len(starts))
        projections = offsets @ (axes[k] / np.where(scale > 0, scale, np.inf))
        is_outward = np.abs(projections + steps) > np.abs(projections)
        outward_count, count = int(is_outward[is_accepted].sum()), int(is_accepted.sum())
        p_value = stats.binomtest(outward_count, count).pvalue if count else 1.0
        tests.append((p_value, outward_count, count, k))
    p_value, outward_count, count, k = min(tests)
    p_value = min(1.0, p_value * len(tests))
    if p_value > _WIDTH_LEVEL:
        text = f"Metropolis moves along {len(tests)} directions neither widen nor narrow the draws"
        return Finding("ok", f"{text} (p = {p_value:.2g}).", p_value)
    text = (
        f"The draws are too {'narrow' if 2 * outward_count > count else 'wide'} along "
        f"direction[{k}]: {outward_count} of {count} Metropolis moves went outward; half are "
        f"expected to (p = {p_value:.1g})."
    )
    return Finding("problem", text, p_value, advice.wrong_width)
