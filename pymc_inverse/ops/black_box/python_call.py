"""An op that calls a Python routine, from Python or from inside Numba code."""

from collections.abc import Callable, Sequence
from hashlib import sha256
from typing import Any

import numpy as np
import pytensor.tensor as pt
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numba.np.numpy_support import as_dtype
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.op import Op
from pytensor.link.numba.cache import compile_numba_function_src
from pytensor.link.numba.dispatch.basic import numba_njit, register_funcify_and_cache_key

# An output's shape is either explicit, or the index of the input whose shape it has.
type OutputShape = tuple[int, ...] | int


class PythonCall(Op):
    """Calls ``routine(*inputs, *outputs)``, which fills the float64 outputs in place."""

    def __init__(self, routine: Callable[..., None], shapes: Sequence[OutputShape]) -> None:
        self.routine, self.shapes = routine, tuple(shapes)

    def make_node(self, *inputs: Any) -> Apply:
        """Apply the op to tensors."""
        tensors = [pt.as_tensor(x, allow_xtensor_conversion=True) for x in inputs]
        shapes = [tensors[s].type.shape if isinstance(s, int) else s for s in self.shapes]
        return Apply(self, tensors, [pt.tensor(dtype="float64", shape=s) for s in shapes])

    def perform(self, node: Apply, inputs: list[np.ndarray], storage: list[list[Any]]) -> None:
        """Run the routine on arrays."""
        outputs = [np.empty(inputs[s].shape if isinstance(s, int) else s) for s in self.shapes]
        self.routine(*inputs, *outputs)
        for cell, output in zip(storage, outputs, strict=True):
            cell[0] = output

    def infer_shape(self, *args: Any) -> list[tuple[Any, ...]]:
        """Return the outputs' shapes without a call."""
        input_shapes = args[-1]
        return [input_shapes[s] if isinstance(s, int) else s for s in self.shapes]


class CallByAddress(Op):
    """A `PythonCall` whose routine is its first input: an ``id``, or 0 for no call and NaN.

    The compiled code is then the same for every routine, so Numba's disk cache can hold it.
    """

    __props__ = ("shapes",)

    def __init__(self, shapes: Sequence[OutputShape]) -> None:
        self.shapes = tuple(shapes)

    def make_node(self, address: Variable, *inputs: Variable) -> Apply:
        """Apply the op to an int64 scalar and tensors."""
        shapes = [inputs[s].type.shape if isinstance(s, int) else s for s in self.shapes]
        outputs = [pt.tensor(dtype="float64", shape=s) for s in shapes]
        return Apply(self, [address, *inputs], outputs)

    def perform(self, node: Apply, inputs: list[np.ndarray], storage: list[list[Any]]) -> None:
        """Raise NotImplementedError: only compiled code can call an address."""
        raise NotImplementedError("CallByAddress runs under Numba only.")


@intrinsic
def _call_object(typing_context: Any, address: Any, arguments: Any) -> Any:
    """Call the Python object at an address; its exception propagates with its own traceback."""

    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        python = context.get_python_api(builder)
        lock = python.gil_ensure()
        # Numba's own boxing needs an environment object, which cached code may lack.
        pickles = {x.dtype: python.serialize_object(as_dtype(x.dtype)) for x in arguments}
        dtypes = {dtype: python.unserialize(pickled) for dtype, pickled in pickles.items()}
        arrays = [
            python.nrt_adapt_ndarray_to_python(kind, array, dtypes[kind.dtype])
            for kind, array in zip(arguments, cgutils.unpack_tuple(builder, values[1]), strict=True)
        ]
        result = python.call_function_objargs(builder.inttoptr(values[0], python.pyobj), arrays)
        for reference in [*dtypes.values(), *arrays, result]:
            python.decref(reference)
        python.gil_release(lock)
        with cgutils.if_unlikely(builder, cgutils.is_null(builder, result)):
            context.call_conv.return_exc(builder)
        return context.get_dummy_value()

    return types.none(types.int64, arguments), codegen


def _generate_caller(
    shapes: Sequence[OutputShape], n_inputs: int, address: int | None
) -> tuple[Callable[..., Any], str]:
    inputs = [f"x{i}" for i in range(n_inputs)]
    outputs = [f"y{i}" for i in range(len(shapes))]
    sizes = [f"x{s}.shape" if isinstance(s, int) else repr(s) for s in shapes]
    arrays = ", ".join([f"np.asarray({x})" for x in inputs] + outputs)
    parameters = ["routine", *inputs] if address is None else inputs
    lines = [
        f"def call_routine({', '.join(parameters)}):",
        f"    address = {'routine.item()' if address is None else address}",
        *(f"    {y} = np.full({size}, np.nan)" for y, size in zip(outputs, sizes, strict=True)),
        "    if address:",
        f"        call(address, ({arrays},))",
    ]
    source = "\n".join([*lines, f"    return {', '.join(outputs)}"])
    function = compile_numba_function_src(source, "call_routine", {"np": np, "call": _call_object})
    return numba_njit(function), sha256(source.encode()).hexdigest()


@register_funcify_and_cache_key(PythonCall)
def _funcify_call(op: PythonCall, node: Apply, **kwargs: Any) -> tuple[Callable[..., Any], None]:
    function, _ = _generate_caller(op.shapes, len(node.inputs), id(op.routine))
    function.routine = op.routine  # type: ignore[attr-defined]  # keeps the address valid
    return function, None


@register_funcify_and_cache_key(CallByAddress)
def _funcify_call_by_address(
    op: CallByAddress, node: Apply, **kwargs: Any
) -> tuple[Callable[..., Any], str]:
    return _generate_caller(op.shapes, len(node.inputs) - 1, None)
