"""`diagnose`: runs every check that applies to a result."""

from typing import Any

import numpy as np
import xarray as xr
from pymc import Model
from pymc.util import get_random_generator

from pymc_inverse.diagnostics import inputs
from pymc_inverse.diagnostics.approximation.budget import SolveBudget
from pymc_inverse.diagnostics.diagnosis import model_checks, run_checks
from pymc_inverse.diagnostics.diagnosis.advice import Advice, select_advice
from pymc_inverse.diagnostics.diagnosis.missed_mass import check_missed_mass
from pymc_inverse.diagnostics.diagnosis.report import Finding, Report
from pymc_inverse.diagnostics.inputs import SAMPLE_DIMS, is_approximate, is_filtered, read_model
from pymc_inverse.runtime.validation import check_count
from pymc_inverse.sampling.convergence import ConvergenceSummary, compute_worst_convergence

_MIN_DRAWS = 16
_MAX_AXES = 24
_CHECK_ORDER = (
    "approximation",
    "mixing",
    "informed",
    "width",
    "modes",
    "divergences",
    "failures",
    "fit",
    "autocorrelation",
    "cost",
)


def diagnose(
    idata: xr.DataTree,
    *,
    max_solves: int = 100_000,
    random_seed: Any = 0,
    model: Model | None = None,
) -> Report:
    """Check a run of any sampler, and report each problem with advice.

    It checks R-hat and ESS over every value (``mixing``) and along the directions that the data
    inform (``informed``); that the draws are as wide as the posterior there (``width``); ``modes``;
    ``divergences``; failed solves (``failures``); the ``fit`` to the data; and the residuals'
    ``autocorrelation``. It also states the ``cost`` of an effective draw. For a correct run of a
    correct model with an ESS of 400 or more, the false positive rate is under 1% at any model size.

    Parameters
    ----------
    idata : DataTree
        The result of a sampler, fit or filter. Checks that need the model also need every free
        variable in it.
    max_solves : int
        The maximum number of additional solves. The checks take about 1,500, and for a black box
        one more for each unknown. The search for unvisited mass takes 10,000 to 50,000. A check
        that would exceed the limit is reported as skipped.
    random_seed : optional
        As in `pm.sample`.
    model : Model, optional
        By default, the model in context. Without one, only the result is read.

    Returns
    -------
    Dataset
        It prints as a report. ``trusted`` is true if no check found a problem. By ``check`` it has
        the ``status`` (ok, caution, problem or skipped), ``finding``, ``value`` and ``advice``.

    References
    ----------
    Vehtari, Gelman, Simpson, Carpenter and Bürkner (2021), "Rank-normalization, folding, and
    localization: an improved R-hat", Bayesian Analysis 16.

    Examples
    --------
    >>> import pymc_inverse as pmi
    >>> with pmi.problems.deconvolution(size=32):
    ...     report = pmi.diagnose(pmi.sample(random_seed=0, quiet=True))
    >>> bool(report["trusted"])
    True
    """
    check_count("max_solves", max_solves, minimum=0)
    rng = get_random_generator(random_seed)
    model = Model.get_context(error_if_none=False) if model is None else inputs.get_model(model)
    if inputs.is_point_estimate(idata):
        return _diagnose_point_estimate(idata, model, max_solves, rng)
    if is_approximate(idata) and inputs.get_posterior(idata).sizes["draw"] < _MIN_DRAWS:
        skipped = Finding("skipped", f"It needs {_MIN_DRAWS} draws.", advice="Raise `draws`.")
        flag = _flag_approximation(idata)
        return Report.from_findings({"approximation": flag, "mixing": skipped}, 0)
    draws = inputs.get_posterior(idata, _MIN_DRAWS)
    n_chains, n_draws = (draws.sizes[dim] for dim in SAMPLE_DIMS)
    stats, advice = inputs.get_sample_stats(idata), select_advice(idata)
    names = [n for n, x in draws.items() if x.dims[:2] == SAMPLE_DIMS and x.dtype.kind in "fiub"]
    monitored = draws[names]
    if "lp" in stats and stats["lp"].shape == (n_chains, n_draws) and "lp" not in monitored:
        monitored["lp"] = SAMPLE_DIMS, stats["lp"].values

    model = None if is_filtered(idata) else model
    missing = [rv.name for rv in model.free_RVs if rv.name not in draws] if model else []
    budget = SolveBudget(read_model(idata, model), max_solves) if model and not missing else None
    findings: dict[str, Finding] = {}
    overall = compute_worst_convergence(monitored)
    summaries = [overall] if overall else []
    constant_names = _find_constant_variables(draws, model)
    if overall is None or constant_names:
        text = f"{', '.join(map(repr, constant_names)) or 'The chains'} never moved."
        findings["mixing"] = Finding("problem", text, 0, advice.no_movement)
    else:
        findings["mixing"] = run_checks.check_mixing(overall, n_chains, "values", advice)
    findings["failures"] = model_checks.check_failures(stats, budget, rng)
    if budget is None:
        skipped = _skip_model_check(idata, missing)
        findings |= dict.fromkeys(("informed", "width", *model_checks.FIT_CHECKS), skipped)
    else:
        points = budget.problem.read_points(draws)
        findings |= model_checks.check_fit(budget, points, rng)
        findings |= _check_informed_axes(budget, points, n_chains, summaries, rng, advice)
    findings["modes"] = run_checks.check_modes(stats, summaries, n_chains, advice)
    if budget is not None:
        findings["modes"] = check_missed_mass(
            budget, points, rng, findings["modes"], advice.missed_modes
        )
    if "diverging" in stats:
        findings["divergences"] = run_checks.check_divergences(stats)
    if summaries and all(x.chains_agree for x in summaries):
        findings["cost"] = run_checks.check_cost(stats, min(x.ess for x in summaries))
    is_exact_fit = budget and budget.problem.is_gaussian and inputs.is_laplace_fit(idata)
    if is_approximate(idata) and not is_exact_fit:
        findings["approximation"] = _flag_approximation(idata)
    _defer_fit_advice(findings)
    ordered = {name: findings[name] for name in _CHECK_ORDER if name in findings}
    return Report.from_findings(ordered, budget.solve_count if budget else 0)


def _diagnose_point_estimate(
    idata: xr.DataTree, model: Model | None, max_solves: int, rng: np.random.Generator
) -> Report:
    text = "The result is a point estimate, so it has no uncertainty to check."
    findings = {"approximation": Finding("caution", text, advice="Use pmi.laplace or pmi.sample.")}
    if model is None:
        findings |= dict.fromkeys(model_checks.FIT_CHECKS, _skip_model_check(idata, []))
        return Report.from_findings(findings, 0)
    budget = SolveBudget(read_model(idata, model), max_solves)
    point = budget.problem.read_points(idata.to_dataset())
    findings |= model_checks.check_fit(budget, point, rng, idata.attrs["weight"])
    return Report.from_findings(findings, budget.solve_count)


def _skip_model_check(idata: xr.DataTree, missing: list[str]) -> Finding:
    if is_filtered(idata):
        return Finding("skipped", "A filter's model describes one update, not this posterior.")
    if missing:
        text = f"The result has no draws of {missing}."
        return Finding("skipped", text, advice="Keep every free variable in var_names.")
    return Finding("skipped", "It needs the model.", advice="Pass model=.")


def _flag_approximation(idata: xr.DataTree) -> Finding:
    advice = "Measure it with pmi.approximation_error."
    if is_filtered(idata):
        advice = "Compare it with method='particle', or with a larger ensemble."
    text = "The draws are from an approximation, whose error these checks do not measure."
    return Finding("problem", text, advice=advice)


def _defer_fit_advice(findings: dict[str, Finding]) -> None:
    """Change the advice on a poor fit, in place, if the draws may be its cause."""
    failed = [x for x in _CHECK_ORDER if x in findings and findings[x].status == "problem"]
    causes = [name for name in failed if name in ("approximation", "mixing", "informed", "modes")]
    for name in set(failed).intersection(model_checks.FIT_CHECKS) if causes else ():
        advice = f"The draws may be the cause: see {causes[0]}. Otherwise: {findings[name].advice}"
        findings[name] = findings[name]._replace(advice=advice)


def _find_constant_variables(draws: xr.Dataset, model: Model | None) -> list[str]:
    """Return the continuous free variables that are constant over all draws."""
    names = [rv.name for rv in model.free_RVs if rv.name in draws] if model else []
    arrays = {name: draws[name].values for name in names if draws[name].dtype.kind == "f"}
    return [
        name
        for name, x in arrays.items()
        if x.size and all((x[:, k] == x[0, 0]).all() for k in range(x.shape[1] - 1, -1, -1))
    ]


def _check_informed_axes(
    budget: SolveBudget,
    points: np.ndarray,
    n_chains: int,
    summaries: list[ConvergenceSummary],
    rng: np.random.Generator,
    advice: Advice,
) -> dict[str, Finding]:
    """Check the mixing and the width along the most informed axes; append to `summaries`."""
    eigenpairs = budget.find_informed_axes(points[-1], rng, _MAX_AXES)
    if eigenpairs is None:
        return dict.fromkeys(("informed", "width"), model_checks.BUDGET_EXCEEDED)
    scale = budget.problem.continuous_prior.scale
    count = max(1, int((eigenpairs[0] > 0.5).sum()))
    excess, axes = eigenpairs[0][:count], eigenpairs[1][:count]
    if not len(axes):  # no direction is informed, so use an arbitrary one
        excess, axes = np.zeros(1), (scale > 0)[None] / np.sqrt(np.count_nonzero(scale) or 1)
    projections = points @ (axes / np.where(scale > 0, scale, np.inf)).T
    direction = (*SAMPLE_DIMS, "axis"), projections.reshape(n_chains, -1, len(axes))
    projected = compute_worst_convergence(xr.Dataset({"direction": direction}))
    if projected is None:
        informed = Finding("skipped", "The draws do not vary along the informed directions.")
    else:
        informed = run_checks.check_mixing(projected, n_chains, "informed directions", advice)
        summaries.append(projected)
    width = model_checks.check_width(budget, points, excess, axes, rng, advice)
    return {"informed": informed, "width": width}
