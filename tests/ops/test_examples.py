import re
import runpy
from pathlib import Path

import numpy as np
import pytest

from tests.ops.cases import evaluate

ROOT = Path(__file__).parents[2]


def test_manual_code_runs_with_documented_shapes():
    code = "".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs/ops.md").read_text(), re.S))
    scope = {}
    exec(code, scope)
    stated = re.findall(r"(\w+) = .*# shape (\(.*\))", code)
    assert stated
    for name, shape in stated:
        assert str(scope[name].type.shape) == shape


def test_unstructured_mesh_example_matches_scikit_fem():
    skfem = pytest.importorskip("skfem")
    from skfem.helpers import dot, grad
    from skfem.models.poisson import unit_load

    example = runpy.run_path(str(ROOT / "examples/unstructured_mesh.py"))
    rng = np.random.default_rng(0)
    mesh, sensors = skfem.MeshTri.init_circle(3), rng.uniform(-0.6, 0.6, (9, 2))
    conductivity = rng.lognormal(size=mesh.nelements)
    predicted = evaluate(example["make_forward_model"](mesh, sensors)(conductivity))

    basis = skfem.Basis(mesh, skfem.ElementTriP1())
    form = skfem.BilinearForm(lambda u, v, _: conductivity[:, None] * dot(grad(u), grad(v)))
    system = skfem.condense(form.assemble(basis), unit_load.assemble(basis), D=basis.get_dofs())
    np.testing.assert_allclose(predicted, basis.probes(sensors.T) @ skfem.solve(*system))
