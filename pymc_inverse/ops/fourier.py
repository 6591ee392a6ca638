"""The Hartley transform, a real FFT that runs natively under Numba and JAX."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
import scipy.fft
from pytensor.graph.basic import Apply
from pytensor.graph.op import Op
from pytensor.graph.replace import _vectorize_node
from pytensor.link.numba.dispatch.basic import numba_njit, register_funcify_default_op_cache_key
from pytensor.tensor import TensorLike, TensorVariable


class Hartley(Op):
    """The orthonormal Hartley transform over the last `n_axes` axes; see `hartley`."""

    __props__ = ("n_axes",)
    linear_inputs: tuple[int, ...] = (0,)

    def __init__(self, n_axes: int) -> None:
        self.n_axes = n_axes

    def make_node(self, x: TensorLike) -> Apply:
        """Check the input, and promote integers to floats."""
        x = pt.as_tensor_variable(x)
        if not 1 <= self.n_axes <= x.ndim:
            raise ValueError(f"Cannot transform {self.n_axes} axes of an array that has {x.ndim}.")
        if x.dtype.startswith("complex"):
            raise TypeError(f"The Hartley transform takes real input, not {x.dtype}.")
        if x.dtype != "float32":
            x = x.astype("float64")
        return Apply(self, [x], [x.type()])

    def perform(self, node: Apply, inputs: Sequence[np.ndarray], outputs: list) -> None:
        """Transform with SciPy."""
        outputs[0][0] = self.from_fft(scipy.fft.fftn, inputs[0])

    def infer_shape(self, node: Apply, shapes: list) -> list:
        """Return the input's shape."""
        return shapes

    def pullback(self, inputs: Sequence, outputs: Sequence, cotangents: Sequence) -> list:
        """Transform the cotangent, since the matrix is symmetric."""
        return [self(cotangents[0])]

    def pushforward(self, inputs: Sequence, outputs: Sequence, tangents: Sequence) -> list:
        """Transform the tangent."""
        return [self(tangents[0])]

    def from_fft(self, fftn: Callable, x: Any) -> Any:
        """Transform an array, given its library's FFT."""
        spectrum = fftn(x, axes=tuple(range(-self.n_axes, 0)), norm="ortho")
        return spectrum.real + spectrum.imag


@register_funcify_default_op_cache_key(Hartley)
def _funcify_hartley(op: Hartley, **kwargs: Any) -> tuple[Callable, int]:
    from rocket_fft import genuine_hartley  # slow to import

    n_axes = op.n_axes

    @numba_njit
    def transform(x: np.ndarray) -> np.ndarray:
        axes = np.arange(x.ndim - n_axes, x.ndim)
        size = 1
        for axis in axes:
            size *= x.shape[axis]
        out = np.empty(x.shape, x.dtype)
        genuine_hartley(np.ascontiguousarray(x), out, axes, 1.0 / np.sqrt(size), 1)
        return out

    return transform, 1  # part of the key in PyTensor's cache: increment it with any change here


@_vectorize_node.register(Hartley)
def _vectorize_hartley(op: Hartley, node: Apply, x: TensorVariable) -> Apply:
    return op.make_node(x)


def hartley(x: TensorLike, n_axes: int = 1) -> TensorVariable:
    """Apply the orthonormal discrete Hartley transform to the trailing axes.

    The result is ``F.real + F.imag`` with ``F = np.fft.fftn(x, norm="ortho")``. The transform is
    real, symmetric and its own inverse, and it diagonalizes circular convolution with any kernel
    for which ``k(-r) = k(r)``.

    Parameters
    ----------
    x : tensor_like
        Real input. Leading axes are batch axes.
    n_axes : int, default 1
        How many trailing axes to transform jointly.

    Returns
    -------
    TensorVariable
        Of the same shape as `x`.

    References
    ----------
    Bracewell (1983). Discrete Hartley transform. J. Opt. Soc. Am. 73, 1832-1835.

    Examples
    --------
    >>> from pymc_inverse.ops.fourier import hartley
    >>> hartley([1.0, 1.0, 1.0, 1.0]).eval().tolist()
    [2.0, 0.0, 0.0, 0.0]
    """
    return Hartley(n_axes)(x)
