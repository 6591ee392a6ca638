"""A filter's estimates through time."""

from typing import Any

import xarray as xr
from arviz_base.labels import BaseLabeller
from arviz_plots import PlotCollection
from scipy import stats

from pymc_inverse.plots import curves
from pymc_inverse.plots.canvas import Canvas, Visuals, get_text_color
from pymc_inverse.plots.curves import draw_band, draw_line
from pymc_inverse.plots.selection import Coords, Names, read_truth, select_variables

_GROUP_COLORS = {"filtered": "C0", "smoothed": "C1"}


def plot_filter(
    dt: xr.DataTree,
    var_names: Names = None,
    *,
    filter_vars: str | None = None,
    coords: Coords = None,
    truth: Any = None,
    observed: Any = None,
    ci_prob: float | None = None,
    plot_collection: PlotCollection | None = None,
    labeller: BaseLabeller | None = None,
    visuals: Visuals = None,
    **pc_kwargs: Any,
) -> PlotCollection:
    """Plot the filtered and smoothed means against time, with Gaussian intervals from their sds.

    Each value gets a panel, so select a few of a field's with `coords`. For all of a 1-D field, use
    ``plot_map(dt["filtered"].sel(statistic="mean"), group="filtered")``.

    Parameters
    ----------
    dt : DataTree
        A result of `Filter`.
    var_names, filter_vars, coords
        As in ArviZ.
    truth, observed : array, DataArray or dict, optional
        True values, drawn as a line, and direct measurements, drawn as dots; as in `plot_field`.
    ci_prob : float, optional
        By default ArviZ's ``stats.ci_prob``.
    plot_collection, labeller, **pc_kwargs
        As in ArviZ.
    visuals : dict, optional
        Matplotlib keywords, or False, for ``filtered``, ``filtered_band``, ``smoothed``,
        ``smoothed_band``, ``truth``, ``observed``, ``title``, ``xlabel``, ``ylabel``, ``legend``.

    Examples
    --------
    >>> import pymc as pm, pymc_inverse as pmi
    >>> with pm.Model() as model:
    ...     y = pm.Normal("y", pm.Normal("u"), 1, observed=pm.Data("data", 0.0))
    >>> tracker = pmi.Filter(model, method="kalman")
    >>> for value in (1.0, 2.0, 3.0):
    ...     _ = tracker.update({"data": value})
    >>> plots = pmi.plots.plot_filter(tracker.result())
    """
    probability = curves.get_interval_probabilities(ci_prob)[0]
    selection = var_names, filter_vars, coords, lambda dims: "time" in dims
    present = [name for name in _GROUP_COLORS if name == "filtered" or name in dt.children]
    groups = {name: select_variables(dt, name, *selection) for name in present}
    means = groups["filtered"].sel(statistic="mean", drop=True)
    names = [*_GROUP_COLORS, *(f"{name}_band" for name in _GROUP_COLORS), "truth", "observed"]
    facets = curves.find_facet_dims(means, "time")
    canvas = Canvas(
        means, names, visuals, plot_collection, pc_kwargs, labeller=labeller, facets=facets
    )
    z_scores = xr.DataArray(list(stats.norm.interval(probability)), dims="quantile")
    for name, group in groups.items():
        mean, sd = (group.sel(statistic=key, drop=True) for key in ("mean", "sd"))
        color, label = _GROUP_COLORS[name], f"{name}, {curves.format_percent(probability)} interval"
        canvas.draw_visual(f"{name}_band", draw_band, mean + sd * z_scores, color=color, alpha=0.22)
        canvas.draw_visual(name, draw_line, mean, color=color, linewidth=1.4, label=label)
    styles: dict[str, tuple[Any, dict[str, Any]]] = {
        "truth": (truth, {"linestyle": "--", "linewidth": 1.0}),
        "observed": (observed, {"linestyle": "none", "marker": ".", "markersize": 4}),
    }
    for name, (source, style) in styles.items():
        for variable, values in read_truth(source, dt, means, coords).items():
            data = values.to_dataset(name=variable)
            canvas.draw_visual(name, draw_line, data, color=get_text_color(), label=name, **style)
    curves.label_axes(canvas, means)
    return canvas.add_legend()
