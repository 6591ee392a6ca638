"""A cache of rewritten and compiled graphs, keyed by their structure.

Two graphs have the same structure if they apply equal ops to equal constants, and to inputs and
shared variables of equal types. The values of shared variables are not part of the key, so one
entry serves every data set.
"""

import threading
from collections.abc import Callable, Hashable, Iterable, Sequence
from copy import copy
from hashlib import sha256
from typing import Any

import numpy as np
from cachetools import LRUCache
from pytensor.compile import SharedVariable
from pytensor.compile.io import In, Out
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.traversal import toposort
from pytensor.tensor.random.type import RandomType

from pymc_inverse.graph.cloning import clone_graphs, clone_shared, find_shared

_MAX_ENTRY_COUNT = 256
# Compiling temporarily changes PyTensor's global configuration.
_build_lock = threading.RLock()

type Graphs = Sequence[Variable]


class GraphCache(threading.local):
    """Results by graph structure. A cache that is not `is_enabled` stores nothing.

    Each thread has its own entries, since a PyTensor function is not thread-safe. The entries hold
    addresses in one process, so they are not pickled.
    """

    def __init__(self, is_enabled: bool = True) -> None:
        self.is_enabled = is_enabled
        self._entries: LRUCache[Hashable, Any] = LRUCache(_MAX_ENTRY_COUNT)

    def __reduce__(self) -> Any:
        return GraphCache, (self.is_enabled,)

    def get_or_build[T](self, key: Hashable, build: Callable[[], T]) -> T:
        """Return ``build()``, which is called once for each key."""
        if (entry := self._entries.get(key)) is None:
            with _build_lock:
                entry = self._entries[key] = build()
        return entry  # type: ignore[no-any-return]

    def get_by_structure[T](
        self, key: Hashable, inputs: Graphs, graphs: Graphs, build: Callable[[], T]
    ) -> tuple[T, dict[Variable, Variable]]:
        """Return ``build()``, which is called once for each key and structure of `graphs`.

        The dict maps the variables of the graphs that `build` saw to those of `graphs`.
        """
        if not self.is_enabled:
            return build(), {}
        structure, variables = _read_structure(inputs, graphs)
        result, originals = self.get_or_build((key, structure), lambda: (build(), variables))
        return result, dict(zip(originals, variables, strict=True))

    def transform_graphs(
        self, key: Hashable, inputs: Graphs, graphs: Graphs, transform: Callable[[], Graphs]
    ) -> list[Variable]:
        """Return the graphs that `transform` derives from `graphs`, such as their gradient."""
        results, clones = self.get_by_structure(key, inputs, graphs, transform)
        return clone_graphs(results, clones) if self.is_enabled else list(results)

    def compile_function(
        self, key: Hashable, compile_graphs: Callable[..., Any], inputs: Sequence[Any], outputs: Any
    ) -> Callable[..., Any]:
        """Return ``compile_graphs(inputs, outputs)``, with arguments as for `pytensor.function`."""
        if not self.is_enabled:
            return compile_graphs(inputs, outputs)  # type: ignore[no-any-return]
        is_list = isinstance(outputs, list | tuple)
        specifications = list(outputs) if is_list else [outputs]
        graphs = list(map(_unwrap_variable, specifications))

        def build() -> tuple[Callable[..., Any], dict[Variable, Variable]]:
            private = {x: clone_shared(x, x.get_value(borrow=True)) for x in find_shared(graphs)}
            pairs = zip(specifications, clone_graphs(graphs, dict(private)), strict=True)
            clones = [_rewrap_variable(specification, clone) for specification, clone in pairs]
            return compile_graphs(inputs, clones if is_list else clones[0]), private

        key = key, is_list, *map(_describe_wrapper, [*inputs, *specifications])
        variables = list(map(_unwrap_variable, inputs))
        (function, private), current = self.get_by_structure(key, variables, graphs, build)
        return BoundFunction(function, ((target, current[x]) for x, target in private.items()))


NO_CACHE = GraphCache(is_enabled=False)


class BoundFunction:
    """A cached function that reads other shared variables than those it was compiled with.

    `bindings` pairs each shared variable of the function with the one that provides its value.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        bindings: Iterable[tuple[SharedVariable, SharedVariable]],
    ) -> None:
        self._function, pairs = function, list(bindings)
        self._cells = [(target.container.storage, x.container.storage) for target, x in pairs]
        is_random = [isinstance(x.type, RandomType) for _, x in pairs]
        self._rng_cells = [
            cells for cells, flag in zip(self._cells, is_random, strict=True) if flag
        ]

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        """Load the shared values, call the function, and store the generators' new states."""
        for target, source in self._cells:
            target[0] = source[0]
        result = self._function(*arguments, **keywords)
        for target, source in self._rng_cells:
            source[0] = target[0]
        return result


def _read_structure(inputs: Graphs, graphs: Graphs) -> tuple[Hashable, list[Variable]]:
    """Return a key for the structure of `graphs`, and all their variables in canonical order."""
    indices: dict[Variable, int] = {}
    parts: list[Any] = []

    def get_index(x: Variable) -> int:
        if x not in indices:
            indices[x] = len(indices)
            identity = _describe_constant(x) if isinstance(x, Constant) else x.name
            parts.append((type(x), x.type, identity))
        return indices[x]

    input_indices = tuple(map(get_index, inputs))
    for node in toposort(graphs, blockers=inputs):
        operands = tuple(map(get_index, node.inputs))
        parts.append((node.op, operands, tuple(y.type for y in node.outputs)))
        for y in node.outputs:
            indices.setdefault(y, len(indices))
    output_indices = tuple(map(get_index, graphs))
    return (input_indices, output_indices, *parts), list(indices)


def _describe_constant(constant: Constant) -> Hashable:
    if not isinstance(data := constant.data, np.ndarray):
        return constant.signature()  # type: ignore[no-any-return]
    if getattr(constant.tag, "digest", (None,))[0] is not data:
        constant.tag.digest = data, sha256(np.ascontiguousarray(data).data).digest()
    return data.shape, constant.tag.digest[1]


def _unwrap_variable(specification: Any) -> Variable:
    return specification.variable if isinstance(specification, In | Out) else specification


def _rewrap_variable(specification: Any, variable: Variable) -> Any:
    if not isinstance(specification, Out):
        return variable
    clone = copy(specification)
    clone.variable = variable
    return clone


def _describe_wrapper(specification: Any) -> str:
    is_wrapper = isinstance(specification, In | Out)
    return str(vars(specification) | {"variable": None}) if is_wrapper else ""
