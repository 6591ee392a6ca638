"""Sequential updates of a posterior, and ensemble Kalman inversion."""

from pymc_inverse.filters.filter import Filter
from pymc_inverse.filters.inversion import ensemble_inversion
from pymc_inverse.filters.localization import taper

__all__ = ["Filter", "ensemble_inversion", "taper"]
