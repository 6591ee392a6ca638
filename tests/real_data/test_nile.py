from pathlib import Path

import numpy as np

import pymc_inverse as pmi
from tests.support import STEPS, assert_moments, parametrize_steps, sample_step

# From statsmodels 0.15.0; public domain.
SMOOTHER = np.genfromtxt(
    Path(__file__).with_name("nile_kalman_statsmodels.csv"), delimiter=",", names=True
)


@parametrize_steps(
    {name: STEPS[name] for name in ["pcn", "scam", "scam-textbook", "slice", "hmc"]}, ["pcn"]
)
def test_posterior_matches_the_published_smoother(make_step):
    with pmi.problems.nile():
        level = sample_step(make_step()).posterior["level"]
    assert_moments(level, SMOOTHER["smoothed_mean"], SMOOTHER["smoothed_var"], min_ess=500)
