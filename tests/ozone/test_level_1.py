"""Default retrievals from HARP files that `gomos_simulator` writes with its own physics."""

import shutil
import subprocess

import numpy as np
import pytest

from pymc_inverse import ozone
from tests.ozone.cases import SPECIES
from tests.ozone.gomos_simulator import (
    add_spikes,
    compute_coverage,
    simulate_level_1,
    write_product,
)

OPTIONS = {"cores": 1, "random_seed": 0, "progressbar": False}


def test_default_retrieval_from_path_holds_truth(tmp_path):
    product, truth = simulate_level_1(0, noise=0.01, ray_step=4.0, pixel_count=200)
    path = write_product(product, tmp_path / "star.nc")
    summary = ozone.retrieve_many([path], **OPTIONS).isel(occultation=0)
    assert summary["error"] == "" and summary["dilution_probability"] > 0.99
    for name in SPECIES:
        errors = (summary[name].values - truth[name].values) / summary[f"{name}_sd"].values
        assert np.abs(errors[truth["altitude"] < 35]).max() < 4


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*occultations have a warning")
@pytest.mark.parametrize("spike_fraction", [0.0, 0.02])
def test_default_intervals_cover_85_to_95_percent(spike_fraction, tmp_path):
    # With 50 occultations, the Monte Carlo error of each species' coverage is at most 2%.
    products, truths = zip(*map(simulate_level_1, range(100, 150)), strict=True)
    for seed, product in enumerate(products if spike_fraction else ()):
        add_spikes(product, spike_fraction, seed)
    paths = [write_product(x, tmp_path / f"{index}.nc") for index, x in enumerate(products)]
    batch = ozone.retrieve_many(paths, **OPTIONS)
    assert (batch["error"] == "").all() and (batch["dilution_probability"] > 0.99).all()
    coverage = np.array([compute_coverage(batch, truths, name) for name in SPECIES])
    means, errors = coverage.mean(axis=1), coverage.std(axis=1, ddof=1) / np.sqrt(len(truths))
    print(f"Coverage of {SPECIES}: {means.round(3)} ± {errors.round(3)}")
    print(f"{int((batch['warning'] != '').sum())} occultations have a warning")
    print(f"Outliers in each occultation: {batch['outliers'].sum('ray').values.astype(int)}")
    assert ((means >= 0.85) & (means <= 0.95)).all()


@pytest.mark.skipif(not shutil.which("harpcheck"), reason="HARP is not installed")
def test_harp_accepts_simulated_product(tmp_path):
    product, _ = simulate_level_1(0, ray_step=10.0, pixel_count=20)
    path, converted = write_product(product, tmp_path / "star.nc"), tmp_path / "converted.nc"
    subprocess.run(["harpcheck", path], check=True)
    subprocess.run(["harpconvert", path, converted], check=True)
    assert ozone.read_harp(converted).equals(ozone.read_harp(path))
