"""Exact covariances of whitened priors, computed from their graphs."""

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.compile.mode import Mode

PYTHON = Mode("py", None)


def compile_function(model, output, mode=PYTHON):
    """Compile `output` as a function of the model's free variables, in their order."""
    return pytensor.function(model.free_RVs, output, mode=mode, on_unused_input="ignore")


def get_latent_size(model):
    return model["u_white_"].type.shape[0]


def compile_covariance_columns(model, columns=None):
    """Return a function of the hyperparameters that gives columns of S S' for the field `u`."""
    field, white = model["u"].ravel(), model["u_white_"]
    probe = pt.vector(dtype=field.dtype)
    adjoint = pt.grad(field @ probe, white).astype(white.dtype)
    transposed = pytensor.function(
        [*model.free_RVs, probe], adjoint, mode=PYTHON, on_unused_input="ignore"
    )
    forward = compile_function(model, field)
    n, zero = np.prod(model["u"].type.shape), np.zeros(get_latent_size(model), white.dtype)

    def evaluate(*hyperparameters):
        mean = forward(*hyperparameters, zero)
        units = (np.eye(1, n, i, dtype=field.dtype)[0] for i in columns or range(n))
        rows = (transposed(*hyperparameters, zero, unit) for unit in units)
        return np.array([forward(*hyperparameters, row) - mean for row in rows]).T

    return evaluate
