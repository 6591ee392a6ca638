"""Samples the wind under a swath, and summarises the draws."""

import warnings
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import pymc as pm
import xarray as xr

from pymc_inverse import sample
from pymc_inverse.runtime.processes import select_core_count, select_start_method
from pymc_inverse.runtime.validation import check_allocation, check_count
from pymc_inverse.steps import LabelGibbs, find_ambiguities
from pymc_inverse.wind.cmod import cmod5n
from pymc_inverse.wind.errors import ErrorModel
from pymc_inverse.wind.flags import FLAG_VARIABLE, build_flag_attributes
from pymc_inverse.wind.forecast import Forecast
from pymc_inverse.wind.forward import ForwardLikelihood
from pymc_inverse.wind.inverse import InverseLikelihood
from pymc_inverse.wind.prior import Prior
from pymc_inverse.wind.pymc_model import COMPONENTS, build_model
from pymc_inverse.wind.screening import Screen
from pymc_inverse.wind.swath import BACKGROUND, GRID, Cells, read_cells

type Likelihood = Literal["forward", "inverse"] | ForwardLikelihood | InverseLikelihood

FORMAT = 1
_DEFAULT_ERRORS = ErrorModel()
# By default a chain stores `_MAX_STORED_WINDS` wind vectors, within these numbers of draws.
_MAX_STORED_WINDS, _MIN_DRAWS, _MAX_DRAWS = 10**7, 100, 400


def model(
    swath: xr.Dataset,
    *,
    forecast: Forecast | None = None,
    screen: Screen = True,
    likelihood: Likelihood = "forward",
    prior: Prior | None = None,
    errors: ErrorModel | None = _DEFAULT_ERRORS,
) -> pm.Model:
    """Return the PyMC model that `retrieve` samples, with the same arguments.

    Its one free variable is `wind`, on (site, component): the east and north wind of each cell
    with data. `u` and `v` are the same values on (row, cell), with NaN elsewhere.

    Examples
    --------
    >>> from pymc_inverse import wind
    >>> wind.model(wind.simulate(rows=3)).free_RVs
    [wind]
    """
    return build_model(_read_cells(swath, forecast, screen, likelihood), likelihood, prior, errors)


def _read_cells(
    swath: xr.Dataset, forecast: Forecast | None, screen: Screen, likelihood: Likelihood
) -> Cells:
    forward = likelihood.forward if isinstance(likelihood, ForwardLikelihood) else cmod5n
    return read_cells(swath, forecast=forecast, screen=screen, forward=forward)


def retrieve(
    swath: xr.Dataset,
    *,
    forecast: Forecast | None = None,
    screen: Screen = True,
    likelihood: Likelihood = "forward",
    prior: Prior | None = None,
    errors: ErrorModel | None = _DEFAULT_ERRORS,
    draws: int | None = None,
    tune: int | None = None,
    thin: int = 1,
    chains: int | None = None,
    cores: int | None = None,
    random_seed: Any = None,
    progressbar: Any = True,
    **kwargs: Any,
) -> xr.DataTree:
    """Sample the wind field under a scatterometer's swath.

    Parameters
    ----------
    swath : Dataset
        `sigma0` (linear), `incidence` (degrees), `azimuth` (degrees clockwise from north, from the
        cell toward the satellite) and `kp` (a fraction) on (row, cell, beam); `lat` and `lon` on
        (row, cell); and optionally a forecast, `u_background` and `v_background`. NaN marks land,
        gaps and missing beams.
    forecast : Dataset or path-like, optional
        The 10 m wind on a latitude, longitude and time grid, as in an ERA5 or GFS netCDF file. It
        is interpolated to the swath's cells and `time`, and replaces the swath's own forecast.
    screen : bool or {"ice", "rain"}, default True
        Whether to drop the cells whose backscatter shows sea ice or rain, or only one of the two.
    likelihood : {"forward", "inverse"}, ForwardLikelihood or InverseLikelihood
        CMOD5.N with a robust error, or a mixture density network.
    prior : Prior, optional
        By default `ABOUT_FORECAST` or `WITHOUT_FORECAST`.
    errors : ErrorModel or None
        The prior of calibration errors and of spatially correlated model errors. With None, the
        errors of all measurements are independent, which is overconfident on real data.
    thin : int, default 1
        The rounds of `LabelGibbs` in a stored draw.
    draws, tune : int, optional
        Of each chain. By default 400 draws, falling to 100 between 25,000 and 100,000 cells, after
        tuning for a quarter of that default.
    cores, chains : int, optional
        By default every available core, up to 4, and a chain for each, but at least 2.
    random_seed, progressbar, **kwargs
        As in `pmi.sample`.

    Returns
    -------
    DataTree
        `posterior` has `u` (east) and `v` (north) on (row, cell), and the model's `wind`.
        `retrieval` has their means and sds, and on (row, cell, ambiguity) the ambiguous winds
        `u_ambiguity` and `v_ambiguity` with their `probability`, likeliest first.
        Its `screening_flag` gives the reasons for each cell that has no wind.

    Warns
    -----
    UserWarning
        If the chains disagree on the ambiguity in more than 1% of the cells.

    Examples
    --------
    >>> from pymc_inverse import wind
    >>> swath = wind.simulate(rows=5, random_seed=1)
    >>> result = wind.retrieve(swath, cores=1, random_seed=1, progressbar=False)
    >>> result["retrieval"]["probability"].shape
    (5, 19, 4)
    """
    for name, count in (("draws", draws), ("thin", thin), ("chains", chains), ("cores", cores)):
        check_count(name, count)
    check_count("tune", tune, minimum=0)
    cells = _read_cells(swath, forecast, screen, likelihood)
    default_draws = int(np.clip(_MAX_STORED_WINDS // len(cells.sigma0), _MIN_DRAWS, _MAX_DRAWS))
    draws, tune = draws or default_draws, default_draws // 4 if tune is None else tune
    cores = select_core_count(cores)
    chains = chains or max(2, cores)
    draw_size = 2 * (len(cells.sigma0) + cells.layout.grid["lat"].size)  # `wind`, `u` and `v`
    check_allocation("The draws", chains * draws * draw_size, "Reduce draws or chains.")
    pymc_model = build_model(cells, likelihood, prior, errors)
    site_likelihood = pymc_model["wind"].tag.likelihood
    ambiguities = find_ambiguities(site_likelihood)
    site_likelihood = replace(site_likelihood, mixtures=ambiguities.mixtures)
    step = LabelGibbs(likelihood=site_likelihood, thin=thin, model=pymc_model)
    # The step has its own compiled code, so PyMC's is needed only to check the start. Its checks
    # of convergence would take longer than the sampling.
    defaults: dict[str, Any] = {"compile_kwargs": {"mode": "FAST_COMPILE"}}
    defaults["compute_convergence_checks"] = False
    # With `compile_kwargs`, `sample` would leave the start method to PyMC, which does not fork.
    kwargs["mp_ctx"] = kwargs.get("mp_ctx") or select_start_method()
    result = sample(
        draws,
        tune=tune,
        chains=chains,
        cores=cores,
        random_seed=random_seed,
        progressbar=progressbar,
        step=step,
        model=pymc_model,
        var_names=["wind"],
        **defaults | kwargs,
    )
    wind = result["posterior"].dataset["wind"].values
    # Scattering here, not in the model, keeps the workers' messages and PyMC's copies small.
    gridded = {
        name: (("chain", "draw", *GRID), cells.layout.scatter(wind[..., axis]), {"units": "m s-1"})
        for axis, name in enumerate(COMPONENTS)
    }
    # ArviZ cannot summarise a group with `lat` and `lon` among its coordinates.
    coords = {dim: cells.layout.grid[dim].values for dim in GRID}
    posterior = result["posterior"].to_dataset().assign_coords(coords)
    result["posterior"] = posterior.assign(gridded)
    result["retrieval"] = _summarize_winds(cells, wind, ambiguities.vectors)
    return result


def _summarize_winds(cells: Cells, wind: np.ndarray, vectors: np.ndarray) -> xr.Dataset:
    """Summarise (chain, draw, site, 2) winds. A draw counts for the ambiguity nearest in angle."""
    directions = vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)
    exists, mean = np.isfinite(vectors[..., 0]), wind.mean(axis=(0, 1))
    frequencies, squares = np.zeros((len(wind), *exists.shape)), np.zeros_like(mean)
    for chain, draw in np.ndindex(wind.shape[:2]):
        alignment = np.einsum("nka,na->nk", directions, wind[chain, draw])
        nearest = np.where(exists, alignment, -np.inf).argmax(axis=1)
        frequencies[chain, np.arange(len(mean)), nearest] += 1 / wind.shape[1]
        squares += (wind[chain, draw] - mean) ** 2
    probability = np.where(exists, frequencies.mean(axis=0).clip(max=1), np.nan)
    order = np.argsort(-probability, axis=1, kind="stable")
    disagreement = np.ptp(frequencies, axis=0).max(axis=1)
    if (is_disputed := disagreement > 0.5).mean() > 0.01:
        warnings.warn(
            f"The chains disagree on the wind's direction in {is_disputed.sum()} of "
            f"{len(is_disputed)} cells, so the probabilities there are imprecise: see "
            "retrieval['disagreement']. Use more chains, a larger `thin` or a forecast.",
            stacklevel=3,
        )

    def scatter_to_grid(values: np.ndarray, units: str = "m s-1") -> tuple[Any, ...]:
        if values.ndim == 1:
            return GRID, cells.layout.scatter(values), {"units": units}
        ranked = cells.layout.scatter(np.take_along_axis(values, order, axis=1).T)
        return (*GRID, "ambiguity"), np.moveaxis(ranked, 0, -1), {"units": units}

    variables = {
        "probability": scatter_to_grid(probability, "1"),
        "disagreement": scatter_to_grid(disagreement, "1"),
        FLAG_VARIABLE: (GRID, cells.flags, build_flag_attributes()),
    }
    sd = np.sqrt(squares / np.prod(wind.shape[:2]))
    for axis, name in enumerate(COMPONENTS):
        variables[f"{name}_mean"] = scatter_to_grid(mean[:, axis])
        variables[f"{name}_sd"] = scatter_to_grid(sd[:, axis])
        variables[f"{name}_ambiguity"] = scatter_to_grid(vectors[..., axis])
        if cells.background is not None:
            variables[BACKGROUND[axis]] = scatter_to_grid(cells.background[:, axis])
    coords = {**cells.layout.grid.coords, "ambiguity": np.arange(vectors.shape[1])}
    return xr.Dataset(variables, coords, {"format": FORMAT})
