"""Steady diffusion, or Darcy flow."""

from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable
from scipy import sparse

from pymc_inverse.ops.finite_volumes import FiniteVolumes
from pymc_inverse.ops.matrix import matvec
from pymc_inverse.ops.operands import Grid
from pymc_inverse.ops.solve import Solve


def darcy(
    coefficient: Any, grid: Grid, *, source: Any = 0.0, boundary: Any = 0.0
) -> TensorVariable:
    """Solve -div(a grad u) = f on a 1-D or 2-D grid, by second-order finite volumes.

    Any of the coefficient, the source and the boundary values may depend on unknowns. Their
    leading batch dimensions broadcast.

    Parameters
    ----------
    coefficient : tensor_like, scalar or shape (..., nx) or (..., nx, ny)
        The coefficient a at the nodes. Unless it is positive and finite, the solution is NaN.
    grid : array or tuple of two arrays
        The coordinates ``x``, or ``(x, y)``, of the nodes, with those on the boundary. The spacing
        may vary.
    source : tensor_like, scalar or shaped like `coefficient`
        The source f at the nodes.
    boundary : scalar or dict
        The value of u on the whole boundary, or its values on some of the sides ``"left"`` and
        ``"right"`` (the ends of x), ``"bottom"`` and ``"top"`` (the ends of y). In 2-D each is a
        scalar or a vector along the side. Nothing flows through a side that is left out.

    Returns
    -------
    TensorVariable, shape (..., nx) or (..., nx, ny)
        The solution u at every node.

    Examples
    --------
    >>> darcy(1.0, np.linspace(0, 1, 5), source=32.0).eval()
    array([0., 3., 4., 3., 0.])
    """
    mesh = FiniteVolumes(grid, boundary)
    if not mesh.sides:
        raise ValueError(
            "`boundary` must fix the solution on at least one side. With no flow through any "
            "side, a steady solution does not exist or is not unique."
        )
    if len(mesh.shape) == 1:
        return _solve_1d(mesh, coefficient, source)
    conductances = mesh.build_conductances(coefficient)
    pattern, assembly = mesh.build_stiffness()
    values = matvec(assembly, conductances)
    return mesh.expand_field(Solve(pattern).solve(mesh.build_load(source, conductances), values))


def _solve_1d(mesh: FiniteVolumes, coefficient: Any, source: Any) -> TensorVariable:
    """Solve in 1-D, where the same equations reduce to cumulative sums."""
    # Entry i belongs to the face on the left of node i, so entry 0 has no resistance.
    means = sparse.diags_array(np.diff(mesh.axes[0]) / 2) @ abs(mesh.differences)
    shift = sparse.eye_array(len(mesh.volumes), k=-1, format="csr")
    resistances = matvec(shift[:, :-1] @ means, mesh.build_resistivity(coefficient))
    inflow = mesh.flatten_field(source, "`source`") * mesh.volumes
    cumulative_inflow = pt.cumsum(matvec(shift, inflow), axis=-1)
    ends = {side: value[..., None] for side, value in mesh.sides.items()}

    # The flow to the left through a face is the outflow at the left end less what the source
    # supplies in between, and u rises across the face by that flow times the resistance.
    if "left" not in ends:
        outflow = 0.0
    elif "right" not in ends:
        outflow = inflow.sum(axis=-1, keepdims=True)
    else:
        source_drop = pt.sum(cumulative_inflow * resistances, axis=-1, keepdims=True)
        total_resistance = resistances.sum(axis=-1, keepdims=True)
        outflow = (ends["right"] - ends["left"] + source_drop) / total_resistance
    increase = pt.cumsum((outflow - cumulative_inflow) * resistances, axis=-1)
    return increase + (ends["left"] if "left" in ends else ends["right"] - increase[..., -1:])
