"""Delayed acceptance on a 65 x 65 Darcy problem, against its kernel alone and tinyDA's MLDA.

The coarse level is 17 x 17. See black_boxes.py for tinyDA's environment.
"""

from functools import partial

import black_boxes
import pymc as pm
import table
from measure import QUIET
from solvers import Darcy2D

import pymc_inverse as pmi


def sample_delayed_acceptance(seed):
    coarse = black_boxes.build_model(Darcy2D(17), Darcy2D(65).simulate_data())
    return pm.sample(
        400, tune=200, step=pmi.DelayedAcceptance(coarse), chains=2, random_seed=seed, **QUIET
    )


def sample_pcn(seed):
    return pm.sample(400, tune=200, step=pmi.PCN(), chains=2, random_seed=seed, **QUIET)


if __name__ == "__main__":
    samplers = {"delayed-pcn": sample_delayed_acceptance, "pcn": sample_pcn}
    run = partial(black_boxes.run_method, samplers=samplers)
    methods = [*samplers, "tinyda-mlda"]
    table.main(__doc__, ["darcy-65x65"], methods, run, "delayed-pcn", black_boxes.add_peer_option)
