"""A filter's record of its updates, and its conversion to a DataTree."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from pymc_inverse.filters.base import FilterMethod, FilterState
from pymc_inverse.filters.outputs import FilterOutputs
from pymc_inverse.filters.update_data import Inputs
from pymc_inverse.model.coordinates import build_coordinates
from pymc_inverse.model.results import build_chain_dataset, build_dataset


class FilterRecord(NamedTuple):
    """The state and history of a `Filter`. `storage` maps its fields to the saved keys."""

    filter_states: list[FilterState]  # the prior and every update's, or only the latest
    input_history: list[Inputs]  # of every update, or only of the first
    times: list[Any]
    stats: list[dict[str, float]]
    moments: list[np.ndarray]
    latest_inputs: Inputs


def build_result(
    method: FilterMethod, outputs: FilterOutputs, record: FilterRecord, smooth: bool
) -> xr.DataTree:
    """Return the result. It uses a separate generator, so later updates are unaffected."""
    space, model = method.space, method.space.model
    rng = np.random.default_rng(len(record.times))
    dim = "update" if "time" in model.coords else "time"
    times = build_coordinates(dim, record.times)
    groups = {}
    if record.times:
        groups["filtered"] = outputs.build_history(record.moments, times)
        table = pd.DataFrame(record.stats)
        groups["updates"] = xr.Dataset({k: (dim, table[k].values) for k in table}, times)
    if record.times and smooth:
        moments = [record.moments[-1]] * len(record.times)
        if space.dynamics:
            samples = method.smooth(record.filter_states[1:], record.input_history, rng)
            moments = [outputs.compute_moments(sample) for sample in samples][::-1]
        groups["smoothed"] = outputs.build_history(moments, times)

    method.context.set(record.latest_inputs)
    draws = outputs.evaluate_draws(method.draw_posterior(record.filter_states[-1], rng))
    log_evidence = sum(stats["log_likelihood"] for stats in record.stats)
    groups["posterior"] = build_dataset(model, draws, ("chain", "draw"))
    keys = ["method"] if method.is_exact else ["method", "approximation"]
    groups["posterior"].attrs |= dict.fromkeys(keys, f"{method.name} filter")
    groups["sample_stats"] = build_chain_dataset({"log_marginal_likelihood": [float(log_evidence)]})
    if record.times:
        groups["observed_data"] = build_dataset(model, outputs.evaluate_observed())
    return xr.DataTree.from_dict({name: group for name, group in groups.items() if len(group)})
