"""A running mean and covariance (Haario, Saksman and Tamminen 2001)."""

import numpy as np

from pymc_inverse.gaussian.reference import Reference, build_from_factor, unwhiten
from pymc_inverse.runtime.blas import limit_blas_threads
from pymc_inverse.runtime.state import Stateful


class RunningMoments(Stateful):
    """Moments of whitened draws, which start as those of N(0, I).

    The weight of draw t grows as t², so the initial values and the burn-in lose influence quickly.
    With ``forgetting < 1``, the average covers about ``1 / (1 - forgetting)`` draws.
    """

    state_keys = [
        *("size", "diagonal", "forgetting", "ridge"),
        *("running_mean", "mean", "second_moment", "count"),
    ]

    def __init__(
        self,
        size: int,
        *,
        diagonal: bool = False,
        forgetting: float = 1.0,
        ridge: float = 1e-6,
        running_mean: bool = True,
    ) -> None:
        self.size, self.diagonal = size, diagonal
        self.forgetting = forgetting
        self.ridge = ridge
        self.running_mean = running_mean
        self.reset()

    def reset(self, prior_weight: float = 1.0) -> None:
        """Reset to N(0, I), weighted as `prior_weight` times a few draws per unknown."""
        self.mean = np.zeros(self.size)
        self.second_moment = np.ones(self.size) if self.diagonal else np.eye(self.size)
        self.count = prior_weight * (10.0 + (0 if self.diagonal else 3 * self.size))

    def update(self, x: np.ndarray) -> None:
        """Update the moments with the draw `x`."""
        self.count += 1
        rate = max(3 / self.count, 1 - self.forgetting)
        offset = x - self.mean
        square = offset**2 if self.second_moment.ndim == 1 else np.outer(offset, offset)
        if self.running_mean:
            self.mean += rate * offset
            square *= 1 - rate
        self.second_moment += rate * (square - self.second_moment)

    @property
    def covariance(self) -> np.ndarray:
        """The covariance, or the variances if `diagonal`, plus `ridge` times the identity."""
        return self.second_moment + self.ridge * (
            1 if self.second_moment.ndim == 1 else np.eye(len(self.mean))
        )

    def build_reference(self, preconditioner: Reference) -> Reference:
        """Return the Gaussian with these moments of draws that `preconditioner` whitened."""
        with limit_blas_threads():
            variances, axes = np.linalg.eigh(self.covariance)
            factor = axes * np.sqrt(np.maximum(variances, 1e-14 * variances[-1] + 1e-200))
            mean = preconditioner.mean + unwhiten(preconditioner, self.mean)
            return build_from_factor(mean, unwhiten(preconditioner, factor.T).T)
