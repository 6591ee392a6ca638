"""Gibbs sampling on labels, with patch jumps, for a field whose every site is ambiguous."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pytensor
from pymc import Model, modelcontext
from pymc.stats.convergence import SamplerWarning, WarningType
from pymc.step_methods.compound import BlockedStep, StepMethodState
from pymc.step_methods.state import dataclass_state
from pymc.util import get_random_generator
from pytensor.graph.traversal import ancestors

from pymc_inverse.mcmc.label_gibbs.field import FieldState, SiteLikelihood
from pymc_inverse.mcmc.label_gibbs.region_jump import RegionModes
from pymc_inverse.mcmc.label_gibbs.region_search import search_region_modes
from pymc_inverse.mcmc.label_gibbs.site_mixtures import find_ambiguities
from pymc_inverse.mcmc.label_gibbs.transition import LabelGibbsTransition
from pymc_inverse.model.variables import Point, select_free_variables
from pymc_inverse.runtime.validation import check_count, check_positive
from pymc_inverse.steps.base import STATS, Step


@dataclass_state
class LabelGibbsState(StepMethodState):
    """The step's state, besides the point. The field names are checkpoint keys."""

    tune: bool
    disagreement: np.ndarray  # each site's mean over tuning; see `LabelGibbsTransition`
    counts: np.ndarray  # the numbers of draws and of NaN evaluations


class LabelGibbs(BlockedStep):
    """Sample a `VectorField` whose sites each have a likelihood with several peaks.

    No modes need be known. A Gaussian mixture is fitted to each site's likelihood, and its
    component is the site's label. Each chain starts from its own search for labels, by message
    passing and annealing, which also finds the large regions with two modes of similar mass. A
    draw has Gibbs sweeps over the labels, Rao-Blackwellised jumps that rotate patches of 2 to 64
    sites or a connected component of up to 4,000, and annealed jumps between each region's modes.
    If the likelihood has a `symmetry`, reflections of clusters of every size replace the last two.
    Every move is corrected to the true likelihood. Time and memory are linear in the sites.

    Parameters
    ----------
    vars : optional
        The field. By default, the model's only continuous variable.
    likelihood : SiteLikelihood, optional
        The model's likelihood, site by site; it is checked against the model. The models of
        `pymc_inverse.wind` provide it.
    thin : int, default 1
        The number of rounds in a stored draw. A round updates each site three times or more.
    jumps : float, default 1
        Scales the number of jumps in a round. With 0 there are only sweeps.
    delayed_rejection : bool, default True
        Whether a rejected patch is followed by its inner half.
    search : bool, default True
        With False, chains start from the initial values, and make no region jumps.

    References
    ----------
    Diebolt and Robert (1994). Estimation of finite mixture distributions through Bayesian
    sampling. Journal of the Royal Statistical Society B 56, 363-375.

    Green and Mira (2001). Delayed rejection in reversible jump Metropolis-Hastings. Biometrika 88,
    1035-1053.

    Neal (1996). Sampling from multimodal distributions using tempered transitions. Statistics and
    Computing 6, 353-366.

    Examples
    --------
    Vectors along a line, each observed only up to its sign:

    >>> import numpy as np, pymc as pm, pytensor.tensor as pt
    >>> from pymc_inverse.priors import Vecchia, VectorField, nearest_parents
    >>> from pymc_inverse.steps import LabelGibbs, SiteLikelihood
    >>> t = np.linspace(0, 1, 20)
    >>> observed = 2 * np.column_stack([np.cos(t), np.sin(t)])
    >>> def covariance(sites):
    ...     return np.kron(np.exp(-abs(t[sites, None] - t[sites][:, None])), np.eye(2))
    >>> prior = Vecchia.build(np.zeros((20, 2)), nearest_parents(t[:, None], 1, 1), covariance)
    >>> def site_logp(data, shared, x, y):
    ...     return np.log(np.cosh(4 * (x * data[0] + y * data[1]))) - 2 * (x * x + y * y)
    >>> likelihood = SiteLikelihood(site_logp, observed, np.empty(0), radius=10)
    >>> with pm.Model():
    ...     w = VectorField("w", prior)
    ...     _ = pm.Potential("y", pt.log(pt.cosh(4 * (w * observed).sum(1))) - 2 * (w**2).sum(1))
    ...     step = LabelGibbs(likelihood=likelihood)
    ...     idata = pm.sample(step=step, chains=2, cores=1, random_seed=1, quiet=True)
    >>> print((idata.posterior["w"][..., 0, 0] > 0).mean().values.round(1))
    0.5
    """

    name = "label_gibbs"
    default_tune_steps = 100
    stats_dtypes_shapes: dict[str, Any] = {k: v for k, v in STATS.items() if k != "model_logp"} | {
        "n_jumps": (np.int64, []),
        "n_switches": (np.int64, []),
    }
    progress_columns = (("n_switches", "Switches", "d"), *Step.progress_columns)
    _progressbar_config = Step._progressbar_config
    _make_progressbar_update_functions = Step._make_progressbar_update_functions
    _state_class = LabelGibbsState

    def __init__(
        self,
        vars: Any = None,
        *,
        likelihood: SiteLikelihood | None = None,
        thin: int = 1,
        jumps: float = 1.0,
        delayed_rejection: bool = True,
        search: bool = True,
        model: Model | None = None,
        rng: Any = None,
        initial_point: Point | None = None,
        compile_kwargs: dict[str, Any] | None = None,
        blocked: bool = True,
    ) -> None:
        check_count("thin", thin)
        check_positive("jumps", jumps or None)
        model = modelcontext(model)
        field, *others = select_free_variables(model, vars)
        if others or not hasattr(field.tag, "distribution"):
            names = ", ".join(repr(rv.name) for rv in (field, *others))
            raise ValueError(f"LabelGibbs samples one VectorField, but was given {names}.")
        self.vars, self.prior = [model.rvs_to_values[field]], field.tag.distribution
        likelihood = likelihood or getattr(field.tag, "likelihood", None)
        if likelihood is None or len(likelihood.data) != len(self.prior.mean):
            raise ValueError(
                f"LabelGibbs needs a `likelihood` with a row for each site of {field.name!r}."
            )
        if likelihood.mixtures is None:
            likelihood = replace(likelihood, mixtures=find_ambiguities(likelihood).mixtures)
        self.likelihood, self.search, self.thin = likelihood, search, int(thin)
        self.jump_rate, self.delayed_rejection = float(jumps), bool(delayed_rejection)
        self._check_target(model, field)
        self.setup_chain(get_random_generator(rng), self.default_tune_steps, 0)
        self.transition.compile_kernels(search)  # forked workers inherit them

    @cached_property
    def transition(self) -> LabelGibbsTransition:
        """The transition. It holds function addresses, so each process builds its own."""
        return LabelGibbsTransition(
            self.prior, self.likelihood, self.jump_rate, self.delayed_rejection
        )

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in self.__dict__.items() if name != "transition"}

    def setup_chain(self, rng: Any, tune: int, draws: int) -> None:
        """Reset the state for a new chain."""
        super().setup_chain(rng, tune, draws)
        self.tune, self._final_draw_count = tune > 0, tune + draws
        self.disagreement = np.zeros(len(self.prior.mean))
        self.counts = np.zeros(2, np.int64)
        self._last_state: FieldState | None = None
        self._regions: list[RegionModes] | None = None if self.search else []

    def step(self, point: Point) -> tuple[dict[str, np.ndarray], list[dict[str, Any]]]:
        """Advance by one stored draw."""
        transition, name, draw_count = self.transition, self.vars[0].name, self.counts[0]
        transition.sites.counts.fill(0)
        if self._regions is None:
            # The search depends only on the chain's seed, so a resumed chain can repeat it.
            rng = np.random.default_rng(self.rng.bit_generator.seed_seq.generate_state(4))
            self._last_state, self._regions = search_region_modes(transition, rng)
            if draw_count:
                transition.sites.counts.fill(0)
            else:
                point = {**point, name: self._last_state.values}
        if self._last_state is None or not np.array_equal(self._last_state.values, point[name]):
            self._last_state = transition.build_state(point[name])
        state = self._last_state
        if self.tune or not draw_count:
            change = transition.compute_disagreement(state) - self.disagreement
            self.disagreement = self.disagreement + change / (draw_count + 1)
        info = transition.draw(state, self.disagreement, self._regions, self.rng, self.thin)
        n_evaluations, n_failures = transition.sites.counts.tolist()
        self.counts = self.counts + np.array([1, n_failures])
        stats = {
            "accepted": info.accepted_updates / info.proposed_updates,
            "n_evals": n_evaluations,
            "n_failed": n_failures,
            "thin": self.thin,
            "n_jumps": info.proposed_jumps,
            "n_switches": info.accepted_jumps,
            "warning": self._build_warning() if self.counts[0] == self._final_draw_count else None,
        }
        return {**point, name: state.values.copy()}, [stats]

    def _build_warning(self) -> SamplerWarning | None:
        if not self.counts[1]:
            return None
        message = (
            f"The likelihood of {self.vars[0].name!r} was NaN at {self.counts[1]} of this chain's "
            "proposals, which were rejected. The posterior excludes the values at which it is NaN."
        )
        return SamplerWarning(WarningType.BAD_PARAMS, message, "warn")

    def _check_target(self, model: Model, field: Any) -> None:
        """Raise unless the site likelihoods are the model's only terms that depend on `field`."""
        [value], children = self.vars, [rv for rv in model.basic_RVs if rv is not field]
        terms = [
            term
            for term in (*children, *model.potentials)
            if field in ancestors([term], blockers=[rv for rv in children if rv is not term])
        ]
        max_term_count = 1 + bool(self.likelihood.tilt) + (self.likelihood.symmetry is not None)
        if not 1 <= len(terms) <= max_term_count:
            raise ValueError(
                f"LabelGibbs needs exactly one likelihood of {field.name!r}, but the model has "
                f"{[term.name for term in terms]}. Merge them, or use HilbertHMC or NUTS."
            )
        log_likelihood = model.logp(terms)
        variables = {*model.value_vars, *model.data_vars} - {value}
        dependencies = sorted(v.name for v in variables.intersection(ancestors([log_likelihood])))
        if dependencies:
            raise ValueError(
                f"LabelGibbs needs a fixed likelihood, but {terms[0].name!r} depends on "
                f"{dependencies}. Make them constants, or use HilbertHMC or NUTS."
            )
        function = pytensor.function([value], log_likelihood, mode="FAST_COMPILE")
        fields = self.prior.draw(np.random.default_rng(0), 4)
        expected = np.array([function(values) for values in fields])
        actual = np.array([self.transition.build_state(v).log_likelihoods.sum() for v in fields])
        finite = np.isfinite(expected)
        differences = (actual - expected)[finite]
        tolerance = 1e-5 * (1 + np.abs(expected[finite]).max(initial=0))
        is_constant = (np.abs(differences - differences[:1]) <= tolerance).all()
        if not is_constant or (finite != np.isfinite(actual)).any():
            raise ValueError(
                f"`likelihood` is not the model's {terms[0].name!r}: at four draws from the prior "
                f"its logarithms are {actual}, and the model's {expected}. They may differ only "
                "by a constant."
            )
