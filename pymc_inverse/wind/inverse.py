"""The likelihood of a wind through an inverse model, p(v | s) / p(v)."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.gradient import disconnected_grad
from pytensor.tensor import TensorVariable

from pymc_inverse.runtime.validation import check_positive
from pymc_inverse.steps import SiteLikelihood, find_ambiguities
from pymc_inverse.wind.forward import MAX_SPEED, ForwardLikelihood
from pymc_inverse.wind.network import Network
from pymc_inverse.wind.swath import Cells


@dataclass(frozen=True)
class InverseLikelihood:
    """A network's Gaussian mixture p(v | s), divided by its training distribution p(v).

    The network covers three beams 45° apart, at the incidences of ERS and ASCAT, and the noise of
    its training; it ignores `kp`. Any other cell, such as one that lacks a beam, gets a mixture
    fitted to the default `ForwardLikelihood`.

    Parameters
    ----------
    network : Network, optional
        By default, the one that comes with the package.
    noise : float, default 0
        The sd in m/s of a further error between the field and the wind that the radar measures. A
        mixture observed with noise is the same mixture with that variance added to each
        component's, so the error is integrated out exactly.

    References
    ----------
    Cornford, Csató, Evans and Opper (2004). Bayesian analysis of the scatterometer wind retrieval
    inverse problem: some new approaches. Journal of the Royal Statistical Society B 66, 609-626.

    Examples
    --------
    >>> from pymc_inverse import wind
    >>> model = wind.model(wind.simulate(rows=3), likelihood=wind.InverseLikelihood(noise=0.3))
    """

    network: Network = field(default_factory=Network.load)
    noise: float = 0.0

    def __post_init__(self) -> None:
        check_positive("noise", self.noise or None)

    def observe(
        self, wind: TensorVariable, cells: Cells, gains: np.ndarray
    ) -> tuple[TensorVariable, SiteLikelihood]:
        """Add the likelihood to the model in context; return its logarithm, and that by cell.

        `gains` is the (site, beam) calibration, by which the network's input is divided.
        """
        likelihood = self.build_site_likelihood(replace(cells, sigma0=cells.sigma0 / gains))
        return pm.Potential("backscatter", _compute_log_mixtures(wind, likelihood)), likelihood

    def build_site_likelihood(self, cells: Cells) -> SiteLikelihood:
        """Return the likelihood, cell by cell."""
        is_supported, beams = _select_supported_cells(cells)
        parts = (
            [(is_supported, self.network.compute_mixtures(*beams))] if is_supported.any() else []
        )
        if not is_supported.all():
            forward = ForwardLikelihood().build_site_likelihood(cells)
            others = find_ambiguities(replace(forward, data=forward.data[~is_supported]))
            parts.append((~is_supported, others.mixtures))
        mixtures = np.empty((len(is_supported), max(part.shape[1] for _, part in parts), 6))
        mixtures[:] = -1e6, 0, 0, 1, 0, 1  # padding, of zero amplitude
        for sites, part in parts:
            mixtures[sites, : part.shape[1]] = part
        return SiteLikelihood.from_mixtures(mixtures, MAX_SPEED, self.noise**2)


def _compute_log_mixtures(wind: TensorVariable, likelihood: SiteLikelihood) -> TensorVariable:
    log_amplitude, x, y, xx, xy, yy = np.moveaxis(np.asarray(likelihood.mixtures), -1, 0)
    dx, dy = wind[:, :1] - x, wind[:, 1:] - y
    terms = log_amplitude - (xx * dx**2 + 2 * xy * dx * dy + yy * dy**2) / 2
    maximum = disconnected_grad(terms.max(axis=1, keepdims=True))
    return maximum[:, 0] + pt.log(pt.exp(terms - maximum).sum(axis=1))


def _select_supported_cells(cells: Cells) -> tuple[np.ndarray, tuple[Any, ...]]:
    """Return a mask of cells with the training geometry, and their inputs in clockwise order."""
    if cells.sigma0.shape[1] != 3:
        return np.zeros(len(cells.sigma0), bool), ()
    offsets = np.degrees(np.angle(np.exp(1j * np.radians(cells.azimuth - cells.azimuth[:, :1]))))
    order = np.argsort(offsets, axis=1)
    offsets, sigma0, incidence, azimuth = (
        np.take_along_axis(values, order, axis=1)
        for values in (offsets, cells.sigma0, cells.incidence, cells.azimuth)
    )
    middle, differences = incidence[:, 1], incidence[:, [0, 2]] - incidence[:, 1:2]
    is_supported = (np.abs(np.diff(offsets) - 45) < 4).all(axis=1) & (middle > 17) & (middle < 54.5)
    is_supported &= ((differences > 5) & (differences < 13.5)).all(axis=1)
    is_supported &= np.ptp(differences, axis=1) < 2
    return is_supported, (sigma0[is_supported], incidence[is_supported], azimuth[is_supported, 1])
