import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pytest
import xarray as xr

from pymc_inverse import ozone
from pymc_inverse.ozone.batch.job import Job
from pymc_inverse.ozone.optics import Options
from tests.ozone.cases import simulate_small

HERE = Path(__file__).parent
OCCULTATIONS = {
    "a/1": simulate_small(1, altitude=[25, 35, 45]),
    "A/1": simulate_small(2, altitude=[22, 30], pixel_count=40),
}
OPTIONS = {"ess": 100, "cores": 1, "random_seed": 3, "progressbar": False}


@cache
def retrieve_reference():
    return ozone.retrieve_many(OCCULTATIONS, **OPTIONS)


def read_contents(directory):
    return {file.name: file.read_bytes() for file in directory.iterdir() if file.suffix != ".lock"}


def test_summaries_are_padded_and_reach_the_ess():
    batch = retrieve_reference()
    np.testing.assert_array_equal(batch.altitude, [[25, 35, 45], [22, 30, np.nan]])
    assert batch.least_ess.min() >= 100 and batch["O3"].attrs["units"] == "cm-3"
    one = batch.sel(occultation="a/1")
    assert np.abs((one["O3"] - OCCULTATIONS["a/1"]["true_O3"].values) / one["O3_sd"]).max() < 4


def test_result_is_independent_of_order_and_workers():
    reordered = dict(reversed(OCCULTATIONS.items()))
    with ThreadPoolExecutor(2) as threads:
        for workers in ({"cores": 2}, {"executor": threads}):
            actual = ozone.retrieve_many(reordered, **OPTIONS | workers)
            xr.testing.assert_equal(
                actual.sel(occultation=list(OCCULTATIONS)), retrieve_reference()
            )


@pytest.mark.slow
def test_dask_result_equals_serial_result():
    distributed = pytest.importorskip("distributed")
    options = {"n_workers": 1, "threads_per_worker": 2, "dashboard_address": None}
    with distributed.Client(host="127.0.0.1", **options) as client:
        xr.testing.assert_equal(
            ozone.retrieve_many(OCCULTATIONS, executor=client, **OPTIONS), retrieve_reference()
        )


def test_failed_occultation_is_reported_and_retried(tmp_path, monkeypatch):
    bad = {"a/1": OCCULTATIONS["a/1"].assign(transmission_sd=0.0), "gone": tmp_path / "gone.nc"}
    with pytest.warns(UserWarning, match="2 of 3 occultations failed.*must be positive"):
        first = ozone.retrieve_many(OCCULTATIONS | bad, tmp_path / "day", **OPTIONS)
    assert [bool(error) for error in first.error.values] == [True, False, True]
    assert first["O3"].notnull().sum("ray").values.tolist() == [0, 2, 0]

    names, original = [], Job.retrieve
    monkeypatch.setattr(Job, "retrieve", lambda *args: names.append(args[1]) or original(*args))
    again = ozone.retrieve_many(OCCULTATIONS, tmp_path / "day", **OPTIONS | {"random_seed": None})
    assert names == ["a/1"]
    xr.testing.assert_equal(again, retrieve_reference())


def test_interrupt_keeps_finished_results(tmp_path):
    def interrupt():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        ozone.retrieve_many(OCCULTATIONS | {"A/1": interrupt}, tmp_path, keep_draws=True, **OPTIONS)
    [file] = tmp_path.glob("*.nc")
    draws = xr.load_datatree(file).posterior["O3"]
    plt.close(ozone.plot_profiles(xr.load_datatree(file)).get_viz("figure"))
    np.testing.assert_allclose(draws.mean(("chain", "draw")), retrieve_reference()["O3"][0])


@pytest.mark.parametrize("plot", [ozone.plot_profiles, ozone.plot_spectra])
def test_plots_refuse_summaries_with_a_clear_error(plot):
    stored = xr.load_datatree(next((HERE / "day_version_1").glob("*.nc")))
    for result in (retrieve_reference(), retrieve_reference().isel(occultation=0), stored):
        with pytest.raises(ValueError, match=r"`result` has no .*`ozone.retrieve`"):
            plot(result)


def test_harp_time_and_location_are_kept():
    batch = ozone.retrieve_many([HERE / "harp_level_1.nc", OCCULTATIONS["A/1"]], **OPTIONS)
    assert batch.occultation.values.tolist() == ["harp_level_1", "1"]
    assert batch.latitude[0, 0] == 45.3 and batch.orbit_index[0] == 1234
    assert batch.datetime_start[0].notnull().all() and batch.latitude[1].isnull().all()
    batch.to_netcdf()


@pytest.fixture
def stored(tmp_path):
    """A directory of format version 1, and the file that it was retrieved from."""
    return [HERE / "harp_level_1.nc"], Path(shutil.copytree(HERE / "day_version_1", tmp_path / "d"))


def test_format_1_directory_resumes(stored, monkeypatch):
    monkeypatch.delattr(Job, "retrieve")
    batch = ozone.retrieve_many(*stored, **OPTIONS)
    assert batch.error.item() == "" and batch["O3"].shape == (1, 4) and (batch["O3"] > 0).all()


@pytest.fixture
def stored_refracted(tmp_path):
    """A directory of format 1 whose rays are refracted, and the file that it was retrieved from."""
    directory = shutil.copytree(HERE / "refracted_version_1", tmp_path / "refracted")
    return HERE / "harp_level_1.nc", directory


def test_format_1_directory_opens_but_takes_no_corrected_result(stored_refracted):
    source, directory = stored_refracted
    before, [file] = read_contents(directory), directory.glob("*.nc")
    with pytest.warns(UserWarning) as caught:
        batch = ozone.retrieve_many({"harp_level_1": source, "new": source}, directory, **OPTIONS)
    assert "1 results" in str(caught[0].message) and "have format 1" in str(caught[0].message)
    for name, values in xr.load_dataset(file, group="summary").items():
        np.testing.assert_equal(batch[name].values[0], values.values)
    assert "Give a new path" in batch["error"].item(1) and read_contents(directory) == before
    with pytest.raises(ValueError, match="dilution was False and is now True"):
        ozone.retrieve_many([source], directory, dilution=True, **OPTIONS)


def test_format_1_directory_continues_with_its_own_model_on_request(stored_refracted):
    source, directory = stored_refracted
    options = OPTIONS | {"dilution": False, "scintillation": False}
    batch = ozone.retrieve_many({"harp_level_1": source, "new": source}, directory, **options)
    assert "dilution" not in batch and (batch["error"] == "").all()
    stored_ozone, new_ozone = batch["O3"]
    # Two means with an ESS of 100 each.
    assert (abs(new_ozone - stored_ozone) < 5 * np.sqrt(2 / 100) * batch["O3_sd"][0]).all()


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.assign(scene_type="twilight"),
        lambda x: x.assign(sensor_altitude=700.0),
        lambda x: x.assign(reference_transmission=1.0),
    ],
)
def test_fingerprint_includes_inputs_of_correction(change):
    job = Job("joint", Options(), 100, None, 2, None, False)
    occultation = ozone.read_harp(HERE / "harp_level_1.nc")
    assert job.compute_identity(job.read_occultation(occultation)) != job.compute_identity(
        job.read_occultation(change(occultation))
    )


def test_directory_keeps_initial_refraction(stored, monkeypatch):
    seen = []
    monkeypatch.setattr(Job, "retrieve", lambda job, *_: seen.append(job.options.refraction) or "")
    ozone.retrieve_many({"new": stored[0][0]}, stored[1], **OPTIONS)
    assert seen == [False]
    job = Job("joint", Options(), 100, None, 2, None, False)
    assert (
        len(
            {
                job.compute_identity(
                    job.read_occultation(OCCULTATIONS["a/1"].assign_attrs(refraction=x))
                )
                for x in (0, 1)
            }
        )
        == 2
    )


@pytest.mark.parametrize(
    "change",
    [
        {"method": "two_step"},
        {"ess": 200},
        {"random_seed": 4},
        {"refraction": True},
        {"priors": {"O3": ozone.Prior(sd=0.5)}},
        {"cross_sections": {"NO3": 1.01 * ozone.cross_sections()["NO3"]}},
    ],
    ids=lambda change: next(iter(change)),
)
def test_other_settings_are_refused(stored, change):
    before = read_contents(stored[1])
    with pytest.raises(ValueError, match=f"other settings: {next(iter(change))} was"):
        ozone.retrieve_many(*stored, **OPTIONS | change)
    assert read_contents(stored[1]) == before


def test_other_data_and_foreign_files_are_not_modified(stored, tmp_path):
    sources, directory = stored
    with pytest.raises(ValueError, match="from other data"):
        ozone.retrieve_many({"harp_level_1": OCCULTATIONS["A/1"]}, directory, **OPTIONS)
    [file] = directory.glob("*.nc")
    file.write_text("notes")
    for path in (directory, tmp_path, file):
        with pytest.raises(FileExistsError, match="not modified"):
            ozone.retrieve_many(sources, path, **OPTIONS)
    assert file.read_text() == "notes"
    [settings] = directory.glob("*.json")
    settings.write_text(json.dumps({"format_version": 3}))
    with pytest.raises(ValueError, match="upgrade"):
        ozone.retrieve_many(sources, directory, **OPTIONS)


def test_two_files_of_one_name_are_refused():
    with pytest.raises(ValueError, match="have the name 'x'"):
        ozone.retrieve_many(["monday/x.nc", "tuesday/x.nc"])
