"""A square root S of a covariance, as a function on tensors, and ways to combine them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import prod

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

#: The covariance error allowed for one approximation, relative to the variance.
TOLERANCE = 1e-8
#: The maximum entries in a stored matrix (1 GiB), and in a latent or padded field (256 MiB).
MAX_MATRIX_SIZE = 2**27
MAX_VECTOR_SIZE = 2**25
#: A sampler's time for drawing, preconditioning and storing one latent, in nanoseconds.
LATENT_WORK = 40.0

LinearMap = Callable[[TensorVariable], TensorVariable]


@dataclass(frozen=True)
class Factor:
    """A linear map from standard normal latents to a flattened, centered field.

    Attributes
    ----------
    method : str
        The name of the representation.
    size : int
        The number of latents.
    work : float
        The rough time to apply it, in nanoseconds. Only ratios matter.
    apply : callable
        Acts on the last axis of a vector or of a matrix of static shape.
    variance_fractions : ndarray, optional
        For each latent, the largest fraction of any point's variance that it contributes.
    """

    method: str
    size: int
    work: float
    apply: LinearMap
    variance_fractions: np.ndarray | None = None

    @property
    def cost(self) -> float:
        """The work, plus a sampler's time for the latents."""
        return self.work + LATENT_WORK * self.size

    def compose(self, outer_map: LinearMap) -> Factor:
        """Return this factor followed by `outer_map`, which scales or selects points."""
        return replace(self, apply=lambda white: outer_map(self.apply(white)))


def find_significant_modes(fractions: np.ndarray) -> np.ndarray:
    """Index the modes that remain when the smallest, summing to the tolerance, are dropped."""
    order = np.argsort(fractions)
    dropped = np.searchsorted(np.cumsum(fractions[order]), TOLERANCE)
    return np.sort(order[min(dropped, len(order) - 1) :])


def drop_negligible_modes(factor: Factor) -> Factor:
    """Fix at zero the latents that together stay below the tolerance."""
    fractions = factor.variance_fractions
    if fractions is None or len(indices := find_significant_modes(fractions)) > 0.95 * factor.size:
        return factor

    def apply(white: TensorVariable) -> TensorVariable:
        zeros = pt.zeros((*white.type.shape[:-1], factor.size))
        return factor.apply(zeros[..., indices].set(white))

    return Factor(factor.method, len(indices), factor.work, apply, fractions[indices])


def sum_factors(terms: Sequence[Factor]) -> Factor:
    """Add independent fields, each with its own slice of the latent."""
    ends = np.cumsum([term.size for term in terms]).tolist()

    def apply(white: TensorVariable) -> TensorVariable:
        pairs = zip(terms, ends, strict=True)
        return pt.add(*(term.apply(white[..., end - term.size : end]) for term, end in pairs))

    method = " + ".join(term.method for term in terms)
    return Factor(method, ends[-1], sum(term.work + 200 for term in terms), apply)


def apply_kronecker(
    flat: TensorVariable, maps: Sequence[LinearMap], shape: Sequence[int], new_shape: Sequence[int]
) -> TensorVariable:
    """Apply the Kronecker product of `maps` to an array flattened from `shape`."""
    if len(maps) == 1:
        return maps[0](flat)
    batch = flat.type.shape[:-1]
    size = prod(shape)
    for apply, old, new in reversed(list(zip(maps, shape, new_shape, strict=True))):
        other_size = size // old
        rows = apply(flat.reshape((prod(batch) * other_size, old)))
        # Moving the finished axis to the front brings the next one to the back.
        flat = rows.reshape((*batch, other_size, new)).mT
        size = other_size * new
    return flat.reshape((*batch, size))


def estimate_product_work(rows: int, columns: int, batch: int) -> float:
    """Estimate the work of a dense product; with many vectors it is not bound by memory."""
    return rows * columns * max(0.25, 0.06 * batch)


def estimate_fft_work(size: int, batch: int) -> float:
    """Estimate the work of scaling, transforming and cropping `batch` arrays."""
    return 2000 + batch * size * (3 + 0.5 * np.log2(size))
