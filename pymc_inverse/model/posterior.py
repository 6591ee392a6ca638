"""`Problem`, the interface from every method to a model: compiled functions of a flat vector."""

from collections.abc import Callable
from copy import copy
from functools import cached_property, partial
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pymc_inverse.backends.base import INVERSE_TEMPERATURE
from pymc_inverse.backends.numba import CompiledGraph
from pymc_inverse.gaussian.reference import Reference
from pymc_inverse.graph.dependencies import build_gradient, find_dependents, find_python_outputs
from pymc_inverse.graph.polynomial_degree import compute_degrees
from pymc_inverse.graph.tensors import sum_scalars
from pymc_inverse.mcmc.posterior import LinearForm
from pymc_inverse.model.block import Block
from pymc_inverse.model.linear_form import LinearSplit
from pymc_inverse.model.permutations import list_exchanges
from pymc_inverse.model.predictions import PredictionSplit
from pymc_inverse.model.prior_summary import PriorSummary
from pymc_inverse.model.solver_precision import SolverProbe
from pymc_inverse.model.stochastic_solver import find_noisy_point, fit_reference
from pymc_inverse.model.variables import Layout, Point, is_continuous
from pymc_inverse.optimize.domain import Domain
from pymc_inverse.optimize.marginal import MAX_HYPERPARAMETERS
from pymc_inverse.optimize.newton import Objective
from pymc_inverse.optimize.objective import (
    DifferencedObjective,
    GaussNewtonObjective,
    NewtonObjective,
    SmoothedObjective,
)
from pymc_inverse.optimize.precision import Precision, estimate_density_noise
from pymc_inverse.optimize.stochastic import MAX_REPEAT_COUNT, choose_repeat_count
from pymc_inverse.runtime.averaging import AveragedTarget
from pymc_inverse.runtime.evaluation import Evaluator
from pymc_inverse.runtime.target import CompiledFunction, Target, call_function, create_target

# A Hessian from values alone takes several hundred solves for each unknown.
_MAX_DIFFERENCED_SIZE = 512
# Sparsity priors, with the size above which their curvature at a mode misrepresents the posterior.
# A non-smooth density always does, and also stalls the optimizer at spurious modes.
_SPARSITY_PRIORS = {"laplace": 0, "asymmetriclaplace": 0, "t": 16, "cauchy": 16}


class Problem:
    """The posterior of a block of variables, given the others. Each part compiles on first use."""

    def __init__(self, block: Block) -> None:
        self.block, self.layout, self.size = block, block.layout, block.layout.size
        self.context = block.create_context()
        self.base_target = create_target(CompiledFunction(0, 0), self.size)
        self.evaluator = Evaluator()
        self._targets: dict[bool, Target] = {}
        self._noisy_point: np.ndarray | None = None  # in the posterior, if the solver is stochastic
        self._cache: dict[Any, Any] = {}
        self.log_prior_and_likelihood, self.solver_guard = _build_guarded_density(self.block)
        self._data_arrays: dict[Any, Any] = {}
        self._data_copies: dict[Any, Any] = {}
        self.track_data(block)

    def track_data(self, block: Block) -> None:
        """Record the current values of the `pm.Data` that `block` reads."""
        self._data_arrays |= {x: x.get_value(borrow=True) for x in block.data}
        self._data_copies |= {x: x.get_value() for x in block.data}

    def has_new_data(self, compare_values: bool) -> bool:
        """Return whether tracked data changed; `compare_values` also detects in-place edits."""
        for shared, tracked in self._data_arrays.items():
            value = shared.container.storage[0]
            if compare_values or value is not tracked:
                old = self._data_copies[shared]
                if value.shape != old.shape or ((value != old) > (old != old)).sum():
                    return True
                self._data_arrays[shared] = value
        return False

    @property
    def context_values(self) -> np.ndarray:
        """The concatenated values of the variables outside the block."""
        return np.concatenate([[], *map(np.ravel, self.context.values)])

    @context_values.setter
    def context_values(self, flat: np.ndarray) -> None:
        layout = Layout(list(self.context.variables), self.block.example_point)
        self.context.update(layout.unflatten(flat))

    def get_target(self, gradient: bool = False) -> Target:
        """Return the density at the context's current values. Its variants share counters.

        Once `precision` has detected a stochastic solver, it averages `repeat_count` solves.
        """
        single = self.get_single_solve_target(gradient)
        return self._averaged_target.target if self.is_stochastic and not gradient else single

    def get_single_solve_target(self, gradient: bool = False) -> Target:
        """Return the density from one solve, even if the solver is stochastic."""
        function = (self._with_gradient if gradient else self._without_gradient).get_function()
        if gradient not in self._targets:
            self._targets[gradient] = self.base_target._replace(function=function)
        return self._targets[gradient]

    def get_objective(self, power: float = 1.0) -> Objective | None:
        """Return the objective for Gaussian fits, with sparsity priors replaced by Gaussians."""
        exact = None if self.is_stochastic else self.build_exact_objective(power)
        if exact is None or self._sparsity is None:
            return exact
        compiled, precision = self._sparsity
        target = create_target(compiled.get_function(), self.size)
        priors = NewtonObjective(Evaluator(), target, Precision)
        return SmoothedObjective(exact, priors, self.prior.mean, precision)

    def build_exact_objective(
        self, power: float = 1.0
    ) -> NewtonObjective | GaussNewtonObjective | DifferencedObjective | None:
        """Return the unsmoothed density with the best derivatives that the model provides."""
        if self.has_gradient:
            target = self.get_target(True)._replace(inverse_temperature=power)
            step = 1.0 if self.is_gaussian else 1e-5
            return NewtonObjective(self.evaluator, target, self.get_precision, step)
        target = self.get_single_solve_target()._replace(inverse_temperature=power)
        if (split := self._prediction_split) is not None:
            return split.build_objective(self.evaluator, target, self.get_precision)
        if self.size > _MAX_DIFFERENCED_SIZE:
            return None
        return DifferencedObjective(self.evaluator, target, self.get_precision)

    @cached_property
    def precision(self) -> Precision:
        """The solver's precision, measured once in about 30 solves; a float64 graph takes none."""
        if (probe := SolverProbe.from_block(self.block, self.solver_guard)) is None:
            return Precision(0.0, self.prior.scale)
        start = self.from_point(self.block.example_point)
        precision = probe.measure(self.evaluator, start, self.prior)
        if not precision.is_deterministic:
            evaluate, get_objective = self._get_row_evaluator(), self.build_exact_objective
            self._noisy_point = find_noisy_point(evaluate, get_objective, start, precision)
        return precision._replace(is_stochastic=self.is_stochastic)

    @cached_property
    def repeat_count(self) -> int:
        """The number of solves averaged per evaluation: 1, unless the solver is stochastic."""
        if not self.precision.is_stochastic:
            return 1
        assert self._noisy_point is not None
        evaluate = partial(self.evaluator.evaluate_log_densities, self.get_single_solve_target())
        if (count := choose_repeat_count(evaluate, self._noisy_point)) is None:
            raise ValueError(
                "The solver is stochastic, and its noise is so large relative to the data's that a "
                f"likelihood estimate would need over {MAX_REPEAT_COUNT:,} solves. Reduce the "
                "solver's noise, or fix its random seed and add its variance to the data's."
            )
        return count

    @property
    def is_stochastic(self) -> bool:
        """Whether `precision` has been measured, and has detected a stochastic solver."""
        return self._noisy_point is not None

    def fit_stochastic_reference(self, start: np.ndarray) -> Reference | None:
        """Return the Gaussian at the mode found from `start`, for a stochastic solver."""
        if self.has_funnel:
            return None
        return fit_reference(start, self.precision, self.build_exact_objective())

    def get_precision(self) -> Precision:
        """Return `precision`, for callers that may never need it measured."""
        return self.precision

    def estimate_density_noise(self, z: np.ndarray) -> float:
        """Return the log density's noise sd at z from 10 solves, or zero for a precise solver."""
        precision = self.precision  # first, since measuring it can change `has_gradient`
        return estimate_density_noise(self._get_row_evaluator(), z, precision)

    def get_linear_form(self) -> LinearForm | None:
        """Return the density's linear structure, if it has one."""
        split = self._linear_split
        return split.get_form() if split and not self.is_stochastic else None

    @cached_property
    def prior(self) -> Reference:
        """The prior where it is Gaussian; elsewhere a Gaussian with its location and scale."""
        return self._prior_summary.reference

    @cached_property
    def domain(self) -> Domain:
        """The prior's Gaussian, and the hyperparameters, integers and periodic coordinates."""
        block = self.block
        integers = block.find_indices(lambda rv: not is_continuous(rv))
        periodic = block.find_indices(block.is_periodic)
        hyperparameters = np.setdiff1d(self.hyperparameter_indices, integers)
        return Domain(self.prior, hyperparameters, integers, periodic)

    def exchange_values(self, z: np.ndarray) -> np.ndarray:
        """Return the points in which some of the small variables' values at z are exchanged."""
        rows = []
        for first, second in list_exchanges(self.layout):
            flat = self.to_values(z)[0].copy()
            flat[first], flat[second] = flat[second], flat[first]
            rows.append(self.from_point(self.layout.unflatten(flat)))
        return np.reshape(rows, (-1, self.size))

    def draw_prior(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Return `count` rows of z that approximately follow the prior."""
        return self._prior_summary.draw(rng, count)

    @property
    def has_gaussian_prior(self) -> bool:
        """Whether `prior` is the prior exactly."""
        return len(self.block.priors) == len(self.block.rvs)

    @cached_property
    def hyperparameter_indices(self) -> np.ndarray:
        """The indices in z of a few small variables that accompany a field; otherwise empty."""
        parts = [np.arange(part.start, part.stop) for part in self.layout.slices.values()]
        small = np.concatenate([np.empty(0, dtype=int), *(x for x in parts if len(x) <= 3)])
        is_suitable = len(small) <= MAX_HYPERPARAMETERS and self.size - len(small) >= 8
        return small if is_suitable and not self.is_gaussian else small[:0]

    @property
    def has_gradient(self) -> bool:
        """Whether every op between the block and the density has a reverse derivative.

        It turns false once `precision` has detected a stochastic solver.
        """
        return self.gradient is not None and not self.is_stochastic

    @cached_property
    def is_gaussian(self) -> bool:
        """Whether the log density is a quadratic in the block."""
        terms = [term for part in self.block.log_terms for term in part]
        degree = compute_degrees(terms, {self.block.z: 1})
        return all(degree.get(term, 0) <= 2 for term in terms)

    @cached_property
    def has_funnel(self) -> bool:
        """Whether several unwhitened values share a constrained parent, such as a scale."""
        block, model = self.block, self.block.model
        return any(
            model.rvs_to_transforms[parent] is not None
            for rv in block.rvs
            if rv not in block.priors and block.example_point[model.rvs_to_values[rv].name].size > 1
            for parent in block.find_parents(rv)
        )

    def get_or_build[T](self, owner: object, build: Callable[..., T], *arguments: Any) -> T:
        """Return ``build(self, *arguments)``, built once for each owner."""
        if (key := (id(owner), build)) not in self._cache:
            self._cache[key] = build(self, *arguments)
        return self._cache[key]  # type: ignore[no-any-return]

    def clone_with_new_context(self) -> Problem:
        """Return a copy with a separate context, which shares this problem's counters."""
        clone = Problem(self.block)
        clone.base_target, clone.evaluator = self.base_target, self.evaluator
        return clone

    def copy_for_thread(self) -> Problem:
        """Return a copy with its own counters, which shares what this problem has compiled."""
        clone = copy(self)
        clone.base_target, clone._targets = create_target(CompiledFunction(0, 0), self.size), {}
        return clone

    def compile_maps(self) -> None:
        """Compile `to_values` and `from_point` now."""
        _ = self._to_values, self._from_values

    def to_values(self, z: np.ndarray) -> tuple[np.ndarray, float]:
        """Return the flat values at z, and the log Jacobian of that map."""
        if self._to_values is None:
            return z, 0.0
        flat = np.empty(self.size)
        return flat, call_function(self._to_values.get_function(), z, flat, 1.0)[0]

    def from_point(self, point: Point) -> np.ndarray:
        """Return z for a PyMC point."""
        flat = self.layout.flatten(point)
        if self._from_values is None:
            return flat
        z = np.empty(self.size)
        call_function(self._from_values.get_function(), flat, z, 1.0)
        return z

    @cached_property
    def gradient(self) -> Variable | None:
        """The graph of the gradient of the tempered log density, if there is one."""
        prior, likelihood = (sum_scalars(terms) for terms in self.block.log_terms)
        density, z = prior + INVERSE_TEMPERATURE * likelihood, self.block.z

        def differentiate() -> list[Variable]:
            return [] if (gradient := build_gradient(density, z)) is None else [gradient]

        graphs = self.block.cache.transform_graphs("gradient", [z], [density], differentiate)
        return graphs[0] if graphs else None

    def _compile(self, scalars: Any, vector: Any, guard: Variable | None = None) -> CompiledGraph:
        return CompiledGraph(self.block.z, self.context, scalars, vector, guard)

    def _get_row_evaluator(self) -> Callable[[np.ndarray], np.ndarray]:
        target = self.get_single_solve_target(self.has_gradient)
        return partial(self.evaluator.evaluate_log_densities, target)

    @cached_property
    def _averaged_target(self) -> AveragedTarget:
        return AveragedTarget(self.get_single_solve_target(), self.repeat_count)

    @cached_property
    def _prior_summary(self) -> PriorSummary:
        return PriorSummary(self.block)

    @cached_property
    def _without_gradient(self) -> CompiledGraph:
        return self._compile(self.log_prior_and_likelihood, None, self.solver_guard)

    @cached_property
    def _with_gradient(self) -> CompiledGraph:
        return self._compile(self.log_prior_and_likelihood, self.gradient, self.solver_guard)

    @cached_property
    def _sparsity(self) -> tuple[CompiledGraph, np.ndarray] | None:
        """The sparsity priors' log density, and the precision of Gaussians that replace them."""
        block, precision, terms = self.block, np.zeros(self.size), []
        for rv, part in zip(block.rvs, self.layout.slices.values(), strict=True):
            max_size = _SPARSITY_PRIORS.get(getattr(rv.owner.op, "name", ""), np.inf)
            if part.stop - part.start > max_size:
                precision[part] = self.prior.scale[part] ** -2
                terms.append(block.get_prior_term(rv))
        if not terms or (gradient := build_gradient(sum_scalars(terms), block.z)) is None:
            return None
        return self._compile((sum_scalars(terms), 0.0), gradient), precision

    @cached_property
    def _prediction_split(self) -> PredictionSplit | None:
        return PredictionSplit.from_black_boxes(self.block, self.context, self.solver_guard)

    @cached_property
    def _linear_split(self) -> LinearSplit | None:
        return LinearSplit.from_block(self.block, self.context)

    @cached_property
    def _to_values(self) -> CompiledGraph | None:
        if self.block.is_identity:
            return None
        return self._compile((self.block.log_determinant, 0.0), self.block.flatten_values())

    @cached_property
    def _from_values(self) -> CompiledGraph | None:
        block = self.block
        if block.is_identity:
            return None
        flat = block.z.type()
        z = block.whiten_values({rv: block.slice_variable(rv, flat) for rv in block.rvs})
        return CompiledGraph(flat, self.context, vector=z)


def _build_guarded_density(block: Block) -> tuple[list[Variable], Variable | None]:
    """Return the log prior and log likelihood, and the condition for calling a forward model.

    A solver is never called where the prior density is zero. If it fails, the density is NaN, even
    where a distribution's parameter checks would give -inf, so that the failure is counted.
    """
    prior, likelihood = (sum_scalars(terms) for terms in block.log_terms)
    solver_outputs = find_python_outputs([prior, likelihood], block.z)
    if not solver_outputs:
        return [prior, likelihood], None
    downstream = find_dependents([prior], solver_outputs)
    solver_free_prior = sum_scalars(term for term in block.log_terms[0] if term not in downstream)
    guard = solver_free_prior > -np.inf
    all_nan = pt.stack([pt.isnan(y).all() for y in solver_outputs if 0 not in y.type.shape]).any()
    any_nan = pt.stack([pt.isnan(y).any() for y in solver_outputs]).any()
    failed = all_nan | (any_nan & ~(prior + likelihood > -np.inf))
    prior = pt.switch(guard, pt.switch(failed, np.nan, prior), -np.inf)
    return [prior, likelihood], guard
