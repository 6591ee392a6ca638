"""The NIST StRD nonlinear regressions: solves and errors of `least_squares`, against SciPy's.

Usage: python nist.py nist_strd_nonlinear.json [black_box | graph] [least_squares | laplace]

Each problem has flat priors, and is fitted from both of its starting points. Errors are in
certified sds. Solves are counted inside the solver, so a graph has none.
"""

import json
import sys
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy import optimize

import pymc_inverse as pmi

MAX_ERROR = 0.01


class Fit(NamedTuple):
    """The outcome of one fit."""

    error: float
    solve_count: int
    sds: np.ndarray | None = None


class Regression:
    """One problem of the collection, with a count of its solves."""

    def __init__(self, record: dict[str, Any]) -> None:
        self.record, self.solve_count = record, 0
        self.columns = {name: np.array(x, dtype=float) for name, x in record["data"].items()}
        self.response = self.evaluate(record["response"], np, [])

    def predict(self, b: np.ndarray) -> np.ndarray:
        """Return the formula's values, and count the solve."""
        self.solve_count += 1
        with np.errstate(all="ignore"):
            return np.asarray(self.evaluate(self.record["formula"], np, list(b)))

    def build_model(self, as_graph: bool) -> pm.Model:
        """Return the model, with the certified residual sd as its noise level."""
        size = len(self.record["start1"])
        with pm.Model() as model:
            b = pm.Flat("b", shape=size)
            if as_graph:
                mean = self.evaluate(self.record["formula"], pt, [b[i] for i in range(size)])
            else:
                mean = pmi.ForwardModel(self.predict, len(self.response))(b)
            pm.Normal("y", mean, self.record["residual_sd"], observed=self.response)
        return model

    def fit(self, start: str, as_graph: bool = False, method: str = "least_squares") -> Fit:
        """Fit from "start1" or "start2". If the fit raises, its error is infinite."""
        self.solve_count = 0
        options = {"initvals": {"b": np.array(self.record[start], dtype=float)}}
        try:
            result = getattr(pmi, method)(model=self.build_model(as_graph), **options)
        except ValueError:
            return Fit(np.inf, self.solve_count)
        if method == "laplace":
            error = self._measure_error(result["mode"]["b"].values)
            return Fit(error, self.solve_count, result["sd"]["b"].values)
        return Fit(self._measure_error(result["b"].values), self.solve_count)

    def fit_with_scipy(self, start: str) -> Fit:
        """Fit by `scipy.optimize.least_squares` with its defaults."""
        self.solve_count = 0
        with np.errstate(all="ignore"):
            b = optimize.least_squares(
                lambda b: (self.predict(b) - self.response) / self.record["residual_sd"],
                self.record[start],
            ).x
        return Fit(self._measure_error(b), self.solve_count)

    def _measure_error(self, b: np.ndarray) -> float:
        errors = np.abs(b - self.record["certified_values"]) / self.record["certified_sds"]
        return float(errors.max())

    def evaluate(self, formula: str, library: Any, b: list[Any]) -> Any:
        names = {name: getattr(library, name) for name in ("exp", "log", "sin", "cos", "arctan")}
        names |= {
            name: library.as_tensor(x) if library is pt else x for name, x in self.columns.items()
        }
        names |= {f"b{i + 1}": value for i, value in enumerate(b)}
        return eval(formula, {"__builtins__": {}, "pi": np.pi}, names)


def read_regressions(path: Path) -> dict[str, Regression]:
    """Return the problems by name."""
    return {name: Regression(x) for name, x in json.loads(path.read_text())["problems"].items()}


def print_table(path: str, form: str = "black_box", method: str = "least_squares") -> None:
    """Print a row for each fit, and the totals."""
    print(f"{'':18}{'error':>9}{'solves':>8}{'SciPy error':>13}{'solves':>8}")
    pairs = []
    for name, regression in read_regressions(Path(path)).items():
        for start in ("start1", "start2"):
            fit = regression.fit(start, form == "graph", method)
            peer = regression.fit_with_scipy(start)
            pairs.append((fit, peer))
            print(
                f"{name:10}{start:8}{fit.error:9.1e}{fit.solve_count:8}"
                f"{peer.error:13.1e}{peer.solve_count:8}",
                flush=True,
            )
    success_count, peer_count = (sum(pair[i].error < MAX_ERROR for pair in pairs) for i in (0, 1))
    ratio = np.median([fit.solve_count / peer.solve_count for fit, peer in pairs])
    print(f"Within {MAX_ERROR} certified sds: {success_count} of {len(pairs)}; SciPy {peer_count}")
    print(f"Median ratio of solves to SciPy's: {ratio:.2f}")


if __name__ == "__main__":
    print_table(*sys.argv[1:])
