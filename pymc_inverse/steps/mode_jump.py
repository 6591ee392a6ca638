"""The mode-jumping step."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Literal

import numpy as np

from pymc_inverse.exploration.stage import ExplorationOptions, explore_posterior
from pymc_inverse.mcmc.adaptation.exploration import Exploration
from pymc_inverse.mcmc.adaptation.initialization import jitter_position
from pymc_inverse.mcmc.hmc_variants.mode_jump_hmc import ModeJumpHMCTransition
from pymc_inverse.mcmc.mode_jump import ModeJumpOptions, ModeJumpTransition
from pymc_inverse.mcmc.posterior import Posterior
from pymc_inverse.model.transforms import NamedValues
from pymc_inverse.model.user_jumps import UserMaps, read_modes
from pymc_inverse.optimize.mode_search import PointMap
from pymc_inverse.runtime.validation import check_positive
from pymc_inverse.steps.base import STATS, Step, Thin

type Symmetry = Callable[[dict[str, np.ndarray]], NamedValues]


class ModeJump(Step):
    """Local moves mixed with jumps between modes, accepted with the full mixture's density.

    A Gaussian is fitted at each mode. A jump maps a point to the same whitened coordinates in
    another mode's Gaussian, or applies a given shift or symmetry. The statistics `mode` and
    `n_switches` give each draw's mode and the number of mode changes; modes are numbered by fitted
    mass. With at most 32 unknowns, tuning replaces Gaussians that fit poorly by transport maps.

    Parameters
    ----------
    vars : list of variables, optional
        By default, every continuous free variable. Integer variables that are listed move jointly
        with the others.
    modes : list of dict, optional
        Rough positions as ``{name: value}``, in the variables' own coordinates. By default the
        step explores the posterior, as `sample` does.
    shifts : list of dict, optional
        Jumps by ``{name: offset}``. Their reverses are added.
    symmetries : list of callable, optional
        Jumps by a function from a dict of values to the values that it changes, such as
        ``lambda point: {"v": -point["v"]}``. The posterior need not be symmetric under it. List
        its inverse too if it is not its own.
    jump_probability : float in (0, 1), default 0.5
        The probability that a proposal is a jump.
    scales : sequence of float, default (1, 0.2)
        Each move is proposed at these multiples of its tuned step size; the k-th has weight 1/k².
    delayed_rejection : bool, default False
        After a rejected jump, propose once more with smaller steps.
    local : {None, "hmc"}
        ``"hmc"`` adds a Hilbert HMC trajectory within the current mode to each step. It needs a
        gradient, and helps where high-dimensional modes are far from Gaussian.
    thin : int or "auto"
        The steps in each stored draw.

    References
    ----------
    Tjelmeland and Hegstad (2001), "Mode jumping proposals in MCMC", Scandinavian Journal of
    Statistics 28. Green and Mira (2001), "Delayed rejection in reversible jump
    Metropolis-Hastings", Biometrika 88.

    Examples
    --------
    >>> import pymc as pm, pymc_inverse as pmi
    >>> with pm.Model():
    ...     v = pm.Normal("v", 0.5, 2)
    ...     y = pm.Normal("y", v**2, 0.1, observed=4)
    ...     idata = pm.sample(step=pmi.ModeJump(), quiet=True)
    """

    name = "mode_jump"
    takes_integers = True
    stats_dtypes_shapes = STATS | {"mode": (np.int64, []), "n_switches": (np.int64, [])}
    progress_columns = (
        ("mode", "Mode", "d"),
        ("n_switches", "Switches", "d"),
        *Step.progress_columns,
    )

    def __init__(
        self,
        vars: Any = None,
        *,
        modes: Sequence[NamedValues] | None = None,
        shifts: Sequence[NamedValues] | NamedValues = (),
        symmetries: Sequence[Symmetry] | Symmetry = (),
        jump_probability: float = 0.5,
        scales: Sequence[float] = (1.0, 0.2),
        delayed_rejection: bool = False,
        local: Literal["hmc"] | None = None,
        thin: Thin = "auto",
        **kwargs: Any,
    ) -> None:
        if not 0 < jump_probability < 1:
            raise ValueError(f"jump_probability must be in (0, 1), not {jump_probability!r}.")
        scales = np.atleast_1d(scales).tolist()
        if not len(scales) or (modes is not None and not len(modes)):
            raise ValueError("scales and modes must not be empty; modes=None searches for them.")
        for scale in scales:
            check_positive("Each of scales", scale)
        if local not in (None, "hmc"):
            raise ValueError(f"local must be None or 'hmc', not {local!r}.")
        self.local, self.is_pseudo_marginal = local, not delayed_rejection
        self.modes = [modes] if isinstance(modes, Mapping) else modes
        self.shifts = [shifts] if isinstance(shifts, Mapping) else list(shifts)
        self.symmetries = [symmetries] if callable(symmetries) else list(symmetries)
        self.options = ModeJumpOptions(jump_probability, tuple(scales), 0.4 * delayed_rejection)
        super().__init__(vars, thin=thin, **kwargs)

    def build_transition(self, posterior: Posterior) -> ModeJumpTransition:
        """Return a new transition."""
        problem, maps = self.problem, None
        if self.shifts or self.symmetries:
            maps = problem.get_or_build(self, UserMaps, self.shifts, self.symmetries)
        points = None if self.modes is None else problem.get_or_build(self, read_modes, self.modes)
        if self.local and not problem.has_gradient:
            raise ValueError("local='hmc' needs a gradient; give the forward model a vjp.")
        transition_class = ModeJumpHMCTransition if self.local else ModeJumpTransition
        return transition_class(
            posterior, partial(_explore_modes, posterior, points), maps, self.options
        )


def _explore_modes(
    posterior: Posterior,
    points: list[np.ndarray] | None,
    position: np.ndarray,
    point_map: PointMap | None,
) -> Exploration:
    """Fit the modes at the given `points`; without them, explore the whole posterior."""
    # All chains must number the modes identically, so exploration uses a fixed seed.
    rng = np.random.default_rng(0)
    starts = points or [jitter_position(posterior, posterior.get_target(), position, rng)]
    effort = ExplorationOptions(start_count=0) if points else ExplorationOptions()
    if (exploration := explore_posterior(posterior, starts, rng, effort, point_map)) is not None:
        return exploration
    if posterior.get_objective() is None:
        raise ValueError(
            f"ModeJump cannot fit modes in these {posterior.size:,} unknowns, because the solver "
            "is stochastic or its Jacobian is too large. Use ParallelTempering, or give the "
            "ForwardModel a vjp."
        )
    location = "any of the given modes" if points else "the initial point"
    raise ValueError(f"The model has no density at {location}.")
