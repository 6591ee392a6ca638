"""The Hilbert-space Hamiltonian Monte Carlo step."""

from typing import Any

import numpy as np

from pymc_inverse.mcmc.hilbert_hmc import TRAJECTORY_LENGTH
from pymc_inverse.mcmc.hmc_variants.adaptive_hmc import AdaptiveHMCTransition
from pymc_inverse.mcmc.posterior import Posterior
from pymc_inverse.mcmc.transition import Transition
from pymc_inverse.runtime.validation import check_count, check_positive
from pymc_inverse.steps.base import STATS, Step, Thin
from pymc_inverse.steps.referenced import ReferencedStep, ReferenceOption


class HilbertHMC(ReferencedStep):
    """Hamiltonian Monte Carlo that integrates the dynamics of a Gaussian reference exactly.

    Only the posterior's departure from the reference limits the step size, so a nearly Gaussian
    posterior costs a few gradients per draw, however fine the grid or precise the data. If
    tuning finds a funnel or a curved ridge, the step changes to NUTS with a locally adaptive step
    size, and with at most 32 unknowns it trains a transport map. Giving `n_steps`, `step_size` or a
    fixed `reference` prevents that.

    Parameters
    ----------
    vars : list of variables, optional
        By default, every continuous free variable.
    n_steps : int, optional
        The leapfrog steps per trajectory. By default, enough for a rotation by slightly over π/2.
        With one step this is the infinite-dimensional Langevin algorithm (MALA).
    step_size : float, optional
        The rotation angle of a leapfrog step, in radians. By default it is tuned.
    target_accept : float in (0, 0.999], optional
        The acceptance rate that tuning aims for: by default 0.9, or 0.65 for long trajectories
        that do not diverge, or 0.8 for NUTS.
    reference : "auto", "prior", "laplace", a result of `laplace` or GaussianApproximation
        As for `PCN`.
    thin : int or "auto"
        The trajectories in each stored draw.

    References
    ----------
    Beskos, Pinski, Sanz-Serna and Stuart (2011), "Hybrid Monte Carlo on Hilbert spaces",
    Stochastic Processes and their Applications 121. Bou-Rabee, Carpenter, Kleppe and Liu (2025),
    "The within-orbit adaptive leapfrog no-U-turn sampler", arXiv:2506.18746.

    Examples
    --------
    >>> import numpy as np, pymc as pm, pymc_inverse as pmi
    >>> with pm.Model():
    ...     u = pm.Normal("u", shape=100)
    ...     y = pm.Poisson("y", pm.math.exp(u).sum(), observed=150)
    ...     idata = pm.sample(step=pmi.HilbertHMC(), quiet=True)
    """

    name = "hilbert_hmc"
    default_tune_steps = 300
    is_pseudo_marginal = False
    stats_dtypes_shapes = STATS | {"step_size": (np.float64, []), "diverging": (bool, [])}
    progress_columns = (("step_size", "Step size", ".2g"), *Step.progress_columns)

    def __init__(
        self,
        vars: Any = None,
        *,
        n_steps: int | None = None,
        step_size: float | None = None,
        target_accept: float | None = None,
        reference: ReferenceOption = "auto",
        thin: Thin = "auto",
        **kwargs: Any,
    ) -> None:
        check_count("n_steps", n_steps)
        check_positive("step_size", step_size, maximum=TRAJECTORY_LENGTH)
        check_positive("target_accept", target_accept, maximum=0.999)
        self.n_steps, self.step_size, self.target_accept = n_steps, step_size, target_accept
        super().__init__(vars, reference, thin=thin, **kwargs)

    def build_transition(self, posterior: Posterior) -> Transition:
        """Return a new transition."""
        if not self.problem.has_gradient:
            raise ValueError(
                "HilbertHMC needs the model's gradient, and an op in it has none. Give the "
                "ForwardModel a vjp, or use PCN."
            )
        return self.build_reparameterized(
            posterior,
            lambda inner: AdaptiveHMCTransition(
                inner, self.reference_policy, self.step_size, self.n_steps, self.target_accept
            ),
        )
