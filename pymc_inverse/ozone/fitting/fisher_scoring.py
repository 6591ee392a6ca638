"""The posterior's mode and curvature, by Fisher scoring, for the chains to start from.

The data reach the profiles only through a few line densities on each ray. That gives the full
curvature at the cost of a few gradients, where the general search for a mode needs thousands.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import linalg

from pymc_inverse.ozone.likelihood.kernels import compute_blurred_misfit, compute_misfit
from pymc_inverse.ozone.optics import Optics

_MAX_STEPS = 100
# A gain in log density that is negligible beside that of a typical draw.
_LOG_DENSITY_TOLERANCE = 0.1
# A squared signal-to-noise ratio below which a ray's direction is left to the prior.
_MIN_INFORMATION = 1e-3
# The linearised profile is inaccurate beyond this change in its logarithm.
_MAX_LOG_STEP = 2.0


class ColumnMap(NamedTuple):
    """An affine map of each ray's line densities: (ray, absorber, absorber) and (ray, absorber)."""

    matrix: np.ndarray
    offset: np.ndarray

    def apply(self, columns: np.ndarray) -> np.ndarray:
        """Return the mapped line densities."""
        return self.offset + np.matvec(self.matrix, columns)


class WeightedSpectra(NamedTuple):
    """The likelihood ``data ~ N(gain * transmission, 1)``, after any map of the line densities."""

    data: np.ndarray
    gain: np.ndarray
    column_map: ColumnMap | None = None


class LineDensities(NamedTuple):
    """Each ray's likelihood as ``whitened[ray] ~ N(roots[ray] @ line densities, I)``.

    The root of the precision stands for the covariance, as it stays finite for a species that a ray
    does not constrain. `fitted` and `covariance` are NaN there.
    """

    whitened: np.ndarray
    roots: np.ndarray
    fitted: np.ndarray
    covariance: np.ndarray


def find_mode(fit: Fit, start: np.ndarray | None = None) -> np.ndarray:
    """Return the white noise at the posterior mode; `start` itself if that is close enough."""
    white = np.zeros(fit.ends[-1]) if start is None else start
    cost, gradient = fit.compute_cost(white)
    for _ in range(_MAX_STEPS):
        jacobian = fit.compute_jacobian(white)
        inner = linalg.cho_factor(np.eye(len(jacobian)) + jacobian @ jacobian.T)
        step = linalg.cho_solve(inner, jacobian @ gradient) @ jacobian - gradient
        if -gradient @ step < 2 * _LOG_DENSITY_TOLERANCE:
            break
        step *= min(1.0, _MAX_LOG_STEP / np.abs(fit.unwhiten(step)).max())
        trials = ((white + step / 2**k, *fit.compute_cost(white + step / 2**k)) for k in range(20))
        if (accepted := next((trial for trial in trials if trial[1] < cost), None)) is None:
            break
        white, cost, gradient = accepted
    return white


class Fit:
    """The model in NumPy, with its Fisher information. `species` orders the free variables."""

    def __init__(
        self,
        optics: Optics,
        likelihood: WeightedSpectra | LineDensities,
        species: Sequence[str] | None = None,
    ) -> None:
        self.optics, priors = optics, optics.priors
        species = species or [name for name, prior in priors.items() if prior.sd]
        self.free = [optics.species.index(name) for name in species]
        self.roots = [priors[name].compute_root(optics.levels) for name in species]
        self.ends = np.cumsum([root.shape[1] for root in self.roots])
        self.lines, self.column_map = None, None
        if isinstance(likelihood, WeightedSpectra):
            self.data, self.gain, self.column_map = likelihood
            sections = optics.blur(optics.sections)
            self.pairs = (sections * sections[:, None]).reshape(-1, sections.shape[1]).T
        else:
            self.lines, self.line_roots = likelihood, likelihood.roots @ optics.membership

    def compute_columns(self, densities: np.ndarray) -> np.ndarray:
        """Return the line densities that `compute_misfit` takes."""
        columns = self.optics.compute_columns(densities)
        return columns if self.column_map is None else self.column_map.apply(columns)

    def unwhiten(self, white: np.ndarray) -> np.ndarray:
        """Return the free species' log ratios to their medians."""
        return np.array(list(map(np.dot, self.roots, np.split(white, self.ends[:-1]), strict=True)))

    def compute_densities(self, white: np.ndarray) -> np.ndarray:
        """Return the profiles on (species, level)."""
        densities = self.optics.medians.copy()
        densities[self.free] *= np.exp(self.unwhiten(white))
        return densities

    def compute_misfit(self, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the squared residuals, and their gradient in the absorbers' line densities."""
        if self.lines is not None:
            residuals = np.einsum("rjk,rk->rj", self.line_roots, columns) - self.lines.whitened
            return residuals**2, 2 * np.einsum("rjk,rj->rk", self.line_roots, residuals)
        spectra, response = (self.optics.sections, self.data, self.gain), self.optics.response
        if response is None:
            return compute_misfit(columns, *spectra, True)
        return compute_blurred_misfit(columns, *spectra, response.sources, response.weights, True)

    def compute_cost(self, white: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the negative log density, and its gradient."""
        optics, densities = self.optics, self.compute_densities(white)
        misfit, cotangents = self.compute_misfit(self.compute_columns(densities))
        if self.column_map is not None:
            cotangents = np.vecmat(cotangents, self.column_map.matrix)
        rays = np.arange(len(cotangents))
        by_level = [
            densities[i] * optics.pull_back(cotangents, rays, i).sum(axis=0) for i in self.free
        ]
        by_white = map(np.dot, by_level, self.roots, strict=True)
        gradient = white + np.concatenate(list(by_white)) / 2
        return float(misfit.sum() + (white**2).sum()) / 2, gradient

    def compute_jacobian(self, white: np.ndarray) -> np.ndarray:
        """Return a matrix J with few rows, such that J'J is the information about the noise."""
        optics, densities = self.optics, self.compute_densities(white)
        columns = optics.compute_columns(densities)
        if self.lines is None:
            signal = self.gain * optics.attenuate(self.compute_columns(densities))
            information = (signal**2 @ self.pairs).reshape(*columns.shape, -1)
            if self.column_map is not None:
                matrix = self.column_map.matrix
                information = matrix.transpose(0, 2, 1) @ information @ matrix
        else:
            information = self.line_roots.transpose(0, 2, 1) @ self.line_roots
        # In multiples of its species' line density, each absorber's uncertainty is about one.
        units = optics.compute_units(columns)
        squares, axes = np.linalg.eigh(information * units[:, None] * units[:, :, None])
        rays, indices = np.nonzero(squares > _MIN_INFORMATION)
        rows = np.sqrt(squares[rays, indices, None]) * axes[rays, :, indices] / units[rays]
        jacobian = np.hstack(
            [
                (optics.pull_back(rows, rays, owner) * densities[owner]) @ root
                for owner, root in zip(self.free, self.roots, strict=True)
            ]
        )
        # Many rays would otherwise make the search's cost cubic in their number.
        return np.linalg.qr(jacobian, mode="r") if len(jacobian) > jacobian.shape[1] else jacobian
