"""The spectrally correlated errors of each ray, and the Kalman filter that integrates them out.

The log of a ray's signal is perturbed by a flat term, and by two Ornstein-Uhlenbeck processes in
the chromatic shift between the rays of two wavelengths: one for layered air (gravity waves), and a
short one for turbulence. A third process, in wavelength, is added to the signal: the background
that remains on an illuminated limb. All four are Markov, so the cost is linear in the pixels.
"""

import itertools
from functools import cached_property
from typing import Self

import numpy as np
from scipy.interpolate import CubicSpline
from scipy.special import softmax

from pymc_inverse.ops.compiled import jit_kernel
from pymc_inverse.ozone.fitting.dilution import Dilution, compute_dispersion

# The columns of `CorrelatedNoise.parameters`: the sd of each component, and one length.
FLAT, LAYERS, TURBULENCE, BACKGROUND, TURBULENCE_LENGTH = range(5)
_COMPONENT_COUNT = 4
# Correlation lengths: two in km of chromatic shift, and one in nm.
_LAYERS_LENGTH, _TYPICAL_TURBULENCE_LENGTH, _BACKGROUND_LENGTH = 1.0, 1e-3, 300.0
# The sd of the log of each parameter about its typical value, which is known to a factor of three.
_HYPERPRIOR_SD = np.log(3.0)
# Rays share their evidence about the parameters over this distance in km.
_POOLING_SD = 5.0
# In the log parameters. The data may fix the turbulence's variance over its length, but neither.
_SEARCH_DIRECTIONS = np.eye(5)[[BACKGROUND, TURBULENCE, TURBULENCE_LENGTH, LAYERS, FLAT]]
_SEARCH_DIRECTIONS[2, TURBULENCE] = 0.5
# Each sweep tries these offsets along each direction, times its own step.
_SWEEP_OFFSETS, _SWEEP_STEPS = np.linspace(-1.0, 1.0, 3), (1.8, 0.9, 0.45)
# With this relative weight a pixel has no influence, and its predictive variance keeps 8 digits.
_MASKED_WEIGHT, _MIN_PRECISION = 1e-4, 1e-12


class CorrelatedNoise:
    """The covariance of each ray's pixels, in units of their independent noise.

    Parameters
    ----------
    parameters
        (ray, 5), with the columns `FLAT` to `TURBULENCE_LENGTH`.
    displacement
        (ray,), as in `Dilution`.
    wavelength
        (pixel,), increasing.
    """

    def __init__(
        self, parameters: np.ndarray, displacement: np.ndarray, wavelength: np.ndarray
    ) -> None:
        self.parameters, self.displacement, self.wavelength = parameters, displacement, wavelength

    @classmethod
    def build_zero(cls, ray_count: int, wavelength: np.ndarray) -> Self:
        """Return the noise whose components all have an sd of zero."""
        parameters = np.zeros((ray_count, 5))
        parameters[:, TURBULENCE_LENGTH] = _TYPICAL_TURBULENCE_LENGTH
        return cls(parameters, np.zeros(ray_count), wavelength)

    @classmethod
    def build_typical(
        cls, dilution: Dilution, wavelength: np.ndarray, components: list[int]
    ) -> Self:
        """Return the noise with typical sds for `components`, and zero for the others."""
        # Air that is perturbed by a fixed fraction changes the signal in proportion to this.
        loss = np.clip(1 - dilution.factor, 0.0, 1.0)
        typical = {
            FLAT: np.hypot(0.1 * loss, 0.003),
            LAYERS: 0.1 * loss,
            TURBULENCE: 0.02 * np.sqrt(loss * (1 - loss)),
            BACKGROUND: 0.01,
        }
        parameters = cls.build_zero(len(loss), wavelength).parameters
        for component in components:
            parameters[:, component] = typical[component]
        return cls(parameters, dilution.displacement, wavelength)

    @cached_property
    def correlations(self) -> np.ndarray:
        """Each component's correlation with the previous pixel, on (ray, component, pixel)."""
        steps = np.abs(np.diff([compute_dispersion(self.wavelength), self.wavelength], prepend=0.0))
        shift = np.abs(self.displacement)[:, None] * steps[0]
        correlations = np.ones((len(shift), _COMPONENT_COUNT, len(self.wavelength)))
        correlations[:, LAYERS] = np.exp(-shift / _LAYERS_LENGTH)
        correlations[:, TURBULENCE] = np.exp(-shift / self.parameters[:, [TURBULENCE_LENGTH]])
        correlations[:, BACKGROUND] = np.exp(-steps[1] / _BACKGROUND_LENGTH)
        return correlations

    def scale(self, factors: np.ndarray) -> CorrelatedNoise:
        """Return the noise with `parameters` multiplied by `factors`."""
        scaled = CorrelatedNoise(self.parameters * factors, self.displacement, self.wavelength)
        if np.all(factors[..., TURBULENCE_LENGTH] == 1):
            scaled.correlations = self.correlations
        return scaled

    def whiten(
        self, snr: np.ndarray, weights: np.ndarray, vectors: np.ndarray, rays: slice = slice(None)
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Multiply `vectors`, on (ray, pixel, k), by the inverse Cholesky factor of the covariance.

        `snr` is the signal over the independent sd and `weights` is one over that sd, both on
        (ray, pixel). The filter's innovation sds and its gains are returned too.
        """
        variances = self.parameters[rays, :_COMPONENT_COUNT] ** 2
        arrays = snr, weights, variances, self.correlations[rays], vectors
        return _run_filter(*map(np.ascontiguousarray, arrays))

    def condition(self, snr: np.ndarray, weights: np.ndarray, residuals: np.ndarray) -> np.ndarray:
        """Return each component's mean given the `residuals`, on (component, ray, pixel)."""
        white, sds, gains = self.whiten(snr, weights, residuals[..., None])
        means = _run_smoother(snr, weights, self.correlations, white[..., 0] / sds, gains)
        return means * self.parameters.T[:_COMPONENT_COUNT, :, None] ** 2

    def compute_log_evidence(
        self, snr: np.ndarray, weights: np.ndarray, vectors: np.ndarray
    ) -> np.ndarray:
        """Return each ray's log density of ``vectors[..., -1]``, up to a constant.

        The other vectors are regressors, whose standard normal coefficients are integrated out.
        """
        white, sds, _ = self.whiten(snr, weights, vectors)
        gram = white.transpose(0, 2, 1) @ white + np.eye(white.shape[-1])
        pivots = np.diagonal(np.linalg.cholesky(gram), axis1=1, axis2=2)
        return -np.log(sds).sum(axis=1) - np.log(pivots[:, :-1]).sum(1) - pivots[:, -1] ** 2 / 2

    def compute_deleted_residuals(
        self, snr: np.ndarray, weights: np.ndarray, vectors: np.ndarray, is_masked: np.ndarray
    ) -> np.ndarray:
        """Return each pixel's standardised error of prediction from the ray's other pixels.

        `vectors` are as in `compute_log_evidence`. Masked pixels are predicted, but not predictors.
        """
        factors = np.where(is_masked, _MASKED_WEIGHT, 1.0)
        snr, weights = snr * factors, weights * factors
        white, sds, gains = self.whiten(snr, weights, vectors * factors[..., None])
        solved, diagonal = _apply_precision(snr, weights, self.correlations, white, sds, gains)
        # Woodbury's identity adds the regressors to the covariance.
        gram = white.transpose(0, 2, 1) @ white + np.eye(white.shape[-1])
        projected = solved[..., :-1] @ np.linalg.inv(gram[:, :-1, :-1])
        errors = solved[..., -1] - np.matvec(projected, gram[:, :-1, -1])
        diagonal = np.clip(diagonal - np.vecdot(projected, solved[..., :-1]), _MIN_PRECISION, 1.0)
        return errors / diagonal / np.sqrt(factors**2 + (1 / diagonal - 1))

    def estimate(
        self, altitude: np.ndarray, snr: np.ndarray, weights: np.ndarray, vectors: np.ndarray
    ) -> CorrelatedNoise:
        """Return the noise whose parameters fit the data, with these ones as the prior's medians.

        The log parameters move along each search direction in turn, to their posterior mean.
        """
        pooling = np.exp(-0.5 * ((altitude[:, None] - altitude) / _POOLING_SD) ** 2)
        is_active = self.parameters.any(axis=0)
        is_active[TURBULENCE_LENGTH] = is_active[TURBULENCE]
        directions = [x for x in _SEARCH_DIRECTIONS if is_active[x != 0].all()]
        noise, log_ratios = self, np.zeros(self.parameters.shape)
        for step, direction in itertools.product(_SWEEP_STEPS, directions):
            offsets, fine_offsets = step * _SWEEP_OFFSETS, step * np.linspace(-1.0, 1.0, 41)
            evidence = [
                noise.scale(np.exp(offset * direction)).compute_log_evidence(snr, weights, vectors)
                for offset in offsets
            ]
            log_density = pooling @ CubicSpline(offsets, evidence)(fine_offsets).T
            trials = log_ratios[:, None] + fine_offsets[:, None] * direction
            log_density -= 0.5 * ((trials / _HYPERPRIOR_SD) ** 2).sum(axis=-1)
            change = np.outer(softmax(log_density, axis=1) @ fine_offsets, direction)
            noise, log_ratios = noise.scale(np.exp(change)), log_ratios + change
        return noise

    def draw(self, rng: np.random.Generator) -> np.ndarray:
        """Return a draw of each component, on (component, ray, pixel)."""
        correlations = self.correlations.transpose(2, 1, 0)
        values = rng.standard_normal(correlations.shape)
        for pixel, correlation in enumerate(correlations[1:], 1):
            values[pixel] *= np.sqrt(1 - correlation**2)
            values[pixel] += correlation * values[pixel - 1]
        return values.transpose(1, 2, 0) * self.parameters.T[:_COMPONENT_COUNT, :, None]


@jit_kernel
def _run_filter(
    snr: np.ndarray,
    weights: np.ndarray,
    variances: np.ndarray,
    correlations: np.ndarray,
    vectors: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the standardised innovations of `vectors`, their sds, and the Kalman gains."""
    ray_count, pixel_count, vector_count = vectors.shape
    white, sds = np.empty_like(vectors), np.empty((ray_count, pixel_count))
    gains = np.empty((ray_count, pixel_count, _COMPONENT_COUNT))
    for ray in range(ray_count):
        covariance, means = np.diag(variances[ray]), np.zeros((vector_count, _COMPONENT_COUNT))
        for pixel in range(pixel_count):
            signal, weight, column = (
                snr[ray, pixel],
                weights[ray, pixel],
                correlations[ray, :, pixel],
            )
            decay = (column[0], column[1], column[2], column[3])
            loadings, gain = (signal, signal, signal, weight), gains[ray, pixel]
            variance = 1.0
            for i in range(_COMPONENT_COUNT):
                covariance[i, i] -= variances[ray, i]
                total = 0.0
                for j in range(_COMPONENT_COUNT):
                    covariance[i, j] *= decay[i] * decay[j]
                    total += covariance[i, j] * loadings[j]
                covariance[i, i] += variances[ray, i]
                gain[i] = total + variances[ray, i] * loadings[i]
                variance += gain[i] * loadings[i]
            sds[ray, pixel] = np.sqrt(variance)
            precision, inverse_sd = 1 / variance, 1 / sds[ray, pixel]
            for i in range(_COMPONENT_COUNT):
                for j in range(_COMPONENT_COUNT):
                    covariance[i, j] -= gain[i] * gain[j] * precision
            for i in range(_COMPONENT_COUNT):
                gain[i] *= precision
            for k in range(vector_count):
                innovation = vectors[ray, pixel, k]
                for i in range(_COMPONENT_COUNT):
                    innovation -= loadings[i] * decay[i] * means[k, i]
                for i in range(_COMPONENT_COUNT):
                    means[k, i] = decay[i] * means[k, i] + gain[i] * innovation
                white[ray, pixel, k] = innovation * inverse_sd
    return white, sds, gains


@jit_kernel
def _run_smoother(
    snr: np.ndarray,
    weights: np.ndarray,
    correlations: np.ndarray,
    innovations: np.ndarray,
    gains: np.ndarray,
) -> np.ndarray:
    """Return each component's conditional mean over its variance, by the disturbance smoother.

    `innovations` are divided by their variances.
    """
    ray_count, pixel_count = snr.shape
    means = np.empty((_COMPONENT_COUNT, ray_count, pixel_count))
    scores = np.empty((pixel_count, _COMPONENT_COUNT))
    for ray in range(ray_count):
        backward, forward = np.zeros(_COMPONENT_COUNT), np.zeros(_COMPONENT_COUNT)
        for pixel in range(pixel_count - 1, -1, -1):
            residual = innovations[ray, pixel]
            for i in range(_COMPONENT_COUNT):
                residual -= gains[ray, pixel, i] * backward[i]
            for i in range(_COMPONENT_COUNT):
                loading = weights[ray, pixel] if i == BACKGROUND else snr[ray, pixel]
                scores[pixel, i] = loading * residual
                means[i, ray, pixel] = backward[i] + scores[pixel, i]
                backward[i] = correlations[ray, i, pixel] * means[i, ray, pixel]
        for pixel in range(1, pixel_count):
            for i in range(_COMPONENT_COUNT):
                forward[i] = correlations[ray, i, pixel] * (forward[i] + scores[pixel - 1, i])
                means[i, ray, pixel] += forward[i]
    return means


@jit_kernel
def _apply_precision(
    snr: np.ndarray,
    weights: np.ndarray,
    correlations: np.ndarray,
    white: np.ndarray,
    sds: np.ndarray,
    gains: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the inverse covariance times the vectors that gave `white`, and its diagonal."""
    ray_count, pixel_count, vector_count = white.shape
    solved, diagonal = np.empty_like(white), np.empty((ray_count, pixel_count))
    product = np.empty(_COMPONENT_COUNT)
    for ray in range(ray_count):
        backward = np.zeros((vector_count, _COMPONENT_COUNT))
        covariance = np.zeros((_COMPONENT_COUNT, _COMPONENT_COUNT))  # of `backward`
        for pixel in range(pixel_count - 1, -1, -1):
            signal, inverse_sd = snr[ray, pixel], 1 / sds[ray, pixel]
            loadings = (signal, signal, signal, weights[ray, pixel])
            decay, gain = correlations[ray, :, pixel], gains[ray, pixel]
            for k in range(vector_count):
                residual = white[ray, pixel, k] * inverse_sd
                for i in range(_COMPONENT_COUNT):
                    residual -= gain[i] * backward[k, i]
                for i in range(_COMPONENT_COUNT):
                    backward[k, i] = decay[i] * (backward[k, i] + loadings[i] * residual)
                solved[ray, pixel, k] = residual
            variance = inverse_sd**2
            for i in range(_COMPONENT_COUNT):
                product[i] = 0.0
                for j in range(_COMPONENT_COUNT):
                    product[i] += covariance[i, j] * gain[j]
                variance += gain[i] * product[i]
            for i in range(_COMPONENT_COUNT):
                for j in range(_COMPONENT_COUNT):
                    change = loadings[i] * (loadings[j] * variance - product[j])
                    change -= product[i] * loadings[j]
                    covariance[i, j] = decay[i] * decay[j] * (covariance[i, j] + change)
            diagonal[ray, pixel] = variance
    return solved, diagonal
