"""The random-walk Metropolis step."""

from typing import Any

import numpy as np

from pymc_inverse.gaussian.reference import build_reference
from pymc_inverse.mcmc.posterior import Posterior
from pymc_inverse.mcmc.random_walk import RandomWalkTransition
from pymc_inverse.runtime.validation import check_positive
from pymc_inverse.steps.base import STATS, Step, Thin
from pymc_inverse.steps.referenced import ReferencedStep, ReferenceOption, is_automatic


class RandomWalk(ReferencedStep):
    """Random-walk Metropolis with Gaussian steps.

    Parameters
    ----------
    vars : list of variables, optional
        By default, every continuous free variable.
    scale : float, optional
        The step's sd in every coordinate, after PyMC's transforms. By default the step has the
        reference's shape, and a tuned size.
    reference : "auto", "prior", "laplace", a result of `laplace` or GaussianApproximation
        As for `PCN`.
    thin : int or "auto"
        The steps in each stored draw.

    References
    ----------
    Metropolis, Rosenbluth, Rosenbluth, Teller and Teller (1953), "Equation of state calculations by
    fast computing machines", Journal of Chemical Physics 21.

    Examples
    --------
    >>> import pymc as pm, pymc_inverse as pmi
    >>> with pm.Model():
    ...     rate = pm.Gamma("rate", 2, 1)
    ...     y = pm.Poisson("y", rate, observed=[3, 5])
    ...     idata = pm.sample(step=pmi.RandomWalk(), quiet=True)
    """

    name = "random_walk"
    stats_dtypes_shapes = STATS | {"scale": (np.float64, [])}
    progress_columns = (("scale", "Scale", ".2g"), *Step.progress_columns)

    def __init__(
        self,
        vars: Any = None,
        *,
        scale: float | None = None,
        reference: ReferenceOption = "auto",
        thin: Thin = "auto",
        **kwargs: Any,
    ) -> None:
        check_positive("scale", scale)
        if scale is not None and not is_automatic(reference):
            raise ValueError(f"scale and reference are mutually exclusive; got both ({scale=}).")
        self.scale = scale
        self.whitening = "fixed" if scale is None else "none"
        super().__init__(vars, reference, thin=thin, **kwargs)

    def build_transition(self, posterior: Posterior) -> RandomWalkTransition:
        """Return a new transition."""
        if self.scale is None:
            return RandomWalkTransition(posterior, self.reference_policy, None)
        identity = build_reference(np.zeros(posterior.size), np.ones(posterior.size))
        return RandomWalkTransition(posterior, "prior", self.scale, initial_shape=identity)
