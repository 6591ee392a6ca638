"""Every public call names its invalid argument, before it compiles or samples anything."""

import numpy as np
import pytest

from pymc_inverse import wind
from pymc_inverse.priors import Vecchia, nearest_parents
from pymc_inverse.steps import SiteLikelihood
from pymc_inverse.wind.swath import read_cells

SWATH = wind.simulate(instrument="ascat", rows=5, cells=range(18, 26), random_seed=0)
MEAN, PARENTS = np.zeros((3, 2)), nearest_parents(np.arange(3.0)[:, None], 1, 1)


def retrieve_with(**variables):
    return wind.retrieve(SWATH.assign(variables))


def build_identity_covariance(sites):
    return np.tile(np.eye(2 * sites.shape[1]), (len(sites), 1, 1))


def build_site_likelihood(data=MEAN, radius=1.0, mixtures=None):
    return SiteLikelihood(print, data, np.empty(0), radius, mixtures)


CASES = {
    "decibels": lambda: retrieve_with(sigma0=10 * np.log10(SWATH["sigma0"])),
    "`sigma0` must be linear": lambda: retrieve_with(
        sigma0=SWATH["sigma0"].where(SWATH["row"] > 0, 9e36)
    ),
    "percent": lambda: retrieve_with(kp=100 * SWATH["kp"]),
    "`kp` must be": lambda: retrieve_with(kp=-SWATH["kp"]),
    "`kp` must hold numbers": lambda: retrieve_with(kp=SWATH["kp"].astype(str)),
    "`incidence` must be degrees": lambda: retrieve_with(incidence=np.radians(SWATH["incidence"])),
    "radians": lambda: retrieve_with(azimuth=np.radians(SWATH["azimuth"])),
    "add 180 degrees": lambda: retrieve_with(azimuth=SWATH["azimuth"] - 180),
    "all are NaN": lambda: retrieve_with(sigma0=SWATH["sigma0"] * np.nan),
    "No beam": lambda: wind.retrieve(SWATH.isel(row=[])),
    "`lat` must be": lambda: retrieve_with(lat=SWATH["lat"] + 90),
    "km apart": lambda: retrieve_with(lat=np.radians(SWATH["lat"]), lon=np.radians(SWATH["lon"])),
    "Fill them": lambda: retrieve_with(
        u_background=SWATH["u_background"].where(SWATH["cell"] < 22)
    ),
    "is in knots": lambda: retrieve_with(v_background=SWATH["v"].assign_attrs(units="knots")),
    "`u_background` must be m/s": lambda: retrieve_with(u_background=SWATH["u"] * np.inf),
    "lacks kp": lambda: wind.retrieve(SWATH.drop_vars("kp")),
    "lacks v_background": lambda: wind.retrieve(SWATH.drop_vars("v_background")),
    "lacks u_background, v_b": lambda: wind.retrieve(
        SWATH.rename(u_background="U_Background", v_background="v background")
    ),
    "lacks beam": lambda: wind.retrieve(SWATH.rename(beam="look")),
    "not str. Read BUFR files with wind.read_bufr": lambda: wind.retrieve("ascat.bufr"),
    "likelihood must be": lambda: wind.model(SWATH, likelihood="network"),
    "prior must be": lambda: wind.model(SWATH, prior={"sd": 1}),
    "errors must be": lambda: wind.model(SWATH, errors=False),
    "beam_calibration must be": lambda: wind.ErrorModel(beam_calibration=-1),
    "regional_error must be": lambda: wind.ErrorModel(regional_error=4),
    "correlated_cells must be": lambda: wind.ErrorModel(correlated_cells=0),
    "min_trough_depth must be": lambda: wind.ErrorModel(min_trough_depth=25),
    "calibration_error .in dB. must be": lambda: wind.simulate(calibration_error=np.nan),
    "correlated_error must be": lambda: wind.simulate(correlated_error=4),
    "correlation_length .in km. must be": lambda: wind.simulate(correlation_length=1e5),
    "`symmetry` must be": lambda: SiteLikelihood(print, MEAN, np.empty(0), 1.0, symmetry=MEAN),
    "draws must be": lambda: wind.retrieve(SWATH, draws=0),
    "chains must be": lambda: wind.retrieve(SWATH, chains=-1),
    "tune must be": lambda: wind.retrieve(SWATH, tune=-1),
    "thin must be": lambda: wind.retrieve(SWATH, thin=0.5),
    "The draws would take": lambda: wind.retrieve(SWATH, draws=10**12),
    "sd must be": lambda: wind.Prior(np.nan, 100, 0.2, 1),
    "length .in km. must be": lambda: wind.Prior(1, 215e3, 0.2, 1),
    "divergent must be": lambda: wind.Prior(1, 100, 20, 1),
    "nugget must be": lambda: wind.Prior(1, 100, 0.2, 0),
    "neighbours must be in": lambda: wind.Prior(1, 100, 0.2, 1, neighbours=10**4),
    "neighbours must be an integer": lambda: wind.Prior.fit(SWATH, neighbours=0),
    "one scene or more": lambda: wind.Prior.fit([]),
    "xarray Dataset, not int": lambda: wind.Prior.fit([1]),
    "`u` must be m/s": lambda: wind.Prior.fit(SWATH.assign(u=SWATH["u"] * 0 - 9999)),
    "model_error must be": lambda: wind.ForwardLikelihood(model_error=5),
    "noise must be": lambda: wind.InverseLikelihood(noise=-1),
    "rows must be in": lambda: wind.simulate(rows=10**9),
    "rows must be an integer": lambda: wind.simulate(rows=0),
    "start must be": lambda: wind.simulate(start=(np.nan, 0)),
    "its own number": lambda: wind.simulate(cells=[3, 3]),
    "`cells` must give": lambda: wind.simulate(cells=[]),
    "most_land must be": lambda: wind.read_bufr("ascat.bufr", most_land=2),
    "least_probability must be": lambda: wind.plot_winds({}, least_probability=5),
    "no 'retrieval' group": lambda: wind.plot_winds(SWATH),
    "`points` must be": lambda: nearest_parents(np.arange(3.0), 1, 1),
    "`mean` must be": lambda: Vecchia.build(MEAN * np.nan, PARENTS, build_identity_covariance),
    "only earlier sites": lambda: Vecchia.build(MEAN, PARENTS + 1, build_identity_covariance),
    "`covariance` must return": lambda: Vecchia.build(MEAN, PARENTS, lambda sites: np.eye(2)),
    "positive definite. If": lambda: Vecchia.build(
        MEAN, PARENTS, lambda sites: build_identity_covariance(sites) - 0.6
    ),
    "not finite and": lambda: Vecchia.build(
        MEAN, PARENTS, lambda sites: build_identity_covariance(sites) * np.nan
    ),
    "a row for each site": lambda: build_site_likelihood(data=np.zeros(3)),
    "`radius` must be": lambda: build_site_likelihood(radius=0),
    "`mixtures` must be": lambda: build_site_likelihood(mixtures=np.ones((2, 1, 6))),
    "definite precisions": lambda: build_site_likelihood(mixtures=np.ones((3, 1, 6))),
}


@pytest.mark.parametrize("message", CASES)
def test_error_names_invalid_argument(message):
    with pytest.raises((ValueError, TypeError), match=message):
        CASES[message]()


@pytest.mark.parametrize("rows", [slice(None), slice(None, None, -1), [2]])
def test_simulated_azimuth_independent_of_row_order(rows):
    simulated = wind.simulate(SWATH.isel(row=rows), instrument="ascat", heading=165)
    differences = np.radians(simulated["azimuth"] - SWATH["azimuth"])
    assert (np.cos(differences) > 0.99).all()
    assert len(read_cells(simulated).sigma0) == simulated["lat"].size
