"""Validates a filter's options, and builds its method."""

from contextlib import suppress
from typing import Any, Literal

from pymc_inverse.backends.numba_batch import Backend
from pymc_inverse.filters.base import FilterMethod, MethodConfig
from pymc_inverse.filters.ensemble import EnsembleMethod
from pymc_inverse.filters.ensemble_size import select_filter_size
from pymc_inverse.filters.kalman import KalmanMethod
from pymc_inverse.filters.particle.method import ParticleMethod
from pymc_inverse.filters.state_space import NonlinearModelError, StateSpace, UnsupportedModelError
from pymc_inverse.model.densities import check_population_size
from pymc_inverse.runtime.parallel import BatchExecutor
from pymc_inverse.runtime.validation import check_count, check_positive

_METHOD_NAMES = ("auto", "kalman", "ensemble", "particle")
_MIN_PARTICLES = 20
# With a noisy state, a fixed unknown retains early Monte Carlo errors, so it needs more particles.
_DRAWS, _DRAWS_IF_PARTLY_NOISY = 1000, 10_000


def create_method(
    name: str,
    space: StateSpace,
    draws: int | None,
    workers: BatchExecutor,
    backend: Backend,
    linearise: bool,
    inflation: float | Literal["auto"],
    localisation: Any,
) -> FilterMethod:
    """Return the filtering method `name`, after validating its options."""
    if name not in _METHOD_NAMES:
        raise ValueError(f"method must be one of {_METHOD_NAMES}, not {name!r}.")
    if name != "ensemble" and (inflation != "auto" or localisation is not None):
        raise ValueError(f"inflation and localisation require method='ensemble', not {name!r}.")
    if name != "kalman" and linearise:
        raise ValueError(f"linearise requires method='kalman', not {name!r}.")
    fixed_inflation = None if inflation == "auto" else inflation
    check_positive("inflation", fixed_inflation)
    check_count("draws", draws, minimum=2)

    def build_config(default_draws: int) -> MethodConfig:
        check_population_size(draws or default_draws, max(space.size, space.problem.size))
        return MethodConfig(space, draws or default_draws, workers, backend)

    try:
        if name == "ensemble":
            size = draws or select_filter_size(space, localisation is not None)
            return EnsembleMethod(build_config(size), fixed_inflation, localisation)
        if name == "kalman":
            return KalmanMethod(build_config(_DRAWS), linearise)
    except UnsupportedModelError as error:
        alternatives = "method='particle'"
        if isinstance(error, NonlinearModelError):
            alternatives = f"linearise=True, method='ensemble' or {alternatives}"
        raise ValueError(f"method={name!r} does not apply: {error}. Use {alternatives}.") from None
    if name == "auto":
        with suppress(ValueError):
            return KalmanMethod(build_config(_DRAWS), linearize=False)
    check_count("draws", draws, minimum=_MIN_PARTICLES)
    return ParticleMethod(build_config(_DRAWS_IF_PARTLY_NOISY if space.is_partly_noisy else _DRAWS))
