"""A model on a UM-Bridge server as a function of arrays."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from pymc_inverse.ops.black_box.solver import SolverProtocolError, SolverUnreachableError

# The Python server formats its reply with `repr`, which writes these tokens that are invalid JSON.
_JSON_TOKENS = {"nan": "NaN", "inf": "Infinity", "None": "null"}
_PYTHON_TOKEN = re.compile(rf"\b({'|'.join(_JSON_TOKENS)})\b")
# The client library gives an error's type only in the message of a plain `Exception`.
_REPORTED_ERROR = re.compile(r"Model returned error of type (.*?):")
_PROTOCOL_ERRORS = {"InvalidInput", "InvalidOutput", "ModelNotFound", "UnsupportedFeature"}


class UMBridgeClient:
    """Calls one model of a server. UM-Bridge's inputs and outputs are flat vectors."""

    def __init__(self, url: str, name: str, config: dict[str, Any]) -> None:
        try:
            import umbridge
        except ImportError as error:
            raise ImportError("UM-Bridge models need `pip install umbridge`.") from error
        self.__name__, self.url, self.config = name, url, config
        with self._translate_errors():
            self.model = umbridge.HTTPModel(url.rstrip("/"), name)
            self.input_sizes = self.model.get_input_sizes(config)
            self.output_shapes = [(size,) for size in self.model.get_output_sizes(config)]

    def __call__(self, *inputs: np.ndarray) -> Any:
        """Evaluate the model."""
        vectors = self._to_vectors(inputs)
        if not _is_serializable(inputs):
            return _unwrap_single([np.nan] * len(self.output_shapes))
        with self._translate_errors():
            return _unwrap_single(list(map(_to_array, self._request(self.model, vectors))))

    def get_derivatives(self) -> dict[str, Callable[..., Any]]:
        """Return the `vjp` and `jvp` keywords that the server supports."""
        model = self.model
        support = {"vjp": model.supports_gradient(), "jvp": model.supports_apply_jacobian()}
        return {kind: getattr(self, kind) for kind, supported in support.items() if supported}

    def vjp(self, *arrays: np.ndarray) -> Any:
        """Request the gradient of each output with respect to each input, and sum over outputs."""
        if not _is_serializable(arrays):
            return _unwrap_single([np.nan] * len(self.input_sizes))
        inputs, cotangents = arrays[: len(self.input_sizes)], arrays[len(self.input_sizes) :]
        vectors = self._to_vectors(inputs)
        with self._translate_errors():
            gradients = [
                [
                    _to_array(self._request(self.model.gradient, j, i, vectors, cotangent.tolist()))
                    for j, cotangent in enumerate(cotangents)
                ]
                for i in range(len(inputs))
            ]
            pairs = zip(gradients, inputs, strict=True)
            return _unwrap_single([np.sum(g, axis=0).reshape(x.shape) for g, x in pairs])

    def jvp(self, *arrays: np.ndarray) -> Any:
        """Request the product with each Jacobian block, and sum over inputs."""
        if not _is_serializable(arrays):
            return _unwrap_single([np.nan] * len(self.output_shapes))
        vectors = self._to_vectors(arrays[: len(self.input_sizes)])
        tangents = self._to_vectors(arrays[len(self.input_sizes) :])
        with self._translate_errors():
            products = [
                [
                    _to_array(self._request(self.model.apply_jacobian, j, i, vectors, tangent))
                    for i, tangent in enumerate(tangents)
                ]
                for j in range(len(self.output_shapes))
            ]
            return _unwrap_single([np.sum(action, axis=0) for action in products])

    def _to_vectors(self, inputs: Sequence[np.ndarray]) -> list[list[float]]:
        sizes = [x.size for x in inputs]
        if sizes != self.input_sizes:
            raise SolverProtocolError(
                f"{self.__name__!r} takes inputs of sizes {self.input_sizes}, but got {sizes}."
            )
        return [x.ravel().tolist() for x in inputs]

    def _request(self, method: Callable[..., Any], *arguments: Any) -> Any:
        """Return the output of one request, even if it has Python's tokens for NaN or infinity."""
        from requests import JSONDecodeError

        try:
            return method(*arguments, self.config)
        except JSONDecodeError as error:
            text = _PYTHON_TOKEN.sub(lambda match: _JSON_TOKENS[match[0]], error.doc)
            try:
                return json.loads(text)["output"]
            except ValueError:
                raise error from None

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        """Make every error fatal, except one that the model reports with a type of its own."""
        # Every error of `requests` is an OSError, including a truncated response.
        try:
            yield
        except OSError as error:
            raise SolverUnreachableError(
                f"No valid reply from the UM-Bridge server at {self.url}: {error}"
            ) from error
        except Exception as error:
            reported = _REPORTED_ERROR.match(str(error))
            if reported and reported[1] not in _PROTOCOL_ERRORS:
                raise
            raise SolverProtocolError(
                f"The request to the UM-Bridge model {self.__name__!r} at {self.url} failed: "
                f"{error!r}"
            ) from error


def _is_serializable(arrays: Sequence[np.ndarray]) -> bool:
    """Return whether all values are finite: `requests` raises OSError for NaN or infinity."""
    return all(np.isfinite(x).all() for x in arrays)


def _to_array(values: list[float | None]) -> np.ndarray:
    """Convert a response, in which strict JSON writes NaN as null, to an array."""
    return np.array(values, dtype=float)


def _unwrap_single(values: Sequence[Any]) -> Any:
    return values if len(values) > 1 else values[0]
