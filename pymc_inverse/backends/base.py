"""The inputs that compiled graphs have besides the flat vector, on every backend."""

from collections.abc import Mapping

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pymc_inverse.graph.cache import NO_CACHE, GraphCache

# The exponent of the likelihood in a tempered density.
INVERSE_TEMPERATURE = pt.dscalar("power")
# The name of the PyMC rewrite that turns a failed parameter check into zero density.
CHECKS_TO_SWITCHES = "local_check_parameter_to_ninf_switch"


class Context:
    """The current values of the variables outside a block, and the cache of its model."""

    def __init__(self, variables: Mapping[str, Variable], cache: GraphCache = NO_CACHE) -> None:
        self.variables, self.cache = dict(variables), cache
        self.values: list[np.ndarray] = []
        self.version = 1  # a compiled function that has not read the context has version 0
        self._bytes: list[bytes] = []

    def update(self, point: Mapping[str, np.ndarray]) -> bool:
        """Read the values from `point`, and return whether any has changed."""
        current = [np.asarray(point[name]).tobytes() for name in self.variables]
        if current == self._bytes:
            return False
        self.set([np.array(point[name], dtype=x.dtype) for name, x in self.variables.items()])
        self._bytes = current
        return True

    def set(self, values: list[np.ndarray]) -> None:
        """Replace the values by arrays of matching dtypes, in the order of `variables`."""
        self.values, self._bytes = values, []
        self.version += 1
