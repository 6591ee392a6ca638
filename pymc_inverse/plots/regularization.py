"""Plots of the L-curve, and of stability under perturbations of the data."""

from typing import Any

import numpy as np
import xarray as xr
from arviz_plots import PlotCollection
from matplotlib.axes import Axes

from pymc_inverse.plots.canvas import Canvas, Visuals, get_text_color
from pymc_inverse.plots.curves import draw_line
from pymc_inverse.plots.selection import require_item


def plot_l_curve(
    solution: xr.DataTree,
    *,
    plot_collection: PlotCollection | None = None,
    visuals: Visuals = None,
    **pc_kwargs: Any,
) -> PlotCollection:
    """Plot the penalty against the misfit for every weight that was tried, and mark the choice.

    Parameters
    ----------
    solution : DataTree
        A result of `least_squares` whose weight was chosen by a rule.
    plot_collection, **pc_kwargs
        As in ArviZ.
    visuals : dict, optional
        Matplotlib keywords, or False, for ``curve``, ``chosen``, ``n_data``, ``weights`` (their
        labels), ``xlabel``, ``ylabel`` and ``legend``.

    Examples
    --------
    >>> import pymc_inverse as pmi
    >>> solution = pmi.least_squares("l_curve", model=pmi.problems.deconvolution(size=32))
    >>> plots = pmi.plots.plot_l_curve(solution)
    """
    path = require_item(solution, "path", "Use, for example, pmi.least_squares('l_curve').")
    attrs = solution.attrs
    data = path["penalty"].assign_coords(misfit=path["misfit"]).to_dataset()
    names = ("curve", "chosen", "n_data", "weights")
    canvas = Canvas(data, names, visuals, plot_collection, pc_kwargs, size=(5.2, 4))
    canvas.map_panels(lambda _, axes: axes.set(xscale="log", yscale="log"), data)

    def draw_curve(array: xr.DataArray, target: Axes, **style: Any) -> Any:
        return target.plot(array["misfit"], array, **style)[0]

    def draw_chosen(_: xr.DataArray, target: Axes, **style: Any) -> Any:
        return target.plot(attrs["misfit"], attrs["penalty"], **style)[0]

    def draw_data_count(_: xr.DataArray, target: Axes, **style: Any) -> Any:
        return target.axvline(attrs["n_data"], **style)

    canvas.draw_visual("curve", draw_curve, data, color="C0", marker=".", label="solutions")
    style: dict[str, Any] = {"color": "C3", "marker": "o", "linestyle": "none"}
    canvas.draw_visual("chosen", draw_chosen, data, label=f"weight {attrs['weight']:.3g}", **style)
    style = {"linestyle": "--", "linewidth": 0.8, "label": "number of data"}
    canvas.draw_visual("n_data", draw_data_count, data, color="C7", **style)
    canvas.draw_visual("weights", _label_weights, data, color=get_text_color(), fontsize="x-small")
    canvas.set_text("xlabel", "misfit", data)
    canvas.set_text("ylabel", "penalty", data)
    return canvas.add_legend()


def _label_weights(array: xr.DataArray, target: Axes, **style: Any) -> Any:
    """Label the weights at well-separated points of the curve."""
    points = np.log(np.maximum([array["misfit"], array], 1e-300)).T
    points /= np.maximum(np.ptp(points, axis=0), 1e-300)
    labeled = [0]
    for index in range(len(points)):
        if np.linalg.norm(points[index] - points[labeled[-1]]) > 0.2:
            labeled.append(index)
    style = {"xytext": (4, 3), "textcoords": "offset points"} | style
    texts = [
        target.annotate(f"{x['weight']:.2g}", (x["misfit"], x), **style) for x in array[labeled]
    ]
    target.margins(0.16, 0.08)
    return texts[0]


def plot_stability(
    posedness: xr.DataTree,
    *,
    plot_collection: PlotCollection | None = None,
    visuals: Visuals = None,
    **pc_kwargs: Any,
) -> PlotCollection:
    """Plot the change in the posterior and the least-squares solution against that in the data.

    Parameters
    ----------
    posedness : DataTree
        A result of `diagnostics.well_posedness`.
    plot_collection, **pc_kwargs
        As in ArviZ. The panels are the variables ``hellinger`` and ``change``.
    visuals : dict, optional
        Matplotlib keywords, or False, for ``hellinger``, ``lipschitz``, ``least_squares``,
        ``posterior_mean``, ``xlabel``, ``ylabel`` and ``legend``.

    Examples
    --------
    >>> import pymc_inverse as pmi
    >>> with pmi.problems.deconvolution(size=32):
    ...     plots = pmi.plots.plot_stability(pmi.diagnostics.well_posedness(pmi.laplace()))
    """
    stability = require_item(posedness, "stability", "Use pmi.diagnostics.well_posedness.").dataset
    data = xr.Dataset({"hellinger": stability["hellinger"], "change": stability["posterior_mean"]})
    slope = float(stability["lipschitz"])
    lines = {
        "hellinger": ("hellinger", stability["hellinger"], "posterior", "C0"),
        "lipschitz": ("hellinger", slope * stability["size"], f"slope {slope:.2f}", "C7"),
        "posterior_mean": ("change", stability["posterior_mean"], "posterior mean", "C2"),
        "least_squares": ("change", stability["least_squares"], "least squares", "C3"),
    }
    canvas = Canvas(data, list(lines), visuals, plot_collection, pc_kwargs, size=(4.2, 3.2))
    canvas.map_panels(lambda _, axes: axes.set(xscale="log", yscale="log"), data)
    for name, (panel, values, label, color) in lines.items():
        style: dict[str, Any] = {"linestyle": "--"} if name == "lipschitz" else {"marker": "o"}
        curve = values.to_dataset(name=panel)
        canvas.draw_visual(name, draw_line, curve, color=color, label=label, **style)
    canvas.set_text("xlabel", "change in the data (noise sds)", data)
    canvas.set_text("ylabel", "Hellinger distance", data[["hellinger"]])
    canvas.set_text("ylabel", "change (prior sds)", data[["change"]])
    return canvas.add_legend()
