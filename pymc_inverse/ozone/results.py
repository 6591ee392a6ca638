"""What a retrieval adds to the draws: units, a summary, and the fit to the spectra."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np
import xarray as xr
from arviz_stats.base import array_stats
from scipy import special, stats

from pymc_inverse.ozone.fitting.correction import (
    MIN_AMBIGUOUS_PROBABILITY,
    Correction,
    is_ambiguous,
)
from pymc_inverse.ozone.fitting.correlated_noise import FLAT, LAYERS, TURBULENCE
from pymc_inverse.ozone.models import Inversion
from pymc_inverse.ozone.occultation import DIMS, get_scene_name
from pymc_inverse.ozone.physics.tables import get_units

FORMAT_VERSION = 1
INTERVAL = 0.9
_SAMPLE_DIMS = ("chain", "draw")
DRAWS_FOR_FIT = 16
# Above this altitude in km, dilution is under 3%.
_MAX_DILUTED_ALTITUDE = 40.0
_MAX_OUTLIER_FRACTION = 0.1


class Convergence:
    """The bulk ESS and the R-hat of each value of each profile. Each is computed lazily."""

    def __init__(self, posterior: xr.Dataset, inversion: Inversion) -> None:
        self.profiles = posterior[[name for name in inversion.free.values() if name in posterior]]

    @cached_property
    def ess(self) -> xr.Dataset:
        """The bulk ESS."""
        return self._scores.reduce(
            partial(_apply_diagnostic, array_stats.ess, "mean"), _SAMPLE_DIMS
        )

    @cached_property
    def r_hat(self) -> xr.Dataset:
        """The rank-normalised R-hat; of a single chain, that of its halves."""
        deviations = abs(self.profiles - self.profiles.median(_SAMPLE_DIMS))
        both = xr.concat([self._scores, deviations.map(_compute_normal_scores)], "statistic")
        if both.sizes["chain"] == 1:
            half = both.sizes["draw"] // 2
            both = xr.concat([both.head(draw=half), both.tail(draw=half)], "chain", join="override")
        r_hat = both.reduce(partial(_apply_diagnostic, array_stats.rhat, "split"), _SAMPLE_DIMS)
        return r_hat.max("statistic")

    @cached_property
    def _scores(self) -> xr.Dataset:
        return self.profiles.map(_compute_normal_scores)


def _compute_normal_scores(draws: xr.DataArray) -> xr.DataArray:
    """Rank all values in one call. ArviZ ranks each in turn, and again for each diagnostic."""
    ranks = stats.rankdata(np.concatenate(draws.values), axis=0)
    return draws.copy(
        data=special.ndtri((ranks - 3 / 8) / (len(ranks) + 1 / 4)).reshape(draws.shape)
    )


def _apply_diagnostic(
    diagnostic: Callable[..., np.ndarray], method: str, scores: np.ndarray, axis: tuple[int, int]
) -> np.ndarray:
    return diagnostic(scores, *axis, method=method)


def annotate_result(
    result: xr.DataTree, inversion: Inversion, convergence: Convergence | None
) -> xr.DataTree:
    """Return the result with its units and its own groups; `convergence` is reused if given."""
    groups = {name: child.to_dataset() for name, child in result.children.items()}
    groups.pop("constant_data", None)
    posterior = _add_units(groups["posterior"], inversion)
    spectra = inversion.data.assign(outlier=(DIMS, inversion.is_outlier, {"units": "1"}))
    spectra["outlier"].encoding["zlib"] = True
    if (correction := inversion.correction) is not None:
        terms = {
            "reference_transmission": correction.reference,
            "scintillation": np.exp(correction.errors.log_factor),
            "background": correction.errors.background,
        }
        spectra = spectra.assign({name: (DIMS, x, {"units": "1"}) for name, x in terms.items()})
    if "transmission" in (observed := groups.get("observed_data", xr.Dataset())):
        # The model has a zero at each masked pixel.
        used = spectra["transmission"].notnull().values
        observed["transmission"] = observed["transmission"].where(used)
    if "densities" in posterior:
        spectra["predicted"] = _compute_predicted(posterior["densities"], inversion)
    groups |= {"posterior": posterior, "occultation": spectra}
    groups["summary"] = _summarize(posterior, spectra, inversion, convergence)
    if (lines := inversion.lines) is not None:
        species = inversion.optics.species
        note = {"comment": "cm-2 for a gas; for aerosol, the optical depth at 500 nm"}
        species_slice = slice(len(species))  # without dilution
        fits = {
            "line_density": (("altitude", "species"), lines.fitted[:, species_slice], note),
            "covariance": (
                ("altitude", "species", "other_species"),
                lines.covariance[:, species_slice, species_slice],
                note,
            ),
        }
        coords = {"altitude": spectra["altitude"], "species": species, "other_species": species}
        groups["spectral_fit"] = xr.Dataset(fits, coords)
    attrs = {"format_version": FORMAT_VERSION, "retrieval": inversion.method}
    return xr.DataTree.from_dict({"/": xr.Dataset(attrs=attrs)} | groups)


def _add_units(posterior: xr.Dataset, inversion: Inversion) -> xr.Dataset:
    for name in inversion.optics.species:
        quantity = "extinction at 500 nm" if name == "aerosol" else "number density"
        labels = {name: f"{name} {quantity}", f"{name}_line_density": f"{name} along the ray"}
        for (variable, label), unit in zip(labels.items(), get_units(name), strict=True):
            if variable in posterior:
                posterior[variable].attrs |= {"units": unit, "long_name": label}
    for name in {"altitude", "level"} & set(posterior.coords):
        posterior[name].attrs["units"] = "km"
    return posterior


def _compute_predicted(densities: xr.DataArray, inversion: Inversion) -> xr.DataArray:
    draws = densities.values.reshape(-1, *densities.shape[2:])
    chosen = draws[np.linspace(0, len(draws) - 1, DRAWS_FOR_FIT).astype(int)]
    mean = sum(map(inversion.predict_spectra, chosen)) / len(chosen)
    return xr.DataArray(mean, dims=DIMS, attrs={"units": "1"})


def _summarize(
    posterior: xr.Dataset,
    spectra: xr.Dataset,
    inversion: Inversion,
    convergence: Convergence | None,
) -> xr.Dataset:
    summary = spectra.drop_dims("wavelength").coords.to_dataset()
    summary = summary.drop_vars("refraction", errors="ignore")
    masks = {"pixels": spectra["transmission"].notnull(), "outliers": spectra["outlier"]}
    for key, mask in masks.items():
        summary[key] = ("altitude", mask.values.sum(axis=1, dtype=np.int32), {"units": "1"})
    convergence = convergence or Convergence(posterior, inversion)
    for name, x in convergence.profiles.items():
        quantiles = np.quantile(x.values, [(1 - INTERVAL) / 2, (1 + INTERVAL) / 2], axis=(0, 1))
        moments = x.values.mean(axis=(0, 1)), x.values.std(axis=(0, 1), ddof=1)
        for suffix, values in zip(
            ("", "_sd", "_lower", "_upper"), (*moments, *quantiles), strict=True
        ):
            summary[f"{name}{suffix}"] = ("altitude", values, {"units": x.attrs["units"]})
        for statistic, values in {"ess": convergence.ess, "r_hat": convergence.r_hat}.items():
            summary[f"{name}_{statistic}"] = ("altitude", values[name].values, {"units": "1"})
    if "predicted" in spectra:
        residuals = (spectra["transmission"] - spectra["predicted"]) / spectra["transmission_sd"]
        count = summary["pixels"].values
        penalty = 0.0 if inversion.correction is None else inversion.correction.errors.penalty
        squares = (residuals**2).sum("wavelength").values + penalty
        squares /= np.where(count, count, np.nan)
        summary["reduced_chi_square"] = ("altitude", squares, {"units": "1"})
    if inversion.correction is not None:
        summary = summary.assign(_summarize_correction(inversion.correction))
    return summary.assign_attrs(interval=INTERVAL)


def _summarize_correction(correction: Correction) -> dict[str, Any]:
    sds = correction.noise.parameters
    values = {
        "dilution": correction.dilution,
        "flat_factor_sd": sds[:, FLAT],
        "scintillation_sd": np.hypot(sds[:, LAYERS], sds[:, TURBULENCE]),
    }
    variables = {name: xr.Variable("altitude", x, {"units": "1"}) for name, x in values.items()}
    if (probability := correction.dilution_probability) is not None:
        variables["dilution_probability"] = xr.Variable((), probability, {"units": "1"})
    return variables


def collect_warnings(result: xr.DataTree) -> list[str]:
    """Return the warning messages about a result."""
    summary, messages = result["summary"].dataset, []
    ess, r_hat = ([summary[x] for x in summary if str(x).endswith(end)] for end in ("_ess", "_hat"))
    if ess and not (np.min(ess) >= 100 and np.max(r_hat) <= 1.05):
        messages.append(
            f"The chains have not converged: the minimum ESS is {np.min(ess):.0f} and the "
            f"maximum R-hat {np.max(r_hat):.3f}. Increase `draws`."
        )
    if "sample_stats" in result.children and "diverging" in result["sample_stats"]:
        fraction = float(result["sample_stats"]["diverging"].mean())
        if fraction > 0.05:
            messages.append(f"{fraction:.0%} of the draws diverged. Raise target_accept.")
    if "reduced_chi_square" in summary:
        squares = summary["reduced_chi_square"]
        is_poor_fit = squares > 1.25 * (1 + 5 / np.sqrt(summary["pixels"].clip(1))) ** 2
        if is_poor_fit.any():
            worst = squares[np.nanargmax(squares.values)]
            messages.append(
                f"The model does not fit the spectra of {int(is_poor_fit.sum())} rays: the "
                f"reduced chi-square is {worst.item():.3g} at {worst['altitude'].item():g} km, so "
                "the intervals are too narrow. Check transmission_sd, reference_transmission, the "
                "temperature, and the options for refraction and resolution. Mask any corrupted "
                "rays or bands with transmission_validity."
            )
    outlier_fraction = summary["outliers"].sum() / (summary["outliers"] + summary["pixels"]).sum()
    if outlier_fraction > _MAX_OUTLIER_FRACTION:
        messages.append(
            f"{outlier_fraction.item():.0%} of the pixels were masked as outliers; see `outlier` "
            "in the result's `occultation`. Check transmission_sd and the cross-sections."
        )
    probability = float(summary.get("dilution_probability", 1.0))
    if is_ambiguous(probability) and summary["altitude"].min() < _MAX_DILUTED_ALTITUDE:
        messages.append(
            "The spectra do not show whether they hold dilution: `dilution_probability` is "
            f"{probability:.3f}, and a decision needs a value below {MIN_AMBIGUOUS_PROBABILITY} or "
            f"above {1 - MIN_AMBIGUOUS_PROBABILITY}. The intervals are widened to cover both "
            "cases. Pass dilution=True, or dilution=False if the spectra are corrected."
        )
    if (scene := get_scene_name(summary)) != "dark":
        messages.append(
            f"The `scene_type` is {scene}. A smooth background was fitted to each ray, but the "
            "intervals omit any spectral structure in the scattered light."
        )
    return messages
