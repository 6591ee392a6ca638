"""Compiles graphs as the samplers do, and evaluates them without rewrites for comparison."""

from unittest import mock

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.compile.mode import Mode
from pytensor.graph.rewriting.db import RewriteDatabaseQuery

from pymc_inverse.backends import numba
from pymc_inverse.backends.base import CHECKS_TO_SWITCHES, INVERSE_TEMPERATURE, Context
from pymc_inverse.runtime.target import call_function

POWER = 0.7


class Comparison:
    """Two scalars and a vector in `x`, compiled and plain."""

    def __init__(self, x, scalars, vector):
        with mock.patch.object(
            numba, "_compile_to_address", wraps=numba._compile_to_address
        ) as spy:
            self.compiled = numba.CompiledGraph(x, Context({}), scalars, vector)
        self.ops = [node.op for node in spy.call_args.args[0].toposort()]
        self.plain = pytensor.function(
            [x, INVERSE_TEMPERATURE],
            [*(pt.as_tensor(y) for y in scalars), vector],
            mode=Mode("py", RewriteDatabaseQuery(include=[CHECKS_TO_SWITCHES])),
            on_unused_input="ignore",
        )

    @classmethod
    def from_scalar(cls, x, value):
        return cls(x, (value, 0.0), pt.grad(value, x))

    @property
    def op_names(self):
        return [type(op).__name__ for op in self.ops]

    def evaluate_both(self, point):
        """Return the compiled and the plain outputs, each concatenated."""
        with np.errstate(all="ignore"):
            expected = np.hstack(self.plain(point, POWER))
        vector = np.full(len(expected) - 2, 1234.5)
        scalars = call_function(self.compiled.get_function(), point.copy(), vector, POWER)
        return np.hstack([scalars, vector]), expected

    def assert_agreement(self, point, rtol=1e-11):
        actual, expected = self.evaluate_both(point)
        scale = np.abs(expected[2:][np.isfinite(expected[2:])]).max(initial=0)
        np.testing.assert_allclose(actual, expected, rtol=rtol, atol=1e-13 * scale)
