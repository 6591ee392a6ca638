"""A Gaussian with the location and scale of a block's prior, which sets every method's units."""

from collections.abc import Callable, Iterable
from functools import cached_property

import numpy as np
from pymc.initial_point import make_initial_point_fns_per_chain

from pymc_inverse.gaussian import reference as gaussian
from pymc_inverse.gaussian.reference import Reference, build_reference
from pymc_inverse.model.block import Block
from pymc_inverse.model.variables import Point, is_improper

_DRAW_COUNT = 48
_MAX_EXACT_DRAWS = 96  # PyMC takes about a millisecond for each


class PriorSummary:
    """Draws of the variables that are not whitened, and the Gaussian that summarizes them."""

    def __init__(self, block: Block) -> None:
        self._block = block
        self._unwhitened = [rv for rv in block.rvs if rv not in block.priors]
        proper = [rv for rv in self._unwhitened if not is_improper(rv)]
        self._drawn_indices = block.find_indices(proper.__contains__)
        self._sample: Callable[[int], Point] = lambda seed: block.example_point
        if self._unwhitened:
            overrides = dict.fromkeys(proper, "prior")
            try:
                [sample] = make_initial_point_fns_per_chain(
                    model=block.model, overrides=overrides, chains=1
                )
                with np.errstate(all="ignore"):
                    sample(0)
                self._sample = sample
            except NotImplementedError:  # a custom distribution with a logp but no sampler
                self._drawn_indices = self._drawn_indices[:0]

    @cached_property
    def reference(self) -> Reference:
        """N(0, I) for whitened variables, and robust moments of prior draws for the others."""
        block, layout = self._block, self._block.layout
        mean, scale = np.zeros(layout.size), np.ones(layout.size)
        draws = self._draw_values(range(_DRAW_COUNT * bool(self._unwhitened)))
        for rv in self._unwhitened:
            name = block.model.rvs_to_values[rv].name
            span, start = layout.slices[name], np.ravel(block.example_point[name])
            with np.errstate(all="ignore"):
                low, median, high = np.quantile(draws[:, span], [0.16, 0.5, 0.84], axis=0)
                log_scale = np.log((high - low) / 2)
            is_valid = np.isfinite(log_scale)
            log_scale = np.where(is_valid, log_scale, np.log(np.maximum(np.abs(start), 1)))
            scale[span] = np.exp(_pool_estimates(log_scale, 1 / _DRAW_COUNT))
            mean[span] = _pool_estimates(
                np.where(is_valid, median, start),
                1.6 * scale[span].min(initial=np.inf) ** 2 / _DRAW_COUNT,
            )
        return build_reference(mean, scale)

    def draw(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Return rows of z from `reference`, the first of them from the exact prior."""
        points, indices = gaussian.draw_samples(self.reference, rng, count), self._drawn_indices
        if len(indices):
            exact = points[:_MAX_EXACT_DRAWS]
            values = self._draw_values(rng.integers(2**32, size=len(exact)).tolist())[:, indices]
            exact[:, indices] = np.where(np.isfinite(values), values, exact[:, indices])
        return points

    def _draw_values(self, seeds: Iterable[int]) -> np.ndarray:
        with np.errstate(all="ignore"):
            return np.array([self._block.layout.flatten(self._sample(seed)) for seed in seeds])


def _pool_estimates(estimates: np.ndarray, noise_variance: float) -> np.ndarray:
    """Replace estimates by their mean if they differ by little more than their noise."""
    is_homogeneous = estimates.size and estimates.var() < 3 * noise_variance
    return np.full_like(estimates, estimates.mean()) if is_homogeneous else estimates
