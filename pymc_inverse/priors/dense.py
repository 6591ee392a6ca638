"""Factors stored as a matrix: Cholesky and Karhunen-Loève. They take any kernel and any points."""

import numpy as np
import pytensor.tensor as pt
import scipy.linalg

from pymc_inverse.priors.covariance import (
    Kernel,
    build_covariance,
    compute_covariance_column,
    evaluate_constant,
    has_fixed_parameters,
    has_matrix,
)
from pymc_inverse.priors.factor import (
    LATENT_WORK,
    MAX_MATRIX_SIZE,
    TOLERANCE,
    Factor,
    estimate_product_work,
    find_significant_modes,
)
from pymc_inverse.priors.points import Points

#: The maximum number of points for which the full covariance matrix is formed.
MAX_POINTS = 8192
#: The maximum number of points on which a rank is estimated, or a full-rank factor rotated.
_SUBSET_SIZE = 1024


def build_cholesky_factor(cov: Kernel, points: Points, batch: int, budget: float) -> Factor | None:
    """Factor the full matrix: once if it is fixed, otherwise in every evaluation."""
    n = points.size
    if n > MAX_POINTS:
        return None
    fixed = has_fixed_parameters(cov, points.coordinates)
    work = estimate_product_work(n, n, batch) + (0 if fixed else 30.0 * n**2 + 0.05 * n**3)
    if work + LATENT_WORK * n >= budget:
        return None
    matrix = build_covariance(cov, points.coordinates)
    if fixed:
        correlation, sd = _split_covariance(evaluate_constant(matrix))
        correlation.flat[:: n + 1] += TOLERANCE
        try:
            root = sd[:, None] * np.linalg.cholesky(correlation)
        except np.linalg.LinAlgError:
            raise _make_indefinite_error() from None
    else:
        # The floor lets a point have no variance, as the origin of a linear kernel has.
        root = pt.linalg.cholesky(matrix + pt.diag(TOLERANCE * pt.diagonal(matrix) + 1e-100))
    return Factor("cholesky", n, work, lambda white: white @ root.T)


def build_karhunen_loeve_factor(
    cov: Kernel, points: Points, batch: int, budget: float
) -> Factor | None:
    """Expand a fixed kernel in its leading eigenvectors, forming no n-by-n matrix for large n.

    References
    ----------
    Harbrecht, Peters and Schneider (2012). On the low-rank approximation by the pivoted Cholesky
    decomposition. Appl. Numer. Math. 62, 428-440.
    """
    n, coordinates = points.size, points.coordinates
    cost_per_mode = estimate_product_work(n, 1, batch) + LATENT_WORK
    max_rank = int(min(n, MAX_MATRIX_SIZE / n, budget / cost_per_mode))
    if max_rank == 0 or not has_fixed_parameters(cov, coordinates):
        return None
    low_rank = False
    if n > _SUBSET_SIZE and not has_matrix(cov):
        # The rank on a subset is a lower bound, so an excessive rank is detected early.
        subset = np.random.default_rng(0).choice(n, min(_SUBSET_SIZE, 4 * max_rank), replace=False)
        rank = _pivot_full_matrix(cov, coordinates[subset])[0].shape[1]
        if rank > max_rank:
            return None
        low_rank = rank <= len(subset) // 2
    if low_rank:
        result = _pivot_by_columns(cov, coordinates, max_rank)
    else:
        result = _pivot_full_matrix(cov, coordinates) if n <= MAX_POINTS else None
    if result is None:
        return None
    root, sd = result
    # Rotating a large factor of nearly full rank would take long and save nothing.
    method = "kl" if root.shape[1] <= max(_SUBSET_SIZE, n // 2) else "cholesky"
    if method == "kl":
        root = root @ np.linalg.eigh(root.T @ root)[1][:, ::-1]
    fractions = np.abs(root).max(axis=0) ** 2
    indices = find_significant_modes(fractions)
    modes = np.ascontiguousarray(root[:, indices].T * sd)
    work = estimate_product_work(n, len(indices), batch)
    return Factor(method, len(indices), work, lambda white: white @ modes, fractions[indices])


def _pivot_full_matrix(cov: Kernel, coordinates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the pivoted Cholesky factor of the correlation matrix, and the sds."""
    correlation, sd = _split_covariance(evaluate_constant(build_covariance(cov, coordinates)))
    packed, pivots, rank, _ = scipy.linalg.lapack.dpstrf(correlation, tol=TOLERANCE, lower=True)
    root = np.zeros((len(sd), max(rank, 1)))
    root[pivots - 1, :rank] = np.tril(packed[:, :rank])
    remaining = pivots[rank:] - 1
    residual = correlation[np.ix_(remaining, remaining)] - root[remaining] @ root[remaining].T
    if np.abs(residual).max(initial=0) > 10 * TOLERANCE:
        raise _make_indefinite_error()
    return root, sd


def _pivot_by_columns(
    cov: Kernel, coordinates: np.ndarray, max_rank: int
) -> tuple[np.ndarray, np.ndarray] | None:
    """Compute `_pivot_full_matrix` one column at a time; return None beyond `max_rank`."""
    sd = _compute_sds(evaluate_constant(cov(coordinates, diag=True)))
    divisor = np.where(sd > 0, sd, 1.0)
    residual = (sd / divisor) ** 2
    modes = np.zeros((max_rank, len(sd)))
    rank = 0
    while residual[pivot := int(residual.argmax())] > TOLERANCE:
        if rank == max_rank:
            return None
        column = compute_covariance_column(cov, coordinates, pivot) / (divisor * divisor[pivot])
        modes[rank] = (column - modes[:rank, pivot] @ modes[:rank]) / np.sqrt(residual[pivot])
        residual -= modes[rank] ** 2
        rank += 1
        if not residual.min() > -10 * TOLERANCE:
            raise _make_indefinite_error()
    return modes[: max(rank, 1)].T, sd


def _split_covariance(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    if not np.isfinite(matrix).all():
        raise ValueError("the kernel gives NaN or infinity at these points.")
    sd = _compute_sds(np.diagonal(matrix))
    divisor = np.where(sd > 0, sd, 1.0)
    correlation = matrix / divisor / divisor[:, None]
    # PyMC's expanded distances, and single precision, leave rounding in the symmetry.
    if np.abs(correlation - correlation.T).max() > 1e-3:
        raise ValueError("the kernel is not symmetric at these points, so it is not a covariance.")
    return correlation, sd


def _compute_sds(variances: np.ndarray) -> np.ndarray:
    if not np.all(variances >= 0):
        raise _make_indefinite_error()
    return np.sqrt(variances)


def _make_indefinite_error() -> ValueError:
    return ValueError("the kernel is not positive semi-definite at these points, as it must be.")
