"""The Poisson benchmark of Aristoff and Bangerth."""

import numpy as np
import pymc as pm
from numpy.typing import ArrayLike, NDArray
from pytensor.tensor import TensorVariable
from scipy import sparse

from pymc_inverse.ops import SparseSolver, interpolation_matrix, matvec
from pymc_inverse.runtime.validation import as_float_array

BLOCK_COUNT = 8
BLOCK_CELLS = 4
CELL_COUNT = BLOCK_COUNT * BLOCK_CELLS
SOURCE = 10.0
SENSOR_COUNT = 13
NOISE_SD = 0.05


def aristoff_bangerth(data: ArrayLike) -> pm.Model:
    """Build the benchmark of inferring a diffusion coefficient from 169 point values.

    The equation is -div(a grad u) = 10 on the unit square with u = 0 on the boundary, solved with
    bilinear elements on a 32 x 32 mesh. The coefficient is ``theta[ix + 8 * iy]`` on 8 x 8 blocks.
    The benchmark's prior, exp(-sum(log(theta)**2) / 8), is a density in theta, which makes it
    ``LogNormal(4, 2)``.

    Parameters
    ----------
    data : array_like, shape (169,)
        Measurements of u at (i / 14, j / 14) for i, j = 1, ..., 13, at index
        ``13 * (i - 1) + (j - 1)``, with noise of standard deviation 0.05.

    Returns
    -------
    pymc.Model
        With the unknown ``theta``, the deterministic ``predicted`` and the observed ``measured``.

    References
    ----------
    Aristoff and Bangerth (2023), SIAM Review 65.

    Examples
    --------
    >>> model = aristoff_bangerth(np.full(169, 0.3))
    >>> model["predicted"].type.shape
    (169,)
    """
    data = as_float_array("`data`", data)
    if data.shape != (SENSOR_COUNT**2,):
        raise ValueError(f"`data` must hold {SENSOR_COUNT**2} values, but has shape {data.shape}.")
    if np.isinf(data).any():
        raise ValueError("`data` contains infinity.")
    coords = {"block": np.arange(BLOCK_COUNT**2), "sensor": np.arange(SENSOR_COUNT**2)}
    with pm.Model(coords=coords) as model:
        theta = pm.LogNormal("theta", 4, 2, shape=BLOCK_COUNT**2, dims="block")
        predicted = pm.Deterministic("predicted", _predict_measurements(theta), dims="sensor")
        pm.Normal("measured", predicted, NOISE_SD, observed=data, shape=data.shape, dims="sensor")
    return model


def _predict_measurements(theta: TensorVariable) -> TensorVariable:
    """Solve on the block edges only, and interpolate the solution at the sensors.

    The coefficient is constant within a block, so the nodes inside it can be eliminated once for
    all theta (static condensation). That leaves 385 of the 961 unknowns, and changes no result.
    """
    stiffness, load, extension, bubble = _condense_block()
    ix, iy = np.arange(BLOCK_COUNT**2) % BLOCK_COUNT, np.arange(BLOCK_COUNT**2) // BLOCK_COUNT
    dx, dy = np.indices((BLOCK_CELLS + 1,) * 2).reshape(2, -1)
    x, y = BLOCK_CELLS * ix[:, None] + dx, BLOCK_CELLS * iy[:, None] + dy
    nodes, on_edge = x * (CELL_COUNT + 1) + y, _make_edge_mask()

    # The unknown at each edge node of each block, or -1 on the boundary of the square.
    free = ((x % CELL_COUNT > 0) & (y % CELL_COUNT > 0))[:, on_edge]
    unknown = np.full(free.shape, -1)
    skeleton, unknown[free] = np.unique(nodes[:, on_edge][free], return_inverse=True)
    size = len(skeleton)

    block, i, j = np.nonzero(free[:, None] & (unknown[:, :, None] >= unknown[:, None]))
    positions, entry = np.unique(unknown[block, i] * size + unknown[block, j], return_inverse=True)
    assembly = sparse.coo_array((stiffness[i, j], (entry, block)))
    solver = SparseSolver(*np.divmod(positions, size), positive_definite=True)
    rhs = np.bincount(unknown[free], np.broadcast_to(load, free.shape)[free])
    edge_values = solver(matvec(assembly, theta), rhs)

    mesh = np.linspace(0, 1, CELL_COUNT + 1)
    line = np.arange(1, SENSOR_COUNT + 1) / (SENSOR_COUNT + 1)
    locations = np.stack(np.meshgrid(line, line, indexing="ij"), -1)
    sensors = interpolation_matrix((mesh, mesh), locations)
    inner = sensors[:, nodes[:, ~on_edge].ravel()]
    blocks = sparse.eye_array(BLOCK_COUNT**2)
    gather = sparse.eye_array(size + 1, size, format="csr")[unknown.ravel()]
    from_edges = sensors[:, skeleton] + inner @ sparse.kron(blocks, extension) @ gather
    from_source = inner @ sparse.kron(blocks, bubble[:, None])
    return matvec(from_edges, edge_values) + matvec(from_source, 1 / theta)


def _make_edge_mask() -> NDArray:
    """Return a mask of the nodes of a block that lie on its edge."""
    return (np.indices((BLOCK_CELLS + 1,) * 2) % BLOCK_CELLS == 0).any(axis=0).ravel()


def _condense_block() -> tuple[NDArray, NDArray, NDArray, NDArray]:
    """Eliminate the inner nodes of a block with unit coefficient.

    Returns the stiffness and the load on its edge nodes, and the two terms of the values inside:
    ``extension @ edge_values + bubble / theta``.
    """
    difference = np.diff(np.eye(BLOCK_CELLS + 1), axis=0)
    line_stiffness = difference.T @ difference
    line_load = abs(difference).sum(axis=0) / 2
    line_mass = np.diag(line_load) - line_stiffness / 6
    stiffness = np.kron(line_stiffness, line_mass) + np.kron(line_mass, line_stiffness)
    load = SOURCE / CELL_COUNT**2 * np.kron(line_load, line_load)

    edge = _make_edge_mask()
    inner, coupling = stiffness[~edge][:, ~edge], stiffness[edge][:, ~edge]
    extension, bubble = -np.linalg.solve(inner, coupling.T), np.linalg.solve(inner, load[~edge])
    condensed = stiffness[edge][:, edge] + coupling @ extension
    return condensed, load[edge] - coupling @ bubble, extension, bubble
