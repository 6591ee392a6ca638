"""Detects outlying pixels, such as cosmic-ray hits and hot columns, and fits without them.

Each pixel is compared with its prediction from the ray's other pixels, under the fitted noise and
with nearly free line densities. So a line of a modelled absorber is not an outlier at any depth.
"""

from typing import NamedTuple

import numpy as np
import xarray as xr
from scipy import ndimage, optimize, stats

from pymc_inverse.ozone.fitting.correction import Correction, fit_correction
from pymc_inverse.ozone.fitting.correlated_noise import CorrelatedNoise
from pymc_inverse.ozone.fitting.fisher_scoring import Fit, WeightedSpectra, find_mode
from pymc_inverse.ozone.occultation import unpack_spectra
from pymc_inverse.ozone.optics import Optics, Options

# The probability that each of the two tests masks anything in spectra that have no outlier.
_FALSE_ALARM_RATE = 1e-3
_MAX_FITS, _MAX_MASK_UPDATES = 5, 6
# In pixels. A run of bad pixels is detected if it is shorter than half of this.
_MEDIAN_WINDOW = 21
# In pixels. Residuals that are large over half of this are a misfit, which must be reported.
_SCALE_WINDOW = 41
# A local scale has a relative error of 18%, so only its excess over this factor is used.
_LOCAL_SCALE_MARGIN = 1.5
# The sd of each line density in the test, in multiples of its prior's.
_PRIOR_INFLATION = 20.0
# In sds. Spikes with these amplitudes overlap the noise, so a threshold leaves some unmasked.
_SMALL_AMPLITUDES = np.arange(2.0, 9.0)
_THRESHOLDS, _MIN_TAIL_SCORE = np.arange(2.0, 8.0, 0.1), 3.5
# In sds: the initial threshold, and the distance from a threshold within which a change is noise.
_INITIAL_THRESHOLD, _THRESHOLD_TOLERANCE = 6.0, 1.0
_MAX_RESIDUAL = 1e6


class OccultationFit(NamedTuple):
    """An occultation with NaN at its outliers, and the fit to its other pixels.

    `is_outlier` is on (ray, pixel). `optics` and `mode` are as in `Correction`, and `columns` are
    the line densities at that mode, on (ray, absorber).
    """

    data: xr.Dataset
    is_outlier: np.ndarray
    optics: Optics
    correction: Correction | None
    mode: np.ndarray
    columns: np.ndarray


def fit_occultation(occultation: xr.Dataset, optics: Optics, options: Options) -> OccultationFit:
    """Alternate between fitting the spectra and testing their pixels, until the mask is stable."""
    if not options.mask_outliers:
        is_outlier = np.zeros(occultation["transmission"].shape, dtype=bool)
        return _fit_masked(occultation, is_outlier, optics, options)
    is_outlier = _find_candidates(occultation)
    for iteration in range(_MAX_FITS):
        fit = _fit_masked(occultation, is_outlier, optics, options)
        is_outlier, is_marginal = _update_mask(occultation, fit)
        is_changed = is_outlier != fit.is_outlier
        if not (is_changed & ~is_marginal if iteration else is_changed).any():
            break
    return fit


def _fit_masked(
    occultation: xr.Dataset, is_outlier: np.ndarray, optics: Optics, options: Options
) -> OccultationFit:
    data = occultation.assign(transmission=occultation["transmission"].where(~is_outlier))
    correction = fit_correction(data, optics, options)
    measured, sd, reference = unpack_spectra(data)
    optics = optics if correction is None else correction.optics
    fit = Fit(optics, WeightedSpectra(measured / sd, reference / sd))
    mode = find_mode(fit) if correction is None else correction.mode
    columns = optics.compute_columns(fit.compute_densities(mode))
    return OccultationFit(data, is_outlier, optics, correction, mode, columns)


def _find_candidates(occultation: xr.Dataset) -> np.ndarray:
    """Return the pixels to omit from the first fit: those far from a running median.

    They may include real absorption lines, which `_update_mask` then restores.
    """
    measured, sd, reference = unpack_spectra(occultation)
    # No scintillation or background takes a transmission out of this range.
    is_candidate = np.abs(measured - reference) > 1 + 2 * reference + _INITIAL_THRESHOLD * sd
    for ray, is_tested in enumerate(np.isfinite(sd) & ~is_candidate):
        values = measured[ray, is_tested]
        medians = ndimage.median_filter(values, _MEDIAN_WINDOW, mode="mirror")
        scores = _rescale((values - medians) / sd[ray, is_tested], np.zeros(len(values), bool))
        is_candidate[ray, is_tested] = np.abs(scores) > _INITIAL_THRESHOLD
    return is_candidate


def _update_mask(occultation: xr.Dataset, fit: OccultationFit) -> tuple[np.ndarray, np.ndarray]:
    """Return the outliers given `fit`, and the pixels whose scores are near their threshold."""
    noise, snr, weights, vectors = _linearize_fit(occultation, fit)
    is_usable, is_outlier = occultation["transmission"].notnull().values, fit.is_outlier
    for _ in range(_MAX_MASK_UPDATES):
        previous = is_outlier
        scores = noise.compute_deleted_residuals(snr, weights, vectors, previous)
        for ray, is_tested in enumerate(is_usable):
            scores[ray, is_tested] = _rescale(scores[ray, is_tested], previous[ray, is_tested])
        upper, lower = (_select_threshold(sign * scores[is_usable]) for sign in (1, -1))
        excess = np.where(scores > 0, scores - upper, -scores - lower)
        is_spike = is_usable & (excess > 0)
        is_outlier = is_spike | (is_usable & _find_hot_columns(scores, is_usable & ~is_spike))
        if np.array_equal(is_outlier, previous):
            break
    return is_outlier, np.abs(excess) < _THRESHOLD_TOLERANCE


def _linearize_fit(
    occultation: xr.Dataset, fit: OccultationFit
) -> tuple[CorrelatedNoise, np.ndarray, np.ndarray, np.ndarray]:
    """Return the noise, and the arrays of its `compute_deleted_residuals` for all usable pixels."""
    measured, sd, reference = unpack_spectra(occultation)
    optics, columns, weights = fit.optics, fit.columns, 1 / sd
    if fit.correction is None:
        noise = CorrelatedNoise.build_zero(len(sd), occultation["wavelength"].values)
        log_factor = np.zeros(sd.shape)
    else:
        noise, log_factor = fit.correction.noise, fit.correction.errors.log_factor
        reference = np.where(weights, fit.correction.fixed_reference, 0.0)
    signal = reference * np.exp(log_factor) * optics.attenuate(columns)
    snr, limit = signal * weights, _MAX_RESIDUAL * sd
    residuals = np.clip(measured - signal, -limit, limit) * weights + snr * log_factor
    jacobian = -snr[..., None] * optics.compute_pixel_sections(columns)
    regressors = jacobian @ optics.compute_prior_scales(columns, _PRIOR_INFLATION)
    return noise, snr, weights, np.concatenate([regressors, residuals[..., None]], axis=-1)


def _rescale(scores: np.ndarray, is_masked: np.ndarray) -> np.ndarray:
    """Divide a row of scores by their robust sd where that exceeds 1.

    An understated `transmission_sd` or a broad misfit then raises the chi-square instead.
    """
    sds = np.abs(scores) / stats.norm.ppf(0.75)
    scale = 1.0 if is_masked.all() else max(1.0, float(np.median(sds[~is_masked])))
    if len(scores) < _SCALE_WINDOW:
        return scores / scale
    local_scale = ndimage.median_filter(sds, _SCALE_WINDOW, mode="mirror")
    return scores / np.maximum(scale, local_scale / _LOCAL_SCALE_MARGIN)


def _compute_bonferroni_threshold(count: int) -> float:
    return float(stats.norm.isf(_FALSE_ALARM_RATE / (2 * count)))


def _has_spikes(scores: np.ndarray) -> bool:
    """Return whether the upper tail of the scores has more values than a normal distribution's."""
    tail = np.sort(scores[scores > _MIN_TAIL_SCORE])[::-1]
    ranks = np.arange(1, len(tail) + 1)
    p_values = stats.binom.sf(ranks - 1, len(scores), stats.norm.sf(tail))
    # Each sign has half of the rate, and the fractions for the ranks sum to less than one.
    return bool((p_values < _FALSE_ALARM_RATE / 2 / (ranks * (ranks + 1))).any())


def _select_threshold(scores: np.ndarray) -> float:
    """Return the score above which a pixel is masked, from a fit of the spikes' amplitudes.

    Above it, a spike is more probable than noise. Small spikes that remain bias the spectra, and
    the masked tail of the noise biases them the other way. So the threshold is lowered further
    until the net bias of the mean is at most one standard error.
    """
    if not _has_spikes(scores):
        return np.inf
    count = len(scores)
    offsets = _THRESHOLDS[:, None] - _SMALL_AMPLITUDES
    observed = np.histogram(scores, _THRESHOLDS)[0]
    expected = count * np.diff(stats.norm.cdf(_THRESHOLDS))
    weights = 1 / np.sqrt(expected + np.maximum(observed - expected, 1.0))
    spike_counts = optimize.nnls(
        np.diff(stats.norm.cdf(offsets), axis=0) * weights[:, None], (observed - expected) * weights
    )[0]
    partial_means = _SMALL_AMPLITUDES * stats.norm.cdf(offsets) - stats.norm.pdf(offsets)
    bias = partial_means @ spike_counts - count * stats.norm.pdf(_THRESHOLDS)
    is_noise = stats.norm.pdf(offsets) @ spike_counts < count * stats.norm.pdf(_THRESHOLDS)
    threshold = _THRESHOLDS[is_noise & (bias <= np.sqrt(count))].max(initial=_THRESHOLDS[0])
    return min(threshold, _compute_bonferroni_threshold(count))


def _find_hot_columns(scores: np.ndarray, is_tested: np.ndarray) -> np.ndarray:
    """Return the wavelengths with an offset that is significant over all rays together."""
    counts = is_tested.sum(axis=0)
    is_hot, has_rays = np.zeros(len(counts), dtype=bool), counts > 1
    if has_rays.any():
        totals = scores.sum(axis=0, where=is_tested)[has_rays] / np.sqrt(counts[has_rays])
        totals = _rescale(totals, is_hot[has_rays])
        is_hot[has_rays] = np.abs(totals) > _compute_bonferroni_threshold(len(totals))
    return is_hot
