"""Plots in ArviZ's conventions. Each draws with Matplotlib and returns a `PlotCollection`."""

from pymc_inverse.plots.field import plot_field, plot_prior_posterior
from pymc_inverse.plots.fit import plot_fit
from pymc_inverse.plots.history import plot_filter
from pymc_inverse.plots.maps import plot_map
from pymc_inverse.plots.modes import plot_modes
from pymc_inverse.plots.regularization import plot_l_curve, plot_stability
from pymc_inverse.plots.retrieval import plot_averaging_kernel, plot_spectrum

__all__ = [
    "plot_averaging_kernel",
    "plot_field",
    "plot_filter",
    "plot_fit",
    "plot_l_curve",
    "plot_map",
    "plot_modes",
    "plot_prior_posterior",
    "plot_spectrum",
    "plot_stability",
]
