"""The levels of delayed acceptance: the fine model's prior with each model's likelihood."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import pytensor.tensor as pt
from pymc import Model
from pytensor.graph.basic import Variable

from pymc_inverse.backends.numba import CompiledGraph
from pymc_inverse.graph.tensors import as_tensor, concatenate_flat
from pymc_inverse.mcmc.delayed_acceptance import MAX_RANK
from pymc_inverse.model.block import Block
from pymc_inverse.model.likelihood import Observation, count_data, read_observation
from pymc_inverse.model.posterior import Problem
from pymc_inverse.runtime.target import Target

# The error model enters a coarse level as two additional context variables.
_BIAS, _CORRECTION = "error model: bias", "error model: low-rank correction"


class CoarseBlock(Block):
    """A block whose likelihood is that of another model, corrected for its error."""

    def __init__(self, fine: Block, coarse: Model, corrected: Sequence[str]) -> None:
        super().__init__(fine.model, fine.rvs, fine.whitening, fine.example_point)
        self.coarse, self.corrected = coarse, corrected
        size = count_data(read_observations(self, coarse, corrected))
        shapes = {_BIAS: (size,), _CORRECTION: (min(MAX_RANK, size), size)} if size else {}
        for name, shape in shapes.items():
            self.context_variables[name] = pt.tensor(dtype="float64", shape=shape)
        self.example_point = {**self.example_point, **{k: np.zeros(s) for k, s in shapes.items()}}

    @cached_property
    def predictions(self) -> tuple[Variable, Variable]:
        """The corrected predictions and their noise sds, each concatenated."""
        observations = read_observations(self, self.coarse, self.corrected)
        predicted, noise = _concatenate_predictions(observations)
        return predicted + self.context_variables[_BIAS], noise

    @cached_property
    def log_terms(self) -> tuple[list[Variable], list[Variable]]:
        """The fine model's prior terms, and the coarse model's likelihood terms."""
        coarse = self.coarse
        uncorrected = [rv for rv in coarse.observed_RVs if rv.name not in self.corrected]
        factors = uncorrected + coarse.potentials
        graphs = coarse.logp(vars=factors, sum=False) if factors else []
        sums = [as_tensor(g).astype("float64").sum() for g in self.substitute(graphs, model=coarse)]
        if self.corrected:
            data = concatenate_flat(o.data for o in read_observations(self, coarse, self.corrected))
            predicted, noise = self.predictions
            residual = (data - predicted) / noise
            correction = self.context_variables[_CORRECTION]
            squares = pt.sqr(residual).sum() - pt.sqr(correction @ residual).sum()
            sums.append(-0.5 * squares - pt.log(noise).sum())
        return super().log_terms[0], self.simplify(sums)


class ModelLevel:
    """One model of the hierarchy, whose evaluations also give its predictions."""

    def __init__(self, problem: Problem, corrected: Sequence[str]) -> None:
        block = problem.block
        self.posterior, self.size = problem, 0
        if corrected:
            if isinstance(block, CoarseBlock):
                parts = block.predictions
            else:
                parts = _concatenate_predictions(read_observations(block, block.model, corrected))
            graphs = [*problem.log_prior_and_likelihood, pt.concatenate(parts)]
            *log_terms, vector = block.simplify(graphs)
            self.size = block.infer_shape(vector)[0] // 2
            self._compiled = CompiledGraph(block.z, problem.context, log_terms, vector)

    def get_prediction_target(self) -> Target:
        """Return a target that also writes the predictions, followed by their noise sds."""
        return self.posterior.base_target._replace(function=self._compiled.get_function())

    def set_error_model(self, bias: np.ndarray, correction: np.ndarray, finer: ModelLevel) -> None:
        """Set this coarse level's error model, and copy the context of `finer`."""
        context = finer.posterior.context
        point = dict(zip(context.variables, context.values, strict=True))
        self.posterior.context.update(point | {_BIAS: bias, _CORRECTION: correction})


def build_levels(
    problem: Problem, coarse_models: Sequence[Model], error_model: bool
) -> list[ModelLevel]:
    """Return the levels, finest first, from coarse models that are listed coarsest first."""
    block = problem.block
    for coarse in coarse_models:
        _check_variables(block, coarse)
    models = [block.model, *coarse_models] if error_model else []
    shapes = [
        {
            rv.name: o.shape
            for rv in model.observed_RVs
            if (o := read_observation(block, rv, model)) and o.family == "normal"
        }
        for model in models
    ]
    first, *others = shapes or [{}]
    corrected = [name for name in first if all(s.get(name) == first[name] for s in others)]
    coarse_problems = [Problem(CoarseBlock(block, m, corrected)) for m in coarse_models[::-1]]
    for coarse_problem in coarse_problems:
        problem.track_data(coarse_problem.block)
    return [ModelLevel(level, corrected) for level in (problem, *coarse_problems)]


def read_observations(block: Block, model: Model, names: Sequence[str]) -> list[Observation]:
    """Read the named observed variables of a model."""
    return [o for name in names if (o := read_observation(block, model[name], model))]


def _concatenate_predictions(observations: Sequence[Observation]) -> tuple[Variable, Variable]:
    noise = (o.noise_scale for o in observations)
    return concatenate_flat(o.prediction for o in observations), concatenate_flat(noise)


def _check_variables(block: Block, coarse: Model) -> None:
    fine, example = block.model, coarse.initial_point(0)
    for rv in coarse.free_RVs:
        name = coarse.rvs_to_values[rv].name
        if rv.name not in fine.named_vars or fine[rv.name] not in fine.free_RVs:
            raise ValueError(
                f"A coarse model has the free variable {rv.name!r}, which the fine model lacks."
            )
        if name not in block.example_point:
            raise ValueError(f"{rv.name!r} needs the same transform in coarse and fine models.")
        if example[name].shape != np.shape(block.example_point[name]):
            raise ValueError(
                f"{rv.name!r} has shape {example[name].shape} in a coarse model and "
                f"{np.shape(block.example_point[name])} in the fine one. Give both the same "
                "unknowns, and coarsen only the forward model, as by subsampling the field."
            )
