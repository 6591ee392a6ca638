"""A coarse copy of the spectra, in which pixels with similar Jacobians are merged.

It only proposes: delayed acceptance tests each proposal against all the pixels.
"""

import warnings

import numpy as np
from scipy.cluster.vq import kmeans2

from pymc_inverse.ozone.fitting.fisher_scoring import Fit

# The log density is then accurate to about 0.1, and the spectra are a quarter of a gradient's cost.
BIN_COUNT = 112
_KMEANS_ITERATIONS = 5


def build_binned_arrays(fit: Fit, mode: np.ndarray) -> dict[str, np.ndarray]:
    """Return the arrays that turn the model of the pixels into one of bins.

    At the mode, the two have nearly the same gradient and curvature.
    """
    optics, densities = fit.optics, fit.compute_densities(mode)
    columns, is_used = fit.compute_columns(densities), fit.gain.any(axis=0)
    sections, transmission = (
        optics.blur(optics.sections)[:, is_used],
        optics.attenuate(columns)[:, is_used],
    )
    data, gain = fit.data[:, is_used], fit.gain[:, is_used]
    depths = (optics.membership * columns[:, None]) @ sections
    members = _cluster_pixels(transmission[:, None] * depths, gain)

    weights = (gain**2).sum(axis=0)
    sections = (sections * weights) @ members / (weights @ members)
    totals = np.sqrt(gain**2 @ members)
    signal = totals * np.exp(-columns @ sections)
    residuals = ((data - gain * transmission) * gain) @ members / np.where(totals, totals, 1.0)
    # The minimum-norm change in the residuals that restores the gradient after averaging.
    units = (columns @ optics.membership.T)[:, optics.owners]
    missing = units * (fit.compute_misfit(columns)[1] / 2 - (residuals * signal) @ sections.T)
    jacobian = signal[:, None] * sections * units[..., None]
    residuals += (np.linalg.solve(_compute_precision(jacobian), missing[..., None]) * jacobian).sum(
        axis=1
    )

    arrays = {"sections": sections, "measured": signal + residuals, "reference": totals}
    arrays["sd"] = np.ones(totals.shape)
    if optics.response is not None:
        indices = np.arange(sections.shape[1])[:, None]
        arrays |= {"sources": indices, "weights": np.ones(indices.shape)}
    return arrays


def _cluster_pixels(jacobian: np.ndarray, gain: np.ndarray) -> np.ndarray:
    """Group pixels by their Jacobian on (ray, species, pixel); return (pixel, bin) as 0 or 1."""
    # In posterior sds, so that the small differences between aerosol and air are kept. A pixel's
    # noise is omitted, since it does not change what the pixel responds to.
    roots = np.linalg.cholesky(_compute_precision(gain[:, None] * jacobian))
    typical = np.sqrt((gain**2).mean(axis=1))[:, None, None]
    features = np.vstack(typical * np.linalg.inv(roots) @ jacobian).T.copy()
    # Each first centre is the pixel farthest from the others, so that rare pixels get a bin.
    squares, centres = (features**2).sum(axis=1), []
    distances = squares
    for _ in range(BIN_COUNT):
        centres.append(features[pixel := distances.argmax()])
        distances = np.minimum(distances, squares - features @ (2 * centres[-1]) + squares[pixel])
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "One of the clusters is empty")
        labels = kmeans2(features, np.array(centres), _KMEANS_ITERATIONS, minit="matrix")[1]
    return (labels[:, None] == np.unique(labels)).astype(float)


def _compute_precision(jacobian: np.ndarray) -> np.ndarray:
    """Return each ray's information, with a prior that is as wide as each line density."""
    return jacobian @ jacobian.transpose(0, 2, 1) + np.eye(jacobian.shape[1])
