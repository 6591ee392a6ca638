"""Maps of a field in two dimensions."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import xarray as xr
from arviz_base.labels import BaseLabeller
from arviz_plots import PlotCollection
from matplotlib.axes import Axes

from pymc_inverse.plots.canvas import Canvas, Visuals, escape_mathtext
from pymc_inverse.plots.curves import check_drawable
from pymc_inverse.plots.selection import Coords, Names, read_truth, select_variables


def plot_map(
    dt: xr.DataTree | xr.Dataset | xr.DataArray,
    var_names: Names = None,
    *,
    filter_vars: str | None = None,
    group: str = "posterior",
    coords: Coords = None,
    sample_dims: Names = None,
    x: str | None = None,
    y: str | None = None,
    truth: Any = None,
    statistics: Sequence[str] = ("mean", "sd"),
    plot_collection: PlotCollection | None = None,
    labeller: BaseLabeller | None = None,
    visuals: Visuals = None,
    **pc_kwargs: Any,
) -> PlotCollection:
    """Map the mean and the sd of a 2-D field, with a row for each variable.

    Parameters
    ----------
    dt : DataTree, Dataset or DataArray
        The draws. Values without draws, such as a variance reduction, are mapped as they are.
    var_names, filter_vars, group, coords, sample_dims
        As in ArviZ. By default, every variable with two non-sample dims is drawn.
    x, y : str, optional
        The horizontal and vertical coordinates; by default the first dim and the second. The grid
        may be uneven, or curved with 2-D coordinates. Two coordinates along one dim are scattered
        points.
    truth : array, DataArray, str or dict, optional
        As in `plot_field`. It is mapped first, on the mean's color scale.
    statistics : list of {"mean", "sd", "draw"}
        The columns; a ``"draw"`` shows how rough the field is.
    plot_collection, labeller, **pc_kwargs
        As in ArviZ.
    visuals : dict, optional
        Keywords of `pcolormesh`, or False, for ``map`` and for ``sd_map``; and those for
        ``colorbar``, ``title``, ``xlabel`` and ``ylabel``.

    Examples
    --------
    >>> import pymc_inverse as pmi
    >>> fit = pmi.laplace(model=pmi.problems.tomography(size=12), random_seed=0)
    >>> plots = pmi.plots.plot_map(fit, truth="truth")
    >>> plots.get_viz("plot", "u", statistic="sd").get_title()
    'sd'
    """
    if not len(statistics) or not set(statistics) <= {"mean", "sd", "draw"}:
        raise ValueError(f"statistics may list 'mean', 'sd' and 'draw', not {statistics!r}.")
    accepts = bool if x and y else _is_2d
    samples = select_variables(dt, group, var_names, filter_vars, coords, accepts, sample_dims)
    if var_names is None and x and y:
        names = [n for n, a in samples.items() if {x, y} <= {*a.coords, *a.dims}]
        samples = samples[names or list(samples)]
    panels = {"value": samples}
    if "sample" in samples.dims:
        reducers = {
            "mean": lambda: samples.mean("sample", skipna=False, keep_attrs=True),
            "sd": lambda: samples.std("sample", skipna=False, keep_attrs=True),
            "draw": lambda: samples.isel(sample=-1, drop=True),
        }
        panels = {name: reducers[name]() for name in statistics}
    first = next(iter(panels.values()))
    check_drawable(first)
    fields = {(name, str(v)): array for name, data in panels.items() for v, array in data.items()}
    truths = read_truth(truth, dt, samples, coords)
    for name, array in truths.items():
        fields["truth", name] = array.rename(name).assign_attrs(first[name].attrs)
    axis_names = {key: _get_axis_names(array, x, y) for key, array in fields.items()}
    canvas = Canvas(
        first.expand_dims(statistic=["truth", *panels] if truths else list(panels)),
        ("map", "sd_map", "colorbar"),
        visuals,
        plot_collection,
        {"cols": ["statistic"], "rows": ["__variable__"]} | pc_kwargs,
        labeller=labeller,
        size=(4.1, 3.3),
        gridspec_kw={"wspace": 0.08},
    )
    for (statistic, name), array in fields.items():
        x_name, y_name = axis_names[statistic, name]
        data, selection = array.to_dataset(), {"statistic": statistic}
        keys = [(s, v) for s, v in fields if v == name and (s == "sd") == (statistic == "sd")]
        finite = np.ma.masked_invalid(np.concatenate([fields[key].values.ravel() for key in keys]))
        limits = {"vmin": float(finite.min()), "vmax": float(finite.max())}
        visual, cmap = ("sd_map", "magma") if statistic == "sd" else ("map", "viridis")
        colorbar = canvas.visuals.get("colorbar", True)
        label = canvas.format_label(array)
        colorbar = colorbar and {"label": label} | ({} if colorbar is True else dict(colorbar))
        style = {"x_name": x_name, "y_name": y_name, "colorbar": colorbar, "cmap": cmap}
        canvas.draw_visual(visual, _draw_mesh, data, selection, **style, **limits)
        canvas.set_text("title", "" if statistic == "value" else statistic, data, **selection)
        canvas.set_text("xlabel", canvas.format_label(array[x_name]), data, **selection)
        canvas.set_text("ylabel", canvas.format_label(array[y_name]), data, **selection)
    return canvas.add_legend()


def _is_2d(dims: list[Hashable]) -> bool:
    return len(dims) == 2


def _get_axis_names(array: xr.DataArray, x: str | None, y: str | None) -> tuple[Any, Any]:
    """Return the names of the horizontal and vertical coordinates."""
    if missing := [name for name in (x, y) if name and name not in (*array.coords, *array.dims)]:
        raise ValueError(f"{array.name!r} has no coord {missing[0]!r}, only {list(array.coords)}.")
    used_dims = {dim for name in (x, y) if name for dim in array[name].dims}
    free_dims = [dim for dim in array.dims if dim not in used_dims]
    if len(free_dims) != (x is None) + (y is None) or array.ndim > 2:
        raise ValueError(
            f"{array.name!r} has the dims {array.dims}, but a map has two. Select with coords=, "
            "name the coordinates of scattered points with x= and y=, or see plot_field."
        )
    return x or free_dims.pop(0), y or free_dims.pop(0)


def _draw_mesh(
    array: xr.DataArray, target: Axes, x_name: str, y_name: str, colorbar: Any, **style: Any
) -> Any:
    if "norm" in style:
        del style["vmin"], style["vmax"]
    style = {"rasterized": True} | style
    if array.ndim == 1:
        style.setdefault("shading", "gouraud")
        artist: Any = target.tripcolor(array[x_name], array[y_name], array, **style)
    elif array[x_name].ndim == array[y_name].ndim == 1:
        array = array.sortby([k for k in (x_name, y_name) if array[k].dtype.kind in "fiuM"])
        ticks: list[Any] = [array[name].values for name in (x_name, y_name)]
        ticks = [t if t.dtype.kind in "fiuM" else list(map(escape_mathtext, t)) for t in ticks]
        artist = target.pcolormesh(*ticks, array.transpose(*array[y_name].dims, ...), **style)
    else:
        grids = [array[name].broadcast_like(array) for name in (x_name, y_name)]
        artist = target.pcolormesh(*grids, array, **style)
    spans = np.ptp(target.dataLim.get_points(), axis=0)
    # Use an equal aspect ratio only for axes of equal units and similar extent.
    has_same_units = array[x_name].attrs.get("units") == array[y_name].attrs.get("units")
    if has_same_units and spans.max() < 3 * spans.min():
        target.set_aspect("equal")
    if colorbar:
        target.figure.colorbar(artist, cax=target.inset_axes((1.04, 0, 0.05, 1)), **colorbar)
    return artist
