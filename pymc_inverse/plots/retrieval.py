"""Averaging kernels and the information spectrum."""

from collections.abc import Mapping
from typing import Any

import matplotlib as mpl
import numpy as np
import xarray as xr
from arviz_base.labels import BaseLabeller
from arviz_plots import PlotCollection
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from pymc_inverse.diagnostics.averaging_kernels import kernel_rows, require_kernel
from pymc_inverse.diagnostics.inputs import get_spaced_indices
from pymc_inverse.plots.canvas import Canvas, Visuals, get_text_color
from pymc_inverse.plots.curves import draw_line
from pymc_inverse.plots.maps import plot_map
from pymc_inverse.plots.selection import require_item

_DEFAULT_ROW_COUNT = 9


def plot_averaging_kernel(
    kernel: xr.Dataset,
    *,
    rows: Mapping[str, Any] | None = None,
    vertical: bool = False,
    plot_collection: PlotCollection | None = None,
    labeller: BaseLabeller | None = None,
    visuals: Visuals = None,
    **pc_kwargs: Any,
) -> PlotCollection:
    """Plot rows of an averaging kernel beside its response, or map them for a 2-D field.

    Parameters
    ----------
    kernel : Dataset
        A result of `diagnostics.averaging_kernel`.
    rows : dict, optional
        Labels by dim; by default nine rows along a line, or the center of a plane. A categorical
        dim, such as the gas, takes one label.
    vertical : bool
        Put the coordinate on the vertical axis.
    plot_collection, labeller, **pc_kwargs
        As in ArviZ. The panels are ``panel="rows"`` and ``panel="response"``.
    visuals : dict, optional
        Matplotlib keywords, or False, for ``rows``, ``response``, ``variance_reduction``,
        ``title``, ``xlabel``, ``ylabel`` and ``legend``; for a plane, as in `plot_map`.

    Examples
    --------
    >>> import pymc_inverse as pmi
    >>> with pmi.problems.deconvolution(size=32):
    ...     kernel = pmi.diagnostics.averaging_kernel(pmi.laplace(), "u")
    >>> plots = pmi.plots.plot_averaging_kernel(kernel)
    """
    rows, kernel = dict(rows or {}), require_kernel(kernel).drop_vars("kernel", errors="ignore")
    for dim in [d for d in kernel["diagonal"].dims if kernel[d].dtype.kind not in "fiu"]:
        if kernel["diagonal"].ndim > 1:
            label = np.ravel(rows.pop(str(dim), kernel[dim]))[0]
            kernel = kernel.sel({dim: label, f"{dim}_true": label}).drop_vars(f"{dim}_true")
    dims = kernel["diagonal"].dims
    if len(dims) not in (1, 2):
        raise ValueError(f"A kernel is drawn for a line or a plane, not for the dims {dims}.")
    count = _DEFAULT_ROW_COUNT if len(dims) == 1 else 1
    defaults = {str(d): kernel[d].values[get_spaced_indices(kernel.sizes[d], count)] for d in dims}
    selected = kernel_rows(kernel, defaults | rows)
    true_to_dim = {f"{dim}_true": dim for dim in dims}
    if len(dims) == 2:
        maps = {}
        for i, j in np.ndindex(selected.shape[:2]):
            row = selected[i, j]
            name = f"kernel at {', '.join(f'{row[dim].item():.4g}' for dim in dims)}"
            maps[name] = row.reset_coords(drop=True).rename(true_to_dim)
        max_abs = float(abs(selected).max())
        signed = {"map": {"cmap": "RdBu_r", "vmin": -max_abs, "vmax": max_abs}}
        pc_kwargs |= {"plot_collection": plot_collection, "labeller": labeller}
        return plot_map(xr.Dataset(maps), visuals={**signed, **(visuals or {})}, **pc_kwargs)
    [dim], name = dims, kernel.attrs["variable"]
    centers = selected[dim].values
    lines: Any = selected.drop_vars([c for c in selected.coords if dim in selected[c].dims])
    lines = lines.rename({dim: "sample"}).rename(true_to_dim)
    lines = lines.assign_coords({dim: kernel[dim]}).to_dataset(name=name)
    response = kernel["response"].to_dataset(name=name)
    layout: dict[str, Any] = {"size": (3.6, 4.8), "sharey": True}
    if not vertical:
        layout = {"size": (6.5, 2.4), "col_wrap": 1, "sharex": True}
    layout |= {"labeller": labeller, "facets": ["panel"]}
    panels = response.expand_dims(panel=["rows", "response"])
    names = ("rows", "response", "variance_reduction")
    canvas = Canvas(panels, names, visuals, plot_collection, pc_kwargs, **layout)
    first, second = {"panel": "rows"}, {"panel": "response"}
    canvas.draw_visual("rows", _draw_rows, lines, first, centers=centers, vertical=vertical)
    for key, color in [("response", get_text_color()), ("variance_reduction", "C1")]:
        style = {"vertical": vertical, "color": color}
        data, label = kernel[key].to_dataset(name=name), key.replace("_", " ")
        canvas.draw_visual(key, draw_line, data, second, label=label, **style)
    coordinate_label, value_label = ("ylabel", "xlabel") if vertical else ("xlabel", "ylabel")
    label = canvas.format_label(kernel[dim])
    canvas.set_text(coordinate_label, label, response, **(first if vertical else second))
    canvas.set_text(value_label, "averaging kernel", response, **first)
    canvas.set_text(value_label, "fraction from the data", response, **second)
    draw_zero = Axes.axvline if vertical else Axes.axhline
    canvas.map_panels(lambda _, x: draw_zero(x, 0, color="C7", linewidth=0.6), response, **second)
    title = f"{float(kernel['diagonal'].sum()):.1f} degrees of freedom"
    canvas.set_text("title", title, response, **first)
    return canvas.add_legend()


def _draw_rows(
    array: xr.DataArray, target: Axes, centers: np.ndarray, vertical: bool, **style: Any
) -> Any:
    """Draw each row in its own color, with a marker at its nominal position."""
    artists = []
    for center, row, level in zip(centers, array, np.linspace(0, 0.9, len(centers)), strict=True):
        row_style = {"color": mpl.colormaps["viridis"](level), "linewidth": 1.2} | style
        artists.append(draw_line(row, target, vertical, **row_style))
        dot = row.isel({row.dims[0]: np.flatnonzero(row[row.dims[0]] == center)})
        marker = {"marker": "o", "markersize": 4, "linestyle": "none"}
        draw_line(dot, target, vertical, color=row_style["color"], **marker)
    return artists[0]


def plot_spectrum(
    information: xr.DataTree,
    *,
    plot_collection: PlotCollection | None = None,
    visuals: Visuals = None,
    **pc_kwargs: Any,
) -> PlotCollection:
    """Plot each direction's signal-to-noise ratio, and the fraction that the data resolve.

    Parameters
    ----------
    information : DataTree
        A result of `diagnostics.information`.
    plot_collection, **pc_kwargs
        As in ArviZ. The panels are the variables ``signal_to_noise`` and ``resolved``.
    visuals : dict, optional
        Matplotlib keywords, or False, for ``points``, ``title``, ``xlabel`` and ``ylabel``.

    Examples
    --------
    >>> import pymc_inverse as pmi
    >>> with pmi.problems.deconvolution(size=32):
    ...     plots = pmi.plots.plot_spectrum(pmi.diagnostics.information(pmi.laplace()))
    """
    names, source = ("signal_to_noise", "resolved"), "Use pmi.diagnostics.information."
    data = xr.Dataset({name: require_item(information, name, source) for name in names})
    data = data.isel(direction=slice(max(int((data["signal_to_noise"] > 1e-3).sum()), 1)))
    canvas = Canvas(data, ("points",), visuals, plot_collection, pc_kwargs, size=(4.2, 3.2))
    size = float(np.clip(30 / np.sqrt(data.sizes["direction"] + 1), 1.5, 5))
    style: dict[str, Any] = {"color": "C0", "marker": "o", "markersize": size, "linewidth": 0.8}
    canvas.draw_visual("points", draw_line, data, **style)
    ratio, resolved = data[["signal_to_noise"]], data[["resolved"]]
    canvas.map_panels(lambda _, axes: axes.set_yscale("log"), ratio)
    canvas.map_panels(lambda _, x: x.axhline(1, color="C7", linestyle="--", linewidth=0.8), ratio)
    canvas.map_panels(lambda _, axes: axes.update_datalim([(0, 0), (0, 1)]), resolved)
    canvas.map_panels(
        lambda _, x: x.xaxis.set_major_locator(MaxNLocator("auto", integer=True)), data
    )
    canvas.set_text("xlabel", "direction", data)
    canvas.set_text("ylabel", "signal / noise", ratio)
    canvas.set_text("ylabel", "fraction resolved", resolved)
    count, trace = int((data["signal_to_noise"] > 1).sum()), information["degrees_of_freedom"]
    canvas.set_text("title", f"{count} directions above the noise", ratio)
    canvas.set_text("title", f"{float(trace):.1f} degrees of freedom", resolved)
    return canvas.add_legend()
