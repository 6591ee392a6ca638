"""Ocean wind fields from a C-band scatterometer, such as ERS or ASCAT."""

# This must precede the definition of any kernel.
from pymc_inverse.runtime import numba_cache  # noqa: F401

# isort: split
from pymc_inverse.wind.bufr import read_bufr
from pymc_inverse.wind.cmod import cmod5n
from pymc_inverse.wind.errors import ErrorModel
from pymc_inverse.wind.forward import ForwardLikelihood
from pymc_inverse.wind.inverse import InverseLikelihood
from pymc_inverse.wind.network import Network
from pymc_inverse.wind.plots import plot_winds
from pymc_inverse.wind.prior import ABOUT_FORECAST, WITHOUT_FORECAST, Prior
from pymc_inverse.wind.retrieval import model, retrieve
from pymc_inverse.wind.series import CosineSeries
from pymc_inverse.wind.simulation import simulate

__all__ = [
    "ABOUT_FORECAST",
    "WITHOUT_FORECAST",
    "CosineSeries",
    "ErrorModel",
    "ForwardLikelihood",
    "InverseLikelihood",
    "Network",
    "Prior",
    "cmod5n",
    "model",
    "plot_winds",
    "read_bufr",
    "retrieve",
    "simulate",
]
