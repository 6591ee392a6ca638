"""CMOD5.N, the operational model of C-band backscatter from the sea."""

from typing import Any

import numpy as np
import pytensor.tensor as pt
from numba.extending import register_jitable
from pytensor.graph.basic import Variable

from pymc_inverse.ops import operands
from pymc_inverse.runtime.validation import as_float_array

# Hersbach (2008), ECMWF Technical Memorandum 554. C[0] is unused, to keep his numbering.
C = (
    *(0.0, -0.6878, -0.7957, 0.338, -0.1728, 0.0, 0.004, 0.1103, 0.0159, 6.7329, 2.7713),
    *(-2.2885, 0.4971, -0.725, 0.045, 0.0066, 0.3222, 0.012, 22.7, 2.0813, 3.0, 8.3659),
    *(-3.3428, 1.3236, 6.2437, 2.3893, 0.3249, 4.159, 1.693),
)
#: The minimum speed, in m/s: the model's derivative is infinite at zero.
MIN_SPEED = 1e-6
_LOG_10 = float(np.log(10.0))


def get_namespace(*values: Any) -> Any:
    """Return PyTensor if any value is symbolic, and otherwise NumPy."""
    return pt if any(isinstance(value, Variable) for value in values) else np


def as_real(xp: Any, value: Any) -> Any:
    """Return a value as an array or tensor of doubles."""
    name = "The argument of a backscatter model"
    return as_float_array(name, value) if xp is np else operands.as_real(value, name)


@register_jitable
def evaluate_cmod5n(xp: Any, speed: Any, cos_phi: Any, incidence: Any) -> Any:
    """Compute the backscatter with `xp`: NumPy, also inside Numba, or PyTensor.

    The published branches are written with minima and maxima, so that no unused one can give NaN.
    """
    x, v = (incidence - 40.0) / 25.0, xp.maximum(speed, MIN_SPEED)
    s, s0 = (C[7] + C[8] * x) * v, xp.maximum(C[12] + C[13] * x, 1e-12)
    decay = xp.exp(-xp.maximum(s, s0))
    # Below s0, decay / (1 + decay) is 1 - G(s0). Above it, the logarithm is zero.
    log_f = s0 * decay / (1.0 + decay) * xp.log(xp.minimum(s / s0, 1.0)) - xp.log(1.0 + decay)
    log_b0 = _LOG_10 * (C[1] + x * (C[2] + x * (C[3] + x * C[4])) + (C[5] + C[6] * x) * v)
    log_b0 = log_b0 + (C[9] + x * (C[10] + x * C[11])) * log_f

    tanh = 2.0 / (1.0 + xp.exp(-8.0 * (x + C[16] + C[17] * v))) - 1.0
    b1 = (C[14] * (1.0 + x) - C[15] * v * (0.5 + x - tanh)) / (1.0 + xp.exp(0.34 * (v - C[18])))

    y = 1.0 + v / (C[21] + x * (C[22] + x * C[23]))
    low = (xp.minimum(y, C[19]) - 1.0) / (C[19] - 1.0)
    y = xp.maximum(y, C[19]) + (C[19] - 1.0) / C[20] * (low * low * low - 1.0)
    b2 = ((C[27] + C[28] * x) * y - (C[24] + x * (C[25] + x * C[26]))) * xp.exp(-y)

    lobes = 1.0 + b1 * cos_phi + b2 * (2.0 * cos_phi * cos_phi - 1.0)
    return xp.exp(log_b0 + 1.6 * xp.log(lobes))


def cmod5n(speed: Any, phi: Any, incidence: Any) -> Any:
    """Return the linear backscatter of the sea, by CMOD5.N.

    Arrays give an array, and tensors a tensor, whose gradient is finite at every incidence and at
    zero wind. The arguments broadcast.

    Parameters
    ----------
    speed : array_like or tensor
        Of the neutral wind at 10 m, in m/s.
    phi : array_like or tensor
        The direction that the wind blows toward, less the beam's azimuth, in degrees. It is zero
        when the wind blows toward the radar.
    incidence : array_like or tensor
        In degrees. The model was fitted between 16 and 66.

    References
    ----------
    Hersbach (2008). CMOD5.N: a C-band geophysical model function for equivalent neutral wind.
    ECMWF Technical Memorandum 554.

    Examples
    --------
    >>> from pymc_inverse import wind
    >>> print(wind.cmod5n(5.0, 0.0, 18.0).round(4))
    0.6769
    """
    xp = get_namespace(speed, phi, incidence)
    speed, phi, incidence = (as_real(xp, value) for value in (speed, phi, incidence))
    return evaluate_cmod5n(xp, speed, xp.cos(phi * (np.pi / 180)), incidence)
