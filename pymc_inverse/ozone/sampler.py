"""The default sampler: one compiled model for all occultations, and a pilot for each."""

import weakref
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple, cast

import numpy as np

from pymc_inverse import (
    CompiledModel,
    DelayedAcceptance,
    GaussianApproximation,
    HilbertHMC,
    TuningResult,
    compile_model,
    run_pilot,
)
from pymc_inverse.ozone.binning import BIN_COUNT, build_binned_arrays
from pymc_inverse.ozone.fitting.fisher_scoring import Fit
from pymc_inverse.ozone.models import Inversion
from pymc_inverse.runtime.blas import limit_blas_threads

# The posterior of a barely detected species has high curvature, which needs a small step size.
_TARGET_ACCEPT = 0.9
# The reference from Fisher scoring needs little adaptation.
_PILOT_DRAWS, _BURN_IN = 160, 20
# Bins save time only if they are much fewer than the pixels, and most proposals are accepted.
_MIN_PIXELS_TO_BIN, _MAX_MISMATCH = 4 * BIN_COUNT, 0.5
# Successive trajectories are anticorrelated, which helps, and a subchain of two would undo that.
# The bins have been checked against the pixels, so few steps need to do without them.
_DELAYED_ACCEPTANCE: dict[str, Any] = {"subchain": 1, "fine_probability": 0.005}
_CACHE_SIZE = 8


class Sampler(NamedTuple):
    """A description of the method, and the keywords of `pmi.sample` that run it."""

    method: str
    model: CompiledModel
    step: HilbertHMC | DelayedAcceptance
    tune: int = _BURN_IN


def tune_sampler(
    inversion: Inversion, tune: int | None, target_accept: float | None, rng: np.random.Generator
) -> Sampler:
    """Run the pilot that all chains share, and choose their step."""
    model, method = load_model(inversion), "HilbertHMC: about the mode from Fisher scoring"
    with limit_blas_threads():
        mode, fit = inversion.find_mode(), inversion.build_fit(list(inversion.free))
        flat_mode = np.concatenate(list(mode.values()))
        reference = GaussianApproximation(mode, 1.0, fit.compute_jacobian(flat_mode))

        def build_step(model: CompiledModel, tuning: TuningResult | None = None) -> HilbertHMC:
            rate = target_accept or _TARGET_ACCEPT
            return HilbertHMC(
                reference=reference, target_accept=rate, thin=1, model=model, tuning=tuning
            )

        def tune_on(model: CompiledModel) -> TuningResult:
            return run_pilot(build_step(model), max(_PILOT_DRAWS, tune or 0), random_seed=rng)

        if inversion.lines is None and fit.gain.any(axis=0).sum() > _MIN_PIXELS_TO_BIN:
            try:
                bins = build_binned_arrays(fit, flat_mode)
            except np.linalg.LinAlgError as error:
                raise ValueError(
                    "The model does not fit the spectra: the fitted densities are so extreme that "
                    "the rays' information is singular. Check `transmission_sd`, and mask any "
                    "corrupted pixels. Spikes need mask_outliers=True."
                ) from error
            coarse = model.with_data(bins, coords={"wavelength": range(bins["sd"].shape[1])})
            tuning = tune_on(coarse)
            if _compute_mismatch(fit, list(mode), tuning) < _MAX_MISMATCH:
                kernel = build_step(model, tuning)
                step = DelayedAcceptance(coarse, kernel=kernel, model=model, **_DELAYED_ACCEPTANCE)
                method += ", on binned spectra with delayed acceptance by all pixels"
                return Sampler(method, model, step)
        return Sampler(method, model, build_step(model, tune_on(model)))


def load_model(inversion: Inversion) -> CompiledModel:
    """Return the compiled model of the inversion's `graph_key`, with its data."""
    compiled = _compile_model(_CacheKey(inversion.graph_key, weakref.ref(inversion)))
    return compiled.with_data(inversion.arrays, coords=inversion.coords)


def _compute_mismatch(fit: Fit, names: list[str], tuning: TuningResult) -> float:
    """Return the sd of the error in the log density of the pilot's model."""
    costs = [fit.compute_cost(x)[0] for x in np.hstack([tuning.points[name] for name in names])]
    return float(np.std(tuning.log_densities + costs))


@dataclass(frozen=True)
class _CacheKey:
    """Compares by `graph_key` alone. The inversion is what a cache miss builds the model from."""

    graph_key: Hashable
    inversion: weakref.ref[Inversion] = field(compare=False)


@lru_cache(maxsize=_CACHE_SIZE)
def _compile_model(key: _CacheKey) -> CompiledModel:
    return compile_model(cast(Inversion, key.inversion()).build_model(reusable=True))
