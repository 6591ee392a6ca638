"""The record of one benchmark posterior, and access to the published data."""

import json
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pymc as pm
from numpy.typing import ArrayLike

# The data do not ship with the project; they are in a directory beside the repository.
DATA_DIRECTORY = Path(__file__).resolve().parents[4] / "shared" / "data" / "benchmarks"


class Moments(NamedTuple):
    """The published means and sds of a flattened variable, and their number of draws."""

    mean: np.ndarray
    sd: np.ndarray
    draw_count: int


@dataclass(frozen=True, eq=False)
class Posterior:
    """A model, with initial values for the peers and the published moments of its variables.

    A variable that `initial_values` omits starts at the sampler's default, with its jitter.
    `get_solve_count` is set for a black box, which has no gradient.
    """

    model: pm.Model
    initial_values: dict[str, ArrayLike] = field(default_factory=dict)
    reference: dict[str, Moments] = field(default_factory=dict)
    get_solve_count: Callable[[], int] | None = None

    @property
    def variable_names(self) -> list[str]:
        """The measured variables: the unknowns, with each field in place of its white noise."""
        names = {x.name for x in self.model.unobserved_RVs}
        return sorted(name for name in names if not name.endswith(("_white_", "__", "predicted")))


def read_records(file_name: str) -> dict[str, Any]:
    """Return the contents of a JSON file in `DATA_DIRECTORY`."""
    return json.loads((DATA_DIRECTORY / file_name).read_text())


def group_moments(summaries: dict[str, dict[str, float]]) -> dict[str, Moments]:
    """Return the moments by variable, from scalar summaries with keys such as "beta[1]"."""
    groups = defaultdict(list)
    for key, summary in summaries.items():
        groups[key.partition("[")[0]].append(summary)
    return {
        name: Moments(
            np.array([summary["mean"] for summary in group]),
            np.array([summary["sd"] for summary in group]),
            group[0]["n_draws"],
        )
        for name, group in groups.items()
    }
