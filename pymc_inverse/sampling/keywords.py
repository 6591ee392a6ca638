"""The keywords that `sample` forwards, and the methods that each applies to."""

import difflib
import inspect
from collections.abc import Callable, Collection
from typing import Any

import pymc as pm
from pymc.step_methods import STEP_METHODS
from pymc.step_methods.hmc.base_hmc import BaseHMC

from pymc_inverse.sampling.driver.run import RunOptions


def _list_parameters(*functions: Callable[..., Any]) -> set[str]:
    parameters = [x for f in functions for x in inspect.signature(f).parameters.values()]
    return {x.name for x in parameters if x.kind is not x.VAR_KEYWORD} - {"self"}


_GENERAL_KEYWORDS = _list_parameters(pm.sample)
_NUTS_PARAMETERS = _list_parameters(pm.NUTS.__init__, BaseHMC.__init__)
DRIVER_KEYWORDS = set(RunOptions._field_defaults)
NUTS_KEYWORDS = {"nuts", "nuts_sampler", "init"} | (_NUTS_PARAMETERS - _GENERAL_KEYWORDS)


def list_step_keywords() -> set[str]:
    """Return the keywords that hold the options of a step which PyMC assigns."""
    return {method.name for method in STEP_METHODS}


def check_keywords(names: Collection[str], driver_feature: str | None) -> None:
    """Raise TypeError for a keyword that would otherwise fail only after exploration.

    `driver_feature` names a feature of the call that `pm.sample` lacks, if there is one.
    """
    known = _GENERAL_KEYWORDS | NUTS_KEYWORDS | list_step_keywords()
    for name in sorted({*names} - known):
        similar = difflib.get_close_matches(name, known | {"checkpoint", "ess"}, n=1)
        hint = f" Did you mean {similar[0]!r}?" if similar else ""
        raise TypeError(f"pmi.sample got an unexpected keyword argument {name!r}.{hint}")
    unsupported = {*names} - (DRIVER_KEYWORDS - {"init"})
    if driver_feature and unsupported:
        hint = " For the log likelihood, call pm.compute_log_likelihood on the result."
        raise TypeError(
            f"With {driver_feature}, pmi.sample does not take {sorted(unsupported)}."
            + (hint if "idata_kwargs" in unsupported else "")
        )
