"""No reader of a user's array drops an imaginary part or a mask."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest

import pymc_inverse as pmi
from pymc_inverse import ozone, wind
from tests.ozone.cases import simulate_small

COMPLEX = np.array([1 + 1j, 2])
MASKED_COMPLEX = np.ma.array(COMPLEX, mask=[False, True])


def evaluate_output(output):
    return pmi.ForwardModel(lambda u: output, np.shape(output)).solver.compute_flat_value(
        [np.ones(2)]
    )


def update_filter(method, value):
    with pm.Model() as model:
        data = pm.Data("data", np.zeros(2), dims="sensor")
        pm.Normal("y", pm.Normal("u"), observed=data)
    getattr(pmi.Filter(model), method)({"data": value})


READERS = {
    "output": evaluate_output,
    "output_rows": lambda x: evaluate_output([x, x]),
    "check_gradient": pmi.ForwardModel(abs, 2, finite_differences=True).check_gradient,
    "backscatter": lambda x: wind.cmod5n(x, 0.0, 30.0),
    "aristoff_bangerth": pmi.problems.aristoff_bangerth,
    "simulate": lambda x: ozone.simulate(altitude=[20, 30], wavelength=[300, 400], noise=x),
    "occultation": lambda x: ozone.model(
        simulate_small(altitude=[20, 30]).assign(air=("altitude", x))
    ),
    "filter": lambda x: update_filter("update", x),
    "filter_labeled": lambda x: update_filter("update", pd.Series(x)),
    "filter_series": lambda x: update_filter("update_series", pd.DataFrame([np.asarray(x)])),
}


@pytest.mark.parametrize("value", [COMPLEX, MASKED_COMPLEX], ids=["plain", "masked"])
@pytest.mark.parametrize("reader", READERS)
def test_complex_array_raises(reader, value):
    with pytest.raises(
        (TypeError, ValueError), match=r"real numbers.*complex|complex.*real numbers"
    ):
        READERS[reader](value)


def test_masked_output_is_nan():
    row = np.ma.array([1, 2], mask=[False, True])
    np.testing.assert_equal(evaluate_output(row), [1, np.nan])
    np.testing.assert_equal(evaluate_output([row, row]), [1, np.nan, 1, np.nan])
