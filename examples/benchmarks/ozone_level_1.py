"""The cost and the coverage of ozone retrievals from simulated GOMOS Level 1 files.

    python examples/benchmarks/ozone_level_1.py cost [--count 5]
    python examples/benchmarks/ozone_level_1.py coverage [--count 50] [--method two_step]
        [--corrected] [--temperature-sd 8] [--uncorrected-model] [--spike-fraction 0.02]

The files come from `tests/ozone/gomos_simulator.py`, which shares no code with the package. To
measure another version of the package, put its checkout in PYTHONPATH. Run with
OPENBLAS_NUM_THREADS=1.
"""

import argparse
import runpy
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np

from pymc_inverse import ozone

SIMULATOR = runpy.run_path(str(Path(__file__).parents[2] / "tests/ozone/gomos_simulator.py"))


def write_files(arguments, directory):
    """Return the paths of the files, and the truths."""
    paths, truths = [], []
    for seed in range(100, 100 + arguments.count):
        product, truth = SIMULATOR["simulate_level_1"](
            seed, temperature_sd=arguments.temperature_sd
        )
        if arguments.corrected:
            for name in ("", "_uncertainty"):
                spectra = product[f"wavelength_photon_transmittance{name}"]
                spectra.values = spectra.values / truth["dilution"].values[::-1, None]
        if arguments.spike_fraction:
            SIMULATOR["add_spikes"](product, arguments.spike_fraction, seed - 100)
        paths.append(SIMULATOR["write_product"](product, directory / f"{seed}.nc"))
        truths.append(truth)
    return paths, truths


def measure_cost(arguments, paths, truths):
    rows = []
    for path in [paths[0], *paths]:  # the first call compiles, or loads the cache
        start = time.process_time()
        with warnings.catch_warnings(action="ignore"):
            result = ozone.retrieve(ozone.read_harp(path), cores=1, quiet=True, random_seed=0)
        stats = result["sample_stats"]
        counts = [int(np.sum(stats.get(name, 0))) for name in ("n_evals", "n_coarse_evals")]
        rows.append([time.process_time() - start, *counts])
    print(f"{Path(ozone.__file__).parents[2]}: mean (median) of {len(paths)} retrievals")
    labels = ["CPU seconds", "Gradients on all pixels", "Gradients on bins"]
    for label, values in zip(labels, np.transpose(rows[1:]), strict=True):
        print(f"{label}: {values.mean():.2f} ({np.median(values):.2f})")


def measure_coverage(arguments, paths, truths):
    options = {"method": arguments.method, "ess": arguments.ess, "cores": arguments.cores}
    if arguments.uncorrected_model:
        options |= {"dilution": False, "scintillation": False}
    batch = ozone.retrieve_many(paths, random_seed=0, progressbar=False, **options)
    print("| Coverage of 90% intervals | All rays | Below 45 km |")
    for name in SIMULATOR["SPECIES"]:
        fractions = [SIMULATOR["compute_coverage"](batch, truths, name, x) for x in (np.inf, 45)]
        cells = [f"{x.mean():.1%} ± {x.std(ddof=1) / np.sqrt(len(x)):.1%}" for x in fractions]
        print(f"| {name} |", " | ".join(cells), "|")
    if "dilution_probability" in batch:
        print(f"Dilution was detected in {int((batch['dilution_probability'] > 0.5).sum())} files")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["cost", "coverage"])
    parser.add_argument("--count", type=int)
    parser.add_argument("--method", default="joint")
    parser.add_argument("--ess", type=int, default=400)
    parser.add_argument("--cores", type=int, default=1)
    parser.add_argument("--corrected", action="store_true", help="divide by the true dilution")
    parser.add_argument("--temperature-sd", type=float, default=0.0, help="of the truth, in K")
    parser.add_argument("--uncorrected-model", action="store_true", help="turn the correction off")
    parser.add_argument("--spike-fraction", type=float, default=0.0, help="of unflagged pixels")
    arguments = parser.parse_args()
    arguments.count = arguments.count or {"cost": 5, "coverage": 50}[arguments.part]
    measure = {"cost": measure_cost, "coverage": measure_coverage}[arguments.part]
    with tempfile.TemporaryDirectory() as directory:
        measure(arguments, *write_files(arguments, Path(directory)))
