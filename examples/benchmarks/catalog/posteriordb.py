"""Posteriors from stan-dev/posteriordb, with the moments of its reference draws.

Each `define_*` function adds its variables to the current model, and returns initial values that
follow from the data and the priors alone.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from numpy.typing import ArrayLike
from pymc.distributions.transforms import Ordered

from catalog.posterior import Posterior, group_moments, read_records

type Data = dict[str, np.ndarray]
type InitialValues = dict[str, ArrayLike]


def define_gp_covariance(x: np.ndarray) -> pt.TensorVariable:
    rho = pm.Gamma("rho", alpha=25, beta=4)
    alpha = pm.HalfNormal("alpha", 2)
    return alpha**2 * pt.exp(-0.5 * (x[:, None] - x) ** 2 / rho**2)


def define_gp_pois_regr(data: Data) -> InitialValues:
    size = len(data["x"])
    covariance = define_gp_covariance(data["x"]) + 1e-10 * np.eye(size)
    z = pm.Normal("z", shape=size)
    f = pm.Deterministic("f", pt.linalg.cholesky(covariance) @ z)
    pm.Poisson("k", pt.exp(f), observed=data["k"])
    return {"rho": 6.0, "alpha": 2.0}


def define_gp_regr(data: Data) -> InitialValues:
    size = len(data["x"])
    covariance = define_gp_covariance(data["x"]) + pm.HalfNormal("sigma", 1) * np.eye(size)
    pm.MvNormal("y", np.zeros(size), cov=covariance, observed=data["y"])
    return {"rho": 6.0, "alpha": 2.0, "sigma": 1.0}


def define_garch11(data: Data) -> InitialValues:
    y = data["y"]
    mu = pm.Flat("mu")
    alpha0 = pm.HalfFlat("alpha0")
    # Together these two are uniform on the triangle alpha1 + beta1 < 1.
    alpha1 = pm.Beta("alpha1", 1, 2)
    beta1 = pm.Uniform("beta1", 0, 1 - alpha1)
    first = pt.as_tensor([data["sigma1"] ** 2], dtype="float64")
    variances = pytensor.scan(
        lambda increment, previous, beta1: increment + beta1 * previous,
        sequences=alpha0 + alpha1 * (y[:-1] - mu) ** 2,
        outputs_info=first[0],
        non_sequences=beta1,
        return_updates=False,
    )
    pm.Normal("y", mu, pt.sqrt(pt.concatenate([first, variances])), observed=y)
    return {"mu": y.mean(), "alpha0": y.var() / 3, "alpha1": 1 / 3, "beta1": 1 / 3}


def define_arma11(data: Data) -> InitialValues:
    y = data["y"]
    mu = pm.Normal("mu", 0, 10)
    phi = pm.Normal("phi", 0, 2)
    theta = pm.Normal("theta", 0, 2)
    sigma = pm.HalfCauchy("sigma", 2.5)
    errors = pytensor.scan(
        lambda residual, previous, theta: residual - theta * previous,
        sequences=y - mu - phi * pt.concatenate([mu[None], y[:-1]]),
        outputs_info=pt.zeros((), dtype="float64"),
        non_sequences=theta,
        return_updates=False,
    )
    pm.Normal("y", y - errors, sigma, observed=y)
    return {"mu": 0.0, "phi": 0.0, "theta": 0.0, "sigma": y.std()}


def define_ark(data: Data) -> InitialValues:
    y, order = data["y"], int(data["K"])
    lagged = np.column_stack([y[order - lag : -lag] for lag in range(1, order + 1)])
    alpha = pm.Normal("alpha", 0, 10)
    beta = pm.Normal("beta", 0, 10, shape=order)
    pm.Normal("y", alpha + lagged @ beta, pm.HalfCauchy("sigma", 2.5), observed=y[order:])
    return {"alpha": 0.0, "beta": np.zeros(order), "sigma": y.std()}


def define_kilpisjarvi(data: Data) -> InitialValues:
    alpha = pm.Normal("alpha", float(data["pmualpha"]), float(data["psalpha"]))
    beta = pm.Normal("beta", float(data["pmubeta"]), float(data["psbeta"]))
    pm.Normal("y", alpha + beta * data["x"], pm.HalfFlat("sigma"), observed=data["y"])
    return {"alpha": data["y"].mean(), "beta": 0.0, "sigma": data["y"].std()}


def fit_linear_regression(design: np.ndarray, y: np.ndarray) -> InitialValues:
    beta = np.linalg.lstsq(design, y)[0]
    return {"beta": beta, "sigma": (y - design @ beta).std()}


def define_blr(data: Data) -> InitialValues:
    beta = pm.Normal("beta", 0, 10, shape=int(data["D"]))
    pm.Normal("y", data["X"] @ beta, pm.HalfNormal("sigma", 10), observed=data["y"])
    return fit_linear_regression(data["X"], data["y"])


def define_gauss_mix(data: Data) -> InitialValues:
    mu = pm.Normal("mu", 0, 2, shape=2, transform=Ordered(), initval=[-1.0, 1.0])
    sigma = pm.HalfNormal("sigma", 2, shape=2)
    theta = pm.Beta("theta", 5, 5)
    pm.NormalMixture("y", pt.stack([theta, 1 - theta]), mu, sigma, observed=data["y"])
    return {"mu": np.quantile(data["y"], [0.25, 0.75]), "sigma": np.ones(2), "theta": 0.5}


def define_hmm(data: Data) -> InitialValues:
    transition = pt.stack([pm.Dirichlet(name, np.ones(2)) for name in ("theta1", "theta2")])
    prior_mean = np.array([3.0, 10.0])
    mu = pm.Normal("mu", prior_mean, 1, transform=Ordered(positive=True), initval=prior_mean)
    emissions = pm.logp(pm.Normal.dist(mu, 1), data["y"][:, None])
    log_forward = pytensor.scan(
        lambda emission, previous, log_transition: (
            emission + pt.logsumexp(previous[:, None] + log_transition, axis=0)
        ),
        sequences=emissions[1:],
        outputs_info=emissions[0],
        non_sequences=pt.log(transition),
        return_updates=False,
    )
    pm.Potential("y", pt.logsumexp(log_forward[-1]))
    return {"mu": prior_mean}


def define_eight_schools(data: Data) -> InitialValues:
    mu = pm.Normal("mu", 0, 5)
    tau = pm.HalfCauchy("tau", 5)
    theta = pm.Deterministic("theta", mu + tau * pm.Normal("z", shape=int(data["J"])))
    pm.Normal("y", theta, data["sigma"], observed=data["y"])
    return {}


def define_dogs(data: Data) -> InitialValues:
    # The first trial is omitted: its outcome has probability 1 for every a and b.
    y = data["y"]
    shock_counts = y.cumsum(axis=1)[:, :-1]
    avoidance_counts = (1 - y).cumsum(axis=1)[:, :-1]
    a, b = pm.Uniform("a", 0, 1), pm.Uniform("b", 0, 1)
    probability = pt.exp(shock_counts * pt.log(a) + avoidance_counts * pt.log(b))
    pm.Bernoulli("y", probability, observed=y[:, 1:])
    return {}


def define_kidiq(data: Data) -> InitialValues:
    school, iq = data["mom_hs"], data["mom_iq"]
    design = np.column_stack([np.ones_like(iq), school, iq, school * iq])
    beta = pm.Flat("beta", shape=4)
    pm.Normal("y", design @ beta, pm.HalfCauchy("sigma", 2.5), observed=data["kid_score"])
    return fit_linear_regression(design, data["kid_score"])


def define_mesquite(data: Data) -> InitialValues:
    log_volume = np.log(data["diam1"] * data["diam2"] * data["canopy_height"])
    design, y = np.column_stack([np.ones_like(log_volume), log_volume]), np.log(data["weight"])
    pm.Normal("y", design @ pm.Flat("beta", shape=2), pm.HalfFlat("sigma"), observed=y)
    return fit_linear_regression(design, y)


def define_basis_gp(data: Data, suffix: str) -> pt.TensorVariable:
    frequencies = data[f"slambda_{suffix}"].ravel()
    sd = pm.HalfStudentT(f"sdgp_{suffix}", nu=3, sigma=36)
    length = pm.InverseGamma(f"lscale_{suffix}", alpha=1.124909, beta=0.0177)
    z = pm.Normal(f"zgp_{suffix}", shape=len(frequencies))
    amplitude = sd * pt.sqrt(np.sqrt(2 * np.pi) * length)
    return data[f"Xgp_{suffix}"] @ (z * amplitude * pt.exp(-0.25 * (length * frequencies) ** 2))


def define_accel_gp(data: Data) -> InitialValues:
    y = data["Y"]
    mean = pm.StudentT("Intercept", nu=3, mu=-13, sigma=36) + define_basis_gp(data, "1")
    log_sd = pm.StudentT("Intercept_sigma", nu=3, mu=0, sigma=10) + define_basis_gp(data, "sigma_1")
    pm.Normal("y", mean, pt.exp(log_sd), observed=y)
    return {
        "Intercept": y.mean(),
        "Intercept_sigma": np.log(y.std()),
        "sdgp_1": y.std(),
        "sdgp_sigma_1": 1.0,
        "lscale_1": 0.1,
        "lscale_sigma_1": 0.1,
    }


def build_posterior(file_name: str, key: str, define: Callable[[Data], InitialValues]) -> Posterior:
    record = read_records(file_name)[key]
    with pm.Model(model=None) as model:
        initial_values = define({name: np.array(x) for name, x in record["data"].items()})
    return Posterior(model, initial_values, group_moments(record["reference"]))


SMALL_MODELS = {
    "gp_pois_regr": ("gp_pois_regr-gp_pois_regr", define_gp_pois_regr),
    "gp_regr": ("gp_pois_regr-gp_regr", define_gp_regr),
    "garch11": ("garch-garch11", define_garch11),
    "arma11": ("arma-arma11", define_arma11),
    "arK": ("arK-arK", define_ark),
    "kilpisjarvi": ("kilpisjarvi_mod-kilpisjarvi", define_kilpisjarvi),
    "blr": ("sblrc-blr", define_blr),
    "low_dim_gauss_mix": ("low_dim_gauss_mix-low_dim_gauss_mix", define_gauss_mix),
    "hmm_example": ("hmm_example-hmm_example", define_hmm),
    "eight_schools": ("eight_schools-eight_schools_noncentered", define_eight_schools),
    "dogs": ("dogs-dogs_hierarchical", define_dogs),
    "kidiq": ("kidiq-kidscore_interaction", define_kidiq),
    "mesquite": ("mesquite-logmesquite_logvolume", define_mesquite),
}
BUILDERS = {
    name: partial(build_posterior, "posteriordb_small.json", key, define)
    for name, (key, define) in SMALL_MODELS.items()
}
BUILDERS["accel_gp"] = partial(
    build_posterior, "posteriordb_mcycle_gp.json", "mcycle_gp-accel_gp", define_accel_gp
)
