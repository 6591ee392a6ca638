"""The code in the README, the manual and the docstrings runs."""

import doctest
import importlib
import pkgutil
import re
import runpy
import sys
from pathlib import Path

import pytest

import pymc_inverse
from tests.install.environments import run_command

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
MODULES = [m.name for m in pkgutil.walk_packages(pymc_inverse.__path__, "pymc_inverse.")]
parametrize_pages = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def extract_code(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))


@parametrize_pages
def test_links(page):
    for link in re.findall(r"\]\(([^)#]+)", page.read_text()):
        assert (page.parent / link).exists()


def test_readme():
    exec(extract_code(ROOT / "README.md"), {"__name__": "page"})


@pytest.mark.slow
@parametrize_pages
def test_page_runs_as_script(page, tmp_path):
    (script := tmp_path / "script.py").write_text(extract_code(page))
    # PyMC uses half of the CPUs, and only worker processes import an unguarded script again.
    run_command(sys.executable, script, cwd=tmp_path, PYTHONPATH=ROOT, PYTHON_CPU_COUNT=4)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in MODULES if "jax" not in name])
def test_docstrings(name):
    assert not doctest.testmod(importlib.import_module(name)).failed


def test_quick_start(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(ROOT / "examples" / "quickstart.py", run_name="__main__")
    assert "level[1899]" in capsys.readouterr().out
    assert (tmp_path / "nile.png").stat().st_size > 10_000
