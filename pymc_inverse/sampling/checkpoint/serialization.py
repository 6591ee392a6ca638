"""Converts step states to nested containers, and decides when they are saved."""

import dataclasses
import time
from typing import Any

from pymc_inverse.runtime.state import check_keys


def serialize_state(state: Any) -> Any:
    """Convert the dataclasses of a `sampling_state` to dicts."""
    if dataclasses.is_dataclass(state):
        return {f.name: serialize_state(getattr(state, f.name)) for f in dataclasses.fields(state)}
    return [serialize_state(part) for part in state] if isinstance(state, list) else state


def deserialize_state(data: Any, template: Any) -> Any:
    """Invert `serialize_state`, taking the classes from `template`, a state of the same step."""
    if dataclasses.is_dataclass(template) and not isinstance(template, type):
        fields = {field.name: field.default for field in dataclasses.fields(template)}
        required = [name for name, default in fields.items() if default is dataclasses.MISSING]
        check_keys(type(template).__name__, data, required, fields)
        parts = {
            name: deserialize_state(part, getattr(template, name)) for name, part in data.items()
        }
        return type(template)(**parts)
    if isinstance(template, tuple) and hasattr(template, "_fields"):
        return type(template)(*data)
    if isinstance(template, list) and any(map(dataclasses.is_dataclass, template)):
        return [deserialize_state(*pair) for pair in zip(data, template, strict=True)]
    return data


class SaveThrottle:
    """Limits saves to one per second, and to a twentieth of the run time.

    Timings decide only when a state is saved, never its content. Enter this context to time a save.
    """

    def __init__(self) -> None:
        self._next = time.monotonic() + 1

    def is_due(self) -> bool:
        """Return whether the next save is due."""
        return time.monotonic() >= self._next

    def __enter__(self) -> None:
        self._started = time.monotonic()

    def __exit__(self, *_: object) -> None:
        now = time.monotonic()
        self._next = now + max(1, 20 * (now - self._started))
