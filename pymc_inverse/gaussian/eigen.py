"""The leading eigenpairs of a symmetric operator, from matrix-vector products."""

from collections.abc import Callable

import numpy as np
from scipy import linalg

type Operator = Callable[[np.ndarray], np.ndarray]

_MAX_DENSE_SIZE = 48


def find_leading_eigenpairs(
    multiply: Operator, size: int, rng: np.random.Generator, tolerance: float, max_rank: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return eigenvalues and eigenvectors (as rows) by an adaptive randomized range finder.

    The basis grows until the residual has a Frobenius norm of about `tolerance`, or until it has
    `max_rank` vectors. `multiply` maps a stack of unit row vectors to their products.

    References
    ----------
    Halko, Martinsson and Tropp (2011), "Finding structure with randomness", SIAM Review 53.
    """
    basis = np.empty((0, size))
    noise_floor = 0.0
    while len(basis) < max_rank:
        if max_rank >= size and (size <= _MAX_DENSE_SIZE or not tolerance or len(basis) > size / 2):
            basis = np.eye(size)
            break
        probes = rng.standard_normal((min(max(12, len(basis) // 2), max_rank - len(basis)), size))
        products = multiply(probes / np.sqrt(size))
        # Finite-difference products are noisy, so the residual never falls below this floor.
        noise_floor = noise_floor or 1e-7 * _estimate_frobenius_norm(products)
        products -= (products @ basis.T) @ basis
        if _estimate_frobenius_norm(products) <= max(tolerance, noise_floor):
            break
        for _ in range(2):  # reorthogonalize, against rounding errors
            products = linalg.qr((products - (products @ basis.T) @ basis).T, mode="economic")[0].T
        basis = np.vstack([basis, products])
    if not len(basis):
        return np.empty(0), basis
    projected = multiply(basis) @ basis.T
    values, vectors = linalg.eigh((projected + projected.T) / 2, driver="evd")
    return values, vectors.T @ basis


def _estimate_frobenius_norm(products: np.ndarray) -> float:
    return float(np.sqrt((products**2).sum() * products.shape[1] / len(products)))
