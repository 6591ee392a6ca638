"""A model's noise-free predictions, and the normal scores of its data."""

import math
from typing import NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.censored import CensoredRV
from pymc.distributions.distribution import support_point
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors
from scipy import special

from pymc_inverse.model.block import Block
from pymc_inverse.model.full_model import FullModel
from pymc_inverse.model.gaussian_prior import lower_to_tensor
from pymc_inverse.model.likelihood import GAUSSIAN_FAMILIES, get_observed_values, read_observation
from pymc_inverse.model.variables import is_continuous

# Beyond this score, a distribution function rounds to 0 or 1 in float64.
_MAX_SCORE = 8.3


class _ScoreGraphs(NamedTuple):
    predicted: Variable
    score: Variable  # a standard normal residual, or else the log distribution function
    is_normal: bool
    log_mass: Variable | None = None  # of discrete data
    has_fixed_noise: bool = False  # whether its noise level is independent of the unknowns


class ResidualScorer:
    """The predictions and normal scores of the observed variables, at one solve per point.

    A score is standard normal at the true unknowns. For Gaussian noise it is the whitened residual,
    and otherwise the normal quantile of the datum's distribution function, randomized for counts
    (Dunn and Smyth 1996). Variables that have no distribution function are omitted. Predictions and
    scores are NaN for a missing datum.
    """

    def __init__(self, problem: FullModel, rng: np.random.Generator) -> None:
        pairs = [(rv.name, _build_graphs(problem.block, rv)) for rv in problem.model.observed_RVs]
        self._graphs = {name: graphs for name, graphs in pairs if graphs is not None}
        self.shapes = {name: problem.block.infer_shape(g.score) for name, g in self._graphs.items()}
        self.is_missing = {k: problem.mask_missing(k, shape) for k, shape in self.shapes.items()}
        self.size = sum(int((~missing).sum()) for missing in self.is_missing.values())
        self._uniforms = {name: rng.random(shape) for name, shape in self.shapes.items()}
        parts = [
            pt.broadcast_to(part, self.shapes[name])
            for name, graphs in self._graphs.items()
            for part in (graphs.predicted, graphs.score, graphs.log_mass)
            if part is not None
        ]
        self._evaluate_rows = problem.compile_graphs(parts) if parts else None

    def evaluate(self, points: np.ndarray) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
        """Return the predictions and the scores by name, with a leading axis for the points."""
        predicted, scores = {}, {}
        flat = self._evaluate_rows(points) if self._evaluate_rows else points[:, :0]
        for name, graphs in self._graphs.items():
            count, shape = 2 if graphs.log_mass is None else 3, self.shapes[name]
            columns, flat = np.split(flat, [count * math.prod(shape)], axis=1)
            columns = columns.reshape(len(points), count, *shape)
            predicted[name], score, *log_mass = columns.swapaxes(0, 1)
            if log_mass:
                mass_fraction = np.exp(np.minimum(log_mass[0] - np.maximum(score, -1e300), 0))
                score = score + np.log1p(-self._uniforms[name] * mass_fraction)
            if not graphs.is_normal:
                score = special.ndtri_exp(np.minimum(score, 0))
                score = score.clip(-_MAX_SCORE, _MAX_SCORE)
            scores[name] = score
            for part in (predicted[name], score):
                np.copyto(part, np.nan, where=self.is_missing[name])
        return predicted, scores

    def concatenate_scores(self, scores: dict[str, np.ndarray]) -> np.ndarray:
        """Return a row of `size` scores for each point, without the missing data."""
        return np.hstack([x[:, ~self.is_missing[name]] for name, x in scores.items()])

    @property
    def has_fixed_noise(self) -> bool:
        """Whether any observed variable has a noise level independent of the unknowns."""
        return any(graphs.has_fixed_noise for graphs in self._graphs.values())


def _build_graphs(block: Block, rv: Variable) -> _ScoreGraphs | None:
    observation = read_observation(block, rv)
    has_fixed_noise = bool(
        observation
        and observation.data_gradient is None
        and block.z not in ancestors(observation.parameters[-1:])
    )
    if observation and observation.family in GAUSSIAN_FAMILIES:
        residual = observation.perfect_fit - observation.prediction
        score = observation.whiten(residual, observation.noise_scale)
        is_log = observation.family == "lognormal"
        predicted = pt.exp(observation.prediction) if is_log else observation.prediction
        return _ScoreGraphs(predicted, score, True, has_fixed_noise=has_fixed_noise)
    tensor_rv, data = lower_to_tensor(rv), get_observed_values(block.model, rv)
    if isinstance(tensor_rv.owner.op, CensoredRV):  # its point masses would score as outliers
        return None
    try:
        graphs = [support_point(tensor_rv), pm.logcdf(tensor_rv, data, warn_rvs=False)]
    except NotImplementedError:
        return None
    graphs += [] if is_continuous(rv) else [pm.logp(tensor_rv, data, warn_rvs=False)]
    center, log_cdf, *log_mass = block.substitute(block.model.replace_rvs_by_values(graphs))
    if observation:
        trials = observation.parameters[0] if observation.family == "binomial" else 1
        center = observation.prediction * trials
    return _ScoreGraphs(center, log_cdf, False, log_mass[0] if log_mass else None, has_fixed_noise)
