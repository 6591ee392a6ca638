"""Measures the noise in a solver's outputs, and derives finite-difference steps from it.

Rounded text, float32, loose tolerances and warm starts all appear as noise about a smooth function.
Its sd is the residual of a polynomial through closely spaced points on a line.

References
----------
Moré and Wild (2011), "Estimating computational noise", SIAM Journal on Scientific Computing 33.
Moré and Wild (2012), "Estimating derivatives of noisy simulations", ACM TOMS 38.
"""

from typing import NamedTuple

import numpy as np

from pymc_inverse.runtime.evaluation import RowEvaluator

# The nodes are irregular because rounding errors at equal spacing are periodic.
_NODES = np.array([0.0, -0.5, -0.419, -0.283, -0.137, 0.094, 0.226, 0.327, 0.443, 0.5])
# The lengths of the line, in units of `scale`. The last is used only for constant outputs.
_WINDOWS = (1e-6, 1e-4, 1e-2, 0.7)
# A sum of rounded terms shows its largest jumps only on a long line.
_SMOOTH_WINDOW = 0.1
_CALIBRATED_WINDOWS = (*_WINDOWS[:-1], _SMOOTH_WINDOW, _WINDOWS[-1])
_NEGLIGIBLE_RELATIVE_NOISE, _LOW_PRECISION_NOISE = 1e-13, 1e-10
_MAX_STEP = 0.4
# Assumed for a solver whose outputs are constant wherever they were measured.
UNRESOLVED_RELATIVE_NOISE = 1e-4


class Precision(NamedTuple):
    """The numerical precision of a solver. The defaults describe a float64 graph.

    Attributes
    ----------
    relative_noise : float
        The sd of an output's noise, divided by the output's change over one unit of `scale`.
    scale : ndarray or float
        The unit of each input, usually its prior sd.
    is_deterministic : bool
        Whether equal inputs give equal outputs, regardless of the solves in between.
    is_stochastic : bool
        Whether repeated solves differ by enough to change the posterior.
    """

    relative_noise: float = 0.0
    scale: np.ndarray | float = 1.0
    is_deterministic: bool = True
    is_stochastic: bool = False

    @property
    def is_low_precision(self) -> bool:
        """Whether derivatives need central differences, and tolerances must allow for noise."""
        return self.relative_noise > _LOW_PRECISION_NOISE

    @property
    def step(self) -> float:
        """The step that balances noise against truncation error, in units of `scale`."""
        if self.is_low_precision:
            return float(min(np.cbrt(3 * self.relative_noise), _MAX_STEP))
        # A prior sd can be far above the scale of nonlinearity, so aim for only five digits.
        return float(min(2 * np.sqrt(self.relative_noise), 1e5 * self.relative_noise))

    def localize(self, point: np.ndarray) -> Precision:
        """Return the precision with `scale` reduced where it far exceeds the point's magnitude.

        Under a vague prior, a model is nonlinear on the scale of the unknowns themselves.
        """
        reduced = np.clip(10 * np.abs(point), 1e-6 * self.scale, self.scale)
        return self._replace(scale=np.where(point == 0, self.scale, reduced))

    def measure_lengths(self, directions: np.ndarray) -> np.ndarray:
        """Return the length of each row in units of `scale`, or 1 for a row of zeros."""
        lengths = np.linalg.norm(directions / np.where(self.scale, self.scale, np.inf), axis=-1)
        return np.where(lengths > 0, lengths, 1.0)

    def choose_steps(self, directions: np.ndarray, min_step: float) -> np.ndarray:
        """Return the multiple of each row of `directions` to use as a finite-difference step."""
        if self.relative_noise < _NEGLIGIBLE_RELATIVE_NOISE:
            return np.full(len(directions), min_step)
        return np.maximum(self.step / self.measure_lengths(directions), min_step)


def measure_precision(
    function: RowEvaluator, start: np.ndarray, scale: np.ndarray, is_calibrated: bool = False
) -> Precision | None:
    """Measure the precision of a row-wise function near `start`, in about 30 evaluations.

    `start` itself is avoided, because outputs are often exactly zero or stationary there. The
    result is None if the function fails at every point that is tried. `is_calibrated` declares
    that the function has no kink or oscillation over a tenth of `scale`.
    """
    offset, direction = scale * _draw_directions(2, len(start))
    precision = None
    for distance in (0.1, 1e-3, 0.0):
        point = start + distance * offset
        center = function(point[None])[0]
        if not np.isfinite(center).any():
            continue
        relative_noise = _measure_relative_noise(function, point, center, direction, is_calibrated)
        is_deterministic = np.array_equal(function(point[None])[0], center, equal_nan=True)
        if relative_noise is not None:
            return Precision(relative_noise, scale, is_deterministic)
        precision = Precision(UNRESOLVED_RELATIVE_NOISE, scale, is_deterministic)
    return precision


def estimate_local_noise(
    function: RowEvaluator, point: np.ndarray, center: np.ndarray, precision: Precision
) -> tuple[np.ndarray, np.ndarray]:
    """Return each output's noise sd at `point`, and its change per unit of the scale.

    `center` is the function's value at `point`. It takes 9 evaluations, or 18 if the shorter line
    of `Precision.localize` shows no noise.
    """
    window = min(max(100 * precision.relative_noise, 1e-9), 2 * _MAX_STEP)
    direction = window * _draw_directions(1, len(point))[0]
    local_scale = precision.localize(point).scale
    noise, slopes = np.zeros((2, len(center)))
    is_unresolved = np.ones(len(center), dtype=bool)
    is_vague = np.any(local_scale < 0.1 * precision.scale)
    for scale in (local_scale, precision.scale) if is_vague else (precision.scale,):
        changes = _evaluate_line(function, point, center, scale * direction)
        noise[is_unresolved] = _compute_residual_sd(changes, 4)[is_unresolved]
        slopes[is_unresolved] = np.ptp(changes, axis=0)[is_unresolved] / window
        is_unresolved &= noise <= 1e-12 * np.abs(center)
        if not is_unresolved.any():
            break
    return noise, slopes


def estimate_density_noise(
    log_densities: RowEvaluator, point: np.ndarray, precision: Precision
) -> float:
    """Return the noise sd of a log density at `point`, in 10 or 19 evaluations.

    It is zero, at no cost, for a deterministic solver of full precision.
    """
    if precision.is_deterministic and not precision.is_low_precision:
        return 0.0

    def evaluate(points: np.ndarray) -> np.ndarray:
        return log_densities(points)[:, None]

    return float(estimate_local_noise(evaluate, point, evaluate(point[None])[0], precision)[0][0])


def _measure_relative_noise(
    function: RowEvaluator,
    point: np.ndarray,
    center: np.ndarray,
    direction: np.ndarray,
    is_calibrated: bool,
) -> float | None:
    """Return `Precision.relative_noise`, or None if every output is constant."""
    noise, slope = np.zeros((2, len(center)))
    is_constant = np.ones(len(center), dtype=bool)
    for window in _CALIBRATED_WINDOWS if is_calibrated else _WINDOWS:
        # Some outputs may be constant by design; use the widest window only if most are.
        is_rough = np.any(noise > 1e-3 * _WINDOWS[-2] * slope)
        if window == _WINDOWS[-1] and is_constant.mean() < 0.5 and not is_rough:
            break
        changes = _evaluate_line(function, point, center, window * direction)
        gaps = np.diff(np.sort(changes, axis=0), axis=0)
        extent, residual = gaps.sum(axis=0), _compute_residual_sd(changes, 5)
        is_new = is_constant & (extent > 0)
        quantum = np.where(gaps > 0, gaps, np.inf).min(axis=0)
        noise[is_new] = np.where((gaps == 0).any(axis=0), quantum / 12**0.5, residual)[is_new]
        is_constant &= ~is_new
        # An adaptive solver is smooth between jumps. A jump's residual barely decreases with the
        # degree, unlike a smooth function's, and it appears in most outputs, unlike a kink's.
        has_jump = (residual > 0.2 * _compute_residual_sd(changes, 3)) & (residual < 0.01 * extent)
        if window == _SMOOTH_WINDOW:
            has_jump = residual > 0.2 * _compute_residual_sd(changes, 4)
        if window != _WINDOWS[-1] and has_jump.sum() > (~is_constant).sum() / 2:
            noise[has_jump] = np.maximum(noise, residual)[has_jump]
        # A slope that grows with the window shows nonlinearity, and would hide the noise.
        is_local = (slope == 0) | (extent / window < 10 * slope)
        slope = np.where((extent > 0) & is_local, extent / window, slope)
    if is_constant.all():
        return None
    magnitude = np.abs(center[~is_constant])
    noise, slope = noise[~is_constant], slope[~is_constant]
    # An output with few significant digits is precise only while it is near zero.
    ratios = noise / np.clip(magnitude, 0.1 * slope, slope)
    is_low_precision = noise > max(1e-14 * magnitude.max(), _LOW_PRECISION_NOISE * slope.max())
    return float(
        np.median(ratios[is_low_precision]) if is_low_precision.any() else noise.max() / slope.max()
    )


def _evaluate_line(
    function: RowEvaluator, point: np.ndarray, center: np.ndarray, offset: np.ndarray
) -> np.ndarray:
    """Return the change from `center` at each node; zero for an output that fails at any node."""
    with np.errstate(invalid="ignore", over="ignore"):
        changes = np.vstack([center, function(point + _NODES[1:, None] * offset)]) - center
        return np.where(np.isfinite(changes**2).all(axis=0), changes, 0.0)


def _compute_residual_sd(changes: np.ndarray, degree: int) -> np.ndarray:
    """Return the residual sd of each column about its least-squares polynomial in the nodes."""
    complement = np.linalg.qr(np.vander(_NODES, degree + 1), mode="complete").Q[:, degree + 1 :]
    return np.asarray(np.sqrt(np.mean((complement.T @ changes) ** 2, axis=0)))


def _draw_directions(count: int, size: int) -> np.ndarray:
    """Return fixed pseudo-random rows whose entries have magnitudes near 1."""
    rng = np.random.default_rng(0)
    return rng.choice([-1.0, 1.0], (count, size)) * rng.uniform(0.5, 1.5, (count, size))
