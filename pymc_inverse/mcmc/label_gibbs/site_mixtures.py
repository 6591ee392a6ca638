"""Finds the modes (ambiguities) of each site's likelihood, and fits a mixture to them.

The likelihood is scanned along rays from the origin. It may have any shape around the origin, from
sharp lobes to a ring, but should have one main peak on each ray.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp

from pymc_inverse.mcmc.label_gibbs.field import (
    LOG_AMPLITUDE,
    XX,
    XY,
    YY,
    SiteLikelihood,
    Sites,
    X,
    Y,
    evaluate_mixture,
    evaluate_site,
    jit,
    jit_no_allocation,
    smooth_mixtures,
)

N_RAYS = 72
N_AMBIGUITIES = 4
_N_COMPONENTS = 6
_ARC = 2 * np.pi / N_RAYS
# Lengths on a ray, as fractions of the radius: evenly spaced near the origin, then 3% apart.
_LENGTHS = np.sinh(0.03 * np.arange(0.5, 140)) / np.sinh(0.03 * 140)
# The scan along a ray stops this far below the peak's log likelihood.
_MAX_LOG_DROP = 5.0
# The mass of one wide component, which proposes vectors of low likelihood.
_WIDE_WEIGHT = 1e-3
# A tail component is a component smoothed by this many minor-axis sds, with this relative mass.
_TAIL_WIDTH, _TAIL_WEIGHT = 3.5, 0.08
_LOG_MASS, _MEAN, _VARIANCE, _LOG_PEAK, _PEAK = range(5)


class Ambiguities(NamedTuple):
    """Each site's (K, 6) mixture, and its (4, 2) likeliest vectors, best first, padded with NaN."""

    mixtures: np.ndarray
    vectors: np.ndarray


def find_ambiguities(likelihood: SiteLikelihood) -> Ambiguities:
    """Scan every site's likelihood for its peaks, and fit a Gaussian mixture to it.

    Returns
    -------
    mixtures : ndarray, shape (n, K, 6)
        As `SiteLikelihood` takes them. They are the likelihood's own, if it has them.
    vectors : ndarray, shape (n, 4, 2)
        The highest peaks, the highest first, padded with NaN.
    """
    rays = _scan_rays(likelihood.compile_sites(), likelihood.radius * _LENGTHS)
    if not (valid := np.isfinite(rays).all(axis=(1, 2))).all():
        raise ValueError(
            f"The log likelihood of {(~valid).sum()} sites, the first being {valid.argmin()}, is "
            "not finite in some direction at any length. It must allow every direction."
        )
    mixtures = _fit_mixtures(rays) if likelihood.mixtures is None else likelihood.mixtures
    return Ambiguities(mixtures, _find_peaks(rays))


@jit
def _scan_rays(sites: Sites, lengths: np.ndarray) -> np.ndarray:
    """Return the mass, mean, variance and peak on each ray of each site."""
    rays, values = np.empty((len(sites.data), N_RAYS, 5)), np.empty(len(lengths))
    for site in range(len(rays)):
        best = 0
        for j in range(0, len(lengths), 4):
            values[j] = evaluate_site(sites, site, lengths[j], 0.0)
            if values[j] > values[best]:
                best = j
        for ray in range(N_RAYS):
            low, best, high = _bracket_peak(sites, site, ray * _ARC, lengths, best, values)
            _summarize_ray(lengths, values, low, best, high, rays[site, ray])
    return rays


@jit_no_allocation
def _bracket_peak(
    sites: Sites, site: int, angle: float, lengths: np.ndarray, start: int, values: np.ndarray
) -> tuple[int, int, int]:
    """Fill `values` around the peak nearest `start`; return the first, peak and last indices."""
    cos, sin = np.cos(angle), np.sin(angle)
    low = high = best = j = start
    while j >= 0:
        values[j] = evaluate_site(sites, site, lengths[j] * cos, lengths[j] * sin)
        if values[j] > values[best]:
            best = j
        j = -1
        if low > 0 and values[low] >= values[best] - _MAX_LOG_DROP:
            j = low = low - 1
        elif high < len(lengths) - 1 and values[high] >= values[best] - _MAX_LOG_DROP:
            j = high = high + 1
    return low, best, high


@jit_no_allocation
def _summarize_ray(
    lengths: np.ndarray, values: np.ndarray, low: int, best: int, high: int, out: np.ndarray
) -> None:
    mass = first = second = 0.0
    for j in range(low, high + 1):
        spacing = lengths[max(j, 1)] - lengths[max(j, 1) - 1]
        weight = np.exp(values[j] - values[best]) * lengths[j] * spacing
        mass, first = mass + weight, first + weight * lengths[j]
        second += weight * (lengths[j] ** 2 + spacing**2 / 12)
    out[_LOG_MASS], out[_MEAN] = values[best] + np.log(mass * _ARC), first / mass
    out[_VARIANCE] = second / mass - (first / mass) ** 2
    out[_LOG_PEAK], out[_PEAK] = values[best], lengths[best]
    if low < best < high:
        gradient = (values[best + 1] - values[best - 1]) / 2
        curvature = 2 * values[best] - values[best + 1] - values[best - 1]
        if 0 < curvature < np.inf:
            out[_LOG_PEAK] += gradient**2 / curvature / 2
            out[_PEAK] += gradient / curvature * (lengths[best + 1] - lengths[best - 1]) / 2


def _find_peaks(rays: np.ndarray) -> np.ndarray:
    """Return the highest local maxima along each site's ridge, refined by a parabola."""
    ridge, lengths = rays[..., _LOG_PEAK], rays[..., _PEAK]
    # Peaks within 15 degrees of a higher one are artifacts of the scan.
    is_peak = np.ones(ridge.shape, bool)
    for shift in (1, 2, 3):
        is_peak &= (ridge > np.roll(ridge, shift, 1)) & (ridge >= np.roll(ridge, -shift, 1))
    site = np.arange(len(rays))[:, None]
    is_peak[site[:, 0], ridge.argmax(axis=1)] = True
    ray = np.argsort(np.where(is_peak, -ridge, np.inf), axis=1)[:, :N_AMBIGUITIES]
    before, after = (ray - 1) % N_RAYS, (ray + 1) % N_RAYS
    curvature = np.maximum(2 * ridge[site, ray] - ridge[site, before] - ridge[site, after], 1e-12)
    offset = (ridge[site, after] - ridge[site, before]) / (2 * curvature)
    length = lengths[site, ray] + offset * (lengths[site, after] - lengths[site, before]) / 2
    angle = np.where(is_peak[site, ray], (ray + offset) * _ARC, np.nan)
    return length[..., None] * np.stack([np.cos(angle), np.sin(angle)], axis=-1)


def _fit_mixtures(rays: np.ndarray) -> np.ndarray:
    """Fit narrow components to each site's rays, and add two tail components and a wide one."""
    total = logsumexp(rays[..., _LOG_MASS], axis=1)
    narrow = _fit_components(rays, np.exp(rays[..., _LOG_MASS] - total[:, None]) + 1e-30)
    wide = np.zeros((len(rays), 1, 6))
    variance = (rays[..., _MEAN] ** 2 + 9 * rays[..., _VARIANCE]).mean(axis=1, keepdims=True)
    wide[..., LOG_AMPLITUDE] = np.log(_WIDE_WEIGHT / (2 * np.pi * variance))
    wide[..., XX] = wide[..., YY] = 1 / variance

    # Tails are added to the highest component, and to the highest in the opposite half-plane.
    log_amplitudes, means = narrow[..., LOG_AMPLITUDE], narrow[..., [X, Y]]
    site, first = np.arange(len(rays)), log_amplitudes.argmax(axis=1)
    is_aligned = np.einsum("nka,na->nk", means, means[site, first]) > 0
    opposite = (log_amplitudes - 1e3 * is_aligned).argmax(axis=1)
    tails = narrow[site[:, None], np.column_stack([first, opposite])]
    tails = smooth_mixtures(tails, _TAIL_WIDTH**2 / (tails[..., XX] + tails[..., YY]))
    tails[..., LOG_AMPLITUDE] += np.log(_TAIL_WEIGHT)

    mixtures = np.concatenate([narrow, tails, wide], axis=1)
    mixtures[..., LOG_AMPLITUDE] += total[:, None]
    return mixtures


@jit
def _fit_components(rays: np.ndarray, masses: np.ndarray) -> np.ndarray:
    """Run EM on the rays' moments, from sectors that give each weak mode a component."""
    mixtures = np.empty((len(rays), _N_COMPONENTS, 6))
    moments, responsibilities = np.empty((N_RAYS, 6)), np.empty((N_RAYS, _N_COMPONENTS))
    for site in range(len(rays)):
        mass, start, total = masses[site], 0, 0.0
        for ray in range(N_RAYS):
            cos, sin = np.cos(ray * _ARC), np.sin(ray * _ARC)
            length, along = rays[site, ray, _MEAN], rays[site, ray, _VARIANCE]
            across = (length**2 + along) * _ARC**2 / 12
            x, y = length * cos, length * sin
            moments[ray, LOG_AMPLITUDE], moments[ray, X], moments[ray, Y] = 1.0, x, y
            moments[ray, XX] = x * x + along * cos**2 + across * sin**2
            moments[ray, XY] = x * y + (along - across) * cos * sin
            moments[ray, YY] = y * y + along * sin**2 + across * cos**2
            total += mass[ray] ** 0.25
            if mass[ray] < mass[start]:
                start = ray
        responsibilities.fill(1e-40)
        cumulative = 0.0
        for step in range(N_RAYS):
            ray = (start + step) % N_RAYS
            component = min(int(cumulative / total * _N_COMPONENTS), _N_COMPONENTS - 1)
            responsibilities[ray, component] = 1.0
            cumulative += mass[ray] ** 0.25
        _match_moments(moments, mass, responsibilities, mixtures[site])
        for _ in range(8):
            for ray in range(N_RAYS):
                x, y = moments[ray, X], moments[ray, Y]
                evaluate_mixture(mixtures[site], x, y, responsibilities[ray])
            _match_moments(moments, mass, responsibilities, mixtures[site])
    return mixtures


@jit_no_allocation
def _match_moments(
    moments: np.ndarray, mass: np.ndarray, responsibilities: np.ndarray, mixture: np.ndarray
) -> None:
    for k in range(len(mixture)):
        out = mixture[k]
        out.fill(0.0)
        for ray in range(len(moments)):
            weight = mass[ray] * (responsibilities[ray, k] + 1e-100)
            for moment in range(6):
                out[moment] += weight * moments[ray, moment]
        total = out[LOG_AMPLITUDE]
        x, y = out[X] / total, out[Y] / total
        xx, xy, yy = out[XX] / total - x * x, out[XY] / total - x * y, out[YY] / total - y * y
        determinant = xx * yy - xy * xy
        out[LOG_AMPLITUDE] = np.log(total / (2 * np.pi * np.sqrt(determinant)))
        out[X], out[Y] = x, y
        out[XX], out[XY], out[YY] = yy / determinant, -xy / determinant, xx / determinant
