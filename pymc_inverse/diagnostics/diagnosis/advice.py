"""The advice of `diagnose`, by the method that produced the result."""

from typing import NamedTuple

import xarray as xr

from pymc_inverse.diagnostics.inputs import (
    get_method_name,
    get_sample_stats,
    is_approximate,
    is_filtered,
)


class Advice(NamedTuple):
    """The advice for each kind of failed check."""

    low_ess: str
    poor_mixing: str
    no_movement: str
    wrong_width: str
    missed_modes: str


_RUN_LONGER = "Run longer, with a larger `draws`."
_RAISE_DRAWS = "Raise `draws`."
_NAME_MODES = "Give each mode's location to pmi.ModeJump(modes=...), or use pmi.ParallelTempering."
_USE_SAMPLE = "Use pmi.sample, which draws from the posterior itself."
_USE_THIN = "Use more chains and a larger `thin`."

USER_STEP_ADVICE = Advice(
    low_ess=_RUN_LONGER,
    poor_mixing="Run longer, or call pmi.sample without `step`, so that it chooses the method.",
    no_movement="Check the initial values and the step size, or call pmi.sample without `step`.",
    wrong_width="Use an adaptive step, or call pmi.sample without `step`.",
    missed_modes="Use pmi.ModeJump, or call pmi.sample without `step`: both move between modes.",
)
_SELECTED_STEP_ADVICE = Advice(
    low_ess=_RUN_LONGER,
    poor_mixing="Run longer, with a larger `draws` and `tune`.",
    no_movement="Check that the log density is finite and continuous near the initial values.",
    wrong_width="Check that this is the model that made the draws. If so, raise `tune`.",
    missed_modes=_NAME_MODES,
)
_LABEL_GIBBS_ADVICE = _SELECTED_STEP_ADVICE._replace(
    poor_mixing=f"Run longer. {_USE_THIN}", missed_modes=_USE_THIN
)
_POPULATION_ADVICE = Advice(
    _RAISE_DRAWS, _RAISE_DRAWS, _RAISE_DRAWS, _RAISE_DRAWS, "Raise `draws`, or use pmi.sample."
)
_APPROXIMATION_ADVICE = _POPULATION_ADVICE._replace(
    wrong_width=_USE_SAMPLE, missed_modes=_USE_SAMPLE
)


def select_advice(idata: xr.DataTree) -> Advice:
    """Return the advice that applies to the method that made `idata`."""
    stats = get_sample_stats(idata)
    if is_filtered(idata):
        return _POPULATION_ADVICE._replace(missed_modes=_RAISE_DRAWS)
    if is_approximate(idata):
        return _APPROXIMATION_ADVICE
    if "log_marginal_likelihood" in stats:
        return _POPULATION_ADVICE
    if "n_jumps" in stats:
        return _LABEL_GIBBS_ADVICE
    advice = _SELECTED_STEP_ADVICE if get_method_name(idata) else USER_STEP_ADVICE
    if "swap_rate" in stats:
        return advice._replace(
            missed_modes="Run longer, or give each mode's location to pmi.ModeJump(modes=...)."
        )
    return advice._replace(missed_modes=_NAME_MODES) if "mode" in stats else advice
