import arviz as az
import numpy as np
import pytest

import pymc_inverse as pmi
from tests.support import assert_mean, get_shared_file

# The published relative errors are under 0.01% for 26 usable means, and over 0.08% for the rest.
# Those depend on far tails that a run of this length rarely visits; see docs/benchmarks.md.
MAX_PUBLISHED_RELATIVE_ERROR = 1e-4
# The problem's symmetry makes these two means equal, but in this transcription they differ.
MISTRANSCRIBED_INDICES = [1, 8]


def read_table(name):
    path = get_shared_file(f"benchmarks/aristoff_bangerth_{name}.csv")
    return np.genfromtxt(path, delimiter=",", names=True)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_default_run_matches_well_determined_means(seed):
    published = read_table("posterior_means")
    mean, error = published["posterior_mean"], published["two_sigma_of_mean"] / 2
    is_tested = error / mean < MAX_PUBLISHED_RELATIVE_ERROR
    is_tested[MISTRANSCRIBED_INDICES] = False
    assert is_tested.sum() == 26

    model = pmi.problems.aristoff_bangerth(read_table("measurements")["z_hat"])
    idata = pmi.sample(
        2500, chains=2, model=model, var_names=["theta"], random_seed=seed, quiet=True
    )
    theta = idata.posterior["theta"].values[..., is_tested]
    assert_mean(theta, mean[is_tested], reference_error=error[is_tested])
    assert np.max(az.mcse(theta, chain_axis=0, draw_axis=1) / mean[is_tested]) < 0.02
