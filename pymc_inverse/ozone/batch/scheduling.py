"""`retrieve_many`: a batch of occultations, in parallel and resumable."""

import itertools
import os
import warnings
from collections.abc import Generator, Iterable, Mapping
from concurrent import futures
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
import xarray as xr
from pymc.progress_bar import create_simple_progress

from pymc_inverse.ozone.batch.job import Job, Source, format_error, try_retrieve_pickled
from pymc_inverse.ozone.batch.store import ResultStore, lock_results
from pymc_inverse.ozone.models import Method, check_method
from pymc_inverse.ozone.optics import Options
from pymc_inverse.ozone.results import FORMAT_VERSION, INTERVAL
from pymc_inverse.ozone.retrieval import check_run
from pymc_inverse.runtime.processes import WorkerExitError, WorkerPool, select_core_count
from pymc_inverse.runtime.validation import check_count

type Outcome = tuple[str, xr.DataTree | str]

# An executor's size is unknown. This bounds the copies of spectra that wait for it.
_MAX_WAITING = 64


def retrieve_many(
    occultations: Mapping[Any, Source] | Iterable[Source],
    folder: str | os.PathLike[str] | None = None,
    *,
    method: Method = "joint",
    ess: float = 400,
    draws: int | None = None,
    chains: int = 2,
    step: Any = None,
    keep_draws: bool = False,
    cores: int | None = None,
    executor: Any = None,
    random_seed: int | None = None,
    progressbar: bool = True,
    **options: Any,
) -> xr.Dataset:
    """Retrieve many occultations, of any geometry, with one compiled model.

    An occultation that fails, or whose worker process dies, is reported, and the others continue.

    Parameters
    ----------
    occultations : dict or sequence
        Datasets, paths of HARP files, or functions that return a Dataset; the last two are read
        one at a time. In a sequence, a file is named by its stem and the rest by their position.
    folder : path, optional
        Each result is stored here as it finishes. The same call resumes the run, and retries the
        failures. Other settings, or other data under a name, are refused, as is a second call
        while the first is running.
    method, chains, step
        As in `retrieve`, but with two chains by default.
    draws : int, optional
        The draws of each chain, to which more are added until `ess` is reached. With a `step`, none
        are added, so choose `draws` to reach `ess`.
    ess : float
        The minimum bulk ESS of each occultation's profiles.
    keep_draws : bool
        Also store the draws of the profiles in the files in `folder`.
    cores : int, optional
        The number of processes; by default at most 4.
    executor : Executor or Dask client, optional
        Runs the retrievals in place of those processes. Only this process writes to `folder`.
    random_seed : int, optional
        With it, a result depends on nothing but its own data and the settings.
    progressbar : bool
    **options
        Those of `model`.

    Returns
    -------
    Dataset
        Each `summary` of `retrieve`, on `occultation` and `ray` and padded with NaN. `error` says
        why an occultation failed and `warning` why it may be unreliable; otherwise they are empty.

    Examples
    --------
    >>> from pymc_inverse import ozone
    >>> day = [ozone.simulate(altitude=range(20, top, 5), random_seed=top) for top in (50, 60)]
    >>> ozone.retrieve_many(day, cores=1, progressbar=False)["O3"].shape
    (2, 8)
    """
    check_method(method)
    check_run(draws, ess, chains, cores)
    check_count("random_seed", random_seed, minimum=0)
    if not (step is None or callable(step)):
        raise TypeError("`step` must be a class or a function, to make a step for each model.")
    if keep_draws and folder is None:
        raise ValueError("`keep_draws` needs a `folder` to keep them in.")
    job = Job(method, Options(**options), ess, draws, chains, step, keep_draws)
    sources = _name_sources(occultations)
    seed = None if random_seed is None else int(random_seed)
    with lock_results(folder):
        store = None if folder is None else ResultStore(Path(folder), job.get_settings(), seed)
        seed = store.seed if store else np.random.SeedSequence(seed).entropy  # type: ignore[assignment]
        if store:
            stored_options = replace(job.options, refraction=store.refraction)
            job = replace(job, options=stored_options, is_uncorrected=store.is_uncorrected)
        outcomes_by_name = _load_finished(store, sources, job) if store else {}
        pending = [
            (name, source, seed) for name, source in sources.items() if name not in outcomes_by_name
        ]
        progress = create_simple_progress(bool(progressbar))
        with progress, closing(_run_jobs(job, pending, cores, executor)) as outcomes:
            task = progress.add_task(
                "Occultations", completed=len(outcomes_by_name), total=len(sources)
            )
            for name, outcome in outcomes:
                if store and not isinstance(outcome, str):
                    store.save(name, outcome)
                outcomes_by_name[name] = (
                    outcome if isinstance(outcome, str) else outcome["summary"].to_dataset()
                )
                progress.update(task, completed=len(outcomes_by_name), refresh=True)
    batch = _concatenate_outcomes({name: outcomes_by_name[name] for name in sources})
    for column, phrase in (("error", "failed"), ("warning", "have a warning")):
        if len(reports := batch[column][batch[column] != ""]):
            warnings.warn(
                f"{len(reports)} of {len(sources)} occultations {phrase}; see the result's "
                f"{column!r}. The first is {reports['occultation'].item(0)!r}: {reports.item(0)}",
                stacklevel=2,
            )
    return batch.assign_attrs(format_version=FORMAT_VERSION, retrieval=method, interval=INTERVAL)


def _name_sources(occultations: Mapping[Any, Source] | Iterable[Source]) -> dict[str, Source]:
    if isinstance(occultations, xr.Dataset | str | os.PathLike):
        raise TypeError("`occultations` must be a list or a dict of them; for one, use `retrieve`.")
    if isinstance(occultations, Mapping):
        pairs = [(str(name), source) for name, source in occultations.items()]
    else:
        pairs = [
            (Path(source).stem if isinstance(source, str | os.PathLike) else str(index), source)
            for index, source in enumerate(occultations)
        ]
    if not pairs:
        raise ValueError("`occultations` is empty.")
    sources = dict(pairs)
    if len(sources) < len(pairs):
        names = [name for name, _ in pairs]
        raise ValueError(
            f"Two occultations have the name {max(names, key=names.count)!r}. Give a dict, with a "
            "name for each."
        )
    return sources


def _load_finished(
    store: ResultStore, sources: dict[str, Source], job: Job
) -> dict[str, xr.Dataset | str]:
    """Return the stored summaries, having checked that they are of these data."""
    outcomes_by_name: dict[str, xr.Dataset | str] = {}
    uncorrected_count = 0
    for name, source in sources.items():
        if (summary := store.load(name)) is None:
            continue
        try:
            data = job.read_occultation(source)
            identity = job.compute_identity(data)
        except Exception as error:
            outcomes_by_name[name] = (
                f"{format_error(error)} Its earlier result is still in {store.get_path(name).name}."
            )
            continue
        if identity != summary.attrs["data"]:
            raise ValueError(
                f"{store.get_path(name)} was retrieved from other data than {name!r} now has. The "
                "directory was not modified; give a new path, or remove that file."
            )
        outcomes_by_name[name] = summary
        uncorrected_count += job.needs_new_directory(data)
    if uncorrected_count:
        warnings.warn(
            f"{uncorrected_count} results in {store.path} have format 1, whose model has no "
            "dilution, scintillation or background. On real Level 1 spectra their NO2, aerosol and "
            "air are wrong; give a new path to retrieve them again.",
            stacklevel=3,
        )
    return outcomes_by_name


def _run_jobs(job: Job, pending: list[Any], cores: int | None, executor: Any) -> Generator[Outcome]:
    """Yield each name with its result or its error, as they finish."""
    cores = select_core_count(cores)
    if executor is not None:
        is_dask_client = hasattr(executor, "get_executor")
        executor = executor.get_executor(pure=False) if is_dask_client else executor
        yield from _run_on_executor(job, pending, executor)
    elif cores > 1:
        yield from _run_on_workers(job, pending, cores)
    else:
        yield from ((work[0], job.try_retrieve(*work)) for work in pending)


def _run_on_workers(job: Job, pending: list[Any], cores: int) -> Generator[Outcome]:
    """Use a pool for each worker, since a dead worker fails every task of its pool."""
    running: dict[futures.Future, tuple[str, WorkerPool]] = {}
    waiting = iter(pending)

    def submit_next(pool: WorkerPool) -> None:
        if (work := next(waiting, None)) is None:
            pool.shutdown()
        else:
            running[_submit_work(pool, job, work)] = work[0], pool

    try:
        for _ in range(min(cores, len(pending))):
            submit_next(WorkerPool(1))
        while running:
            for future in futures.wait(running, return_when=futures.FIRST_COMPLETED).done:
                name, pool = running[future]
                try:
                    with pool.context.report_exits():
                        outcome = future.result()
                except WorkerExitError as error:
                    pool.shutdown()
                    outcome, pool = format_error(error), WorkerPool(1)
                del running[future]
                submit_next(pool)
                yield name, outcome
    finally:
        for _, pool in running.values():
            pool.shutdown(cancel_futures=True)


def _run_on_executor(job: Job, pending: list[Any], executor: Any) -> Generator[Outcome]:
    """Use the caller's executor. A task that it loses counts as a failed occultation."""
    running: dict[futures.Future, str] = {}
    waiting = iter(pending)
    try:
        while True:
            for work in itertools.islice(waiting, _MAX_WAITING - len(running)):
                running[_submit_work(executor, job, work)] = work[0]
            if not running:
                return
            for future in futures.wait(running, return_when=futures.FIRST_COMPLETED).done:
                error = future.exception()
                outcome = format_error(error) if isinstance(error, Exception) else future.result()
                yield running.pop(future), outcome
    finally:
        for future in running:
            future.cancel()


def _submit_work(executor: Any, job: Job, work: tuple[Any, ...]) -> futures.Future:
    try:
        future: futures.Future = executor.submit(
            try_retrieve_pickled, cloudpickle.dumps((job, *work))
        )
    except futures.BrokenExecutor as error:
        future = futures.Future()
        future.set_exception(error)
    return future


def _concatenate_outcomes(outcomes: dict[str, xr.Dataset | str]) -> xr.Dataset:
    rows = []
    for outcome in outcomes.values():
        if isinstance(outcome, str):
            rows.append(xr.Dataset({"error": outcome, "warning": ""}, {"ray": np.arange(0)}))
            continue
        row = outcome.drop_indexes("altitude").rename_dims(altitude="ray").reset_coords()
        rows.append(row.assign(error="").assign_coords(ray=np.arange(row.sizes["ray"])))
    batch = xr.concat(
        rows, "occultation", data_vars="all", join="outer", combine_attrs="drop_conflicts"
    )
    batch = batch.assign_coords(occultation=list(outcomes)).drop_attrs(deep=False)
    return batch.set_coords([name for name in ["altitude"] if name in batch])
