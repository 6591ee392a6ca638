"""The checks of `diagnose` that read only the result."""

import numpy as np
import xarray as xr

from pymc_inverse.diagnostics.diagnosis.advice import Advice
from pymc_inverse.diagnostics.diagnosis.report import Finding
from pymc_inverse.diagnostics.inputs import count_evaluations
from pymc_inverse.sampling.convergence import ConvergenceSummary

_RECOMMENDED_ESS = 400


def _get_min_ess(n_chains: int) -> int:
    """Return the ESS below which the estimates of ESS and R-hat are unreliable."""
    return max(100, 25 * n_chains)


def check_mixing(summary: ConvergenceSummary, n_chains: int, label: str, advice: Advice) -> Finding:
    """Check R-hat and ESS. `label` names the quantities in the finding."""
    text = summary.describe(label)
    if summary.ess < _get_min_ess(n_chains):
        text = f"There are too few effective draws. {text}"
        return Finding("problem", text, summary.ess, advice.poor_mixing)
    if not summary.chains_agree:
        return Finding("problem", f"The chains disagree. {text}", summary.ess, advice.poor_mixing)
    if summary.ess < _RECOMMENDED_ESS:
        remedy = f"That is enough for means, but not for intervals. {advice.low_ess}"
        return Finding("caution", text, summary.ess, remedy)
    return Finding("ok", text, summary.ess)


def check_modes(
    stats: xr.Dataset, summaries: list[ConvergenceSummary], n_chains: int, advice: Advice
) -> Finding:
    """Detect chains that mix within separate modes, and count the mode switches."""
    for summary in summaries:
        is_mixing = summary.ess_at_rhat >= _get_min_ess(n_chains)
        if not summary.chains_agree and summary.rhat > 1.1 and is_mixing:
            text = f"The chains mix well, but in different regions, as {summary.rhat_label} shows."
            if "lp" in stats:
                means = stats["lp"].mean([dim for dim in stats["lp"].dims if dim != "chain"])
                listed = ", ".join(f"{value:.1f}" for value in means.values)
                text += f" Their mean log densities are {listed}."
            return Finding("problem", text, 0, advice.missed_modes)
    mode_count = len(np.unique(stats["mode"])) if "mode" in stats else 0
    if "n_switches" in stats and mode_count > 1:
        switch_count = int(stats["n_switches"].sum())
        text = f"The chains switched {switch_count:,} times among {mode_count} modes."
        if switch_count >= 200:
            return Finding("ok", text, switch_count)
        remedy = "The modes' weights need hundreds of switches. Run longer."
        return Finding("problem" if switch_count < 20 else "caution", text, switch_count, remedy)
    if n_chains == 1 and "lp" in stats:
        return Finding("caution", "One chain cannot reveal other modes.", 0, "Run four chains.")
    return Finding("ok", "No chain is separated from the others.", 0)


def check_divergences(stats: xr.Dataset) -> Finding:
    """Count the divergent trajectories."""
    count, fraction = int(stats["diverging"].sum()), float(stats["diverging"].mean())
    if not count:
        return Finding("ok", "No trajectory diverged.", 0)
    text = f"{fraction:.2%} of the draws had a divergence, so part of the posterior may be missed."
    advice = "Raise target_accept."
    if "n_evals" not in stats:  # this package's steps do the non-centering themselves
        advice = "Raise target_accept, or write hierarchical priors in non-centered form."
    return Finding("problem" if fraction > 0.01 else "caution", text, fraction, advice)


def check_cost(stats: xr.Dataset, ess: float) -> Finding:
    """Report the cost per effective draw. The status is always "ok"."""
    evaluations, parts = count_evaluations(stats), []
    if evaluations:
        parts.append(f"{evaluations / ess:,.1f} model evaluations, apart from any tuning")
    if seconds := stats.attrs.get("sampling_time"):
        parts.append(f"{1000 * seconds / ess:,.1f} ms")
    if not parts:
        return Finding("ok", "The result records no cost.")
    text = f"An effective draw took {', and '.join(parts)}."
    return Finding("ok", text, evaluations / ess or np.nan)
