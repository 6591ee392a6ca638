"""Infer the Nile's underlying level from a century of measured flows, and save nile.png."""

import arviz as az
import matplotlib.pyplot as plt
import pymc as pm

import pymc_inverse as pmi

if __name__ == "__main__":
    record = pmi.problems.nile_record()

    with pm.Model(coords={"year": record["year"].values}):
        first = pm.Normal.dist(0, 3162.3)
        level = pm.GaussianRandomWalk("level", sigma=38.33, init_dist=first, dims="year")
        pm.Normal("volume", level, 122.88, observed=record.values, dims="year")
        idata = pm.sample(step=pmi.PCN(), chains=4, random_seed=1)

    print(az.summary(idata, coords={"year": [1871, 1898, 1899, 1913, 1970]}))

    low, middle, high = idata.posterior["level"].quantile([0.05, 0.5, 0.95], ["chain", "draw"])
    figure, axes = plt.subplots(figsize=(8, 3.5), layout="constrained")
    axes.fill_between(record["year"], low, high, alpha=0.3, label="level, 90% interval")
    axes.plot(record["year"], middle, label="level, median")
    axes.plot(record["year"], record, "k.", label="measured")
    axes.set(xlabel="Year", ylabel="Annual volume at Aswan (10⁸ m³)")
    axes.legend()
    figure.savefig("nile.png", dpi=120)
    print("Saved nile.png")
