"""Priors on fields. All but `VectorField` are a standard normal latent and a deterministic map."""

from pymc_inverse.gaussian.vecchia import Vecchia, nearest_parents
from pymc_inverse.priors.edges import EdgePreservingPrior
from pymc_inverse.priors.field import GaussianField
from pymc_inverse.priors.smoothness import SmoothnessPrior
from pymc_inverse.priors.vectors import VectorField

__all__ = [
    "EdgePreservingPrior",
    "GaussianField",
    "SmoothnessPrior",
    "Vecchia",
    "VectorField",
    "nearest_parents",
]
