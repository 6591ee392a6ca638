"""`Filter`: maps new data and the current distribution to the next distribution."""

import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Executor
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import xarray as xr
from pymc import Model, modelcontext
from pymc.exceptions import SamplingError
from pymc.progress_bar import create_simple_progress
from pymc.util import get_random_generator

from pymc_inverse.backends.numba_batch import Backend
from pymc_inverse.filters import storage
from pymc_inverse.filters.dynamics import TransitionFunction
from pymc_inverse.filters.factory import create_method
from pymc_inverse.filters.outputs import FilterOutputs
from pymc_inverse.filters.results import FilterRecord, build_result
from pymc_inverse.filters.series import split_series
from pymc_inverse.filters.state_space import StateSpace
from pymc_inverse.model.densities import create_workers
from pymc_inverse.runtime.blas import limit_blas_threads
from pymc_inverse.sampling.full_problem import build_full_problem
from pymc_inverse.smc.tempering import NoParticleError


class Filter:
    """Updates a posterior one observation at a time, without recompiling.

    The model describes one update: its prior is that of the state at the first, and its `pm.Data`
    hold the values that change. The model is not modified.

    Parameters
    ----------
    model : Model, optional
    method : {"auto", "kalman", "ensemble", "particle"}
        ``"kalman"`` is exact, for linear-Gaussian models. ``"ensemble"`` is approximate, for large
        states with Gaussian observations. ``"particle"`` takes any model. ``"auto"`` is the first
        where it applies, and otherwise the last.
    draws : int, optional
        The number of particles, of members, or of the Kalman filter's draws in `result`. By default
        1,000, but more members if the observations are many, and 10,000 particles for a fixed
        unknown with a noisy state. Those particles then grow in number with the series, to keep
        their accuracy.
    transition : callable, optional
        From a dict of the model's variables and data to a dict of next values, with noise such as
        ``pm.Normal.dist(0, 1)`` in them. It acts before each update but the first. Variables that
        it omits stay fixed.
    smooth : bool, default False
        Keep every update's distribution, so that `result` also gives each state given all data.
    linearise : bool, default False
        Let ``"kalman"`` accept nonlinear models, linearized at the mean: the extended Kalman
        filter.
    inflation : float or "auto"
        The factor on an ensemble's sd before each analysis. ``"auto"`` estimates it for an evolving
        state, and is one for a fixed unknown.
    localisation : matrix, dict or callable, optional
        The weight of each observation for each value of an ensemble's state; see `taper`. A dict
        gives one by variable, and a callable makes either from a dict of the update's data.
    cores, executor, backend
        Where the model is evaluated; see `sample_smc`.
    var_names, random_seed, progressbar
        As in `pm.sample`. The progress bar is that of `update_series`.

    Examples
    --------
    >>> import pymc as pm, pymc_inverse as pmi
    >>> with pm.Model() as model:
    ...     u = pm.Normal("u", 0, 1)
    ...     y = pm.Normal("y", u, 1, observed=pm.Data("value", 0.0))
    >>> tracker = pmi.Filter(model, method="kalman")
    >>> for value in (1, 2, 3):
    ...     tracker.update({"value": value})
    >>> tracker.result()["filtered"]["u"][:, -1].values.round(3).tolist()
    [1.5, 0.5]
    """

    def __init__(
        self,
        model: Model | None = None,
        method: Literal["auto", "kalman", "ensemble", "particle"] = "auto",
        draws: int | None = None,
        transition: TransitionFunction | None = None,
        *,
        smooth: bool = False,
        linearise: bool = False,
        inflation: float | Literal["auto"] = "auto",
        localisation: Any = None,
        cores: int | None = None,
        executor: Executor | None = None,
        backend: Backend = "numba",
        var_names: Sequence[str] | None = None,
        random_seed: Any = None,
        progressbar: bool = True,
    ) -> None:
        problem = build_full_problem(modelcontext(model), allow_singular=True)
        self._space = space = StateSpace(problem, transition)
        if not space.data.input_indices:
            raise ValueError(
                "The model's likelihood has no pm.Data to update. Wrap the observations in one: "
                "observed=pm.Data('name', first_values)."
            )
        workers = create_workers(cores, executor, backend)
        self._method = create_method(
            method, space, draws, workers, backend, linearise, inflation, localisation
        )
        self._method.keeps_history = bool(smooth)
        self._outputs = FilterOutputs(self._method, var_names)
        self._settings: dict[str, Any] = {
            "method": self._method.name,
            "draws": int(self._method.draws),
            "smooth": bool(smooth),
            "linearise": bool(linearise),
            "inflation": inflation if isinstance(inflation, str) else float(inflation),
            "var_names": var_names and list(var_names),
        }
        self._is_localized, self._progressbar = localisation is not None, bool(progressbar)
        self._rng = np.random.default_rng(get_random_generator(random_seed).integers(2**63))
        with limit_blas_threads():
            filter_state = self._method.initialize(self._rng)
        self._record = FilterRecord([filter_state], [], [], [], [], space.data.initial_inputs)

    def update(self, data: Mapping[Any, Any], *, time: Any = None) -> None:
        """Assimilate new values of the model's `pm.Data`. If this fails, the filter is unchanged.

        Observations that are NaN, masked or not given are missing; other data keep their values.
        `time` labels the update in the history, and is its index by default.
        """
        self._run_updates([data], None if time is None else [time], progressbar=False)

    def update_series(self, data: Mapping[Any, Any], *, time: Sequence[Any] | None = None) -> None:
        """Make an update for each entry along the first axis of the values, or none if one fails.

        The values may be arrays, lists of arrays of any lengths, or xarray or pandas objects, whose
        labels then give the times.
        """
        self._run_updates(*split_series(data, time, self._space.data), self._progressbar)

    def result(self) -> xr.DataTree:
        """Return the current posterior and the history.

        Returns
        -------
        DataTree
            ``posterior`` has draws of the current state. ``filtered`` and, with `smooth`,
            ``smoothed`` have each variable's mean and sd on (``statistic``, ``time``).
            ``sample_stats`` has the total ``log_marginal_likelihood``, and ``updates`` each
            update's term of it.
        """
        with limit_blas_threads():
            return build_result(self._method, self._outputs, self._record, self._settings["smooth"])

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the filter's complete state to a file, from which `load` resumes exactly."""
        record, method = self._record, self._method
        method.context.set(record.latest_inputs)
        state = method.draw_posterior(record.filter_states[-1], np.random.default_rng(0))[0]
        header = {
            "settings": self._settings,
            "is_localised": self._is_localized,
            "names": self._get_names(),
            "probe": (state, storage.compute_fingerprint(method, state)),
            "rng": self._rng.bit_generator.state,
        }
        storage.write_filter(Path(path), record, header)

    @classmethod
    def load(cls, path: str | os.PathLike[str], model: Model | None = None, **options: Any) -> Self:
        """Open a saved filter.

        Code is not saved, so give the model again, and any `transition` and `localisation`. Other
        `options` are those of `Filter` that set the workers, the backend and the progress bar.
        """
        record, header = storage.read_filter(Path(path))
        if fixed := sorted(options.keys() & {*header["settings"], "random_seed"}):
            raise TypeError(f"{fixed} cannot be passed to load; the saved values are used.")
        self = cls(model, **header["settings"], **options)
        state, expected = header["probe"]
        if self._get_names() != header["names"] or len(state) != self._space.size:
            raise ValueError(
                f"{path} has the state and data {header['names']}, of size {len(state)}, but this "
                f"model and transition have {self._get_names()}, of size {self._space.size}."
            )
        self._method.context.set(record.latest_inputs)
        actual = storage.compute_fingerprint(self._method, state)
        changed = [
            key
            for key in expected.keys() | actual.keys()
            if not np.allclose(
                expected.get(key, np.inf), actual.get(key, 0), rtol=1e-6, atol=0, equal_nan=True
            )
        ]
        if header["is_localised"] != self._is_localized:
            changed.append("localisation")
        if changed:
            raise ValueError(f"{path} was saved with another {' and '.join(sorted(changed))}.")
        self._record = record
        self._rng.bit_generator.state = header["rng"]
        return self

    def _get_names(self) -> list[list[str]]:
        return [[x.name for x in self._space.state], list(self._space.data.input_indices)]

    def _run_updates(
        self, updates: Sequence[Any], times: Iterable[Any] | None, progressbar: bool
    ) -> None:
        method, space, failures = self._method, self._space, self._method.failures
        record, smooth, start = self._record, self._settings["smooth"], len(self._record.times)
        history, stats, moments = record.input_history, record.stats, record.moments
        filter_states, inputs = [*record.filter_states], record.latest_inputs
        state, input_count = filter_states[-1], len(history)
        labels = list(range(start, start + len(updates)) if times is None else times)
        rng_state = self._rng.bit_generator.state
        initial_evals, initial_failures = failures.n_evals, failures.n_failed
        progress = create_simple_progress(progressbar)
        try:
            with limit_blas_threads(), progress:
                task = progress.add_task("Filtering", completed=0, total=len(updates))
                for data in updates:
                    inputs = space.data.read_inputs(data, inputs, is_first=not history)
                    n_observed = space.count_observations(inputs)
                    n_failed = failures.n_failed
                    method.context.set(inputs)
                    state, update_stats = method.update(state, history, n_observed, self._rng)
                    moments.append(self._outputs.compute_moments(method.get_weighted_sample(state)))
                    stats.append(update_stats | {"n_failed": failures.n_failed - n_failed})
                    if smooth or method.needs_input_history or not history:
                        history.append(inputs)
                    if smooth:
                        filter_states.append(state)
                        method.compact_history(filter_states)
                    progress.advance(task)
        except BaseException as error:
            description = f"the update at time {labels[min(len(stats) - start, len(labels) - 1)]}"
            del history[input_count:], stats[start:], moments[start:]
            self._rng.bit_generator.state = rng_state
            if isinstance(error, NoParticleError):
                raise SamplingError(
                    f"Every particle has zero weight in {description}: "
                    f"{failures.n_failed - initial_failures} evaluations failed (NaN, or an "
                    "exception in fails_on) and the rest have zero density. The filter was not "
                    "modified."
                ) from None
            shapes = {name: inputs[index].shape for name, index in space.data.input_indices.items()}
            error.add_note(f"In {description}, with data shapes {shapes}. The filter is unchanged.")
            raise
        record.times.extend(labels)
        filter_states = filter_states if smooth else [state]
        self._record = record._replace(filter_states=filter_states, latest_inputs=inputs)
        if n_failed := failures.n_failed - initial_failures:
            warnings.warn(
                f"{n_failed} of {failures.n_evals - initial_evals} model evaluations failed, so "
                "the posterior excludes the region where the model fails.",
                stacklevel=3,
            )
