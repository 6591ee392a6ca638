"""The likelihood-informed subspace, and the posterior's covariance within it."""

from collections.abc import Sequence
from functools import cached_property
from typing import Literal

import numpy as np
import xarray as xr
from arviz_stats.base import array_stats
from pymc import Model
from scipy import linalg, stats

from pymc_inverse.diagnostics import inputs
from pymc_inverse.gaussian import reference
from pymc_inverse.gaussian.eigen import Operator, find_leading_eigenpairs
from pymc_inverse.gaussian.reference import Reference, compute_max_rank, pull_back, unwhiten
from pymc_inverse.model.linearization.sensitivity import (
    Linearization,
    Sensitivity,
    differentiate_quantities,
)
from pymc_inverse.model.results import Quantities, build_dataset, select_variables
from pymc_inverse.runtime.validation import check_count

type InformationMethod = Literal["auto", "linear", "draws"]
type PotentialRole = Literal["data", "prior"] | None

_MAX_EXACT_SIZE = 1024  # up to this size, all eigenpairs are computed
_PROBE_COUNT, _PROBE_BATCH_SIZE = 512, 64
_POINT_COUNT = 4  # of linearizations, for method="draws"
_MIN_EIGENVALUE = 1e-9
# The probability that Monte Carlo error alone changes any entry of the covariance.
_SIGNIFICANCE = 0.002


class Spectrum:
    """The eigenpairs of the Fisher information, in coordinates where the prior is N(0, I).

    Attributes
    ----------
    eigenvalues, eigenvectors : ndarray
        In order of decreasing eigenvalue. The eigenvectors are rows.
    resolution_matrix : ndarray
        The identity minus the posterior's covariance in the basis of the eigenvectors.

    References
    ----------
    Cui, Martin, Marzouk, Solonen and Spantini (2014), "Likelihood-informed dimension reduction for
    nonlinear inverse problems", Inverse Problems 30.
    """

    def __init__(
        self,
        idata: xr.DataTree,
        model: Model | None,
        var_names: str | Sequence[str] | None,
        method: InformationMethod,
        potentials: PotentialRole,
        max_rank: int | None,
        kernel_variable: str | None = None,
    ) -> None:
        if method not in ("auto", "linear", "draws"):
            raise ValueError(f"method must be 'auto', 'linear' or 'draws', not {method!r}.")
        check_count("max_rank", max_rank)
        self.problem = problem = inputs.read_model(idata, model)
        self._initial_solve_count = problem.evaluator.solve_count
        self._rng, self._draws = np.random.default_rng(0), inputs.get_posterior(idata)
        self._max_rank = max_rank or compute_max_rank(problem.size)
        data, penalties = _split_factors(problem.model, potentials)
        names = inputs.to_name_list(var_names) or self._get_default_names()
        self.quantities = Quantities(problem, names)
        self._is_linear = problem.is_linear(self.quantities.shapes)
        self.points = problem.read_points(self._draws)
        self.center = self._find_center(idata)
        self._derivative = differentiate_quantities(self.quantities, self.center)
        self.is_improper = bool(problem.improper_mask.any()) and not penalties
        self.prior = self._build_prior_gaussian(penalties)
        self.sensitivity = Sensitivity(problem, data, kernel_variable)
        if method == "auto":
            is_gaussian = problem.is_gaussian or inputs.is_approximate(idata)
            method = "linear" if is_gaussian or len(self.points) < 100 else "draws"
        self.method = method
        points = self.center[None]
        if method == "draws" and not self.sensitivity.is_linear:
            points = self.points[inputs.get_spaced_indices(len(self.points), _POINT_COUNT)]
        units = self.prior.scale
        if kernel_variable is not None:
            probes = self.map_to_variables(self._rng.standard_normal((16, problem.size)))
            sds = np.sqrt((probes**2).mean(axis=0))
            units = np.concatenate([units, np.where(sds > 0, sds, sds.max())])
        self.linearizations = [Linearization(self.sensitivity, z, units) for z in points]
        self.all_eigenvalues, axes = self._compute_eigenpairs()
        is_informed = self.all_eigenvalues > _MIN_EIGENVALUE
        self.eigenvalues, self.eigenvectors = self.all_eigenvalues[is_informed], axes[is_informed]
        self.covariance = np.diag(1 / (1 + self.eigenvalues))
        self.resolution_matrix = np.diag(self.eigenvalues / (1 + self.eigenvalues))
        if method == "draws":
            correction = self._estimate_covariance_correction()
            self.covariance += correction
            self.resolution_matrix -= correction

    @property
    def attrs(self) -> dict[str, str | int]:
        """The result's attributes: the method, the treatment of the prior and the solve count."""
        prior = "exact" if self.problem.has_gaussian_prior else "a Gaussian of the same spread"
        solves = self.problem.evaluator.solve_count - self._initial_solve_count
        return {"method": self.method, "prior": prior, "solves": solves}

    def unwhiten_rows(self, whitened: np.ndarray) -> np.ndarray:
        """Return whitened rows as changes in x."""
        padding = self.sensitivity.size - self.problem.size
        return np.pad(unwhiten(self.prior, whitened), [(0, 0), (0, padding)])

    def apply_information(self, whitened: np.ndarray) -> np.ndarray:
        """Return the information's product with whitened rows, as gradients in x."""
        offsets = self.unwhiten_rows(whitened)
        products = (x.apply_curvature(offsets) for x in self.linearizations)
        return sum(products) / len(self.linearizations)  # type: ignore[return-value]

    def map_to_variables(self, whitened: np.ndarray) -> np.ndarray:
        """Return the change in the user's variables for each whitened row."""
        step = 1.0 if self._is_linear else 1e-4
        return self._derivative.evaluate(unwhiten(self.prior, whitened), step, not self._is_linear)

    def draw_orthogonal(self, axes: np.ndarray) -> np.ndarray:
        """Return a batch of Rademacher rows, projected onto the orthogonal complement of `axes`."""
        whitened = self._rng.choice([-1.0, 1.0], (_PROBE_BATCH_SIZE, self.problem.size))
        return whitened - (whitened @ axes.T) @ axes

    @cached_property
    def directions(self) -> np.ndarray:
        """The eigenvectors in the user's variables."""
        return self.map_to_variables(self.eigenvectors)

    def compute_variance_reduction(self) -> np.ndarray:
        """Return the fraction of each value's prior variance that the data remove."""
        size, directions = self.problem.size, self.directions
        prior_variance = (directions**2).sum(axis=0)
        if size <= _MAX_EXACT_SIZE:
            prior_variance = (self.map_to_variables(np.eye(size)) ** 2).sum(axis=0)
        else:
            for _ in range(_PROBE_COUNT // _PROBE_BATCH_SIZE):
                probes = self.map_to_variables(self.draw_orthogonal(self.eigenvectors))
                prior_variance += (probes**2).sum(axis=0) / _PROBE_COUNT
        reduction = (directions * (self.resolution_matrix @ directions)).sum(axis=0)
        return reduction / np.where(prior_variance > 0, prior_variance, np.nan)

    def to_dataset(self, flat: np.ndarray, *dims: str) -> xr.Dataset:
        """Split the last axis into the user's variables, on their dims."""
        return build_dataset(self.problem.model, self.quantities.unflatten(flat, cast=False), dims)

    def _get_default_names(self) -> list[str]:
        variables = self.problem.select_solver_free(select_variables(self.problem.model, None))
        floats = {x.name: 0 for x in variables if "float" in x.type.dtype}
        return inputs.list_user_variables(xr.Dataset(floats))

    def _find_center(self, idata: xr.DataTree) -> np.ndarray:
        if "mode" in idata.children:
            return self.problem.read_points(idata["mode"].to_dataset())[0]
        is_continuous = self.problem.continuous_prior.scale > 0
        return np.where(is_continuous, self.points.mean(axis=0), self.points[-1])

    def _build_prior_gaussian(self, penalties: list) -> Reference:
        problem, scale = self.problem, self.problem.continuous_prior.scale.copy()
        # A flat prior is treated as a Gaussian far wider than the posterior.
        scale[problem.improper_mask] = 300 * self.points[:, problem.improper_mask].std(axis=0)
        gaussian = reference.build_reference(problem.continuous_prior.mean, scale)
        if not penalties:
            return gaussian
        linearization = Linearization(Sensitivity(problem, penalties), self.center, scale)
        eigenvalues, axes = self._find_leading_eigenpairs(
            lambda rows: scale * linearization.apply_curvature(scale * rows)
        )
        sds = (1 + np.maximum(eigenvalues, 0)) ** -0.5
        return reference.rescale_directions(gaussian, axes, sds, 0.0)

    def _compute_eigenpairs(self) -> tuple[np.ndarray, np.ndarray]:
        size, n_data, count = self.problem.size, self.sensitivity.n_data, len(self.linearizations)
        if self.sensitivity.other_factors or n_data > min(self._max_rank, 2 * size):
            return self._find_leading_eigenpairs(
                lambda rows: pull_back(self.prior, self.apply_information(rows)[:, :size])
            )
        # With few data, the Jacobian's rows are cheaper and keep the small singular values.
        rows = np.vstack([x.apply_transpose(np.eye(n_data))[:, :size] for x in self.linearizations])
        _, singular_values, axes = linalg.svd(pull_back(self.prior, rows), full_matrices=False)
        return singular_values**2 / count, axes

    def _find_leading_eigenpairs(self, multiply: Operator) -> tuple[np.ndarray, np.ndarray]:
        size, limit = self.problem.size, self._max_rank
        tolerance = 0.0 if size <= _MAX_EXACT_SIZE else 1e-3
        eigenvalues, axes = find_leading_eigenpairs(multiply, size, self._rng, tolerance, limit)
        if len(eigenvalues) >= limit and limit < size and eigenvalues[0] > 0.01:
            raise ValueError(
                f"The data inform more than {limit} of the {size:,} directions. Raise max_rank, "
                f"which takes {8 * size / 1e6:.2g} MB for each direction and array."
            )
        return eigenvalues[::-1], axes[::-1]

    def _estimate_covariance_correction(self) -> np.ndarray:
        """Return the sample covariance minus the linearized one, where that is significant."""
        count = int((self.eigenvalues > 1e-3).sum())
        correction = np.zeros_like(self.covariance)
        if not count:
            return correction
        gaussian, sds = self.prior, (1 + self.eigenvalues[:count]) ** -0.5
        axes = self.eigenvectors[:count]
        excess_factors = 1 / gaussian.direction_scales - 1
        duals = axes + ((axes @ gaussian.directions.T) * excess_factors) @ gaussian.directions
        duals /= np.where(gaussian.scale > 0, gaussian.scale, np.inf)
        projections = self.points @ duals.T / sds
        projections -= projections.mean(axis=0)
        chains = projections[:, inputs.get_spaced_indices(count, 8)]
        chains = chains.reshape(self._draws.sizes["chain"], -1, min(count, 8))
        ess = min(array_stats.ess(x, 0, 1, method="mean").min() for x in (chains, chains**2))
        covariance = projections.T @ projections / len(projections)
        # Underdispersed draws underestimate their own error, so floor it at a Gaussian's.
        fourth_moments = (projections**2).T @ projections**2 / len(projections)
        variance = np.maximum(fourth_moments - covariance**2, 1 + np.eye(count))
        excess = covariance - np.eye(count)
        limit = stats.norm.isf(_SIGNIFICANCE / (count * (count + 1)))
        excess[~(np.abs(excess) > limit * np.sqrt(variance / ess))] = 0
        if linalg.eigvalsh(excess)[0] <= -0.999:  # thresholding lost positive definiteness
            excess = covariance - np.eye(count)
        correction[:count, :count] = excess * np.outer(sds, sds)
        return correction


def _split_factors(model: Model, potentials: PotentialRole) -> tuple[list, list]:
    """Return the factors that are data, and the potentials that belong to the prior."""
    if potentials not in (None, "data", "prior"):
        raise ValueError(f"potentials must be 'data' or 'prior', not {potentials!r}.")
    if potentials is None and model.potentials and model.observed_RVs:
        raise ValueError(
            f"The potentials {[x.name for x in model.potentials]} could be data or part of the "
            "prior. Specify potentials='data' or potentials='prior'."
        )
    penalties = list(model.potentials) if potentials == "prior" else []
    data = model.observed_RVs + ([] if penalties else model.potentials)
    if not data:
        raise ValueError("The model has no data.")
    return data, penalties
