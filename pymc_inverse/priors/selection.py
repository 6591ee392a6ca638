"""Choose the cheapest factor that represents a kernel on given points."""

from collections.abc import Callable
from functools import partial, reduce
from math import prod
from operator import mul

import numpy as np
import pytensor.tensor as pt
from pymc.gp import cov as gp
from pytensor.tensor import TensorVariable

from pymc_inverse.priors.circulant import build_circulant_factor
from pymc_inverse.priors.covariance import (
    Kernel,
    as_scalar,
    evaluate_constant,
    get_operands,
    has_matrix,
    is_fixed,
    separate_by_axis,
    split_amplitude,
)
from pymc_inverse.priors.dense import MAX_POINTS, build_cholesky_factor, build_karhunen_loeve_factor
from pymc_inverse.priors.factor import (
    MAX_VECTOR_SIZE,
    Factor,
    apply_kronecker,
    drop_negligible_modes,
    estimate_product_work,
    sum_factors,
)
from pymc_inverse.priors.markov import build_markov_factor
from pymc_inverse.priors.mixture import build_mixture_factor
from pymc_inverse.priors.points import Points

#: Takes a kernel, points, the number of vectors mapped at once and an upper bound on the cost.
Builder = Callable[[Kernel, Points, int, float], Factor | None]


def choose_factor(
    cov: Kernel, points: Points, batch: int = 1, budget: float = np.inf, method: str = "auto"
) -> Factor | None:
    """Return the factor of lowest cost below `budget`, if there is one."""
    amplitude, cov = split_amplitude(cov)
    if amplitude is not None:
        sd = _build_sd(amplitude)
        inner = choose_factor(cov, points, batch, budget, method)
        return inner and inner.compose(lambda field: sd * field)
    if closed_form := _build_closed_form(cov, points, batch):
        return closed_form
    # Cheap constructions come first, so that their cost bounds the expensive searches.
    builders: list[Builder] = [
        *(builder for name, builder in _STRUCTURED if method in ("auto", name)),
        *(
            partial(builder, method=method)
            for builder in (_factor_sum, _factor_scaled, _factor_on_grid)
        ),
        *(builder for name, builder in _DENSE if method in ("auto", name)),
    ]
    best = None
    for builder in builders:
        # A recurrence is exact and faster than any FFT, whose search can take seconds.
        if best and best.method == "markov" and ("fft", builder) in _STRUCTURED:
            continue
        factor = builder(cov, points, batch, budget)
        if factor is not None and factor.cost < budget:
            best, budget = factor, factor.cost
    return best


def _build_sd(variance: TensorVariable) -> TensorVariable:
    if is_fixed(variance) and not 0 <= (value := evaluate_constant(variance)) < np.inf:
        raise ValueError(
            f"the kernel has a term or factor of {value}, which is not a valid variance."
        )
    return pt.sqrt(variance)


def _build_closed_form(cov: Kernel, points: Points, batch: int) -> Factor | None:
    """Factor white noise, a constant or a linear kernel, whose roots have closed forms."""
    n = points.size
    if isinstance(cov, gp.WhiteNoise):
        return Factor("diagonal", n, batch * n, lambda white: cov.sigma * white)
    if (variance := as_scalar(cov)) is not None:
        features = _build_sd(variance) * np.ones((n, 1))
    elif type(cov) is gp.Linear:
        features = pt.sub(points.coordinates[:, cov.active_dims], cov.c)
    else:
        return None
    rank = getattr(cov, "n_dims", 1)
    work = estimate_product_work(n, rank, batch)
    return Factor("features", rank, work, lambda white: white @ features.T)


def _factor_sum(
    cov: Kernel, points: Points, batch: int, budget: float, method: str
) -> Factor | None:
    """Give each term of a sum its own factor."""
    if not isinstance(cov, gp.Add):
        return None
    terms = []
    for part in get_operands(cov):
        try:
            term = None if has_matrix(part) else choose_factor(part, points, batch, budget, method)
        except ValueError:
            # A sum can be a covariance although a term is not; the sum is checked separately.
            if points.size > MAX_POINTS:
                raise
            return None
        if term is None:
            return None
        terms.append(term)
    return sum_factors(terms)


def _factor_scaled(
    cov: Kernel, points: Points, batch: int, budget: float, method: str
) -> Factor | None:
    """Factor the kernel inside a `ScaledCov`, and scale the field."""
    if type(cov) is not gp.ScaledCov or list(cov.active_dims) != list(range(points.ndim)):
        return None
    inner = choose_factor(cov.cov_func, points, batch, budget, method)
    sd = pt.flatten(cov.scaling_func(pt.as_tensor(points.coordinates), cov.args))
    return inner and inner.compose(lambda field: sd * field)


def _factor_on_grid(
    cov: Kernel, points: Points, batch: int, budget: float, method: str
) -> Factor | None:
    """Treat a list of points that fills much of a grid, such as a masked image, as that grid."""
    if points.enclosing_grid is None or has_matrix(cov) or method in dict(_DENSE):
        return None
    grid, index = points.enclosing_grid
    inner = choose_factor(cov, grid, batch, budget, method)
    return inner and inner.compose(lambda field: field[..., index])


def build_kronecker_factor(cov: Kernel, points: Points, batch: int, budget: float) -> Factor | None:
    """Factor a product of kernels on single axes one axis at a time."""
    if len(points.axes) < 2 or (kernels := separate_by_axis(cov)) is None:
        return None
    factors = []
    for position, axis in enumerate(points.axes):
        kernel = reduce(mul, [k for index, k in kernels if index == position] or [1.0])
        factor = choose_factor(kernel, Points((axis,)), points.size // len(axis), budget)
        if factor is None:
            return None
        factors.append(factor)
    maps, sizes = [factor.apply for factor in factors], [factor.size for factor in factors]
    if prod(sizes) > MAX_VECTOR_SIZE:
        return None
    fractions = [
        np.ones(x.size) if x.variance_fractions is None else x.variance_fractions for x in factors
    ]
    # Each estimate assumed as many rows as the field has, but later axes come first, on latents.
    work = sum(x.work * prod(sizes[:i]) / prod(points.shape[:i]) for i, x in enumerate(factors))
    apply = partial(apply_kronecker, maps=maps, shape=sizes, new_shape=points.shape)
    factor = Factor("kronecker", prod(sizes), work, apply, reduce(np.kron, fractions))
    return drop_negligible_modes(factor)


_STRUCTURED: list[tuple[str, Builder]] = [
    ("markov", build_markov_factor),
    ("kronecker", build_kronecker_factor),
    ("fft", build_mixture_factor),
    ("fft", build_circulant_factor),
]
_DENSE: list[tuple[str, Builder]] = [
    ("kl", build_karhunen_loeve_factor),
    ("cholesky", build_cholesky_factor),
]
