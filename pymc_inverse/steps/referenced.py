"""The base of steps that take a `reference`."""

from collections.abc import Callable
from typing import Any

from xarray import DataTree

from pymc_inverse.gaussian.reference import Reference
from pymc_inverse.mcmc.posterior import Posterior
from pymc_inverse.mcmc.reparameterization import ReparameterizedTransition
from pymc_inverse.mcmc.transition import Transition
from pymc_inverse.model.stored_reference import read_reference, read_whitening
from pymc_inverse.steps.approximation import GaussianApproximation, convert_approximation
from pymc_inverse.steps.base import Step

type ReferenceOption = str | DataTree | GaussianApproximation


def is_automatic(reference: ReferenceOption) -> bool:
    """Return whether `reference` is ``"auto"``."""
    return isinstance(reference, str) and reference == "auto"


class ReferencedStep(Step):
    """A step whose proposals are shaped by a Gaussian `reference`."""

    def __init__(self, vars: Any, reference: ReferenceOption, **kwargs: Any) -> None:
        if isinstance(reference, DataTree):
            self.whitening = read_whitening(reference)
        elif isinstance(reference, GaussianApproximation):
            self.whitening = "identity"
        elif not (isinstance(reference, str) and reference in ("auto", "prior", "laplace")):
            raise ValueError(
                "reference must be 'auto', 'prior', 'laplace', a result of pmi.laplace or a "
                f"GaussianApproximation, not {reference!r}."
            )
        self.reference = reference
        super().__init__(vars, **kwargs)

    @property
    def reference_policy(self) -> str | Reference:
        """The `policy` argument of a `Transition`."""
        if isinstance(self.reference, DataTree):
            return read_reference(self.reference, self.problem.layout)
        return self.reference if isinstance(self.reference, str) else "auto"

    def create_transition(self, posterior: Posterior) -> Transition:
        """Return a new transition, whose first reference is a given `GaussianApproximation`."""
        transition = self.build_transition(posterior)
        if isinstance(self.reference, GaussianApproximation) and self.pilot is None:
            transition.initial_reference = convert_approximation(
                self.reference, self.problem.layout
            )
        return transition

    def build_reparameterized(
        self, posterior: Posterior, build: Callable[[Posterior], Transition]
    ) -> Transition:
        """Call `build`; with "auto" and hyperparameters, in reparameterized coordinates."""
        if is_automatic(self.reference) and len(self.problem.hyperparameter_indices):
            return ReparameterizedTransition(posterior, build, self.problem.hyperparameter_indices)
        return build(posterior)
