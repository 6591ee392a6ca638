"""A PyMC model in state-space form: a flat state, its dynamics, and one update's likelihood."""

import math
from collections.abc import Sequence
from functools import cached_property, partial

import numpy as np
import pytensor
import pytensor.tensor as pt
from pymc import Model
from pymc.logprob.transforms import Transform
from pytensor.graph.basic import Variable
from pytensor.graph.replace import graph_replace
from pytensor.graph.traversal import ancestors

from pymc_inverse.filters.dynamics import Dynamics, TransitionFunction
from pymc_inverse.filters.update_data import Inputs, UpdateData, find_shared_inputs
from pymc_inverse.graph.dependencies import find_dependents, find_python_outputs
from pymc_inverse.graph.polynomial_degree import compute_degrees
from pymc_inverse.graph.split import GraphSplit
from pymc_inverse.graph.tensors import as_tensor, cast_like, concatenate_flat, sum_scalars
from pymc_inverse.model import likelihood
from pymc_inverse.model.likelihood import GAUSSIAN_FAMILIES, MaskedObservation, get_observed_values
from pymc_inverse.model.posterior import Problem
from pymc_inverse.model.transforms import build_constrained_values
from pymc_inverse.model.variables import Layout


class UnsupportedModelError(ValueError):
    """A method does not apply to the model. The caller adds the alternatives that it offers."""


class NonlinearModelError(UnsupportedModelError):
    """The model is not linear and Gaussian, but could be approximated as such."""


class StateSpace:
    """Graphs in the flat state x and the mutable data.

    Without a transition, x is the block's z. With one, x holds the evolving variables
    untransformed, since their prior's support constrains only the initial state, and the other
    variables transformed.
    """

    def __init__(self, problem: Problem, transition: TransitionFunction | None) -> None:
        self.problem, block = problem, problem.block
        self.model = model = block.model
        self.dynamics = None if transition is None else Dynamics(block, transition)
        self.x = self.initial_state = block.z
        self.constrained = build_constrained_values(block)
        self.layout = Layout([], {})
        next_values = self.dynamics.next_values if self.dynamics else {}
        if next_values:
            self._build_layout(next_values)
        self.size = self.x.type.shape[0]
        self.state = list(self.constrained)
        deterministics = [x for x in model.deterministics if self._is_computable(x)]
        self.data = UpdateData(model, [*next_values.values(), *deterministics], self.state)
        self.output_variables = list(dict.fromkeys([*self.state, *deterministics]))
        self.observed = [
            MaskedObservation(rv, self._get_observed_data(rv), self.data.term_mask[k])
            for k, rv in enumerate(model.observed_RVs)
        ]
        self._observation_counts: dict[tuple[tuple[int, ...], ...], int] = {}

    def rewrite_in_state(self, graphs: Sequence[Variable]) -> list[Variable]:
        """Rewrite graphs in the model's variables as graphs in x and the mutable data."""
        model, block = self.model, self.problem.block
        replacements = {x: cast_like(x, graph) for x, graph in self.constrained.items()}
        graphs = [as_tensor(graph) for graph in graphs]
        data = {rv: cast_like(rv, get_observed_values(model, rv)) for rv in model.observed_RVs}
        graphs = graph_replace(graphs, data, strict=False)
        graphs = graph_replace(graphs, replacements | self.data.replacements, strict=False)
        return block.simplify(block.substitute(graphs))

    @cached_property
    def log_likelihood(self) -> Variable:
        """The log likelihood of the terms that are active in this update."""
        mask = self.data.term_mask[len(self.observed) :]
        potentials = [
            pt.switch(mask[k] > 0, as_tensor(potential).sum(), 0.0)
            for k, potential in enumerate(self.model.potentials)
        ]
        terms = [*(observed.build_log_likelihood() for observed in self.observed), *potentials]
        return self.rewrite_in_state([sum_scalars(terms)])[0]

    def build_residuals(self) -> tuple[Variable, Variable]:
        """Return the whitened residuals and their log constant, or raise UnsupportedModelError."""
        if self.model.potentials:
            raise UnsupportedModelError(f"{self.model.potentials[0].name!r} is a potential")
        residuals, constants = [], []
        for observed in self.observed:
            name = repr(observed.rv.name)
            if observed.family not in GAUSSIAN_FAMILIES:
                reason = f"the noise of {name} is {observed.family}, not Gaussian"
                raise UnsupportedModelError(reason)
            residual, constant, noise = self.rewrite_in_state(observed.build_residuals())
            if noise in find_dependents([noise], [self.x]):
                raise UnsupportedModelError(f"the noise level of {name} is unknown")
            residuals.append(residual)
            constants.append(constant)
        if not residuals:
            raise UnsupportedModelError("the model has no observed variable")
        return concatenate_flat(residuals), sum_scalars(constants)

    def check_linear_gaussian(self) -> None:
        """Raise unless the prior is Gaussian, and the transition and observations are linear."""
        block = self.problem.block
        if names := [rv.name for rv in block.rvs if rv not in block.priors]:
            raise NonlinearModelError(f"the prior of {names[0]!r} is not Gaussian")
        if self.dynamics:
            [initial] = block.simplify([self.initial_state])
            if compute_degrees([initial], {block.z: 1}).get(initial, 0) > 1:
                raise NonlinearModelError("the first state is not Gaussian")
            for x, graph in self.dynamics.next_values.items():
                if not self.is_linear(self.rewrite_in_state([graph])[0]):
                    reason = f"the transition of {x.name!r} is not linear and Gaussian"
                    raise NonlinearModelError(reason)
        for observed in self.observed:
            if not self.is_linear(self.rewrite_in_state(observed.build_residuals())[0]):
                raise NonlinearModelError(f"{observed.rv.name!r} is not linear in the unknowns")

    def is_linear(self, graph: Variable) -> bool:
        """Return whether a graph is affine in the state and the transition's noise."""
        sources = [self.x, *(self.dynamics.noise_inputs if self.dynamics else ())]
        return compute_degrees([graph], dict.fromkeys(sources, 1)).get(graph, 0) <= 1

    @cached_property
    def transition(self) -> GraphSplit:
        """The next state, as a graph in the concatenated state and white noise."""
        assert self.dynamics is not None
        values, slices = self.dynamics.next_values, self.layout.slices
        parts = [
            self.rewrite_in_state([values[x]])[0] if x in values else self.x[slices[x.name]]
            for x in self.state
        ]
        return GraphSplit([concatenate_flat(parts)], [self.x, *self.dynamics.noise_inputs])

    @cached_property
    def transition_density(self) -> GraphSplit | None:
        """The transition's log density, as a graph in two concatenated states, or None."""
        if self.dynamics is None or len(self.dynamics.next_values) < len(self.state):
            return None
        next_state = self.x.type()
        values = dict(zip(self.state, self._split_state(next_state), strict=True))
        if (density := self.dynamics.build_log_density(values)) is None:
            return None
        return GraphSplit(self.rewrite_in_state([density]), [self.x, next_state])

    @cached_property
    def noiseless_indices(self) -> np.ndarray:
        """The indices in x that the transition's noise never reaches."""
        noisy = self.dynamics.find_noisy_variables() if self.dynamics else set()
        parts = [self.layout.slices[x.name] for x in self.state if x not in noisy]
        return np.r_[(slice(0), *parts)]

    @cached_property
    def periodic(self) -> dict[str, np.ndarray]:
        """The indices in x of each periodic variable of the state."""
        block = self.problem.block
        if self.dynamics is not None:
            return self.find_periodic(self.layout)
        angles = filter(block.is_periodic, block.rvs)
        return {rv.name: block.find_indices({rv}.__contains__) for rv in angles}

    def find_periodic(self, layout: Layout) -> dict[str, np.ndarray]:
        """Return the indices of each periodic variable in a layout of the model's variables."""
        block = self.problem.block
        names = [rv.name for rv in block.rvs if block.is_periodic(rv)]
        return {name: np.r_[layout.slices[name]] for name in names if name in layout.slices}

    @cached_property
    def noise_size(self) -> int:
        """The number of standard normal values that drive one transition."""
        return self.transition.size - self.size if self.dynamics else 0

    @property
    def is_partly_noisy(self) -> bool:
        """Whether the transition's noise reaches some of the state, but not all."""
        return self.dynamics is not None and 0 < len(self.noiseless_indices) < self.size

    def depends_only_on_state(self, variable: Variable) -> bool:
        """Return whether a variable is a function of the state without data or a solver."""
        mutable = set(find_shared_inputs([variable], self.state)) & self.data.replacements.keys()
        return not mutable and not find_python_outputs(self.rewrite_in_state([variable]), self.x)

    def count_observations(self, inputs: Inputs) -> int:
        """Return the number of observed values, having checked that their shapes fit the model."""
        shapes = tuple(value.shape for value in inputs)
        if shapes not in self._observation_counts:
            named = {name: shapes[index] for name, index in self.data.input_indices.items()}
            try:
                outputs = self._shape_function(np.zeros(self.size), *inputs)
            except (ValueError, IndexError, AssertionError) as error:
                reason = str(error).splitlines()[0]
                raise ValueError(f"Data shapes {named} do not fit the model: {reason}") from None
            outputs = [tuple(map(int, x)) for x in outputs]
            for k, observed in enumerate(self.observed):
                data, predicted = outputs[2 * k : 2 * k + 2]
                pairs = zip(predicted[::-1], data[::-1], strict=False)
                if len(predicted) > len(data) or any(n not in (1, length) for n, length in pairs):
                    raise ValueError(
                        f"{observed.rv.name!r} has data of shape {data}, but the model predicts "
                        f"shape {predicted}. Give the data that set its size in the same update."
                    )
            self._observation_counts[shapes] = sum(map(math.prod, outputs[::2]))
        return self._observation_counts[shapes]

    def compile_function(self, graphs: list[Variable]) -> pytensor.compile.Function:
        """Return `graphs` as a Python-mode function of x and the inputs, for infrequent calls."""
        mode = pytensor.compile.Mode("py", "fast_compile").including("ShapeOpt", "canonicalize")
        inputs = [self.x, *self.data.context.variables.values()]
        compile_graphs = partial(pytensor.function, mode=mode, on_unused_input="ignore")
        return self.problem.block.cache.compile_function("filter", compile_graphs, inputs, graphs)

    @cached_property
    def _shape_function(self) -> pytensor.compile.Function:
        graphs = []
        for observed in self.observed:
            node = likelihood.lower_distribution(observed.rv).owner
            # With its size omitted, a distribution has the shape that its parameters give.
            is_basic = hasattr(node.op, "ndims_params") and hasattr(node.op, "rng_fn")
            unsized = observed.data
            if is_basic:
                parameters = node.op.dist_params(node)
                unsized = node.op.make_node(node.inputs[0], None, *parameters).outputs[1]
            graphs += [observed.data.shape, unsized.shape]
        return self.compile_function(self.rewrite_in_state(graphs))

    def _get_observed_data(self, rv: Variable) -> Variable:
        value = get_observed_values(self.model, rv)
        while value.owner and str(value.owner.op).startswith("Cast"):  # NaN has no integer form
            value = value.owner.inputs[0]
        if value in self.data.nullable_replacements:
            return as_tensor(self.data.nullable_replacements[value]).astype("float64")
        return as_tensor(value).astype("float64")

    def _is_computable(self, variable: Variable) -> bool:
        inputs = set(ancestors([variable], blockers=self.state))
        return inputs.isdisjoint(set(self.model.free_RVs) - set(self.state))

    def _build_layout(self, next_values: dict[Variable, Variable]) -> None:
        model, block, dynamics = self.model, self.problem.block, self.dynamics
        assert dynamics is not None
        outputs = [*next_values.values(), *model.observed_RVs, *model.potentials]
        used = set(ancestors(outputs, [*next_values, *model.free_RVs]))
        # Drop free variables that only determine the initial value of an evolving deterministic.
        initial_only = set(ancestors([x for x in next_values if x not in model.free_RVs])) - used
        fixed = [rv for rv in model.free_RVs if rv not in next_values and rv not in initial_only]
        pairs = zip(next_values, model.replace_rvs_by_values(list(next_values)), strict=True)
        initial = {x: as_tensor(block.substitute([graph])[0]) for x, graph in pairs}
        transforms = {rv: _get_independent_transform(model, rv) for rv in fixed}
        initial |= {x: block.values[x] if transforms[x] else self.constrained[x] for x in fixed}
        examples = {x.name: np.empty(block.infer_shape(graph)) for x, graph in initial.items()}
        self.layout = Layout(list(examples), examples)
        self.initial_state = concatenate_flat(initial.values())
        self.x = pt.tensor("x", dtype="float64", shape=(self.layout.size,))
        self.constrained = dict(zip(initial, self._split_state(self.x), strict=True))
        for rv, transform in transforms.items():
            if transform is not None:
                value = transform.backward(cast_like(rv, self.constrained[rv]), *rv.owner.inputs)
                self.constrained[rv] = as_tensor(block.substitute([value])[0])

    def _split_state(self, flat: Variable) -> list[Variable]:
        shapes = self.layout.shapes
        return [
            flat[part].reshape(shapes[name]) if shapes[name] else flat[part.start]
            for name, part in self.layout.slices.items()
        ]


def _get_independent_transform(model: Model, rv: Variable) -> Transform | None:
    """Return a variable's transform, unless that depends on other variables."""
    transform = model.rvs_to_transforms[rv]
    if transform is None:
        return None
    value = transform.backward(model.rvs_to_values[rv], *rv.owner.inputs)
    return transform if set(ancestors([value])).isdisjoint(model.free_RVs) else None
