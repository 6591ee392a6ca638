"""Starts the package's worker processes, and reports on those that exit unexpectedly."""

import gc
import marshal
import math
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager, suppress
from multiprocessing.context import BaseContext
from pathlib import Path
from threading import Thread
from typing import Any, cast

import numpy as np

# Limits on the record of its last solver call that a worker keeps in shared memory.
_MAX_RECORDED_INPUTS, _MAX_RECORDED_VALUES, _RECORD_BYTES = 16, 1000, 2**19
# A closed pipe is noticed slightly before its process has an exit code.
_JOIN_TIMEOUT = 1.0


# The first use of `multiprocessing` fixes its default as if the program had chosen it. A separate
# instance of the same context behaves identically, and tells the two cases apart.
_dispatcher: Any = multiprocessing.context._default_context  # type: ignore[attr-defined]
_implicit_context = _dispatcher._default_context = type(_dispatcher._default_context)()

# In a worker: a byte that is 1 while it runs, and then the marshaled chain index and solver call.
_record: memoryview | None = None
_chain: int | None = None


class WorkerExitError(BrokenProcessPool):
    """A worker process crashed or exited before it had finished."""


def select_core_count(cores: int | None) -> int:
    """Return `cores`, or by default the number of CPUs, up to 4 as in PyMC."""
    return cores or min(4, os.cpu_count() or 1)


def select_start_method() -> str:
    """Return the start method that the program has set; otherwise "fork" on Linux.

    Python's default there is a fork server. Its workers import PyMC and load the model anew, which
    takes longer than most runs, and they fail in a script that has no ``__main__`` guard.
    """
    method = multiprocessing.get_start_method(allow_none=True)
    if method is None or multiprocessing.get_context() is _implicit_context:
        return "fork" if sys.platform == "linux" else str(_implicit_context.get_start_method())
    # A default that was fixed before this module was imported still looks like a choice.
    is_unusable = method == "forkserver" and sys.platform == "linux" and _is_unguarded_script()
    return "fork" if is_unusable else method


def _is_unguarded_script() -> bool:
    path = Path(getattr(sys.modules["__main__"], "__file__", None) or "")
    return path.is_file() and b"__main__" not in path.read_bytes()


class WorkerContext:
    """A `multiprocessing` context that reports which of its processes died, and on what input."""

    def __init__(self, context: Any = None) -> None:
        is_name = context is None or isinstance(context, str)
        self._context: Any = multiprocessing.get_context(context) if is_name else context
        self._workers: list[tuple[Any, Any]] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)

    def Process(self, *, target: Callable[..., None], args: Sequence[Any], **options: Any) -> Any:
        """Return a process that records its solver calls."""
        record = self._context.RawArray("B", _RECORD_BYTES)
        process = self._context.Process(target=_run_worker, args=(record, target, *args), **options)
        self._workers.append((process, record))
        return process

    @contextmanager
    def report_exits(self) -> Iterator[None]:
        """Convert the broken pipe or pool that a dead worker causes to a `WorkerExitError`."""
        try:
            yield
        except (EOFError, ConnectionError, BrokenProcessPool) as error:
            unfinished = [worker for worker in self._workers if worker[1][0]]
            for process, _ in unfinished:
                process.join(_JOIN_TIMEOUT / len(unfinished))
            exited = [worker for worker in unfinished if worker[0].exitcode is not None]
            if not exited:
                raise
            # After one worker dies, the others are stopped with SIGTERM.
            process, record = min(exited, key=lambda worker: worker[0].exitcode == -signal.SIGTERM)
            raise WorkerExitError(_describe_exit(process, record)) from error


class WorkerPool(ProcessPoolExecutor):
    """A pool whose workers use a `WorkerContext`, and each call `initialize` when they start."""

    def __init__(
        self, worker_count: int, context: Any = None, initialize: Callable[[], None] | None = None
    ) -> None:
        self.context = WorkerContext(context or select_start_method())
        super().__init__(worker_count, cast(BaseContext, self.context), _set_up, (initialize,))


def _set_up(initialize: Callable[[], None] | None) -> None:
    gc.freeze()  # a worker collects only its own garbage
    Thread(target=_exit_with_parent, daemon=True).start()
    if initialize is not None:
        initialize()


def _exit_with_parent() -> None:
    """Wait for the parent to end. If it is killed, the pool's workers would block forever."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def is_worker() -> bool:
    """Return whether this process was started by a `WorkerContext`."""
    return _record is not None


def record_chain(chain: int) -> None:
    """In a worker, note the index of the chain that it is running."""
    global _chain
    _chain = chain
    record_solver_call("", ())


def record_solver_call(label: str, inputs: Sequence[np.ndarray]) -> None:
    """In a worker, store a call where the parent can read it if the worker dies."""
    if _record is not None:
        arrays = [
            (x.dtype.char, x.shape, x.ravel()[:_MAX_RECORDED_VALUES].tobytes())
            for x in inputs[:_MAX_RECORDED_INPUTS]
        ]
        data = marshal.dumps((_chain, label, arrays))
        _record[1 : 1 + len(data)] = data


def _run_worker(record: Any, target: Callable[..., None], *arguments: Any) -> None:
    global _record
    _record = memoryview(record).cast("B")
    _record[0] = 1  # the exit code is ambiguous: Fortran's STOP exits with 0
    with suppress(KeyboardInterrupt):  # the parent receives it too, and reports it
        target(*arguments)
    _record[0] = 0


def _describe_exit(process: Any, record: Any) -> str:
    chain, label, arrays = marshal.loads(bytes(record)[1:]) if record[1] else (None, "", ())
    if process.name.startswith("worker_chain_"):  # PyMC's name for it
        chain = process.name.removeprefix("worker_chain_")
    subject = "A worker process" if chain is None else f"The worker process of chain {chain}"
    if (code := process.exitcode) < 0:
        message = f"{subject} was killed by signal {-code} ({signal.strsignal(-code)})."
    else:
        message = f"{subject} exited with code {code} before it had finished."
    if not label:
        return message
    inputs = ", ".join(_describe_array(*array) for array in arrays)
    return f"{message} Its last solver call: {label} with {inputs}"


def _describe_array(dtype: str, shape: tuple[int, ...], data: bytes) -> str:
    values = np.frombuffer(data, dtype)
    with np.printoptions(floatmode="unique"):
        if len(values) == math.prod(shape):
            return repr(values.reshape(shape))
        return f"an array of shape {shape} that starts with {values[:8]}"
