"""The directions in which a log density is not quadratic, and its curvature along them."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy import linalg

from pymc_inverse.gaussian.reference import (
    Reference,
    build_reference,
    draw_samples,
    pull_back,
    replace_mean,
    unwhiten,
)
from pymc_inverse.optimize.domain import Domain
from pymc_inverse.optimize.marginal import ConditionalObjective, embed_field
from pymc_inverse.optimize.newton import Expansion, Objective

# The maximum number of directions. A problem of at most this size uses all of them.
MAX_RANK = 24
# The directions that are kept if more than MAX_RANK are nonlinear.
_TRUNCATED_RANK = 8
# Probing stops after this many consecutive probes without a new direction.
_IDLE_PROBE_COUNT_WITH_GRADIENT, _IDLE_PROBE_COUNT = 12, 4
_SCREENED_COUNT, _CURVATURE_PROBE_COUNT = 256, 8
_RELATIVE_NOISE, _MIN_SINGULAR_VALUE = 1e-6, 1e-4
_CURVATURE_STEP = 1e-4  # in prior sds


def find_functionals(
    objective: Objective,
    domain: Domain,
    point: np.ndarray,
    has_gradient: bool,
    rng: np.random.Generator,
) -> np.ndarray:
    """Return unit vectors for the hyperparameters and integers, then the nonlinear directions.

    The rows are orthonormal, in prior sds. The directions are sought with the hyperparameters as
    at `point`, since a scale changes the curvature in every direction that the data inform.
    """
    scalars = np.concatenate([domain.hyperparameters, domain.integers])
    is_field = np.ones(domain.size, dtype=bool)
    is_field[scalars] = False
    units = np.zeros((len(scalars), domain.size))
    units[np.arange(len(scalars)), scalars] = 1
    is_small = domain.size <= (MAX_RANK if has_gradient else _TRUNCATED_RANK)
    if not is_field.any() or (is_small and not len(domain.hyperparameters)):
        return np.vstack([units, np.eye(domain.size)[is_field]])
    conditional = ConditionalObjective(objective, is_field, point[scalars])
    prior = build_reference(domain.prior.mean[is_field], domain.prior.scale[is_field])
    idle_count = _IDLE_PROBE_COUNT_WITH_GRADIENT if has_gradient else _IDLE_PROBE_COUNT
    directions = _find_directions(conditional, prior, point[is_field], idle_count, rng)
    return np.vstack([units, embed_field(directions, is_field)])


def _find_directions(
    objective: Objective,
    prior: Reference,
    origin: np.ndarray,
    max_idle_count: int,
    rng: np.random.Generator,
) -> np.ndarray:
    """Return the span of the changes in curvature between `origin` and other points."""
    size, reference = len(origin), replace_mean(prior, origin)
    gradient, curvature = objective.expand_quadratic(reference, origin)
    rows, directions, idle_count = [], np.empty((0, size)), 0
    for point in _draw_probes(objective, prior, origin, gradient / prior.scale, rng):
        offset = (point - origin) / prior.scale
        distance = np.linalg.norm(offset)
        other_gradient, other_curvature = objective.expand_quadratic(reference, point)
        expected = distance * curvature(offset[None] / distance)
        changes = other_gradient - gradient + expected
        if objective.has_cheap_curvature:
            probes = rng.standard_normal((_CURVATURE_PROBE_COUNT, size))
            probes /= np.linalg.norm(probes, axis=1, keepdims=True)
            products = curvature(probes)
            changes = np.vstack([changes, other_curvature(probes) - products])
            expected = np.vstack([expected, products])
        with np.errstate(over="ignore", invalid="ignore"):
            norms, expected_norms = (np.linalg.norm(x, axis=1) for x in (changes, expected))
        is_change = np.isfinite(norms) & (norms > _RELATIVE_NOISE * expected_norms)
        rank = len(directions)
        if is_change.any() and other_gradient.any():  # a failed solve gives a zero gradient
            rows.append(changes[is_change] / norms[is_change, None])
            _, lengths, axes = linalg.svd(np.vstack(rows), False, lapack_driver="gesvd")
            directions = axes[lengths > _MIN_SINGULAR_VALUE]
        if len(directions) > MAX_RANK:
            return directions[:_TRUNCATED_RANK]
        idle_count = 0 if len(directions) > rank else idle_count + 1
        if idle_count == max_idle_count or len(directions) == size:
            break
    return directions


def _draw_probes(
    objective: Objective,
    prior: Reference,
    origin: np.ndarray,
    gradient: np.ndarray,
    rng: np.random.Generator,
) -> Iterator[np.ndarray]:
    """Yield prior draws and their midpoints with `origin`, by decreasing quadratic error.

    A nonlinearity may be confined to a small region of the prior. Two evaluations on a line detect
    it, at a far lower cost than a Jacobian.
    """
    seeds, errors = rng.integers(2**63, size=_SCREENED_COUNT // 32), []

    def draw_block(block: int) -> np.ndarray:  # regenerated from its seed to save memory
        return draw_samples(prior, np.random.default_rng(seeds[block]), 32)

    [center] = objective.evaluate_log_densities(origin[None])
    for points in map(draw_block, range(len(seeds))):
        ends = objective.evaluate_log_densities(points)
        middles = objective.evaluate_log_densities((points + origin) / 2)
        with np.errstate(invalid="ignore"):
            errors.append(np.abs(4 * middles - ends - 3 * center - (points - origin) @ gradient))
    order = np.argsort(-np.nan_to_num(np.concatenate(errors), nan=0.0, posinf=0.0))
    for index in order[: 2 * MAX_RANK]:
        point = draw_block(index // 32)[index % 32]
        yield from (point, (point + origin) / 2, draw_samples(prior, rng, 1)[0])


class FullCurvature:
    """A Gauss-Newton objective with the true Hessian along the nonlinear `functionals`.

    The Gauss-Newton error is confined to those, and is large for large residuals or log densities.
    """

    def __init__(self, objective: Objective, functionals: np.ndarray, scale: np.ndarray) -> None:
        self._objective, self._covectors, self._scale = objective, functionals / scale, scale

    def __getattr__(self, name: str) -> Any:
        return getattr(self._objective, name)

    def expand_quadratic(self, reference: Reference, point: np.ndarray) -> Expansion:
        """Return the whitened gradient and curvature."""
        gradient, curvature = self._objective.expand_quadratic(reference, point)
        axes = np.linalg.qr(pull_back(reference, self._covectors).T)[0].T
        directions = unwhiten(reference, axes)
        lengths = np.linalg.norm(directions / self._scale, axis=1)
        directions /= lengths[:, None]
        points = np.vstack([point, point + _CURVATURE_STEP * directions])
        log_densities, derivatives = self._objective.evaluate_derivatives(points, directions)
        if not np.isfinite(log_densities).all():
            return gradient, curvature
        hessian = (derivatives[0] - derivatives[1:]) * np.outer(lengths, lengths) / _CURVATURE_STEP
        correction = (hessian + hessian.T) / 2 - curvature(axes) @ axes.T
        return gradient, lambda rows: curvature(rows) + (rows @ axes.T) @ correction @ axes
