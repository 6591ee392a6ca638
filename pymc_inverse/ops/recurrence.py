"""A linear recurrence with a small state, as an op."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import DisconnectedType
from pytensor.graph.basic import Apply
from pytensor.graph.op import Op
from pytensor.link.numba.dispatch.basic import numba_njit, register_funcify_default_op_cache_key
from pytensor.tensor import TensorLike


class Recurrence(Op):
    """Solve ``x[k + 1] = A[k] @ x[k] + b[k + 1]`` from ``x[0] = b[0]``, or the transposed system.

    The inputs are upper triangular transitions `A` of shape (order, order, n - 1), or
    (order, order, 1) if all are equal, and `b` of shape (batch, order, n).
    """

    __props__ = ("order", "transposed")
    linear_inputs: tuple[int, ...] = (1,)

    def __init__(self, order: int, transposed: bool = False) -> None:
        self.order, self.transposed = order, transposed

    def make_node(self, transitions: TensorLike, forcing: TensorLike) -> Apply:
        """Work in double precision, since rounding accumulates along the recurrence."""
        inputs = [pt.as_tensor(x, ndim=3).astype("float64") for x in (transitions, forcing)]
        return Apply(self, inputs, [inputs[1].type()])

    def perform(self, node: Apply, inputs: Sequence[np.ndarray], outputs: list) -> None:
        """Run the loop in Python."""
        outputs[0][0] = self.build_loop()(*inputs)

    def infer_shape(self, node: Apply, shapes: list) -> list:
        """Return the shape of the forcing."""
        return [shapes[1]]

    def pullback(self, inputs: Sequence, outputs: Sequence, cotangents: Sequence) -> list:
        """Solve the transposed system."""
        adjoint = Recurrence(self.order, not self.transposed)(inputs[0], cotangents[0])
        later, earlier = (outputs[0], adjoint) if self.transposed else (adjoint, outputs[0])
        outer = later[:, :, None, 1:] * earlier[:, None, :, :-1] * self.get_upper_mask()
        shared = inputs[0].type.broadcastable[2]
        return [outer.sum((0, 3))[..., None] if shared else outer.sum(0), adjoint]

    def pushforward(self, inputs: Sequence, outputs: Sequence, tangents: Sequence) -> list:
        """Solve the same system, forced by the change in both inputs."""
        states = outputs[0]
        change, forcing = tangents
        if isinstance(forcing.type, DisconnectedType):
            forcing = pt.zeros_like(inputs[1])
        if not isinstance(change.type, DisconnectedType):
            change = change * self.get_upper_mask()
            if self.transposed:
                forcing = forcing[..., :-1].inc((change * states[:, :, None, 1:]).sum(1))
            else:
                forcing = forcing[..., 1:].inc((change * states[:, None, :, :-1]).sum(2))
        return [self(inputs[0], forcing)]

    def get_upper_mask(self) -> np.ndarray:
        """Return a mask of the transitions' entries that are read."""
        return np.triu(np.ones((self.order, self.order)))[..., None]

    def build_loop(self) -> Callable:
        """Return the solver, in a form that Numba unrolls for this order."""
        order, transposed = self.order, self.transposed

        def solve(transitions: np.ndarray, forcing: np.ndarray) -> np.ndarray:
            states = forcing.copy()
            n = states.shape[2]
            stride = min(transitions.shape[2] - 1, 1)
            for row in range(states.shape[0]):
                for step in range(n - 1):
                    k = n - 2 - step if transposed else step
                    for i in range(order):
                        for j in range(i, order):
                            entry = transitions[i, j, k * stride]
                            if transposed:
                                states[row, j, k] += entry * states[row, i, k + 1]
                            else:
                                states[row, i, k + 1] += entry * states[row, j, k]
            return states

        return solve


@register_funcify_default_op_cache_key(Recurrence)
def _funcify_recurrence(op: Recurrence, **kwargs: Any) -> tuple[Callable, int]:
    return numba_njit(op.build_loop()), 1  # a cache version: increment it if the loop changes
