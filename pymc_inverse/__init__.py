"""Bayesian inverse problems in PyMC."""

from importlib.metadata import version

import lazy_loader

from pymc_inverse import _step_registration  # noqa: F401
from pymc_inverse.runtime import processes  # noqa: F401

__version__ = version("pymc-inverse")
# The public names are in __init__.pyi. Each is imported when it is first used.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
