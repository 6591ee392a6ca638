"""The binned spectra that propose moves, and the exactness of what is then accepted."""

import pickle

import cloudpickle
import numpy as np
import pytest

from pymc_inverse import ozone
from pymc_inverse.mcmc import delayed_acceptance as delayed
from pymc_inverse.ozone import sampler
from pymc_inverse.ozone.binning import build_binned_arrays
from tests.ozone.cases import QUIET, assert_same_posterior, invert, simulate_small

WIDE = simulate_small(pixel_count=500)


def is_binned(result):
    return "binned" in result.posterior.attrs["method"]


def build_biased_bins(fit, mode):
    """Bins that overstate the noise on one ray, so that their own posterior is too wide."""
    arrays = build_binned_arrays(fit, mode)
    arrays["sd"][3] = 1.6
    return arrays


@pytest.mark.filterwarnings("ignore:The chains have not converged")
@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"resolution": 3.0}], ids=str)
def test_most_moves_on_the_bins_are_accepted(options):
    rng = np.random.default_rng(0)
    noise, reference = 0.01 * np.geomspace(5, 1, 500), rng.uniform(0.5, 1, (8, 500))
    data = simulate_small(pixel_count=500, noise=noise, reference_transmission=reference, **options)
    data["transmission"] = data["transmission"].where(rng.random((8, 500)) > 0.05)
    data["transmission"][3], data["transmission"][:, 100:120] = np.nan, np.nan
    actual = ozone.retrieve(data, draws=100, **QUIET, **options)
    stats = actual.sample_stats
    assert is_binned(actual) and stats["accepted"].mean() > 0.6
    assert stats["n_coarse_evals"].sum() > 2 * stats["n_evals"].sum()
    assert {"step_size", "diverging"} <= set(stats)


@pytest.mark.filterwarnings("ignore:The chains have not converged")
@pytest.mark.slow
def test_poor_bins_are_not_used(monkeypatch):
    monkeypatch.setattr(sampler, "build_binned_arrays", build_biased_bins)
    assert not is_binned(ozone.retrieve(WIDE, draws=10, **QUIET))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The chains have not converged")  # the test has its own floor
def test_the_posterior_is_that_of_all_pixels_even_with_poor_bins(monkeypatch):
    # One ray's noise shows in its line density. Between so few rays, the profiles' is the prior's.
    names = ["O3", "aerosol", "O3_line_density"]
    options = QUIET | {"draws": 2500, "var_names": names}
    good = ozone.retrieve(WIDE, **options)
    monkeypatch.setattr(sampler, "build_binned_arrays", build_biased_bins)
    unbinned = ozone.retrieve(WIDE, **options | {"random_seed": 1})
    monkeypatch.setattr(sampler, "_MAX_MISMATCH", np.inf)
    poor = ozone.retrieve(WIDE, **options | {"random_seed": 2})
    assert list(map(is_binned, (good, unbinned, poor))) == [True, False, True]
    for actual in (good, poor):
        for name in names:
            assert_same_posterior(actual, unbinned, name)
    monkeypatch.setattr(delayed, "compute_acceptance", lambda _: 1.0)  # a planted bug
    unchecked = ozone.retrieve(WIDE, **options)
    with pytest.raises(AssertionError, match=r"^(?!least ESS)"):
        assert_same_posterior(unchecked, unbinned, "O3_line_density")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The chains have not converged")
def test_a_spawned_worker_can_rebuild_the_step():
    inversion = invert(WIDE)
    step = sampler.tune_sampler(inversion, None, None, np.random.default_rng(0)).step
    copy, positions = pickle.loads(cloudpickle.dumps(step)), []
    for each in (step, copy):
        each.setup_chain(np.random.default_rng(0), 0, 3)
        point = step.problem.block.example_point
        for _ in range(3):
            point, _ = each.step(point)
        positions.append(each.chain.state.position)
    np.testing.assert_allclose(*positions)
