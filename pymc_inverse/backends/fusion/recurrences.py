"""Lowers a `Scan` whose steps work on small arrays to one sequential loop."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from pytensor.graph.basic import Apply, Constant, Variable

from pymc_inverse.backends.fusion.arrays import (
    Array,
    ArrayBuilder,
    Shape,
    View,
    compute_strides,
    get_loops,
    has_supported_type,
    map_elements,
)
from pymc_inverse.backends.fusion.expressions import (
    BufferLayout,
    Expression,
    StoreMode,
)

# Lowers the body of a `Scan`, from the arrays of its inner inputs to those of its inner outputs.
type BodyLowering = Callable[[list[Array]], list[Array]]


class _Trace(NamedTuple):
    """The values of one output of a `Scan` over time, in rows that step t reads and writes.

    Step t reads row ``t + r`` for each r in `read_rows`, and likewise for `written_rows`.
    """

    initial: Variable | None  # its leading `initial_count` rows start the trace
    initial_count: int
    read_rows: Sequence[int]
    written_rows: Sequence[int]
    kept_count: int | None  # the number of final rows in the output; None for the last row alone


def has_static_traces(node: Apply) -> bool:
    """Return whether a `Scan` has a known number of steps, and outputs that need no padding."""
    op, (step_count, *operands) = node.op, node.inputs
    if op.info.as_while or not all(isinstance(x, Constant) for x in list_counts(node)):
        return False
    if not all(map(has_supported_type, operands)) or step_count.data < 1:
        return False
    if any(x.type.shape[0] < step_count.data for x in op.outer_seqs(node.inputs)):
        return False
    for index, trace in enumerate(_list_traces(node)):
        row_count = int(step_count.data) + max([*trace.read_rows, *trace.written_rows])
        is_mit_mot = index < op.info.n_mit_mot
        if row_count > trace.initial_count if is_mit_mot else row_count < (trace.kept_count or 0):
            return False
    return True


def list_counts(node: Apply) -> list[Variable]:
    """Return the inputs of a `Scan` that are numbers of steps and of rows."""
    return [node.inputs[0], *node.op.outer_nitsot(node.inputs)]


def list_inner_input_shapes(node: Apply) -> list[Shape]:
    """Return the shapes of the inner inputs of a `Scan` that `has_static_traces`."""
    op = node.op
    shapes = [x.type.shape[1:] for x in op.outer_seqs(node.inputs)]
    for trace in _list_traces(node):
        if trace.initial is not None:
            shape = trace.initial.type.shape[trace.kept_count is not None :]
            shapes += [shape] * len(trace.read_rows)
    return shapes + [x.type.shape for x in op.outer_non_seqs(node.inputs)]


def infer_output_shapes(node: Apply, inner_shapes: Sequence[Shape]) -> list[Shape]:
    """Return the shapes of the outputs, given those of the inner outputs."""
    shapes, position = [], 0
    for trace in _list_traces(node):
        leading = () if trace.kept_count is None else (trace.kept_count,)
        shapes.append((*leading, *inner_shapes[position]))
        position += len(trace.written_rows)
    return shapes


def keeps_state_shapes(node: Apply, output_shapes: Sequence[Shape]) -> bool:
    """Return whether each step returns its states in the shapes that it receives."""
    pairs = zip(_list_traces(node), output_shapes, strict=True)
    return all(trace.initial is None or trace.initial.type.shape == shape for trace, shape in pairs)


def _list_traces(node: Apply) -> list[_Trace]:
    """Return a trace for each output, in the order of the outputs and of the inner variables."""
    op, info, inputs = node.op, node.op.info, node.inputs
    traces = []
    mit_mots = op.outer_mitmot(inputs), info.mit_mot_in_slices, info.mit_mot_out_slices
    for x, read_taps, written_taps in zip(*mit_mots, strict=True):
        rows = [[tap - min(read_taps) for tap in taps] for taps in (read_taps, written_taps)]
        traces.append(_Trace(x, x.type.shape[0], rows[0], rows[1], x.type.shape[0]))
    recurrent = [*op.outer_mitsot(inputs), *op.outer_sitsot(inputs)]
    for x, taps in zip(recurrent, (*info.mit_sot_in_slices, *info.sit_sot_in_slices), strict=True):
        depth = -min(taps)
        traces.append(_Trace(x, depth, [tap + depth for tap in taps], [depth], x.type.shape[0]))
    traces += [_Trace(None, 0, [], [0], int(x.data)) for x in op.outer_nitsot(inputs)]
    return traces + [_Trace(x, 1, [0], [1], None) for x in op.outer_untraced_sit_sot(inputs)]


def lower_scan(
    builder: ArrayBuilder, node: Apply, operands: Sequence[Array], lower_body: BodyLowering
) -> list[Array]:
    """Return the outputs of a `Scan`, as views of one buffer that holds all its traces."""
    arrays = dict(zip(node.inputs[1:], operands, strict=True))
    step_count, traces = int(node.inputs[0].data), _list_traces(node)
    loop = builder.create_sequential_loop(step_count)
    step = builder.create("index", "int64", (), loop)
    state = builder.create("state", "float64", (), loop)

    def locate_row(view: View, shape: Shape, row: int) -> np.ndarray:
        """Return the offsets of the entries of row ``step + row``, which has `shape`."""
        start = builder.apply("mul", step, builder.create_offset(view.strides[0]))
        offsets = builder.compute_offsets(
            shape, view.offset + row * view.strides[0], view.strides[1:]
        )
        return map_elements(partial(builder.apply, "add", start), offsets)

    def read_row(view: View, shape: Shape, row: int) -> Array:
        elements = map_elements(partial(builder.load, view.memory), locate_row(view, shape, row))
        return Array(shape, view.memory.dtype, elements)

    sequences = [arrays[x] for x in node.op.outer_seqs(node.inputs)]
    inner_inputs = [read_row(builder.store_array(x), x.shape[1:], 0) for x in sequences]
    stores, offsets, results, size = [], list[Expression](), [], 0
    for trace, y in zip(traces, node.outputs, strict=True):
        shape = y.type.shape[trace.kept_count is not None :]
        view = View(state, size, compute_strides((1, *shape)))
        if trace.initial is not None:
            stores.append(_store_initial_rows(builder, trace, arrays[trace.initial], view))
        inner_inputs += [read_row(view, shape, row) for row in trace.read_rows]
        offsets += [x for row in trace.written_rows for x in locate_row(view, shape, row).flat]
        size += max(trace.initial_count, step_count + max(trace.written_rows)) * math.prod(shape)
        results.append((y.type.shape, size - math.prod(y.type.shape)))
    for x in map(arrays.__getitem__, node.op.outer_non_seqs(node.inputs)):
        inner_inputs.append(Array(x.shape, x.dtype, builder.read_elements(x)))
    inner_outputs = [builder.cast_array(y, "float64") for y in lower_body(inner_inputs)]
    values = [x for y in inner_outputs for x in builder.read_elements(y).flat]
    stores.append(builder.create_store(offsets, values, StoreMode((loop,), rank=1)))
    # The extra entry keeps an output from being the whole buffer, which would allow copies of it.
    buffer = builder.create_buffer("float64", stores, BufferLayout(size + 1))
    return [
        Array(shape, "float64", view=View(buffer, start, compute_strides(shape)))
        for shape, start in results
    ]


def _store_initial_rows(builder: ArrayBuilder, trace: _Trace, x: Array, view: View) -> Expression:
    if trace.kept_count is None:
        rows = builder.shuffle_axes(x, ["x", *range(len(x.shape))])
    else:
        rows = Array((trace.initial_count, *x.shape[1:]), x.dtype, view=builder.store_array(x))
    offsets = builder.compute_offsets(rows.shape, view.offset, view.strides)
    mode = StoreMode(get_loops(rows.shape))
    return builder.create_store(offsets.flat, builder.read_elements(rows).flat, mode)
