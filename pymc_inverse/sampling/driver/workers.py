"""Where the slices of chains run: in the caller, in threads or in processes."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

from pymc_inverse.graph.dependencies import is_compiled
from pymc_inverse.runtime.blas import limit_blas_threads
from pymc_inverse.runtime.processes import WorkerPool, record_chain
from pymc_inverse.runtime.target import CANCELLED, THREAD_STATUS, WORKER_THREAD
from pymc_inverse.sampling.driver.recorders import BlockRecorder
from pymc_inverse.sampling.driver.runner import ChainRunner, Slice, Task

type Submit = Callable[[Task], Future[Slice]]

_process_runner: ChainRunner  # set in each worker process


def can_use_threads(runner: ChainRunner) -> bool:
    """Return whether the chains spend their time in compiled code that needs no GIL.

    Without a pilot, each chain would first fit its own reference, in Python.
    """
    step, recorder = runner.step, runner.recorder
    if not isinstance(recorder, BlockRecorder) or step.pilot is None:
        return False
    stored = recorder.get_quantities(step).graph
    return is_compiled([*step.problem.log_prior_and_likelihood, stored])


def start_workers(
    runner: ChainRunner, tasks: Sequence[Task], count: int, use_threads: bool, mp_ctx: Any
) -> AbstractContextManager[Submit]:
    """Return a context with `count` workers. `tasks` holds the first task of each chain."""
    if use_threads:
        return _start_threads(runner, tasks, count)
    return _run_in_caller(runner) if count == 1 else _start_processes(runner, count, mp_ctx)


@contextmanager
def _run_in_caller(runner: ChainRunner) -> Iterator[Submit]:
    def submit(task: Task) -> Future[Slice]:
        future: Future[Slice] = Future()
        future.set_result(runner.run_task(task))
        return future

    yield submit


@contextmanager
def _start_threads(runner: ChainRunner, tasks: Sequence[Task], count: int) -> Iterator[Submit]:
    # A chain's start may compile, which is not thread-safe. The copies inherit what this compiles.
    runner.load_chain(tasks[0])
    runner.step.synchronize_with_point(runner.point)
    runners = {task.chain: runner.copy_for_thread() for task in tasks}

    def set_status(status: int) -> None:
        for runner in runners.values():
            runner.step.problem.base_target.counts[THREAD_STATUS] = status

    set_status(WORKER_THREAD)
    with ThreadPoolExecutor(count) as pool:
        try:
            yield lambda task: pool.submit(runners[task.chain].run_task, task)
        finally:
            set_status(CANCELLED)


@contextmanager
def _start_processes(runner: ChainRunner, count: int, mp_ctx: Any) -> Iterator[Submit]:
    with WorkerPool(count, mp_ctx, partial(_set_runner, runner)) as pool:
        try:
            with pool.context.report_exits():
                yield lambda task: pool.submit(_run_in_process, task)
        except BaseException:
            pool.terminate_workers()
            raise


def _set_runner(runner: ChainRunner) -> None:
    global _process_runner
    _process_runner = runner


def _run_in_process(task: Task) -> Slice:
    record_chain(task.chain)
    try:
        with limit_blas_threads():
            return _process_runner.run_task(task)
    except Exception as error:
        error.add_note(f"It was raised in the worker process of chain {task.chain}.")
        raise
