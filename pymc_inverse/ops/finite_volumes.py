"""The finite-volume discretization of -div(a grad u) on a rectangular grid.

A node's control volume extends halfway to its neighbors. The flow between two neighbors is
their difference times a conductance: the harmonic mean of their coefficients, times the area of
the face between them, over their distance.
"""

import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import pytensor.tensor as pt
from numpy.typing import NDArray
from pytensor.graph import Constant
from pytensor.tensor import TensorVariable
from scipy import sparse

from pymc_inverse.ops.matrix import matvec
from pymc_inverse.ops.operands import Grid, as_axes, as_field, as_finite, flatten_core, reshape_core
from pymc_inverse.ops.solve import SparsityPattern
from pymc_inverse.runtime.validation import check_allocation

# For each side: its normal axis, and its index along that axis.
SIDES = {"left": (0, 0), "right": (0, -1), "bottom": (1, 0), "top": (1, -1)}


class FiniteVolumes:
    """A 1-D or 2-D grid with its boundary conditions. Vectors list the nodes in C order.

    Attributes
    ----------
    volumes : ndarray
        The size of each node's control volume.
    sides : dict
        The values on each side where the solution is fixed.
    free_nodes : ndarray
        The nodes whose value is not fixed.
    """

    def __init__(self, grid: Grid, boundary: Any) -> None:
        self.axes = as_axes(grid)
        if len(self.axes) > 2:
            raise ValueError(f"`grid` must have one or two axes, but has {len(self.axes)}.")
        self.shape = tuple(len(axis) for axis in self.axes)
        check_allocation(f"A solver on a `grid` of shape {self.shape}", 100 * math.prod(self.shape))
        self.nodes = np.arange(math.prod(self.shape)).reshape(self.shape)
        self.widths = [np.convolve(np.diff(axis), [0.5, 0.5]) for axis in self.axes]
        self.volumes = _flatten_outer(self.widths)
        self.sides = self._read_boundary(boundary)
        self.fixed_side_counts = np.zeros(self.nodes.size)
        for side in self.sides:
            self.fixed_side_counts[self._get_side_nodes(side)] += 1
        self.free_nodes = np.flatnonzero(self.fixed_side_counts == 0)
        if self.free_nodes.size == 0:
            raise ValueError(f"The boundary fixes every node of a grid of shape {self.shape}.")

    def _get_side_nodes(self, side: str) -> NDArray:
        axis, end = SIDES[side]
        return np.asarray(self.nodes.take(end, axis))

    def _read_boundary(self, boundary: Any) -> dict[str, TensorVariable]:
        names = list(SIDES)[: 2 * len(self.shape)]
        if not isinstance(boundary, Mapping):
            boundary = as_finite(boundary, "`boundary`")
            if boundary.ndim > 0:
                raise ValueError(
                    f"`boundary` must be a scalar, or a dict with keys among {names}, but is an "
                    f"array of shape {boundary.type.shape}."
                )
            boundary = dict.fromkeys(names, boundary)
        if unknown := [side for side in boundary if side not in names]:
            raise ValueError(f"`boundary` names the side {unknown[0]!r}, but the grid has {names}.")
        return {side: as_finite(value, f"`boundary[{side!r}]`") for side, value in boundary.items()}

    def flatten_field(self, field: Any, name: str) -> TensorVariable:
        """Convert a scalar or a field to a vector over the nodes."""
        return flatten_core(as_field(as_finite(field, name), self.shape, name), self.shape)

    def build_resistivity(self, coefficient: Any) -> TensorVariable:
        """Return the coefficient's reciprocal, with NaN where it is not positive and finite."""
        reciprocal = 1 / as_field(coefficient, self.shape, "`coefficient`")
        return reciprocal + pt.switch((reciprocal > 0) & (reciprocal < np.inf), 0.0, np.nan)

    @functools.cached_property
    def faces(self) -> tuple[NDArray, NDArray, NDArray]:
        """For each face: the nodes before and after it, and its area over their distance."""
        before, after, ratios = [], [], []
        for axis, coordinates in enumerate(self.axes):
            before.append(np.delete(self.nodes, -1, axis).ravel())
            after.append(np.delete(self.nodes, 0, axis).ravel())
            lengths = [*self.widths[:axis], 1 / np.diff(coordinates), *self.widths[axis + 1 :]]
            ratios.append(_flatten_outer(lengths))
        return np.concatenate(before), np.concatenate(after), np.concatenate(ratios)

    @functools.cached_property
    def differences(self) -> sparse.csr_array:
        """The matrix from values at the nodes to their differences across the faces."""
        identity = sparse.eye_array(self.nodes.size, format="csr")
        return identity[self.faces[1]] - identity[self.faces[0]]

    def build_conductances(self, coefficient: Any) -> TensorVariable:
        """Return the conductance of each face."""
        resistivity = flatten_core(self.build_resistivity(coefficient), self.shape)
        means = sparse.diags_array(0.5 / self.faces[2]) @ abs(self.differences)
        return 1 / matvec(means, resistivity)

    def build_stiffness(self) -> tuple[SparsityPattern, sparse.csr_array]:
        """Return the pattern of the free nodes' matrix, and the map from conductances to values."""
        incidence = self.differences[:, self.free_nodes].T.tocsr()
        rows, columns = sparse.tril(abs(incidence) @ abs(incidence).T).tocoo().coords
        pattern = SparsityPattern(rows, columns, len(self.free_nodes), positive_definite=True)
        return pattern, incidence[rows] * incidence[columns]

    @functools.cached_property
    def fixed_values(self) -> TensorVariable | None:
        """A vector with the boundary values and zero at free nodes, or None if it is all zero."""
        identity = sparse.eye_array(self.nodes.size, format="csc")
        terms = []
        for side, value in self.sides.items():
            nodes = self._get_side_nodes(side)
            field = as_field(value, nodes.shape, f"`boundary[{side!r}]`")
            if not _is_zero(value):
                # A corner takes the mean of the values on its two sides.
                placement = identity[:, nodes.ravel()] / self.fixed_side_counts[nodes.ravel()]
                terms.append(matvec(placement, flatten_core(field, nodes.shape)))
        return functools.reduce(pt.add, terms) if terms else None

    def build_load(self, source: Any, conductances: TensorVariable) -> TensorVariable:
        """Return what flows into each free node from the source and from the fixed nodes."""
        volumes = sparse.diags_array(self.volumes, format="csr")[self.free_nodes]
        load = matvec(volumes, self.flatten_field(source, "`source`"))
        if self.fixed_values is None:
            return load
        flows = conductances * matvec(self.differences, self.fixed_values)
        return load - matvec(self.differences[:, self.free_nodes].T, flows)

    def expand_field(self, free_values: TensorVariable, time_axes: int = 0) -> TensorVariable:
        """Return the full solution on the grid, from its values at the free nodes."""
        identity = sparse.eye_array(self.nodes.size, format="csc")
        values = matvec(identity[:, self.free_nodes], free_values)
        if self.fixed_values is not None:
            values += pt.expand_dims(self.fixed_values, tuple(range(-1 - time_axes, -1)))
        return reshape_core(values, 1, self.shape)


def _is_zero(value: TensorVariable) -> bool:
    """Return whether a value is the constant scalar zero."""
    return isinstance(value, Constant) and value.ndim == 0 and value.data == 0


def _flatten_outer(vectors: list[NDArray]) -> NDArray:
    return functools.reduce(np.multiply.outer, vectors).ravel()
