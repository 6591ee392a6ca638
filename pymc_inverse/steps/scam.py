"""The single-component adaptive Metropolis step."""

from typing import Any

from pymc_inverse.mcmc.posterior import Posterior
from pymc_inverse.mcmc.scam import SCAMTransition
from pymc_inverse.steps.base import Thin
from pymc_inverse.steps.referenced import ReferencedStep, ReferenceOption


class SCAM(ReferencedStep):
    """Single-component adaptive Metropolis: one direction at a time, each with its own step.

    Where the variables enter the model through a linear map, a move costs one column of that map
    and not a whole evaluation.

    Parameters
    ----------
    vars : list of variables, optional
        By default, every continuous free variable.
    rotate : bool, default True
        Move along the posterior's principal axes, which are estimated during tuning. ``False``
        gives the textbook method, which moves one coordinate at a time by 2.4 times its running sd.
    reference : "auto", "prior", "laplace", a result of `laplace` or GaussianApproximation
        The source of the initial axes: the Laplace fit, or with ``"prior"`` the prior.
    thin : int or "auto"
        The sweeps in each stored draw.

    References
    ----------
    Haario, Saksman and Tamminen (2005), "Componentwise adaptation for high dimensional MCMC",
    Computational Statistics 20.

    Examples
    --------
    >>> import pymc as pm, pymc_inverse as pmi
    >>> with pm.Model():
    ...     u = pm.Laplace("u", 0, 1, shape=2)
    ...     y = pm.Normal("y", u.sum(), 0.1, observed=1)
    ...     idata = pm.sample(step=pmi.SCAM(), quiet=True)
    """

    name = "scam"

    def __init__(
        self,
        vars: Any = None,
        *,
        rotate: bool = True,
        reference: ReferenceOption = "auto",
        thin: Thin = "auto",
        **kwargs: Any,
    ) -> None:
        if not rotate and not (isinstance(reference, str) and reference in ("auto", "prior")):
            raise ValueError(
                "With rotate=False SCAM moves along coordinates and takes no reference."
            )
        self.rotate = rotate
        self.whitening = "fixed" if rotate else "none"
        super().__init__(vars, reference if rotate else "prior", thin=thin, **kwargs)

    def build_transition(self, posterior: Posterior) -> SCAMTransition:
        """Return a new transition."""
        return SCAMTransition(posterior, self.reference_policy, self.rotate)
