"""Detects a stochastic solver: one whose repeated solves change the log density significantly."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from pymc_inverse.gaussian.reference import Reference, build_reference
from pymc_inverse.optimize import stochastic
from pymc_inverse.optimize.precision import Precision
from pymc_inverse.optimize.stochastic import SIGNIFICANT_NOISE, measure_repeat_noise
from pymc_inverse.runtime.evaluation import RowEvaluator


def find_noisy_point(
    evaluate: RowEvaluator,
    get_objective: Callable[[], Any],
    start: np.ndarray,
    precision: Precision,
) -> np.ndarray | None:
    """Return a typical point of the posterior, or None if `evaluate` has negligible noise there."""
    # Multiplicative noise vanishes with the outputs, which are often zero at the start.
    candidates = start + 0.1 * precision.scale, start
    start = next((x for x in candidates if evaluate(x[None])[0] > -np.inf), start)
    if measure_repeat_noise(evaluate, start, 4) < SIGNIFICANT_NOISE / 100:
        return None
    fit = fit_reference(start, precision, get_objective())
    start = start if fit is None else stochastic.find_typical_point(evaluate, fit)
    return start if measure_repeat_noise(evaluate, start, 32) > SIGNIFICANT_NOISE else None


def fit_reference(start: np.ndarray, precision: Precision, objective: Any) -> Reference | None:
    """Return the Gaussian at an approximate mode of `objective`, or None if that is None."""
    if objective is None:
        return None
    preconditioner = build_reference(start, precision.scale * np.ones(len(start)))
    objective = replace(objective, get_precision=lambda: precision)
    return stochastic.fit_approximate_mode(objective, preconditioner).reference
