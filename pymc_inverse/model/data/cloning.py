"""Copies a PyMC model, and maps the variables of its other copies to its own."""

from collections.abc import Mapping, Sequence
from typing import Any

from pymc import Model
from pytensor.compile import SharedVariable
from pytensor.graph.basic import Variable
from pytensor.graph.replace import graph_replace
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.type import RandomType

from pymc_inverse.graph.cloning import clone_graphs, clone_shared, find_shared

_VARIABLE_LISTS = "free_RVs", "observed_RVs", "deterministics", "potentials", "data_vars"
_VARIABLE_DICTS = (
    *("named_vars", "named_vars_to_dims", "values_to_rvs", "rvs_to_values"),
    *("rvs_to_transforms", "rvs_to_initial_values", "dim_lengths", "coords"),
)


def get_shared_variables(model: Model) -> dict[str, SharedVariable]:
    """Return the model's `pm.Data` and mutable dim lengths, by name."""
    variables = {**model.dim_lengths, **model.named_vars}
    return {name: x for name, x in variables.items() if isinstance(x, SharedVariable)}


def clone_model(model: Model, values: Mapping[str, Any]) -> tuple[Model, dict[Variable, Variable]]:
    """Return a copy whose shared variables hold `values`, and the copy of each variable.

    Unlike `Model.copy`, it runs no rewrites, and keeps initial values.
    """
    roots = [*model.named_vars.values(), *model.dim_lengths.values(), *model.values_to_rvs]
    roots += [x for x in model.rvs_to_initial_values.values() if isinstance(x, Variable)]
    clones = {x: clone_shared(x, values[name]) for name, x in get_shared_variables(model).items()}
    rngs = [x for x in find_shared(roots) if isinstance(x.type, RandomType)]
    clones |= {x: clone_shared(x, x.get_value()) for x in rngs}
    clones |= {x: x.clone() for x in model.value_vars}
    clone_graphs([*roots, *model.rvs_to_values.values()], clones)

    def get_clone(x: Any) -> Any:
        return clones.get(x, x) if isinstance(x, Variable) else x

    clone = Model(model.prefix, check_bounds=model.check_bounds, model=None)
    for name in _VARIABLE_LISTS:
        getattr(clone, name).extend(list(map(get_clone, getattr(model, name))))
    for name in _VARIABLE_DICTS:
        items = getattr(model, name).items()
        getattr(clone, name).update({get_clone(key): get_clone(x) for key, x in items})
    return clone, clones


def tag_variables(model: Model) -> None:
    """Tag the random and shared variables with their names. Their clones inherit the tag."""
    for name, x in ({x.name: x for x in model.basic_RVs} | get_shared_variables(model)).items():
        x.tag.model_name = name


def replace_tagged_variables(model: Model, graphs: Sequence[Variable]) -> list[Variable]:
    """Return `graphs` with the tagged variables of the model's other copies replaced by its own.

    A user's closure, such as a `CustomDist` density or a transition, refers to the original model.
    """
    variables = {x.name: x for x in model.basic_RVs} | get_shared_variables(model)
    replacements = {}
    for x in ancestors(graphs, blockers=list(variables.values())):
        own = variables.get(getattr(x.tag, "model_name", None), x)
        if own is not x and own.type == x.type:
            replacements[x] = own
    return graph_replace(graphs, replacements, strict=False) if replacements else list(graphs)
