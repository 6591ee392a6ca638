"""Visuals for values along one coordinate, on the horizontal or the vertical axis."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import xarray as xr
from arviz_base import rcParams
from matplotlib.axes import Axes

from pymc_inverse.plots.canvas import Canvas, escape_mathtext

_SUMMARY_DIMS = ("sample", "quantile")
# Vector files of more points than this are slow to open.
_RASTER_SIZE = 5000


def get_coordinate(array: xr.DataArray) -> xr.DataArray:
    """Return the coordinate that a panel's values lie along."""
    [dim] = [dim for dim in array.dims if dim not in _SUMMARY_DIMS]
    return array[dim]


def _sort_by_coordinate(array: xr.DataArray) -> tuple[np.ndarray, np.ndarray]:
    """Return the positions in ascending order, and the values with that axis last."""
    axis = get_coordinate(array)
    positions, values = axis.values, array.transpose(..., axis.name).values
    if positions.dtype.kind not in "fiuMm":
        return np.array([escape_mathtext(label) for label in positions]), values
    order = np.argsort(positions, kind="stable")
    return positions[order], values[..., order]


def draw_line(array: xr.DataArray, target: Axes, vertical: bool = False, **style: Any) -> Any:
    """Draw one curve, or one for each sample, as a single artist."""
    positions, values = _sort_by_coordinate(array)
    if values.ndim > 1:  # a NaN breaks the line between samples
        positions = np.tile(np.append(positions, positions[-1]), len(values))
        values = np.column_stack([values, np.full(len(values), np.nan)]).ravel()
    pair = (values, positions) if vertical else (positions, values)
    style.setdefault("rasterized", len(values) > _RASTER_SIZE)
    return target.plot(*pair, **style)[0]


def draw_band(array: xr.DataArray, target: Axes, vertical: bool = False, **style: Any) -> Any:
    """Fill between the two quantiles."""
    positions, (low, high) = _sort_by_coordinate(array)
    fill = target.fill_betweenx if vertical else target.fill_between
    style = {"linewidth": 0, "rasterized": len(low) > _RASTER_SIZE} | style
    return fill(positions, low, high, **style)


def compute_quantiles(samples: xr.Dataset, levels: Sequence[float]) -> xr.Dataset:
    """Return quantiles over ``sample``, with the variables' attrs."""
    return samples.astype(float).quantile(levels, "sample", skipna=False, keep_attrs=True)


def check_drawable(data: xr.Dataset, log: bool = False) -> None:
    """Raise ValueError if no value in `data` is finite, or positive if `log`."""
    if not any((np.isfinite(x) & ((x > 0) | (not log))).any() for x in data.values()):
        names = ", ".join(map(repr, data))
        expected = "positive, as log=True needs" if log else "finite"
        raise ValueError(f"No value of {names} is {expected}, so there is nothing to draw.")


def get_interval_probabilities(ci_prob: float | Sequence[float] | None) -> list[float]:
    """Return the intervals' probabilities, widest first."""
    probabilities = (0.5, rcParams["stats.ci_prob"]) if ci_prob is None else np.atleast_1d(ci_prob)
    if not 1 <= len(probabilities) <= 2 or not all(0 < p < 1 for p in probabilities):
        raise ValueError(f"ci_prob must be one or two numbers between 0 and 1, not {ci_prob!r}.")
    return sorted(map(float, probabilities), reverse=True)


def format_percent(probability: float) -> str:
    """Format a probability as a percentage."""
    return f"{100 * probability:.4g}%"


def label_axes(canvas: Canvas, data: xr.Dataset, vertical: bool = False, log: bool = False) -> None:
    """Set the axis labels and the title, and set the values' scale."""
    coordinate_label, value_label = ("ylabel", "xlabel") if vertical else ("xlabel", "ylabel")
    canvas.set_text(coordinate_label, lambda x: canvas.format_label(get_coordinate(x)), data)
    canvas.set_text(value_label, canvas.format_label, data)
    canvas.set_text("title", canvas.format_facet, data)
    if log:
        canvas.map_panels(lambda _, axes: axes.set(**{f"{value_label[0]}scale": "log"}), data)


def find_facet_dims(data: xr.Dataset, dim: Hashable | None) -> list[Hashable]:
    """Return the dims that get a panel for each label: all but the one that is drawn along."""
    facets: dict[Hashable, None] = {}
    for name, array in data.items():
        dims = [d for d in array.dims if d not in _SUMMARY_DIMS]
        if not dims or (len(dims) > 1 and dim not in dims):
            raise ValueError(
                f"{name!r} has the dims {dims}, but this plot draws along one. Name it with dim= "
                "for a panel at each label of the others, select with coords=, or see plot_map."
            )
        facets |= dict.fromkeys(d for d in dims if len(dims) > 1 and d != dim)
    return list(facets)
