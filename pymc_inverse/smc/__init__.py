"""Weighted samples, and their reweighting, resampling and mutation."""

from pymc_inverse.runtime import numba_cache  # noqa: F401
