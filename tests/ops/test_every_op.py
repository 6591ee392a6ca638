import pickle

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.gradient import pullback, pushforward, verify_grad
from pytensor.graph import vectorize_graph
from pytensor.graph.traversal import apply_ancestors

from pymc_inverse.ops.kernel_op import KernelOp
from tests.ops.cases import CASES, evaluate

parametrize_ops = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


@parametrize_ops
def test_gradient_matches_finite_differences(case):
    rng = np.random.default_rng(1)
    verify_grad(
        case.function,
        case.draw_values(rng),
        n_tests=1,
        rng=rng,
        mode="FAST_COMPILE",
        no_debug_ref=False,
    )


@parametrize_ops
def test_forward_and_reverse_derivatives_are_adjoint(case):
    rng = np.random.default_rng(2)
    inputs = case.make_variables()
    output = case.function(*inputs)
    tangents = [pt.constant(rng.normal(size=shape), dtype="float64") for shape in case.shapes]
    cotangent = pt.constant(rng.normal(size=output.type.shape))
    gradients = pullback(output, inputs, cotangent)
    reverse = sum((g * t).sum() for g, t in zip(gradients, tangents, strict=True))
    forward = (pushforward(output, inputs, tangents) * cotangent).sum()
    np.testing.assert_allclose(
        *evaluate([forward, reverse], inputs, case.draw_values(rng)), rtol=1e-10
    )


@parametrize_ops
def test_kernel_derivatives_are_adjoint_and_declared_inputs_are_linear(case):
    rng = np.random.default_rng(3)
    inputs = case.make_variables()
    values = case.draw_values(rng)
    total = case.function(*inputs).sum()
    nodes = apply_ancestors(pt.grad(total**2, inputs))
    for node in nodes:
        op = node.op
        if not isinstance(op, KernelOp) or not hasattr(op, "linear_inputs"):
            continue
        count = len(op.operand_shapes)
        operands = [pt.constant(x).copy() for x in evaluate(node.inputs[:count], inputs, values)]
        output = op.apply(*operands)
        free = [x for index, x in enumerate(operands) if index not in op.constant_inputs]
        tangents = [pt.constant(rng.normal(size=x.type.shape)) for x in free]
        cotangent = pt.constant(rng.normal(size=op.output_shape))
        forward = pushforward(output, free, tangents, use_op_pushforward=True)
        gradients = pullback(output, free, cotangent)
        reverse = sum((g * t).sum() for g, t in zip(gradients, tangents, strict=True))
        combined = op.apply(2 * operands[0] - tangents[0], *operands[1:])
        expected = 2 * output - op.apply(tangents[0], *operands[1:])
        results = evaluate([(forward * cotangent).sum(), reverse, combined, expected])
        np.testing.assert_allclose(results[0], results[1], rtol=1e-9)
        assert op.linear_inputs == (0,)
        np.testing.assert_allclose(results[2], results[3], atol=1e-12 * abs(results[3]).max())


@parametrize_ops
def test_batches_broadcast_and_match_a_loop(case):
    rng = np.random.default_rng(4)
    inputs = case.make_variables()
    single = case.function(*inputs)
    batches = [(2, 1), (3,), ()][: case.batchable_count or len(inputs)]
    batches += [()] * (len(inputs) - len(batches))
    values = [
        rng.uniform(0.5, 1.5, b + shape) for b, shape in zip(batches, case.shapes, strict=True)
    ]
    batched_inputs = [pt.tensor(shape=value.shape, dtype="float64") for value in values]
    batch = np.broadcast_shapes(*batches)

    batched = case.function(*batched_inputs)
    vectorized = vectorize_graph(single, dict(zip(inputs, batched_inputs, strict=True)))
    assert batched.type.shape == batch + single.type.shape
    gradient = pt.grad((batched**2).sum(), batched_inputs[0])
    results = evaluate([batched, vectorized, gradient], batched_inputs, values)

    loop = pytensor.function(
        inputs, [single, pt.grad((single**2).sum(), inputs[0])], "FAST_COMPILE"
    )
    expected_gradient = np.zeros_like(values[0])
    for index in np.ndindex(batch):
        point = [
            np.broadcast_to(v, batch + s)[index] for v, s in zip(values, case.shapes, strict=True)
        ]
        value, term = loop(*point)
        np.testing.assert_allclose(results[0][index], value, rtol=1e-10)
        np.testing.assert_allclose(results[1][index], value, rtol=1e-10)
        expected_gradient[index[0], 0] += term
    np.testing.assert_allclose(results[2], expected_gradient, rtol=1e-9, atol=1e-12)


@parametrize_ops
def test_graphs_pickle(case):
    inputs, values = case.make_variables(), case.draw_values(np.random.default_rng(5))
    output = case.function(*inputs)
    copied_inputs, copied_output = pickle.loads(pickle.dumps((inputs, output)))
    np.testing.assert_array_equal(
        evaluate(copied_output, copied_inputs, values), evaluate(output, inputs, values)
    )


@parametrize_ops
def test_float32_inputs_are_computed_in_float64(case):
    values = [value.astype("float32") for value in case.draw_values(np.random.default_rng(6))]
    inputs = [pt.tensor(shape=shape, dtype="float32") for shape in case.shapes]
    output = case.function(*inputs)
    assert output.dtype == "float64"
    expected = case.function(*(value.astype("float64") for value in values))
    np.testing.assert_allclose(evaluate(output, inputs, values), evaluate(expected), rtol=1e-12)
