import numpy as np
import pytest

from pymc_inverse import problems

FIELDS = ["deconvolution", "tomography", "darcy_1d", "darcy_2d", "hierarchical", "sparse_spikes"]


@pytest.mark.parametrize("name", [*FIELDS, "photon_counts", "two_modes", "lorenz_96"])
@pytest.mark.parametrize("size", [0, -3, 2.5, 10**12])
def test_bad_sizes(name, size):
    with pytest.raises(ValueError, match=r"^size\b|`size`"):
        getattr(problems, name)(size=size)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("deconvolution", {"noise": 0}),
        ("sparse_spikes", {"noise": np.nan}),
        ("photon_counts", {"brightness": -1}),
        ("two_modes", {"weight": 1.5}),
        ("lorenz_96", {"n_times": 0}),
        ("aristoff_bangerth", {"data": np.full(169, np.inf)}),
    ],
)
def test_bad_values(name, arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        getattr(problems, name)(**arguments)
