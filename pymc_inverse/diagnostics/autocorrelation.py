"""Tests residuals for autocorrelation along the ordered axes of the observed variables.

Under a correct model, the residuals at one posterior draw are independent and standard normal,
however flexible the model is (Johnson 2007, Bayesian Analysis 2). Those at the posterior mean are
not. So the autocorrelations are computed per draw, and averaging them only lowers their variance.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd
from pymc import Model
from pytensor.graph.traversal import toposort
from scipy import stats

# A period of four samples has no autocorrelation at lag one.
_MAX_LAG = 3
_MIN_PAIR_COUNT = 8


class Autocorrelation(NamedTuple):
    """The autocorrelation of one observed variable along one axis."""

    variable: str
    axis: str
    lag: int
    value: float
    p_value: float


class _Pairs(NamedTuple):
    variable: str
    axis: str
    lag: int
    first: np.ndarray  # flat indices into the variable's residuals
    second: np.ndarray


class AutocorrelationTest:
    """Accumulates autocorrelations over draws. `is_missing` masks each variable's data."""

    def __init__(self, model: Model, is_missing: Mapping[str, np.ndarray]) -> None:
        self._pairs = [x for name in is_missing for x in _find_pairs(model, name, is_missing[name])]
        self._sums, self._draw_count = np.zeros(len(self._pairs)), 0

    def add_draws(self, residuals: Mapping[str, np.ndarray]) -> None:
        """Add residuals of shape (draw, ...) by variable, with NaN where a datum is missing."""
        rows = {name: x.reshape(len(x), -1) for name, x in residuals.items()}
        names = {pairs.variable for pairs in self._pairs}
        variances = {name: np.nanmean(rows[name] ** 2, axis=1) + 1e-300 for name in names}
        for index, (name, _, _, first, second) in enumerate(self._pairs):
            covariances = np.vecdot(rows[name][:, first], rows[name][:, second]) / len(first)
            self._sums[index] += np.sum(covariances / variances[name])
        self._draw_count += len(next(iter(rows.values())))

    def get_most_significant(self, *, is_point_estimate: bool = False) -> Autocorrelation | None:
        """Return the least probable autocorrelation, with a Bonferroni-corrected p-value.

        Fitting makes a point estimate's residuals anticorrelated, so if `is_point_estimate`, only a
        positive autocorrelation at lag one is tested.
        """
        if not self._pairs:
            return None
        values = self._sums / self._draw_count
        z_scores = values * np.sqrt([len(pairs.first) for pairs in self._pairs])
        if is_point_estimate:
            z_scores = np.where([pairs.lag == 1 for pairs in self._pairs], z_scores.clip(0), 0)
        index = int(np.argmax(np.abs(z_scores)))
        p_value = min(1.0, 2 * len(values) * stats.norm.sf(abs(z_scores[index])))
        return Autocorrelation(*self._pairs[index][:3], values[index], p_value)


def _find_pairs(model: Model, name: str, is_missing: np.ndarray) -> Iterator[_Pairs]:
    """Yield the pairs of observed values at each lag, skipping missing values."""
    indices = np.where(is_missing, -1, np.arange(is_missing.size).reshape(is_missing.shape))
    indices, dims = _restore_imputed_shape(model, name, indices)
    for axis, dim in enumerate(dims):
        order = _get_axis_order(model, dim, indices.shape[axis])
        if order is None:
            continue
        lines = np.moveaxis(indices, axis, -1)[..., order]
        lines = np.take_along_axis(lines, np.argsort(lines < 0, kind="stable"), axis=-1)
        for lag in range(1, _MAX_LAG + 1):
            first, second = lines[..., :-lag], lines[..., lag:]
            if (is_pair := second >= 0).sum() >= _MIN_PAIR_COUNT:
                label = repr(dim) if dim else f"axis {axis}"
                yield _Pairs(name, label, lag, first[is_pair], second[is_pair])


def _restore_imputed_shape(
    model: Model, name: str, indices: np.ndarray
) -> tuple[np.ndarray, tuple[str | None, ...]]:
    """Return `indices` and their dims, undoing PyMC's flattening of data with missing values."""
    imputed = model.named_vars.get(name.removesuffix("_observed"))
    if imputed in model.deterministics and f"{imputed.name}_unobserved" in model.named_vars:
        assignment = next(x for x in toposort([imputed]) if model[name] in x.inputs)
        is_observed = assignment.inputs[-1].eval(mode="FAST_COMPILE")
        name, flat_indices, indices = imputed.name, indices, np.full(is_observed.shape, -1)
        indices[is_observed] = flat_indices
    dims = tuple(model.named_vars_to_dims.get(name, ()))
    return indices, dims if len(dims) == indices.ndim else (None,) * indices.ndim


def _get_axis_order(model: Model, dim: str | None, length: int) -> np.ndarray | None:
    """Return the indices that sort an axis by its coords, or None if those are categorical."""
    labels = pd.Index(model.coords.get(dim) or range(length))
    if pd.api.types.is_string_dtype(labels) or labels.nlevels > 1:
        return None
    is_sortable = len(labels) == length and labels.dtype != object
    return labels.argsort(kind="stable") if is_sortable else np.arange(length)
