"""Orderings and index arrays for factorizing matrices with a fixed sparsity pattern."""

import itertools

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.sparse.csgraph import depth_first_order, reverse_cuthill_mckee
from scipy.sparse.linalg import splu

from pymc_inverse.runtime.validation import check_allocation

# Wider panels move work from BLAS to the slower loops that factorize a panel.
_MAX_PANEL_WIDTH = 32
# The fraction of a panel that may be stored zeros, in return for fewer and larger panels.
_MAX_PADDING_FRACTION = 0.2


def plan_banded(rows: NDArray, columns: NDArray, size: int) -> tuple[NDArray, ...]:
    """Order a matrix for a narrow band: as given, or by reverse Cuthill-McKee if that is better.

    Returns
    -------
    rows, columns : ndarray
        The position of each entry after reordering.
    order : ndarray
        The original index of each reordered unknown.
    bandwidths : ndarray
        The numbers of diagonals below and above the main one.
    """
    plans, adjacency = [], _build_adjacency(rows, columns, size)
    for order in np.arange(size), reverse_cuthill_mckee(adjacency, True):
        rank = np.argsort(order)
        offsets = rank[rows] - rank[columns]
        bandwidths = np.array([offsets.max(initial=0), -offsets.min(initial=0)])
        plans.append((rank[rows], rank[columns], order.astype(np.int64), bandwidths))
    best = min(plans, key=lambda plan: (plan[3][0] + 1) * (plan[3].sum() + 1))
    lower, upper = best[3].tolist()
    entry_count = size * (2 * lower + upper + 3)
    check_allocation(f"The factor, a band {lower + upper + 1:,} wide,", entry_count)
    return best


def plan_cholesky(rows: NDArray, columns: NDArray, size: int) -> tuple[NDArray, ...]:
    """Order a symmetric matrix by minimum degree, and lay out its supernodal factor.

    Returns
    -------
    slots : ndarray
        Where in the factor each entry of the matrix is added.
    order : ndarray
        The original index of each reordered unknown.
    supernodes : ndarray
        For each supernode, and once more for the end: its first column, its start in
        `panel_rows` and its start in the factor.
    panel_rows : ndarray
        The rows of each panel in turn.
    column_starts : ndarray
        For each column, where its diagonal entry and its first entry lie in the factor.
    relative : ndarray
        A row r below a panel's diagonal block updates column r. The first ``len(panel_rows)``
        entries point, for each such row, into the rest of this array, which lists the positions
        in column r of the rows below the diagonal block.
    """
    order, patterns = _factorize_symbolically(_build_adjacency(rows, columns, size))
    first_columns = _find_supernodes(patterns)
    panels = [
        np.concatenate([np.arange(first, end), patterns[end - 1]])
        for first, end in itertools.pairwise(first_columns)
    ]
    panel_rows = np.concatenate(panels)
    widths, heights = np.diff(first_columns), np.array([len(panel) for panel in panels])
    row_starts, offsets = _compute_offsets(heights), _compute_offsets(widths * heights)
    if offsets[-1] >= 2**32:
        raise ValueError(f"The factor would have {offsets[-1]:,} entries; the limit is 2**32.")

    owner = np.repeat(np.arange(len(panels)), widths)
    local_column = np.arange(size) - first_columns[owner]
    starts = offsets[owner] + local_column * heights[owner]
    panel_of = np.repeat(np.arange(len(panels)), heights)
    keys = panel_of * size + panel_rows

    def find_position(row: NDArray, column: NDArray) -> NDArray:
        return np.searchsorted(keys, owner[column] * size + row) - row_starts[owner[column]]

    rank = np.argsort(order)
    low, high = np.sort([rank[rows], rank[columns]], axis=0)
    slots = starts[low] + find_position(high, low)

    # Consecutive rows that update the same supernode share one list of positions.
    depth = np.arange(len(panel_rows)) - row_starts[panel_of] - widths[panel_of]
    is_list_start = (depth >= 0) & (np.diff(owner[panel_rows], prepend=-1) != 0)
    head_rows = np.flatnonzero(is_list_start)
    lengths = row_starts[panel_of[head_rows] + 1] - head_rows
    list_starts = _compute_offsets(lengths)
    members = np.repeat(head_rows - list_starts[:-1], lengths) + np.arange(list_starts[-1])
    positions = find_position(panel_rows[members], np.repeat(panel_rows[head_rows], lengths))
    head_pointers = np.append(0, len(panel_rows) + list_starts[:-1] - depth[head_rows])
    pointers = head_pointers[np.cumsum(is_list_start)]

    plan = (
        slots,
        order,
        np.column_stack([first_columns, row_starts, offsets]),
        panel_rows,
        np.column_stack([starts + local_column, starts]),
        np.concatenate([pointers, positions]),
    )
    return tuple(array.astype(np.uint32) for array in plan)


def _compute_offsets(lengths: NDArray) -> NDArray:
    return np.append(0, np.cumsum(lengths))


def _build_adjacency(rows: NDArray, columns: NDArray, size: int) -> sparse.csr_array:
    entries = sparse.csr_array((np.ones(len(rows)), (rows, columns)), shape=(size, size))
    return entries + entries.T


def _factorize_symbolically(graph: sparse.csr_array) -> tuple[NDArray, list[NDArray]]:
    """Return an elimination order, and the factor's rows below the diagonal in each column."""
    size = graph.shape[0]
    # SciPy has minimum degree only inside its LU, so factorize a diagonally dominant matrix.
    dominant = sparse.csc_array(graph + sparse.diags_array(graph.sum(axis=0) + 1))
    lu = splu(dominant, "MMD_AT_PLUS_A", diag_pivot_thresh=0, options={"SymmetricMode": True})
    check_allocation("Laying out the factor", 5 * lu.nnz)  # half of these go into Python sets
    order = np.argsort(lu.perm_c)
    upper = sparse.triu(graph[order][:, order], k=1, format="csr")

    fill = [set(row.tolist()) for row in np.split(upper.indices, upper.indptr[1:-1])]
    parents = np.full(size, size)
    for column, pattern in enumerate(fill):
        if pattern:
            parents[column] = parent = min(pattern)
            fill[parent] |= pattern - {parent}

    # In a postorder of the elimination tree, columns with the same rows are adjacent.
    tree = sparse.csr_array((np.ones(size), (parents, np.arange(size))), shape=(size + 1,) * 2)
    tree = sparse.csr_array((tree.data, size - tree.indices, tree.indptr), shape=tree.shape)[::-1]
    postorder = size - depth_first_order(tree.sorted_indices(), 0, return_predecessors=False)[:0:-1]
    rank = np.argsort(postorder)
    return order[postorder], [np.sort(rank[list(fill[column])]) for column in postorder]


def _find_supernodes(patterns: list[NDArray]) -> NDArray:
    """Return the first column of each supernode, followed by the number of columns."""
    first_columns, padding = [0], 0
    for column in range(1, len(patterns)):
        previous, width = patterns[column - 1], column - first_columns[-1]
        height = width + 1 + len(patterns[column])
        padding += width * (len(patterns[column]) + 1 - len(previous))
        is_parent = len(previous) > 0 and previous[0] == column
        max_padding = _MAX_PADDING_FRACTION * (width + 1) * height
        if not is_parent or width == _MAX_PANEL_WIDTH or padding > max_padding:
            first_columns.append(column)
            padding = 0
    return np.array([*first_columns, len(patterns)])
