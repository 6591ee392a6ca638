"""The lengths at which a run with a target ESS is checked. They depend only on its draws."""

import logging
import math

import xarray as xr

from pymc_inverse.sampling.convergence import compute_min_bulk_ess, compute_worst_convergence

_log = logging.getLogger("pymc.inverse")

DEFAULT_DRAWS = 1000
_MIN_DRAWS, _MIN_EXTRA_DRAWS = 100, 50
# Unless `draws` is given, a run ends at this many draws for each effective one of the target.
_MAX_DRAWS_PER_ESS = 50
# The minimum ESS of a short run is noisy and mostly too low, so a run at most doubles at a time.
_MIN_GROWTH, _MAX_GROWTH, _MARGIN = 0.2, 1.0, 1.1


def get_draw_limits(draws: int | None, ess: float | None, chains: int) -> tuple[int, int]:
    """Return each chain's draws at the first check, and at most."""
    if ess is None:
        return (draws or DEFAULT_DRAWS,) * 2
    max_draws = draws or max(math.ceil(_MAX_DRAWS_PER_ESS * ess / chains), DEFAULT_DRAWS)
    return min(max(math.ceil(ess / chains), _MIN_DRAWS), max_draws), max_draws


def select_next_length(posterior: xr.Dataset, ess: float, max_draws: int) -> int | None:
    """Return the draws of each chain at the next check, or None if the run should end."""
    draws, summary = posterior.sizes["draw"], None
    if draws >= _MIN_DRAWS:
        summary = compute_worst_convergence(posterior)
    reached = 0.0 if summary is None else compute_min_bulk_ess(posterior)
    if summary is not None and summary.chains_agree and reached >= ess:
        return None
    if draws >= max_draws:
        message = "The run ended at its limit of %d draws per chain, before converging to ess=%g."
        _log.warning(message + " Raise draws, or call pmi.diagnose.", max_draws, ess)
        return None
    growth = min(max(_MARGIN * ess / max(reached, 1) - 1, _MIN_GROWTH), _MAX_GROWTH)
    return min(draws + max(math.ceil(growth * draws), _MIN_EXTRA_DRAWS), max_draws)
