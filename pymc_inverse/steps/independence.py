"""The independence sampler's step."""

from collections.abc import Mapping
from typing import Any

from pytensor.graph.basic import Variable

from pymc_inverse.mcmc.independence import IndependenceTransition
from pymc_inverse.mcmc.pcn import PCNTransition
from pymc_inverse.mcmc.posterior import Posterior
from pymc_inverse.mcmc.transition import Transition
from pymc_inverse.model.user_proposal import UserProposal
from pymc_inverse.steps.base import Thin
from pymc_inverse.steps.referenced import ReferencedStep, ReferenceOption, is_automatic


class Independence(ReferencedStep):
    """Metropolis-Hastings with proposals that ignore the current point.

    It is the fastest method when the proposal is close to the posterior, and stalls when it is not.

    Parameters
    ----------
    vars : list of variables, optional
        By default, every continuous free variable.
    proposal : distribution or dict of them, optional
        A distribution such as ``pm.StudentT.dist(4, mu=1, sigma=2)`` for each variable, by name, in
        the variable's own coordinates. Its tails should be heavier than the posterior's. By
        default the proposal is the reference.
    reference : "auto", "prior", "laplace", a result of `laplace` or GaussianApproximation
        As for `PCN`.
    thin : int or "auto"
        The proposals in each stored draw.

    References
    ----------
    Tierney (1994), "Markov chains for exploring posterior distributions", Annals of Statistics 22.

    Examples
    --------
    >>> import pymc as pm, pymc_inverse as pmi
    >>> with pm.Model():
    ...     rate = pm.Gamma("rate", 2, 1)
    ...     y = pm.Poisson("y", rate, observed=[3, 5])
    ...     idata = pm.sample(step=pmi.Independence(proposal=pm.HalfCauchy.dist(3)), quiet=True)
    """

    name = "independence"

    def __init__(
        self,
        vars: Any = None,
        *,
        proposal: Variable | Mapping[Any, Variable] | None = None,
        reference: ReferenceOption = "auto",
        thin: Thin = "auto",
        **kwargs: Any,
    ) -> None:
        if proposal is not None and not is_automatic(reference):
            raise ValueError("proposal and reference are mutually exclusive; got both.")
        self.proposal = proposal
        self.whitening = "all" if proposal is None else "none"
        super().__init__(vars, reference, thin=thin, **kwargs)

    def build_transition(self, posterior: Posterior) -> Transition:
        """Return a new transition."""
        if self.proposal is None:
            return self.build_reparameterized(
                posterior, lambda inner: PCNTransition(inner, self.reference_policy, beta=1.0)
            )
        return IndependenceTransition(
            posterior, self.problem.get_or_build(self, UserProposal, self.proposal)
        )
