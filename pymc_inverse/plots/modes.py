"""The weights of the modes, and the chains' switches between them."""

from typing import Any

import numpy as np
import xarray as xr
from arviz_plots import PlotCollection
from arviz_stats.base import array_stats
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.ticker import MaxNLocator

from pymc_inverse.diagnostics.inputs import get_sample_stats
from pymc_inverse.plots.canvas import Canvas, Visuals, escape_mathtext, get_text_color

_MAX_MODES = 64


def plot_modes(
    dt: xr.DataTree,
    *,
    modes: xr.DataArray | None = None,
    plot_collection: PlotCollection | None = None,
    visuals: Visuals = None,
    **pc_kwargs: Any,
) -> PlotCollection:
    """Plot each mode's fraction of the draws, and which mode each chain was in at each draw.

    Parameters
    ----------
    dt : DataTree
        A result of `ModeJump`; or of any sampler, with `modes`.
    modes : DataArray, optional
        A label for each chain and draw, such as ``dt.posterior["u"] > 0``.
    plot_collection, **pc_kwargs
        As in ArviZ. The panels are the variables ``weight`` and ``mode``.
    visuals : dict, optional
        Matplotlib keywords, or False, for ``bars`` (with two Monte Carlo errors), ``chains`` (each
        chain's fractions), ``history``, ``title``, ``xlabel`` and ``ylabel``.

    Examples
    --------
    >>> import pymc_inverse as pmi
    >>> idata = pmi.sample(model=pmi.problems.two_modes(size=2), random_seed=0, quiet=True)
    >>> plots = pmi.plots.plot_modes(idata)
    """
    stats = get_sample_stats(dt)
    is_recorded = modes is None and "n_switches" in stats
    if modes is None and "mode" not in stats:
        raise ValueError(
            "The sampler recorded no modes. Label the draws, as in modes=idata.posterior['u'] > 0."
        )
    if modes is None:
        modes = stats["mode"]
    if set(dims := getattr(modes, "dims", ())) != {"chain", "draw"}:
        raise ValueError(f"modes must be a DataArray on chain and draw, but has the dims {dims}.")
    modes = modes.transpose("chain", "draw")
    labels, index = np.unique(modes.values, return_inverse=True)
    if len(labels) > _MAX_MODES:
        raise ValueError(f"modes has {len(labels)} labels; at most {_MAX_MODES} are drawn.")
    index = index.reshape(modes.shape)
    indicators = (index[..., None] == np.arange(len(labels))).astype(float)
    errors = np.nan_to_num(array_stats.mcse(indicators, 0, 1))
    switch_count = int(stats["n_switches"].sum() if is_recorded else (np.diff(index) != 0).sum())
    weights = ("chain", "label"), indicators.mean(axis=1)
    data = xr.Dataset({"weight": weights, "mode": (modes.dims, index)})
    names, colors = ("bars", "chains", "history"), [f"C{k % 10}" for k in range(len(labels))]
    layout: dict[str, Any] = {"size": (4.2, 3), "width_ratios": [1, 2]}
    canvas = Canvas(data, names, visuals, plot_collection, pc_kwargs, **layout)
    weight, history = data[["weight"]], data[["mode"]]

    def draw_bars(array: xr.DataArray, target: Axes, **style: Any) -> Any:
        target.set_xticks(range(len(labels)), list(map(escape_mathtext, labels)))
        fractions = array.values.mean(axis=0)
        error_bars = np.minimum(2 * errors, [fractions, 1 - fractions])
        return target.bar(range(len(labels)), fractions, yerr=error_bars, **style)[0]

    def draw_chains(array: xr.DataArray, target: Axes, **style: Any) -> Any:
        positions = np.arange(len(labels)) + np.linspace(0.12, 0.32, len(array))[:, None]
        return target.plot(positions.ravel(), array.values.ravel(), **style)[0]

    def draw_history(array: xr.DataArray, target: Axes, **style: Any) -> Any:
        target.yaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
        image = target.imshow(array, vmin=-0.5, vmax=len(labels) - 0.5, aspect="auto", **style)
        target.hlines(np.arange(len(array) - 1) + 0.5, *target.get_xlim(), color="white")
        return image

    color, cmap = get_text_color(), ListedColormap(colors)
    canvas.draw_visual("bars", draw_bars, weight, color=colors, ecolor=color)
    canvas.draw_visual("chains", draw_chains, weight, color=color, marker=".", linestyle="none")
    canvas.draw_visual("history", draw_history, history, cmap=cmap, interpolation="nearest")
    for panel, texts in [
        (weight, ("mode", "fraction of draws", "weights")),
        (history, ("draw", "chain", f"{switch_count:,} switches")),
    ]:
        for name, text in zip(("xlabel", "ylabel", "title"), texts, strict=True):
            canvas.set_text(name, text, panel)
    return canvas.add_legend()
