"""A magnetotelluric field sounding from the Coompana Province, with a five-layer black box."""

import numba
import numpy as np
import pymc as pm

import pymc_inverse as pmi
from catalog.posterior import DATA_DIRECTORY, Posterior

VACUUM_PERMEABILITY = 4e-7 * np.pi
# An error of 5% in apparent resistivity, and its equivalent in degrees of phase.
ERROR_FLOORS = np.array([[np.log10(1.05)], [1.43]])


@numba.njit(cache=True)
def compute_response(
    resistivities: np.ndarray, thicknesses: np.ndarray, frequencies: np.ndarray
) -> np.ndarray:
    """Return log10 apparent resistivity and phase in degrees, for layers over a half-space."""
    response = np.empty((2, len(frequencies)))
    for index, frequency in enumerate(frequencies):
        k = 2j * np.pi * frequency * VACUUM_PERMEABILITY
        impedance = np.sqrt(k * resistivities[-1])
        for layer in range(len(thicknesses) - 1, -1, -1):
            intrinsic = np.sqrt(k * resistivities[layer])
            tanh = np.tanh(thicknesses[layer] * intrinsic / resistivities[layer])
            impedance = intrinsic * (impedance + intrinsic * tanh) / (intrinsic + impedance * tanh)
        response[0, index] = np.log10(abs(impedance) ** 2 / abs(k))
        response[1, index] = np.degrees(np.angle(impedance))
    return response


def build_sounding() -> Posterior:
    path = DATA_DIRECTORY / "magnetotelluric_coompana.csv"
    columns = np.loadtxt(path, delimiter=",", skiprows=1, unpack=True)
    frequencies, resistivity, resistivity_error, phase, phase_error = columns
    observed = np.stack([np.log10(resistivity), phase])
    errors = np.maximum([resistivity_error / (resistivity * np.log(10)), phase_error], ERROR_FLOORS)
    solve_count = 0

    def solve_sounding(log_resistivity: np.ndarray, log_thickness: np.ndarray) -> np.ndarray:
        nonlocal solve_count
        solve_count += 1
        return compute_response(10**log_resistivity, 10**log_thickness, frequencies)

    with pm.Model(model=None) as model:
        log_resistivity = pm.Uniform("log_resistivity", -1, 4, shape=5)
        log_thickness = pm.Uniform("log_thickness", 0.5, 4.7, shape=4)
        log_error_factor = pm.Uniform("log_error_factor", -1, 1.5)
        mean = pmi.ForwardModel(solve_sounding, observed.shape)(log_resistivity, log_thickness)
        pm.Normal("y", mean, 10**log_error_factor * errors, observed=observed)
    return Posterior(model, get_solve_count=lambda: solve_count)
