"""A model's log prior and log likelihood, evaluated for a population of particles."""

import warnings
from collections.abc import Sequence
from concurrent.futures import Executor
from functools import cached_property
from typing import Any

import numpy as np
from pytensor.graph.basic import Variable

from pymc_inverse.backends.numba_batch import Backend, compile_batch
from pymc_inverse.model.posterior import Problem
from pymc_inverse.model.prior_sampler import PriorSampler
from pymc_inverse.model.results import Quantities
from pymc_inverse.model.transforms import format_point
from pymc_inverse.runtime.parallel import BatchExecutor, RowFunction
from pymc_inverse.runtime.validation import check_count
from pymc_inverse.runtime.window import Window
from pymc_inverse.smc.density import DensityTerms, FailureCounter

# A mutation step allocates about ten arrays of the population's size.
MAX_POPULATION_ENTRIES = 2**27


def check_population_size(draws: int, size: int) -> None:
    """Raise ValueError if `draws` particles of `size` unknowns exceed the memory limit."""
    if draws * size > MAX_POPULATION_ENTRIES:
        raise ValueError(
            f"{draws:,} draws of {size:,} unknowns exceed the limit of {MAX_POPULATION_ENTRIES:,} "
            "values. Reduce draws."
        )


def create_workers(cores: int | None, executor: Executor | None, backend: Backend) -> BatchExecutor:
    """Validate `cores`, `executor` and `backend`, and return the workers."""
    check_count("cores", cores)
    if backend not in ("numba", "jax"):
        raise ValueError(f"backend must be 'numba' or 'jax', not {backend!r}.")
    if executor is not None and not hasattr(executor, "submit"):
        raise TypeError(f"executor must be a concurrent.futures executor, not {executor!r}.")
    if executor is not None and backend == "jax":
        raise ValueError("backend='jax' evaluates each batch on one device, and takes no executor.")
    return BatchExecutor(1 if backend == "jax" else cores, executor)


class PopulationDensity:
    """Evaluates rows of z on the workers, and counts the failures."""

    def __init__(self, problem: Problem, workers: BatchExecutor, backend: Backend) -> None:
        self.problem, self.workers, self.backend = problem, workers, backend
        self.prior = PriorSampler(problem)
        periodic = problem.block.find_indices(problem.block.is_periodic)
        # The density is zero outside one period, so that periodic images are not counted.
        self.window = Window(periodic, np.zeros(len(periodic)))
        self.failures = FailureCounter()

    def __call__(
        self, points: np.ndarray, power: float = 1.0, gradient: bool = False
    ) -> DensityTerms:
        """Return the log prior, the log likelihood and optionally the tempered gradient."""
        function = self._with_gradient if gradient else self._without_gradient
        scalars, gradients = self.workers(function, points, power, points.shape[1] * gradient)
        scalars[0, ~np.isfinite(points.sum(axis=1)) | ~self.window.contains(points)] = -np.inf
        return self.failures.mask_failures(points, DensityTerms(scalars[0], scalars[1], gradients))

    def draw_prior(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Return `count` draws from the prior, with periodic coordinates wrapped into `window`."""
        return self.window.wrap(self.prior(rng, count))

    def evaluate_quantities(
        self, points: np.ndarray, names: Sequence[str] | None
    ) -> dict[str, np.ndarray]:
        """Return the model's variables at points with leading axes; NaN for a NaN point."""
        quantities = Quantities(self.problem, names)
        rows = points.reshape(-1, points.shape[-1])
        is_valid = ~np.isnan(rows[:, 0])
        flat = np.full((len(rows), quantities.size), np.nan)
        function = self._compile((0.0, 0.0), quantities.graph, None)
        flat[is_valid] = self.workers(function, rows[is_valid], 1.0, quantities.size)[1]
        with np.errstate(invalid="ignore"):  # casting NaN to an integer dtype warns
            return quantities.unflatten(flat.reshape(*points.shape[:-1], quantities.size))

    def warn_about_failures(self, n_evals: int, n_failed: int) -> None:
        """Issue one warning for all failed evaluations of a run."""
        if n_failed:
            warnings.warn(
                f"{n_failed} of {n_evals} model evaluations failed and have weight zero, so the "
                "posterior and the evidence exclude the region where it fails. One was at "
                f"{format_point(self.problem, self.failures.failed_point)}.",
                stacklevel=4,
            )

    @cached_property
    def _without_gradient(self) -> RowFunction:
        return self._compile(self.problem.log_prior_and_likelihood, None, self.problem.solver_guard)

    @cached_property
    def _with_gradient(self) -> RowFunction:
        terms, guard = self.problem.log_prior_and_likelihood, self.problem.solver_guard
        return self._compile(terms, self.problem.gradient, guard)

    def _compile(self, scalars: Any, vector: Any, guard: Variable | None) -> RowFunction:
        problem = self.problem
        return compile_batch(self.backend, problem.block.z, problem.context, scalars, vector, guard)
