"""nutpie and BlackJAX on a `Posterior`. Each `compile_*` returns a function from seed to draws."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import xarray as xr
from arviz_base import from_dict
from catalog.posterior import Posterior
from pymc.initial_point import make_initial_point_fn

type Sampler = Callable[[int], xr.DataTree]

CHAIN_COUNT = 4
NUTS_DRAW_COUNT = 1000
# BlackJAX tunes adjusted MCLMC to two integration steps a draw, so it needs more draws than NUTS.
MCLMC_DRAW_COUNT = 10_000
MCLMC_TARGET_ACCEPT = 0.9


def select_jittered_variables(posterior: Posterior) -> set[Any]:
    """Return the variables without an initial value. A jitter of 1 would undo such a value."""
    return {x for x in posterior.model.free_RVs if x.name not in posterior.initial_values}


@cache
def compile_nutpie(posterior: Posterior) -> Callable[..., xr.DataTree]:
    import nutpie

    compiled = nutpie.compile_pymc_model(
        posterior.model,
        initial_points=posterior.initial_values,
        jitter_rvs=select_jittered_variables(posterior),
    )
    options = {"chains": CHAIN_COUNT, "cores": 1, "progress_bar": False, "save_warmup": False}
    return lambda seed, **overrides: nutpie.sample(compiled, seed=seed, **options, **overrides)


def adapt_nuts(log_density: Callable[..., Any], position: Any, key: Any) -> tuple[Any, Any, int]:
    """Return the tuned state, the kernel and the number of draws."""
    import blackjax

    discard_info = blackjax.adaptation.base.get_filter_adapt_info_fn()
    adaptation = blackjax.window_adaptation(
        blackjax.nuts, log_density, adaptation_info_fn=discard_info
    )
    (state, parameters), _ = adaptation.run(key, position)
    return state, blackjax.nuts(log_density, **parameters).step, NUTS_DRAW_COUNT


def adapt_mclmc(log_density: Callable[..., Any], position: Any, key: Any) -> tuple[Any, Any, int]:
    """Return the tuned state, the kernel and the number of draws."""
    import blackjax
    import jax
    from blackjax.mcmc import adjusted_mclmc_dynamic as mclmc

    state_key, tuning_key = jax.random.split(key)
    kernel = mclmc.build_kernel(mclmc.make_random_trajectory_length_fn(True))
    state, parameters, _ = blackjax.adjusted_mclmc_find_L_and_step_size(
        kernel,
        log_density,
        MCLMC_DRAW_COUNT,
        mclmc.init(position, log_density, state_key),
        tuning_key,
        MCLMC_TARGET_ACCEPT,
    )
    step = partial(
        kernel,
        logdensity_fn=log_density,
        step_size=parameters.step_size,
        inverse_mass_matrix=parameters.inverse_mass_matrix,
        integration_steps_params=(parameters.L / parameters.step_size,),
    )
    return state, step, MCLMC_DRAW_COUNT


def compile_blackjax(posterior: Posterior, adapt: Callable[..., tuple[Any, Any, int]]) -> Sampler:
    import jax
    from jax.flatten_util import ravel_pytree
    from pymc.sampling.jax import get_jaxified_graph, get_jaxified_logp

    model, names = posterior.model, posterior.variable_names
    log_density = get_jaxified_logp(model)
    outputs = model.replace_rvs_by_values([model[name] for name in names])
    compute_variables = get_jaxified_graph(model.value_vars, outputs)
    draw_initial_point = make_initial_point_fn(
        model=model,
        overrides=posterior.initial_values,
        jitter_rvs=select_jittered_variables(posterior),
    )

    def draw_initial_values(seed: int) -> list[np.ndarray]:
        point = draw_initial_point(seed)
        return [point[x.name] for x in model.value_vars]

    def run_chain(seed: int, initial_values: list[np.ndarray]) -> tuple[Any, Any]:
        position, unravel = ravel_pytree(initial_values)
        tuning_key, draw_key = jax.random.split(jax.random.key(seed))
        state, kernel, draw_count = adapt(lambda x: log_density(unravel(x)), position, tuning_key)

        def take_step(state: Any, key: Any) -> tuple[Any, Any]:
            state, info = kernel(key, state)
            return state, (compute_variables(*unravel(state.position)), info.is_divergent)

        return jax.lax.scan(take_step, state, jax.random.split(draw_key, draw_count))[1]

    compiled = jax.jit(run_chain).lower(0, draw_initial_values(0)).compile()

    def sample_chains(seed: int) -> xr.DataTree:
        seeds = range(CHAIN_COUNT * seed, CHAIN_COUNT * (seed + 1))
        chains = [compiled(x, draw_initial_values(x)) for x in seeds]
        values, is_divergent = jax.tree.map(lambda *parts: np.stack(parts), *chains)
        return from_dict(
            {
                "posterior": dict(zip(names, values, strict=True)),
                "sample_stats": {"diverging": is_divergent},
            }
        )

    return sample_chains
