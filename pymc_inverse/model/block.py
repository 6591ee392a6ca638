"""A subset of a PyMC model's variables, as graphs in one flat vector z."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from typing import Literal

import numpy as np
import pytensor
import pytensor.tensor as pt
from pymc import Model
from pymc.pytensorf import pregrad_inner_graphs
from pytensor.compile import SharedVariable
from pytensor.gradient import disconnected_grad
from pytensor.graph.basic import Variable
from pytensor.graph.replace import graph_replace
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.type import RandomType

from pymc_inverse.backends.base import Context
from pymc_inverse.graph.cloning import find_shared, freeze_shared, infer_static_shapes
from pymc_inverse.graph.tensors import as_tensor, cast_like, concatenate_flat, sum_scalars
from pymc_inverse.model.data.compiled import adopt_graphs, get_cache, get_input_shape
from pymc_inverse.model.gaussian_prior import AffinePrior, read_gaussian_prior
from pymc_inverse.model.variables import Layout, Point, is_continuous
from pymc_inverse.optimize.domain import INTEGER_SD

type Whitening = Literal["all", "fixed", "identity", "none"]

_DATA_INPUT_NAME = "data input"


class Block:
    """The model's joint density as a function of z, given the context (all other variables).

    z concatenates the block's values after PyMC's transforms. A variable with a Gaussian prior is
    stored as the white noise that generates it: with `whitening` "all" always, with "fixed" if its
    prior does not depend on the block, with "identity" if it is that noise itself, and with "none"
    never. The map is triangular and its Jacobian cancels that prior, so the density stays exact.
    `pm.Data` becomes a constant, or in a `CompiledModel` an input of the compiled code. An integer
    is stored as a real number that rounds to it.
    """

    def __init__(
        self,
        model: Model,
        rvs: Sequence[Variable],
        whitening: Whitening,
        example_point: Point,
        allow_singular: bool = False,
    ) -> None:
        self.model, self.rvs, self.cache = model, list(rvs), get_cache(model)
        self.example_point, self.whitening = example_point, whitening
        self.layout = Layout([model.rvs_to_values[rv].name for rv in rvs], example_point)
        if not self.layout.size:
            raise ValueError(f"{', '.join(repr(rv.name) for rv in rvs)} has size 0.")
        self.z = pt.tensor("z", dtype="float64", shape=(self.layout.size,))
        self.context_variables = {
            x.name: pt.tensor(x.name, dtype=x.dtype, shape=np.shape(example_point[x.name]))
            for x in model.value_vars
            if x.name not in self.layout.slices
        }
        self.data: dict[SharedVariable, Variable] = {}
        self.priors: dict[Variable, AffinePrior] = {}
        for rv in rvs if whitening != "none" else ():
            prior = read_gaussian_prior(model, rv, self.slice_variable(rv, self.z), allow_singular)
            if prior is None or (whitening == "identity" and not prior.is_identity):
                continue
            if whitening == "all" or not self.find_parents(rv):
                self.priors[rv] = prior
        self.values: dict[Variable, Variable] = {}
        self._integer_terms: list[Variable] = []
        for rv in rvs:  # parents come before their children
            if not is_continuous(rv):
                self.values[rv] = self._round_integer(rv)
                continue
            graph = self.priors[rv].value if rv in self.priors else self.slice_variable(rv, self.z)
            [self.values[rv]] = self.express_in_z([graph])

    def create_context(self) -> Context:
        """Return a new context, with the values of `example_point`."""
        context = Context(self.context_variables, self.cache)
        context.update(self.example_point)
        return context

    def slice_variable(self, rv: Variable, flat: Variable) -> Variable:
        """Return the slice of `flat` that belongs to `rv`, in the shape of its value variable."""
        name = self.model.rvs_to_values[rv].name
        span, shape = self.layout.slices[name], self.layout.shapes[name]
        if not shape:
            return flat[span.start]
        is_only_variable = span.stop - span.start == self.layout.size
        return (flat if is_only_variable else flat[span]).reshape(shape)

    def find_parents(self, rv: Variable) -> list[Variable]:
        """Return the block's variables that a variable's distribution depends on."""
        upstream = set(ancestors(rv.owner.inputs, blockers=self.model.free_RVs))
        return [other for other in self.rvs if other in upstream]

    def substitute(
        self,
        graphs: Sequence[Variable],
        values: dict[Variable, Variable] | None = None,
        model: Model | None = None,
    ) -> list[Variable]:
        """Rewrite graphs of value variables as graphs of z, or of `values` if it is given.

        The graphs may come from another `model` with the same variable names.
        """
        model, block_values = model or self.model, self.values if values is None else values
        graphs, replacements = adopt_graphs(model, graphs), {}
        for rv in model.free_RVs:
            old = model.rvs_to_values[rv]
            new = block_values.get(self.model[rv.name], self.context_variables.get(old.name))
            if new is not None:
                replacements[old] = cast_like(old, new)
        for shared in find_shared(graphs):
            if not isinstance(shared.type, RandomType) and shared.name != _DATA_INPUT_NAME:
                if shared not in self.data:
                    self.data[shared] = _read_data(model, shared)
                replacements[shared] = self.data[shared]
        return graph_replace(graphs, replacements, strict=False)

    def express_in_z(self, graphs: Iterable[Variable]) -> list[Variable]:
        """Rewrite graphs of the model's random variables as graphs of z."""
        return self.substitute(self.model.replace_rvs_by_values(list(graphs)))

    def simplify(self, graphs: Sequence[Variable]) -> list[Variable]:
        """Fold constants, merge equal nodes and turn parameter checks into zero density."""
        checks = "local_check_parameter_to_ninf_switch"
        checks = checks if self.model.check_bounds else "local_remove_check_parameter"
        rewrite = partial(
            rewrite_graph,
            list(graphs),
            include=("lower_xtensor", "canonicalize", "stabilize", checks),
            exclude=("local_view_op",),
            custom_rewrite=pregrad_inner_graphs,
            clone=True,
        )
        return self.cache.transform_graphs("simplify", [], graphs, rewrite)

    @cached_property
    def log_terms(self) -> tuple[list[Variable], list[Variable]]:
        """The scalar terms of the log prior, and those of the log likelihood and potentials."""
        model = self.model
        unwhitened = [rv for rv in model.free_RVs if rv not in self.priors]
        factors = unwhitened + model.observed_RVs + model.potentials
        graphs = self.substitute(model.logp(vars=factors, sum=False)) if factors else []
        for factor, graph in zip(factors, graphs, strict=True):
            self._validate_factor(factor, graph)
        sums = [as_tensor(graph).astype("float64").sum() for graph in graphs]
        prior = self._build_white_terms() + self._integer_terms + sums[: len(unwhitened)]
        terms = self.simplify(prior + sums[len(unwhitened) :])
        return terms[: len(prior)], terms[len(prior) :]

    def get_prior_term(self, rv: Variable) -> Variable:
        """Return the log prior of a variable that is not whitened."""
        unwhitened = [other for other in self.model.free_RVs if other not in self.priors]
        return self.log_terms[0][unwhitened.index(rv) - len(unwhitened)]

    def _build_white_terms(self) -> list[Variable]:
        """Return the white noise's log prior, and a term that is -inf for invalid parameters."""
        if not self.priors:
            return []
        whites = [self.slice_variable(rv, self.z) for rv in self.priors]
        count = sum(math.prod(white.type.shape) for white in whites)
        squares = sum_scalars(pt.sqr(white).sum() for white in whites)
        valid = pt.switch(self.log_determinant > -np.inf, 0.0, -np.inf).astype("float64")
        return [-0.5 * squares - 0.5 * count * math.log(2 * math.pi), valid]

    @cached_property
    def log_determinant(self) -> Variable:
        """The log Jacobian of the map from z to the values."""
        graph = sum_scalars(prior.log_determinant for prior in self.priors.values())
        return self.express_in_z([graph])[0]

    def flatten_values(self) -> Variable:
        """Return the concatenated values, as a graph in z."""
        return concatenate_flat(self.values.values())

    def whiten_values(self, values: dict[Variable, Variable]) -> Variable:
        """Return z as a graph in `values`, which are on PyMC's transformed scale."""
        model, priors = self.model, self.priors
        inputs = {rv: as_tensor(model.rvs_to_values[rv]) for rv in self.rvs}
        parts = [priors[rv].whiten(x) if rv in priors else x for rv, x in inputs.items()]
        return concatenate_flat(self.substitute(model.replace_rvs_by_values(parts), values))

    def infer_shape(self, graph: Variable) -> tuple[int, ...]:
        """Return the shape of a graph in z: static if known, otherwise at `example_point`."""
        if self.cache.is_enabled and None in graph.type.shape:  # the data may determine it
            [graph] = infer_static_shapes([graph])
        if None not in graph.type.shape:
            return tuple(graph.type.shape)
        point, value_vars = self.example_point, self.model.rvs_to_values
        z = self.whiten_values({rv: pt.constant(point[value_vars[rv].name]) for rv in self.rvs})
        context = {x: pt.constant(point[name]) for name, x in self.context_variables.items()}
        shape = graph_replace(graph.shape, {self.z: z}, strict=False)
        shape = graph_replace(shape, context, strict=False)
        return tuple(map(int, shape.eval(mode="FAST_COMPILE")))

    @property
    def is_identity(self) -> bool:
        """Whether the map from z to the values is the identity."""
        return not self._integer_terms and all(prior.is_identity for prior in self.priors.values())

    def mask_variables(self, predicate: Callable[[Variable], bool]) -> np.ndarray:
        """Return a mask of the entries of z whose variable satisfies `predicate`."""
        sizes = [part.stop - part.start for part in self.layout.slices.values()]
        return np.repeat([predicate(rv) for rv in self.rvs], sizes)

    def find_indices(self, predicate: Callable[[Variable], bool]) -> np.ndarray:
        """Return the indices of the entries of z whose variable satisfies `predicate`."""
        return np.flatnonzero(self.mask_variables(predicate))

    def is_periodic(self, rv: Variable) -> bool:
        """Return whether the density has period 2π in a variable's entries of z."""
        return getattr(self.model.rvs_to_transforms[rv], "name", "") == "circular"

    def _round_integer(self, rv: Variable) -> Variable:
        """Return the value of a discrete variable, and add the density of its rounding error.

        Outside the prior's support the density is zero, and the rest of the model gets the initial
        value, so that no index is out of range.
        """
        real = self.slice_variable(rv, self.z)
        rounded = disconnected_grad(pt.floor(real + 0.5))
        [log_prior] = self.substitute(self.model.logp([rv], sum=False), self.values | {rv: rounded})
        is_valid = disconnected_grad(as_tensor(log_prior).sum()) > -np.inf
        cell_mass = INTEGER_SD * math.sqrt(2 * math.pi) * math.erf(0.5 / INTEGER_SD / math.sqrt(2))
        log_density = (-0.5 * pt.sqr((real - rounded) / INTEGER_SD) - math.log(cell_mass)).sum()
        self._integer_terms.append(pt.switch(is_valid, log_density, -np.inf))
        initial = self.example_point[self.model.rvs_to_values[rv].name]
        return disconnected_grad(pt.switch(is_valid, rounded, np.asarray(initial, dtype=float)))

    def _validate_factor(self, factor: Variable, graph: Variable) -> None:
        if any(isinstance(x.type, RandomType) for x in ancestors([graph]) if x.owner is None):
            raise ValueError(
                f"The density of {factor.name!r} draws random numbers (a Minibatch, a Simulator "
                "or an unregistered distribution), so no Markov chain can target it."
            )
        if factor in self.model.observed_RVs:
            shape = self.substitute([self.model.rvs_to_values[factor]])[0].type.shape
            sizes = zip(shape, graph.type.shape, strict=True) if len(shape) == graph.ndim else ()
            if any(length == 1 and logp_length not in (1, None) for length, logp_length in sizes):
                shapes = [x.type.shape for x in self.substitute(factor.owner.inputs[2:]) if x.ndim]
                raise ValueError(
                    f"{factor.name!r} has data of shape {shape}, but parameters of shapes {shapes} "
                    f"broadcast it, which counts each observation many times. "
                    "Reshape the prediction to match the data."
                )


def _read_data(model: Model, shared: SharedVariable) -> Variable:
    """Return the current value of `shared`, as a constant or as an input of compiled code."""
    if (shape := get_input_shape(model, shared)) is None:
        return freeze_shared(shared)
    value = np.asarray(shared.get_value(borrow=True))
    return cast_like(shared, pytensor.shared(value, _DATA_INPUT_NAME, shape=shape, borrow=True))
