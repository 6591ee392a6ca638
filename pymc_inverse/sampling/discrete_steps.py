"""PyMC's steps for discrete variables, patched to call no solver outside the prior support."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pymc as pm
from pymc.sampling.mcmc import assign_step_methods, instantiate_steppers
from pymc.step_methods.compound import flatten_steps
from pymc.step_methods.metropolis import delta_logp
from pytensor.graph.traversal import toposort

from pymc_inverse.model.variables import Point, is_continuous
from pymc_inverse.ops.black_box.python_call import PythonCall
from pymc_inverse.sampling.keywords import NUTS_KEYWORDS, list_step_keywords

type LogRatio = Callable[[np.ndarray, np.ndarray], float]


def complete_steps(
    model: pm.Model, step: Any, point: Point, keywords: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """Return the steps for all variables, and the keywords that building them has not used.

    Both are unchanged unless PyMC's `Metropolis` would pass an integer to a Python solver. That
    step evaluates the full model, even at a proposal outside the prior support.
    """
    if all(map(is_continuous, model.free_RVs)):
        return step, keywords
    nodes = toposort([*model.basic_RVs, *model.potentials])
    if not any(isinstance(node.op, PythonCall) for node in nodes):
        return step, keywords
    steps, assigned = assign_step_methods(model, list(step) if isinstance(step, list) else step)
    if pm.Metropolis not in assigned:
        return step, keywords
    options = {cls.name: dict(keywords.get(cls.name, {})) for cls in assigned}
    if "target_accept" in keywords and pm.NUTS in assigned:
        options["nuts"]["target_accept"] = keywords["target_accept"]
    given_count = len(steps)
    instantiate_steppers(model, steps, assigned, step_kwargs=options, initial_point=point)
    for added in steps[given_count:]:
        for method in flatten_steps(added):
            if isinstance(method, pm.Metropolis):
                _add_support_check(model, method, point)
    used_keywords = NUTS_KEYWORDS | list_step_keywords()
    return steps, {name: value for name, value in keywords.items() if name not in used_keywords}


def _add_support_check(model: pm.Model, step: pm.Metropolis, point: Point) -> None:
    shared = {x: step.shared[x.name] for x in model.value_vars if x.name in step.shared}
    log_prior = model.logp([model.values_to_rvs[x] for x in step.vars])
    prior_ratio = delta_logp(point, log_prior, step.vars, shared, None)
    step.delta_logp = partial(_compute_log_ratio, prior_ratio, step.delta_logp)


def _compute_log_ratio(
    prior_ratio: LogRatio, posterior_ratio: LogRatio, proposal: np.ndarray, current: np.ndarray
) -> float:
    is_in_support = prior_ratio(proposal, current) > -np.inf
    return posterior_ratio(proposal, current) if is_in_support else -np.inf
