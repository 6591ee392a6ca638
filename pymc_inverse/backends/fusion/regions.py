"""Replaces each part of a graph that lies between other ops by one fused program."""

import math
from collections import defaultdict

import numpy as np
import pytensor.scalar as ps
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.traversal import toposort, walk
from pytensor.tensor.basic import TensorFromScalar, tensor_from_scalar
from pytensor.tensor.elemwise import Elemwise

from pymc_inverse.backends.entry_graph import VECTOR_POSITION, EntryGraph
from pymc_inverse.backends.fusion.arrays import ArrayBuilder
from pymc_inverse.backends.fusion.codegen import Program
from pymc_inverse.backends.fusion.lowering import (
    VIEW_OPS,
    can_lower,
    count_operations,
    lower_nodes,
    prepare_graph,
)
from pymc_inverse.backends.fusion.program_op import FusedProgram

# LLVM's time grows faster than the number of unrolled operations.
_MAX_OPERATION_COUNT = 12_000


def fuse_regions(graph: EntryGraph) -> None:
    """Fuse the graph's regions, unless some elementwise op must be left to PyTensor's fusion."""
    prepare_graph(graph)
    nodes = list(toposort(graph.outputs))
    lowered = set(filter(can_lower, nodes))
    if any(isinstance(node.op, Elemwise) and node not in lowered for node in nodes):
        return
    if sum(map(count_operations, lowered)) > _MAX_OPERATION_COUNT:
        return
    for region in _assign_regions(graph, nodes, lowered):
        with np.errstate(all="ignore"):  # the constants may be infinite or NaN
            _fuse_region(graph, region)


def _assign_regions(graph: EntryGraph, nodes: list[Apply], lowered: set[Apply]) -> list[set[Apply]]:
    """Return the regions in order of execution, with each node as late as its clients allow."""
    levels: dict[Apply, int] = {}  # the number of other ops that must run in sequence
    for node in nodes:
        level = max((levels[x.owner] for x in node.inputs if x.owner), default=0)
        levels[node] = level + (node not in lowered)
    last_level = max(levels.values(), default=0)
    deadlines: dict[Apply, int] = {}
    regions = defaultdict[int, set[Apply]](set)
    for node in reversed(nodes):
        clients = [client for y in node.outputs for client, _ in graph.clients[y]]
        deadlines[node] = min(deadlines.get(client, last_level) for client in clients)
        if node not in lowered:
            deadlines[node] = levels[node] - 1
        elif not isinstance(node.op, VIEW_OPS):
            regions[deadlines[node]].add(node)
    return [regions[level] for level in sorted(regions)]


def _fuse_region(graph: EntryGraph, region: set[Apply]) -> None:
    """Replace the nodes of `region` by a `FusedProgram`."""
    # The graph's outputs come straight from the program, even through views.
    positions = [i for i, y in enumerate(graph.outputs) if _find_source(y).owner in region]
    internal = region | {graph.get_output_client(i)[0] for i in positions}
    results = [y for node in toposort(graph.outputs) if node in region for y in node.outputs]
    exported = [y for y in results if not _find_users(graph, y) <= internal]
    outputs = [*exported, *(graph.outputs[i] for i in positions)]
    has_destination = VECTOR_POSITION in positions

    builder, (nodes, inputs) = ArrayBuilder(), _collect_nodes(region, outputs)
    arrays = {
        x: builder.view_memory(builder.create("input", x.dtype, (), index), x.type.shape)
        for index, x in enumerate(inputs)
    }
    lower_nodes(builder, graph, nodes, arrays)
    program = Program([builder.copy_to_buffer(arrays[y], i) for i, y in enumerate(outputs)])
    parameters = np.array([x.attribute for x in program.parameters], dtype=float)
    arguments = [graph.add_constant(parameters)]
    for source in program.sources:
        if source.kind == "data":
            arguments.append(graph.add_constant(builder.data[source.attribute]))
            continue
        x = inputs[source.attribute]
        is_scalar = x.owner and isinstance(x.owner.op, TensorFromScalar)
        arguments.append(x.owner.inputs[0] if is_scalar else x)
    # Scalars need no allocation.
    output_types = [
        ps.get_scalar_type(y.dtype) if math.prod(y.type.shape) == 1 else y.type for y in outputs
    ]
    if has_destination:
        arguments.append(graph.destination)
        output_types[-1] = outputs[-1].type
    node = FusedProgram(program, output_types, has_destination).make_node(*arguments)
    replacements = [
        tensor_from_scalar(new).dimshuffle(["x"] * old.ndim) if new.type != old.type else new
        for old, new in zip(outputs, node.outputs, strict=True)
    ]
    for position, new in zip(positions, replacements[len(exported) :], strict=True):
        graph.change_node_input(*graph.get_output_client(position), new, reason="fuse_regions")
    graph.replace_all(list(zip(exported, replacements, strict=False)), reason="fuse_regions")


def _collect_nodes(
    region: set[Apply], outputs: list[Variable]
) -> tuple[list[Apply], list[Variable]]:
    """Return the sorted nodes of `region` with the views that they read, and their inputs."""

    def expand(x: Variable) -> list[Variable]:
        return x.owner.inputs if x.owner in region or _is_view(x.owner) else []

    variables = [x for x in walk(outputs, expand) if not isinstance(x, Constant)]
    inputs = [x for x in variables if not expand(x)]
    return list(toposort(outputs, blockers=inputs)), inputs


def _is_view(node: Apply | None) -> bool:
    return node is not None and isinstance(node.op, VIEW_OPS) and can_lower(node)


def _find_source(y: Variable) -> Variable:
    """Return the variable that `y` is a view of, or `y` itself."""
    while _is_view(y.owner):
        y = y.owner.inputs[0]
    return y


def _find_users(graph: EntryGraph, y: Variable) -> set[Apply]:
    """Return the nodes that read `y`, directly or through views."""
    clients = {client for client, _ in graph.clients[y]}
    views = set(filter(_is_view, clients))
    return (clients - views).union(*(_find_users(graph, z) for x in views for z in x.outputs))
