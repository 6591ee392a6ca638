"""Profiles of ozone, NO2, NO3 and aerosol from stellar occultation."""

# This must precede the definition of any kernel.
from pymc_inverse.runtime import numba_cache  # noqa: F401

# isort: split
from pymc_inverse.ozone.batch.scheduling import retrieve_many
from pymc_inverse.ozone.harp import read_harp, write_harp
from pymc_inverse.ozone.likelihood.spectra import Spectra, transmission
from pymc_inverse.ozone.models import model
from pymc_inverse.ozone.physics.geometry import limb_integral, path_weights
from pymc_inverse.ozone.physics.priors import Prior
from pymc_inverse.ozone.physics.response import gaussian_response
from pymc_inverse.ozone.physics.tables import cross_sections, standard_atmosphere
from pymc_inverse.ozone.plots import plot_profiles, plot_spectra
from pymc_inverse.ozone.retrieval import retrieve
from pymc_inverse.ozone.simulation import simulate

__all__ = [
    "Prior",
    "Spectra",
    "cross_sections",
    "gaussian_response",
    "limb_integral",
    "model",
    "path_weights",
    "plot_profiles",
    "plot_spectra",
    "read_harp",
    "retrieve",
    "retrieve_many",
    "simulate",
    "standard_atmosphere",
    "transmission",
    "write_harp",
]
