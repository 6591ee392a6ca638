"""Compiles PyTensor graphs to functions of a flat vector."""

from pymc_inverse.runtime import numba_cache  # noqa: F401
