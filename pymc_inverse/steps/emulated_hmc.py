"""The step that runs Hamiltonian Monte Carlo on an emulator of a black box."""

from functools import partial
from typing import Any

from pymc_inverse.mcmc.delayed_acceptance import DelayedAcceptanceTransition
from pymc_inverse.mcmc.emulated_hmc import EmulatorTrainer
from pymc_inverse.mcmc.hilbert_hmc import HilbertHMCTransition
from pymc_inverse.mcmc.pcn import PCNTransition
from pymc_inverse.mcmc.posterior import Posterior
from pymc_inverse.model.solvers.emulator import get_emulation
from pymc_inverse.steps.base import Thin
from pymc_inverse.steps.delayed_acceptance import DelayedAcceptance
from pymc_inverse.steps.referenced import ReferencedStep


class EmulatedHMC(ReferencedStep):
    """Hamiltonian Monte Carlo for a solver without a gradient, at one or two solves per draw.

    Tuning fits an emulator to the solver. Trajectories follow the emulated posterior, and one true
    solve accepts or rejects where they end, so the draws are exact however poor the emulator is.

    Parameters
    ----------
    vars : list of variables, optional
        By default, every continuous free variable.
    thin : int or "auto"
        The proposals in each stored draw.

    References
    ----------
    Rasmussen (2003), "Gaussian processes to speed up hybrid Monte Carlo for expensive Bayesian
    integrals", Bayesian Statistics 7; Christen and Fox (2005), "Markov chain Monte Carlo using an
    approximation", Journal of Computational and Graphical Statistics 14.

    Examples
    --------
    >>> import numpy as np, pymc as pm, pymc_inverse as pmi
    >>> solver = pmi.ForwardModel(lambda u: np.exp(u).cumsum(), shape=(3,))
    >>> with pm.Model():
    ...     y = pm.Normal("y", solver(pm.Normal("u", shape=3)), 0.3, observed=[1.0, 1.5, 4.0])
    ...     idata = pm.sample(step=pmi.EmulatedHMC(), quiet=True)
    """

    is_pseudo_marginal = False
    name = "emulated_hmc"
    default_tune_steps = 400
    stats_dtypes_shapes = DelayedAcceptance.stats_dtypes_shapes

    def __init__(self, vars: Any = None, *, thin: Thin = "auto", **kwargs: Any) -> None:
        super().__init__(vars, "auto", thin=thin, **kwargs)

    def build_transition(self, posterior: Posterior) -> DelayedAcceptanceTransition:
        """Return a new transition."""
        if posterior is not self.problem:
            raise TypeError("EmulatedHMC cannot be the kernel of another step.")
        trainer = EmulatorTrainer(get_emulation(self.problem))
        fine = self.build_reparameterized(
            posterior, partial(PCNTransition, policy="auto", beta=None)
        )
        coarse = self.build_reparameterized(trainer.emulated, _build_emulator_transition)
        return DelayedAcceptanceTransition(
            fine, coarse, trainer, None, self._n_tune, reuse_fit=True
        )


def _build_emulator_transition(posterior: Posterior) -> HilbertHMCTransition:
    transition = HilbertHMCTransition(posterior, "auto", None, None, None)
    transition.min_thin = 3  # trajectories are cheap, and tuning rarely visits the tails
    return transition
