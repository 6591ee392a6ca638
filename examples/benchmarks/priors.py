"""Time the field priors: building the factor, and applying it with its adjoint under Numba.

Run with ``OPENBLAS_NUM_THREADS=1 python examples/benchmarks/priors.py``. Arguments select the rows
whose label contains any of them. Compilation is excluded from the times.
"""

import sys
import time

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc.gp import cov

from pymc_inverse.priors import GaussianField


def build_line(n):
    return np.linspace(0, 1, n)


def build_grid(n, ndim=2):
    return (build_line(n),) * ndim


SCATTERED = np.random.default_rng(0).uniform(size=(1000, 2))

# A label, the points, the kernel, its length scale (None: random) and the method.
ROWS = [
    ("line 1e3", build_line(1024), cov.Matern32, 0.1, "auto"),
    ("line 1e3", build_line(1024), cov.Matern32, 0.1, "cholesky"),
    ("line 1e6", build_line(10**6), cov.Matern32, 0.1, "auto"),
    ("scattered 1e3", SCATTERED, cov.ExpQuad, 0.3, "auto"),
    ("grid 64^2", build_grid(64), cov.ExpQuad, 0.1, "auto"),
    ("grid 64^2", build_grid(64), cov.Matern32, 0.1, "auto"),
    ("grid 64^2", build_grid(64), cov.Matern32, None, "auto"),
    ("grid 1000^2", build_grid(1000), cov.Matern32, 0.02, "auto"),
]


def time_prior(points, kernel, ls, method):
    ndim = len(points) if isinstance(points, tuple) else points.ndim
    start = time.process_time()
    with pm.Model() as model:
        scale = pm.HalfFlat("ls") if ls is None else ls
        field = GaussianField("u", points, kernel(ndim, scale), method=method)
    build = time.process_time() - start

    gradients = pt.grad(pt.square(field).sum(), model.free_RVs)
    function = pytensor.function(model.free_RVs, gradients, mode="NUMBA", trust_input=True)
    white = np.random.default_rng(1).normal(size=model["u_white_"].type.shape)
    values = [np.array(0.1), white] if ls is None else [white]
    function(*values)
    calls, start = 0, time.process_time()
    while (elapsed := time.process_time() - start) < 0.3:
        function(*values)
        calls += 1
    return field.tag.method, white.size, build, elapsed / calls


def main(filters):
    print("| Points | Kernel | Length scale | Method | Latents | Build (s) | S and adjoint (µs) |")
    print("|---|---|---|---|---|---|---|")
    for label, points, kernel, ls, method in ROWS:
        if not filters or any(word in label for word in filters):
            selected, size, build, call = time_prior(points, kernel, ls, method)
            selected += "" if method == "auto" else " (forced)"
            print(
                f"| {label} | {kernel.__name__} | {ls or 'random'} | {selected} | {size:,} "
                f"| {build:.2f} | {1e6 * call:,.0f} |",
                flush=True,
            )


if __name__ == "__main__":
    main(sys.argv[1:])
