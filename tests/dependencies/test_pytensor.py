"""What the package assumes of PyTensor beyond its documentation, and where it does so."""

import numpy as np
import pytensor.sparse
import pytensor.tensor as pt
import pytensor.tensor.signal
import pytest
from pytensor.compile import optdb
from pytensor.compile.mode import get_mode
from pytensor.graph import Apply, FunctionGraph, Op, vectorize_graph
from pytensor.graph.replace import _vectorize_node
from pytensor.link.numba.cache import NumbaPyTensorCacheLocator, compile_numba_function_src
from pytensor.link.numba.dispatch.basic import (
    numba_funcify_ensure_cache,
    numba_njit,
    register_funcify_and_cache_key,
    register_funcify_default_op_cache_key,
)

import pymc_inverse.ops  # noqa: F401  (it registers a rewrite)
from pymc_inverse.backends import numba_batch
from pymc_inverse.graph import dependencies, polynomial_degree


def make_op_class():
    class Copy(Op):
        __props__ = ()

        def make_node(self, x):
            return Apply(self, [x], [x.type()])

        def perform(self, node, inputs, outputs):
            outputs[0][0] = inputs[0].copy()

    return Copy


def identity(x):
    return x


def get_cache_key(build):
    x = pt.vector()
    return numba_funcify_ensure_cache(FunctionGraph([x], [build(x)]))[1]


def test_graph_cache_key_depends_on_ops_and_constants():
    """backends/numba.py finds compiled code by this key, so equal keys must mean equal code."""
    builders = [pt.sin, pt.cos, lambda x: x[1:], lambda x: x[2:], lambda x: x[:2]]
    builders += [lambda x, c=c: x + pt.constant([c]) for c in (1.0, 1.0 + 1e-15)]
    keys = list(map(get_cache_key, builders))
    assert keys == list(map(get_cache_key, builders))
    assert len({*keys, None}) == len(keys) + 1


@pytest.mark.parametrize(
    ("register", "keys"),
    [(register_funcify_and_cache_key, "ab"), (register_funcify_default_op_cache_key, [1, 2])],
)
def test_graph_cache_key_depends_on_op_key(register, keys):
    """The ops in ops/ and ozone/ change their key when their code changes."""
    op, graph_keys = make_op_class(), []
    for key in keys:
        register(op)(lambda op, key=key, **_: (numba_njit(identity), key))
        graph_keys.append(get_cache_key(op()))
    assert len({*graph_keys, None}) == 3


def test_op_without_key_disables_caching():
    """ops/black_box/python_call.py compiles in an address, which is valid in one process only."""
    op = make_op_class()
    register_funcify_and_cache_key(op)(lambda op, **_: (numba_njit(identity), None))
    assert get_cache_key(lambda x: pt.sin(op()(x))) is None


def test_generated_source_uses_given_cache_key():
    function = compile_numba_function_src("def f(): pass", "f", cache_key="key")
    locator = NumbaPyTensorCacheLocator.from_function(function, "<string>")
    assert locator.get_disambiguator() == "key"


def test_vectorize_node_dispatch_is_used():
    """ops/kernel_op.py and fourier.py register their own vectorization."""
    op, x = make_op_class(), pt.vector()
    _vectorize_node.register(op)(lambda op, node, x: op.make_node(x))
    assert isinstance(vectorize_graph(op()(x), {x: pt.matrix()}).owner.op, op)


@pytest.mark.parametrize(("tag", "runs"), [("jax", True), ("numba", False)])
def test_only_jax_compilations_run_a_rewrite_with_its_tag(tag, runs):
    """ops/kernel_op.py imports JAX from one."""
    linker = pytensor.compile.mode.predefined_linkers[tag]
    query = get_mode(tag.upper()).provided_optimizer.including(*linker.required_rewrites)
    names = [rewriter.name for rewriter in optdb.query(query)]
    assert ("pymc_inverse_load_jax_dispatch" in names) == runs


def list_op_names():
    names, pending = set(), [Op]
    while pending:
        pending += (kind := pending.pop()).__subclasses__()
        names.add(kind.__name__)
    return names


def test_ops_matched_by_name_exist():
    """A renamed op would count as nonlinear, or be evaluated row by row: correct, but slow."""
    named = {*polynomial_degree._LINEAR_OPS, *polynomial_degree._PRODUCTS, "CumOp", "Sqr", "Pow"}
    named |= numba_batch._VECTORIZED_OPS
    # The first kind of advanced indexing has been merged into the general one.
    assert {name.removesuffix("1") for name in named} <= list_op_names()


def test_op_input_order_matches_degree_table():
    """graph/polynomial_degree.py would otherwise classify a nonlinear model as linear."""
    matrix, x, y = pt.matrix(shape=(2, 2)), pt.vector(shape=(2,)), pt.vector(shape=(2,))
    for solve in (pt.linalg.solve, pt.linalg.solve_triangular):
        assert solve(matrix, x).owner.inputs == [matrix, x]
    assert pt.linalg.cho_solve((matrix, True), x).owner.inputs == [matrix, x]
    assert pt.switch(x > 0, x, y).owner.inputs[1:] == [x, y]
    assert pt.true_div(x, y).owner.inputs == pt.second(x, y).owner.inputs == [x, y]
    assert x[:].inc(y).owner.inputs[:2] == x[np.arange(2)].set(y).owner.inputs[:2] == [x, y]


def test_op_without_derivative_inherits_gradient_methods():
    """graph/dependencies.py detects black boxes this way."""
    op, x = make_op_class(), pt.vector()
    assert dependencies.is_black_box(op()) and not dependencies.is_black_box(pt.sin)
    with pytest.raises(NotImplementedError):
        pt.grad(op()(x).sum(), x)
