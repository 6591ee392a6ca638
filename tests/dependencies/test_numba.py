"""What the package assumes of Numba's internals, tested through the intrinsics that use them."""

import _thread

import numpy as np
import pytest
from numba import carray, njit
from numba.cpython.unsafe.tuple import tuple_setitem
from numba.np.unsafe.ndarray import to_fixed_tuple

from pymc_inverse.ops.black_box.python_call import _call_object
from pymc_inverse.runtime.intrinsics import (
    SIGNATURE,
    as_pointer,
    call_address,
    check_signals,
    get_address,
)
from pymc_inverse.runtime.rng import get_stream, to_generator


def test_call_by_address_uses_numba_calling_convention():
    @njit(SIGNATURE)
    def callee(x, out, table, power):
        if power < 0:
            raise ValueError("from the callee")
        return carray(as_pointer(x), 1, np.float64)[0], out + 10 * table + power

    caller = njit(lambda address, x, power: call_address(address, x, 1, 2, power))
    x = np.array([4.0])
    assert caller(get_address(callee), x.ctypes.data, 0.5) == (4, 21.5)
    with pytest.raises(ValueError, match="from the callee"):
        caller(get_address(callee), x.ctypes.data, -1.0)


@pytest.mark.parametrize("bits", [np.random.PCG64, np.random.MT19937])
def test_generator_from_addresses_advances_numpy_state(bits):
    rng, reference = np.random.Generator(bits(0)), np.random.Generator(bits(0))
    assert draw_pair(get_stream(rng)) == (reference.standard_normal(), reference.random())
    assert rng.random() == reference.random()


@njit
def draw_pair(addresses):
    rng = to_generator(addresses)
    return rng.standard_normal(), rng.random()


@njit
def call_and_increment(address, x):
    _call_object(address, (x,))
    check_signals()
    x[0] += 1


def test_python_call_receives_array_view_and_propagates_exception():
    def routine(x):
        x[0] = 1 / x.item(0)

    call_and_increment(id(routine), x := np.array([0.5]))
    assert x[0] == 3
    with pytest.raises(ZeroDivisionError) as error:
        call_and_increment(id(routine), np.zeros(1))
    assert error.traceback[-1].name == "routine"


def test_ctrl_c_stops_compiled_code_at_the_next_check():
    # A C function, which unlike Python code returns without checking for signals itself.
    interrupt, x = _thread.interrupt_main, np.array(2)
    with pytest.raises(KeyboardInterrupt):
        call_and_clear(id(interrupt), x)
    assert x == 2


@njit
def call_and_clear(address, x):
    _call_object(address, (x,))
    check_signals()
    x[()] = 0


def test_unsafe_tuples_are_copies():
    """ozone/likelihood/kernels.py keeps sums in registers with them."""

    @njit
    def set_item(x):
        original = to_fixed_tuple(x, 2)
        return tuple_setitem(original, 1, 9.0), original

    assert set_item(np.arange(3.0)) == ((0, 9), (0, 1))
