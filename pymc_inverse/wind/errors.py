"""Calibration errors and spatially correlated errors of the forward model.

A cell's two opposite winds leave the residuals r - d and r + d (see `pairs`). If the residuals of
a region are normal with covariance C, the log odds of the first winds against the second are
``2 dᵀ C⁻¹ r``. C⁻¹ r is r, less the posterior mean of the systematic errors, over the remaining
variance. So one linear solve integrates those errors out of the log odds.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components, laplacian
from scipy.sparse.linalg import splu

from pymc_inverse.runtime.blas import limit_blas_threads
from pymc_inverse.runtime.validation import check_positive
from pymc_inverse.wind.forward import ForwardLikelihood
from pymc_inverse.wind.pairs import (
    BEAM_COUNT,
    REFERENCE_SPACING,
    AmbiguityPairs,
    compute_axis_variation,
    find_neighbours,
    find_speed_troughs,
    fit_ambiguity_pairs,
)
from pymc_inverse.wind.swath import EARTH_RADIUS, Cells, SiteLayout

#: The natural logarithm of a factor of 1 dB.
LOG_PER_DECIBEL = float(np.log(10) / 10)
# ASCAT's backscatter less CMOD5.N's in dB, as a polynomial in degrees of incidence. These are the
# coefficients of the correction known as CMOD5na (Verspeek et al. 2012), fitted from 27 to 64.
_INCIDENCE_BIAS = np.polynomial.Polynomial(
    [5.7236425879, -0.4226930560, 0.0105605079, -0.0000864832]
)
_INCIDENCE_RANGE = 27.0, 64.0
# The correlation length of the calibration across the track, in degrees of incidence.
_CALIBRATION_LENGTH = 8.0
# The degrees of freedom of the Student t weights that discount rain and fronts.
_OUTLIER_DEGREES = 4.0
_REWEIGHTING_COUNT = 3
# In m/s: the speed below which a cell's log odds fade out, and the rms difference between
# neighbouring winds that noise and smooth flow explain.
_CALM_SPEED, _SMOOTH_VARIATION = 1.0, 1.0


class ErrorEstimate(NamedTuple):
    """What the residuals of n cells say about the errors and about the winds.

    Attributes
    ----------
    gains : ndarray, shape (n, beam)
        The posterior mean calibration: the measured backscatter over the forward model's.
    pairs : AmbiguityPairs
        The two opposite winds that fit the calibrated backscatter.
    log_odds : ndarray, shape (n,)
        Each cell's term in the log odds of the first winds of a region against the second.
    front_variances : ndarray, shape (n,)
        What the prior's conditional variance of each wind component gains at fronts, in m²/s².
    """

    gains: np.ndarray
    pairs: AmbiguityPairs
    log_odds: np.ndarray
    front_variances: np.ndarray

    def compute_symmetry(self) -> np.ndarray:
        """Return the `symmetry` of a `SiteLikelihood` that gives the two winds `log_odds`."""
        scales = self.log_odds / (self.pairs.speeds**2 + _CALM_SPEED**2) / 2
        gradients = scales[:, None] * self.pairs.half_differences
        return np.column_stack([self.pairs.midpoints, gradients])


@dataclass(frozen=True)
class ErrorModel:
    """The prior of the backscatter's errors that are shared between cells.

    Parameters
    ----------
    beam_calibration : float, default 0.2
        The sd in dB of each antenna's gain.
    cell_calibration : float, default 0.05
        The sd in dB of the gain's variation across the track, for each antenna.
    incidence_bias : float, default 1
        The sd of an unknown multiple of the published bias of CMOD5.N against ASCAT, which
        reaches -0.7 dB at the highest incidence. Real ASCAT data have a multiple near 1.
    regional_error : float, default 0.04
        The sd of the forward model's large-scale error, as a fraction of the backscatter.
    regional_length : float, default 400
        The correlation length of that error, in km.
    correlated_cells : float, default 10
        The number of 25 km cells that share one value of the remaining, small-scale error. The
        evidence on the sign of a region's wind is divided by it.
    front_scale : float, default 4
        Where neighbouring winds differ by more than 1 m/s even after reversing one, this multiple
        of the excess is added, in quadrature, to the prior's conditional sd. Otherwise a Gaussian
        prior would remove a front by reversing the wind on one side.
    min_trough_depth : float, default 0.25
        The wind often reverses along a line of minimum speed, which looks the same whether it does
        or not. Where the speed on such a line is lower by this fraction than within 150 km on both
        sides, the excess is at least a reversal's jump, twice the speed. 1 disables this.

    References
    ----------
    Verspeek, Stoffelen, Verhoef and Portabella (2012). Improved ASCAT wind retrieval using NWP
    ocean calibration. IEEE Transactions on Geoscience and Remote Sensing.

    Examples
    --------
    >>> from pymc_inverse import wind
    >>> model = wind.model(wind.simulate(rows=3), errors=wind.ErrorModel(beam_calibration=0.3))
    """

    beam_calibration: float = 0.2
    cell_calibration: float = 0.05
    incidence_bias: float = 1.0
    regional_error: float = 0.04
    regional_length: float = 400.0
    correlated_cells: float = 10.0
    front_scale: float = 4.0
    min_trough_depth: float = 0.25

    def __post_init__(self) -> None:
        for name in ("beam_calibration", "cell_calibration", "incidence_bias", "front_scale"):
            check_positive(name, getattr(self, name) or None, maximum=100)
        check_positive("regional_error", self.regional_error, maximum=1)
        check_positive("regional_length (in km)", self.regional_length, maximum=EARTH_RADIUS)
        check_positive("correlated_cells", self.correlated_cells)
        check_positive("min_trough_depth", self.min_trough_depth, maximum=1)

    def estimate(self, cells: Cells, likelihood: ForwardLikelihood) -> ErrorEstimate:
        """Estimate the errors from the residuals under `likelihood`."""
        neighbours, spacing = find_neighbours(cells.layout)
        gain_index, gain_covariance = self._build_calibration_prior(cells)
        precision, variance = self._build_regional_prior(cells.layout, neighbours, spacing)
        log_gains, gains = np.zeros(len(gain_covariance)), np.ones(cells.sigma0.shape)
        beam_count = min(BEAM_COUNT, gains.shape[1])
        # The second pass linearises about the first pass's calibration.
        for _ in range(2):
            calibrated = replace(cells, sigma0=cells.sigma0 / gains)
            pairs = fit_ambiguity_pairs(calibrated, likelihood, neighbours)
            design = sparse.csr_array(
                (
                    pairs.sensitivities[:, :beam_count].ravel(),
                    (np.repeat(np.arange(len(gains)), beam_count), gain_index[:, :beam_count].flat),
                ),
                shape=(len(gains), len(log_gains)),
            )
            with limit_blas_threads():
                log_gains, weighted_residuals = _solve_errors(
                    pairs.residuals.mean(axis=0) + design @ log_gains,
                    np.linalg.norm(pairs.sensitivities, axis=1),
                    design,
                    gain_covariance,
                    precision,
                    variance,
                )
            gains = np.exp(log_gains[gain_index])
        log_odds = (pairs.residuals[1] - pairs.residuals[0]) * weighted_residuals
        excess = (compute_axis_variation(pairs, neighbours) - _SMOOTH_VARIATION).clip(min=0)
        is_trough = find_speed_troughs(pairs, neighbours, spacing, self.min_trough_depth)
        excess = np.maximum(excess, is_trough * 2 * pairs.speeds)
        return ErrorEstimate(gains, pairs, log_odds, (self.front_scale * excess) ** 2)

    def _build_calibration_prior(self, cells: Cells) -> tuple[np.ndarray, np.ndarray]:
        """Return each measurement's index among the log gains, and their covariance."""
        layout, beam_count = cells.layout, cells.sigma0.shape[1]
        columns, column = np.unique(layout.cell, return_inverse=True)
        gain_index = column[:, None] * beam_count + np.arange(beam_count)
        is_valid, gain_count = np.isfinite(cells.sigma0), len(columns) * beam_count
        totals = np.bincount(gain_index[is_valid], cells.incidence[is_valid], gain_count)
        incidence = totals / np.bincount(gain_index[is_valid], minlength=gain_count).clip(min=1)
        # Columns that share a segment are on one side of the track.
        shares_segment = sparse.csr_array((np.ones(len(column)), (column, layout.segment)))
        side = connected_components(shares_segment @ shares_segment.T)[1]
        antenna = (side[:, None] * beam_count + np.arange(beam_count)).ravel()
        correlation = np.exp(-np.abs(incidence[:, None] - incidence) / _CALIBRATION_LENGTH)
        covariance = self.beam_calibration**2 + self.cell_calibration**2 * correlation
        covariance *= antenna[:, None] == antenna
        bias = self.incidence_bias * _INCIDENCE_BIAS(incidence.clip(*_INCIDENCE_RANGE))
        return gain_index, LOG_PER_DECIBEL**2 * (covariance + np.outer(bias, bias))

    def _build_regional_prior(
        self, layout: SiteLayout, neighbours: np.ndarray, spacing: float
    ) -> tuple[sparse.csr_array, np.ndarray]:
        """Return the regional error's precision, and each site's inflated small-scale variance.

        The precision discretises ``(1 - length² ∇²) / (sd length)²`` on the graph of neighbours.
        """
        site_count = len(neighbours)
        rows = np.repeat(np.arange(site_count), neighbours.shape[1])
        # With weights of 1/3, the graph Laplacian of eight neighbours tends to minus ∇².
        adjacency = sparse.csr_array(
            (np.full(rows.size, 1 / 6), (rows, neighbours.ravel())), shape=(site_count,) * 2
        )
        identity = sparse.eye_array(site_count) * (spacing / self.regional_length) ** 2
        precision = (laplacian(adjacency + adjacency.T) + identity) / self.regional_error**2
        correlated_cells = self.correlated_cells * (REFERENCE_SPACING / spacing) ** 2
        segment_sizes = np.bincount(layout.segment)[layout.segment]
        return precision.tocsr(), np.minimum(correlated_cells, segment_sizes).clip(min=1)


def _solve_errors(
    residuals: np.ndarray,
    scales: np.ndarray,
    design: sparse.csr_array,
    gain_covariance: np.ndarray,
    regional_precision: sparse.csr_array,
    variances: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the posterior mean of the log gains, and C⁻¹ `residuals`.

    The model is ``residuals = design @ log_gains + scales * regional_error + noise``, where the
    noise has `variances` that are inflated again at outliers.
    """
    dense_design, remainder = np.column_stack([design.toarray(), residuals]), residuals
    for _ in range(_REWEIGHTING_COUNT):
        weights = 1 / (variances * (1 + remainder**2 / _OUTLIER_DEGREES))
        factor = splu((regional_precision + sparse.diags_array(weights * scales**2)).tocsc())
        regional = factor.solve((weights * scales)[:, None] * dense_design)
        projected = dense_design - scales[:, None] * regional
        normal = design.T @ (weights[:, None] * projected)
        system = np.eye(len(normal)) + gain_covariance @ normal[:, :-1]
        log_gains = np.linalg.solve(system, gain_covariance @ normal[:, -1])
        remainder = projected @ np.append(-log_gains, 1)
    return log_gains, weights * remainder
