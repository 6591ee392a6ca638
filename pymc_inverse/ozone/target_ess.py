"""Samples in batches until a target ESS is reached."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import xarray as xr

from pymc_inverse.ozone.models import Inversion
from pymc_inverse.ozone.results import DRAWS_FOR_FIT, Convergence

# A run that would need more than this many draws for each effective one is stopped.
_MAX_DRAWS_PER_ESS = 50
_R_HAT_TOLERANCE = 16
# About the draws that one effective draw takes in a typical run; a slower one gets a second batch.
_DRAWS_PER_ESS, _MIN_DRAWS = 3.0, 100


def estimate_draw_count(target_ess: float, chains: int) -> int:
    """Return the draws of each chain that typically reach `target_ess`."""
    return max(math.ceil(_DRAWS_PER_ESS * target_ess / chains), _MIN_DRAWS)


def sample_with_thinned_densities(
    sample_batch: Callable[..., xr.DataTree], *args: Any, **kwargs: Any
) -> xr.DataTree:
    """Run a batch, and keep only the densities that the fit needs: they are most of its memory."""
    result = sample_batch(*args, **kwargs)
    posterior = result["posterior"].to_dataset()
    if "densities" in posterior:
        rows = np.linspace(0, posterior.sizes["draw"] - 1, DRAWS_FOR_FIT).astype(int)
        thinned = (
            posterior["densities"].isel(draw=rows).drop_vars("draw").rename(draw="thinned_draw")
        )
        result["posterior"] = posterior.assign(densities=thinned)
    return result


def sample_until_target_ess(
    sample_batch: Callable[..., xr.DataTree],
    draws: int,
    target_ess: float | None,
    inversion: Inversion,
    rng: np.random.Generator,
) -> tuple[xr.DataTree, Convergence | None]:
    """Add batches of draws until `target_ess` is met; return them, and any `Convergence`."""
    result = sample_batch(draws, random_seed=rng.spawn(1)[0])
    while target_ess is not None and len(
        (convergence := Convergence(result.posterior.dataset, inversion)).profiles
    ):
        chains, draw_count = convergence.profiles.sizes["chain"], convergence.profiles.sizes["draw"]
        ess = float(convergence.ess.to_dataarray().min(skipna=False))
        # Even for chains that have converged, R-hat exceeds one by a multiple of 1 / ESS.
        is_converged = (
            ess >= target_ess
            and convergence.r_hat.to_dataarray().max() <= 1 + _R_HAT_TOLERANCE / target_ess
        )
        interrupted = draw_count < draws  # on Ctrl-C, PyMC returns the draws so far
        if is_converged or interrupted or chains * draw_count >= _MAX_DRAWS_PER_ESS * target_ess:
            return result, convergence
        # The minimum ESS of a short run is usually too low, so no batch more than doubles it.
        growth = np.fmin(np.fmax(1.15 * target_ess / ess - 1, 0.3), 1.0)
        extra = max(math.ceil(growth * draw_count), 50)
        extra_result, draws = sample_batch(extra, random_seed=rng.spawn(1)[0]), draw_count + extra
        if extra_result.posterior.sizes["chain"] < chains:
            return result, convergence
        for group in ("posterior", "sample_stats"):
            datasets = [result[group].to_dataset(), extra_result[group].to_dataset()]
            joined = xr.concat(datasets, "draw", "minimal", coords="minimal", compat="override")
            result[group] = joined.assign_coords(draw=np.arange(joined.sizes["draw"]))
    return result, None
