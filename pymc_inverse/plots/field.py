"""A field along one coordinate."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import xarray as xr
from arviz_base.labels import BaseLabeller
from arviz_plots import PlotCollection

from pymc_inverse.diagnostics.inputs import get_spaced_indices
from pymc_inverse.plots import curves
from pymc_inverse.plots.canvas import Canvas, Visuals, get_text_color
from pymc_inverse.plots.curves import draw_band, draw_line
from pymc_inverse.plots.selection import Coords, Names, read_truth, require_item, select_variables
from pymc_inverse.runtime.validation import check_count

_VISUALS = ("band", "inner_band", "median", "draws", "truth", "prior_band", "prior_median")


def plot_field(
    dt: xr.DataTree | xr.Dataset | xr.DataArray,
    var_names: Names = None,
    *,
    filter_vars: str | None = None,
    group: str = "posterior",
    coords: Coords = None,
    sample_dims: Names = None,
    dim: str | None = None,
    truth: Any = None,
    prior: xr.DataTree | xr.Dataset | None = None,
    ci_prob: float | Sequence[float] | None = None,
    num_samples: int = 5,
    vertical: bool = False,
    log: bool = False,
    plot_collection: PlotCollection | None = None,
    labeller: BaseLabeller | None = None,
    visuals: Visuals = None,
    **pc_kwargs: Any,
) -> PlotCollection:
    """Plot a 1-D field's median, its pointwise intervals and a few draws.

    Parameters
    ----------
    dt : DataTree, Dataset or DataArray
        The draws. Axes are labeled from the ``long_name`` and ``units`` in their attrs.
    var_names, filter_vars, group, coords, sample_dims
        As in ArviZ. By default, every variable with one non-sample dim is drawn.
    dim : str, optional
        The dim or coordinate to draw along. Any other dims get a panel for each label.
    truth : array, DataArray, str or dict, optional
        True values, or their name in ``constant_data``; for several variables, a dict by name. A
        DataArray may be on a different grid.
    prior : DataTree or Dataset, optional
        Draws from the prior, whose interval is drawn behind.
    ci_prob : float or pair of floats, optional
        The equal-tailed intervals; by default 0.5 and ArviZ's ``stats.ci_prob``.
    num_samples : int
        The number of single draws to show.
    vertical : bool
        Put the coordinate on the vertical axis, as for an atmospheric profile.
    log : bool
        Put the values on a log scale.
    plot_collection, labeller, **pc_kwargs
        As in ArviZ.
    visuals : dict, optional
        Matplotlib keywords, or False, for ``band``, ``inner_band``, ``median``, ``draws``,
        ``truth``, ``prior_band``, ``prior_median``, ``title``, ``xlabel``, ``ylabel``, ``legend``.

    Examples
    --------
    >>> import pymc_inverse as pmi
    >>> fit = pmi.laplace(model=pmi.problems.deconvolution(size=32), random_seed=0)
    >>> plots = pmi.plots.plot_field(fit, truth="truth")
    >>> plots.get_viz("plot", "u").get_xlabel()
    'x'
    """

    def accepts_dims(dims: list[Hashable]) -> bool:
        return len(dims) == 1 if dim is None else dim in dims

    check_count("num_samples", num_samples, minimum=0)
    selection = coords, accepts_dims, sample_dims, dim
    samples = select_variables(dt, group, var_names, filter_vars, *selection)
    if "sample" not in samples.dims:
        raise ValueError(f"{list(samples)} have no draws; name the dims of those in sample_dims.")
    outer, *inner = curves.get_interval_probabilities(ci_prob)
    facets, truths = curves.find_facet_dims(samples, dim), read_truth(truth, dt, samples, coords)
    if prior is not None:
        prior = select_variables(prior, "prior", list(samples), None, *selection)
    levels = [0.5, *(0.5 + side * p / 2 for p in (outer, *inner) for side in (-1, 1))]
    summary = curves.compute_quantiles(samples, levels)
    curves.check_drawable(summary, log)
    median = summary.isel(quantile=0, drop=True)
    layout: dict[str, Any] = {"labeller": labeller, "facets": facets}
    layout |= {"size": (3.6, 4.8), "col_wrap": 4} if vertical else {}
    canvas = Canvas(median, _VISUALS, visuals, plot_collection, pc_kwargs, **layout)

    def draw_curve(name: str, visual: Callable[..., Any], data: xr.Dataset, **style: Any) -> None:
        canvas.draw_visual(name, visual, data, None, vertical=vertical, **{"color": "C0"} | style)

    if prior is not None:
        bounds = curves.compute_quantiles(prior, levels[:3])
        band, center = bounds.isel(quantile=[1, 2]), bounds.isel(quantile=0, drop=True)
        label = f"prior {curves.format_percent(outer)}"
        draw_curve("prior_band", draw_band, band, color="C7", alpha=0.2, label=label)
        draw_curve("prior_median", draw_line, center, color="C7", linewidth=1)
    for name, p, indices in zip(_VISUALS, (outer, *inner), ([1, 2], [3, 4]), strict=False):
        alpha, label = 0.22 if name == "band" else 0.35, f"{curves.format_percent(p)} interval"
        draw_curve(name, draw_band, summary.isel(quantile=indices), alpha=alpha, label=label)
    if num_samples > 0:
        thinned = samples.isel(sample=get_spaced_indices(samples.sizes["sample"], num_samples))
        draw_curve("draws", draw_line, thinned, linewidth=0.5, alpha=0.6, label="draws")
    draw_curve("median", draw_line, median, linewidth=1.8, label="median")
    for name, values in truths.items():
        style = {"color": get_text_color(), "linestyle": "--", "linewidth": 1.2}
        draw_curve("truth", draw_line, values.to_dataset(name=name), label="truth", **style)
    curves.label_axes(canvas, median, vertical, log)
    return canvas.add_legend()


def plot_prior_posterior(dt: xr.DataTree, var_names: Names = None, **kwargs: Any) -> PlotCollection:
    """Plot a 1-D field's posterior over its prior, to show where the data are informative.

    `dt` needs the group ``prior``, and the keywords are those of `plot_field`. For scalars see
    `arviz.plot_prior_posterior`, and for a 2-D field ``plot_map(dt, group="prior")``.

    Examples
    --------
    >>> import pymc as pm, pymc_inverse as pmi
    >>> with pmi.problems.deconvolution(size=32):
    ...     fit = pmi.laplace(random_seed=0)
    ...     fit["prior"] = pm.sample_prior_predictive(random_seed=0)["prior"]
    >>> plots = pmi.plots.plot_prior_posterior(fit)
    """
    require_item(dt, "prior", "Add it with idata['prior'] = pm.sample_prior_predictive()['prior'].")
    kwargs.setdefault("num_samples", 0)
    return plot_field(dt, var_names, prior=dt, **kwargs)
