"""MCMC algorithms, one per file: the kernel, then the `Transition` that runs and adapts it."""

from pymc_inverse.runtime import numba_cache  # noqa: F401
