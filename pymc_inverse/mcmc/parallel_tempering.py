"""Non-reversible parallel tempering: replicas at several temperatures that swap states.

Target: replica k samples prior(x) L(x)^β_k, with inverse temperatures from β_0 = 1 down to about 0.
Proposal: after local steps in every replica, swap neighbors; even and odd pairs alternate.
Acceptance: min(1, (L(x_{k+1}) / L(x_k))^(β_k - β_{k+1})) for the swap of k and k + 1.
Adaptation: each replica's own transition, and the β_k, until all pairs swap equally often.

Syed, Bouchard-Côté, Deligiannidis and Doucet (2022), "Non-reversible parallel tempering", JRSS B.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import linalg

from pymc_inverse.gaussian.reference import Reference
from pymc_inverse.mcmc.adaptation.history import History, StateBatch
from pymc_inverse.mcmc.posterior import Posterior, PosteriorWrapper
from pymc_inverse.mcmc.transition import Transition, TransitionInfo
from pymc_inverse.optimize.newton import Objective
from pymc_inverse.runtime.target import LOG_LIKELIHOOD, State, Target, compute_acceptance

# The local evaluations that a replica makes between two rounds of swaps.
_EVALUATIONS_PER_ROUND = 4


class ParallelTemperingTransition(Transition):
    """Runs one transition from `build` per replica; replica 0 samples the posterior.

    Other step methods update the context given replica 0 alone, so the other replicas must not
    depend on it. They sample `frozen_posterior`, a copy whose context is fixed during tuning.
    """

    state_keys = [
        *("n_replicas", "replicas", "histories", "tempered_states", "fixed_context", "parity"),
        *("min_inverse_temperature", "inverse_temperatures", "rejections", "swap_counts"),
        "needs_gradient",
    ]

    def __init__(
        self,
        posterior: Posterior,
        build: Callable[[Posterior], Transition],
        n_replicas: int | None,
        min_inverse_temperature: float,
        frozen_posterior: Posterior | None,
    ) -> None:
        super().__init__(posterior, "auto")
        self._build = build
        self._frozen_posterior = frozen_posterior
        self.n_replicas = n_replicas or 0
        self.min_inverse_temperature = min_inverse_temperature
        self.replicas: list[Transition] = []
        self.histories: list[History] = []
        self._posteriors: tuple[TemperedPosterior, ...] = ()
        self._add_replicas(1)
        self.needs_gradient = self.replicas[0].needs_gradient

    @property
    def step_cost(self) -> float:
        """The evaluations per round of local steps and swaps."""
        return sum(_count_local_steps(replica) * replica.step_cost for replica in self.replicas)

    def compile(self) -> None:
        """Compile the replicas' functions."""
        self.replicas[0].compile()
        if self._frozen_posterior is not None:
            self._build(self._frozen_posterior).compile()

    def start(self, position: np.ndarray, is_tuning: bool, rng: np.random.Generator) -> State:
        """Start replica 0, set the inverse temperatures from its fit, and start the others."""
        state = self.replicas[0].start(position, is_tuning, rng)
        self.inverse_temperatures = self._build_initial_ladder(self.replicas[0].reference)
        self._add_replicas(len(self.inverse_temperatures) - 1)
        self.fixed_context = self.posterior.context_values
        self._apply_temperatures()
        self.tempered_states = [
            replica.start(state.position, is_tuning, rng) for replica in self.replicas[1:]
        ]
        self.rejections, self.swap_counts = np.zeros((2, len(self.tempered_states)))
        self.parity = 0
        # Neighbor swaps lower the autocorrelation, but a change of mode needs a round trip.
        self.min_thin = 2 * len(self.replicas)
        return state

    def advance(self, state: State, n_steps: int, rng: np.random.Generator) -> TransitionInfo:
        """Run rounds of local steps and swaps; return the statistics of replica 0."""
        states = [state, *self.tempered_states]
        infos: list[list[TransitionInfo]] = [[] for _ in states]
        swaps = np.zeros((2, len(self.tempered_states)))
        for _ in range(n_steps):
            for replica, replica_state, replica_infos in zip(
                self.replicas, states, infos, strict=True
            ):
                replica_infos.append(
                    replica.advance(replica_state, _count_local_steps(replica), rng)
                )
            for k in range(self.parity, len(self.tempered_states), 2):
                swaps[:, k] += (self._try_swap(k, states[k], states[k + 1], rng), 1)
            self.parity = 1 - self.parity
        self._latest_infos = tuple(map(TransitionInfo.merge, infos)), swaps
        return self._latest_infos[0][0]

    def update_adaptation(self, state: State, info: TransitionInfo) -> None:
        """Adapt each replica, and accumulate the swap rejection probabilities."""
        infos, (acceptance_sums, counts) = self._latest_infos
        for k, replica_state in enumerate([state, *self.tempered_states]):
            self.replicas[k].update_adaptation(replica_state, infos[k])
            self.histories[k].append(replica_state)
        self.rejections += counts - acceptance_sums
        self.swap_counts += counts

    def end_adaptation_window(self, draws: StateBatch, rng: np.random.Generator) -> None:
        """Refit each replica, and move the inverse temperatures toward equal rejection rates."""
        for replica, history in zip(self.replicas, self.histories, strict=True):
            replica.end_adaptation_window(history.get_after_burn_in(), rng)
        barrier = np.cumsum([0, *((self.rejections + 0.5) / (self.swap_counts + 1))])
        uniform_barrier = np.linspace(0, barrier[-1], len(barrier))
        # Rejection rates are nearly uniform in log β, down to where the prior dominates.
        offset = self.inverse_temperatures[-2] / 3
        log_betas = np.log(self.inverse_temperatures + offset)
        # Half a step keeps each replica near the density that its reference was fitted to.
        log_betas = (np.interp(uniform_barrier, barrier, log_betas) + log_betas) / 2
        self.inverse_temperatures[1:-1] = np.exp(log_betas)[1:-1] - offset
        self.rejections[:] = self.swap_counts[:] = 0
        self.fixed_context = self.posterior.context_values
        self._apply_temperatures()
        pairs = zip(self.replicas[1:], self.tempered_states, strict=True)
        self.tempered_states = [replica.build_state(state.position) for replica, state in pairs]

    def end_tuning(self) -> None:
        """Free the replicas' histories and tuning data."""
        for replica, history in zip(self.replicas, self.histories, strict=True):
            history.clear()
            replica.end_tuning()

    def project_informed(self, positions: np.ndarray) -> np.ndarray:
        """Return the projections of replica 0."""
        return self.replicas[0].project_informed(positions)

    def get_stats(self, info: TransitionInfo) -> dict[str, Any]:
        """Return the swap acceptance rate and the number of replicas."""
        acceptance_sums, counts = self._latest_infos[1].sum(axis=1)
        swap_rate = acceptance_sums / counts if counts else np.nan
        return {"swap_rate": swap_rate, "n_replicas": len(self.replicas)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Add replicas up to the saved number, and load `state_dict`."""
        self._add_replicas(len(state_dict.get("replicas", ())) - len(self.replicas))
        super().load_state_dict(state_dict)
        self.check_started()
        self._apply_temperatures()

    def _try_swap(self, k: int, cold: State, hot: State, rng: np.random.Generator) -> float:
        def swap_states() -> list[State]:
            pairs = zip(self.replicas[k : k + 2], (hot, cold), strict=True)
            return [replica.build_state(other.position) for replica, other in pairs]

        if has_other_context := k == 0 and self._frozen_posterior is not None:
            new = swap_states()
        else:
            step = np.array([self.inverse_temperatures[k] - self.inverse_temperatures[k + 1], 0.0])
            new = [
                State(position.copy(), gradient, values + shift * values[LOG_LIKELIHOOD])
                for (position, gradient, values), shift in ((hot, step), (cold, -step))
            ]
        log_ratio = new[0].log_density + new[1].log_density - cold.log_density - hot.log_density
        acceptance = compute_acceptance(log_ratio)
        if rng.random() < acceptance:
            new = swap_states() if self.needs_gradient and not has_other_context else new
            for state, other in zip((cold, hot), new, strict=True):
                state.position[:], state.gradient[:], state.values[:] = other
        return acceptance

    def _build_initial_ladder(self, fit: Reference) -> np.ndarray:
        """Return inverse temperatures evenly spaced in the communication barrier of `fit`."""
        scale, factor = self.posterior.prior.scale, fit.dense_factor
        sds = linalg.svdvals(factor / scale) if factor.size else fit.direction_scales
        gain = sds[sds < 0.9] ** -2.0 - 1 if np.any(sds < 0.9) else np.array([100.0])
        min_beta = max(self.min_inverse_temperature, 0.3 / (1 + gain.max()))
        logs = np.linspace(0, np.log(min_beta), 200)
        fractions = np.exp(logs)[:, None] * gain / (1 + np.exp(logs)[:, None] * gain)
        barrier = np.cumsum(np.sqrt((fractions**2).sum(axis=1) / (2 * np.pi)) * -logs[1])
        count = self.n_replicas or int(np.clip(2 * barrier[-1] + 2, 5, 48))
        betas = np.exp(np.interp(np.linspace(barrier[0], barrier[-1], count), barrier, logs))
        betas[-1] = self.min_inverse_temperature
        return np.asarray(betas)

    def _add_replicas(self, count: int) -> None:
        for _ in range(count):
            source = (self._frozen_posterior if self._posteriors else None) or self.posterior
            self._posteriors += (TemperedPosterior(source, 1.0),)
            self.replicas.append(self._build(self._posteriors[-1]))
            self.histories.append(History(self.posterior.size, self.replicas[0].needs_gradient))

    def _apply_temperatures(self) -> None:
        for posterior, beta in zip(self._posteriors, self.inverse_temperatures, strict=True):
            posterior.inverse_temperature = float(beta)
        if self._frozen_posterior is not None:
            self._frozen_posterior.context_values = self.fixed_context


def _count_local_steps(replica: Transition) -> int:
    return max(1, round(_EVALUATIONS_PER_ROUND / replica.step_cost))


class TemperedPosterior(PosteriorWrapper):
    """A posterior whose likelihood and potentials are raised to the power `inverse_temperature`."""

    def __init__(self, posterior: Posterior, inverse_temperature: float) -> None:
        super().__init__(posterior)
        self.inverse_temperature = inverse_temperature

    def get_target(self, gradient: bool = False) -> Target:
        """Return the tempered density."""
        function, beta, counts, failed_at = self.posterior.get_target(gradient)
        return Target(function, beta * self.inverse_temperature, counts, failed_at)

    def get_objective(self, inverse_temperature: float = 1.0) -> Objective | None:
        """Return the tempered density with derivatives."""
        return self.posterior.get_objective(inverse_temperature * self.inverse_temperature)
