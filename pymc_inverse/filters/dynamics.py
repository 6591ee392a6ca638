"""A user's transition, as a function of the state and of white noise."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.logprob.abstract import MeasurableOp
from pytensor.graph.basic import Variable
from pytensor.graph.replace import graph_replace
from pytensor.graph.traversal import ancestors, toposort
from pytensor.tensor.random.basic import LogNormalRV

from pymc_inverse.graph.split import apply_detached
from pymc_inverse.graph.tensors import as_tensor
from pymc_inverse.model.block import Block
from pymc_inverse.model.data.compiled import adopt_graphs
from pymc_inverse.model.gaussian_prior import build_affine_prior, is_gaussian
from pymc_inverse.model.transforms import get_name

type TransitionFunction = Callable[[Mapping[str, Variable]], Any]


class Dynamics:
    """The graphs of a transition function, in the model's variables.

    Attributes
    ----------
    random_values : dict
        Each evolving variable's next value, as the user wrote it.
    next_values : dict
        The same with each distribution written as a function of one of the standard normal
        `noise_inputs`.
    """

    def __init__(self, block: Block, transition: TransitionFunction) -> None:
        self.block, model = block, block.model
        self.model_variables = list(model.named_vars.values())
        outputs = _call_transition(model, transition)
        self.random_values = {x: self._validate_next_value(x, y) for x, y in outputs.items()}
        self.noise_inputs: list[Variable] = []
        graphs = list(self.random_values.values())
        while noises := self.find_noise_variables(graphs):
            replacement = {noises[0]: self._reparameterize_noise(noises[0])}
            graphs = graph_replace(graphs, replacement, strict=False)
        self.next_values = dict(zip(self.random_values, graphs, strict=True))

    def find_noise_variables(self, graphs: list[Variable]) -> list[Variable]:
        """Return the transition's random variables in `graphs`, children before their parents."""
        nodes = list(toposort(graphs, blockers=self.model_variables))[::-1]
        return [node.default_output() for node in nodes if isinstance(node.op, MeasurableOp)]

    def infer_shape(self, graph: Variable) -> tuple[int, ...]:
        """Return the shape of a graph in the model's variables."""
        [graph] = self.block.substitute(self.block.model.replace_rvs_by_values([graph]))
        return self.block.infer_shape(as_tensor(graph))

    def find_noisy_variables(self) -> set[Variable]:
        """Return the variables that noise enters, directly or through other variables."""
        inputs = {x: set(ancestors([y], self.model_variables)) for x, y in self.next_values.items()}
        noisy = set(self.noise_inputs)
        for _ in inputs:
            noisy |= {x for x, parents in inputs.items() if parents & noisy}
        return noisy - set(self.noise_inputs)

    def build_log_density(self, values: Mapping[Variable, Variable]) -> Variable | None:
        """Return the log density of the next `values`, or None if it has no closed form."""
        noises = [self.find_noise_variables([graph]) for graph in self.random_values.values()]
        if len({rv for noise in noises for rv in noise}) != len(self.random_values):
            return None
        log_density = pt.zeros(())
        for (x, graph), noise in zip(self.random_values.items(), noises, strict=True):
            size = math.prod(self.infer_shape(x))
            if len(noise) != 1 or math.prod(self.infer_shape(noise[0])) != size:
                return None
            try:
                term = apply_detached(
                    partial(pm.logp, value=values[x]), graph, self.model_variables
                )
            except NotImplementedError:
                return None
            log_density += term.sum()
        return log_density

    def _validate_next_value(self, variable: Variable, value: Any) -> Variable:
        graph = pt.as_tensor(value, allow_xtensor_conversion=True)
        if (actual := self.infer_shape(graph)) != (shape := self.infer_shape(variable)):
            raise ValueError(f"transition gives {variable.name!r} shape {actual}, not {shape}.")
        return graph

    def _reparameterize_noise(self, rv: Variable) -> Variable:
        zeros = {w: pt.zeros(w.type.shape) for w in self.noise_inputs}
        original = graph_replace(rv, zeros, strict=False)
        white_noise = pt.tensor(dtype="float64", shape=self.infer_shape(original))
        self.noise_inputs.append(white_noise)
        if is_gaussian(rv):
            value = build_affine_prior(rv, white_noise, allow_singular=True).value
            value = pt.exp(value) if isinstance(rv.owner.op, LogNormalRV) else value
        else:
            parameters = [x for x in rv.owner.op.dist_params(rv.owner) if x.owner]
            try:
                probability = pt.erfc(-white_noise / np.sqrt(2)) / 2
                value = apply_detached(partial(pm.icdf, value=probability), rv, parameters)
            except NotImplementedError:
                raise ValueError(
                    f"The transition's noise {rv.owner.op} is not Gaussian and has no inverse CDF "
                    "in PyMC. Write it as a function of pm.Normal.dist draws."
                ) from None
        return value.astype(rv.dtype)


def _call_transition(model: pm.Model, transition: TransitionFunction) -> dict[Variable, Any]:
    if not callable(transition):
        raise TypeError("transition must be a function from a state dict to the next values.")
    with pm.Model(model=None):  # named noise must not join the user's model
        result = transition(dict(model.named_vars))
    variables = {x.name: x for x in model.unobserved_RVs}
    if result is None or (isinstance(result, Mapping) and not result):
        raise ValueError(f"transition returns nothing; expected keys in {list(variables)}.")
    if not isinstance(result, Mapping):
        candidates = [name.removesuffix("_white_") for name in (x.name for x in model.free_RVs)]
        if len(candidates) != 1:
            raise ValueError(f"transition must return a dict with keys in {list(variables)}.")
        result = {candidates[0]: result}
    if unknown := [name for name in map(get_name, result) if name not in variables]:
        raise ValueError(f"transition returns {unknown}, but the model has only {list(variables)}.")
    graphs = {key: value for key, value in result.items() if isinstance(value, Variable)}
    adopted = dict(zip(graphs, adopt_graphs(model, list(graphs.values())), strict=True))
    return {variables[get_name(key)]: value for key, value in {**result, **adopted}.items()}
