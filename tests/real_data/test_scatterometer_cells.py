"""The ambiguous winds of real scatterometer cells, against quadrature."""

import numpy as np
import pymc as pm
import pytest

import pymc_inverse as pmi
from pymc_inverse.wind import cmod5n
from tests.support import assert_mean, get_shared_file, sample_step

BEAMS = ("fore", "mid", "aft")
# Wider than the instrument's noise, so that the ambiguities keep enough mass to be counted.
PRIOR_SD, NOISE_DB = 8.0, 0.5


def read_table(name):
    return np.genfromtxt(get_shared_file(f"wind/{name}.csv"), delimiter=",", names=True)


@pytest.mark.slow
@pytest.mark.parametrize("index", range(15))
def test_mode_weights_match_quadrature(index):
    cell = read_table("ascat_20121102_collocated_15cells")[index]
    incidence, azimuth, measured = (
        np.array([cell[f"{column}_{beam}"] for beam in BEAMS])
        for column in ("inc", "azi", "sigma0_dB")
    )

    def backscatter(wind):
        east, north = wind[..., :1], wind[..., 1:]
        phi = np.degrees(np.arctan2(east, north)) - azimuth
        return 10 * np.log10(cmod5n(np.hypot(east, north), phi, incidence))

    with pm.Model():
        wind = pm.Normal("wind", 0, PRIOR_SD, shape=2)
        pm.Normal("sigma0", pmi.ForwardModel(backscatter, (3,))(wind), NOISE_DB, observed=measured)
        idata = sample_step(pmi.ModeJump(), draws=1500)

    axis = np.linspace(-15, 15, 600)
    grid = np.stack(np.meshgrid(axis, axis), axis=-1)
    misfit = ((backscatter(grid) - measured) ** 2).sum(axis=-1) / NOISE_DB**2
    density = np.exp(-misfit / 2 - (grid**2).sum(axis=-1) / PRIOR_SD**2 / 2)
    # The operational direction is where the wind comes from.
    toward = np.radians(cell["dir_1"] + 180)
    operational = np.array([np.sin(toward), np.cos(toward)])
    weight = density[grid @ operational > 0].sum() / density.sum()
    assert 0.05 < weight < 0.95
    assert_mean(idata.posterior["wind"].values @ operational > 0, weight, min_ess=800)
    assert len(np.unique(idata.sample_stats["mode"])) >= 2
