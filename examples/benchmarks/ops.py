"""Time the ops: the value of a least-squares misfit, and its value with its gradient.

Run with `python examples/benchmarks/ops.py`. Times are the best of many calls on one thread, and
include the call from Python. Solves are compared with one bare LAPACK banded solve (`pbsv`) of a
system with the same size and bandwidth, which gives no gradient.
"""

import platform
import time

import numpy as np
import pytensor
import pytensor.tensor as pt
from scipy import ndimage
from scipy.linalg import lapack
from threadpoolctl import threadpool_limits

from pymc_inverse import ops
from pymc_inverse.problems.aristoff_bangerth import aristoff_bangerth

rng = np.random.default_rng(0)


def measure_min_time(call, prepare=lambda: None):
    """Return the shortest time of a call in microseconds, without that of `prepare`."""
    times = []
    while len(times) < 10 or (sum(times) < 0.3 and len(times) < 2000):
        prepare()
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return 1e6 * min(times)


def time_pbsv(side, bandwidth):
    """Time LAPACK on the unknowns of a square grid, with no assembly and no copy."""
    matrix = np.asfortranarray(-rng.random((bandwidth + 1, side**2)))
    matrix[0] = 2 * bandwidth
    band, rhs = matrix.copy(order="F"), np.ones(side**2)

    def prepare():
        band[:], rhs[:] = matrix, 1

    return measure_min_time(
        lambda: lapack.dpbsv(band, rhs, lower=True, overwrite_ab=True, overwrite_b=True), prepare
    )


def report_cost(name, unknown, cost, baseline_name="", baseline=None):
    point = 0.5 * rng.normal(size=unknown.type.shape)
    times = []
    for outputs in [cost], [cost, pt.grad(cost, unknown)]:
        function = pytensor.function([unknown], outputs, mode="NUMBA", trust_input=True)
        function(point)
        times.append(measure_min_time(lambda function=function: function(point)))
    comparison = (
        f"{baseline_name} | {baseline:.0f} | {times[1] / baseline:.2f}" if baseline else "| |"
    )
    print(f"| {name} | {times[0]:.0f} | {times[1]:.0f} | {comparison} |", flush=True)


def report_misfit(name, shape, forward, *baseline):
    unknown = pt.tensor(shape=shape, dtype="float64")
    report_cost(name, unknown, ((forward(unknown) - 1) ** 2).sum(), *baseline)


def report_darcy(*shape):
    grid = [np.linspace(0, 1, n) for n in shape]
    points = rng.random((50, len(shape)))
    baseline = ("`pbsv`", time_pbsv(shape[0] - 2, shape[0] - 2)) if len(shape) == 2 else ()
    report_misfit(
        f"`darcy`, {' x '.join(map(str, shape))}",
        shape,
        lambda u: ops.observe(ops.darcy(pt.exp(u), grid, source=1.0), grid, points),
        *baseline,
    )


def main():
    print(f"{platform.platform()}, PyTensor {pytensor.__version__}\n")
    print("| Model | Value (µs) | With gradient (µs) | Baseline | Its value (µs) | Ratio |")
    print("|---|---|---|---|---|---|")
    model = aristoff_bangerth(np.full(169, 0.3))
    report_cost("Aristoff-Bangerth", model.value_vars[0], model.logp(), "`pbsv`", time_pbsv(31, 32))
    for shape in (1024,), (65, 65), (129, 129):
        report_darcy(*shape)

    x = np.linspace(0, 1, 1024)
    report_misfit("`heat`, 1024, 20 steps", x.shape, lambda u: ops.heat(u, x, 0.01))

    image, kernel = rng.random((128, 128)), rng.random((9, 9))
    baseline = "`ndimage.convolve`", measure_min_time(lambda: ndimage.convolve(image, kernel))
    name = "`convolve`, 128 x 128, kernel 9 x 9"
    report_misfit(name, image.shape, lambda u: ops.convolve(u, kernel, mode="reflect"), *baseline)

    grid = (np.arange(64),) * 2
    rays = ops.parallel_beams(grid, np.linspace(0, np.pi, 30, endpoint=False), 64)
    matrix, pixels = ops.ray_matrix(grid, *rays), rng.random(64**2)
    baseline = "SciPy CSR product", measure_min_time(lambda: matrix @ pixels)
    name = "`ray_transform`, 64 x 64, 1,920 rays"
    report_misfit(name, (64, 64), lambda u: ops.ray_transform(u, grid, *rays), *baseline)


if __name__ == "__main__":
    with threadpool_limits(1):
        main()
