"""Runs a user's function and its derivatives: copies, shape checks and failures."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pymc_inverse.ops.black_box.finite_differences import FiniteDifferences
from pymc_inverse.runtime.arrays import flatten_arrays, split_vector
from pymc_inverse.runtime.processes import is_worker, record_solver_call
from pymc_inverse.runtime.validation import as_float_array

_FLOAT = np.dtype(float)


class FatalSolverError(Exception):
    """An error that is independent of the input, so `fails_on` never makes it a rejection."""


class SolverUnreachableError(FatalSolverError, RuntimeError):
    """The solver's server did not respond."""


class SolverProtocolError(FatalSolverError, ValueError):
    """The request is invalid or unsupported, or the response is malformed."""


class MissingPullbackError(FatalSolverError, TypeError):
    """A function with ``vjp=True`` returned no pullback."""


class Solver:
    """A function of arrays, with the derivatives that the user supplied.

    `compute_value`, `pull_back` and `push_forward` take their inputs, then the arrays to fill.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        shapes: Sequence[tuple[int, ...]],
        *,
        name: str,
        vjp: Callable[..., Any] | bool | None,
        jvp: Callable[..., Any] | None,
        fails_on: tuple[type[BaseException], ...],
        differences: FiniteDifferences | None,
    ) -> None:
        self.function, self.shapes, self.name = function, tuple(shapes), name
        self.vjp, self.jvp, self.fails_on, self.differences = vjp, jvp, fails_on, differences
        # The inputs of the last solve, its result, and whether its value has been used.
        self._last_solve: tuple[list[bytes], Any, bool] = ([], None, False)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_last_solve": ([], None, False)}

    def compute_value(self, *arrays: np.ndarray) -> None:
        """Fill the outputs with the function's value."""
        split = -len(self.shapes)
        function = self._get_shared_value if self.vjp is True else self.function
        self._call_checked(function, self.name, arrays[:split], arrays[split:])

    def pull_back(self, *arrays: np.ndarray) -> None:
        """Fill one gradient per input, given the inputs and one cotangent per output."""
        split = -((len(arrays) - len(self.shapes)) // 2)
        function = self.vjp if callable(self.vjp) else self._compute_vjp
        self._call_checked(function, f"The vjp of {self.name}", arrays[:split], arrays[split:])

    def push_forward(self, *arrays: np.ndarray) -> None:
        """Fill one tangent per output, given the inputs and one tangent per input."""
        split = -len(self.shapes)
        function = self.jvp or self._compute_jvp
        self._call_checked(function, f"The jvp of {self.name}", arrays[:split], arrays[split:])

    def compute_flat_value(self, inputs: Sequence[np.ndarray]) -> np.ndarray:
        """Return all outputs as one vector."""
        outputs = [np.empty(shape) for shape in self.shapes]
        self.compute_value(*inputs, *outputs)
        return flatten_arrays(outputs)

    def _call_checked(
        self, function: Callable, label: str, inputs: Sequence[np.ndarray], outputs: Sequence[Any]
    ) -> None:
        record_solver_call(label, inputs)
        try:
            # An all-NaN input comes from an upstream solver that failed.
            failed = _is_all_nan(inputs[0]) if len(inputs) == 1 else any(map(_is_all_nan, inputs))
            result: Any = None if failed else function(*map(np.ndarray.copy, inputs))
        except SystemExit as error:
            if not is_worker():
                raise
            # A pool would re-raise it, and end the parent process with no message.
            message = f"{label} called sys.exit({error.code!r}) at: {_format_arrays(inputs)}"
            raise FatalSolverError(message) from error
        except Exception as error:
            expected = isinstance(error, self.fails_on) or any(np.isinf(x).any() for x in inputs)
            if isinstance(error, FatalSolverError) or not expected:
                error.add_note(f"{label} was called with: {_format_arrays(inputs)}")
                raise
            failed = True
        if failed:
            for output in outputs:
                output.fill(np.nan)
        elif len(outputs) == 1:
            _store_result(result, outputs[0], label)
        elif not isinstance(result, tuple | list) or len(result) != len(outputs):
            raise ValueError(f"{label} must return a tuple of {len(outputs)} arrays.")
        else:
            for value, output in zip(result, outputs, strict=True):
                _store_result(value, output, label)

    def _get_shared_value(self, *inputs: np.ndarray) -> Any:
        return self._linearize(inputs, for_value=True)[0]

    def _linearize(self, inputs: Sequence[np.ndarray], for_value: bool = False) -> Any:
        """Return the Jacobian, or the value and pullback, solving only if the inputs are new.

        A graph may request the value and the gradient in either order. A value is returned only
        once, in case the function depends on more than its inputs.
        """
        key = [x.tobytes() for x in inputs]
        last_key, result, value_used = self._last_solve
        if key != last_key or (for_value and value_used):
            value_used = False
            if self.differences is not None:
                result = self.differences.compute_jacobian(self.compute_flat_value, inputs)
            else:
                result = self.function(*inputs)
                if not (isinstance(result, tuple) and len(result) == 2 and callable(result[1])):
                    raise MissingPullbackError(
                        f"With vjp=True, {self.name} must return (value, pullback)."
                    )
        self._last_solve = (key, result, value_used or for_value)
        return result

    def _compute_vjp(self, *arrays: np.ndarray) -> Any:
        inputs, cotangents = arrays[: -len(self.shapes)], arrays[-len(self.shapes) :]
        if self.differences is None:
            return self._linearize(inputs)[1](*cotangents)
        gradient = flatten_arrays(cotangents) @ self._linearize(inputs)
        return _unflatten_result(gradient, [x.shape for x in inputs])

    def _compute_jvp(self, *arrays: np.ndarray) -> Any:
        inputs, tangents = arrays[: len(arrays) // 2], arrays[len(arrays) // 2 :]
        return _unflatten_result(self._linearize(inputs) @ flatten_arrays(tangents), self.shapes)


def _is_all_nan(x: np.ndarray) -> bool:
    # The first entry decides almost every call, at a tenth of the cost of a pass.
    return x.size > 0 and (first := x.item(0)) != first and bool(np.isnan(x).all())


def _store_result(result: Any, output: np.ndarray, label: str) -> None:
    if type(result) is np.ndarray and result.shape == output.shape and result.dtype is _FLOAT:
        output[...] = result  # the usual case, at half the cost
        return
    if result is None:
        raise TypeError(f"{label} returned None, not an array of shape {output.shape}.")
    # Converting a list with `np.ma` keeps its rows' masks, but takes a Python call for each entry.
    has_rows = isinstance(result, list | tuple) and output.ndim > 1
    value = np.ma.asarray(result) if has_rows else np.asanyarray(result)
    if value.dtype.kind not in "biuf":
        raise TypeError(f"{label} must return real numbers, not values of type {value.dtype}.")
    if np.ma.isMaskedArray(value):
        value = as_float_array(label, value)
    if value.shape == output.shape:
        np.copyto(output, value)
    elif value.ndim == 0 and np.isnan(value):
        output.fill(np.nan)
    else:
        raise ValueError(f"{label} returned shape {value.shape}, but {output.shape} was expected.")


def _format_arrays(arrays: Sequence[np.ndarray]) -> str:
    with np.printoptions(floatmode="unique"):
        return ", ".join(map(repr, arrays))


def _unflatten_result(vector: np.ndarray, shapes: Sequence[tuple[int, ...]]) -> Any:
    parts = split_vector(vector, shapes)
    return parts if len(parts) > 1 else parts[0]
