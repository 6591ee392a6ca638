"""Finds the rule that translates each PyTensor op to arrays of scalar expressions."""

import math
from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import pytensor.tensor as pt
from pytensor.compile.mode import get_mode, optdb
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.replace import graph_replace
from pytensor.graph.rewriting.basic import GraphRewriter, dfs_rewriter
from pytensor.graph.traversal import toposort
from pytensor.scan.op import Scan
from pytensor.tensor import basic, subtensor
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.linalg import Cholesky, SolveTriangular
from pytensor.tensor.math import Dot
from pytensor.tensor.rewriting.ofg import inline_symbolic_for_fusion
from pytensor.tensor.shape import Reshape, SpecifyShape

from pymc_inverse.backends.base import CHECKS_TO_SWITCHES
from pymc_inverse.backends.fusion import (
    indexing,
    linear_algebra,
    recurrences,
    reductions,
    scalar_ops,
)
from pymc_inverse.backends.fusion.arrays import (
    Array,
    ArrayBuilder,
    get_loops,
    get_unrolled_shape,
    has_supported_type,
    is_looped,
)
from pymc_inverse.ops.matrix import SparseProduct

# In PyTensor's sequence of rewrites: after those that simplify, and before those that fuse.
FUSION_POSITION = 47
# These ops compute nothing, so each region that needs one repeats it.
VIEW_OPS = (
    DimShuffle,
    subtensor.Subtensor,
    Reshape,
    SpecifyShape,
    basic.Alloc,
    basic.AllocEmpty,
    basic.Split,
)


class _Rule(NamedTuple):
    """How to lower an op. Its inputs after the first `operand_count` must be constants."""

    lower: Callable[..., Array | list[Array]]
    operand_count: int | None = None
    accepts: Callable[[Apply], bool] = lambda _: True


def can_lower(node: Apply) -> bool:
    """Return whether `lower_nodes` takes `node`."""
    if (rule := _find_rule(node)) is None:
        return False
    indices = () if rule.operand_count is None else node.inputs[rule.operand_count :]
    return (
        all(isinstance(x, Constant) for x in indices)
        and all(map(has_supported_type, [*_get_operands(node), *node.outputs]))
        and rule.accepts(node)
    )


def count_operations(node: Apply) -> int:
    """Return the approximate number of scalar operations in the code for `node`."""
    op, size = linear_algebra.get_core_op(node), _count_elements(node.outputs[0])
    if isinstance(op, Scan):
        return sum(map(count_operations, node.tag.body.apply_nodes))
    if isinstance(op, SparseProduct):
        return len(op.tables[0])
    if isinstance(op, Dot | Cholesky | SolveTriangular):
        return size * get_unrolled_shape(node.inputs[0].type.shape)[1]
    return size if isinstance(op, Elemwise) else 0


def _count_elements(x: Variable) -> int:
    return math.prod(get_unrolled_shape(x.type.shape))


def prepare_graph(graph: FunctionGraph) -> None:
    """Inline ops such as softmax, and infer the shapes that constant folding has made known."""
    dfs_rewriter(inline_symbolic_for_fusion).rewrite(graph)
    for node in list(toposort(graph.outputs)):
        if isinstance(node.op, Scan):
            outputs = _prepare_scan(node)
        elif _find_rule(node) and any(None in y.type.shape for y in node.outputs):
            outputs = node.op.make_node(*node.inputs).outputs
        else:
            continue
        if outputs is not node.outputs:
            graph.replace_all(list(zip(node.outputs, outputs, strict=True)), reason="static_shapes")


def _prepare_scan(node: Apply) -> list[Variable]:
    """Return outputs with static shapes, whose node has the rewritten body if it can be lowered."""
    if not recurrences.has_static_traces(node) or any(y.dtype != "float64" for y in node.outputs):
        return node.outputs  # type: ignore[no-any-return]
    inner = node.op.fgraph.unfreeze()
    pairs = list(zip(inner.inputs, recurrences.list_inner_input_shapes(node), strict=True))
    if any(get_loops(shape) for _, shape in pairs):
        return node.outputs  # type: ignore[no-any-return]
    inputs = {x: pt.tensor(dtype=x.dtype, shape=shape) for x, shape in pairs}
    body = FunctionGraph([*inputs.values()], graph_replace(inner.outputs, inputs, strict=False))
    _get_simplifier().rewrite(body)
    prepare_graph(body)
    variables = [*body.outputs, *(x for inner_node in body.apply_nodes for x in inner_node.inputs)]
    if not all(can_lower(x) and not isinstance(x.op, Scan) for x in body.apply_nodes) or any(
        get_loops(getattr(x.type, "shape", ())) for x in variables
    ):
        return node.outputs  # type: ignore[no-any-return]
    shapes = recurrences.infer_output_shapes(node, [y.type.shape for y in body.outputs])
    if not recurrences.keeps_state_shapes(node, shapes):
        return node.outputs  # type: ignore[no-any-return]
    new = Apply(node.op, node.inputs, [pt.tensor(dtype="float64", shape=x) for x in shapes])
    new.tag.body = body
    return new.outputs  # type: ignore[no-any-return]


@cache
def _get_simplifier() -> GraphRewriter:
    mode = get_mode("NUMBA")
    query = mode.provided_optimizer.including(CHECKS_TO_SWITCHES, *mode.linker.required_rewrites)
    query = query.excluding(*mode.linker.incompatible_rewrites)
    query.position_cutoff = FUSION_POSITION
    return optdb.query(query)


def lower_nodes(
    builder: ArrayBuilder,
    graph: FunctionGraph,
    nodes: Iterable[Apply],
    arrays: dict[Variable, Array],
) -> None:
    """Add the outputs of `nodes`, which are sorted, to `arrays`, which has their other inputs."""
    for node in nodes:
        variables = _get_operands(node)
        operands = [get_array(builder, arrays, x) for x in variables]
        if isinstance(node.op, Elemwise) and get_loops(node.outputs[0].type.shape):
            is_shared = [len(graph.clients[x]) > 1 for x in variables]
            operands = builder.store_if_reused(operands, is_shared)
        rule = _find_rule(node)
        assert rule is not None
        result = rule.lower(builder, node, *operands)
        results = result if isinstance(result, list) else [result]
        for y, array in zip(node.outputs, results, strict=True):
            if array.shape != y.type.shape:  # the program would write out of bounds
                raise ValueError(f"{node} has shape {array.shape}, but declares {y.type.shape}.")
            arrays[y] = array


def get_array(builder: ArrayBuilder, arrays: dict[Variable, Array], x: Variable) -> Array:
    """Return the array of `x`, which is in `arrays` or is a constant."""
    if x not in arrays:
        arrays[x] = builder.view_constant(np.asarray(x.data))
    return arrays[x]


def _get_operands(node: Apply) -> list[Variable]:
    """Return the inputs of `node` that are arrays, as opposed to constant indices and shapes."""
    if isinstance(node.op, Scan):
        return node.inputs[1:]  # type: ignore[no-any-return]
    rule = _find_rule(node)
    assert rule is not None
    return node.inputs[: rule.operand_count]  # type: ignore[no-any-return]


def _lower_elemwise(builder: ArrayBuilder, node: Apply, *operands: Array) -> Array:
    shape, dtype = node.outputs[0].type.shape, node.outputs[0].dtype
    function = partial(scalar_ops.lower_scalar_op, builder, node.op.scalar_op, dtype)
    columns = [builder.read_elements(x, shape).flat for x in operands]
    elements = np.array([function(*row) for row in zip(*columns, strict=True)], dtype=object)
    return Array(shape, dtype, elements.reshape(get_unrolled_shape(shape)))


def _is_supported_elemwise(node: Apply) -> bool:
    return scalar_ops.is_supported(node.op.scalar_op, [x.dtype for x in node.inputs])


def _is_unrolled_cumulative(node: Apply) -> bool:
    [x] = node.inputs
    return x.dtype == "float64" and not is_looped(x.type.shape[node.op.axis])


def _lower_scan(builder: ArrayBuilder, node: Apply, *operands: Array) -> list[Array]:
    body = node.tag.body

    def lower_body(inputs: list[Array]) -> list[Array]:
        arrays = dict(zip(body.inputs, inputs, strict=True))
        lower_nodes(builder, body, toposort(body.outputs), arrays)
        return [get_array(builder, arrays, y) for y in body.outputs]

    return recurrences.lower_scan(builder, node, operands, lower_body)


_create_matrix_rule = partial(_Rule, accepts=linear_algebra.is_small_float_matrix)
_RULES = {
    Elemwise: _Rule(_lower_elemwise, None, _is_supported_elemwise),
    DimShuffle: _Rule(indexing.lower_dimshuffle),
    basic.Alloc: _Rule(indexing.lower_alloc, 1),
    basic.AllocEmpty: _Rule(indexing.lower_empty, 0),
    SpecifyShape: _Rule(indexing.lower_alloc, 1),
    Reshape: _Rule(indexing.lower_reshape, 1, indexing.keeps_size),
    basic.Split: _Rule(indexing.lower_split, 1, indexing.splits_whole_axis),
    basic.MakeVector: _Rule(indexing.lower_make_vector),
    basic.Join: _Rule(indexing.lower_join),
    subtensor.Subtensor: _Rule(indexing.lower_subtensor, 1, indexing.has_valid_indices),
    subtensor.IncSubtensor: _Rule(indexing.lower_inc_subtensor, 2, indexing.is_supported_update),
    subtensor.AdvancedSubtensor: _Rule(indexing.lower_gather, 1, indexing.has_valid_indices),
    subtensor.AdvancedIncSubtensor: _Rule(indexing.lower_scatter, 2, indexing.is_supported_update),
    CAReduce: _Rule(reductions.lower_reduction, None, reductions.is_supported_reduction),
    Dot: _Rule(reductions.lower_dot, None, reductions.is_supported_product),
    CumOp: _Rule(reductions.lower_cumulative, None, _is_unrolled_cumulative),
    basic.ExtractDiag: _create_matrix_rule(linear_algebra.lower_extract_diagonal),
    basic.AllocDiag: _create_matrix_rule(linear_algebra.lower_diagonal_matrix),
    Cholesky: _create_matrix_rule(linear_algebra.lower_cholesky),
    SolveTriangular: _create_matrix_rule(linear_algebra.lower_triangular_solve),
    SparseProduct: _Rule(
        linear_algebra.lower_sparse_product, 1, linear_algebra.is_small_sparse_product
    ),
    Scan: _Rule(_lower_scan, None, lambda node: hasattr(node.tag, "body")),
}


def _find_rule(node: Apply) -> _Rule | None:
    op = linear_algebra.get_core_op(node)
    rule = _RULES.get(CAReduce if isinstance(op, CAReduce) else type(op))
    is_matrix_rule = rule is not None and rule.accepts is linear_algebra.is_small_float_matrix
    return rule if op is node.op or is_matrix_rule else None
