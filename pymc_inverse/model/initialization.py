"""Diagnoses a model for which no point with a finite density was found."""

import numpy as np
import pytensor
from pymc.logprob.utils import ParameterValueError
from pytensor.graph.basic import Variable

from pymc_inverse.model.block import Block
from pymc_inverse.model.likelihood import get_observed_values


def diagnose_invalid_density(block: Block) -> str:
    """Return a message about the first invalid term at the initial point."""
    model = block.model
    for term in model.free_RVs + model.observed_RVs + model.potentials:
        name = repr(term.name)
        if term in model.observed_RVs:
            data = _evaluate_at_start(block, get_observed_values(model, term))
            if not np.isfinite(data).all():
                return f"The data of {name} have {'NaN' if np.isnan(data).any() else 'infinity'}."
        try:
            value = _evaluate_at_start(block, model.logp(term))
        except ParameterValueError as error:
            constraint = str(error).splitlines()[0]
            return f"At the initial point, a parameter of {name} fails its check: {constraint}."
        if value == -np.inf:
            return f"At the initial point, {name} has zero density: check its support."
        if not np.isfinite(value):
            return f"At the initial point, {name} has logp {value}: check the forward model."
    return "Check the forward model, or pass initvals."


def _evaluate_at_start(block: Block, graph: Variable) -> np.ndarray:
    inputs = block.model.value_vars
    function = pytensor.function(inputs, graph, mode="FAST_COMPILE", on_unused_input="ignore")
    with np.errstate(all="ignore"):
        return np.asarray(function(*(block.example_point[x.name] for x in inputs)))
