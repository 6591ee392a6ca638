"""The base of steps that run another step's kernel on densities of their own."""

from typing import Any

from pymc import modelcontext

from pymc_inverse.mcmc.posterior import Posterior
from pymc_inverse.mcmc.transition import Transition
from pymc_inverse.model.variables import select_free_variables
from pymc_inverse.steps.base import Step


class WrappingStep(Step):
    """A step around a `kernel`: one of the package's step classes, or an instance with options."""

    def __init__(self, vars: Any, kernel: Any, **kwargs: Any) -> None:
        kernel_class = kernel if isinstance(kernel, type) else type(kernel)
        if not issubclass(kernel_class, Step) or issubclass(kernel_class, WrappingStep):
            raise TypeError(f"kernel must be a step such as pmi.PCN or pmi.SCAM(), not {kernel!r}.")
        model = modelcontext(kwargs.get("model"))
        if isinstance(kernel, type):
            kernel = kernel(select_free_variables(model, vars), model=model)
        elif vars is not None and select_free_variables(model, vars) != kernel.rvs:
            raise ValueError("vars and the kernel's own variables differ; give only the kernel's.")
        if kernel.model is not model:
            raise ValueError("The kernel must be built on the model that is being sampled.")
        self.kernel: Step = kernel
        self.whitening = kernel.whitening
        super().__init__(kernel.rvs, problem=kernel.problem, **kwargs)

    def build_kernel_transition(self, posterior: Posterior) -> Transition:
        """Return a new transition of the kernel, in this step's coordinates."""
        self.kernel.problem = self.problem
        return self.kernel.create_transition(posterior)
