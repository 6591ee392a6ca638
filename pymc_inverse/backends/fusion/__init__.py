"""Compiles the elementwise ops, reductions and indexing of a graph to a few fused loops.

`regions` finds the subgraphs, `lowering` turns their ops into scalar `expressions`, and `codegen`
emits LLVM IR for those. Values that do not vary in a loop are computed once, small arrays stay in
registers or on the stack, and an array is stored only if a later loop needs it.
"""
