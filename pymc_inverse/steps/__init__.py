"""PyMC step methods."""

from pymc.step_methods import STEP_METHODS

from pymc_inverse.mcmc.label_gibbs.field import SiteLikelihood
from pymc_inverse.mcmc.label_gibbs.site_mixtures import find_ambiguities
from pymc_inverse.steps.adaptive_metropolis import AdaptiveMetropolis
from pymc_inverse.steps.delayed_acceptance import DelayedAcceptance
from pymc_inverse.steps.elliptical_slice import EllipticalSlice
from pymc_inverse.steps.emulated_hmc import EmulatedHMC
from pymc_inverse.steps.hilbert_hmc import HilbertHMC
from pymc_inverse.steps.independence import Independence
from pymc_inverse.steps.label_gibbs import LabelGibbs
from pymc_inverse.steps.mode_jump import ModeJump
from pymc_inverse.steps.parallel_tempering import ParallelTempering
from pymc_inverse.steps.pcn import PCN
from pymc_inverse.steps.random_walk import RandomWalk
from pymc_inverse.steps.scam import SCAM

__all__ = [
    "PCN",
    "SCAM",
    "AdaptiveMetropolis",
    "DelayedAcceptance",
    "EllipticalSlice",
    "EmulatedHMC",
    "HilbertHMC",
    "Independence",
    "LabelGibbs",
    "ModeJump",
    "ParallelTempering",
    "RandomWalk",
    "SiteLikelihood",
    "find_ambiguities",
]

# Only PCN has a competence for any variable, and only for those that NUTS cannot sample.
STEP_METHODS.extend(
    globals()[name] for name in __all__ if name not in ("SiteLikelihood", "find_ambiguities")
)
