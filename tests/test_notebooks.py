"""Every notebook runs in a new kernel, and is stored with outputs free of errors."""

from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

NOTEBOOKS = sorted((Path(__file__).parents[1] / "examples" / "notebooks").glob("*.ipynb"))
MAX_NOTEBOOK_BYTES = 2**20
parametrize_notebooks = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


@parametrize_notebooks
def test_is_stored_with_clean_outputs(path):
    cells = [cell for cell in nbformat.read(path, as_version=4).cells if cell.cell_type == "code"]
    outputs = [output for cell in cells for output in cell.outputs]
    assert path.stat().st_size < MAX_NOTEBOOK_BYTES
    assert all(cell.execution_count for cell in cells)
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert not [o for o in outputs if o.output_type == "error" or "Warning" in o.get("text", "")]


@pytest.mark.slow
@parametrize_notebooks
def test_executes_without_error(path, tmp_path):
    resources = {"metadata": {"path": tmp_path}}
    NotebookClient(nbformat.read(path, as_version=4), timeout=1200, resources=resources).execute()
