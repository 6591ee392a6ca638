"""The base of the ops that run a Numba kernel: shapes, batches and backends."""

import functools
import hashlib
import importlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pytensor.tensor as pt
from numpy.typing import NDArray
from pytensor.compile import optdb
from pytensor.gradient import DisconnectedType, disconnected_type
from pytensor.graph import Apply, Op
from pytensor.graph.replace import _vectorize_node
from pytensor.graph.rewriting.basic import graph_rewriter
from pytensor.link.numba.cache import compile_numba_function_src
from pytensor.link.numba.dispatch.basic import numba_njit, register_funcify_and_cache_key
from pytensor.tensor import TensorVariable
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.utils import safe_signature

from pymc_inverse.ops import compiled
from pymc_inverse.ops.operands import Shape, as_operand


class Tables:
    """Fixed arrays that compare by content, so that PyTensor can merge the ops that hold them."""

    def __init__(self, *arrays: NDArray) -> None:
        self.arrays = tuple(np.array(array, order="C") for array in arrays)
        digest = hashlib.sha256()
        for array in self.arrays:
            digest.update(f"{array.dtype}{array.shape}".encode() + array.tobytes())
        self.digest = digest.hexdigest()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Tables) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def __repr__(self) -> str:
        return self.digest[:8]


class KernelOp(Op):
    """An op with one output, computed by a function from `pymc_inverse.ops.compiled`.

    A node's inputs are the op's operands followed by its tables. The tables are constants
    of the graph, so that one compiled kernel serves every matrix.

    Attributes
    ----------
    operand_shapes, output_shape
        Shapes without batch dimensions.
    tables
        Fixed arrays, which the kernel takes after the operands.
    unread_inputs
        Operands that exist only to receive a derivative. The kernel does not take them.
    constant_inputs
        Operands through which no derivative flows.
    """

    operand_shapes: tuple[Shape, ...]
    output_shape: Shape
    tables: tuple[NDArray, ...] = ()
    unread_inputs: tuple[int, ...] = ()
    constant_inputs: tuple[int, ...] = ()

    @property
    def kernel(self) -> Any:
        """The Numba function that computes the output."""
        raise NotImplementedError

    def apply(self, *operands: Any) -> TensorVariable:
        """Apply the op, broadcasting any leading batch dimensions of the operands."""
        checked = [
            as_operand(operand, shape, f"An input of {type(self).__name__}")
            for operand, shape in zip(operands, self.operand_shapes, strict=True)
        ]
        inputs = [*checked, *(pt.constant(table, dtype=table.dtype) for table in self.tables)]
        core_ndims = [len(shape) for shape in self.operand_shapes] + [t.ndim for t in self.tables]
        if [variable.ndim for variable in inputs] == core_ndims:
            return self(*inputs)
        return Blockwise(self, safe_signature(core_ndims, [len(self.output_shape)]))(*inputs)

    def make_node(self, *inputs: TensorVariable) -> Apply:
        """Make a node from inputs that `apply` has checked."""
        return Apply(self, list(inputs), [pt.tensor(dtype="float64", shape=self.output_shape)])

    def infer_shape(self, node: Apply, input_shapes: Any) -> list[Shape]:
        """Return the fixed shape of the output."""
        return [self.output_shape]

    def run_kernel(self, *inputs: NDArray) -> NDArray:
        """Call the kernel on the values of a node's inputs."""
        arguments = []
        for index, value in enumerate(inputs):
            if index < len(self.operand_shapes):
                argument = np.require(value, np.float64, ["C", "W"])
            else:
                # Compiled graphs pass read-only constants. Matching them saves a compilation.
                argument = np.ascontiguousarray(value).view()
                argument.flags.writeable = False
            if index not in self.unread_inputs:
                arguments.append(argument)
        return self.kernel(*arguments)

    def perform(self, node: Apply, inputs: Sequence[NDArray], output_storage: list) -> None:
        """Evaluate the op outside a compiled graph."""
        output_storage[0][0] = self.run_kernel(*inputs)

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        """Return which inputs have a derivative."""
        return [
            [index < len(self.operand_shapes) and index not in self.constant_inputs]
            for index in range(len(node.inputs))
        ]

    def pullback(self, inputs: list, outputs: list, cotangents: list) -> list:
        """Return the vector-Jacobian product for each input."""
        operands = inputs[: len(self.operand_shapes)]
        return [
            self.vjp(index, operands, outputs[0], cotangents[0]) if linked else disconnected_type()
            for index, [linked] in enumerate(self.connection_pattern(outputs[0].owner))
        ]

    def pushforward(self, inputs: list, outputs: list, tangents: list) -> list:
        """Return the Jacobian-vector product."""
        operands = inputs[: len(self.operand_shapes)]
        terms = [
            self.jvp(index, operands, outputs[0], tangents[index])
            for index, [linked] in enumerate(self.connection_pattern(outputs[0].owner))
            if linked and not isinstance(tangents[index].type, DisconnectedType)
        ]
        return [functools.reduce(pt.add, terms) if terms else disconnected_type()]

    def vjp(self, index: int, operands: list, output: Any, cotangent: Any) -> TensorVariable:
        """Return the vector-Jacobian product for one operand."""
        raise NotImplementedError

    def jvp(self, index: int, operands: list, output: Any, tangent: Any) -> TensorVariable:
        """Return the Jacobian-vector product for one operand, in which the op is linear."""
        return self.apply(*operands[:index], tangent, *operands[index + 1 :])


@_vectorize_node.register(KernelOp)
def _vectorize_kernel_op(op: KernelOp, node: Apply, *inputs: TensorVariable) -> Apply:
    return op.apply(*inputs[: len(op.operand_shapes)]).owner


@functools.cache
def _hash_kernel_sources() -> str:
    """Hash the kernels' source files, so that a change to them invalidates PyTensor's cache."""
    files = sorted(Path(compiled.__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


@register_funcify_and_cache_key(KernelOp)
def _funcify_kernel_op(op: KernelOp, node: Apply, **kwargs: Any) -> tuple[Any, str]:
    names = [f"x{index}" for index in range(len(node.inputs))]
    arguments = [f"contiguous({x})" for i, x in enumerate(names) if i not in op.unread_inputs]
    source = f"def run_kernel({', '.join(names)}): return kernel({', '.join(arguments)})"
    scope = {"kernel": op.kernel, "contiguous": np.ascontiguousarray}
    function = numba_njit(compile_numba_function_src(source, "run_kernel", scope))
    identity = f"{op.kernel.__module__}.{op.kernel.__name__}{source}{_hash_kernel_sources()}"
    return function, hashlib.sha256(identity.encode()).hexdigest()


@graph_rewriter
def _load_jax_dispatch(fgraph: Any) -> None:
    """Import the JAX implementations. This no-op rewrite runs only in JAX compilations."""
    importlib.import_module("pymc_inverse.ops.jax_dispatch")


optdb.register("pymc_inverse_load_jax_dispatch", _load_jax_dispatch, "jax", position=100)
