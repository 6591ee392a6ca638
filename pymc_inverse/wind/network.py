"""A mixture density network for the wind in one cell, given its backscatter (Bishop 1994)."""

from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from pymc_inverse.wind.cmod import cmod5n

FORMAT = 1
N_FEATURES = 7
#: A component's weight, speed, direction, two scales and skew.
N_OUTPUTS = 6


def compute_features(sigma0: np.ndarray, incidence: np.ndarray) -> np.ndarray:
    """Return the network's inputs for (n, 3) beams in clockwise order."""
    typical = cmod5n(9.0, 45.0, incidence)
    # Like a logarithm, but defined where noise makes the backscatter negative.
    left, middle, right = (np.arcsinh(sigma0 / 2e-4) - np.arcsinh(typical / 2e-4)).T
    level, sides = (left + middle + right) / 3, (incidence[:, 0] + incidence[:, 2]) / 2
    shape = [2 * (left - right), 2 * middle - left - right]
    angles = [(incidence[:, 1] - 36) / 10, (sides - incidence[:, 1] - 10) / 2]
    return np.column_stack([level, np.exp(level / 2) - 1, *shape, np.hypot(*shape) - 1, *angles])


def predict_components(xp: Any, layers: Any, inputs: Any, training_sd: float) -> tuple[Any, ...]:
    """Run the network with NumPy or JAX.

    Returns (n, K) arrays that describe p(v | s): log weights, the means' two coordinates and the
    precisions' three entries. The second axis of v is the middle beam's azimuth.
    """
    for matrix, bias in layers[:-1]:
        inputs = xp.tanh(inputs @ matrix + bias)
    outputs = (inputs @ layers[-1][0] + layers[-1][1]).reshape(len(inputs), N_OUTPUTS, -1)
    logit, log_speed, angle, radial, across, skew = (outputs[:, k] for k in range(N_OUTPUTS))
    logit = logit - logit.max(axis=1, keepdims=True)
    log_weight = logit - xp.log(xp.exp(logit).sum(axis=1, keepdims=True))
    speed, cos, sin = 9 * xp.exp(log_speed), xp.cos(angle), xp.sin(angle)
    radial, across = xp.exp(radial) / speed, xp.exp(across) / speed
    # Two rows whose squares sum to the likelihood's precision. Adding the training distribution's
    # makes sure that dividing by it later leaves a Gaussian.
    a, b = radial * (cos - skew * sin / 4), radial * (sin + skew * cos / 4)
    c, d = -across * sin, across * cos
    xx, yy = a * a + c * c + training_sd**-2, b * b + d * d + training_sd**-2
    return log_weight, speed * cos, speed * sin, xx, a * b + c * d, yy


@dataclass(frozen=True)
class Network:
    """A trained network. ``examples/wind/train_network.py`` makes one.

    Attributes
    ----------
    layers : tuple of (matrix, bias)
    training_sd : float
        Each component of the training winds was normal with mean zero and this sd, in m/s.
    held_out : ndarray, shape (m, 2)
        The numbers of components that were tried, and the mean log p(v | s) of held-out cells.

    Examples
    --------
    >>> from pymc_inverse import wind
    >>> wind.Network.load().training_sd
    9.0
    """

    layers: tuple[tuple[np.ndarray, np.ndarray], ...]
    training_sd: float
    held_out: np.ndarray

    @property
    def n_components(self) -> int:
        """The number of Gaussians in a cell's mixture."""
        return len(self.layers[-1][1]) // N_OUTPUTS

    @classmethod
    def load(cls, path: str | PathLike[str] | None = None) -> Network:
        """Read a saved network; by default, the one that comes with the package."""
        path = Path(__file__).with_name("network.npz") if path is None else path
        with np.load(path, allow_pickle=False) as saved:
            if saved.get("format") != FORMAT:
                raise ValueError(
                    f"{path} is not a wind network of format {FORMAT}. If a later version of "
                    "pymc-inverse saved it, upgrade."
                )
            layers = tuple(
                (saved[f"matrix_{k}"].astype(float), saved[f"bias_{k}"].astype(float))
                for k in range(saved["n_layers"])
            )
            return cls(layers, float(saved["training_sd"]), saved["held_out"])

    def save(self, path: str | PathLike[str]) -> None:
        """Write the network in NumPy's npz format."""
        arrays: dict[str, Any] = {"format": FORMAT, "n_layers": len(self.layers)}
        for k, (matrix, bias) in enumerate(self.layers):
            arrays |= {f"matrix_{k}": matrix, f"bias_{k}": bias}
        with open(path, "wb") as file:
            np.savez(file, training_sd=self.training_sd, held_out=self.held_out, **arrays)

    def compute_mixtures(
        self, sigma0: np.ndarray, incidence: np.ndarray, azimuth: np.ndarray
    ) -> np.ndarray:
        """Return p(v | s) / p(v) as (n, K, 6) mixtures, given the middle beam's azimuth."""
        inputs = compute_features(sigma0, incidence)
        log_weight, x, y, xx, xy, yy = predict_components(np, self.layers, inputs, self.training_sd)
        cos, sin = np.cos(np.radians(azimuth)), np.sin(np.radians(azimuth))
        rotation = np.moveaxis(np.array([[cos, sin], [-sin, cos]]), -1, 0)[:, None]
        mean = rotation @ np.stack([x, y], axis=-1)[..., None]
        precision = (
            rotation @ np.moveaxis(np.array([[xx, xy], [xy, yy]]), (0, 1), (2, 3)) @ rotation.mT
        )
        quotient = precision - np.eye(2) / self.training_sd**2
        information = precision @ mean
        peak = np.linalg.solve(quotient, information)
        log_amplitude = (
            log_weight + np.log(np.linalg.det(precision)) / 2 + 2 * np.log(self.training_sd)
        )
        log_amplitude += (information * (peak - mean)).sum(axis=(-2, -1)) / 2
        entries = quotient[..., [0, 0, 1], [0, 1, 1]]
        return np.concatenate([log_amplitude[..., None], peak[..., 0], entries], axis=-1)
