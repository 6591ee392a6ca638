"""Reads what identifies a run from a checkpoint of format version 1."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from pymc.step_methods.compound import BlockedStep

from pymc_inverse.model.variables import Point
from pymc_inverse.sampling.checkpoint.draws import read_columns
from pymc_inverse.sampling.checkpoint.identity import compare_options
from pymc_inverse.steps.base import Step

_DEFAULT_TUNE = 1000  # of PyMC's own steps
# Version 1 holds a step's attributes that are strings or numbers, so it lacks these when None.
_OPTIONS_THAT_CAN_BE_NONE = (
    *("thin", "beta", "scale", "n_steps", "step_size"),
    *("target_accept", "subchain", "n_replicas", "local"),
)


def compare_steps(saved: list[Any] | None, steps: list[BlockedStep]) -> list[str]:
    """Return a message for each difference in the steps' classes, variables and saved options."""
    expected = [(name, variables) for name, variables, _ in saved or ()]
    actual = [(type(step).__name__, [x.name for x in step.vars]) for step in steps]
    if actual != expected:
        return [f"step was {expected or None} and is now {actual or None}"]
    mismatches = []
    for (name, _, options), step in zip(saved or (), steps, strict=True):
        if isinstance(step, Step):
            options = dict.fromkeys(_OPTIONS_THAT_CAN_BE_NONE) | options
            current = {key: getattr(step, key, None) for key in options}
            current = {
                k: x if isinstance(x, str | int | float) else None for k, x in current.items()
            }
            mismatches += [f"{name}.{mismatch}" for mismatch in compare_options(options, current)]
    return mismatches


def read_last_draws(
    draws_path: Path, chains: Iterable[dict[str, Any] | None], tune: int | None
) -> tuple[list[Point], np.ndarray]:
    """Return the chains' last points with their log density and log likelihood, or NaN for either.

    `chains` holds each chain's saved state, and `tune` is the argument of `pmi.sample`.
    """
    points, densities = [], []
    for chain, saved in enumerate(chains):
        if saved is None:
            continue
        states = saved["step"].get("methods", [saved["step"]])
        counts = [state["progress"]["counts"] for state in states if "progress" in state]
        tune_count = counts[0][0] if counts else _DEFAULT_TUNE if tune is None else tune
        last_index = saved["draw_count"] - tune_count - 1
        point, values = saved["point"], [np.nan, np.nan]
        if "progress" in states[-1]:
            values[1] = _get_log_likelihood(states[-1])
        elif "potential" in states[-1] and last_index >= 0:
            stats = dict(_read_draw(draws_path, chain, last_index))
            # NUTS reports the density of its draw, but HamiltonianMC that of its proposal.
            values[0] = np.nan if "path_length" in stats else stats["model_logp"]
        elif "progress" in states[0] and last_index >= 1:
            # That step ran before the others, so it saw their values of the previous draw.
            others = [name for state in states[1:] for name in state["var_names"]]
            # Reversed, so that a variable takes precedence over a statistic of the same name.
            previous = dict(reversed(_read_draw(draws_path, chain, last_index - 1)))
            if previous.keys() >= {*others}:
                point = point | {name: previous[name] for name in others}
                values[1] = _get_log_likelihood(states[0])
        points.append(point)
        densities.append(values)
    return points, np.array(densities)


def _get_log_likelihood(state: dict[str, Any]) -> float:
    return float(state["progress"]["chain"]["state"]["values"][1])


def _read_draw(draws_path: Path, chain: int, index: int) -> list[tuple[str, Any]]:
    columns = sorted(read_columns(draws_path).items())
    return [(column.attrs["name"], column[chain, index].values) for _, column in columns]
