"""Complete scenes: real backscatter from BUFR files, and backscatter simulated from real winds."""

import arviz as az
import numpy as np
import pandas as pd
import pytest

from examples.benchmarks import wind_scenes
from pymc_inverse import wind
from tests.support import get_shared_file

OPTIONS = {"cores": 1, "random_seed": 0, "progressbar": False, "quiet": True}
BEAMS = ("fore", "mid", "aft")


def read_bufr(name):
    pytest.importorskip("eccodes")
    return wind.read_bufr(get_shared_file(f"wind/{name}.bufr"))


def test_bufr_matches_another_decoder():
    swath = read_bufr("asca_139")
    table = pd.read_csv(get_shared_file("wind/ascat_20121031_south_atlantic_sigma0.csv"))
    assert dict(swath.sizes) == {"row": 48, "cell": 42, "beam": 3}
    assert "u_background" not in swath
    actual = {"inc": swath["incidence"], "azi": swath["azimuth"], "kp_pct": 100 * swath["kp"]}
    for column, values in (actual | {"sigma0_dB": 10 * np.log10(swath["sigma0"])}).items():
        np.testing.assert_allclose(
            values.values.reshape(-1, 3), table[[f"{column}_{b}" for b in BEAMS]]
        )
    np.testing.assert_allclose(swath["lon"].values.ravel(), table["lon"])


def test_duplicate_messages_are_read_once(tmp_path):
    single, contents = read_bufr("asel_139"), get_shared_file("wind/asel_139.bufr").read_bytes()
    assert single["sigma0"].sel(cell=slice(1, 21)).isnull().all()  # Brazil, with no land fraction
    (tmp_path / "two").write_bytes(2 * contents)
    assert wind.read_bufr(tmp_path / "two").identical(single)


@pytest.mark.parametrize("likelihood", ["forward", pytest.param("inverse", marks=pytest.mark.slow)])
def test_collocated_cells_match_the_operational_winds(likelihood):
    table = pd.read_csv(get_shared_file("wind/ascat_20121102_collocated_15cells.csv"))
    retrieval = wind.retrieve(read_bufr("asel_139"), likelihood=likelihood, draws=200, **OPTIONS)[
        "retrieval"
    ]
    cells = retrieval.dataset.sel(row=table["row"].to_xarray(), cell=table["cell"].to_xarray())
    np.testing.assert_allclose(cells["lat"], table["lat"])
    first = table["selected"] == 1
    speed, origin = (
        table[f"{name}_1"].where(first, table[f"{name}_2"]) for name in ("speed", "dir")
    )
    mean = cells["v_mean"].values + 1j * cells["u_mean"].values
    angles = np.degrees(np.angle(-mean / np.exp(1j * np.radians(origin))))
    errors = np.sqrt([np.mean((abs(mean) - speed) ** 2), np.mean(angles**2)])
    assert (errors < [0.4, 6]).all()


@pytest.mark.slow
def test_chains_agree_on_a_smooth_field_in_the_south_atlantic():
    result = wind.retrieve(read_bufr("asca_139"), chains=4, draws=200, **OPTIONS)
    retrieval, rhat = (
        result["retrieval"],
        az.rhat(result, var_names="wind")["wind"].max("component"),
    )
    mean = retrieval["u_mean"].values + 1j * retrieval["v_mean"].values
    angles = np.abs(np.degrees(np.angle(mean[1:] / mean[:-1])))[np.abs(mean[1:]) > 3]
    assert (angles < 30).mean() > 0.99
    assert retrieval["u_mean"].mean() > 0  # the westerlies
    assert (rhat < 1.05).mean() > 0.99
    assert (retrieval["disagreement"] < 0.5).all()


SCENES = ["cyclone", "trough", "left 640", "right 80", "right 560"]


@pytest.fixture(scope="module")
def scenes():
    tuned, held_out = wind_scenes.load_scenes(get_shared_file(f"wind/{wind_scenes.ORBIT}").parent)
    return tuned | held_out


def score_swath(swath):
    result = wind.retrieve(swath, draws=100, tune=20, **OPTIONS)
    return wind_scenes.score_retrieval(result["retrieval"], swath)


@pytest.mark.slow
@pytest.mark.parametrize("forecast", [True, False])
@pytest.mark.parametrize("name", SCENES)
def test_skill_on_real_winds(scenes, name, forecast):
    scene = scenes[name]
    scores = score_swath(wind.simulate(scene, instrument="ascat", forecast=forecast, random_seed=0))
    assert scores["skill"] >= (0.98 if forecast else 0.95)
    assert scores["correct_when_confident"] >= 0.9
    if forecast:
        forecast_errors = (scene[f"{c}_background"] - scene[c] for c in "uv")
        assert scores["rms"] < wind_scenes.compute_rms(*forecast_errors) / 2


@pytest.mark.slow
@pytest.mark.parametrize("name", SCENES)
def test_confident_cells_are_correct_despite_systematic_errors(scenes, name):
    """One draw of the errors decides a region's direction once, and at 90% may decide it wrongly.

    So each scene is scored over ten draws, alternately at each end of the range of calibrations.
    """
    scores = pd.DataFrame(
        score_swath(wind_scenes.simulate_with_errors(scenes[name], decibels, False, seed))
        for seed, decibels in enumerate(5 * [0.1, 0.3])
    )
    correct_fraction = (scores["correct_when_confident"] * scores["confident"]).sum()
    assert correct_fraction >= 0.9 * scores["confident"].sum()
    assert scores["confident"].mean() > 1 / 3


@pytest.mark.slow
@pytest.mark.parametrize("calibration_error", [0.1, 0.3])
@pytest.mark.parametrize("name", SCENES)
def test_forecast_keeps_skill_despite_systematic_errors(scenes, name, calibration_error):
    swath = wind_scenes.simulate_with_errors(scenes[name], calibration_error, True, seed=1)
    scores = score_swath(swath)
    assert scores["skill"] >= 0.98
    assert scores["correct_when_confident"] >= 0.9
