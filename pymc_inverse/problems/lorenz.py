"""The Lorenz-96 model, as a test of filters."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pymc as pm

from pymc_inverse.runtime.validation import check_allocation, check_count

FORCING, TIME_STEP = 8.0, 0.05


class FilteringProblem(NamedTuple):
    """A filtering problem with its simulated truth and observations, as (time, site)."""

    model: pm.Model
    transition: Callable[[Mapping[str, Any]], Any]
    truth: np.ndarray
    observations: np.ndarray


def lorenz_96(n_times: int = 1000, size: int = 40, seed: int = 0) -> FilteringProblem:
    """Simulate the chaotic ring of Lorenz (1996) with forcing 8, all observed every 0.05.

    The noise has unit sd. The state is ``x`` and the data are ``measured``. The prior has unit sd,
    about a point that is one such sd from the truth.

    Examples
    --------
    >>> import pymc_inverse as pmi
    >>> model, transition, truth, observations = lorenz_96(200)
    >>> tracker = pmi.Filter(model, "ensemble", 40, transition, random_seed=0, progressbar=False)
    >>> tracker.update_series({"measured": observations})
    >>> bool(abs(tracker.result()["filtered"]["x"][0] - truth).mean() < 0.3)
    True
    """
    check_count("n_times", n_times)
    check_count("size", size, minimum=4)
    check_allocation(f"{n_times:,} times of `size` {size:,}", 4 * (500 + int(n_times)) * int(size))
    rng, sites = np.random.default_rng(seed), np.arange(size)

    def compute_tendency(x: Any) -> Any:
        return (x[(sites + 1) % size] - x[sites - 2]) * x[sites - 1] - x + FORCING

    def take_step(x: Any) -> Any:
        k1 = compute_tendency(x)
        k2 = compute_tendency(x + TIME_STEP / 2 * k1)
        k3 = compute_tendency(x + TIME_STEP / 2 * k2)
        return x + TIME_STEP / 6 * (k1 + 2 * k2 + 2 * k3 + compute_tendency(x + TIME_STEP * k3))

    trajectory = [FORCING + rng.standard_normal(size)]
    for _ in range(500 + n_times):  # 500 spin-up steps reach the attractor
        trajectory.append(take_step(trajectory[-1]))
    truth = np.array(trajectory[-n_times:])
    with pm.Model(coords={"site": sites}) as model:
        x = pm.Normal("x", truth[0] + rng.standard_normal(size), 1, dims="site")
        pm.Normal("y", x, 1, observed=pm.Data("measured", truth[0] * 0, dims="site"), dims="site")
    observations = truth + rng.standard_normal(truth.shape)
    return FilteringProblem(model, lambda state: take_step(state["x"]), truth, observations)
