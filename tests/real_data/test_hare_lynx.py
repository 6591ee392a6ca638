import json

import numpy as np
import pymc as pm
import pytest
from scipy.integrate import odeint

import pymc_inverse as pmi
from tests.support import STEPS, assert_moments, get_shared_file, parametrize_steps, sample_step


@parametrize_steps({name: STEPS[name] for name in ["scam", "adaptive", "dram", "pcn"]}, quick=[])
@pytest.mark.filterwarnings("ignore::scipy.integrate.ODEintWarning", "ignore::RuntimeWarning")
def test_posterior_matches_posteriordb(make_step):
    stored = json.loads(get_shared_file("benchmarks/posteriordb_references.json").read_text())
    data, reference = stored["hudson_lynx_hare-lotka_volterra"].values()

    def solve_populations(theta, start):
        a, b, c, d = theta.tolist()

        def compute_rates(z, t):
            hare, lynx = z.tolist()
            return (a - b * lynx) * hare, (d * hare - c) * lynx

        path, report = odeint(compute_rates, start, [0, *data["ts"]], rtol=1e-6, full_output=True)
        return path if report["message"] == "Integration successful." else np.nan

    with pm.Model():
        theta = pm.TruncatedNormal("theta", [1, 0.05, 1, 0.05], [0.5, 0.05, 0.5, 0.05], lower=0)
        start = pm.LogNormal("z_init", np.log(10), 1, shape=2)
        sigma = pm.LogNormal("sigma", -1, 1, shape=2)
        path = pmi.ForwardModel(solve_populations, shape=(21, 2))(theta, start)
        pm.LogNormal("y", pm.math.log(path), sigma, observed=[data["y_init"], *data["y"]])
        posterior = sample_step(make_step(), draws=400, tune=300).posterior
    draws = np.concatenate([posterior[name] for name in ["theta", "z_init", "sigma"]], axis=-1)
    mean, sd = np.array([(entry["mean"], entry["sd"]) for entry in reference.values()]).T
    assert_moments(draws, mean, sd**2)
