"""Replaces a sum over the data by a few terms, if the summand is quadratic in the data.

The residuals of a regression are a combination ``D @ c`` of a few data columns D, with coefficients
c that do not vary in the loop. With ``D = Q @ R``, their inner product with any other such vector v
is ``(R @ c) @ (Q.T @ v)``. Both factors come from evaluating the original expressions with each
column replaced by its projection. This is backward stable, unlike a formula in ``D.T @ D``. But its
errors are relative to the norms of the columns, while those of the loop are relative to each row
and average out. The loop is kept where that difference could matter.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

import numpy as np
from scipy import linalg

from pymc_inverse.backends.fusion.expressions import Expression, ExpressionBuilder, sort_expressions

_MAX_COLUMN_COUNT = 20
_MIN_ROWS_PER_COLUMN = 2
_MAX_SUMMAND_SIZE = 200  # bounds the depth of recursion
# Rounding shifts a posterior by about 5 eps sqrt(n) / s standard deviations, where s is the least
# singular value of the n rows with normalized columns. This limits that shift to about 0.005.
_MIN_SINGULAR_VALUE_PER_ROOT_LENGTH = 1000 * np.finfo(float).eps
_MAX_ERROR_RATIO = 100  # of the error bounds of a projection and of the loop

# A product of data columns, each to the power 1 or -1. The empty product is a column of ones.
type Column = tuple[tuple[Expression, int], ...]
type Vector = list[Expression]
# Maps an expression times a column; None means that the expression must be split further.
type TermMap = Callable[[Expression, Column], Vector | None]


class _NotAffineError(Exception):
    """An expression is not an affine function of a few finite data columns."""


class _InaccurateError(Exception):
    """The factorization cannot replace a loop accurately, so an expanded sum cannot either."""


class SumReducer:
    """Rewrites sums over a loop of `length` iterations."""

    def __init__(self, builder: ExpressionBuilder, length: int) -> None:
        self.builder, self.length = builder, length
        self._one = builder.create_constant(1)
        self._factors = builder.factorizations

    def reduce_sum(self, summand: Expression) -> Expression | None:
        """Return the sum of `summand` without a loop, or None if that is not possible."""
        terms = sort_expressions([summand], lambda x: not x.is_variant)
        if len(terms) > _MAX_SUMMAND_SIZE or not all(map(_is_polynomial_operation, terms)):
            return None
        with suppress(_NotAffineError, _InaccurateError), np.errstate(all="ignore"):
            return self._map_linearly(summand, (), self._sum_term)[0]
        return None

    def _sum_term(self, x: Expression, weight: Column) -> Vector | None:
        if x is self._one:
            return [self.builder.create_constant(self._evaluate_column(weight).sum())]
        if x.kind == "mul" and all(y.is_variant and not _is_data(y) for y in x.operands):
            return [self._compute_inner_product(x.operands[0], x.operands[1], weight)]
        if x.kind in ("add", "sub") and x.is_variant:
            with suppress(_NotAffineError):
                return [self._compute_inner_product(x, self._one, weight)]
        return None

    def _compute_inner_product(
        self, first: Expression, second: Expression, weight: Column
    ) -> Expression:
        """Return the sum of ``first * second * weight``."""
        columns = self._find_columns(first)
        if len(columns) > min(_MAX_COLUMN_COUNT, self.length / _MIN_ROWS_PER_COLUMN):
            raise _InaccurateError
        if columns not in self._factors:
            matrix = np.array([self._evaluate_column(column) for column in columns]).T
            self._factors[columns] = linalg.qr(matrix, overwrite_a=True, mode="economic")
        _, triangle = self._factors[columns]
        singular_value = linalg.svdvals(triangle / np.linalg.norm(triangle, axis=0))[-1]
        if singular_value < _MIN_SINGULAR_VALUE_PER_ROOT_LENGTH * np.sqrt(self.length):
            raise _InaccurateError
        project = partial(self._project_term, columns)
        vectors = (
            self._map_linearly(first, (), project),
            self._map_linearly(second, weight, project),
        )
        products = [self._scale("mul", *pair) for pair in zip(*vectors[::-1], strict=True)]
        return self.builder.combine("add", products)

    def _find_columns(self, x: Expression) -> tuple[Column, ...]:
        columns: dict[Column, None] = {}

        def record_column(term: Expression, weight: Column) -> Vector | None:
            if term is not self._one:
                return None
            columns[weight] = None
            return []

        self._map_linearly(x, (), record_column)
        return tuple(columns)

    def _project_term(
        self, columns: tuple[Column, ...], x: Expression, weight: Column
    ) -> Vector | None:
        if x is not self._one:
            return None
        basis, triangle = self._factors[columns]
        if weight in columns:
            return list(map(self.builder.create_constant, triangle[:, columns.index(weight)]))
        values = self._evaluate_column(weight)
        for column in map(self._evaluate_column, columns):
            # The bounds differ if `values` is large only in rows where `column` is small.
            norm_bound = np.linalg.norm(column) * np.linalg.norm(values)
            if 0 < np.abs(column) @ np.abs(values) < norm_bound / _MAX_ERROR_RATIO:
                raise _InaccurateError
        return list(map(self.builder.create_constant, values @ basis))

    def _map_linearly(self, root: Expression, root_weight: Column, map_term: TermMap) -> Vector:
        """Return the image of ``root * root_weight`` under the linear map `map_term`."""
        builder, images = self.builder, dict[tuple[Expression, Column], Vector]()

        def get_image(x: Expression, weight: Column) -> Vector:
            if (x, weight) not in images:
                image = map_term(x, weight)
                images[x, weight] = split_term(x, weight) if image is None else image
            return images[x, weight]

        def split_term(x: Expression, weight: Column) -> Vector:
            if not x.is_variant:
                return [self._scale("mul", y, x) for y in get_image(self._one, weight)]
            if _is_data(x):
                return get_image(self._one, (*weight, (x, 1)))
            if x.kind in ("add", "sub", "neg"):
                rows = zip(*(get_image(y, weight) for y in x.operands), strict=True)
                return [builder.apply(x.kind, *row) for row in rows]
            if x.kind == "select" and not x.operands[0].is_variant:
                rows = zip(*(get_image(y, weight) for y in x.operands[1:]), strict=True)
                return [builder.select(x.operands[0], *row) for row in rows]
            orders = {"mul": [x.operands, x.operands[::-1]], "div": [x.operands]}.get(x.kind, [])
            for term, factor in orders:
                if not factor.is_variant:
                    return [self._scale(x.kind, y, factor) for y in get_image(term, weight)]
            for term, factor in orders:
                if _is_data(factor):
                    return get_image(term, (*weight, (factor, 1 if x.kind == "mul" else -1)))
            raise _NotAffineError

        return get_image(root, root_weight)

    def _scale(self, kind: str, x: Expression, factor: Expression) -> Expression:
        """Multiply or divide `x`, keeping the zeros of R even if `factor` is infinite."""
        return x if x.is_equal_to(0) else self.builder.apply(kind, x, factor)

    def _evaluate_column(self, column: Column) -> np.ndarray:
        values = np.ones(self.length)
        for x, exponent in column:
            (np.multiply if exponent > 0 else np.divide)(values, self._evaluate(x), out=values)
        # A column of zeros would hide a coefficient that is NaN.
        if not 0 < values @ values < np.inf:
            raise _NotAffineError
        return values

    def _evaluate(self, x: Expression) -> np.ndarray:
        if x.kind == "data":
            return self.builder.data[x.attribute]  # type: ignore[no-any-return]
        if x.kind in ("index", "constant"):
            return np.arange(self.length) if x.kind == "index" else np.array(x.attribute)
        operands = list(map(self._evaluate, x.operands))
        if x.kind == "cast":
            return operands[0].astype(x.dtype)
        functions = {"add": np.add, "mul": np.multiply, "load": np.take}
        return functions[x.kind](*operands)  # type: ignore[operator, no-any-return]


def _is_polynomial_operation(x: Expression) -> bool:
    if x.kind == "load":
        return x.operands[0].kind == "data"
    return x.kind in ("add", "sub", "neg", "mul", "div", "select", "cast", "index")


def _is_data(x: Expression) -> bool:
    """Return whether `x` is an entry of a constant array, at an offset that is known."""
    if x.kind == "cast":
        return _is_data(x.operands[0])
    kinds = {y.kind for y in sort_expressions([x])} if x.kind == "load" else {x.kind}
    return x.kind == "load" and kinds <= {"load", "data", "index", "constant", "add", "mul"}
