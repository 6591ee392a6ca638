"""An approximate posterior as draws and a density, in the true model's coordinates."""

from itertools import product

import numpy as np
import xarray as xr
from pymc import Model

from pymc_inverse.diagnostics import inputs
from pymc_inverse.diagnostics.approximation.budget import SolveBudget
from pymc_inverse.diagnostics.approximation.gaussians import fit_moment_gaussian
from pymc_inverse.gaussian.mixture import GaussianMixture
from pymc_inverse.gaussian.reference import Reference, draw_samples, replace_mean
from pymc_inverse.model.results import Quantities
from pymc_inverse.model.stored_reference import read_reference
from pymc_inverse.runtime.window import NO_WINDOW, Window


class Approximation:
    """A Laplace fit, another model's posterior, or the Gaussian with some draws' moments.

    Attributes
    ----------
    points : ndarray
        Draws of the approximation. They are not finite where the true prior has no support.
    gaussian : Reference or None
        The approximation, if it is a Gaussian in the true model's z.
    redefined_fields : list of str
        The fields that the two models compute differently from the same white noise.
    """

    def __init__(
        self,
        idata: xr.DataTree,
        model: Model | None,
        budget: SolveBudget,
        count: int,
        rng: np.random.Generator,
    ) -> None:
        self._true = self._source = true = budget.problem
        self._reference: Reference | None = None
        self.draws = inputs.get_posterior(idata)
        if model is not None:
            self._source = inputs.read_model(idata, model, inputs.get_whitening(idata))
            if self._source.shapes != true.shapes:
                raise ValueError(
                    f"The approximate model has the free variables {self._source.shapes}, but the "
                    f"true one has {true.shapes}. They need the same names, order and shapes."
                )
        if inputs.is_laplace_fit(idata):
            self.kind = "Laplace fit"
            self._reference = read_reference(idata, self._source.layout)
            periodic = self._source.domain.periodic
            self._source.window = Window(periodic, self._reference.mean[periodic])
            if "mode" in idata.children:
                self._check_mode(idata["mode"].to_dataset(), self._reference)
        elif model is None:
            if not (true.continuous_prior.scale > 0).all():
                raise ValueError("approximate_model is required for discrete variables.")
            self.kind = "Gaussian with the draws' moments"
            self._reference = fit_moment_gaussian(true.read_points(self.draws), budget, rng)
        else:
            self.kind = "posterior of the approximate model"
        if self._reference is None:
            rows = self._source.read_points(inputs.thin_draws(self.draws, count))
        else:
            rows = draw_samples(self._reference, rng, count)
            rows = (self._source.window or NO_WINDOW).wrap(rows)
        self.gaussian = self._reference if model is None else None
        if model is not None:
            rows = true.from_constrained(self._source.to_constrained(rows)[0])
        self.points = rows
        self.redefined_fields = self._find_redefined_fields()

    @property
    def is_normalized(self) -> bool:
        """Whether the density integrates to one."""
        return self._reference is not None

    def evaluate_log_density(self, points: np.ndarray) -> np.ndarray:
        """Return the log density at `points`, whose first rows must be ``self.points``."""
        rows, log_jacobian = points, np.zeros(len(points))
        in_support = np.isfinite(points.sum(axis=1))
        if self._source is not self._true:
            constrained, log_jacobian[in_support] = self._true.to_constrained(points[in_support])
            rows = np.full(points.shape, np.nan)
            rows[in_support] = self._source.from_constrained(constrained)
            in_both = np.isfinite(rows.sum(axis=1))
            log_jacobian[in_both] -= self._source.to_constrained(rows[in_both])[1]
        if self._reference is None:
            log_density = self._source.evaluate_log_density(rows)
        else:
            log_density = self._compute_wrapped_log_density(self._reference, rows)
        log_density[~(self._true.window or NO_WINDOW).contains(points)] = -np.inf
        # Outside the true support no other density is positive, so the value is arbitrary.
        log_density = np.where(log_density > -np.inf, log_density + log_jacobian, -np.inf)
        log_density = np.where(in_support, log_density, 0.0)
        if not np.isfinite(log_density[: len(self.points)]).all():
            raise ValueError("approximate_model has zero density at some draws of idata.")
        return log_density

    def compute_moments(self, template: xr.Dataset) -> tuple[xr.Dataset, xr.Dataset]:
        """Return the means and sds of the approximation's draws, on the dims of `template`."""
        means, sds = xr.full_like(template, np.nan), xr.full_like(template, np.nan)
        for name in (name for name in template if name in self.draws):
            array, target = self.draws[name], template[name]
            if set(array.dims[2:]) == set(target.dims) and array[0, 0].size == target.size:
                array = array.transpose(..., *target.dims).reindex_like(target)
            if array.shape[2:] == target.shape:
                means[name].values = array.values.mean(axis=(0, 1), dtype=float)
                sds[name].values = array.values.std(axis=(0, 1), ddof=1, dtype=float)
        return means, sds

    def _compute_wrapped_log_density(self, reference: Reference, points: np.ndarray) -> np.ndarray:
        """Return the Gaussian's log density, summed over the nearest periods of each angle."""
        periodic = self._source.domain.periodic
        nearest = Window(periodic, reference.mean[periodic]).wrap(points)
        images = [reference]
        for index, shift in product(periodic, (-2 * np.pi, 2 * np.pi)):
            images.append(replace_mean(reference, reference.mean))
            images[-1].mean[index] += shift
        return GaussianMixture(images, np.ones(len(images))).compute_log_densities(nearest)

    def _check_mode(self, mode: xr.Dataset, reference: Reference) -> None:
        if not all(name in mode for name in self._source.shapes):
            return
        if not np.allclose(self._source.read_points(mode)[0], reference.mean, 1e-3, 1e-3):
            raise ValueError("This Laplace fit has other priors; pass approximate_model.")

    def _find_redefined_fields(self) -> list[str]:
        true = self._true
        fields = [name.removesuffix("_white_") for name in true.shapes if name.endswith("_white_")]
        fields = [name for name in fields if name in self.draws and name in true.model.named_vars]
        if not fields or not all(name in self.draws for name in true.shapes):
            return []
        last = self.draws.isel(chain=-1, draw=-1)
        quantities = Quantities(true, fields)
        values = quantities.unflatten(quantities.evaluate_flat(true.read_points(last))[0])
        # Sorted, since the result may have been reordered along its dims.
        pairs = {name: (np.sort(values[name], None), np.sort(last[name], None)) for name in fields}
        return [
            name
            for name, (new, old) in pairs.items()
            if new.shape != old.shape or np.abs(new - old).max() > 1e-5 * np.abs(old).max()
        ]
