"""One tuning run, whose reference, step size and thinning all chains then share."""

import time
from typing import Any

import numpy as np
from pymc.util import get_random_generator

from pymc_inverse.model.variables import Point
from pymc_inverse.runtime.blas import limit_blas_threads
from pymc_inverse.runtime.state import check_keys
from pymc_inverse.runtime.validation import check_count
from pymc_inverse.sampling.checkpoint.serialization import (
    SaveThrottle,
    deserialize_state,
    serialize_state,
)
from pymc_inverse.sampling.checkpoint.store import CheckpointStore
from pymc_inverse.steps.base import Step
from pymc_inverse.steps.tuning import TuningResult

_RECORDED_STATS = ("n_evals", "diverging", "beta")
_POINT_COUNT = 30


def run_pilot(step: Step, tune: int | None = None, *, random_seed: Any = None) -> TuningResult:
    """Tune a step once, so that many chains or similar data sets can share the result.

    Parameters
    ----------
    step : step
        One of the package's steps, other than `LabelGibbs`, for all free variables of its model.
    tune : int, optional
        The number of tuning draws, at least 30. By default, the step's own.
    random_seed
        As in `pm.sample`.

    Returns
    -------
    TuningResult
        Pass it as `tuning=` to a step with the same class, variables and options. That step's
        model may have other data.

    Examples
    --------
    >>> import pymc as pm, pymc_inverse as pmi
    >>> with pm.Model():
    ...     y = pm.Poisson("y", pm.math.exp(pm.Normal("u", shape=10)).sum(), observed=15)
    ...     tuning = pmi.run_pilot(pmi.HilbertHMC(), random_seed=0)
    ...     idata = pmi.sample(step=pmi.HilbertHMC(tuning=tuning), quiet=True)
    """
    if not isinstance(step, Step):
        raise TypeError(f"step must be an instance such as pmi.HilbertHMC(), not {step!r}.")
    check_count("tune", tune, minimum=_POINT_COUNT)
    if excluded := list(step.problem.context.variables):
        raise ValueError(f"A pilot needs a step for all variables, but {excluded} are not in it.")
    length = tune or step.default_tune_steps
    step.setup_chain(get_random_generator(random_seed, copy=False).spawn(1)[0], length, 1)
    with limit_blas_threads():
        return tune_step(step, step.problem.block.example_point, length)


def tune_step(
    step: Step,
    point: Point,
    length: int,
    store: CheckpointStore | None = None,
    name: str = "",
    max_thin: float = np.inf,
) -> TuningResult:
    """Tune a step that is set up for `length` draws, resuming the pilot `name` from `store`.

    The run stops early if, after its first third, a draw needs more than `max_thin` steps. It is
    extended while a transport map has not converged.
    """
    run: dict[str, Any] = {"draw_count": 0, "point": dict(point), "stats": []}
    if saved := store and store.load(f"pilot {name}"):
        saved.pop("positions", None)  # earlier releases stored them
        check_keys(f"the pilot of {name}", saved, [*run, "step"])
        step.sampling_state = deserialize_state(saved.pop("step"), step.sampling_state)
        run = saved
    throttle, times, points, log_densities = SaveThrottle(), [], [], []
    length += step.progress["chain"].get("n_repeated", 0)
    while run["draw_count"] < length:
        start = time.perf_counter()
        run["point"], [stats] = step.step(run["point"])
        times.append(time.perf_counter() - start)
        run["draw_count"] += 1
        step.problem.evaluator.add_solves(stats["n_evals"])
        length += step.chain.extend_tuning()
        if run["draw_count"] > length / 3 and stats["thin"] > max_thin:
            length = run["draw_count"]
        if run["draw_count"] > 0.75 * length:
            run["stats"].append([float(stats.get(stat, np.nan)) for stat in _RECORDED_STATS])
        if run["draw_count"] > length - _POINT_COUNT:
            points.append(run["point"])
            log_densities.append(stats["model_logp"])
        if store and run["draw_count"] < length and throttle.is_due():
            with throttle:
                store.save(f"pilot {name}", run | {"step": serialize_state(step.sampling_state)})
    return TuningResult(
        step.signature,
        step.chain.get_state_dict(),
        {key: np.array([x[key] for x in points]) for key in point},
        np.array(log_densities),
        dict(zip(_RECORDED_STATS, np.mean(run["stats"], axis=0).tolist(), strict=True)),
        float(np.median(times[-_POINT_COUNT:])),
    )
