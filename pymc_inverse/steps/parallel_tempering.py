"""The parallel tempering step."""

from typing import Any

import numpy as np

from pymc_inverse.mcmc.parallel_tempering import ParallelTemperingTransition
from pymc_inverse.mcmc.posterior import Posterior
from pymc_inverse.model.posterior import Problem
from pymc_inverse.model.variables import is_improper
from pymc_inverse.runtime.validation import check_count
from pymc_inverse.steps.base import STATS, Step, Thin
from pymc_inverse.steps.pcn import PCN
from pymc_inverse.steps.wrapping import WrappingStep

# With an improper prior, the density at inverse temperature 0 would be improper too.
_MIN_INVERSE_TEMPERATURE = 1e-3


class ParallelTempering(WrappingStep):
    """Tempered replicas between the prior and the posterior, which swap states to change mode.

    It needs no information on the modes. The likelihood and all potentials are tempered.

    Parameters
    ----------
    vars : list of variables, optional
        By default, every continuous free variable.
    kernel : step class or step, default PCN
        The step for each replica, such as ``pmi.HilbertHMC`` or ``pmi.SCAM(rotate=False)``.
    n_replicas : int, optional
        By default, enough for neighbors to swap about half the time.
    thin : int or "auto"
        The rounds of moves and swaps in each stored draw.

    References
    ----------
    Syed, Bouchard-Côté, Deligiannidis and Doucet (2022), "Non-reversible parallel tempering",
    Journal of the Royal Statistical Society B 84.

    Examples
    --------
    >>> import pymc as pm, pymc_inverse as pmi
    >>> with pm.Model():
    ...     v = pm.Normal("v", 0.5, 2)
    ...     y = pm.Normal("y", v**2, 0.1, observed=4)
    ...     idata = pm.sample(step=pmi.ParallelTempering(), quiet=True)
    """

    is_pseudo_marginal = False
    name = "parallel_tempering"
    stats_dtypes_shapes = STATS | {"swap_rate": (np.float64, []), "n_replicas": (np.int64, [])}
    progress_columns = (("swap_rate", "Swaps", ".2f"), *Step.progress_columns)

    def __init__(
        self,
        vars: Any = None,
        *,
        kernel: Step | type[Step] = PCN,
        n_replicas: int | None = None,
        thin: Thin = "auto",
        **kwargs: Any,
    ) -> None:
        check_count("n_replicas", n_replicas, minimum=2)
        if isinstance(kernel, Step) and kernel.pilot is not None:
            raise ValueError("kernel has a tuning, but each temperature needs its own. Omit it.")
        self.n_replicas = n_replicas
        super().__init__(vars, kernel, thin=thin, **kwargs)

    def build_transition(self, posterior: Posterior) -> ParallelTemperingTransition:
        """Return a new transition."""
        min_beta = _MIN_INVERSE_TEMPERATURE if any(map(is_improper, self.rvs)) else 0.0
        frozen = None
        if self.problem.context.variables:
            frozen = self.problem.get_or_build(self, Problem.clone_with_new_context)
        return ParallelTemperingTransition(
            posterior, self.build_kernel_transition, self.n_replicas, min_beta, frozen
        )
