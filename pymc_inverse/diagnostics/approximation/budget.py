"""Evaluation of a posterior under a limit on the number of solves."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np

from pymc_inverse.exploration.stage import ExplorationOptions, explore_posterior
from pymc_inverse.gaussian.eigen import find_leading_eigenpairs
from pymc_inverse.gaussian.reference import Reference, compute_max_rank, replace_mean
from pymc_inverse.mcmc.adaptation.exploration import Exploration
from pymc_inverse.model.full_model import FullModel
from pymc_inverse.optimize.exact import EXACT_FIT_TOLERANCE, fit_quadratic
from pymc_inverse.optimize.newton import Objective
from pymc_inverse.optimize.objective import DifferencedObjective
from pymc_inverse.runtime.evaluation import SolveLimitError
from pymc_inverse.runtime.target import EVALUATIONS


class SolveBudget:
    """Counts the solves of all computations on `problem`, and keeps them within `max_solves`."""

    def __init__(self, problem: FullModel, max_solves: int) -> None:
        self.problem, self.max_solves = problem, max_solves
        build = problem.get_objective if problem.has_gradient else problem.build_exact_objective
        self._objective = build()
        # The problem's target counts densities, but not the solves in a Jacobian or in residuals.
        self._count_offset = -int(problem.base_target.counts[EVALUATIONS])

    @property
    def solve_count(self) -> int:
        """The number of solves so far; a gradient counts as one."""
        return int(self.problem.base_target.counts[EVALUATIONS]) + self._count_offset

    @property
    def remaining(self) -> int:
        """The number of solves left."""
        return self.max_solves - self.solve_count

    def add_solves(self, solve_count: int) -> None:
        """Count solves that did not go through the density."""
        self._count_offset += solve_count

    def has_stochastic_solver(self) -> bool:
        """Return whether the solver is stochastic; False if too few solves remain to test it."""
        with suppress(SolveLimitError), self._limit_solves():
            return self.problem.calls_python and self.problem.precision.is_stochastic
        return False

    def find_informed_axes(
        self, point: np.ndarray, rng: np.random.Generator, max_rank: int | None = None
    ) -> tuple[np.ndarray, np.ndarray] | None:
        """Return the curvature at a point in excess of the prior's, largest first, and its axes."""
        prior, size = replace_mean(self.problem.continuous_prior, point), self.problem.size
        rank = size if size <= 24 else max_rank or compute_max_rank(size)
        row_cost = 2 * size if isinstance(self._objective, DifferencedObjective) else 0

        def apply_excess(rows: np.ndarray) -> np.ndarray:
            self._require_solves(row_cost * len(rows))
            return np.asarray((curvature(rows) - rows) * (prior.scale > 0))

        with suppress(SolveLimitError), self._limit_solves():
            _, curvature = self._require_objective().expand_quadratic(prior, point)
            excess, axes = find_leading_eigenpairs(apply_excess, size, rng, 0.1, rank)
            return excess[::-1], axes[::-1]
        return None

    def fit_exact_gaussian(self, rng: np.random.Generator) -> Reference | None:
        """Return a Gaussian posterior; None if the remaining solves give no accurate fit."""
        prior, max_rank = self.problem.prior, compute_max_rank(self.problem.size)
        with suppress(SolveLimitError), self._limit_solves():
            objective = self._require_objective()
            fit, error = fit_quadratic(objective, prior, rng, EXACT_FIT_TOLERANCE, max_rank)
            return fit if error < 100 * EXACT_FIT_TOLERANCE else None
        return None

    def run_exploration(
        self, starts: list[np.ndarray], rng: np.random.Generator, options: ExplorationOptions
    ) -> Exploration | None:
        """Explore the posterior within the remaining solves."""
        with suppress(SolveLimitError), self._limit_solves():
            return explore_posterior(self.problem, starts, rng, options)
        return None

    @contextmanager
    def _limit_solves(self) -> Iterator[None]:
        """Limit the evaluator to the remaining solves, and count all that it makes."""
        evaluator = self.problem.evaluator
        offset = self.solve_count - evaluator.solve_count
        try:
            with evaluator.limit_solves(self.remaining):
                yield
        finally:
            self.add_solves(offset + evaluator.solve_count - self.solve_count)

    def _require_objective(self) -> Objective:
        """Return the objective, if there is one and the solves suffice for its gradient."""
        if (objective := self._objective) is None:
            raise SolveLimitError
        is_costly = objective.has_cheap_curvature or isinstance(objective, DifferencedObjective)
        self._require_solves(self.problem.size + 1 if is_costly else 1)
        return objective

    def _require_solves(self, count: int) -> None:
        """Raise before work of several batches that could not finish, so that it uses no solves."""
        evaluator = self.problem.evaluator
        if evaluator.solve_count + count > evaluator.max_solve_count:
            raise SolveLimitError
