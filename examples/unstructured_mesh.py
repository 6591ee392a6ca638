"""Infer the conductivity of a disc from a finite element model on a triangular mesh.

scikit-fem computes the element matrices once. The model only scales them by the unknown
conductivity, and `SparseSolver` supplies the solution and its derivatives.
"""

import arviz as az
import numpy as np
import pymc as pm
import skfem
from skfem.models.poisson import laplace, unit_load

from pymc_inverse import ops

NOISE = 0.002


def make_forward_model(mesh, sensors):
    """Return the map from a conductivity on each triangle to the temperature at the sensors.

    The equation is -div(a grad u) = 1, with u = 0 on the boundary.
    """
    basis = skfem.Basis(mesh, skfem.ElementTriP1())
    element_matrices = laplace.elemental(basis).tolocal()

    # Number the free nodes, and keep the entries that couple two of them.
    free = basis.complement_dofs(basis.get_dofs())
    number = np.full(basis.N, -1)
    number[free] = np.arange(len(free))
    nodes = number[basis.element_dofs.T]
    element, i, j = np.nonzero((nodes[:, :, None] >= 0) & (nodes[:, None, :] >= 0))

    solver = ops.SparseSolver(nodes[element, i], nodes[element, j], positive_definite=True)
    load = unit_load.assemble(basis)[free]
    probes = basis.probes(sensors.T).tocsc()[:, free]

    def forward(conductivity):
        values = conductivity[..., element] * element_matrices[element, i, j]
        return ops.matvec(probes, solver(values, load))

    return forward


def main():
    rng = np.random.default_rng(0)
    mesh = skfem.MeshTri.init_circle(4)
    radius, angle = 0.9 * np.sqrt(rng.random(60)), rng.uniform(0, 2 * np.pi, 60)
    sensors = np.column_stack([radius * np.cos(angle), radius * np.sin(angle)])
    forward = make_forward_model(mesh, sensors)

    # The log conductivity is a sum of the 20 leading modes of a smooth Gaussian field.
    centers = mesh.p[:, mesh.t].mean(axis=1).T
    variances, modes = np.linalg.eigh(np.exp(-2 * ((centers[:, None] - centers) ** 2).sum(axis=-1)))
    modes = 0.5 * modes[:, -20:] * np.sqrt(variances[-20:])
    truth = modes @ rng.normal(size=20)
    data = rng.normal(forward(np.exp(truth)).eval(), NOISE)

    with pm.Model():
        field = pm.Deterministic("log_conductivity", modes @ pm.Normal("weights", shape=20))
        pm.Normal("temperature", forward(pm.math.exp(field)), NOISE, observed=data)
        result = pm.sample(500, tune=500, chains=2, random_seed=rng)

    error = result.posterior["log_conductivity"].mean(["chain", "draw"]).values - truth
    print(f"Sd of the true log conductivity: {truth.std():.3f}")
    print(f"RMS error of the posterior mean: {np.sqrt(np.mean(error**2)):.3f}")
    print(f"Minimum effective sample size:   {az.ess(result)['weights'].values.min():.0f}")


if __name__ == "__main__":
    main()
