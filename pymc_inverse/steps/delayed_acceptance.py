"""The delayed acceptance step."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, cast

import numpy as np
from pymc import Model
from pymc.model.core import BaseModel

from pymc_inverse.mcmc.delayed_acceptance import (
    LOW_FINE_PROBABILITY,
    DelayedAcceptanceTransition,
    ErrorModel,
)
from pymc_inverse.mcmc.posterior import Posterior
from pymc_inverse.mcmc.transition import Transition
from pymc_inverse.model.solvers.coarse_levels import build_levels
from pymc_inverse.runtime.validation import check_count, check_positive
from pymc_inverse.steps.base import STATS, TUNE_AFTER_PILOT, Step, Thin
from pymc_inverse.steps.pcn import PCN
from pymc_inverse.steps.wrapping import WrappingStep


class DelayedAcceptance(WrappingStep):
    """Proposes with cheap models, and evaluates the expensive one only to accept or reject.

    The draws follow the finest posterior exactly, however poor the coarse models are.

    Parameters
    ----------
    coarse_models : Model or list of Model
        Models with the same free variables and a cheaper likelihood, coarsest first. Their priors
        are not used.
    vars : list of variables, optional
        By default, every continuous free variable.
    kernel : step class or step, default PCN
        The step for the coarsest model, such as ``pmi.HilbertHMC``. Build an instance in the fine
        model. If it has a `tuning`, every level starts from that, no error model is fitted, and the
        result also has the kernel's statistics.
    subchain : int, optional
        The steps on each level per proposal to the next. By default, enough steps for a lag-one
        autocorrelation of 0.2.
    error_model : bool, default True
        Estimate the mean and covariance of the coarse predictions' error during tuning, and correct
        the coarse likelihood by them. It applies to `Normal` data of one name in all the models.
    fine_probability : float in (0, 1], default 0.1
        The probability of a step directly on the finer model, where a coarse model may fail. Tuning
        raises it to at least 0.9 if the coarse proposals are mostly rejected.
    thin : int or "auto"
        The steps on the finest model in each stored draw.

    References
    ----------
    Lykkegaard, Dodwell, Fox, Mingas and Scheichl (2023), "Multilevel delayed acceptance MCMC",
    SIAM/ASA Journal on Uncertainty Quantification 11.

    Examples
    --------
    >>> import pymc as pm, pymc_inverse as pmi
    >>> def build(forward):
    ...     with pm.Model(model=None) as model:
    ...         pm.Normal("y", forward(pm.Normal("u")), 0.1, observed=0.5)
    ...     return model
    >>> with build(pm.math.sinh):
    ...     idata = pm.sample(step=pmi.DelayedAcceptance(build(lambda u: u)), quiet=True)
    """

    is_pseudo_marginal = False
    name = "delayed_acceptance"
    stats_dtypes_shapes = STATS | {"subchain": (np.int64, []), "n_coarse_evals": (np.int64, [])}
    progress_columns = (("subchain", "Subchain", "d"), *Step.progress_columns)

    def __new__(cls, coarse_models: Any, vars: Any = None, **kwargs: Any) -> Any:
        """Omit `coarse_models`, since PyMC treats the first argument as the variables."""
        return super().__new__(cls, vars, **kwargs)

    def __init__(
        self,
        coarse_models: Model | Sequence[Model],
        vars: Any = None,
        *,
        kernel: Step | type[Step] = PCN,
        subchain: int | None = None,
        error_model: bool = True,
        fine_probability: float = LOW_FINE_PROBABILITY,
        thin: Thin = "auto",
        **kwargs: Any,
    ) -> None:
        models = list(coarse_models) if isinstance(coarse_models, list | tuple) else [coarse_models]
        if not models or not all(isinstance(model, BaseModel) for model in models):
            raise TypeError(
                f"coarse_models must be a PyMC model or a list of them, not {coarse_models!r}."
            )
        check_count("subchain", subchain)
        check_positive("fine_probability", fine_probability, maximum=1, required=True)
        pilot = kernel.pilot if isinstance(kernel, Step) else None
        self.coarse_models, self.error_model = models, error_model and pilot is None
        self.subchain, self.fine_probability = subchain, fine_probability
        super().__init__(vars, kernel, thin=thin, **kwargs)
        if pilot is not None and self.pilot is None:
            self._start_from_kernel(pilot)

    def build_transition(self, posterior: Posterior) -> Transition:
        """Return a new transition."""
        levels = self.problem.get_or_build(self, build_levels, self.coarse_models, self.error_model)
        transition = self.build_kernel_transition(levels[-1].posterior)
        for coarser, finer in pairwise(levels[::-1]):
            fine = self.build_kernel_transition(finer.posterior)
            transition = DelayedAcceptanceTransition(
                fine,
                transition,
                ErrorModel(finer, coarser),
                self.subchain,
                self._n_tune,
                fine_probability=self.fine_probability,
            )
        return transition

    def _start_from_kernel(self, pilot: dict[str, Any]) -> None:
        transition = cast(DelayedAcceptanceTransition, self.chain.transition)
        transition.load_kernel_tuning(pilot)
        self.pilot = {"transition": transition.get_state_dict(), "thin": self.thin or 1}
        self.default_tune_steps = TUNE_AFTER_PILOT
        self.stats_dtypes_shapes = self.kernel.stats_dtypes_shapes | self.stats_dtypes_shapes
        self.stats_dtypes = [{name: x[0] for name, x in self.stats_dtypes_shapes.items()}]
