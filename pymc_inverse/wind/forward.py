"""The likelihood of a wind through a forward model of the backscatter."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from numba import carray
from pytensor.tensor import TensorVariable
from scipy.stats import t as student

from pymc_inverse.runtime.validation import check_positive
from pymc_inverse.steps import SiteLikelihood
from pymc_inverse.wind.cmod import MIN_SPEED, cmod5n, evaluate_cmod5n
from pymc_inverse.wind.series import CosineSeries, evaluate_series
from pymc_inverse.wind.swath import Cells

#: The fastest wind that is searched for, in m/s.
MAX_SPEED = 50.0
# A cell's row holds its number of beams, and then these for each beam.
_SIGMA0, _INCIDENCE, _EAST, _NORTH, _VARIANCE, _STRIDE = range(6)
# The shared vector holds these, and then a cosine series' table, if there is one.
_DEGREES, _FLOOR, _CONSTANT, _TABLE_SIZE, _TABLE = range(5)


@dataclass(frozen=True)
class ForwardLikelihood:
    """Each beam's backscatter is Student t about the forward model's.

    Its scale is ``sqrt((kp² + model_error²) predicted² + floor²)``.

    Parameters
    ----------
    forward : `cmod5n` or CosineSeries
    model_error : float
        The forward model's error, as a fraction. It covers the wind's variation within a cell.
    degrees : float
        The degrees of freedom. Smaller values give an outlying beam less weight.
    floor : float
        The linear backscatter's error at zero wind.

    Examples
    --------
    >>> from pymc_inverse import wind
    >>> likelihood = wind.ForwardLikelihood(wind.CosineSeries.fit(), model_error=0.08)
    """

    forward: Any = cmod5n
    model_error: float = 0.05
    degrees: float = 6.0
    floor: float = 1e-4

    def __post_init__(self) -> None:
        if self.forward is not cmod5n and not isinstance(self.forward, CosineSeries):
            raise TypeError(
                "`forward` must be wind.cmod5n or a wind.CosineSeries. "
                "CosineSeries.fit(function) turns any other model into one."
            )
        if self.model_error != 0:
            check_positive("model_error", self.model_error, maximum=1)
        check_positive("degrees", self.degrees, maximum=1e6)
        check_positive("floor", self.floor)

    def observe(
        self, wind: TensorVariable, cells: Cells, gains: np.ndarray
    ) -> tuple[TensorVariable, SiteLikelihood]:
        """Add the backscatter to the model in context; return its log density, and that by cell.

        `gains` is the (site, beam) calibration: the measurement over the forward model's value.
        """
        site, beam = np.nonzero(np.isfinite(cells.sigma0))
        azimuth, incidence = np.radians(cells.azimuth[site, beam]), cells.incidence[site, beam]
        east, north = wind[site, 0], wind[site, 1]
        speed = pt.sqrt(east**2 + north**2 + MIN_SPEED**2)
        cos_phi = (east * np.sin(azimuth) + north * np.cos(azimuth)) / speed
        if self.forward is cmod5n:
            predicted = evaluate_cmod5n(pt, speed, cos_phi, incidence)
        else:
            table = pt.constant(self.forward.table)
            predicted = evaluate_series(pt, table, speed, cos_phi, pt.constant(incidence))
        variance, gain = cells.kp[site, beam] ** 2 + self.model_error**2, gains[site, beam]
        scale = pt.sqrt(variance * predicted**2 + np.float64(self.floor) ** 2)
        parameters = {"nu": np.float64(self.degrees), "mu": gain * predicted, "sigma": gain * scale}
        observed = cells.sigma0[site, beam]
        pm.modelcontext(None).add_coord("measurement", np.arange(len(observed)))
        sigma0 = pm.StudentT("sigma0", **parameters, observed=observed, dims="measurement")
        calibrated = replace(cells, sigma0=cells.sigma0 / gains)
        return pm.logp(sigma0, observed), self.build_site_likelihood(calibrated)

    def build_site_likelihood(self, cells: Cells) -> SiteLikelihood:
        """Return the likelihood, cell by cell."""
        azimuth, is_valid = np.radians(cells.azimuth), np.isfinite(cells.sigma0)
        variance = cells.kp**2 + self.model_error**2
        beams = np.stack(
            [cells.sigma0, cells.incidence, np.sin(azimuth), np.cos(azimuth), variance], axis=-1
        )
        beams = np.take_along_axis(beams, np.argsort(~is_valid, axis=1)[..., None], axis=1)
        data = np.column_stack([is_valid.sum(axis=1), beams.reshape(len(beams), -1)])
        table = [] if self.forward is cmod5n else self.forward.table
        header = [self.degrees, self.floor, student.logpdf(0, self.degrees), len(table)]
        return SiteLikelihood(_evaluate_cell, data, np.append(header, table), MAX_SPEED)


def _evaluate_cell(data: Any, shared: Any, east: float, north: float) -> float:
    speed, n_beams = np.sqrt(east * east + north * north + MIN_SPEED**2), int(data[0])
    misfits = variances = 1.0
    for beam in range(1, 1 + n_beams * _STRIDE, _STRIDE):
        cos_phi = (east * data[beam + _EAST] + north * data[beam + _NORTH]) / speed
        if shared[_TABLE_SIZE]:
            table = carray(shared, _TABLE + int(shared[_TABLE_SIZE]))[_TABLE:]
            predicted = evaluate_series(np, table, speed, cos_phi, data[beam + _INCIDENCE])
        else:
            predicted = evaluate_cmod5n(np, speed, cos_phi, data[beam + _INCIDENCE])
        variance = data[beam + _VARIANCE] * predicted**2 + shared[_FLOOR] ** 2
        misfits *= 1 + (data[beam + _SIGMA0] - predicted) ** 2 / (variance * shared[_DEGREES])
        variances *= variance
    energy = (shared[_DEGREES] + 1) * np.log(misfits) + np.log(variances)
    return n_beams * shared[_CONSTANT] - energy / 2
