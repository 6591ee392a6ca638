"""A Gaussian Markov field of plane vectors, as a product of conditionals (Vecchia 1988).

Each site is regressed on a few earlier ones, its parents. The whitened error of that regression is
the site's *innovation*. Innovations are independent and standard normal.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import spsolve_triangular

# From an (n, m) table of sites to the (n, 2 m, 2 m) covariances of each row's vectors.
type Covariance = Callable[[np.ndarray], np.ndarray]

_CHUNK_SIZE = 512
_N_LINKS = 4


def nearest_parents(points: np.ndarray, count: int, reach: int) -> np.ndarray:
    """Return each site's `count` nearest among the `reach` preceding sites, padded with -1."""
    if np.ndim(points) != 2 or not np.isfinite(points).all() or min(count, reach) < 1:
        raise ValueError(
            "`points` must be a finite (n, d) array, and `count` and `reach` at least 1."
        )
    parents, reach = np.full((len(points), count), -1), min(reach, len(points))
    for start in range(0, len(points), _CHUNK_SIZE):
        sites = np.arange(start, min(start + _CHUNK_SIZE, len(points)))
        earlier = sites[:, None] - np.arange(1, max(reach, count) + 1)
        distance = ((points[np.maximum(earlier, 0)] - points[sites, None]) ** 2).sum(axis=-1)
        # Rounding breaks a grid's ties by the order of the sites, however it was projected.
        distance = np.where(earlier < 0, np.inf, distance).astype(np.float32)
        nearest = np.argsort(distance, axis=1, kind="stable")[:, :count]
        parents[sites] = np.maximum(np.take_along_axis(earlier, nearest, axis=1), -1)
    return parents


def _compute_regressions(covariances: np.ndarray, is_present: np.ndarray) -> np.ndarray:
    """Return the (n, 2, 2 m) maps from each neighborhood's vectors to its site's innovation."""
    mask = np.repeat(is_present, 2, axis=1)
    identity = np.eye(mask.shape[1])
    padded = np.where(mask[:, :, None] & mask[:, None, :], covariances, identity)
    try:
        np.linalg.cholesky(np.asarray_chkfinite(padded))
    except ValueError as error:
        raise np.linalg.LinAlgError(
            "The covariance of a site and its parents is not finite and positive definite. If it "
            "is very smooth, or sites coincide, give it a larger nugget."
        ) from error
    rows = np.linalg.solve(padded, identity[:, -2:]).mT
    # The symmetric root is rotation-equivariant, so the innovations do not depend on the axes.
    values, vectors = np.linalg.eigh(rows[:, :, -2:])
    return (vectors / np.sqrt(values)[:, None, :]) @ vectors.mT @ rows


@dataclass(frozen=True)
class Vecchia:
    """The distribution of an (n, 2) field.

    Attributes
    ----------
    mean : ndarray, shape (n, 2)
    whitener : sparse matrix of 2 x 2 blocks
        Lower triangular; takes the flattened departure from the mean to the innovations.
    links : ndarray, shape (n, 4)
        Each site's nearest parents, or -1.
    increments : ndarray, shape (n, 4)
        The variance of one component's change along each link.
    variances : ndarray, shape (n,)
        The variance of one component.
    """

    mean: np.ndarray
    whitener: sparse.bsr_array
    links: np.ndarray
    increments: np.ndarray
    variances: np.ndarray

    @classmethod
    def build(cls, mean: np.ndarray, parents: np.ndarray, covariance: Covariance) -> Vecchia:
        """Regress each site on its parents, in O(n) time and memory."""
        mean, parents, size = np.asarray(mean, float), np.asarray(parents), len(mean)
        if not size or mean.shape != (size, 2) or not np.isfinite(mean).all():
            raise ValueError(f"`mean` must be finite and of shape (n, 2); it has {mean.shape}.")
        if parents.shape[:-1] != (size,) or (parents >= np.arange(size)[:, None]).any():
            raise ValueError(
                f"`parents` must have a row for each of the {size} sites, which lists only earlier "
                "sites and is padded with -1. `nearest_parents` makes one."
            )
        parents = np.pad(
            parents, ((0, 0), (0, max(_N_LINKS - parents.shape[1], 0))), constant_values=-1
        )
        sites = np.column_stack([parents, np.arange(size)])
        is_present, width = sites >= 0, sites.shape[1]
        blocks = np.empty((size, width, 2, 2))
        increments, variances = np.empty((size, _N_LINKS)), np.empty(size)
        for start in range(0, size, _CHUNK_SIZE):
            chunk = slice(start, start + _CHUNK_SIZE)
            joint = covariance(np.where(is_present[chunk], sites[chunk], sites[chunk, -1:]))
            if joint.shape != (expected := (len(sites[chunk]), 2 * width, 2 * width)):
                raise ValueError(f"`covariance` must return shape {expected}, not {joint.shape}.")
            rows = _compute_regressions(joint, is_present[chunk])
            blocks[chunk] = rows.reshape(-1, 2, width, 2).swapaxes(1, 2)
            scalar = (joint[:, ::2, ::2] + joint[:, 1::2, 1::2]) / 2
            diagonal = np.einsum("nii->ni", scalar)
            variances[chunk] = diagonal[:, -1]
            increments[chunk] = (diagonal + diagonal[:, -1:] - 2 * scalar[:, -1])[:, :_N_LINKS]
        starts = np.append(0, np.cumsum(is_present.sum(axis=1)))
        whitener = sparse.bsr_array(
            (blocks[is_present], sites[is_present], starts), shape=(2 * size, 2 * size)
        )
        whitener.sort_indices()
        return cls(mean, whitener, parents[:, :_N_LINKS], increments, variances)

    @property
    def _diagonal_blocks(self) -> np.ndarray:
        return self.whitener.data[self.whitener.indptr[1:] - 1]

    @property
    def log_determinant(self) -> float:
        """The log determinant of `whitener`."""
        return float(np.log(np.linalg.det(self._diagonal_blocks)).sum())

    def add_conditional_variances(self, variances: np.ndarray) -> Vecchia:
        """Return the field in which each site's variance given its parents has grown by these."""
        scales = np.sqrt(1 + variances * np.linalg.det(self._diagonal_blocks))
        whitener = self.whitener.copy()
        whitener.data /= np.repeat(scales, np.diff(whitener.indptr))[:, None, None]
        return replace(self, whitener=whitener, increments=self.increments + variances[:, None])

    def draw(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Return (count, n, 2) independent fields."""
        size = len(self.mean)
        white = rng.standard_normal((size, 2, count))
        # Dividing by the diagonal blocks makes the matrix triangular entry by entry.
        scale = sparse.bsr_array(
            (np.linalg.inv(self._diagonal_blocks), np.arange(size), np.arange(size + 1))
        )
        unit = sparse.tril(scale @ self.whitener, format="csr")
        fields = spsolve_triangular(unit, scale @ white.reshape(-1, count), unit_diagonal=True)
        return self.mean + fields.T.reshape(count, size, 2)
