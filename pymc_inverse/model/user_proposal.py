"""A user's proposal distributions, as a proposal for z."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.shape_utils import change_dist_size
from pymc.pytensorf import collect_default_updates
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors

from pymc_inverse.backends.numba import CompiledGraph
from pymc_inverse.graph.tensors import sum_scalars
from pymc_inverse.model.block import Block
from pymc_inverse.model.data.compiled import adopt_graphs
from pymc_inverse.model.posterior import Problem
from pymc_inverse.model.prior_sampler import reseed_rngs
from pymc_inverse.model.transforms import (
    NamedValues,
    build_constrained_values,
    build_log_jacobian,
    compile_z_map,
    format_point,
    get_name,
)
from pymc_inverse.model.variables import is_continuous
from pymc_inverse.runtime.evaluation import evaluate_log_densities
from pymc_inverse.runtime.target import CompiledFunction, create_target


class UserProposal:
    """Independent PyMC distributions, one for each variable of the block, as a proposal for z."""

    def __init__(self, problem: Problem, proposal: Variable | NamedValues) -> None:
        block, constrained = problem.block, build_constrained_values(problem.block)
        if not isinstance(proposal, Mapping) and len(block.rvs) == 1:
            proposal = {block.rvs[0].name: proposal}
        names = [rv.name for rv in block.rvs]
        items = proposal.items() if isinstance(proposal, Mapping) else ()
        by_name = {get_name(key): dist for key, dist in items}
        if set(by_name) != set(names):
            raise ValueError(f"proposal must be a dict with a distribution for each of {names}.")
        dists = {rv: _resize_distribution(block, rv, by_name[rv.name]) for rv in block.rvs}
        log_density = sum_scalars(pm.logp(dists[rv], constrained[rv]).sum() for rv in block.rvs)
        log_density += block.log_determinant + build_log_jacobian(block)
        self._density = CompiledGraph(block.z, problem.context, (log_density, 0.0))

        self._to_z = compile_z_map(problem)
        count = pt.lscalar()
        batches = [change_dist_size(dists[rv], (count,), expand=True) for rv in block.rvs]
        rows = pt.concatenate([batch.reshape((count, -1)) for batch in batches], axis=1)
        compile_graphs = partial(pm.compile, mode="NUMBA")
        self._sample = block.cache.compile_function("proposal", compile_graphs, [count], rows)
        self._rngs = list(collect_default_updates([rows], inputs=[count]))
        self._check_support(problem)

    def draw(self, rng: np.random.Generator, size: int) -> np.ndarray:
        """Return independent draws of z as rows."""
        reseed_rngs(self._rngs, rng)
        return self._to_z(self._sample(size))

    def get_log_density(self) -> CompiledFunction:
        """Return the compiled log density of z."""
        return self._density.get_function()

    def _check_support(self, problem: Problem) -> None:
        """Raise ValueError if the proposal's support misses part of the posterior's."""
        prior, white = problem.prior, np.random.default_rng(0).standard_normal((200, problem.size))
        points = prior.mean + 2 * prior.scale * white
        target = create_target(self.get_log_density(), problem.size)
        excluded = points[evaluate_log_densities(target, points) == -np.inf][:20]
        if len(excluded):
            excluded = excluded[evaluate_log_densities(problem.get_target(), excluded) > -np.inf]
        if len(excluded):
            raise ValueError(
                f"The proposal has zero density at {format_point(problem, excluded[0])}, where the "
                "posterior has mass. It must cover the whole posterior, and have valid parameters."
            )


def _resize_distribution(block: Block, rv: Variable, dist: Any) -> Variable:
    """Validate `dist`, and return it with the shape of `rv`."""
    if not (isinstance(dist, Variable) and dist.owner and hasattr(dist.owner.op, "ndim_supp")):
        raise TypeError(
            f"The proposal for {rv.name!r} must be like pm.Normal.dist(0, 1), not {dist!r}."
        )
    if not is_continuous(dist):
        raise TypeError(f"The proposal for {rv.name!r} must be continuous, as the variable is.")
    [dist] = adopt_graphs(block.model, [dist])
    if not set(block.model.basic_RVs).isdisjoint(ancestors([dist])):
        raise ValueError(f"The proposal for {rv.name!r} must not depend on the model's variables.")
    shape = block.infer_shape(build_constrained_values(block)[rv])
    actual = tuple(map(int, dist.shape.eval(mode="FAST_COMPILE")))
    if len(actual) > len(shape) or shape[len(shape) - len(actual) :] != actual:
        raise ValueError(f"The proposal for {rv.name!r} has shape {actual}, but {shape} is needed.")
    return change_dist_size(dist, shape[: len(shape) - len(actual)], expand=True)
