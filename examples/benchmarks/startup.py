"""Times a script from its start to its result, in a new process, with empty and full caches."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from measure import get_cpu_seconds

SCRIPT = """
from catalog import POSTERIORS
posterior = POSTERIORS[{problem!r}]()
{call}
"""
CALLS = {
    "pmi.sample": (
        "import pymc_inverse as pmi\n"
        "pmi.sample(model=posterior.model, cores=1, quiet=True, random_seed={seed})"
    ),
    "nutpie": "import peers\npeers.compile_nutpie(posterior)({seed})",
}


def measure_startup(problem: str, sampler: str, seed: int, timeout: float) -> dict[str, float]:
    """Return the CPU and wall-clock seconds of a script's first and second run.

    Raises `subprocess.TimeoutExpired` if either takes over `timeout` wall-clock seconds.
    """
    script = SCRIPT.format(problem=problem, call=CALLS[sampler].format(seed=seed))
    # The path is prepended in the script, since `cwd` would invalidate a relative PYTHONPATH.
    script = f"import sys\nsys.path.insert(0, {str(Path(__file__).parent)!r})\n{script}"
    seconds = {}
    with tempfile.TemporaryDirectory() as cache_directory:
        flags = f"{os.environ.get('PYTENSOR_FLAGS', '')},base_compiledir={cache_directory}"
        environment = os.environ | {"NUMBA_CACHE_DIR": cache_directory, "PYTENSOR_FLAGS": flags}
        for state in ("empty", "cached"):
            cpu_start, wall_start = get_cpu_seconds(), time.perf_counter()
            command = [sys.executable, "-P", "-W", "ignore", "-c", script]
            subprocess.run(command, env=environment, check=True, timeout=timeout)
            seconds[f"{state}_seconds"] = get_cpu_seconds() - cpu_start
            seconds[f"{state}_wall_seconds"] = time.perf_counter() - wall_start
    return seconds
