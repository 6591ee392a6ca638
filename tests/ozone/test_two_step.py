import numpy as np
from scipy import stats

from pymc_inverse import ozone
from tests.ozone.cases import SPECIES, invert, simulate_small


def fit_lines(occultation):
    return invert(occultation, "two_step").lines


def test_line_density_errors_match_covariance():
    rays = np.linspace(18, 45, 200)
    occultation = simulate_small(atmosphere=None, altitude=rays, pixel_count=200, noise=0.003)
    fit = fit_lines(occultation)
    errors = fit.fitted - np.transpose([occultation[f"true_{x}_line_density"] for x in SPECIES])
    sds = np.sqrt(np.diagonal(fit.covariance, axis1=1, axis2=2))
    correlation = fit.covariance / sds[:, None] / sds[:, :, None]
    white = np.linalg.solve(np.linalg.cholesky(correlation), (errors / sds)[..., None])
    assert stats.kstest(white.ravel(), "norm").pvalue > 1e-3
    assert np.abs(correlation - np.eye(5)).max() > 0.9  # so the sds alone would not do
    assert (fit.fitted < 0).any()
    np.testing.assert_allclose(np.matvec(fit.roots, fit.fitted), fit.whitened, atol=1e-6)


def test_dark_and_masked_rays_have_no_fit():
    occultation = simulate_small(altitude=[1, 30, 40], wavelength=np.linspace(250, 400, 50))
    occultation["transmission"][1] = np.nan
    fit = fit_lines(occultation)
    assert not fit.roots[1].any() and np.isnan(fit.fitted[:2]).all()
    # NO3 does not absorb in this band.
    np.testing.assert_array_equal(np.isnan(fit.fitted[2]), [name == "NO3" for name in SPECIES])


def test_fewer_pixels_than_species_constrain_only_their_sums():
    fit = fit_lines(ozone.simulate(altitude=[25], wavelength=[450, 600], random_seed=0))
    assert np.linalg.matrix_rank(fit.roots[0] / np.abs(fit.roots[0]).max(axis=0)) == 2
    assert np.isnan(fit.fitted).all()
