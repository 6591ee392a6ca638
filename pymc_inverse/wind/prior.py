"""The prior of a wind field: a stream function, a velocity potential and a nugget."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import xarray as xr
from scipy.optimize import minimize
from scipy.special import expit, logit

from pymc_inverse.priors import Vecchia, nearest_parents
from pymc_inverse.runtime.blas import limit_blas_threads
from pymc_inverse.runtime.validation import check_count, check_positive
from pymc_inverse.wind.swath import (
    EARTH_RADIUS,
    GRID,
    SiteLayout,
    read_background,
    read_layout,
    read_winds,
)

# A cell's parents come from about this many preceding rows, which bounds the bandwidth.
_PARENT_ROW_COUNT = 6
_MAX_FITTED_CELLS = 4000
_MAX_NEIGHBORS = 60
_UNCORRELATED_DISTANCE = 1e9  # km


@dataclass(frozen=True)
class Prior:
    """The distribution of the wind's departure from a forecast, or from a constant mean.

    The stream function and the velocity potential have covariances proportional to
    ``(1 + q + q²/3) exp(-q)``, where q is distance over `length`. Each cell is conditioned on its
    nearest earlier ones (Vecchia 1988), so that memory is O(n) and the precision is banded.

    Parameters
    ----------
    sd : float
        The scale of each component of the smooth wind, in m/s.
    length : float
        In km.
    divergent : float
        The velocity potential's fraction of the variance.
    nugget : float
        The scale of the part that is independent from cell to cell, in m/s.
    mean : (float, float), default (0, 0)
        The eastward and northward wind, where the swath has no forecast.
    neighbours : int, default 12
        How many earlier cells each is conditioned on, at most 60.
    tilt : float, default 0
        The density is multiplied by ``(1 + speed²) ** -tilt`` in each cell, with speed in m/s. The
        faster of two ambiguities covers more of the (u, v) plane, so a rough Gaussian prior favours
        it in every cell, which adds up over a scene. A tilt of 1 cancels that. `simulate` and `fit`
        use only the Gaussian part.

    References
    ----------
    Daley (1991). Atmospheric Data Analysis, chapter 5. Cambridge University Press.

    Vecchia (1988). Estimation and model identification for continuous spatial processes.
    Journal of the Royal Statistical Society B 50, 297-312.

    Examples
    --------
    >>> from pymc_inverse import wind
    >>> prior = wind.Prior(sd=8.5, length=215, divergent=0.2, nugget=0.7)
    """

    sd: float
    length: float
    divergent: float
    nugget: float
    mean: tuple[float, float] = (0.0, 0.0)
    neighbours: int = 12
    tilt: float = 0.0

    def __post_init__(self) -> None:
        for name in ("sd", "nugget"):
            check_positive(name, getattr(self, name))
        check_positive("length (in km)", self.length, maximum=EARTH_RADIUS)
        check_positive("tilt", self.tilt or None)
        _check_neighbours(self.neighbours)
        if not 0 <= self.divergent <= 1:
            raise ValueError(f"divergent must be a fraction from 0 to 1, not {self.divergent!r}.")
        if np.shape(self.mean) != (2,) or not np.isfinite(self.mean).all():
            raise ValueError(f"mean must be two numbers, east and north, not {self.mean!r}.")

    def on(self, layout: SiteLayout, background: np.ndarray | None) -> Vecchia:
        """Return the distribution of the wind at a swath's cells."""
        frames = layout.frames
        mean = np.tile(self.mean, (len(frames), 1)) if background is None else background
        with limit_blas_threads():
            return Vecchia.build(
                mean,
                _select_parents(layout, self.neighbours),
                lambda sites: self._compute_covariance(*_compute_separations(frames[sites])),
            )

    @classmethod
    def fit(cls, fields: xr.Dataset | Iterable[xr.Dataset], *, neighbours: int = 12) -> Prior:
        """Fit the scales to known winds by maximum likelihood.

        Parameters
        ----------
        fields : Dataset or iterable of Dataset
            A scene, or a season's. Each has `u`, `v`, `lat` and `lon` on (row, cell); any other
            dimension of `u` and `v`, such as time or draw, counts as more scenes. With
            `u_background` and `v_background`, the departure from them is fitted. Of more than
            4,000 cells, an even selection is used, each with all its neighbours.
        neighbours : int, default 12
        """
        _check_neighbours(neighbours)
        scenes = [_read_scene(scene) for scene in _iterate_scenes(fields)]
        if len({background is None for _, _, background in scenes}) != 1:
            raise ValueError(
                "`fields` needs one scene or more, all with a forecast or all without."
            )
        winds = np.concatenate([wind for _, wind, _ in scenes])
        if len(winds) < 30:
            raise ValueError(f"`fields` has {len(winds)} cells, and a fit needs at least 30.")
        mean = winds.mean(axis=0) * (scenes[0][2] is None)
        stride, offset, parts = -(-len(winds) // _MAX_FITTED_CELLS), 0, []
        for layout, wind, background in scenes:
            groups = np.column_stack([_select_parents(layout, neighbours), np.arange(len(wind))])
            groups, offset = groups[-offset % stride :: stride], offset + len(wind)
            departure = wind - (mean if background is None else background)
            parts.append((groups < 0, layout.frames[groups], departure[groups]))
        is_padding, frames, departures = (np.concatenate(x) for x in zip(*parts, strict=True))
        geometry, departures = _compute_separations(frames), departures.reshape(len(frames), -1, 1)
        # A padded parent is uncorrelated with the rest of its group, so it has no effect.
        geometry[0][is_padding[:, None] | is_padding[:, :, None]] = _UNCORRELATED_DISTANCE

        def build_prior(point: np.ndarray) -> Prior:
            sd, length, nugget = np.exp(point[:3]).tolist()
            return cls(sd, length, float(expit(point[3])), nugget, tuple(mean.tolist()), neighbours)

        def compute_loss(point: np.ndarray) -> float:
            factor = np.linalg.cholesky(build_prior(point)._compute_covariance(*geometry))
            # The last two rows give the density of a group's last cell, given its parents.
            innovations = np.linalg.solve(factor, departures)[:, -2:, 0]
            return float(np.mean(innovations**2 + 2 * np.log(factor[:, [-2, -1], [-2, -1]])))

        initial_point = [*np.log([max(float(departures.std()), 0.1), 100, 0.5]), logit(0.3)]
        bounds = [*np.log([[0.01, 50.0], [5.0, 2000.0], [0.02, 20.0]]), (-6, 6)]
        with limit_blas_threads():
            optimum = minimize(compute_loss, initial_point, bounds=bounds, options={"ftol": 1e-6})
        return build_prior(optimum.x)

    def _compute_covariance(
        self, distance: np.ndarray, rotation: np.ndarray, along: np.ndarray
    ) -> np.ndarray:
        """Return (n, 2 m, 2 m) covariances from the separations of n groups of m cells."""
        q = distance / self.length
        decay = self.sd**2 * np.exp(-q)
        across = decay * (1 + q - (1 - self.divergent) * q**2)
        excess = decay * (1 - 2 * self.divergent) * q**2
        blocks = across[:, :, None, :, None] * rotation + excess[:, :, None, :, None] * along
        size = 2 * distance.shape[1]
        return blocks.reshape(-1, size, size) + self.nugget**2 * np.eye(size)


def _check_neighbours(count: int) -> None:
    check_count("neighbours", count)
    check_positive("neighbours", count, maximum=_MAX_NEIGHBORS)


def _compute_separations(frames: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Describe every pair in (n, m) cells, on the sphere.

    Returns their (n, m, m) distances and two (n, m, 2, m, 2) maps from the second's east and north
    to the first's: of a full vector, and of its component along the line between them.
    """
    count, size = frames.shape[:2]
    axes, up = frames[:, :, :2].reshape(count, 2 * size, 3), frames[:, :, 2]
    chords = up[:, None] - up[:, :, None]
    distance = np.sqrt(np.einsum("nijk,nijk->nij", chords, chords))
    toward = (axes @ up.mT).reshape(count, size, 2, size) / np.maximum(distance, 1e-7)[:, :, None]
    along = -toward[..., None] * toward.transpose(0, 3, 1, 2)[:, :, None]
    return EARTH_RADIUS * distance, (axes @ axes.mT).reshape(along.shape), along


def _select_parents(layout: SiteLayout, count: int) -> np.ndarray:
    """Choose each cell's parents within its own segment."""
    points, parts = layout.frames[:, 2], []
    for segment in np.unique(layout.segment):
        sites = np.flatnonzero(layout.segment == segment)
        search_window = _PARENT_ROW_COUNT * int(np.bincount(layout.row[sites]).max())
        parents = nearest_parents(points[sites], count, search_window)
        parts.append(np.where(parents < 0, -1, parents + sites[0]))
    return np.concatenate(parts)


def _iterate_scenes(fields: xr.Dataset | Iterable[xr.Dataset]) -> Iterable[xr.Dataset]:
    for field in [fields] if isinstance(fields, xr.Dataset) else fields:
        has_wind = isinstance(field, xr.Dataset) and "u" in field  # otherwise `_read_scene` raises
        extra = [dim for dim in field["u"].dims if dim not in GRID] if has_wind else []
        for index in np.ndindex(*(field.sizes[dim] for dim in extra)):
            yield field.isel(dict(zip(extra, index, strict=True))) if extra else field


def _read_scene(scene: xr.Dataset) -> tuple[SiteLayout, np.ndarray, np.ndarray | None]:
    wind = read_winds(scene, ["u", "v"])
    layout = read_layout(scene, np.isfinite(wind).all(axis=-1))
    return layout, wind[layout.row, layout.cell], read_background(scene, layout)


# The defaults are rougher than a fit to real winds gives. A fitted Gaussian field gives fronts less
# probability than a reversal of the wind on one side. These gave the best probabilities.
ABOUT_FORECAST = Prior(sd=1.9, length=20.0, divergent=0.45, nugget=0.5)
WITHOUT_FORECAST = Prior(sd=8.0, length=120.0, divergent=0.25, nugget=2.2, tilt=1.0)
