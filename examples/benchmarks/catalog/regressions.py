"""The 27 NIST StRD nonlinear regressions as posteriors. None has published moments."""

from functools import partial

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from nist import Regression

from catalog.posterior import Posterior, read_records

NAMES = (
    *("Bennett5", "BoxBOD", "Chwirut1", "Chwirut2", "DanWood", "ENSO", "Eckerle4"),
    *("Gauss1", "Gauss2", "Gauss3", "Hahn1", "Kirby2", "Lanczos1", "Lanczos2", "Lanczos3"),
    *("MGH09", "MGH10", "MGH17", "Misra1a", "Misra1b", "Misra1c", "Misra1d", "Nelson"),
    *("Rat42", "Rat43", "Roszman1", "Thurber"),
)


def build_regression(name: str) -> Posterior:
    """Return the posterior for b ~ Normal(start2, |start2| / 2), sigma ~ HalfNormal(sd of y)."""
    regression = Regression(read_records("nist_strd_nonlinear.json")["problems"][name])
    start, y = np.array(regression.record["start2"]), regression.response
    with pm.Model(model=None) as model:
        b = pm.Normal("b", start, np.abs(start) / 2)
        sigma = pm.HalfNormal("sigma", y.std())
        mean = regression.evaluate(regression.record["formula"], pt, list(b))
        pm.Normal("y", mean, sigma, observed=y)
    residual_rms = np.sqrt(np.mean((y - regression.predict(start)) ** 2))
    return Posterior(model, {"b": start, "sigma": residual_rms})


BUILDERS = {name: partial(build_regression, name) for name in NAMES}
