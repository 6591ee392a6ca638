"""Selection of a sampling method, from the model's structure and a short pilot run."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from pymc import Model

from pymc_inverse.exploration.stage import explore_posterior
from pymc_inverse.gaussian.reference import (
    Reference,
    compute_log_density,
    compute_max_rank,
    compute_variances,
    draw_samples,
    replace_mean,
)
from pymc_inverse.mcmc.adaptation.exploration import Exploration
from pymc_inverse.mcmc.adaptation.initialization import draw_typical_point, jitter_position
from pymc_inverse.mcmc.emulator import MAX_KNOTS
from pymc_inverse.mcmc.transport.training import MAX_MAP_SIZE
from pymc_inverse.model.block import Block
from pymc_inverse.model.posterior import Problem
from pymc_inverse.model.solvers.emulator import NoEmulatorError, get_emulation
from pymc_inverse.model.variables import Point, is_continuous
from pymc_inverse.optimize.exact import EXACT_FIT_TOLERANCE, fit_quadratic
from pymc_inverse.optimize.mode_set import LOG_MASS_RANGE
from pymc_inverse.sampling.checkpoint.store import CheckpointStore
from pymc_inverse.sampling.full_problem import find_valid_start
from pymc_inverse.sampling.keywords import NUTS_KEYWORDS
from pymc_inverse.sampling.pilot import tune_step
from pymc_inverse.smc.weights import Weights
from pymc_inverse.steps import (
    PCN,
    AdaptiveMetropolis,
    EmulatedHMC,
    HilbertHMC,
    LabelGibbs,
    ModeJump,
    ParallelTempering,
)
from pymc_inverse.steps.base import Step
from pymc_inverse.steps.tuning import TuningResult

type RunPilot = Callable[[str], TuningResult]

METHODS: dict[str, Callable[..., Step]] = {
    "exact draws": lambda **options: PCN(beta=1.0, thin=1, **options),
    "HilbertHMC": HilbertHMC,
    "EmulatedHMC": EmulatedHMC,
    "PCN": PCN,
    # Only the plans of stored checkpoints have this method.
    "DRAM": lambda **options: AdaptiveMetropolis(stages=2, **options),
    "ModeJump": lambda **options: ModeJump(options["problem"].block.rvs, **options),
    "ModeJump with HMC": lambda **options: ModeJump(
        options["problem"].block.rvs, local="hmc", **options
    ),
    # A Laplace fit would describe only one of many modes or local maxima.
    "ParallelTempering": lambda model, problem: ParallelTempering(
        kernel=PCN(reference="prior", model=model, problem=problem), model=model
    ),
}

# Each integer that moves jointly with the rest lowers the acceptance rate of a jump.
MAX_INTEGER_COUNT = 6
# With a larger sd, in radians, a chain would drift from one period to the next.
_MAX_ANGLE_SD = 0.6
# An emulator that needs more proposals per draw, or larger matrices, gains little over pCN.
_MAX_EMULATED_THIN, _MAX_EMULATOR_ENTRIES = 40, 2**20
_MAX_TRAJECTORIES = 40  # on the emulator, per draw; with more, a transport map is used if possible
_MAX_FINE_PROBABILITY = 0.5  # of a step that bypasses the emulator
_MIN_PCN_BETA = 0.3  # below it, the reference fits too poorly for pCN to beat a transport map
_FIT_CHECK_DRAW_COUNT = 200


class Plan(NamedTuple):
    """A key of `METHODS` or "NUTS", the reason for selecting it, and the pilot's tuned state."""

    method: str
    reason: str
    pilot: dict[str, Any] | None = None  # for NUTS, at most its "start"
    reference: Reference | None = None  # the posterior itself, where it is Gaussian
    seconds_per_draw: float = np.inf  # as measured by the pilot, if there was one

    def serialize(self) -> list[Any]:
        """Return the plan in the format of a checkpoint."""
        return [self.method, self.reason, self.pilot, self.reference and tuple(self.reference)]

    @classmethod
    def deserialize(cls, serialized: list[Any]) -> Plan:
        """Rebuild a plan from the output of `serialize`."""
        method, reason, pilot, reference = serialized
        return cls(method, reason, pilot, reference and Reference(*reference))

    @classmethod
    def from_pilot(cls, pilot: TuningResult, method: str, reason: str) -> Plan:
        """Return a plan whose chains start from the state of `pilot`."""
        return cls(method, reason, pilot.state, seconds_per_draw=pilot.seconds_per_draw)


def build_step(plan: Plan, problem: Problem) -> Step | None:
    """Return the plan's step, or None to leave the choice to PyMC."""
    if plan.method == "NUTS":
        return None
    step = METHODS[plan.method](model=problem.block.model, problem=problem)
    step.pilot = plan.pilot
    if plan.reference is not None:
        transition = step.chain.transition
        transition.initial_reference = plan.reference
        transition.start(plan.reference.mean, False, np.random.default_rng(0))
        step.pilot = step.chain.get_state_dict()
    return step


def start_nuts_at_mode(plan: Plan, keywords: dict[str, Any], uses_driver: bool) -> dict[str, Any]:
    """Return `keywords` with the plan's start for NUTS, if it has one.

    From the initial point, or after PyMC's jitter, a chain could stay at a negligible mode.
    nutpie always jitters, so PyMC's own NUTS runs.
    """
    if plan.method != "NUTS" or plan.pilot is None:
        return keywords
    defaults = {"init": "adapt_diag"} | ({} if uses_driver else {"nuts_sampler": "pymc"})
    return defaults | keywords | {"initvals": plan.pilot["start"]}


def select_label_gibbs(model: Model) -> tuple[Plan, LabelGibbs] | tuple[None, None]:
    """Return `LabelGibbs` if the model is one field with a likelihood for each site."""
    if len(model.free_RVs) == 1 and hasattr(model.free_RVs[0].tag, "likelihood"):
        with suppress(ValueError):  # the model has additional terms that the step does not support
            plan = Plan("LabelGibbs", "every site of the field is ambiguous")
            return plan, LabelGibbs(model=model)
    return None, None


def build_joint_problem(model: Model, point: Point) -> Problem | None:
    """Return all free variables as one problem, if a few of their values are integers."""
    discrete = [model.rvs_to_values[rv].name for rv in model.free_RVs if not is_continuous(rv)]
    if not 0 < sum(point[name].size for name in discrete) <= MAX_INTEGER_COUNT:
        return None
    return Problem(Block(model, model.free_RVs, "all", point))


def select_method(
    problem: Problem,
    tune: int | None,
    keywords: Mapping[str, Any],
    rng: np.random.Generator,
    store: CheckpointStore | None,
) -> Plan:
    """Return the plan for the variables of `problem`, given the `keywords` of `sample`."""
    problem.evaluator.report_stage("Measuring the solver")
    is_stochastic = problem.precision.is_stochastic  # measured first: it affects `has_gradient`
    has_gradient, size = problem.has_gradient, problem.size
    if problem.context.variables:
        return _select_compound(has_gradient)
    start = find_valid_start(problem, rng)
    if problem.is_gaussian and (objective := problem.get_objective()) is not None:
        problem.evaluator.report_stage("Fitting a Gaussian")
        reference, max_rank = replace_mean(problem.prior, start), compute_max_rank(size)
        fit, error = fit_quadratic(objective, reference, rng, EXACT_FIT_TOLERANCE, max_rank)
        if error < EXACT_FIT_TOLERANCE:
            return Plan("exact draws", "the model is linear and Gaussian", reference=fit)
    starts = [jitter_position(problem, problem.get_target(has_gradient), start, rng)]
    exploration = explore_posterior(problem, starts, rng)

    # With hyperparameters, the step fits a reparameterization instead of one Gaussian.
    is_one_gaussian = not (problem.has_funnel or len(problem.hyperparameter_indices))
    mode_fit = exploration.modes[0].reference if exploration and is_one_gaussian else None

    def run_pilot(method: str) -> TuningResult:
        problem.evaluator.report_stage(f"Tuning {method}")
        options = {"target_accept": keywords.get("target_accept")} if method == "HilbertHMC" else {}
        step = METHODS[method](model=problem.block.model, problem=problem, **options)
        length, point = max(step.default_tune_steps, tune or 0), dict(problem.block.example_point)
        step.setup_chain(rng.spawn(1)[0], length, 1)
        transition = step.chain.transition
        transition.initial_reference, transition.exploration = mode_fit, exploration
        if exploration is not None and not problem.has_funnel:
            mode = exploration.modes[0].reference.mean
            point |= problem.layout.unflatten(problem.to_values(mode)[0])
        max_thin = _MAX_EMULATED_THIN if method == "EmulatedHMC" else np.inf
        return tune_step(step, point, length, store, method, max_thin)

    has_integers = len(problem.domain.integers) > 0
    if exploration is None and has_integers:
        return _select_compound(has_gradient)
    if exploration is not None and exploration.is_full and not has_integers:
        return Plan("ParallelTempering", "exploration found more modes than ModeJump supports")
    if exploration is not None and (reason := _find_reason_to_jump(problem, exploration)):
        use_hmc = has_gradient and size > MAX_MAP_SIZE
        method = "ModeJump with HMC" if use_hmc else "ModeJump"
        return Plan.from_pilot(run_pilot(method), method, reason)
    if is_stochastic:
        reason = "the solver is stochastic, so its noise is integrated out (pseudo-marginal)"
        # Without exploration each chain tunes alone, so that R-hat can show separate modes.
        pilot = run_pilot("PCN") if exploration else None
        return Plan.from_pilot(pilot, "PCN", reason) if pilot else Plan("PCN", reason)
    if not has_gradient:
        return _select_gradient_free(problem, run_pilot, mode_fit, exploration is not None, rng)
    # Keywords that only PyMC's NUTS takes select it, where static trajectories do not suffice.
    prefers_pymc = bool(keywords.keys() & NUTS_KEYWORDS - {"target_accept"})
    plan = _select_gradient_based(run_pilot, problem.has_funnel, prefers_pymc)
    if plan.method == "NUTS" and exploration and exploration.has_minor_maxima:
        position = draw_typical_point(problem.get_target(True), exploration.modes[0].reference, rng)
        point = problem.layout.unflatten(problem.to_values(position)[0])
        return plan._replace(pilot={"start": point})
    return plan


def _select_compound(has_gradient: bool) -> Plan:
    if has_gradient:
        return Plan("NUTS", "discrete variables change the posterior's shape from draw to draw")
    return Plan("PCN", "the model has no gradient; PyMC's own steps sample its discrete variables")


def _find_reason_to_jump(problem: Problem, exploration: Exploration) -> str | None:
    """Return the reason that the chain needs `ModeJump`, or None."""
    if len(problem.domain.integers):
        return "integer variables must move jointly with the others"
    if exploration.maximum_count > 1:
        return f"exploration found {exploration.maximum_count} modes with mass"
    # Exploration reports a funnel's small-scale region as a mode, but NUTS samples it better.
    # A funnel that the graph does not show has its only maximum there, with a negligible mass.
    first, *others = exploration.modes
    is_funnel = problem.has_funnel or all(
        x.log_mass < first.log_mass - LOG_MASS_RANGE for x in others
    )
    if others and not (is_funnel and problem.has_gradient):
        return "exploration found mass far from the mode"
    periodic, fit = problem.domain.periodic, exploration.modes[0].reference
    if len(periodic) and compute_variances(fit)[periodic].max() > _MAX_ANGLE_SD**2:
        return "a periodic variable is spread over its full period"
    return None


def _select_gradient_based(run_pilot: RunPilot, has_funnel: bool, prefers_pymc: bool) -> Plan:
    if has_funnel and prefers_pymc:
        return Plan("NUTS", "a non-Gaussian prior with an unknown scale has no useful mode")
    pilot = run_pilot("HilbertHMC")
    transition = pilot.state["transition"].get("inner", pilot.state["transition"])
    if not transition["uses_nuts"]:
        reason = "the model has a gradient, and a Gaussian fits it well"
    elif prefers_pymc:
        return Plan("NUTS", "one Gaussian fits the posterior poorly")
    else:
        coordinates = " through a transport map" if "transport" in transition else ""
        reason = f"one Gaussian fits the posterior poorly, so it runs adaptive NUTS{coordinates}"
    return Plan.from_pilot(pilot, "HilbertHMC", reason)


def _select_gradient_free(
    problem: Problem,
    run_pilot: RunPilot,
    fit: Reference | None,
    has_mode: bool,
    rng: np.random.Generator,
) -> Plan:
    can_train_map, is_curved = has_mode and problem.size <= MAX_MAP_SIZE, False
    if not _is_fit_accurate(problem, fit, rng) and _can_emulate(problem):
        pilot = run_pilot("EmulatedHMC")
        thin, transition = pilot.state["thin"], pilot.state["transition"]
        is_curved = can_train_map and thin * transition["subchain"]["thin"] > _MAX_TRAJECTORIES
        uses_emulator = transition["fine_probability"] < _MAX_FINE_PROBABILITY
        if uses_emulator and thin <= _MAX_EMULATED_THIN and not is_curved:
            reason = "the model has no gradient, and an emulator of its solver fits well"
            return Plan.from_pilot(pilot, "EmulatedHMC", reason)
    if not is_curved:
        pilot = run_pilot("PCN")
        is_curved = can_train_map and pilot.stats["beta"] < _MIN_PCN_BETA
    if is_curved:
        reason = "the model has no gradient, and its few unknowns are far from Gaussian"
        return Plan.from_pilot(run_pilot("ModeJump"), "ModeJump", reason)
    fitted = "a Gaussian fitted to the posterior"
    reference = fitted if problem.get_objective() else "the prior, refitted from draws"
    return Plan.from_pilot(pilot, "PCN", f"the model has no gradient; proposals use {reference}")


def _is_fit_accurate(problem: Problem, fit: Reference | None, rng: np.random.Generator) -> bool:
    """Return whether draws from `fit` have a relative importance ESS above 95%."""
    if fit is None:
        return False
    points = draw_samples(fit, rng, _FIT_CHECK_DRAW_COUNT)
    log_densities = problem.evaluator.evaluate_log_densities(problem.get_target(), points)
    return Weights(log_densities - compute_log_density(fit, points)).ess > 0.95 * len(points)


def _can_emulate(problem: Problem) -> bool:
    try:
        emulation = get_emulation(problem)
    except NoEmulatorError:
        return False
    return emulation.n_outputs * (emulation.n_inputs + MAX_KNOTS) <= _MAX_EMULATOR_ENTRIES
