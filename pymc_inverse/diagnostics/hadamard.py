"""Hadamard's conditions of well-posedness: existence, uniqueness and stability."""

from collections.abc import Sequence

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike
from pymc import Model
from scipy import linalg

from pymc_inverse.diagnostics.approximation.bridge import compute_hellinger
from pymc_inverse.diagnostics.data_perturbation import compute_log_likelihood_changes
from pymc_inverse.diagnostics.fit import FIT_SIGNIFICANCE, run_chi_square_test
from pymc_inverse.diagnostics.inputs import get_spaced_indices, is_approximate
from pymc_inverse.diagnostics.residual_scores import ResidualScorer
from pymc_inverse.diagnostics.spectrum import PotentialRole, Spectrum
from pymc_inverse.runtime.validation import as_float_array, check_count
from pymc_inverse.smc.weights import Weights

_UNDETERMINED_COUNT = 5
_MIN_ESS = 50


def well_posedness(
    idata: xr.DataTree,
    var_names: str | Sequence[str] | None = None,
    *,
    sizes: ArrayLike = (0.01, 0.03, 0.1, 0.3, 1.0, 2.0),
    draws: int = 2000,
    potentials: PotentialRole = None,
    max_rank: int | None = None,
    model: Model | None = None,
) -> xr.DataTree:
    """Assess the existence, uniqueness and stability of the inverse problem's solution.

    Changes in the data are measured in noise sds, and changes in the unknowns in prior sds. The
    model is linearized as by ``information(method="linear")``.

    Parameters
    ----------
    idata, var_names, potentials, max_rank, model
        As in `information`.
    sizes : array_like
        The norms of the data perturbations.
    draws : int
        The maximum number of draws to reweight, at one solve each, if the posterior is not
        Gaussian.

    Returns
    -------
    DataTree
        ``existence`` is the `chi_square` test, with ``fits``. ``uniqueness`` has ``n_unknowns``,
        the Jacobian's ``rank`` and ``condition_number``, and ``n_determined``: the directions in
        which the data outweigh the prior. ``undetermined`` shows, in your variables, five leading
        prior patterns to which the data are insensitive. By ``size``, ``stability`` has the
        ``hellinger`` distance between the posteriors when the data are perturbed along the
        best informed direction, which is the worst case for a linear model, and the largest change
        in the ``posterior_mean`` and in the unregularized ``least_squares`` solution. ``lipschitz``
        is the largest ratio of distance to size.

    References
    ----------
    Stuart (2010), "Inverse problems: a Bayesian perspective", Acta Numerica 19, theorem 4.2.

    Examples
    --------
    >>> import pymc_inverse as pmi
    >>> with pmi.problems.deconvolution(size=32):
    ...     result = pmi.diagnostics.well_posedness(pmi.laplace(random_seed=0))
    >>> bool(result["existence"]["fits"]), round(float(result["stability"]["lipschitz"]), 2)
    (True, 0.35)
    """
    check_count("draws", draws)
    sizes = np.atleast_1d(as_float_array("sizes", sizes))
    if sizes.ndim > 1 or not len(sizes) or not np.all((sizes > 0) & np.isfinite(sizes)):
        raise ValueError(f"sizes must be positive numbers, not {sizes}.")
    spectrum = Spectrum(idata, model, var_names, "linear", potentials, max_rank)
    problem, sensitivity = spectrum.problem, spectrum.sensitivity
    if sensitivity.other_factors:
        raise ValueError(
            f"{[x.name for x in sensitivity.other_factors]} have no data that can be perturbed. "
            "Write the likelihood as an observed Normal, MvNormal, LogNormal, StudentT, Laplace or "
            "count."
        )
    if not len(spectrum.eigenvalues):
        raise ValueError("The predictions do not change with the unknowns at the posterior mean.")
    scorer = ResidualScorer(problem, np.random.default_rng(0))
    existence = run_chi_square_test(
        problem, scorer, spectrum.points, 200, is_stochastic=sensitivity.is_stochastic
    )
    existence["fits"] = existence["p_value"] > FIT_SIGNIFICANCE
    # Central differences have a relative error near step**2, which masks smaller eigenvalues.
    is_differenced = sensitivity.adjoint is None and sensitivity.precision.is_low_precision
    min_ratio = max(1e-14, sensitivity.precision.step**4 if is_differenced else 0.0)
    eigenvalues = spectrum.all_eigenvalues
    eigenvalues = eigenvalues[eigenvalues > min_ratio * spectrum.eigenvalues[0]]
    uniqueness = {
        "n_unknowns": int((spectrum.prior.scale > 0).sum()),
        "rank": len(eigenvalues),
        "condition_number": np.sqrt(eigenvalues[0] / eigenvalues[-1]),
        "n_determined": int((eigenvalues > 1).sum()),
    }
    points = spectrum.points[get_spaced_indices(len(spectrum.points), draws)]
    is_linear = is_approximate(idata) or (problem.is_gaussian and sensitivity.is_linear)
    is_linear |= sensitivity.is_stochastic  # one solve per draw gives too noisy weights
    lipschitz = np.sqrt(eigenvalues[0] / (1 + eigenvalues[0]) / 8)
    distances = np.sqrt(-np.expm1(-((lipschitz * sizes) ** 2)))
    if not is_linear:
        distances = _estimate_distances(spectrum, points, np.append(sizes, 1e-3))
        lipschitz, distances = np.nanmax(distances / np.append(sizes, 1e-3)), distances[:-1]
    stability = {
        "hellinger": ("size", distances),
        "lipschitz": lipschitz,
        "posterior_mean": ("size", sizes * (np.sqrt(eigenvalues) / (1 + eigenvalues)).max()),
        "least_squares": ("size", sizes / np.sqrt(eigenvalues[-1])),
    }
    groups = {
        "existence": existence,
        "uniqueness": xr.Dataset(uniqueness),
        "undetermined": spectrum.to_dataset(_find_undetermined_patterns(spectrum), "pattern"),
        "stability": xr.Dataset(stability, {"size": sizes}),
    }
    solve_count = int(spectrum.attrs["solves"]) + existence.attrs["solves"]
    solve_count += 0 if is_linear else len(points)
    attrs = spectrum.attrs | {"solves": solve_count, "method": "linear" if is_linear else "draws"}
    return xr.DataTree.from_dict({"/": xr.Dataset(attrs=attrs)} | groups)


def _estimate_distances(spectrum: Spectrum, points: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Return the Hellinger distance for each size by reweighting, or NaN if the ESS is too low."""
    [linearization] = spectrum.linearizations
    pattern = linearization.apply_jacobian(spectrum.unwhiten_rows(spectrum.eigenvectors[:1]))
    perturbation = linearization.scale_by_noise(pattern / np.linalg.norm(pattern), inverse=True)[0]
    signed_sizes = np.concatenate([sizes, -sizes])
    log_weights = compute_log_likelihood_changes(
        spectrum.problem, spectrum.sensitivity.observations, perturbation, signed_sizes, points
    )
    equal_weights = np.full(len(points), 1 / len(points))
    min_ess = min(_MIN_ESS, len(points) / 2)
    distances = [
        compute_hellinger(equal_weights, w.normalized) if w.ess >= min_ess else np.nan
        for w in map(Weights, np.ascontiguousarray(log_weights.T))
    ]
    return np.reshape(distances, (2, -1)).max(axis=0)


def _find_undetermined_patterns(spectrum: Spectrum) -> np.ndarray:
    """Return the principal patterns of the prior among the uninformed directions."""
    # A direction is uninformed if its signal-to-noise ratio is under 0.1.
    informed = spectrum.eigenvectors[spectrum.eigenvalues > 0.01]
    count = min(_UNDETERMINED_COUNT, int((spectrum.prior.scale > 0).sum()) - len(informed))
    whitened = spectrum.draw_orthogonal(informed)
    changes = spectrum.map_to_variables(whitened)
    # Normalize each variable, so that its units do not matter.
    parts = spectrum.quantities.unflatten(changes, cast=False).values()
    scaled = np.hstack([x.reshape(len(x), -1) / (np.linalg.norm(x) or 1.0) for x in parts])
    coefficients = linalg.eigh(scaled @ scaled.T)[1].T[::-1][:count]
    return coefficients @ changes / np.sqrt(len(whitened))
