"""A Gaussian Markov field of plane vectors, with a sparse precision."""

from functools import partial
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from pymc_inverse.gaussian.vecchia import Vecchia
from pymc_inverse.ops import matvec
from pymc_inverse.priors.registration import Dims


def VectorField(name: str, law: Vecchia, *, dims: Dims = None) -> TensorVariable:
    """Add an (n, 2) Gaussian Markov field to the model in context.

    Unlike the other priors it is not whitened: the variable is the field itself, which suits data
    that inform every site. `LabelGibbs` samples it, and has an example.

    Parameters
    ----------
    name : str
    law : Vecchia
        The field's mean and sparse whitener.
    dims : sequence of str, optional

    References
    ----------
    Vecchia (1988). Estimation and model identification for continuous spatial processes.
    Journal of the Royal Statistical Society B 50, 297-312.
    """
    field = pm.CustomDist(
        name,
        law.mean,
        logp=partial(_compute_log_density, law),
        random=partial(_draw_fields, law),
        support_point=_get_support_point,
        signature="(n,d)->(n,d)",
        dtype="float64",
        dims=dims,
    )
    field.tag.distribution = law
    return field


def _compute_log_density(
    distribution: Vecchia, value: TensorVariable, mean: TensorVariable
) -> TensorVariable:
    departure = (value - mean).reshape((*value.shape[:-2], distribution.mean.size))
    constant = distribution.log_determinant - len(distribution.mean) * np.log(2 * np.pi)
    return constant - pt.sum(matvec(distribution.whitener, departure) ** 2, axis=-1) / 2


def _draw_fields(
    distribution: Vecchia, mean: np.ndarray, rng: np.random.Generator, size: Any
) -> np.ndarray:
    batch = () if size is None else tuple(size)
    return distribution.draw(rng, int(np.prod(batch))).reshape(batch + distribution.mean.shape)


def _get_support_point(field: TensorVariable, size: Any, mean: TensorVariable) -> TensorVariable:
    return mean
