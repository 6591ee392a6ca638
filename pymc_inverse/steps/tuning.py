"""The tuned parameters of a step."""

from typing import Any

import numpy as np


class TuningResult:
    """A step's tuned reference, step size and thinning, from `run_pilot`.

    A step takes it as `tuning=`, and starts each chain at its own draw from that reference.

    Attributes
    ----------
    points : dict
        The pilot's last 30 draws of each variable, on the transformed scale.
    log_densities : array
        The model's log density at those draws.
    """

    def __init__(
        self,
        signature: str,
        state: dict[str, Any],
        points: dict[str, np.ndarray],
        log_densities: np.ndarray,
        stats: dict[str, float],
        seconds_per_draw: float,
    ) -> None:
        self.signature = signature  # which steps can load `state`, a chain's state dict
        self.state, self.points, self.log_densities = state, points, log_densities
        self.stats, self.seconds_per_draw = stats, seconds_per_draw
