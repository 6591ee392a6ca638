"""A `PlotCollection`, with the caller's choice of visuals and labels applied to it."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import matplotlib as mpl
import xarray as xr
from arviz_base.labels import BaseLabeller
from arviz_plots import PlotCollection
from arviz_plots.plot_collection import process_facet_dims
from matplotlib.axes import Axes
from matplotlib.cbook import normalize_kwargs
from matplotlib.lines import Line2D

type Visuals = Mapping[str, Mapping[str, Any] | bool] | None

_COMMON_VISUALS = ("title", "xlabel", "ylabel", "legend")


class Canvas:
    """Panels for a dataset: one for each variable and each label of the `facets` dims."""

    def __init__(
        self,
        data: xr.Dataset,
        names: Sequence[str],
        visuals: Visuals,
        plot_collection: PlotCollection | None,
        pc_kwargs: Mapping[str, Any],
        *,
        labeller: BaseLabeller | None = None,
        facets: Sequence[Hashable] = (),
        size: tuple[float, float] = (6.5, 3.2),
        col_wrap: int = 2,
        **figure: Any,
    ) -> None:
        self.visuals = dict(visuals or {})
        names = [*names, *_COMMON_VISUALS]
        if unknown := [name for name in self.visuals if name not in names]:
            raise ValueError(f"visuals has {unknown}, but this plot has {names}.")
        options = dict(pc_kwargs)
        backend = plot_collection.backend if plot_collection else options.pop("backend", None)
        if backend not in (None, "matplotlib"):
            raise ValueError(f"These plots draw with 'matplotlib' only, not {backend!r}.")
        self.labeller = labeller or BaseLabeller()
        if plot_collection is None:
            options = {"cols": ["__variable__", *facets]} | options
            count = process_facet_dims(data, options["cols"])[0]
            create: Any
            if "rows" in options:
                create, column_count = PlotCollection.grid, count
                row_count = process_facet_dims(data, options["rows"])[0]
            else:
                create = PlotCollection.wrap
                column_count = min(count, options.setdefault("col_wrap", col_wrap))
                row_count = math.ceil(count / column_count)
            figsize = size[0] * column_count, size[1] * row_count
            figure |= {"figsize": figsize, "layout": "constrained"}
            options["figure_kwargs"] = figure | options.get("figure_kwargs", {})
            plot_collection = create(data, backend="matplotlib", **options)
        self.collection = plot_collection

    def draw_visual(
        self,
        name: str,
        visual: Callable[..., Any],
        data: xr.Dataset,
        coords: Mapping[str, Any] | None = None,
        **style: Any,
    ) -> None:
        """Call ``visual(array, target, **style)`` in each panel, unless the visual is disabled."""
        option = self.visuals.get(name, True)
        if option is False or not len(data):
            return
        style = {key: x for key, x in style.items() if key not in self.collection.aes_set}
        style |= {} if option is True else normalize_kwargs(dict(option), Line2D)
        self.collection.map(visual, name, data=data, coords=dict(coords or {}), **style)

    def map_panels(self, function: Callable[..., Any], data: xr.Dataset, **coords: Any) -> None:
        """Call ``function(array, target)`` in each panel, without storing an artist."""
        options: dict[str, Any] = {"coords": coords, "ignore_aes": "all", "store_artist": False}
        self.collection.map(lambda x, target: function(x, target), "panels", data=data, **options)

    def set_text(
        self, name: str, text: str | Callable[[xr.DataArray], str], data: xr.Dataset, **coords: Any
    ) -> None:
        """Set each panel's ``"title"``, ``"xlabel"`` or ``"ylabel"``."""

        def draw_text(array: xr.DataArray, target: Axes, text: Any = text, **style: Any) -> Any:
            string = text if isinstance(text, str) else text(array)
            return getattr(target, f"set_{name}")(string, **style)

        if (option := self.visuals.get(name, True)) is not False:
            style = {"ignore_aes": "all", **({} if option is True else option)}
            self.collection.map(draw_text, name, data=data, coords=coords, **style)

    def format_label(self, array: xr.DataArray, units: bool = True) -> str:
        """Return an array's label, from the ``long_name`` and ``units`` in its attrs."""
        name = self.labeller.var_name_to_str(str(array.name))
        if name == str(array.name):  # a custom labeller's text may be mathtext
            name = escape_mathtext(array.attrs.get("long_name", name))
        unit = array.attrs.get("units") if units else None
        return f"{name} ({escape_mathtext(unit)})" if unit else str(name)

    def format_facet(self, array: xr.DataArray) -> str:
        """Return a panel's title: the scalar coordinates that select it."""
        scalars = [c for c in array.coords.values() if not c.ndim and c.name not in _NON_FACET_DIMS]
        return ", ".join(f"{self.format_label(c, False)} = {_format_scalar(c)}" for c in scalars)

    def add_legend(self) -> PlotCollection:
        """Add one legend for all panels, and return the collection."""
        figure = self.collection.get_viz("figure")
        entries = {
            label: handle
            for axes in figure.axes
            for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
        }
        if len(entries) > 1 and (option := self.visuals.get("legend", True)) is not False:
            for legend in list(figure.legends):
                legend.remove()
            column_count = min(len(entries), max(2, int(figure.get_figwidth() / 1.25)))
            style = {"loc": "outside upper center", "ncols": column_count, "frameon": False}
            style |= {"fontsize": "small"} | ({} if option is True else dict(option))
            figure.legend(entries.values(), entries.keys(), **style)
        return self.collection


_NON_FACET_DIMS = ("panel", "statistic", "quantile", "chain", "draw", "sample")


def escape_mathtext(text: object) -> str:
    """Escape dollar signs, so that Matplotlib does not parse `text` as mathtext."""
    return str(text).replace("$", r"\$")


def get_text_color() -> str:
    """Return the color that contrasts with the style's background."""
    return str(mpl.rcParams["text.color"])


def _format_scalar(coordinate: xr.DataArray) -> str:
    value = coordinate.values[()]
    text = f"{value:.6g}" if coordinate.dtype.kind == "f" else value
    return escape_mathtext(f"{text} {coordinate.attrs.get('units', '')}".strip())
