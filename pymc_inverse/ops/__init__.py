"""Forward models as PyTensor ops."""

# This must precede the definition of any kernel.
from pymc_inverse.runtime import numba_cache  # noqa: F401

# isort: split
from pymc_inverse.ops.convolution import convolve
from pymc_inverse.ops.darcy import darcy
from pymc_inverse.ops.heat import heat
from pymc_inverse.ops.matrix import matvec
from pymc_inverse.ops.observation import interpolation_matrix, observe
from pymc_inverse.ops.solve import SparseSolver, solve_banded
from pymc_inverse.ops.tomography import parallel_beams, ray_matrix, ray_transform

__all__ = [
    "SparseSolver",
    "convolve",
    "darcy",
    "heat",
    "interpolation_matrix",
    "matvec",
    "observe",
    "parallel_beams",
    "ray_matrix",
    "ray_transform",
    "solve_banded",
]
