"""Reads and validates the inputs of the diagnostics: a result, its model and its draws."""

from collections.abc import Sequence

import numpy as np
import xarray as xr
from pymc import Model, modelcontext
from pymc.model.core import BaseModel

from pymc_inverse.model.block import Whitening
from pymc_inverse.model.full_model import FullModel, check_same_data
from pymc_inverse.model.stored_reference import REFERENCE_GROUP, read_whitening

SAMPLE_DIMS = ("chain", "draw")


def read_model(idata: xr.DataTree, model: Model | None, whitening: Whitening = "all") -> FullModel:
    """Return the full-model view of `model`, after checking that `idata` has the same data."""
    _check_tree(idata)
    model = get_model(model)
    check_same_data(model, idata)
    return FullModel(model, whitening, _get_group(idata, "observed_data"))


def get_model(model: Model | None) -> Model:
    """Return `model`, or the model in context if it is None."""
    if not isinstance(model, BaseModel | None):
        raise TypeError(f"A PyMC model is needed, not a {type(model).__name__}.")
    return modelcontext(model)


def get_posterior(idata: xr.DataTree, min_draws: int = 1) -> xr.Dataset:
    """Return the draws, with their chain and draw dims first, if each chain has `min_draws`."""
    _check_tree(idata)
    if "posterior" not in idata.children:
        raise ValueError(f"This needs draws, but the result has only {list(idata.children)}.")
    draws = idata["posterior"].to_dataset()
    if draws.sizes.get("draw", 0) < min_draws or not draws.sizes.get("chain", 1):
        raise ValueError(
            f"This needs at least {min_draws} draws in each chain, but the posterior's dims are "
            f"{dict(draws.sizes)}."
        )
    draws = draws if "chain" in draws.dims else draws.expand_dims("chain")
    return draws.transpose(*SAMPLE_DIMS, ...)


def to_name_list(var_names: str | Sequence[str] | None) -> list[str] | None:
    """Return one name or several as a list."""
    if var_names is None:
        return None
    if not len(var_names):
        raise ValueError("var_names is empty. Name a variable, or omit it for all of them.")
    return [var_names] if isinstance(var_names, str) else list(var_names)


def thin_draws(draws: xr.Dataset, count: int) -> xr.Dataset:
    """Return at most `count` draws, evenly spaced across and within the chains."""
    draws = draws.isel(chain=get_spaced_indices(draws.sizes["chain"], count))
    return draws.isel(draw=get_spaced_indices(draws.sizes["draw"], count // draws.sizes["chain"]))


def get_spaced_indices(size: int, count: int) -> np.ndarray | slice:
    """Return `count` evenly spaced indices into `size` items, or a full slice if they are fewer."""
    return slice(None) if size <= count else ((np.arange(count) + 0.5) * size / count).astype(int)


def is_laplace_fit(idata: xr.DataTree) -> bool:
    """Return whether a result is that of `laplace`."""
    return REFERENCE_GROUP in idata.children


def get_whitening(idata: xr.DataTree) -> Whitening:
    """Return the coordinates of a Laplace fit, and the default ones for any other result."""
    return read_whitening(idata) if is_laplace_fit(idata) else "all"


def is_approximate(idata: xr.DataTree) -> bool:
    """Return whether a result's draws are from an approximation, and not from the posterior."""
    flags = [node.attrs.get("approximation") for node in (idata, *idata.children.values())]
    return is_laplace_fit(idata) or any(flags)


def get_method_name(idata: xr.DataTree) -> str:
    """Return the method that a result records; it is empty if the user chose the step."""
    return str(_get_group(idata, "posterior").attrs.get("method", ""))


def is_filtered(idata: xr.DataTree) -> bool:
    """Return whether a result is a `Filter`'s, whose model describes a single update."""
    return get_method_name(idata) in ("kalman filter", "ensemble filter", "particle filter")


def is_point_estimate(idata: xr.DataTree) -> bool:
    """Return whether a result is that of `least_squares`, which has no draws."""
    _check_tree(idata)
    return "posterior" not in idata.children and "misfit" in idata.attrs


def get_sample_stats(idata: xr.DataTree) -> xr.Dataset:
    """Return the ``sample_stats`` group, or an empty dataset."""
    return _get_group(idata, "sample_stats")


def count_evaluations(stats: xr.Dataset) -> int:
    """Return the model evaluations that the statistics record, for pmi's steps and for NUTS."""
    return sum(int(stats[name].sum()) for name in ("n_evals", "n_steps") if name in stats)


def list_user_variables(data: xr.Dataset) -> list[str]:
    """Return the numeric variables, excluding white-noise and transformed ones."""
    numeric = [str(name) for name, array in data.items() if array.dtype.kind in "fiub"]
    return [name for name in numeric if not name.endswith(("_white_", "__"))] or numeric


def _get_group(idata: xr.DataTree, name: str) -> xr.Dataset:
    _check_tree(idata)
    return idata[name].to_dataset() if name in idata.children else xr.Dataset()


def _check_tree(idata: object) -> None:
    if not isinstance(idata, xr.DataTree):
        raise TypeError(f"Pass the DataTree that a sampler returned, not a {type(idata).__name__}.")
