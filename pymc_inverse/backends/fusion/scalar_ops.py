"""Translates PyTensor's scalar ops to expressions."""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import pytensor.scalar as ps
from pytensor.link.numba.dispatch.basic import numba_funcify_and_cache_key

from pymc_inverse.backends.fusion.expressions import Expression, ExpressionBuilder, ScalarFunction
from pymc_inverse.ops.compiled import elementary

# Ops that take any number of operands, and that can reduce an axis.
COMBINERS = {
    ps.Add: "add",
    ps.Mul: "mul",
    ps.AND: "and",
    ps.OR: "or",
    ps.Maximum: "max",
    ps.Minimum: "min",
}
_PREDICATES = {ps.LT: "<", ps.LE: "<=", ps.GT: ">", ps.GE: ">=", ps.EQ: "==", ps.NEQ: "!="}
_FLOAT_OPERATIONS = {
    ps.Sub: "sub",
    ps.TrueDiv: "div",
    ps.Neg: "neg",
    ps.Abs: "fabs",
    ps.Sqrt: "sqrt",
    ps.Floor: "floor",
}
_EXPM1_DEGREE = 14  # the series' relative error is 5e-17 at 0.5
# A loop that calls the C library does not vectorize, so loops use these instead.
_SIMD_FUNCTIONS = {
    name: ScalarFunction(getattr(elementary, name), name, is_vectorizable=True)
    for name in ("exp", "log", "log1p")
}


def is_supported(op: ps.ScalarOp, dtypes: Sequence[str]) -> bool:
    """Return whether `lower_scalar_op` takes `op` with operands of `dtypes`."""
    if type(op) in COMBINERS or type(op) in _PREDICATES or type(op) in _FLOAT_OPERATIONS:
        return True
    return op.nout == 1 and _compile_scalar_op(op, tuple(dtypes)) is not None


def lower_scalar_op(
    builder: ExpressionBuilder, op: ps.ScalarOp, dtype: str, *operands: Expression
) -> Expression:
    """Return the result of `op`, which has `dtype`."""
    kind, is_float = type(op), dtype.startswith("float")
    if kind in (ps.Cast, ps.Identity, ps.Second):
        return builder.cast(operands[-1], dtype)
    if kind is ps.Switch:
        branches = [builder.cast(x, dtype) for x in operands[1:]]
        return builder.select(builder.cast(operands[0], "bool"), *branches)
    if kind in _PREDICATES:
        common = np.result_type("int64", *(x.dtype for x in operands)).name
        return builder.apply(_PREDICATES[kind], *(builder.cast(x, common) for x in operands))
    if kind in COMBINERS and (dtype != "bool" or kind in (ps.AND, ps.OR)):
        return builder.combine(COMBINERS[kind], [builder.cast(x, dtype) for x in operands])
    if kind in _FLOAT_OPERATIONS and is_float:
        return builder.apply(_FLOAT_OPERATIONS[kind], *(builder.cast(x, dtype) for x in operands))
    if kind is ps.Invert and dtype == "bool":
        return builder.create("not", dtype, operands)
    if kind in (ps.IsNan, ps.IsInf) and operands[0].dtype == "float64":
        [x] = operands
        if kind is ps.IsNan:
            return builder.apply("!=", x, x)
        return builder.apply("==", builder.apply("fabs", x), builder.create_constant(math.inf))
    if dtype == "float64":
        operands_as_float = [builder.cast(x, dtype) for x in operands]
        if result := _lower_float_function(builder, op, *operands_as_float):
            return result
    return _call_scalar_op(builder, op, dtype, operands)


def _lower_float_function(
    builder: ExpressionBuilder, op: ps.ScalarOp, x: Expression, *others: Expression
) -> Expression | None:
    apply, zero, one = builder.apply, builder.create_constant(0), builder.create_constant(1)
    match op:
        case ps.Sqr():
            return apply("mul", x, x)
        case ps.Reciprocal():
            return apply("div", one, x)
        case ps.Exp() | ps.Log() | ps.Log1p():
            return _call_elementary(builder, op, x)
        case ps.Sigmoid() | ps.Softplus():
            small = _call_elementary(builder, ps.exp, apply("neg", apply("fabs", x)))
            if isinstance(op, ps.Softplus):
                return apply(
                    "add", apply("max", x, zero), _call_elementary(builder, ps.log1p, small)
                )
            numerator = builder.select(apply(">=", x, zero), one, small)
            return apply("div", numerator, apply("add", one, small))
        case ps.Expm1() if x.is_variant:
            return _lower_expm1(builder, x)
        case ps.Tanh() if x.is_variant:
            doubled = apply("mul", builder.create_constant(-2), apply("fabs", x))
            difference = _lower_expm1(builder, doubled)
            value = apply("div", difference, apply("add", difference, builder.create_constant(2)))
            return builder.select(apply("<", x, zero), value, apply("neg", value))
        case ps.Log1mexp() if x.is_variant:
            far = _call_elementary(
                builder, ps.log1p, apply("neg", _call_elementary(builder, ps.exp, x))
            )
            near = _call_elementary(builder, ps.log, apply("neg", _lower_expm1(builder, x)))
            return builder.select(apply("<", x, builder.create_constant(-1)), far, near)
        case ps.Pow() if x.is_variant or others[0].is_variant:
            return _lower_power(builder, x, *others)
        case ps.Pow():
            return _call_scalar_op(builder, op, "float64", [x, *others])
    return None


def _lower_expm1(builder: ExpressionBuilder, x: Expression) -> Expression:
    """Return ``exp(x) - 1``, from its Taylor series where the subtraction would cancel."""
    apply, constant = builder.apply, builder.create_constant
    series = constant(1 / math.factorial(_EXPM1_DEGREE))
    for power in range(_EXPM1_DEGREE - 1, 0, -1):
        series = apply("add", apply("mul", series, x), constant(1 / math.factorial(power)))
    direct = apply("sub", _call_elementary(builder, ps.exp, x), constant(1))
    is_small = apply("<", apply("fabs", x), constant(0.5))
    return builder.select(is_small, apply("mul", series, x), direct)


def _lower_power(builder: ExpressionBuilder, base: Expression, exponent: Expression) -> Expression:
    """Return ``base ** exponent`` without branches, and with the special cases of C's `pow`."""
    apply, select, constant = builder.apply, builder.select, builder.create_constant
    one, magnitude = constant(1), apply("fabs", base)
    logarithm = apply("mul", exponent, _call_elementary(builder, ps.log, magnitude))
    is_one = apply("or", apply("==", exponent, constant(0)), apply("==", magnitude, one))
    value = select(is_one, one, _call_elementary(builder, ps.exp, logarithm))
    # A power of integers must be exact, since it may be compared with a count or cast to an index.
    is_natural = apply("==", apply("floor", apply("fabs", exponent)), exponent)
    is_integer = apply("and", is_natural, apply("==", apply("floor", base), base))
    value = select(is_integer, apply("floor", apply("add", value, constant(0.5))), value)
    half = apply("mul", exponent, constant(0.5))
    signed = select(apply("==", apply("floor", half), half), value, apply("neg", value))
    fractional = select(apply("==", magnitude, constant(math.inf)), value, constant(math.nan))
    negative = select(apply("==", apply("floor", exponent), exponent), signed, fractional)
    return select(apply("<", base, constant(0)), negative, value)


def _call_elementary(builder: ExpressionBuilder, op: ps.ScalarOp, x: Expression) -> Expression:
    if x.is_variant:
        return builder.create("call", "float64", [x], _SIMD_FUNCTIONS[op.name])
    return builder.apply(op.name, x)


def _call_scalar_op(
    builder: ExpressionBuilder, op: ps.ScalarOp, dtype: str, operands: Sequence[Expression]
) -> Expression:
    function = _compile_scalar_op(op, tuple(x.dtype for x in operands))
    return builder.create("call", dtype, operands, function)


@lru_cache(maxsize=1024)
def _compile_scalar_op(op: ps.ScalarOp, dtypes: tuple[str, ...]) -> ScalarFunction | None:
    """Return PyTensor's Numba implementation of `op`, or None if it cannot be cached."""
    node = op.make_node(*(ps.get_scalar_type(dtype)() for dtype in dtypes))
    dispatcher, key = numba_funcify_and_cache_key(op, node=node)
    return None if key is None else ScalarFunction(dispatcher, key)
