"""Graphs of one flat vector, compiled for many rows at once."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import pytensor.tensor as pt
from numba import njit
from pytensor.graph.basic import Variable
from pytensor.graph.replace import graph_replace, vectorize_graph
from pytensor.graph.traversal import toposort
from pytensor.tensor.elemwise import CAReduce

from pymc_inverse.backends.base import INVERSE_TEMPERATURE, Context
from pymc_inverse.backends.numba import CompiledGraph
from pymc_inverse.graph.cloning import find_shared, infer_static_shapes
from pymc_inverse.graph.dependencies import find_dependents, find_python_outputs
from pymc_inverse.runtime.intrinsics import call_address
from pymc_inverse.runtime.parallel import RowFunction, RowResults
from pymc_inverse.runtime.target import CompiledFunction

type Backend = Literal["numba", "jax"]

# A graph of these ops alone is evaluated for a block of rows at a time. That amortizes the cost of
# each op's call, and turns matrix-vector products into matrix-matrix products.
_VECTORIZED_OPS = frozenset(
    """Elemwise DimShuffle Dot Subtensor IncSubtensor AdvancedSubtensor Reshape Join MakeVector
    Split SpecifyShape Alloc Shape Shape_i ViewOp""".split()  # noqa: SIM905
)
_BLOCK_ENTRIES, _MAX_VECTORIZED_SIZE = 2**14, 4096


def compile_batch(
    backend: Backend,
    x: Variable,
    context: Context,
    scalars: Sequence[Any] = (0.0, 0.0),
    vector: Variable | None = None,
    guard: Variable | None = None,
) -> RowFunction:
    """Compile two scalars and a vector, as `CompiledGraph` does, for a stack of rows."""
    graphs = [pt.as_tensor(scalar).astype("float64") for scalar in scalars]
    graphs += [] if vector is None else [vector.astype("float64")]
    if backend == "numba":
        return NumbaBatch(x, context, graphs, guard)
    if find_python_outputs(graphs, x):
        raise ValueError("backend='jax' cannot call a ForwardModel; use the default backend.")
    try:
        from pymc_inverse.backends.jax import JaxBatch
    except ModuleNotFoundError as error:
        raise ImportError("backend='jax' needs JAX: `pip install jax`.") from error
    return JaxBatch(x, context, graphs)


class NumbaBatch(RowFunction):
    """A batch function compiled by Numba. It runs without the GIL, and pickles as its graphs."""

    def __init__(
        self,
        x: Variable,
        context: Context,
        graphs: list[Variable],
        guard: Variable | None,
        power: Variable = INVERSE_TEMPERATURE,
    ) -> None:
        super().__init__()
        if power is not INVERSE_TEMPERATURE:  # after unpickling
            graphs = graph_replace(graphs, {power: INVERSE_TEMPERATURE}, strict=False)
        self._arguments = (x, context, graphs, guard, INVERSE_TEMPERATURE)
        self.context = context
        self.holds_gil = bool(find_python_outputs(graphs, x))
        self.block_size = _choose_block_size(x, graphs)
        if self.block_size == 1:
            vector = graphs[2] if len(graphs) > 2 else None
            self._compiled = CompiledGraph(x, context, graphs[:2], vector, guard)
        else:
            block, vector = _vectorize_block(x, graphs, self.block_size)
            self._compiled = CompiledGraph(block, context, vector=vector, hoist=False)
        # Load the compiled loop now, so that timing the first row measures only the model.
        self._function = CompiledFunction(0, 0)
        self.evaluate_rows(np.empty((0, 1)), 1.0, 0)

    def __reduce__(self) -> Any:
        return NumbaBatch, self._arguments

    def get_inputs(self) -> Any:
        """Return the context's values."""
        self._function = self._compiled.get_function()
        return self.context.version, self.context.values

    def set_inputs(self, inputs: Any) -> None:
        """Set the context's version and values."""
        self.context.version, self.context.values = inputs
        self._function = self._compiled.get_function()

    def evaluate_rows(self, points: np.ndarray, power: float, width: int) -> RowResults:
        """Evaluate rows."""
        scalars, vectors = np.empty((2, len(points))), np.empty((len(points), width))
        address, table = self._function
        points = np.ascontiguousarray(points)
        if self.block_size == 1:
            _evaluate_by_row(address, table, points, power, scalars, vectors)
        else:
            _evaluate_by_block(address, table, points, power, scalars, vectors, self.block_size)
        return scalars, vectors


def _vectorize_block(
    x: Variable, graphs: list[Variable], row_count: int
) -> tuple[Variable, Variable]:
    """Return a flat input for `row_count` rows of x, and the concatenated batched outputs."""
    size = x.type.shape[0]
    block = pt.tensor("block", dtype="float64", shape=(row_count * size,))
    stacked = vectorize_graph(graphs, {x: block.reshape((row_count, size))})
    pairs = zip(graphs, stacked, strict=True)
    shapes = [(row_count, *new.shape[new.ndim - old.ndim :]) for old, new in pairs]
    parts = [pt.broadcast_to(x, shape).ravel() for x, shape in zip(stacked, shapes, strict=True)]
    return block, pt.concatenate(parts)


def _choose_block_size(x: Variable, graphs: list[Variable]) -> int:
    dependents = find_dependents(graphs, [x])
    ops = [node.op for node in toposort(graphs) if node.outputs[0] in dependents]
    if not all(type(op).__name__ in _VECTORIZED_OPS or isinstance(op, CAReduce) for op in ops):
        return 1
    if has_data_inputs := bool(find_shared(graphs)):
        dependents = find_dependents(infer_static_shapes(graphs), [x])
    max_size = max(math.prod(n or 8 for n in y.type.shape) for y in dependents)
    if has_data_inputs:  # rounded up, so that data of similar lengths share the compiled code
        max_size = 2 ** (max_size - 1).bit_length()
    return 1 if max_size > _MAX_VECTORIZED_SIZE else min(max(_BLOCK_ENTRIES // max_size, 32), 512)


@njit(cache=True, nogil=True)
def _evaluate_by_row(
    address: int,
    table: int,
    points: np.ndarray,
    power: float,
    scalars: np.ndarray,
    vectors: np.ndarray,
) -> None:
    for i in range(len(points)):
        scalars[0, i], scalars[1, i] = call_address(
            address, points[i].ctypes.data, vectors[i].ctypes.data, table, power
        )


@njit(cache=True, nogil=True)
def _evaluate_by_block(
    address: int,
    table: int,
    points: np.ndarray,
    power: float,
    scalars: np.ndarray,
    vectors: np.ndarray,
    row_count: int,
) -> None:
    size, width = points.shape[1], vectors.shape[1]
    flat_points, flat_vectors = points.reshape(-1), vectors.reshape(-1)
    block, out = np.empty(row_count * size), np.empty(row_count * (2 + width))
    for start in range(0, len(points), row_count):
        count = min(row_count, len(points) - start)
        _copy_prefix(flat_points[start * size :], block, count * size)
        for i in range(count, row_count):  # pad the last block with a valid point
            _copy_prefix(points[start], block[i * size :], size)
        call_address(address, block.ctypes.data, out.ctypes.data, table, power)
        _copy_prefix(out, scalars[0, start:], count)
        _copy_prefix(out[row_count:], scalars[1, start:], count)
        _copy_prefix(out[2 * row_count :], flat_vectors[start * width :], count * width)


@njit(cache=True, nogil=True)
def _copy_prefix(source: np.ndarray, target: np.ndarray, count: int) -> None:
    for i in range(count):
        target[i] = source[i]
