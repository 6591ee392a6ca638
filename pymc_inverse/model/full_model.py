"""Converts the draws of any sampler to the flat vector z, where the model can be evaluated."""

import math
from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np
import xarray as xr
from pymc import Model
from pymc.backends.arviz import find_constants, find_observations
from pytensor.graph.basic import Variable

from pymc_inverse.backends.numba import CompiledGraph
from pymc_inverse.gaussian.reference import Reference
from pymc_inverse.graph.dependencies import find_python_outputs
from pymc_inverse.graph.polynomial_degree import compute_degrees
from pymc_inverse.graph.tensors import as_tensor, concatenate_flat, sum_scalars
from pymc_inverse.model.block import Block, Whitening
from pymc_inverse.model.coordinates import encode_labels
from pymc_inverse.model.posterior import Problem
from pymc_inverse.model.transforms import (
    build_constrained_values,
    build_log_jacobian,
    compile_z_map,
)
from pymc_inverse.model.variables import is_continuous, is_improper
from pymc_inverse.runtime.evaluation import RowEvaluator, evaluate_log_densities, evaluate_outputs
from pymc_inverse.runtime.window import NO_WINDOW, Window


class FullModel(Problem):
    """All free variables as one block, with discrete ones as integer-valued entries of z.

    `observed` is a result's ``observed_data`` group, in which NaN marks a missing value.
    """

    def __init__(
        self, model: Model, whitening: Whitening = "all", observed: xr.Dataset | None = None
    ) -> None:
        if not model.free_RVs:
            raise ValueError("The model has no free variables.")
        self.model, self._observed = model, observed or xr.Dataset()
        point = model.initial_point(0)
        super().__init__(Block(model, model.free_RVs, whitening, point))
        # One period of each periodic coordinate; by default centered on the first draws read.
        self.window: Window | None = None

    def compile_graphs(self, graphs: Sequence[Variable]) -> RowEvaluator:
        """Compile graphs in z to a function that returns their concatenated values for each row."""
        graphs = self.block.simplify(graphs)
        size = sum(math.prod(self.block.infer_shape(graph)) for graph in graphs)
        compiled = CompiledGraph(self.block.z, self.context, vector=concatenate_flat(graphs))
        return lambda points: evaluate_outputs(compiled.get_function(), points, size)

    def evaluate_log_density(self, points: np.ndarray) -> np.ndarray:
        """Return each row's log density: -inf if the row is invalid or the model fails."""
        valid = np.isfinite(points.sum(axis=1)) & (self.window or NO_WINDOW).contains(points)
        result = np.full(len(points), -np.inf)
        rows = points if valid.all() else points[valid]
        result[valid] = evaluate_log_densities(self.get_target(), rows)
        return result

    def compile_log_factors(self, groups: Sequence[Sequence[Variable]]) -> RowEvaluator:
        """Compile the log density of each group of variables or potentials, without Jacobians."""
        sums = []
        for group in groups:
            terms = self.model.logp(vars=list(group), jacobian=False, sum=False) if group else []
            sums.append(sum_scalars(as_tensor(term).sum() for term in self.block.substitute(terms)))
        return self.compile_graphs(sums)

    def read_points(self, draws: xr.Dataset) -> np.ndarray:
        """Return z for each draw, ordered by chain. It may share memory with `draws`."""
        parts = [self._read_draws(draws, rv) for rv in self.block.rvs]
        return self.from_constrained(parts[0] if len(parts) == 1 else np.hstack(parts))

    def from_constrained(self, constrained: np.ndarray) -> np.ndarray:
        """Return z for rows of constrained values; it is not finite outside the support."""
        if self._is_identity:
            return np.asarray(constrained, dtype=float)
        points = self._from_constrained(constrained)
        if self.window is None:
            self.window = Window.enclose(self.block.find_indices(self.block.is_periodic), points)
        return self.window.wrap(points)

    def to_constrained(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the constrained values for each row of z, and the log Jacobian of that map."""
        if self._is_identity:
            return points, np.zeros(len(points))
        outputs = self._to_constrained(points)
        return outputs[:, :-1], outputs[:, -1]

    def mask_missing(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        """Return a mask of the missing values of the observed variable `name`."""
        if name not in self._observed or not self._observed[name].isnull().any():
            return np.zeros(shape, dtype=bool)
        return self._as_rows(self._observed[name].isnull(), name, shape).reshape(shape)

    def select_solver_free(self, variables: Sequence[Variable]) -> list[Variable]:
        """Return the `variables` whose graphs call no Python solver."""
        pairs = zip(variables, self.block.express_in_z(variables), strict=True)
        return [x for x, graph in pairs if not find_python_outputs([graph], self.block.z)]

    def is_linear(self, names: Iterable[str]) -> bool:
        """Return whether the named variables are all affine in z."""
        graphs = self.block.express_in_z([self.model[name] for name in names])
        degree = compute_degrees(graphs, {self.block.z: 1})
        return all(degree.get(graph, 0) <= 1 for graph in graphs)

    @cached_property
    def continuous_prior(self) -> Reference:
        """`prior`, with zero scale along the discrete variables."""
        scale = self.prior.scale * self.block.mask_variables(is_continuous)
        return self.prior._replace(scale=scale)

    @cached_property
    def improper_mask(self) -> np.ndarray:
        """A mask of the entries of z that have a flat prior."""
        return self.block.mask_variables(is_improper)

    @cached_property
    def calls_python(self) -> bool:
        """Whether the density runs a user's solver, whose cost is unknown."""
        outputs = find_python_outputs(self.log_prior_and_likelihood, self.block.z)
        return bool(outputs) or not self.has_gradient

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each free variable on the constrained scale."""
        graphs = build_constrained_values(self.block)
        return {rv.name: self.block.infer_shape(x) for rv, x in graphs.items()}

    @property
    def _is_identity(self) -> bool:
        transforms = self.model.rvs_to_transforms
        return self.block.is_identity and all(transforms[rv] is None for rv in self.block.rvs)

    @cached_property
    def _from_constrained(self) -> RowEvaluator:
        return compile_z_map(self)

    @cached_property
    def _to_constrained(self) -> RowEvaluator:
        block = self.block
        jacobian = block.log_determinant + build_log_jacobian(block)
        return self.compile_graphs([*build_constrained_values(block).values(), jacobian])

    def _read_draws(self, draws: xr.Dataset, rv: Variable) -> np.ndarray:
        if rv.name not in draws:
            raise ValueError(
                f"The result has no draws of the free variable {rv.name!r}. Pass the model that "
                "produced it, and keep every free variable in var_names when you sample."
            )
        rows = self._as_rows(draws[rv.name], rv.name, self.shapes[rv.name])
        if not np.isfinite(rows.sum()):
            raise ValueError(f"The draws of {rv.name!r} contain NaN or infinity.")
        return rows

    def _as_rows(self, array: xr.DataArray, name: str, shape: tuple[int, ...]) -> np.ndarray:
        """Return a row for each draw, in the order of the model's dims and labels."""
        sample_dims = [dim for dim in ("chain", "draw") if dim in array.dims]
        dims = self.model.named_vars_to_dims.get(name, ())
        model_dims = [dim for dim in dims if dim in array.dims]
        last_dims = model_dims if len(model_dims) == len(shape) else ()
        array = array.transpose(*sample_dims, ..., *last_dims)
        if (actual := array.shape[len(sample_dims) :]) != shape:
            raise ValueError(f"{name!r} has shape {actual} in the result but {shape} in the model.")
        for dim in model_dims:  # the result may have been sorted since
            labels = self.model.coords.get(dim)
            if labels is not None and dim in array.indexes and array.indexes[dim].is_unique:
                order = array.indexes[dim].get_indexer(encode_labels(labels))
                if (order >= 0).all() and (np.diff(order) < 0).any():
                    array = array.isel({dim: order})
        return array.values.reshape(math.prod(array.shape[: len(sample_dims)]), -1)


def check_same_data(model: Model, result: xr.DataTree) -> None:
    """Raise ValueError if the data of `model` differ from those stored in `result`."""
    for group, read in [("observed_data", find_observations), ("constant_data", find_constants)]:
        stored = result[group].dataset if group in result.children else {}
        for name, value in read(model).items() if len(stored) else ():
            if name not in stored or stored[name].dtype.kind not in "fiub":
                continue
            # Sorted, since the result may have been reordered along its dims.
            # A masked value is zero in the model, and may be NaN in the result.
            pair = stored[name].values, value
            old, new = (np.sort(np.nan_to_num(np.asarray(x, float).ravel())) for x in pair)
            if old.shape != new.shape or not np.allclose(old, new, 1e-6, 0):
                raise ValueError(
                    f"{name!r} has other values in the model than in the result's {group}. "
                    "Pass the model that produced the result, and undo any later pm.set_data."
                )
