"""The data against the model's predictions."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import xarray as xr
from arviz_base.labels import BaseLabeller
from arviz_plots import PlotCollection
from matplotlib.axes import Axes
from pymc import Model

from pymc_inverse.diagnostics.fit import residuals
from pymc_inverse.diagnostics.inputs import get_posterior, thin_draws
from pymc_inverse.plots import curves
from pymc_inverse.plots.canvas import Canvas, Visuals, get_text_color
from pymc_inverse.plots.curves import draw_band, draw_line, get_coordinate
from pymc_inverse.plots.selection import Coords, Names, select_variables
from pymc_inverse.runtime.validation import check_count

_VISUALS = ("band", "median", "observed", "residual", "noise_band")


def plot_fit(
    dt: xr.DataTree,
    var_names: Names = None,
    *,
    filter_vars: str | None = None,
    coords: Coords = None,
    dim: str | None = None,
    predicted: Any = None,
    noise: Any = None,
    ci_prob: float | None = None,
    draws: int = 200,
    log: bool = False,
    model: Model | None = None,
    plot_collection: PlotCollection | None = None,
    labeller: BaseLabeller | None = None,
    visuals: Visuals = None,
    **pc_kwargs: Any,
) -> PlotCollection:
    """Plot the data over the noise-free predictions, and below them the mean residuals.

    Parameters
    ----------
    dt : DataTree
        A result with ``posterior`` and ``observed_data``.
    var_names, filter_vars, coords
        As in ArviZ; they choose among the observed variables.
    dim : str, optional
        The dim or coordinate to draw along. Any other dims get a column for each label. Without it,
        data of several dims are flattened.
    predicted : str, DataArray or dict, optional
        The predictions' name in ``posterior``, or their draws; for several observed variables, a
        dict by name. With it no model is needed. Otherwise the model is solved at `draws` draws.
    noise : float, array or dict, optional
        With `predicted`, the noise sd that the residuals are divided by.
    ci_prob : float, optional
        The probability of the predictions' interval; by default ArviZ's ``stats.ci_prob``.
    draws : int
        The maximum number of draws to use.
    log : bool
        Put the data on a log scale.
    model : Model, optional
        By default, the model in context.
    plot_collection, labeller, **pc_kwargs
        As in ArviZ. The rows are ``panel="fit"`` and ``panel="residual"``.
    visuals : dict, optional
        Matplotlib keywords, or False, for ``band``, ``median``, ``observed``, ``residual``,
        ``noise_band`` (two sds), ``title``, ``xlabel``, ``ylabel`` and ``legend``.

    Examples
    --------
    >>> import pymc_inverse as pmi
    >>> with pmi.problems.deconvolution(size=32):
    ...     plots = pmi.plots.plot_fit(pmi.laplace(random_seed=0))
    >>> plots.get_viz("plot", "data", panel="residual").get_ylabel()
    'residual / noise'
    """
    check_count("draws", draws)
    probability = curves.get_interval_probabilities(ci_prob)[0]
    observed = select_variables(dt, "observed_data", var_names, filter_vars, None, lambda _: True)
    curves.check_drawable(observed, log)
    if predicted is None:
        if noise is not None:
            raise ValueError("noise requires predicted; otherwise it is read from the model.")
        result = residuals(dt, draws=draws, model=model)
        names = [name for name in observed if name in result["predicted"]]
        if not names:
            raise ValueError(f"The model's residuals are not defined for {list(observed)}.")
        observed = observed[names]
        samples = _align_draws(observed, result["predicted"].dataset)
        errors = _align_draws(observed, result["residual"].dataset)
    else:
        observed, samples, errors = _read_predictions(dt, observed, predicted, noise, draws)
    parts = [observed, samples, errors.mean(["chain", "draw"], keep_attrs=True)]
    selection = None, coords, bool, ("chain", "draw"), dim
    parts = [select_variables(x, "", list(x), *selection) for x in parts]
    observed, samples, errors = (_flatten_dims(x, dim) for x in parts)
    summary = curves.compute_quantiles(samples, [0.5, 0.5 - probability / 2, 0.5 + probability / 2])
    canvas = Canvas(
        observed.expand_dims(panel=["fit", "residual"]),
        _VISUALS,
        visuals,
        plot_collection,
        {"rows": ["panel"]} | pc_kwargs,
        labeller=labeller,
        facets=curves.find_facet_dims(observed, dim),
        size=(6.5 if len(observed) == 1 and dim is None else 5, 2.2),
        height_ratios=[2.2, 1],
        sharex="col",
    )
    top, bottom = {"panel": "fit"}, {"panel": "residual"}
    marker_size = np.clip(40 / np.sqrt(max(x.size for x in observed.values())), 1, 4.5)
    marker_style: dict[str, Any] = {"color": get_text_color(), "linestyle": "none", "marker": "o"}
    marker_style |= {"markeredgewidth": 0, "markersize": float(marker_size)}
    band, median = summary.isel(quantile=[1, 2]), summary.isel(quantile=0, drop=True)
    label = f"{curves.format_percent(probability)} interval"
    canvas.draw_visual("band", draw_band, band, top, color="C0", alpha=0.3, label=label)
    canvas.draw_visual("observed", draw_line, observed, top, label="data", **marker_style)
    style = {"color": "C0", "linewidth": 1.2, "label": "prediction"}
    canvas.draw_visual("median", draw_line, median, top, **style)
    canvas.draw_visual("residual", draw_line, errors, bottom, **marker_style)
    is_scaled = predicted is None or noise is not None
    if is_scaled:
        style = {"color": "C7", "alpha": 0.2, "linewidth": 0}
        canvas.draw_visual("noise_band", _draw_noise_band, errors, bottom, **style)
    canvas.map_panels(lambda _, axes: axes.axhline(0, color="C7", linewidth=0.8), errors, **bottom)
    canvas.map_panels(lambda _, axes: axes.set_yscale("log") if log else None, observed, **top)
    canvas.set_text("title", canvas.format_facet, observed, **top)
    canvas.set_text("ylabel", canvas.format_label, observed, **top)
    canvas.set_text("xlabel", lambda x: canvas.format_label(get_coordinate(x)), observed, **bottom)
    label = "residual / noise" if is_scaled else "residual"
    canvas.map_panels(lambda _, axes: axes.set_ylabel(label), errors, **bottom)
    return canvas.add_legend()


def _draw_noise_band(_: xr.DataArray, target: Axes, **style: Any) -> Any:
    return target.axhspan(-2, 2, **style)


def _read_predictions(
    dt: xr.DataTree, observed: xr.Dataset, predicted: Any, noise: Any, draws: int
) -> tuple[xr.Dataset, xr.Dataset, xr.Dataset]:
    """Return the data that have predictions, those predictions, and the residuals."""
    if not isinstance(predicted, Mapping):
        if len(observed) > 1:
            raise ValueError(f"With the data {list(observed)}, give predicted as a dict by name.")
        predicted = dict.fromkeys(observed, predicted)
    arrays: dict[str, Any] = {}
    for name, value in predicted.items():
        if name not in observed or (isinstance(value, str) and value not in get_posterior(dt)):
            raise ValueError(
                "predicted must pair a name in observed_data with one in the posterior, but pairs "
                f"{name!r} with {value!r}."
            )
        array: Any = get_posterior(dt)[value] if isinstance(value, str) else value
        if not {"chain", "draw"} <= set(getattr(array, "dims", ())):
            raise ValueError(
                f"The predictions of {name!r} must be a DataArray with the dims chain and draw. "
                "For a single one, use .expand_dims(['chain', 'draw'])."
            )
        arrays[name] = thin_draws(array, draws)
    observed = observed[list(arrays)]
    samples = _align_draws(observed, arrays)
    errors = {name: -(samples[name] - x) / _get_noise_sd(x, noise) for name, x in observed.items()}
    return observed, samples, _align_draws(observed, errors)


def _get_noise_sd(data: xr.DataArray, noise: Any) -> Any:
    if noise is None:
        return 1
    sd = noise.get(data.name, 0) if isinstance(noise, Mapping) else noise
    try:
        sd = xr.zeros_like(data, float) + (sd if isinstance(sd, xr.DataArray) else np.asarray(sd))
    except ValueError:
        sd = None
    if sd is None or sd.shape != data.shape or ((sd <= 0) & data.notnull()).any():
        raise ValueError(f"noise must give {data.name!r} positive sds that fit shape {data.shape}.")
    return sd


def _align_draws(observed: xr.Dataset, draws: Mapping[Any, xr.DataArray]) -> xr.Dataset:
    """Return `draws` with the data's dims, coords and attrs."""
    arrays = {}
    for name, data in observed.items():
        array = draws[name].transpose("chain", "draw", ...)
        if set(array.dims[2:]) == set(data.dims):
            array = array.transpose(..., *data.dims).reindex_like(data)
        if array.shape[2:] != data.shape and array[0, 0].size * data.size != 1:
            raise ValueError(
                f"{name!r} has shape {data.shape}, but its predictions {array.shape[2:]}."
            )
        values = array.values.reshape(*array.shape[:2], *data.shape)
        dims = "chain", "draw", *data.dims
        arrays[name] = xr.DataArray(values, data.coords, dims, attrs=data.attrs)
    return xr.Dataset(arrays)


def _flatten_dims(data: xr.Dataset, dim: Hashable | None) -> xr.Dataset:
    """Flatten the variables that have no single dim to plot along."""
    arrays = {}
    for name, array in data.items():
        dims = [d for d in array.dims if d != "sample"]
        if len(dims) != 1 and dim not in dims:
            sample_dims = [d for d in array.dims if d == "sample"]
            shape = -1, *(array.sizes[d] for d in sample_dims)
            values = array.transpose(*dims, *sample_dims).values.reshape(shape)
            array = xr.DataArray(values, dims=(f"index in {name}", *sample_dims), attrs=array.attrs)
        arrays[name] = array
    return xr.Dataset(arrays)
