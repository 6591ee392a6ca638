"""The fractions of cells that `wind.retrieve` screens, on simulated and real backscatter.

python -m examples.benchmarks.wind_screening              # simulated water and ice
python -m examples.benchmarks.wind_screening 'h101_*.buf' # one swath for each argument
"""

import sys

import numpy as np

from pymc_inverse import wind
from pymc_inverse.wind.flags import format_flag_counts
from pymc_inverse.wind.swath import read_cells
from tests.wind import screening_cases as cases

SCENE_COUNT = 20
ICE_ROW_COUNT = 8


def simulate_screened_mask(instrument, speed, rng, ice_type=None):
    """Return (scene, row, cell) masks. Each scene has its own wind direction and calibration."""
    geometry, masks = cases.build_geometry(instrument), []
    for direction in rng.uniform(0, 2 * np.pi, SCENE_COUNT):
        sigma0 = cases.compute_water_sigma0(geometry, speed, direction)
        if ice_type:
            sigma0[:ICE_ROW_COUNT] = cases.compute_ice_sigma0(geometry, ice_type)[:ICE_ROW_COUNT]
        masks.append(read_cells(cases.build_swath(geometry, sigma0, rng), screen=True).flags != 0)
    return np.array(masks)


def report_simulated():
    rng = np.random.default_rng(2024)
    for instrument in ("ascat", "ers"):
        for speed in (0, 3, 6, 10, 15, 20, 30, 40):
            fractions = simulate_screened_mask(instrument, speed, rng).mean(axis=(1, 2))
            print(
                f"{instrument}, {speed} m/s: {fractions.mean():.2%}, at most {fractions.max():.0%}"
            )
        for ice_type in cases.ICE_TYPES:
            masks = simulate_screened_mask(instrument, 9, rng, ice_type)
            ice, water = masks[:, :ICE_ROW_COUNT].mean(), masks[:, ICE_ROW_COUNT:].mean()
            print(f"{instrument}, {ice_type} ice: {ice:.1%}; adjacent water: {water:.1%}")


def report_real(path):
    swath = wind.read_bufr(path)
    print(f"{path}: {(swath['screening_flag'] == 0).sum().item()} cells with data")
    try:
        print(format_flag_counts(read_cells(swath, screen=True).flags))
    except ValueError as error:
        print(error)


if __name__ == "__main__":
    for path in sys.argv[1:]:
        report_real(path)
    if not sys.argv[1:]:
        report_simulated()
