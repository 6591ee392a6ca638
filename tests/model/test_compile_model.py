import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pymc as pm
import pymc.dims as pmd
import pytensor.compile.maker
import pytest
import xarray as xr

import pymc_inverse as pmi
from pymc_inverse.backends import numba
from pymc_inverse.model import block
from pymc_inverse.sampling.full_problem import build_full_problem

QUIET = {"quiet": True, "cores": 1, "chains": 2, "random_seed": 1}
X = np.linspace(0.5, 2.0, 6)
FIRST = {"x": X, "measured": 2 * X, "prior_mean": 0.0}
SECOND = {"x": np.linspace(1.0, 3.0, 9), "measured": np.linspace(0.0, -3.0, 9), "prior_mean": -2.0}


def build_line(x, measured, prior_mean, link=lambda slope: slope):
    with pm.Model(coords={"site": np.arange(len(x))}) as model:
        x = pm.Data("x", x, dims="site")
        slope = pm.Normal("slope", pm.Data("prior_mean", prior_mean), 1.0)
        line = pm.Deterministic("line", link(slope) * x, dims="site")
        pm.Normal("y", line, 1.0, observed=pm.Data("measured", measured, dims="site"), dims="site")
    return model


def compute_moments(x, measured, prior_mean):
    variance = 1 / (1 + x @ x)
    return variance * (prior_mean + x @ measured), np.sqrt(variance)


def load_data(compiled, data):
    return compiled.with_data(data, coords={"site": np.arange(len(data["x"]))})


def assert_same_result(actual, expected):
    for group in ("posterior", "observed_data", "constant_data"):
        xr.testing.assert_allclose(actual[group].dataset, expected[group].dataset, atol=1e-6)


@pytest.fixture(scope="module")
def line():
    return pmi.compile_model(build_line(**FIRST))


@pytest.fixture
def compilations(monkeypatch):
    """A list that gets an entry for each PyTensor function, Numba graph and graph rewrite."""
    calls = []

    def count_calls(owner, name):
        original = getattr(owner, name)

        def wrapper(*arguments, **keywords):
            calls.append(name)
            return original(*arguments, **keywords)

        monkeypatch.setattr(owner, name, wrapper)

    count_calls(pytensor.compile.maker.FunctionMaker, "create")
    count_calls(numba, "_compile_to_address")
    count_calls(block, "rewrite_graph")
    return calls


def test_copies_match_fresh_models_in_any_order(line):
    models = {"second": load_data(line, SECOND), "first": load_data(line, FIRST)}
    for name, data in [("first", FIRST), ("second", SECOND), ("first", FIRST)]:
        result = pmi.sample(50, model=models[name], **QUIET)
        assert result.posterior.attrs["method"].startswith("exact draws")
        assert_same_result(result, pmi.sample(50, model=build_line(**data), **QUIET))


def test_data_are_isolated_from_the_original_and_the_caller():
    model, measured = build_line(**FIRST), np.ones(6)
    compiled = pmi.compile_model(model)
    changed = compiled.with_data(measured=measured, coords={"site": list("abcdef")})
    measured[:] = 5
    pm.set_data({"prior_mean": 7.0}, model)
    assert changed["measured"].get_value().tolist() == [1] * 6
    assert changed["prior_mean"].get_value() == compiled["prior_mean"].get_value() == 0
    for unchanged in (model, compiled):
        np.testing.assert_array_equal(unchanged["measured"].get_value(), FIRST["measured"])
        assert unchanged.coords["site"] == tuple(range(6))


@pytest.mark.parametrize(
    ("run", "is_resized"),
    [
        (lambda model: pmi.sample(1000, model=model, **QUIET), True),
        (lambda model: pmi.sample(1000, step=pmi.PCN(model=model), model=model, **QUIET), True),
        (lambda model: pmi.laplace(2000, model=model, random_seed=1), False),
        *(
            pytest.param(run, False, marks=pytest.mark.slow)
            for run in (
                lambda model: pmi.sample_smc(2000, model=model, cores=1, random_seed=1),
                lambda model: pmi.sample_pmc(2000, model=model, cores=1, random_seed=1),
                lambda model: pmi.sample_importance(
                    draws=4000, model=model, cores=1, random_seed=1
                ),
                lambda model: pmi.ensemble_inversion(2000, model=model, cores=1, random_seed=1),
                lambda model: pm.sample(2000, model=model, **QUIET),
            )
        ),
    ],
)
def test_second_call_compiles_nothing(line, compilations, run, is_resized):
    run(line)
    data = SECOND if is_resized else FIRST | {"measured": -X, "prior_mean": -2.0}
    compilations.clear()
    result = run(load_data(line, data))
    assert compilations == []
    mean, sd = compute_moments(**data)
    slope = result.posterior["slope"]
    assert abs(slope.mean() - mean) < 5 * sd / np.sqrt(500)  # each run has a larger ESS
    assert abs(slope.std() / sd - 1) < 5 / np.sqrt(2 * 500)
    np.testing.assert_allclose(result.posterior["line"], slope.values[..., None] * data["x"])
    np.testing.assert_array_equal(result.observed_data["y"], data["measured"])


@pytest.mark.slow
def test_black_box_is_compiled_once_and_matches_a_fresh_model(compilations):
    solver = pmi.ForwardModel(np.sinh, shape=())
    compiled = pmi.compile_model(build_line(**FIRST, link=solver))
    data = FIRST | {"measured": -X, "prior_mean": -2.0}
    pmi.least_squares(model=compiled)
    pmi.sample(100, model=compiled, **QUIET)
    compilations.clear()
    fit = pmi.least_squares(model=load_data(compiled, data))
    result = pmi.sample(100, model=load_data(compiled, data), **QUIET)
    assert compilations == []
    fresh = build_line(**data, link=solver)
    xr.testing.assert_allclose(fit.dataset, pmi.least_squares(model=fresh).dataset)
    expected = pmi.sample(100, model=fresh, **QUIET)
    assert result.posterior.attrs["method"] == expected.posterior.attrs["method"]
    np.testing.assert_array_equal(result.constant_data["prior_mean"], -2)


def test_prior_summary_and_initial_point_follow_the_data():
    def build(rate):
        with pm.Model() as model:
            pm.Exponential("scale", pm.Data("rate", rate))
        return model

    compiled = pmi.compile_model(build(1.0))
    assert build_full_problem(compiled).prior.mean.size == 1
    actual, expected = map(build_full_problem, (compiled.with_data(rate=1e3), build(1e3)))
    assert actual.block.example_point == expected.block.example_point
    np.testing.assert_array_equal(actual.prior.mean, expected.prior.mean)


def test_structure_does_not_depend_on_the_first_values():
    with pm.Model() as model:
        u = pm.Normal("u")
        pm.Normal("y", u + pm.Data("cubic", 0.0) * u**3, observed=1.0)
    compiled = pmi.compile_model(model)
    assert build_full_problem(compiled).has_gradient
    assert not build_full_problem(compiled.with_data(cubic=1.0)).is_gaussian


def test_closures_and_handles_of_the_original_model_refer_to_the_copy():
    with pm.Model() as model:
        shift, u = pm.Data("shift", 0.0), pm.Normal("u")
        logp = lambda value, mu: -0.5 * (value - mu - shift) ** 2
        pm.CustomDist("y", u, logp=logp, observed=0.0)
    shifted = pmi.compile_model(model).with_data(shift=-4.0)
    fit = pmi.laplace(model=shifted, initvals={u: 1.0})
    assert float(fit["mode"]["u"]) == pytest.approx(2.0)
    assert pmi.PCN([u], model=shifted).rvs == [shifted["u"]]


def test_free_variables_can_be_resized():
    with pm.Model(coords={"site": ["a", "b"]}) as model:
        measured = pmd.Data("measured", np.zeros(2), dims="site")
        pmd.Normal("y", pmd.Normal("u", dims="site"), 1.0, observed=measured)
    resized = pmi.compile_model(model).with_data(measured=[2, 4, 6], coords={"site": list("xyz")})
    mode = pmi.laplace(model=resized)["mode"]["u"]
    np.testing.assert_allclose(mode.sel(site=list("zyx")), [3, 2, 1], atol=1e-6)


def test_labeled_data_are_aligned(line):
    series = pd.Series(np.arange(6.0), index=[5, 4, 3, 2, 1, 0])
    assert line.with_data(measured=series)["measured"].get_value().tolist() == [5, 4, 3, 2, 1, 0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"typo": 1.0}, r"'typo' is not a pm.Data of the model, which has \['x', "),
        ({"slope": 1.0}, "'slope' is not a pm.Data"),
        ({"measured": np.ones((6, 1))}, r"'measured' must have 1 axes; got shape \(6, 1\)"),
        ({"measured": np.full(6, np.nan)}, "'measured' has NaN"),
        ({"measured": np.ma.masked_equal(np.arange(6), 2)}, "'measured' has NaN, masked"),
        ({"measured": np.full(6, 1j)}, "'measured' must be an array of numbers: it is complex"),
        ({"measured": list("abcdef")}, "'measured' must be an array of numbers"),
        ({"measured": pd.Series(X, index=list("abcdef"))}, "'measured' has the labels"),
        ({"measured": np.ones(4)}, "'measured' has 4 values along 'site', where 'x' has 6"),
        ({"measured": np.ones(4), "x": np.ones(4)}, "'site' changes from 6 to 4.*coords="),
        ({"coords": {"site": [1, 2]}}, "'x' has 6 values along 'site', where the coords have 2"),
        ({"coords": {"time": [1, 2]}}, r"coords has \['time'\]"),
    ],
)
def test_invalid_data_are_rejected(line, arguments, message):
    with pytest.raises(ValueError, match=message):
        line.with_data(**arguments)


def test_incompatible_shapes_and_fractional_indices_are_rejected():
    with pm.Model() as model:
        u, index = pm.Normal("u", shape=2), pm.Data("index", np.array([0, 1, 1]))
        pm.Normal("y", u[index], observed=pm.Data("measured", np.zeros(3)))
    compiled = pmi.compile_model(model)
    with pytest.raises(ValueError, match="'index' has an integer dtype"):
        compiled.with_data(index=[0.5, 1, 1])
    with pytest.raises(ValueError, match=r"'measured': \(4,\)\} do not fit the model"):
        compiled.with_data(measured=np.zeros(4))


def test_column_of_data_that_broadcasts_is_rejected():
    with pm.Model() as model:
        mean = pm.Normal("u") * pm.Data("x", X)
        pm.Normal("y", mean, observed=pm.Data("measured", X[:, None]))
    with pytest.raises(ValueError, match=r"'measured': \(6, 1\)\} do not fit the model"):
        pmi.compile_model(model)


def test_compiled_model_is_immutable(line):
    with line:
        with pytest.raises(TypeError, match="with_data"):
            pm.set_data({"prior_mean": 1.0})
        with pytest.raises(TypeError, match="immutable"):
            pm.Normal("extra")
    assert pmi.compile_model(line) is line
    with pytest.raises(TypeError, match="must be a PyMC model"):
        pmi.compile_model({})


def test_unpickled_copies_share_their_compiled_code(line, compilations):
    first, second = (pickle.loads(pickle.dumps(load_data(line, x))) for x in (FIRST, SECOND))
    pmi.sample(50, model=first, **QUIET)
    compilations.clear()
    result = pmi.sample(50, model=second, **QUIET)
    assert compilations == []
    assert_same_result(result, pmi.sample(50, model=load_data(line, SECOND), **QUIET))


def test_threads_sample_different_data(line):
    run = lambda data: pmi.laplace(model=load_data(line, data))["mode"]["slope"].item()
    with ThreadPoolExecutor(2) as pool:
        modes = list(pool.map(run, [FIRST, SECOND]))
    np.testing.assert_allclose(modes, [compute_moments(**x)[0] for x in (FIRST, SECOND)])


@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_workers_give_the_draws_of_one_core(line, method):
    model = load_data(line, SECOND)
    options = QUIET | {"model": model, "tune": 20, "step": pmi.PCN(model=model)}
    parallel = pmi.sample(20, **options | {"cores": 2, "mp_ctx": method})
    assert_same_result(parallel, pmi.sample(20, **options))


def test_checkpoint_resumes_with_the_same_data_only(line, tmp_path):
    options = QUIET | {"checkpoint": tmp_path / "run"}
    first = pmi.sample(20, model=load_data(line, SECOND), **options)
    extended = pmi.sample(40, model=load_data(line, SECOND), **options)
    np.testing.assert_array_equal(extended.posterior["line"][:, :20], first.posterior["line"])
    with pytest.raises(ValueError, match="data"):
        pmi.sample(40, model=load_data(line, SECOND | {"prior_mean": 1.0}), **options)


def test_filter_uses_the_copy_in_its_prior_and_transition():
    with pm.Model() as model:
        drift = pm.Data("drift", 0.0)
        u = pm.Normal("u", pm.Data("prior_mean", 0.0), 1.0)
        pm.Normal("y", u, 1.0, observed=pm.Data("measured", 0.0))
    changed = pmi.compile_model(model).with_data(prior_mean=2.0, drift=10.0)
    tracker = pmi.Filter(model=changed, transition=lambda state: {"u": u + drift}, method="kalman")
    for value in (4.0, 16.0):
        tracker.update({"measured": value})
    assert float(tracker.result()["filtered"]["u"][0, -1]) == pytest.approx(
        14.0
    )  # N(3, 1/2), plus 10, then 16 observed


def test_diagnostics_and_predictions_read_the_copy(line):
    model = load_data(line, SECOND)
    result = pmi.sample(200, model=model, **QUIET)
    expected = pmi.diagnostics.information(result, model=build_line(**SECOND))
    actual = pmi.diagnostics.information(result, model=model)
    xr.testing.assert_allclose(actual.dataset, expected.dataset)
    with pytest.raises(ValueError, match="other values in the model"):
        pmi.diagnostics.information(result, model=line)
    predicted = pm.sample_posterior_predictive(result, model, random_seed=0, progressbar=False)
    residuals = predicted.posterior_predictive["y"] - result.posterior["line"]
    assert abs(residuals.std() - 1) < 5 / np.sqrt(2 * residuals.size)


def test_reversed_range_index_is_aligned_by_label():
    with pm.Model(coords={"time": range(3)}) as model:
        pm.Normal("y", pm.Normal("u"), observed=pm.Data("measured", np.zeros(3), dims="time"))
    series, compiled = pd.Series([1.0, 2.0, 3.0, 4.0]), pmi.compile_model(model)
    for given, expected in [(series[:3][::-1], [1, 2, 3]), (series[1:], [2, 3, 4])]:
        assert compiled.with_data(measured=given)["measured"].get_value().tolist() == expected
