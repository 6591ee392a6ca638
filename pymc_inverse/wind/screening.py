"""Detects sea ice and rain from the backscatter alone.

Sea ice is nearly isotropic, so its backscatter lies near a line in the space of the beams, and
open water lies near the cone. The two are compared by Bayes' rule, as in Belmonte Rivas et al.
(2018). Rain is detected by the distance to the cone, as in Portabella et al. (2012).

References
----------
Belmonte Rivas, Otosaka, Stoffelen and Verhoef (2018). A scatterometer record of sea ice extents and
backscatter: 1992-2016. The Cryosphere 12, 2941-2953.

Portabella, Stoffelen, Lin, Turiel, Verhoef, Verspeek and Ballabrera-Poy (2012). Rain effects on
ASCAT-retrieved winds: toward an improved quality control. IEEE Transactions on Geoscience and
Remote Sensing 50, 2495-2506.
"""

from typing import Literal, NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import dijkstra
from scipy.spatial import KDTree
from scipy.special import logsumexp
from scipy.stats import chi2

from pymc_inverse.wind.cone import SIGMA0_OFFSET, BackscatterModel, ConeFit, fit_cone
from pymc_inverse.wind.flags import FLAG_DTYPE, ScreeningFlag

type Screen = bool | Literal["ice", "rain"]


class _IceClass(NamedTuple):
    """Backscatter in dB is level + slope (incidence - 40) + noise, with each term normal."""

    weight: float
    level: float
    level_sd: float
    slope: float
    slope_sd: float
    noise_sd: float


# The slopes of first-year and multi-year ice follow winter C-band measurements (IEEE TGRS 61, 2023,
# doi:10.1109/TGRS.2023.3315056) and ASCAT data from the Sea of Okhotsk.
_ICE_CLASSES = (
    _IceClass(0.45, -17.0, 3.5, -0.22, 0.04, 0.3),  # first-year ice
    _IceClass(0.2, -12.0, 2.5, -0.17, 0.04, 0.3),  # multi-year ice
    _IceClass(0.25, -16.0, 4.5, -0.21, 0.07, 0.7),  # marginal ice zone
    _IceClass(0.1, -6.0, 4.0, -0.15, 0.08, 0.9),  # ice shelves, which land masks may omit
)
_REFERENCE_INCIDENCE = 40.0
# Regions with no sea ice in any season, as (south, north, west, east) in degrees.
_ICE_FREE_REGIONS = (
    (-50, 40, 0, 360),
    (40, 58, 322, 360),  # the central and eastern North Atlantic
    (40, 52, 170, 235),  # the central and eastern North Pacific
)
# The southernmost open ocean is the Bay of Whales, at 78.73 degrees south. Ice shelves can be as
# anisotropic as water, so their backscatter does not always identify them.
_MIN_OCEAN_LATITUDE = -78.8
# In grid spacings: a cell and the 8 around it.
_NEIGHBOUR_RADIUS = 1.6
# The thresholds on log p(beams | ice) - log p(beams | water). It is clipped before it is averaged.
_MAX_LOG_RATIO = 7.0
_LOCAL_SEED_LOG_RATIO = 5.0
_REGIONAL_SEED_LOG_RATIO = 3.0
_EDGE_LOG_RATIO = -3.0
# This many further neighbourhood means give a regional mean, with an sd of 2.4 grid spacings.
_REGIONAL_PASS_COUNT = 8
# In km. This spans the incidence angles at which the ice line is near the cone.
_MAX_SEED_DISTANCE = 300.0
_RAIN_SQUARED_DISTANCE = 16.0
_MIN_SCALE_SAMPLE_SIZE = 10
_MAX_VARIANCE_SCALE = 9.0
# The Student t density of water already tolerates variances this many times the nominal one.
_TOLERATED_VARIANCE_SCALE = 3.0


def compute_screening_flags(
    screen: Screen,
    forward: BackscatterModel,
    beams: np.ndarray,
    points: np.ndarray,
    segment: np.ndarray,
) -> np.ndarray:
    """Return `ScreeningFlag.ICE`, `ScreeningFlag.RAIN` or 0 for each cell.

    Parameters
    ----------
    screen : bool or {"ice", "rain"}
        The flags to set.
    forward : callable
        The backscatter of open water.
    beams : ndarray, shape (4, cell, beam)
        sigma0, incidence, azimuth and kp, with NaN for a missing beam.
    points : ndarray, shape (cell, 3)
        Geocentric positions in km.
    segment : ndarray, shape (cell,)
        Cells in different segments are not neighbours.
    """
    if not (isinstance(screen, bool | np.bool_ | str) and screen in (True, False, "ice", "rain")):
        raise ValueError(f"screen must be True, False, 'ice' or 'rain', not {screen!r}.")
    flags = np.zeros(len(points), FLAG_DTYPE)
    if not screen:
        return flags
    sigma0, incidence = beams[:2]
    fit = fit_cone(forward, *beams)
    ice_log_density = _compute_ice_log_density(sigma0, incidence)
    x, y, z = points.T
    lat, lon = np.degrees(np.arctan2(z, np.hypot(x, y))), np.degrees(np.arctan2(y, x)) % 360
    ice_log_density[_compute_ice_free_mask(lat, lon)] = -np.inf
    beam_count = np.isfinite(sigma0).sum(axis=1)
    variance_scale = _estimate_variance_scale(fit, ice_log_density, beam_count)
    is_outlier = fit.squared_distance > variance_scale * _RAIN_SQUARED_DISTANCE
    if screen != "ice":
        flags[is_outlier] = ScreeningFlag.RAIN
    if screen != "rain":
        excess_scale = max(variance_scale / _TOLERATED_VARIANCE_SCALE, 1)
        log_ratio = ice_log_density - fit.compute_log_density(excess_scale)
        graph = _build_neighbour_graph(points, segment)
        is_ice = _classify_ice(graph, log_ratio, beam_count, is_outlier)
        flags[is_ice | (lat < _MIN_OCEAN_LATITUDE)] = ScreeningFlag.ICE
    return flags


def _compute_ice_free_mask(lat: np.ndarray, lon: np.ndarray) -> np.ndarray:
    south, north, west, east = np.transpose(_ICE_FREE_REGIONS)[..., None]
    return ((lat >= south) & (lat <= north) & (lon >= west) & (lon <= east)).any(axis=0)


def _estimate_variance_scale(
    fit: ConeFit, ice_log_density: np.ndarray, beam_count: np.ndarray
) -> float:
    """Return the factor by which the swath's errors exceed the nominal variance.

    This keeps a noisy or miscalibrated swath from being screened. It is 1 unless most cells are
    open water.
    """
    is_testable = beam_count > 2
    is_water = is_testable & (fit.compute_log_density() > ice_log_density)
    if is_water.sum() < max(_MIN_SCALE_SAMPLE_SIZE, is_testable.sum() / 2):
        return 1.0
    scale = np.median(fit.squared_distance[is_water] / chi2.median(beam_count[is_water] - 2))
    return float(np.clip(scale, 1, _MAX_VARIANCE_SCALE))


def _build_neighbour_graph(points: np.ndarray, segment: np.ndarray) -> sparse.csr_array:
    """Return the symmetric matrix of the distances between adjacent cells, in km."""
    # A fourth coordinate separates the segments by more than the Earth's diameter.
    tree = KDTree(np.column_stack([points, 1e5 * segment]))
    spacing = min(np.median(tree.query(tree.data, [2])[0]), _MAX_SEED_DISTANCE)
    first, second = tree.query_pairs(_NEIGHBOUR_RADIUS * spacing, output_type="ndarray").T
    distance = np.linalg.norm(points[first] - points[second], axis=1)
    graph = sparse.csr_array((distance, (first, second)), shape=(len(points), len(points)))
    return graph + graph.T


def _classify_ice(
    graph: sparse.csr_array, log_ratio: np.ndarray, beam_count: np.ndarray, is_outlier: np.ndarray
) -> np.ndarray:
    """Return the ice mask, by hysteresis thresholding of the locally averaged `log_ratio`.

    At some incidences and wind directions, water resembles ice. So a cell that slightly favours
    ice counts only if a path of such cells joins it to a seed, where the evidence is strong.
    """
    neighbourhood = (graph > 0) + sparse.eye_array(len(log_ratio))
    # Fewer than three beams fit both models, so the neighbours of those cells decide.
    weights = np.where(beam_count > 2, 1.0, 0.1)
    weight_sums = neighbourhood @ weights

    def compute_local_mean(values: np.ndarray) -> np.ndarray:
        return neighbourhood @ (weights * values) / weight_sums

    local_mean = regional_mean = compute_local_mean(log_ratio.clip(-_MAX_LOG_RATIO, _MAX_LOG_RATIO))
    for _ in range(_REGIONAL_PASS_COUNT):
        regional_mean = compute_local_mean(regional_mean)
    is_seed = (local_mean > _LOCAL_SEED_LOG_RATIO) | (regional_mean > _REGIONAL_SEED_LOG_RATIO)
    is_possible = (log_ratio > _EDGE_LOG_RATIO) | (is_outlier & np.isfinite(log_ratio))
    candidates = np.flatnonzero(is_possible & ((local_mean > 0) | (beam_count < 3)))
    seeds = np.flatnonzero(is_seed[candidates])
    is_ice = np.zeros(len(log_ratio), bool)
    if len(seeds):
        subgraph = graph[candidates][:, candidates]
        distance = dijkstra(subgraph, indices=seeds, min_only=True, limit=_MAX_SEED_DISTANCE)
        is_ice[candidates] = np.isfinite(distance)
    # Cells at the ice edge are partly ice, and those that the ice encloses are too.
    ice_fraction = neighbourhood @ is_ice / neighbourhood.sum(axis=1)
    return (is_possible & (ice_fraction > 0)) | (ice_fraction > 0.75)


def _compute_ice_log_density(sigma0: np.ndarray, incidence: np.ndarray) -> np.ndarray:
    """Return the density of the beams' ``log(sigma0 + SIGMA0_OFFSET)`` over ice."""
    is_valid = np.isfinite(sigma0)
    sigma0 = np.maximum(sigma0, 1e-6)
    decibels, angle = 10 * np.log10(sigma0), np.nan_to_num(incidence - _REFERENCE_INCIDENCE)
    log_jacobian = np.nansum(np.log(10 / np.log(10) * (1 + SIGMA0_OFFSET / sigma0)), axis=1)
    log_densities = []
    for ice in _ICE_CLASSES:
        residual = np.nan_to_num(decibels - ice.level - ice.slope * angle)
        loadings = np.stack([ice.level_sd * is_valid, ice.slope_sd * angle], axis=-1)
        # A missing beam has a residual of 0 and a density of 1.
        noise_variance = np.where(is_valid, ice.noise_sd**2, 1 / (2 * np.pi))
        covariance = loadings @ loadings.mT + noise_variance[..., None] * np.eye(angle.shape[1])
        energy = np.vecdot(residual, np.linalg.solve(covariance, residual[..., None])[..., 0])
        log_determinant = np.linalg.slogdet(2 * np.pi * covariance)[1]
        log_densities.append(np.log(ice.weight) - (energy + log_determinant) / 2)
    return logsumexp(log_densities, axis=0) + log_jacobian
