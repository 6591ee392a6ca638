"""Wrappers that give an exact function the errors of real solvers."""

import numpy as np


def round_to_digits(y, digit_count):
    return np.array([float(f"{value:.{digit_count}g}") for value in np.ravel(y)])


def iterate_to_tolerance(function, tolerance, warm_start):
    """Solve y = function(u) by damped iteration, which stops at an absolute `tolerance`."""
    previous = [0.0]

    def solve(u):
        exact, y = function(u), previous[0] if warm_start else 0.0
        while np.max(np.abs(exact - y)) > tolerance:
            y = y + 0.3 * (exact - y)
        previous[0] = y
        return y + 0 * exact

    return solve


COARSE_SOLVERS = {
    "four-digits": lambda f: lambda u: round_to_digits(f(u), 4),
    "six-digits": lambda f: lambda u: round_to_digits(f(u), 6),
    "three-decimals": lambda f: lambda u: np.round(f(u), 3),
    "float32": lambda f: lambda u: f(u.astype("float32")).astype("float32"),
    "loose-tolerance": lambda f: iterate_to_tolerance(f, 1e-4, warm_start=False),
    "warm-start": lambda f: iterate_to_tolerance(f, 1e-4, warm_start=True),
}


class CountingSolver:
    def __init__(self, function):
        self.function, self.solve_count = function, 0

    def __call__(self, u):
        self.solve_count += 1
        return self.function(u)
