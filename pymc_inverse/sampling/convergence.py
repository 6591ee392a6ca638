"""R-hat and ESS over thousands of values, with a multiple-testing correction.

ArviZ takes milliseconds for each value. So one pass over the draws ranks all values by three
scores, and ArviZ examines the worst by each score.
"""

import logging
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import xarray as xr
from arviz_stats.base import array_stats
from pymc import Model
from pymc.stats.convergence import log_warnings, warn_divergences, warn_treedepth
from scipy import special, stats

# The probability that any value of a converged run exceeds its R-hat limit.
FALSE_ALARM_RATE = 0.002
_WORST_COUNT, _ESS_CANDIDATE_COUNT = 8, 128
_BATCHES_PER_HALF = 10

_log = logging.getLogger("pymc.inverse")

# PyMC's own limits.
_MIN_DRAWS = _MIN_ESS_PER_CHAIN = 100


class ConvergenceSummary(NamedTuple):
    """The worst R-hat and ESS of a set of values."""

    n_values: int  # excluding constants
    rhat: float
    max_rhat: float  # the limit for that value
    rhat_label: str
    ess: float  # within chains, so that differences between chains do not reduce it
    ess_label: str
    ess_at_rhat: float

    @property
    def chains_agree(self) -> bool:
        """Whether R-hat is within the range of Monte Carlo error."""
        return self.rhat <= self.max_rhat

    def describe(self, description: str) -> str:
        """Return the figures as a sentence; `description` names the values."""
        return (
            f"Over {self.n_values:,} {description}, R-hat reaches {self.rhat:.3f} at "
            f"{self.rhat_label} (limit {self.max_rhat:.3f}), and the minimum ESS is "
            f"{self.ess:,.0f} at {self.ess_label}."
        )


def compute_worst_convergence(draws: xr.Dataset) -> ConvergenceSummary | None:
    """Return the worst R-hat and ESS of (chain, draw, ...) variables; None if nothing varies."""
    labels, chains, count = _select_worst_values(draws, _WORST_COUNT)
    if not count:
        return None
    with np.errstate(divide="ignore", invalid="ignore"):
        rhat = np.nan_to_num(compute_rhat(chains), nan=1.0, posinf=np.inf)
    bulk = _compute_within_ess(chains)
    folded = _compute_within_ess(_fold(chains))
    # For m half chains, (R² - 1) ESS / m is about F-distributed; an ESS has about ESS/6 degrees of
    # freedom. Each value is tested twice: for its location and for its scale.
    m, ess = 2 * len(chains), np.minimum(np.minimum(bulk, folded), chains[..., 0].size)
    quantile = stats.f.isf(FALSE_ALARM_RATE / (2 * count), m - 1, np.maximum(ess, 100) / 6)
    limit = np.maximum(np.sqrt(1 + quantile * m / np.maximum(ess, 100)), 1.01)
    i = np.argmax(np.where(rhat > limit, rhat, 0) if (rhat > limit).any() else rhat)
    j = np.argmin(bulk)
    return ConvergenceSummary(count, rhat[i], limit[i], labels[i], bulk[j], labels[j], bulk[i])


def compute_min_bulk_ess(draws: xr.Dataset) -> float:
    """Return the least bulk ESS of the values that vary; of many, among those that score worst."""
    return float(compute_bulk_ess(_select_worst_values(draws, _ESS_CANDIDATE_COUNT)[1]).min())


def select_free_draws(draws: xr.Dataset, model: Model) -> xr.Dataset:
    """Return the free variables of `draws`, or all its variables if it has none of them."""
    free = [rv.name for rv in model.free_RVs if rv.name in draws]
    return draws[free] if free else draws


def _select_worst_values(draws: xr.Dataset, count: int) -> tuple[tuple[str, ...], np.ndarray, int]:
    """Return the labels and draws of the worst `count` values by each score, and how many vary."""
    arrays = {name: x.values.reshape(*x.shape[:2], -1) for name, x in draws.items() if x.size}
    if draws.sizes["chain"] == 1:  # treat the halves of a single chain as two chains
        arrays = {name: _split_chains(x) for name, x in arrays.items()}
    scores = np.hstack([np.empty((3, 0)), *map(_compute_scores, arrays.values())])
    varying = np.flatnonzero(np.isfinite(scores[0]))
    if not len(varying):
        return (), np.empty(0), 0
    worst = np.unique(varying[np.argsort(-scores[:, varying], axis=1)[:, :count]])
    labels, columns = zip(*_iterate_columns(draws, arrays, worst), strict=True)
    return labels, np.stack(columns, axis=-1).astype(float), len(varying)


def compute_bulk_ess(chains: np.ndarray) -> np.ndarray:
    """Return the bulk ESS of each value of a (chain, draw, ...) array."""
    return np.asarray(array_stats.ess(_compute_normal_scores(chains), 0, 1, method="mean"))


def compute_rhat(chains: np.ndarray) -> np.ndarray:
    """Return the rank-normalized R-hat of each value; for one chain, that of its halves."""
    chains = _split_chains(chains) if len(chains) == 1 else chains
    scores = map(_compute_normal_scores, (chains, _fold(chains)))
    return np.fmax(*(array_stats.rhat(x, 0, 1, method="split") for x in scores))


def _compute_normal_scores(chains: np.ndarray) -> np.ndarray:
    return special.ndtri((_rank(chains) - 3 / 8) / (len(chains) * chains.shape[1] + 1 / 4))


def _rank(chains: np.ndarray) -> np.ndarray:
    """Rank the draws of all values in one call, which is much faster than ArviZ's loop."""
    return stats.rankdata(np.concatenate(chains), axis=0).reshape(chains.shape)


def _fold(chains: np.ndarray) -> np.ndarray:
    return np.abs(chains - np.median(chains, axis=(0, 1)))


def _split_chains(x: np.ndarray) -> np.ndarray:
    half = x.shape[1] // 2
    return np.concatenate([x[:, :half], x[:, -half:]])


def _compute_within_ess(chains: np.ndarray) -> np.ndarray:
    ranks = _rank(_split_chains(chains))
    centered = ranks - ranks.mean(axis=1, keepdims=True)
    return np.asarray(array_stats.ess(centered, 0, 1, method="identity"))


def _compute_scores(x: np.ndarray) -> np.ndarray:
    """Return three scores: the half chains' differences in mean and variance, and their drift."""
    n_chains, n_draws, size = x.shape
    batches = min(_BATCHES_PER_HALF, n_draws // 4)
    length, origin = n_draws // (2 * batches), x[0, 0].astype(float)
    means, squares = np.empty((2, n_chains, 2 * batches, size))
    with np.errstate(all="ignore"):
        for chain, batch in np.ndindex(n_chains, 2 * batches):
            start = batch * n_draws // (2 * batches)
            offsets = x[chain, start : start + length] - origin
            means[chain, batch] = offsets.sum(axis=0) / length
            squares[chain, batch] = np.einsum("ij,ij->j", offsets, offsets) / length
        means, squares = (y.reshape(2 * n_chains, batches, size) for y in (means, squares))
        centers = means.mean(axis=1)
        within = np.maximum(squares.mean(axis=1) - centers**2, 0)
        total = within.mean(axis=0) + centers.var(axis=0)
        total[~(total > (1e-13 * origin) ** 2)] = np.nan  # constant up to rounding
        variations = [centers.var(axis=0), within.std(axis=0), means.var(axis=1).mean(axis=0)]
        return np.array(variations) / total


def _iterate_columns(
    draws: xr.Dataset, arrays: dict, indices: np.ndarray
) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the label and draws at each of `indices`, which index the concatenated variables."""
    start = 0
    for name, x in arrays.items():
        array, stop = draws[name], start + x.shape[-1]
        for index in indices[(start <= indices) & (indices < stop)] - start:
            location = zip(array.dims[2:], np.unravel_index(index, array.shape[2:]), strict=True)
            labels = [array[dim].values[i] for dim, i in location]
            text = ", ".join(f"{y:.4g}" if isinstance(y, np.floating) else str(y) for y in labels)
            yield f"{name}[{text}]" if text else str(name), x[..., index]
        start = stop


def warn_of_poor_mixing(result: xr.DataTree, model: Model, checks_ess: bool = True) -> None:
    """Log the warnings of `pm.sample`, whose own checks can take longer than sampling a field."""
    log_warnings(warn_divergences(result) + warn_treedepth(result))
    draws = result["posterior"].to_dataset()
    if draws.sizes["draw"] < _MIN_DRAWS:
        _log.info("Convergence is not checked with fewer than %d draws.", _MIN_DRAWS)
        return
    summary = compute_worst_convergence(select_free_draws(draws, model))
    min_ess = _MIN_ESS_PER_CHAIN * draws.sizes["chain"] if checks_ess else 0
    if summary is None:
        if any(rv.name in draws for rv in model.free_RVs):
            _log.warning("The chains have not moved.")
    elif not summary.chains_agree or summary.ess < min_ess:
        issue = "have too few effective draws" if summary.chains_agree else "disagree"
        advice = "Run longer, or call pmi.diagnose to find the cause."
        _log.warning("The chains %s. %s %s", issue, summary.describe("values"), advice)
