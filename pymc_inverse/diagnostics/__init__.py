"""Diagnostics of information content, approximation error, model fit and convergence."""

from pymc_inverse.diagnostics.approximation.error import approximation_error
from pymc_inverse.diagnostics.averaging_kernels import averaging_kernel, information, kernel_rows
from pymc_inverse.diagnostics.diagnosis.runner import diagnose
from pymc_inverse.diagnostics.fit import chi_square, residuals
from pymc_inverse.diagnostics.hadamard import well_posedness
from pymc_inverse.diagnostics.kl_divergence import information_gain
from pymc_inverse.diagnostics.mesh import mesh_convergence
from pymc_inverse.diagnostics.prior_influence import prior_sensitivity, swap_prior

__all__ = [
    "approximation_error",
    "averaging_kernel",
    "chi_square",
    "diagnose",
    "information",
    "information_gain",
    "kernel_rows",
    "mesh_convergence",
    "prior_sensitivity",
    "residuals",
    "swap_prior",
    "well_posedness",
]
