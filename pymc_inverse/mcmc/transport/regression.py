"""Sparse polynomial regression on the draws of a Markov chain, by forward selection of monomials.

A candidate is the product of an input and either another input or a selected monomial. Each
iteration selects the candidate that most reduces the residual sum of squares (orthogonal least
squares; Chen, Billings and Luo 1989). The selection ends when the leave-one-out error no longer
falls significantly, relative to the effective sample size of the residuals.
"""

from typing import NamedTuple

import numpy as np
from numba import njit

from pymc_inverse.runtime import numba_cache  # noqa: F401

_MAX_CANDIDATES = 600
_MIN_DEVIANCE = 10.0  # the reduction in deviance that makes one monomial significant
_LOOKAHEAD = 4  # the insignificant monomials after which the selection stops
_MIN_ESS, _MIN_DRAWS_PER_TERM = 10.0, 6
_COLLINEARITY_TOLERANCE = 1e-20  # of a candidate's squared norm


class Polynomial(NamedTuple):
    """A polynomial of k inputs. Monomial 0 is the constant, and ``1 + j`` is input j."""

    operands: np.ndarray  # monomial ``1 + k + t`` is the product of the monomials ``operands[t]``
    coefficients: np.ndarray  # of every monomial
    fitted: np.ndarray  # its value at each draw


def fit_polynomial(
    inputs: np.ndarray,
    values: np.ndarray,
    weights: np.ndarray,
    max_degree: int,
    max_terms: int,
    is_linear_dense: bool,
) -> Polynomial:
    """Fit `values` by a polynomial of the rows of `inputs`, which is [input, draw].

    `weights` multiply the residuals. With `is_linear_dense` every input has a coefficient;
    otherwise the inputs are candidates like the other monomials.
    """
    monomials = np.vstack([np.ones(len(values)), inputs])
    dense_count = len(monomials) if is_linear_dense else 1
    max_terms = max(min(max_terms, len(values) // _MIN_DRAWS_PER_TERM - dense_count), 0)
    basis = np.empty((dense_count + max_terms, len(values)))
    basis[:dense_count] = np.linalg.qr((monomials[:dense_count] * weights).T)[0].T
    monomials = np.vstack([monomials, np.empty((max_terms, len(values)))])
    operands = _select_monomials(
        monomials, basis, len(inputs), weights * values, weights, max_degree
    )
    indices = np.append(np.arange(dense_count), 1 + len(inputs) + np.arange(len(operands)))
    design, basis = monomials[indices], basis[: len(indices)]
    coefficients = np.zeros(1 + len(inputs) + len(operands))
    coefficients[indices] = np.linalg.solve(
        basis @ (design * weights).T, basis @ (weights * values)
    )
    return Polynomial(operands, coefficients, coefficients[indices] @ design)


@njit(cache=True, error_model="numpy")
def _select_monomials(
    monomials: np.ndarray,
    basis: np.ndarray,
    input_count: int,
    values: np.ndarray,
    weights: np.ndarray,
    max_degree: int,
) -> np.ndarray:
    """Return the operands of the significant monomials, and fill the free rows of two arrays.

    `monomials` gets their values, and `basis` an orthonormal basis of their weighted values.
    """
    draw_count, max_terms = len(values), len(monomials) - 1 - input_count
    dense_count = len(basis) - max_terms
    residual = values.copy()
    _orthogonalize(residual, basis[:dense_count])
    # A monomial's key is the sum of its inputs' keys, which identifies equal products.
    keys, degrees = np.zeros(len(monomials), np.int64), np.zeros(len(monomials), np.int64)
    for j in range(input_count):
        keys[1 + j], degrees[1 + j] = (j + 7) ** 9, 1
    capacity = min(_MAX_CANDIDATES, len(monomials) * input_count)
    candidates, pairs = np.empty((capacity, draw_count)), np.empty((capacity, 2), np.int64)
    norms_sq, min_norms_sq = np.empty(capacity), np.empty(capacity)
    operands = np.empty((max_terms, 2), np.int64)
    candidate_count, next_parent = 0, 1 if dense_count > 1 else 0
    significant_count, significant_error = (
        0,
        _sum_leave_one_out_errors(residual, basis[:dense_count]),
    )
    for term in range(max_terms):
        row, rank = 1 + input_count + term, dense_count + term
        for parent in range(next_parent, row):
            for j in range(1, 1 + input_count if degrees[parent] < max_degree else 0):
                is_new = candidate_count < capacity
                for c in range(candidate_count):
                    is_new &= keys[pairs[c, 0]] + keys[pairs[c, 1]] != keys[parent] + keys[j]
                if is_new:
                    column = candidates[candidate_count]
                    for i in range(draw_count):
                        column[i] = monomials[parent, i] * monomials[j, i] * weights[i]
                    min_norms_sq[candidate_count] = _COLLINEARITY_TOLERANCE * np.dot(column, column)
                    norms_sq[candidate_count] = _orthogonalize(column, basis[:rank])
                    pairs[candidate_count, 0], pairs[candidate_count, 1] = parent, j
                    candidate_count += 1
        next_parent, best, max_gain = row, -1, 0.0
        for c in range(candidate_count):
            if term and norms_sq[c] > min_norms_sq[c]:
                norms_sq[c] = _orthogonalize(candidates[c], basis[rank - 1 : rank])
            if norms_sq[c] > min_norms_sq[c]:
                gain = np.dot(candidates[c], residual) ** 2 / norms_sq[c]
                if gain > max_gain:
                    best, max_gain = c, gain
        if best < 0:
            break
        left, right = operands[term, 0], operands[term, 1] = pairs[best, 0], pairs[best, 1]
        keys[row], degrees[row] = keys[left] + keys[right], degrees[left] + 1
        norm, norms_sq[best] = np.sqrt(_orthogonalize(candidates[best], basis[:rank])), 0.0
        for i in range(draw_count):
            basis[rank, i] = candidates[best, i] / norm
            monomials[row, i] = monomials[left, i] * monomials[right, i]
        residual_sum = _orthogonalize(residual, basis[rank : rank + 1])
        correlation = max(np.dot(residual[1:], residual[:-1]) / residual_sum, 0.0)
        ess = max(draw_count * (1 - correlation) / (1 + correlation), _MIN_ESS)
        pending_count = term + 1 - significant_count
        error = _sum_leave_one_out_errors(residual, basis[: rank + 1])
        if ess * np.log(significant_error / error) > _MIN_DEVIANCE * pending_count:
            significant_count, significant_error = term + 1, error
        elif pending_count == _LOOKAHEAD:
            break
    return operands[:significant_count]


@njit(cache=True, error_model="numpy")
def _sum_leave_one_out_errors(residual: np.ndarray, basis: np.ndarray) -> float:
    """Return the sum of the squared errors with which each value is predicted from the others."""
    complements = np.ones(len(residual))  # of the leverages
    for k in range(len(basis)):
        for i in range(len(residual)):
            complements[i] -= basis[k, i] ** 2
    total = 0.0
    for i in range(len(residual)):
        total += (residual[i] / max(complements[i], 1e-12)) ** 2
    return total


@njit(cache=True)
def _orthogonalize(vector: np.ndarray, basis: np.ndarray) -> float:
    """Subtract the projection on each row of `basis` in place; return the new squared norm."""
    for k in range(len(basis)):
        coefficient = np.dot(basis[k], vector)
        for i in range(len(vector)):
            vector[i] -= coefficient * basis[k, i]
    return np.dot(vector, vector)  # type: ignore[no-any-return]
