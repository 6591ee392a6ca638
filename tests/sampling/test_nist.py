"""The certified fits of NIST's Statistical Reference Datasets for nonlinear regression."""

import runpy
from itertools import product
from pathlib import Path

import numpy as np
import pytest

from tests.support import get_shared_file

BENCHMARK = runpy.run_path(str(Path(__file__).parents[2] / "examples/benchmarks/nist.py"))
STARTS = ("start1", "start2")


@pytest.fixture(scope="module")
def regressions():
    regressions = BENCHMARK["read_regressions"](
        get_shared_file("benchmarks/nist_strd_nonlinear.json")
    )
    # Its certified values have 11 digits, whose rounding is up to half of a certified sd.
    del regressions["Lanczos1"]
    return regressions


@pytest.mark.parametrize("name", ["Hahn1", "MGH17"])
def test_badly_scaled_fits(regressions, name):
    fit = regressions[name].fit("start1")
    assert fit.error < 0.01
    assert fit.solve_count < 20_000


@pytest.mark.slow
@pytest.mark.parametrize("as_graph", [False, True], ids=["black_box", "graph"])
def test_least_squares(regressions, as_graph):
    ratios = []
    for (name, regression), start in product(regressions.items(), STARTS):
        fit = regression.fit(start, as_graph)
        assert fit.error < 0.01, (name, start)
        assert fit.solve_count < 20_000, (name, start)
        ratios.append(fit.solve_count / regression.fit_with_scipy(start).solve_count)
    assert np.median(ratios) < 3


@pytest.mark.slow
@pytest.mark.parametrize("as_graph", [False, True], ids=["black_box", "graph"])
def test_laplace(regressions, as_graph):
    for (name, regression), start in product(regressions.items(), STARTS):
        fit = regression.fit(start, as_graph, "laplace")
        assert fit.error < 0.01, (name, start)
        assert fit.solve_count < 20_000, (name, start)
        if not as_graph:  # the certified sds are Gauss-Newton's, and a graph gets the Hessian's
            np.testing.assert_allclose(fit.sds, regression.record["certified_sds"], rtol=0.01)
