"""A fixed unknown together with a noisy state, in a particle filter."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import signal, stats

import pymc_inverse as pmi
from pymc_inverse.filters.particle import population
from pymc_inverse.filters.particle.ancestry import prune_history
from tests.filters.cases import QUIET, assert_close, assert_results_equal, slow

# The effective sample size that the population's growth maintains.
EFFECTIVE_SIZE = 400
# With fewer particles than this, a smoothed state is NaN.
MIN_SMOOTHED_SIZE = 64


def simulate_biased_series(length, shape=()):
    rng = np.random.default_rng(0)
    state = signal.lfilter([1], [1, -0.9], 0.5 * rng.standard_normal((length, *shape)), axis=0)
    return state + 0.7 + rng.standard_normal(state.shape)


def build_biased_model(shape=(), bias_sd=1.0):
    with pm.Model() as model:
        predicted = pm.Normal("u", shape=shape) + pm.Normal("bias", 0, bias_sd, shape=shape)
        pm.Normal("y", predicted, 1, observed=pm.Data("d", np.zeros(shape)))
    return model


def advance_state(state):
    return {"u": pm.Normal.dist(0.9 * state["u"], 0.5)}


def run_filter(model, method, data, transition=advance_state, **options):
    tracker = pmi.Filter(model, method, transition=transition, **QUIET | options)
    tracker.update_series({"d": data})
    return tracker


def assert_matches_kalman(model, data, transition=advance_state, groups=("filtered",), **options):
    options |= {"smooth": "smoothed" in groups}
    expected, result = (
        run_filter(model, method, data, transition, **options).result()
        for method in ("kalman", "particle")
    )
    for group in groups:
        for name, moments in expected[group].items():
            is_path = group == "smoothed" and name == "u"
            ess = MIN_SMOOTHED_SIZE if is_path else EFFECTIVE_SIZE
            errors = (result[group][name] - moments) / moments[1]
            print(
                group,
                name,
                abs(errors).max(errors.dims[1:], skipna=False).values,
                errors[:, -1].values,
            )
            assert_close("particle", result[group][name], *moments.values, ess)


@pytest.mark.parametrize(
    ("length", "seed"), [(100, 0), *(pytest.param(1000, seed, marks=slow) for seed in range(10))]
)
def test_every_update_matches_the_joint_kalman_filter(length, seed):
    assert_matches_kalman(build_biased_model(), simulate_biased_series(length), random_seed=seed)


@slow
@pytest.mark.parametrize(("shape", "bias_sd"), [((), 1.0), ((), 30.0), ((2,), 1.0)])
def test_smoothing_matches_the_joint_kalman_smoother(shape, bias_sd):
    model, data = build_biased_model(shape, bias_sd), simulate_biased_series(200, shape)
    assert_matches_kalman(model, data, groups=("filtered", "smoothed"))


@slow
@pytest.mark.parametrize("drift_sd", [0.0, 0.002, 0.03])
def test_vector_component_with_small_or_zero_noise(drift_sd):
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("u", shape=2).sum(), 1, observed=pm.Data("d", 0.0))
    transition = lambda s: pm.Normal.dist(np.array([0.9, 1]) * s["u"], [0.5, drift_sd])
    data = simulate_biased_series(300)
    # The first state is smoothed from `draws` particles; the default of 1,000 leaves it NaN.
    assert_matches_kalman(model, data, transition, groups=("filtered", "smoothed"), draws=10_000)


@slow
def test_nonlinear_model_matches_quadrature():
    rng, path = np.random.default_rng(0), [0.0]
    for _ in range(999):
        path.append(0.8 * np.sin(path[-1]) + 0.5 * rng.standard_normal())
    counts = rng.poisson(np.exp(path)).astype(float)
    gains, states = np.linspace(0.3, 1.2, 61)[:, None], np.linspace(-5, 5, 101)
    kernel = stats.norm.pdf(states[:, None], (gains * np.sin(states))[:, None], 0.5)
    mass = stats.norm.pdf(gains, 0.5, 0.5) * stats.norm.pdf(states)
    for time, count in enumerate(counts):
        mass = (np.matvec(kernel, mass) if time else mass) * stats.poisson.pmf(
            count, np.exp(states)
        )
        mass /= mass.sum()
    mean = (mass * gains).sum()
    sd = np.sqrt((mass * (gains - mean) ** 2).sum())
    with pm.Model() as model:
        pm.Normal("gain", 0.5, 0.5)
        pm.Poisson("y", pt.exp(pm.Normal("u")), observed=pm.Data("d", 0.0))
    transition = lambda s: {"u": pm.Normal.dist(s["gain"] * pt.sin(s["u"]), 0.5)}
    moments = run_filter(model, "auto", counts, transition).result().filtered["gain"][:, -1]
    print(moments.values, mean, sd)
    assert_close("particle", moments, mean, sd, EFFECTIVE_SIZE)


@slow
def test_grown_population_is_restored_after_load_or_failure(tmp_path):
    model, data = build_biased_model(), simulate_biased_series(60)
    tracker = run_filter(model, "particle", data[:30], draws=200, smooth=True)
    tracker.save(tmp_path / "filter")
    loaded = pmi.Filter.load(
        tmp_path / "filter", model, transition=advance_state, progressbar=False
    )
    with pytest.raises(ValueError, match="not finite"):
        tracker.update_series({"d": [*data[30:50], np.inf]})
    for instance in (tracker, loaded):
        instance.update_series({"d": data[30:]})
    assert_results_equal(tracker.result(), loaded.result())
    assert tracker.result().updates["ess"].max() > tracker.result().posterior.sizes["draw"] == 200


def test_the_particle_limit_is_reported(monkeypatch):
    monkeypatch.setattr(population, "MAX_VALUE_COUNT", 3000)
    with pytest.warns(UserWarning, match="limit of 1,000 particles"):
        run_filter(build_biased_model(), "particle", simulate_biased_series(200), draws=200)


@pytest.mark.parametrize("sample_interval", [1, 8])
def test_pruning_keeps_every_ancestral_path(sample_interval):
    rng, complete, pruned = np.random.default_rng(0), [], []
    for time in range(64):
        parents = rng.integers(200, size=200) if time % 3 else None
        filter_state = {
            "states": rng.random((200, 1)),
            "parents": parents,
            "log_weights": np.zeros(200),
        }
        complete.append(filter_state)
        pruned.append(filter_state)
        prune_history(pruned, 10, sample_interval)

    def trace_paths(filter_states):
        rows = np.arange(200)
        for filter_state in reversed(filter_states):
            yield filter_state["states"][rows]
            rows = rows if filter_state["parents"] is None else filter_state["parents"][rows]

    np.testing.assert_array_equal(list(trace_paths(pruned)), list(trace_paths(complete)))
    assert sum(len(filter_state["states"]) for filter_state in pruned) < 64 * 200 / 2
