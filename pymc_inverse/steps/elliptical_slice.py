"""The elliptical slice step."""

from typing import Any

from pymc_inverse.mcmc.elliptical_slice import EllipticalSliceTransition
from pymc_inverse.mcmc.posterior import Posterior
from pymc_inverse.mcmc.transition import Transition
from pymc_inverse.steps.base import Thin
from pymc_inverse.steps.referenced import ReferencedStep, ReferenceOption


class EllipticalSlice(ReferencedStep):
    """Slice sampling on ellipses of a Gaussian reference: no gradient, step size or rejection.

    Parameters
    ----------
    vars : list of variables, optional
        By default, every continuous free variable.
    reference : "auto", "prior", "laplace", a result of `laplace` or GaussianApproximation
        As for `PCN`. With ``"prior"`` this is the textbook method.
    thin : int or "auto"
        The slice steps in each stored draw.

    References
    ----------
    Murray, Adams and MacKay (2010), "Elliptical slice sampling", AISTATS.

    Examples
    --------
    >>> import pymc as pm, pymc_inverse as pmi
    >>> with pm.Model():
    ...     u = pm.Normal("u", shape=10)
    ...     y = pm.Bernoulli("y", logit_p=u.sum(), observed=1)
    ...     idata = pm.sample(step=pmi.EllipticalSlice(), quiet=True)
    """

    is_pseudo_marginal = False
    name = "elliptical_slice"

    def __init__(
        self,
        vars: Any = None,
        *,
        reference: ReferenceOption = "auto",
        thin: Thin = "auto",
        **kwargs: Any,
    ) -> None:
        super().__init__(vars, reference, thin=thin, **kwargs)

    def build_transition(self, posterior: Posterior) -> Transition:
        """Return a new transition."""
        return self.build_reparameterized(
            posterior, lambda inner: EllipticalSliceTransition(inner, self.reference_policy)
        )
