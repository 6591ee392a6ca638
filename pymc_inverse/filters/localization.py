"""Localization of an ensemble filter: each observation's weight for each state value."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from scipy.spatial import KDTree

from pymc_inverse.filters.state_space import StateSpace
from pymc_inverse.filters.update_data import Inputs
from pymc_inverse.model.transforms import get_name
from pymc_inverse.ops.operands import as_fixed
from pymc_inverse.runtime.validation import as_float_array, check_positive


def taper(
    points: ArrayLike, sites: ArrayLike, radius: float, *, period: ArrayLike | None = None
) -> sparse.csr_array:
    """Return the weights of Gaspari and Cohn (1999), as a `localisation` for `Filter`.

    Parameters
    ----------
    points, sites : array_like, shape (n,) or (n, axes)
        The locations of the state's values and of the observations, in their flattened order.
    radius : float
        The distance at which the weight has fallen from one to zero.
    period : array_like, optional
        The length of each axis, if the domain is periodic.

    Examples
    --------
    >>> taper([0, 1, 3], [0], radius=2).toarray().round(2).tolist()
    [[1.0], [0.21], [0.0]]
    """
    check_positive("radius", radius, required=True)
    locations = [as_fixed(points, "`points`"), as_fixed(sites, "`sites`")]
    locations = [x[:, None] if x.ndim == 1 else x for x in locations]
    if any(x.ndim != 2 for x in locations) or locations[0].shape[1] != locations[1].shape[1]:
        raise ValueError(
            "`points` and `sites` must have one row for each location, and the same axes, but have "
            f"shapes {np.shape(points)} and {np.shape(sites)}."
        )
    if period is not None:
        period = as_fixed(period, "`period`")
        if period.shape not in [(), (1,), locations[0].shape[1:]] or period.min() <= 0:
            raise ValueError(f"`period` must be a positive length for each axis, not {period}.")
        locations = [x % period % period for x in locations]  # one modulo maps -1e-20 to period
    first, second = (KDTree(x, boxsize=period) for x in locations)
    pairs = first.sparse_distance_matrix(second, radius, output_type="ndarray")
    r = 2 * pairs["v"] / radius
    near = 1 - r**2 * (5 / 3 - r * (5 / 8 + r * (1 / 2 - r / 4)))
    far = (2 - r) ** 4 * (r**2 + 2 * r - 1 / 2) / (12 * np.maximum(r, 1))
    entries = np.where(r < 1, near, far), (pairs["i"], pairs["j"])
    return sparse.csr_array(entries, shape=(first.n, second.n))


class Localization:
    """Reads the user's tapers: a matrix, a dict of them by variable, or a function of the data."""

    def __init__(self, space: StateSpace, specification: Any) -> None:
        self.space, self.specification = space, specification
        if space.dynamics is None:
            raise ValueError(
                "localisation needs a transition that names the localized variables. For a fixed "
                "unknown u, pass transition=lambda state: {'u': state['u']}."
            )

    def get_weights(self, inputs: Inputs, n_observed: int) -> tuple[np.ndarray, sparse.csr_array]:
        """Return the localized indices of the state, and their weights for an update."""
        specification, slices = self.specification, self.space.layout.slices
        if callable(specification):
            indices = self.space.data.input_indices
            specification = specification({name: inputs[k] for name, k in indices.items()})
        if not isinstance(specification, Mapping):
            assert self.space.dynamics is not None
            specification = dict.fromkeys(self.space.dynamics.next_values, specification)
        tapers = {get_name(key): _read_taper(get_name(key), x) for key, x in specification.items()}
        if not tapers:
            raise ValueError(f"localisation names none of the state's {list(slices)}.")
        for name, matrix in tapers.items():
            if name not in slices:
                raise ValueError(f"localisation has {name!r}, but the state has {list(slices)}.")
            shape = (slices[name].stop - slices[name].start, n_observed)
            if matrix.shape != shape or not np.all((matrix.data >= 0) & (matrix.data < np.inf)):
                raise ValueError(
                    f"The localisation of {name!r} must be finite, nonnegative weights, of shape "
                    f"{shape} (its values by the observations); it has shape {matrix.shape}."
                )
        state_indices = np.r_[tuple(slices[name] for name in tapers)]
        return state_indices, sparse.vstack(list(tapers.values()), format="csr")


def _read_taper(name: str, weights: ArrayLike | sparse.sparray) -> sparse.csr_array:
    label = f"The localisation of {name!r}"
    if not sparse.issparse(weights):
        return sparse.csr_array(as_float_array(label, weights))
    matrix = sparse.csr_array(weights)
    entries = as_float_array(label, matrix.data), matrix.indices, matrix.indptr
    return sparse.csr_array(entries, shape=matrix.shape)
