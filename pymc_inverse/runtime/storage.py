"""Stores nested containers in npz files without pickles, and checks stored manifests."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np

from pymc_inverse.runtime.files import open_atomic


def write_npz(file: IO[bytes], data: Any) -> None:
    """Write nested dicts, lists, tuples, numbers and arrays as an npz file with a JSON index."""
    arrays: dict[int, tuple[int, Any]] = {}  # by identity, so that a repeated one is stored once
    index = json.dumps(_encode(data, arrays)).encode()
    values = [value for _, value in arrays.values()]
    np.savez(file, *values, index=np.frombuffer(index, np.uint8), allow_pickle=False)


# As a closure this would refer to itself, and keep each state's arrays until a garbage collection.
def _encode(value: Any, arrays: dict[int, tuple[int, Any]]) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        array_index, _ = arrays.setdefault(id(value), (len(arrays), value))
        return {"array" if isinstance(value, np.ndarray) else "scalar": array_index}
    if isinstance(value, dict):
        return {"dict": {key: _encode(part, arrays) for key, part in value.items()}}
    if isinstance(value, list | tuple):
        return {"list" if isinstance(value, list) else "tuple": [_encode(x, arrays) for x in value]}
    return value


def save_npz(path: Path, data: Any) -> None:
    """Write `data` to `path` atomically."""
    with open_atomic(path) as file:
        write_npz(file, data)


def read_npz(file: Any) -> Any:
    """Read a file that `write_npz` wrote."""

    def decode(value: Any) -> Any:
        match value:
            case {"array": array_index}:
                return arrays[f"arr_{array_index}"]
            case {"scalar": array_index}:
                return arrays[f"arr_{array_index}"][()]
            case {"dict": parts}:
                return {key: decode(part) for key, part in parts.items()}
            case {"list": parts}:
                return list(map(decode, parts))
            case {"tuple": parts}:
                return tuple(map(decode, parts))
        return value

    with np.load(file, allow_pickle=False) as arrays:
        return decode(json.loads(arrays["index"].tobytes()))


def check_format_version(subject: object, version: int, latest_version: int) -> None:
    """Raise ValueError if `subject` was stored in a later format than `latest_version`."""
    if version > latest_version:
        raise ValueError(
            f"{subject} has format {version}, from a later pymc-inverse; upgrade to open it."
        )


def list_changes(saved: Mapping[str, Any], current: Mapping[str, Any]) -> list[str]:
    """Describe each entry of `current` that differs from that of the manifest `saved`."""
    changed = [key for key, value in current.items() if saved.get(key) != value]
    return [f"{key} was {saved.get(key)!r} and is now {current[key]!r}" for key in changed]
