"""The heat equation."""

from typing import Any

import numpy as np
import pytensor.tensor as pt
from numpy.typing import ArrayLike, NDArray
from pytensor.tensor import TensorVariable
from scipy import sparse

from pymc_inverse.ops.compiled.stepping import GAMMA, STAGE_WEIGHT
from pymc_inverse.ops.finite_volumes import FiniteVolumes
from pymc_inverse.ops.matrix import matvec
from pymc_inverse.ops.observation import interpolation_matrix
from pymc_inverse.ops.operands import Grid, as_fixed, reshape_core
from pymc_inverse.ops.solve import Solve
from pymc_inverse.runtime.validation import check_allocation, check_count

# Output times within this many steps of t = 0 are recomputed with shorter steps.
_MIN_STEP_COUNT = 5


def heat(
    initial: Any,
    grid: Grid,
    times: ArrayLike,
    *,
    coefficient: Any = 1.0,
    source: Any = 0.0,
    boundary: Any = 0.0,
    steps: int = 20,
) -> TensorVariable:
    """Solve du/dt = div(a grad u) + f on a 1-D or 2-D grid, from t = 0.

    Space is discretized as in `darcy`. The time steps are implicit, second order and L-stable, so
    their length is limited by accuracy alone. Any of the initial state, the coefficient, the source
    and the boundary values may depend on unknowns.

    Parameters
    ----------
    initial : tensor_like, scalar or shape (..., nx) or (..., nx, ny)
        The state at t = 0. On a side with a fixed value, that value replaces it.
    grid : array or tuple of two arrays
        The coordinates of the nodes, as in `darcy`.
    times : float or array_like, shape (m,)
        When to report the state. Between time steps it is interpolated linearly.
    coefficient, source, boundary
        As in `darcy`, and constant in time. ``boundary={}`` insulates every side.
    steps : int
        The number of equal time steps up to the last of `times`, which share one factorization.
        Times within the first five steps and the first quarter are solved for again in this way.

    Returns
    -------
    TensorVariable, shape (..., m, nx) or (..., m, nx, ny)
        Without the dimension m if `times` is a scalar.

    Examples
    --------
    >>> x = np.linspace(0, 1, 41)
    >>> heat(np.sin(np.pi * x), x, times=[0.0, 0.1])[:, 20].eval().round(2)
    array([1.  , 0.37])
    """
    times = as_fixed(times, "`times`")
    if times.ndim > 1 or times.size == 0 or times.min() < 0 or times.max() == 0:
        raise ValueError(
            "`times` must be a number or a vector, with none negative and at least one positive."
        )
    check_count("`steps`", steps, required=True)
    mesh = FiniteVolumes(grid, boundary)
    check_allocation(f"The states of {steps:,} `steps`", 4 * int(steps) * len(mesh.volumes))
    conductances = mesh.build_conductances(coefficient)
    pattern, assembly = mesh.build_stiffness()

    # Scaling the state by the root of the volumes leaves a symmetric matrix and no mass matrix.
    root = np.sqrt(mesh.volumes[mesh.free_nodes])
    scales = 1 / (root[pattern.rows] * root[pattern.columns])
    restriction = sparse.diags_array(np.sqrt(mesh.volumes), format="csr")[mesh.free_nodes]
    start = matvec(restriction, mesh.flatten_field(initial, "`initial`"))[..., None, :]
    load = mesh.build_load(source, conductances)[..., None, :]
    # The initial state enters as a forcing of the first step's two stages.
    initial_weights = np.zeros((2 * steps, 1))
    initial_weights[:2, 0] = 1, 1 - STAGE_WEIGHT

    def solve_states(times: NDArray) -> TensorVariable:
        stage_length = GAMMA * times.max() / steps
        values = matvec(sparse.diags_array(stage_length * scales) @ assembly, conductances)
        forcing = load * (stage_length / root) + initial_weights * start
        values = values + (pattern.rows == pattern.columns)
        stages = Solve(pattern, stages=2 * int(steps)).solve(forcing, values)
        weights = interpolation_matrix(np.linspace(0, times.max(), steps + 1), times).toarray()
        is_early = (times > 0) & (times < times.max() * min(_MIN_STEP_COUNT / steps, 0.25))
        weights[is_early] = 0
        used = np.flatnonzero(weights[:, 1:].any(axis=0))
        states = weights[:, :1] * start
        states += pt.matmul(weights[:, 1 + used], stages[..., 2 * used + 1, :])
        if is_early.any():
            return states[..., np.flatnonzero(is_early), :].inc(solve_states(times[is_early]))
        return states

    states = solve_states(times.ravel())
    return mesh.expand_field(reshape_core(states / root, 2, (*times.shape, len(root))), times.ndim)
