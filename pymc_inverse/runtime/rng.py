"""Passes a NumPy generator to a Numba kernel as four addresses.

Numba accepts a `Generator` directly, but spends 17 µs per call on finding these addresses, which is
more than many MCMC steps cost.
"""

import ctypes
from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

_GENERATOR = types.NumPyRandomGeneratorType("NumPyRandomGeneratorType")
_BITS = types.NumPyRandomBitGeneratorType("bit_generator")

_function_addresses: dict[type, list[int]] = {}


class Stream(NamedTuple):
    """A bit generator's state and functions. It is valid while the generator lives."""

    state: int
    next_uint64: int
    next_uint32: int
    next_double: int


def get_stream(rng: np.random.Generator) -> Stream:
    """Return the stream of a generator; drawing from it advances the generator."""
    bits = rng.bit_generator
    if type(bits) not in _function_addresses:
        pointers = (getattr(bits.ctypes, name) for name in Stream._fields[1:])
        _function_addresses[type(bits)] = [
            ctypes.cast(p, ctypes.c_void_p).value or 0 for p in pointers
        ]
    return Stream(bits.ctypes.state_address, *_function_addresses[type(bits)])


@intrinsic
def to_generator(typing_context: Any, addresses: Any) -> Any:
    """Convert a `Stream` back to a generator, inside compiled code."""

    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        bits = cgutils.create_struct_proxy(_BITS)(context, builder)
        parts = cgutils.unpack_tuple(builder, values[0])
        bits.state_address = bits.state = parts[0]
        bits.fnptr_next_uint64, bits.fnptr_next_uint32, bits.fnptr_next_double = parts[1:]
        result = cgutils.create_struct_proxy(_GENERATOR)(context, builder)
        result.bit_generator = bits._getvalue()
        return result._getvalue()

    return _GENERATOR(addresses), codegen
