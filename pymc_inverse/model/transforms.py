"""Converts between z and constrained values: those that users see, before PyMC's transforms."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from pymc.exceptions import SamplingError
from pytensor.graph.basic import Variable

from pymc_inverse.backends.numba import CompiledGraph
from pymc_inverse.graph.split import GraphSplit
from pymc_inverse.graph.tensors import as_tensor, cast_like, sum_scalars
from pymc_inverse.mcmc.adaptation.initialization import N_ATTEMPTS, find_feasible_point
from pymc_inverse.model.block import Block
from pymc_inverse.model.initialization import diagnose_invalid_density
from pymc_inverse.model.posterior import Problem
from pymc_inverse.model.variables import Point
from pymc_inverse.runtime.evaluation import RowEvaluator, evaluate_outputs
from pymc_inverse.runtime.target import EVALUATIONS, FAILURES, Target

type NamedValues = Mapping[Any, Any]


def build_constrained_values(block: Block) -> dict[Variable, Variable]:
    """Return each variable's constrained value, as a graph in z."""
    graphs = block.express_in_z(block.rvs)
    return {rv: as_tensor(graph) for rv, graph in zip(block.rvs, graphs, strict=True)}


def build_z(block: Block, constrained: dict[Variable, Variable]) -> Variable:
    """Return z as a graph in the variables' constrained values."""
    model, values = block.model, dict[Variable, Variable]()
    for rv in block.rvs:
        values[rv] = constrained[rv]
        if (transform := model.rvs_to_transforms[rv]) is not None:
            graph = transform.forward(cast_like(rv, constrained[rv]), *rv.owner.inputs)
            [graph] = block.substitute(model.replace_rvs_by_values([graph]), values)
            values[rv] = as_tensor(graph)
    return block.whiten_values(values)


def compile_z_map(problem: Problem) -> RowEvaluator:
    """Compile the map from rows of concatenated constrained values to rows of z."""
    block = problem.block
    shapes = [block.infer_shape(graph) for graph in build_constrained_values(block).values()]
    placeholders = [pt.tensor(dtype="float64", shape=shape) for shape in shapes]
    z = build_z(block, dict(zip(block.rvs, placeholders, strict=True)))
    split = GraphSplit([z], placeholders)
    compiled = CompiledGraph(split.x, problem.context, vector=split.graphs[0])
    return lambda rows: evaluate_outputs(compiled.get_function(), rows, problem.size)


def build_log_jacobian(block: Block) -> Variable:
    """Return the log Jacobian of the map from transformed to constrained values."""
    model = block.model
    graphs = [
        as_tensor(transform.log_jac_det(model.rvs_to_values[rv], *rv.owner.inputs)).sum()
        for rv in block.rvs
        if (transform := model.rvs_to_transforms[rv]) is not None
    ]
    return block.express_in_z([sum_scalars(graphs)])[0]


def evaluate_at(problem: Problem, graphs: list[Variable], z: np.ndarray) -> list[np.ndarray]:
    """Evaluate graphs in Python mode, which is the quickest for a single call."""
    context = problem.context
    compile_graphs = partial(pytensor.function, mode="FAST_COMPILE", on_unused_input="ignore")
    inputs = [problem.block.z, *context.variables.values()]
    function = context.cache.compile_function("evaluate", compile_graphs, inputs, graphs)
    with np.errstate(all="ignore"):
        return list(function(z, *context.values))


def format_point(problem: Problem, z: np.ndarray) -> str:
    """Format z as the variables' names and constrained values."""
    graphs = build_constrained_values(problem.block)
    values = evaluate_at(problem, list(graphs.values()), z)
    with np.printoptions(threshold=20, precision=6):
        return ", ".join(f"{rv.name}={value}" for rv, value in zip(graphs, values, strict=True))


def find_starting_point(
    problem: Problem, target: Target, point: Point, rng: np.random.Generator
) -> np.ndarray:
    """Return z for `point` or, if the density is zero there, for a point with finite density."""
    position, counts = problem.from_point(point), problem.base_target.counts
    counts[FAILURES] = counts[EVALUATIONS] = 0
    if (feasible := find_feasible_point(problem, target, position, rng)) is None:
        raise make_no_valid_point_error(problem, N_ATTEMPTS, counts[FAILURES], position)
    return feasible


def make_no_valid_point_error(
    problem: Problem, n_tried: int, n_failed: int, z: np.ndarray
) -> SamplingError:
    """Return the error for a model without a finite density at any point tried, such as z."""
    example = f" One was {format_point(problem, z)}." if z.size else ""
    return SamplingError(
        f"No point with a finite density was found: of {n_tried} tried, {n_failed} failed (NaN, or "
        f"an exception in fails_on) and the rest have zero density.{example} "
        + diagnose_invalid_density(problem.block)
    )


def get_name(key: Any) -> str:
    """Return the name of a dict's key, which may be a variable."""
    return str(getattr(key, "name", key))
