"""Conditional non-centering: coordinates in which a field is independent of its hyperparameters.

An inner transition samples standardized hyperparameters t and white noise w, which map to

    hyperparameters = center + hyper_factor t,
    field = m(t) + diag(scale) (I + V' diag(s(t) - 1) V) w,

where m and log s are polynomials, fitted once at the start. If they match the field's conditional
mean and sds, t and w are independent and nearly standard normal, however informative the data.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple, Self

import numpy as np
from numba import carray, njit

from pymc_inverse.gaussian import reference as gaussian
from pymc_inverse.gaussian.reference import Reference, build_reference
from pymc_inverse.mcmc.adaptation.history import History, StateBatch
from pymc_inverse.mcmc.kernel import DrawBlock
from pymc_inverse.mcmc.posterior import Posterior, PosteriorWrapper
from pymc_inverse.mcmc.transition import Transition, TransitionInfo
from pymc_inverse.optimize.marginal import embed_field, find_marginal_mode
from pymc_inverse.optimize.newton import Objective
from pymc_inverse.optimize.polynomials import (
    build_design_matrix,
    evaluate_monomials,
    fit_polynomials,
    list_exponents,
)
from pymc_inverse.runtime.intrinsics import SIGNATURE, as_pointer, get_address
from pymc_inverse.runtime.state import register_tuple
from pymc_inverse.runtime.target import (
    FAILURES,
    LOG_LIKELIHOOD,
    CompiledFunction,
    State,
    Target,
    call_function,
)
from pymc_inverse.runtime.vectors import copy_vector

# The polynomials' degree, by the number of hyperparameters, for at most 35 monomials.
_DEGREES = (0, 7, 6, 4, 3, 2, 2)


@register_tuple
class Reparameterization(NamedTuple):
    """The coefficients of the map. Arrays over all unknowns are zero at the hyperparameters."""

    hyper_indices: np.ndarray
    exponents: np.ndarray  # [monomial, hyperparameter]
    center: np.ndarray
    hyper_factor: np.ndarray
    scale: np.ndarray
    directions: np.ndarray
    mean_coefficients: np.ndarray  # [monomial, unknown]
    log_scale_coefficients: np.ndarray  # [monomial, direction]


@njit(cache=True)
def apply_forward(
    transform: Reparameterization, x: np.ndarray
) -> tuple[np.ndarray, float, np.ndarray, np.ndarray]:
    """Return the model's point z for `x`, the varying part of the log Jacobian, V w and s."""
    t = x[transform.hyper_indices]
    features, _ = evaluate_monomials(transform.exponents, t)
    log_scales, projected = features @ transform.log_scale_coefficients, transform.directions @ x
    scales = np.exp(log_scales)
    scaled = x + ((scales - 1) * projected) @ transform.directions
    z = features @ transform.mean_coefficients + transform.scale * scaled
    for j, value in enumerate(transform.center + transform.hyper_factor @ t):
        z[transform.hyper_indices[j]] = value
    return z, log_scales.sum(), projected, scales


@njit(cache=True, nogil=True)
def _transform_block(transform: Reparameterization, block: DrawBlock, row_count: int) -> None:
    """Map the first `row_count` draws of `block` to the model's coordinates, in place."""
    for row in range(row_count):
        z, log_jacobian, _, _ = apply_forward(transform, block.positions[row])
        copy_vector(block.positions[row], z)
        block.log_densities[row] -= log_jacobian


def apply_inverse(transform: Reparameterization, z: np.ndarray) -> np.ndarray:
    """Return the x that `apply_forward` maps to `z`."""
    t = np.linalg.solve(transform.hyper_factor, z[transform.hyper_indices] - transform.center)
    features, _ = evaluate_monomials(transform.exponents, t)
    scale = np.where(transform.scale == 0, np.inf, transform.scale)
    x = (z - features @ transform.mean_coefficients) / scale
    factors = np.expm1(-features @ transform.log_scale_coefficients)
    x += (factors * (transform.directions @ x)) @ transform.directions
    x[transform.hyper_indices] = t
    return x


def wrap_function(
    function: CompiledFunction, transform: Reparameterization, with_gradient: bool
) -> tuple[CompiledFunction, np.ndarray]:
    """Return `function` in the new coordinates, and a table that must outlive the result."""
    (rank, n), (n_monomials, k) = transform.directions.shape, transform.exponents.shape
    sizes = [n, k, rank, n_monomials]
    table = np.array([*function, with_gradient, *sizes, *(part.ctypes.data for part in transform)])
    return CompiledFunction(get_address(_compile_density()), table.ctypes.data), table


@cache
def _compile_density() -> object:
    return njit(SIGNATURE, cache=True)(_evaluate_density)


def _evaluate_density(
    x_address: int, out: int, table_address: int, inverse_temperature: float
) -> tuple[float, float]:
    table = carray(as_pointer(table_address), 15, np.int64)
    n, k, rank, n_monomials = table[3], table[4], table[5], table[6]
    transform = Reparameterization(
        carray(as_pointer(table[7]), k, np.int64),
        carray(as_pointer(table[8]), (n_monomials, k), np.int64),
        carray(as_pointer(table[9]), k, np.float64),
        carray(as_pointer(table[10]), (k, k), np.float64),
        carray(as_pointer(table[11]), n, np.float64),
        carray(as_pointer(table[12]), (rank, n), np.float64),
        carray(as_pointer(table[13]), (n_monomials, n), np.float64),
        carray(as_pointer(table[14]), (n_monomials, rank), np.float64),
    )
    x, gradient = carray(as_pointer(x_address), n, np.float64), np.empty(n)
    z, log_jacobian, projected, scales = apply_forward(transform, x)
    log_prior, log_likelihood = call_function(
        CompiledFunction(table[0], table[1]), z, gradient, inverse_temperature
    )
    if table[2]:
        scaled = transform.scale * gradient
        projected_gradient = transform.directions @ scaled
        x_gradient = scaled + ((scales - 1) * projected_gradient) @ transform.directions
        by_scale = transform.log_scale_coefficients @ (projected_gradient * projected * scales + 1)
        by_monomial = transform.mean_coefficients @ gradient + by_scale
        _, derivatives = evaluate_monomials(transform.exponents, x[transform.hyper_indices])
        for j, value in enumerate(
            by_monomial @ derivatives + gradient[transform.hyper_indices] @ transform.hyper_factor
        ):
            x_gradient[transform.hyper_indices[j]] = value
        result = carray(as_pointer(out), n, np.float64)
        for i in range(n):
            result[i] = x_gradient[i]
    return log_prior + log_jacobian, log_likelihood


def fit_reparameterization(
    objective: Objective,
    prior: Reference,
    hyper_indices: np.ndarray,
    start: np.ndarray,
    rng: np.random.Generator,
) -> Reparameterization | None:
    """Return the fitted map, or None if the field has no mode or the data do not inform it."""
    marginal, mode, factor = find_marginal_mode(objective, prior, hyper_indices, start, rng)
    center, is_field = mode.reference.mean, marginal.is_field
    fit = marginal.fit(center).reference
    if not np.isfinite(mode.log_density) or not len(fit.direction_scales):
        return None

    exponents = list_exponents(len(hyper_indices), _DEGREES[len(hyper_indices)])
    design = rng.standard_normal((2 * len(exponents) + 4, len(hyper_indices)))
    design *= np.linspace(0, 4, len(design))[:, None] / np.linalg.norm(
        design, axis=1, keepdims=True
    )
    design[1::2] *= -np.sign(np.sum(design[1::2] * design[:-1:2], axis=1, keepdims=True) + 1e-300)
    log_densities, rows = [], np.empty((0, is_field.sum() + len(fit.direction_scales)))
    for count, t in enumerate(design):  # by increasing norm, each warm-started by regression
        degree = sum(2 * len(list_exponents(len(t), d)) <= count for d in (1, 2))
        terms, initial_fit = list_exponents(len(t), degree), fit
        if count:
            coefficients = fit_polynomials(terms, design[:count], rows)
            guess = build_design_matrix(terms, t[None]) @ coefficients
            initial_fit = gaussian.replace_mean(fit, guess[0, : is_field.sum()])
        log_density, *parts = marginal.approximate_fit(initial_fit, center + factor @ t)
        log_densities.append(log_density)
        rows = np.vstack([rows, np.concatenate(parts)])
    is_usable = np.array(log_densities) > log_densities[0] - 40
    exponents = exponents[: max(1, min(len(exponents), int(is_usable.sum() / 1.5)))]
    means, log_scales = np.hsplit(
        fit_polynomials(exponents, design[is_usable], rows[is_usable]), [is_field.sum()]
    )
    field_parts = (embed_field(x, is_field) for x in (fit.scale, fit.directions, means))
    arrays = (hyper_indices, exponents, center, factor, *field_parts, log_scales)
    return Reparameterization(*map(np.ascontiguousarray, arrays))


class ReparameterizedPosterior(PosteriorWrapper):
    """A posterior in the coordinates of `transform`; if that is None, the posterior itself."""

    def __init__(self, posterior: Posterior) -> None:
        super().__init__(posterior)
        self.set_transform(None)

    def set_transform(self, transform: Reparameterization | None) -> None:
        """Change the coordinates."""
        self.transform = transform
        self._functions: dict[bool, tuple[CompiledFunction, np.ndarray]] = {}

    @property
    def prior(self) -> Reference:
        """With a transform, the standard normal that approximates the transformed posterior."""
        if self.transform is None:
            return self.posterior.prior
        return build_reference(np.zeros(self.size), np.ones(self.size))

    def get_target(self, gradient: bool = False) -> Target:
        """Return the density."""
        target = self.posterior.get_target(gradient)
        if self.transform is None:
            return target
        if gradient not in self._functions:
            self._functions[gradient] = wrap_function(target.function, self.transform, gradient)
        return Target(self._functions[gradient][0], *target[1:])

    def get_objective(self, inverse_temperature: float = 1.0) -> Objective | None:
        """Return None with a transform, which already contains a fit."""
        return self.posterior.get_objective(inverse_temperature) if self.transform is None else None


class ReparameterizedTransition(Transition):
    """Runs an inner transition in the reparameterized coordinates."""

    state_keys = [
        *("hyper_indices", "last_position", "inner"),
        *("needs_gradient", "history", "inner_state"),
    ]
    state_defaults = {"transform": None}

    def __init__(
        self,
        posterior: Posterior,
        build: Callable[[Posterior], Transition],
        hyper_indices: np.ndarray,
    ) -> None:
        super().__init__(posterior, "auto")
        self.hyper_indices = hyper_indices
        self.transform: Reparameterization | None = None
        self.last_position = np.empty(0)  # the last position written to an outer state
        self._inner_posterior = ReparameterizedPosterior(posterior)
        self.inner = build(self._inner_posterior)
        self.needs_gradient = self.inner.needs_gradient
        self.history = History(posterior.size, self.needs_gradient)

    @property
    def step_cost(self) -> float:
        """The model evaluations per step."""
        return self.inner.step_cost

    @property
    def is_training_map(self) -> bool:  # type: ignore[override]
        """Whether the inner transition is training a transport map."""
        return self.inner.is_training_map

    @property
    def can_fill_blocks(self) -> bool:  # type: ignore[override]
        """Whether the inner transition implements `fill_block`."""
        return self.inner.can_fill_blocks

    @property
    def reference(self) -> Reference:  # type: ignore[override]
        """The field's Gaussian at the central hyperparameters."""
        if self.transform is None:
            return self.inner.reference
        mean = apply_forward(self.transform, np.zeros(self.posterior.size))[0]
        scales = np.exp(self.transform.log_scale_coefficients[0])
        return build_reference(
            mean, self.posterior.prior.scale, None, self.transform.directions, scales
        )

    def compile(self) -> None:
        """Compile the inner transition's functions."""
        self.inner.compile()

    def guess_thin(self, will_tune: bool) -> float:
        """Return the inner transition's guess."""
        return self.inner.guess_thin(will_tune)

    def start(self, position: np.ndarray, is_tuning: bool, rng: np.random.Generator) -> State:
        """Fit the transform, and start the inner transition in its coordinates."""
        objective = self.posterior.get_objective()
        if objective is not None and self.inner.initial_reference is None:
            self.transform = fit_reparameterization(
                objective, self.posterior.prior, self.hyper_indices, position, rng
            )
        self._inner_posterior.set_transform(self.transform)
        if self.transform is not None:
            self.inner.initial_reference = (
                self.inner.initial_reference or self._inner_posterior.prior
            )
            position = apply_inverse(self.transform, position)
        self.inner_state = self.inner.start(position, is_tuning, rng)
        return self._update_outer_state(State(*map(np.copy, self.inner_state)))

    def copy_fit(self, other: Self) -> None:
        """Use the transform and the fit of the started transition `other`."""
        self.transform = other.transform
        self.inner.copy_fit(other.inner)

    def start_new_chain(self, rng: np.random.Generator) -> State:
        """Return the initial state of a new chain that keeps the tuning."""
        self.inner_state = self.inner.start_new_chain(rng)
        return self._update_outer_state(State(*map(np.copy, self.inner_state)))

    def advance(self, state: State, n_steps: int, rng: np.random.Generator) -> TransitionInfo:
        """Take the inner transition's steps."""
        with self._enter_inner_state(state) as inner_state:
            return self.inner.advance(inner_state, n_steps, rng)

    def fill_block(
        self, block: DrawBlock, state: State, n_steps: int, rng: np.random.Generator
    ) -> int:
        """Fill `block` by the inner transition, in the model's coordinates."""
        with self._enter_inner_state(state) as inner_state:
            row_count = self.inner.fill_block(block, inner_state, n_steps, rng)
        if self.transform is not None:
            _transform_block(self.transform, block, row_count)
        return row_count

    def update_adaptation(self, state: State, info: TransitionInfo) -> None:
        """Adapt the inner transition."""
        self.inner.update_adaptation(self.inner_state, info)
        self.min_thin = self.inner.min_thin
        self.history.append(self.inner_state)

    def end_adaptation_window(self, draws: StateBatch, rng: np.random.Generator) -> None:
        """Refit the inner transition to the draws in its own coordinates."""
        self.inner.end_adaptation_window(self.history.get_after_burn_in(), rng)

    def end_tuning(self) -> None:
        """Free the history, and the inner transition's tuning data."""
        self.history.clear()
        self.inner.end_tuning()

    def draw_dispersed(self, factors: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return the inner transition's draws in the model's coordinates."""
        points = self.inner.draw_dispersed(factors, rng)
        if self.transform is None:
            return points
        return np.array([apply_forward(self.transform, x)[0] for x in points])

    def project_informed(self, positions: np.ndarray) -> np.ndarray:
        """Return the hyperparameters."""
        return positions[:, self.hyper_indices]

    def build_state(self, position: np.ndarray) -> State:
        """Return the state at a point."""
        self.inner_state = self.inner.build_state(
            position if self.transform is None else apply_inverse(self.transform, position)
        )
        return self._update_outer_state(State(*map(np.copy, self.inner_state)))

    def get_stats(self, info: TransitionInfo) -> dict[str, Any]:
        """Return the inner transition's statistics."""
        return self.inner.get_stats(info)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load `state_dict`, including its transform."""
        super().load_state_dict(state_dict)
        self._inner_posterior.set_transform(self.transform)

    @contextmanager
    def _enter_inner_state(self, state: State) -> Iterator[State]:
        """Yield the inner state for `state`, and afterwards map it and any failure back."""
        if state.position.tobytes() != self.last_position.tobytes():
            self.build_state(state.position)
        target = self.target
        n_failures = target.counts[FAILURES]
        yield self.inner_state
        if target.counts[FAILURES] > n_failures and self.transform is not None:
            target.last_failure[:] = apply_forward(self.transform, target.last_failure)[0]
        self._update_outer_state(state)

    def _update_outer_state(self, state: State) -> State:
        """Set `state` to the inner state, mapped to the model's coordinates."""
        inner = self.inner_state
        if self.transform is None:
            self.last_position, log_jacobian = inner.position.copy(), 0.0
        else:
            self.last_position, log_jacobian = apply_forward(self.transform, inner.position)[:2]
        state.position[:] = self.last_position
        state.values[:] = inner.log_density - log_jacobian, inner.values[LOG_LIKELIHOOD]
        return state
