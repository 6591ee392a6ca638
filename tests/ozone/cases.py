"""Small simulated occultations."""

import arviz as az
import numpy as np

from pymc_inverse import ozone
from pymc_inverse.ozone.fitting.dilution import compute_dispersion
from pymc_inverse.ozone.models import Inversion
from pymc_inverse.ozone.optics import Options
from tests.support import assert_mean

SPECIES = ["O3", "NO2", "NO3", "aerosol", "air"]
QUIET = {"chains": 2, "cores": 1, "quiet": True, "random_seed": 0}


def simulate_small(seed=0, altitude=(14, 19, 22, 26, 31, 35, 42, 50), pixel_count=60, **options):
    options = {"wavelength": np.linspace(250, 690, pixel_count), "random_seed": seed} | options
    return ozone.simulate(options.pop("atmosphere", "prior"), altitude=altitude, **options)


def invert(occultation, method="joint", **options):
    return Inversion(occultation, method, Options(**options))


def compute_scores(result, occultation, name="O3"):
    """Return the errors in posterior sds."""
    logs = np.log(result.posterior[name])
    error = logs.mean(("chain", "draw")) - np.log(occultation[f"true_{name}"])
    return (error / logs.std(("chain", "draw"))).values


def assert_same_posterior(actual, reference, name="O3"):
    draws = np.log(reference.posterior[name])
    mean = draws.mean(("chain", "draw"))
    for statistic, expected in [
        (lambda x: x, draws),
        (lambda x: (x - mean) ** 2, (draws - mean) ** 2),
    ]:
        assert_mean(
            statistic(np.log(actual.posterior[name])),
            expected.mean(("chain", "draw")).values,
            reference_error=az.mcse(expected).values,
            min_ess=50,
        )


def build_dense_covariances(noise, ray):
    """Return the covariance of each component of a `CorrelatedNoise` on one ray."""
    *sds, length = noise.parameters[ray]
    shift = noise.displacement[ray] * compute_dispersion(noise.wavelength)
    positions = np.array([0 * shift, shift, shift / length, noise.wavelength / 300])
    distances = np.abs(positions[:, None] - positions[..., None])
    return np.square(sds)[:, None, None] * np.exp(-distances)
