"""The adaptive Metropolis step, with delayed rejection."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from pymc_inverse.gaussian.reference import MAX_DENSE_SIZE, Reference, build_from_factor
from pymc_inverse.mcmc.adaptation.moments import RunningMoments
from pymc_inverse.mcmc.adaptive_metropolis import AdaptiveMetropolisTransition
from pymc_inverse.mcmc.posterior import Posterior
from pymc_inverse.runtime.validation import as_float_array, check_positive
from pymc_inverse.steps.base import Thin
from pymc_inverse.steps.random_walk import RandomWalk
from pymc_inverse.steps.referenced import ReferencedStep, ReferenceOption, is_automatic


class AdaptiveMetropolis(ReferencedStep):
    """A random walk with the covariance of its own tuning draws; with several stages, DRAM.

    Parameters
    ----------
    vars : list of variables, optional
        By default, every continuous free variable. At most 2,048 values.
    stages : int or sequence of float, default 1
        The delayed-rejection stages per step. Each has a third of the previous sd; a sequence gives
        each stage's sd as a multiple of `scale`.
    scale : float, optional
        The step size, in posterior sds. By default it is tuned.
    ridge : float, default 1e-6
        The fraction of the initial covariance that is always added, to keep it positive definite.
    forgetting : float in (0, 1], default 1
        The factor by which the weight of past draws decays.
    running_mean : bool, default True
        Estimate the covariance about the draws' running mean, and not about the initial mean.
    cov : array, optional
        The initial covariance, after PyMC's transforms: a number, a diagonal or a matrix.
    reference : "auto", "prior", "laplace", a result of `laplace` or GaussianApproximation
        Without `cov`, the source of the initial covariance: the Laplace fit, or the prior.
    thin : int or "auto"
        The steps in each stored draw.

    References
    ----------
    Haario, Saksman and Tamminen (2001), "An adaptive Metropolis algorithm", Bernoulli 7.
    Haario, Laine, Mira and Saksman (2006), "DRAM", Statistics and Computing 16.

    Examples
    --------
    >>> import pymc as pm, pymc_inverse as pmi
    >>> with pm.Model():
    ...     a = pm.Normal("a", shape=2)
    ...     y = pm.Normal("y", a[0] + a[1] ** 2, 0.3, observed=1)
    ...     idata = pm.sample(step=pmi.AdaptiveMetropolis(stages=2), quiet=True)
    """

    name = "adaptive_metropolis"
    stats_dtypes_shapes = RandomWalk.stats_dtypes_shapes
    progress_columns = RandomWalk.progress_columns

    def __init__(
        self,
        vars: Any = None,
        *,
        stages: int | Sequence[float] = 1,
        scale: float | None = None,
        ridge: float = 1e-6,
        forgetting: float = 1.0,
        running_mean: bool = True,
        cov: ArrayLike | None = None,
        reference: ReferenceOption = "auto",
        thin: Thin = "auto",
        **kwargs: Any,
    ) -> None:
        check_positive("scale", scale)
        check_positive("ridge", ridge or None)
        check_positive("forgetting", forgetting, maximum=1, required=True)
        is_count = isinstance(stages, int | np.integer)
        self.stages = 3.0 ** -np.arange(stages) if is_count else np.array(stages, dtype=float)  # type: ignore[arg-type]
        is_valid = (self.stages > 0) & (self.stages < np.inf)
        if is_valid.ndim != 1 or not is_valid.size or not is_valid.all():
            raise ValueError(f"stages must be a count or a list of positive sds, not {stages!r}.")
        if cov is not None and not is_automatic(reference):
            raise ValueError("cov and reference are mutually exclusive; got both.")
        self.scale, self.cov = scale, cov
        self._moments = {"ridge": ridge, "forgetting": forgetting, "running_mean": running_mean}
        self.whitening = "fixed" if cov is None else "none"
        super().__init__(vars, reference if cov is None else "prior", thin=thin, **kwargs)

    def build_transition(self, posterior: Posterior) -> AdaptiveMetropolisTransition:
        """Return a new transition."""
        if posterior.size > MAX_DENSE_SIZE:
            raise ValueError(
                f"AdaptiveMetropolis holds a full covariance, so it takes at most {MAX_DENSE_SIZE} "
                f"unknowns, not {posterior.size}. Use PCN."
            )
        shape = None if self.cov is None else _read_covariance(self.cov, posterior.size)
        moments = RunningMoments(posterior.size, **self._moments)  # type: ignore[arg-type]
        return AdaptiveMetropolisTransition(
            posterior, self.reference_policy, self.scale, list(self.stages), shape, moments
        )


def _read_covariance(cov: ArrayLike, size: int) -> Reference:
    matrix = as_float_array("cov", cov)
    if matrix.shape not in ((), (size,), (size, size)):
        raise ValueError(f"cov has shape {matrix.shape}, but the step samples {size} values.")
    matrix = matrix if matrix.ndim == 2 else matrix * np.eye(size)
    if not np.allclose(matrix, matrix.T, atol=0) or np.linalg.eigvalsh(matrix)[0] <= 0:
        raise ValueError("cov must be symmetric and positive definite.")
    return build_from_factor(np.zeros(size), np.linalg.cholesky(matrix))
