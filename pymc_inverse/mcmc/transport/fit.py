"""Fits a triangular map to the draws of a chain, by one regression for each coordinate."""

from typing import NamedTuple

import numpy as np
from scipy import linalg
from scipy.special import ndtri

from pymc_inverse.gaussian.autocorrelation import estimate_ess
from pymc_inverse.mcmc.transport.regression import Polynomial, fit_polynomial
from pymc_inverse.mcmc.transport.triangular import Marginal, TransportMap

_MEAN_DEGREE, _MEAN_TERMS, _SCALE_DEGREE, _SCALE_TERMS = 8, 48, 3, 8
# The polynomials extrapolate by this multiple of the draws' range before their inputs saturate.
_EXTRAPOLATION = 1.5
# A chain with a low ESS has not crossed its conditional distribution, so the scale is multiplied by
# ``1 + _INFLATION / ESS``, up to a limit. That lets the next window advance along a ridge.
_INFLATION, _MAX_INFLATION = 6.0, 3.0
# log(|noise| + offset) is a robust response for the log scale; the gain corrects its slope.
_NOISE_OFFSET, _RESPONSE_GAIN = 0.3, 1.5
_POWERS = np.array([0.8, 1.0, 1.15, 1.3, 1.5, 1.75, 2.0])
_MAX_SKEW_RATIO = 0.85  # tanh of the skew
_MIN_SHAPE_DEVIANCE = 12.0
_TAIL_START = 2.5


class _Conditional(NamedTuple):
    """The distribution of one coordinate, given the earlier ones."""

    mean: Polynomial
    log_scale: Polynomial
    shape: tuple[float, float, float]  # the shift, power and skew


def fit_map(points: np.ndarray, order: np.ndarray) -> TransportMap:
    """Fit a map to consecutive draws, conditioning each coordinate on those earlier in `order`."""
    size, centers, scales = len(order), points.mean(axis=0)[order], points.std(axis=0)[order]
    y = np.ascontiguousarray(((points[:, order] - centers) / scales).T)
    linear, marginals = np.zeros((size, size)), []
    term_starts, operands, coefficients = [0], [], []
    for i in range(size):
        mean, log_scale, shape = _fit_conditional(y[:i], y[i])
        linear[i, :i] = mean.coefficients[1 : 1 + i]
        for polynomial in (mean, log_scale):
            # In the map, the products follow all `size` inputs, the earlier terms and a constant.
            offset = size - i + term_starts[-1] + 1
            operands += [[0, 0], *polynomial.operands + offset * (polynomial.operands > i)]
            coefficients += [polynomial.coefficients[0], *polynomial.coefficients[1 + i :]]
            term_starts.append(len(coefficients))
        margin = _EXTRAPOLATION * np.ptp(y[i])
        bounds = y[i].min() - margin, y[i].max() + margin
        scale_bounds = log_scale.fitted.min(), log_scale.fitted.max()
        marginals.append(
            Marginal(centers[i], scales[i], *bounds, *scale_bounds, *shape, _TAIL_START)
        )
    arrays = linear, marginals, term_starts, operands, coefficients
    return TransportMap(np.array(order, dtype=np.int64), *map(np.array, arrays))


def order_by_normality(points: np.ndarray) -> np.ndarray:
    """Return an order in which each coordinate's linear residual is the most Gaussian remaining."""
    residuals = (points - points.mean(axis=0)).T
    scores = _compute_normal_scores(len(points))
    remaining, order = list(range(points.shape[1])), []
    while remaining:
        residuals /= np.linalg.norm(residuals, axis=1, keepdims=True)
        best = int(np.argmax(np.sort(residuals) @ scores))
        order.append(remaining.pop(best))
        pivot, residuals = residuals[best], np.delete(residuals, best, axis=0)
        residuals -= np.outer(residuals @ pivot, pivot)
    return np.array(order)


def order_by_variance(points: np.ndarray, prior_scale: np.ndarray) -> np.ndarray:
    """Return the order of decreasing conditional variance, in units of `prior_scale`."""
    centered = (points - points.mean(axis=0)) / prior_scale
    return np.asarray(linalg.qr(centered, mode="r", pivoting=True)[1])


def _fit_conditional(inputs: np.ndarray, values: np.ndarray) -> _Conditional:
    """Alternate between the weighted regression of the mean and the regression of the log scale."""
    ones, log_scales = np.ones(len(values)), np.zeros(len(values))
    # Until the weights are known, nonlinear terms would fit the largest residuals of a funnel.
    for max_terms in (0, _MEAN_TERMS, _MEAN_TERMS):
        mean = fit_polynomial(inputs, values, np.exp(-log_scales), _MEAN_DEGREE, max_terms, True)
        residuals = values - mean.fitted
        for _ in range(2):
            noise = np.abs(residuals) * np.exp(-log_scales)
            response = log_scales + _RESPONSE_GAIN * np.log(noise / noise.mean() + _NOISE_OFFSET)
            log_scale = fit_polynomial(inputs, response, ones, _SCALE_DEGREE, _SCALE_TERMS, False)
            log_scales = log_scale.fitted
            if not len(log_scale.operands):
                break
    noise = residuals * np.exp(-log_scales)
    ess = estimate_ess(noise[:, None])[0]
    location, scale, power, skew = _fit_shape(noise, ess)
    scale *= min(1 + _INFLATION / ess, _MAX_INFLATION)
    log_scale.coefficients[0] += np.log(scale)
    log_scale.fitted[:] += np.log(scale)
    return _Conditional(mean, log_scale, (location / scale, power, skew))


def _compute_normal_scores(count: int) -> np.ndarray:
    return np.asarray(ndtri((np.arange(count) + 0.5) / count))


def _fit_shape(noise: np.ndarray, ess: float) -> tuple[float, float, float, float]:
    """Return the location, scale, power and skew of a sinh-arcsinh distribution for `noise`.

    For each power, the quantiles are linear in the sinh and cosh of the scaled normal scores.
    """
    angles = _POWERS[:, None] * np.arcsinh(_compute_normal_scores(len(noise)))
    odd, even, quantiles = np.sinh(angles), np.cosh(angles), np.sort(noise)
    even_means = even.mean(axis=1)
    even -= even_means[:, None]
    odd_weights = odd @ quantiles / np.vecdot(odd, odd)
    ratios = np.clip(
        even @ quantiles / np.vecdot(even, even) / odd_weights, -_MAX_SKEW_RATIO, _MAX_SKEW_RATIO
    )
    skews, scales = np.arctanh(ratios), odd_weights * np.sqrt(1 - ratios**2)
    locations = noise.mean() - ratios * odd_weights * even_means
    standardized = (noise - locations[:, None]) / scales[:, None]
    white = np.sinh((np.arcsinh(standardized) - skews[:, None]) / _POWERS[:, None])
    deviances = (white**2 + np.log((1 + standardized**2) / (1 + white**2))).mean(axis=1)
    deviances += 2 * np.log(scales * _POWERS)
    best = np.argmin(deviances)
    gain = 1 + np.log(noise.var()) - deviances[best]
    if gain * ess < _MIN_SHAPE_DEVIANCE:
        return noise.mean(), noise.std(), 1.0, 0.0
    return locations[best], scales[best], _POWERS[best], skews[best]
