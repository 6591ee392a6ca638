"""A Gaussian reference as a group of a result, so that it is saved with it and can be reused."""

import json
from typing import Any

import xarray as xr

from pymc_inverse.gaussian.reference import Reference, build_reference
from pymc_inverse.model.block import Whitening
from pymc_inverse.model.variables import Layout
from pymc_inverse.runtime.storage import check_format_version

REFERENCE_GROUP = "reference"
FORMAT_VERSION = 1
# By stored variable name: the field of `Reference`, and the dims.
_VARIABLES = {
    "mean": ("mean", ("unknown",)),
    "scale": ("scale", ("unknown",)),
    "bands": ("bands", ("unknown", "band")),
    "directions": ("directions", ("direction", "unknown")),
    "stretch": ("direction_scales", ("direction",)),
}


def build_reference_group(reference: Reference, layout: Layout, whitening: Whitening) -> xr.Dataset:
    """Return the reference as a dataset, with its layout and whitening as attributes."""
    parts = {name: (dims, getattr(reference, field)) for name, (field, dims) in _VARIABLES.items()}
    attrs: dict[str, Any] = {"format_version": FORMAT_VERSION, "whitening": whitening}
    attrs["layout"] = json.dumps(layout.shapes)
    return xr.Dataset({name: part for name, part in parts.items() if part[1].size}, attrs=attrs)


def read_whitening(result: xr.DataTree) -> Whitening:
    """Return the coordinates in which a result's reference was fitted."""
    return _get_group(result).attrs["whitening"]  # type: ignore[no-any-return]


def read_reference(result: xr.DataTree, layout: Layout) -> Reference:
    """Return a result's reference, which must be for the variables of `layout`."""
    group, shapes = _get_group(result), json.dumps(layout.shapes)
    if group.attrs["layout"] != shapes:
        raise ValueError(
            f"The reference was fitted to the variables {group.attrs['layout']}, "
            f"but the step samples {shapes}."
        )
    fields = {field: group[name].values for name, (field, _) in _VARIABLES.items() if name in group}
    return build_reference(**fields)


def _get_group(result: xr.DataTree) -> Any:
    if REFERENCE_GROUP not in result.children:
        raise ValueError("reference takes a result of pmi.laplace; this has no 'reference' group.")
    group = result[REFERENCE_GROUP]
    check_format_version("The reference", group.attrs["format_version"], FORMAT_VERSION)
    return group
