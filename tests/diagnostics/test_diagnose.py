import numpy as np
import pymc as pm
import pytest
import xarray as xr
from scipy import signal

import pymc_inverse as pmi
from pymc_inverse.diagnostics import diagnose
from pymc_inverse.diagnostics.diagnosis.advice import USER_STEP_ADVICE
from pymc_inverse.diagnostics.diagnosis.run_checks import check_mixing
from pymc_inverse.sampling.convergence import compute_worst_convergence
from tests.diagnostics import cases
from tests.support import sample_step


def get_problems(report):
    checks = set(report["check"].values[report["status"].values == "problem"])
    assert bool(report["trusted"]) == (not checks)
    return checks


def simulate_ar1(rng, ess, size, chains=4, draws=1000):
    tau = chains * draws / ess
    rho = (tau - 1) / (tau + 1)
    noise = rng.standard_normal((chains, draws, size))
    noise[:, 1:] *= np.sqrt(1 - rho**2)
    return signal.lfilter([1], [1, -rho], noise, axis=1)


def as_dataset(x):
    return xr.Dataset({"u": (("chain", "draw", "x"), x)})


def test_chains_in_different_modes():
    case = cases.make_bimodal_case()
    sides = [case.draw_rows(2000, mask=sign * case.grid[0] > 0) for sign in (1, -1)]
    with case.model:
        assert not get_problems(diagnose(case.draw_result()))
        assert "modes" in get_problems(diagnose(cases.make_result(u=np.vstack(sides))))
        # With every chain in the lighter mode, R-hat passes; only the mode search detects it.
        assert get_problems(diagnose(cases.make_result(u=sides[0]))) == {"modes"}
    assert "modes" in get_problems(diagnose(cases.make_result(u=np.vstack(sides))))


@pytest.mark.parametrize("black_box", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("slow", [False, True])
def test_underdispersion_in_informed_directions_is_detected(black_box, slow):
    case, rng = cases.LinearCase(noise=0.003, black_box=black_box), np.random.default_rng(0)
    offsets = case.draw_result().posterior["u"].values.reshape(4000, 20) - case.mean
    informed = offsets @ case.kernel.T
    # A slow drift along the informed directions, or independent noise that passes R-hat and ESS.
    perturbed = informed.cumsum(axis=0) / 300 if slow else 0.3 * rng.permutation(informed)
    with case.model:
        report = diagnose(cases.make_result(u=case.mean + offsets - informed + perturbed))
        assert not get_problems(diagnose(case.draw_result()))
    assert get_problems(report) >= ({"informed", "width"} if slow else {"width"})
    assert "mixing" not in get_problems(report)


@pytest.mark.parametrize(("factor", "expected"), [(1.0, set()), (0.1, {"fit"})])
def test_understated_noise_level_fails_fit_check(factor, expected):
    forward = lambda u: np.array([u[0] + u[1], u[0] + 1.01 * u[1]])
    case = cases.QuadratureCase(forward, [1.5, 0.5], 0.8 * factor)
    assert get_problems(diagnose(case.draw_result(), model=case.model)) == expected


@pytest.mark.parametrize("edge", [np.inf, 0.43])
def test_solver_failure_rate_under_prior(edge):
    case = cases.QuadratureCase(lambda u: np.where(u[0] < edge, u, np.nan), [-0.2, 0.0], 0.7)
    report = diagnose(case.draw_result(), model=case.model)
    assert get_problems(report) == ({"failures"} if edge < 1 else set())
    assert abs(report["value"].sel(check="failures") - (edge < 1) / 3) < 5 * 0.047


def test_solver_exception_under_prior_is_reported():
    def forward(u):
        if u.ndim == 1 and u[0] > 1.2:
            raise RuntimeError("no convergence")
        return u

    case = cases.QuadratureCase(forward, [-1.0, 0.0], 0.1)
    report = diagnose(case.draw_result(), model=case.model)
    assert "RuntimeError" in report["finding"].sel(check="failures").item()


@pytest.mark.parametrize("limit", [0, 350, 1000, 10_000])
def test_solves_are_counted_and_bounded(limit):
    case = cases.make_banana_case()
    report = diagnose(case.draw_result(), max_solves=limit, model=case.model)
    assert report.attrs["solves"] == case.solve_count <= limit
    assert not get_problems(report) and ("Not checked" in repr(report)) == (limit <= 1000)


def test_one_unconverged_value_among_thousands_is_detected():
    rng = np.random.default_rng(0)
    draws = rng.standard_normal((4, 500, 3000)) + 1e9
    assert (
        check_mixing(compute_worst_convergence(as_dataset(draws)), 4, "", USER_STEP_ADVICE).status
        == "ok"
    )
    shifted, wide, slow = (draws[..., 1234].copy() for _ in range(3))
    shifted[0] += 0.7
    wide[1] = 1e9 + 3 * (wide[1] - 1e9)
    slow[:] = 1e9 + simulate_ar1(rng, 30, 1, draws=500)[..., 0]
    for column in (shifted, wide, slow):
        draws[..., 1234] = column
        result = check_mixing(compute_worst_convergence(as_dataset(draws)), 4, "", USER_STEP_ADVICE)
        assert result.status == "problem" and "u[1234]" in result.finding


def test_report_repr_and_netcdf_round_trip(tmp_path):
    idata = cases.make_result(
        **{"<b>$x$": np.random.default_rng(0).normal(size=400), "fixed": np.ones(400)}
    )
    report = diagnose(idata)
    assert "<b>$x$" in repr(report) and "&lt;b&gt;$x$" in report._repr_html_()
    assert max(map(len, repr(report).splitlines())) <= 100
    assert "xarray" in repr(report.sel(check="mixing"))
    report.to_netcdf(tmp_path / "report.nc")
    assert xr.load_dataset(tmp_path / "report.nc")["trusted"]
    assert get_problems(diagnose(cases.make_result(u=np.ones(400)))) == {"mixing"}


@pytest.mark.slow
def test_inexact_approximation_is_flagged():
    case = cases.make_saturating_case()
    assert "approximation" in get_problems(
        diagnose(pmi.laplace(model=case.model), model=case.model)
    )
    with cases.LinearCase().model:
        assert not get_problems(diagnose(pmi.laplace(random_seed=0)))


@pytest.mark.slow
def test_false_positive_rate_over_thousands_of_values():
    rng = np.random.default_rng(0)
    result = [
        compute_worst_convergence(as_dataset(simulate_ar1(rng, 400, 2000, draws=500)))
        for _ in range(40)
    ]
    assert np.median([x.rhat for x in result]) > 1.03  # the usual limit of 1.01 fails every time
    assert sum(check_mixing(x, 4, "", USER_STEP_ADVICE).status == "problem" for x in result) <= 2


@pytest.mark.slow
def test_sampler_runs_on_nonlinear_problem():
    options = {"chains": 4, "cores": 1, "quiet": True, "random_seed": 0}
    with pmi.problems.darcy_1d(size=64, noise=0.01):
        report = diagnose(pmi.sample(**options))
        assert not get_problems(report) and report["value"].sel(check="cost") > 1
        small_steps = sample_step(pmi.PCN(reference="prior", beta=1e-3, thin=1), chains=4)
        assert get_problems(diagnose(small_steps)) >= {"mixing", "informed"}
    with pmi.problems.darcy_1d(size=64, noise=0.05) as model:
        data = model.rvs_to_values[model["data"]].data
        predicted = model["data"].owner.inputs[2]
        pm.Normal("sharp", predicted, 0.005, observed=data)
        assert get_problems(diagnose(pmi.sample(**options))) == {"fit"}


@pytest.mark.slow
def test_sampler_runs_on_bimodal_problem():
    options = {"chains": 4, "cores": 1, "quiet": True, "random_seed": 0}
    with pmi.problems.two_modes(size=20):
        assert not get_problems(diagnose(pmi.sample(**options)))
        starts = [{"u": np.full(20, x)} for x in (-2.0, -2.0, 1.0, 1.0)]
        assert "modes" in get_problems(
            diagnose(pm.sample(300, tune=300, initvals=starts, **options))
        )


@pytest.mark.slow
def test_discrete_and_imputed_model_with_pymc_steps():
    rng = np.random.default_rng(0)
    data = np.where(np.arange(30) % 7, rng.normal(3, 1, 30), np.nan)
    with pm.Model(coords={"group": ["a", "b", "c"]}), pytest.warns(match="missing values"):
        fractions = pm.Dirichlet("fractions", np.ones(3), dims="group")
        count = pm.Poisson("count", 2)
        sd = pm.HalfNormal("sd", 2)
        pm.Normal("y", 0.2 * count + pm.Normal("level", 0, 3), sd, observed=data)
        pm.Multinomial("votes", 20, fractions, observed=[4, 6, 10])
        idata = pm.sample(chains=4, cores=1, quiet=True, random_seed=0)
        report = diagnose(idata)
        result = pmi.diagnostics.information(idata)
    assert not get_problems(report) and "skipped" not in report["status"]
    assert 2 < result["degrees_of_freedom"] < 4.5
