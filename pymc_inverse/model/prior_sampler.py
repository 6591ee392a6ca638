"""Independent draws of z from a model's prior."""

from functools import cached_property, partial

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.distribution import PartialObservedRV
from pymc.pytensorf import collect_default_updates
from pytensor.compile import SharedVariable

from pymc_inverse.backends.constants import share_small_constants
from pymc_inverse.graph.tensors import concatenate_flat
from pymc_inverse.model.posterior import Problem
from pymc_inverse.model.transforms import compile_z_map
from pymc_inverse.model.variables import is_improper
from pymc_inverse.runtime.evaluation import RowEvaluator


def reseed_rngs(shared_rngs: list[SharedVariable], rng: np.random.Generator) -> None:
    """Give each generator of a compiled function a new seed from `rng`."""
    for shared_rng in shared_rngs:
        shared_rng.set_value(np.random.default_rng(rng.integers(2**63)), borrow=True)


class PriorSampler:
    """Draws rows of z. A draw outside a transform's domain (e.g. unordered) is not finite."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        # The missing part of a multivariate observation has no density of its own.
        self.improper_names = [
            rv.name
            for rv in problem.block.rvs
            if is_improper(rv) or isinstance(rv.owner.op, PartialObservedRV)
        ]

    def __call__(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Return `count` rows."""
        problem = self.problem
        if problem.has_gaussian_prior:
            return rng.standard_normal((count, problem.size))
        if self.improper_names:
            raise ValueError(
                f"This method starts from the prior, but {self.improper_names} cannot be sampled. "
                "Give them a proper prior, or use sample_pmc."
            )
        sample, rngs, to_z = self._functions
        reseed_rngs(rngs, rng)
        return to_z(np.array([sample() for _ in range(count)]).reshape(count, -1 if count else 0))

    @cached_property
    def can_sample(self) -> bool:
        """Whether every variable's prior can be sampled."""
        try:
            return not self.improper_names and bool(self(np.random.default_rng(0), 1).size)
        except NotImplementedError:  # a custom distribution with a logp but no sampler
            return False

    @cached_property
    def _functions(self) -> tuple[pt.TensorVariable, list[SharedVariable], RowEvaluator]:
        [flat] = share_small_constants([concatenate_flat(self.problem.block.rvs)])
        cache = self.problem.block.cache
        sample = cache.compile_function("prior", partial(pm.compile, mode="NUMBA"), [], flat)
        return sample, list(collect_default_updates([flat])), compile_z_map(self.problem)
