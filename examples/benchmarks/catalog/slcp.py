"""The SLCP task of sbi-benchmark/sbibm, whose posterior has four curved modes of equal mass."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from catalog.posterior import Posterior, group_moments, read_records


def build_slcp() -> Posterior:
    record = read_records("sbibm_tasks.json")["slcp"]
    with pm.Model(model=None) as model:
        theta = pm.Uniform("theta", -3, 3, shape=5)
        sds = theta[2:4] ** 2
        correlation = np.eye(2) + (1 - np.eye(2)) * pt.tanh(theta[4])
        covariance = pt.outer(sds, sds) * correlation + 1e-6 * np.eye(2)
        observed = np.reshape(record["observation"], (4, 2))
        pm.MvNormal("y", theta[:2], cov=covariance, observed=observed)
        # The moments of theta check the masses of the modes, and these check their widths.
        pm.Deterministic("abs_theta", pt.abs(theta[2:4]))
    summaries = {f"{key[:-1]}[{key[-1]}]": value for key, value in record["reference"].items()}
    return Posterior(model, reference=group_moments(summaries))
