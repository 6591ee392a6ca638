"""Corrects an occultation's likelihood for dilution, scintillation and background light.

The correlated errors of `correlated_noise` are integrated out by Laplace's method at the posterior
mode. The data reach the profiles only through a few line densities on each ray, so the integral
has the form of the independent likelihood, which the fused kernels and the bins can evaluate: the
fitted errors join the reference, and a `ColumnMap` removes the information that they cost.
"""

from copy import copy
from typing import NamedTuple, Self

import numpy as np
import xarray as xr
from scipy.special import expit

from pymc_inverse.ozone.fitting.correlated_noise import (
    BACKGROUND,
    FLAT,
    LAYERS,
    TURBULENCE,
    CorrelatedNoise,
)
from pymc_inverse.ozone.fitting.dilution import compute_dilution
from pymc_inverse.ozone.fitting.fisher_scoring import ColumnMap, Fit, WeightedSpectra, find_mode
from pymc_inverse.ozone.occultation import get_scene_name, unpack_spectra
from pymc_inverse.ozone.optics import Optics, Options

# The first fit only has to find the signal's size. With this much extra noise it converges quickly.
_INITIAL_SD = 0.1
# The rays are traced through the fitted air in the iterations before this one.
_TRACING_ITERATIONS, _MAX_ITERATIONS = 3, 10
# Bounds on the log of a multiplicative error, and on the offset to it that restores the gradient.
# They act only on dark pixels, where the linearisation can give any value.
_MAX_LOG_FACTOR, _MAX_LOG_OFFSET = 4.0, 0.5
# Spectra whose probability of dilution is this far from both 0 and 1 do not decide it.
MIN_AMBIGUOUS_PROBABILITY = 0.01
# A given reference usually includes the dilution, so only strong evidence adds it again.
_LOG_PRIOR_ODDS_WITH_REFERENCE = -10.0
_MAX_LOG_ODDS_FOR_STRAIGHT_RAYS = 10.0
_BACKGROUND_ITERATIONS, _MAX_HALVINGS = 8, 6
_TINY = 1e-100


class FittedErrors(NamedTuple):
    """The errors at the mode, and the independent likelihood that allows for them.

    Attributes
    ----------
    log_factor
        (ray, pixel): the flat term plus the scintillation.
    gain, background, column_map
        The mean of the spectra is `gain` times the transmission of the line densities that
        `column_map` returns, plus `background`.
    penalty
        (ray,): the squared Mahalanobis norm of the errors under their prior.
    """

    log_factor: np.ndarray
    gain: np.ndarray
    background: np.ndarray
    column_map: ColumnMap
    penalty: np.ndarray


class Correction(NamedTuple):
    """What `fit_correction` has fitted to an occultation.

    Attributes
    ----------
    optics
        With the rays traced through the fitted air, and with dilution as an absorber.
    fixed_reference
        (ray, pixel): `reference` without the part of the dilution that is in `optics`.
    reference
        (ray, pixel): the given reference, times any dilution at the mode.
    dilution
        (ray,): that dilution at 500 nm.
    dilution_probability
        The probability that the spectra hold dilution, if they were tested for it.
    mode
        The white noise of the free species at the posterior mode, in the order of the priors.
    """

    optics: Optics
    noise: CorrelatedNoise
    errors: FittedErrors
    fixed_reference: np.ndarray
    reference: np.ndarray
    dilution: np.ndarray
    dilution_probability: float | None
    mode: np.ndarray


def select_components(occultation: xr.Dataset, options: Options) -> list[int]:
    """Return the components of the correlated noise. With none, there is no correction."""
    is_refracted = bool(occultation.attrs["refraction"])
    for name in ("dilution", "scintillation"):
        if getattr(options, name) and not is_refracted:
            raise ValueError(
                f"`{name}=True` needs refracted rays, but `refraction` is False. Pass "
                "refraction=True or refraction='traced'."
            )
    components = [] if get_scene_name(occultation) == "dark" else [BACKGROUND]
    if is_refracted and options.scintillation is not False:
        return [FLAT, LAYERS, TURBULENCE, *components]
    return components if _read_dilution(occultation, options) is False else [FLAT, *components]


def _read_dilution(occultation: xr.Dataset, options: Options) -> bool | None:
    """Return whether the spectra hold dilution, or None if they are to be tested for it."""
    is_straight = not occultation.attrs["refraction"]
    return False if options.dilution is None and is_straight else options.dilution


def is_ambiguous(dilution_probability: float | None) -> bool:
    """Return whether the spectra were tested for dilution, and did not decide it."""
    low, high = MIN_AMBIGUOUS_PROBABILITY, 1 - MIN_AMBIGUOUS_PROBABILITY
    return dilution_probability is not None and low < dilution_probability < high


def fit_correction(occultation: xr.Dataset, optics: Optics, options: Options) -> Correction | None:
    """Fit the correction that the occultation needs; return None if it needs none."""
    if not (components := select_components(occultation, options)):
        return None
    initial = _CorrectionFitter(occultation, optics, components)
    if (is_diluted := _read_dilution(occultation, options)) is not None:
        return initial.start_branch(is_diluted).converge(None)
    fitter, log_odds = initial.compare_branches()
    return fitter.converge(float(expit(log_odds)))


def check_undiluted(occultation: xr.Dataset, options: Options) -> None:
    """Raise if spectra whose rays are straight only by default hold refractive dilution."""
    refracted = occultation.assign_attrs(refraction="traced")
    optics = Optics(refracted, options, refracted.get("temperature"))
    fitter = _CorrectionFitter(refracted, optics, select_components(refracted, options))
    if (log_odds := fitter.compare_branches()[1]) > _MAX_LOG_ODDS_FOR_STRAIGHT_RAYS:
        raise ValueError(
            "The occultation has no `refraction` attribute or coordinate, so its rays would be "
            f"straight, but its spectra hold refractive dilution (log odds {log_odds:.0f}). Pass "
            "refraction='traced' for GOMOS data, refraction=True if `altitude` is that of the "
            "straight line of sight, or refraction=False to use straight rays anyway."
        )


class _CorrectionFitter:
    """Alternates between the profiles and the errors, linearised about the signal `self.signal`."""

    is_diluted: bool
    mode: np.ndarray
    densities: np.ndarray

    def __init__(self, occultation: xr.Dataset, optics: Optics, components: list[int]) -> None:
        self.occultation, self.optics, self.components = occultation, optics, components
        self.measured, sd, self.given_reference = unpack_spectra(occultation)
        self.weights = 1 / sd
        # Without dilution in the reference, aerosol substitutes for it, and the signal still fits.
        weights = 1 / np.hypot(sd, _INITIAL_SD)
        self._fit_profiles(WeightedSpectra(self.measured * weights, self.given_reference * weights))
        self.signal = self.given_reference * optics.compute_transmission(self.densities)
        self._trace_rays(optics.medians)
        self.noise, self.log_reference = self._build_typical_noise(), np.zeros(sd.shape)
        if BACKGROUND in components:  # its size varies too much to start from a typical one
            self._estimate_noise()
            self._reset_scintillation()

    def start_branch(self, is_diluted: bool) -> Self:
        """Return a copy that has begun to iterate, with dilution or without it."""
        fitter = copy(self)
        fitter.optics, fitter.is_diluted = copy(self.optics), is_diluted
        fitter._apply_dilution(self.optics.medians)
        # A background biases the first fit, and takes several iterations to separate from it.
        for _ in range(_BACKGROUND_ITERATIONS if BACKGROUND in self.components else 1):
            fitter._run_iteration()
        return fitter

    def compare_branches(self) -> tuple[Self, float]:
        """Return the more probable branch, and the posterior log odds of dilution."""
        diluted, undiluted = self.start_branch(True), self.start_branch(False)
        log_odds = diluted.compute_log_evidence() - undiluted.compute_log_evidence()
        if self.occultation.attrs["has_reference"]:
            log_odds += _LOG_PRIOR_ODDS_WITH_REFERENCE
        return diluted if log_odds >= 0 else undiluted, log_odds

    def compute_log_evidence(self) -> float:
        """Return Laplace's approximation to the log marginal likelihood, up to a constant."""
        residuals = self._linearize_signal()[2][..., None]
        log_likelihood = self.noise.compute_log_evidence(self.snr, self.weights, residuals).sum()
        jacobian = self.fit.compute_jacobian(self.mode)
        log_determinant = np.linalg.slogdet(np.eye(len(jacobian)) + jacobian @ jacobian.T)[1]
        return float(log_likelihood - (self.mode @ self.mode + log_determinant) / 2)

    def converge(self, dilution_probability: float | None) -> Correction:
        """Estimate the noise, and iterate until the mode stops moving."""
        for iteration in range(_MAX_ITERATIONS):
            if iteration < _TRACING_ITERATIONS:
                self._trace_rays(self.densities)
                self._apply_dilution(self.densities)
            if iteration == 0:
                self._estimate_noise()
                if is_ambiguous(dilution_probability):  # the flat factor covers both cases
                    sds = self.noise.parameters[:, FLAT]
                    sds[:] = np.hypot(sds, np.log(self.dilution.factor))
            previous_mode = self.mode
            errors = self._run_iteration()
            if iteration >= _TRACING_ITERATIONS - 1 and np.array_equal(self.mode, previous_mode):
                break
        reference = self.occultation["reference_transmission"].values * np.exp(self.log_reference)
        return Correction(
            self.optics,
            self.noise,
            errors,
            reference,
            reference * np.exp(-self.optics.compute_columns(self.densities)[:, -1:]),
            self.dilution.factor**self.is_diluted,
            dilution_probability,
            self.mode,
        )

    @property
    def snr(self) -> np.ndarray:
        """The signal over the sd of the independent noise."""
        return self.signal * self.weights

    def _run_iteration(self) -> FittedErrors:
        errors = self._marginalize_errors()
        data, gain = (self.measured - errors.background) * self.weights, errors.gain * self.weights
        start = self.mode
        self._fit_profiles(WeightedSpectra(data, gain, errors.column_map), start)
        # The fit has changed the errors too. Linearise about their mean given the new profiles.
        if BACKGROUND in self.components:
            self._backtrack_step(start, errors.log_factor)
        else:
            columns = self.fit.compute_columns(self.densities)
            self.signal = errors.gain * self.optics.attenuate(columns)
        columns, _, residuals = self._linearize_signal()
        log_factor = self.noise.condition(self.snr, self.weights, residuals)[:BACKGROUND].sum(
            axis=0
        )
        log_factor = np.clip(log_factor, -_MAX_LOG_FACTOR, _MAX_LOG_FACTOR) + self.log_reference
        self.signal = self.given_reference * np.exp(log_factor) * self.optics.attenuate(columns)
        return errors

    def _backtrack_step(self, start: np.ndarray, log_factor: np.ndarray) -> None:
        """Halve the step from `start` until it lowers the cost, and set `signal` there.

        The `ColumnMap` follows an additive error only locally, so a full step can overshoot.
        """
        log_factor = np.clip(log_factor, -_MAX_LOG_FACTOR, _MAX_LOG_FACTOR)
        gain, step = (
            self.given_reference * np.exp(self.log_reference + log_factor),
            self.mode - start,
        )

        def move_to(mode: np.ndarray) -> float:
            self.mode, self.densities = mode, self.fit.compute_densities(mode)
            self.signal = gain * self.optics.compute_transmission(self.densities)
            white = self.noise.whiten(
                self.snr, self.weights, self._linearize_signal()[2][..., None]
            )[0]
            return float((white**2).sum() + mode @ mode)

        initial_cost = move_to(start)
        if not any(move_to(start + step / 2**k) < initial_cost for k in range(_MAX_HALVINGS)):
            move_to(start)

    def _fit_profiles(self, spectra: WeightedSpectra, start: np.ndarray | None = None) -> None:
        self.fit = Fit(self.optics, spectra)
        self.mode = find_mode(self.fit, start)
        self.densities = self.fit.compute_densities(self.mode)

    def _trace_rays(self, densities: np.ndarray) -> None:
        try:
            self.optics.trace_paths(densities[self.optics.air_index])
            self.dilution = compute_dilution(self.occultation, self.optics, densities)
        except ValueError as error:
            if densities is self.optics.medians:
                raise
            raise ValueError(
                "The model does not fit the spectra: the rays cannot be traced through the fitted "
                "air. Check `transmission_sd` and `reference_transmission`, and mask any corrupted "
                "rays or bands with `transmission_validity`. Spikes need mask_outliers=True."
            ) from error

    def _apply_dilution(self, densities: np.ndarray) -> None:
        """Make an absorber of the part of the dilution that is linear in the air."""
        self.optics.set_dilution_weights(self.dilution.air_weights * self.is_diluted)
        linear_part = self.optics.compute_columns(densities)[:, -1:]
        self.log_reference = self.dilution.log_reference * self.is_diluted + linear_part

    def _estimate_noise(self) -> None:
        arrays = self.optics.altitude, self.snr, self.weights, self._build_regression()
        self._reset_scintillation()
        self.noise = self.noise.estimate(*arrays)

    def _reset_scintillation(self) -> None:
        """Set the noise to the typical one for the present dilution, but keep its background."""
        background_sds, self.noise = (
            self.noise.parameters[:, BACKGROUND],
            self._build_typical_noise(),
        )
        self.noise.parameters[:, BACKGROUND] = background_sds

    def _build_typical_noise(self) -> CorrelatedNoise:
        wavelength = self.occultation["wavelength"].values
        return CorrelatedNoise.build_typical(self.dilution, wavelength, self.components)

    def _linearize_signal(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the line densities, the log factor that gives `signal`, and the residuals.

        The residuals are those of the profiles with no error, to first order about `signal`.
        """
        columns = self.optics.compute_columns(self.densities)
        error_free_signal = self.given_reference * self.optics.attenuate(columns)
        log_factor = (
            np.log((self.signal + _TINY) / (error_free_signal + _TINY)) - self.log_reference
        )
        log_factor = np.clip(log_factor, -_MAX_LOG_FACTOR, _MAX_LOG_FACTOR)
        residuals = (self.measured - self.signal) * self.weights + self.snr * log_factor
        return columns, log_factor, residuals

    def _compute_jacobian(self, columns: np.ndarray) -> np.ndarray:
        """Return the derivative of `snr` in each line density, on (ray, pixel, absorber)."""
        return -self.snr[..., None] * self.optics.compute_pixel_sections(columns)

    def _build_regression(self) -> np.ndarray:
        """Return the input of `compute_log_evidence`, with a wide prior on each line density."""
        optics = self.optics
        columns, _, residuals = self._linearize_signal()
        jacobian = self._compute_jacobian(columns)
        scales = optics.compute_prior_scales(columns, 1.5)
        offsets = (optics.compute_columns(optics.medians) - columns) * scales.any(axis=-1)
        regressors, residuals = jacobian @ scales, residuals - np.matvec(jacobian, offsets)
        return np.concatenate([regressors, residuals[..., None]], axis=-1)

    def _marginalize_errors(self) -> FittedErrors:
        """Return the independent likelihood with the marginal one's gradient and curvature."""
        noise, snr, weights = self.noise, self.snr, self.weights
        columns, _, residuals = self._linearize_signal()
        means = noise.condition(snr, weights, residuals)
        log_factor, background = means[:BACKGROUND].sum(axis=0), means[BACKGROUND]
        explained = snr * log_factor + weights * background
        remainder = residuals - explained

        units = self.optics.compute_units(columns)
        jacobian = self._compute_jacobian(columns) * units[:, None]
        basis, singular_values, axes = np.linalg.svd(jacobian, full_matrices=False)
        # Upper triangular, so that a direction which the data hardly constrain is never amplified.
        root = np.linalg.qr(noise.whiten(snr, weights, basis)[0], mode="r")
        root *= np.sign(np.diagonal(root, axis1=1, axis2=2))[..., None]
        singular_values = singular_values + _TINY
        contraction = root * singular_values[:, None] / singular_values[..., None]
        change = axes.transpose(0, 2, 1) @ (contraction - np.eye(root.shape[1])) @ axes
        matrix = np.eye(units.shape[1]) + change * units[..., None] / units[:, None]
        column_map = ColumnMap(matrix, columns - np.matvec(matrix, columns))

        scores = np.vecmat(remainder, basis)
        offsets = np.linalg.solve(root.transpose(0, 2, 1), scores[..., None])[..., 0] - scores
        offset = np.matvec(basis, offsets)
        log_gain = self.log_reference + np.clip(log_factor, -_MAX_LOG_FACTOR, _MAX_LOG_FACTOR)
        if BACKGROUND in self.components:
            background = background - offset / np.where(weights, weights, np.inf)
        else:  # in the gain, so that the observed data stay as they are
            log_gain -= np.clip(offset / (snr + _TINY), -_MAX_LOG_OFFSET, _MAX_LOG_OFFSET)
        gain = self.given_reference * np.exp(log_gain)
        penalty = (remainder * explained).sum(axis=1)
        return FittedErrors(log_factor, gain, background, column_map, penalty)
