"""The op that runs a fused program in a graph compiled by Numba."""

from collections.abc import Sequence
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.op import Op
from pytensor.graph.type import Type
from pytensor.link.numba.cache import compile_numba_function_src
from pytensor.link.numba.dispatch.basic import numba_njit, register_funcify_and_cache_key
from pytensor.scalar import ScalarType

from pymc_inverse.backends.fusion.codegen import Program
from pymc_inverse.ops.compiled import elementary

# Numba functions by key. Numba keeps every intrinsic that is defined, so each is defined once.
_functions: dict[str, Any] = {}


class FusedProgram(Op):
    """Runs `program` on its parameters and sources.

    With `has_destination`, the last input is an array that receives the last output.
    """

    def __init__(
        self, program: Program, output_types: Sequence[Type], has_destination: bool
    ) -> None:
        self.program, self.output_types = program, list(output_types)
        self.has_destination = has_destination
        if has_destination:
            self.view_map = {len(output_types) - 1: [1 + len(program.sources)]}

    def make_node(self, *inputs: Variable) -> Apply:
        """Return a node with outputs of `output_types`."""
        return Apply(self, inputs, [output_type() for output_type in self.output_types])

    def perform(self, node: Apply, inputs: Any, output_storage: Any) -> None:
        """Raise NotImplementedError, since the op exists only in graphs that Numba compiles."""
        raise NotImplementedError("A FusedProgram runs only in a CompiledGraph.")

    def do_constant_folding(self, graph: Any, node: Apply) -> bool:
        """Return False."""
        return False


@register_funcify_and_cache_key(FusedProgram)
def _funcify_program(op: FusedProgram, node: Apply, **kwargs: Any) -> tuple[Any, str]:
    source = _generate_source(op, node)
    key = sha256(f"{op.program.key}{source}{_hash_sources()}".encode()).hexdigest()
    if key not in _functions:
        scope = {"np": np, "run_program": op.program.create_intrinsic()}
        _functions[key] = numba_njit(compile_numba_function_src(source, "fused_program", scope))
    return _functions[key], key


def _generate_source(op: FusedProgram, node: Apply) -> str:
    names = [f"x{index}" for index in range(len(node.inputs))]
    lines, results, scalar_count = [f"def fused_program({', '.join(names)}):"], [], 0
    arguments = []
    for name, x in zip(names, node.inputs[: 1 + len(op.program.sources)], strict=False):
        if isinstance(x.type, ScalarType):
            arguments.append(f"{_format_dtype(x.type.dtype)}({name})")
        elif x.type.ndim:
            if x.owner:  # a custom op may return another shape than it declares
                message = f"An op returned an array whose shape is not {x.type.shape}, as declared."
                lines.append(
                    f"    if {name}.shape != {x.type.shape}: raise ValueError({message!r})"
                )
            lines.append(f"    {name}_contiguous = np.ascontiguousarray({name})")
            arguments.append(f"{name}_contiguous")
        else:
            arguments.append(name)
    for index, y in enumerate(node.outputs):
        dtype = _format_dtype(y.type.dtype)
        if isinstance(y.type, ScalarType):
            arguments.append(f"{dtype}(0)")
            results.append(f"scalars[{scalar_count}]")
            scalar_count += 1
            continue
        is_destination = op.has_destination and y is node.outputs[-1]
        array = names[-1] if is_destination else f"np.empty({y.type.shape}, {dtype})"
        lines.append(f"    y{index} = {array}")
        arguments.append(f"y{index}")
        results.append(f"y{index}")
    for buffer in op.program.heap_buffers:
        arguments.append(f"np.empty({buffer.attribute.size}, {_format_dtype(buffer.dtype)})")
    lines.append(f"    scalars = run_program(({', '.join(arguments)},))")
    return "\n".join([*lines, f"    return {', '.join(results)}"])


def _format_dtype(dtype: str) -> str:
    return "np.bool_" if dtype == "bool" else f"np.{dtype}"


@cache
def _hash_sources() -> str:
    """Hash the code generator, so that a change to it invalidates PyTensor's cache."""
    files = [Path(__file__).with_name("codegen.py"), Path(elementary.__file__)]
    return sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
