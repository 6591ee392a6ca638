"""Exponentials and logarithms in plain arithmetic, so that a loop over them vectorizes.

A call to the C library does not, and in most forward models such calls take most of the time.
These are accurate to about one part in 10¹⁵, and treat zeros, infinities and NaN as NumPy does.
"""

import numpy as np
from numba import njit

from pymc_inverse.ops.compiled import jit_kernel

# Rounding by adding a constant works only if sums keep their order.
jit_inline = njit(
    cache=True, nogil=True, error_model="numpy", fastmath={"contract"}, forceinline=True
)

LOG2_E = 1 / np.log(2)
# The first part of ln 2 is short, so that its product with any exponent is exact.
_LN2_HIGH, _LN2_LOW = 0.693359375, -2.1219444005469057e-4
# Adding this leaves a number's nearest integer, plus the exponent's bias, in the lowest bits.
_ROUNDING_OFFSET = 1.5 * 2.0**52 + 1023
# 2**r on [-1/2, 1/2], interpolated at Chebyshev's nodes, to 7e-16; lowest power first.
_POWER_SERIES = (
    1.0,
    0.6931471805599462,
    0.24022650695910075,
    0.05550410866465167,
    0.009618129107618665,
    0.0013333558200794592,
    0.00015403530424776529,
    1.5252672924850737e-05,
    1.3215451633221434e-06,
    1.0205905413765595e-07,
    7.070977866508139e-09,
)
# (2 artanh(s) - 2 s) / s³, in powers of s².
_ARTANH_SERIES = tuple(2 / (2 * k + 3) for k in range(11))
_ONE, _ROOT_HALF, _TWO_TO_52 = (int(np.float64(x).view(np.int64)) for x in (1, 0.5**0.5, 2.0**52))
_SMALLEST_NORMAL = 2.0**-1022


@jit_inline
def _evaluate_polynomial(c: tuple[float, ...], x: float) -> float:
    """Sum eleven terms by Estrin's scheme: Horner's has a longer dependency chain."""
    square = x * x
    fourth = square * square
    low = (c[0] + c[1] * x) + square * (c[2] + c[3] * x)
    middle = (c[4] + c[5] * x) + square * (c[6] + c[7] * x)
    return low + fourth * (middle + fourth * ((c[8] + c[9] * x) + square * c[10]))


@jit_inline
def _to_bits(x: float) -> int:
    return np.float64(x).view(np.int64)  # type: ignore[return-value]


@jit_inline
def _from_bits(bits: int) -> float:
    return np.int64(bits).view(np.float64)


@jit_inline
def _round_nearest(x: float) -> float:
    return (x + _ROUNDING_OFFSET) - _ROUNDING_OFFSET


@jit_inline
def _exp2_rounded(x: float) -> float:
    return _from_bits(_to_bits(x + _ROUNDING_OFFSET) << 52)


@jit_inline
def clamp(x: float, limit: float) -> float:
    """Return the nearest number within ±limit. NaN stays NaN."""
    x = -limit if x < -limit else x
    return limit if x > limit else x


@jit_inline
def exp2(x: float) -> float:
    """Return 2**x, for an x within ±1022."""
    return _evaluate_polynomial(_POWER_SERIES, x - _round_nearest(x)) * _exp2_rounded(x)


@jit_inline
def exp(x: float) -> float:
    """Return e**x."""
    x = clamp(x, 750.0)
    exponent = _round_nearest(LOG2_E * x)
    remainder = LOG2_E * ((x - exponent * _LN2_HIGH) - exponent * _LN2_LOW)
    half = _round_nearest(0.5 * exponent)  # two factors can overflow and underflow; one cannot
    mantissa = _evaluate_polynomial(_POWER_SERIES, remainder)
    return mantissa * _exp2_rounded(half) * _exp2_rounded(exponent - half)


@jit_inline
def log(x: float) -> float:
    """Return ln x."""
    is_subnormal = x < _SMALLEST_NORMAL
    # x is 2**exponent (1 + f), with 1 + f between the roots of 1/2 and 2.
    bits = _to_bits(x * 2.0**54 if is_subnormal else x) + (_ONE - _ROOT_HALF)
    exponent = _from_bits((bits >> 52) & 0x7FF | _TWO_TO_52) - (2.0**52 + 1023)
    exponent -= 54.0 if is_subnormal else 0.0
    f = _from_bits((bits & (2**52 - 1)) + _ROOT_HALF) - 1.0
    s = f / (2.0 + f)
    fraction = f - s * (f - s * s * _evaluate_polynomial(_ARTANH_SERIES, s * s))
    value = exponent * _LN2_HIGH + (fraction + exponent * _LN2_LOW)
    value = value if x < np.inf else x
    value = np.nan if x < 0 else value
    return -np.inf if x == 0 else value


@jit_inline
def log1p(x: float) -> float:
    """Return ln(1 + x)."""
    total = 1.0 + x
    residual = (x - (total - 1.0)) / total  # the sum's rounding error
    return log(total) + (residual if abs(residual) < 1.0 else 0.0)


# Numba caches no function that takes or encloses another, so each loop is written out.
@jit_kernel
def exp_array(x: np.ndarray) -> np.ndarray:
    """Return `exp` of a contiguous array."""
    inputs, outputs = x.reshape(-1), np.empty(x.size)
    for i in range(x.size):
        outputs[i] = exp(inputs[i])
    return outputs.reshape(x.shape)


@jit_kernel
def log_array(x: np.ndarray) -> np.ndarray:
    """Return `log` of a contiguous array."""
    inputs, outputs = x.reshape(-1), np.empty(x.size)
    for i in range(x.size):
        outputs[i] = log(inputs[i])
    return outputs.reshape(x.shape)


@jit_kernel
def log1p_array(x: np.ndarray) -> np.ndarray:
    """Return `log1p` of a contiguous array."""
    inputs, outputs = x.reshape(-1), np.empty(x.size)
    for i in range(x.size):
        outputs[i] = log1p(inputs[i])
    return outputs.reshape(x.shape)
