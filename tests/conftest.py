import logging
import os
import signal

# Tests run one per core, so BLAS threads would only oversubscribe the cores.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("MPLBACKEND", "Agg")

import pymc  # noqa: F401  (it sets its logger's level on import)
from hypothesis import settings

# A shell starts its background jobs with SIGINT ignored, which some tests send.
signal.signal(signal.SIGINT, signal.default_int_handler)
logging.getLogger("pymc").setLevel(logging.WARNING)
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25)
settings.load_profile("seeded")
