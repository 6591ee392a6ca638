"""The runs in `runs_version_3.tar.xz`, which release 0.4.0 (commit b991ec3) wrote in format 3.

The layout and the models are those of `version_1_cases`. These runs cover the states that format 4
renames or extends: `LabelGibbs`, HMC, mode jumps and defensive proposals.
"""

from tests.sampling import version_1_cases

_NAMES = "label-gibbs", "plan-hmc", "plan-hierarchical", "plan-mode-jump"
RUNS = {name: version_1_cases.RUNS[name] for name in _NAMES}
PILOTS = {}
