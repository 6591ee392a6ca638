"""Limits the package's own linear algebra to one thread."""

from contextlib import AbstractContextManager
from functools import cache
from typing import Any

from threadpoolctl import ThreadpoolController

_get_controller = cache(ThreadpoolController)


def limit_blas_threads() -> AbstractContextManager[Any]:
    """Limit BLAS to one thread.

    The chains already fill the cores, idle BLAS threads spin, and a sum split over threads would
    make a seed's draws depend on their number.
    """
    return _get_controller().limit(limits=1, user_api="blas")
