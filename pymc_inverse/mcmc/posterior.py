"""The interface through which transitions use a model."""

from typing import Any, NamedTuple, Protocol

import numpy as np

from pymc_inverse.gaussian.reference import Reference
from pymc_inverse.optimize.domain import Domain
from pymc_inverse.optimize.newton import Objective
from pymc_inverse.runtime.evaluation import Evaluator
from pymc_inverse.runtime.target import CompiledFunction, Target


class LinearForm(NamedTuple):
    """A log density of the form ``quadratic(z) + remainder(A z + b)``."""

    matrix_rows: np.ndarray  # A'
    precision: np.ndarray  # the quadratic's negative Hessian; empty if there is no quadratic
    linear_terms: CompiledFunction  # fills A z + b, followed by the quadratic's gradient
    remainder: Target
    is_cheap: bool  # whether `remainder` costs no more than a pass over its input


class Posterior(Protocol):
    """A density over a flat vector."""

    context_values: np.ndarray  # the concatenated values of the variables it is conditional on
    evaluator: Evaluator

    @property
    def size(self) -> int:
        """The number of unknowns."""

    @property
    def prior(self) -> Reference:
        """The prior where it is Gaussian; elsewhere a Gaussian with its location and scale."""

    @property
    def domain(self) -> Domain:
        """The prior's Gaussian, and the hyperparameters, integers and periodic coordinates."""

    @property
    def has_gradient(self) -> bool:
        """Whether the log density has a gradient."""

    @property
    def has_funnel(self) -> bool:
        """Whether the density peaks where a prior's scale vanishes, far from its mass."""

    @property
    def has_gaussian_prior(self) -> bool:
        """Whether `prior` is the prior exactly."""

    @property
    def is_gaussian(self) -> bool:
        """Whether the log density is a quadratic."""

    def exchange_values(self, z: np.ndarray) -> np.ndarray:
        """Return copies of `z` with some entries of the low-dimensional variables swapped."""

    def draw_prior(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Return `count` approximate draws from the prior, as rows."""

    @property
    def is_stochastic(self) -> bool:
        """Whether the density is a noisy, unbiased estimate; `get_objective` then returns None."""

    def fit_stochastic_reference(self, start: np.ndarray) -> Reference | None:
        """Return the Gaussian at the mode that `start` leads to, for a stochastic solver."""

    def get_target(self, gradient: bool = False) -> Target:
        """Return the compiled density, with or without its gradient."""

    def get_objective(self, inverse_temperature: float = 1.0) -> Objective | None:
        """Return prior x likelihood^inverse_temperature with derivatives; None if too expensive."""

    def get_linear_form(self) -> LinearForm | None:
        """Return the density's linear structure, if it has one that fits in memory."""


class PosteriorWrapper:
    """Base of densities derived from a posterior, to which undefined attributes are delegated."""

    def __init__(self, posterior: Posterior) -> None:
        self.posterior = posterior

    def __getattr__(self, name: str) -> Any:
        return getattr(self.posterior, name)

    def get_linear_form(self) -> LinearForm | None:
        """Return None, since the wrapped posterior's form does not apply."""
        return None
