"""The preconditioned Crank-Nicolson step."""

from typing import Any

import numpy as np
from pymc.step_methods import STEP_METHODS
from pymc.step_methods.compound import Competence
from pytensor.graph.basic import Variable

from pymc_inverse._step_registration import DeferredPCN
from pymc_inverse.mcmc.pcn import PCNTransition
from pymc_inverse.mcmc.posterior import Posterior
from pymc_inverse.mcmc.transition import Transition
from pymc_inverse.model.gaussian_prior import is_gaussian
from pymc_inverse.runtime.validation import check_positive
from pymc_inverse.steps.base import STATS, Step, Thin
from pymc_inverse.steps.referenced import ReferencedStep, ReferenceOption


class PCN(ReferencedStep):
    """Preconditioned Crank-Nicolson: gradient-free, and no slower on a finer grid.

    It proposes ``m + sqrt(1 - beta²) (u - m) + beta ξ`` with ξ ~ N(0, C), for a reference N(m, C).

    Parameters
    ----------
    vars : list of variables, optional
        By default, every continuous free variable.
    beta : float in (0, 1], optional
        The step size. By default it is tuned.
    reference : "auto", "prior", "laplace", a result of `laplace` or GaussianApproximation
        ``"auto"`` fits a Gaussian at the mode, and corrects it from the tuning draws. A
        `GaussianApproximation` is corrected too; the others stay fixed. With ``"prior"`` this is
        the textbook method.
    thin : int or "auto"
        The steps in each stored draw. By default, enough for draws to be nearly independent.

    References
    ----------
    Cotter, Roberts, Stuart and White (2013), "MCMC methods for functions", Statistical Science 28.

    Examples
    --------
    >>> import pymc as pm, pymc_inverse as pmi
    >>> with pm.Model():
    ...     u = pm.Normal("u", 3, 1)
    ...     y = pm.Normal("y", u, 1, observed=1)
    ...     idata = pm.sample(step=pmi.PCN(), quiet=True)
    """

    name = "pcn"
    stats_dtypes_shapes = STATS | {"beta": (np.float64, [])}
    progress_columns = (("beta", "Beta", ".2g"), *Step.progress_columns)

    def __init__(
        self,
        vars: Any = None,
        *,
        beta: float | None = None,
        reference: ReferenceOption = "auto",
        thin: Thin = "auto",
        **kwargs: Any,
    ) -> None:
        check_positive("beta", beta, maximum=1)
        self.beta = beta
        super().__init__(vars, reference, thin=thin, **kwargs)

    def build_transition(self, posterior: Posterior) -> Transition:
        """Return a new transition."""
        return self.build_reparameterized(
            posterior, lambda inner: PCNTransition(inner, self.reference_policy, self.beta)
        )

    @staticmethod
    def competence(var: Variable, has_grad: bool) -> Competence:
        """Return IDEAL for Gaussian variables without a gradient, which NUTS cannot sample."""
        return Competence.IDEAL if is_gaussian(var) and not has_grad else Competence.INCOMPATIBLE


STEP_METHODS.remove(DeferredPCN)
