"""Shared argument checks. None is valid unless `required` is set."""

from typing import Any

import numpy as np
import psutil


def check_positive(name: str, value: Any, maximum: float = np.inf, required: bool = False) -> None:
    """Raise ValueError unless `value` is a finite number in (0, maximum]."""
    is_valid = (
        isinstance(value, int | float | np.number) and 0 < value <= maximum and value < np.inf
    )
    if not is_valid and (required or value is not None):
        bounds = "a positive number" if maximum == np.inf else f"in (0, {maximum:g}]"
        raise ValueError(f"{name} must be {bounds}, not {value!r}.")


def check_count(name: str, value: Any, minimum: int = 1, required: bool = False) -> None:
    """Raise ValueError unless `value` is an integer of at least `minimum`."""
    is_valid = isinstance(value, int | np.integer) and value >= minimum
    if not is_valid and (required or value is not None):
        raise ValueError(f"{name} must be an integer of at least {minimum}, not {value!r}.")


def check_allocation(description: str, count: float, advice: str = "") -> None:
    """Raise ValueError if `count` float64 values exceed the machine's memory."""
    if 8 * count > (limit := psutil.virtual_memory().total):
        raise ValueError(
            f"{description} would take {8 * count / 1e9:,.0f} GB, and the limit is this machine's "
            f"{limit / 1e9:.0f} GB. {advice}".rstrip()
        )


def as_float_array(name: str, value: Any) -> np.ndarray:
    """Return a float64 copy with NaN in the masked entries. Raise TypeError if it is complex."""
    array = np.ma.asarray(value)
    if array.dtype.kind == "c":  # NumPy would drop the imaginary part
        raise TypeError(f"{name} is complex, but must hold real numbers.")
    return np.asarray(np.ma.filled(array.astype(float), np.nan))
