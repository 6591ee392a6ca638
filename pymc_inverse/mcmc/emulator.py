"""A cheap emulator of a black-box solver, fitted to its inputs x and outputs.

    outputs = offset + jacobian d + weights sqrt(SQUARED_WIDTH + |projection d - knots|²),
    d = (exp(rate (x - center)) - 1) / rate.

The scalar `rate` absorbs an elementwise map such as exp, with which many solvers begin. `jacobian`
is the mean of a few Jacobians, and `projection` spans the subspace in which they differ
(Constantine, Dow and Wang 2014). There, multiquadrics (Hardy 1971) fit the residual. They grow
linearly, so the emulator extrapolates moderately.
"""

from typing import NamedTuple

import numpy as np
from scipy import linalg

from pymc_inverse.runtime.state import register_tuple

# The squared width of a multiquadric, if the projected inputs have total variance one.
SQUARED_WIDTH = 16.0
_MAX_RANK = 40
_ZERO_RATE = 1e-100  # effectively zero, but safe to divide by
_KNOTS_PER_AXIS, MAX_KNOTS = 16, 256
_RIDGES = 10.0 ** np.arange(-13, 0)


@register_tuple
class Emulator(NamedTuple):
    """The emulator's arrays."""

    center: np.ndarray
    rate: np.ndarray
    offset: np.ndarray
    jacobian: np.ndarray  # [output, input]
    projection: np.ndarray  # [axis, input]
    knots: np.ndarray  # [knot, axis]
    weights: np.ndarray  # [output, knot]

    def project_inputs(self, inputs: np.ndarray) -> np.ndarray:
        """Return the transformed and projected coordinates of each row."""
        return _transform_offsets(inputs - self.center, self.rate) @ self.projection.T


def build_zero_emulator(n_inputs: int, n_outputs: int) -> Emulator:
    """Return an emulator of zeros, with the array shapes of a fitted one."""
    rank = min(n_inputs, _MAX_RANK)
    n_knots = min(_KNOTS_PER_AXIS * (rank + 1), MAX_KNOTS)
    matrices = [(n_outputs, n_inputs), (rank, n_inputs), (n_knots, rank), (n_outputs, n_knots)]
    vectors = np.zeros(n_inputs), np.array(_ZERO_RATE), np.zeros(n_outputs)
    return Emulator(*vectors, *map(np.zeros, matrices))


def estimate_jacobian(input_changes: np.ndarray, output_changes: np.ndarray) -> np.ndarray:
    """Return the minimum-norm matrix that maps each row of `input_changes` to `output_changes`."""
    scales = _replace_zeros(np.linalg.norm(input_changes, axis=0))
    changes = input_changes / scales
    gram = changes @ changes.T
    gram[np.diag_indices_from(gram)] += 1e-10 * gram.trace() / len(gram) + 1e-300
    solved = linalg.cho_solve(linalg.cho_factor(gram, overwrite_a=True), output_changes)
    return np.asarray(solved.T @ changes / scales)


def fit_emulator(
    inputs: np.ndarray,
    outputs: np.ndarray,
    importance: np.ndarray,
    jacobians: np.ndarray,
    anchors: np.ndarray,
    rng: np.random.Generator,
) -> Emulator:
    """Fit an emulator to one solve per row, with `importance` weighting the squared errors.

    The `jacobians` were computed at the inputs in `anchors`.
    """
    row_weights = importance / importance.sum()
    center = row_weights @ inputs
    sds = _replace_zeros(np.sqrt(row_weights @ (outputs - row_weights @ outputs) ** 2))
    estimated_rate = _estimate_rate(jacobians / sds[:, None], anchors - center, inputs - center)
    # A rate estimated from few Jacobians can be spurious, so cross-validation compares it with 0.
    fits = [
        _fit_with_rate(rate, inputs, outputs, row_weights, sds, jacobians, anchors, rng)
        for rate in sorted({estimated_rate, _ZERO_RATE})
    ]
    return min(fits, key=lambda result: result[1])[0]


def _fit_with_rate(
    rate: float,
    inputs: np.ndarray,
    outputs: np.ndarray,
    row_weights: np.ndarray,
    sds: np.ndarray,
    jacobians: np.ndarray,
    anchors: np.ndarray,
    rng: np.random.Generator,
) -> tuple[Emulator, float]:
    """Return the emulator with this `rate`, and its cross-validated error in units of `sds`."""
    empty, center = build_zero_emulator(inputs.shape[1], outputs.shape[1]), row_weights @ inputs
    offsets = _transform_offsets(inputs - center, rate)
    jacobians = jacobians * np.exp(-rate * (anchors - center))[:, None]
    mean_jacobian = jacobians.mean(axis=0)
    residuals = outputs - offsets @ mean_jacobian.T
    deviations = ((jacobians - mean_jacobian) / sds[:, None]).reshape(-1, len(center))
    projection = _fit_projection(offsets, row_weights, deviations, len(empty.projection))
    projected = offsets @ projection.T

    # The tails have few solves, and need knots as much as the bulk does.
    knot_weights = row_weights * (1 + (projected**2).sum(axis=1))
    count, p = len(empty.knots), knot_weights / knot_weights.sum()
    knots = projected[rng.choice(len(projected), count, replace=count > len(projected), p=p)]
    squares = (projected**2).sum(axis=1)[:, None] + (knots**2).sum(axis=1) - 2 * projected @ knots.T
    features = np.hstack([projected, np.sqrt(SQUARED_WIDTH + squares)])
    means = row_weights @ features
    coefficients, error = _fit_ridge(
        features - means, (residuals - row_weights @ residuals) / sds, row_weights
    )
    coefficients *= sds
    linear, weights = coefficients[: len(projection)].T, coefficients[len(projection) :].T
    offset = row_weights @ residuals - means @ coefficients
    parts = (center, rate, offset, mean_jacobian + linear @ projection, projection, knots, weights)
    return Emulator(*(np.array(part, order="C") for part in parts)), error


def _transform_offsets(offsets: np.ndarray, rate: float | np.ndarray) -> np.ndarray:
    return np.asarray(np.expm1(np.minimum(rate * offsets, 100)) / rate)


def _estimate_rate(jacobians: np.ndarray, anchors: np.ndarray, offsets: np.ndarray) -> float:
    """Return the rate at which the Jacobians' columns grow with their own inputs, if they do."""
    effects = np.linalg.norm(jacobians, axis=1) * offsets.std(axis=0)
    is_used = effects.min(axis=0) > 0
    weights, logs = np.mean(effects[:, is_used] ** 2, axis=0), np.log(effects[:, is_used])
    x, y = (part - part.mean(axis=0) for part in (anchors[:, is_used], logs))
    xx, xy, yy = (float((part @ weights).sum()) for part in (x * x, x * y, y * y))
    if not xy**2 > 0.3 * xx * yy:
        return _ZERO_RATE
    max_rate = 20 / np.abs(offsets).max()
    return float(np.clip(xy / xx, -max_rate, max_rate))


def _fit_projection(
    offsets: np.ndarray, row_weights: np.ndarray, deviations: np.ndarray, rank: int
) -> np.ndarray:
    """Return a projection whose coordinates have variances that grow with the nonlinearity."""
    scales = _replace_zeros(np.sqrt(row_weights @ offsets**2))
    basis = linalg.svd(deviations * scales, full_matrices=False, lapack_driver="gesvd")[2][:rank]
    coordinates = offsets @ (basis / scales).T
    variances, axes = linalg.eigh((coordinates.T * row_weights) @ coordinates)
    axis_sds = np.sqrt(np.maximum(variances, 1e-12 * variances[-1] + 1e-300))
    _, singular_values, rotation = linalg.svd(
        (deviations * scales) @ basis.T @ (axes * axis_sds), full_matrices=False
    )
    widths = np.sqrt(singular_values / _replace_zeros(singular_values.sum()))
    projection = np.zeros((rank, offsets.shape[1]))
    projection[: len(widths)] = (
        (widths[:, None] * rotation) @ (axes / axis_sds).T @ (basis / scales)
    )
    return projection


def _fit_ridge(
    features: np.ndarray, targets: np.ndarray, row_weights: np.ndarray
) -> tuple[np.ndarray, float]:
    """Return the ridge regression that generalized cross-validation selects, and its score."""
    weighted = features.T * row_weights
    values, vectors = linalg.eigh(weighted @ features, driver="evd")
    values = np.maximum(values, 0)
    coordinates = vectors.T @ (weighted @ targets)
    inverses = 1 / (values + _RIDGES[:, None] * values[-1] + 1e-300)
    explained = (inverses * (2 - values * inverses)) @ (coordinates**2).sum(axis=1)
    errors = np.maximum(row_weights @ (targets**2).sum(axis=1) - explained, 1e-12)
    dof_fraction = np.maximum(1 - 1.4 * (inverses @ values) / len(row_weights), 1e-6)
    scores = errors / dof_fraction**2
    return vectors @ (inverses[np.argmin(scores), :, None] * coordinates), float(scores.min())


def _replace_zeros(x: np.ndarray) -> np.ndarray:
    return np.where(x > 0, x, 1.0)
