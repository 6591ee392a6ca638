"""Maps of a retrieved wind field."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr
from arviz_plots import PlotCollection
from matplotlib.axes import Axes
from matplotlib.collections import EllipseCollection
from scipy.spatial import KDTree

from pymc_inverse.plots.canvas import Canvas, Visuals
from pymc_inverse.runtime.validation import check_positive
from pymc_inverse.wind.flags import FLAG_VARIABLE, ScreeningFlag
from pymc_inverse.wind.swath import EARTH_RADIUS, compute_frames

# Each panel's title, colour bar label and colour map.
_PANELS = {
    "mean": ("Mean wind", "speed of the mean vector (m/s)", "viridis"),
    "uncertainty": ("Uncertainty", "sd of the vector (m/s)", "magma_r"),
    "rivals": ("Ambiguities", "probability", "cividis_r"),
}
# A scene with a cell further than this from its centre, in degrees, is drawn on a world map.
_MAX_REGIONAL_RADIUS = 45.0
_NARROW_WIDTH, _FULL_WIDTH = 4.8, 12.0  # of a panel, in inches
# Each flag's legend label and colour. A cell with several flags is drawn with the first.
_FLAG_STYLES = {
    ScreeningFlag.LAND: ("land", "#d9c7a0"),
    ScreeningFlag.ICE: ("ice", "#9fd8f0"),
    ScreeningFlag.RAIN: ("rain", "#3fc43f"),
    ScreeningFlag.PRODUCT_ICE: ("product ice", "#5b9bd5"),
    ScreeningFlag.PRODUCT_KNMI_QC: ("KNMI QC", "#f08fd0"),
    ScreeningFlag.PRODUCT_VARIATIONAL_QC: ("variational QC", "#b9a0e8"),
    ScreeningFlag.PRODUCT_MONITORING: ("monitoring", "#8f8f3c"),
    ScreeningFlag.UNUSABLE_SIGMA0: ("unusable sigma0", "#707070"),
    ScreeningFlag.UNACCEPTABLE_KP: ("unacceptable Kp", "#a0a0a0"),
    ScreeningFlag.NO_DATA: ("no data", "#e0e0e0"),
}


def plot_winds(
    result: xr.DataTree,
    *,
    panels: Sequence[str] = ("mean", "uncertainty", "rivals"),
    coords: dict[str, Any] | None = None,
    least_probability: float = 0.05,
    plot_collection: PlotCollection | None = None,
    visuals: Visuals = None,
    **pc_kwargs: Any,
) -> PlotCollection:
    """Map the mean wind, its uncertainty, the ambiguities and the screened cells.

    The projection is centred on the scene with north up there, so it is continuous at the date
    line and the poles. A scene that reaches over 45° from its centre, such as an orbit, is drawn
    against longitude and latitude. Arrows point where the wind blows, and a large scene shows a
    subsample of them. Where two opposite winds are probable, the mean is short and the sd large.
    Screened cells are coloured by the reason.

    Parameters
    ----------
    result : DataTree
        From `retrieve`.
    panels : sequence of {"mean", "uncertainty", "rivals"}
    coords : dict, optional
        A selection, such as ``{"row": slice(100, 160)}``.
    least_probability : float, default 0.05
        The minimum probability of an ambiguity that is drawn in the "rivals" panel.
    plot_collection, visuals, **pc_kwargs
        As in ArviZ. The visuals are named like the panels, and "screened".

    Examples
    --------
    >>> from pymc_inverse import wind
    >>> result = wind.retrieve(wind.simulate(rows=5), cores=1, quiet=True, progressbar=False)
    >>> figure = wind.plot_winds(result).get_viz("figure")
    """
    panels = [panels] if isinstance(panels, str) else list(panels)
    if not panels or not set(panels) <= set(_PANELS):
        raise ValueError(f"panels must list some of {list(_PANELS)}, not {panels!r}.")
    check_positive("least_probability", least_probability or None, maximum=1)
    if "retrieval" not in result:
        raise ValueError(
            "`result` has no 'retrieval' group. "
            "Pass what wind.retrieve returned, or open its file with xr.open_datatree."
        )
    selection = {k: [v] if np.isscalar(v) else v for k, v in (coords or {}).items()}
    scene = _Scene(result["retrieval"].to_dataset().sel(selection))
    data = xr.Dataset({"wind": ("panel", np.zeros(len(panels)))}, {"panel": panels})
    size = scene.projection.compute_panel_size(np.hstack([scene.xy, scene.screened_xy]))
    column_count, location = (1, "right") if size[0] == _FULL_WIDTH else (3, "bottom")
    canvas = Canvas(
        data, (*_PANELS, "screened"), visuals, plot_collection, pc_kwargs,
        facets=["panel"], size=size, col_wrap=column_count, sharex=True, sharey=True,
    )  # fmt: skip

    def draw_panel(array: xr.DataArray, target: Axes, panel: str, **style: Any) -> Any:
        if panel == "uncertainty":
            artist = scene.draw_sd(target, **style)
        else:
            min_probability = least_probability if panel == "rivals" else None
            artist = scene.draw_arrows(target, min_probability, **style)
        target.set_aspect("equal")
        target.tick_params(labelbottom=True, labelleft=True)
        label = _PANELS[panel][1]
        target.figure.colorbar(artist, ax=target, label=label, location=location, pad=0.02)
        return artist

    for panel in panels:
        title, _, cmap = _PANELS[panel]
        canvas.draw_visual(panel, draw_panel, data, {"panel": panel}, panel=panel, cmap=cmap)
        canvas.set_text("title", title, data, panel=panel)
    if scene.screened_flags.size:
        canvas.draw_visual("screened", scene.draw_screened, data)
    canvas.set_text("xlabel", scene.projection.xlabel, data)
    canvas.set_text("ylabel", scene.projection.ylabel, data)
    return canvas.add_legend()


class _AzimuthalProjection:
    """The azimuthal equidistant projection about a unit vector, in km."""

    max_arrows_per_axis, arrow_scale, margin, ylabel = 60, 1.0, 0.06, "km north"

    def __init__(self, centre: np.ndarray) -> None:
        lon, lat = _PlateCarreeProjection.project_points(centre)
        self.frame = compute_frames(lat, lon)
        origin = f"{abs(lat):.1f}°{'NS'[int(lat < 0)]} {abs(lon):.1f}°{'EW'[int(lon < 0)]}"
        self.xlabel = f"km east of {origin}"

    def project_points(self, points: np.ndarray) -> np.ndarray:
        east, north, up = self.frame @ points.T
        sine = np.maximum(np.hypot(east, north), 1e-12)
        return EARTH_RADIUS * np.arctan2(sine, up) / sine * np.stack([east, north])

    def project_directions(self, frames: np.ndarray, vectors: np.ndarray) -> np.ndarray:
        displaced = frames[:, 2] + 1e-6 * np.einsum("an,nak->nk", vectors, frames[:, :2])
        return self.project_points(displaced) - self.project_points(frames[:, 2])

    def compute_aspect_ratios(self, xy: np.ndarray) -> np.ndarray:
        return np.ones(xy.shape[1])

    def compute_panel_size(self, xy: np.ndarray) -> tuple[float, float]:
        x_extent, y_extent = np.ptp(xy, axis=1) + 50
        width, margin = (_FULL_WIDTH, 0.3) if x_extent > 1.5 * y_extent else (_NARROW_WIDTH, 0.7)
        return width, (width - 0.4) * np.clip(y_extent / x_extent, 0.3, 2) + margin


class _PlateCarreeProjection:
    """Longitude and latitude in degrees. Arrows show the compass direction, without distortion."""

    max_arrows_per_axis, arrow_scale, margin = 90, 1.8, 0.0
    xlabel, ylabel = "longitude (degrees east)", "latitude (degrees north)"

    @staticmethod
    def project_points(points: np.ndarray) -> np.ndarray:
        x, y, z = points.T
        return np.degrees([np.arctan2(y, x), np.arctan2(z, np.hypot(x, y))])

    def project_directions(self, frames: np.ndarray, vectors: np.ndarray) -> np.ndarray:
        return vectors

    def compute_aspect_ratios(self, xy: np.ndarray) -> np.ndarray:
        return 1 / np.maximum(np.cos(np.radians(xy[1])), 0.1)

    def compute_panel_size(self, xy: np.ndarray) -> tuple[float, float]:
        return _FULL_WIDTH, 5.6


class _Scene:
    """The cells of a retrieval, in the projection that suits their extent."""

    def __init__(self, retrieval: xr.Dataset) -> None:
        row, cell = np.nonzero(np.isfinite(retrieval["u_mean"].values))
        if not len(row):
            raise ValueError("`coords` selects no sea cell.")
        self.values = {k: x.values[row, cell] for k, x in retrieval.variables.items() if x.ndim > 1}
        self.frames = compute_frames(self.values["lat"], self.values["lon"])
        points = self.frames[:, 2]
        regional = _AzimuthalProjection(points.mean(axis=0))
        is_regional = (points @ regional.frame[2]).min() >= np.cos(np.radians(_MAX_REGIONAL_RADIUS))
        self.projection = regional if is_regional else _PlateCarreeProjection()
        self.xy = self.projection.project_points(points)
        stride = 1 + np.ptp([row, cell], axis=1).max() // self.projection.max_arrows_per_axis
        self.has_arrow = ((row - row[0]) % stride == 0) & ((cell - cell[0]) % stride == 0)
        distances = KDTree(self.xy.T).query(self.xy.T, [2])[0]
        spacing = np.median(distances) if len(row) > 1 else 25.0
        # In a large scene the discs overlap, because gaps of under a pixel would alias.
        self.disc_height = min(stride, 1.5) * 1.05 * spacing
        self.arrow_length = self.projection.arrow_scale * stride * spacing
        # A stored result of format 1 may have no flags.
        flags = retrieval.get(FLAG_VARIABLE, xr.zeros_like(retrieval["u_mean"], int)).values
        lat, lon = retrieval["lat"].values, retrieval["lon"].values
        is_screened = (flags != 0) & (np.abs(lat) <= 90) & np.isfinite(lon)
        screened_points = compute_frames(lat[is_screened], lon[is_screened])[:, 2]
        self.screened_flags = flags[is_screened]
        self.screened_xy = self.projection.project_points(screened_points)

    def _draw_discs(self, target: Axes, xy: np.ndarray, **style: Any) -> Any:
        sizes = self.disc_height * self.projection.compute_aspect_ratios(xy), self.disc_height
        discs = EllipseCollection(
            *sizes, 0, units="xy", offsets=xy.T, offset_transform=target.transData, **style
        )
        return target.add_collection(discs)

    def draw_sd(self, target: Axes, **style: Any) -> Any:
        """Colour each sea cell by its sd."""
        sd = np.hypot(self.values["u_sd"], self.values["v_sd"])
        return self._draw_discs(target, self.xy, array=sd, **style)

    def draw_screened(self, array: xr.DataArray, target: Axes, **style: Any) -> Any:
        """Colour each screened cell by its flag, and add the legend entries."""
        has_flag = self.screened_flags[:, None] & np.array(list(_FLAG_STYLES)) != 0
        style_index = has_flag.argmax(axis=1)
        labels, colours = np.array(list(_FLAG_STYLES.values())).T
        target.plot([], [], " ", label="Screened:")
        for index in np.unique(style_index):
            target.plot([], [], "o", color=colours[index], label=labels[index])
        style = {"facecolors": colours[style_index], "zorder": 0.5} | style
        return self._draw_discs(target, self.screened_xy, **style)

    def draw_arrows(self, target: Axes, min_probability: float | None, **style: Any) -> Any:
        """Draw the ambiguities of at least `min_probability`, or the mean wind if it is None."""
        if min_probability is None:
            site = np.flatnonzero(self.has_arrow)
            u, v = self.values["u_mean"][site], self.values["v_mean"][site]
            colours = np.hypot(u, v)
            lengths = colours / max(np.quantile(colours, 0.9), 1e-9)
        else:
            is_probable = self.values["probability"] >= min_probability
            site, k = np.nonzero(is_probable & self.has_arrow[:, None])
            u, v = self.values["u_ambiguity"][site, k], self.values["v_ambiguity"][site, k]
            colours, lengths = self.values["probability"][site, k], np.full(len(site), 0.7)
            style = {"clim": (0, 1)} | style
        dx, dy = self.projection.project_directions(self.frames[site], np.stack([u, v]))
        scale = self.arrow_length * lengths / np.maximum(np.hypot(dx, dy), 1e-300)
        style = {"angles": "xy", "units": "xy", "scale": 1, "width": self.arrow_length / 10} | style
        target.margins(self.projection.margin)
        return target.quiver(*self.xy[:, site], scale * dx, scale * dy, colours, **style)
