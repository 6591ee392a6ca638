"""The graph of a compiled entry point, whose constants become inputs."""

from collections.abc import Sequence

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.compile.aliasing import Supervisor
from pytensor.graph.basic import Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.replace import graph_replace
from pytensor.tensor.basic import tensor_from_scalar

from pymc_inverse.backends.base import INVERSE_TEMPERATURE

VECTOR_POSITION = 2  # among the outputs, after the two scalars


class EntryGraph(FunctionGraph):
    """Two scalars and an optional vector, as a function of `x` and of the table's arrays.

    The inputs are `x`, the inverse temperature as a scalar, the memory for the vector
    (`destination`), `table_inputs`, and then one for each array in `constants`.
    """

    def __init__(
        self, x: Variable, table_inputs: Sequence[Variable], outputs: Sequence[Variable]
    ) -> None:
        power = ps.float64("power")
        outputs = graph_replace(
            list(outputs), {INVERSE_TEMPERATURE: tensor_from_scalar(power)}, strict=False
        )
        super().__init__([x, power, pt.dvector("destination"), *table_inputs], outputs, clone=True)
        self.destination = self.inputs[2]
        self.constants: list[np.ndarray] = []
        self.attach_feature(Supervisor(self.inputs))

    def add_constant(self, value: np.ndarray) -> Variable:
        """Return a new input, whose value is `value` at every call."""
        variable = pt.tensor(dtype=value.dtype.name, shape=value.shape)
        variable.tag.transposed = value.ndim > 1 and value.flags.f_contiguous
        self.constants.append(np.asarray(value.T if variable.tag.transposed else value, order="C"))
        self.add_input(variable)
        self._supervisor.protected.append(variable)
        return variable
