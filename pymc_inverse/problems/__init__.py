"""Ready-made inverse problems."""

from pymc_inverse.problems.aristoff_bangerth import aristoff_bangerth
from pymc_inverse.problems.lorenz import lorenz_96
from pymc_inverse.problems.nile import nile, nile_record
from pymc_inverse.problems.simulated import (
    darcy_1d,
    darcy_2d,
    deconvolution,
    hierarchical,
    photon_counts,
    sparse_spikes,
    tomography,
    two_modes,
)

__all__ = [
    "aristoff_bangerth",
    "darcy_1d",
    "darcy_2d",
    "deconvolution",
    "hierarchical",
    "lorenz_96",
    "nile",
    "nile_record",
    "photon_counts",
    "sparse_spikes",
    "tomography",
    "two_modes",
]
