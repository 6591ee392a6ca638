"""Numba intrinsics for calls by address, pointer casts and signal checks."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

# (input address, output address, constant table address, inverse temperature) -> two scalars
SIGNATURE = types.UniTuple(types.float64, 2)(types.int64, types.int64, types.int64, types.float64)


def get_address(function: Any) -> int:
    """Return the address of a Numba function that was compiled for `SIGNATURE`."""
    [code] = function.overloads.values()
    return int(code.library.get_pointer_to_function(code.fndesc.llvm_func_name))


@intrinsic
def call_address(
    typing_context: Any, address: Any, x: Any, out: Any, table: Any, inverse_temperature: Any
) -> Any:
    """Call a Numba function of `SIGNATURE` by address, and propagate its exceptions.

    Numba's own first-class functions do the same, but cost 15 µs on every entry from Python.
    """

    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        convention = context.call_conv
        function_type = convention.get_function_type(SIGNATURE.return_type, SIGNATURE.args)
        function = builder.inttoptr(values[0], function_type.as_pointer())
        status, result = convention.call_function(
            builder, function, SIGNATURE.return_type, SIGNATURE.args, values[1:]
        )
        with cgutils.if_unlikely(builder, status.is_error):
            convention.return_status_propagate(builder, status)
        return result

    return SIGNATURE.return_type(types.int64, *SIGNATURE.args), codegen


@intrinsic
def check_signals(typing_context: Any) -> Any:
    """Raise KeyboardInterrupt if Ctrl-C has been pressed. It holds the GIL while it checks."""

    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        function_type = ir.FunctionType(ir.IntType(32), [])
        check = cgutils.get_or_insert_function(builder.module, function_type, "PyErr_CheckSignals")
        python = context.get_python_api(builder)
        lock = python.gil_ensure()
        status = builder.call(check, [])
        python.gil_release(lock)
        with cgutils.if_unlikely(builder, cgutils.is_not_null(builder, status)):
            context.call_conv.return_exc(builder)
        return context.get_dummy_value()

    return types.none(), codegen


@intrinsic
def as_pointer(typing_context: Any, address: Any) -> Any:
    """Cast an integer address to a pointer, for `numba.carray`."""

    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.inttoptr(values[0], cgutils.voidptr_t)

    return types.voidptr(types.int64), codegen
