"""Step size adaptation to a target acceptance rate (Robbins and Monro 1951)."""

from typing import Any

import numpy as np

from pymc_inverse.runtime.state import Stateful

# The learning rate after n updates is (n + _COUNT_OFFSET) ** -_DECAY_EXPONENT.
_COUNT_OFFSET, _DECAY_EXPONENT = 3.0, 0.7
_COUNT_RESET_FACTOR = 0.1
_MIN_STEP_SIZE = 1e-100


class StepSize(Stateful):
    """A step size, or an array of them."""

    state_keys = ["value", "target_accept", "max_value", "is_fixed", "n_updates"]

    def __init__(
        self, value: Any, target_accept: float, *, max_value: float = np.inf, is_fixed: bool = False
    ) -> None:
        self.value = value
        self.target_accept = target_accept
        self.max_value = max_value
        self.is_fixed = is_fixed
        self.n_updates: float | np.ndarray = 0.0

    def update(self, acceptance: float | np.ndarray, mask: float | np.ndarray = 1.0) -> None:
        """Adapt to a mean acceptance probability, in the entries where `mask` is 1."""
        self.n_updates = self.n_updates + mask
        sd = np.sqrt(self.target_accept * (1 - self.target_accept))
        error = mask * (acceptance - self.target_accept) / sd
        self.multiply(np.exp(error * (self.n_updates + _COUNT_OFFSET) ** -_DECAY_EXPONENT))

    def multiply(self, factor: float | np.ndarray) -> None:
        """Multiply the step size by `factor`, unless `is_fixed`."""
        if not self.is_fixed:
            self.value = np.minimum(self.value * factor + _MIN_STEP_SIZE, self.max_value)

    def reset_learning_rate(self) -> None:
        """Raise the learning rate again, after the reference has changed."""
        self.n_updates = self.n_updates * _COUNT_RESET_FACTOR
