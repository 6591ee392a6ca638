"""Gaussian approximations (references): their operators, estimation and mixtures."""

from pymc_inverse.runtime import numba_cache  # noqa: F401
