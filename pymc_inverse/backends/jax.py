"""Graphs of one flat vector, mapped over rows by JAX. Importing this module imports JAX."""

import jax
import numpy as np
from pymc.sampling.jax import get_jaxified_graph
from pytensor.graph.basic import Variable

from pymc_inverse.backends.base import INVERSE_TEMPERATURE, Context
from pymc_inverse.runtime.parallel import RowFunction, RowResults


class JaxBatch(RowFunction):
    """Evaluates a batch in one call, on JAX's default device."""

    block_size = 2**62
    holds_gil = False

    def __init__(self, x: Variable, context: Context, graphs: list[Variable]) -> None:
        super().__init__()
        self.context = context
        function = get_jaxified_graph([x, INVERSE_TEMPERATURE, *context.variables.values()], graphs)
        self._mapped = jax.jit(jax.vmap(function, (0, None, *[None] * len(context.variables))))

    def evaluate_rows(self, points: np.ndarray, power: float, width: int) -> RowResults:
        """Evaluate rows, padded to one of a few counts because JAX compiles again for each."""
        count = len(points)
        padded = np.pad(points, [(0, -count % 2 ** max(count.bit_length() - 2, 0)), (0, 0)], "edge")
        first, second, *vectors = self._mapped(padded, power, *self.context.values)
        flat = np.array(vectors[0])[:count] if vectors else np.empty((count, 0))
        return np.array([first, second])[:, :count], flat
