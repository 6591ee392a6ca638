"""How right the ozone retrieval is, at 70 rays by 1,416 wavelengths. All spectra are simulated.

    python examples/benchmarks/ozone_accuracy.py coverage [--method two_step] [--truths 100]
    python examples/benchmarks/ozone_accuracy.py sage [--file CSV]

`coverage` draws the truths from the prior, for a bright and a dim star in turn. `sage` takes them
from SAGE II profiles, which do not ship with the project.
"""

import argparse
from functools import partial

import numpy as np
import pandas as pd
import xarray as xr

from pymc_inverse import ozone

SPECIES = ["O3", "NO2", "NO3", "aerosol", "air"]
NOISE = {"bright": 0.01, "dim": 0.1}


def retrieve_sources(sources, arguments):
    """Return the summaries and the truths, on the same dimensions."""
    options = {"method": arguments.method, "cores": arguments.cores, "ess": arguments.ess}
    day = ozone.retrieve_many(sources, arguments.folder, random_seed=0, **options)
    truths = [source()[[f"true_{name}" for name in SPECIES]] for source in sources]
    truth = xr.concat(truths, "occultation").rename({f"true_{name}": name for name in SPECIES})
    print(f"Least ESS {day.least_ess.min():.0f}; mean draws a chain {day.draws.mean():.0f}")
    return day.assign_coords(altitude=day.altitude[0].variable).swap_dims(ray="altitude"), truth


def measure_coverage(arguments):
    stars = np.resize(list(NOISE), arguments.truths)
    sources = [
        partial(ozone.simulate, "prior", noise=NOISE[star], random_seed=1000 + index)
        for index, star in enumerate(stars)
    ]
    day, truth = retrieve_sources(sources, arguments)
    print("| Share of 90% intervals that hold the truth | Bright | Dim | Both | Its error |")
    for name, low, high in [*((name, 0, 150) for name in SPECIES), ("O3", 20, 50)]:
        inside = (day[f"{name}_lower"] < truth[name]) & (truth[name] < day[f"{name}_upper"])
        shares = inside.sel(altitude=slice(low, high)).mean("altitude").values
        cells = [*(shares[stars == star].mean() for star in NOISE), shares.mean()]
        cells.append(shares.std(ddof=1) / np.sqrt(len(shares)))
        print(f"| {name}, {low} to {high} km |", " | ".join(f"{x:.1%}" for x in cells), "|")


def measure_sage_errors(arguments):
    sources = []
    for index, (_, table) in enumerate(pd.read_csv(arguments.file).groupby("time")):
        table = table.set_index("Alt_Grid").rename_axis("altitude")
        columns = {"O3": "O3", "NO2": "NO2", "air": "NMC_Dens", "temperature": "NMC_Temp"}
        truth = xr.Dataset(
            {name: table[key].where(table[key] > 0) for name, key in columns.items()}
        )
        sources.append(partial(ozone.simulate, truth, random_seed=index))
    day, truth = retrieve_sources(sources[: arguments.truths], arguments)
    errors = (day["O3"] / truth["O3"] - 1).sel(altitude=slice(20, 50))
    each = np.sqrt((errors**2).mean("altitude"))
    inside = (day["O3_lower"] < truth["O3"]) & (truth["O3"] < day["O3_upper"])
    print(
        f"Ozone from 20 to 50 km, {len(each)} profiles: {np.sqrt((each**2).mean()):.2%} rms, at "
        f"worst {each.max():.2%}; mean {errors.mean():.2%}; the 90% intervals hold "
        f"{inside.sel(altitude=slice(20, 50)).mean():.1%}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["coverage", "sage"])
    parser.add_argument("--method", default="joint")
    parser.add_argument("--truths", type=int, default=100)
    parser.add_argument("--cores", type=int)
    parser.add_argument("--ess", type=int, default=400)
    parser.add_argument("--folder", help="keeps the results, so that a run can be resumed")
    parser.add_argument("--file", default="../shared/data/ozone/sage2_198410_profiles.csv")
    arguments = parser.parse_args()
    {"coverage": measure_coverage, "sage": measure_sage_errors}[arguments.part](arguments)
