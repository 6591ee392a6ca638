"""The number of members that an ensemble needs.

An analysis removes one of the ensemble's directions for each direction that the data determine. If
the members span the state, that is correct. Otherwise the ratio of those degrees of freedom to the
members is the fraction of its variance that every other direction wrongly loses.
"""

import math

from pymc_inverse.filters.state_space import StateSpace
from pymc_inverse.model.densities import MAX_POPULATION_ENTRIES

# The fraction of the variance that a default size may lose, and the loss at which any size raises.
_DEFAULT_VARIANCE_LOSS, MAX_VARIANCE_LOSS = 0.02, 0.1
# Chaotic dynamics confine the errors to a few directions, so a small ensemble recovers from more.
MAX_VARIANCE_LOSS_IF_NONLINEAR = 0.7
_MIN_FILTER_SIZE, _MAX_SPANNED_FIXED_SIZE = 1000, 4096


class EnsembleSizeError(ValueError):
    """An ensemble has too few members for the data."""


def get_spanning_size(space: StateSpace) -> float:
    """Return the number of members that match the prior's and the noise's moments exactly."""
    if not space.problem.has_gaussian_prior:
        return math.inf
    return max(space.problem.size, space.size + space.noise_size) + 2


def get_sufficient_size(space: StateSpace, degrees_of_freedom: float, factor: float = 1) -> int:
    """Return the size for `degrees_of_freedom`, at most `factor` times the spanning size."""
    size = degrees_of_freedom / _DEFAULT_VARIANCE_LOSS
    return math.ceil(min(factor * get_spanning_size(space), size))


def select_filter_size(space: StateSpace, is_localized: bool) -> int:
    """Return the default size of an ensemble filter, from the model's first data."""
    if is_localized:
        return _MIN_FILTER_SIZE
    observation_count = space.count_observations(space.data.initial_inputs)
    # The information on a fixed unknown accumulates over the updates.
    if space.dynamics is None and space.size <= _MAX_SPANNED_FIXED_SIZE:
        observation_count = space.size
    size = get_sufficient_size(space, min(observation_count, space.size))
    max_size = MAX_POPULATION_ENTRIES // max(space.size, space.problem.size)
    return max(_MIN_FILTER_SIZE, min(size, max_size))


def make_size_error(
    space: StateSpace,
    member_count: int,
    degrees_of_freedom: float,
    alternative: str,
    factor: float = 1,
) -> EnsembleSizeError:
    """Return the error for an ensemble that would collapse."""
    # An ensemble cannot measure more directions than it has.
    is_saturated = degrees_of_freedom > member_count / 2
    size = get_sufficient_size(space, space.size if is_saturated else degrees_of_freedom, factor)
    return EnsembleSizeError(
        f"An ensemble of draws={member_count:,} would collapse: the data determine at least "
        f"{degrees_of_freedom:,.0f} directions of the {space.size:,} unknowns, and each needs one "
        f"member. Use draws={size:,}, or {alternative}."
    )
