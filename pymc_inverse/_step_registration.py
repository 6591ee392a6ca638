"""Registers `PCN` with `pm.sample` without importing the steps, which is slow."""

from importlib import import_module
from typing import Any

from pymc.step_methods import STEP_METHODS
from pymc.step_methods.compound import Competence


class DeferredPCN:
    """A placeholder in `STEP_METHODS`, which `PCN` replaces when it is imported."""

    name = "pcn"

    def __new__(cls, **arguments: Any) -> Any:
        """Return a `PCN` step."""
        return _import_pcn()(**arguments)

    @staticmethod
    def _competence(variable: Any, has_gradient: bool) -> Any:
        if has_gradient:
            return [Competence.INCOMPATIBLE]
        return _import_pcn()._competence(variable, False)


def _import_pcn() -> Any:
    return import_module("pymc_inverse.steps").PCN


STEP_METHODS.append(DeferredPCN)
