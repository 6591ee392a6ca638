"""Renames the keys and type tags of checkpoint formats 1 to 3 to those of format 4.

A run that was extended holds files of several formats, so every file is migrated on loading. No
old key may therefore be reused with another meaning. Only the names have changed, not the values.
"""

from typing import Any

_FILE_KEYS = {"done": "draw_count", "rows": "stats", "z": "positions"}
_TYPE_TAGS = {"Warp": "Reparameterization"}
# fmt: off
_STATE_KEYS = {
    # Step, Chain, DefensiveProposals
    "failed_at": "last_failure", "last": "last_values", "automatic": "is_thin_auto",
    "n_reviews": "n_windows", "settled": "is_reference_frozen", "started": "is_started",
    "defence": "defensive_proposals", "window_centres": "window_centers",
    # Transition, StepSize, RunningMoments, Reference
    "choice": "reference_policy", "fitted": "is_fitted", "preset": "initial_reference",
    "fitted_at": "fit_context", "least_thin": "min_thin", "tuning": "is_tuning",
    "goal": "target_accept", "largest": "max_value", "fixed": "is_fixed",
    "second": "second_moment", "stretch": "direction_scales", "matrix": "dense_factor",
    # pCN, random walks, SCAM, HMC, mode jumps
    "safe": "has_gaussian_tails", "rejection": "rejection_rate", "stages": "stage_scales",
    "shape": "initial_shape", "frame": "preconditioner", "dense": "is_dense",
    "widths": "axis_scales", "n_leaps": "n_leapfrog_steps", "goal_is_given": "is_target_fixed",
    "reach": "max_sd_ratio", "curved": "non_gaussian_axes", "label": "mode_index",
    "_local": "_local_stats", "_latest": "_latest_infos",
    # Parallel tempering
    "lowest": "min_inverse_temperature", "powers": "inverse_temperatures",
    "held": "fixed_context", "hot": "tempered_states", "offers": "swap_counts",
    # Delayed acceptance and the emulator
    "direct": "fine", "direct_share": "fine_probability", "error": "correction",
    "alike": "reuse_fit", "discount": "low_rank_correction", "noise": "noise_sd",
    "anchors": "jacobian_inputs", "steps": "difference_steps", "centre": "center",
    "slope": "jacobian", "view": "projection",
    # Reparameterization
    "warp": "transform", "hyper": "hyper_indices", "seen": "last_position", "own": "inner_state",
    "root": "hyper_factor", "means": "mean_coefficients", "log_stretches": "log_scale_coefficients",
}
# fmt: on
# Keys with two meanings, as (key, another key of the same object): the new key.
_AMBIGUOUS_KEYS = {
    ("fitted", "jacobians"): "emulator",
    ("offers", "subchain"): "subchain_totals",
    ("inner", "masses"): "hmc_transitions",
}


def migrate_file(name: str, content: Any) -> Any:
    """Return the `content` of the checkpoint file `name` in format 4."""
    if name == "plan":
        method, reason, pilot, reference = content
        # The pilot entry of NUTS is a start point, whose keys are the user's variable names.
        return [method, reason, pilot if method == "NUTS" else _migrate_state(pilot), reference]
    if not name.startswith(("chain ", "pilot ")):
        return content
    return {
        _FILE_KEYS.get(key, key): _migrate_step(value) if key == "step" else value
        for key, value in content.items()
    }


def _migrate_step(state: dict[str, Any]) -> dict[str, Any]:
    """Migrate the state of a `Step` or of `LabelGibbs`, also inside a compound step."""
    if "methods" in state:
        return state | {"methods": [_migrate_step(method) for method in state["methods"]]}
    if "doubt" in state:  # `LabelGibbs`, up to format 3
        return {"disagreement" if key == "doubt" else key: value for key, value in state.items()}
    return state | {"progress": _migrate_state(state["progress"])} if "progress" in state else state


def _migrate_state(state: Any) -> Any:
    if isinstance(state, list):
        return [_migrate_state(item) for item in state]
    if not isinstance(state, dict):
        return state
    keys = _STATE_KEYS | {old: new for (old, peer), new in _AMBIGUOUS_KEYS.items() if peer in state}
    return {
        keys.get(key, key): _TYPE_TAGS.get(value, value) if key == "type" else _migrate_state(value)
        for key, value in state.items()
    }
