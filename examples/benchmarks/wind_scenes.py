"""Real winds for the wind benchmarks, and how a retrieval is scored against them.

The winds are those of Metop-A ASCAT on 28 June 2021 (EUMETSAT OSI SAF / KNMI), with ECMWF's
forecast. They may not ship with the project, and are read from a directory of CSV files, which also
holds real BUFR granules and an orbit of 20 February 2017 (EUMETSAT / H SAF).
"""

from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd

from pymc_inverse import wind

DATA_DIRECTORY = Path(__file__).parents[3] / "shared" / "data" / "wind"
ORBIT = "ascat_20210628_orbit_winds.csv"
_SCENE_FILES = {
    "cyclone": "winds_20210628_south_atlantic_cyclone.csv",
    "trough": "winds_20210628_southern_ocean_trough.csv",
}
_COLUMN_NAMES = {
    "u_ascat": "u",
    "v_ascat": "v",
    "u_ecmwf": "u_background",
    "v_ecmwf": "v_background",
}
_HALVES, _ROWS = {"left": slice(1, 21), "right": slice(22, 42)}, 80


def read_winds(name, directory=DATA_DIRECTORY):
    winds = (
        pd.read_csv(directory / name).set_index(["row", "cell"]).to_xarray().rename(_COLUMN_NAMES)
    )
    return winds.reindex(row=np.arange(winds["row"].min(), winds["row"].max() + 1))


def load_scenes(directory=DATA_DIRECTORY):
    """Return the scenes that the default priors were chosen on, and the others, by name.

    The orbit is cut into half-swaths of 80 rows, of which all are used that are 70% sea and do not
    overlap the cyclone or the trough. Those two, and the left half up to row 799, were tuned on.
    """
    tuned, held_out = {name: read_winds(file, directory) for name, file in _SCENE_FILES.items()}, {}
    orbit, used_rows = (
        read_winds(ORBIT, directory),
        np.concatenate([s["row"] for s in tuned.values()]),
    )
    for half, cells in _HALVES.items():
        for first in range(0, orbit.sizes["row"] - _ROWS + 1, _ROWS):
            scene = orbit.sel(row=slice(first, first + _ROWS - 1), cell=cells)
            overlaps = half == "left" and np.isin(scene["row"], used_rows).any()
            if scene["u"].notnull().mean() >= 0.7 and not overlaps:
                (tuned if half == "left" and first < 800 else held_out)[f"{half} {first}"] = scene
    return tuned, held_out


def simulate_with_errors(scene, calibration_error, forecast, seed):
    """Simulate ASCAT with 5% noise, a 4% error correlated over 100 km, and a calibration error."""
    return wind.simulate(
        scene,
        instrument="ascat",
        forecast=forecast,
        noise=0.05,
        calibration_error=calibration_error,
        correlated_error=0.04,
        random_seed=seed,
    )


def score_retrieval(retrieval, truth):
    """Score a `retrieval` group against the true `u` and `v`.

    Skill is the fraction of cells above 3 m/s whose mean wind is within 90° of the truth. A cell is
    confident if an ambiguity has a probability of 90% or more, and correct if that is the one
    nearest to the truth in direction.
    """
    u, v = truth["u"], truth["v"]
    aligned = retrieval["u_mean"] * u + retrieval["v_mean"] * v > 0
    east, north = retrieval["u_ambiguity"], retrieval["v_ambiguity"]
    alignment = ((east * u + north * v) / np.hypot(east, north)).fillna(-np.inf)
    is_correct, is_confident = (
        alignment.argmax("ambiguity") == 0,
        retrieval["probability"][..., 0] >= 0.9,
    )
    return {
        "skill": float(aligned.where(np.hypot(u, v) > 3).mean()),
        "rms": compute_rms(retrieval["u_mean"] - u, retrieval["v_mean"] - v),
        "confident": float(is_confident.where(u.notnull()).mean()),
        "correct_when_confident": float(is_correct.where(is_confident).mean()),
    }


def count_boundary_cells(retrievals):
    """Compare the last row of each `retrieval` group with the first row of the next.

    Returns the numbers of cells with a wind on both sides, of those whose likeliest ambiguity has
    a probability over 95% on both sides, and of those whose two winds are over 90° apart.
    """
    counts = dict.fromkeys(["total", "confident", "opposite"], 0)
    for earlier, later in pairwise(retrievals):
        rows = earlier.dataset.isel(row=-1, ambiguity=0), later.dataset.isel(row=0, ambiguity=0)
        probability = np.minimum(*(row["probability"].values for row in rows))
        product = sum(np.multiply(*(row[f"{c}_ambiguity"].values for row in rows)) for c in "uv")
        counts["total"] += int(np.isfinite(probability).sum())
        counts["confident"] += int((probability > 0.95).sum())
        counts["opposite"] += int(((probability > 0.95) & (product < 0)).sum())
    return counts


def compute_rms(east, north):
    return float(np.sqrt((east**2 + north**2).mean()))
