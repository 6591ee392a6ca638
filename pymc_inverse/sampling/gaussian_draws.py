"""Independent draws of a model's variables from a Gaussian reference."""

import numpy as np

from pymc_inverse.gaussian.reference import Reference, draw_samples
from pymc_inverse.model.results import Quantities

_BLOCK_ENTRIES = 2**18


def draw_quantities(
    quantities: Quantities, reference: Reference, chains: int, draws: int, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    """Return each variable as (chain, draw, ...), computed in blocks that fit the CPU cache."""
    flat = np.empty((chains * draws, quantities.size))
    rows = max(1, _BLOCK_ENTRIES // len(reference.mean))
    for start in range(0, len(flat), rows):
        block = flat[start : start + rows]
        block[:] = quantities.evaluate_flat(draw_samples(reference, rng, len(block)))
    return quantities.unflatten(flat.reshape(chains, draws, quantities.size))
