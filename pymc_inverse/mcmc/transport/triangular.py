"""A triangular map from standard normal noise w to a position x, with polynomial coefficients.

    x[order[i]] = center[i] + scale[i] y[i],
    y[i] = linear[i] @ y + m_i(v) + exp(s_i(v)) (shift[i] + sinh(power[i] asinh(u[i]) + skew[i])),
    u[i] = w[i] + sign(w[i]) max(|w[i]| - tail_start[i], 0)³.

`linear` is strictly lower triangular, and m_i and s_i are sparse polynomials in v[:i]. The inputs v
equal y within bounds and saturate outside them, as does s_i, so the polynomials are constant far
from the training draws. The map is a bijection for all coefficients, and therefore never changes
the sampled distribution. The cubic tail keeps w small where the polynomials extrapolate with an
error of many sds, so that a chain crosses such a region in a few steps.

Parno and Marzouk (2018), "Transport map accelerated Markov chain Monte Carlo", SIAM/ASA Journal on
Uncertainty Quantification 6. Jones and Pewsey (2009), "Sinh-arcsinh distributions", Biometrika 96.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numba import njit
from scipy import linalg

from pymc_inverse.gaussian.reference import Reference, unwhiten
from pymc_inverse.runtime import numba_cache  # noqa: F401
from pymc_inverse.runtime.state import register_tuple


class Marginal(NamedTuple):
    """The scalars of one coordinate: a row of `TransportMap.marginals`."""

    center: float
    scale: float
    lower: float  # the bounds of y between which v equals y
    upper: float
    min_log_scale: float  # the bounds between which s is not saturated
    max_log_scale: float
    shift: float = 0.0
    power: float = 1.0
    skew: float = 0.0
    tail_start: float = np.inf


# The indices of the fields of `Marginal`.
_CENTER, _SCALE, _LOWER, _UPPER, _MIN_LOG_SCALE, _MAX_LOG_SCALE = range(6)
_SHIFT, _POWER, _SKEW, _TAIL_START = range(6, 10)
# The rows of a tape: the intermediate values that `pull_back_gradient` needs, and their adjoints.
_MONOMIALS, _ADJOINTS, _Y, _INPUT_SLOPE, _SCALE_SLOPE, _OFFSET, _NOISE_SLOPE, _CURVATURE = range(8)


@register_tuple
class TransportMap(NamedTuple):
    """The arrays of the map.

    The monomials are numbered: 0 is the constant 1, ``1 + j`` is v[j], and ``1 + size + t`` is the
    product of the two earlier monomials ``operands[t]``.
    """

    order: np.ndarray
    linear: np.ndarray
    marginals: np.ndarray  # [coordinate, column]
    term_starts: np.ndarray  # the first term of m_0, s_0, m_1, s_1, ..., and the number of terms
    operands: np.ndarray  # [term, 2]
    coefficients: np.ndarray  # [term]


# Stands for the absence of a map in compiled code, where an argument cannot change its type.
NO_MAP = TransportMap(
    np.empty(0, np.int64),
    np.empty((0, 0)),
    np.empty((0, 0)),
    np.empty(0, np.int64),
    np.empty((0, 2), np.int64),
    np.empty(0),
)


@njit(cache=True)
def create_tape(transport: TransportMap) -> np.ndarray:
    """Return the scratch array for the functions of this module."""
    return np.ones((_CURVATURE + 1, 1 + len(transport.order) + len(transport.coefficients)))


@njit(cache=True, error_model="numpy")
def apply_map(
    transport: TransportMap, white: np.ndarray, position: np.ndarray, tape: np.ndarray
) -> float:
    """Fill `position` from `white`; return log |dx/dw| without `compute_log_determinant`."""
    marginals, log_jacobian, shape_jacobian = transport.marginals, 0.0, 1.0
    for i in range(len(white)):
        mean, log_scale = _evaluate_conditional(transport, i, tape)
        power, skew = marginals[i, _POWER], marginals[i, _SKEW]
        excess = np.copysign(max(abs(white[i]) - marginals[i, _TAIL_START], 0.0), white[i])
        noise, slope = white[i] + excess**3, 1.0 + 3.0 * excess**2
        curvature = 6.0 * excess / slope  # the derivative of log(slope)
        if power != 1.0 or skew != 0.0:
            radius = np.sqrt(1.0 + noise * noise)
            growth = np.exp(power * np.copysign(np.log(abs(noise) + radius), noise) + skew)
            sinh, cosh = 0.5 * (growth - 1.0 / growth), 0.5 * (growth + 1.0 / growth)
            curvature += slope * (power * sinh / cosh - noise / radius) / radius
            noise, slope = sinh, slope * power * cosh / radius
        scale, noise = np.exp(log_scale), noise + marginals[i, _SHIFT]
        tape[_OFFSET, i], tape[_NOISE_SLOPE, i] = scale * noise, scale * slope
        tape[_CURVATURE, i] = curvature
        y = mean + scale * noise
        _set_input(transport, i, y, tape)
        position[transport.order[i]] = marginals[i, _CENTER] + marginals[i, _SCALE] * y
        log_jacobian += log_scale
        shape_jacobian *= slope
    return log_jacobian + np.log(shape_jacobian)


@njit(cache=True, error_model="numpy")
def invert_map(
    transport: TransportMap, position: np.ndarray, white: np.ndarray, tape: np.ndarray
) -> float:
    """Fill `white` from `position`; return the same log Jacobian as `apply_map`."""
    marginals, log_jacobian, shape_jacobian = transport.marginals, 0.0, 1.0
    for i in range(len(white)):
        mean, log_scale = _evaluate_conditional(transport, i, tape)
        y = (position[transport.order[i]] - marginals[i, _CENTER]) / marginals[i, _SCALE]
        _set_input(transport, i, y, tape)
        noise = (y - mean) * np.exp(-log_scale) - marginals[i, _SHIFT]
        power, skew = marginals[i, _POWER], marginals[i, _SKEW]
        if power != 1.0 or skew != 0.0:
            radius = np.sqrt(1.0 + noise * noise)
            growth = np.exp((np.copysign(np.log(abs(noise) + radius), noise) - skew) / power)
            noise = 0.5 * (growth - 1.0 / growth)
            shape_jacobian *= 2.0 * power * radius / (growth + 1.0 / growth)
        overshoot = abs(noise) - marginals[i, _TAIL_START]
        if overshoot > 0:
            # The real root of excess + excess³ = overshoot.
            excess = np.sinh(np.arcsinh(np.sqrt(6.75) * overshoot) / 3.0) / np.sqrt(0.75)
            noise = np.copysign(marginals[i, _TAIL_START] + excess, noise)
            shape_jacobian *= 1.0 + 3.0 * excess**2
        white[i] = noise
        log_jacobian += log_scale
    return log_jacobian + np.log(shape_jacobian)


@njit(cache=True, error_model="numpy")
def pull_back_gradient(
    transport: TransportMap, gradient: np.ndarray, out: np.ndarray, tape: np.ndarray
) -> None:
    """Fill `out` with the gradient in w of log π(x) + log |dx/dw|, given that of log π in x.

    `tape` must come from `apply_map` at the same point.
    """
    size = len(gradient)
    for t in range(tape.shape[1]):
        tape[_ADJOINTS, t] = 0.0
    for i in range(size):
        out[i] = transport.marginals[i, _SCALE] * gradient[transport.order[i]]
    for i in range(size - 1, -1, -1):  # `out[:i + 1]` holds the adjoint of y
        adjoint = out[i] + tape[_ADJOINTS, 1 + i] * tape[_INPUT_SLOPE, i]
        out[i] = adjoint * tape[_NOISE_SLOPE, i] + tape[_CURVATURE, i]
        for j in range(i):
            out[j] += adjoint * transport.linear[i, j]
        scale_adjoint = (adjoint * tape[_OFFSET, i] + 1.0) * tape[_SCALE_SLOPE, i]
        for t in range(transport.term_starts[2 * i + 2] - 1, transport.term_starts[2 * i] - 1, -1):
            weight = adjoint if t < transport.term_starts[2 * i + 1] else scale_adjoint
            total = tape[_ADJOINTS, 1 + size + t] + weight * transport.coefficients[t]
            left, right = transport.operands[t, 0], transport.operands[t, 1]
            tape[_ADJOINTS, left] += total * tape[_MONOMIALS, right]
            tape[_ADJOINTS, right] += total * tape[_MONOMIALS, left]


@njit(cache=True, error_model="numpy")
def _evaluate_conditional(transport: TransportMap, i: int, tape: np.ndarray) -> tuple[float, float]:
    """Return the location and log scale of y[i], given the earlier coordinates on `tape`."""
    mean = log_scale = 0.0
    for j in range(i):
        mean += transport.linear[i, j] * tape[_Y, j]
    offset = 1 + len(transport.order)
    for t in range(transport.term_starts[2 * i], transport.term_starts[2 * i + 2]):
        left, right = transport.operands[t, 0], transport.operands[t, 1]
        monomial = tape[_MONOMIALS, offset + t] = tape[_MONOMIALS, left] * tape[_MONOMIALS, right]
        if t < transport.term_starts[2 * i + 1]:
            mean += transport.coefficients[t] * monomial
        else:
            log_scale += transport.coefficients[t] * monomial
    log_scale, tape[_SCALE_SLOPE, i] = _saturate(
        log_scale, transport.marginals[i, _MIN_LOG_SCALE], transport.marginals[i, _MAX_LOG_SCALE]
    )
    return mean, log_scale


@njit(cache=True, error_model="numpy")
def _set_input(transport: TransportMap, i: int, y: float, tape: np.ndarray) -> None:
    tape[_Y, i] = y
    tape[_MONOMIALS, 1 + i], tape[_INPUT_SLOPE, i] = _saturate(
        y, transport.marginals[i, _LOWER], transport.marginals[i, _UPPER]
    )


@njit(cache=True, error_model="numpy")
def _saturate(value: float, lower: float, upper: float) -> tuple[float, float]:
    """Return `value` limited smoothly to (lower - 1, upper + 1), and the derivative of that."""
    if lower <= value <= upper:
        return value, 1.0
    bound = lower if value < lower else upper
    factor = 1.0 / np.sqrt(1.0 + (value - bound) ** 2)
    return bound + (value - bound) * factor, factor**3


@njit(cache=True)
def _invert_rows(transport: TransportMap, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    white, log_jacobians = np.empty(points.shape), np.empty(len(points))
    tape = create_tape(transport)
    for row in range(len(points)):
        log_jacobians[row] = invert_map(transport, points[row], white[row], tape)
    return white, log_jacobians


@njit(cache=True)
def unwhiten_point(transport: TransportMap, white: np.ndarray) -> np.ndarray:
    """Return x for one vector `white`."""
    position = np.empty(len(white))
    apply_map(transport, white, position, create_tape(transport))
    return position


def compute_log_determinant(transport: TransportMap) -> float:
    """Return the constant that the compiled functions omit from the log Jacobian."""
    return float(np.log(transport.marginals[:, _SCALE]).sum())


def compute_log_density(transport: TransportMap, points: np.ndarray) -> np.ndarray:
    """Return the normalized log density of x at each row of `points`, for standard normal w."""
    white, log_jacobians = _invert_rows(transport, np.ascontiguousarray(points))
    constant = compute_log_determinant(transport) + 0.5 * white.shape[1] * np.log(2 * np.pi)
    return np.asarray(-0.5 * np.vecdot(white, white) - log_jacobians - constant)


def build_affine_map(reference: Reference) -> TransportMap:
    """Return a map under which x has the Gaussian distribution `reference`."""
    size = len(reference.mean)
    cholesky = np.linalg.qr(unwhiten(reference, np.eye(size)), mode="r").T
    sds = np.abs(np.diag(cholesky))
    inverse = linalg.solve_triangular(cholesky / sds[:, None], np.eye(size), lower=True)
    linear = np.tril(-inverse / np.diag(inverse)[:, None], -1)
    marginals = [Marginal(*pair, 0, 0, 0, 0) for pair in zip(reference.mean, sds, strict=True)]
    terms = np.zeros(2 * size + 1, np.int64), NO_MAP.operands, NO_MAP.coefficients
    return TransportMap(np.arange(size), np.ascontiguousarray(linear), np.array(marginals), *terms)


def is_affine(transport: TransportMap) -> bool:
    """Return whether `transport` comes from `build_affine_map`; a fitted map always has terms."""
    return not len(transport.coefficients)


def stack_maps(maps: Sequence[TransportMap]) -> tuple[TransportMap, np.ndarray]:
    """Return `maps` along a leading axis, with padded terms, and their log determinants."""
    term_count = max(len(transport.coefficients) for transport in maps)
    padded = []
    for transport in maps:
        padding = (0, term_count - len(transport.coefficients))
        operands = np.pad(transport.operands, [padding, (0, 0)])
        coefficients = np.pad(transport.coefficients, padding)
        padded.append(transport._replace(operands=operands, coefficients=coefficients))
    stacked = TransportMap(*(np.array(parts) for parts in zip(*padded, strict=True)))
    return stacked, np.array([compute_log_determinant(transport) for transport in maps])


@njit(cache=True)
def get_stacked_map(maps: TransportMap, k: int) -> TransportMap:
    """Return map `k` of the result of `stack_maps`."""
    return TransportMap(
        maps.order[k],
        maps.linear[k],
        maps.marginals[k],
        maps.term_starts[k],
        maps.operands[k],
        maps.coefficients[k],
    )
