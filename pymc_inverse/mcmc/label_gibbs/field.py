"""A Gaussian Markov field of plane vectors times one ambiguous likelihood a site.

Each site's likelihood L comes with an approximating Gaussian mixture M. The component index
is the site's *label*. M only shapes proposals: the kernels are exact for L with any M.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import carray, cfunc, njit, types
from numba.extending import intrinsic

from pymc_inverse.gaussian.vecchia import Vecchia

_FASTMATH_FLAGS = {"contract", "reassoc", "nsz", "arcp"}
jit = njit(cache=True, error_model="numpy", fastmath=_FASTMATH_FLAGS)
# Reference counting of the array arguments would dominate the run time of these functions.
jit_no_allocation = njit(cache=True, error_model="numpy", fastmath=_FASTMATH_FLAGS, _nrt=False)

# A component is a row: its log amplitude, its mean, and its precision's three entries.
LOG_AMPLITUDE, X, Y, XX, XY, YY = range(6)
MIN_LOG_WEIGHT = -36.0
_POINTER = types.CPointer(types.float64)


class Sites(NamedTuple):
    """The likelihoods: a function's address, its arguments, and an (n, K, 6) table of mixtures.

    `counts` holds the number of evaluations and of NaN results. `symmetry` has no rows if the
    likelihood has none.
    """

    function: int
    data: np.ndarray
    shared: np.ndarray
    mixtures: np.ndarray
    tilt: float
    counts: np.ndarray
    symmetry: np.ndarray


@dataclass(frozen=True)
class SiteLikelihood:
    """A likelihood with one factor for each site of a field of plane vectors.

    Attributes
    ----------
    function : callable
        ``function(data, shared, x, y)`` returns the log likelihood of the vector (x, y) at one
        site. Numba compiles it. `data` and `shared` are pointers: index them, one entry at a time.
    data : ndarray, shape (n, p)
        One row for each site.
    shared : ndarray
        A vector that every site receives.
    radius : float
        The maximum length of a plausible vector.
    mixtures : ndarray, shape (n, K, 6), optional
        Gaussian mixtures close to the likelihoods. By default they are fitted. A component is
        its log amplitude, its mean's x and y, and its precision's xx, xy and yy.
    tilt : float, default 0
        Each likelihood is multiplied by ``(1 + x² + y²) ** -tilt``. The model may hold this
        factor as a potential of its own.
    symmetry : ndarray, shape (n, 4), optional
        Each site's centre c and gradient g. The log likelihood of w becomes the mean of
        `function` at w and at 2 c - w, plus g · (w - c), and `tilt` is taken about c. So only g
        distinguishes a vector from its reflection, and `LabelGibbs` reflects clusters of any
        size. The model may hold the change as a potential of its own.
    """

    function: Callable[..., float]
    data: np.ndarray
    shared: np.ndarray
    radius: float
    mixtures: np.ndarray | None = None
    tilt: float = 0.0
    symmetry: np.ndarray | None = None

    def __post_init__(self) -> None:
        # The kernels do not check their indices.
        if np.ndim(self.data) != 2 or np.ndim(self.shared) != 1:
            raise ValueError(
                "`data` must have a row for each site and `shared` must be a vector, but their "
                f"shapes are {np.shape(self.data)} and {np.shape(self.shared)}."
            )
        if not (0 < self.radius < np.inf and np.isfinite(self.tilt)):
            raise ValueError(
                f"`radius` must be positive and `tilt` finite, not {self.radius} and {self.tilt}."
            )
        if self.mixtures is not None and not _is_mixture_table(self.mixtures, len(self.data)):
            raise ValueError(
                f"`mixtures` must be finite, of shape ({len(self.data)}, K, 6), with positive "
                "definite precisions. Omit it to have them fitted."
            )
        shape = len(self.data), 4
        if self.symmetry is not None and (
            np.shape(self.symmetry) != shape or not np.isfinite(self.symmetry).all()
        ):
            raise ValueError(
                f"`symmetry` must be finite and of shape {shape}; it has {np.shape(self.symmetry)}."
            )

    @classmethod
    def from_mixtures(
        cls, mixtures: np.ndarray, radius: float, noise_variance: float = 0.0
    ) -> SiteLikelihood:
        """Return the likelihood that is the given (n, K, 6) mixtures, observed with noise."""
        mixtures = smooth_mixtures(mixtures, noise_variance) if noise_variance else mixtures
        data, shared = mixtures.reshape(len(mixtures), -1), np.array([mixtures.shape[1]])
        return cls(_evaluate_site_mixture, data, shared, radius, mixtures)

    def compile_sites(self) -> Sites:
        """Return the form that kernels take. It is valid in this process only."""
        mixtures = np.empty((0, 0, 6)) if self.mixtures is None else self.mixtures
        symmetry = np.empty((0, 4)) if self.symmetry is None else self.symmetry
        data, shared, mixtures, symmetry = (
            np.require(a, float, ["C", "W"]) for a in (self.data, self.shared, mixtures, symmetry)
        )
        address, counts = _compile_site_function(self.function).address, np.zeros(2, np.int64)
        return Sites(address, data, shared, mixtures, float(self.tilt), counts, symmetry)

    def evaluate(self, site: int, vectors: np.ndarray) -> np.ndarray:
        """Return one site's log likelihood at each of (m, 2) vectors."""
        sites = self.compile_sites()
        sites = sites._replace(data=np.tile(sites.data[site], (len(vectors), 1)))
        if self.symmetry is not None:
            sites = sites._replace(symmetry=np.tile(sites.symmetry[site], (len(vectors), 1)))
        return evaluate_sites(sites, np.require(vectors, float, ["C", "W"]))

    def with_tilt(self, tilt: float) -> SiteLikelihood:
        """Return a copy with `tilt` added. Mixture components are reweighted at their means."""
        mixtures = self.mixtures
        if mixtures is not None:
            mixtures = mixtures.copy()
            squared_lengths = mixtures[..., X] ** 2 + mixtures[..., Y] ** 2
            mixtures[..., LOG_AMPLITUDE] -= tilt * np.log1p(squared_lengths)
        return replace(self, mixtures=mixtures, tilt=self.tilt + tilt)


def _is_mixture_table(table: np.ndarray, size: int) -> bool:
    if table.ndim != 3 or table.shape[::2] != (size, 6) or not table.size:
        return False
    xx, xy, yy = table[..., XX], table[..., XY], table[..., YY]
    valid = (table[..., LOG_AMPLITUDE] < np.inf) & (xx > 0) & (xx * yy > xy**2)
    return bool(np.isfinite(table[..., X:]).all() and valid.all())


@cache
def _compile_site_function(function: Callable[..., float]) -> Any:
    signature = types.float64(_POINTER, _POINTER, types.float64, types.float64)
    # A user's function may have no file to cache by.
    is_in_package = Path(function.__code__.co_filename).is_relative_to(Path(__file__).parents[2])
    decorator = cfunc(signature, cache=is_in_package, error_model="numpy", fastmath=_FASTMATH_FLAGS)
    return decorator(function)


class Field(NamedTuple):
    """The prior: its mean, and its precision as rows of flattened 2 x 2 blocks.

    Row i has ``blocks[starts[i]:starts[i + 1]]``, in the ascending `columns` of the same range.
    `diagonal_blocks` repeats the diagonal blocks.
    """

    mean: np.ndarray
    starts: np.ndarray
    columns: np.ndarray
    blocks: np.ndarray
    diagonal_blocks: np.ndarray


class FieldState(NamedTuple):
    """The chain's (n, 2) vectors, their departures from the mean, and their log likelihoods."""

    values: np.ndarray
    departures: np.ndarray
    log_likelihoods: np.ndarray


def build_field(prior: Vecchia) -> Field:
    """Return a prior in the form that kernels take."""
    precision = (prior.whitener.T @ prior.whitener).tobsr((2, 2))
    precision.sort_indices()
    starts, columns = precision.indptr.astype(np.uint32), precision.indices.astype(np.uint32)
    blocks = np.ascontiguousarray(precision.data).reshape(-1, 4)
    diagonal_blocks = blocks[columns == np.repeat(np.arange(len(prior.mean)), np.diff(starts))]
    mean = np.require(prior.mean, float, ["C", "W"])
    return Field(mean, starts, columns, blocks, diagonal_blocks)


@intrinsic
def _call_site_function(
    typing_context: Any, function: Any, data: Any, shared: Any, x: Any, y: Any
) -> Any:
    """Call a compiled site function by its address, with the addresses of its arrays."""

    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        real = ir.DoubleType()
        function_type = ir.FunctionType(real, [real.as_pointer(), real.as_pointer(), real, real])
        arrays = [builder.inttoptr(address, real.as_pointer()) for address in values[1:3]]
        pointer = builder.inttoptr(values[0], function_type.as_pointer())
        return builder.call(pointer, [*arrays, *values[3:]])

    signature = types.float64(types.int64, types.uintp, types.uintp, types.float64, types.float64)
    return signature, codegen


@jit_no_allocation
def evaluate_site(sites: Sites, site: int, x: float, y: float) -> float:
    """Return one site's log likelihood; minus infinity where it is NaN."""
    data, shared, symmetry = sites.data[site].ctypes.data, sites.shared.ctypes.data, sites.symmetry
    value = _call_site_function(sites.function, data, shared, x, y)
    if len(symmetry):
        x, y = x - symmetry[site, 0], y - symmetry[site, 1]
        value += _call_site_function(
            sites.function, data, shared, symmetry[site, 0] - x, symmetry[site, 1] - y
        )
        value = value / 2 + symmetry[site, 2] * x + symmetry[site, 3] * y
    if sites.tilt:
        value -= sites.tilt * np.log(1 + x * x + y * y)
    sites.counts[0] += 1
    sites.counts[1] += value != value
    return value if value == value else -np.inf


@jit
def evaluate_sites(sites: Sites, values: np.ndarray) -> np.ndarray:
    """Return every site's log likelihood."""
    log_likelihoods = np.empty(len(values))
    for site in range(len(values)):
        log_likelihoods[site] = evaluate_site(sites, site, values[site, 0], values[site, 1])
    return log_likelihoods


@jit_no_allocation
def evaluate_component(mixture: np.ndarray, k: int, x: float, y: float) -> float:
    """Return the log of one component of a (K, 6) mixture."""
    dx, dy = x - mixture[k, X], y - mixture[k, Y]
    quadratic_form = (
        mixture[k, XX] * dx * dx + 2 * mixture[k, XY] * dx * dy + mixture[k, YY] * dy * dy
    )
    return mixture[k, LOG_AMPLITUDE] - 0.5 * quadratic_form


@jit_no_allocation
def evaluate_mixture(mixture: np.ndarray, x: float, y: float, weights: np.ndarray) -> float:
    """Return the log of a mixture, and fill `weights` with the label probabilities at (x, y)."""
    maximum = -np.inf
    for k in range(len(mixture)):
        weights[k] = evaluate_component(mixture, k, x, y)
        maximum = max(maximum, weights[k])
    total = 0.0
    for k in range(len(mixture)):
        weights[k] = np.exp(weights[k] - maximum) if weights[k] - maximum > MIN_LOG_WEIGHT else 0.0
        total += weights[k]
    for k in range(len(mixture)):
        weights[k] /= total
    return maximum + np.log(total)


@jit_no_allocation
def select_index(weights: np.ndarray, threshold: float) -> int:
    """Return the index at which the cumulative sum of `weights` exceeds `threshold`."""
    for k in range(len(weights) - 1):
        threshold -= weights[k]
        if threshold < 0:
            return k
    return len(weights) - 1


@jit_no_allocation
def draw_normal(xx: float, xy: float, yy: float, rng: np.random.Generator) -> tuple[float, float]:
    """Draw a centred normal vector with the given precision."""
    y = rng.standard_normal() / np.sqrt(yy - xy * xy / xx)
    return rng.standard_normal() / np.sqrt(xx) - xy / xx * y, y


@jit_no_allocation
def compute_prior_gradient(field: Field, departures: np.ndarray, site: int) -> tuple[float, float]:
    """Return the gradient of the prior's log density at one site."""
    gradient_x = gradient_y = 0.0
    for entry in range(field.starts[site], field.starts[site + 1]):
        x, y = departures[field.columns[entry], 0], departures[field.columns[entry], 1]
        gradient_x -= field.blocks[entry, 0] * x + field.blocks[entry, 1] * y
        gradient_y -= field.blocks[entry, 2] * x + field.blocks[entry, 3] * y
    return gradient_x, gradient_y


@jit_no_allocation
def set_site(
    field: Field, state: FieldState, site: int, x: float, y: float, log_likelihood: float
) -> None:
    """Set one site's vector and log likelihood."""
    state.values[site, 0], state.departures[site, 0] = x, x - field.mean[site, 0]
    state.values[site, 1], state.departures[site, 1] = y, y - field.mean[site, 1]
    state.log_likelihoods[site] = log_likelihood


def smooth_mixtures(mixtures: np.ndarray, variance: Any) -> np.ndarray:
    """Convolve mixtures with isotropic noise, which only adds its variance to each component's."""
    xx, xy, yy = mixtures[..., XX], mixtures[..., XY], mixtures[..., YY]
    determinant = xx * yy - xy**2
    growth = 1 + variance * (xx + yy) + variance**2 * determinant
    result = mixtures.copy()
    result[..., LOG_AMPLITUDE] -= np.log(growth) / 2
    result[..., XX] = (xx + variance * determinant) / growth
    result[..., XY] = xy / growth
    result[..., YY] = (yy + variance * determinant) / growth
    return result


def _evaluate_site_mixture(data: Any, shared: Any, x: float, y: float) -> float:
    mixture, maximum, total = carray(data, (int(shared[0]), 6)), -np.inf, 0.0
    for k in range(len(mixture)):
        maximum = max(maximum, evaluate_component(mixture, k, x, y))
    for k in range(len(mixture)):
        total += np.exp(max(evaluate_component(mixture, k, x, y) - maximum, MIN_LOG_WEIGHT))
    return maximum + np.log(total)
