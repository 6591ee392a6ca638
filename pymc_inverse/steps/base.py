"""The base of the step methods, which connects `pm.sample` to a `Chain`."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np
from pymc import Model, modelcontext
from pymc.stats.convergence import SamplerWarning, WarningType
from pymc.step_methods.compound import BlockedStep, StepMethodState
from pymc.step_methods.state import dataclass_state
from pymc.util import get_random_generator
from rich.progress import TextColumn
from rich.table import Column

from pymc_inverse.mcmc.chain import Chain
from pymc_inverse.mcmc.posterior import Posterior
from pymc_inverse.mcmc.transition import Transition, TransitionInfo
from pymc_inverse.model.block import Block, Whitening
from pymc_inverse.model.posterior import Problem
from pymc_inverse.model.transforms import find_starting_point, format_point
from pymc_inverse.model.variables import Point, select_free_variables
from pymc_inverse.runtime.state import check_keys
from pymc_inverse.runtime.target import THREAD_STATUS
from pymc_inverse.steps.tuning import TuningResult

type Thin = int | Literal["auto"]

# After a pilot, a chain needs only a short burn-in.
TUNE_AFTER_PILOT = 50

STATS: dict[str, tuple[Any, list[int]]] = {
    "accepted": (np.float64, []),
    "n_evals": (np.int64, []),
    "n_failed": (np.int64, []),
    "thin": (np.int64, []),
    "model_logp": (np.float64, []),
    "warning": (SamplerWarning, None),  # type: ignore[dict-item]
}


@dataclass_state
class StepState(StepMethodState):
    """A step's complete state. `progress` holds only numbers, arrays and strings."""

    tune: bool
    progress: dict[str, Any]


class Step(BlockedStep):
    """Base of the step methods. A subclass implements `build_transition`."""

    default_tune_steps = 500
    stats_dtypes_shapes = STATS
    whitening: Whitening = "all"
    # Whether the step stays exact when the density is an unbiased, noisy estimate.
    is_pseudo_marginal = True
    takes_integers = False
    # The progress bar's columns: statistic, heading, format.
    progress_columns: tuple[tuple[str, str, str], ...] = (
        ("accepted", "Accepted", ".2f"),
        ("n_evals", "Evals", "d"),
    )
    _state_class = StepState
    # The state dict of a tuned chain, from which every chain then starts.
    pilot: dict[str, Any] | None = None
    # Whether the pilot ran on this very posterior, so that the chains adapt nothing further.
    is_pilot_final = False

    def __new__(cls, *args: Any, problem: Problem | None = None, **kwargs: Any) -> Any:
        """Omit `problem` from the arguments that PyMC stores for pickling."""
        return super().__new__(cls, *args, **kwargs)

    def __init__(
        self,
        vars: Any = None,
        *,
        thin: Thin = "auto",
        tuning: TuningResult | None = None,
        model: Model | None = None,
        rng: Any = None,
        initial_point: Point | None = None,
        compile_kwargs: dict[str, Any] | None = None,
        blocked: bool = True,
        problem: Problem | None = None,
    ) -> None:
        if not (thin >= 1 if isinstance(thin, int | np.integer) else str(thin) == "auto"):
            raise ValueError(f"thin must be 'auto' or a positive integer, not {thin!r}.")
        self.model = modelcontext(model)
        self.rvs = select_free_variables(self.model, vars, self.takes_integers)
        self.vars = [self.model.rvs_to_values[rv] for rv in self.rvs]
        self.thin = None if thin == "auto" else int(thin)
        self._example = initial_point or (
            problem.block.example_point if problem else self.model.initial_point(0)
        )
        if problem and (problem.block.rvs, problem.block.whitening) == (self.rvs, self.whitening):
            self.problem = problem
        self.setup_chain(get_random_generator(rng), self.default_tune_steps, 0)
        if tuning is not None:
            self._load_tuning(tuning)
        # Forked workers inherit what is compiled here.
        self.chain.transition.compile()
        self.problem.compile_maps()

    def build_transition(self, posterior: Posterior) -> Transition:
        """Return a new transition for `self.problem`, or for a density derived from it."""
        raise NotImplementedError

    def create_transition(self, posterior: Posterior) -> Transition:
        """Return the result of `build_transition`, with the options that many steps share."""
        return self.build_transition(posterior)

    @property
    def signature(self) -> str:
        """A description of what a `TuningResult` must agree with."""
        transition, shapes = type(self.chain.transition).__name__, self.problem.layout.shapes
        return f"{type(self).__name__} on {shapes} ({transition}, whitening {self.whitening!r})"

    @cached_property
    def problem(self) -> Problem:
        """The block's posterior, compiled."""
        return Problem(Block(self.model, self.rvs, self.whitening, self._example))

    @cached_property
    def chain(self) -> Chain:
        """The chain that is running."""
        return Chain(self.create_transition(self.problem), self.thin, self._n_tune)

    def __getstate__(self) -> dict[str, Any]:
        attributes = {k: v for k, v in self.__dict__.items() if k not in ("problem", "chain")}
        return attributes | {"_pending_progress": self.progress}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        # Unpickling a `CompiledModel` creates new variables.
        self.rvs = select_free_variables(self.model, self.rvs, self.takes_integers)

    def setup_chain(self, rng: Any, tune: int, draws: int) -> None:
        """Reset the step for a new chain."""
        super().setup_chain(rng, tune, draws)
        self.tune = tune > 0
        self._n_tune, self._n_total = tune, tune + draws
        self._n_drawn = self._n_evaluations = self._n_failures = 0
        self._last_failure = np.empty(0)
        self._last_values: list[bytes] = []
        self._pending_progress: dict[str, Any] | None = None
        self.__dict__.pop("chain", None)

    @property
    def progress(self) -> dict[str, Any]:
        """The chain's counters and its state dict, including its adaptation."""
        if self._pending_progress is not None:
            return self._pending_progress
        counts = [self._n_tune, self._n_drawn, self._n_evaluations, self._n_failures]
        return {
            "counts": np.array(counts),
            "last_failure": self._last_failure.copy(),
            "last_values": [np.frombuffer(part, dtype=np.uint8) for part in self._last_values],
            "chain": self.chain.get_state_dict() if self._n_drawn else {},
        }

    @progress.setter
    def progress(self, progress: dict[str, Any]) -> None:
        self._pending_progress = progress

    def step(self, point: Point) -> tuple[dict[str, np.ndarray], list[dict[str, Any]]]:
        """Advance by one stored draw."""
        counts = self._begin_draws(point)
        info = self.chain.draw(self.rng, self.tune)
        point, log_determinant = self._end_draws(point, 1)
        log_density = self.chain.state.log_density - log_determinant
        n_evaluations, n_failures = counts.tolist()
        return point, [self._build_stats(info, n_evaluations, n_failures, log_density)]

    @property
    def is_adapting(self) -> bool:
        """Whether the next tuning draw may adapt the chain."""
        has_started = self._n_drawn > 0 and self._pending_progress is None
        return not has_started or self.chain.n_tuned < self.chain.tune

    def draw_block(self, point: Point, count: int) -> tuple[np.ndarray, Point, dict[str, Any]]:
        """Advance by `count` draws without adaptation, if the transition `can_fill_blocks`.

        Returns the draws as rows of z, the last as a point, and statistics that are arrays or are
        common to all draws. ``"model_logp"`` is the log density of z.
        """
        self._begin_draws(point)
        block = self.chain.draw_block(count, self.rng)
        point, _ = self._end_draws(point, count)
        info = TransitionInfo(
            self.chain.thin, block.accepted_counts, np.nan, n_divergences=block.divergence_counts
        )
        n_evaluations, n_failures = np.diff(block.cumulative_counts, axis=0, prepend=0).T
        stats = self._build_stats(info, n_evaluations, n_failures, block.log_densities)
        return block.positions, point, stats

    def copy_for_thread(self) -> Self:
        """Return a copy that shares the compiled functions, and that `setup_chain` must reset."""
        clone = object.__new__(type(self))
        clone.__dict__ = self.__dict__ | {"problem": self.problem.copy_for_thread()}
        return clone

    def _begin_draws(self, point: Point) -> np.ndarray:
        """Move the chain to `point`; return the counts of evaluations and failures, set to zero."""
        self.synchronize_with_point(point)
        counts = self.problem.base_target.counts[:THREAD_STATUS]
        counts.fill(0)
        return counts

    def _end_draws(self, point: Point, count: int) -> tuple[dict[str, np.ndarray], float]:
        """Update the counters; return the new point, and the log Jacobian of the whitening."""
        problem = self.problem
        n_evaluations, n_failures, _ = problem.base_target.counts.tolist()
        flat, log_determinant = problem.to_values(self.chain.state.position)
        values = problem.layout.unflatten(flat)
        self._last_values = [value.tobytes() for value in values.values()]
        self._n_drawn += count
        self._n_evaluations += n_evaluations
        if n_failures:
            self._n_failures += n_failures
            self._last_failure = problem.base_target.last_failure.copy()
        return {**point, **values}, log_determinant

    def _build_stats(
        self, info: TransitionInfo, n_evaluations: Any, n_failures: Any, log_density: Any
    ) -> dict[str, Any]:
        stats = {
            "accepted": info.n_accepted / info.n_proposed,
            "n_evals": n_evaluations,
            "n_failed": n_failures,
            "thin": self.chain.thin,
            "model_logp": log_density,
            "warning": self._build_failure_warning() if self._n_drawn == self._n_total else None,
        }
        extra_stats = self.chain.transition.get_stats(info).items()
        return stats | {name: x for name, x in extra_stats if name in self.stats_dtypes_shapes}

    def _load_tuning(self, tuning: TuningResult) -> None:
        if not isinstance(tuning, TuningResult):
            raise TypeError(f"tuning must be a result of pmi.run_pilot, not {tuning!r}.")
        if tuning.signature != self.signature:
            raise ValueError(
                f"tuning is for {tuning.signature}, but this step is {self.signature}. Build it "
                "with the pilot's class, variables and reference."
            )
        self.pilot, self.default_tune_steps = tuning.state, TUNE_AFTER_PILOT

    def refresh_problem(self, point: Point, compare_values: bool = True) -> None:
        """Discard the problem if the model's data have changed; see `Problem.has_new_data`."""
        if "problem" in self.__dict__ and self.problem.has_new_data(compare_values):
            self._pending_progress = self.progress | {"last_values": []}
            del self.problem
        if "problem" not in self.__dict__:
            self._example = {name: np.array(value) for name, value in point.items()}
            self.__dict__.pop("chain", None)

    def synchronize_with_point(self, point: Point) -> None:
        """Update the problem and the chain for `point`, the model's data and any pending state."""
        is_first = self._pending_progress is not None or not self._n_drawn
        self.refresh_problem(point, compare_values=is_first)
        has_changed = self.problem.context.update(point)
        if is_first:
            self._check_stochastic_solver()
        if self._pending_progress is not None:
            has_changed = self._resume(self._pending_progress)
        problem, chain = self.problem, self.chain
        if not chain.is_started and self.pilot is not None:
            chain.start_from_pilot(self.pilot, self.rng)
            chain.tune = 0 if self.is_pilot_final else chain.tune
        elif not chain.is_started:
            position = find_starting_point(problem, chain.transition.target, point, self.rng)
            chain.start(position, self.rng)
        elif has_changed or self._last_values != [
            point[name].tobytes() for name in problem.layout.slices
        ]:
            position = problem.from_point(point)
            if self.takes_integers:  # their rounding errors are part of the chain's state
                previous = chain.state.position
                position += previous - problem.domain.round_integers(previous)
            chain.state = chain.transition.build_state(position)

    def _check_stochastic_solver(self) -> None:
        """Raise ValueError for a stochastic solver, unless the step is exactly pseudo-marginal."""
        if not self.problem.precision.is_stochastic:
            return
        if not self.is_pseudo_marginal or self.chain.transition.needs_gradient:
            raise ValueError(
                f"The solver is stochastic, and {type(self).__name__} needs a deterministic "
                "one. Use PCN or AdaptiveMetropolis, or fix the solver's random seed."
            )
        if excluded := list(self.problem.context.variables):
            raise ValueError(
                f"The solver is stochastic, so one step must take all variables, but {excluded} "
                f"are not in this {type(self).__name__}. Add them, or fix the solver's random seed."
            )

    def _resume(self, progress: dict[str, Any]) -> bool:
        """Load `progress`, and return whether the density may have changed since it was saved."""
        check_keys(
            type(self).__name__, progress, ("counts", "last_failure", "last_values", "chain")
        )
        self._pending_progress = None
        counts = progress["counts"].tolist()
        self._n_tune, self._n_drawn, self._n_evaluations, self._n_failures = counts
        self._last_failure = progress["last_failure"]
        self._last_values = [part.tobytes() for part in progress["last_values"]]
        self.__dict__.pop("chain", None)
        if self._n_drawn:
            self.chain.load_state_dict(progress["chain"])
            self.chain.check_started()
        return bool(self.problem.context.variables)

    def _build_failure_warning(self) -> SamplerWarning | None:
        if not self._n_failures:
            return None
        message = (
            f"{self._n_failures} of this chain's {self._n_evaluations} model evaluations failed "
            "and were rejected, so the posterior leaves out where the model fails. One was at "
            f"{format_point(self.problem, self._last_failure)}."
        )
        return SamplerWarning(WarningType.BAD_PARAMS, message, "warn")

    def _progressbar_config(self, n_chains: int = 1) -> tuple[list[Any], dict[str, list[int]]]:
        columns = [
            TextColumn(f"{{task.fields[{stat}]:{spec}}}", table_column=Column(heading, ratio=1))
            for stat, heading, spec in self.progress_columns
        ]
        return columns, {stat: [0] * n_chains for stat, _, _ in self.progress_columns}

    def _make_progressbar_update_functions(self) -> tuple[Callable[..., dict[str, Any]]]:
        return (lambda stats: {stat: stats[stat] for stat, _, _ in self.progress_columns},)
