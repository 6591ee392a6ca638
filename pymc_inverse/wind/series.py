"""Backscatter as a five-term cosine series in the wind's direction."""

from typing import Any

import numpy as np
import pytensor.tensor as pt
from numba.extending import overload, register_jitable
from scipy.fft import dct

from pymc_inverse.runtime.validation import as_float_array
from pymc_inverse.wind.cmod import as_real, cmod5n, get_namespace

N_TERMS = 5


@register_jitable
def evaluate_series(xp: Any, table: Any, speed: Any, cos_phi: Any, incidence: Any) -> Any:
    """Interpolate the coefficients and sum the series, with NumPy (also in Numba) or PyTensor.

    `table` is flat: the first node, spacing and count of each axis, and then the coefficients.
    """
    i, across = _locate_node(xp, incidence, table[0], table[1], table[2])
    j, along = _locate_node(xp, speed, table[3], table[4], table[5])
    stride = _to_integer(xp, table[5]) * N_TERMS
    first = 6 + i * stride + j * N_TERMS
    total, harmonic, previous = 0.0 * cos_phi, 1.0 + 0.0 * cos_phi, cos_phi
    for k in range(N_TERMS):
        near = (1 - along) * table[first + k] + along * table[first + k + N_TERMS]
        far = (1 - along) * table[first + k + stride] + along * table[first + k + stride + N_TERMS]
        total = total + ((1 - across) * near + across * far) * harmonic
        harmonic, previous = 2.0 * cos_phi * harmonic - previous, harmonic
    return total


@register_jitable
def _locate_node(xp: Any, value: Any, first: Any, spacing: Any, count: Any) -> tuple[Any, Any]:
    position = xp.minimum(xp.maximum((value - first) / spacing, 0.0), count - 1.0)
    # NaN must not become an index. It propagates through the fraction.
    node = _to_integer(xp, xp.minimum(_replace_nan(xp, position), count - 2.0))
    return node, position - node


def _to_integer(xp: Any, value: Any) -> Any:
    return value.astype("int64")


def _replace_nan(xp: Any, value: Any) -> Any:
    return xp.where(xp.isnan(value), 0.0, value)


# Numba's scalars have no methods.
overload(_to_integer)(lambda xp, value: lambda xp, value: int(value))
overload(_replace_nan)(lambda xp, value: lambda xp, value: value if value == value else 0.0)


class CosineSeries:
    """The forward model ``a0 + a1 cos(phi) + ... + a4 cos(4 phi)``.

    It is called like `cmod5n`, on arrays or tensors. The coefficients are interpolated linearly,
    and are constant beyond the table.

    Parameters
    ----------
    coefficients : array_like, shape (incidences, speeds, 5)
        Of the linear backscatter.
    incidences, speeds : array_like
        The table's axes, in degrees and m/s: ascending and evenly spaced.

    Examples
    --------
    >>> from pymc_inverse import wind
    >>> series = wind.CosineSeries.fit()
    >>> print(series(5.0, 0.0, 18.0).round(4))
    0.6769
    """

    def __init__(self, coefficients: Any, incidences: Any, speeds: Any) -> None:
        self.coefficients = as_float_array("`coefficients`", coefficients)
        self.incidences = as_float_array("`incidences`", incidences)
        self.speeds = as_float_array("`speeds`", speeds)
        header = []
        for name, axis in (("incidences", self.incidences), ("speeds", self.speeds)):
            steps = np.diff(axis) if axis.ndim == 1 else np.empty(0)
            if not (len(steps) and steps[0] > 0 and np.allclose(steps, steps[0], rtol=1e-4)):
                raise ValueError(
                    f"`{name}` must be a vector of two or more ascending, evenly spaced values. "
                    "Interpolate the coefficients to such a grid."
                )
            header += [axis[0], steps.mean(), len(axis)]
        shape = (len(self.incidences), len(self.speeds), N_TERMS)
        if self.coefficients.shape != shape:
            raise ValueError(
                f"`coefficients` has shape {self.coefficients.shape}, but the axes and five terms "
                f"need {shape}."
            )
        if not (np.isfinite(self.coefficients).all() and (self.coefficients[..., 0] >= 0).all()):
            raise ValueError(
                "`coefficients` must be finite, with a first term that is not negative. They are "
                "those of the linear backscatter, not of decibels."
            )
        self.table = np.concatenate([header, self.coefficients.ravel()])

    @classmethod
    def fit(cls, forward: Any = cmod5n) -> CosineSeries:
        """Fit the series by least squares to ``forward(speed, phi, incidence)``, on arrays."""
        incidences, speeds = np.linspace(15, 67, 105), np.linspace(0, 50, 251)
        phi = (np.arange(18) + 0.5) * 10
        values = forward(speeds[:, None], phi, incidences[:, None, None])
        coefficients = dct(values, norm="forward")[..., :N_TERMS] * [1, 2, 2, 2, 2]
        return cls(coefficients, incidences, speeds)

    def __call__(self, speed: Any, phi: Any, incidence: Any) -> Any:
        """Return the linear backscatter."""
        xp = get_namespace(speed, phi, incidence)
        speed, phi, incidence = (as_real(xp, value) for value in (speed, phi, incidence))
        table = self.table if xp is np else pt.constant(self.table)
        return evaluate_series(xp, table, speed, xp.cos(phi * (np.pi / 180)), incidence)
