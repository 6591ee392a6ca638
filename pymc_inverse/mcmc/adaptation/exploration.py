"""The result of the exploration stage, from which a chain builds its proposals."""

from itertools import chain
from typing import NamedTuple

import numpy as np

from pymc_inverse.gaussian.mixture import Mixture
from pymc_inverse.gaussian.reference import Reference
from pymc_inverse.optimize.newton import Mode
from pymc_inverse.runtime.window import Window

_TAIL_WEIGHT = 0.5  # of a mode's tails, relative to the mode


class Exploration(NamedTuple):
    """The modes, plateaus and tails that hold a posterior's mass."""

    modes: list[Mode]  # the modes and plateaus that a chain must jump between, heaviest first
    maximum_count: int  # how many of `modes` are maxima
    mixture: Mixture  # covers `modes`, their tails, the low-mass modes and the prior
    wide_fraction: float  # of the mass, in tails that have many times the volume of their mode
    tails: list[list[Reference]]  # Gaussians for the tails of the first components of `mixture`
    window: Window  # contains all modes and tails
    has_minor_maxima: bool  # whether there are maxima of negligible mass that could trap a chain
    is_full: bool  # whether the number of modes exceeds the search's limit
    is_complete: bool  # whether it ended within its limit on solves

    def build_proposal(self) -> Mixture:
        """Return `mixture` with the Gaussians for its tails."""
        references, masses, defensive = self.mixture
        pairs = zip(masses, self.tails, strict=False)
        masses = np.append(
            masses, [_TAIL_WEIGHT * m / len(tails) for m, tails in pairs for _ in tails]
        )
        return Mixture([*references, *chain(*self.tails)], masses / masses.sum(), defensive)
