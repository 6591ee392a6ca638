"""How the log likelihood changes with the data."""

from collections.abc import Sequence

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.replace import graph_replace

from pymc_inverse.graph.tensors import sum_scalars
from pymc_inverse.model.full_model import FullModel
from pymc_inverse.model.likelihood import Observation
from pymc_inverse.runtime.arrays import split_vector


def compute_log_likelihood_changes(
    problem: FullModel,
    observations: Sequence[Observation],
    perturbation: np.ndarray,
    sizes: np.ndarray,
    points: np.ndarray,
) -> np.ndarray:
    """Return the log likelihood's change from adding ``size * perturbation`` to the data.

    `perturbation` has the predictions' units and order. The result has shape (point, size), and
    takes one solve per point.
    """
    differences = []
    shifts = split_vector(perturbation, [observation.shape for observation in observations])
    for observation, shift in zip(observations, shifts, strict=True):
        if (gradient := observation.data_gradient) is not None:
            differences.append(sizes * pt.switch(shift != 0, shift * gradient, 0).sum())
            continue
        # In the other families, adding to the data equals subtracting from the prediction.
        log_likelihoods = [
            graph_replace(
                observation.log_likelihood,
                {observation.placeholder: observation.prediction - size * shift},
            )
            for size in (0.0, *sizes)
        ]
        differences.append(pt.stack(log_likelihoods[1:]) - log_likelihoods[0])
    return problem.compile_graphs([sum_scalars(differences)])(points)
