"""The spectral inversion: each ray's line densities, with their joint uncertainty."""

from collections.abc import Callable
from functools import partial

import numpy as np
from scipy import optimize

from pymc_inverse.ozone.fitting.correlated_noise import CorrelatedNoise
from pymc_inverse.ozone.fitting.fisher_scoring import LineDensities
from pymc_inverse.ozone.fitting.outliers import OccultationFit
from pymc_inverse.ozone.optics import Optics

# Only to keep the fit finite, each line density has a Gaussian penalty with this relative sd.
_REGULARIZATION_SD = 10.0
# The star is detected on a ray if the fit explains this much more of the misfit than darkness does.
_MIN_SQUARED_SNR = 5.0**2


def fit_line_densities(fit: OccultationFit) -> LineDensities:
    """Fit every ray by least squares, with one effective cross-section for each species.

    That cross-section is the mean along the ray, weighted by the prior's median. The fits are not
    held positive: a negative line density is a fair measurement of a small one.

    A ray that is too dark for a fit of its own still shows that its optical depth is large. Its
    likelihood is linearised about the line densities of the joint `fit`.
    """
    optics, correction, errors = fit.optics, fit.correction, None
    data, sd, reference = (
        fit.data[name].values
        for name in ("transmission", "transmission_sd", "reference_transmission")
    )
    if correction is not None:
        log_factor, background = correction.errors.log_factor, correction.errors.background
        data, reference = data - background, correction.fixed_reference * np.exp(log_factor)
        errors = correction.noise, log_factor, background
    columns = optics.compute_columns(optics.medians)
    units = columns @ optics.membership.T
    inverse = np.divide(1, units, out=np.zeros_like(units), where=units != 0)
    joint_ratios = (fit.columns @ optics.membership.T) * inverse
    rays = []
    for ray, ray_columns in enumerate(columns):
        is_used = np.isfinite(data[ray])
        depths = (optics.membership * ray_columns) @ optics.sections
        scaled = data[ray, is_used] / sd[ray, is_used], reference[ray, is_used] / sd[ray, is_used]
        whiten = errors and partial(_whiten_ray, *errors, ray, is_used, sd[ray, is_used])
        rays.append(_fit_ray(optics, depths, is_used, *scaled, whiten, joint_ratios[ray]))
    whitened, roots, fitted, covariance = map(np.array, zip(*rays, strict=True))
    return LineDensities(
        whitened,
        roots * inverse[:, None],
        fitted * units,
        covariance * units[:, None] * units[:, :, None],
    )


def _whiten_ray(
    noise: CorrelatedNoise,
    log_factor: np.ndarray,
    background: np.ndarray,
    ray: int,
    is_used: np.ndarray,
    sd: np.ndarray,
    snr: np.ndarray,
    misfit: np.ndarray,
    jacobian: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Return a ray's `misfit` without the fitted errors, and its `jacobian`, both whitened."""
    misfit = misfit - snr * log_factor[ray, is_used] - background[ray, is_used] / sd
    padded = np.zeros((1, len(is_used), 3 + jacobian.shape[1]))
    padded[0, is_used] = np.column_stack([snr, 1 / sd, misfit, jacobian])
    white = noise.whiten(padded[..., 0], padded[..., 1], padded[..., 2:], slice(ray, ray + 1))[0]
    return white[0, is_used, 0], white[0, is_used, 1:]


def _fit_ray(
    optics: Optics,
    depths: np.ndarray,
    is_used: np.ndarray,
    data: np.ndarray,
    gain: np.ndarray,
    whiten: Callable[..., tuple[np.ndarray, np.ndarray]] | None,
    joint_ratios: np.ndarray,
) -> tuple[np.ndarray, ...]:
    """Return the parts of `LineDensities` for one ray, in multiples of the prior's."""
    size = len(depths)

    def compute_transmission(ratios: np.ndarray) -> np.ndarray:
        return np.exp(np.minimum(-ratios @ depths, 50.0))

    def compute_residuals(ratios: np.ndarray) -> np.ndarray:
        return np.append(
            gain * optics.blur(compute_transmission(ratios))[is_used] - data,
            (ratios - 1) / _REGULARIZATION_SD,
        )

    def compute_jacobian(ratios: np.ndarray) -> np.ndarray:
        jacobian = -gain * optics.blur(depths * compute_transmission(ratios))[:, is_used]
        return np.vstack([jacobian.T, np.eye(size) / _REGULARIZATION_SD])

    fit = optimize.least_squares(compute_residuals, np.ones(size), compute_jacobian, method="lm")
    is_detected = data @ data - fit.fun[:-size] @ fit.fun[:-size] > _MIN_SQUARED_SNR
    ratios = fit.x if is_detected else joint_ratios
    # The penalty has only chosen where to linearise: it is no part of the likelihood.
    misfit, jacobian = compute_residuals(ratios)[:-size], compute_jacobian(ratios)[:-size]
    if whiten is not None:
        misfit, jacobian = whiten(data + misfit, misfit, jacobian)
    axes, triangle = np.linalg.qr(jacobian)
    whitened, root = np.zeros(size), np.zeros((size, size))
    root[: len(triangle)] = triangle
    whitened[: len(triangle)] = triangle @ ratios - axes.T @ misfit
    fitted, covariance = np.full(size, np.nan), np.full((size, size), np.nan)
    observable = np.flatnonzero(np.abs(root).max(axis=0) > 0)
    lengths = np.linalg.norm(root[:, observable], axis=0)
    if is_detected and len(observable) and np.linalg.cond(root[:, observable] / lengths) < 1e8:
        inverse = np.linalg.pinv(root[:, observable] / lengths) / lengths[:, None]
        fitted[observable] = inverse @ whitened
        covariance[np.ix_(observable, observable)] = inverse @ inverse.T
    return whitened, root, fitted, covariance
