"""The hyperparameters' marginal density, by Laplace approximations of the conditional field.

The joint mode overestimates a field's amplitude and can have a noise sd of zero. So the field is
integrated out as in INLA (Rue, Martino and Chopin 2009), and the marginal density is maximized.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import linalg

from pymc_inverse.gaussian import reference as gaussian
from pymc_inverse.gaussian.reference import Reference
from pymc_inverse.gaussian.widths import fit_coordinate_scales
from pymc_inverse.optimize.finite_differences import differentiate
from pymc_inverse.optimize.newton import (
    ArrayPair,
    Expansion,
    Mode,
    Objective,
    find_mode,
    maximize_log_density,
)
from pymc_inverse.optimize.polynomials import (
    build_design_matrix,
    evaluate_monomials,
    list_exponents,
)

MAX_HYPERPARAMETERS = 6
_RIDGE_DISTANCE = 3.0  # in marginal sds


class ConditionalObjective(NamedTuple):
    """An objective over the field, with the hyperparameters at `fixed_values`."""

    objective: Objective
    is_field: np.ndarray
    fixed_values: np.ndarray

    @property
    def has_cheap_curvature(self) -> bool:
        """Whether products with the curvature cost far less than a new gradient."""
        return self.objective.has_cheap_curvature

    def evaluate_log_densities(self, points: np.ndarray) -> np.ndarray:
        """Return the log density of each row."""
        return self.objective.evaluate_log_densities(self._embed(points))

    def estimate_noise(self, point: np.ndarray) -> float:
        """Return the noise sd of the log density at `point`."""
        return self.objective.estimate_noise(self._embed(point))

    def evaluate_derivatives(self, points: np.ndarray, directions: np.ndarray | None) -> ArrayPair:
        """Return the log density of each row, and its derivative along each direction."""
        rows = None if directions is None else embed_field(directions, self.is_field)
        log_densities, derivatives = self.objective.evaluate_derivatives(self._embed(points), rows)
        return log_densities, derivatives[:, self.is_field] if rows is None else derivatives

    def expand_quadratic(self, reference: Reference, point: np.ndarray) -> Expansion:
        """Return the whitened gradient and curvature."""
        field = self.is_field
        # Zero sds along the hyperparameters keep them fixed in the finite differences.
        parts = _embed_reference(reference, field, self.fixed_values, 0.0)
        full = Reference(*parts, np.empty((0, 0)))  # type: ignore[call-arg]
        gradient, curvature = self.objective.expand_quadratic(full, self._embed(point))
        return gradient[field], lambda rows: curvature(embed_field(rows, field))[:, field]

    def _embed(self, points: np.ndarray) -> np.ndarray:
        return embed_field(points, self.is_field, self.fixed_values)


def embed_field(x: np.ndarray, is_field: np.ndarray, fill: np.ndarray | float = 0.0) -> np.ndarray:
    """Expand the last axis from the field to all unknowns, with `fill` at the others."""
    full = np.empty((*x.shape[:-1], len(is_field)))
    full[..., is_field], full[..., ~is_field] = x, fill
    return full


class MarginalObjective:
    """The Laplace approximation to the hyperparameters' marginal log density, as an objective."""

    has_cheap_curvature = True

    def __init__(
        self, objective: Objective, is_field: np.ndarray, start: Reference, rng: np.random.Generator
    ) -> None:
        self.objective, self.is_field, self.rng = objective, is_field, rng
        self._initial, self._best = start, Mode(start, -np.inf, False)
        self._fits: dict[bytes, Mode] = {}

    def fit(self, fixed_values: np.ndarray) -> Mode:
        """Return the field's conditional mode and Gaussian."""
        if (key := fixed_values.tobytes()) not in self._fits:
            conditional = ConditionalObjective(self.objective, self.is_field, fixed_values)
            point, _ = maximize_log_density(conditional, self._best.reference)
            start = gaussian.replace_mean(self._initial, point)
            mode = find_mode(conditional, start, self.rng, is_optimized=True)
            if mode.log_mass > self._best.log_mass:
                self._fits, self._best = {}, mode
            self._fits[key] = mode
        return self._fits[key]

    def approximate_fit(
        self, fit: Reference, fixed_values: np.ndarray
    ) -> tuple[float, np.ndarray, np.ndarray]:
        """Return the log marginal, mean and log direction scales, reusing `fit.directions`."""
        conditional = ConditionalObjective(self.objective, self.is_field, fixed_values)
        point, log_density = maximize_log_density(conditional, fit, 1e-3)
        axes, scales = fit.directions, fit.direction_scales
        if not np.isfinite(log_density):
            return log_density, point, np.log(scales)
        curvatures = np.einsum("ij,ij->i", conditional.expand_quadratic(fit, point)[1](axes), axes)
        # Bound each variance by twice the larger of the fit's and the prior's.
        curvatures = np.maximum(curvatures, np.minimum(scales, 1) ** 2 / 2)
        log_scales = np.log(scales) - np.log(curvatures) / 2
        return log_density + log_scales.sum(), point, log_scales

    def evaluate_log_densities(self, points: np.ndarray) -> np.ndarray:
        """Return the log density of each row."""
        return np.array([self.fit(fixed_values).log_mass for fixed_values in points])

    def estimate_noise(self, point: np.ndarray) -> float:
        """Return zero, because the steps of `expand_quadratic` are far above any solver's noise."""
        return 0.0

    def evaluate_derivatives(self, points: np.ndarray, directions: np.ndarray | None) -> ArrayPair:
        """Return the log density of each row, and its derivative along each direction."""
        rows = np.eye(points.shape[1]) if directions is None else directions
        centers, derivatives = differentiate(
            lambda x: self.evaluate_log_densities(x)[:, None], points, rows, 0.1, central=True
        )
        return centers[:, 0], np.nan_to_num(derivatives[..., 0])

    def expand_quadratic(self, reference: Reference, point: np.ndarray) -> Expansion:
        """Return the whitened gradient and curvature of a quadratic through nearby values."""
        size, step, fit = len(point), 0.3, self.fit(point).reference
        exponents = list_exponents(size, 2)
        design = step * np.where(exponents == 2, -1, exponents)
        points = point + gaussian.unwhiten(reference, design)
        values = np.array([self.approximate_fit(fit, x)[0] for x in points])
        if not np.isfinite(values).all():
            return np.zeros(size), lambda rows: rows
        weights = np.linalg.solve(build_design_matrix(exponents, design), values - values[0])
        nodes = np.eye(size + 1, size, -1)
        gradients = np.array([weights @ evaluate_monomials(exponents, t)[1] for t in nodes])
        return gradients[0], lambda rows: rows @ (gradients[0] - gradients[1:])


class MarginalMode(NamedTuple):
    """The mode of the hyperparameters' marginal density."""

    marginal: MarginalObjective
    mode: Mode  # over the hyperparameters
    covariance_factor: np.ndarray  # of the hyperparameters, limited to twice the prior's sds


def find_marginal_mode(
    objective: Objective,
    prior: Reference,
    hyper: np.ndarray,
    start: np.ndarray,
    rng: np.random.Generator,
) -> MarginalMode:
    """Maximize the Laplace marginal of the coordinates `hyper`; `start` is a full vector."""
    is_field = np.ones(len(start), dtype=bool)
    is_field[hyper] = False
    initial = gaussian.build_reference(start[is_field], prior.scale[is_field])
    marginal = MarginalObjective(objective, is_field, initial, rng)
    # Finite differences over the full width of a vague prior would not resolve the gradient.
    reference = gaussian.build_reference(start[hyper], prior.scale[hyper] / 3)
    if np.isfinite((fit := marginal.fit(reference.mean)).log_density):

        def evaluate_marginal(points: np.ndarray) -> np.ndarray:
            return np.array([marginal.approximate_fit(fit.reference, point)[0] for point in points])

        widths = fit_coordinate_scales(evaluate_marginal, reference.mean, reference.scale).scale
        reference = gaussian.build_reference(start[hyper], np.minimum(reference.scale, 3 * widths))
    mode = find_mode(marginal, reference, rng, tolerance=0.3)
    root = gaussian.unwhiten(mode.reference, np.eye(len(hyper))).T
    root /= np.maximum(np.linalg.norm(root, axis=1) / (2 * prior.scale[hyper]), 1)[:, None]
    return MarginalMode(marginal, mode, root)


def build_joint_mode(marginal_mode: MarginalMode) -> Mode:
    """Return the Gaussian in which the field's mean is linear in the hyperparameters."""
    marginal, mode, root = marginal_mode
    center, is_field = mode.reference.mean, marginal.is_field
    fit = marginal.fit(center)
    sds = np.linalg.norm(root, axis=1)
    independent = gaussian.build_reference(*_embed_reference(fit.reference, is_field, center, sds))
    if not np.isfinite(fit.log_density):
        return Mode(independent, -np.inf, converged=False)
    # Each row is the change of the full vector for one sd along an axis of the hyperparameters.
    changes = np.empty((len(center), len(is_field)))
    for change, axis in zip(changes, root.T, strict=True):
        ends = [marginal.approximate_fit(fit.reference, center + t * axis)[1] for t in (0.5, -0.5)]
        change[:] = embed_field(ends[0] - ends[1], is_field, axis)
    white = gaussian.whiten(independent, changes)
    units = embed_field(np.zeros((len(center), is_field.sum())), is_field, np.eye(len(center)))
    basis = linalg.orth(np.vstack([units, white]).T).T
    factor = np.vstack([basis - (basis @ units.T) @ units, white]) @ basis.T
    _, factors, rotation = linalg.svd(factor, full_matrices=False)
    joint = gaussian.rescale_directions(independent, rotation @ basis, factors)
    return Mode(joint, fit.log_density, mode.converged, mode.stalled)


def fit_along_hyperparameters(
    objective: Objective,
    reference: Reference,
    hyper: np.ndarray,
    root: np.ndarray,
    rng: np.random.Generator,
) -> Iterator[Mode]:
    """Yield joint Gaussians on both sides of `reference.mean`, along each column of `root`.

    They cover a ridge along which the field's conditional mean or variance is nonlinear.
    """
    is_field = np.ones(len(reference.mean), dtype=bool)
    is_field[hyper] = False
    initial = gaussian.build_reference(reference.mean[is_field], reference.scale[is_field])
    for shift in _RIDGE_DISTANCE * np.vstack([root.T, -root.T]):
        shifted = Mode(gaussian.build_from_factor(reference.mean[hyper] + shift, root), 0.0, False)
        marginal = MarginalObjective(objective, is_field, initial, rng)
        yield build_joint_mode(MarginalMode(marginal, shifted, root))


def _embed_reference(
    reference: Reference, is_field: np.ndarray, fixed_values: np.ndarray, sds: np.ndarray | float
) -> tuple[np.ndarray, ...]:
    """Return the parts of a reference over the field and independent hyperparameters."""
    mean = embed_field(reference.mean, is_field, fixed_values)
    scale, bands = embed_field(reference.scale, is_field, sds), np.empty((len(mean), 0))
    directions = embed_field(reference.directions, is_field)
    return mean, scale, bands, directions, reference.direction_scales
