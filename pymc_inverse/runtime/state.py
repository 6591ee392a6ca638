"""The state of a chain and its adaptation, as nested dicts of numbers and arrays."""

from collections.abc import Collection
from copy import deepcopy
from typing import Any, ClassVar

import numpy as np

_TUPLES: dict[str, Any] = {}
_LEAF_TYPES = (np.ndarray, np.generic, int, float, str)


def register_tuple[T: type](cls: T) -> T:
    """Allow a named tuple of arrays in a state dict, tagged with its class name."""
    _TUPLES[cls.__name__] = cls
    return cls


def check_keys(
    owner: str, keys: Collection[str], required: Collection[str], optional: Collection[str] = ()
) -> None:
    """Raise ValueError if the saved state of `owner` has an unknown key or lacks a required one."""
    errors = []
    if unknown := sorted({*keys} - {*required, *optional}):
        errors.append(f"has the unknown keys {unknown}")
    if missing := sorted({*required} - {*keys}):
        errors.append(f"lacks the keys {missing}")
    if errors:
        raise ValueError(
            f"The saved state of {owner} {' and '.join(errors)}. It is damaged, or other versions "
            "of pymc-inverse or PyMC wrote it; resume with those versions, or give a new path."
        )


class Stateful:
    """Base of objects whose state is the attributes that they declare.

    The values are numbers, strings, arrays, registered tuples, `Stateful` objects and lists of
    these. Other attributes, such as compiled functions, must be set by the constructor or be
    private caches. The names are keys in checkpoint files: a rename needs an entry in
    `checkpoint.migration`.

    Attributes
    ----------
    state_keys
        The attributes that a state dict must hold, in addition to those of the base classes. One
        that the constructor does not set is absent until the chain starts; see `check_started`.
    state_defaults
        The attributes that a state dict may lack, with their default values. Declare here an
        attribute that can be None, and any that is added after a release.
    """

    state_keys: ClassVar[list[str]] = []
    state_defaults: ClassVar[dict[str, Any]] = {}

    def __init_subclass__(cls) -> None:
        bases = [vars(base) for base in reversed(cls.__mro__)]
        cls.state_keys = list({key: None for x in bases for key in x.get("state_keys", ())})
        cls.state_defaults = {k: v for x in bases for k, v in x.get("state_defaults", {}).items()}

    def get_state_dict(self) -> dict[str, Any]:
        """Return a copy of the state."""
        keys = [*self.state_keys, *self.state_defaults]
        for name, value in vars(self).items():
            if name not in keys and not name.startswith("_") and _encode(value) is not None:
                raise TypeError(
                    f"{type(self).__name__}.{name} is not in state_keys or state_defaults, so it "
                    "would be lost on resumption."
                )
        parts = {key: _encode(getattr(self, key, None)) for key in keys}
        return {key: part for key, part in parts.items() if part is not None}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load the state of an object that was built with the same arguments."""
        required = [key for key in self.state_keys if hasattr(self, key)]
        check_keys(
            type(self).__name__, state_dict, required, [*self.state_keys, *self.state_defaults]
        )
        for key in self.state_defaults.keys() - state_dict.keys():
            setattr(self, key, deepcopy(self.state_defaults[key]))
        for key, part in state_dict.items():
            setattr(self, key, _decode(part, getattr(self, key, None)))

    def check_started(self) -> None:
        """Raise ValueError unless every attribute in `state_keys` is set, in nested objects too."""
        values = {key: getattr(self, key) for key in self.state_keys if hasattr(self, key)}
        check_keys(type(self).__name__, values, self.state_keys)
        for value in values.values():
            for item in value if isinstance(value, list) else [value]:
                if isinstance(item, Stateful):
                    item.check_started()


def _encode(value: Any) -> Any:
    if isinstance(value, Stateful):
        return value.get_state_dict()
    if type(value) in _TUPLES.values():
        return {"type": type(value).__name__} | {k: v.copy() for k, v in value._asdict().items()}
    if isinstance(value, list):
        parts = [_encode(item) for item in value]
        return None if any(part is None for part in parts) else parts
    if isinstance(value, np.ndarray):
        return value.copy()
    return value if isinstance(value, _LEAF_TYPES) else None


def _decode(part: Any, current: Any) -> Any:
    if isinstance(current, Stateful):
        current.load_state_dict(part)
        return current
    if isinstance(part, dict):
        name = part.get("type", "a nested object")
        fields = _TUPLES[name]._fields if name in _TUPLES else ()
        check_keys(name, part, ("type", *fields))
        return _TUPLES[name](*(np.array(part[field]) for field in fields))
    if isinstance(part, list):
        current_items = dict(enumerate(current or ()))
        return [_decode(item, current_items.get(i)) for i, item in enumerate(part)]
    return part.copy() if isinstance(part, np.ndarray) else part
