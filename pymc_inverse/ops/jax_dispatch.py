"""JAX versions of the ops. Importing this module imports JAX, so only a JAX compilation does."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import signal
from pytensor.link.jax.dispatch import jax_funcify

from pymc_inverse.ops.compiled.stepping import STAGE_WEIGHT
from pymc_inverse.ops.convolution import Correlate
from pymc_inverse.ops.fourier import Hartley
from pymc_inverse.ops.kernel_op import KernelOp
from pymc_inverse.ops.matrix import SparseProduct
from pymc_inverse.ops.recurrence import Recurrence
from pymc_inverse.ops.solve import Factorise, Solve

# XLA's direct convolution is slow on a CPU, so all but the smallest kernels go through an FFT.
MAX_DIRECT_TAPS = 9


@jax_funcify.register(Hartley)
def _funcify_hartley(op: Hartley, **kwargs: Any) -> Callable:
    return lambda x: op.from_fft(jnp.fft.fftn, x)


@jax_funcify.register(Recurrence)
def _funcify_recurrence(op: Recurrence, **kwargs: Any) -> Callable:
    def advance(state: jax.Array, step: tuple[jax.Array, jax.Array]) -> tuple[Any, Any]:
        state = state @ (step[0] if op.transposed else step[0].T) + step[1]
        return state, state

    def solve(transitions: jax.Array, forcing: jax.Array) -> jax.Array:
        steps = jnp.moveaxis(forcing[..., ::-1] if op.transposed else forcing, 2, 0)
        matrices = jnp.moveaxis(transitions * op.get_upper_mask(), 2, 0)
        matrices = jnp.broadcast_to(matrices, (len(steps) - 1, op.order, op.order))
        matrices = matrices[::-1] if op.transposed else matrices
        states = jax.lax.scan(advance, steps[0], (matrices, steps[1:]))[1]
        states = jnp.moveaxis(jnp.concatenate([steps[:1], states]), 0, 2)
        return states[..., ::-1] if op.transposed else states

    return solve


@jax_funcify.register(SparseProduct)
def _funcify_sparse_product(op: SparseProduct, **kwargs: Any) -> Callable:
    data, columns, starts, shape = op.tables
    rows = np.repeat(np.arange(shape[0]), np.diff(starts))
    sources, targets = (rows, columns) if op.transposed else (columns, rows)

    def multiply_sparse(vector: jax.Array, *tables: jax.Array) -> jax.Array:
        return jnp.zeros(op.output_shape).at[targets].add(data * jnp.asarray(vector)[sources])

    return multiply_sparse


@jax_funcify.register(Correlate)
def _funcify_correlate(op: Correlate, **kwargs: Any) -> Callable:
    method = "fft" if np.prod(op.operand_shapes[1]) > MAX_DIRECT_TAPS else "direct"

    def correlate(image: jax.Array, weights: jax.Array) -> jax.Array:
        if not op.transposed:
            return signal.convolve(image, weights[::-1, ::-1], "valid", method)
        # JAX requires one array to be the larger along both axes, which padding ensures.
        padded = jnp.pad(image, [(taps - 1, taps - 1) for taps in weights.shape])
        return signal.convolve(padded, weights, "valid", method)

    return correlate


def _call_kernel(op: KernelOp, *operands: Any) -> jax.Array:
    """Run the op's Numba kernel from JAX, which has no sparse factorization of its own."""
    result = jax.ShapeDtypeStruct(op.output_shape, jnp.result_type(float))

    def run(*values: Any) -> np.ndarray:
        return op.run_kernel(*values, *op.tables).astype(result.dtype, copy=False)

    return jax.pure_callback(run, result, *operands, vmap_method="sequential")


@jax_funcify.register(Factorise)
def _funcify_factorize(op: Factorise, **kwargs: Any) -> Callable:
    return lambda values, *tables: _call_kernel(op, jax.lax.stop_gradient(values))


@jax_funcify.register(Solve)
def _funcify_solve(op: Solve, **kwargs: Any) -> Callable:
    coupling = np.zeros((op.stages, op.stages))
    for stage in range(1, op.stages):
        coupling[stage, stage - 1] = STAGE_WEIGHT if stage % 2 else 1
        if stage % 2 and stage > 1:
            coupling[stage, stage - 2] = 1 - STAGE_WEIGHT

    def solve(rhs: jax.Array, values: jax.Array, factor: jax.Array, *tables: Any) -> jax.Array:
        def multiply(x: jax.Array) -> jax.Array:
            product = jnp.zeros_like(x)
            for rows, columns, weight in op.pattern.list_entries(op.transposed):
                product = product.at[..., rows].add(weight * values * x[..., columns])
            if op.stages:
                product -= (coupling.T if op.transposed else coupling) @ x
            return product

        return jax.lax.custom_linear_solve(
            multiply,
            rhs,
            solve=lambda _, b: _call_kernel(op, b, 0.0, factor),
            transpose_solve=lambda _, b: _call_kernel(op.adjoint, b, 0.0, factor),
        )

    return solve
