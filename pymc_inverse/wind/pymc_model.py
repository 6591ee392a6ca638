"""Builds the PyMC model of a swath from a prior, a likelihood and an error model."""

from dataclasses import replace
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.replace import graph_replace

from pymc_inverse.priors import VectorField
from pymc_inverse.wind.errors import ErrorModel
from pymc_inverse.wind.forward import ForwardLikelihood
from pymc_inverse.wind.inverse import InverseLikelihood
from pymc_inverse.wind.prior import ABOUT_FORECAST, WITHOUT_FORECAST, Prior
from pymc_inverse.wind.swath import GRID, Cells

COMPONENTS = ("u", "v")
_LIKELIHOODS = {"forward": ForwardLikelihood, "inverse": InverseLikelihood}


def build_model(cells: Cells, likelihood: Any, prior: Prior | None, errors: Any) -> pm.Model:
    """Return the model. The arguments after `cells` are as in `retrieve`."""
    if isinstance(likelihood, str) and likelihood.lower() in _LIKELIHOODS:
        likelihood = _LIKELIHOODS[likelihood.lower()]()
    if prior is None:
        prior = WITHOUT_FORECAST if cells.background is None else ABOUT_FORECAST
    _check_types(likelihood, prior, errors)

    layout, gains, symmetry = cells.layout, np.ones(cells.sigma0.shape), None
    distribution = prior.on(layout, cells.background)
    if errors is not None:
        forward = likelihood if isinstance(likelihood, ForwardLikelihood) else ForwardLikelihood()
        estimate = errors.estimate(cells, forward)
        gains = estimate.gains
        if cells.background is None:
            # With the prior and the likelihood symmetric about the same midpoints, every per-cell
            # term cancels in a reversal, except the log odds that allow for the errors.
            symmetry = estimate.compute_symmetry()
            distribution = replace(distribution, mean=distribution.mean + estimate.pairs.midpoints)
            distribution = distribution.add_conditional_variances(estimate.front_variances)

    coords = {dim: layout.grid[dim].values for dim in GRID}
    coords |= {"site": np.arange(len(layout.row)), "component": np.array(COMPONENTS)}
    with pm.Model(coords=coords, model=None) as model:
        wind = VectorField("wind", distribution, dims=("site", "component"))
        log_likelihood, site_likelihood = likelihood.observe(wind, cells, gains)
        site_likelihood, offsets = site_likelihood.with_tilt(prior.tilt), wind
        if symmetry is not None:
            site_likelihood = replace(site_likelihood, symmetry=symmetry, mixtures=None)
            midpoints, gradients = np.hsplit(symmetry, 2)
            offsets = wind - midpoints
            original = log_likelihood.sum()
            reflected = graph_replace(original, {wind: midpoints - offsets})
            correction = (reflected - original) / 2 + (gradients * offsets).sum()
            pm.Potential("correlated_errors", correction)
        wind.tag.likelihood = site_likelihood
        if prior.tilt:
            pm.Potential("tilt", -np.float64(prior.tilt) * pt.log1p((offsets**2).sum(axis=1)))
        empty = pt.full(layout.shape, np.nan, dtype="float64")
        for axis, name in enumerate(COMPONENTS):
            pm.Deterministic(name, empty[layout.row, layout.cell].set(wind[:, axis]), dims=GRID)
    return model


def _check_types(likelihood: Any, prior: Any, errors: Any) -> None:
    if not isinstance(likelihood, ForwardLikelihood | InverseLikelihood):
        raise ValueError(
            "likelihood must be 'forward', 'inverse', a wind.ForwardLikelihood or a "
            f"wind.InverseLikelihood, not {likelihood!r}."
        )
    if not isinstance(prior, Prior):
        raise TypeError(f"prior must be a wind.Prior, not {type(prior).__name__}.")
    if errors is not None and not isinstance(errors, ErrorModel):
        raise TypeError(f"errors must be a wind.ErrorModel or None, not {errors!r}.")
