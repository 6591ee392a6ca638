"""A `Problem` over all free variables of a model."""

from typing import Any

import numpy as np
from pymc import Model
from pymc.initial_point import make_initial_point_fns_per_chain
from pytensor.graph.basic import Variable

from pymc_inverse.model.block import Block, Whitening
from pymc_inverse.model.posterior import Problem
from pymc_inverse.model.transforms import find_starting_point, get_name
from pymc_inverse.model.variables import Point, is_continuous, select_free_variables
from pymc_inverse.optimize.newton import Objective


def compute_initial_point(model: Model, initvals: Any) -> Point:
    """Validate `initvals`, and return the initial point of the first chain."""
    first = next(iter(initvals), None) if isinstance(initvals, list | tuple) else initvals
    known = [x.name for x in (*model.free_RVs, *model.value_vars)]
    for key, value in (first or {}).items():
        if get_name(key) not in known:
            raise ValueError(f"initvals names {key!r}, but the model has only {model.free_RVs}.")
        if not isinstance(value, str | Variable) and not np.isfinite(value).all():
            raise ValueError(f"initvals must be finite, but {get_name(key)!r} is {value!r}.")
    try:
        [function] = make_initial_point_fns_per_chain(
            model=model, overrides=first and dict(first), chains=1
        )
        return function(0)  # type: ignore[no-any-return]
    except TypeError as error:
        if not first:
            raise
        shapes = {get_name(key): np.shape(value) for key, value in first.items()}
        raise ValueError(f"initvals of shapes {shapes} do not fit their variables.") from error


def build_full_problem(
    model: Model,
    initvals: Any = None,
    whitening: Whitening = "all",
    allow_singular: bool = False,
) -> Problem:
    """Return the posterior of all free variables."""
    if discrete := [rv.name for rv in model.free_RVs if not is_continuous(rv)]:
        raise ValueError(f"This method needs continuous variables, but {discrete} are discrete.")
    point, variables = compute_initial_point(model, initvals), select_free_variables(model)
    return Problem(Block(model, variables, whitening, point, allow_singular))


def initialize_problem(
    model: Model, initvals: Any, rng: np.random.Generator, whitening: Whitening = "all"
) -> tuple[Problem, np.ndarray]:
    """Return the posterior of all free variables, and a point of positive density."""
    problem = build_full_problem(model, initvals, whitening)
    return problem, find_valid_start(problem, rng)


def find_valid_start(problem: Problem, rng: np.random.Generator) -> np.ndarray:
    """Return a point of positive density, searching from the problem's initial point."""
    target = problem.get_target(problem.has_gradient)
    return find_starting_point(problem, target, problem.block.example_point, rng)


def require_objective(objective: Objective | None) -> Objective:
    """Return `objective`, or raise ValueError if the model has none."""
    if objective is None:
        raise ValueError(
            "Without a gradient this model's curvature would take too many solves or too much "
            "memory. Pass `vjp` to the ForwardModel, and return predictions instead of a density."
        )
    return objective
