"""Implicit time stepping with one Cholesky factor, forwards and backwards in time.

The scheme is the two-stage, second-order, L-stable diagonally implicit Runge-Kutta method. With
A = I + GAMMA dt K and w = STAGE_WEIGHT, a step from u solves A v = u + b, then
A u' = (1 - w) u + w v + b. The stacked stages v, u', ... form a block lower-triangular system.
"""

import math

from numpy.typing import NDArray

from pymc_inverse.ops.compiled import jit_kernel
from pymc_inverse.ops.compiled.cholesky import solve_factored

GAMMA = 1 - math.sqrt(0.5)
STAGE_WEIGHT = (1 - GAMMA) / GAMMA


@jit_kernel
def solve_stages(
    forcing: NDArray, factor: NDArray, order: NDArray, supernodes: NDArray, rows: NDArray
) -> NDArray:
    """Return every stage, from a zero initial state."""
    stages = forcing.copy()
    for j in range(len(stages)):
        solution = solve_factored(stages[j], factor, order, supernodes, rows)
        _store_stage(stages, j, solution)
        _add_to_stage(stages, j + 1, 1.0 if j % 2 else STAGE_WEIGHT, solution)
        if j % 2:
            _add_to_stage(stages, j + 2, 1 - STAGE_WEIGHT, solution)
    return stages


@jit_kernel
def solve_stages_transposed(
    forcing: NDArray, factor: NDArray, order: NDArray, supernodes: NDArray, rows: NDArray
) -> NDArray:
    """Solve the transposed system, from the last stage to the first."""
    stages = forcing.copy()
    for j in range(len(stages) - 1, -1, -1):
        solution = solve_factored(stages[j], factor, order, supernodes, rows)
        _store_stage(stages, j, solution)
        _add_to_stage(stages, j - 1, STAGE_WEIGHT if j % 2 else 1.0, solution)
        if j % 2:
            _add_to_stage(stages, j - 2, 1 - STAGE_WEIGHT, solution)
    return stages


@jit_kernel
def _store_stage(stages: NDArray, j: int, solution: NDArray) -> None:
    for i in range(len(solution)):
        stages[j, i] = solution[i]


@jit_kernel
def _add_to_stage(stages: NDArray, j: int, weight: float, solution: NDArray) -> None:
    if 0 <= j < len(stages):
        for i in range(len(solution)):
            stages[j, i] += weight * solution[i]
