"""Any Python function as a PyTensor op."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from typing import Any

import numpy as np
from pytensor.gradient import DisconnectedType, grad_not_implemented
from pytensor.graph.basic import Apply, Variable

from pymc_inverse.ops.black_box.finite_differences import FiniteDifferences
from pymc_inverse.ops.black_box.gradient_check import check_derivatives
from pymc_inverse.ops.black_box.linearity import LinearityMonitor
from pymc_inverse.ops.black_box.python_call import PythonCall
from pymc_inverse.ops.black_box.solver import Solver
from pymc_inverse.ops.black_box.umbridge_client import UMBridgeClient
from pymc_inverse.runtime.validation import as_float_array, check_allocation

type Shape = int | Sequence[int]
type Graphs = Sequence[Variable]


class ForwardModel(PythonCall):
    """Turn a Python function of arrays into an op for use in a PyMC model.

    Parameters
    ----------
    function : callable
        Takes one NumPy array per input, and returns an array or a tuple of arrays. It may
        change its inputs and reuse its output buffer.
    shape : int, tuple of int, or list of tuples
        The shape of the output, or of each output.
    vjp : callable or True, optional
        ``vjp(*inputs, *cotangents)`` returns the gradient for each input. With ``True``,
        `function` returns ``(value, pullback)`` and ``pullback(*cotangents)`` gives the
        gradients, so that both can use one factorization.
    jvp : callable, optional
        ``jvp(*inputs, *tangents)`` returns the directional derivative of each output.
    fails_on : exception type or tuple of them, optional
        Exceptions that mean "no solution at this input". Like a NaN, they reject the proposal
        and are counted. Any other exception stops the run.
    finite_differences : bool or float, default False
        Get both derivatives from finite differences. With ``True`` the steps follow the solver's
        measured precision. A float is the relative step of forward differences.
    executor : concurrent.futures.Executor, optional
        Runs the solves of a finite-difference Jacobian in parallel.
    linear : bool, default False
        Declare that the function is linear in its first input, up to a constant offset, for exact
        draws, the Kalman filter and `SCAM`. A few extra solves verify that and the derivatives
        while the function is in use, and raise a ValueError on a mismatch.

    Examples
    --------
    >>> import numpy as np, pymc as pm, pymc_inverse as pmi
    >>> smooth = pmi.ForwardModel(lambda u: np.convolve(u, [0.5, 0.5], "valid"), shape=(2,))
    >>> with pm.Model():
    ...     u = pm.Normal("u", shape=3)
    ...     y = pm.Normal("y", smooth(u), 0.1, observed=[0.3, 0.5])
    """

    def __init__(
        self,
        function: Callable[..., Any],
        shape: Shape | Sequence[Sequence[int]],
        *,
        vjp: Callable[..., Any] | bool | None = None,
        jvp: Callable[..., Any] | None = None,
        fails_on: type[BaseException] | Sequence[type[BaseException]] = (),
        finite_differences: bool | float = False,
        executor: Executor | None = None,
        linear: bool = False,
    ) -> None:
        if not callable(function):
            raise TypeError(f"ForwardModel needs a function, not {type(function).__name__}.")
        if not (vjp is None or isinstance(vjp, bool) or callable(vjp)):
            raise TypeError(f"vjp must be a function or True, not {vjp!r}.")
        if jvp and not callable(jvp):
            raise TypeError(f"jvp must be a function, not {jvp!r}.")
        failures = tuple(fails_on) if isinstance(fails_on, Sequence) else (fails_on,)
        if not all(isinstance(e, type) and issubclass(e, BaseException) for e in failures):
            raise TypeError(f"fails_on takes exception classes, not {fails_on!r}.")
        if finite_differences and (vjp or jvp):
            raise ValueError("Pass either finite_differences or vjp and jvp, not both.")
        if executor is not None and not finite_differences:
            raise ValueError("executor runs finite differences; pass finite_differences=True.")
        if executor is not None and not hasattr(executor, "map"):
            raise TypeError(f"executor must be a concurrent.futures executor, not {executor!r}.")
        step = None if finite_differences is True else finite_differences
        self.solver = Solver(
            function,
            _read_shapes(shape),
            name=f"ForwardModel({getattr(function, '__name__', type(function).__name__)})",
            vjp=vjp,
            jvp=jvp,
            fails_on=failures,
            differences=FiniteDifferences(step, executor) if finite_differences else None,
        )
        monitor = LinearityMonitor(self.solver) if linear else None
        self.adjoint_routine = monitor.compute_gradient if monitor else self.solver.pull_back
        routine = monitor.compute_value if monitor else self.solver.compute_value
        super().__init__(routine, self.solver.shapes)
        self.has_vjp = bool(vjp or finite_differences)
        self.has_jvp = bool(jvp or finite_differences)
        self.linear_inputs = (0,) if linear else ()
        # Equal graphs merge only if they share these ops, and then share their solves.
        self._adjoints: dict[int, _Adjoint] = {}
        self._tangent = PythonCall(self.solver.push_forward, self.shapes)

    def __str__(self) -> str:
        return self.solver.name

    @classmethod
    def from_umbridge(
        cls, url: str, name: str, config: dict[str, Any] | None = None, **options: Any
    ) -> ForwardModel:
        """Wrap a model on a UM-Bridge server, with the derivatives that the server supports.

        An error that the model reports stops the run unless `fails_on` lists it; a lost
        connection or a protocol error always does. Other keywords go to `ForwardModel`.
        """
        client = UMBridgeClient(url, name, config or {})
        derivatives: dict[str, Any] = (
            {} if options.get("finite_differences") else client.get_derivatives()
        )
        return cls(client, client.output_shapes, **derivatives | options)

    def check_gradient(self, *inputs: Any, rtol: float = 1e-4, random_seed: int = 0) -> None:
        """Compare `vjp` and `jvp` with finite differences at the given inputs.

        Raises
        ------
        ValueError
            Naming each derivative that is wrong, for which input and output, and by how much.
        """
        if not (self.has_vjp or self.has_jvp):
            raise ValueError(f"{self} has no vjp or jvp to check.")
        arrays = [as_float_array(f"Input {i}", x) for i, x in enumerate(inputs)]
        rng = np.random.default_rng(random_seed)
        check_derivatives(self.solver, arrays, self.has_vjp, self.has_jvp, rtol, rng)

    def pullback(self, inputs: Graphs, outputs: Graphs, cotangents: Graphs) -> list[Variable]:
        """Apply the user's `vjp`."""
        if not self.has_vjp:
            advice = "Pass vjp= or finite_differences=True, or use a gradient-free step."
            return [grad_not_implemented(self, i, x, advice) for i, x in enumerate(inputs)]
        adjoint = self._adjoints.setdefault(len(inputs), _Adjoint(self, len(inputs)))
        return adjoint(*inputs, *_fill_disconnected(cotangents, outputs), return_list=True)

    def pushforward(self, inputs: Graphs, outputs: Graphs, tangents: Graphs) -> list[Variable]:
        """Apply the user's `jvp`."""
        if self.linear_inputs and len(inputs) == 1:
            values = self(*tangents, return_list=True)
            offsets = self(tangents[0].zeros_like(), return_list=True)
            return [value - offset for value, offset in zip(values, offsets, strict=True)]
        if not self.has_jvp:
            raise NotImplementedError(f"{self} has no jvp.")
        return self._tangent(*inputs, *_fill_disconnected(tangents, inputs), return_list=True)


class _Adjoint(PythonCall):
    """The vjp of a forward model. Its own pullback is the jvp, which is how PyTensor gets one."""

    def __init__(self, forward: ForwardModel, n_inputs: int) -> None:
        super().__init__(forward.adjoint_routine, range(n_inputs))
        self.forward = forward

    def __str__(self) -> str:
        return f"vjp of {self.forward}"

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        n_inputs, linear = len(self.shapes), bool(self.forward.linear_inputs)
        constant = linear and n_inputs == 1
        return [[i >= n_inputs or not constant] * n_inputs for i in range(len(node.inputs))]

    def pullback(self, inputs: Graphs, outputs: Graphs, cotangents: Graphs) -> list[Variable]:
        points = inputs[: len(self.shapes)]
        connected = self.connection_pattern(outputs[0].owner)[0][0]
        input_gradients = [
            grad_not_implemented(self, i, x) if connected else DisconnectedType()()
            for i, x in enumerate(points)
        ]
        return input_gradients + self.forward.pushforward(points, [], cotangents)


def _fill_disconnected(directions: Graphs, templates: Graphs) -> list[Variable]:
    return [
        x.zeros_like(dtype="float64") if isinstance(d.type, DisconnectedType) else d
        for d, x in zip(directions, templates, strict=True)
    ]


def _read_shapes(shape: Any) -> list[tuple[int, ...]]:
    is_list = isinstance(shape, Sequence) and any(isinstance(s, Sequence) for s in shape)
    items: Any = shape if is_list else [shape]
    shapes = [tuple(s) if isinstance(s, Sequence) else (s,) for s in items]
    if not all(isinstance(n, int | np.integer) and n >= 0 for s in shapes for n in s):
        raise ValueError(
            f"shape must be a tuple of sizes, or a list of them for several outputs, not {shape!r}."
        )
    shapes = [tuple(map(int, s)) for s in shapes]
    check_allocation(f"An output of shape {shape}", sum(map(math.prod, shapes)))
    return shapes
